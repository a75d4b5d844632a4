"""What the report needs beyond the tables, taken from the candidates while their records are in memory."""

import math
import re
from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from domainbed.migrations import FORMER_SCORES
from domainbed.model_selection import selection_methods
from domainbed.model_selection.base import BUILT_IN, DEFAULT_SELECTION, Method, Record, finite, first_measured
from domainbed.model_selection.methods import source_accuracy
from domainbed.results.candidates import Candidates, Choice, has_second_stage
from domainbed.results.rows import Row
from domainbed.results.statistics import macro_f1, rank_correlation
from domainbed.results.sweep import Sweep

Confusion = Sequence[Sequence[int]]  # (true, predicted, count)
PanelKey = tuple[str, tuple[int, ...] | None]  # dataset and held-out set

_NOT_A_LOSS = re.compile(r"(fd_)?env\d+_.*|omega_.*|ads_objective|step|epoch|step_time|mem_gb|lr")


class Curve(NamedTuple):
    steps: Sequence[float]
    target: Sequence[float]


class Point(NamedTuple):
    test_env: int
    target: float
    validation: float | None
    hparams: Mapping[str, Any]


@dataclass
class Course:
    """One run's records as series, with NaN where a record lacks a value."""

    steps: Sequence[float]
    target: Sequence[float]
    source: Sequence[float]
    omega: Mapping[str, Sequence[float]]
    ads_objective: Sequence[float] | None
    losses: Mapping[str, Sequence[float]]


@dataclass
class FirstTrial:
    """The runs that the methods chose for one test environment."""

    trial_seed: int
    choices: Mapping[Method, Choice]
    courses: Mapping[Path, Course]
    featured: Course | None
    confusion: Confusion | None


@dataclass
class Training:
    """One row on one panel. Its figures follow the choices of `featured`, as `export` does."""

    featured: Method
    first_trials: dict[int, FirstTrial] = field(default_factory=dict)
    curves: dict[int, list[Curve]] = field(default_factory=dict)  # by test environment, one a trial
    choices: list[Choice] = field(default_factory=list)  # one for each test environment and trial
    points: list[Point] = field(default_factory=list)
    macro_f1: dict[Method, dict[int, list[float]]] = field(default_factory=dict)


class Evidence:
    def __init__(self, sweep: Sweep, test_split: str) -> None:
        self._sweep = sweep
        self._test_split = test_split
        self.correlations: defaultdict[tuple[PanelKey, Method], list[float]] = defaultdict(list)
        self.training: dict[tuple[PanelKey, Row], Training] = {}

    def observe(self, row: Row, candidates: Candidates, chosen: dict[Method, Choice]) -> None:
        dataset, held_out, env = candidates.target
        if not chosen or env is None:
            return
        for method in chosen:
            if (correlation := rank_correlation(candidates.scores(method))) is not None:
                self.correlations[(dataset, held_out), method].append(correlation)
        preferred = [method for key in DEFAULT_SELECTION for method in chosen if key == method.KEY]
        default = first_measured(
            preferred or list(chosen)[:1], [record for _, record in candidates.checkpoints]
        )
        training = self.training.setdefault(((dataset, held_out), row), Training(default))
        confusions = {method: self._confusion(choice) for method, choice in chosen.items()}
        for method, confusion in confusions.items():
            if confusion:
                training.macro_f1.setdefault(method, {}).setdefault(env, []).append(macro_f1(confusion))
        for run in candidates.by_hparams_seed():
            if (choice := run.choose(training.featured)) and choice.test_acc is not None:
                validation = source_accuracy(dict(choice.record)) if choice.record else None
                training.points.append(Point(env, choice.test_acc, validation, choice.hparams or {}))
        featured = chosen.get(training.featured)
        training.choices += [featured] if featured else []
        course = self._course(candidates, featured.folder) if featured and featured.folder else None
        if course:
            training.curves.setdefault(env, []).append(Curve(course.steps, course.target))
        if env not in training.first_trials:
            courses = {
                folder: self._course(candidates, folder)
                for folder in {c.folder for c in chosen.values()}
                if folder
            }
            training.first_trials[env] = FirstTrial(
                candidates.trial_seed,
                chosen,
                dict(sorted(courses.items())),
                courses[featured.folder] if featured and featured.folder else None,
                confusions.get(training.featured),
            )

    def _course(self, candidates: Candidates, folder: Path) -> Course:
        return _course(candidates, folder, self._sweep.selected(folder))

    def _confusion(self, choice: Choice) -> Confusion | None:
        kept = self._sweep.selected(choice.folder).get(choice.method, {}) if choice.folder else {}
        if kept.get("step") != choice.step:  # a running job may be between its two writes
            return None
        return (kept.get("confusion") or {}).get(str(choice.test_env), {}).get(self._test_split)


def _course(candidates: Candidates, folder: Path, selected: Mapping[str, Mapping[str, Any]]) -> Course:
    records = [record for run, record in candidates.checkpoints if run.folder == folder]
    records = [record for record in records if has_second_stage(record)] or records
    records.sort(key=lambda record: record["step"])
    keys = sorted(set[str]().union(*records))
    tracked = [key for key in keys if key.startswith("omega_") or key == "ads_objective"]
    series = {key: _series(record.get(key) for record in records) for key in tracked}
    ads_objective = series.pop("ads_objective", None)
    scores = _score_keys(records, selected)
    logged = [key for key in keys if key not in scores and not _NOT_A_LOSS.fullmatch(key)]
    return Course(
        _series(record["step"] for record in records),
        _series(map(candidates.test_acc, records)),
        _series(map(source_accuracy, records)),
        {key.removeprefix("omega_"): values for key, values in series.items()},
        ads_objective,
        {key: _series(record.get(key) for record in records) for key in logged},
    )


def _score_keys(records: Sequence[Record], selected: Mapping[str, Mapping[str, Any]]) -> set[str | None]:
    """A plugin's score that has no RECORD_KEY is known by the best value that training noted for it."""
    scores = {*FORMER_SCORES.values(), *(method.RECORD_KEY for method in selection_methods())}
    for name, best in selected.items():
        if name not in BUILT_IN and (score := best.get("score")):
            for record in (each for each in records if each["step"] == best["step"]):
                scores.update(key for key, value in record.items() if value in (score, -score))
    return scores - {"loss"}


def _series(values: Iterable[Any]) -> Sequence[float]:
    return array("d", (math.nan if finite(value) is None else value for value in values))
