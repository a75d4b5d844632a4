"""What `predict` makes of new files that do not fit the model, and the causes that it names."""

import re

import numpy as np
import pandas as pd
import pytest
from scipy.io import wavfile

from domainbed.errors import DomainBedError
from domainbed.preparing.recipe import PREDICT_FLAGS
from tests.deployment.support import trained


@pytest.fixture(scope="module")
def frame():
    draw = np.random.default_rng(0)
    frame = pd.DataFrame({"u": draw.normal(size=80), "smokes": draw.choice([True, False], 80)})
    return frame.assign(domain=["a", "b"] * 40, label=draw.integers(3, size=80))


@pytest.fixture(scope="module")
def model(frame, tmp_path_factory):
    frame.to_csv((folder := tmp_path_factory.mktemp("table")) / "in.csv", index=False)
    return trained(folder, folder / "in.csv", "--map_labels 0=well *=ill --missing_values label=9 7")


def refused(model, source, **options):
    """The message, which may name only flags that `predict` has."""
    with pytest.raises(DomainBedError) as caught:
        model.predict(source, **options)
    assert set(re.findall(r"--(\w+)", str(caught.value))) <= set(PREDICT_FLAGS)
    return str(caught.value)


def test_words_where_the_model_has_numbers(model, frame):
    assert "column smokes" in refused(model, frame.assign(smokes="yes"))


def test_a_column_that_one_file_lacks_is_no_gap(model, frame, tmp_path):
    frame.to_csv(tmp_path / "a.csv", index=False)
    frame.drop(columns="u").to_csv(tmp_path / "b.csv", index=False)
    assert "b.csv has no column 'u'" in refused(model, tmp_path)


@pytest.mark.parametrize("column", ["label", "grade"])
def test_a_missing_label_is_not_scored(model, frame, column):
    new = frame[:4].drop(columns="label").assign(**{column: [0, 9, 2, 7]})
    table = model.predict(new, label=column)
    assert table["true_label"].tolist() == ["well", "", "ill", "7"] and table.attrs["scored"] == 2


def test_events_whose_labels_are_all_ignored(frame, tmp_path):
    signal = frame[["u"]].assign(domain="a")
    signal.assign(label=pd.Series({20: "N", 40: "V"})).to_csv(tmp_path / "in.csv", index=False)
    flags = "--window 8 --before_event 2 --map_labels N=n V=v *=other --ignore_labels other"
    model = trained(tmp_path, tmp_path / "in.csv", flags)
    signal.to_csv(tmp_path / "new.csv", index=False)
    (events := tmp_path / "events.csv").write_text("row,label\n20,beat\n40,beat\n")
    assert "beat" in refused(model, tmp_path / "new.csv", labels=events)
    assert len(model.predict(tmp_path / "new.csv", labels=events, map_labels=["beat=n"])) == 2


def test_mono_sound_for_a_stereo_model(tmp_path):
    pytest.importorskip("soundfile")
    (raw := tmp_path / "raw").mkdir()
    sounds = np.random.default_rng(0).normal(0, 0.1, (2, 64, 2)).astype(np.float32)
    for label, sound in zip("xy", sounds):
        wavfile.write(raw / f"a_{label}.wav", 8000, sound)
    model = trained(tmp_path, raw, "--pattern {domain}_{label}.wav --window 16")
    wavfile.write(tmp_path / "mono.wav", 8000, sounds[0, :, 0])
    assert "1 channel" in (message := refused(model, tmp_path / "mono.wav")) and "--rename" not in message
