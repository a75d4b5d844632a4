"""Choosing a network, by the hyperparameter `network` or else by the input's shape, and building it."""

import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from domainbed import networks, plugins
from domainbed.errors import DomainBedError, UnknownNameError, one_line
from domainbed.hparams import HParams
from domainbed.networks.backbones import pretrained_weights_skipped, weights_are_skipped
from domainbed.networks.base import INPUT_KINDS, REGISTRY, Standardize, input_kind
from domainbed.networks.dense import Classifier
from domainbed.registry import REGISTRIES, plain_name, qualified_name, source_file

NETWORKS = [
    "MLP", "LinearProbe", "ResidualMLP", "SensorCNN", "PooledCNN", "ResNet1D", "ConvLSTM",
    "SensorTransformer", "LogSpectrum", "SpectrogramCNN", "MNIST_CNN", "Wide_ResNet",
    "ResNet", "DinoV2",
]  # fmt: skip
_ADDED_LAYER = "standardize_inputs"


def Featurizer(input_shape: Sequence[int], hparams: HParams) -> Any:
    """A module from a batch of `input_shape` to its `n_outputs` features."""
    cls = get_network_class(network_name(input_shape, hparams))
    _check_input(cls, input_kind(input_shape), f"these inputs have shape {tuple(input_shape)}")
    if not getattr(cls, "SELF_CONTAINED", False):
        return _adapted(cls, input_shape, hparams)
    network = cls(input_shape, hparams)
    for name in ("freeze_backbone", "lora_rank"):
        if hparams.get(name) and all(each.requires_grad for each in network.parameters()):
            raise DomainBedError(f"{name} is for pretrained image models, and {cls.__name__} has none.")
    return network


def make_featurizer(input_shape: Sequence[int], hparams: HParams) -> Any:
    """What `networks.Featurizer` gives, even if a plugin has replaced that function."""
    if hparams.get("built_in_featurizer"):  # of a stored model that the replacement did not reach
        return Featurizer(input_shape, hparams)
    featurizer = networks.Featurizer(input_shape, hparams)
    if networks.Featurizer is not Featurizer and not weights_are_skipped():  # a stored model is what it is
        _check_replacement(featurizer, str(hparams.get("network") or ""))
    return featurizer if getattr(featurizer, "SELF_CONTAINED", False) else with_plain_inputs(featurizer)


# Choosing


def network_name(input_shape: Sequence[int], hparams: HParams) -> str:
    """The network that the built-in `Featurizer` chooses."""
    name = hparams.get("network")
    if name and (_is_a_network(name) or not any(map(_claims_the_key, REGISTRIES["algorithm"].classes()))):
        return name
    return _default_network(input_shape, hparams)


def _default_network(input_shape: Sequence[int], hparams: HParams) -> str:
    kind = input_kind(input_shape)
    if kind is None:
        raise DomainBedError(
            f"no built-in network takes inputs of shape {tuple(input_shape)}: give each example as "
            "(features,), (channels, time) or (channels, height, width), or name your own `network`."
        )
    if kind != "images":
        return "MLP" if kind == "vectors" else "SensorCNN"
    # Photographs that were shrunk to 28 or 32 pixels keep their pretrained network.
    if not any(hparams.get(name) for name in ("backbone", "backbone_weights", "image_size")):
        if tuple(input_shape[1:]) == (28, 28):
            return "MNIST_CNN"
        if tuple(input_shape[1:]) == (32, 32):
            return "Wide_ResNet"
    if hparams.get("vit") and hparams.get("dinov2"):
        return "DinoV2"
    if hparams.get("vit") and not hparams.get("backbone"):
        raise DomainBedError(
            'hyperparameter vit needs a model: add "dinov2": true, or name one, as in '
            '"backbone": "vit_base_patch16_224".'
        )
    return "ResNet"


def get_network_class(name: str) -> Any:
    """The class called `name` or `module:Class`. Asked for by name, a plugin's plain `nn.Module` serves too."""
    try:
        return REGISTRY.get(name, NETWORKS)
    except UnknownNameError:
        for cls in plugins.defined_classes():
            if issubclass(cls, nn.Module) and name in (cls.__name__, qualified_name(cls)):
                return cls
        raise


def _is_a_network(name: object) -> bool:
    try:
        return bool(get_network_class(str(name)))
    except UnknownNameError:
        return False


def _claims_the_key(algorithm: type) -> bool:
    """Whether it has its own meaning for `network`, which it shows by declaring a default that is no network."""
    declared = getattr(algorithm, "HPARAMS", {}).get("network")
    default = getattr(declared, "default", declared)
    return bool(default) and not _is_a_network(default)


# Refusing a wrong choice


def check_network(hparams: HParams, algorithm: type, dataset: type) -> None:
    """Refuse what can be known to be wrong with the hyperparameter `network` before any data is read."""
    name = hparams.get("network")
    if not name or networks.Featurizer is not Featurizer or _claims_the_key(algorithm):
        return
    try:
        cls = get_network_class(str(name))
    except UnknownNameError as error:
        advice = 'An algorithm with its own meaning for this key declares it: HPARAMS = {"network": DEFAULT}.'
        raise UnknownNameError(f"{error} {advice}") from None
    # Image files are slow to open. Other data soon shows its shape to `Featurizer`.
    if getattr(dataset, "_HAS_IMAGENET_STATISTICS", False):
        _check_input(cls, "images", f"{dataset.__name__} has images")


def _check_input(cls: type, kind: str | None, found: str) -> None:
    taken = getattr(cls, "INPUTS", ())
    if isinstance(taken, str) or not set(taken) <= INPUT_KINDS.keys():
        raise DomainBedError(f"{cls.__name__}.INPUTS must be a tuple of some of {', '.join(INPUT_KINDS)}.")
    if taken and kind not in taken:
        wanted = " or ".join(f"{each} of shape {INPUT_KINDS[each]}" for each in taken)
        suitable = [name for name in NETWORKS if kind in get_network_class(name).INPUTS]
        advice = f" For those there are {', '.join(suitable)}." if suitable else ""
        raise DomainBedError(f"network {cls.__name__} takes {wanted}, and {found}.{advice}")


def _check_replacement(featurizer: nn.Module, name: str) -> None:
    built = {cls.__name__ for part in featurizer.modules() for cls in type(part).__mro__}
    if _is_a_network(name) and plain_name(name) not in built:
        raise DomainBedError(
            f"the hyperparameter network is {name}, but a plugin replaces networks.Featurizer, and that built "
            f'a {type(featurizer).__name__}: set "network": "", or make yours a subclass of networks.Network '
            "and leave Featurizer as it is."
        )


# Networks that are not self-contained


def _adapted(cls: type, input_shape: Sequence[int], hparams: HParams) -> nn.Module:
    """The network, tried on a batch of zeros, and given contiguous and standardised inputs."""
    try:
        network = cls(input_shape, hparams)
        found = _output_shape(network, input_shape)
    except (AssertionError, IndexError, RuntimeError, TypeError, ValueError) as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if Path(frame.filename) == source_file(cls)]
        where = f"{Path(own[-1].filename).name}, line {own[-1].lineno}: " if own else ""
        raise DomainBedError(
            f"network {cls.__name__} fails on inputs of shape {tuple(input_shape)} ({where}{one_line(error)})."
        ) from error
    if not hasattr(network, "n_outputs"):
        raise DomainBedError(f"network {cls.__name__} must set `self.n_outputs`, its number of features.")
    if found != (2, network.n_outputs):
        raise DomainBedError(
            f"network {cls.__name__} has n_outputs = {network.n_outputs}, so for 2 examples it must return "
            f"a tensor of shape (2, {network.n_outputs}), and it returns {found}."
        )
    if hparams.get("standardize") and not any(isinstance(part, Standardize) for part in network.modules()):
        if isinstance(network, nn.Sequential):  # which runs every layer that it holds
            network.insert(0, Standardize(input_shape[0]))
        else:
            network.add_module(_ADDED_LAYER, Standardize(input_shape[0]))
    return with_plain_inputs(network)


def _output_shape(network: nn.Module, input_shape: Sequence[int]) -> tuple[int, ...] | str:
    modes = {module: module.training for module in network.modules()}
    device = next((parameter.device for parameter in network.parameters()), None)
    network.eval()
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        features = network(torch.zeros(2, *input_shape, device=device))
    for module, training in modes.items():
        module.training = training
    return tuple(features.shape) if isinstance(features, torch.Tensor) else f"a {type(features).__name__}"


def with_plain_inputs(network: nn.Module) -> nn.Module:
    """Batches lie channels-last, for the built-in networks' sake, and `view` refuses that layout."""
    if _plain_inputs not in network._forward_pre_hooks.values():
        network.register_forward_pre_hook(_plain_inputs)
    return network


def _plain_inputs(network: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    if not inputs or not isinstance(inputs[0], torch.Tensor):
        return inputs
    x = inputs[0].contiguous()
    return getattr(network, _ADDED_LAYER)(x) if hasattr(network, _ADDED_LAYER) else x, *inputs[1:]


# For particular algorithms


def end_with(featurizer: nn.Module, activation: nn.Module) -> None:
    """Pass the features through `activation`, a module without state, from now on."""
    if isinstance(getattr(featurizer, "activation", None), nn.Identity):  # DomainBed's slot for it
        featurizer.activation = activation
    else:
        featurizer.register_forward_hook(_Then(activation))


@dataclass(frozen=True)
class _Then:
    activation: nn.Module

    def __call__(self, featurizer: nn.Module, inputs: Any, features: Tensor) -> Tensor:
        return self.activation(features)


class WholeFish(nn.Module):
    """A featurizer and a classifier as one module, whose whole state Fish replaces."""

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        hparams: HParams,
        weights: Mapping[str, Tensor] | None = None,
    ) -> None:
        super().__init__()
        # Forks build one of these at every step, so it must not read pretrained weights only to replace them.
        with pretrained_weights_skipped(weights is not None):
            featurizer = make_featurizer(input_shape, hparams)
        classifier = Classifier(featurizer.n_outputs, num_classes, hparams.get("nonlinear_classifier", False))
        self.net = nn.Sequential(featurizer, classifier)
        if weights is not None:
            self.reset_weights(weights)

    def reset_weights(self, weights: Mapping[str, Tensor]) -> None:
        self.load_state_dict(weights)

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x)
