"""Logistic regression, extra trees and gradient boosting, on a table's columns or a window's summary.

scikit-learn fits them. They are kept as tensors, so that a model's file holds no code and has an ONNX form.
"""

import warnings
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from domainbed.algorithms._utils.summaries import outline, summary_statistics
from domainbed.algorithms.base import Algorithm, Metrics, Minibatches, Unlabeled
from domainbed.errors import DomainBedError
from domainbed.guidance.pool import Pool, SourceAccess
from domainbed.hparams import HParam, HParams, choice, log_uniform
from domainbed.networks.base import Standardize, input_kind

_BATCH_VALUES = 2**18
_UNSEEN = -1e4  # the logit of a class that has no training example
_MOST_DEPTH = 64
_LEAST_SHARE = 1e-4  # of the votes, so that logits are finite
_MOST_VOTES = 4  # classes that a leaf keeps
_MOST_COUNTS = 10**7  # rows times classes, in one tree: scikit-learn counts every class at every node


class Examples(NamedTuple):
    rows: np.ndarray
    labels: np.ndarray
    weights: np.ndarray | None


class Classical(Algorithm, register=False):
    """Fitted to all the sources in the first step; later steps do nothing."""

    sensors: Tensor  # (sensor, axis): channels
    scaling: Tensor  # each feature's mean and deviation

    def __init__(
        self, input_shape: Sequence[int], num_classes: int, num_domains: int, hparams: HParams
    ) -> None:
        super().__init__(input_shape, num_classes, num_domains, hparams)
        if input_kind(input_shape) not in ("windows", "vectors") or input_shape[-1] < 2 <= len(input_shape):
            raise DomainBedError(
                f"{type(self).__name__} takes the rows of a table, or sensor windows of two rows or more."
            )
        self._num_classes, self._sources = num_classes, SourceAccess()
        self.standardize = Standardize(input_shape[0])  # not applied: `predict` compares new data with it
        self._reserve("sensors", "scaling")

    def receive_source_splits(self, sources: Pool) -> None:
        self._sources.offered = sources

    def update(self, minibatches: Minibatches, unlabeled: Unlabeled = None) -> Metrics:
        if not len(self.scaling):
            from threadpoolctl import threadpool_limits

            self._sources.observe(minibatches)
            device, examples = self.scaling.device, self._examples(self._sources.pool())
            with threadpool_limits(torch.get_num_threads()):
                fitted = self._fit(examples, np.random.RandomState(int(torch.randint(2**31, ()))))
            for name, values in fitted.items():
                setattr(self, name, torch.from_numpy(values))
            self.to(device)
        return {}

    def predict(self, x: Tensor) -> Tensor:
        return self._logits(self._scaled(self._rows(x)))

    def _fit(self, examples: Examples, random: np.random.RandomState) -> dict[str, np.ndarray]:
        """The values of the reserved buffers."""
        raise NotImplementedError

    def _logits(self, rows: Tensor) -> Tensor:
        raise NotImplementedError

    def _reserve(self, *names: str) -> None:
        for name in names:
            self.register_buffer(name, torch.empty(0))

    def _rows(self, x: Tensor) -> Tensor:
        return x.float() if x.dim() == 2 else self._summary(x.flatten(2).float().contiguous())

    def _summary(self, windows: Tensor) -> Tensor:
        if windows.is_mps:  # which has no float64
            return summary_statistics(windows.cpu(), self.sensors.cpu()).to(windows.device)
        return summary_statistics(windows, self.sensors)

    def _scaled(self, rows: Tensor) -> Tensor:
        """Trees need it too: scikit-learn takes a range under 1e-7 for a constant, and EMG is in volts."""
        return (rows - self.scaling[0]) / self.scaling[1]

    def _examples(self, pool: Pool) -> Examples:
        sensors = [sensor for unit in getattr(pool, "body_units", ()) for sensor in unit]
        self.sensors = torch.tensor(sensors, device=self.sensors.device)
        chosen = torch.randperm(len(pool.labels))[: self._most_examples()].sort().values
        first = pool.inputs(chosen[:1])
        batches = chosen.split(max(1, _BATCH_VALUES // first.numel()))
        rows = torch.cat([self._rows(pool.inputs(some)) for some in batches])
        if first.dim() == 2 and self.hparams.get("standardize"):  # whose deviations pass over filled gaps
            mean, deviation = self.standardize.mean, self.standardize.std
        else:
            deviation, mean = torch.std_mean(rows, dim=0, correction=0)
        self.scaling = torch.stack([mean, torch.where(deviation > 0, deviation, 1)])
        weights = getattr(pool, "weights", None)
        return Examples(
            self._scaled(rows).cpu().numpy(),
            pool.labels[chosen].numpy(),
            None if weights is None else (weights[chosen] / weights[chosen].mean()).numpy(),
        )

    def _most_examples(self) -> int | None:
        return None

    def _logit_classes(self, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The classes for which scikit-learn gives a logit, which of two is the second; and the others' logits."""
        seen, logits = np.unique(labels), np.full(self._num_classes, _UNSEEN, np.float32)
        logits[seen] = 0
        return seen[1:] if len(seen) <= 2 else seen, logits


class LogisticRegression(Classical):
    """Multinomial, on standardised columns. Of a window it takes the summary statistics and the outline."""

    HPARAMS = {"logistic_c": HParam(1.0, log_uniform(-3, 2), above=0)}

    coefficients: Tensor  # (feature, class)
    intercepts: Tensor

    def __init__(
        self, input_shape: Sequence[int], num_classes: int, num_domains: int, hparams: HParams
    ) -> None:
        super().__init__(input_shape, num_classes, num_domains, hparams)
        self._reserve("coefficients", "intercepts")

    def _summary(self, windows: Tensor) -> Tensor:
        return torch.cat([super()._summary(windows), outline(windows)], 1)

    def _fit(self, examples: Examples, random: np.random.RandomState) -> dict[str, np.ndarray]:
        from sklearn import exceptions, linear_model

        classes, intercepts = self._logit_classes(examples.labels)
        coefficients = np.zeros((examples.rows.shape[1], self._num_classes), np.float32)
        if len(classes):
            # The solver's last iterations on nearly separable classes change no prediction.
            with warnings.catch_warnings(action="ignore", category=exceptions.ConvergenceWarning):
                model = linear_model.LogisticRegression(C=self.hparams["logistic_c"], max_iter=300)
                model.fit(*examples)
            coefficients[:, classes], intercepts[classes] = model.coef_.T, model.intercept_
        return {"coefficients": coefficients, "intercepts": intercepts}

    def _logits(self, rows: Tensor) -> Tensor:
        return rows @ self.coefficients + self.intercepts


class _Tree(NamedTuple):
    """By node. A leaf is its own child on both sides, and adds its `values` to the classes in its `votes`."""

    features: np.ndarray
    thresholds: np.ndarray
    branches: np.ndarray  # (node, side)
    votes: np.ndarray  # (node, vote)
    values: np.ndarray


class Forest(Classical, register=False):
    """Its buffers are those of `_Tree`, through all trees."""

    roots: Tensor
    features: Tensor
    thresholds: Tensor
    branches: Tensor
    votes: Tensor
    values: Tensor

    def __init__(
        self, input_shape: Sequence[int], num_classes: int, num_domains: int, hparams: HParams
    ) -> None:
        super().__init__(input_shape, num_classes, num_domains, hparams)
        self._reserve("roots", *_Tree._fields)

    def update(self, minibatches: Minibatches, unlabeled: Unlabeled = None) -> Metrics:
        return super().update(minibatches) | {"nodes": float(len(self.votes))}

    def _totals(self, rows: Tensor, depth: int) -> Tensor:
        """(row, class): the sum of the leaves that each row reaches."""
        count, width = rows.shape
        nodes = self.roots.expand(count, -1).flatten()
        starts = (
            (width * torch.arange(count, device=rows.device))[:, None].expand(-1, len(self.roots)).flatten()
        )
        cells, sides = rows.flatten(), self.branches.flatten()

        def onward(here: Tensor, starts: Tensor) -> Tensor:
            value = cells.index_select(0, starts + self.features.index_select(0, here))
            return sides.index_select(0, 2 * here + (value > self.thresholds.index_select(0, here)).int())

        if torch.compiler.is_compiling():  # a graph cannot drop the rows that have arrived
            for _ in range(depth):
                nodes = onward(nodes, starts)
        else:
            nodes, moving = nodes.clone(), torch.arange(len(nodes), device=rows.device)
            for _ in range(0, depth, 4):
                here, own = nodes[moving], starts[moving]
                for _ in range(4):  # dropping rows costs more than a step
                    before, here = here, onward(here, own)
                nodes[moving] = here
                if not len(moving := moving[here != before]):
                    break
        votes, values = (each.index_select(0, nodes).view(count, -1) for each in (self.votes, self.values))
        return rows.new_zeros(count, self._num_classes).scatter_add(1, votes.long(), values)


def _joined(trees: Iterable[_Tree]) -> dict[str, np.ndarray]:
    parts = dict(zip(_Tree._fields, zip(*trees)))
    sizes = np.array([len(each) for each in parts["features"]])
    roots = sizes.cumsum() - sizes
    whole = {name: np.concatenate(arrays) for name, arrays in parts.items()}
    whole["branches"] += roots.repeat(sizes)[:, None]
    used = whole["values"].any(0) | (np.arange(whole["values"].shape[1]) == 0)
    whole |= {"roots": roots, "votes": whole["votes"][:, used], "values": whole["values"][:, used]}
    return {
        name: np.ascontiguousarray(values, np.float32 if values.dtype.kind == "f" else np.int32)
        for name, values in whole.items()
    }


def _tree(
    features: np.ndarray, exact: np.ndarray, children: np.ndarray, votes: np.ndarray, values: np.ndarray
) -> _Tree:
    """`children` is (side, node), and has no node above the root for a leaf."""
    is_leaf, thresholds = children[0] <= 0, exact.astype(np.float32)
    # Rounded down, a threshold parts float32 values exactly as it did.
    thresholds = np.where(thresholds > exact, np.nextafter(thresholds, np.float32(-np.inf)), thresholds)
    branches = np.where(is_leaf, np.arange(len(is_leaf)), children).T
    return _Tree(
        features.clip(min=0).astype(np.int32),
        thresholds,
        branches.astype(np.int32),
        votes.astype(np.int32),
        (values * is_leaf[:, None]).astype(np.float32),
    )


class SummaryTrees(Forest):
    """Extremely randomised trees (Geurts et al., 2006)."""

    HPARAMS = {
        "trees": HParam(100, at_least=1, at_most=10_000),
        "trees_examples": HParam(50_000, at_least=2),
        "trees_leaf": HParam(1, at_least=1),
    }

    def _most_examples(self) -> int | None:
        return self.hparams["trees_examples"]

    def _fit(self, examples: Examples, random: np.random.RandomState) -> dict[str, np.ndarray]:
        return _joined(self._grown(examples, random) for _ in range(self.hparams["trees"]))

    def _grown(self, examples: Examples, random: np.random.RandomState) -> _Tree:
        """One at a time, so that only one tree's counts of all classes are ever in memory."""
        from sklearn.tree import ExtraTreeClassifier

        rows, labels, weights = examples
        if len(rows) > (most := max(2, _MOST_COUNTS // self._num_classes)):
            own = random.permutation(len(rows))[:most]
            rows, labels, weights = rows[own], labels[own], None if weights is None else weights[own]
        model = ExtraTreeClassifier(
            max_depth=_MOST_DEPTH,
            min_samples_leaf=self.hparams["trees_leaf"],
            random_state=random.randint(2**31 - 1),
        )
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # of classes with few examples
            tree = model.fit(rows, labels, weights, check_input=False).tree_
        shares, places = torch.from_numpy(tree.value[:, 0]).topk(min(_MOST_VOTES, len(model.classes_)))
        votes, values = np.zeros((2, tree.node_count, _MOST_VOTES))
        votes[:, : places.shape[1]] = model.classes_[places]
        values[:, : places.shape[1]] = shares / shares.sum(1, keepdim=True)
        children = np.stack([tree.children_left, tree.children_right])
        return _tree(tree.feature, tree.threshold, children, votes, values)

    def _logits(self, rows: Tensor) -> Tensor:
        return (self._totals(rows, _MOST_DEPTH) / len(self.roots)).clamp(min=_LEAST_SHARE).log()


class GradientBoosting(Forest):
    """scikit-learn's histogram boosting. Each round adds a shallow tree for each class, or one for two classes."""

    HPARAMS = {
        "boosting_rounds": HParam(100, at_least=1, at_most=10_000),
        "boosting_rate": HParam(0.1, log_uniform(-1.5, -0.5), above=0),
        "boosting_depth": HParam(4, choice(2, 3, 4, 6), at_least=1, at_most=_MOST_DEPTH),
        "boosting_columns": HParam(0.3, choice(0.1, 0.3, 1.0), above=0, at_most=1),
    }

    def _fit(self, examples: Examples, random: np.random.RandomState) -> dict[str, np.ndarray]:
        from sklearn.ensemble import HistGradientBoostingClassifier

        classes, start = self._logit_classes(examples.labels)
        trees = []
        if len(classes):
            model = HistGradientBoostingClassifier(
                max_iter=self.hparams["boosting_rounds"],
                learning_rate=self.hparams["boosting_rate"],
                max_depth=self.hparams["boosting_depth"],
                max_features=float(self.hparams["boosting_columns"]),
                l2_regularization=1.0,  # without it a rare class's leaves grow without bound
                early_stopping=False,
                random_state=random,
            ).fit(*examples)
            # scikit-learn has no public way to these trees.
            start[classes] = model._baseline_prediction[0]
            trees = [
                _boosted(each.nodes, label) for own in model._predictors for each, label in zip(own, classes)
            ]
        leaf, no_children = np.zeros(1), np.zeros((2, 1))
        starts = [
            _tree(leaf, leaf, no_children, np.array([[label]]), np.array([[logit]]))
            for label, logit in enumerate(start)
        ]
        return _joined([*starts, *trees])

    def _logits(self, rows: Tensor) -> Tensor:
        return self._totals(rows, self.hparams["boosting_depth"])


def _boosted(nodes: Any, label: int) -> _Tree:
    children, votes = np.stack([nodes["left"], nodes["right"]]), np.full((len(nodes), 1), label)
    return _tree(nodes["feature_idx"], nodes["num_threshold"], children, votes, nodes["value"][:, None])
