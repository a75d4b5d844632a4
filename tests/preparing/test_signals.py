"""Sound, WFDB and EDF files, and windows at events."""

import numpy as np
import pandas as pd
import pytest
from scipy.io import wavfile
from scipy.signal import resample_poly

BY_NAME = ("--pattern", "{domain}_{label}.wav")
RAMP = np.arange(1000.0) * 7 % 37


def noise(seed, *shape):
    return np.random.default_rng(seed).normal(0, 0.1, shape).astype(np.float32)


def windows(made):
    return np.array([window for _, _, window in made.examples])


def labels(made):
    return [label for _, label, _ in made.examples]


@pytest.fixture
def raw(tmp_path):
    (tmp_path / "raw").mkdir()
    return tmp_path / "raw"


@pytest.mark.parametrize("other", [11025, 8400, 48000])
def test_sounds_at_two_rates(prepare, refusal, raw, monkeypatch, other):
    pytest.importorskip("soundfile")
    monkeypatch.setattr("domainbed.preparing.signals.BLOCK_BYTES", 1 << 12)
    slow, fast = noise(0, 4000, 2), noise(1, other // 2 + 1, 2)
    wavfile.write(raw / "a_x.wav", 8000, slow)
    wavfile.write(raw / "a_y.wav", other, fast)
    assert "--rate 8000" in refusal(raw, *BY_NAME, "--window", 1000)
    made = prepare(raw, *BY_NAME, "--window", 1000, "--rate", 8000)
    expected = np.concatenate([slow, resample_poly(fast, 8000, other, padtype="edge")[:4000]])
    np.testing.assert_allclose(windows(made).reshape(-1, 2), expected, atol=1e-6)


def test_sounds_that_are_refused(refusal, raw):
    pytest.importorskip("soundfile")
    wavfile.write(raw / "a_x.wav", 8000, noise(0, 100))
    assert "--window" in refusal(raw, *BY_NAME)
    assert "--source_rate" in refusal(raw, *BY_NAME, "--window", 10, "--source_rate", 50)
    (raw / "a_y.wav").write_bytes(b"RIFF not a sound")
    assert "a_y.wav" in refusal(raw, *BY_NAME, "--window", 10)


@pytest.mark.parametrize("source", ["", "a.hea", "a.dat"])
def test_a_wfdb_record_and_its_annotations(prepare, raw, source):
    wfdb = pytest.importorskip("wfdb")
    (raw / "a.hea").write_text(
        "a 2 250 1000\na.dat 16 100(10)/mV 16 0 0 0 0 II\na.dat 16 50/mV 16 0 0 0 0 V1\n"
    )
    digits = np.random.default_rng(0).integers(-500, 500, (1000, 2)).astype("<i2")
    digits.tofile(raw / "a.dat")
    wfdb.wrann("a", "atr", np.array([2, 100, 100, 333, 990]), ["N", "+", "N", "V", "N"], write_dir=str(raw))
    flags = ("--labels", "{file}.atr", "--ignore_labels", "+", "--window", 20, "--before_event", 5)
    made = prepare(raw / source, "--pattern", "{domain}.*", *flags)
    volts = (digits - [10, 0]) / [100, 50]
    np.testing.assert_allclose(windows(made), [volts[95:115], volts[328:348]], atol=1e-6)
    assert labels(made) == ["N", "V"] and made.store.channel_names == ["II", "V1"]
    assert made.store.preprocessing["rate_hz"] == 250


def test_an_edf_file_with_two_rates_and_annotations(prepare, raw):
    highlevel = pytest.importorskip("pyedflib.highlevel")
    time = np.arange(1000) / 100
    fast, slow = np.sin(7 * time), np.cos(2 * time)
    headers = [
        highlevel.make_signal_header(name, sample_frequency=rate, physical_min=-2, physical_max=2)
        for name, rate in (("EEG", 100), ("Resp", 25))
    ]
    notes = {"annotations": [[0, -1, "starts"], [2, 1.99, "wake"], [3, 0, "cough"], [6, 1.99, "sleep"]]}
    highlevel.write_edf(
        str(raw / "a.edf"), [fast, slow[::4].copy()], headers, highlevel.make_header() | notes
    )
    flags, both = ("--pattern", "{domain}.edf", "--labels", "{file}.edf"), np.stack([fast, slow], axis=1)
    made = prepare(raw, *flags, "--window", 200)
    np.testing.assert_allclose(windows(made), [both[200:400], both[600:800]], atol=3e-3)
    assert labels(made) == ["wake", "sleep"] and "starts" not in made.err and "a.edf" not in made.err
    made = prepare(raw, *flags, "--window", 10, "--before_event", 2, "--channels", "Resp", name="B")
    np.testing.assert_allclose(
        windows(made)[..., 0], [slow[at : at + 40 : 4] for at in (192, 292, 592)], atol=1e-4
    )


@pytest.mark.parametrize(("notes", "flags"), [([], ()), ([], ("--before_event", 2)), ([[1, -1, "x"]], ())])
def test_an_edf_file_that_labels_nothing(refusal, raw, notes, flags):
    highlevel = pytest.importorskip("pyedflib.highlevel")
    header = highlevel.make_header() | {"annotations": notes}
    highlevel.write_edf(
        str(raw / "a.edf"), [RAMP], [highlevel.make_signal_header("EEG", sample_frequency=100)], header
    )
    message = refusal(raw, "--pattern", "{domain}.edf", "--labels", "{file}.edf", "--window", 10, *flags)
    assert "annotations" in message and "--labels" in message and ("--before_event" in message) != bool(flags)


def marked(**marks):
    frame = pd.DataFrame({"domain": "a", "time": np.arange(1000) / 100, "u": RAMP, "label": "0"})
    for label, rows in marks.items():
        frame.loc[rows, "label"] = label
    return frame


AT_EVENTS = ("--time", "time", "--window", 10, "--before_event", 3, "--ignore_labels", 0)


@pytest.mark.parametrize("values_at_once", [7, 1 << 18])
def test_a_marker_that_lasts_is_one_event_and_no_window_crosses_a_gap(prepare, monkeypatch, values_at_once):
    monkeypatch.setattr("domainbed.preparing.windows.VALUES_AT_ONCE", values_at_once)
    frame = marked(x=[*range(20, 40), 498], y=[40, 700]).drop(index=range(500, 510))
    made = prepare(frame.to_csv(index=False), *AT_EVENTS)
    assert made.examples == [
        ("a", label, RAMP[at - 3 : at + 7, None].tolist()) for label, at in zip("xyy", (20, 40, 700))
    ]


def test_a_marker_for_no_event_must_be_named(refusal):
    assert "--ignore_labels" in refusal(marked(x=[20], y=[50]).to_csv(index=False), *AT_EVENTS[:-2])


def test_markers_outlast_resampling(prepare):
    frame = marked(x=[101, 302], y=[503, 704]).assign(u=lambda rows: rows["time"])
    made = prepare(frame.to_csv(index=False), *AT_EVENTS, "--rate", 20, "--channels", "u")
    np.testing.assert_allclose(windows(made)[:, 3, 0], [1.0, 3.0, 5.05, 7.05], atol=1e-3)
    assert labels(made) == list("xxyy")


def test_markers_on_rows_of_their_own(prepare):
    events = pd.DataFrame({"domain": "a", "time": [0.995, 4.995], "label": ["x", "y"]})
    frame = pd.concat([marked().assign(label=""), events]).sort_values("time")
    made = prepare(frame.to_csv(index=False), *AT_EVENTS)
    np.testing.assert_array_equal(windows(made)[..., 0], [RAMP[97:107], RAMP[497:507]])


@pytest.mark.parametrize(
    "events", ["onset,label\n1.004,x\n2.996,y\n5.05,x\n", "row,label\n101,x\n301,y\n5000,x\n"]
)
def test_an_event_goes_to_the_nearest_row_if_there_is_one(prepare, tmp_path, monkeypatch, events):
    monkeypatch.setattr("domainbed.preparing.text.BLOCK_BYTES", 256)
    (tmp_path / "events.csv").write_text(events)
    text = marked().drop(index=range(500, 510), columns="label").to_csv(index=False)
    made = prepare(text, *AT_EVENTS, "--labels", "events.csv")
    np.testing.assert_array_equal(windows(made)[..., 0], [RAMP[97:107], RAMP[297:307]])
    assert "events.csv row 4" in made.err


@pytest.mark.parametrize(
    "flags", [("--stride", 2), ("--clips",), ("--before_event", 10), ("--missing", "keep")]
)
def test_flags_that_do_not_go_with_events(refusal, flags):
    assert flags[0] in refusal(marked(x=[20], y=[50]).to_csv(index=False), *AT_EVENTS, *flags)
