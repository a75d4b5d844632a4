"""Giving a new algorithm the weights with which it predicts as the head from text does.

Algorithms build their classifiers in many ways, so the layers are found by watching one prediction. The first
gets the head's weights, and each later one passes the classes' logits on.
"""

import contextlib
import itertools
from typing import Any

import torch
from torch import Tensor, nn

from domainbed.algorithms import ZeroShot
from domainbed.algorithms.classical import Classical
from domainbed.errors import DomainBedError, note
from domainbed.hparams import HParams
from domainbed.hparams.defaults import PROMPT
from domainbed.networks.class_texts import NoTextHead, class_texts, text_head
from domainbed.system.randomness import separate_streams
from domainbed.training.data import Data
from domainbed.training.evaluation import Snapshot, evaluating
from domainbed.training.resume import reachable
from domainbed.training.splits import Split

_PROBES = 8


def start_from_text(algorithm: Any, source: Split, data: Data, hparams: HParams) -> None:
    """If the run has a head from text. The algorithm's standardisation is already fitted."""
    is_needed, name = isinstance(algorithm, ZeroShot), type(algorithm).__name__
    if not (is_needed or hparams.get("text_head")) or isinstance(algorithm, Classical):
        return
    try:
        with separate_streams(0):
            head = _head(algorithm, data, hparams)
        x = source.inputs(torch.linspace(0, len(source) - 1, _PROBES).long()).contiguous()
        _install(algorithm.to(x.device), head.to(x.device), x)
    except NoTextHead as why:
        if is_needed:
            raise DomainBedError(f"ZeroShot needs a head from text, and {why}.") from None
        note(f"{name} starts from random weights and not from text, as {why}.")


def _head(algorithm: nn.Module, data: Data, hparams: HParams) -> Tensor:
    if (stored := data.attribute("text_head")) is not None:
        return stored
    if (data.attribute("preprocessing") or {}).get("joint"):
        raise NoTextHead(f"{data.name} has no names for its classes: prepare it with --class_texts")
    if not any(getattr(module, "joint", False) is True for module in algorithm.modules()):
        raise NoTextHead("there is no backbone with a text tower, such as hf:google/siglip-base-patch16-224")
    texts = class_texts(list(map(str, data.attribute("class_names") or range(data.num_classes))), {})
    return text_head(hparams["backbone"], texts, [hparams.get("text_prompt", PROMPT)])


@torch.no_grad()
def _install(algorithm: Any, head: Tensor, x: Tensor) -> None:
    """If that does not give the head's predictions, the weights stay as they were."""
    misfit = NoTextHead("its network does not pass the backbone's features on to a classifier")
    (classes, width), (featurizer, features, layers, _) = head.shape, _watch(algorithm, x)
    if not layers or layers[0].weight.shape[1] < width or any(len(each.weight) < classes for each in layers):
        raise misfit
    scale, shift = (
        torch.as_tensor(each).to(x.device).expand(features.shape[1])[:width] for each in featurizer.to_unit()
    )
    # Taking one vector from all rows changes no probability. Equal lengths suit a cosine classifier, and logits
    # that add up to zero keep their largest through a ReLU.
    head = head - (_centre(head) if len(layers) == 1 else head.mean(0))
    passing = (torch.eye(classes), torch.zeros(classes))
    starts = itertools.chain([(head * scale, head @ shift)], itertools.repeat(passing))

    before = [(each, each.clone()) for layer in layers for each in layer.parameters(recurse=False)]
    for layer, (weight, bias) in zip(layers, starts):
        layer.weight[:classes] = 0
        layer.weight[:classes, : weight.shape[1]] = weight
        if getattr(layer, "bias", None) is not None:
            layer.bias[:classes] = bias
    expected = (features[:, :width] * scale + shift) @ head.T
    chosen = expected.gather(1, _watch(algorithm, x)[3].argmax(1, keepdim=True))
    if not torch.allclose(chosen, expected.amax(1, keepdim=True), atol=1e-2):
        for parameter, values in before:
            parameter.copy_(values)
        raise misfit
    # A moving average, an adversary or an anchor that began as a copy stays one. Zeros are no sign of that.
    for held in (each for each in reachable(algorithm, set()) if isinstance(each, Tensor)):
        for parameter, values in before:
            if values.any() and held.dtype == values.dtype and torch.equal(held, values.to(held.device)):
                held.copy_(parameter)


def _centre(rows: Tensor) -> Tensor:
    """The point of their affine hull that is nearest to zero. Rows of one length are equally far from it."""
    edges = (rows[1:] - rows[0]).cpu().double()
    return rows[0] - (rows[0].cpu().double() @ edges.pinverse() @ edges).to(rows)


def _dense_layers(algorithm: nn.Module) -> list[Any]:
    """Those outside its featurizers."""
    inside = {part for each in _featurizers(algorithm) for part in each.modules()}
    outside = (each for each in algorithm.modules() if each not in inside)
    return [each for each in outside if getattr(each._parameters.get("weight"), "ndim", 0) == 2]


def _featurizers(algorithm: nn.Module) -> list[Any]:
    return [module for module in algorithm.modules() if hasattr(module, "to_unit")]


def _watch(algorithm: Any, x: Tensor) -> tuple[Any, Any, list[Any], Tensor]:
    """The featurizer that a prediction uses, its features, the dense layers that follow, and the logits."""
    calls: list[tuple[Any, Any]] = []
    with (
        separate_streams(0, x.device),
        Snapshot(algorithm).restored_afterwards(),
        contextlib.ExitStack() as hooks,
    ):
        for module in (*_featurizers(algorithm), *_dense_layers(algorithm)):
            hooks.enter_context(
                module.register_forward_hook(lambda own, _, output: calls.append((own, output)))
            )
        with evaluating(algorithm):
            logits = algorithm.predict(x.clone())
    for place, (module, features) in reversed(list(enumerate(calls))):
        if hasattr(module, "to_unit"):
            return module, features, [layer for layer, _ in calls[place + 1 :]], logits
    return None, None, [], logits
