"""The classical models' tensors, against scikit-learn's own predictions."""

import tracemalloc

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn import ensemble, linear_model

import domainbed
from domainbed.algorithms import GradientBoosting, LogisticRegression, SummaryTrees
from domainbed.algorithms._utils.summaries import outline, summary_statistics
from domainbed.guidance.pool import TensorPool
from domainbed.hparams_registry import default_hparams
from domainbed.model_files import read_model_file, restore_algorithm


def test_the_statistics_are_scipys():
    window = np.random.default_rng(0).gamma(2, size=(4, 101))
    window[1] += 9 * np.sin(2 * np.pi * 7 * np.arange(101) / 101)
    signals = np.vstack([window, np.sqrt((window[1:] ** 2).sum(0))])
    expected = np.concatenate([
        signals.mean(1), signals.std(1), np.percentile(signals, [0, 10, 25, 50, 75, 90, 100], axis=1).T.ravel(),
        stats.skew(signals, axis=1), stats.kurtosis(signals, axis=1, fisher=False), abs(np.diff(signals)).mean(1),
    ])  # fmt: skip
    (row,) = summary_statistics(torch.from_numpy(window[None]), torch.tensor([[1, 2, 3]])).numpy()
    ours, dominant, bands, correlations = np.split(row, [len(expected), len(expected) + 5, -3])
    assert ours == pytest.approx(expected, rel=1e-5)
    assert dominant[1] == 7
    assert bands.reshape(5, 6).sum(1) == pytest.approx([0.5] * 5)  # Parseval, of one side of the spectrum
    assert correlations == pytest.approx(np.corrcoef(window)[[1, 2, 3], [2, 3, 1]], rel=1e-5)
    assert summary_statistics(torch.ones(1, 2, 4), torch.empty(0)).isfinite().all()


def test_the_outline_is_the_mean_of_each_stretch():
    assert outline(torch.arange(64.0).view(1, 1, 64))[0].tolist() == list(range(-31, 32, 2))
    assert outline(torch.tensor([[[1.0, 2, 6]]])).tolist() == [[-2, -1, 3]]


def fitted(cls, x, y, classes, weights=None, **hparams):
    hparams = default_hparams(cls.__name__, "SimulatedWearable") | {"standardize": False, **hparams}
    model, pool = cls(x.shape[1:], classes, 1, hparams), TensorPool(x, y, torch.zeros_like(y))
    pool.weights = weights
    model.receive_source_splits(pool)
    model.update([(x, y)])
    return model


def rows(labels, count=300):
    random = torch.Generator().manual_seed(0)
    y = torch.tensor(labels)[torch.randint(len(labels), (count,), generator=random)]
    return 3 + torch.randn(count, 5, generator=random) + 0.5 * y[:, None] * torch.eye(5)[0], y


@pytest.mark.parametrize("labels", [[0, 1, 2, 3], [1, 3], [0, 2, 3]])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("cls", "hparams", "theirs"),
    [
        (LogisticRegression, {}, lambda seed: linear_model.LogisticRegression(max_iter=300)),
        (SummaryTrees, {"trees": 9}, lambda seed: ensemble.ExtraTreesClassifier(9, random_state=seed)),
        (
            SummaryTrees,
            {"trees": 9, "trees_leaf": 3},
            lambda seed: ensemble.ExtraTreesClassifier(9, min_samples_leaf=3, random_state=seed),
        ),
        (
            GradientBoosting,
            {"boosting_rounds": 9, "boosting_columns": 1.0},
            lambda seed: ensemble.HistGradientBoostingClassifier(
                max_iter=9, max_depth=4, l2_regularization=1
            ),
        ),
    ],
)
def test_they_predict_as_scikit_learn_does(cls, hparams, theirs, labels, weighted):
    x, y = rows(labels)
    weights = torch.tensor([0.5, 1.5]).repeat(150) if weighted else None
    torch.manual_seed(0)
    model = fitted(cls, x, y, 4, weights, **hparams)
    torch.manual_seed(0)
    seed = int((torch.randperm(300), torch.randint(2**31, ()))[1])
    new = x + 0.3 * x.flip(0) - 1
    scaled = [((each - x.mean(0)) / x.std(0, correction=0)).numpy() for each in (x, new)]
    expected = np.zeros((300, 4))
    expected[:, labels] = theirs(seed).fit(scaled[0], y, sample_weight=weights).predict_proba(scaled[1])
    np.testing.assert_allclose(model.predict(new).softmax(1), expected, atol=1e-3)


@pytest.mark.parametrize("cls", [LogisticRegression, GradientBoosting, SummaryTrees])
def test_sources_of_one_class_give_that_class(cls):
    x, y = rows([2], 20)
    assert fitted(cls, x, y, 4).predict(x).argmax(1).tolist() == [2] * 20


def test_the_trees_hold_no_count_of_every_class_at_every_node():
    x, y = rows(list(range(100)), 2000)
    fitted(SummaryTrees, x, y, 100, trees=1)  # for its imports
    tracemalloc.start()
    model = fitted(SummaryTrees, x, y, 100, trees=30)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert model.votes.shape[1] == 1 and peak < len(model.votes) * 100 * 8 / 4
    assert torch.equal(model.predict(x).argmax(1), y)


def test_trees_that_were_stored_with_one_vote_a_leaf_predict_as_they_did(tmp_path):
    flags = {"dataset": "SimulatedWearable", "algorithm": "SummaryTrees", "hparams": {"trees": 5}}
    run = domainbed.train(**flags, steps=1, selection_scores="off", device="cpu", output_dir=tmp_path)
    saved = read_model_file(run.path / "model.pkl")
    x = torch.randn(50, *saved["model_input_shape"])
    expected = restore_algorithm(saved).predict(x)
    del saved["model_dict"]["values"], saved["model_hparams"]["trees_leaf"]
    saved["model_dict"]["votes"] = saved["model_dict"]["votes"][:, 0]
    assert torch.equal(restore_algorithm(saved).predict(x), expected)
    assert run.records()[-1]["env0_all_acc"] > 0.5
