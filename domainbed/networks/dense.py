"""Fully connected networks: the MLP, the linear probe, the residual MLP and the classifier head."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from domainbed.errors import DomainBedError
from domainbed.hparams import HParams
from domainbed.networks.base import Network, Standardize

Identity = nn.Identity

_DEFAULT_WIDTH = 256
_MOST_WEIGHTS = 10**9


class MLP(Network, self_contained=True):
    """`mlp_depth` linear layers, `mlp_width` wide, with dropout and ReLU after each but the last.

    `MLP(input_shape, hparams)` is a featurizer, which standardises its inputs if the hyperparameters say so.
    DomainBed's `MLP(n_inputs, n_outputs, hparams)` serves to read another network's features.
    """

    INPUTS = ("vectors",)

    def __init__(
        self, n_inputs: Any, n_outputs: Any, hparams: HParams | None = None, *, standardize: bool = False
    ) -> None:
        super().__init__()
        if hparams is None:
            (n_inputs,), hparams = n_inputs, dict(n_outputs)
            n_outputs, standardize = (
                hparams.get("mlp_width", _DEFAULT_WIDTH),
                bool(hparams.get("standardize")),
            )
        width, depth = hparams.get("mlp_width", _DEFAULT_WIDTH), hparams.get("mlp_depth", 3)
        if width * (n_inputs + width * (depth - 2) + n_outputs) > _MOST_WEIGHTS:
            raise DomainBedError(
                f"mlp_width {width} and mlp_depth {depth} on {n_inputs:,} inputs make more than "
                f"{_MOST_WEIGHTS:,} weights, which is the limit."
            )
        self.standardize = Standardize(n_inputs) if standardize else nn.Identity()
        self.input = nn.Linear(n_inputs, width)
        self.dropout = nn.Dropout(hparams.get("mlp_dropout", 0.0))
        self.hiddens = nn.ModuleList(nn.Linear(width, width) for _ in range(depth - 2))
        self.output = nn.Linear(width, n_outputs)
        self.activation: nn.Module = nn.Identity()
        self.n_outputs = n_outputs

    def forward(self, x: Tensor) -> Tensor:
        x = self.standardize(x)
        for layer in (self.input, *self.hiddens):
            x = F.relu(self.dropout(layer(x)))
        return self.activation(self.output(x))


class LinearProbe(Network, self_contained=True):
    """The standardised inputs themselves, so that with the classifier the model is linear.

    Each has a learned scale and shift, which give penalties on the features something to act on.
    """

    INPUTS = ("vectors",)

    def __init__(self, input_shape: Sequence[int], hparams: HParams) -> None:
        super().__init__()
        (self.n_outputs,) = input_shape
        self.standardize = Standardize(self.n_outputs)
        self.scale = nn.Parameter(torch.ones(self.n_outputs))
        self.shift = nn.Parameter(torch.zeros(self.n_outputs))
        self.activation: nn.Module = nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(self.standardize(x) * self.scale + self.shift)

    def to_unit(self) -> tuple[Tensor, Tensor]:
        """The scale and shift that turn its first features back into those that a head from text reads."""
        return self.standardize.std, self.standardize.mean


class ResidualMLP(Network, self_contained=True):
    """Features of unit length, plus an MLP's correction of them that starts at zero."""

    INPUTS = ("vectors",)

    def __init__(self, input_shape: Sequence[int], hparams: HParams) -> None:
        super().__init__()
        (self.n_outputs,) = input_shape
        standardize = bool(hparams.get("standardize"))
        self.correction = MLP(self.n_outputs, self.n_outputs, hparams, standardize=standardize)
        for parameter in self.correction.output.parameters():
            nn.init.zeros_(parameter)
        self.activation: nn.Module = nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(self.correction(x).add(x, alpha=self.n_outputs**0.5))  # so each is about 1

    def to_unit(self) -> tuple[float, float]:
        return self.n_outputs**-0.5, 0.0


def Classifier(in_features: int, out_features: int, is_nonlinear: bool = False) -> nn.Module:
    """A linear head, or one that narrows to a half and then a quarter of the features."""
    if not is_nonlinear:
        return nn.Linear(in_features, out_features)
    half, quarter = max(in_features // 2, 1), max(in_features // 4, 1)
    return nn.Sequential(
        nn.Linear(in_features, half),
        nn.ReLU(),
        nn.Linear(half, quarter),
        nn.ReLU(),
        nn.Linear(quarter, out_features),
    )
