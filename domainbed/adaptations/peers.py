"""Four published ways to adapt. Their papers use no labels; here a label takes the place of the model's guess."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm

from domainbed.adaptations.base import NO_LABEL, Adaptation, CannotAdaptError
from domainbed.adaptations.model import AdaptableModel
from domainbed.hparams import HParam

_BATCH = 64


class BatchNorm(Adaptation):
    """Replaces BatchNorm's statistics by those of the new domain (Li et al., 2016). It makes no use of labels."""

    def adapt(self, model: AdaptableModel, x: Tensor, y: Tensor) -> None:
        if not _batch_norms(model):
            raise CannotAdaptError("BatchNorm needs a model that has such layers: choose another adaptation.")
        _estimate_statistics(model, x)


class TENT(Adaptation):
    """Takes the new statistics, and lowers the predictions' entropy by the normalisation layers (Wang et al., 2021)."""

    HPARAMS = {"tent_lr": HParam(1e-3, above=0), "tent_epochs": HParam(1, at_least=1)}

    def adapt(self, model: AdaptableModel, x: Tensor, y: Tensor) -> None:
        layers = [
            each for each in model.modules() if isinstance(each, _BatchNorm | nn.LayerNorm | nn.GroupNorm)
        ]
        if not (parameters := _only_trained(model, (p for layer in layers for p in layer.parameters()))):
            raise CannotAdaptError("TENT needs a model with normalisation layers: choose another adaptation.")
        optimizer = torch.optim.Adam(parameters, self.hparams["tent_lr"])
        _use_batch_statistics(model)
        for _ in range(self.hparams["tent_epochs"]):
            for rows in _batches(len(x)):
                _descend(_doubt(model.predict(x[rows]), y[rows]).mean(), optimizer)
        _estimate_statistics(model, x)


class T3A(Adaptation):
    """Makes each row of the last layer the mean direction of its class's surest examples (Iwasawa and Matsuo, 2021)."""

    HPARAMS = {"t3a_supports": HParam(100, at_least=1)}

    @torch.no_grad()
    def adapt(self, model: AdaptableModel, x: Tensor, y: Tensor) -> None:
        head = _last_layer(model, x, "T3A")
        features = torch.cat([head.weight, _features(model, head, x)])
        y = torch.cat([torch.arange(len(head.weight), device=y.device), y])
        logits = head(features)
        classes = torch.where(y == NO_LABEL, logits.argmax(1), y)
        entropies = _entropy(logits.softmax(1))
        entropies[len(head.weight) :] *= y[len(head.weight) :] == NO_LABEL
        order, rows = entropies.argsort(stable=True), []
        for label in range(len(head.weight)):
            supports = order[classes[order] == label][: self.hparams["t3a_supports"]]
            rows.append(F.normalize(features[supports], dim=1).sum(0))
        head.weight.copy_(F.normalize(torch.stack(rows), dim=1))
        if head.bias is not None:
            head.bias.zero_()


class SHOT(Adaptation):
    """Trains all but the last layer to predict surely, evenly, and as centroids do (Liang et al., 2020)."""

    HPARAMS = {
        "shot_lr": HParam(1e-2, above=0),
        "shot_epochs": HParam(15, at_least=1),
        "shot_centroid_weight": HParam(0.3, at_least=0),
    }

    def adapt(self, model: AdaptableModel, x: Tensor, y: Tensor) -> None:
        head, epochs = _last_layer(model, x, "SHOT"), self.hparams["shot_epochs"]
        frozen = set(head.parameters())
        if not (parameters := _only_trained(model, (p for p in model.parameters() if p not in frozen))):
            raise CannotAdaptError(
                "SHOT needs a model with layers before its last: choose another adaptation."
            )
        optimizer = torch.optim.SGD(parameters, 1, momentum=0.9, weight_decay=1e-3, nesterov=True)
        for epoch in range(epochs):
            optimizer.param_groups[0]["lr"] = self.hparams["shot_lr"] * (1 + 10 * epoch / epochs) ** -0.75
            model.eval()
            targets = torch.where(y == NO_LABEL, _nearest_centroids(head, _features(model, head, x)), y)
            _use_batch_statistics(model)
            for rows in _batches(len(x)):
                logits = model.predict(x[rows])
                information = _entropy(logits.softmax(1).mean(0)) - _doubt(logits, y[rows]).mean()
                agreement = self.hparams["shot_centroid_weight"] * F.cross_entropy(logits, targets[rows])
                _descend(agreement - information, optimizer)
        _estimate_statistics(model, x)


@torch.no_grad()
def _nearest_centroids(head: nn.Linear, features: Tensor) -> Tensor:
    """By cosine: first to the centroids of the soft predictions, then to those of the result."""
    weights, directions = head(features).softmax(1), F.normalize(F.pad(features, (0, 1), value=1), dim=1)
    for _ in range(2):
        cosines = directions @ F.normalize(weights.T @ directions, dim=1).T
        classes = cosines.masked_fill(weights.sum(0) == 0, -torch.inf).argmax(1)
        weights = F.one_hot(classes, weights.shape[1]).float()
    return classes


def _entropy(probabilities: Tensor) -> Tensor:
    return -(probabilities * probabilities.clamp(min=1e-12).log()).sum(-1)


def _doubt(logits: Tensor, y: Tensor) -> Tensor:
    """Each example's entropy or, if it has a label, its cross-entropy."""
    known = F.cross_entropy(logits, y, ignore_index=NO_LABEL, reduction="none")
    return torch.where(y == NO_LABEL, _entropy(logits.softmax(1)), known)


def _batches(count: int) -> tuple[Tensor, ...]:
    """Of even sizes, so that none is too small for BatchNorm."""
    return torch.randperm(count).tensor_split(math.ceil(count / _BATCH))


def _only_trained(model: nn.Module, parameters: Iterable[nn.Parameter]) -> list[Tensor]:
    model.requires_grad_(False)
    return [each.requires_grad_() for each in parameters if each.is_floating_point()]


def _descend(loss: Tensor, optimizer: torch.optim.Optimizer) -> None:
    if not loss.requires_grad:
        raise CannotAdaptError("this model's predictions have no gradient: choose another adaptation.")
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def _batch_norms(model: nn.Module) -> list[_BatchNorm]:
    return [each for each in model.modules() if isinstance(each, _BatchNorm)]


def _use_batch_statistics(model: nn.Module) -> None:
    for layer in _batch_norms(model):
        layer.train()


@torch.no_grad()
def _estimate_statistics(model: AdaptableModel, x: Tensor) -> None:
    layers = _batch_norms(model)
    for count, rows in enumerate(_batches(len(x)) if layers else (), 1):
        for layer in layers:
            layer.train().momentum = 1 / count  # a plain mean
        model.predict(x[rows])
    model.eval()


@torch.no_grad()
def _last_layer(model: AdaptableModel, x: Tensor, name: str) -> nn.Linear:
    """The linear layer whose output is the logits."""
    outputs: dict[nn.Linear, Tensor] = {}
    layers = [each for each in model.modules() if type(each) is nn.Linear]
    hooks = [
        each.register_forward_hook(lambda layer, _, out: outputs.update({layer: out})) for each in layers
    ]
    logits = model.predict(x[:_BATCH])
    for hook in hooks:
        hook.remove()
    for layer, output in outputs.items():
        if output is logits:
            return layer
    raise CannotAdaptError(f"{name} needs a model that ends in one linear layer: choose another adaptation.")


def _features(model: AdaptableModel, head: nn.Linear, x: Tensor) -> Tensor:
    """What the last layer is given."""
    given: list[Tensor] = []

    def of_batch(batch: Tensor) -> tuple[Tensor]:
        model.predict(batch)
        return (given.pop(),)

    with head.register_forward_pre_hook(lambda _, inputs: given.append(inputs[0])):
        return model.in_batches(of_batch, x)[0]
