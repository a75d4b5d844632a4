"""Loading a local weights file into a backbone: all of it, or an error."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from domainbed.errors import DomainBedError

SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".ckpt", ".pth.tar")


def one_line(error: BaseException) -> str:
    """The kind of an error and the start of its message."""
    message = " ".join(str(error).split())[:160].rstrip(".")
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


def load_weights(model: nn.Module, file: Path, architecture: str, heads: Sequence[str]) -> None:
    """Only the tensors of `heads`, the classifiers that the model was built without, may be left over."""
    weights = _read(file)
    # timm keeps beside each family a function that renames its authors' tensors and resizes position tables.
    adapt = getattr(sys.modules[type(model).__module__], "checkpoint_filter_fn", None)
    try:
        missing, unexpected = model.load_state_dict(adapt(weights, model) if adapt else weights, strict=False)
    except Exception as error:
        problem = one_line(error)
    else:
        extra = [key for key in unexpected if not key.startswith(tuple(f"{head}." for head in heads))]
        if not missing and not extra:
            return
        problem = f"it lacks {missing[0]}" if missing else f"it also has {extra[0]}"
    raise DomainBedError(
        f"{file} does not hold the weights of {architecture} ({problem}). "
        'Name its architecture as "backbone" and give the file as "backbone_weights".'
    )


def _read(file: Path) -> dict[str, Tensor]:
    if not file.is_file():
        raise DomainBedError(f"weights file {file} does not exist: correct the path in the hyperparameters.")
    contents: Any
    try:
        if file.suffix == ".safetensors":
            from safetensors.torch import load_file

            contents = load_file(file)
        else:
            contents = torch.load(file, map_location="cpu", weights_only=True)
    except Exception:
        contents = None
    for wrapper in ("state_dict", "model"):
        if isinstance(contents, Mapping) and isinstance(contents.get(wrapper), Mapping):
            contents = contents[wrapper]
    if not isinstance(contents, Mapping) or not all(isinstance(value, Tensor) for value in contents.values()):
        raise DomainBedError(
            f"{file} is damaged or holds more than tensors: save it as safetensors, "
            "or with torch.save(model.state_dict(), FILE)."
        )
    return {str(key).removeprefix("module."): value for key, value in contents.items()}
