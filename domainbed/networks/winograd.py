"""3×3 convolutions in a quarter of the multiplications: F(4×4, 3×3) of Lavin and Gray (2016).

cuDNN does this by itself. On a CPU torch convolves directly, already at the processor's arithmetic limit.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.grad import conv2d_input, conv2d_weight

_TILE = 4  # outputs per side of a tile
_SPAN = _TILE + 2  # inputs per side
_POINTS = (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)  # with infinity. These round less than the usual 0, ±1, ±2.
_TILES_AT_ONCE = 256  # enough for efficient products, and few enough to stay in the cache


def is_faster(x: Tensor, weight: Tensor) -> bool:
    """Whether `Convolution` applies, and has enough channels and tiles to repay its transforms."""
    if x.device.type != "cpu" or torch.is_autocast_enabled("cpu") or x.dim() != 4:
        return False
    if not x.dtype == weight.dtype == torch.float32 or weight.shape[1:] != (x.shape[1], 3, 3):
        return False
    rows, columns = _grid(x)
    fills_its_tiles = x.shape[2] * x.shape[3] >= 0.7 * rows * columns * _TILE**2
    return fills_its_tiles and min(weight.shape[:2]) >= 64 and len(x) * rows * columns >= _TILES_AT_ONCE // 2


class Convolution(torch.autograd.Function):
    """`F.conv2d(x, weight, padding=1)` for a 3×3 float32 weight. The result is channels-last."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.save_for_forward(x, weight)
        return _convolve(x, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        of_x, of_weight = ctx.needs_input_grad
        # Gradients that are differentiated in turn, or are batched by vmap, go through torch's own kernels.
        if torch.is_grad_enabled() or not torch._C._has_storage(gradient):
            return (
                conv2d_input(x.shape, weight, gradient, padding=1) if of_x else None,
                conv2d_weight(x, weight.shape, gradient, padding=1).contiguous() if of_weight else None,
            )
        return (
            _convolve(gradient, weight.flip(2, 3).transpose(0, 1)) if of_x else None,
            _weight_gradient(x, gradient) if of_weight else None,
        )

    @staticmethod
    def jvp(ctx: Any, x_tangent: Tensor, weight_tangent: Tensor) -> Tensor:
        x, weight = ctx.saved_tensors
        return Convolution.apply(x_tangent, weight) + Convolution.apply(x, weight_tangent)


@functools.cache
def _transforms() -> tuple[Tensor, Tensor, Tensor]:
    """The matrices that take a flattened input tile, a kernel and an output tile to the 36 products."""

    def evaluation(terms: int) -> Tensor:
        rows = [[point**power for power in range(terms)] for point in _POINTS] + [[0] * (terms - 1) + [1]]
        return torch.tensor(rows, dtype=torch.float64, device="cpu")

    inputs, kernels, outputs = evaluation(_SPAN).inverse().T.contiguous(), evaluation(3), evaluation(_TILE)
    return inputs.kron(inputs).float(), kernels.kron(kernels).float(), outputs.kron(outputs).float()


def _convolve(x: Tensor, weight: Tensor) -> Tensor:
    from_inputs, from_kernels, from_outputs = _transforms()
    outputs, inputs = weight.shape[:2]
    kernels = (from_kernels @ weight.reshape(-1, 9).T).view(-1, outputs, inputs).mT
    (height, width), (rows, columns) = x.shape[2:], _grid(x)
    result = torch.empty((len(x), outputs, height, width), dtype=x.dtype, memory_format=torch.channels_last)
    for images, into in zip(_parts(x), _parts(result)):
        products = _transformed_tiles(images, from_inputs, border=1) @ kernels
        tiles = (from_outputs.T @ products.flatten(1)).view(_TILE, _TILE, len(images), rows, columns, outputs)
        maps = tiles.permute(2, 3, 0, 4, 1, 5).reshape(len(images), rows * _TILE, columns * _TILE, outputs)
        into.copy_(maps[:, :height, :width].permute(0, 3, 1, 2))
    return result


def _weight_gradient(x: Tensor, gradient: Tensor) -> Tensor:
    from_inputs, from_kernels, from_outputs = _transforms()
    total = x.new_zeros(_SPAN**2, gradient.shape[1], x.shape[1])
    for images, slopes in zip(_parts(x), _parts(gradient)):
        total.baddbmm_(
            _transformed_tiles(slopes, from_outputs, border=0).mT,
            _transformed_tiles(images, from_inputs, border=1),
        )
    return (total.flatten(1).T @ from_kernels).view(*total.shape[1:], 3, 3)


def _grid(maps: Tensor) -> tuple[int, int]:
    return -(-maps.shape[2] // _TILE), -(-maps.shape[3] // _TILE)


def _parts(maps: Tensor) -> Sequence[Tensor]:
    rows, columns = _grid(maps)
    return maps.split(max(_TILES_AT_ONCE // (rows * columns), 1))


def _transformed_tiles(maps: Tensor, transform: Tensor, border: int) -> Tensor:
    """(36, tiles, channels), from tiles that reach `border` pixels into their neighbours."""
    (channels, height, width), side = maps.shape[1:], _TILE + 2 * border
    padding = (0, 0, border, border + -width % _TILE, border, border + -height % _TILE)
    padded = F.pad(maps.permute(0, 2, 3, 1), padding)
    tiles = padded.unfold(1, side, _TILE).unfold(2, side, _TILE).permute(4, 5, 0, 1, 2, 3)
    return (transform @ tiles.reshape(side * side, -1)).view(_SPAN**2, -1, channels)
