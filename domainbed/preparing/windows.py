"""Rows to windows or clips, block by block. The result does not depend on where the blocks end."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from domainbed.errors import DomainBedError
from domainbed.preparing.clocks import STEPS_TO_JUDGE, Clock
from domainbed.preparing.names import NO_NAME
from domainbed.preparing.recipe import MAX_EXAMPLE_VALUES, Recipe
from domainbed.preparing.stages import CUT_OFF, LEFT_OVER, MISSING_VALUE, Examples, Notes, Rows, Stage

VALUES_AT_ONCE = 1 << 18
_BATCH_VALUES = 1 << 22
_OPEN_STREAMS = 1000
_ROWS_TO_JUDGE = 50_000


class Windower:
    """Cuts the file `where`. A window holds rows of one domain, recording and label, none missing, with no gap.

    With `timed` rows each (domain, recording) is a stream of its own, so that they may be interleaved.
    """

    def __init__(self, where: str, recipe: Recipe, timed: bool, predicting: bool) -> None:
        self.where, self.recipe, self.predicting, self._timed = where, recipe, predicting, timed
        self.window = recipe.window or 1
        self.stride = recipe.stride or self.window
        self.longest_fill = longest_fill(self.window) if recipe.missing == "interpolate" else 0
        self._clock = Clock(0, recipe.max_gap or np.inf)
        self._streams: dict[tuple[int, int], _Clip | _Stream] = {}
        self.notes = Notes()

    def cut(self, blocks: Iterable[Rows]) -> Stage[Examples]:
        blocks = _evenly(blocks)
        for block in self._after_judging_steps(blocks) if self._timed else blocks:
            yield from self.push(block)
        yield from self.close()
        return self.notes

    def push(self, rows: Rows) -> Iterator[Examples]:
        """The examples that these rows complete."""
        streams, new_stream = self._streams, _Clip if self.recipe.clips else _Stream
        for key, places in rows.streams() if self._timed else [((0, 0), np.arange(len(rows)))]:
            # The latest goes last.
            streams[key] = streams.pop(key) if key in streams else new_stream(self)
            yield from streams[key].push(rows[places])
            if len(streams) > _OPEN_STREAMS:
                yield from streams.pop(next(iter(streams))).close()

    def close(self) -> Iterator[Examples]:
        for stream in self._streams.values():
            yield from stream.close()
        self._check_clock()

    def judge(self, first: Rows) -> bool:
        """Settle what a gap is from a file's first rows. False if more of them could change that."""
        steps = first[:_ROWS_TO_JUDGE].steps_within_streams(not (self.predicting or self.recipe.at_events))
        if len(steps := steps[steps > 0][:STEPS_TO_JUDGE]):
            self._clock = Clock.judged(steps, self.recipe.max_gap, self.window)
        return len(steps) == STEPS_TO_JUDGE or len(first) >= _ROWS_TO_JUDGE

    def compare(self, rows: Rows, previous: Rows | None, gaps_break: bool = True) -> np.ndarray:
        """Where a row's names or time do not carry on from those of the row before."""

        def steps(name: str) -> np.ndarray:
            return np.diff(getattr(rows, name), prepend=getattr(previous or rows[:1], name))

        changes = (steps("domain") != 0) | (steps("recording") != 0)
        if not self.recipe.crosses_labels:
            changes |= steps("label") != 0
        self.notes.events.update(rows=len(rows), changes=changes.sum())
        if not self._timed:
            return changes
        step = steps("time")
        if self._clock.step:
            self.notes.add_steps(self.where, rows.row[0], self._clock, step[1:STEPS_TO_JUDGE])
        gaps, resets = self._clock.is_gap(step), step < 0
        self.notes.add_gaps(step[gaps & ~changes])
        self.notes.events.update(resets=(resets & ~changes).sum(), repeats=(step[1:] == 0).sum())
        return changes | resets | ((gaps | np.isnan(step)) & gaps_break)

    def _after_judging_steps(self, blocks: Iterator[Rows]) -> Iterator[Rows]:
        seen: list[Rows] = []
        for block in blocks:
            seen.append(block)
            if self.judge(Rows.joined(seen)):
                break
        return itertools.chain(seen, blocks)

    def _check_clock(self) -> None:
        events = self.notes.events
        if events["resets"] > max(2, events["rows"] / 3):
            raise DomainBedError(
                f"{self.where}, column {self.recipe.time}: time runs backwards in "
                f"{events['resets']:,} rows. Sort by time, or tell recordings apart with --recording."
            )
        if self._clock.step:
            self.notes.add_clock(self.where, self._clock, is_rate=events["repeats"] < events["rows"] / 5)


class _Stream:
    """Slides a window over the rows of one stream, and takes it at each stride, or at each event."""

    def __init__(self, windower: Windower) -> None:
        self._of = windower
        self._previous: Rows | None = None  # the last row pushed
        self._unfilled: Rows | None = None  # the last rows as they came, of which `_waiting` are not yet cut
        self._waiting = 0
        self._tail: Rows | None = None  # the last rows cut, with which a window may still begin
        self._run = 0  # the length of the unbroken stretch that ends there
        self._stretch = 0  # and its first row

    def push(self, rows: Rows) -> Iterator[Examples]:
        resumes = np.diff(rows.usable, prepend=(self._previous or rows[:1]).usable)
        rows.breaks = rows.breaks | self._of.compare(rows, self._previous) | resumes | ~rows.usable
        is_held = rows.label == np.append(
            self._previous.label if self._previous else NO_NAME, rows.label[:-1]
        )
        self._previous = rows[np.array([-1])]
        if self._of.recipe.at_events:  # a marker that lasts for several rows is one event, at the first
            self._of.notes.events["marked"] += int((rows.label != NO_NAME).sum())
            rows = dataclasses.replace(rows, label=np.where(is_held, NO_NAME, rows.label))
        return self._cut(self._filled(rows, self._of.longest_fill) if self._of.longest_fill else rows)

    def close(self) -> Iterator[Examples]:
        if self._unfilled is not None:
            yield from self._cut(self._filled(self._unfilled[:0], 0))

    def _filled(self, rows: Rows, hold_back: int) -> Rows:
        """The rows that have enough neighbours on both sides for `interpolated` to give its final answer."""
        start = 0 if self._unfilled is None else len(self._unfilled) - self._waiting
        rows = rows if self._unfilled is None else Rows.joined([self._unfilled, rows])
        stop = max(start, len(rows) - hold_back)
        self._unfilled = rows[np.arange(max(0, stop - self._of.longest_fill), len(rows))]
        self._waiting = len(rows) - stop
        ready = rows[start:stop]
        missing = np.isnan(ready.values).sum()
        ready.values = interpolated(rows.values, rows.breaks, self._of.longest_fill)[start:stop]
        self._of.notes.events["filled"] += missing - np.isnan(ready.values).sum()
        return ready

    def _cut(self, rows: Rows) -> Iterator[Examples]:
        if not len(rows):
            return
        window, stride, notes = self._of.window, self._of.stride, self._of.notes
        before = self._of.recipe.before_event
        good = rows.usable & (self._of.recipe.keeps_gaps | ~np.isnan(rows.values).any(axis=1))
        places = np.arange(len(rows))
        # Where each row's stretch began. It is negative if that was in an earlier block, and ahead for a bad row.
        began = np.maximum.accumulate(np.where(good, np.where(rows.breaks, places, -self._run), places + 1))
        run = places - began + 1
        stretch = np.where(began < 0, self._stretch, rows.row[began.clip(0, len(rows) - 1)])
        notes.lengths = {max(int(run.max()), *notes.lengths, 0)}
        notes.dropped[MISSING_VALUE] += int((rows.usable & ~good).sum())

        held = rows if self._tail is None else Rows.joined([self._tail, rows])
        ends, to_start = np.flatnonzero(run >= window), len(held) - len(rows) - window + 1
        if before is None:
            ends = ends[(run[ends] - window) % stride == 0]
            covered = np.where(run[ends] == window, window, min(window, stride)).sum()
            notes.dropped[LEFT_OVER] += int(good.sum() - covered)
        else:
            ends = ends[held.label[ends + to_start + before] != NO_NAME]
            notes.events["lost events"] += int((rows.label != NO_NAME).sum()) - len(ends)
        self._run, self._stretch = int(run[-1]), int(stretch[-1])
        self._tail = held[np.arange(len(held) - min(self._run, window - 1), len(held))]
        size = max(1, _BATCH_VALUES // (window * rows.values.shape[1]))
        for first in range(0, len(ends), size):
            last = ends[first : first + size]
            starts = last + to_start
            places = starts[:, None] + np.arange(window)
            examples = Examples.cut(held.values[places], held[starts], rows[last], stretch[last])
            if before is not None:
                examples.label = held.label[starts + before]
            elif self._of.recipe.by_majority:
                examples.label = _commonest(held.label[places])
                kept = (examples.label != NO_NAME) | self._of.predicting
                notes.events["unlabelled windows"] += int((~kept).sum())
                examples = examples[kept]
            if not self._of.recipe.window:  # a row of a table
                examples.inputs = examples.inputs[:, 0]
            yield examples


class _Clip:
    """A clip ends with its recording or its label, or where its clock starts again. It goes on after a gap."""

    def __init__(self, windower: Windower) -> None:
        self._of = windower
        self._previous: Rows | None = None
        self._held: list[Rows] = []
        self._values = 0

    def push(self, rows: Rows) -> Iterator[Examples]:
        ends = self._of.compare(rows, self._previous, gaps_break=False) | rows.breaks
        self._previous = rows[-1:]
        for number, places in enumerate(np.split(np.arange(len(rows)), np.flatnonzero(ends))):
            if number:
                yield from self.close()
            if len(part := rows[places[rows.usable[places]]]):
                self._held.append(part)
                self._values += part.values.size
            if self._values > MAX_EXAMPLE_VALUES:
                raise DomainBedError(
                    f"{self._of.where}: the clip from row {self._held[0].row[0]} is past the limit of "
                    f"{MAX_EXAMPLE_VALUES:,} values. Tell clips apart with --recording, or leave out --clips."
                )

    def close(self) -> Iterator[Examples]:
        if not self._held:
            return
        rows, notes, length = Rows.joined(self._held), self._of.notes, self._of.window
        self._held, self._values = [], 0
        values = interpolated(rows.values, np.zeros(len(rows), bool), self._of.longest_fill)
        notes.events["filled"] += int(np.isnan(rows.values).sum() - np.isnan(values).sum())
        values = values[~np.isnan(values).any(axis=1)]
        notes.dropped[MISSING_VALUE] += len(rows) - len(values)
        if not len(values):
            return
        if self._of.recipe.clips == "pad":
            notes.dropped[CUT_OFF] += max(0, len(values) - length)
            clip = np.pad(values[:length], ((0, max(0, length - len(values))), (0, 0)), mode="edge")
        else:
            places, known = np.linspace(0, len(values) - 1, length), np.arange(len(values))
            clip = np.stack([np.interp(places, known, channel) for channel in values.T], axis=1)
        notes.lengths.add(len(values))
        yield Examples.cut(clip[None].astype(np.float32), rows[:1], rows[-1:], rows.row[:1])


def _commonest(labels: np.ndarray) -> np.ndarray:
    """Of each row of `labels`. In a tie, the one that comes first."""
    if (labels == labels[:, :1]).all():
        return labels[:, 0].copy()
    codes = (labels - NO_NAME) + (labels.max() - NO_NAME + 1) * np.arange(len(labels))[:, None]
    _, which, counts = np.unique(codes, return_inverse=True, return_counts=True)
    return labels[np.arange(len(labels)), counts[which].reshape(labels.shape).argmax(axis=1)]


def longest_fill(window: int) -> int:
    """The longest run of missing values that is interpolated."""
    return max(1, window // 4)


def interpolated(values: np.ndarray, breaks: np.ndarray, longest: int) -> np.ndarray:
    """Fill, along a straight line, each run of at most `longest` NaNs with a value on both sides and no break."""
    missing = np.isnan(values)
    if not missing.any():
        return values
    places = np.arange(len(values))[:, None]
    before = np.maximum.accumulate(np.where(missing, -1, places))[missing]
    after = np.minimum.accumulate(np.where(missing, len(values), places)[::-1])[::-1][missing]
    stretch = np.append(np.cumsum(breaks), -1)  # the extra entry stands for both edges
    fill = (before >= 0) & (after - before <= longest + 1) & (stretch[before] == stretch[after])
    row, channel = (axis[fill] for axis in np.nonzero(missing))
    before, after = before[fill], after[fill]
    share = (row - before) / (after - before)
    values = values.copy()
    values[row, channel] = (1 - share) * values[before, channel] + share * values[after, channel]
    return values


def _evenly(blocks: Iterable[Rows]) -> Iterator[Rows]:
    """Blocks of one size, so that interleaved streams come out in one order however the file is spelt."""
    held: list[Rows] = []
    count = 0
    for block in blocks:
        size = max(1, VALUES_AT_ONCE // block.values.shape[1])
        held.append(block)
        if (count := count + len(block)) >= size:
            rows = Rows.joined(held)
            whole = count // size * size
            yield from (rows[start : start + size] for start in range(0, whole, size))
            held, count = [rows[whole:]], count - whole
    if count:
        yield Rows.joined(held)
