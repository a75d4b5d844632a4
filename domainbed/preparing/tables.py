"""Opening a file of any supported format as a table."""

import contextlib
import csv
import dataclasses
import itertools
import tempfile
import warnings
import zipfile
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from domainbed.errors import DomainBedError, counted, import_extra, suggestion
from domainbed.preparing.benchmark_formats import SvmlightTable, is_svmlight, read_arff
from domainbed.preparing.cells import BLOCK_BYTES, TITLE_ROWS, Block, Table
from domainbed.preparing.files import (
    EXCEL_SUFFIXES,
    JSON_SUFFIXES,
    PARQUET_SUFFIXES,
    is_annotations,
    is_signals,
)
from domainbed.preparing.names import column_key, fits, is_time_name, listing
from domainbed.preparing.recipe import FileFormat, Recipe, check_column_count
from domainbed.preparing.signals import annotations, open_signals
from domainbed.preparing.text import TextTable, open_text
from domainbed.system.documents import parse_json

Record = dict[str, Any]
_MOST_AXES = 7


@contextlib.contextmanager
def open_table(path: Path, wanted: Sequence[str], file_format: FileFormat, recipe: Recipe) -> Iterator[Table]:
    """`wanted` names columns that help to tell the header from the title rows above it."""
    suffix = path.suffix.lower()
    if suffix in EXCEL_SUFFIXES:
        # A sheet has title rows, units and totals as a CSV file does, so it is read as one.
        with tempfile.TemporaryDirectory() as folder:
            _save_sheet(path, file_format.table, wanted, copy := Path(folder, "sheet.csv"))
            yield TextTable(copy, wanted, dataclasses.replace(file_format, encoding="utf-8"), source=path)
    elif suffix in PARQUET_SUFFIXES:
        yield ParquetTable(path)
    elif suffix in JSON_SUFFIXES:
        yield MemoryTable(path, _json_cells(path, wanted, file_format, recipe))
    elif suffix == ".mat":
        yield MemoryTable(
            path, _matlab_cells(path, wanted, file_format, recipe.channel_axis), file_format.skip_rows
        )
    elif is_signals(path):
        with open_signals(path, wanted) as signals:
            yield signals
    elif suffix == ".arff":
        cells, nominal = read_arff(path, file_format.encoding)
        yield MemoryTable(path, cells, nominal=nominal)
    elif is_svmlight(path, file_format.encoding):
        yield SvmlightTable(path, wanted, file_format.encoding)
    else:
        yield TextTable(path, wanted, file_format)


def open_labels(
    path: Path, wanted: Sequence[str], file_format: FileFormat, of_events: bool
) -> contextlib.AbstractContextManager[Table]:
    if not is_annotations(path):
        return open_table(path, wanted, file_format, Recipe())
    if not len(found := annotations(path, of_events)):
        kind = "" if of_events else " with a duration (others are events, for prepare's --before_event)"
        raise DomainBedError(f"{path} has no annotations{kind}: name another file in --labels.")
    return contextlib.nullcontext(MemoryTable(path, found))


class ParquetTable(Table):
    def __init__(self, path: Path) -> None:
        from pyarrow.parquet import ParquetFile

        try:
            self._file = ParquetFile(path, buffer_size=BLOCK_BYTES, pre_buffer=False)
        except pa.ArrowInvalid:
            raise DomainBedError(f"{path} is not a whole Parquet file: export it again.") from None
        super().__init__(path, self._file.schema_arrow.names)

    def _read(self) -> Iterator[Block]:
        rows = max(1, BLOCK_BYTES // (4 * max(1, len(self.names))))
        try:
            yield from _numbered(self._file.iter_batches(rows, use_threads=False))
        except (pa.ArrowException, OSError) as error:
            raise DomainBedError(f"{self.source} is damaged ({error!r}): export it again.") from None


class MemoryTable(Table):
    def __init__(
        self, source: Path | str, cells: pa.Table, skip_rows: int = 0, nominal: Collection[int] = ()
    ) -> None:
        super().__init__(source, cells.column_names)
        self._cells, self._skip_rows, self.nominal = cells, skip_rows, nominal

    def _read(self) -> Iterator[Block]:
        return _numbered(iter(self._cells[self._skip_rows :].to_batches(BLOCK_BYTES // 16)), self._skip_rows)


def frame_table(frame: Any) -> Table:
    """A pandas DataFrame. Each named level of its index is a column."""
    if levels := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(levels)
    try:
        return MemoryTable("the DataFrame", pa.Table.from_pandas(frame, preserve_index=False))
    except (pa.ArrowException, ValueError) as error:
        raise DomainBedError(f"the DataFrame cannot be read: {error}") from None


def _numbered(batches: Iterator[pa.RecordBatch], count: int = 0) -> Iterator[Block]:
    for batch in filter(len, batches):
        yield Block(
            [_plain(column) for column in batch.columns], 1 + np.arange(count, count := count + len(batch))
        )


def _plain(column: pa.Array) -> pa.Array:
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    is_text = column.type in (pa.large_string(), pa.string_view(), pa.null())
    return column.cast(pa.string()) if is_text else column


def _chosen(path: Path, names: Sequence[str], given: str | None, noun: str) -> str:
    fitting = [name for name in names if given is None or fits(name, given)]
    if given in names or len(fitting) == 1:
        return given if given and given in names else fitting[0]
    if not names:
        raise DomainBedError(f"{path} has no {noun} with a table in it.")
    problem = (
        f"no {noun} {given!r}.{suggestion(given, names)}" if given and not fitting else f"several {noun}s."
    )
    raise DomainBedError(f"{path} has {problem} Name one of {listing(names)} with --table.")


def _save_sheet(path: Path, name: str | None, wanted: Sequence[str], copy: Path) -> None:
    openpyxl = import_extra("openpyxl", "excel")
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            open(path, "rb") as file,
        ):  # of styles that it cannot keep
            sheets = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
            for sheet in sheets:
                sheet.reset_dimensions()  # some programs state them wrongly
            filled = {sheet.title: sheet for sheet in sheets if any(map(any, sheet.values))}
            fitting = [title for title, sheet in filled.items() if not name and _has_any(sheet, wanted)]
            sheet = filled[_chosen(path, fitting or list(filled), name, "sheet")]
            width = max(map(len, sheet.values))
            with open(copy, "w", encoding="utf-8", newline="") as text:
                csv.writer(text).writerows([*row, *[None] * (width - len(row))] for row in sheet.values)
    except (zipfile.BadZipFile, zlib.error, KeyError, ValueError, SyntaxError):
        raise DomainBedError(f"{path} is not a whole Excel workbook: save it again as .xlsx.") from None


def _has_any(sheet: Any, names: Sequence[str]) -> bool:
    cells = {column_key(str(cell)) for row in itertools.islice(sheet.values, TITLE_ROWS) for cell in row}
    return not cells.isdisjoint(map(column_key, names))


def _json_cells(path: Path, wanted: Sequence[str], file_format: FileFormat, recipe: Recipe) -> pa.Table:
    """From a list of records, a record on each line, or `{domain: {label: [image paths]}}`."""
    with open_text(path, file_format.encoding) as file:
        text = file.read()
    by_line = path.suffix.lower() != ".json"
    documents = []
    for number, line in enumerate(text.rstrip().split("\n") if by_line else [text], 1):
        try:
            documents.append(parse_json(line) if line.strip() else {})
        except ValueError as error:
            raise DomainBedError(f"{path}{f', row {number},' * by_line} is not JSON: {error}.") from None
    try:
        records = documents if by_line else documents[0]
        if isinstance(records, dict) and (lists := dict(_lists_of_records(records))):
            records = lists[_chosen(path, list(lists), file_format.table if len(lists) > 1 else None, "list")]
        elif isinstance(records, dict):
            records = [
                {"domain": domain, "label": label, "path": image}
                for domain, classes in records.items()
                for label, images in classes.items()
                for image in ([images] if isinstance(images, str) else images)
            ]
        if recipe.window:
            records = _as_samples(path, records, wanted, recipe.time, file_format)
        records = [dict(_flat(record.items())) for record in records]
    except (AttributeError, TypeError, ValueError):
        raise DomainBedError(
            f"{path} must hold a list of records, or {{domain: {{label: [image paths]}}}}."
        ) from None
    names = dict.fromkeys(name for record in records for name in record)
    check_column_count(path, len(names))
    cells = {name: [record.get(name) for record in records] for name in names}
    return pa.table({name: ["" if cell is None else str(cell) for cell in cells[name]] for name in names})


def _lists_of_records(document: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, list[Any]]]:
    """Devices wrap their records, as in `{"log": {"acc": [...]}}`."""
    for name, value in document.items():
        if isinstance(value, dict):
            yield from _lists_of_records(value, f"{prefix}{name}_")
        elif isinstance(value, list) and value and isinstance(value[0], dict):
            yield prefix + name, value


def _flat(fields: Iterable[tuple[Any, Any]], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """`{"acc": {"x": 1}}` has the column `acc_x`, and `{"acc": [1, 2]}` has `acc_1` and `acc_2`."""
    for name, value in fields:
        if isinstance(value, dict | list):
            inner = value.items() if isinstance(value, dict) else enumerate(value, 1)
            yield from _flat(inner, f"{prefix}{name}_")
        else:
            yield f"{prefix}{name}", value


def _as_samples(
    path: Path, records: list[Record], wanted: Collection[str], clock: str | None, file_format: FileFormat
) -> list[Record]:
    """A record for each sample, if the records are packets. A packet's time is that of its first sample."""
    keys = set(map(column_key, wanted))
    first = records[0] if records else {}
    lists = [
        name
        for name, value in first.items()
        if isinstance(value, list) and len(value) > 1
        if not any(key.startswith(column_key(f"{name}_1")) for key in keys)  # its items are channels
    ]
    named = [name for name in lists if name == file_format.table or column_key(name) in keys]
    for name in [name for name in lists if name not in named and _run_on(records, name)]:
        if isinstance(first[name][0], dict) and len(lists) == 1:
            named.append(name)
        elif isinstance(first[name][0], dict | list) or len(first[name]) > _MOST_AXES:
            file_format.stop(
                "packets",
                f"{path}: each record's {name} seems to be a packet of samples, whose items would become "
                f"channels. To read them as rows, pass --table {name}.",
            )
    if not named:
        return records
    sizes = np.array([len(record.get(named[0]) or ()) for record in records])
    clocks = [
        name
        for name in first
        if is_time_name(name) or column_key(name) == column_key(clock or "")
        if all(isinstance(record.get(name), int | float) for record in records)
    ]
    steps = {name: _steps(np.array([record[name] for record in records], float), sizes) for name in clocks}
    return [
        {key: value for key, value in record.items() if key not in lists}
        | {name: record[name] + place * float(steps[name][number]) for name in clocks}
        | {
            key: value
            for name, item in zip(named, items)
            for key, value in (item.items() if isinstance(item, dict) else [(name, item)])
        }
        for number, record in enumerate(records)
        for place, items in enumerate(zip(*(record.get(name) or () for name in named), strict=True))
    ]


def _run_on(records: list[Record], name: str) -> bool:
    """Samples are nearer to the next item than to their place in the next record. Axes and joints are not."""
    import pandas as pd

    lists: list[Any] = [record.get(name) for record in records[:200]]
    lists = [items for items in lists if isinstance(items, list) and len(items) == len(records[0][name])]
    items = pd.DataFrame(
        [item if isinstance(item, dict | list) else [item] for some in lists for item in some]
    )
    values = items.select_dtypes("number").to_numpy(float)
    if len(lists) < 2 or not values.size:
        return False
    values = np.nan_to_num(values).reshape(len(lists), -1, values.shape[1])
    within, across = (np.abs(np.diff(values, axis=axis)).mean(axis=(0, 1)) for axis in (1, 0))
    return bool((within <= 2 * across).all())


def _steps(times: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Between the samples of each packet: an even share of the time to the next, unless a gap follows."""
    steps = np.diff(times) / np.maximum(sizes[:-1], 1)
    usual = np.median(steps) if len(steps) else 0.0
    return np.append(np.where((steps > 0) & (steps < 1.5 * usual), steps, usual), usual)


def _matlab_cells(path: Path, wanted: Sequence[str], file_format: FileFormat, axis: str | None) -> pa.Table:
    """The columns of a matrix, then any vectors of its length, then any single values that are `wanted`."""
    from scipy.io import loadmat
    from scipy.io.matlab import MatReadError

    try:
        with open(path, "rb") as file:
            variables = {
                name: value for name, value in loadmat(file).items() if isinstance(value, np.ndarray)
            }
    except NotImplementedError:
        raise DomainBedError(
            f"{path} is in MATLAB's v7.3 format, which is not read: save it with -v7."
        ) from None
    except (MatReadError, ValueError, TypeError, IndexError, OSError, zlib.error):
        raise DomainBedError(f"{path} is not a whole MATLAB file: save it again.") from None
    arrays = {name: value.squeeze() for name, value in variables.items() if value.dtype.kind in "biufU"}
    numeric = {name: value for name, value in arrays.items() if value.dtype.kind != "U" and value.size > 1}
    given = file_format.table or ""
    asked = {name for name in arrays if any(fits(name, one) for one in wanted)}
    candidates = [name for name, value in numeric.items() if value.ndim == 2 or fits(name, given)]
    vectors = [name for name, value in numeric.items() if value.ndim == 1]
    longest = sorted(vectors, key=lambda name: (name not in asked, -len(numeric[name])))[:1]
    name = _chosen(path, candidates or longest, file_format.table, "variable")
    title = given if "*" in given and name not in asked else name  # the same in every file
    matrix = numeric[name].reshape(len(numeric[name]), -1)
    if numeric[name].ndim > 2 or (axis is None and matrix.shape[1] > len(matrix)):
        raise DomainBedError(
            f"{path}: {name} has the shape {numeric[name].shape}, and should have a row for each sample. "
            "If each row is a channel, pass --channel_axis first."
        )
    columns = list(matrix if axis == "first" and matrix.shape[1] > 1 else matrix.T)
    numbered = [f"{title}_{place + 1}" for place in range(len(columns))] if len(columns) > 1 else [title]
    names = list(file_format.columns or numbered)
    if len(names) != len(columns):
        raise DomainBedError(
            f"{path}: {name} has {counted(len(columns), 'column')}, and --columns names {len(names)}."
        )
    count = len(columns[0])
    for other, value in arrays.items():
        is_column = (
            value.shape in ((count,), ()) if other in asked else value.shape == (count,) and "*" not in given
        )
        if other != name and is_column:
            names.append(other)
            columns.append(np.broadcast_to(value, count))
    return pa.table([column.astype(column.dtype.newbyteorder("=")) for column in columns], names=names)
