"""`fit` as a scikit-learn classifier."""

import copy
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags, check_array, column_or_1d
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_consistent_length, check_is_fitted, validate_data

from domainbed.datasets.store import StoreWriter, natural_order
from domainbed.deployment.model import Model
from domainbed.errors import DomainBedError, counted, warn
from domainbed.fitting.procedure import fit
from domainbed.fitting.task import Task
from domainbed.flags import parse_duration
from domainbed.formats.model_file import write_export
from domainbed.preparing.cells import MISSING_MARKS
from domainbed.preparing.checks import check_store
from domainbed.preparing.groups import deal_subjects
from domainbed.preparing.units import Magnitudes
from domainbed.results.metrics import decided
from domainbed.sweeping.definition import Settings
from domainbed.system.devices import pick_device

_NAME = "Examples"
_MOST_DOMAINS, _MERGED_DOMAINS = 8, 4
_MOST_CATEGORIES = 1000


class Classifier(ClassifierMixin, BaseEstimator):
    """Does what `domainbed fit` does, on arrays. The parameters are that command's flags.

    `X` is (example, column) for a table, (example, channel, time) for sensor windows, or (example, channel,
    height, width) for images. `channel_names` such as `acc_x` tell which channels can be turned together.
    A table may have gaps, and a DataFrame columns of text. After `fit` it has `classes_`, `expected_accuracy_`,
    `expected_score_`, which is by the metric, and `model_`, which is what `domainbed.load` returns.
    """

    __metadata_request__fit = {"groups": True}

    def __init__(
        self,
        budget: str | float | None = None,
        steps: int | None = None,
        recipes: Sequence[str] | None = None,
        skip_estimate: bool = False,
        channel_names: Sequence[str] | None = None,
        hparams: Mapping[str, Any] | None = None,
        device: str = "auto",
        workers: int | None = None,
        accept: Sequence[str] = (),
        metric: str | None = None,
        recall: float | str | None = None,
        class_weight: Mapping[Any, float] | str | None = None,
        seed: int = 0,
    ) -> None:
        self.budget, self.steps, self.recipes, self.skip_estimate = budget, steps, recipes, skip_estimate
        self.channel_names, self.hparams, self.device, self.workers = channel_names, hparams, device, workers
        self.accept, self.metric, self.recall, self.class_weight = accept, metric, recall, class_weight
        self.seed = seed

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def fit(self, X: Any, y: Any, groups: Any = None, sample_weight: Any = None) -> Self:
        """`groups` gives each example's subject or site. Without it there is no estimate and no calibration."""
        self._categories = _categories_of(X) if isinstance(X, pd.DataFrame) else {}
        X, y = self._numbers(X, reset=True), column_or_1d(y, warn=True)
        check_classification_targets(y)
        check_consistent_length(X, y, groups, sample_weight)
        if groups is not None and (missing := int(pd.isna(np.asarray(groups, object)).sum())):
            raise DomainBedError(
                f"groups is missing for {counted(missing, 'example')}: fill it in, or leave those examples out."
            )
        classes, labels = np.unique(y, return_inverse=True)
        if len(classes) < 2:
            raise ValueError("y holds only one class.")
        if (weights := self._weights(y, sample_weight)) is not None:
            kept = weights > 0
            X, labels, weights = X[kept], labels[kept], weights[kept]
            groups = None if groups is None else np.asarray(groups)[kept]
        with tempfile.TemporaryDirectory(prefix="domainbed-fit-") as folder:
            self._store(Path(folder, _NAME), X, classes.astype(str), labels, groups, weights)
            task = Task(
                data_dir=folder,
                dataset=_NAME,
                work_dir=Path(folder, "runs"),
                budget=parse_duration(self.budget, "budget"),
                steps=self.steps,
                seed=self.seed,
                candidate_names=[self.recipes] if isinstance(self.recipes, str) else self.recipes or (),
                skip_estimate=self.skip_estimate or groups is None,
                metric=self.metric,
                recall=self.recall,
                hparams=self.hparams or {},
                device=self.device,
                settings=Settings(workers=self.workers),
                command=f"domainbed.{self!r}.fit(X, y, groups)",
            )
            self._saved, description = fit(task)
        self.model_ = Model(self._saved, description, pick_device(self.device))
        self.classes_, self.expected_accuracy_ = classes, description["expected_accuracy"]
        found = description["estimate"]
        self.expected_score_ = found and found["score"]
        if found and not found["beats_baseline"]:
            warn(
                f"on new domains this model scores {found['score']:.1%}, and always answering "
                f"{found['baseline']['class']} scores {found['baseline']['score']:.1%}: do not rely on it."
            )
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        table = self.model_.predict(self._numbers(X), accept=self.accept)
        return table.iloc[:, -len(self.classes_) :].to_numpy()

    def predict(self, X: Any) -> np.ndarray:
        probabilities = self.predict_proba(X)
        return self.classes_[decided(probabilities, self.model_.decision)]

    def adapt(self, X: Any, y: Any = None) -> Self:
        """A copy that is fitted to the one subject or site of `X`. In `y`, None or -1 stands for no label."""
        check_is_fitted(self)
        X = self._numbers(X)
        if y is not None:
            names = dict(zip(self.classes_.tolist(), self.model_.class_names))
            y = [
                names.get(label, label if pd.isna(label) or label == -1 else str(label))
                for label in np.asarray(y, object).ravel()
            ]
        new = copy.copy(self)
        new.model_ = self.model_.adapt(X, y, accept=self.accept)
        new._saved, new.expected_accuracy_, new.expected_score_ = new.model_.saved, None, None
        return new

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file for `domainbed.load` and `domainbed predict`."""
        check_is_fitted(self)
        write_export(Path(path), self._saved, self.model_.description)

    def _numbers(self, X: Any, reset: bool = False) -> np.ndarray:
        """A column of text becomes one for each of its values. They are all 0 where it is missing or new."""
        validate_data(self, X, reset=reset, skip_check_array=True)
        if self._categories or isinstance(X, pd.DataFrame):
            table = pd.DataFrame(X)
            X = np.column_stack([
                _cells(column).to_numpy(object, na_value="")[:, None] == np.array(self._categories[place], object)
                if place in self._categories
                else pd.to_numeric(column if is_numeric_dtype(column) else _cells(column)).astype(float)
                for place, (_, column) in enumerate(table.items())
            ])  # fmt: skip
        gaps = "allow-nan" if np.ndim(X) == 2 else True
        return check_array(X, allow_nd=True, dtype=np.float32, ensure_all_finite=gaps, estimator=self)

    def _weights(self, y: np.ndarray, sample_weight: Any) -> np.ndarray | None:
        if self.class_weight is None and sample_weight is None:
            return None
        weights = compute_sample_weight(self.class_weight, y)
        weights *= 1 if sample_weight is None else column_or_1d(sample_weight, dtype=float)
        if not (np.isfinite(weights).all() and weights.min() >= 0 and weights.any()):
            raise DomainBedError(
                "class_weight and sample_weight must be finite, not negative, and not all 0."
            )
        return None if np.ptp(weights) == 0 else weights / weights[weights > 0].mean()

    def _store(
        self, folder: Path, X: np.ndarray, classes: np.ndarray, labels: np.ndarray, groups: Any, weights: Any
    ) -> None:
        X = X[:, :, 0] if X.ndim == 4 and X.shape[2] == 1 else X
        if not (kind := {2: "table", 3: "windows", 4: "arrays"}.get(X.ndim)):
            raise ValueError(f"X must have two, three or four axes, and has {X.ndim}.")
        names = self._channel_names(self.n_features_in_)
        preprocessing: dict[str, Any] = {
            "windows": {"window": X.shape[-1]},
            "table": {"missing": "keep"},
        }.get(kind, {})
        if columns := self._categories and (names or list(map(str, range(self.n_features_in_)))):
            preprocessing["categories"] = [columns[place] for place in self._categories]
            names = [
                name if value is None else f"{name}={value}"
                for place, name in enumerate(columns)
                for value in self._categories.get(place, [None])
            ]
        subjects, subject_of = np.unique(
            np.asarray(np.zeros(len(X), int) if groups is None else groups).astype(str), return_inverse=True
        )
        domains = {name: [name] for name in subjects.tolist()}
        if len(subjects) > _MOST_DOMAINS:  # each domain takes part in every step
            classes_of = {name: set(classes[labels[subject_of == at]]) for at, name in enumerate(domains)}
            domains = deal_subjects(
                {name: classes_of[name] for name in sorted(domains, key=natural_order)}, _MERGED_DOMAINS
            )
        inputs = X.transpose(0, 2, 1) if kind == "windows" else X
        if kind != "arrays":
            magnitudes = Magnitudes(names or [""] * X.shape[1])
            magnitudes.observe("", inputs, subject_of, labels)
            preprocessing["magnitudes"] = magnitudes.summary()
        preprocessing |= {} if weights is None else {"weighted": True}
        with StoreWriter(folder, kind) as writer:
            for domain, members in domains.items():
                own = np.isin(subjects, members)[subject_of]
                whose, counts = subjects[subject_of[own]].tolist(), () if weights is None else weights[own]
                writer.add(domain, inputs[own], classes[labels[own]], subjects=whose, weights=counts)
            store = writer.finish(None, classes.tolist(), names, preprocessing)
        check_store(store, accept=self.accept, flag="accept=[{!r}]")

    def _channel_names(self, count: int) -> list[str] | None:
        """A DataFrame's columns keep their own names, in whatever order `channel_names` lists them."""
        columns = list(getattr(self, "feature_names_in_", ()))
        if self.channel_names is None or (columns and sorted(columns) == sorted(self.channel_names)):
            return columns or None
        names = list(map(str, self.channel_names))
        if len(names) != count:
            raise DomainBedError(
                f"channel_names has {len(names)} names, and X has {count} channels on its second axis."
            )
        for name, column in zip(names, columns):
            if name != column and name in columns:
                raise DomainBedError(
                    f"channel_names would rename the column {column} to {name}, which is another of X's "
                    "columns: leave it out, and rename the DataFrame's columns instead."
                )
        return names


def _cells(column: pd.Series) -> pd.Series:
    text = column.astype("string").str.strip()
    return text.mask(text.isin(MISSING_MARKS))


def _categories_of(table: pd.DataFrame) -> dict[int, list[str]]:
    """The values of each column of text, by its place."""
    found = {}
    for place, (name, column) in enumerate(table.items()):
        if is_numeric_dtype(column):
            continue
        cells = _cells(column).dropna()
        words = cells[pd.to_numeric(cells, errors="coerce").isna()]
        if len(words) and 2 * len(words) < len(cells) and column.dtype != "category":
            raise DomainBedError(
                f"the column {name} holds {words.iloc[0]!r} among numbers: mend it, or give it the dtype category."
            )
        if len(words) or (len(cells) and column.dtype == "category"):
            found[place] = sorted(cells.unique(), key=natural_order)
            if len(found[place]) > min(_MOST_CATEGORIES, max(2, len(cells) / 2)):
                raise DomainBedError(f"the column {name} has too many values to be categories: leave it out.")
    return found
