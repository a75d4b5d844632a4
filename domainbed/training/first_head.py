"""Giving a new algorithm a classifier that already works: from text, or else, under adapters, a fitted one.

A random classifier's gradients would wreck pretrained features before it had learned to read them.
Algorithms build their classifiers in many ways, so the layers are found by watching one prediction. The first
gets the head's weights, and each later one passes the classes' logits on.
"""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from domainbed.algorithms import ZeroShot
from domainbed.algorithms.classical import Classical
from domainbed.errors import DomainBedError, note
from domainbed.hparams import HParams
from domainbed.hparams.defaults import PROMPT
from domainbed.networks.class_texts import NoHead, class_texts, text_head
from domainbed.system.randomness import separate_streams
from domainbed.training.data import Data
from domainbed.training.evaluation import Snapshot, evaluating
from domainbed.training.resume import reachable
from domainbed.training.splits import Split, SplitPool

_MISFIT = "its network does not pass the backbone's features on to a classifier"
_PROBES = 8
_FITTED_ON, _LEAST_OF_A_CLASS = 2048, 16  # examples
_LOGISTIC_C = 5  # for centred features whose mean length is 1


def start_head(
    algorithm: Any, training: Sequence[Split], data: Data, hparams: HParams, may_fit: bool
) -> None:
    """The algorithm's standardisation is already fitted. `may_fit` allows a pass over some thousands of images."""
    is_needed = isinstance(algorithm, ZeroShot)
    from_text = is_needed or (hparams.get("text_head") and not isinstance(algorithm, Classical))
    fits = hparams.get("lora_rank") and may_fit
    if not (from_text or fits):
        return
    pool = SplitPool(training)
    x = pool.inputs(torch.linspace(0, len(pool) - 1, _PROBES).long()).contiguous()
    algorithm.to(x.device)
    if from_text:
        try:
            with separate_streams(0):
                return _install(algorithm, x, _text_head(algorithm, data, hparams))
        except NoHead as why:
            if is_needed:
                raise DomainBedError(f"ZeroShot needs a head from text, and {why}.") from None
            note(f"{type(algorithm).__name__} does not start from a head from text, as {why}.")
    if fits:
        try:
            _install(algorithm, x, *_fitted_head(algorithm, pool, data.num_classes))
        except NoHead as why:
            note(f"the classifier of {type(algorithm).__name__} starts from random weights, as {why}.")


def _fitted_head(algorithm: Any, pool: SplitPool, classes: int) -> tuple[Tensor, Tensor]:
    """A logistic regression on the frozen features of some training examples, as weights and offsets."""
    from sklearn.linear_model import LogisticRegression

    order = torch.randperm(len(pool), generator=torch.Generator().manual_seed(0))
    each = max(_LEAST_OF_A_CLASS, _FITTED_ON // classes)
    chosen = torch.cat([order[pool.labels[order] == label][:each] for label in range(classes)]).sort().values
    if (featurizer := _watch(algorithm, pool.inputs(chosen[:_PROBES]).contiguous())[0]) is None:
        raise NoHead(_MISFIT)
    if len(pool.labels.unique()) < 2:
        raise NoHead("the sources hold one class")
    parts = [_watch(algorithm, pool.inputs(some).contiguous())[1] for some in chosen.split(_PROBES)]
    features = torch.cat(parts).cpu().double() * featurizer.to_unit()[0]
    features = features - (mean := features.mean(0))
    length = features.norm(dim=1).mean().clamp(min=1e-12)
    model = LogisticRegression(C=_LOGISTIC_C, max_iter=1000).fit(features / length, pool.labels[chosen])
    weights = torch.from_numpy(model.coef_) / length
    # Of two classes, scikit-learn gives only the second a logit.
    seen = torch.from_numpy(model.classes_[-len(weights) :])
    head, offsets = torch.zeros(classes, features.shape[1]), torch.zeros(classes)
    head[seen], offsets[seen] = weights.float(), (torch.from_numpy(model.intercept_) - weights @ mean).float()
    return head, offsets


def _text_head(algorithm: nn.Module, data: Data, hparams: HParams) -> Tensor:
    if (stored := data.attribute("text_head")) is not None:
        return stored
    if (data.attribute("preprocessing") or {}).get("joint"):
        raise NoHead(f"{data.name} has no names for its classes: prepare it with --class_texts")
    if not any(getattr(module, "joint", False) is True for module in algorithm.modules()):
        raise NoHead("there is no backbone with a text tower, such as hf:google/siglip-base-patch16-224")
    texts = class_texts(list(map(str, data.attribute("class_names") or range(data.num_classes))), {})
    return text_head(hparams["backbone"], texts, [hparams.get("text_prompt", PROMPT)])


@torch.no_grad()
def _install(algorithm: Any, x: Tensor, head: Tensor, offsets: Tensor | None = None) -> None:
    """The logits are to be `head` times the features, plus `offsets`. If they are not on `x`, nothing changes."""
    head = head.to(x.device)
    (classes, width), (featurizer, features, layers, _) = head.shape, _watch(algorithm, x)
    if not layers or layers[0].weight.shape[1] < width or any(len(each.weight) < classes for each in layers):
        raise NoHead(_MISFIT)
    scale, shift = (
        torch.as_tensor(each).to(x.device).expand(features.shape[1])[:width] for each in featurizer.to_unit()
    )
    if offsets is None or getattr(layers[0], "bias", None) is None:  # as in a cosine classifier
        head, offsets = F.normalize(head, dim=1) * head.norm(dim=1).mean(), head.new_zeros(classes)
    # Taking one vector from all rows changes no probability. Equal lengths suit a cosine classifier, and logits
    # that add up to zero keep their largest through a ReLU.
    head = head - (_centre(head) if len(layers) == 1 else head.mean(0))
    offsets = (offsets - offsets.mean()).to(x.device)
    passing = (torch.eye(classes), torch.zeros(classes))
    starts = itertools.chain([(head * scale, head @ shift + offsets)], itertools.repeat(passing))

    before = [(each, each.clone()) for layer in layers for each in layer.parameters(recurse=False)]
    for layer, (weight, bias) in zip(layers, starts):
        layer.weight[:classes] = 0
        layer.weight[:classes, : weight.shape[1]] = weight
        if getattr(layer, "bias", None) is not None:
            layer.bias[:classes] = bias
    expected = (features[:, :width] * scale + shift) @ head.T + offsets
    chosen = expected.gather(1, _watch(algorithm, x)[3].argmax(1, keepdim=True))
    if not torch.allclose(chosen, expected.amax(1, keepdim=True), atol=1e-2):
        for parameter, values in before:
            parameter.copy_(values)
        raise NoHead(_MISFIT)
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
