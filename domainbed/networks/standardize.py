"""Per-channel standardisation that travels with the model."""

import torch
from torch import Tensor, nn


class Standardize(nn.Module):
    """The identity, until the trainer gives it the statistics of the sources' training splits."""

    mean: Tensor
    std: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(channels))
        self.register_buffer("std", torch.ones(channels))

    def set_statistics(self, mean: Tensor, std: Tensor) -> None:
        """Channels beyond those given, such as ARM's context, are left as they are."""
        self.mean[: len(mean)] = mean
        self.std[: len(std)] = std

    def forward(self, x: Tensor) -> Tensor:
        shape = (-1,) + (1,) * (x.dim() - 2)
        return (x - self.mean.view(shape)).mul_(self.std.reciprocal().view(shape))
