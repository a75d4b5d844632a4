"""From a sweep to one ensemble for each of its cells: rank the runs, refuse what could leak, and combine."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from domainbed.datasets.generated import Debug
from domainbed.deployment.exporting import NotKeptError, chosen_model
from domainbed.ensembling.combining import (
    RunData,
    Saved,
    averaged_predictions,
    averaged_weights,
    config_of,
    layout,
)
from domainbed.errors import DomainBedError, warn
from domainbed.model_selection.base import Method, Record, first_measured, score_of
from domainbed.results.candidates import Choice, has_second_stage
from domainbed.results.sweep import DEFAULT_VARIANT, RunInfo, Sweep, different_sets
from domainbed.runs import launches
from domainbed.runs.folder import DONE, LAST_MODEL, RunFolder
from domainbed.runs.staleness import Staleness
from domainbed.system.seeds import seed_hash
from domainbed.training.init_from import why_target_may_be_seen

_BATCH_NORM_STEPS = 100
_SPLIT_FLAGS = ("holdout_fraction", "split_by", "task", "uda_holdout_fraction")
_SEEN = "so one may have trained on another's target"


@dataclass(frozen=True)
class Member:
    """One run, at the checkpoint with which it takes part."""

    run: RunInfo
    record: Record
    method: Method
    score: float

    @property
    def args(self) -> dict[str, Any]:
        return self.record["args"]

    @functools.cached_property
    def manifest(self) -> dict[str, Any]:
        return RunFolder(self.run.folder).manifest() or {}

    def model(self) -> Saved:
        run, record = self.run, self.record
        cell = (run.dataset, run.algorithm, run.trial_seed, None, None, self.score, run.hparams_seed)
        choice = Choice("selection", *cell, record["step"], run.folder, self.args, record.get("hparams"))
        try:
            return chosen_model(choice)[1]
        except NotKeptError:
            has_last = (run.folder / LAST_MODEL).exists()
            advice = "--last takes each run's last step" if has_last else "sweep without --skip_model_save"
            raise DomainBedError(
                f"{run.folder} did not keep its model of step {record['step']}: {advice}."
            ) from None


@dataclass(frozen=True)
class Cell:
    dataset: str
    algorithm: str  # empty where algorithms compete
    variant: str
    test_envs: tuple[int, ...]
    trial_seed: int
    members: Sequence[Member]  # the best first

    def __str__(self) -> str:
        row = " ".join(
            filter(None, [self.algorithm or "all algorithms", self.variant and f"({self.variant})"])
        )
        held_out = " ".join(map(str, self.test_envs)) or "none"
        return f"{row} on {self.dataset}, test_envs {held_out}, trial {self.trial_seed}"


def find_cells(
    sweep: Sweep, methods: Sequence[Method], compete: Collection[str], last: bool, include: Collection[str]
) -> list[Cell]:
    """Runs are ranked by the first of `methods` that all can be. With `last`, each is at its last step."""

    def place(run: RunInfo) -> tuple[Any, ...]:
        variant = "" if "variant" in compete or run.variant == DEFAULT_VARIANT else run.variant
        return (
            run.dataset,
            "" if "algorithm" in compete else run.algorithm,
            variant,
            run.test_envs,
            run.trial_seed,
        )

    cells = []
    for key, runs in itertools.groupby(sorted(_usable_runs(sweep, include), key=place), key=place):
        dataset, algorithm, variant, test_envs, trial = key
        cells.append(Cell(dataset, algorithm, variant, test_envs, trial, _ranked(sweep, runs, methods, last)))
    if all(len(cell.members) == 1 for cell in cells):
        raise DomainBedError(
            f"no cell of {sweep} has two finished runs to combine: "
            "sweep with --n_hparams 2 or more, or let variants or algorithms --compete."
        )
    return cells


def _usable_runs(sweep: Sweep, include: Collection[str]) -> list[RunInfo]:
    runs = [run for run in sweep.runs if not launches.holds_ensembles(run.folder.parent)]
    # Beside runs that hold out one environment, those that hold out two only serve `leave_one_out`.
    with_singles = {run.dataset for run in runs if len(run.test_envs) == 1}
    runs = [run for run in runs if len(run.test_envs) < 2 or run.dataset not in with_singles]
    counting = sweep.require_counting(runs, include)
    for line in sweep.left_out_notes(runs, include):
        warn(line)
    return counting


def _ranked(sweep: Sweep, runs: Iterable[RunInfo], methods: Sequence[Method], last: bool) -> list[Member]:
    records = {run: own[-1:] if last else own for batch in sweep.batches(runs) for run, own in batch.items()}
    for run, own in records.items():
        if own and has_second_stage(own[-1]):
            raise DomainBedError(
                f"{run.folder} is of train_autolr, whose second stage has no validation to rank it by."
            )
    method = first_measured(methods, [record for own in records.values() for record in own])
    best = {run: _best(run, own, method) for run, own in records.items()}
    if lacking := next((run for run, member in best.items() if not member), None):
        raise DomainBedError(
            f"the records of {lacking.folder} lack what {method.KEY} selects by: choose another --selection."
        )
    if differing := different_sets(records, method.SCORED_ON):
        raise DomainBedError(
            f"{next(iter(records)).folder} and the other runs of its cell have different {differing}, "
            f"so {method.KEY} scored them on different examples: combine runs that agree, by --variants."
        )
    return sorted(filter(None, best.values()), key=lambda member: -member.score)


def _best(run: RunInfo, records: Sequence[Record], method: Method) -> Member | None:
    scored = (
        Member(run, record, method, score)
        for record in records
        if (score := score_of(method, record)) is not None
    )
    return max(scored, key=lambda member: member.score, default=None)


@dataclass(frozen=True, kw_only=True)
class Maker:
    sweep: Path
    name: str  # of the variant that the ensembles form
    by_weights: bool
    top: int | None  # how many of the best runs to take; None goes down the ranking greedily
    data_dir: str | None
    plugins: Sequence[str]
    device: torch.device
    command: str

    def make(self, cells: Sequence[Cell]) -> Iterator[str]:
        """A line for each ensemble. One that was made from the same runs in the same way is left as it is."""
        for parent in {self._folder(cell).parent for cell in cells}:
            if parent.exists() and not launches.holds_ensembles(parent):
                raise DomainBedError(f"{parent} exists and holds no ensembles: choose another --name.")
        self._check(cells)
        for cell in cells:
            folder, made_from = RunFolder(self._folder(cell)), self._made_from(cell)
            account = (folder.manifest() or {}).get("ensemble", {})
            is_current = account.get("made_from") == made_from and DONE in folder.file_names()
            if not is_current or Staleness().changes(folder.path, folder.manifest()):
                loaded = self._load(cell.members[0])
                members = cell.members[: self.top] if self.top else self._greedily(cell.members, loaded)
                account = {
                    "command": self.command,
                    "members": list(map(self._entry, members)),
                    "made_from": made_from,
                }
                loaded.publish(
                    self._combined(members, loaded), folder.path, cell.algorithm or "Ensemble", account
                )
            ranking = cell.members[0].method.KEY
            yield f"{cell}: {len(account['members'])} of {len(cell.members)} runs, ranked by {ranking}"

    def _check(self, cells: Sequence[Cell]) -> None:
        compared = set()
        for cell in cells:
            loaded = self._load(cell.members[0])
            _check_data(cell, loaded)
            if len(cell.members) > 1 and cell.dataset not in compared:
                compared.add(cell.dataset)
                self._check_dealing(cell, loaded)
            layouts = [layout(member.model()) for member in cell.members]
            if self.by_weights:
                _check_start(cell)
                _require_alike(cell, layouts, "networks, so their weights cannot be averaged")

    def _check_dealing(self, cell: Cell, loaded: RunData) -> None:
        """ColoredMNIST and RotatedMNIST, as in DomainBed, deal their images to the domains by each run's seed."""
        if isinstance(loaded.data.dataset, Debug):  # its noise is new in each run, so none has seen another's
            return
        for member in cell.members[1:]:
            pairs = zip(loaded.data.environments, self._load(member).data.environments)
            if not all(torch.equal(ours.labels, theirs.labels) for ours, theirs in pairs):
                raise DomainBedError(
                    f"{cell.dataset} deals its examples to the domains anew in each run, {_SEEN}: "
                    "its runs cannot be combined."
                )

    def _folder(self, cell: Cell) -> Path:
        identity = seed_hash(cell.dataset, cell.algorithm, cell.test_envs, cell.trial_seed)
        held_out = "+".join(map(str, cell.test_envs[:4])) or "none"
        variant = "_".join(filter(None, [cell.variant, self.name]))
        return self.sweep / variant / f"test_envs_{held_out}_trial{cell.trial_seed}_{identity:08x}"

    def _entry(self, member: Member) -> dict[str, Any]:
        return {"folder": os.path.relpath(member.run.folder, self.sweep), "step": member.record["step"]}

    def _made_from(self, cell: Cell) -> list[Any]:
        return [
            self.by_weights,
            self.top and min(self.top, len(cell.members)),
            *({**self._entry(each), "record": seed_hash(each.record)} for each in cell.members),
        ]

    def _load(self, member: Member) -> RunData:
        moved = Staleness().data_dir(member.run.folder, member.manifest)
        data_dir = self.data_dir or moved or member.args.get("data_dir")
        config = config_of(member.args, data_dir=data_dir, plugins=self.plugins)
        return RunData(config, member.record.get("hparams") or {}, self.device)

    def _combined(self, members: Sequence[Member], loaded: RunData) -> Saved:
        models = [member.model() for member in members]
        if self.by_weights:
            return averaged_weights(models, loaded.training_inputs(_BATCH_NORM_STEPS), self.device)
        return averaged_predictions(models)

    def _greedily(self, ranked: Sequence[Member], loaded: RunData) -> list[Member]:
        """Each run is kept if the sources' held-out examples are classified no worse with it (Ramé et al., 2022)."""
        validation = loaded.splits.validation
        if not validation:
            raise DomainBedError(
                "these runs held out no source examples to choose members by: pass --members all."
            )
        kept: list[Member] = []
        sums: list[Tensor] = []
        best = 0.0
        for member in ranked:
            tried = loaded.probabilities(
                self._combined([*kept, member] if self.by_weights else [member], loaded), validation
            )
            if sums and not self.by_weights:
                tried = [earlier + new for earlier, new in zip(sums, tried)]
            accuracy = sum(
                (each.argmax(1) == split.labels).double().mean().item()
                for each, split in zip(tried, validation)
            )
            if accuracy >= best - 1e-12:
                kept, sums, best = [*kept, member], tried, accuracy
        return kept


# Why the runs of a cell cannot be combined.


def _require_alike(cell: Cell, values: Sequence[Any], what: str) -> None:
    """There is a value for each member."""
    for member, value in zip(cell.members, values):
        if value != values[0]:
            raise DomainBedError(
                f"{cell.members[0].run.folder} and {member.run.folder} have different {what}."
            )


def _check_data(cell: Cell, loaded: RunData) -> None:
    _require_alike(cell, [member.run.setup.data for member in cell.members], f"data, {_SEEN}")
    then, now = cell.members[0].run.setup.data, loaded.data.attribute("data_fingerprint")
    if then and now and then != now:
        raise DomainBedError(
            f"{cell.dataset} has changed since {cell.members[0].run.folder} was trained, which may have seen today's "
            "target: give the data of then as --data_dir, or train again with `domainbed sweep resume --rerun_stale`."
        )
    for name in _SPLIT_FLAGS:
        values = [member.run.setting(name) for member in cell.members]
        _require_alike(cell, values, f"--{name}, so one has trained on examples that the other held out")
    for member in cell.members:
        config = dataclasses.replace(loaded.config, init_from=member.args.get("init_from"))
        if why := why_target_may_be_seen(config, loaded.data, member.record.get("hparams") or {}):
            raise DomainBedError(f"{member.run.folder} may have seen its target: it {why}.")


def _check_start(cell: Cell) -> None:
    starts = [member.args.get("init_from") for member in cell.members]
    _require_alike(cell, starts, "--init_from, so their weights cannot be averaged")
    for member in cell.members:
        if not (member.args.get("shared_init") or member.args.get("init_from")):
            raise DomainBedError(
                f"{member.run.folder} began from weights of its own, and an average of such runs is noise: "
                "sweep with --shared_init, or use --average predictions."
            )
