"""The whole of `fit`. Each fold and the final model go the same way: a race, full runs, and their ensemble.

A fold holds some domains out, so that the accuracy on a new one can be estimated. Each round is a sweep.
"""

import contextlib
import functools
import io
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from domainbed import datasets
from domainbed.datasets.store import Store, is_store
from domainbed.deployment.exporting import describe, with_sources
from domainbed.ensembling.combining import RunData, Saved, averaged_predictions, config_of
from domainbed.errors import DomainBedError, counted, note, warn
from domainbed.fitting.candidates import (
    FAMILIES,
    Candidate,
    Plan,
    Speeds,
    Winners,
    candidates_for,
    choose,
    within,
)
from domainbed.fitting.estimate import estimate
from domainbed.formats.model_file import read_model_file
from domainbed.hparams.resolving import dataset_traits
from domainbed.hparams_registry import default_hparams
from domainbed.plugins import load_plugins
from domainbed.runs.config import TrainConfig, check_test_envs
from domainbed.runs.folder import DIVERGED, FINISHED, LAST_MODEL, RunFolder, read_stored, write_stored
from domainbed.sweeping.definition import Definition, Settings
from domainbed.sweeping.folder import SweepFolder
from domainbed.sweeping.jobs import plan as jobs_of
from domainbed.sweeping.launch import Mode, launch
from domainbed.sweeping.local import slots_for
from domainbed.sweeping.request import Request
from domainbed.sweeping.workers import Workers, can_be_warm
from domainbed.system.devices import pick_device
from domainbed.system.randomness import separate_streams
from domainbed.system.seeds import seed_hash

Fold = tuple[int, ...]  # the environments that its runs hold out

_MOST_FOLDS = 4
_LEAST_TO_COMPARE = 16  # examples of each domain in a step
_VALIDATION_SHARE = 0.2  # of the examples, in the race
_PROBE_STEPS = 11
_MODELS = "fit"  # the sub-folder, and the row of the tables, that holds each fold's ensemble
_PLAN = "plan.json"
_PLAN_SHAPE = {"asked": str, "recipes": [str], "networks": range(1, 100), "steps": range(1, 10**9 + 1)}


@dataclass(frozen=True, kw_only=True)
class Task:
    """What `fit` was asked to do, checked against the data before any training. The fields are its flags."""

    data_dir: str | None
    dataset: str
    work_dir: Path
    test_envs: Sequence[int] = ()
    budget: float | None = None  # seconds
    steps: int | None = None
    candidate_names: Sequence[str] = ()
    skip_estimate: bool = False
    hparams: Mapping[str, Any] = field(default_factory=dict)
    device: str = "auto"
    plugins: Sequence[str] = ()
    settings: Settings = field(default_factory=Settings)
    command: str = "domainbed fit"

    def __post_init__(self) -> None:
        TrainConfig(data_dir=self.data_dir, steps=self.steps, test_envs=self.test_envs, device=self.device)
        load_plugins(self.plugins)
        if not self.environments:
            raise DomainBedError(f"{self.dataset} must name its domains in ENVIRONMENTS.")
        check_test_envs(self.test_envs, self.dataset, self.environments)
        if self.settings.command_launcher == "dummy" or self.settings.detach:
            raise DomainBedError(
                "fit chooses its later jobs by the earlier ones, so its launcher must run them."
            )
        candidates_for(self.family, self.candidate_names, compares_domains=True)  # refuses an unknown name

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

    def _identity_now(self) -> str:
        hparams = {**default_hparams("ERM", self.dataset), **self.hparams}
        with separate_streams(0):
            dataset = self.dataset_class(self.data_dir, list(self.test_envs), hparams)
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

    @property
    def family(self) -> str:
        return dataset_traits(self.dataset, self.dataset_class).family

    @property
    def batch_size(self) -> int:
        return max(2, round(FAMILIES[self.family].batch / max(2, len(self.environments))))

    @property
    def candidates(self) -> list[Candidate]:
        compares = len(self.sources) > 2 and self.batch_size >= _LEAST_TO_COMPARE
        return candidates_for(self.family, self.candidate_names, compares)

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


def fit(task: Task, started: float | None = None) -> tuple[Saved, dict[str, Any]]:
    """The model and its description, as an export holds them. The budget counts from `started`."""
    started = started or time.monotonic()
    if not (task.folds or task.skip_estimate):
        warn(
            "there is only one domain to train on, so none can be held out: the model gets no estimate or calibration."
        )
    with Workers(warm=can_be_warm({task.device})) as workers:
        plan = _plan(task, workers, started)
        winners = _race(task, plan, workers)
        runs = _train(task, plan, winners, workers)

    # Not before the jobs have ended: a CUDA context here would take their memory, or their only place.
    device = pick_device(task.device) if task.settings.runs_here else torch.device("cpu")
    found = _estimate(task, runs, device) if task.folds else None
    path, record = _Finalists(task, runs[task.final], device).publish(found["temperature"] if found else 1)
    saved = read_model_file(path)
    chosen = winners[task.final]
    description = describe(path, saved, None, task.data_dir)
    return with_sources(saved, description, task.data_dir, device), description | {
        "expected_accuracy": found and found["accuracy"],
        "estimate": found,
        "fit": {
            "domains": [task.environments[env] for env in task.sources],
            "steps": plan.steps,
            "race_steps": plan.race_steps,
            "selection": chosen.method,
            "recipes": [
                {
                    "name": each.name,
                    "summary": each.summary,
                    "score": chosen.scores.get(each.name),
                    "members": chosen.copies.get(each.name, 0),
                }
                for each in plan.candidates
            ],
            "test_accuracies": {task.environments[env]: record[f"env{env}_all_acc"] for env in task.final},
        },
    }


def _plan(task: Task, workers: Workers, started: float) -> Plan:
    """A plan for a budget is stored, so that the same command resumes the same jobs."""
    whole = Plan(task.candidates, 2, task.steps or FAMILIES[task.family].steps)
    if task.budget is None:
        return whole
    data = task.dataset, task.data_identity
    asked = repr((data, task.budget, whole, task.folds, task.final, task.hparams, task.device, task.settings))
    stored = read_stored(task.work_dir / _PLAN, _PLAN_SHAPE, "delete it")
    if stored and stored["asked"] == asked:
        candidates = [candidate for candidate in whole.candidates if candidate.name in stored["recipes"]]
        return Plan(candidates, stored["networks"], stored["steps"])
    speeds = _speeds(task, workers)
    plan = within(whole, speeds, len(task.folds) + 1, task.budget - (time.monotonic() - started))
    contents = {"asked": asked, "recipes": [each.name for each in plan.candidates]}
    write_stored(task.work_dir / _PLAN, contents | {"networks": plan.networks, "steps": plan.steps})
    return plan


def _speeds(task: Task, workers: Workers) -> Speeds:
    note("Timing each candidate, to plan for --budget.")
    local = task.settings.command_launcher in ("local", "multi_gpu")
    at_once = (
        len(slots_for({task.device}, 1, task.settings, workers)) if local else task.settings.workers or 1
    )
    started = time.monotonic()
    rounds = _run_round(
        task, "timing", [_Entry(task.final, each, _PROBE_STEPS) for each in task.candidates], workers
    )
    elapsed = (time.monotonic() - started) * min(at_once, len(rounds))
    records = [run.records() for (run,) in rounds]
    steps = {
        candidate.name: own[-1]["step_time"] if own else 0.0
        for candidate, own in zip(task.candidates, records)
    }
    training = sum(steps[each.name] * (_PROBE_STEPS if each.is_network else 1) for each in task.candidates)
    domains = (rounds[0][0].manifest() or {})["dataset"]["environments"]
    # Predicting takes about a third as long as training, and a job predicts about half of the examples.
    per_pass = sum(domain["size"] for domain in domains) / (task.batch_size * len(task.sources)) / 6
    return Speeds(steps, max(0.5, (elapsed - training) / len(rounds)), per_pass, at_once)


def _race(task: Task, plan: Plan, workers: Workers) -> dict[Fold, Winners]:
    folds = [task.final, *task.folds]
    if not plan.race_steps:
        return dict.fromkeys(folds, choose(plan.candidates, [], plan.networks))
    note(
        f"Trying {', '.join(each.name for each in plan.candidates)} for {plan.race_steps:,} steps{_where(task)}."
    )
    entries = [_Entry(fold, candidate, plan.race_steps) for fold in folds for candidate in plan.candidates]
    runs = iter(_run_round(task, "race", entries, workers, validates=True))
    return {
        fold: choose(plan.candidates, [next(runs)[0] for _ in plan.candidates], plan.networks)
        for fold in folds
    }


def _train(
    task: Task, plan: Plan, winners: Mapping[Fold, Winners], workers: Workers
) -> dict[Fold, list[RunFolder]]:
    length = f" for {plan.steps:,} steps" * any(candidate.is_network for candidate in plan.candidates)
    note(f"Training the best{length}{_where(task)}.")
    entries = [
        _Entry(fold, candidate, plan.steps, won.copies[candidate.name])
        for candidate in plan.candidates  # the trees are last, and quick, so they fill the end
        for fold, won in winners.items()
        if candidate.name in won.copies
    ]
    runs: dict[Fold, list[RunFolder]] = {fold: [] for fold in winners}
    for entry, folders in zip(entries, _run_round(task, "final", entries, workers)):
        runs[entry.fold] += [folder for folder in folders if DIVERGED not in folder.file_names()]
    if not all(runs.values()):
        raise DomainBedError(
            f"every run of a fold diverged: check the data's scale and --hparams. See {task.work_dir}."
        )
    return runs


def _where(task: Task) -> str:
    return f", on all domains and in {len(task.folds)} folds that each hold some out" if task.folds else ""


class _Entry(NamedTuple):
    fold: Fold
    candidate: Candidate
    steps: int
    copies: int = 1  # with different seeds


def _run_round(
    task: Task, name: str, entries: Sequence[_Entry], workers: Workers, validates: bool = False
) -> list[list[RunFolder]]:
    """Each entry's finished runs. Only a round that `validates` keeps source examples out of training."""
    sweep = SweepFolder(str(task.work_dir))
    definitions = [_definition(task, name, entry, validates) for entry in entries]
    request = Request(sweep, definitions, task.settings, typed=task.settings.not_default(), inherited=[])
    with contextlib.redirect_stdout(io.StringIO()):  # progress and failures go to standard error
        status = launch(
            request, workers, Mode(resume=False, rerun_stale=True, dry_run=False, confirm=lambda: True)
        )
    if status > 128:
        note("That would finish only this round. To get the model, repeat the fit command.")
        raise KeyboardInterrupt
    task.check_data_unchanged()
    runs = [[job.folder for job in jobs_of(sweep, [definition], ())] for definition in definitions]
    if unfinished := [run for some in runs for run in some if run.state() not in FINISHED]:
        cause = next(filter(None, map(RunFolder.failure, unfinished)), None)
        problem = (
            f"a run failed: {cause.rstrip('.')}"
            if cause
            else f"{counted(len(unfinished), 'run')} did not finish"
        )
        raise DomainBedError(f"{problem}. The same command carries on from here; see {unfinished[0].path}.")
    return runs


def _definition(task: Task, name: str, entry: _Entry, validates: bool) -> Definition:
    candidate = entry.candidate
    steps = entry.steps if candidate.is_network else 1
    hparams = {"batch_size": task.batch_size, "lr_cosine": True, **candidate.hparams, **task.hparams}
    options = {
        **{"datasets": [task.dataset], "algorithms": [candidate.algorithm], "test_envs": list(entry.fold)},
        **{"n_hparams": 1, "n_trials": entry.copies, "steps": steps, "checkpoint_freq": steps},
        **{"preset": candidate.preset, "hparams": hparams if candidate.is_network else None, "eval": "lean"},
        **{"data_dir": task.data_dir, "device": task.device, "plugins": task.plugins},
        "holdout_fraction": _VALIDATION_SHARE if validates else 0.0,
        "selection_scores": "on" if validates else "off",
        "skip_model_save": name != "final",
    }
    # Other settings, and other data, get a folder of their own, so that changing a flag mixes no runs.
    settings = seed_hash(steps, options["hparams"], task.data_dir, task.device, task.data_identity)
    variant = f"{name}_{candidate.name}_{settings:08x}"
    definition = Definition.from_options(options, variant)
    definition.n_environments, definition.names_checked = {task.dataset: len(task.environments)}, True
    return definition


class _Finalists:
    """The full runs of one fold. The trees have half of the say, and the networks share the rest."""

    def __init__(self, task: Task, runs: Sequence[RunFolder], device: torch.device) -> None:
        self._task, self._runs = task, runs
        self._models = [read_model_file(run.path / LAST_MODEL) for run in runs]
        kinds = [model["args"]["algorithm"] == "SummaryTrees" for model in self._models]
        self._shares = [1 / len(set(kinds)) / kinds.count(kind) for kind in kinds]
        first = self._models[0]
        config = config_of(first["args"], data_dir=task.data_dir, plugins=task.plugins)
        self.run_data = RunData(config, first["model_hparams"], device)
        task.check_data_unchanged()  # so the data that was just loaded is what the runs trained on

    def ensemble(self, temperature: float = 1) -> Saved:
        return averaged_predictions(self._models, self._shares, temperature)

    def publish(self, temperature: float = 1) -> tuple[Path, dict[str, Any]]:
        """Its model file and its record."""
        task = self._task
        members = [
            {"folder": os.path.relpath(run.path, task.work_dir), "step": model["model_step"]}
            for run, model in zip(self._runs, self._models)
        ]
        held_out = "+".join(map(str, self.run_data.config.test_envs))[:100] or "none"
        folder = task.work_dir / _MODELS / f"{task.dataset.replace(':', '.')}_test_envs_{held_out}"
        account = {"command": task.command, "members": members}
        return folder / LAST_MODEL, self.run_data.publish(
            self.ensemble(temperature), folder, "Ensemble", account
        )


def _estimate(task: Task, runs: Mapping[Fold, Sequence[RunFolder]], device: torch.device) -> dict[str, Any]:
    note("Predicting the held-out domains.")
    parts = {}
    for fold in task.folds:
        finalists = _Finalists(task, runs[fold], device)
        finalists.publish()
        run_data = finalists.run_data
        splits = [split for split in run_data.splits.all if split.is_test and split.env in task.sources]
        for split, found in zip(splits, run_data.probabilities(finalists.ensemble(), splits)):
            subjects = task.subjects(split.env, len(split.environment))[split.indices.numpy()]
            columns = {
                "domain": task.environments[split.env],
                "subject": subjects,
                "label": split.labels.numpy(),
            }
            parts[split.env] = pd.DataFrame(columns), found.numpy()
    tables, probabilities = zip(*map(parts.__getitem__, task.sources))
    classes = run_data.data.attribute("class_names") or range(max(2, run_data.data.num_classes))
    return estimate(pd.concat(tables), np.concatenate(probabilities), list(map(str, classes)))
