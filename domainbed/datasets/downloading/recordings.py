"""Cutting the sensor benchmarks' recordings into stored windows."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from itertools import pairwise, product
from pathlib import Path
from typing import Any

import numpy as np

from domainbed.datasets.downloading.installing import find_files, unpack
from domainbed.datasets.progress import progress
from domainbed.datasets.sensors import DSADS, PAMAP2, USCHAD, SensorBenchmark
from domainbed.datasets.store import StoreWriter
from domainbed.errors import DomainBedError

_PAMAP2_COLUMNS = 54
_PAMAP2_CHANNELS = [start + offset for start in (4, 21, 38) for offset in (0, 1, 2, 6, 7, 8, 9, 10, 11)]
_PAMAP2_ACTIVITIES = dict(zip((1, 2, 3, 4, 5, 6, 7, 12, 13, 16, 17, 24), PAMAP2.CLASSES))


def build_dsads(unpacked: Path, folder: Path) -> None:
    recordings = list(product(range(1, 9), range(1, 20)))
    segments = range(1, 61)
    files = _every_file(
        unpacked,
        r"(a\d\d/p\d/s\d\d\.txt)",
        [f"a{activity:02}/p{subject}/s{n:02}.txt" for subject, activity in recordings for n in segments],
    )
    with StoreWriter(folder, "windows") as writer:
        for number, (subject, activity) in enumerate(progress(recordings, "reading DSADS")):
            paths = [files[f"a{activity:02}/p{subject}/s{n:02}.txt"] for n in segments]
            windows = np.stack([_read_text(path, ",", len(DSADS.CHANNELS), DSADS.WINDOW) for path in paths])
            writer.add(_environment(DSADS, subject), windows, DSADS.CLASSES[activity - 1], number)
        _finish(writer, DSADS)


def build_uschad(unpacked: Path, folder: Path) -> None:
    trials = {
        f"Subject{subject}/a{activity}t{trial}.mat": (subject, activity)
        for subject, activity, trial in product(range(1, 15), range(1, 13), range(1, 6))
    }
    files = _every_file(unpacked, r"(Subject\d+/a\d+t\d\.mat)", trials)
    with StoreWriter(folder, "windows") as writer:
        # The label comes from the file's name: the field inside is misspelt in one file and wrong in another.
        for number, (name, (subject, activity)) in enumerate(progress(trials.items(), "reading USC-HAD")):
            windows = _windows(_read_mat(files[name]), USCHAD)
            writer.add(_environment(USCHAD, subject), windows, USCHAD.CLASSES[activity - 1], number)
        _finish(writer, USCHAD)


def build_pamap2(unpacked: Path, folder: Path) -> None:
    """One store for each way of treating dropped packets."""
    pattern = r"(Protocol/subject\d+\.dat)"
    if not find_files(unpacked, pattern):
        for inner in find_files(unpacked, r"PAMAP2_Dataset\.zip").values():
            unpack(inner, unpacked / "inner")
    subjects = {f"Protocol/subject{subject}.dat": subject for subject in range(101, 110)}
    files = _every_file(unpacked, pattern, subjects)
    bouts = (
        (subject, *bout)
        for name, subject in progress(subjects.items(), "reading PAMAP2")
        for bout in _bouts(_read_text(files[name], None, _PAMAP2_COLUMNS))
    )
    with ExitStack() as stack:
        writers = {
            policy: stack.enter_context(StoreWriter(folder / policy, "windows")) for policy in PAMAP2.POLICIES
        }
        for number, (subject, label, signal) in enumerate(bouts):
            for policy, writer in writers.items():
                windows = _windows(_interpolated(signal) if policy == "interpolate" else signal, PAMAP2)
                whole = ~np.isnan(windows).any(axis=(1, 2))
                writer.add(
                    _environment(PAMAP2, subject), windows[whole], label, number, [str(subject)] * whole.sum()
                )
        for policy, writer in writers.items():
            _finish(writer, PAMAP2, missing=policy)


def _bouts(rows: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Each unbroken stretch of one of the 12 activities."""
    activities = rows[:, 1]
    for start, end in pairwise([0, *np.flatnonzero(np.diff(activities)) + 1, len(rows)]):
        if label := _PAMAP2_ACTIVITIES.get(activities[start]):
            yield label, rows[start:end, _PAMAP2_CHANNELS]


def _interpolated(signal: np.ndarray) -> np.ndarray:
    filled = signal.copy()
    for channel in filled.T:
        if (gaps := np.isnan(channel)).any() and not gaps.all():
            channel[gaps] = np.interp(np.flatnonzero(gaps), np.flatnonzero(~gaps), channel[~gaps])
    return filled


def _windows(signal: np.ndarray, dataset: type[SensorBenchmark]) -> np.ndarray:
    starts = np.arange(0, len(signal) - dataset.WINDOW + 1, dataset.STRIDE)
    return signal[starts[:, None] + np.arange(dataset.WINDOW)]


def _environment(dataset: type[SensorBenchmark], subject: int) -> str:
    return next(name for name in dataset.ENVIRONMENTS if str(subject) in re.findall(r"\d+", name))


def _finish(writer: StoreWriter, dataset: type[SensorBenchmark], **more: Any) -> None:
    preprocessing = {"window": dataset.WINDOW, "stride": dataset.STRIDE, "rate_hz": dataset.RATE_HZ, **more}
    writer.finish(dataset.ENVIRONMENTS, dataset.CLASSES, dataset.CHANNELS, preprocessing)


def _every_file(unpacked: Path, pattern: str, expected: Iterable[str]) -> Mapping[str, Path]:
    files = {name: path for (name,), path in find_files(unpacked, pattern).items()}
    names = list(expected)
    if absent := [name for name in names if name not in files]:
        raise DomainBedError(
            f"the archive lacks {len(absent):,} of the dataset's {len(names):,} files, such as {absent[0]}: "
            "use the complete archive."
        )
    return files


def _read_text(path: Path, delimiter: str | None, columns: int, rows: int | None = None) -> np.ndarray:
    try:
        values = np.loadtxt(path, delimiter=delimiter, ndmin=2) if path.stat().st_size else np.empty((0, 0))
    except ValueError as error:
        raise _damaged(path, str(error).partition(";")[0]) from error
    if values.shape != (rows or len(values), columns):
        raise _damaged(path, f"it has {len(values)} rows of {values.shape[1]} values")
    return values


def _read_mat(path: Path) -> np.ndarray:
    from scipy.io import loadmat

    try:
        readings = loadmat(path, variable_names=["sensor_readings"])["sensor_readings"]
    except Exception as error:  # SciPy reports damage with exceptions of many types
        raise _damaged(path, f"{type(error).__name__}: {error}") from error
    if readings.shape[1:] != (len(USCHAD.CHANNELS),):
        raise _damaged(path, f"its readings have shape {readings.shape}")
    return readings


def _damaged(path: Path, why: str) -> DomainBedError:
    name = "/".join(path.parts[-3:])
    return DomainBedError(f"{name} is not in the dataset's format ({why}): use an unaltered archive.")
