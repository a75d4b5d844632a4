"""Whether new data is what a model was trained on: in its columns, its rate and its units."""

import shlex
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from domainbed.datasets.body_units import infer_body_units
from domainbed.errors import DomainBedError, note
from domainbed.networks.base import Standardize
from domainbed.preparing.clocks import OTHER_RATE, in_unit_of
from domainbed.preparing.files import PathPattern
from domainbed.preparing.names import USUAL_NAMES, is_named, is_time_name, listing
from domainbed.preparing.reading import Reader
from domainbed.preparing.recipe import ROLES, TICKS_PER_SECOND, FileFormat
from domainbed.preparing.units import FEWEST_ROWS, scale_report, sensors_of

_SHARE = 1 / 3  # of a recording's examples must show a fault: a fall or a spike is brief
_BEYOND = 3  # times the most, or the least, that any class of any file had in training
_BEYOND_ALONE = 6  # for a channel that is no sensor's axis: people and sites differ more in those
_SCATTERED = 30  # times: what chance alone does not put between two columns, or two axes
_OFFSET = 20  # training's standard deviations
_MOVING, _FLAT = 0.4, 1e-6  # of training's standard deviation, within one window
_FAINT_SENSOR, _FAINT_AXIS = 1 / 20, 1 / 150  # of its usual size, for each unit of movement beside it
_TINY = 1e-60
_VALUES_AT_ONCE = 1 << 22


def check_flags_took(reader: Reader, given: Mapping[str, Any], file: str) -> None:
    """A stored column or pattern may be absent from new files, but not one that was just asked for."""
    for role in (*ROLES, "time", "path", "sensor"):
        if role in given and role not in reader.schema.columns:
            raise DomainBedError(f"{file or 'the DataFrame'} has no column {given[role]!r} for --{role}.")
    if "pattern" in given and PathPattern(given["pattern"]).match_end(Path(file)) is None:
        raise DomainBedError(f"{file} does not fit --pattern {given['pattern']}: correct the pattern.")


def check_columns(reader: Reader) -> None:
    """New recordings need no label or domain, but may have one under another name, and need training's clock."""
    schema, recipe = reader.schema, reader.recipe
    if schema.kind != "windows":
        return
    guesses = {
        role: next((name for name in schema.left_out if is_named(name, usual)), None)
        for role, usual in USUAL_NAMES.items()
        if getattr(recipe, role) and role not in schema.columns and not reader.names[role].names
    }
    clock = next(filter(is_time_name, schema.left_out), None)
    flags = " ".join(f"--{role} {shlex.quote(name)}" for role, name in guesses.items() if name)
    is_untimed = "time" not in schema.columns and not recipe.source_rate
    if reader.trained_step and is_untimed and (recipe.time or clock):
        named = f"--time {shlex.quote(clock)} {flags}".strip() if clock else "--time"
        reader.file_format.stop(
            "rates",
            f"no clock was read, so the rows may not be at the model's rate: name it with {named}, "
            "or state their rate with --source_rate.",
        )
    if lost := [role for role in ("domain", "recording") if guesses.get(role)]:
        absent = " or ".join(getattr(recipe, role) for role in lost)
        reader.file_format.stop(
            "gaps", f"there is no column {absent}, so windows would mix recordings: pass {flags}."
        )
    elif guesses.get("label"):
        note(f"No label is read, as there is no column {recipe.label}. If it is renamed, pass {flags}.")


def check_rate(reader: Reader, is_stated: bool) -> None:
    """Of rows that could not be brought to the model's rate. `is_stated` is whether --source_rate was given."""
    trained, recipe, notes = reader.trained_step, reader.recipe, reader.notes
    if recipe.rate:
        return
    if is_stated and not (
        trained and any(in_unit_of(1 / hz, trained) for hz in recipe.source_rates().values())
    ):
        advice = _resampling(trained) if trained else "give it as --rate"
        raise DomainBedError(
            f"the model has no stored rate to which --source_rate could bring the rows: {advice}."
        )
    if not trained:
        return
    if not notes.rates and (coarse := [file for file in notes.clocks if file not in notes.spacing]):
        reader.file_format.stop(
            "rates",
            f"times repeat in {listing(coarse, 3)}, so they show no rate: state it with --source_rate.",
        )
    for file, step in (notes.spacing | notes.odd_spacing).items():
        # As in `prepare`, so that a model takes every file that it could have been trained on.
        if not 1 / OTHER_RATE <= step / (in_unit_of(step, trained) or trained) <= OTHER_RATE:
            advice = "if that clock counts samples, state their rate with --source_rate"
            reader.file_format.stop(
                "rates",
                f"rows are {step:.4g} apart in {file}, and were {trained:.4g} in training: "
                f"{advice if step == 1 else _resampling(trained)}.",
            )


def _resampling(step: float) -> str:
    rate = next((ticks / step for ticks in TICKS_PER_SECOND.values() if ticks > step), 1 / step)
    return f"resample them with --rate {rate:.4g}"


def check_array_units(
    batch: Tensor, algorithm: nn.Module, description: Mapping[str, Any], accept: Any
) -> None:
    """`batch` holds finished examples."""
    if (
        description["preprocessing"]["kind"] not in ("windows", "table")
        or "units" in FileFormat(accept=accept).accept
    ):
        return
    units = UnitCheck(algorithm, description)
    for part in batch.split(max(1, _VALUES_AT_ONCE // batch[0].numel())):
        units.observe(part.reshape(*part.shape[:2], -1).mT.cpu().numpy())
    if problem := units.problem():
        raise DomainBedError(
            f'{problem} An array takes no --scale, so convert it yourself; if it is right, pass accept=["units"].'
        )


class _Moments(NamedTuple):
    mean: np.ndarray
    std: np.ndarray

    @property
    def size(self) -> np.ndarray:
        return np.hypot(self.mean, self.std)


class _Sensor(NamedTuple):
    """Three axes, or a lone channel. Its size is the root mean square, which turning it does not change."""

    channels: list[int]
    usual: float
    least: float
    most: float


@dataclass
class _Tally:
    """Of one subject in one file: sums over its examples."""

    examples: int = 0
    rows: int = 0  # of each
    filled: Any = 0  # by channel: the examples that have a value
    means: Any = 0.0
    squares: Any = 0.0
    large: Any = 0  # by sensor: the examples in which it is beyond its `most`
    movement: Any = 0  # by channel: those in which its body unit moves; in which it is faint then; and flat

    @property
    def moments(self) -> _Moments:
        """NaN for a channel with too few values to judge."""
        count = np.where(self.filled * self.rows >= FEWEST_ROWS, self.filled, np.nan)
        mean = self.means / count
        return _Moments(mean, np.sqrt(np.maximum(self.squares / count - mean**2, 0)))


class UnitCheck:
    """Finds sensors that are in other units than in training, or are dead.

    A new person is no mismatch, nor is one who only sits. So a sensor is too weak only where it should read
    a constant, such as gravity, or while the sensors beside it move.
    """

    def __init__(self, algorithm: nn.Module, description: Mapping[str, Any]) -> None:
        shape, preprocessing = description["input_shape"], description["preprocessing"]
        self._is_table = preprocessing["kind"] == "table"
        self._names = description["channel_names"] or [f"channel {number}" for number in range(shape[0])]
        self._trained = _trained_moments(algorithm, shape[0])
        self._sensors = list(self._expected_sizes(preprocessing.get("magnitudes")))
        can_move = not self._is_table and shape[-1] >= FEWEST_ROWS
        self._body_units = [np.array(unit) for unit in infer_body_units(self._names) if can_move]
        self._tallies: dict[tuple[str, str], _Tally] = {}

    def observe(self, values: np.ndarray, file: str = "", subject: str = "") -> None:
        """`values` is (example, channel), or (example, time, channel)."""
        values = values.reshape(len(values), -1, values.shape[-1])
        means, spreads = values.mean(axis=1, dtype=float), values.std(axis=1, dtype=float)
        squares = means**2 + spreads**2
        sizes = ((np.sqrt(squares[:, each.channels].sum(axis=1)), each.most) for each in self._sensors)
        tally = self._tallies.setdefault((file, subject), _Tally())
        tally.examples += len(values)
        tally.rows = values.shape[1]
        tally.filled += (~np.isnan(means)).sum(axis=0)
        tally.means += np.nansum(means, axis=0)
        tally.squares += np.nansum(squares, axis=0)
        tally.large += np.array(
            [((size > most) & (size != 1)).sum() for size, most in sizes]
        )  # 1: a rare yes
        tally.movement += self._movement(spreads, squares)

    def problem(self, is_scaled: bool = False) -> str | None:
        """The first fault, with its remedy. `is_scaled` is whether --scale is in use already."""
        subjects = Counter(file for file, _ in self._tallies)
        for (file, subject), tally in self._tallies.items():
            if tally.examples * tally.rows < FEWEST_ROWS:
                continue
            name = f"subject {subject}" if subjects[file] > 1 else file or "the input"
            moving, faint, flat = tally.movement
            enough = np.maximum(_SHARE * moving, max(tally.examples / 10, 2))
            if dead := [self._names[channel] for channel in np.flatnonzero(flat > enough)]:
                return f"in {name}, nothing changes in {listing(dead, 6)} while other axes move: the sensor seems dead."
            factors = dict(self._rescaled(tally, faint > enough))
            if offset := self._offset(tally.moments, factors):
                return f"in {name}, {offset}"
            for times in factors.values():
                alike = [
                    channel for some, each in factors.items() if 1 / 2 < each / times < 2 for channel in some
                ]
                where = f"@{subject if subjects[file] > 1 else file}" * (len(self._tallies) > 1)
                return scale_report(
                    self._names, sorted(set(alike)), name, times, "training", where, is_scaled
                )
        return None

    def _expected_sizes(self, magnitudes: Sequence[Any] | None) -> Iterator[_Sensor]:
        """`prepare` stores each sensor's lowest, overall and highest size. Without those, moments must do."""
        trained = self._trained
        if not magnitudes and trained:
            sizes = [(each, float(np.linalg.norm(trained.size[each]))) for each in sensors_of(self._names)]
            magnitudes = [(channels, 0.0, size, 2 * size) for channels, size in sizes]
        for channels, low, usual, high in magnitudes or ():
            is_triple = len(channels) > 1
            constant = float(np.linalg.norm(trained.mean[channels])) if trained else 0.0
            has_gravity = is_triple and low > 0.7 * usual and "acc" in self._names[channels[0]].lower()
            beyond = _BEYOND if is_triple else _BEYOND_ALONE
            if has_gravity or constant > (0.5 if is_triple else 0.9) * usual:
                least = (low or constant) / beyond
            else:
                least = low / _SCATTERED if self._is_table else 0.0
            if usual:
                yield _Sensor(channels, usual, least, high * beyond)

    def _movement(self, spreads: np.ndarray, squares: np.ndarray) -> np.ndarray:
        """The three counts of `_Tally.movement`, from each example's spread and mean square by channel."""
        counts = np.zeros((3, spreads.shape[1]), int)
        if not (trained := self._trained):
            return counts
        for unit in self._body_units:  # (sensor, axis)
            std, usual = trained.std[unit], trained.size[unit] ** 2 + _TINY
            by_sensor = (spreads[:, unit] ** 2).sum(axis=2) / ((std**2).sum(axis=1) + _TINY)
            liveliest = np.sqrt((by_sensor * std.any(axis=1)).max(axis=1))
            moving = liveliest > _MOVING
            own, scale = squares[moving][:, unit], liveliest[moving, None, None]
            sensor_size = np.sqrt(own.sum(axis=2) / usual.sum(axis=1))[..., None]
            faint = (np.sqrt(own / usual) < _FAINT_AXIS * scale) | (sensor_size < _FAINT_SENSOR * scale)
            counts[0, unit] = moving.sum()
            counts[1, unit] = (faint & (std > 0)).sum(axis=0)
            counts[2, unit] = (spreads[moving][:, unit] < _FLAT * std).sum(axis=0)
        return counts

    def _rescaled(self, tally: _Tally, faint: np.ndarray) -> Iterator[tuple[tuple[int, ...], float]]:
        """Channels that seem to be in another unit, and how many times their size in training they have."""
        size, trained = tally.moments.size, self._trained
        for (channels, usual, least, _), count in zip(self._sensors, tally.large):
            if np.isnan(own := float(np.linalg.norm(size[channels]))):
                continue
            large = count > _SHARE * tally.filled[channels].min()
            if large and trained and trained.std[channels].all():
                ratios = size[channels] / trained.size[channels]
                if (ratios > ratios.max() / _SCATTERED).sum() == 1:  # one axis, and not its sensor
                    yield (channels[ratios.argmax()],), ratios.max()
                    continue
            if large or 0 < own < least:
                yield tuple(channels), own / usual
            elif trained and (axes := [channel for channel in channels if faint[channel]]):
                yield tuple(axes), float(np.linalg.norm(size[axes]) / np.linalg.norm(trained.size[axes]))

    def _offset(self, found: _Moments, factors: Mapping[tuple[int, ...], float]) -> str | None:
        """A channel that is too large without varying more has another zero. So has a lone one far from its mean."""
        if not (trained := self._trained):
            return None
        large = [
            some[0] for some, times in factors.items() if len(some) == 1 and times > 1 and not self._is_table
        ]
        shifted = [channel for channel in large if found.std[channel] < _BEYOND * trained.std[channel]]
        if not factors:
            far = (trained.std > 0) & (np.abs(found.mean - trained.mean) > _OFFSET * trained.std)
            shifted = [
                each.channels[0]
                for each in self._sensors
                if len(each.channels) == 1 and far[each.channels[0]]
            ]
        for channel in shifted:
            mean, usual = found.mean[channel], trained.mean[channel]
            return (
                f"{self._names[channel]} averages {mean:.3g}, and did {usual:.3g} ± {trained.std[channel]:.2g} in "
                f"training: an offset of {mean - usual:+.3g}. Correct its zero, or its unit with --scale."
            )
        return None


def _trained_moments(algorithm: nn.Module, channels: int) -> _Moments | None:
    """Those by which the model standardises its inputs. A channel that never varied has a `std` of 0."""
    for layer in algorithm.modules():
        if isinstance(layer, Standardize) and len(layer.mean) >= channels and (layer.std != 1).any():
            mean, std = (each[:channels].cpu().double().numpy() for each in (layer.mean, layer.std))
            return _Moments(mean, np.where(std == 1, 0, std))
    return None
