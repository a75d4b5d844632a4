"""Labelled source examples that can be fetched by index."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor


class Pool(Protocol):
    """`labels` and `domains` are on the CPU. Domains are numbered as the minibatches of a step are."""

    labels: Tensor
    domains: Tensor

    def inputs(self, indices: Tensor, seed: int | None = None) -> Tensor:
        """A batch on the training device. Given a seed, it is augmented as training batches are."""
        ...


@dataclass
class TensorPool:
    x: Tensor
    labels: Tensor
    domains: Tensor

    def inputs(self, indices: Tensor, seed: int | None = None) -> Tensor:
        return self.x[indices]


class RecentBatches:
    """The last steps' minibatches, for an algorithm that is driven by `update` alone."""

    _MAX_EXAMPLES = 4096
    _MAX_BYTES = 2**28

    def __init__(self) -> None:
        self._steps: deque[list[tuple[Tensor, Tensor]]] = deque()

    def add(self, minibatches: Sequence[tuple[Tensor, Tensor]]) -> None:
        self._steps.append([(x.detach(), y) for x, y in minibatches])
        capacity = min(
            self._MAX_EXAMPLES // sum(len(x) for x, _ in minibatches),
            self._MAX_BYTES // sum(x.nbytes for x, _ in minibatches),
        )
        while len(self._steps) > max(1, capacity):
            self._steps.popleft()

    def pool(self) -> TensorPool:
        batches = [(x, y, domain) for step in self._steps for domain, (x, y) in enumerate(step)]
        return TensorPool(
            torch.cat([x for x, _, _ in batches]),
            torch.cat([y for _, y, _ in batches]).cpu(),
            torch.cat([torch.full((len(y),), domain) for _, y, domain in batches]),
        )
