"""Rows to windows, block by block. The result does not depend on where the blocks end."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np

from domainbed.preparing.rows import Examples, Rows

MISSING_VALUE = "a missing value"
LEFT_OVER = "outside any whole window"

_BATCH_VALUES = 1 << 22
_OPEN_STREAMS = 1000
_STEPS_TO_JUDGE = 1000
_ROWS_TO_JUDGE = 50_000


class Windower:
    """Cuts one file. A window holds rows of one domain, recording and label, none missing, with no gap in time.

    With `timed` rows each (domain, recording) is a stream of its own, so that they may be interleaved.
    """

    def __init__(
        self, window: int, stride: int, timed: bool, max_gap: float | None, longest_fill: int
    ) -> None:
        self.window, self.stride, self.timed, self.longest_fill = window, stride, timed, longest_fill
        self.max_gap = max_gap
        self.usual_step: float | None = None
        self.dropped: Counter[str] = Counter()
        self.events: Counter[str] = Counter()  # gaps, resets, repeated times, changes and filled values

    def cut(self, blocks: Iterable[Rows]) -> Iterator[Examples]:
        streams: dict[tuple[int, int], _Stream] = {}
        for block in self._after_judging_steps(iter(blocks)) if self.timed else blocks:
            for key, rows in _by_stream(block) if self.timed else [((0, 0), block)]:
                streams[key] = streams.pop(key) if key in streams else _Stream(self)  # the latest goes last
                yield from streams[key].push(rows)
                if len(streams) > _OPEN_STREAMS:
                    yield from streams.pop(next(iter(streams))).close()
        for stream in streams.values():
            yield from stream.close()

    def _after_judging_steps(self, blocks: Iterator[Rows]) -> Iterator[Rows]:
        """Settle what a gap is from the file's first rows, and hand all the blocks on."""
        seen: list[Rows] = []
        steps = np.empty(0)
        for block in blocks:
            seen.append(block)
            steps = _forward_steps(Rows.joined(seen)[:_ROWS_TO_JUDGE])[:_STEPS_TO_JUDGE]
            if len(steps) == _STEPS_TO_JUDGE or sum(map(len, seen)) >= _ROWS_TO_JUDGE:
                break
        if len(steps):
            self.usual_step = usual = float(np.quantile(steps, 0.5, method="lower"))
            jitter = float(np.quantile(np.abs(steps - usual), 0.5, method="lower"))
            self.max_gap = self.max_gap or usual + max(0.5 * usual, 6 * jitter)
        return itertools.chain(seen, blocks)


class _Stream:
    def __init__(self, windower: Windower) -> None:
        self._of = windower
        self._previous: Rows | None = None  # the last row pushed
        self._unfilled: Rows | None = None  # the last rows as they came, of which `_waiting` are not yet cut
        self._waiting = 0
        self._tail: Rows | None = None  # the last rows cut, with which a window may still begin
        self._run = 0  # the length of the unbroken stretch that ends there
        self._stretch = 0  # and its first row

    def push(self, rows: Rows) -> Iterator[Examples]:
        self._mark_breaks(rows)
        return self._cut(self._filled(rows, self._of.longest_fill) if self._of.longest_fill else rows)

    def close(self) -> Iterator[Examples]:
        if self._unfilled is not None:
            yield from self._cut(self._filled(self._unfilled[:0], 0))

    def _mark_breaks(self, rows: Rows) -> None:
        first = rows[:1] if self._previous is None else self._previous

        def steps(name: str) -> np.ndarray:
            return np.diff(getattr(rows, name), prepend=getattr(first, name))

        changes = (steps("domain") != 0) | (steps("recording") != 0) | (steps("label") != 0)
        step = steps("time")
        # The slack keeps a step of exactly --max_gap from being a gap through rounding.
        gaps, resets = step > (self._of.max_gap or math.inf) * (1 + 1e-4), step < 0
        rows.breaks = changes | gaps | resets | np.isnan(step) | steps("usable") | ~rows.usable
        self._of.events.update(
            rows=len(rows),
            changes=changes.sum(),
            gaps=(gaps & ~changes).sum(),
            resets=(resets & ~changes).sum(),
            repeats=(step[1:] == 0).sum(),
        )
        self._previous = rows[np.array([-1])]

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
        self._of.events["filled"] += missing - np.isnan(ready.values).sum()
        return ready

    def _cut(self, rows: Rows) -> Iterator[Examples]:
        if not len(rows):
            return
        window, stride = self._of.window, self._of.stride
        good = rows.usable & ~np.isnan(rows.values).any(axis=1)
        places = np.arange(len(rows))
        # Where each row's stretch began. It is negative if that was in an earlier block, and ahead for a bad row.
        began = np.maximum.accumulate(np.where(good, np.where(rows.breaks, places, -self._run), places + 1))
        run = places - began + 1
        stretch = np.where(began < 0, self._stretch, rows.row[began.clip(0, len(rows) - 1)])
        ends = np.flatnonzero((run >= window) & ((run - window) % stride == 0))
        covered = np.where(run[ends] == window, window, min(window, stride)).sum()
        self._of.dropped[MISSING_VALUE] += int((rows.usable & ~good).sum())
        self._of.dropped[LEFT_OVER] += int(good.sum() - covered)

        held = rows if self._tail is None else Rows.joined([self._tail, rows])
        self._run, self._stretch = int(run[-1]), int(stretch[-1])
        self._tail = held[np.arange(len(held) - min(self._run, window - 1), len(held))]
        size = max(1, _BATCH_VALUES // (window * rows.values.shape[1]))
        for first in range(0, len(ends), size):
            last = ends[first : first + size]
            starts = last + len(held) - len(rows) - window + 1
            yield Examples(
                inputs=held.values[starts[:, None] + np.arange(window)],
                domain=rows.domain[last],
                label=rows.label[last],
                recording=rows.recording[last],
                row=held.row[starts],
                stamp=held.stamp[starts],
                last_row=rows.row[last],
                stretch=stretch[last],
            )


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


def _stream_order(rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    """The order that puts each stream's rows together, and whether each row but the first then begins one."""
    order = np.lexsort((rows.recording, rows.domain))
    return order, (np.diff(rows.domain[order]) != 0) | (np.diff(rows.recording[order]) != 0)


def _by_stream(rows: Rows) -> Iterator[tuple[tuple[int, int], Rows]]:
    order, begins = _stream_order(rows)
    for places in sorted(np.split(order, np.flatnonzero(begins) + 1), key=lambda places: places[0]):
        yield (int(rows.domain[places[0]]), int(rows.recording[places[0]])), rows[places]


def _forward_steps(rows: Rows) -> np.ndarray:
    """The steps forward in time within streams, in the order of the file."""
    order, begins = _stream_order(rows)
    steps = np.zeros(len(rows))
    steps[order[1:]] = np.where(begins | (np.diff(rows.label[order]) != 0), 0, np.diff(rows.time[order]))
    return steps[steps > 0]
