"""Model files, ours and DomainBed's: from one back to an algorithm, without running code from it."""

import copy
import pickle
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from domainbed import migrations, networks
from domainbed.adaptations import AdaptableModel
from domainbed.adaptations.sources import Sources
from domainbed.algorithms import Algorithm, stored_algorithm_class, stored_name
from domainbed.algorithms._utils.ensemble import Ensemble
from domainbed.errors import DomainBedError, one_line
from domainbed.formats.model_file import SOURCES, read_model_file, tensors_under
from domainbed.hparams import HParams
from domainbed.hparams_registry import default_hparams
from domainbed.networks import featurizer
from domainbed.networks.backbones import moved_backbone, pretrained_weights_skipped

__all__ = ["read_model_file", "restore_algorithm"]

_SPARE_WEIGHTS = 100_000_000  # for layers that a constructor makes and then drops or replaces
_BACKBONE_WEIGHTS = 10_000_000_000  # which a model of adapters does not hold


def restore_algorithm(saved: Mapping[str, Any]) -> Algorithm:
    """The algorithm that a model file holds, on the CPU and in eval mode.

    Only adapters fetch their pretrained backbone. No plugin is imported on a file's say: load those first.
    """
    if saved.get("original"):
        return _restored_adapted(saved)
    if saved.get("members"):
        return _restored_ensemble(saved)
    name = saved["args"]["algorithm"]
    cls = stored_algorithm_class(saved["args"], saved["model_hparams"])
    algorithm, state = _built(cls, saved), copy.copy(saved["model_dict"])
    state.update(migrations.newer_tensors(state))
    try:
        _load_state(algorithm, state, name)
    except DomainBedError:
        if networks.Featurizer is featurizer.Featurizer:
            raise
        # The plugin that has replaced `Featurizer` may have had no part in this model.
        algorithm = _built(cls, saved, built_in_featurizer=True)
        _load_state(algorithm, state, name)
    algorithm.cpu()
    algorithm.eval()  # not chained: some subclasses' `train` returns nothing
    return algorithm


def with_backbone_at(saved: Mapping[str, Any], place: str) -> dict[str, Any]:
    """`saved`, for a model of adapters whose backbone's file, folder or name is now `place`."""
    moved, hparams = dict(saved), saved["model_hparams"]
    if hparams.get("lora_rank"):
        moved["model_hparams"] = hparams | moved_backbone(hparams, place)
    if saved.get("members"):
        moved["members"] = [with_backbone_at(member, place) for member in saved["members"]]
    if saved.get("original"):
        moved["original"] = with_backbone_at(saved["original"], place)
    return moved


def restore_sources(saved: Mapping[str, Any], path: str = SOURCES) -> Sources | None:
    state, classes = tensors_under(saved["model_dict"], path), max(2, saved["model_num_classes"])
    return Sources.restored(state, saved["model_input_shape"][0], classes)


def _restored_adapted(saved: Mapping[str, Any]) -> Any:
    state = saved["model_dict"]
    algorithm = restore_algorithm({**saved["original"], "model_dict": tensors_under(state, "algorithm")})
    return AdaptableModel.restored(
        algorithm, restore_sources(saved, "sources"), tensors_under(state, "correction")
    )


def _restored_ensemble(saved: Mapping[str, Any]) -> Any:
    """Each member is described like a model of its own, and has its weights under `members.N.`."""
    state = saved["model_dict"]
    members = [
        restore_algorithm({**member, "model_dict": tensors_under(state, f"members.{number}")})
        for number, member in enumerate(saved["members"])
    ]
    ensemble = Ensemble(members).eval()
    for name, buffer in ensemble.named_buffers(recurse=False):
        value = state.get(name)
        if not (isinstance(value, Tensor) and value.shape == buffer.shape and (value > 0).all()):
            raise DomainBedError(f"this ensemble's {name} is damaged: copy the file again.")
        buffer.copy_(value)
    return ensemble


def _built(cls: Any, saved: Mapping[str, Any], **hparams: Any) -> Algorithm:
    """The untrained algorithm. Sizes that the file's own weights do not bear out stop it early."""
    tensors = [value for value in saved["model_dict"].values() if isinstance(value, Tensor)]
    spare = _BACKBONE_WEIGHTS if saved["model_hparams"].get("lora_rank") else _SPARE_WEIGHTS
    room = 2 * sum(map(torch.numel, tensors)) + spare

    def count(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        nonlocal room
        room -= 0 if nn.parameter.is_lazy(parameter) else parameter.numel()
        if room < 0:  # before the parameter is initialised, and so before its memory is touched
            raise ValueError("they describe far more weights than it holds")

    sizes = tuple(saved["model_input_shape"]), saved["model_num_classes"], saved["model_num_domains"]
    with (
        pretrained_weights_skipped(),
        torch.random.fork_rng(devices=[]),
        nn.modules.module.register_module_parameter_registration_hook(count),
    ):
        try:
            return cls(*sizes, _hparams(saved) | hparams)
        except DomainBedError:
            raise
        except Exception as error:  # a constructor may do anything with a damaged value
            raise DomainBedError(
                f"{cls.__name__} cannot be built from this model's settings ({one_line(error)}): "
                "the file is damaged, or the class has changed."
            ) from error


def _hparams(saved: Mapping[str, Any]) -> HParams:
    """The file's hyperparameters, over the defaults of those that did not exist when it was written."""
    args, hparams = saved["args"], migrations.model_hparams(saved)
    defaults = default_hparams(
        stored_name(args, hparams), args.get("dataset", ""), hparams.get("network", "")
    )
    defaults.pop("network", None)  # a file without it holds the network that its shape chose
    return defaults | hparams


def _load_state(algorithm: nn.Module, state: dict[str, Tensor], name: str) -> None:
    """Load `state`, making room for what the algorithm would only have made in its first update."""
    _grow_placeholders(algorithm, state)
    # Whole modules that the constructor did not make, such as Fish's inner copy, serve only training.
    own, needed = algorithm.state_dict(), copy.copy(state)  # a copy keeps the layers' versions
    for key in [key for key in state if key not in own and _is_unbuilt(algorithm, key)]:
        del needed[key]
    try:
        algorithm.load_state_dict(needed)  # with one argument, which is all that some forks' classes take
    except RuntimeError as error:
        problem = " ".join(str(error).partition("\n")[2].split())[:160].rstrip(". ") or one_line(error)
        raise DomainBedError(
            f"the saved weights do not fit {name} ({problem}): use the version of the class that trained them."
        ) from None


def _grow_placeholders(algorithm: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Give buffers that start absent, as None or with another shape the saved one."""
    for key, saved in state.items():
        path, _, name = key.rpartition(".")
        try:
            owner = algorithm.get_submodule(path)
        except AttributeError:
            continue
        current = getattr(owner, name, None)
        is_torch_layer = type(owner).__module__.startswith("torch.")
        if is_torch_layer or not isinstance(saved, Tensor) or isinstance(current, nn.Module):
            continue
        if name in owner._parameters:
            if current is None or current.numel() == 0:
                owner.register_parameter(name, nn.Parameter(saved.clone()))
        else:
            vars(owner).pop(name, None)
            owner.register_buffer(name, saved.clone())


def _is_unbuilt(algorithm: nn.Module, key: str) -> bool:
    return getattr(algorithm, key.partition(".")[0], None) is None


def save_tensors(contents: Any, path: Any, pickle_module: Any = pickle) -> None:
    """`torch.save`, except that a full disk raises the OSError that says so."""
    with open(path, "wb") as file:
        try:
            torch.save(contents, file, pickle_module=pickle_module)
        except RuntimeError as error:
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise
