"""Numbers that stand for a missing value."""

import re

import numpy as np
import pandas as pd
import pytest

from tests.support import REPOSITORY

FLAGS = ("--domain", "subject", "--label", "activity", "--time", "time", "--window", 32)


def example_with(cell):
    lines = (REPOSITORY / "examples/simulated_subjects.csv").read_text().splitlines()
    lines[99] = f"{lines[99].rpartition(',')[0]},{cell}"
    return "\n".join(lines)


@pytest.mark.parametrize(
    "code",
    ["9.96921e36", "9.969209968386869e36", "1e20", "-1e20", "-9999", "-8888", "-999.9", "65535", "2147483647",
     "1.7e308"],
)  # fmt: skip
def test_a_code_is_located_and_the_advice_makes_it_missing(prepare, refusal, code):
    message = refusal(example_with(code), *FLAGS)
    assert "in.csv, row 100, column acc_z" in message
    advice = re.search(r"--missing_values=[^;]+", message)[0]
    assert float(advice.partition("=")[2]) == pytest.approx(float(code))
    made = prepare(example_with(code), *FLAGS, advice)
    assert made.store.fingerprint == prepare(example_with(""), *FLAGS, name="B").store.fingerprint


def test_real_values_stay(prepare):
    assert prepare(example_with(-9999), *FLAGS, "--keep_extremes").store.inputs(0).min() == -9999
    counts = prepare("domain,label,u\na,x,-9999\na,y,-16000\nb,x,32767\nb,y,30000\n", name="B")
    assert [row for _, _, (row,) in counts.examples] == [-9999, -16000, 32767, 30000] and not counts.err


def test_a_negative_code_among_larger_values(refusal):
    assert "row 3, column income: -9999" in refusal(
        "domain,label,income\na,x,52000\na,y,-9999\nb,x,31000\nb,y,78000\n"
    )


def test_arrays(prepare, refusal, tmp_path):
    x = np.ones((4, 2, 5))
    x[2, 1, 3] = -9999
    np.savez(path := tmp_path / "in.npz", x=x, y=[0, 1, 0, 1], domain="a")
    assert "in.npz, x[2]: -9999" in refusal(path)
    assert len(prepare(path, "--missing_values", -9999).examples) == 3


def noise(count=2000):
    values = np.random.default_rng(0).normal(size=count).round(3)
    return pd.DataFrame(
        {"domain": np.repeat([*"abcd"], count // 4), "label": [*"xy"] * (count // 2), "u": values}
    )


@pytest.mark.parametrize("block_bytes", [2000, 1 << 20])
@pytest.mark.parametrize(
    ("rows", "values"),
    [([70], 12345.6), (range(70, 1500), -4321), ([70, 900, 1200], [-6543.21, 4000, 5000.5])],
)
def test_any_value_far_from_the_rest_is_located(prepare, refusal, monkeypatch, block_bytes, rows, values):
    monkeypatch.setattr("domainbed.preparing.text.BLOCK_BYTES", block_bytes)
    frame = noise()
    frame.loc[list(rows), "u"] = values
    message = refusal(frame.to_csv(index=False))
    assert f"in.csv, row 72, column u: {frame['u'][70]:g} is far from" in message
    assert "is far from" not in prepare(frame.to_csv(index=False), "--keep_extremes", name="B").err
    advice = [f"--missing_values={value}" for value in np.unique(values)]
    assert re.search(r"--missing_values=[^;]+", message)[0].removesuffix(".0") in advice
    kept = [u for _, _, (u,) in prepare(frame.to_csv(index=False), *advice, name="C").examples]
    assert np.flatnonzero(np.isnan(kept)).tolist() == list(rows)


def test_a_long_tail_and_another_unit_are_not_stray_values(prepare, refusal):
    frame = noise()
    assert "is far from" not in prepare(frame.assign(u=np.exp(3 * frame["u"])).to_csv(index=False)).err
    frame["u"] = (1 + frame["u"] / 50) * np.where(frame["domain"] == "c", 1000, 1)
    warning = refusal(frame.to_csv(index=False), name="B")
    assert "is far from" not in warning and "--scale '*@c=1/1000'" in warning
