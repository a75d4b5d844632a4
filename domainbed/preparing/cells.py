"""A table as blocks of cells, and cells as numbers: each is a number, a mark for a missing one, or an error."""

import contextlib
import functools
import itertools
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from domainbed.errors import DomainBedError, suggestion
from domainbed.preparing.names import column_key, fits, listing, tidy
from domainbed.preparing.recipe import check_column_count

BLOCK_BYTES = 1 << 20
TITLE_ROWS = 100
MISSING_MARKS = (
    "", "NA", "N/A", "n/a", "na", "NaN", "nan", "NAN", "null", "NULL", "None", "#N/A", "<NA>", "?", "-",
)  # fmt: skip
_SAMPLE = 500
_TRUTH = ("false", "true")
_SPACES = "\u00a0\u202f\u2009 '’"
_NUMERIC = re.compile(rf"[-+−]?[.,]?\d[\d.,{_SPACES}]*([eE][-+]?\d+)?")
# Whether the mark in `1,234` or `1.234` parts the thousands or the decimals, the cell alone does not show.
_EITHER_WAY = r"^[-+−]?[1-9]\d{0,2}[%s]\d{3}$"
_DECIMAL = r"^[-+−]?[^%s]*[%s]\d+([eE][-+]?\d+)?$"


class BadCell(Exception):
    """A problem with the cell at `place`. The caller knows its file, row and column."""

    def __init__(self, place: int | np.integer, problem: str, all_such: np.ndarray | None = None) -> None:
        """`all_such` marks every cell that has the problem, where reading could go on without them."""
        super().__init__(problem)
        self.place, self.all_such = int(place), all_such


@dataclass(frozen=True)
class Block:
    columns: list[pa.Array]
    rows: np.ndarray  # as a spreadsheet numbers them: from 1, with the header and empty rows counted
    bad: Sequence[int] = ()  # the numbers of rows that could not be split into cells, and hold empty ones

    def where(self, kept: np.ndarray) -> "Block":
        return Block([column.filter(kept) for column in self.columns], self.rows[kept], self.bad)


class Table:
    """`source` names the table in messages."""

    separator = ","
    rate: float | None = None  # of its rows, a second, where the file states it in place of a clock
    nominal: Collection[int] = ()  # the columns that the file declares to be categories
    added: Sequence[int] = ()  # the columns that only other files have

    def __init__(self, source: Path | str, names: Sequence[str]) -> None:
        check_column_count(source, len(names))
        self.source = source
        self.skipped: Counter[str] = Counter()  # rows that are not data, by kind
        self.hidden: set[int] = set()  # columns to pass over without a word
        self.edits: list[Callable[[list[pa.Array]], None]] = []  # each replaces columns of every block
        self.rename(names)

    def rename(self, names: Sequence[str]) -> None:
        self.names = [tidy(name) for name in names]
        self._exact: dict[str, list[int]] = {}
        self._loose: dict[str, list[int]] = {}
        for place, name in enumerate(self.names):
            self._exact.setdefault(name, []).append(place)
            self._loose.setdefault(column_key(name), []).append(place)

    def header(self) -> dict[str, str]:
        """The names that are not hidden, by their keys."""
        return {
            column_key(name): name
            for place, name in enumerate(self.names)
            if name and place not in self.hidden
        }

    def add_empty(self, names: Sequence[str]) -> None:
        self.added = range(len(self.names), len(self.names) + len(names))
        self.rename([*self.names, *names])
        self.edits.append(lambda columns: columns.extend([pa.repeat("", len(columns[0]))] * len(names)))

    @functools.cached_property
    def first(self) -> Block:
        """The block by which the columns are judged."""
        self._rest = map(self._edited, self._read())
        if (first := next(self._rest, None)) is None:
            raise DomainBedError(f"{self.source} has no rows: export it again.")
        return first

    def blocks(self) -> Iterator[Block]:
        """All of them, once."""
        return itertools.chain([self.first], self._rest)

    def _read(self) -> Iterator[Block]:
        raise NotImplementedError

    def _edited(self, block: Block) -> Block:
        for edit in self.edits:
            edit(block.columns)
        return block

    def places(self, name: str) -> list[int]:
        """Of the columns of that name, whatever their letter case and spacing. `*` is any text."""
        places = self._exact.get(tidy(name)) or self._loose.get(column_key(name)) or []
        if not places and "*" in name:
            return [place for place, own in enumerate(self.names) if fits(own, name)]
        return places

    def find(self, name: str) -> int | None:
        if len(places := self.places(name)) > 1:
            raise DomainBedError(
                f"{self.source}: columns {' and '.join(str(place + 1) for place in places)} "
                f"share the name {name!r}. Rename them, or choose others with --channels; or, if the header is a "
                "lower row, pass --skip_rows."
            )
        return places[0] if places else None

    def require(self, name: str, use: str, advice: str = "") -> int:
        if (place := self.find(name)) is None:
            raise DomainBedError(
                f"{self.source} has no column {name!r} for {use}.{suggestion(name, self.names)} "
                f"Its columns are {listing(filter(None, self.names))}.{advice}"
            )
        return place

    def cell(self, row: int, column: int) -> str:
        return f"{self.source}, row {row}, column {self.names[column] or column + 1}"

    def error(self, row: int, column: int, problem: str) -> DomainBedError:
        return DomainBedError(f"{self.cell(row, column)}: {problem}")

    def parsed(
        self,
        parse: Callable[[pa.Array], np.ndarray],
        block: Block,
        columns: Sequence[int],
        usable: np.ndarray,
        bad: np.ndarray | None,
    ) -> np.ndarray:
        """(column, row). A row that is not `usable`, such as a total, may hold anything, and gives NaN.

        Given `bad`, the rows with unreadable cells are marked there, and are no error.
        """
        with self.locating(block, columns):
            while True:
                kept = usable if bad is None else usable & ~bad
                cells = [block.columns[place] for place in columns]
                cells = cells if kept.all() else [pc.if_else(kept, column, None) for column in cells]
                try:
                    return parse(pa.concat_arrays(cells)).reshape(len(columns), -1)
                except BadCell as problem:
                    if problem.all_such is None:
                        raise
                    if bad is None:
                        advice = self._advice_on_row(block, problem.place % len(block.rows))
                        raise BadCell(problem.place, f"{problem} {advice}") from None
                    bad |= problem.all_such.reshape(len(columns), -1).any(axis=0)

    def _advice_on_row(self, block: Block, place: int) -> str:
        """Notes above the data may be a table of their own, whose header was taken for the data's."""
        cells = [str(column[place]).strip() for column in block.columns]
        is_words = len(set(cells)) == len(cells) > 1 and not any(map(looks_numeric, cells))
        if is_words and block.rows[place] <= TITLE_ROWS:
            return f"If this row is the header, pass --skip_rows {block.rows[place] - 1}."
        return "--bad_rows skip passes over such rows."

    @contextlib.contextmanager
    def locating(self, block: Block, columns: Sequence[int]) -> Iterator[None]:
        """Name the file, row and column of a bad cell among `columns` laid end to end."""
        try:
            yield
        except BadCell as problem:
            column, row = divmod(problem.place, len(block.rows))
            raise self.error(block.rows[row], columns[column], str(problem)) from None


def looks_numeric(cell: str) -> bool:
    return _NUMERIC.fullmatch(cell) is not None


def is_plain_number(cell: str) -> bool:
    return looks_numeric(cell) or cell.lower() in _TRUTH


def holds_number(cell: str) -> bool:
    """True also for `(1.5)`, `12 kg` and `$3`, which `NumberReader` refuses, so that they are not passed over."""
    return (
        cell.lower() in _TRUTH
        or re.fullmatch(rf"[($€£]?{_NUMERIC.pattern}(\s?[^\d\s]{{1,4}})?", cell) is not None
    )


def is_number_type(kind: pa.DataType) -> bool:
    checks = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal)
    return any(check(kind) for check in checks)


def trimmed(cells: pa.Array) -> pa.Array:
    """Without the spaces around them, or the quotes that a space after the separator leaves in place."""
    return pc.utf8_trim(cells, ' \t"\xa0')


def without_missing(cells: pa.Array) -> pa.Array:
    cells = trimmed(cells)
    missing = pc.is_in(cells, pa.array(MISSING_MARKS))
    return pc.if_else(missing, None, cells) if missing.true_count else cells


def first_true(mask: pa.Array) -> int:
    return pc.index(mask, True).as_py()


class NumberReader:
    """Reads the numbers of one file, whose decimal mark is settled by the first cells that show it."""

    def __init__(
        self, decimal: str | None, separator: str, missing: Sequence[float] = (), advice: str = ""
    ) -> None:
        """`advice` is what else the caller's command can do with a column that is not numbers."""
        self._missing, self._advice = missing, advice
        self._decimal = decimal
        self._separator = separator

    def read(self, cells: pa.Array) -> np.ndarray:
        """float64, with NaN for a missing value."""
        if cells.type == pa.string():
            cells = without_missing(cells)
            self._decimal = self._decimal or self._find_decimal(cells)
            numbers = self._parse(cells)
        elif is_number_type(cells.type):
            numbers = cells.cast(pa.float64(), safe=False)
        else:
            raise BadCell(0, f"values of type {cells.type} are not numbers.{self._advice}")
        values = declared_missing(numbers.to_numpy(zero_copy_only=False), self._missing)
        if (huge := np.abs(values) > np.finfo(np.float32).max).any():
            place = int(huge.argmax())
            advice = f"If it stands for a missing value, pass --missing_values={values[place]}"
            raise BadCell(
                place, f"{cells[place]} is infinite or too large. {advice}; otherwise mend it.", huge
            )
        return values

    def _find_decimal(self, cells: pa.Array) -> str | None:
        if not any(pc.match_substring(cells, mark).true_count for mark in ".,"):
            return None  # whole numbers, such as a clock's, are asked again in every block
        if shown := _decimal_shown(cells[:: 1 + len(cells) // _SAMPLE]) or _decimal_shown(cells):
            return shown
        unclear = {mark: pc.match_substring_regex(cells, _EITHER_WAY % mark) for mark in ".,"}
        # A file parted by semicolons usually comes from a country where `1.234` is a whole number.
        for mark in ",." if self._separator == ";" else ",":
            if unclear[mark].true_count:
                place = first_true(unclear[mark])
                raise BadCell(
                    place,
                    f"the {mark!r} in {cells[place]} may mark decimals or thousands: "
                    "name the decimal mark with --decimal . or --decimal ,",
                )
        return "." if unclear["."].true_count else None

    def _parse(self, cells: pa.Array) -> pa.Array:
        comma = self._decimal == ","
        if not (comma and pc.match_substring(cells, ".").true_count):
            try:
                return (pc.replace_substring(cells, ",", ".") if comma else cells).cast(pa.float64())
            except pa.ArrowInvalid:
                pass  # thousands marks, other spellings, or a cell to name
        decimal, thousands = (",", f"[.{_SPACES}]") if comma else (".", f"[,{_SPACES}]")
        spelt = pc.replace_substring(pc.utf8_lower(pc.utf8_normalize(cells, "NFKC")), "−", "-")
        for digit, word in enumerate(_TRUTH):
            spelt = pc.if_else(pc.equal(spelt, word), str(digit), spelt)
        whole = rf"(\d+|[1-9]\d{{0,2}}({thousands}\d{{3}})+)"
        number = rf"^[-+]?({whole}([{decimal}]\d*)?|[{decimal}]\d+)(e[-+]?\d+)?$|^[-+]?(nan|inf|infinity)$"
        wrong = pc.invert(pc.match_substring_regex(spelt, number)).fill_null(False)
        if (place := first_true(wrong)) >= 0:
            cell = cells[place].as_py()
            problem = (
                f" with the decimal mark {decimal!r}. Mend it"
                if re.search(r"\d", cell)
                else ". If it stands for a missing value, name it in --missing_values; otherwise mend it"
            )
            advice = f"or empty the cell.{self._advice}"
            raise BadCell(place, f"{cell[:60]!r} is not a number{problem}, {advice}", wrong.to_numpy(False))
        plain = pc.replace_substring(pc.replace_substring_regex(spelt, thousands, ""), ",", ".")
        return plain.cast(pa.float64())


def _decimal_shown(cells: pa.Array) -> str | None:
    """The mark that most of the cells show, of those that can be read in only one way."""
    votes = {
        mark: pc.match_substring_regex(cells, _DECIMAL % (mark, mark)).true_count
        - pc.match_substring_regex(cells, _EITHER_WAY % mark).true_count
        for mark in ".,"
    }
    return max(votes, key=votes.__getitem__) if any(votes.values()) else None


def differ_in_decimals(columns: Sequence[pa.Array]) -> bool:
    """As where typed cells have a decimal comma, and calculated ones a point."""
    texts = [column.slice(0, _SAMPLE) for column in columns if column.type == pa.string()]
    if not (texts and pc.match_substring(pa.concat_arrays(texts), ",").true_count):
        return False
    return {".", ","} <= {_decimal_shown(trimmed(cells)) for cells in texts}


def declared_missing(values: np.ndarray, codes: Sequence[float]) -> np.ndarray:
    """`values` with NaN for each of `codes`, which match to the precision of float32."""
    for code in codes:
        values = np.where(np.isclose(values, code, rtol=1.2e-7, atol=0), np.nan, values)
    return values


def distinct(cells: pa.Array) -> tuple[list[str], np.ndarray]:
    """The different texts among the cells, and which of them each cell holds."""
    if pa.types.is_nested(cells.type):
        cells = pa.array(list(map(str, cells.to_pylist())))
    if pa.types.is_floating(cells.type):
        cells = pc.if_else(pc.is_nan(cells), None, cells)
    encoded = cells.cast(pa.string()).fill_null("").dictionary_encode()
    return [tidy(name.strip(' "')) for name in encoded.dictionary.to_pylist()], encoded.indices.to_numpy()
