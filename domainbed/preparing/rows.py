"""Blocks of cells to rows: the subject, label, time and values of each."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from domainbed.errors import DomainBedError
from domainbed.preparing.cells import BadCell, Block, Table, trimmed, without_missing
from domainbed.preparing.checks import Extremes
from domainbed.preparing.clocks import TimeReader
from domainbed.preparing.columns import Channels, Schema, name_codes, wanted_columns
from domainbed.preparing.files import DataFile
from domainbed.preparing.mapping import Labels
from domainbed.preparing.names import NO_NAME, BadName, Vocabulary
from domainbed.preparing.recipe import (
    MAX_DOMAINS,
    MAX_DOMAINS_TO_GROUP,
    ROLES,
    FileFormat,
    Recipe,
)
from domainbed.preparing.sensors import SensorColumns, check_start_time
from domainbed.preparing.stages import EVENT, NO_LABEL, Notes, Rows, Stage
from domainbed.preparing.units import Scales

_TOTALS = ("total", "totals", "grand total", "sum", "summe", "gesamt")


class Names:
    """Numbers the names of each role, alike in every file. When `predicting`, no row needs any."""

    def __init__(self, recipe: Recipe, decimal: str | None, predicting: bool, grouped: bool) -> None:
        self._needs_label = not predicting
        self._needs_domain = not (predicting or (recipe.positions and not recipe.domain))
        self._by_role = {role: Vocabulary() for role in (*ROLES, "position")}
        self._by_role["label"] = self.labels = Labels(recipe, decimal, predicting)
        if not predicting:
            domains = (MAX_DOMAINS, "domains: check --domain, or merge subjects with --groups.")
            if grouped or recipe.positions:
                domains = (MAX_DOMAINS_TO_GROUP, "domains: check --domain.")
            self._by_role["domain"] = Vocabulary(recipe.lookalikes, limit=domains)

    def __getitem__(self, role: str) -> Vocabulary:
        return self._by_role[role]

    def spelt(self, role: str, codes: np.ndarray) -> list[str]:
        names = self[role].names
        return ["" if code < 0 else names[code] for code in codes.tolist()]

    def of_cells(self, role: str, cells: pa.Array, notes: Notes) -> np.ndarray:
        if pa.types.is_floating(cells.type):
            cells = pc.if_else(pc.is_nan(cells), None, cells)
        try:
            encoded = cells.cast(pa.string()).fill_null("").dictionary_encode()
        except pa.ArrowException:
            raise BadCell(
                0, f"values of type {cells.type} cannot name a {role}: use text or numbers."
            ) from None
        which, bare = encoded.indices.to_numpy(), trimmed(encoded.dictionary).to_pylist()
        if role == "label":
            notes.events["empty labels"] += int(np.array([not name for name in bare], bool)[which].sum())
        names = [
            bare if name.startswith(' "') else name
            for name, bare in zip(encoded.dictionary.to_pylist(), bare)
        ]
        return name_codes(self[role], names, which)

    def of_path(self, role: str, file: DataFile, count: int) -> np.ndarray:
        try:
            return np.full(count, self[role].code(file.fields.get(role, "")))
        except BadName as problem:
            raise DomainBedError(f"{file.path}: the {role} {problem}") from None

    def named(self, codes: Mapping[str, np.ndarray], notes: Notes, needs_label: bool = True) -> np.ndarray:
        """Which rows have the label and the domain that training needs."""
        kept = np.ones(len(codes["label"]), bool)
        if needs_label and self._needs_label:
            kept = notes.drop(NO_LABEL, codes["label"] == NO_NAME, kept)
        return notes.drop("no domain", codes["domain"] == NO_NAME, kept) if self._needs_domain else kept


@dataclass(eq=False)
class RowParser:
    """Parses one table, or one sensor's rows in it, block after block."""

    table: Table
    file: DataFile
    recipe: Recipe
    file_format: FileFormat
    schema: Schema
    names: Names
    scales: Scales
    extremes: Extremes
    predicting: bool
    sensor: str  # empty, unless sensors are joined
    lead: DataFile  # the file of the first sensor
    needs_label: bool  # or a later stage decides which rows have one
    absolute: bool  # dates are counted from 1970, to compare them with another file's

    def __post_init__(self) -> None:
        wanted = wanted_columns(self.file, self.recipe, self.file_format)
        self.places = self.schema.roles_in(self.table, wanted, is_lead=self.file == self.lead)
        self.is_timed = bool(self.recipe.window) and "time" in self.places and not self.recipe.source_rate
        self.times = TimeReader(self.file_format)
        if self.table.rate:  # its rows are timed by their count
            self.is_timed = self.times.in_seconds = True
        self.notes = Notes()
        self.count = 0  # of the rows read
        self.first: Rows | None = None  # of those that are usable
        self.start, self.end = np.inf, -np.inf
        self._channels: Channels | None = None
        self._samples: Block | None = None  # the latest block that had some
        self._marker: str | None = None  # of an event's row, until the next sample

    def channels(self, first: Block) -> Channels:
        if self._channels is None:
            taken = {*self.places.values(), *self.table.hidden}
            self._channels = self.schema.channels_in(self.table, first, taken, self.sensor)
            self._names = [f"{self.sensor}_{name}" if self.sensor else name for name in self._channels.names]
            self._sensor_columns = SensorColumns(
                self.table, taken, set(self._channels.columns), self.file_format
            )
        return self._channels

    def rows(self, block: Block) -> Rows:
        channels, notes = self.channels(block), self.notes
        if self.is_timed and not self.table.rate:
            block = self._without_events(block, channels)
        count = len(block.rows)
        bad = np.isin(block.rows, block.bad)
        codes = self.codes(block, bad)
        usable = ~bad
        usable[usable] = self.names.named(
            {role: codes[role][usable] for role in ROLES}, notes, self.needs_label
        )
        if 0 not in channels.columns and 0 not in (self.places.get("domain"), self.places.get("label")):
            usable = notes.drop("totals", _totals(block.columns[0]), usable)

        skipping = bad if self.file_format.bad_rows == "skip" else None
        time, stamp = np.zeros(count), np.full(count, None)
        if (place := self.places.get("time")) is not None and self.predicting:
            stamp = block.columns[place].cast(pa.string()).to_numpy(zero_copy_only=False)
        sample = np.arange(self.count + 1, self.count + count + 1)
        if self.table.rate:
            time, sample = (sample - 1) / self.table.rate, block.rows
        elif self.is_timed and place is not None:
            time = self.table.parsed(self.times.read, block, [place], usable, skipping)[0]
            self._refuse_missing(block, [place], np.isnan(time)[:, None], usable & ~bad)
            usable = notes.drop("no time", np.isnan(time), usable & ~bad)
        numbers = channels.numbers(block, usable, skipping)
        usable &= ~bad
        numbers[bad] = np.nan
        notes.add_bad_rows(self.table.source, block.rows[bad])
        self._refuse_missing(block, channels.numeric, np.isnan(numbers), usable)

        values = self._scaled(channels.values(block, numbers, usable, notes), codes["domain"])
        notes.missing.update(dict(zip(self._names, np.isnan(values[usable]).sum(axis=0).tolist())))
        parsed = {"stamp": stamp, "values": values, "time": time, "usable": usable}
        rows = Rows(**codes, **parsed, row=block.rows, sample=sample, breaks=np.zeros(count, bool))
        self._check(block, rows, numbers, channels)
        self.count += count
        notes.events["read"] += count
        self._note_span(rows)
        if self.absolute:
            rows.time = rows.time + self.times.origin
        return rows

    def _note_span(self, rows: Rows) -> None:
        if rows.usable.any():
            self.first = self.first or rows[np.flatnonzero(rows.usable)[:1]]
            times = rows.time[rows.usable] + self.times.origin
            self.start, self.end = min(self.start, times.min()), max(self.end, times.max())

    def _without_events(self, block: Block, channels: Channels) -> Block:
        """An event's row has no value in any channel, and one in a column that the samples leave empty."""
        empty = _without_values(block, channels)
        self._samples = self._samples if empty.all() else block
        marker = self.places.get("label") if self.recipe.at_events else None
        events = np.zeros(len(empty), bool)
        if empty.any() and (usual := self._samples):
            samples = ~_without_values(usual, channels)
            for place in set(range(len(block.columns))) - (
                {*channels.columns, *self.places.values()} - {marker}
            ):
                if _filled(usual.columns[place])[samples].mean() < 0.5:
                    events |= empty & _filled(block.columns[place])
        self.notes.skipped[EVENT] += int(events.sum())
        if marker is not None and (events.any() or self._marker):
            block.columns[marker] = self._handed_on(block.columns[marker].cast(pa.string()), events)
        return block.where(~events) if events.any() else block

    def _handed_on(self, markers: pa.Array, events: np.ndarray) -> pa.Array:
        """The marker on an event's own row goes to the next sample."""
        cells = markers.to_pylist()
        for place, cell in enumerate(cells):
            if events[place]:
                self._marker = cell or self._marker
            elif self._marker:
                cells[place], self._marker = self._marker, None
        return pa.array(cells, pa.string())

    def codes(self, block: Block, bad: np.ndarray | None = None) -> dict[str, np.ndarray]:
        """A `bad` row, whose cells are empty, is taken to belong with the row above."""
        codes = {}
        for role in ROLES:
            if (place := self.places.get(role)) is None:
                codes[role] = self.names.of_path(role, self.file, len(block.rows))
                continue
            with self.table.locating(block, [place]):
                codes[role] = self.names.of_cells(role, block.columns[place], self.notes)
            if bad is not None and bad.any():
                codes[role] = codes[role][np.maximum.accumulate(np.where(bad, 0, np.arange(len(bad))))]
        return codes

    def _scaled(self, values: np.ndarray, domains: np.ndarray) -> np.ndarray:
        if self.scales:
            codes, which = np.unique(domains, return_inverse=True)
            paths = [self.file.path, self.lead.path]
            factors = [
                self.scales.factors(self._names, one, paths) for one in self.names.spelt("domain", codes)
            ]
            values = values * np.array(factors)[which]
        with np.errstate(over="ignore"):
            return values.astype(np.float32)

    def _check(self, block: Block, rows: Rows, numbers: np.ndarray, channels: Channels) -> None:
        recipe, table = self.recipe, self.table
        if recipe.window and not recipe.sensor:
            self._sensor_columns.check(block, rows, self.is_timed)
        if recipe.keep_extremes or not channels.numeric:
            return
        if recipe.window and not self.count:
            check_start_time(table, rows, self.file_format.skip_rows)
        self.extremes.observe(
            numbers.astype(np.float32),
            lambda row, column: table.cell(block.rows[row], channels.numeric[column]),
            (self.sensor, len(channels.numeric)),
        )

    def _refuse_missing(
        self, block: Block, columns: Sequence[int], missing: np.ndarray, usable: np.ndarray
    ) -> None:
        if self.recipe.missing == "error" and (missing := missing.T & usable).any():
            with self.table.locating(block, columns):
                raise BadCell(
                    missing.argmax(), "a value is missing. Fill it in, or leave out --missing error."
                )


def _filled(cells: pa.Array) -> np.ndarray:
    cells = without_missing(cells) if cells.type == pa.string() else cells
    return ~cells.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)


def _without_values(block: Block, channels: Channels) -> np.ndarray:
    empty = np.ones(len(block.rows), bool)
    for place in channels.numeric:
        if not (empty := empty & ~_filled(block.columns[place])).any():
            break
    return empty


def _totals(first_column: pa.Array) -> np.ndarray:
    """A spreadsheet's last row is titled where the others have their time or index."""
    if first_column.type != pa.string():
        return np.zeros(len(first_column), bool)
    titles = pc.utf8_lower(pc.utf8_trim(first_column, " :"))
    return pc.is_in(titles, pa.array(_TOTALS)).to_numpy(zero_copy_only=False)


def parse_rows(
    blocks: Iterable[tuple[str, Block]], parsers: Mapping[str, RowParser]
) -> Stage[tuple[str, Rows]]:
    """Each block is of the sensor that comes with it."""
    for sensor, block in blocks:
        yield sensor, parsers[sensor].rows(block)
    notes = Notes()
    for parser in parsers.values():
        notes += parser.notes
    return notes


def parse_by_clock(
    parser: RowParser, clocks: Mapping[str, int], owners: np.ndarray
) -> Stage[tuple[str, Rows]]:
    """As of several sensors, one for each of `clocks`. `owners` is the place of each channel's clock."""
    for block in parser.table.blocks():
        rows = parser.rows(block)
        for number, (sensor, clock) in enumerate(clocks.items()):
            time = parser.table.parsed(parser.times.read, block, [clock], rows.usable, None)[0]
            label = np.full(len(rows), NO_NAME) if number else rows.label
            own = dataclasses.replace(rows, time=time, label=label, values=rows.values[:, owners == clock])
            yield sensor, own[~np.isnan(time)]
    return dataclasses.replace(parser.notes, missing=Counter())  # a slower channel's column ends early
