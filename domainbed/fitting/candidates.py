"""What `fit` tries on each kind of data, how much of it a budget allows, and which go on after the race.

A candidate is a network with a way to train it, or a classical model that is fitted in one step.
Users name them with `--recipes`. Every rate falls to zero, so a run's last step is the one to keep.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from domainbed.catalog import ONE_STEP_ALGORITHMS
from domainbed.errors import DomainBedError, suggestion, warn
from domainbed.hparams import HParams
from domainbed.model_selection import IIDAccuracySelectionMethod
from domainbed.model_selection.base import Method, first_measured, is_recorded, methods_to_try, score_of
from domainbed.runs.folder import DIVERGED, RunFolder

_RACE_SHARE = 5  # a short run has a fifth of the steps
_LEAST_RACED, _LEAST = 500, 50  # steps
_MARGIN = 0.85
_SHORT_ENOUGH = 60  # seconds: the least work is done, though over the budget, if it takes no longer
_NEAR = 0.015  # a network that is further behind gives its place to a second copy of the best
_CLASSICAL_NEAR = 0.05  # under plain validation: trees and networks answer differently to pushed examples
_SHORTEST_SPECTRUM, _SHORT, _LONG = 32, 512, 2048  # rows of a window. Convolving longer ones is slow
_MOST_BOOSTED = 30  # classes, each of which takes its own trees


@dataclass(frozen=True)
class Traits:
    """What is known of the data before any training."""

    family: str
    length: int  # of a window
    has_axes: bool  # whether some channels are a sensor's x, y and z
    classes: int
    compares_domains: bool  # whether each step has enough examples of two
    has_text_head: bool = False

    @property
    def is_signal(self) -> bool:
        """Short windows of a sensor's axes are movements, of which a spectrum tells less than their course."""
        return self.length >= _SHORTEST_SPECTRUM and (self.length > _SHORT or not self.has_axes)

    @property
    def kind(self) -> str:
        if self.has_text_head:
            return "named_features"
        is_long = self.family == "sensors" and self.length > _SHORT and not self.has_axes
        return "long_signals" if is_long else self.family


@dataclass(frozen=True)
class Candidate:
    name: str
    summary: str
    algorithm: str = "ERM"
    preset: str | None = None
    hparams: HParams = field(default_factory=dict)
    suits: Callable[[Traits], bool] = field(default=lambda data: True, repr=False)  # else it must be named

    @property
    def is_network(self) -> bool:
        return self.algorithm not in ONE_STEP_ALGORITHMS


@dataclass(frozen=True)
class Family:
    candidates: Sequence[Candidate]  # the likeliest network first
    steps: int
    batch: int  # examples in a step, over all domains


def _guided(hparams: HParams) -> Candidate:
    summary = "CORAL, guided by mixed examples"
    return Candidate(
        "guided", summary, "ParetoCORAL", hparams=hparams, suits=lambda data: data.compares_domains
    )


def _only_if(suits: Callable[[Traits], bool], *candidates: Candidate) -> list[Candidate]:
    return [dataclasses.replace(candidate, suits=suits) for candidate in candidates]


def _images(network: HParams) -> list[Candidate]:
    return [
        Candidate("plain", "plain training", hparams=network),
        Candidate("mixed", "with the moment mix", hparams=network | {"augment_mix": "Moments"}),
        _guided(network),
    ]


LOGISTIC = Candidate("logistic", "a logistic regression", "LogisticRegression")
_BOOSTING = Candidate("boosting", "gradient boosting", "GradientBoosting")
_DENSE = {"optimizer": "adamw", "lr": 2e-3, "weight_decay": 0.05, "label_smoothing": 0.1}
_LINEAR = Candidate("linear", "a linear model", hparams=_DENSE | {"network": "LinearProbe", "lr": 1e-2})
_DENSE_NETWORKS = [
    Candidate("mlp", "a small dense network", hparams=_DENSE | {"mlp_dropout": 0.1}),
    Candidate(
        "mixed", "the same with mixed rows", hparams=_DENSE | {"mlp_dropout": 0.1, "augment_mix": "Linear"}
    ),
    _LINEAR,
    _guided(_DENSE),
]
_TREES = Candidate("trees", "extra trees", "SummaryTrees")
_WEARABLE = Candidate("wearable", "a pooled CNN, on turned, scaled and mixed windows", preset="wearable")
_OTHER_WEARABLES = [
    Candidate(
        "gentle",
        "the same with weaker shifts",
        preset="wearable",
        hparams={"augment_rotation": 0.1, "augment_gain": 0.1, "augment_speed": 0.05},
    ),
    Candidate(
        "robust",
        "Lu et al.'s network, on turned windows",
        preset="robust",
        hparams={"augment_rotation_optional": True},
    ),
    _guided({}),
]
_SPECTRAL = [
    Candidate("spectrogram", "a small network on the log spectrogram", preset="spectrogram"),
    Candidate("spectrum", "a linear model of the log spectrum", preset="spectrum"),
]
_WINDOW_TREES = dataclasses.replace(_TREES, summary="extra trees on summary statistics")

FAMILIES = {
    "sensors": Family(
        [
            _WEARABLE,
            *_OTHER_WEARABLES,
            *_only_if(lambda data: data.is_signal, *_SPECTRAL, LOGISTIC),
            _WINDOW_TREES,
        ],
        steps=1501,
        batch=128,
    ),
    "long_signals": Family(
        [
            *_SPECTRAL,
            *_only_if(lambda data: data.length <= _LONG, _WEARABLE),
            # Summary statistics barely see a spectrum: they validate well on bearings, and fail at a new load.
            *_only_if(lambda data: False, *_OTHER_WEARABLES, LOGISTIC, _WINDOW_TREES),
        ],
        steps=1001,
        batch=64,
    ),
    "tables": Family(
        [
            *_DENSE_NETWORKS,
            LOGISTIC,
            *_only_if(lambda data: data.classes <= _MOST_BOOSTED, _BOOSTING),
            dataclasses.replace(
                _TREES, hparams={"trees_leaf": 3}
            ),  # leaves of one row give rough probabilities
        ],
        steps=1001,
        batch=128,
    ),
    "features": Family([*_DENSE_NETWORKS, LOGISTIC, _TREES], steps=1001, batch=128),
    "named_features": Family(
        [
            Candidate("mlp", "the head from text, with a learned correction"),
            Candidate("mixed", "the same with mixed rows", hparams={"augment_mix": "Linear"}),
            _guided({}),
            Candidate("zero_shot", "the head from text alone", "ZeroShot"),
            LOGISTIC,
            *_only_if(lambda data: False, _LINEAR, _TREES),
        ],
        steps=1001,
        batch=128,
    ),
    "small_images": Family(_images({}), steps=1001, batch=128),
    "large_images": Family(_images({"resnet18": True, "resnet50_augmix": False}), steps=1001, batch=64),
}


def candidates_for(data: Traits, names: Sequence[str]) -> list[Candidate]:
    """Those of `names`, or all that suit the data."""
    known = {candidate.name: candidate for candidate in FAMILIES[data.kind].candidates}
    for name in names:
        if name not in known:
            raise DomainBedError(
                f"--recipes {name} is not one for this data.{suggestion(name, known)} There are {', '.join(known)}."
            )
    return [each for name, each in known.items() if (name in names if names else each.suits(data))]


@dataclass(frozen=True)
class Plan:
    candidates: Sequence[Candidate]
    networks: int  # how many are trained in full, in each fold
    steps: int

    @property
    def race_steps(self) -> int:
        """0 if there is nothing to choose."""
        rivals = sum(candidate.is_network for candidate in self.candidates)
        return self.steps // _RACE_SHARE + 1 if rivals > 1 else 0


@dataclass(frozen=True)
class Speeds:
    """In seconds."""

    steps: Mapping[str, float]  # by candidate. A classical model takes one step
    per_job: float  # to start and end one
    per_pass: float  # not seconds but steps: as many as take as long as a checkpoint
    at_once: int

    def time_of(self, plan: Plan, folds: int) -> float:
        def job(candidate: Candidate, steps: int) -> float:
            return self.per_job + self.steps[candidate.name] * (
                steps + 2 * self.per_pass if candidate.is_network else 1.5
            )

        classical = {each.name: job(each, 1) for each in plan.candidates if not each.is_network}
        if LOGISTIC.name in self.steps:  # the estimate's baseline
            classical[LOGISTIC.name] = job(LOGISTIC, 1)
        networks = sorted(job(candidate, plan.steps) for candidate in plan.candidates if candidate.is_network)
        finals = [*classical.values()] + networks[-1:] * plan.networks
        race = [job(candidate, plan.race_steps) for candidate in plan.candidates] if plan.race_steps else []
        rounds = (
            max(folds * sum(jobs) / self.at_once, *jobs) + self.per_job for jobs in (race, finals) if jobs
        )
        return sum(rounds) + folds * sum(job(candidate, 0) for candidate in plan.candidates) / len(
            plan.candidates
        )


def within(whole: Plan, speeds: Speeds, folds: int, seconds: float) -> Plan:
    """Runs are shortened first. Below a length at which the race says little, only the likeliest network stays."""
    first = next((candidate for candidate in whole.candidates if candidate.is_network), None)
    lean = Plan(
        [candidate for candidate in whole.candidates if candidate is first or not candidate.is_network],
        1,
        whole.steps,
    )
    for plan, least in ((whole, min(_LEAST_RACED, whole.steps)), (lean, min(_LEAST, whole.steps))):
        while speeds.time_of(plan, folds) > _MARGIN * seconds and plan.steps > least:
            plan = dataclasses.replace(plan, steps=max(least, int(0.95 * plan.steps)))
        if (needed := speeds.time_of(plan, folds)) <= _MARGIN * seconds:
            return plan
    problem = f"the least that fit can do takes about {needed:.0f} s more, and --budget leaves {max(0, seconds):.0f} s"
    if needed > max(seconds, _SHORT_ENOUGH):
        raise DomainBedError(f"{problem}: raise it{', or pass --skip_estimate' * (folds > 1)}.")
    if needed > seconds:
        warn(f"{problem}.")
    return plan


@dataclass(frozen=True)
class Winners:
    """Of one fold's race, by their scores on its sources and nothing else."""

    copies: Mapping[str, int]  # by candidate, of those that go on
    scores: Mapping[str, float]
    method: str | None = None


def choose(
    candidates: Sequence[Candidate], runs: Sequence[RunFolder], networks: int, noise: float = 0
) -> Winners:
    """A run for each candidate, or none if there was no race. Ties go to the earlier candidate.

    Runs that recorded a `val_metric` are compared by it, and a rare class makes that uncertain by `noise`.
    """
    records = {
        candidate.name: run.records()[-1]
        for candidate, run in zip(candidates, runs)
        if DIVERGED not in run.file_names()
    }

    def scores_by(method: Method) -> dict[str, float]:
        measured = {name: each for name, each in records.items() if is_recorded(method, each)}
        found = {name: score_of(method, record) for name, record in measured.items()}
        return {name: score for name, score in found.items() if score is not None}

    entered = [candidate for candidate in candidates if candidate.name in records or not records]
    if scores := {name: record["val_metric"] for name, record in records.items() if "val_metric" in record}:
        plain, key = scores, next(iter(records.values()))["args"]["val_metric"]
    else:
        raced = [records[each.name] for each in entered if each.is_network and records]
        method = first_measured(methods_to_try(None), raced)
        scores, plain, key = scores_by(method), scores_by(IIDAccuracySelectionMethod), method.KEY

    ranked = sorted((each.name for each in entered if each.is_network), key=lambda name: -scores.get(name, 0))
    near = [name for name in ranked if scores.get(name, 0) >= scores.get(ranked[0], 0) - _NEAR][:networks]
    copies = dict.fromkeys(near, 1)
    if near:
        copies[near[0]] += networks - len(near)
    bar = max((plain.get(name, 0) for name in near), default=0) - _CLASSICAL_NEAR - noise
    copies |= {
        each.name: 1 for each in entered if not each.is_network and plain.get(each.name, math.inf) >= bar
    }
    return Winners(copies, scores, key if scores else None)
