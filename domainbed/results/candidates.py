"""The checkpoints that compete for one table cell in one trial, and the one that a method picks."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from domainbed.errors import DomainBedError
from domainbed.lib.query import Q
from domainbed.model_selection import IIDAutoLRAccuracySelectionMethod, checkpoint_methods
from domainbed.model_selection.base import (
    Method,
    Record,
    environments,
    finite,
    is_recorded,
    only_scores,
    score_of,
)
from domainbed.results.sweep import DEFAULT_VARIANT, RunInfo, different_sets

RunRecords = Mapping[RunInfo, list[Record]]


class Target(NamedTuple):
    """A column of a table. `held_out` is None under the usual protocol, where other runs may help select."""

    dataset: str
    held_out: tuple[int, ...] | None
    test_env: int | None


@dataclass(frozen=True, slots=True)
class Choice:
    """The checkpoint that a method picked. A plugin's rule that blends several leaves its place None."""

    method: str
    dataset: str
    algorithm: str
    trial_seed: int
    test_env: int | None
    test_acc: float | None
    val_acc: float | None = None
    hparams_seed: int | None = None
    step: int | None = None
    folder: Path | None = None
    args: Mapping[str, Any] | None = None
    hparams: Mapping[str, Any] | None = None
    test_f1: float | None = None
    record: Mapping[str, Any] | None = field(default=None, repr=False, compare=False)


class _Traced(float):
    """An accuracy that knows its checkpoint, since `sweep_acc` returns nothing but the number."""

    __slots__ = ("index",)
    index: int


class Candidates:
    """The runs behind one cell in one trial, and their checkpoints.

    A method that only scores checkpoints gets `_best_score`. Any other is asked as DomainBed asks it, through
    `sweep_acc`, and also sees the runs that held out further environments, which `leave_one_out` needs.
    """

    def __init__(self, target: Target, runs: RunRecords, test_split: str) -> None:
        self.target = target
        self.runs = runs
        self._test_split = test_split
        self.algorithm, self.trial_seed = next((run.algorithm, run.trial_seed) for run in runs)
        self.checkpoints: list[tuple[RunInfo, Record]] = []  # those that can be picked
        self._as_recorded: list[Record] = []  # the same, before `_traced`
        self._by_seed: dict[int, Q] = {}  # those, and the records of runs that only help select
        self.seeds = _distinct_seeds(runs)
        for run, records in runs.items():
            if (seed := self.seeds[run]) != run.hparams_seed:
                records = [{**record, "args": {**record["args"], "hparams_seed": seed}} for record in records]
            if target.held_out is not None or len(run.test_envs) == 1:
                self._as_recorded += runs[run]
                records = [self._traced(record, i) for i, record in enumerate(records, len(self.checkpoints))]
                self.checkpoints += [(run, record) for record in records]
            self._by_seed.setdefault(seed, Q()).extend(records)
        self._records = Q(self._by_seed.values()).flatten()

    def test_acc(self, record: Record) -> float | None:
        """The target accuracy, on the split asked for, of one of `checkpoints`."""
        env = self.target.test_env
        return record.get(f"fd_env{env}_in_acc", record.get(f"env{env}_in_acc"))

    def test_f1(self, record: Record) -> float | None:
        env = self.target.test_env
        if f"fd_env{env}_in_acc" in record:  # train_autolr's second stage, whose in split is the whole
            return finite(record.get(f"fd_env{env}_in_f1"))
        return finite(record.get(f"env{env}_{self._test_split}_f1"))

    def applies(self, method: Method) -> bool:
        return not method.RECORD_KEY or any(is_recorded(method, record) for record in self._records)

    def different_sets(self, method: Method) -> str | None:
        """What the runs that `method` would compare differ in, if it scored them on different examples."""
        own = {run for run, _ in self.checkpoints}
        has_helpers = len(own) < len(self.runs)
        helpers_count = has_helpers and method not in checkpoint_methods() and method.KEY != "oracle"
        return different_sets(self.runs if helpers_count else own, method.SCORED_ON)

    def choose(self, method: Method) -> Choice | None:
        if not self.applies(method):
            return None
        try:
            if self.target.held_out is not None or only_scores(method):
                return self._best_score(method)
            return self._as_read_by(method)._ask(method)
        except Exception as error:
            raise DomainBedError(
                f"selection method {method.KEY} failed on {self.algorithm} on {self.target.dataset} "
                f"({type(error).__name__}: {error}): mend it, or leave it out with --selection."
            ) from error

    def by_hparams_seed(self) -> Iterator["Candidates"]:
        """The candidates of each hyperparameter draw alone."""
        for seed in sorted(self._by_seed):
            runs = {run: records for run, records in self.runs.items() if self.seeds[run] == seed}
            yield Candidates(self.target, runs, self._test_split)

    def ranking(self, method: Method, hparams_seed: int | None = None) -> Q:
        """`hparams_accs` of all runs or of one; empty for a plugin that defines only `sweep_acc`."""
        candidates = self._as_read_by(method)
        records = candidates._records if hparams_seed is None else candidates._by_seed[hparams_seed]
        try:
            return Q(method.hparams_accs(records))
        except NotImplementedError:
            return Q()

    def scores(self, method: Method) -> list[tuple[float, float]]:
        """The score that `method` gives each checkpoint taken alone, with its target accuracy."""
        if method in checkpoint_methods():
            pairs = [(score_of(method, record), self.test_acc(record)) for _, record in self.checkpoints]
        elif self.ranking(method):
            results = (method.run_acc(step) for _, step in self._records.group("args.hparams_seed, step"))
            pairs = [(result["val_acc"], result["test_acc"]) for result in results if result]
        else:
            pairs = []
        return [
            (score, acc) for score, acc in pairs if score is not None and score == score and acc is not None
        ]

    def _as_read_by(self, method: Method) -> "Candidates":
        if not issubclass(method, IIDAutoLRAccuracySelectionMethod):
            return self
        merged = {run: _merge_stages(records) for run, records in self.runs.items()}
        return Candidates(self.target, merged, self._test_split)

    def _ask(self, method: Method) -> Choice | None:
        test_acc = method.sweep_acc(self._records)
        if test_acc is None:
            return None
        if not isinstance(test_acc, _Traced):  # a plugin converted or computed it
            equal = [acc for _, record in self.checkpoints if (acc := self.test_acc(record)) == test_acc]
            if len(equal) != 1 or not isinstance(equal[0], _Traced):
                return Choice(*self._cell(method, self.algorithm), float(test_acc))
            test_acc = equal[0]
        run, _ = self.checkpoints[test_acc.index]
        ranked = self.ranking(method, self.seeds[run])
        return self._choice(method, test_acc.index, ranked[0][0]["val_acc"] if ranked else None)

    def _best_score(self, method: Method) -> Choice | None:
        """Ties fall as in DomainBed: to the higher seed, then to the earlier step."""
        scored = [
            (score, self.seeds[run], -record["step"], -index)
            for index, (run, record) in enumerate(self.checkpoints)
            if (score := score_of(method, record)) is not None
        ]
        needs = self.target.held_out is None and f"env{self.target.test_env}_in_acc"
        for score, *_, index in sorted(scored, reverse=True):
            _, record = self.checkpoints[-index]
            if not needs or record.get(needs) is not None:
                return self._choice(method, -index, score)
        return None

    def _cell(self, method: Method, algorithm: str) -> tuple[str, str, str, int, int | None]:
        return method.KEY, self.target.dataset, algorithm, self.trial_seed, self.target.test_env

    def _choice(self, method: Method, index: int, val_acc: float | None) -> Choice:
        run, record = self.checkpoints[index]
        test_acc = self.test_acc(record)
        return Choice(
            *self._cell(method, run.algorithm),
            None if test_acc is None else float(test_acc),
            None if val_acc is None else finite(float(val_acc)),
            run.hparams_seed,
            record["step"],
            run.folder,
            {**record["args"], "hparams_seed": run.hparams_seed},
            record.get("hparams", {}),
            self.test_f1(record),
            self._as_recorded[index],
        )

    def _traced(self, record: Record, index: int) -> Record:
        """A copy in which the test accuracy that every rule reads, plugins' too, is the one asked for."""
        env, copy = self.target.test_env, dict(record)
        if self._test_split == "all" and env is not None and f"env{env}_in_acc" in record:
            copy[f"env{env}_in_acc"] = _whole_accuracy(record, env)
        for key in (f"env{env}_in_acc", f"fd_env{env}_in_acc"):
            if copy.get(key) is not None:
                copy[key] = _Traced(copy[key])
                copy[key].index = index
        return copy


def candidates_by_target(runs: RunRecords, test_split: str, by_source: bool) -> Iterator[Candidates]:
    """Each column's candidates among the runs of one row, dataset and trial."""
    grouped: defaultdict[Target, dict[RunInfo, list[Record]]] = defaultdict(dict)
    for run, records in runs.items():
        for env in run.test_envs:
            grouped[Target(run.dataset, run.test_envs if by_source else None, env)][run] = records
    return (Candidates(target, group, test_split) for target, group in grouped.items())


def _whole_accuracy(record: Record, env: int) -> float:
    """Accuracy on all of a test environment. DomainBed's records lack it: their splits are weighed."""
    if f"env{env}_all_acc" in record:
        return record[f"env{env}_all_acc"]
    args = record["args"]
    out, uda = args.get("holdout_fraction", 0.2), args.get("uda_holdout_fraction", 0)
    shares = {
        f"env{env}_in_acc": (1 - out) * (1 - uda),
        f"env{env}_out_acc": out,
        # uda splits are numbered among themselves, and only test environments have one.
        f"env{sorted(args['test_envs']).index(env)}_uda_acc": (1 - out) * uda,
    }
    present = {key: share for key, share in shares.items() if key in record}
    return sum(record[key] * share for key, share in present.items()) / sum(present.values())


def has_second_stage(record_keys: Iterable[str]) -> bool:
    """Whether `train_autolr` wrote any of these while retraining on whole environments."""
    return any(key.startswith("fd_env") for key in record_keys)


def _distinct_seeds(runs: Iterable[RunInfo]) -> dict[RunInfo, int]:
    """Methods tell runs apart by `hparams_seed`, so recipes that compete must not share one.

    The higher seed wins a tie: here the default variant, else the first by name.
    """
    recipes = {
        run: (run.variant not in ("", DEFAULT_VARIANT), run.algorithm, run.input_dir, run.variant)
        for run in runs
    }
    if len(set(recipes.values())) == 1:
        return {run: run.hparams_seed for run in recipes}
    draws = sorted({(recipe, -run.hparams_seed) for run, recipe in recipes.items()}, reverse=True)
    seeds = {draw: seed for seed, draw in enumerate(draws)}
    return {run: seeds[recipe, -run.hparams_seed] for run, recipe in recipes.items()}


def _merge_stages(records: list[Record]) -> list[Record]:
    """The second stage's last record, with the first stage's last validation accuracies."""
    first = [record for record in records if environments(record, "out")]
    second = [record for record in records if has_second_stage(record)]
    first = [record for record in first if not has_second_stage(record)] or first
    if not first or not second:
        return []
    return [{**second[-1], **{key: value for key, value in first[-1].items() if key.endswith("_out_acc")}}]
