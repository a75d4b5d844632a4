"""The whole of `fit`. Each fold and the final model go the same way: a race, full runs, and their ensemble.

A fold holds some domains out, so that the accuracy on a new one can be estimated. Each round is a sweep.
"""

import contextlib
import io
import math
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from domainbed.catalog import ONE_STEP_ALGORITHMS
from domainbed.deployment.exporting import describe, with_sources
from domainbed.ensembling.combining import RunData, Saved, averaged_predictions, config_of
from domainbed.errors import DomainBedError, counted, note, warn
from domainbed.fitting.candidates import (
    FAMILIES,
    LOGISTIC,
    Candidate,
    Plan,
    Speeds,
    Winners,
    choose,
    within,
)
from domainbed.fitting.estimate import estimate
from domainbed.fitting.task import Fold, Task
from domainbed.formats.model_file import read_model_file
from domainbed.registry import plain_name
from domainbed.results.metrics import Answers, decided
from domainbed.runs.folder import DIVERGED, FINISHED, LAST_MODEL, RunFolder, read_stored, write_stored
from domainbed.sweeping.definition import Definition
from domainbed.sweeping.folder import SweepFolder
from domainbed.sweeping.jobs import plan as jobs_of
from domainbed.sweeping.launch import Mode, launch
from domainbed.sweeping.local import slots_for
from domainbed.sweeping.request import Request
from domainbed.sweeping.workers import Workers, can_be_warm
from domainbed.system.devices import pick_device
from domainbed.system.seeds import seed_hash

_VALIDATION_SHARE = 0.2  # of the examples, in the race
_NETWORKS = 2  # trained in full. Two copies of one network are two trials, so each seed has that many
_PROBE_STEPS = 11
_UNTURNED = {"augment_rotation": 0.0}  # for data that is only measured, and may have no axes to turn
_MODELS = "fit"  # the sub-folder, and the row of the tables, that holds each fold's ensemble
_PLAN = "plan.json"
_PLAN_SHAPE = {"asked": str, "recipes": [str], "networks": range(1, 100), "steps": range(1, 10**9 + 1)}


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
        runs, baselines = _train(task, plan, winners, workers)

    # Not before the jobs have ended: a CUDA context here would take their memory, or their only place.
    device = pick_device(task.device) if task.settings.runs_here else torch.device("cpu")
    found = _estimate(task, runs, baselines, device) if task.folds else None
    finalists = _Finalists(task, runs[task.final], device)
    saved = read_model_file(path := finalists.publish(found["temperature"] if found else 1))
    chosen, goal = winners[task.final], task.goal
    decision = found.pop("decision") if found else goal.decision(None)
    accuracies, scores = {}, {}
    for env, answers in finalists.answers(saved, task.final).items():
        name, predicted = task.environments[env], decided(answers.probabilities, decision)
        accuracies[name] = float((predicted == answers.labels).mean())
        if not math.isnan(score := goal.score(answers, predicted)):
            scores[name] = score
    description = describe(path, saved, None, task.data_dir)
    return with_sources(saved, description, task.data_dir, device), description | {
        "expected_accuracy": found and found["accuracy"],
        "estimate": found,
        "decision": None if decision is None else list(map(float, decision)),
        "fit": {
            "metric": goal.metric,
            "recall": goal.recall and {"class": task.class_names[goal.sought], "share": goal.recall[1]},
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
            "test_accuracies": accuracies,
            "test_scores": scores,
        },
    }


def _plan(task: Task, workers: Workers, started: float) -> Plan:
    """A plan for a budget is stored, so that the same command resumes the same jobs."""
    whole = Plan(task.candidates, _NETWORKS, task.steps or FAMILIES[task.traits.kind].steps)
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
    timed = list({each.name: each for each in (*task.candidates, *task.baselines)}.values())
    rounds = _run_round(task, "timing", [_Entry(task.final, each, _PROBE_STEPS) for each in timed], workers)
    elapsed = (time.monotonic() - started) * min(at_once, len(rounds))
    records = [run.records() for (run,) in rounds]
    steps = {candidate.name: own[-1]["step_time"] if own else 0.0 for candidate, own in zip(timed, records)}
    training = sum(steps[each.name] * (_PROBE_STEPS if each.is_network else 1) for each in timed)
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
    noise = (task.goal.metric != "accuracy") / math.sqrt(task.goal.counts[task.goal.sought])
    return {
        fold: choose(plan.candidates, [next(runs)[0] for _ in plan.candidates], plan.networks, noise)
        for fold in folds
    }


def _train(
    task: Task, plan: Plan, winners: Mapping[Fold, Winners], workers: Workers
) -> tuple[dict[Fold, list[RunFolder]], dict[Fold, RunFolder]]:
    """By fold, the members' runs and the baseline's."""
    length = f" for {plan.steps:,} steps" * any(candidate.is_network for candidate in plan.candidates)
    note(f"Training the best{length}{_where(task)}.")
    entries = [
        _Entry(fold, candidate, plan.steps, won.copies[candidate.name])
        for candidate in sorted(
            plan.candidates, key=lambda each: not each.is_network
        )  # the quick ones fill the end
        for fold, won in winners.items()
        if candidate.name in won.copies
    ]
    entries += [
        _Entry(fold, each, 1)
        for each in task.baselines
        for fold in task.folds
        if each.name not in winners[fold].copies
    ]
    runs: dict[Fold, list[RunFolder]] = {fold: [] for fold in winners}
    baselines = {}
    for (fold, candidate, *_), folders in zip(entries, _run_round(task, "final", entries, workers)):
        if candidate.name in winners[fold].copies:
            runs[fold] += [folder for folder in folders if DIVERGED not in folder.file_names()]
        if candidate.name == LOGISTIC.name:
            (baselines[fold],) = folders
    if not all(runs.values()):
        raise DomainBedError(
            f"every run of a fold diverged: check the data's scale and --hparams. See {task.work_dir}."
        )
    return runs, baselines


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
    hparams, metric = candidate.hparams or None, None if task.goal.metric == "accuracy" else task.goal.metric
    if candidate.is_network:
        exact = {"label_smoothing": 0.0} if metric else {}  # smoothing would drown a rare class's probability
        hparams = {
            "batch_size": task.batch_size,
            "lr_cosine": True,
            **candidate.hparams,
            **exact,
            **task.hparams,
        }
    unranked = {}
    if validates and (metric or not candidate.is_network):  # selection scores rank only networks, by accuracy
        unranked = {"selection_scores": "off", "val_metric": metric}
    options = {
        **{"datasets": [task.dataset], "algorithms": [candidate.algorithm], "test_envs": list(entry.fold)},
        **{"n_hparams": 1, "n_trials": entry.copies, "first_trial": _NETWORKS * task.seed},
        **{"steps": steps, "checkpoint_freq": steps},
        **{"preset": candidate.preset, "hparams": hparams, "eval": "lean"},
        **{"data_dir": task.data_dir, "device": task.device, "plugins": task.plugins},
        "holdout_fraction": _VALIDATION_SHARE if validates else 0.0,
        "selection_scores": "on" if validates else "off",
        "skip_model_save": name != "final",
        **unranked,
    }
    # Other settings, and other data, get a folder of their own, so that changing a flag mixes no runs.
    settings = seed_hash(steps, hparams, task.data_dir, task.device, task.data_identity, *unranked.values())
    variant = f"{name}_{candidate.name}_{settings:08x}"
    definition = Definition.from_options(options, variant)
    definition.n_environments, definition.names_checked = {task.dataset: len(task.environments)}, True
    return definition


class _Finalists:
    """The full runs of one fold. Each classical model has the same say as all the networks together."""

    def __init__(self, task: Task, runs: Sequence[RunFolder], device: torch.device) -> None:
        self._task, self._runs = task, runs
        self._models = [read_model_file(run.path / LAST_MODEL) for run in runs]
        names = (plain_name(model["args"]["algorithm"]) for model in self._models)
        kinds = [name if name in ONE_STEP_ALGORITHMS else "network" for name in names]
        self._shares = [1 / len(set(kinds)) / kinds.count(kind) for kind in kinds]
        first = self._models[0]
        config = config_of(first["args"], data_dir=task.data_dir, plugins=task.plugins)
        self.run_data = RunData(config, first["model_hparams"] | _UNTURNED, device)
        task.check_data_unchanged()  # so the data that was just loaded is what the runs trained on

    def ensemble(self, temperature: float = 1) -> Saved:
        return averaged_predictions(self._models, self._shares, temperature)

    def answers(self, model: Saved, envs: Sequence[int]) -> dict[int, Answers]:
        """On these held-out environments, in the order of their examples."""
        splits = [split for split in self.run_data.splits.all if split.env in envs]
        found = {}
        for split, probabilities in zip(splits, self.run_data.probabilities(model, splits) if splits else ()):
            weights = np.ones(len(split)) if split.weights is None else split.weights.numpy()
            answers = Answers(probabilities.numpy(), split.labels.numpy(), weights)
            found[split.env] = answers[split.indices.numpy().argsort()]
        return found

    def publish(self, temperature: float = 1) -> Path:
        """Its model file."""
        task = self._task
        members = [
            {"folder": os.path.relpath(run.path, task.work_dir), "step": model["model_step"]}
            for run, model in zip(self._runs, self._models)
        ]
        held_out = "+".join(map(str, self.run_data.config.test_envs))[:100] or "none"
        folder = task.work_dir / _MODELS / f"{task.dataset.replace(':', '.')}_test_envs_{held_out}"
        account = {"command": task.command, "members": members}
        self.run_data.publish(self.ensemble(temperature), folder, "Ensemble", account)
        return folder / LAST_MODEL


def _estimate(
    task: Task,
    runs: Mapping[Fold, Sequence[RunFolder]],
    baselines: Mapping[Fold, RunFolder],
    device: torch.device,
) -> dict[str, Any]:
    note("Predicting the held-out domains.")
    tables, ours = {}, {}
    theirs: dict[int, np.ndarray] = {}
    for number, fold in enumerate(task.folds):
        finalists = _Finalists(task, runs[fold], device)
        finalists.publish()
        envs = [env for env in fold if env in task.sources]
        for env, answers in finalists.answers(finalists.ensemble(), envs).items():
            columns = {"fold": number, "domain": task.environments[env], "label": answers.labels}
            columns |= {"subject": task.subjects(env, len(answers.labels)), "weight": answers.weights}
            tables[env], ours[env] = pd.DataFrame(columns), answers.probabilities
        if fold in baselines:
            found = finalists.answers(read_model_file(baselines[fold].path / LAST_MODEL), envs)
            theirs |= {env: answers.probabilities for env, answers in found.items()}

    def together(parts: Mapping[int, np.ndarray]) -> np.ndarray:
        return np.concatenate([parts[env] for env in task.sources])

    held_out = pd.concat([tables[env] for env in task.sources], ignore_index=True)
    return estimate(
        held_out, together(ours), task.class_names, task.goal, together(theirs) if theirs else None
    )
