"""The built-in recipes on the real files, against a reading in plain pandas.

$DOMAINBED_RAW_DATA is a folder that holds the datasets, unpacked under the names in `FOLDERS`, and all of their
files are compared. Without it, four subjects are taken from each archive in ../shared/data.
"""

import itertools
import os
import re
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.io import loadmat, wavfile

from domainbed.datasets.store import Store
from domainbed.preparing.recipe import BUILT_IN, read_recipe
from domainbed.preparing.writing import prepare

FOLDERS = {
    "HAPT": "HAPT",
    "EMG": "EMG-gestures",
    "UTDMHAD": "UTD-MHAD",
    "MotionSense": "motionsense",
    "SPSWHAR": "sp-sw-har",
    "WISDM": "wisdm",
    "UMAFall": "umafall",
}
SLIDING = list(FOLDERS)
FOLDERS |= {
    "Heart": "heart",
    "GasDrift": "gas",
    "MiceProteins": "mice",
    "CarCrashes": "r",
    "RemoteWork": "r",
    "CWRU": "cwru",
    "SpokenDigits": "fsdd",
    "MITBIH": "mitbih",
    "P300": "p300",
}
ARCHIVES = {
    "HAPT": ("hapt.tar.xz", r"user0[1-4]|labels"),
    "EMG": ("emg-gestures.tar.xz", r"/(01|10|19|28)/1_"),
    "UTDMHAD": ("utd-mhad.tar.xz", r"_s[1-4]_t1"),
}
SIZES = {"HAPT": 10_411, "UTDMHAD": 861}  # the others depend on which files a copy has


def windows(rows, length):
    rows = np.asarray(rows)
    return [rows[start : start + length] for start in range(0, len(rows) - length + 1, length // 2)]


def runs(frame, column):
    """Each run of rows with one value in `column`."""
    return (
        (run[column].iloc[0], run)
        for _, run in frame.groupby((frame[column] != frame[column].shift()).cumsum())
    )


def stretched(rows, length):
    places = np.linspace(0, len(rows) - 1, length)
    return np.stack(
        [np.interp(places, np.arange(len(rows)), column) for column in np.asarray(rows).T], axis=1
    )


def numbers(path):
    return list(map(int, re.findall(r"\d+", path.name)))


def read_HAPT(root):
    labels = pd.read_csv(
        root / "RawData/labels.txt", sep=" ", names=["trial", "user", "label", "first", "last"]
    )
    for path in sorted(root.glob("RawData/acc_*")):
        (trial, user), gyro = numbers(path), path.with_name(path.name.replace("acc", "gyro"))
        rows = pd.concat([pd.read_csv(file, sep=" ", header=None) for file in (path, gyro)], axis=1)
        for bout in labels[(labels["trial"] == trial) & (labels["label"] <= 6)].itertuples():
            yield user, bout.label, windows(rows[bout.first - 1 : bout.last], 128)


def read_EMG(root):
    for path in sorted(root.glob("*/*_raw_data_*")):
        for label, run in runs(pd.read_csv(path, sep="\t").dropna(), "class"):
            if 1 <= label <= 6:
                yield int(path.parent.name), int(label), windows(run.filter(like="channel"), 200)


def read_UTDMHAD(root):
    for path in sorted(root.glob("Inertial/*.mat")):
        label, subject, _ = numbers(path)
        yield subject, label, [stretched(loadmat(path)["d_iner"], 128)]


def read_MotionSense(root):
    for path in sorted(set(root.glob("*/*/sub_*.csv")) - set(root.glob("*/sit_13/sub_1.csv"))):
        frame = pd.read_csv(path)
        gravity, user, rotation = (
            frame.filter(like=name).to_numpy() for name in ("gravity", "userAcc", "rotation")
        )
        yield numbers(path)[0], path.parent.name[:3], windows(np.hstack([gravity + user, rotation]), 128)


def read_SPSWHAR(root):
    for path in sorted(root.glob("*/*_sw.csv")):
        for label, run in runs(pd.read_csv(path), "label"):
            yield numbers(path)[0], label, windows(run.iloc[:, :6], 50)


def read_WISDM(root):
    for path in sorted(root.glob("*/data_*")):
        frame = pd.read_csv(path, header=None, comment=";")
        for label, run in runs(frame[frame[0] != 1629], 1):
            yield numbers(path)[0], label, windows(run[[2, 3, 4]], 100)


def read_UMAFall(root):
    for path in sorted(root.glob("*.csv")):
        waist = int(re.search(r"; ?(\d); WAIST", path.read_text("latin-1"))[1])
        frame = pd.read_csv(path, sep=";", skiprows=41, header=None)
        acc, gyro = (frame[(frame[6] == waist) & (frame[5] == kind)] for kind in (0, 1))
        if len(acc) and len(gyro):
            half_step = gyro[0].diff().quantile(0.5, interpolation="lower") / 2
            acc = acc[acc[0].between(gyro[0].min() - half_step, gyro[0].max() + half_step)]
            turning = [np.interp(acc[0], gyro[0], gyro[axis]) for axis in (2, 3, 4)]
            label = re.search(r"Subject_\d+_(\D+)_", path.name)[1]
            yield numbers(path)[0], label, [stretched(np.column_stack([acc[[2, 3, 4]], *turning]), 256)]


def rows(frame, subjects, labels):
    """Each text column becomes a column for each value, where it stood."""
    columns = [
        frame[[name]] if frame[name].dtype.kind in "if" else pd.get_dummies(frame[name]) for name in frame
    ]
    return zip(subjects, labels, pd.concat(columns, axis=1).to_numpy(float)[:, None])


def read_Heart(root):
    for path in sorted(root.glob("processed.*.data")):
        frame = pd.read_csv(path, header=None, na_values="?")
        frame[[3, 4]] = frame[[3, 4]].replace(0, np.nan)
        for column, values in {2: [1, 2, 3, 4], 6: [0, 1, 2], 10: [1, 2, 3], 12: [3, 6, 7]}.items():
            frame[column] = pd.Categorical(frame[column], values)
        labels = np.where(frame.pop(13) > 0, "ill", "healthy")
        yield from rows(frame, [path.name.split(".")[1]] * len(frame), labels)


def read_GasDrift(root):
    for path in sorted(root.glob("*/batch*.dat")):
        for label, *features in map(str.split, path.read_text().splitlines()):
            yield numbers(path)[0], label, [[float(feature.partition(":")[2]) for feature in features]]


def read_MiceProteins(root):
    frame = pd.read_csv(root / "Data_Cortex_Nuclear.csv")
    return rows(frame.filter(regex="_N$"), frame["MouseID"].str.split("_").str[0], frame["class"])


def read_CarCrashes(root):
    frame = pd.read_csv(root / "csv/DAAG/nassCDS.csv").drop(
        columns=["rownames", "injSeverity", "weight", "caseid"]
    )
    return rows(frame, frame.pop("yearacc"), frame.pop("dead"))


def read_RemoteWork(root):
    frame = pd.read_csv(root / "csv/modeldata/stackoverflow.csv", index_col=0)
    return rows(frame, frame.pop("Country"), frame.pop("Remote"))


def read_CWRU(root):
    for fault, size in itertools.product(("B", "IR", "OR"), ("007", "014", "021")):
        files = sorted(root.glob(f"12k_Drive*/{fault}/{size}/**/*.mat"))
        for path in (path for path in files if fault != "OR" or "@6" in str(path)):
            (signal,) = (value for name, value in loadmat(path).items() if name.endswith("DE_time"))
            yield path.stem[-1], f"{fault}/{size}", signal[: len(signal) // 1024 * 1024].reshape(-1, 1024, 1)


def read_SpokenDigits(root):
    for path in sorted(root.glob("recordings/*.wav")):
        (digit, speaker, _), sound = path.stem.split("_"), wavfile.read(path)[1] / 32768
        yield speaker, digit, [sound[np.arange(8000).clip(max=len(sound) - 1), None]]


def read_MITBIH(root):
    """The samples are unpacked here: two of 12 bits in every three bytes."""
    classes = dict.fromkeys("NLRej", "N") | dict.fromkeys("AaJS", "S") | dict.fromkeys("VE", "V")
    for path in sorted(root.glob("*/[12]??.hea")):
        if path.stem not in ("102", "104", "107", "217"):
            low, both, high = np.fromfile(path.with_suffix(".dat"), np.uint8).reshape(-1, 3).T.astype(int)
            is_first = path.read_text().splitlines()[1].endswith("MLII")
            lead = ((low + 256 * (both % 16) if is_first else high + 256 * (both // 16)) - 1024) / 200
            beats = pytest.importorskip("wfdb").rdann(str(path.with_suffix("")), "atr")
            for at, kind in zip(beats.sample, beats.symbol):
                if kind in classes and 96 <= at <= len(lead) - 160:
                    yield path.stem, classes[kind], [lead[at - 96 : at + 160, None]]


def read_P300(root):
    for path in sorted(root.glob("data/visual/P300/*/*/*.csv")):
        values = pd.read_csv(path).to_numpy()
        for at in np.flatnonzero(values[: len(values) - 199, -1]):
            yield (
                path.parts[-3][-1],
                "target" if values[at, -1] == 2 else "nontarget",
                [values[at : at + 200, 1:5]],
            )


@pytest.fixture
def raw(name, shared, tmp_path):
    """The dataset's folder, and whether it is whole."""
    if (root := os.environ.get("DOMAINBED_RAW_DATA")) and Path(root, FOLDERS[name]).is_dir():
        return Path(root, FOLDERS[name]), True
    if name not in ARCHIVES:
        pytest.skip(f"$DOMAINBED_RAW_DATA does not name a folder that holds {FOLDERS[name]}")
    with tarfile.open(shared(f"data/{ARCHIVES[name][0]}"), "r|xz") as archive:
        for member in archive:
            if member.isfile() and re.search(ARCHIVES[name][1], member.name):
                (path := tmp_path / member.name).parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(archive.extractfile(member).read())
    return tmp_path / FOLDERS[name], False


@pytest.mark.parametrize("name", [name for name in BUILT_IN if name not in SLIDING])
def test_a_recipe_gives_each_subject_its_examples(name, raw, tmp_path):
    prepare(raw[0], tmp_path / "Prepared", read_recipe(name))
    store, expected = Store.open(tmp_path / "Prepared"), {}
    for subject, label, examples in globals()[f"read_{name}"](raw[0]):
        expected.setdefault(str(subject), []).extend((str(label), example) for example in examples)
    for index, domain in enumerate(store.environments):
        labels, places = np.array(store.class_names)[store.labels(index)], store.subjects(index)
        owners = np.full(len(labels), domain) if places is None else np.array(store.subject_names)[places]
        for subject in set(owners):
            own_labels, examples = zip(*expected.pop(subject))
            assert labels[owners == subject].tolist() == list(own_labels)
            np.testing.assert_array_equal(store.inputs(index)[owners == subject], np.float32(examples))
        assert ("201" in owners) == ("202" in owners)
        assert places is None or set(labels) == set(store.class_names)
    assert not expected


@pytest.mark.parametrize("name", SLIDING)
def test_a_recipe_gives_the_windows_that_pandas_reads(name, raw, tmp_path, capsys):
    root, is_whole = raw
    prepare(root, tmp_path / "Prepared", read_recipe(name))
    store, parts = Store.open(tmp_path / "Prepared"), list(globals()[f"read_{name}"](root))
    subjects = sorted({subject for subject, _, _ in parts})
    if name == "EMG":
        groups = [range(first, first + 9) for first in (1, 10, 19, 28)]
    else:
        groups = [subjects[len(subjects) * n // 4 : len(subjects) * (n + 1) // 4] for n in range(4)]
    assert len(store.environments) == 4
    for index, group in enumerate(groups):
        own = [
            (str(label), example) for subject, label, some in parts if subject in group for example in some
        ]
        assert [store.class_names[label] for label in store.labels(index)] == [label for label, _ in own]
        exact = name not in ("UTDMHAD", "UMAFall")  # which are interpolated from values in float32
        expected = np.float32([example for _, example in own])
        np.testing.assert_allclose(store.inputs(index), expected, rtol=0, atol=0 if exact else 1e-4)
    assert not is_whole or sum(store.sizes) == SIZES.get(name, sum(store.sizes))
    # Nothing is taken for other units, a stray value or a change of rate within a file.
    assert not re.findall(".*(?:in the domain|is far from|from row).*", capsys.readouterr().err)
