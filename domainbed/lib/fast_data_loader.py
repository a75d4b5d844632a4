"""DomainBed's data loaders, for training loops that people write themselves."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Sampler

from domainbed.errors import DomainBedError

__all__ = ["FastDataLoader", "InfiniteDataLoader", "InfiniteDataLoaderWithoutReplacement"]

Weights = Tensor | Sequence[float] | None


class _EndlessBatches(Sampler[list[int]]):
    def __init__(self, size: int, weights: Weights, batch_size: int, replacement: bool) -> None:
        self._weights = torch.ones(size) if weights is None else torch.as_tensor(weights).cpu()
        if len(self._weights) != size or not self._weights.any():
            raise DomainBedError(
                f"cannot draw batches from {size} examples with {int(self._weights.count_nonzero())} positive "
                f"weights out of {len(self._weights)}: give a non-empty dataset and a weight for each example."
            )
        self._batch_size = batch_size
        self._replacement = replacement
        # Workers fetch ahead. A stream of its own keeps the batches the same for any number of them.
        self._random = torch.Generator().manual_seed(int(torch.randint(2**62, ())))

    def __iter__(self) -> Iterator[list[int]]:
        weights, waiting = self._weights.double(), []
        while True:
            count = len(weights) if self._replacement else int(weights.count_nonzero())
            waiting += torch.multinomial(weights, count, self._replacement, generator=self._random).tolist()
            whole = len(waiting) - len(waiting) % self._batch_size
            for start in range(0, whole, self._batch_size):
                yield waiting[start : start + self._batch_size]
            waiting = waiting[whole:] if self._replacement or not whole else []


class InfiniteDataLoader:
    """Endless batches of exactly `batch_size` examples, drawn with replacement in proportion to `weights`."""

    _REPLACEMENT = True

    def __init__(self, dataset: Any, weights: Weights, batch_size: int, num_workers: int) -> None:
        batches = _EndlessBatches(len(dataset), weights, batch_size, self._REPLACEMENT)
        self._batches = iter(DataLoader(dataset, batch_sampler=batches, num_workers=num_workers))

    def __iter__(self) -> Iterator[Any]:
        yield from self._batches


class InfiniteDataLoaderWithoutReplacement(InfiniteDataLoader):
    """Endless shuffled passes. An example repeats within a batch only if the dataset is smaller than one."""

    _REPLACEMENT = False


class FastDataLoader(DataLoader[Any]):
    """One shuffled pass per iteration, from workers that stay alive between passes."""

    def __init__(self, dataset: Any, batch_size: int, num_workers: int) -> None:
        super().__init__(
            dataset, batch_size, shuffle=True, num_workers=num_workers, persistent_workers=num_workers > 0
        )
