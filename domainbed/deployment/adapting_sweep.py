"""Measuring adaptations on the checkpoints that a sweep selected. No model is stored, and no run is changed."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from domainbed.adaptations import NO_LABEL, Adaptation, CannotAdaptError
from domainbed.deployment.adapting import FEWEST_LABELLED, Sample, adapted, measure_sources, subjects_of
from domainbed.deployment.exporting import chosen_model, describe
from domainbed.deployment.model import MOST_ACCURACY_GAP, Model
from domainbed.deployment.protocols import Protocol, offered_half
from domainbed.errors import DomainBedError, warn_once
from domainbed.results.candidates import Choice
from domainbed.runs.folder import RunFolder
from domainbed.runs.staleness import Staleness
from domainbed.system.devices import to_device
from domainbed.system.seeds import seed_hash
from domainbed.training.data import Data
from domainbed.training.evaluation import joined
from domainbed.training.splits import timeline

Scores = dict[str, tuple[float, float]]  # accuracies before and after, by what they were measured on


@dataclass(frozen=True)
class Subject:
    """Places in the target. No offered example shares a sample with a tested one."""

    offered: np.ndarray
    tested: np.ndarray
    seed: int


def divide(data: Data, env: int, trial_seed: int, whole_target: bool) -> Iterator[Subject]:
    """The same for every algorithm of a trial."""
    environment, line = data.environments[env], timeline(data, env)
    labels = environment.labels.numpy()
    subjects = subjects_of(data, env) * (not whole_target)
    for subject in np.unique(subjects).tolist():
        random = np.random.default_rng(seed := seed_hash(trial_seed, env, subject, "adapting"))
        rows = np.flatnonzero(subjects == subject)
        is_timed = line.reach or environment.recordings is not None
        rows = rows[line.places[rows].argsort()] if is_timed else random.permutation(rows)
        is_offered = offered_half(labels[rows], line.recordings[rows], random)
        offered, tested = rows[is_offered], rows[~is_offered]
        yield Subject(offered[~line.overlapping(offered, tested)], tested, seed)


class Target:
    """A chosen checkpoint, and the environment that it was not trained on."""

    def __init__(self, choice: Choice, data_dir: str | os.PathLike[str] | None, device: torch.device) -> None:
        path, saved = chosen_model(choice)
        assert choice.test_env is not None
        where = data_dir or Staleness().data_dir(path.parent, RunFolder(path.parent).manifest())
        self._model = model = Model(saved, describe(path, saved, choice, where and str(where)), device)
        self._data, self._splits = model.own_data(where, data_augmentation=False)
        self._choice, self._env = choice, choice.test_env
        self._environment = self._data.environments[self._env]
        self._labels = self._environment.labels.numpy()

        own = [split for split in self._splits.all if (split.env, split.name) == (self._env, "in")]
        measured = joined([outputs for _, _, outputs in model.outputs(own)]).accuracy()
        if choice.test_acc is not None and abs(measured - choice.test_acc) > MOST_ACCURACY_GAP:
            raise DomainBedError(
                f"{path} now scores {measured:.2%}, and its run recorded {choice.test_acc:.2%}, so it is not "
                "adapted. Check --plugins and --data_dir."
            )

    def measure(
        self, adaptations: Mapping[str, Adaptation], protocols: Sequence[Protocol], whole_target: bool
    ) -> dict[tuple[str, Protocol], dict[str, Any]]:
        """Each adaptation's mean scores over the subjects. One that does not suit the model has none."""
        if any(each.NEEDS_SOURCES for each in adaptations.values()):
            self._model.source_state = measure_sources(self._model, self._data, self._splits)
        if not (whole_target or self._data.attribute("example_subjects")):
            warn_once(
                f"{self._choice.dataset} names no subjects within its domains, so each target counts as one."
            )
        suiting, found = dict(adaptations), defaultdict(list)
        for subject in divide(self._data, self._env, self._choice.trial_seed, whole_target):
            before = self._hits(self._model, subject.tested)
            for protocol in protocols:
                random = np.random.default_rng(seed_hash(subject.seed, protocol.classes))
                given = protocol.draw(self._labels[subject.offered], len(self._model.class_names), random)
                rows, weights = subject.offered[given.places], given.weights[self._labels[subject.tested]]
                if len(rows) < FEWEST_LABELLED:
                    continue
                if (
                    protocol.labels
                    and np.bincount(self._labels[rows[given.is_labelled]]).max() < protocol.labels
                ):
                    warn_once(
                        f"some subjects of {self._choice.dataset} have fewer than {protocol.labels} examples of "
                        "each class to offer, and label those that they have."
                    )
                sample = Sample(self._model)
                sample.add(rows, np.where(given.is_labelled, self._labels[rows], NO_LABEL))
                x, y = sample.tensors(self._inputs)
                unlabelled = rows[~given.is_labelled]
                same_before = self._hits(self._model, unlabelled)
                for name, adaptation in list(suiting.items()):
                    try:
                        saved = adapted(self._model, adaptation, x, y)
                    except CannotAdaptError as error:
                        warn_once(f"{self._choice.algorithm} on {self._choice.dataset} gets an X: {error}")
                        del suiting[name]
                        continue
                    model = Model(saved, self._model.description, self._model.device)
                    after = self._hits(model, subject.tested)
                    scores = _scores("given_classes", before, after, weights)
                    scores |= _scores("other_classes", before, after, weights == 0)
                    scores |= _scores("same_data", same_before, self._hits(model, unlabelled))
                    found[name, protocol].append(scores)
        return {(name, each): _summary(found[name, each]) for name in suiting for each in protocols}

    def _inputs(self, rows: np.ndarray) -> Tensor:
        loaded = self._environment.load(torch.from_numpy(rows), None)
        return self._environment.finish(to_device(loaded, self._model.device), None)

    def _hits(self, model: Model, rows: np.ndarray) -> np.ndarray:
        """Shuffled, since ARM and MTL predict from their batch."""
        hits, order = np.zeros(len(rows), bool), np.random.default_rng(0).permutation(len(rows))
        if len(rows):
            hits[order] = model.run(rows[order], self._inputs).argmax(1) == self._labels[rows[order]]
        return hits


def _scores(name: str, before: np.ndarray, after: np.ndarray, weights: np.ndarray | None = None) -> Scores:
    if not len(before) or (weights is not None and not weights.any()):
        return {}
    return {name: (float(np.average(before, weights=weights)), float(np.average(after, weights=weights)))}


def _summary(subjects: Sequence[Scores]) -> dict[str, Any]:
    summary: dict[str, Any] = {}
    for name in dict.fromkeys(name for scores in subjects for name in scores):
        pairs = np.array([scores[name] for scores in subjects if name in scores])
        summary[name] = pairs.mean(0).round(5).tolist()
        if name == "given_classes":
            summary["worst_subject"] = pairs[np.diff(pairs).argmin()].round(5).tolist()
    return summary
