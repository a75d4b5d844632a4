"""A sweep's state in words."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from domainbed.runs.folder import RunFolder, RunState
from domainbed.sweeping.job import PlannedJob
from domainbed.sweeping.survey import FINISHED, Hold, Standing

_JOBS_SHOWN_PER_ERROR = 10


def count_of(n: int) -> str:
    return "1 job" if n == 1 else f"{n} jobs"


def upstream_summary(standings: Sequence[Standing]) -> str:
    done = sum(standing.state in FINISHED for standing in standings)
    absent = sum(not standing.has_folder and standing.hold is None for standing in standings)
    return f"{len(standings)} jobs: {done} done, {len(standings) - done - absent} incomplete, {absent} not launched."


def summary(states: Iterable[RunState]) -> str:
    counts = Counter(states)
    return f"{count_of(counts.total())}: {', '.join(f'{counts[state]} {state}' for state in RunState)}."


def status_lines(standings: Sequence[Standing]) -> list[str]:
    lines = [summary(standing.state for standing in standings)]
    by_variant: dict[str, list[RunState]] = {}
    for standing in standings:
        by_variant.setdefault(standing.job.name.rpartition("/")[0], []).append(standing.state)
    if len(by_variant) > 1:
        lines += [f"  {variant or '.'}: {summary(states)}" for variant, states in by_variant.items()]
    states = {str(each.job): (each.job.folder, each.state) for each in standings if _is_notable(each)}
    return lines + hold_lines(standings) + trouble_lines(states)


def hold_lines(standings: Sequence[Standing]) -> list[str]:
    holds = Counter(standing.hold for standing in standings)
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
            groups.setdefault(f"failed: {folder.failure()}", []).append(description)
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


def _is_notable(standing: Standing) -> bool:
    return standing.state in (RunState.FAILED, RunState.DIVERGED)
