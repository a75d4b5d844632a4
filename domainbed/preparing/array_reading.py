"""One `.npz` file to examples."""

import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from domainbed.errors import DomainBedError, counted
from domainbed.preparing.extremes import declared_missing
from domainbed.preparing.findings import Findings
from domainbed.preparing.names import column_key, listing
from domainbed.preparing.numbers import BadCell
from domainbed.preparing.recipe import ROLES, Recipe, check_example_size
from domainbed.preparing.rows import Examples
from domainbed.preparing.sources import Source
from domainbed.preparing.windows import MISSING_VALUE

_USUAL_NAMES = {
    "inputs": ("x", "inputs", "data", "features", "windows", "images"),
    "label": ("y", "label", "labels"),
    "domain": ("domain", "domains", "d"),
    "recording": (),
}
_VALUES_AT_ONCE = 1 << 22


def read_arrays(source: Source, recipe: Recipe, findings: Findings) -> Iterator[Examples]:
    path, arrays = source.path, _load(source.path)
    if (key := _find(arrays, "inputs", None)) is None:
        raise DomainBedError(f"{path} has no array of inputs: save it as x. It holds {listing(arrays)}.")
    inputs = _channels_first(path, key, arrays[key], recipe.channel_axis)
    check_example_size(inputs.shape[1:])
    findings.kind = {2: "table", 3: "windows", 4: "arrays"}[inputs.ndim]
    channels = _channel_places(path, arrays.get("channel_names"), inputs.shape[1], findings)
    codes = {
        role: _codes(source, arrays, role, getattr(recipe, role), len(inputs), findings) for role in ROLES
    }
    kept = findings.named(codes)
    size = max(1, _VALUES_AT_ONCE // inputs[0].size)
    for start in range(0, len(inputs), size):
        places = start + np.flatnonzero(kept[start : start + size])
        with np.errstate(over="ignore"):
            batch = declared_missing(inputs[places][:, channels], recipe.missing_values).astype(np.float32)
        if inputs.ndim == 4 and inputs.dtype == np.uint8:
            batch /= 255
        flat = batch.reshape(len(batch), inputs[0, channels].size)
        missing, infinite = np.isnan(flat).any(axis=1), np.isinf(flat).any(axis=1)
        if (refused := infinite if recipe.missing == "drop" else infinite | missing).any():
            raise DomainBedError(
                f"{path}: {key}[{places[refused.argmax()]}] holds a missing or infinite value. Mend or remove it."
            )
        if not recipe.keep_extremes:
            _watch_extremes(batch, places, f"{path}, {key}", findings)
        findings.dropped[MISSING_VALUE] += int(missing.sum())
        batch = batch.transpose(0, 2, 1) if batch.ndim == 3 else batch
        yield Examples.whole(batch, places + 1, {role: codes[role][places] for role in ROLES})[
            np.flatnonzero(~missing)
        ]


def _watch_extremes(batch: np.ndarray, places: np.ndarray, array: str, findings: Findings) -> None:
    values = np.moveaxis(batch, 1, -1).reshape(-1, batch.shape[1])
    findings.extremes.observe(values, lambda row, _: f"{array}[{places[row * len(batch) // len(values)]}]")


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


def _channel_places(path: Path, stored: np.ndarray | None, count: int, findings: Findings) -> list[int]:
    """By name if the file names its channels, and otherwise in order."""
    if stored is not None:
        names = stored.astype(str).ravel().tolist()
    else:
        names = list(findings.channels or (f"channel_{place + 1}" for place in range(count)))
    by_key = {column_key(name): place for place, name in enumerate(names)}
    if not count == len(names) == len(by_key):
        raise DomainBedError(
            f"{path} has {counted(count, 'channel')}, where these were expected once each: {listing(names)}."
        )
    findings.channels = findings.channels or names
    if absent := [name for name in findings.channels if column_key(name) not in by_key]:
        raise DomainBedError(f"{path} lacks the channel {absent[0]}: its channel_names are {listing(names)}.")
    return [by_key[column_key(name)] for name in findings.channels]


def _codes(
    source: Source,
    arrays: dict[str, np.ndarray],
    role: str,
    given: str | None,
    count: int,
    findings: Findings,
) -> np.ndarray:
    key = None if role in source.fields else _find(arrays, role, given)
    if key is None:
        if role not in source.fields and not findings.predicting and (given or role != "recording"):
            raise DomainBedError(
                f"{source.path} has no array {given or role!r} for --{role}. It holds {listing(arrays)}."
            )
        return findings.codes_of_path(role, source, count)
    if arrays[key].shape not in ((), (count,), (count, 1)):
        raise DomainBedError(
            f"{source.path}: {key} has shape {arrays[key].shape}. Give one {role} for each of {count:,} examples."
        )
    findings.columns.setdefault(role, key)
    try:
        return findings.codes_of_cells(role, pa.array(np.broadcast_to(arrays[key].ravel(), count).tolist()))
    except BadCell as problem:
        raise DomainBedError(f"{source.path}, {key}[{problem.place}]: {problem}") from None
