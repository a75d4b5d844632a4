"""From the probabilities of windows to stretches of one class, as a table and as a picture.

The labelling is the one that collects the most votes over time, less a price for each change of label.
It is found as the windows come, by Viterbi's algorithm, so memory grows only with the number of stretches.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from domainbed.deployment.predicting import STREAM, UNSURE, Predictions
from domainbed.errors import DomainBedError, warn
from domainbed.preparing.stages import Examples
from domainbed.system import atomic, outputs

SMOOTHING = 1.5  # window lengths
# A window votes by this power of its probabilities, or a diffident model would never change label.
_SHARPNESS = 4
_MOST_STREAMS, _MOST_POINTS, _MOST_CHANNELS = 8, 20_000, 3  # of a plot; the points are for each stream

_Stream = tuple[Any, ...]  # a file, and the codes of STREAM


class _Stretch(NamedTuple):
    before: Any  # the stretch that it follows, or None
    label: int
    start: float
    end: float
    confidence: float


class Chain:
    """One unbroken run of windows. For each class it keeps the best labelling that ends in that class."""

    def __init__(self, classes: int, price: float, start: float, decision: list[float] | None = None) -> None:
        self._price, self._weights = price, np.divide(decision, max(decision)) if decision else 1
        self._scores = np.zeros(classes)
        self._before = np.full(classes, -1)  # places in `_closed`
        self._closed: dict[int, _Stretch | None] = {-1: None}
        self._starts = np.full(classes, start)
        self._totals, self._counts = np.zeros(classes), np.zeros(classes)
        self._centre, self._end, self._seen = start, start, 0

    def add(self, probabilities: np.ndarray, start: float, end: float) -> None:
        centre, best = (start + end) / 2, int(self._scores.argmax())
        changing = self._scores < self._scores[best] - self._price
        if changing.any():
            boundary = (self._centre + centre) / 2
            self._closed[self._seen] = self._stretch(best, boundary)
            self._scores[changing] = self._scores[best] - self._price
            self._before[changing], self._starts[changing] = self._seen, boundary
            self._totals[changing] = self._counts[changing] = 0
            if len(self._closed) > 4 * len(self._scores):
                self._closed = {place: self._closed[place] for place in self._before.tolist()}
        votes = (probabilities * self._weights) ** _SHARPNESS
        self._scores += votes / votes.sum()
        self._totals += probabilities
        self._counts += 1
        self._centre, self._end, self._seen = centre, end, self._seen + 1

    def stretches(self) -> list[tuple[int, float, float, float]]:
        """Each one's class, start, end and mean probability."""
        found, stretch = [], self._stretch(int(self._scores.argmax()), self._end)
        while stretch:
            found.append(stretch[1:])
            stretch = stretch.before
        return found[::-1]

    def _stretch(self, label: int, end: float) -> _Stretch:
        confidence = self._totals[label] / self._counts[label]
        return _Stretch(self._closed[int(self._before[label])], label, self._starts[label], end, confidence)


class Segmenter:
    """Observes `predictions`. A stretch between two others must outweigh `smoothing` window lengths of certainty."""

    def __init__(self, predictions: Predictions, smoothing: float) -> None:
        recipe = predictions.reader.recipe
        if not recipe.window or recipe.clips or recipe.at_events:
            raise DomainBedError(
                "segments need a model of recordings that are cut into sliding windows, and this is not one."
            )
        if not 0 <= smoothing < np.inf:
            raise DomainBedError(
                f"--smoothing must be a number of window lengths, at least 0, not {smoothing}."
            )
        predictions.observers.append(self._observe)
        self._predictions, self._window = predictions, recipe.window
        windows_in_one_length = max(1, recipe.window / (recipe.stride or recipe.window))
        self._price = smoothing / 2 * windows_in_one_length
        self._open: dict[_Stream, tuple[int, Chain]] = {}  # by stream, with its run's first row
        self._found: dict[_Stream, list[tuple[int, float, float, float]]] = {}

    def _observe(self, files: np.ndarray, examples: Examples, probabilities: np.ndarray) -> None:
        if str(files[0]).lower().endswith(".npz"):
            raise DomainBedError(f"{files[0]} holds finished windows: segments need a recording, as a table.")
        # A window's last row lasts for one step too.
        ends = examples.last_time + (examples.last_time - examples.time) / max(1, self._window - 1)
        for stream, first_row, each, start, end in zip(
            _streams(files, examples), examples.stretch.tolist(), probabilities, examples.time, ends
        ):
            if stream in self._open and self._open[stream][0] != first_row:
                self._close(stream)
            if stream not in self._open:
                self._found.setdefault(stream, [])
                self._open[stream] = (
                    first_row,
                    Chain(len(each), self._price, start, self._predictions.decision),
                )
            self._open[stream][1].add(each, start, end)

    def by_stream(self) -> dict[_Stream, list[tuple[int, float, float, float]]]:
        for stream in list(self._open):
            self._close(stream)
        return self._found

    def table(self) -> pd.DataFrame:
        reader = self._predictions.reader
        rows = [(*stream, *each) for stream, found in self.by_stream().items() for each in found]
        table = pd.DataFrame(rows, columns=["file", *STREAM, "label", "start", "end", "confidence"])
        for role in STREAM:
            table[role] = reader.names.spelt(role, table[role].to_numpy())
        table["label"] = np.array(self._predictions.classes, object)[table["label"]]
        table.loc[table["confidence"] < self._predictions.min_confidence, "label"] = UNSURE
        table["duration"] = table["end"] - table["start"]
        table = table.round(6)
        if reader.schema.has_dates:
            table["start"], table["end"] = _as_dates(table["start"]), _as_dates(table["end"])
        named = [name for name in ("file", *STREAM) if (table[name] != "").any()]
        return table[[*named, "start", "end", "duration", "label", "confidence"]]

    def _close(self, stream: _Stream) -> None:
        self._found[stream] += self._open.pop(stream)[1].stretches()


class Plot:
    """The stretches over the first channels of the first streams. A long one keeps each few samples' extremes."""

    def __init__(self, predictions: Predictions, segmenter: Segmenter) -> None:
        predictions.observers.append(self._observe)
        self._predictions, self._segmenter = predictions, segmenter
        self._rows = predictions.reader.recipe.stride or predictions.reader.recipe.window
        self._kept: dict[_Stream, np.ndarray] = {}  # (point, time and channels)

    def _observe(self, files: np.ndarray, examples: Examples, probabilities: np.ndarray) -> None:
        places: dict[_Stream, list[int]] = {}
        for place, stream in enumerate(_streams(files, examples)):
            places.setdefault(stream, []).append(place)
        for stream, some in places.items():
            if stream not in self._kept and len(self._kept) == _MOST_STREAMS:
                continue
            own = examples[np.array(some)]
            times = np.linspace(own.time, own.last_time, own.inputs.shape[1], axis=1)
            points = np.dstack([times, own.inputs[..., :_MOST_CHANNELS]])
            earlier = self._kept.get(stream, points[0, :0])
            # The last window is drawn whole, until the next takes over.
            new = np.vstack([*points[:-1, : self._rows], points[-1]])
            self._kept[stream] = _thinned(np.vstack([earlier[earlier[:, 0] < new[0, 0]], new]))

    def draw(self, path: Path) -> None:
        from matplotlib.figure import Figure
        from matplotlib.patches import Patch

        from domainbed.results.report import canvas

        found, reader = self._segmenter.by_stream(), self._predictions.reader
        if len(found) > len(self._kept):
            warn(f"--plot shows the first {len(self._kept)} of {len(found):,} recordings.")
        names, colours = [*self._predictions.classes, UNSURE], canvas.COLOURS
        # Once the colours run out they come again, hatched.
        styles: list[dict[str, Any]] = [
            {"facecolor": canvas.colour(label), "hatch": ("", "//", "..", "xx")[label // len(colours) % 4]}
            for label in range(len(names) - 1)
        ]
        styles = [{**each, "alpha": 0.4, "linewidth": 0} for each in (*styles, {"facecolor": canvas.FAINT})]
        shades, used = (canvas.INK, canvas.MUTED, "#98a2b0"), set()
        with canvas.page_style():
            figure = Figure(figsize=(12, 1 + 2 * len(self._kept)), layout="constrained")
            rows = figure.subplots(len(self._kept), squeeze=False)[:, 0]
            for axes, (stream, points) in zip(rows, self._kept.items()):
                origin = points[0, 0] if reader.schema.has_dates else 0
                for label, start, end, confidence in found[stream]:
                    shown = label if confidence >= self._predictions.min_confidence else len(names) - 1
                    axes.axvspan(start - origin, end - origin, **styles[shown])
                    used.add(shown)
                for values, shade in zip(points[:, 1:].T, shades):
                    axes.plot(points[:, 0] - origin, values, color=shade, linewidth=0.5)
                roles = (
                    reader.names.spelt(role, np.array([code]))[0] for role, code in zip(STREAM, stream[1:])
                )
                axes.set_title(canvas.shortened(", ".join(filter(None, [Path(stream[0]).name, *roles])), 100))
                axes.margins(x=0)
            axes.set_xlabel("seconds from the start" if reader.schema.has_dates else "time")
            entries = [(Patch(**styles[label]), names[label]) for label in sorted(used)]
            handles, labels = zip(*entries, *zip(axes.lines, reader.schema.channels or ()))
            figure.legend(
                handles,
                [canvas.shortened(label, 30) for label in labels],
                loc="outside lower center",
                ncols=min(7, len(handles)),
                frameon=False,
            )
            with atomic.replacing(path) as scratch:
                figure.savefig(
                    scratch, format=path.suffix[1:].lower(), dpi=130, metadata=outputs.PICTURE_METADATA
                )


def _streams(files: np.ndarray, examples: Examples) -> Iterator[_Stream]:
    return zip(files, *(getattr(examples, role).tolist() for role in STREAM))


def _as_dates(seconds: pd.Series) -> pd.Series:
    moments = pd.to_datetime(seconds, unit="s").dt.round("ms")
    is_time_of_day = (moments.dt.year <= 1970).all()  # which was read as on a first of January
    return moments.dt.strftime("%H:%M:%S.%f" if is_time_of_day else "%Y-%m-%d %H:%M:%S.%f").str[:-3]


def _thinned(points: np.ndarray) -> np.ndarray:
    if len(points) <= _MOST_POINTS:
        return points
    edges = np.linspace(points[0, 0], points[-1, 0], _MOST_POINTS // 4, endpoint=False)
    starts = np.unique(np.searchsorted(np.maximum.accumulate(points[:, 0]), edges).clip(max=len(points) - 1))
    pairs = np.stack([np.minimum.reduceat(points, starts), np.maximum.reduceat(points, starts)], axis=1)
    return pairs.reshape(-1, points.shape[1])
