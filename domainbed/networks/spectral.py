"""Networks that see a window's spectrum, for vibration, sound and the body's electrical signals.

In training they change each example's level and tilt at random, as another microphone or mounting would.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from domainbed.hparams import HParam, HParams, uniform
from domainbed.networks.base import Network, Standardize
from domainbed.networks.windows import normalized_convolution
from domainbed.system.devices import widened, without_autocast

_SILENCE = 1e-10  # of the sources' mean power. Never added: ONNX's optimiser takes it for 0
_WAVES = 3  # the cosines across the spectrum that make up a tilt
_BANDS = 40
_FLOOR = 1e-4  # of a window's peak: what lies 40 dB below it is mostly the recording's own noise
_FLOOR_SPREAD, _PITCH_SPREAD, _SPEED_SPREAD, _DELAY_SPREAD = 1.5, 0.025, 0.15, 0.05
_WIDTH = 64


class _Spectral(nn.Module):
    def __init__(self, input_shape: Sequence[int], hparams: HParams, frame: int) -> None:
        super().__init__()
        self.standardize = Standardize(input_shape[0])
        self.activation: nn.Module = nn.Identity()
        self._frame, self._bins = frame, frame // 2 + 1
        hop = frame // 2
        self._padding = max(frame - input_shape[-1], (frame - input_shape[-1]) % hop)
        self._augments = hparams.get("data_augmentation", True)
        self._level, self._tilt = hparams["spectrum_level"], hparams["spectrum_tilt"]

    def _power(self, x: Tensor) -> Tensor:
        """(example, channel, frame, frequency), of frames that overlap by half."""
        x = widened(self.standardize(x).flatten(2))
        x = x - x[..., :1]  # so that a constant channel is exactly silent, in any runtime
        x = F.pad(x - x.mean(2, keepdim=True), (0, self._padding))  # an offset would leak into its neighbours
        halves = x.unflatten(2, (-1, self._frame // 2))
        taper = torch.sin(
            (torch.arange(self._frame, device=x.device) + 0.5) * (math.pi / self._frame)
        ).square()
        frames = torch.cat([halves[:, :, :-1], halves[:, :, 1:]], 3) * (taper / taper.square().sum().sqrt())
        real, imaginary = torch.view_as_real(torch.fft.rfft(frames)).unbind(-1)
        return real * real + imaginary * imaginary

    def _coloured(self, power: Tensor) -> Tensor:
        """Under a random level, and a smooth random tilt along the last axis."""
        if not (self.training and self._augments):
            return power
        places = torch.linspace(0, math.pi, power.shape[-1], device=power.device)
        waves = torch.cos(torch.arange(_WAVES + 1, device=power.device)[:, None] * places)
        sizes = torch.randn(len(power), _WAVES + 1, device=power.device)
        gains = self._level * sizes[:, :1] + self._tilt * sizes[:, 1:] @ waves[1:]
        return power * gains.float().exp()[:, None, None]


def _frame_for(length: int, times_root: int) -> int:
    """The sampling rate may be unknown, so frames and their number both grow with the window's root."""
    return 2 ** max(1, round(math.log2(min(length, times_root * math.sqrt(length)))))


class LogSpectrum(_Spectral, Network, self_contained=True):
    """The standardised logarithm of each channel's mean spectrum (Welch, 1967). With the classifier it is linear."""

    INPUTS = ("windows",)
    HPARAMS = {
        "spectrum_level": HParam(1.0, uniform(0, 2), at_least=0, at_most=5),
        "spectrum_tilt": HParam(0.2, uniform(0, 1), at_least=0, at_most=5),
    }

    def __init__(self, input_shape: Sequence[int], hparams: HParams) -> None:
        super().__init__(input_shape, self._with_defaults(hparams), _frame_for(input_shape[-1], 8))
        self.n_outputs = input_shape[0] * self._bins
        self.norm = nn.BatchNorm1d(self.n_outputs)

    def forward(self, x: Tensor) -> Tensor:
        power = self._coloured(self._power(x).mean(2, keepdim=True))
        return self.activation(self.norm(power.clamp(min=_SILENCE).log().flatten(1)))


class SpectrogramCNN(_Spectral, Network, self_contained=True):
    """Three convolutions along the time of a log spectrogram, whose bands are their channels.

    Each channel's spectrogram is relative to its peak, and the peak is a feature of its own.
    """

    INPUTS = ("windows",)
    HPARAMS = {
        "spectrum_level": HParam(1.0, uniform(0, 2), at_least=0, at_most=5),
        "spectrum_tilt": HParam(0.7, uniform(0, 1), at_least=0, at_most=5),
    }
    bands: Tensor  # (frequency, band)

    def __init__(self, input_shape: Sequence[int], hparams: HParams) -> None:
        super().__init__(input_shape, self._with_defaults(hparams), _frame_for(input_shape[-1], 3))
        self.register_buffer("bands", _bands(self._bins, min(_BANDS, self._bins)))
        self.layers = nn.Sequential()
        for inputs, stride in ((input_shape[0] * self.bands.shape[1], 2), (_WIDTH, 2), (_WIDTH, 1)):
            self.layers.extend([normalized_convolution(inputs, _WIDTH, 5, stride), nn.ReLU()])
        self.n_outputs = 2 * _WIDTH + input_shape[0]

    def forward(self, x: Tensor) -> Tensor:
        with without_autocast(x):
            power = self._coloured(self._power(x) @ self.bands)
            floor: Tensor | float = _FLOOR
            if self.training and self._augments:
                pitch, speed, delay, noise = torch.randn(4, len(x), 1, 1, 1, device=x.device)
                frames, bands = (torch.arange(size, device=x.device)[:, None] for size in power.shape[2:])
                times = frames * (_SPEED_SPREAD * speed).exp() + _DELAY_SPREAD * len(frames) * delay
                power = (
                    _reading_at(times) @ power @ _reading_at(bands + _PITCH_SPREAD * len(bands) * pitch).mT
                )
                floor = _FLOOR * (_FLOOR_SPREAD * noise).exp()
        peak = power.amax((2, 3), keepdim=True).clamp(min=_SILENCE)
        image = (power / (peak * floor) + 1).log() / 4  # from 0 to about 2
        maps = self.layers(image.transpose(1, 2).flatten(2).mT.unsqueeze(2)).flatten(2)
        return self.activation(torch.cat([maps.mean(2), maps.amax(2), peak.flatten(1).log() / 4], 1))


def _bands(bins: int, count: int) -> Tensor:
    """Triangles that widen with the frequency, as the mel scale's do at 8 kHz."""
    edges = torch.linspace(0, math.log(7), count + 2).expm1() * ((bins - 1) / 6)
    widths = ((edges[2:] - edges[:-2]) / 2).clamp(min=1)
    weights = (1 - (torch.arange(bins)[:, None] - edges[1:-1]).abs() / widths).clamp(min=0)
    return weights / weights.sum(0)


def _reading_at(places: Tensor) -> Tensor:
    """From (..., n, 1), the matrices (..., n, n) that interpolate n values at those places."""
    count = places.shape[-2]
    return (1 - (places.clamp(0, count - 1) - torch.arange(count, device=places.device)).abs()).clamp(min=0)
