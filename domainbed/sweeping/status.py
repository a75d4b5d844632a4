"""A sweep's state in words."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from domainbed.runs.folder import FINISHED, RunFolder, RunState
from domainbed.sweeping.job import PlannedJob
from domainbed.sweeping.survey import Hold, JobStatus

_JOBS_SHOWN_PER_ERROR = 10


def count_of(n: int) -> str:
    """Without a thousands separator, as scripts that read DomainBed's lines expect."""
    return "1 job" if n == 1 else f"{n} jobs"


def upstream_summary(statuses: Sequence[JobStatus]) -> str:
    done = sum(each.state in FINISHED for each in statuses)
    absent = sum(not each.has_folder and each.hold is None for each in statuses)
    incomplete = len(statuses) - done - absent
    return f"{count_of(len(statuses))}: {done} done, {incomplete} incomplete, {absent} not launched."


def summary(states: Iterable[RunState]) -> str:
    counts = Counter(states)
    return f"{count_of(counts.total())}: {', '.join(f'{counts[state]} {state}' for state in RunState)}."


def status_lines(statuses: Sequence[JobStatus]) -> list[str]:
    lines = [summary(each.state for each in statuses)]
    by_variant: dict[str, list[RunState]] = {}
    for each in statuses:
        by_variant.setdefault(each.job.name.rpartition("/")[0], []).append(each.state)
    if len(by_variant) > 1:
        lines += [f"  {variant or '.'}: {summary(states)}" for variant, states in by_variant.items()]
    states = {str(each.job): (each.job.folder, each.state) for each in statuses if _is_notable(each)}
    return lines + hold_lines(statuses) + trouble_lines(states)


def hold_lines(statuses: Sequence[JobStatus]) -> list[str]:
    holds = Counter(each.hold for each in statuses)
    explanations = {
        Hold.LIVE: "Running, or queued by a launch that is still going: {}.",
        Hold.STOPPING: "Saving and stopping, because their launcher died: {}.",
        Hold.FOREIGN: "Given to another launcher, or begun by DomainBed: {}. "
        "Once they are neither queued nor running there, `domainbed sweep resume` takes them.",
    }
    return [text.format(count_of(holds[hold])) for hold, text in explanations.items() if holds[hold]]


def trouble_lines(runs: Mapping[str, tuple[RunFolder, RunState]]) -> list[str]:
    """Failed runs grouped by error, the commonest first, and diverged runs. The keys describe the runs."""
    groups: dict[str, list[str]] = {}
    for description, (folder, state) in runs.items():
        if state is RunState.FAILED:
            groups.setdefault(f"failed: {folder.describe_failure()}", []).append(description)
        elif state is RunState.DIVERGED:
            groups.setdefault("diverged; earlier checkpoints still count", []).append(description)
    lines = []
    for trouble, jobs in sorted(groups.items(), key=lambda group: -len(group[1])):
        lines += [f"{count_of(len(jobs))} {trouble}", *(f"  {job}" for job in jobs[:_JOBS_SHOWN_PER_ERROR])]
        if len(jobs) > _JOBS_SHOWN_PER_ERROR:
            lines.append(f"  and {len(jobs) - _JOBS_SHOWN_PER_ERROR} more")
    return lines


def current_states(jobs: Iterable[PlannedJob]) -> dict[str, tuple[RunFolder, RunState]]:
    return {str(job): (job.folder, job.folder.state()) for job in jobs}


def _is_notable(found: JobStatus) -> bool:
    return found.state in (RunState.FAILED, RunState.DIVERGED)
