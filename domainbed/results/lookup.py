"""One cell of a table: the runs behind it, the checkpoint that a method picks, and how to train that again."""

import json
import os
import shlex
from collections.abc import Callable, Container, Mapping, Sequence
from pathlib import Path
from typing import Any

from domainbed import migrations
from domainbed.errors import DomainBedError, suggestion, warn
from domainbed.hparams.declaring import parse_hparams
from domainbed.model_selection.base import first_measured, methods_to_try, require_source_only
from domainbed.results.candidates import Candidates, Choice, Target
from domainbed.results.notes import provenance_notes
from domainbed.results.rows import recipes_of
from domainbed.results.sweep import RunInfo, Sweep, meant
from domainbed.runs.config import FLAGS, Role, as_words, flag_names, recorded_flags
from domainbed.runs.staleness import Staleness

RETRAINED = "retrained"
_ALWAYS_SPELT = flag_names(Role.GRID)


def find_choice(
    input_dir: str | os.PathLike[str],
    dataset: str,
    algorithm: str,
    test_env: int | None,
    trial_seed: int | None = None,
    selection: str | None = None,
    *,
    compete: bool = False,
    include: Container[str] = (),
) -> Choice:
    """The checkpoint behind a cell in one trial, by default the first.

    With `test_env` None it is picked among the runs that trained on every environment. `selection` defaults
    to the first of `mixup_adversarial`, `extrapolated` and `iid` whose score all records have. With `compete` it
    is picked among all variants. Stale and unfinished runs take part only if `include` holds that word.
    """
    sweep = Sweep.open(input_dir)
    return choice_in(sweep, dataset, algorithm, test_env, trial_seed, selection, compete, include)


def choice_in(
    sweep: Sweep,
    dataset: str,
    algorithm: str,
    test_env: int | None,
    trial_seed: int | None,
    selection: str | None,
    compete: bool,
    include: Container[str] = (),
) -> Choice:
    methods = methods_to_try(selection)
    if test_env is None:
        require_source_only(methods, "a run without a test environment")
    runs = runs_behind(sweep, dataset, algorithm, test_env, compete)
    if trial_seed is None:
        trial_seed = min(run.trial_seed for run in sweep.require_counting(runs, include))
    found = _narrowed(runs, "trial", trial_seed, lambda run: [run.trial_seed])
    runs = sweep.require_counting(found, include)
    notes = [*sweep.left_out_notes(found, include), *provenance_notes(recipes_of(runs))]
    # Where no run held out this environment alone, as under --single_source, runs compete on their sources.
    held_out_sets = {run.test_envs for run in found}
    target = Target(runs[0].dataset, None if (test_env,) in held_out_sets else min(held_out_sets), test_env)
    if target.held_out:
        require_source_only(methods, "a run with several test environments")
        if len(held_out_sets) > 1:
            raise DomainBedError(
                f"no run held out environment {test_env} alone, and the others differ in their sources: "
                "give one run's folder as --input_dir."
            )
    candidates = Candidates(target, next(sweep.batches(runs)), "in")
    for line in (*sweep.problems, *notes):
        warn(line)
    method = first_measured(methods, [record for _, record in candidates.checkpoints])
    if differing := candidates.different_sets(method):
        raise DomainBedError(
            f"the runs of {algorithm} on {dataset} differ in {differing}, so {method.KEY} scored them on "
            "different examples and cannot choose: give the folder of runs that agree as --input_dir."
        )
    if choice := candidates.choose(method):
        return choice
    raise DomainBedError(
        f"the records of {algorithm} on {dataset} lack what {method.KEY} would select by: "
        "`domainbed collect_results` shows the methods that have a result."
    )


def runs_behind(
    sweep: Sweep, dataset: str, algorithm: str, test_env: int | None, compete: bool
) -> list[RunInfo]:
    """The runs with records that held out `test_env`, or nothing if it is None."""
    runs = [run for run in sweep.runs if run.has_records]
    runs = _narrowed(runs, "dataset", dataset, lambda run: [run.dataset])
    runs = _narrowed(runs, "algorithm", algorithm, lambda run: [run.algorithm])
    wanted = "none" if test_env is None else test_env
    runs = _narrowed(runs, "test environment", wanted, lambda run: run.test_envs or ["none"])
    variants = list(dict.fromkeys(run.variant for run in runs))
    if compete or len(variants) == 1:
        return runs
    if "" in variants:
        warn(f"the variants {', '.join(filter(None, variants))} are left out; --compete lets them in.")
        return [run for run in runs if not run.variant]
    raise DomainBedError(
        f"{algorithm} has runs in the variants {', '.join(variants)}: give one as --input_dir, "
        f"such as {sweep}/{variants[0]}, or let them all --compete."
    )


def _narrowed(
    runs: list[RunInfo], kind: str, wanted: Any, values: Callable[[RunInfo], Sequence[Any]]
) -> list[RunInfo]:
    present = sorted(
        {str(value) for run in runs for value in values(run)}, key=lambda text: (len(text), text)
    )
    if len(found := meant(str(wanted), present)) == 1:
        return [run for run in runs if found[0] in map(str, values(run))]
    hint = suggestion(wanted, present) if isinstance(wanted, str) else ""
    others = f"{kind}{'s' * (len(present) > 1)} {', '.join(present)}"
    raise DomainBedError(f"no run with records has {kind} {wanted}, only {others}.{hint}")


def retrain_args(
    run: Path, args: Mapping[str, Any], logged: Mapping[str, Any], manifest: Mapping[str, Any]
) -> dict[str, Any]:
    """Today's flags for a run. They name a new folder, and keep the thread count, on which CPU results depend."""
    flags = recorded_flags(args)
    flags |= {"output_dir": RETRAINED, "skip_model_save": False}
    flags["data_dir"] = Staleness().data_dir(run, manifest) or flags["data_dir"]
    if manifest.get("device") == "cpu":
        flags["threads"] = manifest.get("threads")
    flags["preset"] = flags["preset"] or migrations.preset_of(flags["dataset"], logged)
    return flags


def retrain_command(
    flags: Mapping[str, Any], logged: Mapping[str, Any], drawn: Mapping[str, Any], two_stages: bool
) -> str:
    """For a POSIX shell. `drawn` is what `flags` give today; each logged value that it lacks is spelt out."""
    if logged and "backbone_statistics" in drawn:
        logged = {"backbone_statistics": migrations.FORMER_HPARAMS["backbone_statistics"], **logged}
    differing = {name: value for name, value in logged.items() if name not in drawn or drawn[name] != value}
    if differing:
        overrides = parse_hparams(flags["hparams"]) | differing
        flags = {**flags, "hparams": json.dumps(overrides, sort_keys=True)}
    spelt = {
        name: value
        for name, value in flags.items()
        if name in _ALWAYS_SPELT
        or FLAGS[name].default != (tuple(value) if isinstance(value, list) else value)
    }
    return shlex.join(["domainbed", "train_autolr" if two_stages else "train", *as_words(spelt)])
