"""`launch` and `resume`: check, ask, claim the jobs that are free, run them, and say how they ended."""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from domainbed import command_launchers
from domainbed.errors import DomainBedError, note, suggestion, warn
from domainbed.plugins import load_plugins
from domainbed.runs.folder import FINISHED, RECORDS, RunState
from domainbed.runs.launches import resume_command
from domainbed.runs.staleness import describe_changes
from domainbed.sweeping import checks, status
from domainbed.sweeping.definition import Definition
from domainbed.sweeping.folder import Claim, Claims
from domainbed.sweeping.jobs import PlannedJob, differing_flags
from domainbed.sweeping.local import LocalLauncher
from domainbed.sweeping.pool import Launcher
from domainbed.sweeping.ray import RayLauncher
from domainbed.sweeping.removal import set_aside
from domainbed.sweeping.request import Request
from domainbed.sweeping.shell import ShellLauncher
from domainbed.sweeping.slurm import SlurmLauncher
from domainbed.sweeping.status import Hold, JobStatus, count_of, survey
from domainbed.sweeping.workers import Workers

if TYPE_CHECKING:
    from domainbed.sweeping.halving import Halving

_LAUNCHERS: dict[str, type[Launcher]] = {
    "local": LocalLauncher,
    "multi_gpu": LocalLauncher,
    "slurm": SlurmLauncher,
    "ray": RayLauncher,
}
# DomainBed's functions of those names. They are in the registry for users' code to call.
_STAND_INS = {"local": command_launchers.local_launcher, "multi_gpu": command_launchers.multi_gpu_launcher}


@dataclass(frozen=True, kw_only=True)
class Mode:
    resume: bool  # also take the jobs that were given to a user's launcher, or begun by DomainBed
    rerun_stale: bool
    dry_run: bool
    confirm: Callable[[], bool]
    allow_mixed: bool = False

    def may_start(self, found: JobStatus) -> bool:
        held = found.hold is Hold.LIVE or (found.hold is Hold.FOREIGN and not self.resume)
        return found.state not in FINISHED and not held


def launch(request: Request, workers: Workers, mode: Mode) -> int:
    launcher = _find_launcher(request, workers)
    _check_settings(request, launcher)
    halving = _halving(request)
    jobs = _jobs_to_run(request, mode)
    superseded = _superseded(request) if jobs and not mode.allow_mixed else []
    checks.check_starts(jobs)
    if mode.dry_run:
        return _show_plan(jobs, workers)
    if not jobs:
        print("Nothing to launch.")
        # The data or the plugins may be somewhere new, and tables must know. A read-only copy need not.
        with contextlib.suppress(OSError), request.sweep.locked():
            _remember(request, keep_settings=bool(request.sweep.definitions()))
        return 0

    checks.check_configs(jobs, workers, halving is not None)
    launcher.check(jobs)
    if not request.settings.skip_data_check:
        launcher.check_data(jobs)
    print(f"About to launch {count_of(len(jobs))}.", flush=True)
    if not mode.confirm():
        return 0
    with request.sweep.locked():
        jobs = _still_free(request, jobs, mode)
        _remember(request, forget=superseded)
        claim = None if halving else _claim(request, jobs)
    with contextlib.closing(launcher):
        return _run_in_rounds(request, launcher, mode, halving) if halving else _run(launcher, jobs, claim)


def _claim(request: Request, jobs: Sequence[PlannedJob]) -> Claim | None:
    """The caller holds the sweep's lock."""
    for job in jobs:
        job.folder.carry_on()
    return Claim(request.sweep, (job.name for job in jobs)) if jobs else None


def _run(launcher: Launcher, jobs: Sequence[PlannedJob], claim: Claim | None) -> int:
    if claim is None:
        return 0
    try:
        return launcher.run(jobs, claim)
    finally:
        claim.release()


def _halving(request: Request) -> "Halving | None":
    if not request.settings.halves:
        return None
    from domainbed.sweeping.halving import Halving  # it imports NumPy, which other launches need not wait for

    return Halving(str(request.settings.halving), request.definitions)


def _run_in_rounds(request: Request, launcher: Launcher, mode: Mode, halving: "Halving") -> int:
    """Go on for as long as the launcher sees each round to its end. One that only queues jobs does not."""
    sweep, code = request.sweep, 0
    tried: set[tuple[str, int | None]] = set()
    names: set[str] = set()  # of the last round
    while code <= 1:
        with sweep.locked():
            statuses = survey(sweep, request.definitions)
            last = (each for each in statuses if each.job.name in names)
            if any(each.hold or each.state in (RunState.WAITING, RunState.INTERRUPTED) for each in last):
                note(
                    f"Once none of these jobs is queued or running, `{resume_command(sweep.as_typed)}` goes on."
                )
                break
            free = (each.job for each in halving.next_round(statuses) if mode.may_start(each))
            jobs = [job for job in free if (job.name, job.pause_at) not in tried]
            claim = _claim(request, jobs)
        if not jobs:
            print(status.summary(each.job.folder.state() for each in statuses))
            break
        tried.update((job.name, job.pause_at) for job in jobs)
        names = {job.name for job in jobs}
        code = max(code, _run(launcher, jobs, claim))
    return code


def _find_launcher(request: Request, workers: Workers) -> Launcher:
    """A user's entry in the registry wins: many labs have a `slurm` of their own."""
    name, registry = request.settings.command_launcher, command_launchers.REGISTRY
    if name not in registry:
        for definition in request.definitions:
            with contextlib.chdir(definition.directory):
                load_plugins(definition.run.get("plugins", ()))
    is_users = name in registry and registry[name] is not _STAND_INS.get(name)
    if not is_users and name not in _LAUNCHERS:
        known = list({**registry, **_LAUNCHERS})
        raise DomainBedError(
            f"unknown launcher {name!r}.{suggestion(name, known)} --command_launcher takes {', '.join(known)}, "
            "or a name that a plugin adds to command_launchers.REGISTRY."
        )
    return (ShellLauncher if is_users else _LAUNCHERS[name])(request.sweep, request.settings, workers)


def _check_settings(request: Request, launcher: Launcher) -> None:
    """Refuse flags that the launcher would ignore, and show the settings that nobody typed this time."""
    ignored = {
        setting: name
        for name, other in _LAUNCHERS.items()
        for setting in other.OWN_SETTINGS
        if setting not in launcher.OWN_SETTINGS
    }
    if typed := [setting for setting in request.typed if setting in ignored]:
        raise DomainBedError(
            f"--{typed[0]} is only for the built-in --command_launcher {ignored[typed[0]]}: use that, or leave it out."
        )
    if inherited := [setting for setting in request.inherited if setting not in ignored]:
        note(f"As in the last launch: {' '.join(map(request.settings.as_flag, inherited))}")


def _jobs_to_run(request: Request, mode: Mode) -> list[PlannedJob]:
    """Say where the sweep stands, and choose."""
    statuses = survey(request.sweep, request.definitions)
    print(status.upstream_summary(statuses), flush=True)
    for line in status.hold_lines([each for each in statuses if not mode.may_start(each)]):
        note(line)
    stale = status.find_stale(statuses)
    for line in describe_changes(stale.values(), noun="job"):
        (note if mode.rerun_stale else warn)(line)
    if stale and not mode.rerun_stale:
        note(status.rerun_advice(request.sweep))
    rerun = stale if mode.rerun_stale else {}
    carries_on = not (mode.resume or request.settings.halves)
    if carries_on and (stopped := sum(each.state is RunState.STOPPED for each in statuses)):
        note(f"Without --halving, this also carries on the {count_of(stopped)} that it stopped.")
    return [
        each.job
        for each in statuses
        if (mode.may_start(each) and (carries_on or each.state is not RunState.STOPPED))
        or (each.job.name in rerun and (each.hold is None or mode.resume))
    ]


def _superseded(request: Request) -> list[Definition]:
    """Earlier launches of the same cells with other flags. Tables would mix the two, so they must not have begun."""
    sweep, remembered, superseded = request.sweep, request.sweep.definitions(), []
    for new in request.definitions:
        rivals = [
            (old, differing_flags(old, new))
            for old in remembered
            if old.variant == new.variant
            and set(old.datasets) & set(new.datasets)
            and set(old.algorithms) & set(new.algorithms)
        ]
        if not all(changed for _, changed in rivals):
            continue  # the folder has these flags already
        for old, changed in rivals:
            statuses = survey(sweep, [old])
            if any(each.hold or RECORDS in each.job.folder.file_names() for each in statuses):
                raise DomainBedError(
                    f"{sweep.as_typed} holds jobs of the same algorithms with other --{', --'.join(changed)}, and "
                    "its tables would mix the two: use another --output_dir, or pass --allow_mixed."
                )
            superseded.append(old)
    return superseded


def _show_plan(jobs: Sequence[PlannedJob], workers: Workers) -> int:
    chosen = {"hparams", "search", "preset", "plugins"}
    checks.check_configs([job for job in jobs if job.args.keys() & chosen], workers)
    sys.stdout.writelines(f"{job}\n" for job in jobs)
    print(f"Would launch {count_of(len(jobs))}. Nothing was written.")
    return 0


def _still_free(request: Request, agreed: Sequence[PlannedJob], mode: Mode) -> list[PlannedJob]:
    """Another launch may have started while the question stood. The caller holds the sweep's lock."""
    sweep, definitions = request.sweep, request.definitions
    claims, names = Claims.read(sweep), {job.name for job in agreed}
    if mode.rerun_stale:
        statuses = [each for each in survey(sweep, definitions, claims) if each.job.name in names]
        set_aside(sweep, definitions, status.find_stale(statuses))
    jobs = [
        each.job
        for each in survey(sweep, definitions, claims)
        if mode.may_start(each) and each.job.name in names
    ]
    if len(jobs) < len(agreed):
        note(f"Another launch has just taken {count_of(len(agreed) - len(jobs))}.")
    claims.remove_spent(even_if_unsure=mode.resume)
    return jobs


def _remember(request: Request, keep_settings: bool = False, forget: Sequence[Definition] = ()) -> None:
    only_printed = request.settings.command_launcher == "dummy"  # `resume` should run them, not print again
    settings = request.sweep.settings() if only_printed or keep_settings else request.settings
    settings = dataclasses.replace(settings, detach=False, halving=request.settings.halving)
    request.sweep.remember(request.definitions, settings, forget)
