"""Statistics of results, as pure functions of numbers."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from domainbed.model_selection.base import mean

_TIE = 0.001


@dataclass(frozen=True)
class Estimate:
    """A mean, with the values that show how certain it is."""

    mean: float
    values: Mapping[str, float]  # by a name such as "trial 0"
    weights: Sequence[float] | None = None  # they add up to 1; None if they are equal

    @classmethod
    def over_trials(cls, trials: Mapping[int, float], centre: float | None = None) -> "Estimate":
        values = {f"trial {trial}": value for trial, value in trials.items()}
        return cls(mean(list(trials.values())) if centre is None else centre, values)

    @classmethod
    def pooled(cls, groups: Iterable[Mapping[str, float]]) -> "Estimate | None":
        """Each group that has values weighs the same, however many it has."""
        filled = [group for group in groups if group]
        if not filled:
            return None
        values = {name: value for group in filled for name, value in group.items()}
        weights = [1 / (len(filled) * len(group)) for group in filled for _ in group]
        return cls(mean([mean(list(group.values())) for group in filled]), values, weights)

    @property
    def error(self) -> float | None:
        """DomainBed's standard error. One value has none."""
        return standard_error(list(self.values.values())) if len(self.values) > 1 else None

    @functools.cached_property
    def interval(self) -> tuple[float, float] | None:
        return interval(list(self.values.values()), self.weights)

    @property
    def is_tie(self) -> bool:
        """Few trials on a small test set may agree by chance, and then show nothing of the noise."""
        return self.interval is not None and self.interval[1] - self.interval[0] < _TIE

    @property
    def is_constant(self) -> bool:
        """The tie of a figure that is no fraction and has no known scale: its values agree but for rounding."""
        return self.interval is not None and math.isclose(*self.interval)

    @property
    def p_value(self) -> float | None:
        """Of the two-sided t-test against zero, so it is under 0.05 just when `interval` excludes zero."""
        if self.interval is None or self.is_constant:
            return None
        from scipy.special import stdtr

        centre, error, freedom = _student(list(self.values.values()), self.weights)
        return 2 * float(stdtr(freedom, -abs(centre) / error))


def standard_error(values: Sequence[float]) -> float:
    """DomainBed's ±: the standard deviation without Bessel's correction, over √n."""
    return float(np.std(np.divide(values, np.sqrt(len(values)))))


def interval(values: Sequence[float], weights: Sequence[float] | None = None) -> tuple[float, float] | None:
    """Student's 95% interval for the mean of independent values. One value has none."""
    if len(values) < 2:
        return None
    from scipy.special import stdtrit

    centre, error, freedom = _student(values, weights)
    reach = float(stdtrit(freedom, 0.975)) * error
    return centre - reach, centre + reach


def _student(values: Sequence[float], weights: Sequence[float] | None) -> tuple[float, float, float]:
    """The mean, its standard error and the degrees of freedom.

    Unequal weights, which add up to 1, count as 1 / Σw² values (Kish's effective sample size).
    """
    weighted = list(zip(weights or [1 / len(values)] * len(values), values, strict=True))
    centre = sum(weight * value for weight, value in weighted)
    size = 1 / sum(weight**2 for weight, _ in weighted)
    variance = sum((weight * (value - centre)) ** 2 for weight, value in weighted) * size / (size - 1)
    return centre, math.sqrt(variance), size - 1


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's correction: the k-th smallest of n is multiplied by n - k + 1, and none falls below an earlier one."""
    corrected, floor = list(p_values), 0.0
    for rank, place in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        corrected[place] = floor = max(floor, min(1.0, (len(p_values) - rank) * p_values[place]))
    return corrected


def rank_correlation(pairs: Sequence[tuple[float, float]]) -> float | None:
    """Spearman's ρ, with ties at their mean rank. None for under three pairs or a constant side."""
    if len(pairs) < 3 or any(len(set(side)) < 2 for side in zip(*pairs)):
        return None
    from scipy.stats import spearmanr

    return float(spearmanr(*zip(*pairs)).statistic)


def macro_f1(confusion: Iterable[Sequence[int]]) -> float:
    """From `(true, predicted, count)` triples."""
    true, predicted, count = np.array(list(confusion), dtype=int).reshape(-1, 3).T
    mentions = np.bincount(np.concatenate([true, predicted]), np.tile(count, 2))
    return mean_f1(np.bincount(true, count * (true == predicted), len(mentions)), mentions)


def mean_f1(hits: Any, mentions: Any) -> float:
    """The mean F1 of the classes that occur or are predicted, from arrays or tensors with an entry a class.

    `hits` counts the right predictions, and `mentions` the labels plus the predictions.
    """
    return float((2 * hits / (mentions + (mentions == 0))).sum() / (mentions > 0).sum())
