"""Fully connected networks: the MLP and the classifier head."""

from torch import Tensor, nn
from torch.nn import functional as F

from domainbed.hparams import HParams
from domainbed.networks.standardize import Standardize

Identity = nn.Identity

DEFAULT_MLP_WIDTH = 256


class MLP(nn.Module):
    """`mlp_depth` linear layers, `mlp_width` wide, with dropout and ReLU after each but the last.

    `standardize` is for an MLP that reads a dataset's inputs, as opposed to another network's features.
    """

    def __init__(self, n_inputs: int, n_outputs: int, hparams: HParams, *, standardize: bool = False) -> None:
        super().__init__()
        width, depth = hparams.get("mlp_width", DEFAULT_MLP_WIDTH), hparams.get("mlp_depth", 3)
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
