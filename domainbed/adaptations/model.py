"""A trained algorithm with what adapting adds to it."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from domainbed.adaptations.sources import Sources, stored_like


class NearestMeans(nn.Module):
    """Scores each class by the nearer of its two means: that of the new domain, and that of the sources.

    The old mean keeps a class recognised where the new examples did not show it, as with a sensor worn otherwise.
    """

    means: Tensor
    handicaps: Tensor  # by class: taken off its old mean's score
    weight: Tensor  # of the scores, beside the algorithm's log probabilities

    def __init__(self, means: Tensor, handicaps: Tensor, weight: Tensor) -> None:
        super().__init__()
        for name, values in {"means": means, "handicaps": handicaps, "weight": weight}.items():
            self.register_buffer(name, values.float())

    def forward(self, points: Tensor, sources: Sources) -> Tensor:
        new, old = _closeness(points, self.means), _closeness(points, sources.means)
        return self.weight * (torch.maximum(new, old - self.handicaps) + sources.shares.log())


def _closeness(points: Tensor, means: Tensor) -> Tensor:
    """A heavy-tailed log density. Far from all means it is flat, and the algorithm decides alone."""
    squares = points.square().sum(1, keepdim=True) - 2 * points @ means.T + means.square().sum(1)
    return -points.shape[1] * (1 + squares.clamp(min=0) / points.shape[1]).log()


class AdaptableModel(nn.Module):
    """What an adaptation changes, and what an adapted model's file holds."""

    def __init__(self, algorithm: Any, sources: Sources | None = None, batch_size: int = 64) -> None:
        super().__init__()
        self.algorithm, self.sources = algorithm, sources
        self.correction: NearestMeans | None = None
        self.PREDICTS_FROM_BATCH = getattr(algorithm, "PREDICTS_FROM_BATCH", True)
        self.NEEDS_PLAIN_INPUTS = getattr(algorithm, "NEEDS_PLAIN_INPUTS", True)
        self._batch_size = batch_size

    @classmethod
    def restored(cls, algorithm: Any, sources: Sources | None, correction: Mapping[str, Any]) -> Self:
        model = cls(algorithm, sources)
        if correction:
            classes, axes = sources.means.shape if sources else (-1, -1)
            shapes = {"means": (classes, axes), "handicaps": (classes,), "weight": ()}
            model.correction = NearestMeans(**stored_like(correction, shapes))
        model.eval()
        return model

    def predict(self, x: Tensor) -> Tensor:
        """The logits of a batch. There are at least two."""
        if self.correction is None or self.sources is None:
            return _at_least_two(self.algorithm.predict(self._own(x)))
        logits, points = self.locate(x)
        return logits.log_softmax(1) + self.correction(points, self.sources)

    def locate(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """A batch's logits by the algorithm alone, and its points in the space of `sources`."""
        assert self.sources, "declare NEEDS_SOURCES = True"
        logits, points = self.sources(self.algorithm, self._own(x))
        return _at_least_two(logits), points

    @torch.no_grad()
    def in_batches(self, function: Callable[[Tensor], tuple[Tensor, ...]], x: Tensor) -> list[Tensor]:
        """The results of a function such as `locate`, for any number of examples."""
        return [torch.cat(parts) for parts in zip(*map(function, x.split(self._batch_size)))]

    def _own(self, x: Tensor) -> Tensor:
        return x.clone(memory_format=torch.contiguous_format) if self.NEEDS_PLAIN_INPUTS else x


def _at_least_two(logits: Tensor) -> Tensor:
    # One logit stands for two classes, as in DomainBed.
    return (torch.cat([torch.zeros_like(logits), logits], 1) if logits.shape[1] == 1 else logits).float()
