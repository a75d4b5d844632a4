"""CSV and other text tables. `find_layout` holds all that is worked out from a file's first lines."""

import codecs
import contextlib
import csv
import gzip
import io
import itertools
import json
import re
import tempfile
import unicodedata
import zlib
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from domainbed.errors import DomainBedError
from domainbed.preparing.cells import (
    BLOCK_BYTES,
    MISSING_MARKS,
    TITLE_ROWS,
    Block,
    Table,
    looks_numeric,
    trimmed,
)
from domainbed.preparing.names import BLANKS, FREE_TEXT, as_number, column_key, is_named, listing
from domainbed.preparing.recipe import FileFormat, check_column_count
from domainbed.system.image_folders import IMAGE_SUFFIXES

_SEPARATORS = "\t;|, "  # the first wins a tie: a file with semicolons may have a comma in every number
_SAMPLE_CHARACTERS = 1 << 20
_SAMPLE_LINES = 250
_UNITS_ROWS = 4
_END_OF_TITLES = re.compile(r"\W*end[\s_]?of[\s_]?header\W*", re.IGNORECASE)
_STEP_TITLE = "delta_x"  # states the step of a first column that is left empty
_GZIP_ERRORS = (EOFError, gzip.BadGzipFile, zlib.error)


class TextTable(Table):
    """Every cell arrives as text, so that the parser never decides what `NA` or `01` means."""

    def __init__(
        self, path: Path, wanted: Sequence[str], file_format: FileFormat, source: Path | None = None
    ) -> None:
        """`source` is the file that the user knows, where `path` is a copy."""
        self._layout = layout = find_layout(path, wanted, file_format, source or path)
        super().__init__(source or path, layout.names)
        self._path, self._skips_bad_rows = path, file_format.bad_rows == "skip"
        self.separator = layout.separator
        self._file_format, self._has_full_row = file_format, not layout.always_short
        if layout.row_names and not layout.row_names_are_sure:
            file_format.stop(
                "header",
                f"the header is one cell short in {self.source}, so the first column would be taken for row names, "
                "as R writes them. If it is data, complete the header.",
            )
        self.skipped["above the header"] = layout.title_rows
        self.skipped.update({"units": layout.units_rows, "--skip_rows": file_format.skip_rows})
        self._next_row = layout.lines_above_data + 1
        # The rows of another width, which the parser leaves out: each number, with its cells if it is data.
        self._odd: deque[tuple[int, list[str] | None]] = deque()
        self._ragged: pyarrow.csv.InvalidRow | None = None

    def _read(self) -> Iterator[Block]:
        header, count = self._layout.names, 0
        for batch in self._batches():
            block = self._without(self._with_odd_rows(batch), "empty", [""] * len(header))
            if not all(map(looks_numeric, filter(None, header))):
                block = self._without(block, "the header again", header)
            if titles := self._layout.titles:
                again = pc.is_in(trimmed(block.columns[0]), pa.array(titles)).to_numpy(zero_copy_only=False)
                self.skipped["the titles again"] += int(again.sum())
                block = block.where(~again)
            if len(block.rows):
                self._check_quotes(block)
                if step := self._layout.step:
                    block.columns[0] = pa.array(step * np.arange(count, count := count + len(block.rows)))
                yield block
        if not self._has_full_row:
            self._file_format.stop(
                "header",
                f"the rows of {self.source} are all one cell short, so the last column would be taken to be empty. "
                "If another is the one that is absent, mend the header.",
            )

    def _batches(self) -> Iterator[list[pa.Array]]:
        """Columns of the rows of the usual width. The last batch is empty."""
        layout = self._layout
        numbers = [str(place) for place in range(layout.width)]
        reading = pyarrow.csv.ReadOptions(
            use_threads=False,  # or it cannot number the odd rows
            block_size=BLOCK_BYTES,
            skip_rows=layout.lines_above_data,
            column_names=numbers,
            encoding="utf-8" if layout.aligned else layout.encoding.removesuffix("-sig"),
        )
        parsing = pyarrow.csv.ParseOptions(
            delimiter=self.separator,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=self._on_odd_row,
        )
        as_text = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(numbers, pa.string()))
        try:
            with _naming_damage(self.source, layout.encoding), self._open() as file:
                for batch in filter(len, pyarrow.csv.open_csv(file, reading, parsing, as_text)):
                    *columns, last = batch.columns
                    last = pc.utf8_rtrim(last, f" {layout.line_end}") if layout.line_end else last
                    yield [*columns, last, *[pa.repeat("", len(batch))] * (len(layout.names) - layout.width)]
        except pa.ArrowInvalid as error:
            raise self._explained(error) from None
        yield [pa.array([], pa.string())] * len(layout.names)

    @contextlib.contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        if not self._layout.aligned:
            with _open_file(self._path, "rb") as file:
                yield file
            return
        # The parser takes each space for a separator.
        with (
            _open_file(self._path, "rt", encoding=self._layout.encoding) as text,
            tempfile.TemporaryFile() as copy,
        ):
            copy.writelines(_single_spaced(line).encode() for line in text)
            copy.seek(0)
            yield copy

    def _explained(self, error: Exception) -> DomainBedError:
        if "invalid UTF8" in str(error):
            return _undecodable(self.source, self._layout.encoding)
        if (row := self._ragged) is None:
            return DomainBedError(
                f"{self.source} cannot be read past row {self._next_row}: look for a quote that is "
                f"never closed ({str(error).splitlines()[0]})."
            )
        named = len(self._layout.names) - (not self._layout.names[-1])
        return DomainBedError(
            f"{self.source}, row {row.number}: {row.actual_columns} cells where the header has {named}, "
            f"in {row.text[:60]!r}. Mend the row, or pass --bad_rows skip."
        )

    def _on_odd_row(self, row: pyarrow.csv.InvalidRow) -> str:
        text = row.text.strip(f' \t\x1a"{self.separator}')
        cells = None
        if not text or text.startswith("#"):
            self.skipped["comment" if text else "empty"] += 1
        elif text.partition(self.separator)[0] in self._layout.titles:
            self.skipped["the titles again"] += 1
        elif not (cells := self._mended(row.text)) and not self._skips_bad_rows:
            self._ragged = row
            return "error"
        self._has_full_row |= bool(cells and cells[-1].strip())
        self._odd.append((row.number, cells))
        return "skip"

    def _mended(self, text: str) -> list[str]:
        """The cells of a row that lacks its last cell or ends in a spare separator; of a bad row, none."""
        layout, width = self._layout, len(self._layout.names)
        text = text.rstrip(f" {layout.line_end}") if layout.line_end else text
        try:
            cells = next(csv.reader([text], delimiter=self.separator))
        except csv.Error:
            return []
        if (
            self.separator == " "
            and (extra := len(cells) - width) > 0
            and cells[extra].lower().endswith(IMAGE_SUFFIXES)
        ):
            return [
                " ".join(cells[: extra + 1]),
                *cells[extra + 1 :],
            ]  # a list of images, with spaces in a path
        # Where the last cell may be empty, a cell too many is a sign of one that was split in two.
        if len(cells) == width + 1 and not cells[-1].strip() and layout.last_always_filled:
            return cells[:-1]
        named = width - (not layout.names[-1])
        return cells + [""] * (width - len(cells)) if named - 1 <= len(cells) <= width else []

    def _with_odd_rows(self, columns: list[pa.Array]) -> Block:
        """A batch, with the odd rows that lie above its last row. An empty batch takes all that are left."""
        count = len(columns[0])
        odd: dict[int, list[str] | None] = {}
        while self._odd and (not count or self._odd[0][0] < self._next_row + count + len(odd)):
            odd.update([self._odd.popleft()])
        rows = np.arange(self._next_row, self._next_row + count + len(odd))
        self._next_row += len(rows)
        rows = rows[~np.isin(rows, list(odd))] if odd else rows
        data = {row: cells or [""] * len(columns) for row, cells in odd.items() if cells is not None}
        if not data:
            return Block(columns, rows)
        order = np.argsort(rows := np.append(rows, list(data)))
        columns = [
            pa.concat_arrays([column, pa.array(cells, pa.string())]).take(order)
            for column, cells in zip(columns, zip(*data.values()))
        ]
        return Block(columns, rows[order], [row for row in data if not odd[row]])

    def _without(self, block: Block, kind: str, cells: Sequence[str]) -> Block:
        """Skip and count the rows that hold just these cells."""
        same = ~np.isin(block.rows, block.bad)
        for column, cell in zip(block.columns, cells):
            # Each of several files joined into one may have begun with a byte-order mark.
            bare = pc.utf8_trim(column, ' \t"\xa0\ufeff') if cell else pc.utf8_trim_whitespace(column)
            same &= pc.equal(bare, cell).to_numpy(zero_copy_only=False)
            if not same.any():
                return block
        self.skipped[kind] += int(same.sum())
        return block.where(~same)

    def _check_quotes(self, block: Block) -> None:
        """A stray quote makes one cell of all the rows up to the next quote."""
        for place, column in enumerate(block.columns):
            characters = column.buffers()[2].to_pybytes()
            if b"\n" in characters or b"\r" in characters:
                for row, cell in zip(block.rows, column.to_pylist()):
                    if any(
                        line.count(self.separator) >= len(block.columns) - 1 for line in cell.splitlines()[1:]
                    ):
                        raise self.error(
                            row, place, "a quote opens here and swallows the rows below: close it."
                        )


@contextlib.contextmanager
def open_text(path: Path, encoding: str | None, source: Path | None = None) -> Iterator[io.TextIOWrapper]:
    """As UTF-8 or UTF-16, which a file's first bytes tell apart, unless an `encoding` is given."""
    with _naming_damage(source or path, ""), _open_file(path, "rb") as file:
        encoding = encoding or json.detect_encoding(file.read(4))
    encoding = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    with _naming_damage(source or path, encoding), _open_file(path, "rt", encoding=encoding) as text:
        yield text


def _open_file(path: Path, mode: str, **options: Any) -> Any:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, mode, **options)


@contextlib.contextmanager
def _naming_damage(source: object, encoding: str) -> Iterator[None]:
    try:
        yield
    except _GZIP_ERRORS:
        raise DomainBedError(f"{source} is not a whole gzip file: copy or compress it again.") from None
    except UnicodeError:
        raise _undecodable(source, encoding) from None


def _undecodable(source: object, encoding: str) -> DomainBedError:
    return DomainBedError(
        f"{source} is not {encoding.removesuffix('-sig')} text: name its encoding, such as --encoding cp1252, "
        "which Excel writes on Windows in western Europe and America."
    )


@dataclass(frozen=True)
class Layout:
    encoding: str
    separator: str
    aligned: bool  # by runs of spaces
    names: list[str]
    width: int  # of most rows: one less than of the header, if their last cell is absent
    lines_above_data: int
    title_rows: int
    units_rows: int
    row_names: bool  # the first column has no cell in the header, as R writes it
    row_names_are_sure: bool  # they count the rows, or are quoted
    line_end: str  # what closes each line without being part of its last cell
    always_short: bool
    last_always_filled: bool
    titles: list[str]  # the first cells of a header that marks its end, and may come again among the data
    step: float | None  # of a first column that is empty, where such a header states it


@dataclass(frozen=True)
class _Row:
    cells: list[str]
    line: int

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))

    @property
    def reach(self) -> int:
        """The number of cells up to the last that is filled."""
        return next(place for place in range(len(self.cells), 0, -1) if self.cells[place - 1])


def find_layout(path: Path, wanted: Sequence[str], file_format: FileFormat, source: Path) -> Layout:
    """`wanted` names the columns that the header is expected to hold, and `source` the file in messages."""
    with open_text(path, file_format.encoding, source) as file:
        deque(itertools.islice(file, file_format.skip_rows), maxlen=0)
        encoding, text = file.encoding, file.read(_SAMPLE_CHARACTERS)
    lines = io.StringIO(unicodedata.normalize("NFC", text)).readlines()
    if len(text) == _SAMPLE_CHARACTERS and len(lines) > 1:
        lines.pop()  # cut short
    if aligned := _is_aligned(lines[:_SAMPLE_LINES], file_format.columns):
        lines = list(map(_single_spaced, lines[:_SAMPLE_LINES]))
    keys = set(map(column_key, wanted))
    marks = [mark for mark in _SEPARATORS if mark in text or mark == "\t"]  # a tab also stands for one column
    readings = {mark: _split(lines[:_SAMPLE_LINES], mark) for mark in marks}
    if not all(readings.values()):
        raise DomainBedError(f"{source} is empty, or is not a table: export it again as CSV.")
    separator = max(readings, key=lambda mark: _fit(readings[mark], keys, file_format.columns))
    rows = readings[separator]
    line_end = ";" if 2 * sum(row.cells[-1].endswith(";") for row in rows) > len(rows) else ""
    if line_end:
        rows = (
            _split([line.rstrip().removesuffix(line_end) for line in lines[:_SAMPLE_LINES]], separator)
            or rows
        )
    width = max(len(row.cells) for row in rows)
    check_column_count(source, width)

    if file_format.columns:
        names = list(file_format.columns)
        enough = len(names) - (_usual_width(rows) == len(names) - 1)
        start = next((place for place, row in enumerate(rows) if len(row.cells) >= enough), 0)
        titles, units, data = start, 0, rows[start:]
    else:
        titles = _find_header(rows, keys)
        names, data = rows[titles].cells, rows[titles + 1 :]
        if not _matches(rows[titles], keys) and _is_data(rows[titles]):
            raise DomainBedError(
                f"{source}, row {file_format.skip_rows + rows[titles].line}: numbers stand where the header should "
                f"be. Name the columns of a file without a header with {file_format.COLUMNS_FLAG}."
            )
        units = _units_rows(data)
        data = data[units:]
    if not data:
        raise DomainBedError(f"{source} has no rows below its header ({listing(names)}): export it again.")
    marked = rows[: _end_of_titles(rows)]
    steps = [row.cells[1] for row in marked if row.cells[0].lower() == _STEP_TITLE and row.filled > 1]
    above = file_format.skip_rows + (rows[len(rows) - len(data) - 1].line if len(data) < len(rows) else 0)
    row_names = not file_format.columns and _has_row_names(names, data)
    names = ["", *names] if row_names else _fitted(names, data)
    is_short = _usual_width(data) == len(names) - 1
    if is_short and separator == " " and names[0] in ("#", "%", "//"):  # the mark of a comment, and no column
        names, is_short = names[1:], False
    return Layout(
        encoding=encoding,
        separator=separator,
        aligned=aligned,
        names=names,
        width=len(names) - is_short,
        lines_above_data=above,
        title_rows=titles,
        units_rows=units,
        row_names=row_names,
        row_names_are_sure=lines[data[0].line - 1].startswith('"')
        or [row.cells[0] for row in data] == [str(n + 1) for n in range(len(data))],
        line_end=line_end,
        always_short=all(len(row.cells) < len(names) for row in data) and not is_named(names[-1], FREE_TEXT),
        titles=[row.cells[0] for row in marked if row.cells[0] and not looks_numeric(row.cells[0])],
        step=as_number(steps[0].replace(",", ".")) if steps and not data[0].cells[0] else None,
        last_always_filled=all(row.reach >= len(names) for row in data if len(row.cells) == len(names)),
    )


def _single_spaced(line: str) -> str:
    return " ".join(line.split()) + "\n"


def _is_aligned(lines: list[str], columns: Sequence[str] | None) -> bool:
    """Whether spaces pad the cells. Where two stand round an empty cell, the header has more words than the rows."""
    lines = [line.rstrip() for line in lines if line.strip()]
    data = lines[len(lines) // 2 :]
    if not any("  " in f" {line}" for line in data) or any(set(line) & set('\t;|,"') for line in data):
        return False
    widths = {len(line.split()) for line in data}
    if columns:
        return widths == {len(columns)}
    header = next((line for line in reversed(lines) if not any(map(looks_numeric, line.split()))), lines[0])
    return widths == {len(header.split())} != {1}


def _split(lines: list[str], separator: str) -> list[_Row]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=separator != " ")
    try:
        rows = [_Row([cell.strip(BLANKS) for cell in cells], reader.line_num) for cells in reader]
    except csv.Error:  # one cell of 128 KiB: a wide row under the wrong separator
        return [_Row(["?"], 1)]
    return [row for row in rows if row.filled]


def _matches(row: _Row, keys: set[str]) -> int:
    unwanted = set("0123456789+-") - {key[:1] for key in keys}  # which rules out most cells of data quickly
    cells = (cell for cell in row.cells if cell[:1] not in unwanted)
    return len(keys.intersection(cell if looks_numeric(cell) else column_key(cell) for cell in cells))


def _usual_width(rows: list[_Row]) -> int:
    return Counter(len(row.cells) for row in reversed(rows)).most_common(1)[0][0]


def _is_data(row: _Row) -> bool:
    counts_columns = row.cells[-2:] == [str(len(row.cells) - 2), str(len(row.cells) - 1)]  # pandas' 0,1,2
    numbers = list(filter(looks_numeric, row.cells))
    return (2 * len(numbers) >= row.filled or not all(map(str.isdigit, numbers))) and not counts_columns


def _end_of_titles(rows: list[_Row]) -> int:
    """The place below a line such as `***End_of_Header***` that the names and the numbers follow; or else 0."""
    for place, (row, below) in enumerate(zip(rows[:TITLE_ROWS], rows[2:])):
        is_end = row.filled == 1 and _END_OF_TITLES.fullmatch("".join(row.cells))
        if is_end and all(looks_numeric(cell) for cell in below.cells[:2] if cell):
            return place + 1
    return 0


def _find_header(rows: list[_Row], keys: set[str]) -> int:
    """The row with most of the wanted names; failing that the first full one, or the words just below it."""
    if stated := _end_of_titles(rows):
        return stated
    fullest = max(row.filled for row in rows[len(rows) // 2 :])
    matches = [_matches(row, keys) for row in rows[:TITLE_ROWS]]
    if max(matches):
        return max(range(len(matches)), key=lambda place: (matches[place], min(rows[place].filled, fullest)))
    reach = Counter(row.reach for row in reversed(rows)).most_common(1)[0][0]
    # The first cell of a header is empty above an index.
    full = [place for place, row in enumerate(rows) if row.reach >= reach and all(row.cells[1:reach])] or [0]
    words = (place for place in full if not any(map(looks_numeric, rows[place].cells)))
    first_words = next(words, full[0])
    # `Rate,100` above a header of two columns is a title; a run of numbers above a row of `NA` is not.
    titled = all(not looks_numeric(row.cells[0]) for row in rows[:first_words]) and first_words < TITLE_ROWS
    return first_words if titled and _is_data(rows[full[0]]) else full[0]


def _fit(rows: list[_Row], keys: set[str], columns: Sequence[str] | None) -> tuple[int, bool, bool, bool]:
    """How well a separator explains the lines; more is better."""
    width = _usual_width(rows)
    if columns:
        return 0, rows[-1].reach == len(columns), width >= len(columns), width == len(columns) - 1 > 1
    header = rows[_find_header(rows, keys)]
    agrees = header.reach - bool(_end_of_titles(rows)) <= width <= len(header.cells) + 1
    return _matches(header, keys), agrees and header.reach > 1, 1 < width == header.reach - 1, agrees


def _units_rows(data: list[_Row]) -> int:
    """Rows without a number, with words above numbers, and with nothing in common with the first that has one."""
    numeric = [row for row in data[: _UNITS_ROWS + 1] if any(map(looks_numeric, row.cells))]
    if not numeric:
        return 0

    def is_units(row: _Row) -> bool:
        pairs = [(cell, under) for cell, under in zip(row.cells, numeric[0].cells) if cell]
        above_numbers = [cell for cell, under in pairs if looks_numeric(under)]
        is_unit = any(cell == "-" or cell not in MISSING_MARKS for cell in above_numbers)
        return is_unit and all(cell != under for cell, under in pairs)

    return len(list(itertools.takewhile(is_units, data)))


def _has_row_names(names: list[str], data: list[_Row]) -> bool:
    """Every row has one cell more than the header, and starts with a whole number or a word of its own."""
    firsts = {row.cells[0] for row in data}
    return (
        len(firsts) == len(data) > 1
        and all(len(row.cells) == len(names) + 1 for row in data)
        and 2 * sum(row.reach > len(names) for row in data) > len(data)
        and all(cell.isdigit() or not looks_numeric(cell) for cell in firsts)
    )


def _fitted(names: list[str], data: list[_Row]) -> list[str]:
    """The names at the width of the data, where only a separator that ends each line tells them apart."""
    width = _usual_width(data)
    if width < len(names) and not any(names[width:]):
        return names[:width]
    if width > len(names) and all(row.reach <= len(names) for row in data):
        return names + [""] * (width - len(names))
    return names
