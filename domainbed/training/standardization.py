"""Giving a model's `Standardize` layers the statistics of the sources' training splits."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from domainbed.networks.standardize import Standardize
from domainbed.training.splits import Split

_CHUNK = 64


def fit_standardization(algorithm: nn.Module, training: Sequence[Split]) -> None:
    layers = [module for module in algorithm.modules() if isinstance(module, Standardize)]
    if layers:
        mean, std = channel_statistics(training)
        for layer in layers:
            layer.set_statistics(mean, std)


def channel_statistics(splits: Sequence[Split]) -> tuple[Tensor, Tensor]:
    """Each channel's mean and standard deviation; the deviation of a constant channel is given as 1."""
    # Sums of values near zero keep their precision in float32, whatever the sensor's offset.
    origin = _by_channel(splits[0].inputs(torch.tensor([0])))[0]
    moments, count = [], 0
    for split in splits:
        for rows in torch.arange(len(split)).split(_CHUNK):
            values = _by_channel(split.inputs(rows)) - origin
            moments.append(torch.stack([values.sum(dim=0), values.square_().sum(dim=0)]))
            count += len(values)
    mean, mean_square = torch.stack(moments).cpu().double().sum(dim=0) / count
    std = (mean_square - mean**2).clamp(min=0).sqrt()
    return (mean + origin.cpu()).float(), torch.where(std > 0, std, 1).float()


def _by_channel(x: Tensor) -> Tensor:
    return x.movedim(1, -1).reshape(-1, x.shape[1]).float()
