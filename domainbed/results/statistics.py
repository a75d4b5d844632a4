"""Statistics of results, as pure functions of numbers."""

import functools
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from domainbed.model_selection.averages import mean, standard_error
from domainbed.results.tables import Trials, trial_means


def interval(values: Sequence[float]) -> tuple[float, float] | None:
    """Student's 95% interval for the mean of independent values. One value has none."""
    if (n := len(values)) < 2:
        return None
    reach = _t_quantile(n - 1) * standard_error(values) * math.sqrt(n / (n - 1))
    return mean(values) - reach, mean(values) + reach


def paired_differences(cells: Sequence[Trials], baseline: Sequence[Trials]) -> Mapping[int, float]:
    """Each trial's mean difference, over the cells in which both sides have that trial.

    Trials are the independent unit: within one, all environments share splits and hyperparameter draws.
    """
    pairs = zip(cells, baseline, strict=True)
    return trial_means([{t: ours[t] - theirs[t] for t in ours if t in theirs} for ours, theirs in pairs])


def rank_correlation(pairs: Sequence[tuple[float, float]]) -> float | None:
    """Spearman's ρ, with ties at their mean rank. None for under three pairs or a constant side."""
    if len(pairs) < 3 or any(len(set(side)) < 2 for side in zip(*pairs)):
        return None
    from scipy.stats import spearmanr

    return float(spearmanr(*zip(*pairs)).statistic)


def macro_f1(confusion: Iterable[Sequence[int]]) -> float:
    """The mean F1 of the classes that occur or are predicted, from `(true, predicted, count)` triples."""
    correct: Counter[int] = Counter()
    mentions: Counter[int] = Counter()
    for true, predicted, count in confusion:
        mentions[true] += count
        mentions[predicted] += count
        correct[true] += count * (true == predicted)
    return mean([2 * correct[label] / count for label, count in mentions.items() if count])


@functools.cache
def _t_quantile(degrees_of_freedom: int) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(degrees_of_freedom, 0.975))
