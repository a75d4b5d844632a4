"""The sensor network's convolution. The first layer's weight gradient is the largest part of a CPU step."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from domainbed.networks.fast_convolutions import is_traced


class TimeConvolution(nn.Conv2d):
    """A (1, kernel) convolution without bias or padding."""

    def __init__(self, in_channels: int, out_channels: int, kernel: int) -> None:
        super().__init__(in_channels, out_channels, (1, kernel), bias=False)

    def forward(self, x: Tensor) -> Tensor:
        trains_on_cpu = x.is_cpu and torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
        if not trains_on_cpu or x.requires_grad or is_traced(x):
            return super().forward(x)
        return _Convolution.apply(x, self.weight)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return F.conv2d(x, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        x, weight = ctx.saved_tensors
        # Gradients that are differentiated in turn, or are batched by vmap, go through torch's own kernel.
        if torch.is_grad_enabled() or not torch._C._has_storage(gradient):
            return None, torch.nn.grad.conv2d_weight(x, weight.shape, gradient).contiguous()
        return None, _weight_gradient(x, gradient, weight.shape[-1])


def _weight_gradient(x: Tensor, gradient: Tensor, kernel: int) -> Tensor:
    """Matrix products on the input where it lies; torch's kernel first copies it into a layout of its own.

    With the batch laid end to end, channels last, each patch is one stretch of memory. Every `kernel`-th
    patch begins where the last one ended, so together they are a plain matrix.
    """
    channels, outputs = x.shape[1], gradient.shape[1]
    samples = x.permute(0, 2, 3, 1).reshape(-1, channels).contiguous()
    patches = samples.flatten().unfold(0, kernel * channels, channels)
    # A patch that runs from one window into the next gets a zero gradient.
    per_patch = F.pad(gradient.permute(0, 2, 3, 1), (0, 0, 0, kernel - 1)).reshape(-1, outputs)[
        : len(patches)
    ]
    whole = len(patches) // kernel * kernel
    by_phase = patches[:whole].unflatten(0, (-1, kernel)).permute(1, 2, 0)
    total = torch.bmm(by_phase, per_patch[:whole].unflatten(0, (-1, kernel)).transpose(0, 1)).sum(dim=0)
    total.addmm_(patches[whole:].T, per_patch[whole:])
    return total.view(1, kernel, channels, outputs).permute(3, 2, 0, 1).contiguous()
