"""Averaging an algorithm's weights along its trajectory, and with its first ones. Records and models hold that."""

import contextlib
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor, nn

from domainbed.errors import DomainBedError
from domainbed.hparams import HParams


def _weights(algorithm: nn.Module) -> dict[str, Tensor]:
    """Parameters, and the BatchNorm statistics that belong with them. Other buffers are algorithms' state."""
    weights: dict[str, Tensor] = dict(algorithm.named_parameters())
    return weights | {
        name: value
        for name, value in algorithm.named_buffers()
        if name.endswith(("running_mean", "running_var"))
    }


class _Mean:
    def __init__(self) -> None:
        self.values: dict[str, Tensor] = {}
        self.count = 0

    @torch.no_grad()
    def add(self, weights: dict[str, Tensor], count: int = 1, least_share: float = 0.0) -> None:
        """A plain mean, or with `least_share` one that turns into an exponential moving average."""
        self.count += count
        for name, value in weights.items():
            if name not in self.values:
                self.values[name] = value.detach().clone()
            elif self.values[name].device != value.device:
                self.values[name] = self.values[name].to(value.device)
        means = [self.values[name] for name in weights]
        torch._foreach_lerp_(means, list(weights.values()), max(count / self.count, least_share))


class WeightAverage:
    """No averaging along the trajectory; the base of the others."""

    _first: Mapping[str, Tensor] = {}
    _first_share = 0.0

    def __init__(self) -> None:
        self._current = _Mean()

    def lean_on(self, algorithm: nn.Module, share: float) -> None:
        """Give its present weights this share in the average (Wortsman et al., 2022)."""
        weights = _weights(algorithm)
        left = {name for name, parameter in algorithm.named_parameters() if not parameter.requires_grad}
        # An adapter adds B·A. Where B starts at zero, moving B alone is what moves the sum in proportion.
        left |= {
            name.replace("_B.", "_A.") for name in weights if ".lora_B." in name and not weights[name].any()
        }
        self._first = {name: value.detach().clone() for name, value in weights.items() if name not in left}
        self._first_share = share

    def after_step(self, algorithm: nn.Module) -> None:
        pass

    def before_checkpoint(self, validation_loss: Callable[[], float | None]) -> None:
        pass

    @contextlib.contextmanager
    def applied(self, algorithm: nn.Module) -> Iterator[None]:
        """Inside, the algorithm holds the averaged weights."""
        averaged = dict(self._current.values)
        weights = _weights(algorithm) if averaged or self._first else {}
        for name, first in self._first.items():
            trained = averaged.get(name, weights[name]).detach()
            averaged[name] = trained.lerp(first.to(trained.device), self._first_share)
        live = {name: value for name, value in weights.items() if name in averaged}
        own = {name: value.detach().clone() for name, value in live.items()}
        _assign(live, averaged)
        try:
            yield
        finally:
            _assign(live, own)


@torch.no_grad()
def _assign(targets: dict[str, Tensor], values: dict[str, Tensor]) -> None:
    for name, target in targets.items():
        target.copy_(values[name])


class MovingAverage(WeightAverage):
    def __init__(self, decay: float) -> None:
        super().__init__()
        self._decay = decay

    def after_step(self, algorithm: nn.Module) -> None:
        self._current.add(_weights(algorithm), least_share=1 - self._decay)


class SWAD(WeightAverage):
    """The mean of every step's weights within the valley of the validation loss (Cha et al., 2021)."""

    _START_PATIENCE = 3
    _END_PATIENCE = 6
    _TOLERANCE = 1.3

    def __init__(self) -> None:
        super().__init__()
        self._segment = _Mean()  # the steps since the last checkpoint
        # Segments not known to be in the valley, with their losses.
        self._waiting: list[tuple[float, _Mean]] = []
        self._threshold: float | None = None
        self._ended = False

    def after_step(self, algorithm: nn.Module) -> None:
        if not self._ended:
            self._segment.add(_weights(algorithm))

    def before_checkpoint(self, validation_loss: Callable[[], float | None]) -> None:
        if self._ended or not self._segment.count:  # empty when a stopped checkpoint is taken again
            return
        loss = validation_loss()
        if loss is None:
            raise DomainBedError(
                'weight_average "swad" needs held-out source data: raise --holdout_fraction.'
            )
        self._waiting.append((loss, self._segment))
        self._segment = _Mean()
        if self._threshold is None:
            self._waiting = self._waiting[-self._START_PATIENCE :]
            losses = [loss for loss, _ in self._waiting]
            if len(losses) < self._START_PATIENCE or losses[0] > min(losses):
                self._current = self._waiting[-1][1]
                return
            self._threshold, self._current = self._TOLERANCE * sum(losses) / len(losses), _Mean()
        # The valley reaches to the last segment whose loss is within the threshold.
        while any(loss <= self._threshold for loss, _ in self._waiting):
            _, segment = self._waiting.pop(0)
            self._current.add(segment.values, segment.count)
        if len(self._waiting) >= self._END_PATIENCE:
            self._ended, self._waiting = True, []


def make_average(hparams: HParams, algorithm: nn.Module) -> WeightAverage:
    """`algorithm` has its first weights."""
    kind = hparams["weight_average"]
    average = SWAD() if kind == "swad" else WeightAverage()
    if kind == "ema":
        average = MovingAverage(hparams["weight_average_decay"])
    if share := hparams.get("first_weights_share"):
        average.lean_on(algorithm, share)
    return average
