"""The choice, the budget and the estimate, against answers worked by hand or by scikit-learn."""

import dataclasses
import json

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import domainbed
from domainbed.fitting.candidates import Plan, Speeds, Traits, candidates_for, choose, within
from domainbed.fitting.estimate import calibration_error, estimate, fit_temperature
from domainbed.results.metrics import Goal
from domainbed.runs.folder import RunFolder

MOTION = Traits("sensors", length=128, has_axes=True, classes=6, compares_domains=True)
CANDIDATES = candidates_for(MOTION, ())  # wearable, gentle, robust, guided and trees


@pytest.mark.parametrize(
    ("scores", "trees", "copies"),
    [
        ([0.80, 0.81, 0.70, 0.805], 0.9, {"gentle": 1, "guided": 1, "trees": 1}),
        ([0.80, 0.78, 0.70, 0.60], 0.9, {"wearable": 2, "trees": 1}),
        ([0.80, 0.80, 0.80, 0.80], 0.84, {"wearable": 1, "gentle": 1}),
        ([None, 0.50, 0.80, 0.60], 0.9, {"robust": 2, "trees": 1}),  # the first diverged
    ],
)
def test_the_choice(tmp_path, scores, trees, copies):
    runs = []
    for candidate, score, plain in zip(CANDIDATES, [*scores, 0.1], [0.9] * 4 + [trees]):
        (folder := tmp_path / candidate.name).mkdir()
        accuracies = {f"env0_{split}_acc": 1 - (score or 0) for split in ("in", "out")} | {
            "env1_out_acc": plain
        }
        record = {"args": {"test_envs": [0]}, "step": 1, "hardest_mix_score": score or 1, **accuracies}
        (folder / "results.jsonl").write_text(json.dumps(record) + "\n")
        if score is None:
            (folder / "diverged").touch()
        runs.append(RunFolder(folder))
    assert choose(CANDIDATES, runs, networks=2).copies == copies


def test_a_budget_shortens_the_runs_and_then_drops_the_race(capsys):
    whole = Plan(CANDIDATES, networks=2, steps=1500)
    steps = dict.fromkeys(["wearable", "gentle", "robust", "guided"], 0.1) | {"trees": 0}
    speeds = Speeds(steps, per_job=0, per_pass=0, at_once=2)
    # Five folds on two cores, each with four runs of 301 steps and two of 1,500.
    assert speeds.time_of(whole, 5) == pytest.approx(5 * (4 * 30.1 + 2 * 150) / 2)
    assert within(whole, speeds, 5, 2000) == whole
    for seconds, recipes in ((600, 5), (300, 2), (20, 2)):
        plan = within(whole, speeds, 5, seconds)
        assert len(plan.candidates) == recipes and 0.75 * seconds < speeds.time_of(plan, 5) < seconds
    assert not capsys.readouterr().err
    assert within(whole, speeds, 5, 5).steps == 50 and "takes about 12 s" in capsys.readouterr().err
    with pytest.raises(domainbed.DomainBedError, match=r"about 250 s more.* --skip_estimate"):
        within(whole, speeds, 100, 30)


def table(domains, labels):
    return pd.DataFrame(
        {"fold": domains, "domain": domains, "subject": domains, "label": labels, "weight": 1.0}
    )


def test_the_estimate_of_a_few_examples():
    held_out = table(list("aaaabb"), [0, 0, 0, 1, 1, 2]).assign(subject=list("ppqqrr"))
    predicted = [0, 1, 1, 1, 1, 2]
    found = estimate(
        held_out, 0.1 + 0.7 * np.eye(3)[predicted], ["sit", "walk", "run"], Goal("accuracy", np.ones(3))
    )
    assert (found["accuracy"], found["by_subject"]) == (pytest.approx(4 / 6), {"p": 0.5, "q": 0.5, "r": 1})
    assert found["macro_f1"] == pytest.approx(metrics.f1_score(held_out["label"], predicted, average="macro"))
    assert found["beats_baseline"] and found["may_be_chance"]  # 50% and 100%, against 50%
    assert found["by_class"]["sit"] == {"examples": 3, "precision": 1, "recall": pytest.approx(1 / 3)}
    assert found["by_class"]["walk"] == {"examples": 2, "precision": 0.5, "recall": 1}
    assert found["confusions"] == [{"true": "sit", "predicted": "walk", "share": 2 / 3}]
    # Four of six are right, so 0.8 : 0.1 : 0.1 should be 4 : 1 : 1, and 8^(1/T) = 4.
    assert found["temperature"] == pytest.approx(1.5, abs=1e-3)
    assert found["calibration_error"] == pytest.approx({"before": 0.8 - 4 / 6, "after": 0}, abs=1e-3)


def test_large_domains_weigh_alike_and_tiny_ones_by_their_size():
    sizes = {"large": 1000, "enough": 100, **dict.fromkeys("abcdefgh", 1)}
    domains = np.repeat(list(sizes), list(sizes.values()))
    labels = np.r_[np.arange(1000) % 5 == 0, np.arange(100) % 2, [1] * 8].astype(int)
    held_out = table(domains, labels)
    found = estimate(held_out, np.tile([0.4, 0.6], (1108, 1)), ["no", "yes"], Goal("accuracy", np.ones(2)))
    assert found["accuracy"] == pytest.approx((20 + 50 + 8) / 208)
    assert found["baseline"] == {"class": "no", "score": pytest.approx((80 + 50) / 208)}
    assert not found["beats_baseline"]


def test_calibration():
    random = np.random.default_rng(0)
    logits = random.normal(0, 2, (5000, 4))
    labels = (logits + random.gumbel(size=logits.shape)).argmax(1)  # drawn from their softmax
    assert fit_temperature(3 * logits, labels) == pytest.approx(3, rel=0.05)
    probabilities = np.array([[0.95, 0.05], [0.95, 0.05], [0.55, 0.45], [0.55, 0.45]])
    assert calibration_error(probabilities, np.array([0, 1, 0, 0])) == pytest.approx((0.45 + 0.45) / 2)


def test_a_threshold_is_not_scored_on_the_domain_that_chose_it():
    # Each site is parted perfectly by a threshold of its own, which at the other site names one class only.
    ill = np.array([0.01, 0.01, 0.01, 0.05, 0.6, 0.6, 0.6, 0.9])
    probabilities, goal = np.c_[1 - ill, ill], Goal("balanced_accuracy", np.array([6, 2]))
    held_out = table(list("aaaabbbb"), [0, 0, 0, 1] * 2)
    found = estimate(held_out, probabilities, ["well", "ill"], goal, logistic=probabilities[:, ::-1])
    assert found["scores_by_domain"] == {"a": 0.5, "b": 0.5} and not found["beats_baseline"]
    found = estimate(
        held_out, probabilities, ["well", "ill"], Goal("auc", goal.counts), probabilities[:, ::-1]
    )
    assert (found["score"], found["baseline"]["score"], found["logistic_regression"]) == (1, 0.5, 0)


def test_domains_of_one_class_are_scored_together():
    ill = np.array([0.1, 0.2, 0.3, 0.6, 0.5, 0.9])
    held_out = table(list("aabbcc"), [0, 0, 0, 0, 1, 1])
    found = estimate(held_out, np.c_[1 - ill, ill], ["well", "ill"], Goal("auc", np.array([4, 2])))
    assert found["score"] == pytest.approx(7 / 8) and found["interval"] is None


@pytest.mark.parametrize(
    ("changes", "names"),
    [
        ({}, "wearable gentle robust guided trees"),
        (
            {"has_axes": False, "compares_domains": False},
            "wearable gentle robust spectrogram spectrum logistic trees",
        ),
        ({"has_axes": False, "length": 8000}, "spectrogram spectrum"),
        ({"family": "tables"}, "mlp mixed linear guided logistic boosting trees"),
        ({"family": "tables", "classes": 100}, "mlp mixed linear guided logistic trees"),
    ],
)
def test_each_kind_of_data_brings_its_candidates(changes, names):
    data = dataclasses.replace(MOTION, **changes)
    assert [each.name for each in candidates_for(data, ())] == names.split()
    assert [each.name for each in candidates_for(data, ["guided"])] == ["guided"]
