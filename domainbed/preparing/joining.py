"""One or more sensors as rows on one clock: the first sensor's, or an even one at `--rate`.

The rows are sorted into tracks, one for each sensor of each recording. The tracks are then read side by side,
filtered against aliasing, interpolated, and never across a gap.
"""

import dataclasses
import functools
import math
import pickle
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import IO

import numpy as np

from domainbed.errors import DomainBedError
from domainbed.preparing.clocks import (
    SAME_RATE,
    STEPS_TO_JUDGE,
    Clock,
    TimeReader,
    likely_unit,
    step_to_resample_at,
    usual_step,
)
from domainbed.preparing.names import NO_NAME
from domainbed.preparing.recipe import TICKS_PER_SECOND, FileFormat, Recipe, check_example_size
from domainbed.preparing.stages import DISAGREEING, INCOMPLETE, UNCOVERED, Notes, Rows, Samples, Stage

ROWS_AT_ONCE = 1 << 16
BY_ROW = "row"  # the unit of time where there is neither a clock nor a stated rate
MAX_RATIO = 1000  # between a sensor's rate and the one that it is read at
_SAME_INSTANT = 1e-3  # of a step
_BYTES_IN_MEMORY = 1 << 26


class Track:
    """The rows of one sensor in one recording, up to where its clock starts again. They wait in `spool`."""

    def __init__(self, spool: IO[bytes], first_row: int) -> None:
        self.first_row = first_row
        self.count = 0
        self.steps = np.empty(0)  # the first steps in time
        self.first_time, self.last_time, self.last_sample = np.nan, np.nan, 0
        self._spool = spool
        self._offsets: list[int] = []

    def add(self, samples: Samples) -> None:
        if len(self.steps) < STEPS_TO_JUDGE:
            steps = np.diff(samples.time[:STEPS_TO_JUDGE], prepend=self.last_time)
            self.steps = np.append(self.steps, steps[~np.isnan(steps)])[:STEPS_TO_JUDGE]
        if not self.count:
            self.first_time = samples.time[0]
        self.count += len(samples)
        self.last_time, self.last_sample = samples.time[-1], samples.sample[-1]
        self._offsets.append(self._spool.seek(0, 2))
        pickle.dump(samples, self._spool, pickle.HIGHEST_PROTOCOL)

    def blocks(self) -> Iterator[Samples]:
        for offset in self._offsets:
            self._spool.seek(offset)
            yield pickle.load(self._spool)


class Tracks:
    """Use as a context manager: all but the first 64 MiB wait in a temporary file."""

    def __init__(self, where: str) -> None:
        self._where = where
        self.by_stream: dict[tuple[int, int], dict[str, list[Track]]] = {}  # then by sensor

    def __enter__(self) -> "Tracks":
        self._spool = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY)
        return self

    def __exit__(self, *exception: object) -> None:
        self._spool.close()

    def add(self, sensor: str, rows: Rows, rate: float | None) -> None:
        """With a `rate` the rows have no clock, and are timed from the start of their track."""
        for stream, places in rows.streams():
            tracks = self.by_stream.setdefault(stream, {}).setdefault(sensor, [])
            if rate:  # other rows came between
                begins = np.diff(rows.sample[places], prepend=tracks[-1].last_sample if tracks else -1) != 1
            else:
                begins = np.diff(rows.time[places], prepend=tracks[-1].last_time if tracks else np.inf) < 0
            if begins.sum() > max(2, len(places) / 3):
                problem, fix = (
                    ("subjects are interleaved", "give --time")
                    if rate
                    else ("time runs backwards", "sort them")
                )
                raise DomainBedError(
                    f"{self._where}: in the rows{f' of {sensor}' * bool(sensor)} from {rows.row[places[0]]}, "
                    f"{problem}: {fix}, or tell recordings apart with --recording."
                )
            for number, some in enumerate(np.split(places, np.flatnonzero(begins))):
                if number:
                    tracks.append(Track(self._spool, int(rows.row[some[0]])))
                if len(some):
                    time = (tracks[-1].count + np.arange(len(some))) / rate if rate else rows.time[some]
                    kept = {name: getattr(rows, name)[some] for name in ("row", "stamp", "values", "sample")}
                    tracks[-1].add(Samples(**kept, label=rows.label[some].astype(np.int32), time=time))


@dataclass(frozen=True)
class Sampled:
    values: np.ndarray
    covered: np.ndarray  # False before the track, after it and within its gaps
    nearest: Samples
    labels_around: np.ndarray  # (2, time): of the samples before and after


class Sampler:
    """Reads a track at times that are about `step` apart, and that rise from call to call."""

    def __init__(self, blocks: Iterator[Samples], clock: Clock, step: float, has_markers: bool) -> None:
        self._blocks, self._clock, self._step, self._has_markers = blocks, clock, step, has_markers
        self._held = next(blocks)
        self._taps = _low_pass(round(step / clock.step, 3)) if step > SAME_RATE * clock.step else None
        self._margin = 1 + (0 if self._taps is None else len(self._taps) // 2)

    def at(self, times: np.ndarray) -> Sampled:
        near = self._around(times[0], times[-1])
        values = near.values if self._taps is None else self._filtered(near, self._taps)
        following = np.searchsorted(near.time, times)
        before, after = np.maximum(following - 1, 0), np.minimum(following, len(near) - 1)
        since, span = times - near.time[before], near.time[after] - near.time[before]
        nearest = np.where(2 * since <= span, before, after)
        distance = np.abs(near.time[nearest] - times) / self._clock.step
        between = (span > 0) & ~self._clock.is_gap(span) & (distance > _SAME_INSTANT)
        share = (since / np.where(between, span, 1))[:, None]
        blended = (1 - share) * values[before] + share * values[after]
        samples = near[nearest]
        if self._has_markers:  # one that lies between the samples that are read goes to the nearest time
            marked = near[near.label != NO_NAME]
            first, end = (
                np.searchsorted(marked.time, times + half) for half in (-self._step / 2, self._step / 2)
            )
            samples.label[first < end] = marked.label[first[first < end]]
        return Sampled(
            values=np.where(between[:, None], blended, values[nearest]).astype(np.float32),
            covered=between | (distance <= 0.5),  # a sample stands for half a step on either side
            nearest=samples,
            labels_around=near.label[[before, after],],
        )

    def _around(self, start: float, end: float) -> Samples:
        """The samples from `start` to `end`, with enough on both sides for the filter."""
        while True:
            first, last = np.searchsorted(self._held.time, [start, end])
            self._held = self._held[max(0, first - self._margin) :]
            wanted = last - max(0, first - self._margin) + self._margin
            if wanted <= len(self._held) or (block := next(self._blocks, None)) is None:
                return self._held[:wanted]
            self._held = Samples.joined([self._held, block])

    def _filtered(self, samples: Samples, taps: np.ndarray) -> np.ndarray:
        """Each run between gaps and missing values is filtered alone, mirrored at its ends."""
        from scipy.ndimage import convolve1d

        gaps = self._clock.is_gap(np.diff(samples.time))
        channels = []
        for channel in samples.values.T:
            runs = np.split(channel, np.flatnonzero(gaps | np.diff(np.isnan(channel))) + 1)
            channels.append(np.concatenate([convolve1d(run, taps, mode="mirror") for run in runs]))
        return np.stack(channels, axis=1)


@functools.lru_cache(64)
def _low_pass(ratio: float) -> np.ndarray:
    """The filter of `scipy.signal.resample_poly`, for a rate `ratio` times lower."""
    from scipy.signal import firwin

    return firwin(2 * math.ceil(10 * ratio) + 1, 1 / ratio, window=("kaiser", 5.0))


@dataclass(eq=False)
class Joiner:
    """Joins the `sensors` of one file, or of one recording's files, which `where` names in messages."""

    where: str
    sensors: Sequence[str]
    recipe: Recipe
    file_format: FileFormat
    predicting: bool
    trained_step: float | None  # between a model's rows, to which other rates are brought

    def join(self, read: Iterable[tuple[str, Rows]], times: TimeReader | None) -> Stage[Rows]:
        """The sensors' channels side by side. `times` is what reads the first one's clock, if all have one."""
        self._notes, rates = Notes(), self._stated_rates()
        with Tracks(self.where) as tracks:
            for sensor, rows in read:
                if times:
                    tracks.add(sensor, rows[rows.usable], None)
                else:  # a row that is dropped must keep its place
                    tracks.add(sensor, rows, rates[sensor] or 1)
            self._settle_unit(times, rates)
            if not tracks.by_stream:
                self._notes.incomplete.setdefault(self.where, self.sensors[0])
            for (domain, recording), by_sensor in tracks.by_stream.items():
                for together in self._side_by_side(by_sensor):
                    for samples, usable, begins in self._joined(together):
                        count = len(samples)
                        check_example_size((samples.values.shape[1], self.recipe.window or 1))
                        codes = {"domain": np.full(count, domain), "recording": np.full(count, recording)}
                        yield Rows(
                            **vars(samples), **codes, usable=usable, breaks=(np.arange(count) == 0) & begins
                        )
        return self._notes

    def _stated_rates(self) -> dict[str, float | None]:
        recipe = self.recipe
        stated = {recipe.renamed(sensor): rate for sensor, rate in recipe.source_rates().items()}
        rates = {sensor: stated.get(sensor) or stated.get("") for sensor in self.sensors}
        if stated and (lacking := [sensor for sensor, rate in rates.items() if not rate]):
            if not self.predicting:
                raise DomainBedError(f"--source_rate gives no rate for {lacking[0] or self.where}.")
            return dict.fromkeys(self.sensors, recipe.rate or stated.get([*recipe.sensors, ""][0]))
        return rates

    def _settle_unit(self, times: TimeReader | None, rates: Mapping[str, float | None]) -> None:
        """That of the tracks' times, or None if it is unknown."""
        in_seconds = self.recipe.source_rate or (times and times.in_seconds)
        unit = "s" if in_seconds else self.file_format.time_unit if times else BY_ROW
        self._unit = self._guessed_unit = unit
        self._rate = None if unit == BY_ROW else self.recipe.rate
        by_row = unit == BY_ROW or len(set(rates.values()) - {None}) == 1
        self._notes.events["joined by row" if by_row else "joined by time"] += 1
        if unit == BY_ROW and self.recipe.rate:
            self.file_format.stop(
                "rates",
                f"{self.where} has no clock, so its rows cannot be brought to {self.recipe.rate:g} Hz: "
                "name one with --time, or state their rate with --source_rate.",
            )

    def _side_by_side(self, by_sensor: dict[str, list[Track]]) -> Iterator[Sequence[Track]]:
        """The first track of each sensor, then the second, and so on."""
        if absent := [sensor for sensor in self.sensors if sensor not in by_sensor]:
            self._notes.incomplete.setdefault(self.where, absent[0])
            self._notes.dropped[INCOMPLETE] += sum(one.count for some in by_sensor.values() for one in some)
            return
        fewest, *_, most = sorted([*self.sensors, self.sensors[0]], key=lambda name: len(by_sensor[name]))
        if len(by_sensor[fewest]) < len(by_sensor[most]):
            raise DomainBedError(
                f"{self.where}: the sensor {most} starts again at its row {by_sensor[most][1].first_row}, and does so "
                f"more often than {fewest}. Sort the rows by time, or tell recordings apart with --recording."
            )
        for together in zip(*(by_sensor[sensor] for sensor in self.sensors)):
            counts = [f"{sensor} has {track.count:,}" for sensor, track in zip(self.sensors, together)]
            if self._unit == BY_ROW and len({track.count for track in together}) > 1:
                raise DomainBedError(
                    f"{self.where}: the sensors cannot be joined row by row, as {' and '.join(counts)} rows. "
                    "Name their clock with --time, or, if they start together, their rates with --source_rate."
                )
            if all(track.count > 1 for track in together):
                yield together
            else:
                self._notes.dropped[UNCOVERED] += together[0].count

    def _joined(self, tracks: Sequence[Track]) -> Iterator[tuple[Samples, np.ndarray, bool]]:
        """Pieces of all the channels, each with which rows are usable and whether it follows a break."""
        notes, lead = self._notes, tracks[0]
        steps = [self._usual_step(sensor, track) for sensor, track in zip(self.sensors, tracks)]
        if self.recipe.time and not self.recipe.source_rate:
            self._check_units(tracks, steps)
        step = self._output_step(steps, lead)
        resamples = bool(self._rate) or step != steps[0]
        clocks = [
            Clock.judged(track.steps[track.steps > 0], self.recipe.max_gap, (self.recipe.window or 1) * step / own)
            for track, own in zip(tracks, steps)
        ]  # fmt: skip
        if self.recipe.time and not self.recipe.source_rate and self._unit != BY_ROW:
            notes.add_clock(self.where, clocks[0], is_rate=not resamples)
            if not resamples:
                notes.add_steps(self.where, lead.first_row, notes.clocks[self.where], lead.steps)
        first, *others = (
            Sampler(track.blocks(), clock, step, self.recipe.at_events)
            for track, clock in zip(tracks, clocks)
        )
        size = max(1, int(ROWS_AT_ONCE * min(1, min(steps) / step)))
        pieces = self._stretches(lead, clocks[0], size)
        for number, (samples, begins) in enumerate(
            _evened(pieces, first, step, size) if resamples else pieces
        ):
            others_there = [sampler.at(samples.time) for sampler in others]
            covered, agreed = np.ones(len(samples), bool), np.ones(len(samples), bool)
            for sampled in others_there:
                covered &= sampled.covered
                labels = sampled.labels_around
                fits = (labels == samples.label) | (labels == NO_NAME) | (samples.label == NO_NAME)
                agreed &= fits.any(axis=0) | self.predicting
            notes.dropped[UNCOVERED] += int((~covered).sum())
            notes.dropped[DISAGREEING] += int((covered & ~agreed).sum())
            values = np.hstack([samples.values, *(sampled.values for sampled in others_there)])
            begins = not number or (begins and not self.recipe.clips)  # a clip goes on after a gap
            yield dataclasses.replace(samples, values=values), covered & agreed, begins

    def _stretches(self, track: Track, clock: Clock, size: int) -> Iterator[tuple[Samples, bool]]:
        """Pieces without a gap, each with whether it begins a stretch."""
        previous = -np.inf
        for block in track.blocks():
            steps = np.diff(block.time, prepend=previous)
            gaps, previous = clock.is_gap(steps), block.time[-1]
            self._notes.add_gaps(steps[gaps & np.isfinite(steps)])
            starts = sorted({*range(0, len(block), size), *np.flatnonzero(gaps).tolist()})
            for start, stop in zip(starts, [*starts[1:], len(block)]):
                yield block[start:stop], bool(gaps[start])

    def _usual_step(self, sensor: str, track: Track) -> float:
        if (track.steps == 0).mean() > 0.2:
            raise DomainBedError(
                f"{self.where}: times repeat in the rows{f' of {sensor}' * bool(sensor)} from row {track.first_row}. "
                "If the rows are of several sensors, name their column with --sensor; if the clock is coarse, "
                "state the rate with --source_rate."
            )
        return usual_step(track.steps[track.steps > 0])

    def _check_units(self, tracks: Sequence[Track], steps: list[float]) -> None:
        """Sensors record for about as long as each other, whatever their rates."""
        spans = [track.last_time - track.first_time for track in tracks]
        short, long = int(np.argmin(spans)), int(np.argmax(spans))
        times = spans[long] / spans[short]
        if steps[long] > steps[short] and any(2 / 3 < times / ticks < 1.5 for ticks in (1e3, 1e6, 1e9)):
            self.file_format.stop(
                "rates",
                f"{self.where}: the clock of {self.sensors[long]} spans {spans[long]:.4g} and that of "
                f"{self.sensors[short]} {spans[short]:.4g}, so they seem to count in different units. Convert one, "
                "or, if the sensors start together, state their rates with --source_rate.",
            )

    def _refuse_counter(self, lead: Track) -> None:
        if self._unit or (lead.steps == 1).mean() <= 0.95:
            return
        raise DomainBedError(
            f"{self.where}: the clock rises by 1 from row to row, so it may count samples. If it does, state their "
            f"rate with --source_rate; if not, give --time_unit as one of {', '.join(TICKS_PER_SECOND)}."
        )

    def _output_step(self, steps: list[float], lead: Track) -> float:
        step = steps[0]
        if rate := self._rate:
            self._refuse_counter(lead)
            # Each recording may count in its own unit. A slow sensor's step is easily taken for a finer unit.
            guesses = (likely_unit(own, rate) for own in sorted(steps))
            self._guessed_unit = self._unit or next(filter(None, guesses), self._guessed_unit)
            if self._guessed_unit is None:
                raise DomainBedError(
                    f"{self.where}: rows are {steps[0]:.4g} apart, and --rate needs to know in what unit. "
                    f"Pass --time_unit, with one of {', '.join(TICKS_PER_SECOND)}."
                )
            ticks = TICKS_PER_SECOND[self._guessed_unit]
            step = ticks / rate
            self._notes.rates.update(
                {f"{ticks / own:.3g} Hz": None for own in steps if not math.isclose(own, step, rel_tol=1e-4)}
            )
        elif self._unit != BY_ROW and (wanted := step_to_resample_at(step, self.trained_step)):
            self._refuse_counter(lead)
            self._notes.rates[f"{wanted / step:.3g} times the model's rate"] = None
            step = wanted
        if not all(1 / MAX_RATIO <= step / own <= MAX_RATIO for own in steps):
            raise DomainBedError(
                f"{self.where}: rows are {' and '.join(f'{own:.4g}' for own in steps)} apart, and cannot be read "
                f"{step:.4g} apart: the limit is a factor of {MAX_RATIO:,}. Check --rate and the clocks' units."
            )
        return step


def _evened(
    pieces: Iterator[tuple[Samples, bool]], sampler: Sampler, step: float, size: int
) -> Iterator[tuple[Samples, bool]]:
    """Each stretch read at even steps from its first sample."""
    start, done = 0.0, 0
    for piece, begins in pieces:
        if begins:
            start, done = piece.time[0], 0
        count = math.floor((piece.time[-1] - start) / step + 1e-3) + 1
        for first in range(done, count, size):
            times = start + step * np.arange(first, min(count, first + size))
            sampled = sampler.at(times)
            yield dataclasses.replace(sampled.nearest, values=sampled.values, time=times), not first
        done = count
