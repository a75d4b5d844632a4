"""What `prepare` says of data that is readable, but probably not what was meant."""

import gzip
import re

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from domainbed.datasets import find_dataset

WINDOWS = ("--window", 16)


@pytest.fixture
def frame():
    values = np.random.default_rng(0).normal(size=(200, 6)).round(3)
    roles = {"domain": np.repeat(["ann", "bo"], 100), "label": np.tile(np.repeat(["sit", "walk"], 50), 2)}
    return pd.DataFrame(values, columns=["ax", "ay", "az", "p", "q", "r"]).assign(**roles)


def csv(frame):
    return frame.to_csv(index=False)


def test_a_small_table_or_a_rare_feature_is_no_leak(prepare, frame):
    assert (
        "constant" not in prepare("domain,label,smokes\n" + "a,ill,1\na,well,0\nb,ill,1\nb,well,0\n" * 2).err
    )
    frame.loc[:1, "label"] = "fall"
    assert "constant" not in prepare(csv(frame.assign(rare=1 * (frame.index < 2))), name="B").err


def test_names_in_camel_case(prepare, frame):
    left_out = ["PatientID", "customerId", "SampleTimeFine", "TimeMs"]
    kept = ["Lipid", "ReactionTime", "pH"]
    made = prepare(csv(frame.assign(**dict.fromkeys(left_out + kept, frame["p"]))))
    assert made.store.channel_names[6:] == kept


@pytest.mark.parametrize("layout", ["{0}/train/{1}", "test/{0}/{1}", "{0}/{1}/more"])
def test_deeper_images_are_refused_with_a_pattern_that_reads_them(prepare, refusal, tmp_path, layout):
    for label in ("cat", "dog"):
        (folder := tmp_path / "raw" / layout.format("art", label)).mkdir(parents=True)
        Image.new("RGB", (4, 4)).save(folder / "1.png")
    pattern = re.search("--pattern '(.*)'", refusal(tmp_path / "raw"))[1]
    store = prepare(tmp_path / "raw", "--pattern", pattern).store
    assert (store.environments, store.class_names) == (["art"], ["cat", "dog"])


def test_no_window_names_its_cause(refusal, frame):
    slow = csv(frame.assign(hr=frame["p"].where(frame.index % 50 == 7)))
    for flags in ((), ("--missing", "interpolate")):
        message = refusal(slow, *WINDOWS, *flags)
        assert "hr has no value in 196 of 200 rows" in message and "--missing" not in message
    assert "pass --missing interpolate" in refusal(csv(frame.assign(p=frame["p"][::2])), *WINDOWS)
    sparse = csv(frame.assign(label=frame["label"][::50]))
    assert "column label is empty in 196 of 200 rows" in refusal(sparse, *WINDOWS)


def test_text_as_a_channel_of_a_recording(refusal, frame):
    assert "--categories" in refusal(csv(frame.assign(sex="F")), *WINDOWS, "--channels", "ax", "sex")


def test_gzip(prepare, refusal, frame, tmp_path):
    (raw := tmp_path / "raw").mkdir()
    (raw / "a.csv.gz").write_bytes(packed := gzip.compress(csv(frame).encode()))
    expected = prepare(csv(frame)).examples
    assert prepare(raw / "a.csv.gz", name="B").examples == expected == prepare(raw, name="C").examples
    (raw / "a.csv").write_text(csv(frame))
    made = prepare(raw, "--groups", 2, name="D")
    assert len(made.examples) == 200 and made.err.count("Not read") == 1
    (raw / "a.csv.gz").write_bytes(packed[:-20])
    assert "gzip file" in refusal(raw / "a.csv.gz", name="E")


def test_body_units(prepare, refusal, frame, tmp_path):
    inferred = prepare(csv(frame), *WINDOWS)
    assert "from the names (--axes): (ax, ay, az)\n" in inferred.out and inferred.store.body_units is None
    prepare(csv(frame), *WINDOWS, "--axes", "wrist=r,q,p", "ankle=AX,ay,az", name="B")
    dataset = find_dataset("B", tmp_path / "data")(tmp_path / "data", [0], {})
    assert dataset.body_units == [[[5, 4, 3]], [[0, 1, 2]]]
    for axes, words in (("w=p,q", "in threes"), ("w=p,q,s", "not a channel"), ("w=p,q,p", "twice")):
        assert words in refusal(csv(frame), *WINDOWS, "--axes", axes, name="C")
    assert "for recordings" in refusal(csv(frame), "--axes", "w=p,q,r", name="C")
