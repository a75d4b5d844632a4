"""What `fit` is asked to do, and what follows from that and the data: the goal, the candidates and the folds."""

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from domainbed import datasets
from domainbed.catalog import METRICS
from domainbed.datasets.store import Store, is_store
from domainbed.errors import DomainBedError
from domainbed.fitting.candidates import (
    FAMILIES,
    LOGISTIC,
    Candidate,
    Traits,
    candidates_for,
)
from domainbed.flags import check_fields, flag, whole
from domainbed.hparams.resolving import dataset_traits
from domainbed.hparams_registry import default_hparams
from domainbed.plugins import load_plugins
from domainbed.preparing.names import find_name, listing
from domainbed.results.metrics import Goal
from domainbed.runs.config import TrainConfig, check_test_envs
from domainbed.sweeping.definition import Settings
from domainbed.system.randomness import separate_streams
from domainbed.training.data import Data, body_units, load_data

Fold = tuple[int, ...]  # the environments that its runs hold out

_MOST_FOLDS = 4
_LEAST_TO_COMPARE = 16  # examples of each domain in a step
_UNEVEN = 5  # the commonest class's size over the rarest's


@dataclass(frozen=True, kw_only=True)
class Task:
    """What `fit` was asked to do, checked against the data before any training. The fields are its flags."""

    data_dir: str | None
    dataset: str
    work_dir: Path
    test_envs: Sequence[int] = ()
    budget: float | None = None  # seconds
    steps: int | None = None
    seed: int = flag(0, "seeds the splits, first weights and batches", **whole(0, 2**31))
    candidate_names: Sequence[str] = ()
    skip_estimate: bool = False
    metric: str | None = None
    recall: str | float | None = None  # SHARE, or CLASS=SHARE
    hparams: Mapping[str, Any] = field(default_factory=dict)
    device: str = "auto"
    plugins: Sequence[str] = ()
    settings: Settings = field(default_factory=Settings)
    command: str = "domainbed fit"

    def __post_init__(self) -> None:
        TrainConfig(data_dir=self.data_dir, steps=self.steps, test_envs=self.test_envs, device=self.device)
        check_fields(self)
        load_plugins(self.plugins)
        if not self.environments:
            raise DomainBedError(f"{self.dataset} must name its domains in ENVIRONMENTS.")
        check_test_envs(self.test_envs, self.dataset, self.environments)
        if self.settings.command_launcher == "dummy" or self.settings.detach:
            raise DomainBedError(
                "fit chooses its later jobs by the earlier ones, so its launcher must run them."
            )
        if self.metric not in (None, *METRICS):
            raise DomainBedError(f"--metric must be one of {', '.join(METRICS)}, not {self.metric}.")
        _ = self.data_identity, self.candidates, self.goal  # the last two refuse an unknown name

    @functools.cached_property
    def dataset_class(self) -> Any:
        return datasets.find_dataset(self.dataset, self.data_dir)

    @functools.cached_property
    def data_identity(self) -> str:
        """Of the data as it was when `fit` began. Runs of other data are never reused."""
        return self._identity_now()

    def check_data_unchanged(self) -> None:
        if self._identity_now() != self.data_identity:
            raise DomainBedError(
                f"{self.dataset} changed while fit was running, so no model is written: repeat the command."
            )

    def _dataset_hparams(self) -> dict[str, Any]:
        return {**default_hparams("ERM", self.dataset), **self.hparams}

    def _identity_now(self) -> str:
        with separate_streams(0):
            dataset = self.dataset_class(self.data_dir, list(self.test_envs), self._dataset_hparams())
        names = ("data_fingerprint", "class_names", "channel_names", "input_shape", "num_classes")
        facts = {name: getattr(dataset, name, None) for name in names}
        if labels := (getattr(dataset, "preprocessing", None) or {}).get("class_labels"):
            facts["class_names"] = labels  # the data's own, whatever we call them
        return repr(list(facts.values()))

    @property
    def environments(self) -> list[str]:
        return [str(name) for name in getattr(self.dataset_class, "ENVIRONMENTS", None) or ()]

    @property
    def sources(self) -> list[int]:
        return [env for env in range(len(self.environments)) if env not in self.test_envs]

    @functools.cached_property
    def data(self) -> Data:
        config = TrainConfig(data_dir=self.data_dir, dataset=self.dataset, test_envs=self.test_envs)
        with separate_streams(0):
            return load_data(config, self.dataset_class, self._dataset_hparams())

    @property
    def class_names(self) -> list[str]:
        return list(map(str, self.data.attribute("class_names") or range(max(2, self.data.num_classes))))

    @functools.cached_property
    def goal(self) -> Goal:
        environments = [self.data.environments[env] for env in self.sources]
        labels = np.concatenate([each.labels.numpy() for each in environments])
        counts = np.bincount(labels, minlength=len(self.class_names))
        goal = Goal(self.metric or "accuracy", counts)
        if (counts > 0).sum() < 2:
            raise DomainBedError(f"the domains of {self.dataset} to train on hold only one class.")
        # Weights say how much each class matters, and a metric that evens the classes out would undo them.
        if counts.max() > _UNEVEN * counts[goal.sought] and environments[0].weights is None:
            goal = Goal(self.metric or "balanced_accuracy", counts)
        return goal if self.recall is None else dataclasses.replace(goal, recall=self._recall(goal))

    def _recall(self, goal: Goal) -> tuple[int, float]:
        name, _, number = str(self.recall).rpartition("=")
        if not 0 < (share := float(pd.to_numeric(number, errors="coerce"))) <= 1:
            raise DomainBedError(
                f"--recall must be above 0 and at most 1, as in 0.9 or ill=0.9, not {self.recall}."
            )
        place = find_name(name, self.class_names) if name else goal.sought
        if place is None or not goal.counts[place]:
            raise DomainBedError(
                f"--recall names {name}, and the classes to train on are "
                f"{listing([each for each, count in zip(self.class_names, goal.counts) if count])}."
            )
        if not self.folds:
            raise DomainBedError(
                "--recall sets a threshold on held-out domains: it needs two domains or more, and no --skip_estimate."
            )
        return place, share

    @functools.cached_property
    def traits(self) -> Traits:
        data, family = self.data, dataset_traits(self.dataset, self.dataset_class).family
        traits = Traits(family, data.input_shape[-1], bool(body_units(data.dataset)), data.num_classes, False)
        traits = dataclasses.replace(traits, has_text_head=data.attribute("text_head") is not None)
        compares = len(self.sources) > 2 and self._batch_size(traits) >= _LEAST_TO_COMPARE
        return dataclasses.replace(traits, compares_domains=compares)

    @property
    def batch_size(self) -> int:
        return self._batch_size(self.traits)

    def _batch_size(self, traits: Traits) -> int:
        return max(2, round(FAMILIES[traits.kind].batch / max(2, len(self.environments))))

    @property
    def candidates(self) -> list[Candidate]:
        return candidates_for(self.traits, self.candidate_names)

    @property
    def baselines(self) -> list[Candidate]:
        """What the folds train beside the model, to compare it with."""
        takes_rows = self.traits.length > 1 or len(self.data.input_shape) == 1
        return [LOGISTIC] * (bool(self.folds) and takes_rows and not self.traits.family.endswith("images"))

    @property
    def final(self) -> Fold:
        return tuple(sorted(self.test_envs))

    @property
    def folds(self) -> list[Fold]:
        """Each source is held out once. There is none without an estimate."""
        count = 0 if self.skip_estimate or len(self.sources) < 2 else min(_MOST_FOLDS, len(self.sources))
        return [tuple(sorted([*self.test_envs, *self.sources[first::count]])) for first in range(count)]

    def subjects(self, env: int, size: int) -> np.ndarray:
        """Each example's subject, where a domain is a group of them; else the domain's name."""
        name = getattr(self.dataset_class, "FOLDER", None)
        if self.data_dir and name and is_store(folder := os.path.join(self.data_dir, name)):
            store = Store.open(folder)
            if store.subject_names and store.environments == self.environments:
                return np.array(store.subject_names, object)[store.subjects(env)]
        return np.full(size, self.environments[env], object)
