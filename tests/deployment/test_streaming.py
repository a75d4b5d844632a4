"""A stream gives what `predict` gives for the whole recording, or says why it cannot."""

import gc
import itertools
import tracemalloc

import numpy as np
import pandas as pd
import pytest

from domainbed import DomainBedError
from tests.deployment.support import trained

FLAGS = "--time time --window 16 --stride 6"


def recording(count=1300, seed=0, domain="new"):
    values = np.random.default_rng(seed).normal(size=(count, 2)).round(4)
    frame = pd.DataFrame(values, columns=["u", "v"]).assign(time=np.arange(count) / 50, domain=domain)
    return frame.assign(label=np.where(np.arange(count) // 100 % 2, "walk", "sit"))


def model_of(folder, flags):
    pd.concat([recording(400, 1, "a"), recording(400, 2, "b")]).to_csv(folder / "in.csv", index=False)
    return trained(folder, folder / "in.csv", flags)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return model_of(tmp_path_factory.mktemp("stream"), FLAGS)


def assert_streams(model, samples, sizes, **options):
    stream, parts, start = model.stream(**options), [], 0
    for size in itertools.takewhile(lambda _: start < len(samples), itertools.cycle(sizes)):
        parts.append(stream.push(samples[start : (start := start + size)]))
    found = pd.concat([*filter(len, [*parts, stream.close()])]).sort_values("first_row", ignore_index=True)
    whole = (
        samples if isinstance(samples, pd.DataFrame) else pd.DataFrame(samples, columns=model.channel_names)
    )
    pd.testing.assert_frame_equal(found, model.predict(whole, **options), atol=1e-5)


def untidy(kind):
    frame, draw = recording(), np.random.default_rng(3)
    if kind == "gaps":
        return frame.drop(index=[40, 41, 500, *range(1100, 1130)])
    if kind == "jitter":
        return frame.assign(time=frame["time"] + draw.normal(0, 0.003, len(frame)).clip(-0.009, 0.009))
    if kind == "lossy":
        return frame[draw.random(len(frame)) > 0.15]
    if kind == "missing":
        return frame.assign(u=frame["u"].mask(draw.random(len(frame)) < 0.03))
    if kind == "interleaved":
        return pd.concat([frame[:600], recording(600, 4, "other")]).sort_values("time", kind="stable")
    if kind == "dates":
        return frame.assign(time=pd.Timestamp("2024-01-01") + pd.to_timedelta(20 * frame.index, "ms"))
    return frame[:300].drop(index=[40], columns=["label", "domain"])


@pytest.mark.parametrize("kind", ["gaps", "jitter", "lossy", "missing", "interleaved", "dates", "short"])
@pytest.mark.parametrize("sizes", [(1, 0, 37, 2, 150), (5000,)])
def test_it_agrees_with_predict(model, kind, sizes):
    assert_streams(model, untidy(kind), sizes)


def test_it_takes_predicts_options(model):
    frame = untidy("missing").rename(columns={"v": "w"})
    assert_streams(
        model, frame, (3, 90), missing="interpolate", stride=5, rename="w=v", scale=2, min_confidence=0.51
    )


def test_arrays(model):
    samples = recording(100)[["u", "v"]].to_numpy()
    assert_streams(model, samples, (1, 9), source_rate=50)
    stream = model.stream(source_rate=50)
    assert [len(stream.push(sample)) for sample in samples[:22]] == [0] * 15 + [1] + [0] * 5 + [1]
    with pytest.raises(DomainBedError, match="channel"):
        stream.push(samples.T)
    with pytest.raises(DomainBedError, match="source_rate"):
        model.stream().push(samples)


@pytest.mark.parametrize(("dropped", "options"), [([], {}), ([3], {"max_gap": 0.1})])
def test_a_window_comes_with_its_last_sample(model, dropped, options):
    stream, frame = model.stream(**options), recording(30).drop(index=dropped)
    assert [number for number in range(22) if len(stream.push(frame[number : number + 1]))] == [15, 21]


def test_markers(tmp_path):
    model = model_of(tmp_path, "--time time --window 16 --before_event 4 --accept labels")
    assert_streams(model, recording(500), (7,), accept=["labels"])
    stream = model.stream()
    with pytest.raises(DomainBedError, match="label"):
        stream.push(recording(500).drop(columns="label"))
    with pytest.raises(DomainBedError, match="ended"):
        stream.push(recording(500))


def test_memory_does_not_grow(model):
    stream, chunk, sizes = model.stream(stride=2000), recording(10_000), []
    tracemalloc.start()
    for number in range(30):
        stream.push(chunk.assign(time=chunk["time"] + 200 * number))
        if number in (4, 29):
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[1] - sizes[0] < 25 * len(chunk)  # under a byte for each sample


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda rows: rows.assign(time=2 * rows["time"]), "apart"),
        (lambda rows: rows.assign(time=np.cumsum(np.where(rows.index < 1100, 0.02, 0.01))), "apart"),
        (lambda rows: rows.assign(time=rows["time"] // 1), "source_rate"),
        (lambda rows: rows.assign(u=1000 * rows["u"]), "--scale"),
        (lambda rows: rows.assign(u=rows["u"].mask(rows.index == 150, -9999)), "--missing_values"),
    ],
)
def test_unfit_samples_end_it(model, change, cause):
    stream, frame = model.stream(), change(recording(2400))
    with pytest.raises(DomainBedError, match=cause):
        for start in range(0, len(frame), 100):
            stream.push(frame[start : start + 100])
        stream.close()
    with pytest.raises(DomainBedError, match="ended"):
        stream.push(frame[:1])


@pytest.mark.parametrize(
    ("stored", "options", "cause"),
    [
        ({"clips": "pad"}, {}, "clip"),
        ({"kind": "table", "window": None, "stride": None}, {}, "windows"),
        ({"rate": 50}, {}, "source_rate=50"),
        ({}, {"source_rate": 100}, "resampled"),
        ({}, {"labels": "labels.csv"}, "labels"),
    ],
)
def test_what_cannot_be_streamed(model, monkeypatch, stored, options, cause):
    monkeypatch.setitem(model.description, "preprocessing", model.description["preprocessing"] | stored)
    with pytest.raises(DomainBedError, match=cause):
        model.stream(**options)
