"""Pretrained image models without their heads: which one is named, its weights, and the pixels that it expects.

Weights are never substituted. Those that cannot be had are an error.
"""

import contextlib
import contextvars
import math
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from domainbed.errors import DomainBedError, one_line, suggestion
from domainbed.formats.model_file import (
    FEATURIZER_PATHS,
    as_model,
    first_part,
    is_export,
    read_export,
    read_pickled,
    tensors_under,
)
from domainbed.formats.pixels import MEAN, STD
from domainbed.hparams import HParams
from domainbed.networks import hugging_face
from domainbed.system.randomness import separate_streams

TORCHVISION = "torchvision:"
# The architecture of these is read from a config file.
_REPOSITORY_PREFIXES = ("hf-hub:", "hf_hub:", "local-dir:", hugging_face.PREFIX)
SIGNATURE = "adapters.signature"  # the key that a model of adapters has in place of its backbone
_SIGNATURE_LENGTH = 16

_skip_weights = contextvars.ContextVar("skip_weights", default=False)


@contextlib.contextmanager
def pretrained_weights_skipped(skip: bool = True) -> Iterator[None]:
    """Build backbones with random weights, for a caller that is about to load all of its own."""
    token = _skip_weights.set(skip or _skip_weights.get())
    try:
        yield
    finally:
        _skip_weights.reset(token)


def weights_are_skipped() -> bool:
    return _skip_weights.get()


@dataclass(frozen=True)
class Backbone:
    name: str  # timm's name, or another library's after its prefix
    download: bool
    file: Path | None
    joint: bool = False  # whether to give the features that it compares with text, if it has a text tower
    repeatable: bool = False  # random weights are then the same each time, as they will not be stored


def choose_backbone(hparams: HParams, default: str) -> Backbone:
    """Needs no file, so that a saved model can be rebuilt where its initial weights are absent.

    A model of adapters has no other copy of those, so for it they are never skipped.
    """
    name, weights = hparams.get("backbone") or default, hparams.get("backbone_weights") or ""
    if is_weights_file(name):
        if weights:
            raise DomainBedError(
                f"backbone is the weights file {name}, and backbone_weights is set too: "
                "give backbone the architecture's name."
            )
        name, weights = _architecture_in(Path(name)) or default, name
        if not name and not Path(weights).expanduser().exists():
            on_hub = not weights.endswith(SUFFIXES) and re.fullmatch(r"\w[\w-]*/[\w.-]+", weights)
            advice = (
                f"for a model on the Hugging Face hub, write hf:{weights}" if on_hub else "check its path"
            )
            raise DomainBedError(f"weights file {weights} does not exist: {advice}.")
        if not name:
            raise DomainBedError(
                f"the name of {weights} does not tell its architecture: give timm's name for that as the "
                "backbone, and the file as --backbone_weights."
            )
    joint, adapted = bool(hparams.get("text_head")), bool(hparams.get("lora_rank"))
    if weights.lower() == "none" or (_skip_weights.get() and not adapted):
        return Backbone(name, False, None, joint, repeatable=adapted)
    return Backbone(name, not weights, Path(weights).expanduser() if weights else None, joint)


def located_backbone(hparams: Mapping[str, Any]) -> dict[str, str]:
    """`backbone` and `backbone_weights`, such that they are found again from another working directory."""
    name, weights = hparams.get("backbone") or "", hparams.get("backbone_weights") or ""
    prefix, colon, folder = name.partition(":")
    if prefix + colon in (hugging_face.PREFIX, "local-dir:") and os.path.isdir(folder):
        name = f"{prefix}:{os.path.abspath(folder)}"
    elif is_weights_file(name):
        name = _absolute(name)
    return {
        "backbone": name,
        "backbone_weights": weights if weights.lower() in ("", "none") else _absolute(weights),
    }


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


def moved_backbone(hparams: Mapping[str, Any], to: str) -> dict[str, Any]:
    """What replaces those two, when a user says that the backbone's file, folder or name is now `to`."""
    name = hparams.get("backbone") or ""
    if name.startswith(hugging_face.PREFIX) and os.path.isdir(to):
        to = hugging_face.PREFIX + to
    if not is_weights_file(to):
        return {"backbone": to, "backbone_weights": ""}
    return {
        "backbone": (_architecture_in(Path(name)) or "") if is_weights_file(name) else name,
        "backbone_weights": to,
    }


# A backbone's signature is the first features of a test pattern. Unlike a hash, it outlasts a library's renamings.


def signature_pattern(shape: Sequence[int]) -> Tensor:
    return (torch.arange(math.prod(shape)) % 251 / 64 - 2).view(1, *shape)


def signature_of(features: Tensor) -> list[float]:
    return features[0, :_SIGNATURE_LENGTH].tolist()


def same_signature(own: Sequence[float], other: Sequence[float]) -> bool:
    """Up to the rounding of another machine."""
    return len(own) == len(other) and math.dist(own, other) <= 1e-3 * math.hypot(*own)


def build_backbone(backbone: Backbone, channels: int, size: Sequence[int] | None = None) -> Any:
    """The model, from images to pooled features. `size` refits one that was made for a fixed image size."""
    with separate_streams(0) if backbone.repeatable else contextlib.nullcontext():
        model = _library_model(backbone, size)
    config = getattr(model, "pretrained_cfg", {"first_conv": "conv1", "classifier": "fc"})
    first_layers = _names(config.get("first_conv"))
    weights = None if backbone.file is None else read_weights(backbone.file)
    # A model that was itself trained on other than three channels brings its own first layers.
    first = [weights.get(f"{layer}.weight") for layer in first_layers] if weights else []
    trained_on_these = bool(first) and all(
        each is not None and each.shape[1:2] == (channels,) for each in first
    )
    if channels != 3 and trained_on_these:
        _repeat_rgb_filters(model, first_layers, channels, backbone.name)
    if weights is not None:
        load_weights(
            model, weights, str(backbone.file), backbone.name, heads=_names(config.get("classifier"))
        )
    if channels != 3 and not trained_on_these:
        _repeat_rgb_filters(model, first_layers, channels, backbone.name)
    return model


def is_weights_file(name: str) -> bool:
    return not name.startswith(_REPOSITORY_PREFIXES) and (name.endswith(SUFFIXES) or Path(name).name != name)


def _architecture_in(file: Path) -> str | None:
    """The timm architecture that begins the file's name or its folder's, as in resnet50-0676ba61.pth."""
    import timm

    for name in (file.name, file.parent.name):
        for end in reversed([separator.start() for separator in re.finditer(r"[-_]|$", name.split(".")[0])]):
            if timm.is_model(name[:end]):
                return name[:end]
    return None


def _names(names: str | Sequence[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


def _library_model(backbone: Backbone, size: Sequence[int] | None) -> nn.Module:
    if backbone.name.startswith(hugging_face.PREFIX):
        return hugging_face.image_tower(backbone.name, backbone.download, backbone.joint)
    return (
        _torchvision_model(backbone) if backbone.name.startswith(TORCHVISION) else _timm_model(backbone, size)
    )


def _torchvision_model(backbone: Backbone) -> nn.Module:
    from torchvision import models

    name = backbone.name.removeprefix(TORCHVISION)
    if name not in ("resnet18", "resnet50"):
        raise DomainBedError(f"unknown backbone {backbone.name!r}: torchvision's are resnet18 and resnet50.")
    with _explaining_failure(backbone):
        model = models.get_model(name, weights="IMAGENET1K_V1" if backbone.download else None)
    model.num_features, model.fc = model.fc.in_features, nn.Identity()
    return model


def _timm_model(backbone: Backbone, size: Sequence[int] | None) -> nn.Module:
    import timm

    options: dict[str, Any] = {}
    if not backbone.name.startswith(_REPOSITORY_PREFIXES):
        _check_timm_name(backbone)
        config = timm.get_pretrained_cfg(backbone.name)
        if size is not None and config is not None and config.fixed_input_size:
            options["img_size"] = tuple(size)
    with _explaining_failure(backbone):
        return timm.create_model(backbone.name, pretrained=backbone.download, num_classes=0, **options)


def _check_timm_name(backbone: Backbone) -> None:
    import timm

    architecture, _, tag = backbone.name.partition(".")
    if not timm.is_model(architecture):
        raise DomainBedError(
            f"unknown backbone {backbone.name!r}.{suggestion(architecture, timm.list_models())} "
            "Give a name from timm.list_models(), or the path of a weights file."
        )
    published = timm.list_pretrained(f"{architecture}.*")
    if tag and backbone.name not in timm.list_models(f"{architecture}.*", include_tags=True):
        raise DomainBedError(
            f"timm has no weights called {backbone.name}; it has {', '.join(published) or 'none'}."
        )


@contextlib.contextmanager
def _explaining_failure(backbone: Backbone) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub, urllib, safetensors and torch each raise their own kinds
        if not backbone.download:
            raise DomainBedError(f"backbone {backbone.name} cannot be built: {one_line(error)}.") from error
        raise DomainBedError(
            f"cannot get the pretrained weights of {backbone.name} ({one_line(error)}). Fetch them elsewhere "
            """and pass --hparams '{"backbone_weights": "FILE"}', name another "backbone", """
            'or set "backbone_weights": "none" to train from random weights. '
            "`prepare` takes the file as --backbone_weights FILE."
        ) from error


def _repeat_rgb_filters(model: nn.Module, first_layers: Sequence[str], channels: int, name: str) -> None:
    layers: list[Any] = [model.get_submodule(layer) for layer in first_layers]
    if not layers or any(getattr(layer, "in_channels", None) != 3 for layer in layers):
        raise DomainBedError(f"backbone {name} takes only 3 channels, not {channels}: choose another.")
    for layer in layers:
        layer.weight = nn.Parameter(layer.weight.detach()[:, torch.arange(channels) % 3].contiguous())
        layer.in_channels = channels
    for module in model.modules() if name.startswith(hugging_face.PREFIX) else ():
        if hasattr(module, "num_channels"):  # DINOv2 checks its input against this
            module.num_channels = channels  # type: ignore[assignment]


SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".ckpt", ".pkl", ".pth.tar")


def load_weights(
    model: nn.Module, weights: dict[str, Tensor], file: str, architecture: str, heads: Sequence[str]
) -> None:
    """Only the tensors of `heads`, the classifiers that the model was built without, may be left over."""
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


def read_weights(file: Path) -> dict[str, Tensor]:
    if file.is_dir():
        raise DomainBedError(
            f"{file} is a folder: name the weights file in it, such as {file / 'model.pkl'}."
        )
    if not file.is_file():
        raise DomainBedError(f"weights file {file} does not exist. Correct its path.")
    if is_export(file):
        return _backbone_of(read_export(file)[0], file)
    try:
        contents = load_file(file) if file.suffix == ".safetensors" else read_pickled(file)
    except (SafetensorError, DomainBedError):
        contents = None
    if isinstance(contents, Mapping) and "model_dict" in contents:
        return _backbone_of(as_model(contents, file), file)
    for wrapper in ("state_dict", "model"):
        if isinstance(contents, Mapping) and isinstance(contents.get(wrapper), Mapping):
            contents = contents[wrapper]
    if not isinstance(contents, Mapping) or not all(isinstance(value, Tensor) for value in contents.values()):
        raise DomainBedError(
            f"{file} is damaged or holds more than tensors: save it as safetensors, "
            "or with torch.save(model.state_dict(), FILE)."
        )
    return {str(key).removeprefix("module."): value for key, value in contents.items()}


def _backbone_of(saved: Mapping[str, Any], file: Path) -> dict[str, Tensor]:
    """From a run's model, ours or DomainBed's."""
    weights = tensors_under(first_part(saved["model_dict"], FEATURIZER_PATHS), "network")
    if not weights:
        raise DomainBedError(f"{file} is a model without an image backbone: start from it with --init_from.")
    if SIGNATURE in weights:
        raise DomainBedError(f"{file} holds only adapters, and no backbone: start from it with --init_from.")
    return weights


class Restandardize(nn.Module):
    """From ImageNet's pixel statistics, which datasets serve, to those that a backbone learned with.

    It is not in the state dict, so that a backbone's weights are the same file under either statistics.
    """

    scale: Tensor
    shift: Tensor

    def __init__(self, scale: Tensor, shift: Tensor) -> None:
        super().__init__()
        self.register_buffer("scale", scale.view(-1, 1, 1), persistent=False)
        self.register_buffer("shift", shift.view(-1, 1, 1), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.scale + self.shift


def to_own_statistics(backbone: nn.Module, channels: int) -> Restandardize | None:
    """The layer from a dataset's inputs to the backbone's, if they differ. It leaves ARM's context alone."""
    config = getattr(backbone, "pretrained_cfg", {})
    own = torch.tensor([config.get("mean", MEAN), config.get("std", STD)], dtype=torch.float32)
    given = torch.tensor([MEAN, STD])
    if channels < 3 or torch.allclose(own, given):
        return None
    scale, shift = torch.ones(channels), torch.zeros(channels)
    scale[:3], shift[:3] = given[1] / own[1], (given[0] - own[0]) / own[1]
    return Restandardize(scale, shift)
