"""What the predictions on held-out domains say of a new one: scores, confusions, calibration and the decision."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax

from domainbed.results.metrics import Answers, Goal, decided
from domainbed.results.statistics import Estimate, mean_f1

_TEMPERATURES = (0.2, 20)  # with no mistake to learn from, the best would be 0
_FULL_WEIGHT = 100  # examples. A smaller domain's score is too rough to count as much as the others'
_BINS = 10
_MOST_CONFUSIONS = 5


def estimate(
    held_out: pd.DataFrame,
    probabilities: np.ndarray,
    classes: Sequence[str],
    goal: Goal,
    logistic: np.ndarray | None = None,
) -> dict[str, Any]:
    """`held_out` has each example's `fold`, `domain`, `subject`, `label` and `weight`. The result is plain JSON.

    `logistic` holds the probabilities of a logistic regression that was trained in the same folds.
    """
    domains = _Domains(held_out)
    answers = domains.answers(probabilities)
    temperature, calibrated = _calibrated(answers)
    predicted = domains.predicted(calibrated, goal)
    score, accuracy = (
        domains.score(calibrated, predicted, each) for each in (goal, Goal("accuracy", goal.counts))
    )
    commonest = int(np.bincount(answers.labels, answers.weights).argmax())
    guesses = replace(answers, probabilities=np.ones_like(probabilities)), np.full(len(held_out), commonest)
    guessing = domains.score(*guesses, goal).mean
    regression = None
    if logistic is not None:
        theirs = _calibrated(domains.answers(logistic))[1]
        regression = domains.score(theirs, domains.predicted(theirs, goal), goal).mean

    table = held_out.assign(predicted=predicted, correct=predicted == answers.labels)
    by_subject = table.groupby("subject", sort=False)["correct"].mean()
    counts = table.groupby(["label", "predicted"]).size()
    mistakes = counts[[true != named for true, named in counts.index]].nlargest(_MOST_CONFUSIONS)
    hits, labels, predictions = replace(answers, weights=np.ones(len(table))).tally(predicted)
    decision = goal.decision(calibrated)
    return {
        "metric": goal.metric,
        "score": score.mean,
        "interval": np.clip(score.interval, 0, 1).tolist() if score.interval and not score.is_tie else None,
        "accuracy": accuracy.mean,
        "baseline": {"class": classes[commonest], "score": guessing},
        "beats_baseline": bool(score.mean > guessing + 1e-9),
        "may_be_chance": bool(score.interval and score.interval[0] <= guessing),
        "logistic_regression": regression,
        "decision": None if decision is None else decision.tolist(),
        "macro_f1": mean_f1(hits, labels + predictions),
        "by_class": {
            name: {
                "examples": int(labels[at]),
                "precision": hits[at] / predictions[at] if predictions[at] else None,
                "recall": hits[at] / labels[at] if labels[at] else None,
            }
            for at, name in enumerate(classes)
        },
        "by_domain": dict(accuracy.values),
        "scores_by_domain": dict(score.values),
        "by_subject": by_subject.to_dict(),
        "subject_deviation": float(by_subject.std()),
        "confusions": [
            {"true": classes[true], "predicted": classes[named], "share": float(count / counts[true].sum())}
            for (true, named), count in mistakes.items()
        ],
        "examples": len(table),
        "temperature": temperature,
        "calibration_error": {
            name: calibration_error(each.probabilities, each.labels)
            for name, each in (("before", answers), ("after", calibrated))
        },
    }


class _Domains:
    """The held-out examples. Each domain counts the same, unless it is small or its examples are weighted."""

    def __init__(self, held_out: pd.DataFrame) -> None:
        self._rows = held_out.groupby("domain", sort=False).indices
        self._folds, self._labels = held_out["fold"].to_numpy(), held_out["label"].to_numpy()
        sizes = held_out.groupby("domain")["label"].transform("size")
        self._weights = (held_out["weight"] * sizes.clip(upper=_FULL_WEIGHT) / sizes).to_numpy(float)

    def answers(self, probabilities: np.ndarray) -> Answers:
        return Answers(probabilities, self._labels, self._weights)

    def predicted(self, answers: Answers, goal: Goal) -> np.ndarray:
        """Each fold is decided by the others' answers, since a threshold flatters the examples that chose it."""
        predicted = np.empty(len(self._labels), int)
        for fold in np.unique(self._folds):
            own = self._folds == fold
            predicted[own] = decided(answers.probabilities[own], goal.decision(answers[~own]))
        return predicted

    def score(self, answers: Answers, predicted: np.ndarray, goal: Goal) -> Estimate:
        """The mean over the domains that have one. If most lack it, having a single class, one score of all."""
        scores = {name: goal.score(answers[rows], predicted[rows]) for name, rows in self._rows.items()}
        scores = {str(name): score for name, score in scores.items() if not np.isnan(score)}
        if 2 * len(scores) <= len(self._rows):
            return Estimate(goal.score(answers, predicted), {})
        weights = np.array([self._weights[self._rows[name]].sum() for name in scores])
        weights /= weights.sum()
        return Estimate(float(weights @ list(scores.values())), scores, weights.tolist())


def _calibrated(answers: Answers) -> tuple[float, Answers]:
    logits = np.log(answers.probabilities.clip(min=1e-30), dtype=float)
    temperature = fit_temperature(logits, answers.labels, answers.weights)
    return temperature, replace(answers, probabilities=softmax(logits / temperature, axis=1))


def fit_temperature(logits: np.ndarray, labels: np.ndarray, weights: np.ndarray | None = None) -> float:
    """The number to divide the logits by that makes the labels likeliest (Guo et al., 2017)."""

    def loss(log_temperature: float) -> float:
        likelihoods = log_softmax(logits / np.exp(log_temperature), axis=1)[np.arange(len(labels)), labels]
        return -np.average(likelihoods, weights=weights)

    return float(np.exp(minimize_scalar(loss, bounds=np.log(_TEMPERATURES), method="bounded").x))


def calibration_error(probabilities: np.ndarray, labels: np.ndarray) -> float:
    """The mean gap between confidence and accuracy, over ten bands of confidence."""
    confidence = probabilities.max(1)
    bands = (confidence * _BINS).astype(int).clip(max=_BINS - 1)
    gaps = np.bincount(bands, confidence - (probabilities.argmax(1) == labels))
    return float(np.abs(gaps).sum() / len(labels))
