"""The adversarial-split selection score, from the inputs and outputs of a model's last linear layer."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from domainbed.guidance.hardest_split import Gradient, hardest_split, split_by_score

# The same for all runs, so that their scores can be compared.
FRACTION = 0.2
STEP = 0.01
MAX_ROUNDS = 5


class LastLayer:
    """Example i's gradient is (softmax_i − onehot_i) ⊗ features_i, so no further pass is needed."""

    def __init__(self, features: Tensor, logits: Tensor, labels: Tensor, has_bias: bool) -> None:
        self._features = features
        self._losses = F.cross_entropy(logits, labels, reduction="none")
        self._residuals = logits.softmax(dim=1) - F.one_hot(labels, logits.shape[1])
        self._has_bias = has_bias

    def __len__(self) -> int:
        return len(self._losses)

    def gradient(self, indices: Tensor, coefficients: Tensor) -> Gradient:
        residuals = self._residuals[indices] * coefficients.to(self._residuals)[:, None]
        return [residuals.T @ self._features[indices], residuals.sum(dim=0) * self._has_bias]

    def logit_change(self, direction: Gradient) -> Tensor:
        return F.linear(self._features, *direction)

    def losses_and_slopes(self, direction: Gradient) -> tuple[Tensor, Tensor]:
        return self._losses, (self._residuals * self.logit_change(direction)).sum(dim=1)


def split_score(logits: Tensor, labels: Tensor, features: Tensor | None, has_bias: bool, seed: int) -> float:
    """exp(−mean loss) on the hardest fifth of two or more examples, after a virtual step on the rest.

    Without `features` there is no layer to step, and the hardest are those of highest loss.
    """
    if features is None:
        return math.exp(
            -split_by_score(F.cross_entropy(logits, labels, reduction="none"), FRACTION).objective
        )
    layer = LastLayer(features, logits, labels, has_bias)
    split = hardest_split(layer, FRACTION, STEP, MAX_ROUNDS, first=seed % len(layer))
    mean_gradient = layer.gradient(split.easy, torch.full((len(split.easy),), 1 / len(split.easy)))
    stepped = logits - STEP * layer.logit_change(mean_gradient)
    return math.exp(-F.cross_entropy(stepped[split.hard], labels[split.hard]).item())
