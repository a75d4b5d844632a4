"""Which columns are channels, and which are categories, where no flag says."""

import contextlib
import functools
import itertools
import re
import shlex
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa

from domainbed.datasets.store import natural_order
from domainbed.errors import DomainBedError
from domainbed.preparing.cells import (
    MISSING_MARKS,
    BadCell,
    Block,
    NumberReader,
    Table,
    distinct,
    holds_number,
    is_number_type,
    is_plain_number,
    looks_numeric,
    without_missing,
)
from domainbed.preparing.clocks import DATE, TIME_OF_DAY, are_spelt
from domainbed.preparing.files import DataFile
from domainbed.preparing.names import (
    FREE_TEXT,
    BadName,
    Vocabulary,
    as_number,
    column_key,
    is_named,
    is_time_name,
    listing,
)
from domainbed.preparing.recipe import MAX_CLASSES, TICKS_PER_SECOND, Recipe

A_TIME, TEXT, _EMPTY, _CONSTANT = "a time", "text", "empty", "constant"
_INDEX_NAME = re.compile(
    r"|#|unnamed.*|_*index(_level_\d+_*)?|level_\d|(.*_)?(idx|id)|(row|sample|frame|packet|seq|sequence|subject"
    r"|user|patient|participant|trial|session|recording|domain|label|class|activity)(_?(id|index|no|nr|num|number|counter))?"
)
_ALSO_MEASURED = re.compile("activity")
_DATED = f"({DATE}|{TIME_OF_DAY}).*"
_SAMPLE = 200
_ENOUGH_TO_JUDGE = 8
_FEW_VALUES = 50
_FEW_AMOUNTS = 12  # such as `5 mg` or `65+`; more are a measurement with its unit
_MOST_CODES = 30


@dataclass
class Survey:
    """What a file's first rows cannot show, by column."""

    categories: dict[str, list[str]] = field(default_factory=dict)  # the channels of each
    reasons: dict[str, str | None] = field(default_factory=dict)  # to leave it out; None for a channel
    also_wanted: list[str] = field(default_factory=list)  # columns that a sparse file may leave unwritten
    headers: dict[Path | str, dict[str, str]] = field(default_factory=dict)  # by file, each name by its key

    @functools.cached_property
    def columns(self) -> dict[str, str]:
        """Of all the `headers`. A file that lacks one is read as if it were empty there."""
        return dict(sorted({pair for header in self.headers.values() for pair in header.items()}))

    def fullest_first(self, files: Iterable[DataFile]) -> list[DataFile]:
        """The first file settles the channels and their order, which must not depend on the files' names."""
        keys = {path: sorted(header) for path, header in self.headers.items()}
        return sorted(files, key=lambda file: (-len(own := keys.get(file.path, [])), own))

    def check_spelling(self, table: Table, used: Collection[int]) -> None:
        """A channel that a file lacks may be there under another name: one that no file has beside it."""
        for name in (table.names[place] for place in table.added if place in used):
            own, lacked = self.headers[table.source], column_key(name)
            having = [path for path, header in self.headers.items() if lacked in header]
            if unknown := [own[key] for key in own if not any(key in self.headers[path] for path in having)]:
                raise DomainBedError(
                    f"{table.source} has {listing(unknown)} and no {name}, and {having[0]} the reverse. If that is "
                    f"one column under two names, pass --rename OLD={shlex.quote(name)}. If not, add the absent "
                    "one with empty cells, or leave one out with --ignore_columns."
                )


@dataclass
class _Doubt:
    """About a column, which lasts until it has shown over `limit` values."""

    limit: int
    is_category: bool = False  # for sure, so that only its values are in doubt
    has_numbers: bool = False  # in many rows, so that it is never passed over as text
    counts: Counter[str] = field(default_factory=Counter)  # "" is a missing value
    cells: dict[str, str] = field(default_factory=dict)  # where each other value first stands

    @property
    def lasts(self) -> bool:
        return len(self.cells) <= self.limit

    def observe(self, table: Table, block: Block, place: int, codes: Collection[float]) -> None:
        values, which = distinct(block.columns[place])
        for value, first, count in zip(values, *np.unique(which, return_index=True, return_counts=True)[1:]):
            self.counts["" if is_missing(value, codes) else value] += int(count)
            if not is_missing(value, codes) and value not in self.cells:
                self.cells[value] = table.cell(block.rows[first], place)
            if not self.lasts:
                return

    def reason(self) -> str | None:
        """To leave it out."""
        values = list(self.cells)
        if not values or len(self.counts) == 1:
            return _CONSTANT if values else _EMPTY
        if self.limit == 1:
            return None
        if are_spelt(pa.array(values), _DATED):
            return A_TIME
        is_number = is_plain_number if self.has_few_values and len(values) <= _FEW_AMOUNTS else holds_number
        words = [value for value in values if not is_number(value)]
        if self.has_numbers:  # a word that does not recur is a stray
            words = [word for word in words if self.has_few_values and self.counts[word] > 1]
        # Numbers among a few words are a channel, so that the words are reported.
        return TEXT if 2 * len(words) > len(values) else None

    @property
    def has_few_values(self) -> bool:
        """They recur, unlike names and identifiers, and there is more than one, if a gap counts."""
        filled = self.counts.total() - self.counts[""]
        return self.lasts and len(self.counts) > 1 and 2 * len(self.cells) <= filled


def survey(tables: Iterable[Table], recipe: Recipe, may_choose: bool) -> Survey:
    """Read on through the files for as long as a column is in doubt."""
    doubts = {name: _Doubt(MAX_CLASSES, is_category=True) for name in recipe.categories}
    for number, table in enumerate(tables):
        if may_choose and not number:
            doubts |= _doubts(table, recipe)
        for name in recipe.categories:
            table.require(name, "--categories")
        lasting = {name: place for name in doubts if (place := table.find(name)) is not None}
        # A column that never varies where it is given would otherwise tell only the file.
        lasting = {name: place for name, place in lasting.items() if place not in table.added}
        for block in table.blocks() if lasting else ():
            for name, place in lasting.items():
                doubts[name].observe(table, block, place, recipe.missing_numbers(name))
            if not (lasting := {name: place for name, place in lasting.items() if doubts[name].lasts}):
                break
        if not any(doubt.lasts for doubt in doubts.values()):
            break
    found = Survey()
    for name, doubt in doubts.items():
        if doubt.is_category or (doubt.reason() == TEXT and doubt.has_few_values):
            found.categories[name] = _channels_of(name, doubt.cells, recipe)
        else:
            found.reasons[name] = doubt.reason()
    return found


def _doubts(table: Table, recipe: Recipe) -> dict[str, _Doubt]:
    """The columns that may be categories, fill up later, or never vary."""
    doubts, is_table = {}, not recipe.window
    chosen = {place for name in recipe.channels or () for place in table.places(name)}
    named = itertools.chain(recipe.categories, *recipe.addends().values())
    taken = table.hidden.union(*map(table.places, named))
    for place, (name, cells) in enumerate(zip(table.names, table.first.columns)):
        if (
            place in taken
            or not name
            or len(table.places(name)) > 1
            or (recipe.channels and place not in chosen)
        ):
            continue
        reason = _why_not(cells, name, not place, not is_table)
        is_excluded = is_named(name, _INDEX_NAME) or is_named(name, FREE_TEXT) or is_time_name(name)
        if is_table and (place in table.nominal or (chosen and reason == TEXT)):
            if chosen or reason in (None, TEXT):
                doubts[name] = _Doubt(MAX_CLASSES, is_category=True)
        elif is_table and reason in (TEXT, _EMPTY) and not is_excluded:
            doubts[name] = _Doubt(_FEW_VALUES)
        elif is_table and reason is None and not is_excluded and _has_words(cells):
            doubts[name] = _Doubt(_FEW_VALUES, has_numbers=True)
        elif reason is None and not chosen and len(cells.unique()) == 1:
            doubts[name] = _Doubt(1)
    return doubts


def _has_words(cells: pa.Array) -> bool:
    values = without_missing(cells.unique()).drop_null()[:_FEW_VALUES] if cells.type == pa.string() else ()
    return not all(is_plain_number(str(value)) for value in values)


def _channels_of(column: str, cells: dict[str, str], recipe: Recipe) -> list[str]:
    limit = (MAX_CLASSES, "values: check that the column holds categories.")
    values = Vocabulary(recipe.lookalikes, limit=limit)
    for value, cell in cells.items():
        try:
            values.code(value)
        except BadName as problem:
            raise DomainBedError(f"{cell}: {problem}") from None
    return [f"{column}={value}" for value in sorted(values.names, key=natural_order)]


def is_missing(value: str, codes: Collection[float]) -> bool:
    return value in MISSING_MARKS or bool(codes and as_number(value) in codes)


def choose_channels(
    table: Table, block: Block, taken: Collection[int], recipe: Recipe, surveyed: Survey
) -> tuple[list[str], dict[str, str]]:
    """The channels' names, and why each other column is left out."""
    left_out, times = {}, Counter(table.names)
    sums = {name: [table.find(column) for column in columns] for name, columns in recipe.addends().items()}
    sums = {name: places for name, places in sums.items() if any(place is not None for place in places)}
    encoded = {table.require(name, "--categories"): values for name, values in surveyed.categories.items()}
    channels, added = list(sums), set(itertools.chain(*sums.values()))
    for place, (name, cells) in enumerate(zip(table.names, block.columns)):
        if place in taken or place in added or place in encoded:
            channels += encoded.get(place, [])
            continue
        if name in surveyed.reasons or table.rate:  # a file of signals holds nothing else
            reason = surveyed.reasons.get(name)
        else:
            reason = _why_not(cells, name, not place, bool(recipe.window))
        if reason is None and times[name] > 1 and len(cells.unique()) == 1:
            reason = _CONSTANT
        if reason is None:
            channels.append(name)
        elif name or reason != _EMPTY:
            left_out[name or f"column {place + 1}"] = reason
    if not channels:  # then later checks say more than "constant" does
        channels = [name for name, reason in left_out.items() if reason == _CONSTANT]
        left_out = {name: reason for name, reason in left_out.items() if reason != _CONSTANT}
    if not channels:
        reasons = listing(f"{name} is {reason}" for name, reason in left_out.items())
        raise DomainBedError(
            f"{table.source} has no column that looks like a channel ({reasons or 'none is left'}): "
            "name them with --channels."
        )
    return channels, left_out


def _why_not(column: pa.Array, name: str, leads: bool, ordered: bool) -> str | None:
    is_text = column.type == pa.string()
    column = (without_missing(column) if is_text else column).drop_null()
    column = column.filter(~np.isnan(column.to_numpy())) if pa.types.is_floating(column.type) else column
    cells = column.slice(0, _SAMPLE)
    if not len(cells):
        return _EMPTY
    if is_time_name(name) or pa.types.is_temporal(cells.type) or are_spelt(cells, _DATED):
        return A_TIME
    if not name:
        return "unnamed"
    if is_named(name, _INDEX_NAME) and not (is_named(name, _ALSO_MEASURED) and _is_measured(column, ordered)):
        return "an index or identifier"
    # A column that is partly numbers is a channel, so that its other cells are reported and not passed over.
    if not (
        5 * sum(map(holds_number, cells.to_pylist())) >= len(cells) if is_text else is_number_type(cells.type)
    ):
        return TEXT
    if is_text:  # such a cell, as of a second header, must not hide a clock
        cells = cells.filter(pa.array(map(looks_numeric, cells.to_pylist()), pa.bool_()))
    with contextlib.suppress(BadCell):
        return _why_not_by_trend(NumberReader(None, ",").read(cells), name, leads, ordered)
    return None


def _is_measured(cells: pa.Array, ordered: bool) -> bool:
    """Codes of classes are a few whole numbers, which in a recording hold for many rows, and in a table are small."""
    texts, which = distinct(cells)
    if 2 * sum(map(looks_numeric, texts)) <= len(texts):
        return False
    numbers = [as_number(text.replace(",", ".")) or 0.0 for text in texts]
    if len(numbers) > _MOST_CODES or any(number % 1 for number in numbers):
        return True
    return bool(np.count_nonzero(np.diff(which)) > len(which) / 5 if ordered else max(numbers) > _MOST_CODES)


def _why_not_by_trend(values: np.ndarray, name: str, leads: bool, ordered: bool) -> str | None:
    """Counters and clocks rise from row to row, but for the few rows at which they start again."""
    steps = np.diff(values)
    is_unix = len(values) > 1 and any(
        ((values > 1e9 * n) & (values < 2.2e9 * n)).all() for n in TICKS_PER_SECOND.values()
    )
    if ordered and is_unix and np.mean(steps >= 0) >= 0.9:  # a coarse clock stands still between its ticks
        return A_TIME
    if len(values) < _ENOUGH_TO_JUDGE or np.mean(steps > 0) < 0.9:
        return None
    if np.mean(steps == 1) >= 0.9:
        return "a row counter"
    if not ordered:
        return None
    if leads or values.min() > 1e9:
        return A_TIME
    if np.allclose(np.quantile(steps, [0.15, 0.85]), np.median(steps), rtol=0.01, atol=0):
        return "rising evenly, as a clock does"
    return None
