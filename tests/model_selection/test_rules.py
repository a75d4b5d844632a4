import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from domainbed import model_selection as ms
from domainbed.lib.query import Q
from domainbed.model_selection.base import mean
from domainbed.results.statistics import standard_error
from tests.results.sweeps import record

IID, LOO, ORACLE = ms.IIDAccuracySelectionMethod, ms.LeaveOneOutSelectionMethod, ms.OracleSelectionMethod


def test_iid_averages_the_sources_out_splits_and_ignores_pairs():
    run = Q(
        [
            record(0, [(0.1, 1.0), (0.0, 0.5), (0.0, 0.25)]),
            record(1, [(0.2, 0.0), (0.0, 0.5), (0.0, 1.0)]),
            record(1, [(0.3, 0.0), (1.0, 1.0), (1.0, 1.0)], test_envs=[0, 1]),
        ]
    )
    assert IID.run_acc(run) == {"val_acc": 0.75, "test_acc": 0.2}
    assert IID.run_acc(Q(run[2:])) is None


def test_ties_go_to_the_earliest_step_and_the_higher_seed():
    records = [
        record(step, [(seed + step / 10, 0), (0, 0.5)], hparams_seed=seed)
        for seed in (1, 0)
        for step in (2, 1)
    ]
    assert [accuracies["test_acc"] for accuracies, _ in IID.hparams_accs(records)] == [1.1, 0.1]
    assert IID.sweep_acc(records) == 1.1
    assert IID.sweep_acc([]) is None


def test_oracle_reads_only_the_last_step():
    run = Q([record(9, [(0.3, 0.4), (0, 0)]), record(0, [(0.9, 0.9), (0, 0)])])
    assert ORACLE.run_acc(run) == {"val_acc": 0.4, "test_acc": 0.3}


def test_leave_one_out_needs_every_pair_and_one_test_record():
    def step(number, test, first, second):
        return [
            record(number, [(test, 0), (0, 0), (0, 0)]),
            record(number, [(0, 0), (first, 0), (0, 0)], test_envs=[0, 1]),
            record(number, [(0, 0), (0, 0), (second, 0)], test_envs=[2, 0]),
        ]

    complete, lacks_a_pair, doubled = step(0, 0.1, 0.25, 0.75), step(1, 0.2, 1, 1)[:2], step(2, 0.3, 1, 1) * 2
    assert LOO.run_acc(Q(complete + lacks_a_pair + doubled)) == {"val_acc": 0.5, "test_acc": 0.1}
    assert LOO.run_acc(Q(lacks_a_pair)) is None


@pytest.mark.parametrize(
    ("key", "record_key"),
    [
        ("mixup", "mixup_val_acc"),
        ("extrapolated", "extrapolated_val_acc"),
        ("adversarial", "adv_split_score"),
        ("mixup_adversarial", "hardest_mix_score"),
        ("mixup_adversarial", "mixup_adv_score"),
    ],
)
def test_new_methods_read_their_score_alone(key, record_key):
    method = ms.get_selection_method(key)
    scores = [{record_key: math.nan}, {record_key: 0.6}, {record_key: 0.4}, {}]
    run = Q(record(step, [(step / 10, step), (1, step)], extra=score) for step, score in enumerate(scores))
    assert method.run_acc(run) == {"val_acc": 0.6, "test_acc": 0.1}
    assert method.run_acc(Q(run[3:])) is None


def test_checkpoint_scores_read_sources_whatever_is_held_out():
    accuracies = [(0, 0.25), (0, 0.5), (0, 0.75)]
    assert IID.checkpoint_score(record(0, accuracies, test_envs=[])) == 0.5
    assert IID.checkpoint_score(record(0, accuracies, test_envs=[0, 1])) == 0.75
    assert IID.checkpoint_score(record(0, [(1, None)] * 3)) is None
    assert [method.KEY for method in ms.checkpoint_methods()][:4] == [
        "iid",
        "mixup",
        "adversarial",
        "mixup_adversarial",
    ]


@pytest.mark.parametrize("key", ["adversarial", "mixup_adversarial"])
def test_the_untrained_checkpoint_is_chosen_only_if_it_is_the_only_one(key):
    method = ms.get_selection_method(key)
    run = Q(
        record(step, [(step / 10, step), (1, step)], extra={method.RECORD_KEY: score})
        for step, score in enumerate([0.17, 0.0, 0.02])
    )
    assert [method.run_acc(Q(run[:count]))["test_acc"] for count in (1, 2, 3)] == [0.0, 0.1, 0.2]


def test_unknown_method_is_named_with_the_nearest():
    with pytest.raises(NotImplementedError, match="Did you mean mixup"):
        ms.get_selection_method("mixpu")


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.floats(0, 1), min_size=1, max_size=12))
def test_averages_equal_numpys_to_the_bit(values):
    assert mean(values) == np.mean(values)
    assert standard_error(values) == np.std(np.array(values) / np.sqrt(len(values)))
