"""Channels' units: the factors of --scale, and subjects or files that seem to need one."""

import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from domainbed.datasets.body_units import infer_body_units
from domainbed.errors import DomainBedError, warn
from domainbed.preparing.names import NO_NAME, column_key, listing, lookalike_key, path_ends_with
from domainbed.preparing.recipe import FileFormat, positive_number

_FAR = 4  # times
_SPREADS = 7  # median deviations: people differ much in some channels, and little in others
FEWEST_ROWS = 8
_MOST_WARNINGS = 3
_MOST_STORED = 200
_CONVERSIONS = {9.81: "m/s² and g", 57.3: "degrees and radians", 1000: "a unit and its thousandth"}


@dataclass
class _Factor:
    word: str
    channels: str
    where: str  # a subject or the end of a path; empty for everywhere
    factor: float
    used: bool = False

    def fits(self, channel: str) -> bool:
        patterns = (self.channels, *self.channels.split(","))
        return any(fnmatchcase(column_key(channel), column_key(one).replace("[", "[[]")) for one in patterns)

    def applies(self, subject: str, paths: Sequence[Path]) -> bool:
        is_subject = lookalike_key(self.where) == lookalike_key(subject)
        return not self.where or is_subject or any(path_ends_with(path, self.where) for path in paths)


class Scales:
    """From words `[CHANNELS[@WHERE]=]FACTOR`. Where several fit a channel, the last holds."""

    def __init__(self, words: Sequence[str]) -> None:
        self._factors = []
        for word in words:
            target, _, factor = word.rpartition("=")
            channels, _, where = target.partition("@")
            sign = -1 if factor.startswith("-") else 1  # turns an axis round
            number = sign * positive_number("scale", factor.removeprefix("-"))
            self._factors.append(_Factor(word, channels or "*", where, number))

    def __bool__(self) -> bool:
        return bool(self._factors)

    def factors(self, channels: Sequence[str], subject: str, paths: Sequence[Path]) -> np.ndarray:
        factors = np.ones(len(channels))
        for one in self._factors:
            if one.applies(subject, paths) and any(fitting := list(map(one.fits, channels))):
                factors[fitting], one.used = one.factor, True
        return factors

    def check_channels(self, channels: Sequence[str]) -> None:
        for one in self._factors:
            if not any(map(one.fits, channels)):
                raise DomainBedError(f"--scale {one.word} fits none of the channels, {listing(channels)}.")

    def check_used(self) -> None:
        for one in self._factors:
            if not one.used:
                raise DomainBedError(f"--scale {one.word}: there is no subject or file {one.where}.")


class Magnitudes:
    """A magnitude is a root mean square: over a sensor's three axes, which turning it does not change."""

    def __init__(self, channels: Sequence[str]) -> None:
        self._names, self._sensors = channels, sensors_of(channels)
        self._sums: dict[
            tuple[str, int, int], np.ndarray
        ] = {}  # each channel's count, then its sum of squares

    def observe(self, file: str, inputs: np.ndarray, subjects: np.ndarray, labels: np.ndarray) -> None:
        """`inputs` is (example, channel) or (example, time, channel); `subjects` and `labels` are codes."""
        values = inputs.reshape(len(inputs), -1, inputs.shape[-1])
        missing = np.isnan(values)
        values = np.where(missing, 0, values) if missing.any() else values
        each = np.hstack([(~missing).sum(axis=1), np.einsum("etc,etc->ec", values, values, dtype=float)])
        keys, group = np.unique(np.stack([subjects, labels], axis=1), axis=0, return_inverse=True)
        sums = np.zeros((len(keys), each.shape[1]))
        np.add.at(sums, group.ravel(), each)
        for (domain, label), some in zip(keys.tolist(), sums):
            self._sums[file, domain, label] = self._sums.get((file, domain, label), 0) + some

    def check(self, subject_names: Sequence[str], file_format: FileFormat, is_scaled: bool) -> None:
        """Each class is compared with itself, since sitting is quieter than running in any unit."""
        if not self._sums:
            return
        sensors, sums = self._sensors, self._table()
        by_subject = _logarithms(sums, sensors).groupby(level=["domain", "label"])
        # A subject is far out only if nearly all its files are.
        high, low = (
            by_subject.quantile(0.2, interpolation="lower"),
            by_subject.quantile(0.8, interpolation="higher"),
        )
        subjects = [one for one in _outliers(high) if one[2] > 1] + [
            one for one in _outliers(low) if one[2] < 1
        ]
        others = sums.drop(index=[code for code, _, _ in subjects], level="domain")
        files = _outliers(_logarithms(others.groupby(level=["file", "label"]).sum(), sensors))
        names = ["" if code == NO_NAME else subject_names[code] for code, _, _ in subjects]
        found = [("the domain ", name, odd, times) for name, (_, odd, times) in zip(names, subjects) if name]
        reports = []
        for noun, name, odd, times in [*found, *(("", *file) for file in files)]:
            channels = [channel for sensor in odd for channel in sensors[sensor]]
            reports.append(
                scale_report(
                    self._names, channels, f"{noun}{name}", times, "the others", f"@{name}", is_scaled
                )
            )
            # Sites may truly differ tenfold in one column, and a sensor that is left lying is faint.
            known = known_conversion(times, self._names[channels[0]])
            if known and (known == 1000 or len(sensors[odd[0]]) > 1):
                file_format.stop("units", reports[-1])
        for report in reports[:_MOST_WARNINGS]:
            warn(report)

    def summary(self) -> list[Any] | None:
        """For each sensor: its channels, and its lowest, overall and highest magnitude."""
        if not self._sums or len(sensors := self._sensors) > _MOST_STORED:
            return None
        sums = self._table()
        overall = _magnitudes(sums.sum().to_frame().T, sensors)[0]
        each = _magnitudes(sums, sensors)
        sizes = np.nan_to_num([np.fmin.reduce(each), overall, np.fmax.reduce(each)])
        return [[sensor, *own] for sensor, own in zip(sensors, sizes.T.tolist())]

    def _table(self) -> pd.DataFrame:
        index = pd.MultiIndex.from_tuples(list(self._sums), names=["file", "domain", "label"])
        return pd.DataFrame(np.stack(list(self._sums.values())), index=index)


def sensors_of(names: Sequence[str]) -> list[list[int]]:
    """The channels that share a unit: each sensor's three axes, and every other channel alone."""
    triples = [triple for unit in infer_body_units(names) for triple in unit]
    taken = {channel for triple in triples for channel in triple} | {
        channel for channel, name in enumerate(names) if "=" in name  # a category has no unit
    }  # fmt: skip
    return triples + [[channel] for channel in range(len(names)) if channel not in taken]


def known_conversion(times: float, channel: str) -> float | None:
    size = max(times, 1 / times)
    known = next((factor for factor in _CONVERSIONS if 1 / 1.3 < size / factor < 1.3), None)
    return None if known == 9.81 and "gyr" in channel.lower() else known


def scale_report(
    all_names: Sequence[str],
    channels: Sequence[int],
    subject: str,
    times: float,
    others: str,
    where: str,
    is_scaled: bool,
) -> str:
    """`where` is the `@` part of the --scale that it advises."""
    names = [all_names[channel] for channel in sorted(channels)]
    size, known = max(times, 1 / times), known_conversion(times, names[0])
    factor = f"{'1/' * bool(times > 1)}{known or float(f'{size:.2g}'):g}"
    target = "*" if len(names) == len(all_names) else ",".join(names)
    fix = f"pass --scale {shlex.quote(f'{target}{where}={factor}')}"
    return (
        f"in {subject}, the values of {listing(names, 6)} are {float(f'{times:.2g}'):g} times those of {others}"
        f"{f', as between {_CONVERSIONS[known]}' if known else ''}. "
        f"If the units differ, {f'multiply their --scale by {factor}' if is_scaled else fix}."
    )


def _magnitudes(sums: pd.DataFrame, sensors: Sequence[Sequence[int]], fewest: int = 1) -> np.ndarray:
    """NaN where a channel has under `fewest` values."""
    counts, squares = np.hsplit(sums.to_numpy(), 2)
    means = squares / np.where(counts >= fewest, counts, np.nan)
    return np.sqrt(
        np.array([means[:, sensor].sum(axis=1) for sensor in sensors]).reshape(len(sensors), len(sums)).T
    )


def _logarithms(sums: pd.DataFrame, sensors: Sequence[Sequence[int]]) -> pd.DataFrame:
    magnitudes = _magnitudes(sums, sensors, FEWEST_ROWS)
    return pd.DataFrame(np.log(np.where(magnitudes > 0, magnitudes, np.nan)), index=sums.index)


def _outliers(logarithms: pd.DataFrame) -> list[tuple[Any, list[int], float]]:
    """Of a table indexed by (name, label): each name that is far out, its sensors that are, and by what factor."""
    if logarithms.empty:
        return []
    by_label = logarithms.groupby(level="label")
    usual = by_label.quantile(0.5, interpolation="lower").where(by_label.count() > 1)
    offsets = logarithms.sub(usual, level="label")
    spreads = offsets.abs().groupby(level="label").quantile(0.5, interpolation="lower")
    spreads = spreads.reindex(offsets.index, level="label").groupby(level=0).median()
    offsets, limits = offsets.groupby(level=0).median(), np.fmax(math.log(_FAR), _SPREADS * spreads)
    far = offsets.where(offsets.abs() > limits).dropna(how="all")
    found = []
    for name, row in far.iterrows():
        worst = row[row.abs().idxmax()]
        alike = row[(row - worst).abs() < math.log(2)]
        found.append((name, alike.index.tolist(), math.exp(alike.median())))
    return sorted(found, key=lambda one: -abs(math.log(one[2])))
