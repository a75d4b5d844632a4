"""Small made-up files in the layouts of real devices and datasets. Each result is worked out apart from `prepare`."""

import json
import re
import shlex
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.io import loadmat, wavfile

INPUTS = Path(__file__).parent / "inputs"
BY_FOLDER = ("--pattern", "{domain}/{label}/*")
COLUMNS = ("--domain", "subject", "--label", "activity")
EACH = [(person, label) for person in ("p1", "p2") for label in ("sit", "walk")]


def counts(made):
    return Counter((domain, label) for domain, label, _ in made.examples)


def rows_of(made):
    """The rows of all the windows, end to end."""
    return np.concatenate([window for _, _, window in made.examples], dtype=np.float32)


def advice(message, flag):
    return [
        flag,
        shlex.split(
            re.search(f"{flag} ('[^']*'|[^ ;,]*[^ ;,.])", message.partition("as in")[2] or message)[1]
        )[0],
    ]


def test_a_file_for_each_sensor_with_one_header(prepare, refusal):
    raw, flags = INPUTS / "file-per-sensor-same-header/in", ("--time", "time", "--window", 8)
    made = prepare(raw, *advice(refusal(raw, *BY_FOLDER, *flags), "--pattern"), *flags)
    sensors = ("Accelerometer", "Gyroscope")
    assert made.store.channel_names == [f"{sensor}_{axis}" for sensor in sensors for axis in "zyx"]
    files = [
        [pd.read_csv(raw / person / label / f"{one}.csv")[list("zyx")] for one in sensors]
        for person, label in EACH
    ]
    np.testing.assert_array_equal(rows_of(made), np.float32(np.concatenate(list(map(np.hstack, files)))))
    assert counts(made) == dict.fromkeys(EACH, 2) and not made.err
    assert "(Accelerometer_x, Accelerometer_y, Accelerometer_z) (Gyroscope_x," in made.out


def test_a_file_for_each_sensor_at_two_rates(prepare, refusal):
    raw, flags = INPUTS / "file-per-sensor-two-rates/in", ("--time", "Time (s)", "--window", 8)
    made = prepare(raw, *advice(refusal(raw, *BY_FOLDER, *flags), "--pattern"), *flags)
    assert counts(made) == dict.fromkeys(EACH, 2) and made.store.example_shape == [8, 6]
    for (person, label), rows in zip(EACH, rows_of(made).reshape(4, 16, 6)):
        slow, fast = (pd.read_csv(file).to_numpy() for file in sorted((raw / person / label).iterdir()))
        np.testing.assert_array_equal(rows[:, :3], np.float32(slow[:16, 1:]))
        between = np.stack([np.interp(slow[:16, 0], fast[:, 0], axis) for axis in fast.T[1:]], axis=1)
        np.testing.assert_allclose(rows[2:, 3:], between[2:], atol=0.06)  # the filter takes off some noise


def test_the_sensor_named_in_a_column(prepare, refusal):
    raw, flags = INPUTS / "sensor-named-in-a-column/in.csv", (*COLUMNS, "--time", "time", "--window", 8)
    made = prepare(raw, *flags, *advice(refusal(raw, *flags), "--sensor"))
    assert counts(made) == dict.fromkeys(EACH, 1)
    assert made.store.channel_names == ["acc_x", "acc_y", "acc_z", "gyro_x", "gyro_y", "gyro_z"]
    np.testing.assert_array_equal(rows_of(made), np.float32(pd.read_csv(raw)[list("xyz")]).reshape(-1, 6))


def test_a_start_time_and_a_rate_above_the_data(prepare, refusal):
    raw, flags = INPUTS / "start-time-and-rate-rows/in", (*BY_FOLDER, "--window", 8, "--columns", *"xyz")
    message = refusal(raw, *flags)
    made = prepare(raw, *flags, *advice(message, "--skip_rows"))
    expected = [np.loadtxt(raw / person / label / "ACC.csv", delimiter=",")[2:18] for person, label in EACH]
    assert "ACC.csv, row 1 " in message and np.array_equal(rows_of(made), np.concatenate(expected))


def test_labels_as_intervals(prepare):
    raw = INPUTS / "labels-as-intervals/in"
    made = prepare(raw, "--recipe", "HAPT", "--window", 8, "--stride", 8, "--groups", "1", "2")
    expected = []
    for trial, user, label, first, last in np.loadtxt(raw / "labels.txt", int):
        both = [np.loadtxt(raw / f"{sensor}_exp0{trial}_user0{user}.txt") for sensor in ("acc", "gyro")]
        windows = np.float32(np.hstack(both))[first - 1 : last].reshape(2, 8, 6)
        expected += [(str(user), str(label), window.tolist()) for window in windows]
    assert made.examples == expected and not made.err


def test_a_clock_that_skips_a_tick(prepare, refusal):
    raw = INPUTS / "clock-skips-a-tick/in"
    flags = shlex.split("--pattern {domain}.txt --label class --time time --ignore_labels 0 --window 20")
    made = prepare(raw, *flags)
    assert counts(made) == {(person, label): 1 for person in ("p1", "p2") for label in "12"} and not made.err
    message = refusal(raw, *flags, "--max_gap", 1, name="B")
    assert "gaps" in message and "fill it down" not in message
    assert prepare(raw, *flags, *advice(message, "--max_gap"), name="B").examples == made.examples


def test_an_empty_time_column_is_not_recommended(prepare):
    made = prepare(INPUTS / "empty-time-column-advice/in", *BY_FOLDER, "--window", 8)
    assert counts(made) == dict.fromkeys(EACH, 1) and not made.err


def test_a_quaternion_is_no_three_axis_sensor(prepare):
    made = prepare(INPUTS / "quaternion-as-axes/in", *BY_FOLDER, "--window", 8)
    assert len(made.examples) == 4 and "(--axes): (FreeAcc_X, FreeAcc_Y, FreeAcc_Z)\n" in made.out


@pytest.mark.parametrize("how", ["stretch", "pad"])
def test_short_clips(prepare, refusal, how):
    raw, flags = INPUTS / "short-clips/in", (*BY_FOLDER, "--window", 16)
    assert "--clips" in refusal(raw, *flags)
    made = prepare(raw, *flags, "--clips", how)
    for (domain, label, clip), file in zip(made.examples, sorted(raw.glob("*/*/*")), strict=True):
        rows = pd.read_csv(file)
        places = np.linspace(0, len(rows) - 1, 16) if how == "stretch" else np.arange(16.0)
        expected = rows.reindex(rows.index.union(places)).interpolate("index").loc[places]
        np.testing.assert_allclose(clip, expected, atol=1e-6)
        assert (domain, label) == file.parts[-3:-1]
    assert ("cut short" in made.err) == (how == "pad")


def test_ragged_lines(prepare, refusal):
    raw = INPUTS / "wisdm-ragged-lines"
    flags = shlex.split("--columns user activity t x y z --domain user --label activity --time t --window 8")
    clean = prepare(raw / "clean.txt", *flags).examples
    assert len(clean) == 8 and prepare(raw / "comma.txt", *flags, name="B").examples == clean
    message = refusal(raw / "joined.txt", *flags, name="C")
    assert "row 6: 11 cells where the header has 6" in message
    made = prepare(raw / "joined.txt", *flags, *advice(message, "--bad_rows"), name="C")
    assert made.examples[1:] == clean[2:] and made.examples[0][2] == [*clean[0][2][7:], *clean[1][2][:7]]
    assert "skipped 1 bad row" in made.err and "joined.txt, row 6" in made.err and "1 (a bad row)" in made.out


def test_matlab_files(prepare):
    raw = INPUTS / "mat-files/in"
    made = prepare(raw, "--pattern", "a{label}_s{domain}_t{recording}_inertial.mat", "--window", 8)
    names = [f"a{label}_s{subject}_t1_inertial.mat" for subject in "12" for label in "12"]
    expected = np.concatenate([loadmat(raw / name)["d_iner"] for name in names])
    assert len(made.examples) == 8 and np.array_equal(rows_of(made), np.float32(expected))


def test_an_excel_file(prepare):
    pytest.importorskip("openpyxl")
    made = prepare(raw := INPUTS / "xlsx-file/in.xlsx", *COLUMNS, "--window", 8)
    assert counts(made) == dict.fromkeys(EACH, 1)
    np.testing.assert_array_equal(rows_of(made), np.float32(pd.read_excel(raw)[list("xyz")]))


@pytest.mark.parametrize("name", ["in.json", "in.jsonl"])
def test_json_manifests(prepare, name):
    store = prepare(INPUTS / "json-manifest" / name).store
    found = [
        {"path": f"img/{Path(file).name}", "domain": domain, "label": store.class_names[label]}
        for index, domain in enumerate(store.environments)
        for file, label in zip(store.files(index), store.labels(index))
    ]
    assert found == list(map(json.loads, (INPUTS / "json-manifest/in.jsonl").read_text().splitlines()))


@pytest.mark.parametrize("channels", [(), ("--channels", "size", "coated")])
def test_text_as_categories(prepare, channels):
    raw = INPUTS / "text-features/in.csv"
    made = prepare(raw, "--domain", "site", "--label", "outcome", "--accept", "leaks", *channels)
    assert made.store.channel_names == ["size", "coated=no", "coated=yes"]
    assert made.examples == [
        (site, outcome, [size, coated == "no", coated == "yes"])
        for site, size, coated, outcome in pd.read_csv(raw).to_numpy()
    ]


@pytest.mark.parametrize("source", ["in", "in/Toy_TRAIN.ts"])
def test_a_format_that_is_not_read_is_named(refusal, source):
    assert "the .ts format of sktime and aeon is not read" in refusal(INPUTS / "ts-file" / source)


@pytest.mark.parametrize("folder", ["in", "in-wrapped"])
def test_packets_of_samples(prepare, folder):
    raw = INPUTS / "json-packets"
    made = prepare(raw / folder, "--pattern", "{domain}/{label}.json", "--time", "Timestamp", "--window", 8)
    packets = [packet for file in sorted(raw.glob("in/*/*")) for packet in json.loads(file.read_text())]
    expected = [list(sample.values()) for packet in packets for sample in packet["ArrayAcc"]]
    np.testing.assert_array_equal(rows_of(made), np.float32(expected))
    assert made.store.channel_names == [*"xyz"] and made.store.preprocessing["time_step"] == 20


def test_lists_that_are_joints_or_bare_samples(prepare, refusal, tmp_path):
    def saved(field):
        records = [{"domain": "a", "label": n // 8, "time": 100 * n, "v": field(n)} for n in range(16)]
        (path := tmp_path / "in.json").write_text(json.dumps(records))
        return path

    joints = saved(lambda n: [{"x": 10 * joint + n % 3} for joint in range(3)])
    assert prepare(joints, "--window", 8).store.channel_names == ["v_1_x", "v_2_x", "v_3_x"]
    wave = np.sin(np.arange(160) / 9)
    samples = saved(lambda n: wave[10 * n : 10 * n + 10].tolist())
    made = prepare(
        samples, "--window", 8, *advice(refusal(samples, "--window", 8, name="B"), "--table"), name="B"
    )
    np.testing.assert_array_equal(rows_of(made).ravel(), np.float32(wave))


@pytest.mark.parametrize(
    ("folder", "flags"),
    [("in", ("--time", "EMG 1 Time Series (s)")), ("in", ()), ("in-same-name", ("--time", "X[s]"))],
)
def test_a_clock_for_each_channel(prepare, folder, flags):
    raw = INPUTS / "clock-per-channel"
    made = prepare(raw / folder, "--pattern", "{domain}/{label}.csv", "--window", 16, *flags)
    for file, rows in zip(sorted(raw.glob("in/*/*")), rows_of(made).reshape(4, 128, 3), strict=True):
        cells = pd.read_csv(file)
        for channel in range(3):
            own = cells.iloc[:, 2 * channel : 2 * channel + 2].dropna().to_numpy().T
            np.testing.assert_allclose(rows[:, channel], np.interp(cells.iloc[:, 0], *own), atol=1e-5)


def test_images_beside_a_table(prepare, refusal):
    raw, flags = INPUTS / "images-beside-a-table/in", ("--domain", "center", "--label", "tumor")
    assert re.search("metadata.csv.*--path", refusal(raw, *flags))
    path = "patches/patient_{patient}_node_{node}/patch_patient_{patient}_node_{node}_x_{x_coord}_y_{y_coord}.png"
    store = prepare(raw, *flags, "--path", path).store
    for center, rows in pd.read_csv(raw / "metadata.csv", dtype={"patient": str}).groupby("center"):
        assert store.files(center) == [str(raw / path.format(**row)) for row in rows.to_dict("records")]
        assert store.labels(center).tolist() == rows["tumor"].tolist()


def test_event_rows_between_samples(prepare):
    raw = INPUTS / "event-rows-between-samples/in"
    made = prepare(raw, "--pattern", "{domain}/{label}.csv", "--time", "TimeStamp", "--window", 16)
    expected = pd.concat(map(pd.read_csv, sorted(raw.glob("*/*")))).filter(like="RAW").dropna()
    np.testing.assert_array_equal(rows_of(made), np.float32(expected))
    assert "8 (an event" in made.out and not made.err


def values_of(made):
    return np.float32([example for _, _, example in made.examples])


def test_arff(prepare):
    raw, flags = INPUTS / "arff/in.arff", ("--domain", "farm", "--label", "class")
    frame = pd.read_csv(raw, skiprows=9, names=["farm", "rain", "acidity", "soil", "class"], na_values="?")
    made = prepare(raw, *flags)
    assert made.store.channel_names == ["rain", "acidity", "soil=clay", "soil=loam", "soil=sand"]
    expected = pd.get_dummies(frame[["rain", "acidity", "soil"]])
    np.testing.assert_array_equal(values_of(made), expected.to_numpy(np.float32))
    assert [label for _, label, _ in made.examples] == frame["class"].tolist()
    assert len(prepare(raw, *flags, "--categories", "soil", "--missing", "drop", name="B").examples) == 21


def test_missing_cells(prepare):
    raw = INPUTS / "missing-cells/in.csv"
    made, frame = prepare(raw, "--domain", "site", "--label", "disease"), pd.read_csv(raw, na_values="?")
    expected = pd.get_dummies(
        frame.sort_values("site", kind="stable").drop(columns=["site", "disease"]), prefix_sep="="
    )
    assert made.store.channel_names == list(expected) and set(counts(made).values()) == {10}
    np.testing.assert_array_equal(values_of(made), expected.to_numpy(np.float32))
    assert "west (cholesterol)" in made.err and "18 (smoking)" in made.out


def test_a_word_for_a_missing_number(prepare, refusal):
    raw = INPUTS / "text-for-missing/in.csv"
    flags = shlex.split("--domain subject --label state --time time --window 8")
    assert "--missing_values" in refusal(raw, *flags)
    assert len(prepare(raw, *flags, "--missing_values", "kZ").examples) == 12
    made = prepare(raw, *flags, "--missing_values", "kZ", "--missing", "interpolate", name="B")
    np.testing.assert_allclose(
        rows_of(made), pd.read_csv(raw, na_values="kZ").iloc[:, 3:].interpolate(), rtol=1e-6
    )


def test_each_column_with_its_own_decimal_mark(prepare):
    raw = INPUTS / "two-decimal-marks/in.csv"
    expected = pd.read_csv(raw).sort_values("site", kind="stable").iloc[:, 3:].replace(",", ".", regex=True)
    made = prepare(raw, "--domain", "site", "--label", "outcome")
    np.testing.assert_array_equal(values_of(made), np.float32(expected.astype(float)))


@pytest.mark.parametrize("flags", [(), ("--time", "Zeit"), ("--time", "Datum+Zeit")])
def test_a_date_and_a_time_of_day_make_one_clock(prepare, flags):
    raw = INPUTS / "dotted-dates/in"
    made = prepare(raw, "--pattern", "{domain}/{label}.csv", "--window", 8, *flags)
    files = [pd.read_csv(file, decimal=",").iloc[:, 2:] for file in sorted(raw.glob("*/*"))]
    expected = [rows[start : start + 8] for rows in files for start in (0, 8, 16, 30)]
    np.testing.assert_array_equal(values_of(made), np.float32(expected))
    assert made.store.preprocessing["time_step"] == 1


@pytest.mark.parametrize(
    ("folder", "flags"), [("in", ()), ("in", ("--time", "X_Value")), ("in-segments", ("--time", "X_Value"))]
)
def test_titles_that_mark_their_end(prepare, folder, flags):
    raw = INPUTS / "lvm" / folder
    made = prepare(raw, "--pattern", "{domain}/{label}.lvm", "--window", 8, *flags)
    text = "".join(file.read_text() for file in sorted(raw.glob("*/*"))).replace(",", ".")
    expected = re.findall(r"^[\d.]*\t(-?[\d.]+)\t(-?[\d.]+)$", text, re.MULTILINE)
    np.testing.assert_array_equal(rows_of(made), np.array(expected, float).astype(np.float32))
    assert len(made.examples) == 16 and made.store.channel_names == ["Force", "Vibration"] and not made.err
    assert made.store.preprocessing["time_step"] == pytest.approx(0.01)


def test_constant_columns_may_share_a_name(prepare):
    raw = INPUTS / "repeated-column-name/in"
    made = prepare(raw, "--pattern", "{domain}/{label}.txt", "--time", "Timestamp", "--window", 8)
    expected = pd.concat(pd.read_csv(file, comment="%").iloc[:, 1:8] for file in sorted(raw.glob("*/*")))
    np.testing.assert_array_equal(rows_of(made), np.float32(expected))
    assert "Not Used (constant)" in made.out and "Marker Channel (constant)" in made.out


@pytest.mark.parametrize(
    ("flags", "ends"),
    [
        ("--rename X*_DE_time=DE X*_FE_time=FE --channels DE FE", ["DE", "FE"]),
        ("--channels *_DE_time *_FE_time", ["DE", "FE"]),
        ("--table X*_FE_time", ["FE"]),
    ],
)
def test_matlab_variables_by_a_pattern(prepare, flags, ends):
    raw = INPUTS / "mat-variable-per-file/in"
    made = prepare(raw, "--pattern", "{domain}/{label}_{recording}.mat", "--window", 16, *flags.split())
    files = map(loadmat, sorted(raw.glob("*/*")))
    expected = [np.hstack([file[name] for end in ends for name in file if end in name]) for file in files]
    np.testing.assert_array_equal(rows_of(made), np.float32(np.concatenate(expected)))


def listed(store):
    return {
        (domain, store.class_names[label], Path(file).resolve())
        for index, domain in enumerate(store.environments)
        for file, label in zip(store.files(index), store.labels(index))
    }


def test_a_level_of_folders_with_one_name(prepare):
    raw = (INPUTS / "domain-images-class/in").resolve()
    assert listed(prepare(raw).store) == {
        (file.parts[-4], file.parts[-2], file) for file in raw.rglob("*.jpg")
    }


@pytest.mark.parametrize(("source", "lists"), [("in/splits", ""), ("in", "splits/"), ("in-spaces", "")])
def test_lists_of_images(prepare, source, lists):
    raw = (INPUTS / "split-lists").resolve()
    store = prepare(
        raw / source, "--pattern", lists + "{domain}_train.txt", "--columns", "path", "label"
    ).store
    assert listed(store) == {
        (file.parts[-3].replace(" ", "_"), "1" if file.parts[-2] == "cup" else "2", file)
        for file in (raw / Path(source).parts[0]).rglob("pic_[01].png")
    }


def test_sound_clips(prepare):
    pytest.importorskip("soundfile")
    raw = INPUTS / "wav-clips/in"
    made = prepare(raw, "--pattern", "{label}_{domain}_{recording}.wav", "--clips", "pad", "--window", 800)
    files = sorted(raw.iterdir(), key=lambda file: (file.name.split("_")[1], file.name))
    for (domain, label, clip), file in zip(made.examples, files, strict=True):
        sound = wavfile.read(file)[1] / 32768
        np.testing.assert_array_equal(np.ravel(clip), np.pad(sound, (0, 800 - len(sound)), "edge"))
        assert file.name.startswith(f"{label}_{domain}")
    assert made.store.preprocessing["rate_hz"] == 8000


@pytest.mark.parametrize(
    ("folder", "flags"),
    [
        ("in", "--pattern {domain}_signal.csv --labels {domain}_events.csv"),
        ("in-marker", "--pattern {domain}.csv --label marker"),
    ],
)
def test_windows_at_events(prepare, refusal, folder, flags):
    raw, flags = INPUTS / "windows-at-events", (*flags.split(), "--time", "time", "--window", 16)
    assert "--before_event" in refusal(raw / folder, *flags)
    made, expected = prepare(raw / folder, *flags, "--before_event", 8), []
    for subject in ("s1", "s2"):
        rows = np.float32(pd.read_csv(raw / f"in/{subject}_signal.csv", index_col=0))
        for time, label in pd.read_csv(raw / f"in/{subject}_events.csv").to_numpy():
            if 8 <= (at := round(100 * time)) <= len(rows) - 8:
                expected.append((subject, label, rows[at - 8 : at + 8].tolist()))
    assert made.examples == expected and len(expected) == 13 and re.search("Events dropped.*: 2\n", made.out)


def test_a_total_below_dated_rows(prepare):
    rows = [f"13.09.2019,10:00:{n:02},a,{'xy'[n // 10]},{7 * n % 5}" for n in range(20)]
    made = prepare("\n".join(["Datum,Zeit,domain,label,u", *rows, "Total,,,,40"]), "--window", 10)
    assert rows_of(made).ravel().tolist() == [7 * n % 5 for n in range(20)]
