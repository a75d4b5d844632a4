"""A sensor window as a row of numbers, for models that read no sequences. Every operation has an ONNX form."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_QUANTILES = np.array([0, 0.1, 0.25, 0.5, 0.75, 0.9, 1])
_BANDS = 6
_STRETCHES = 32


def summary_statistics(windows: Tensor, sensors: Tensor) -> Tensor:
    """A row for each window (channel, time). `sensors` holds the channels of each sensor's x, y and z."""
    axes = sensors.long().reshape(-1, 3)
    if len(axes):
        windows = torch.cat([windows, windows[:, axes].square().sum(2).sqrt()], 1)
    signals = windows.double()  # so that devices and runtimes agree on which side of a threshold a row lies
    length = signals.shape[-1]
    mean = signals.mean(-1, keepdim=True)
    centred = signals - signals[..., :1]  # so that a constant channel is exactly still, in any runtime
    centred = centred - centred.mean(-1, keepdim=True)
    deviation = centred.square().mean(-1, keepdim=True).sqrt()
    standard = centred / torch.where(deviation > 0, deviation, 1)
    squares = standard * standard
    real, imaginary = torch.view_as_real(torch.fft.rfft(standard))[..., 1:, :].unbind(-1)
    power = (real * real + imaginary * imaginary) / length**2
    bands = np.geomspace(1, length // 2, _BANDS, endpoint=False).round().astype(int) - 1
    statistics = [
        mean,
        deviation,
        _sorted(windows)[..., (_QUANTILES * (length - 1)).round().astype(int).tolist()],
        (squares * standard).mean(-1),
        (squares * squares).mean(-1),
        (signals[..., 1:] - signals[..., :-1]).abs().mean(-1),
        power.float().argmax(-1) + 1,
        power @ _stretches(bands.tolist(), length // 2).to(power),
    ]
    if len(axes):
        statistics.append((standard[:, axes] * standard[:, axes[:, [1, 2, 0]]]).mean(-1))
    return torch.cat([each.flatten(1).float() for each in statistics], 1)


def outline(windows: Tensor) -> Tensor:
    """Each channel's course about its mean, in a few dozen stretches. It counts where windows start at an event."""
    length = windows.shape[-1]
    stretches = _stretches([length * each // _STRETCHES for each in range(_STRETCHES)], length).to(windows)
    return ((windows - windows.mean(-1, keepdim=True)) @ (stretches / stretches.sum(0))).flatten(1)


def _stretches(starts: Sequence[int], length: int) -> Tensor:
    """(place, stretch): whether the place lies in the stretch. Equal starts make one stretch."""
    edges, places = torch.tensor([*sorted(set(starts)), length]), torch.arange(length)[:, None]
    return (edges[:-1] <= places) & (places < edges[1:])


def _sorted(values: Tensor) -> Tensor:
    if values.is_cpu and not torch.compiler.is_compiling():
        return torch.from_numpy(np.sort(values.detach().numpy()))  # ten times as fast as torch's
    return values.sort().values
