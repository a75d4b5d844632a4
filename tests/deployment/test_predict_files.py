"""`predict` on tables with gaps, on sound, and at events: what reaches the model, and what is scored."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.io import wavfile

from domainbed import DomainBedError
from domainbed.deployment.checks import check_array_units
from tests.deployment.support import trained
from tests.support import REPOSITORY

EVENTS = REPOSITORY / "tests/preparing/inputs/windows-at-events"


def batch_of(model, source, **options):
    """The table, and the inputs that `Model.run` got."""
    batches = []

    def run(items, load):
        batches.append(load(items).numpy())
        return np.full((len(items), len(model.class_names)), 1 / len(model.class_names), np.float32)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model, "run", run)
        return model.predict(source, **options), np.concatenate(batches)


@pytest.fixture(scope="module")
def patients():
    draw = np.random.default_rng(0)
    frame = pd.DataFrame(draw.normal(5, 1, (80, 2)).round(3), columns=["u", "v"])
    return frame.assign(
        smoker=draw.choice(["no", "yes"], 80), domain=["a", "b"] * 40, label=draw.integers(4, size=80)
    )


@pytest.fixture(scope="module")
def model(patients, tmp_path_factory):
    patients.to_csv((folder := tmp_path_factory.mktemp("table")) / "in.csv", index=False)
    return trained(folder, folder / "in.csv", "--map_labels 0=well >0=ill --missing_values v=0")


@pytest.mark.parametrize("as_file", [False, True])
def test_gaps_reach_the_model_and_labels_are_mapped(model, tmp_path, as_file):
    new = pd.DataFrame(
        {
            "u": [5, np.nan, 4, np.nan],
            "v": [0, 6, 5, np.nan],
            "smoker": ["yes", "?", None, "NA"],
            "label": [0, 7, 1, 0],
        }
    )
    new.to_csv(tmp_path / "new.csv", index=False)
    table, batch = batch_of(model, tmp_path / "new.csv" if as_file else new)
    np.testing.assert_array_equal(
        batch, [[5, np.nan, 0, 1], [np.nan, 6, 0, 0], [4, 5, 0, 0], [np.nan, np.nan, 0, 0]]
    )
    assert table["true_label"].tolist() == ["well", "ill", "ill", "well"] and table.attrs["accuracy"] == 0.5


def test_units_are_checked_through_gaps(model, patients):
    assert len(batch_of(model, patients.assign(u=np.nan))[0]) == 80
    rare = patients.assign(u=1000 * patients["u"].where(patients.index < 20))
    with pytest.raises(DomainBedError, match=r"u.*=1/1000"):
        batch_of(model, rare)
    array = torch.tensor(pd.get_dummies(rare[["u", "v", "smoker"]]).to_numpy(np.float32))
    with pytest.raises(DomainBedError, match="1000"):
        check_array_units(array, model.algorithm, model.description, ())
    array[:, 0] /= 1000
    check_array_units(array, model.algorithm, model.description, ())


def test_a_model_that_was_prepared_without_gaps_gets_none(model, monkeypatch):
    monkeypatch.setitem(model.description["preprocessing"], "missing", "drop")
    monkeypatch.setitem(model.description["preprocessing"], "missing_values", [-9.0])
    new = pd.DataFrame({"u": [5, np.nan, -9, 4, 3], "v": 5, "smoker": ["no", "no", "no", "", "?"]})
    table, batch = batch_of(model, new)
    assert table.index.tolist() == [0, 4] and batch.tolist() == [[5, 5, 1, 0], [3, 5, 0, 0]]


def test_sound_at_another_rate(tmp_path):
    pytest.importorskip("soundfile")

    def tone(path, rate, pitch):
        wavfile.write(
            path, rate, sound := np.float32(np.sin(2 * np.pi * pitch * np.arange(rate // 10) / rate) / 4)
        )
        return sound

    (raw := tmp_path / "raw").mkdir()
    sounds = [
        tone(raw / f"{name}.wav", 8000, 1500 + 310 * n) for n, name in enumerate(["a_x", "a_y", "b_x", "b_y"])
    ]
    model = trained(tmp_path, raw, "--pattern {domain}_{label}.wav --window 400")
    for rate in (8000, 8400, 11025, 44100, 96000):
        tone(tmp_path / "new.wav", rate, 2430)
        table, batch = batch_of(model, tmp_path / "new.wav")
        np.testing.assert_allclose(batch.ravel()[20:-20], sounds[-1][20:-20], atol=1e-3)
        assert table["first_row"].tolist() == [1, 1 + rate // 20]
    tone(tmp_path / "new.wav", 4000, 1500)
    with pytest.raises(DomainBedError, match="4000 Hz"):
        model.predict(tmp_path / "new.wav")


def test_events_need_no_labels(tmp_path):
    flags = "--pattern {domain}.csv --label marker --time time --window 16 --before_event 8"
    model, signal = trained(tmp_path, EVENTS / "in-marker", flags), EVENTS / "in/s1_signal.csv"
    table, batch = batch_of(model, EVENTS / "in-marker/s1.csv")
    np.testing.assert_allclose(batch[:, 0, 8], [1.11, -0.98, 0.98, 0.97, -1.12, 0.99], atol=1e-6)
    events = pd.read_csv(EVENTS / "in/s1_events.csv")
    assert table["true_label"].tolist() == events["label"][1:-1].tolist()
    for unlabelled in (events[["time"]], events.assign(label="")):
        unlabelled.to_csv(tmp_path / "events.csv", index=False)
        table, again = batch_of(model, signal, labels=tmp_path / "events.csv")
        assert np.array_equal(again, batch) and "true_label" not in table
    with pytest.raises(DomainBedError, match="--labels"):
        model.predict(signal)
    with pytest.raises(DomainBedError, match="sliding"):
        model.segments(EVENTS / "in-marker/s1.csv")
