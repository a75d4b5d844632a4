"""A table's missing values. They are filled before any algorithm sees a row, from the training rows alone."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from domainbed.system.devices import to_device

Fill = Sequence[float | None]  # as a model file holds it


@dataclass(frozen=True)
class Gaps:
    """A column with gaps and under two values in training teaches nothing. Its `fill` is NaN, and it reads as 0."""

    fill: Tensor  # each column's mean
    present: Tensor | None = None  # the share of the training rows that have the column

    @classmethod
    def learned_from(cls, batches: Iterable[Tensor]) -> Self:
        rows, parts = 0, []
        for x in batches:
            rows, x = rows + len(x), x.cpu().double()
            ends = x.nan_to_num(torch.inf).amin(0), x.nan_to_num(-torch.inf).amax(0)
            parts.append(torch.stack([x.nansum(0), (~x.isnan()).sum(0), *ends]))
        sums, counts, lowest, highest = torch.stack(parts, 1)
        present = counts.sum(0) / rows
        is_blank = (present < 1) & (lowest.amin(0) >= highest.amax(0))
        means = (sums.sum(0) / counts.sum(0)).masked_fill(is_blank, torch.nan)
        return cls(means.float(), present.masked_fill(is_blank, 1).float())

    @classmethod
    def restored(cls, fill: Fill) -> Self:
        return cls(torch.tensor([torch.nan if each is None else each for each in fill], dtype=torch.float32))

    def stored(self) -> Fill:
        return [None if each.isnan() else each.item() for each in self.fill]

    def filled(self, x: Tensor) -> Tensor:
        fill = to_device(self.fill, x.device)
        return torch.where(fill.isnan(), 0, torch.where(x.isnan(), fill, x))
