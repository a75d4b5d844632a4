"""Data that would give a flattering or a wrong result is refused, and honest data is not."""

import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from domainbed.preparing.groups import deal_subjects

WINDOWS = ("--window", 16)


@pytest.fixture
def frame():
    """Noise, from four sites."""
    values = np.random.default_rng(0).normal(size=(1600, 3)).round(4)
    roles = {"domain": np.repeat([*"abcd"], 400), "label": np.tile(np.repeat(["sit", "walk"], 200), 4)}
    return pd.DataFrame(values, columns=["p", "q", "r"]).assign(**roles)


def csv(frame):
    return frame.to_csv(index=False)


@pytest.mark.parametrize("flags", [(), WINDOWS, (*WINDOWS, "--source_rate", 100, "--rate", 50)])
def test_a_channel_that_recodes_the_label(prepare, refusal, frame, flags, tmp_path):
    frame["outcome"] = np.where(frame["label"] == "sit", 7, 3)
    frame.loc[500, "outcome"] = 3
    assert "--ignore_columns outcome" in refusal(csv(frame), *flags) and not (tmp_path / "data/Mine").exists()
    assert "outcome" in prepare(csv(frame), *flags, "--accept", "leaks").store.channel_names


def test_a_channel_that_is_constant_in_each_domain_is_kept(prepare, frame):
    made = prepare(csv(frame.assign(weight=60 + 20 * (frame["domain"] == "b"), flat=1)))
    assert "weight" in made.err and "flat" not in made.err and made.store.channel_names == [*"pqr", "weight"]


@pytest.mark.parametrize(
    ("rows", "flags"),
    [(slice(400), ()), (slice(40), ()), (slice(400), WINDOWS), (slice(400), ("--groups", "a,e", "b,c,d")),
     (slice(5, 400), ("--window", 32, "--stride", 8))],
)  # fmt: skip
def test_rows_under_a_second_name(prepare, refusal, frame, rows, flags):
    text = csv(pd.concat([frame, frame[rows].assign(domain="e")]))
    assert "a and e share" in refusal(text, *flags)
    assert prepare(text, *flags, "--accept", "repeats").examples


@pytest.mark.parametrize("digits", [2, 3])
def test_rows_that_were_rounded_under_a_second_name(refusal, frame, digits):
    assert "a and e share" in refusal(csv(pd.concat([frame, frame[:400].round(digits).assign(domain="e")])))


@pytest.mark.parametrize(
    ("hz", "tick", "differs"), [(60, 1e-4, True), (52, 1e-4, False), (100, 1, True), (50, 1, False)]
)
def test_a_subject_at_another_rate_than_50_hz(prepare, tmp_path, frame, hz, tick, differs):
    (raw := tmp_path / "raw").mkdir()
    for name, rate, rows in (("a", 50, frame[:800]), ("b", hz, frame[800:])):
        time = (1000.3 + np.arange(800) / rate) // tick * tick
        rows.assign(domain=name, time=time).to_csv(raw / f"{name}.csv", index=False)
    made = prepare(raw, *WINDOWS, status=2 * differs)
    assert "--rate" in made if differs else len(made.examples) == 8 * (200 // 16)


@pytest.mark.parametrize("levels", [2, 5, 10, 20, 50])
def test_rows_that_are_equal_by_chance(prepare, frame, levels):
    frame[[*"pqr"]] = np.random.default_rng(levels).integers(levels, size=(1600, 3))
    assert len(prepare(csv(frame)).examples) == 1600


def test_flat_signals_are_no_copies(prepare, frame):
    frame.loc[frame.index % 100 < 60, [*"pqr"]] = [0, 0, 1]
    assert len(prepare(csv(frame), *WINDOWS, "--stride", 4).examples) == 8 * 47


def test_images_under_a_second_name(prepare, refusal, tmp_path):
    draw, raw = np.random.default_rng(0), tmp_path / "raw"
    for number in range(40):
        (folder := raw / "ab"[number // 20] / "xy"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(draw.integers(0, 256, (4, 4, 3), np.uint8)).save(folder / f"{number}.png")
    shutil.copy(raw / "a/x/0.png", raw / "b/x/again.png")
    assert prepare(raw).store.sizes == [20, 21]
    shutil.copytree(raw / "a", raw / "c")
    assert "a and c share" in refusal(raw, name="B")


@pytest.mark.parametrize("flags", [(), WINDOWS])
@pytest.mark.parametrize("rows", [300, 1600])
def test_a_label_that_is_a_measurement(refusal, frame, flags, rows):
    assert "regression is not supported" in refusal(csv(frame.assign(label=70 + frame["p"])[:rows]), *flags)


def test_whole_numbers_that_are_no_numbering(prepare, refusal, frame):
    ages = csv(frame.assign(label=18 + frame.index % 65))
    assert "regression" in refusal(ages)
    assert len(prepare(ages, "--accept", "classes").store.class_names) == 65


def test_numbers_that_are_classes(prepare, frame):
    assert len(prepare(csv(frame.assign(label=frame.index % 65))).store.class_names) == 65
    assert len(prepare(csv(frame.assign(label=frame.index % 3 * 0.25)), name="B").store.class_names) == 3


def test_groups_share_the_classes(prepare, refusal, frame):
    text = csv(frame.assign(label=np.where(frame["domain"] < "c", "control", "patient")))
    store = prepare(text, "--groups", 2).store
    assert [np.bincount(store.labels(env)).tolist() for env in (0, 1)] == [[400, 400]] * 2
    assert "control, patient in one group" in refusal(text, "--groups", "a,b", "c,d", name="B")


def test_subjects_who_have_every_class_stay_consecutive():
    classes = {f"s{number}": {"x", "y"} for number in (10, 2, 1, 3, 9)}
    assert deal_subjects(classes, 2) == {"group1": ["s1", "s2"], "group2": ["s3", "s9", "s10"]}


def test_a_clock_that_may_count_samples(prepare, refusal, frame):
    text, flags = csv(frame.assign(time=frame.index)), (*WINDOWS, "--time", "time", "--rate", 100)
    assert "--source_rate" in refusal(text, *flags)
    assert (
        prepare(text, *flags, "--source_rate", 100).examples
        == prepare(csv(frame), *WINDOWS, name="B").examples
    )
    assert len(prepare(text, *flags, "--time_unit", "ms", name="C").examples) == 8


def test_axes_are_in_the_fingerprint(prepare, frame):
    choices = [(), ("--axes", "p,q,r"), ("--axes", "r,q,p")]
    assert (
        len({prepare(csv(frame), *WINDOWS, "--overwrite", *axes).store.fingerprint for axes in choices}) == 3
    )


@pytest.mark.parametrize("rows", ["a,x,1\na,y,2\n", "105,a,x,1,2\n110,a,y,2,3\n"])
def test_a_header_of_another_width_than_every_row(prepare, refusal, rows):
    assert "header" in refusal("domain,label,u,v\n" + rows)
    assert len(prepare("domain,label,u,v\n" + rows, "--accept", "header").examples) == 2


def test_a_long_gap_within_a_clip(prepare, refusal, frame):
    text = csv(frame.assign(time=frame.index / 50 + 60 * (frame.index >= 100)))
    assert "--recording" in refusal(text, *WINDOWS, "--clips")
    assert len(prepare(text, *WINDOWS, "--clips", "--accept", "gaps").examples) == 8


def test_a_column_that_rises_evenly_is_no_channel(prepare, frame):
    assert prepare(csv(frame.assign(u=frame.index / 8)), *WINDOWS).store.channel_names == [*"pqr"]
