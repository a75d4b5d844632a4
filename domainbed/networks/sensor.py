"""The two-block convolutional network of Lu et al.'s sensor experiments."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from domainbed.hparams import HParams
from domainbed.networks.fast_convolutions import is_hooked, is_traced
from domainbed.networks.fused_block import fused_block, library_for, takes_tangents
from domainbed.networks.standardize import Standardize

_FUSED_THREADS = 4  # the fused blocks use one thread, and torch's operations gain on them with more


def is_sensor_shape(input_shape: Sequence[int]) -> bool:
    """True for (channels, time) and (channels, 1, time)."""
    return len(input_shape) == 2 or (len(input_shape) == 3 and input_shape[1] == 1)


class _Block(nn.Module):
    """Convolution, BatchNorm and max-pooling by 2. A short input shrinks the kernel and the pool."""

    def __init__(self, in_channels: int, out_channels: int, kernel: int, length: int) -> None:
        super().__init__()
        kernel = min(kernel, (length + 1) // 2)
        self.conv = nn.Conv2d(in_channels, out_channels, (1, kernel), bias=False)  # BatchNorm cancels a bias
        self.norm = nn.BatchNorm2d(out_channels)
        self._kernel = kernel
        self.pool = min(2, length - kernel + 1)
        self.out_length = (length - kernel + 1) // self.pool

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(self.conv(x))
        if self.pool == 2 and not torch.is_grad_enabled() and not torch.jit.is_tracing():
            # Without the indices that a backward pass needs, this is several times faster.
            return torch.maximum(x[..., 0:-1:2], x[..., 1::2])
        return F.max_pool2d(x, (1, self.pool))

    def can_fuse(self, in_channels: int, out_channels: int) -> bool:
        """True while the block is as it was built; a plugin may have changed any part."""
        conv, norm = self.conv, self.norm
        if type(conv) is not nn.Conv2d or type(norm) is not nn.BatchNorm2d:
            return False
        return (
            self.pool == 2
            and not any(map(is_hooked, (self, conv, norm)))
            and conv.bias is None
            and (conv.stride, conv.padding, conv.dilation) == ((1, 1), (0, 0), (1, 1))
            and (conv.in_channels, conv.out_channels) == (in_channels, out_channels)
            and _is_plain(conv.weight, (out_channels, in_channels, 1, self._kernel))
            and norm.track_running_stats
            and norm.momentum is not None
            and not (norm.training and takes_tangents())
            and all(
                _is_plain(tensor, (out_channels,))
                for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var)
            )
            and library_for(conv) is not None
        )


def _is_plain(tensor: Tensor | None, shape: tuple[int, ...]) -> bool:
    """Whether C may read `tensor` as float32 values of this shape."""
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor is not None
        and tensor.is_cpu
        and tensor.dtype is torch.float32
        and tensor.shape == shape
        and tensor.is_contiguous()
    )


class SensorCNN(nn.Module):
    """Each ReLU comes after its pooling, with which it commutes, and so has half the work."""

    def __init__(self, input_shape: Sequence[int], hparams: HParams) -> None:
        super().__init__()
        channels, kernel = input_shape[0], hparams.get("sensor_kernel", 9)
        self._shape = (channels, 1, input_shape[-1])
        self.standardize = Standardize(channels)
        self.block1 = _Block(channels, 16, kernel, input_shape[-1])
        self.block2 = _Block(16, 32, kernel, self.block1.out_length)
        self.activation: nn.Module = nn.Identity()
        self.n_outputs = 32 * self.block2.out_length

    def forward(self, x: Tensor) -> Tensor:
        x = x.unsqueeze(2) if x.dim() == 3 else x
        if self._can_fuse(x):
            x = fused_block(x[:, :, 0].mT, self.block1.conv, self.block1.norm, self.standardize)
            x = fused_block(x, self.block2.conv, self.block2.norm)
        else:
            x = x.movedim(1, -1).contiguous().movedim(-1, 1)  # channels last, in a way that vmap allows
            x = F.relu(self.block1(self.standardize(x)))
            # A ReLU whose gradient does not need its output, which a plugin may change in place.
            x = self.block2(x).clamp_min(0).permute(0, 2, 3, 1)
        # Features are ordered by time and then channel, as they lie in memory.
        return self.activation(x.flatten(1))

    def _can_fuse(self, x: Tensor) -> bool:
        if is_traced(x) or not x.is_cpu or x.dtype is not torch.float32 or x.requires_grad:
            return False
        standardize = self.standardize
        return (
            torch.get_num_threads() <= _FUSED_THREADS
            and not torch.is_autocast_enabled("cpu")
            and x.shape[1:] == self._shape
            and len(x) > 0
            and (type(standardize), type(self.block1), type(self.block2)) == (Standardize, _Block, _Block)
            and not is_hooked(standardize)
            and all(_is_plain(tensor, self._shape[:1]) for tensor in (standardize.mean, standardize.std))
            and self.block1.can_fuse(self._shape[0], 16)
            and self.block2.can_fuse(16, 32)
        )
