"""The two-block convolutional network of Lu et al.'s sensor experiments."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from domainbed.hparams import HParams
from domainbed.networks.standardize import Standardize
from domainbed.networks.time_convolution import TimeConvolution


def is_sensor_shape(input_shape: Sequence[int]) -> bool:
    """True for (channels, time) and (channels, 1, time)."""
    return len(input_shape) == 2 or (len(input_shape) == 3 and input_shape[1] == 1)


class _Block(nn.Module):
    """Convolution, BatchNorm and max-pooling by 2. A short input shrinks the kernel and the pool."""

    def __init__(self, in_channels: int, out_channels: int, kernel: int, length: int) -> None:
        super().__init__()
        kernel = min(kernel, (length + 1) // 2)
        self.conv = TimeConvolution(
            in_channels, out_channels, kernel
        )  # no bias, which BatchNorm would cancel
        self.norm = nn.BatchNorm2d(out_channels)
        self.pool = min(2, length - kernel + 1)
        self.out_length = (length - kernel + 1) // self.pool

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(self.conv(x))
        if self.pool == 2 and not torch.is_grad_enabled():
            # Without the indices that a backward pass needs, this is several times faster.
            return torch.maximum(x[..., 0:-1:2], x[..., 1::2])
        return F.max_pool2d(x, (1, self.pool))


class SensorCNN(nn.Module):
    """Each ReLU comes after its pooling, with which it commutes, and so has half the work."""

    def __init__(self, input_shape: Sequence[int], hparams: HParams) -> None:
        super().__init__()
        channels, kernel = input_shape[0], hparams.get("sensor_kernel", 9)
        self.standardize = Standardize(channels)
        self.block1 = _Block(channels, 16, kernel, input_shape[-1])
        self.block2 = _Block(16, 32, kernel, self.block1.out_length)
        self.activation: nn.Module = nn.Identity()
        self.n_outputs = 32 * self.block2.out_length

    def forward(self, x: Tensor) -> Tensor:
        x = (x.unsqueeze(2) if x.dim() == 3 else x).contiguous(memory_format=torch.channels_last)
        x = F.relu(self.block1(self.standardize(x)))
        # Features are ordered by time and then channel, as they lie in memory.
        return self.activation(F.relu(self.block2(x)).permute(0, 2, 3, 1).flatten(1))
