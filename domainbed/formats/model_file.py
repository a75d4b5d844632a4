"""The two files that hold a model. Reading either runs no code, and a damaged one is refused in a line.

A run's `model.pkl` is DomainBed's dict, written by `torch.save`: this package calls that dict `saved`.
An export is safetensors, whose metadata holds the rest of `saved` and a `description`, as JSON.
Its state may have statistics for adapting, under `SOURCES`. An adapted model's `saved` has the `original`'s.
"""

import contextlib
import hashlib
import io
import json
import math
import os
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from domainbed.errors import DomainBedError
from domainbed.hparams.declaring import check_size
from domainbed.runs.folder import check_shape
from domainbed.system import atomic, outputs
from domainbed.system.documents import parse_json

FORMAT_VERSION = 1  # of both files
SOURCES = "domainbed_sources"  # no algorithm has such a module, so earlier releases pass over it
ADAPTED = "Adapted"  # in place of the algorithm's name, so that earlier releases refuse the file

_Path = str | os.PathLike[str]
_KEY = "domainbed"  # of an export's metadata
_CHECKSUM = "sha256"  # optional
_FOLDER_ATTRIBUTE = 0x10  # of a zip file's member

_MOST_INPUT_VALUES = 100_000_000
_MOST_AXES = 10
_SIZES = [range(1, _MOST_INPUT_VALUES + 1)]

_MODEL = {
    "args": {"algorithm": str, "dataset?": str, "test_envs?": [int], "data_dir?": str, "init_from?": str},
    "model_input_shape": _SIZES,
    "model_num_classes": range(1, 1_000_000 + 1),
    "model_num_domains": range(10_000 + 1),
    "model_hparams": dict,
    "model_dict": dict,
    "model_step?": int,
    "model_fill?": list,
    "members?": [dict],
    "original?": dict,
    "command?": str,
}
_DESCRIPTION = {
    "dataset": str,
    "algorithm": str,
    "simulated": int,
    "input_shape": _SIZES,
    "class_names": [str],
    "channel_names?": [str],
    "preprocessing": {"kind": str, "class_labels?": [str]},
    "data_fingerprint?": object,
    "selection?": str,
    "step?": int,
    "test_env?": int,
    "test_accuracy?": int | float,
}
_ADDITIONS = {
    "adaptation?": {
        "method": str,
        "input": str,
        "domains": [str],
        "examples": int,
        "used": int,
        "labels": dict,
    },
    "adapted_backbone?": str,
    "decision?": [int | float],
}

# Where algorithms keep them. ERM++ predicts with its averaged copy, so that comes first.
FEATURIZER_PATHS = (
    "network_sma.0",
    "featurizer",
    "network_f",
    "network.net.0",
    "featurizer_label",
    "network.0",
)
CLASSIFIER_PATHS = (
    "network_sma.1",
    "classifier",
    "network_c",
    "network.net.1",
    "classifier_label_1",
    "network.1",
)


# A run's model.pkl


def read_model_file(path: _Path) -> dict[str, Any]:
    """The dict in a `model.pkl`, with its tensors on the CPU and Python scalars in place of NumPy's."""
    if not os.path.isfile(path):
        raise DomainBedError(
            f"{path} is not a file: give the path of a model file, such as a run's model.pkl."
        )
    return as_model(read_pickled(path), path)


def as_model(saved: Any, path: _Path) -> dict[str, Any]:
    version = saved.get("format_version", 0) if isinstance(saved, dict) else 0
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise DomainBedError(f"{path} was written by a newer domainbed: upgrade the package.")
    missing = [key for key in _MODEL if "?" not in key and not (isinstance(saved, dict) and key in saved)]
    if missing:
        raise DomainBedError(f"{path} is not a model file, as it lacks {missing[0]}: give a run's model.pkl.")
    try:
        model = {key: value if key == "model_dict" else _plain(value) for key, value in saved.items()}
    except RecursionError:
        raise DomainBedError(f"{path} is damaged: its settings are nested without end.") from None
    _check_model(model, path)
    return model


def read_pickled(path: _Path) -> Any:
    """Tensors and plain values, on the CPU."""
    _refuse_onnx(path)
    with open(path, "rb") as file, torch.serialization.safe_globals(_numpy_scalar_globals()):
        is_zip = file.peek().startswith(b"PK")  # before torch 1.6 it was not
        if is_zip and not is_whole_zip(path):
            raise DomainBedError(f"{path} is damaged, as it fails its CRC check: copy it again, or retrain.")
        try:
            if not (unsafe := is_zip and torch.serialization.get_unsafe_globals_in_checkpoint(path)):
                return torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # damaged bytes raise nearly anything
            raise DomainBedError(
                f"{path} is damaged, or is not a file of tensors and plain values: copy it again."
            ) from error
    raise DomainBedError(
        f"{path} is refused, as loading it would run code ({min(unsafe)}): a model file holds only tensors "
        "and plain values, such as a state dict."
    )


def is_whole_zip(path: _Path) -> bool:
    """Torch writes a CRC of each tensor, unless it is told not to, and never checks it."""
    contents = io.BytesIO(Path(path).read_bytes())  # a failing disk says nothing of the file, and raises here
    try:
        members = (archive := zipfile.ZipFile(contents)).infolist()
        # Torch reads nothing from a member that is marked as a folder, and leaves its tensor unset.
        is_hidden = any(each.external_attr & _FOLDER_ATTRIBUTE and each.file_size for each in members)
        return not (is_hidden or (any(each.CRC for each in members) and archive.testzip()))
    except Exception:
        return False


def _numpy_scalar_globals() -> list[Any]:
    """What pickles of NumPy's numbers, booleans and strings refer to. Object dtypes stay refused."""
    rebuild_scalar = np.float64().__reduce__()[0]
    return [
        *((rebuild_scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),  # NumPy 1 and 2
        np.dtype,
        *{type(np.dtype(code)) for code in "?U" + np.typecodes["AllInteger"] + np.typecodes["Float"]},
    ]


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    return value.item() if isinstance(value, np.generic) else value


# An export


def write_export(path: Path, saved: Mapping[str, Any], description: Mapping[str, Any]) -> None:
    """`saved` is the dict of a run's model file."""
    tensors: dict[str, Tensor] = {}
    aliases, plain_state = {}, {}  # ERM lists each tensor under two keys; a plugin may keep other state
    first_keys: dict[Any, str] = {}
    for key, value in saved["model_dict"].items():
        if not isinstance(value, Tensor):
            plain_state[key] = value
            continue
        first = first_keys.setdefault((value.data_ptr(), value.shape, value.stride(), value.dtype), key)
        if first == key:
            tensors[key] = value.detach().contiguous().clone()
        else:
            aliases[key] = first
    model = {key: value for key, value in saved.items() if key != "model_dict"}
    contents = {"model": model, "aliases": aliases, "plain_state": plain_state, "description": description}
    try:
        # As it will be read, or its checksum would differ.
        contents = parse_json(json.dumps({"format_version": FORMAT_VERSION, **contents}))
    except (TypeError, ValueError) as error:
        raise DomainBedError(f"this model cannot be exported ({error}): keep its state in buffers.") from None
    metadata = json.dumps({**contents, _CHECKSUM: _checksum(contents, tensors)}, sort_keys=True)
    outputs.check_output(path, outputs.MODEL, "the file")
    with atomic.replacing(path) as scratch:
        scratch.write_bytes(safetensors.torch.save(tensors, {_KEY: metadata}))


def is_export(path: Path) -> bool:
    """Whether the file begins as an exported model, whatever its name ends in."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            return _KEY in (file.metadata() or {})
    except (safetensors.SafetensorError, OSError):
        return False


def read_export(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The `saved` and the `description` that were written."""
    if not path.is_file():
        raise DomainBedError(f"{path} is not a file: give the file that `domainbed export` or `fit` wrote.")
    _refuse_onnx(path)
    try:
        with safetensors.safe_open(path, "pt") as file:
            contents = parse_json(file.metadata()[_KEY])
            if contents["format_version"] > FORMAT_VERSION:
                raise DomainBedError(f"{path} was exported by a newer domainbed: upgrade the package.")
            # Copies, so that the model does not change if the file does.
            state = {key: file.get_tensor(key).clone() for key in list(file.keys())}
        if _CHECKSUM in contents and contents.pop(_CHECKSUM) != _checksum(contents, state):
            raise DomainBedError(f"{path} is damaged, as it fails its checksum: copy or export it again.")
        state |= {key: state[first] for key, first in contents["aliases"].items()} | contents["plain_state"]
        saved, description = {**contents["model"], "model_dict": state}, contents["description"]
    except (safetensors.SafetensorError, AttributeError, KeyError, TypeError, ValueError):
        raise DomainBedError(
            f"{path} is damaged, or is not an exported model. Make one with `domainbed export`, "
            "which takes a run's model.pkl as --model_file."
        ) from None
    _check_model(saved, path)
    _check_description(description, saved, path)
    return saved, description


def _checksum(contents: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256(json.dumps(contents, sort_keys=True).encode())
    for key, tensor in sorted(tensors.items()):
        digest.update(json.dumps([key, str(tensor.dtype), list(tensor.shape)]).encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


# What either must say of itself, before anything is built on its word


def _refuse_onnx(path: _Path) -> None:
    if os.fspath(path).lower().endswith(".onnx"):
        raise DomainBedError(
            f"{path} is for ONNX runtimes: give the .safetensors file that `domainbed export` writes."
        )


def _check_model(saved: Mapping[str, Any], path: _Path) -> None:
    with _calling_damaged(path):
        shape: Any = saved.get("model_input_shape")
        check_shape(
            {**saved, "model_input_shape": list(shape) if isinstance(shape, tuple) else shape}, _MODEL
        )
        if not 0 < len(shape) <= _MOST_AXES or math.prod(shape) > _MOST_INPUT_VALUES:
            raise ValueError(f"no input has the shape {list(shape[:_MOST_AXES])}")
        if fill := saved.get("model_fill"):
            check_shape([each for each in fill if each is not None], [int | float], "model_fill")
            if [len(fill)] != list(shape):
                raise ValueError("it does not fill the gaps of its own columns")
        check_shape([*saved["model_dict"], *saved["model_hparams"]], [str], "a name")
        for name, value in saved["model_hparams"].items():
            check_size(name, value)
        members = saved.get("members") or ()
        if any({"members", "original"} & each.keys() or _sizes(each) != _sizes(saved) for each in members):
            raise ValueError("its members do not fit together")
        original = saved.get("original")
        if original is not None and ("original" in original or _sizes(original) != _sizes(saved)):
            raise ValueError("it does not fit the model that it was adapted from")
    for member in members if original is None else [original]:
        _check_model({**member, "model_dict": {}}, path)


def _sizes(saved: Mapping[str, Any]) -> tuple[Any, Any]:
    shape = saved.get("model_input_shape")
    return list(shape) if isinstance(shape, tuple) else shape, saved.get("model_num_classes")


def _check_description(description: Any, saved: Mapping[str, Any], path: _Path) -> None:
    """An exported model's description, which must agree with the model beside it."""
    with _calling_damaged(path):
        check_shape(description, _DESCRIPTION, "description")
        check_shape(description, _ADDITIONS, "description")
        if missing := {key.removesuffix("?") for key in _DESCRIPTION} - description.keys():
            raise ValueError(f"{min(missing)} is missing")
        if description["input_shape"] != saved["model_input_shape"]:
            raise ValueError("it gives two input shapes")
        channels, names = saved["model_input_shape"][0], description["channel_names"]
        check_shape(description["preprocessing"], {"magnitudes?": [([range(channels)], float, float, float)]})
        if names and len(names) != channels and description["preprocessing"]["kind"] in ("windows", "table"):
            raise ValueError("its channels and their names differ in number")
        if len(description.get("decision") or description["class_names"]) != len(description["class_names"]):
            raise ValueError("it does not weigh its own classes")
        if len(description["class_names"]) < saved["model_num_classes"]:
            raise ValueError("it has more classes than names for them")
        if len(description["preprocessing"].get("class_labels") or ()) > len(description["class_names"]):
            raise ValueError("it has more labels than classes")


@contextlib.contextmanager
def _calling_damaged(path: _Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, DomainBedError) as error:
        problem = " ".join(str(error).split()).rstrip(".")
        raise DomainBedError(f"{path} is damaged ({problem}): copy it again.") from None


# The parts of a model, among its tensors


def tensors_under(state: Mapping[str, Any], path: str) -> dict[str, Any]:
    """The state of the module at `path`, under the module's own names."""
    return {key.removeprefix(f"{path}."): value for key, value in state.items() if key.startswith(f"{path}.")}


def first_part(state: Mapping[str, Any], paths: Sequence[str]) -> dict[str, Any]:
    """The state of the first of these modules that there is, or {}."""
    return next(filter(None, (tensors_under(state, path) for path in paths)), {})
