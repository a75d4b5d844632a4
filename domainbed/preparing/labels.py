"""Each row's class, where `--labels` gives it: as intervals or events, by row or by time, or one for each sample."""

import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from domainbed.errors import DomainBedError
from domainbed.preparing.cells import BadCell, Block, NumberReader, Table, distinct
from domainbed.preparing.clocks import TimeReader, usual_step
from domainbed.preparing.files import DataFile
from domainbed.preparing.names import NO_NAME, UNLABELLED_EVENT, USUAL_NAMES, is_named, listing, lookalike_key
from domainbed.preparing.recipe import FileFormat, Recipe
from domainbed.preparing.rows import Names, RowParser
from domainbed.preparing.stages import NO_LABEL, Notes, Rows, Stage
from domainbed.preparing.tables import open_labels

_BY_ROW = ("first_row", "last_row")
_BY_TIME = (("start", "end"), ("start_time", "end_time"), ("label_start", "label_end"))
_KEYS = ("domain", "recording")
_EVENT_ROWS = ("row", "first_row")
_EVENT_TIMES = ("time", "onset", "start", "start_time")
_ADVICE = (
    "Give it the columns label and either first_row and last_row or start and end; or, for a window at each event "
    "(--before_event), label and either row or time. --label_columns names them."
)


def drop_unlabelled(blocks: Iterable[Rows]) -> Stage[Rows]:
    notes = Notes()
    for rows in blocks:
        rows.usable = notes.drop(NO_LABEL, rows.label == NO_NAME, rows.usable)
        yield rows
    return notes


class _LabelFormat(FileFormat):
    COLUMNS_FLAG = "--label_columns"


@dataclass
class _Intervals:
    """Of one recording, by their starts. Both ends belong to an interval; where two touch, the later wins."""

    start: np.ndarray
    end: np.ndarray
    label: np.ndarray
    row: np.ndarray
    used: np.ndarray
    streams: dict[int, object] = dataclasses.field(default_factory=dict)  # the first that each labelled

    def find(self, instants: np.ndarray) -> np.ndarray:
        """The interval of each instant, or -1."""
        slack = 16 * np.spacing(np.abs(instants))
        places = np.searchsorted(self.start, instants + slack, side="right") - 1
        places[~(instants - slack <= self.end[places])] = -1
        self.used[places[places >= 0]] = True
        return places

    def nearest(self, instants: np.ndarray, previous: float, step: float) -> np.ndarray:
        """The event that lies nearest to each instant, or -1. One that falls in a gap is no row's."""
        before = np.append(previous, instants[:-1])
        since = np.where(before <= instants, np.fmax(before, instants - 2 * step), instants - step) + step / 2
        first, end = (
            np.searchsorted(self.start, edge, side="right") for edge in (since, instants + step / 2)
        )
        places = np.where(first < end, first, -1)
        self.used[places[places >= 0]] = True
        return places


class LabelFile:
    def __init__(
        self, path: Path, recipe: Recipe, file_format: FileFormat, names: Names, predicting: bool
    ) -> None:
        self._of_events, self._predicting = recipe.at_events, predicting
        self.path, self._format, self._names, self._is_clips = path, file_format, names, bool(recipe.clips)
        self._notes = Notes()
        self.samples: int | None = None  # how many it labels, if it has one label for each
        self._intervals: dict[tuple[str, ...], _Intervals] = {}
        spelling = _LabelFormat(
            encoding=file_format.encoding, columns=file_format.label_columns, accept=file_format.accept
        )
        spellings = {role: [getattr(recipe, role) or role, role] for role in ("label", *_KEYS)}
        instants = filter(None, (*_EVENT_ROWS, *_EVENT_TIMES, recipe.time))
        pairs = [(name, name) for name in instants] if self._of_events else [_BY_ROW, *_BY_TIME]
        wanted = [name for group in (*spellings.values(), *pairs) for name in group]
        with open_labels(path, wanted, spelling, self._of_events) as table:
            found = {role: [table.find(name) for name in options] for role, options in spellings.items()}
            places = {role: place for role in found for place in found[role][::-1] if place is not None}
            for role in _KEYS:
                usual = [place for place, name in enumerate(table.names) if is_named(name, USUAL_NAMES[role])]
                if len(usual) == 1 and (
                    role == "domain" or recipe.recording or "{recording" in (recipe.pattern or "")
                ):
                    places.setdefault(role, usual[0])
            if len(table.names) == 1 and not (
                self._of_events and any(table.find(name) == 0 for name, _ in pairs)
            ):  # whatever it is called
                places = {"label": 0}
            ends = next((pair for pair in pairs if None not in map(table.find, pair)), None)
            lacks_label = "label" not in places and not (ends and self._of_events and predicting)
            if lacks_label or (ends is None and len(places) < len(list(filter(None, table.names)))):
                raise DomainBedError(f"{path} has the columns {listing(table.names)}. {_ADVICE}")
            self.by_time = ends is not None and ends[0] not in _EVENT_ROWS
            self._keys = [role for role in _KEYS if role in places and ends]
            read = {*places.values(), *map(table.find, ends or ())}
            self._unread = [name for place, name in enumerate(table.names) if name and place not in read]
            if ends is None:
                self._read_samples(table, places["label"])
            else:
                self._read_intervals(table, places, [table.require(end, "") for end in ends], file_format)

    def labelled(self, blocks: Iterable[Rows], parser: RowParser, has_clock: bool) -> Iterator[Rows]:
        """The rows that came from `parser`, with their labels."""
        if self.by_time and not has_clock:
            raise DomainBedError(
                f"{self.path} gives intervals of time: name the data's clock with --time, or its rate with "
                "--source_rate. If they are numbers of rows, call the columns first_row and last_row."
            )
        latest: dict[tuple[int, int], float] = {}  # by stream: the last row's interval, or its instant
        step = 0.0
        for rows in blocks:
            rows.label = np.full(len(rows), NO_NAME)
            for stream, places in rows.streams():
                if (intervals := self._intervals.get(self._key(stream))) is None:
                    continue
                instants = (rows.time if self.by_time else rows.sample)[places].astype(float)
                if self._of_events and self.samples is None:
                    steps = np.diff(instants)
                    step = step or (usual_step(steps[steps > 0]) if (steps > 0).any() else 0.0)
                    found = intervals.nearest(instants, latest.get(stream, np.inf), step)
                    latest[stream] = instants[-1]
                else:
                    found = intervals.find(instants)
                rows.label[places] = np.where(found < 0, NO_NAME, intervals.label[found])
                if self._unread and (found >= 0).any():
                    self._check_sharing(
                        intervals, stream if self.by_time else (parser.file.path, stream), found[found >= 0]
                    )
                if self._is_clips and self.samples is None:  # each interval is a clip
                    rows.breaks[places] |= np.diff(found, prepend=latest.get(stream, -1)) != 0
                    latest[stream] = found[-1]
            yield rows
        if self.samples not in (None, parser.count):
            raise DomainBedError(
                f"{self.path} has {self.samples:,} labels, and {parser.table.source} has {parser.count:,} rows of "
                "data: give one label for each row. "
                "If the file of labels has no header, pass --label_columns label."
            )

    def notes(self) -> Notes:
        """Once all the data is read."""
        unused = [some.row[~some.used & (some.label != NO_NAME)] for some in self._intervals.values()]
        if (
            self.samples is None
            and (self._of_events or not self._predicting)
            and len(rows := np.sort(np.concatenate([[], *unused])))
        ):
            self._notes.events["unused intervals"] += len(rows)
            clock = "count time as the data's clock does" if self.by_time else "count each file's rows from 1"
            remark = (
                f"no data was found for the {'events' if self._of_events else 'intervals'} in {{}}. "
                f"They must name the data's subjects and recordings, and {clock}."
            )
            self._notes.remarks |= {(remark, f"{self.path} row {int(row)}"): None for row in rows}
        return self._notes

    def _check_sharing(self, intervals: _Intervals, stream: object, found: np.ndarray) -> None:
        """An interval that labels two streams may be meant for one, by a column that was not read."""
        if any(intervals.streams.setdefault(one, stream) != stream for one in np.unique(found).tolist()):
            self._format.stop(
                "labels",
                f"intervals in {self.path} label several subjects or recordings alike. If one of the columns "
                f"{listing(self._unread)} says whose they are, call it domain or recording with --label_columns.",
            )

    def _key(self, stream: tuple[int, int]) -> tuple[str, ...]:
        codes = dict(zip(_KEYS, stream))
        return tuple(
            lookalike_key(self._names.spelt(role, np.array([codes[role]]))[0]) for role in self._keys
        )

    def _labels(self, table: Table, block: Block, place: int | None) -> np.ndarray:
        if place is None:
            return np.full(len(block.rows), UNLABELLED_EVENT)
        with table.locating(block, [place]):
            codes = self._names.of_cells("label", block.columns[place], self._notes)
        if self._of_events and self._predicting and len(table.names) > 1:
            names, which = distinct(block.columns[place])
            codes[np.array([not name for name in names])[which]] = UNLABELLED_EVENT
        return codes

    def _read_samples(self, table: Table, place: int) -> None:
        starts, labels, count = [], [], 0
        for block in table.blocks():
            codes = self._labels(table, block, place)
            changes = np.flatnonzero(np.diff(codes, prepend=codes[0] + 1))
            starts.append(count + 1 + changes)
            labels.append(codes[changes])
            count += len(codes)
        self.samples, start = count, np.concatenate([[], *starts])
        if count:
            end, used = np.append(start[1:] - 1, count), np.zeros(len(start), bool)
            self._intervals[()] = _Intervals(start, end, np.concatenate(labels), start, used)

    def _read_intervals(
        self, table: Table, places: dict[str, int], ends: list[int], file_format: FileFormat
    ) -> None:
        numbers = NumberReader(file_format.decimal, ",")
        times = TimeReader(file_format)
        records: dict[tuple[str, ...], list[tuple[float, float, int, int]]] = {}
        blocks = table.blocks()
        for block in _below_header(blocks, ends) if file_format.label_columns else blocks:
            with table.locating(block, ends):
                cells = pa.concat_arrays(_alike([block.columns[place] for place in ends]))
                both = times.read(cells) + times.origin if self.by_time else numbers.read(cells)
                start, end = both.reshape(2, -1)
                if (wrong := ~(start <= end)).any():
                    needs = "an interval needs a start, and an end that is not before it."
                    raise BadCell(
                        wrong.argmax(), "an event needs its time or row." if self._of_events else needs
                    )
                if not self.by_time and start.min() < 1:
                    raise BadCell(
                        start.argmin(), "rows are counted from 1: add 1 to each first and last row."
                    )
            keys = [
                block.columns[places[role]].cast(pa.string()).fill_null("").to_pylist() for role in self._keys
            ]
            labels = self._labels(table, block, places.get("label"))
            for *interval, key in zip(start, end, labels, block.rows, zip(block.rows, *keys)):
                records.setdefault(tuple(map(lookalike_key, key[1:])), []).append(tuple(interval))
        for key, intervals in records.items():
            if named := sorted(interval for interval in intervals if interval[2] != NO_NAME):
                self._intervals[key] = self._checked(*map(np.array, zip(*named)))

    def _checked(self, start: np.ndarray, end: np.ndarray, label: np.ndarray, row: np.ndarray) -> _Intervals:
        end = np.maximum.accumulate(end)
        if (clash := (start[1:] < end[:-1]) & (np.diff(label) != 0)).any():
            raise DomainBedError(
                f"{self.path}, rows {row[clash.argmax()]} and {row[clash.argmax() + 1]}: intervals of two labels "
                "overlap. If they belong to different subjects or recordings, call those columns domain and recording."
            )
        return _Intervals(start, end, label, row, np.zeros(len(start), bool))


def _below_header(blocks: Iterator[Block], ends: list[int]) -> Iterator[Block]:
    """--label_columns may give new names to a header, which has words where the intervals have numbers."""
    for first in itertools.islice(blocks, 1):
        is_header = not any(re.search(r"(?<!\w)\d", str(first.columns[place][0])) for place in ends)
        if len(first.rows) > is_header:
            yield first.where(np.arange(len(first.rows)) >= is_header)
    yield from blocks


def _alike(columns: list[pa.Array]) -> list[pa.Array]:
    same = len({column.type for column in columns}) == 1
    return columns if same else [column.cast(pa.string()) for column in columns]


class LabelFiles:
    """Finds the file of labels of each file of data, and reads it once."""

    def __init__(
        self, root: Path, recipe: Recipe, file_format: FileFormat, names: Names, predicting: bool
    ) -> None:
        self._root = root if root.is_dir() else root.parent
        self._settings = (recipe, file_format, names, predicting)
        self._template = file_format.labels or ""
        self.read: dict[Path, LabelFile] = {}

    def of(self, source: DataFile) -> LabelFile:
        fields = {**source.fields, "file": source.path.name.partition(".")[0]}
        name = re.sub(r"\{(\w+)\}", lambda field: fields.get(field[1], field[0]), self._template)
        candidates = (source.path.parent / name, self._root / name, Path(name))
        if (path := next((path for path in candidates if path.is_file()), None)) is None:
            raise DomainBedError(
                f"--labels {name} is not beside {source.path}, nor in {self._root}, nor in this folder."
            )
        if path not in self.read:
            self.read[path] = LabelFile(path, *self._settings)
        return self.read[path]
