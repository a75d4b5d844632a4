"""`--halving`: successive halving (Jamieson and Talwalkar, 2016) among the draws of each cell and trial.

All draws train to the first rung and pause. The best go on to the next rung, and the best of those to the end.
Each round is worked out from the records alone, so the search resumes from any point, and its outcome does not
depend on the launcher or on the order in which jobs end. Pausing is resuming, which changes no run.
"""

import contextlib
import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from domainbed.errors import DomainBedError
from domainbed.migrations import scores_newer_than, without
from domainbed.model_selection.base import (
    BUILT_IN,
    Method,
    Record,
    checkpoint_methods,
    first_measured,
    methods_to_try,
    score_of,
)
from domainbed.plugins import load_plugins
from domainbed.runs.folder import FINISHED, LOCK, STOPPED, RunState, reaches
from domainbed.sweeping.definition import UNHASHED, Definition
from domainbed.sweeping.jobs import PlannedJob
from domainbed.sweeping.status import JobStatus
from domainbed.system import atomic

# At this percentage of the steps, this percentage of all the cell's draws goes on, rounded up.
RUNGS = ((10, 30), (30, 15))
_OF_ONE_JOB = {"test_envs", "hparams_seed", "seed", "output_dir", *UNHASHED}


class _Fate(NamedTuple):
    pause_at: int | None = None
    stopped_by: str | None = None  # the KEY of the method


_TO_THE_END = _Fate()


class Halving:
    def __init__(self, rule: str, definitions: Sequence[Definition]) -> None:
        """`rule` is the value of the flag. What cannot be scored by it is refused."""
        for definition in definitions if rule not in ("auto", *BUILT_IN) else ():
            with contextlib.chdir(definition.directory):
                load_plugins(definition.run.get("plugins", ()))
        self._methods = methods_to_try(None if rule == "auto" else rule)
        if not set(self._methods) <= set(allowed := checkpoint_methods()):
            raise DomainBedError(
                f"--halving needs a method that scores checkpoints on their sources alone, and {rule} is not "
                f"one: choose from {', '.join(method.KEY for method in allowed)}."
            )
        for definition in definitions:
            if not definition.run["holdout_fraction"]:
                raise DomainBedError("--halving needs validation data: give a --holdout_fraction above 0.")
            if self._methods[-1].RECORD_KEY and definition.run.get("selection_scores") == "off":
                raise DomainBedError(f"--halving {rule} needs its score: drop --selection_scores off.")

    def next_round(self, statuses: Sequence[JobStatus]) -> list[JobStatus]:
        """Stop the draws that have lost, and return those that are to go on. The caller holds the sweep's lock."""
        groups: defaultdict[str, list[JobStatus]] = defaultdict(list)
        for each in statuses:
            shared = sorted((name, value) for name, value in each.job.args.items() if name not in _OF_ONE_JOB)
            groups[repr((each.job.name.rpartition("/")[0], shared))].append(each)
        going = []
        for group in groups.values():
            if all(each.state in (*FINISHED, RunState.STOPPED) for each in group):
                continue
            fates = self._fates(group)
            for each in group:
                if each.state in FINISHED or (fate := fates.get(each.job.name)) is None:
                    continue
                if not fate.stopped_by:
                    job = dataclasses.replace(each.job, pause_at=fate.pause_at)
                    going.append(dataclasses.replace(each, job=job))
                elif each.hold is None and each.state is not RunState.STOPPED:
                    _stop(each.job, fate.stopped_by)
        return going

    def _fates(self, group: Sequence[JobStatus]) -> dict[str, _Fate]:
        """Of the jobs of one algorithm, dataset and trial, by name. A job that waits for others has none."""
        cells: defaultdict[tuple[int, ...], dict[int, _Draw]] = defaultdict(dict)
        for draw in map(_Draw, group):
            cells[tuple(draw.status.job.args["test_envs"])][draw.seed] = draw
        fates: dict[str, _Fate] = {}
        for envs in sorted(cells, key=len):
            cell, singles = cells[envs], [cells.get((env,), {}) for env in envs]
            if len(envs) == 2 and all(single.keys() >= cell.keys() for single in singles):
                # A pair serves `leave_one_out`, which needs it if the draw survives for either target.
                for seed, draw in cell.items():
                    first, second = (fates.get(single[seed].name) for single in singles)
                    if _TO_THE_END in (first, second):
                        fates[draw.name] = _TO_THE_END
                    elif first and second and first.stopped_by and second.stopped_by:
                        fates[draw.name] = first
            else:
                fates.update(self._race(list(cell.values())))
                fates |= {
                    draw.name: _TO_THE_END for draw in cell.values() if draw.status.state is RunState.DONE
                }
        return fates

    def _race(self, draws: list["_Draw"]) -> Iterator[tuple[str, _Fate]]:
        entered = len(draws)
        for percent, share in RUNGS:
            if len(draws) <= (places := math.ceil(entered * share / 100)):
                continue
            behind = [draw for draw in draws if not draw.records_to(percent)]
            for draw in behind:
                if draw.status.state is RunState.DIVERGED:
                    yield draw.name, _Fate(stopped_by=self._methods[0].KEY)
                else:
                    yield draw.name, _Fate(pause_at=percent)
            if any(draw.is_awaited for draw in behind):
                return
            draws = [draw for draw in draws if draw.records_to(percent)]
            newer = frozenset().union(*(scores_newer_than(draw.records_to(percent)[0]) for draw in draws))
            curves = {draw: [without(each, newer) for each in draw.records_to(percent)] for draw in draws}
            method = first_measured(self._methods, [record for curve in curves.values() for record in curve])
            scores = {draw: _best_score(method, curve) for draw, curve in curves.items()}
            if any(map(math.isfinite, scores.values())):
                draws.sort(key=lambda draw: (scores[draw], draw.seed), reverse=True)  # ties as in tables
                yield from ((draw.name, _Fate(stopped_by=method.KEY)) for draw in draws[places:])
                del draws[places:]
        yield from ((draw.name, _TO_THE_END) for draw in draws)


class _Draw:
    def __init__(self, status: JobStatus) -> None:
        self.status, self.name, self.seed = status, status.job.name, status.job.args["hparams_seed"]

    @property
    def is_awaited(self) -> bool:
        """A draw that has failed is tried again by each launch, but does not hold up the others."""
        return self.status.hold is not None or self.status.state not in (*FINISHED, RunState.FAILED)

    @functools.cached_property
    def _curve(self) -> tuple[list[Record], int | None]:
        """Its records, and how many steps it takes in all."""
        folder = self.status.job.folder
        records = folder.records()
        if records and self.status.state is RunState.DONE:
            return records, records[-1]["step"] + 1
        return records, (folder.manifest() or {}).get("steps")

    def records_to(self, percent: int) -> list[Record]:
        """Up to the checkpoint at which it pauses for this rung, and none if it has not come so far."""
        records, steps = self._curve
        for count, record in enumerate(records, 1):
            if steps and reaches(record["step"], steps, percent):
                return records[:count]
        return []


def _best_score(method: Method, records: Sequence[Record]) -> float:
    scores = (score_of(method, record) for record in records)
    return max((score for score in scores if score is not None), default=-math.inf)


def _stop(job: PlannedJob, method: str) -> None:
    job.folder.path.mkdir(parents=True, exist_ok=True)
    (job.folder.path / LOCK).touch()  # once carried on, an empty folder would look like one in a user's queue
    atomic.write_text(job.folder.path / STOPPED, f"{method}\n")
