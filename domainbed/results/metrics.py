"""What a model is judged by, and which class it should name in order to do well by that.

A *decision* is a weight for each class. The class whose probability times its weight is largest is named.
With two classes that is a threshold. Without a decision, the likeliest class is named.
"""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from domainbed.results.statistics import mean_f1

_LOG_ODDS = np.linspace(-8, 8, 161)  # thresholds, for two classes
_POWERS = np.linspace(0, 1.5, 16)  # of the inverse shares, for more
_AS_GOOD = 0.002
# These rank the examples and name no class, so each borrows the decision of its nearest kin.
_DECIDED_BY = {"auc": "balanced_accuracy", "average_precision": "macro_f1"}


def decided(probabilities: np.ndarray, decision: Any) -> np.ndarray:
    return (probabilities if decision is None else probabilities * np.asarray(decision)).argmax(1)


@dataclass(frozen=True)
class Answers:
    """A model's probabilities for labelled examples, each of which has a weight."""

    probabilities: np.ndarray
    labels: np.ndarray
    weights: np.ndarray

    def __getitem__(self, rows: np.ndarray) -> Self:
        return type(self)(self.probabilities[rows], self.labels[rows], self.weights[rows])

    def tally(self, predicted: np.ndarray) -> tuple[np.ndarray, ...]:
        """By class, the weight of the right predictions, of the labels, and of all predictions."""
        classes, right = self.probabilities.shape[1], self.weights * (predicted == self.labels)
        pairs = (self.labels, right), (self.labels, self.weights), (predicted, self.weights)
        return tuple(np.bincount(which, weights, classes) for which, weights in pairs)


@dataclass(frozen=True)
class Goal:
    metric: str  # a key of catalog.METRICS
    counts: np.ndarray  # of each class, in the sources
    recall: tuple[int, float] | None = None  # a class, and the share of it that must be found

    @property
    def sought(self) -> int:
        """The class whose recall is asked for, or else the rarest."""
        return self.recall[0] if self.recall else int(np.where(self.counts, self.counts, np.inf).argmin())

    def score(self, answers: Answers, predicted: np.ndarray) -> float:
        """Over the classes that occur. Every metric but accuracy needs two of them, and is NaN without."""
        hits, labels, predictions = answers.tally(predicted)
        (present,) = labels.nonzero()
        if self.metric == "accuracy":
            return float(hits.sum() / labels.sum())
        if len(present) < 2:
            return math.nan
        if self.metric == "balanced_accuracy":
            return float((hits[present] / labels[present]).mean())
        if self.metric == "macro_f1":
            return mean_f1(hits, labels + predictions)
        from sklearn.metrics import average_precision_score, roc_auc_score

        measure = roc_auc_score if self.metric == "auc" else average_precision_score
        scores = [
            measure(answers.labels == each, answers.probabilities[:, each], sample_weight=answers.weights)
            for each in ([self.sought] if len(self.counts) == 2 else present)
        ]
        return float(np.mean(scores))

    def decision(self, held_out: Answers | None) -> np.ndarray | None:
        """The best on these answers. With none to learn from, what would be best for true probabilities."""
        decision = self._best(held_out)
        if not (self.recall and held_out and (is_own := held_out.labels == self.sought).any()):
            return decision
        weights = np.ones(len(self.counts)) if decision is None else decision.copy()
        weights[self.sought] = self._weight_to_find(held_out[is_own], self.recall[1], weights)
        return weights

    def _best(self, held_out: Answers | None) -> np.ndarray | None:
        if self.metric == "accuracy":
            return None
        goal = Goal(_DECIDED_BY.get(self.metric, self.metric), self.counts)
        rarity = self.counts.max() / np.where(self.counts, self.counts, self.counts.max())
        if held_out is None or len(np.unique(held_out.labels)) < 2:
            return rarity if goal.metric == "balanced_accuracy" else np.sqrt(rarity)
        tried = np.exp(np.outer(_LOG_ODDS, [0, 1])) if len(rarity) == 2 else rarity ** _POWERS[:, None]
        scores = np.array([goal.score(held_out, decided(held_out.probabilities, each)) for each in tried])
        (best,) = (scores >= scores.max() - _AS_GOOD).nonzero()
        return tried[best[len(best) // 2]]  # the middle of a plateau is the safest place on it

    def _weight_to_find(self, own: Answers, share: float, others: np.ndarray) -> float:
        """The least weight with which that share of the sought class's own examples is named."""
        rivals = np.delete(own.probabilities * others, self.sought, axis=1).max(1)
        needed = rivals.clip(1e-30) / own.probabilities[:, self.sought].clip(1e-30).astype(float)
        order = needed.argsort()
        found = own.weights[order].cumsum() / own.weights.sum()
        return needed[order][found.searchsorted(share - 1e-9)] * (1 + 1e-5)
