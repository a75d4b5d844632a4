"""Scores against scikit-learn's, and decisions against brute force."""

import numpy as np
import pytest
from scipy.special import softmax
from sklearn import metrics

from domainbed.results.metrics import Answers, Goal, decided


def answers(shares, count=4000):
    """Labels that are drawn from the probabilities, which are therefore true."""
    random = np.random.default_rng(0)
    logits = np.log(shares) + random.normal(size=(count, len(shares)))
    labels = (logits + random.gumbel(size=logits.shape)).argmax(1)
    return Answers(softmax(logits, axis=1), labels, random.uniform(0.001, 0.002, count)), np.bincount(labels)


@pytest.mark.parametrize("shares", [[0.9, 0.1], [0.1, 0.9], [0.7, 0.25, 0.05]])
def test_the_scores_are_scikit_learns(shares):
    given, counts = answers(shares)
    y, p, weights = given.labels, given.probabilities, {"sample_weight": given.weights}
    sought = [np.argmin(shares)] if len(shares) == 2 else slice(None)
    marked = np.eye(len(shares))[y][:, sought], p[:, sought]
    expected = {
        "accuracy": metrics.accuracy_score(y, p.argmax(1), **weights),
        "balanced_accuracy": metrics.balanced_accuracy_score(y, p.argmax(1), **weights),
        "macro_f1": metrics.f1_score(y, p.argmax(1), average="macro", **weights),
        "auc": metrics.roc_auc_score(*marked, **weights),
        "average_precision": metrics.average_precision_score(*marked, **weights),
    }
    assert {name: Goal(name, counts).score(given, p.argmax(1)) for name in expected} == pytest.approx(
        expected
    )


@pytest.mark.parametrize("metric", ["balanced_accuracy", "macro_f1"])
def test_the_threshold_is_as_good_as_any(metric):
    given, counts = answers([0.97, 0.03])
    goal, ill = Goal(metric, counts), given.probabilities[:, 1]
    best = max(goal.score(given, (ill >= each).astype(int)) for each in ill[::4])
    assert goal.score(given, decided(given.probabilities, goal.decision(given))) > best - 0.01
    assert goal.score(given, decided(given.probabilities, None)) < best - 0.03


def test_several_uneven_classes_are_weighed_by_about_their_rarity():
    given, counts = answers([0.85, 0.12, 0.03], 20_000)
    goal = Goal("balanced_accuracy", counts)
    assert goal.decision(None) == pytest.approx(counts[0] / counts)  # Bayes' rule
    assert np.log(goal.decision(given)) == pytest.approx(np.log(counts[0] / counts), rel=0.25)
    assert Goal("accuracy", counts).decision(given) is None


@pytest.mark.parametrize(("shares", "sought"), [([0.9, 0.1], 1), ([0.9, 0.1], 0), ([0.7, 0.1, 0.2], 1)])
@pytest.mark.parametrize("recall", [0.3, 0.9, 1])
def test_a_recall_is_reached_and_hardly_passed(shares, sought, recall):
    given, counts = answers(shares)
    decision, own = Goal("accuracy", counts, (sought, recall)).decision(given), given[given.labels == sought]
    found = np.average(decided(own.probabilities, decision) == sought, weights=own.weights)
    assert recall - 1e-9 <= found < recall + 0.005


def test_a_recall_leaves_the_other_classes_their_weights():
    given, counts = answers([0.85, 0.1, 0.05])
    plain, asked = (Goal("balanced_accuracy", counts, each).decision(given) for each in (None, (1, 0.8)))
    assert asked[2] == plain[2] > 5 * asked[0] and asked[1] != plain[1]
