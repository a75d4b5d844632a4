"""Examples that come whole: the arrays of an `.npz` file, and images in folders or listed in a table."""

import os
import re
import zipfile
from pathlib import Path, PureWindowsPath

import numpy as np
import pyarrow as pa

from domainbed.errors import DomainBedError, counted
from domainbed.preparing.cells import BadCell, Table, declared_missing
from domainbed.preparing.checks import Extremes
from domainbed.preparing.columns import Schema
from domainbed.preparing.files import DataFile
from domainbed.preparing.names import column_key, listing, tidy
from domainbed.preparing.recipe import ROLES, Recipe, check_example_size
from domainbed.preparing.rows import Names, RowParser
from domainbed.preparing.stages import MISSING_VALUE, Examples, Notes, Stage
from domainbed.system.image_folders import IMAGE_SUFFIXES

_USUAL_NAMES = {
    "inputs": ("x", "inputs", "data", "features", "windows", "images"),
    "label": ("y", "label", "labels"),
    "domain": ("domain", "domains", "d"),
    "recording": (),
}
_VALUES_AT_ONCE = 1 << 22


def read_arrays(
    source: DataFile, recipe: Recipe, schema: Schema, names: Names, extremes: Extremes, predicting: bool
) -> Stage[Examples]:
    notes = Notes()
    path, arrays = source.path, _load(source.path)
    if (key := _find(arrays, "inputs", None)) is None:
        raise DomainBedError(f"{path} has no array of inputs: save it as x. It holds {listing(arrays)}.")
    inputs = _channels_first(path, key, arrays[key], recipe.channel_axis)
    check_example_size(inputs.shape[1:])
    schema.kind = {2: "table", 3: "windows", 4: "arrays"}[inputs.ndim]
    channels = _channel_places(path, arrays.get("channel_names"), inputs.shape[1], schema)
    codes = {}
    for role in ROLES:
        given = getattr(recipe, role)
        if role not in source.fields and (name := _find(arrays, role, given)):
            schema.columns.setdefault(role, name)
            codes[role] = _codes(f"{path}, {name}", arrays[name], role, len(inputs), names, notes)
        elif role in source.fields or predicting or (role == "recording" and not given):
            codes[role] = names.of_path(role, source, len(inputs))
        else:
            raise DomainBedError(
                f"{path} has no array {given or role!r} for --{role}. It holds {listing(arrays)}."
            )
    kept = names.named(codes, notes)
    size = max(1, _VALUES_AT_ONCE // inputs[0].size)
    for start in range(0, len(inputs), size):
        places = start + np.flatnonzero(kept[start : start + size])
        with np.errstate(over="ignore"):
            batch = declared_missing(inputs[places][:, channels], recipe.missing_numbers()).astype(np.float32)
        for place, name in enumerate(schema.channels or () if recipe.missing_values else ()):
            batch[:, place] = declared_missing(batch[:, place], recipe.missing_numbers(name))
        if inputs.ndim == 4 and inputs.dtype == np.uint8:
            batch /= 255
        flat = batch.reshape(len(batch), inputs[0, channels].size)
        missing, infinite = np.isnan(flat).any(axis=1), np.isinf(flat).any(axis=1)
        missing &= not (recipe.keeps_gaps and schema.kind == "table")
        if (refused := infinite | missing if recipe.missing in ("error", "interpolate") else infinite).any():
            raise DomainBedError(
                f"{path}: {key}[{places[refused.argmax()]}] holds a missing or infinite value. Mend or remove it."
            )
        if not recipe.keep_extremes:
            _watch_extremes(batch, places, f"{path}, {key}", extremes)
        notes.dropped[MISSING_VALUE] += int(missing.sum())
        batch = batch.transpose(0, 2, 1) if batch.ndim == 3 else batch
        yield Examples.whole(batch, places + 1, {role: codes[role][places] for role in ROLES})[
            np.flatnonzero(~missing)
        ]
    return notes


def _watch_extremes(batch: np.ndarray, places: np.ndarray, array: str, extremes: Extremes) -> None:
    values = np.moveaxis(batch, 1, -1).reshape(-1, batch.shape[1])
    extremes.observe(values, lambda row, _: f"{array}[{places[row * len(batch) // len(values)]}]")


def _load(path: Path) -> dict[str, np.ndarray]:
    try:
        with np.load(path, allow_pickle=False) as file:
            return dict(file)
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile):
        raise DomainBedError(
            f"{path} is damaged, or holds Python objects, which could run code: "
            "save numbers and strings with numpy.savez, converting names by .astype(str)."
        ) from None


def _find(arrays: dict[str, np.ndarray], role: str, given: str | None) -> str | None:
    by_key = {column_key(name): name for name in arrays}
    candidates = [given] if given else _USUAL_NAMES[role]
    return next((by_key[key] for key in map(column_key, candidates) if key in by_key), None)


def _channels_first(path: Path, key: str, inputs: np.ndarray, axis: str | None) -> np.ndarray:
    if inputs.dtype.kind not in "biuf" or not 2 <= inputs.ndim <= 4 or not inputs.size:
        raise DomainBedError(
            f"{path}: {key} is {inputs.dtype} of shape {inputs.shape}. Give numbers shaped (example, feature), "
            "(example, channel, time) or (example, channel, height, width)."
        )
    if inputs.ndim == 4 and inputs.shape[2] == 1:
        inputs, axis = inputs[:, :, 0], axis or "first"
    if axis is None and inputs.shape[1] > inputs.shape[-1]:
        if inputs.ndim == 3 or inputs.shape[-1] not in (1, 3):
            raise DomainBedError(
                f"{path}: {key} of shape {inputs.shape} may have {inputs.shape[1]} or {inputs.shape[-1]} "
                "channels. Say which with --channel_axis first or --channel_axis last."
            )
        axis = "last"
    return np.moveaxis(inputs, -1, 1) if axis == "last" else inputs


def _channel_places(path: Path, stored: np.ndarray | None, count: int, schema: Schema) -> list[int]:
    """By name if the file names its channels, and otherwise in order."""
    if stored is not None:
        names = stored.astype(str).ravel().tolist()
    else:
        names = list(schema.channels or (f"channel_{place + 1}" for place in range(count)))
    by_key = {column_key(name): place for place, name in enumerate(names)}
    if not count == len(names) == len(by_key):
        raise DomainBedError(
            f"{path} has {counted(count, 'channel')}, where these were expected once each: {listing(names)}."
        )
    schema.channels = schema.channels or names
    if absent := [name for name in schema.channels if column_key(name) not in by_key]:
        raise DomainBedError(f"{path} lacks the channel {absent[0]}: its channel_names are {listing(names)}.")
    return [by_key[column_key(name)] for name in schema.channels]


def _codes(where: str, array: np.ndarray, role: str, count: int, names: Names, notes: Notes) -> np.ndarray:
    if array.shape not in ((), (count,), (count, 1)):
        raise DomainBedError(
            f"{where} has shape {array.shape}. Give one {role} for each of {count:,} examples."
        )
    try:
        return names.of_cells(role, pa.array(np.broadcast_to(array.ravel(), count).tolist()), notes)
    except BadCell as problem:
        raise DomainBedError(f"{where}[{problem.place}]: {problem}") from None


def read_image(file: DataFile, names: Names) -> Stage[Examples]:
    codes, notes = {role: names.of_path(role, file, 1) for role in ROLES}, Notes()
    yield Examples.whole(np.array([file.path]), np.zeros(1, int), codes)[names.named(codes, notes)]
    return notes


def image_path(table: Table, recipe: Recipe, schema: Schema, predicting: bool) -> list[int | str] | None:
    """The columns and the text that make each row's path, if the table lists images."""
    if recipe.path:
        parts = re.split(r"\{([^{}]*)\}", recipe.path) if "{" in recipe.path else ["", recipe.path]
        if not predicting or None not in map(table.find, parts[1::2]):
            return [table.require(part, "--path") if n % 2 else part for n, part in enumerate(parts)]
    if recipe.window or schema.channels is not None:
        return None
    for place, column in enumerate(table.first.columns):
        if tidy(str(column[0])).lower().endswith(IMAGE_SUFFIXES):
            return [place]
    if predicting or schema.kind == "images":
        raise DomainBedError(f"{table.source} has no column of image paths: give images or a manifest.")
    return None


def listed_images(parser: RowParser, parts: list[int | str]) -> Stage[Examples]:
    column = next((part for part in parts if isinstance(part, int)), 0)
    parser.schema.columns.setdefault(
        "path", parser.table.names[column] if len(parts) < 3 else parser.recipe.path or ""
    )
    folder = parser.file.path.parent
    root: Path | None = None
    for block in parser.table.blocks():
        parser.notes.add_bad_rows(parser.table.source, np.array(block.bad, int))
        block = block.where(~np.isin(block.rows, block.bad))
        codes = parser.codes(block)
        kept = parser.names.named(codes, parser.notes)
        paths = np.full(len(kept), None)
        for place in np.flatnonzero(kept):
            cells = (part if isinstance(part, str) else block.columns[part][place].as_py() for part in parts)
            name = "".join("" if cell is None else str(cell).strip() for cell in cells)
            root = root or _root_of(name, folder)
            paths[place] = _image_at(root, name)
            if paths[place] is None:
                problem = (
                    f"there is no file {name!r} in {root}. If the paths start elsewhere, put that folder "
                    "before their column: --path '../images/{path}'."
                )
                raise parser.table.error(block.rows[place], column, problem)
        yield Examples.whole(paths, block.rows, codes)[kept]
    return parser.notes


def _image_at(folder: Path, name: str) -> Path | None:
    spellings = (folder / way for way in (name, PureWindowsPath(name).as_posix()))
    return next((path for path in spellings if path.is_file()), None)


def _root_of(name: str, folder: Path) -> Path:
    """Where a manifest's paths start: in its own `folder`, or else in the only one nearby that has this image."""
    if _image_at(folder, name):
        return folder
    above = Path(os.path.abspath(folder)).parent
    nearby = [above, *above.glob("*/"), *folder.glob("*/")]
    having = [other for other in nearby if os.access(other, os.X_OK) and _image_at(other, name)]
    return having[0] if len(having) == 1 else folder
