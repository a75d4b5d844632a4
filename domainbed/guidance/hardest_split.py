"""Gu et al.'s search for the split of a set whose one side is hardest after a step on the other."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

Gradient = Sequence[Tensor]


class Examples(Protocol):
    """Per-example losses l_i as functions of some weights. Indices are on the CPU."""

    def __len__(self) -> int: ...

    def gradient(self, indices: Tensor, coefficients: Tensor) -> Gradient:
        """Σ_k coefficients[k]·∇l_i, with i = indices[k]."""
        ...

    def losses_and_slopes(self, direction: Gradient) -> tuple[Tensor, Tensor]:
        """Every l_i, and every ⟨∇l_i, direction⟩."""
        ...


@dataclass(frozen=True)
class HardestSplit:
    easy: Tensor  # S_t
    hard: Tensor  # S_v
    objective: float  # the mean of l_i − α·⟨∇l_i, A⟩ over S_v
    rounds: int


def hard_count(size: int, fraction: float) -> int:
    """|S_v|, leaving at least one example on each side of a set of two or more."""
    return max(1, min(size - 1, round(fraction * size)))


def split_by_score(
    scores: Tensor, fraction: float, rounds: int = 1, groups: Tensor | None = None
) -> HardestSplit:
    """The split whose hard side has the highest scores: overall, or within each of the `groups`."""
    scores = scores.cpu()
    order = scores.argsort(descending=True, stable=True)
    if groups is not None:
        # Ordered by relative rank within the group, any leading stretch holds the same share of each.
        members = F.one_hot(groups[order])
        ranks = (members.cumsum(dim=0) - 0.5) / members.sum(dim=0).clamp(min=1)
        order = order[ranks[members.bool()].argsort(stable=True)]
    hard, easy = order.tensor_split([hard_count(len(order), fraction)])
    return HardestSplit(easy.sort().values, hard.sort().values, scores[hard].mean().item(), rounds)


def hardest_split(
    examples: Examples,
    fraction: float,
    step: float,
    max_rounds: int,
    first: int,
    groups: Tensor | None = None,
) -> HardestSplit:
    """Alternate between the split and A, the easy side's mean gradient, starting from example `first`."""
    total = examples.gradient(torch.tensor([first]), torch.ones(1))
    was_easy = F.one_hot(torch.tensor(first), len(examples)).float()
    for rounds in range(1, max_rounds + 1):
        losses, slopes = examples.losses_and_slopes([part / was_easy.sum().item() for part in total])
        split = split_by_score(losses - step * slopes, fraction, rounds, groups)
        is_easy = torch.zeros(len(examples)).index_fill_(0, split.easy, 1)
        moved = (is_easy != was_easy).nonzero().flatten()
        if not len(moved) or rounds == max_rounds:
            break
        # Gradients add, so only the examples that changed sides need a pass.
        change = examples.gradient(moved, (is_easy - was_easy)[moved])
        total, was_easy = [old + new for old, new in zip(total, change)], is_easy
    return split
