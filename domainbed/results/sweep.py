"""The runs in a sweep's folder, or in several, and which of them count.

Records stay on disk until asked for, so memory stays small. Damage to one run is noted, and the rest is read.
"""

import contextlib
import functools
import itertools
import json
import math
import os
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from domainbed import catalog, migrations
from domainbed.errors import DomainBedError, counted, suggestion
from domainbed.hparams.declaring import parse_hparams
from domainbed.model_selection.base import Record, environments, finite
from domainbed.registry import plain_name
from domainbed.results.records import last_records, read_records, read_study, records_of, run_folders
from domainbed.runs import launches
from domainbed.runs.config import Role, flag_names, recorded_flags
from domainbed.runs.folder import (
    DONE,
    FINISHED,
    MANIFEST,
    RECORDS,
    SELECTED,
    DamagedFileError,
    RunFolder,
    RunState,
)
from domainbed.runs.staleness import Staleness, describe_changes

InputDirs = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
Settings = tuple[tuple[str, str], ...]  # names with their values as text, for those that are set
DEFAULT_VARIANT = "default"  # its rows go by their algorithm's name alone
SETTING_FLAGS = flag_names(Role.PROTOCOL, Role.DETAIL)
LEFT_OUT = ("stale", "unfinished")  # unless --include names them
_CLASS_HPARAMS = ("network", "augment_mix", "optd_mix")
_VERSION_UNKNOWN = {"version": None}  # stands for the manifest of one of our runs
_TEST_ACCURACIES = ("env{}_in_acc", "env{}_out_acc", "env{}_all_acc", "fd_env{}_in_acc")


@dataclass(frozen=True)
class Setup:
    """What a run was made with. Runs that agree share one instance."""

    version: str | None
    torch: str | None
    data: str | None
    plugins: Settings
    flags: Settings


@dataclass(frozen=True, slots=True, eq=False)
class RunInfo:
    folder: Path
    input_dir: str  # a short name for the --input_dir that it was found in
    variant: str
    state: RunState
    setup: Setup
    hparams: Mapping[str, Any]
    has_records: bool
    lacks: frozenset[str]  # the scores that are newer than its records
    dataset: str
    algorithm: str
    trial_seed: int
    hparams_seed: int
    test_envs: tuple[int, ...]

    @property
    def identity(self) -> tuple[Any, ...]:
        return self.dataset, self.algorithm, self.trial_seed, self.hparams_seed, self.test_envs

    @property
    def users_classes(self) -> tuple[str, ...]:
        """Its network and mixes, where they are named in full as `module:Class`."""
        names = map(self.hparams.get, _CLASS_HPARAMS)
        return tuple(sorted({name for name in names if isinstance(name, str) and ":" in name}))

    def setting(self, name: str) -> str | None:
        """A flag's value, else a hyperparameter's."""
        value = (dict(self.setup.flags) if name in SETTING_FLAGS else self.hparams).get(name)
        return None if value is None else _as_text(value)


@dataclass(frozen=True)
class Dataset:
    name: str
    environments: tuple[str, ...]
    simulated: bool = False
    class_names: tuple[str, ...] = ()
    has_photographs: bool = True  # as far as is known

    @property
    def label(self) -> str:
        return f"{self.name} (simulated)" if self.simulated else self.name

    def names(self, envs: Iterable[int]) -> str:
        return ", ".join(self.environments[env] for env in envs)


class _Place(NamedTuple):
    folder: Path
    input_dir: str = ""
    variant: str = ""


@dataclass
class Sweep:
    paths: list[Path]
    runs: list[RunInfo] = field(default_factory=list)  # by input, then in the order of the variants
    unidentified: dict[Path, RunState] = field(default_factory=dict)  # jobs that have not said what they are
    nested: list[Path] = field(default_factory=list)  # other sweeps inside these folders, which are not read
    problems: dict[str, None] = field(default_factory=dict)  # damage met so far, as an ordered set
    datasets: dict[str, Dataset] = field(default_factory=dict)
    stale: dict[RunInfo, tuple[str, ...]] = field(default_factory=dict)  # what has changed since it ran
    is_upstreams: bool = True  # whether DomainBed itself made every run
    summarised_adaptations: dict[Path, Any] = field(default_factory=dict)  # a study's, by run folder
    _staleness: Staleness = field(default_factory=Staleness)
    _in_memory: dict[RunInfo, list[Record]] = field(default_factory=dict)

    @classmethod
    def open(cls, input_dirs: InputDirs) -> "Sweep":
        """Each is the folder of a sweep or of a run, or a study's file."""
        given = [input_dirs] if isinstance(input_dirs, str | os.PathLike) else input_dirs
        paths = list({os.path.realpath(path): Path(path) for path in given}.values())
        sweep = cls(paths)
        for path, name in zip(paths, _short_names(paths)):
            earlier = len(sweep.runs)
            if path.is_file():
                sweep._add_study(path, name)
            else:
                sweep._add_sweep(path, name)
            if not any(run.has_records for run in sweep.runs[earlier:]):
                raise DomainBedError(sweep._why_empty(path) if path == paths[0] else _nothing_in(path))
        return sweep

    @classmethod
    def of_records(cls, records: Iterable[Record]) -> "Sweep":
        sweep = cls([])
        by_run: dict[tuple[Any, ...], list[Record]] = {}
        for record in records:
            by_run.setdefault(_identity(record["args"]), []).append(record)
        for group in by_run.values():
            place = _Place(Path(group[0]["args"].get("output_dir", "")))
            sweep._in_memory[sweep._add_run(place, RunState.DONE, group[0], {})] = group
        return sweep

    def __str__(self) -> str:
        return ", ".join(map(str, self.paths))

    @property
    def folder(self) -> Path | None:
        """Where tables and the report are saved unasked: only a single folder is the obvious place."""
        return self.paths[0] if len(self.paths) == 1 and self.paths[0].is_dir() else None

    def keep_only(self, datasets: Sequence[str], algorithms: Sequence[str], variants: Sequence[str]) -> None:
        """Forget the other runs. An empty list keeps all."""
        for kind, names in {"dataset": datasets, "algorithm": algorithms, "variant": variants}.items():
            if names:
                self._keep_only(kind, names)

    def _keep_only(self, kind: str, names: Sequence[str]) -> None:
        name_of = {run: getattr(run, kind) or DEFAULT_VARIANT for run in self.runs}
        present = list(dict.fromkeys(name_of.values()))
        for name in names:
            if not meant(name, present):
                raise DomainBedError(
                    f"--{kind}s {name} has no run here.{suggestion(name, present)} There are {', '.join(present)}."
                )
        kept = {each for name in names for each in meant(name, present)}
        self.keep([run for run in self.runs if name_of[run] in kept])

    def keep(self, runs: list[RunInfo]) -> None:
        self.runs = runs
        self.datasets = {run.dataset: self.datasets[run.dataset] for run in self.runs}

    def left_out(self, run: RunInfo, include: Container[str]) -> str | None:
        """Why a run does not count: it is "stale" or "unfinished", and `include` does not name that.

        One that --halving "stopped" never counts: it has lost, and the survivors are chosen among.
        """
        if run.state is RunState.STOPPED:
            return "stopped"
        reasons = {"stale": run in self.stale, "unfinished": run.state not in FINISHED}
        return next((reason for reason, holds in reasons.items() if holds and reason not in include), None)

    def counting(self, runs: Iterable[RunInfo], include: Container[str]) -> list[RunInfo]:
        return [run for run in runs if run.has_records and not self.left_out(run, include)]

    def left_out_notes(self, runs: Sequence[RunInfo], include: Container[str]) -> Iterator[str]:
        """How many of these runs are stale, unfinished or stopped, whether they count, and what to run."""
        stale = [run for run in runs if run in self.stale]
        unfinished = [
            run for run in runs if run.has_records and self.left_out(run, ["stale"]) == "unfinished"
        ]
        yield from describe_changes(self.stale[run] for run in stale)
        for kind, found, flags in (("stale", stale, ["--rerun_stale"]), ("unfinished", unfinished, [])):
            if found:
                number = f"{counted(len(found), f'{kind} run')} {'are' if found[1:] else 'is'}"
                effect = "counted" if kind in include else f"left out, unless you pass --include {kind}"
                commands = ", then ".join(f"`{command}`" for command in self._remedies(found, flags))
                yield f"{number} {effect}." + (f" To put that right, run {commands}." if commands else "")
        if stopped := sum(run.state is RunState.STOPPED for run in runs):
            yield (
                f"the search was cut short: --halving stopped {stopped} of {counted(len(runs), 'run')} early, "
                "and the choice is among the rest."
            )

    def require_counting(self, runs: Sequence[RunInfo], include: Container[str]) -> list[RunInfo]:
        """Those of `runs` that count. It is an error if none does."""
        if counting := self.counting(runs, include):
            return counting
        why = " ".join(self.left_out_notes(runs, include)) or "None has a record yet."
        raise DomainBedError(f"no finished, up-to-date run is left to choose from in {self}. {why}")

    def _remedies(self, runs: Sequence[RunInfo], flags: Sequence[str]) -> list[str]:
        resuming, combining = [], []
        for parent, run in {run.folder.parent: run for run in runs}.items():
            # A run lies in its sweep's folder, or in a variant's folder within that.
            for folder in (parent, parent.parent):
                if (folder / launches.MEMORY).exists():
                    resuming.append(launches.resume_command(folder, *flags))
            if ensemble := self.manifest(RunFolder(run.folder)).get("ensemble"):
                combining.append(ensemble["command"])
        return list(dict.fromkeys(resuming + combining))

    def batches(self, runs: Iterable[RunInfo]) -> Iterator[dict[RunInfo, list[Record]]]:
        """The records of one row's runs, a dataset and trial at a time: all that any rule compares."""
        ordered = sorted(runs, key=lambda run: (run.dataset, run.trial_seed, run.identity))
        newer = self.newer_scores()
        for _, group in itertools.groupby(ordered, key=lambda run: (run.dataset, run.trial_seed)):
            yield {run: [migrations.without(each, newer) for each in self.records(run)] for run in group}

    def newer_scores(self) -> frozenset[str]:
        """Those that some runs lack. No choice reads them, so that one rule fills a whole table."""
        return frozenset().union(*(run.lacks for run in self.runs))

    def records(self, run: RunInfo) -> list[Record]:
        if run in self._in_memory:
            return self._in_memory[run]
        records, problems = read_records(run.folder)
        distinct = {id(record["args"]): record["args"] for record in records}  # usually one, which all share
        if others := {key for key, args in distinct.items() if _identity(args) != run.identity}:
            records = [record for record in records if id(record["args"]) not in others]
        stages = {(record["step"], record["args"].get("holdout_fraction")) for record in records}
        if len(stages) < len(records):
            problems.append(
                f"{run.folder / RECORDS} repeats steps, as a rerun appended to it would; all count."
            )
        return self._usable(run, records, problems)

    def selected(self, folder: Path) -> dict[str, dict[str, Any]]:
        """A run's `RunFolder.selected()`, or nothing if that file is damaged."""
        with self._tolerating(folder / SELECTED):
            return RunFolder(folder).selected()
        return {}

    def _usable(self, run: RunInfo, records: list[Record], problems: Sequence[str] = ()) -> list[Record]:
        """The records whose test accuracies are numbers."""
        self.problems.update(dict.fromkeys(problems))
        keys = [key.format(env) for env in run.test_envs for key in _TEST_ACCURACIES]
        bad = {
            place: record["step"]
            for place, record in enumerate(records)
            for key in keys
            if (value := record.get(key)) is not None and finite(value) is None
        }
        if not bad:
            return records
        steps = f"step {bad[min(bad)]}" + (f" and {len(bad) - 1} more" if len(bad) > 1 else "")
        problem = f"skipped {steps} of {run.folder / RECORDS}: a test accuracy is not a finite number."
        self.problems[problem] = None
        return [record for place, record in enumerate(records) if place not in bad]

    @contextlib.contextmanager
    def _tolerating(self, path: Path, effect: str = "the run's records still count") -> Iterator[None]:
        """Around the reading of a stored file: if it is damaged, add a problem and go on."""
        try:
            yield
        except OSError as error:
            self.problems[f"skipped {path}: {error.strerror}."] = None
        except DamagedFileError:
            self.problems[f"skipped {path}, which is damaged; {effect}."] = None

    def _add_study(self, path: Path, name: str) -> None:
        for summary in read_study(path):
            records = records_of(summary)
            place = _Place(path / summary["folder"], name, summary["folder"].rpartition("/")[0])
            state = RunState.DIVERGED if summary.get("diverged") else RunState.DONE
            state = RunState.STOPPED if summary.get("stopped") else state
            run = self._add_run(place, state, records[-1], _VERSION_UNKNOWN)
            self._in_memory[run] = self._usable(run, records)
            if "adaptations" in summary:
                self.summarised_adaptations[run.folder] = summary["adaptations"]

    def _add_sweep(self, path: Path, name: str) -> None:
        folders = run_folders(path)
        variants = []
        with self._tolerating(path / launches.MEMORY, "its variants are not known"):
            variants = [variant for variant in launches.variants(path) if path / variant in folders]
        variants += [folder.name for folder in folders if folder != path and launches.holds_ensembles(folder)]
        for folder in folders:
            if folder == path or folder.name not in variants:
                self._add_folder(_Place(folder, name))
        for variant in variants:
            for folder in run_folders(path / variant):
                self._add_folder(_Place(folder, name, variant))

    def manifest(self, folder: RunFolder) -> Mapping[str, Any]:
        with self._tolerating(folder.path / MANIFEST):
            return folder.manifest() or {}
        return _VERSION_UNKNOWN

    def _add_folder(self, place: _Place) -> None:
        folder = RunFolder(place.folder)
        state, manifest = folder.state(), self.manifest(folder)
        samples = {_identity(record["args"]): record for record in last_records(folder.path, bool(manifest))}
        for record in samples.values():
            short = _shortfall(folder.path, record, manifest) if state is RunState.DONE else None
            if short:
                self.problems[short] = None
            run = self._add_run(place, RunState.INTERRUPTED if short else state, record, manifest)
            if changes := self._staleness.changes(folder.path, manifest):
                self.stale[run] = changes
        if samples:
            return
        self.problems.update(dict.fromkeys(read_records(folder.path)[1]))
        if "args" in manifest:
            self._add_run(place, state, {key: manifest.get(key) for key in ("args", "hparams")}, manifest)
        elif state != RunState.WAITING or launches.is_job_name(folder.path.name):
            self.unidentified[folder.path] = state
        elif any(folder.path.glob(f"*/{RECORDS}")) or (folder.path / launches.MEMORY).exists():
            self.nested.append(folder.path)

    def _add_run(
        self, place: _Place, state: RunState, record: Record, manifest: Mapping[str, Any]
    ) -> RunInfo:
        args, hparams = record["args"], record.get("hparams")
        hparams = hparams if isinstance(hparams, dict) else {}
        setup, lacks = _setup(args, manifest), migrations.scores_newer_than(record)
        run = RunInfo(*place, state, setup, hparams, "step" in record, lacks, *_identity(args))
        self.runs.append(run)
        self.is_upstreams &= not manifest
        count = 1 + max((*run.test_envs, *environments(record, "in", "out")), default=-1)
        known = self.datasets.get(run.dataset)
        if (
            known is None
            or len(known.environments) < count
            or ("dataset" in manifest and not known.class_names)
        ):
            described = _describe(run.dataset, count, manifest.get("dataset") or {})
            if known is None or len(described.environments) >= len(known.environments):
                self.datasets[run.dataset] = described
        return run

    def _why_empty(self, path: Path) -> str:
        if self.problems:
            return f"no usable records in {path}: {next(iter(self.problems))}"
        if self.runs or self.unidentified:
            return (
                f"no run in {path} has a record yet: "
                "`domainbed sweep status` says whether they wait, run or failed."
            )
        if self.nested:
            return (
                f"the runs of {path} are in sub-folders, each a sweep of its own: "
                f"give one or several as --input_dir: {', '.join(map(str, self.nested))}."
            )
        return _nothing_in(path)


def meant(name: str, present: Iterable[str]) -> list[str]:
    """The names that a user means by `name`: itself, or else those such as `module:name`."""
    found = {each for each in present if name in (each, plain_name(each))}
    return [name] if name in found else sorted(found)


def different_sets(runs: Iterable[RunInfo], flags: Iterable[str]) -> str | None:
    """What makes these runs' scores incomparable, if they were measured on different examples."""
    setups = {run.setup for run in runs}
    # A dataset without a fingerprint has an outline, "SIZES of SHAPE ...", and a hyperparameter may set the shape.
    if len({setup.data.partition(" of ")[0] for setup in setups if setup.data}) > 1:
        return "data"
    for name in flags:
        if len(values := {dict(setup.flags).get(name, "the default") for setup in setups}) > 1:
            return f"--{name} ({', '.join(sorted(values))})"
    return None


def _identity(args: Mapping[str, Any]) -> tuple[Any, ...]:
    held_out = tuple(sorted(set(args["test_envs"])))
    return args["dataset"], args["algorithm"], args["trial_seed"], args["hparams_seed"], held_out


def _setup(args: Mapping[str, Any], manifest: Mapping[str, Any]) -> Setup:
    version = manifest.get("version")
    return _shared_setup(
        (version and f"domainbed {version}") if manifest else "the original DomainBed",
        (manifest.get("libraries") or {}).get("torch"),
        (manifest.get("dataset") or {}).get("fingerprint"),
        tuple(sorted((manifest.get("plugins") or {}).items())),
        _as_settings(_flags(manifest.get("args") or args)),
    )


def _flags(args: Mapping[str, Any]) -> dict[str, Any]:
    """Equal for runs that mean the same. A flag that a run's version lacked has its default."""
    recorded = recorded_flags(args)
    flags = {name: recorded[name] for name in SETTING_FLAGS}
    if entry := catalog.DATASETS.get(args["dataset"]):
        flags["steps"] = flags["steps"] or entry.n_steps
        flags["checkpoint_freq"] = flags["checkpoint_freq"] or entry.checkpoint_freq
    try:
        overrides = _as_settings(parse_hparams(flags["hparams"]))
    except DomainBedError:  # a fork's own syntax
        return flags
    return {**flags, "hparams": " ".join(f"{name}={value}" for name, value in overrides) or None}


def _as_settings(values: Mapping[str, Any]) -> Settings:
    return tuple((name, _as_text(value)) for name, value in sorted(values.items()) if value is not None)


def _as_text(value: Any) -> str:
    if type(value) in (int, float) and math.isfinite(value):  # as JSON writes it, but sooner
        return repr(value).removesuffix(".0")
    return value if isinstance(value, str) else json.dumps(value, default=str)


_shared_setup = functools.cache(Setup)


def _shortfall(folder: Path, last: Record, manifest: Mapping[str, Any]) -> str | None:
    """A message if the records of a run that is marked done stop before its last step."""
    steps = manifest.get("steps") or last["args"].get("steps")
    if not isinstance(steps, int) or last["step"] >= steps - 1:
        return None
    # train_autolr stops at its third drop. Without a run.json, it is known by the rate in its records.
    if manifest.get("command") == "train_autolr" or ("command" not in manifest and "lr" in last):
        return None
    reached = max((record["step"] for record in read_records(folder)[0]), default=last["step"])
    if reached >= steps - 1:
        return None
    return (
        f"{folder} is marked done, but its records stop at step {reached} of {steps}, so it counts as "
        f"unfinished: restore its {RECORDS}, or delete its `{DONE}` file and resume the sweep."
    )


def _nothing_in(path: Path) -> str:
    return f"no {RECORDS} in {path} or its folders: give the --output_dir of a sweep or run."


def _short_names(paths: Sequence[Path]) -> list[str]:
    """The last part of each path, or as many parts as tell them apart."""
    parts = [Path(os.path.abspath(path)).parts for path in paths]
    for count in range(1, max(map(len, parts), default=0) + 1):
        names = ["/".join(each[-count:]).removesuffix(".jsonl") for each in parts]
        if len(set(names)) == len(names):
            return names
    return list(map(str, paths))


def _describe(name: str, count: int, recorded: Mapping[str, Any]) -> Dataset:
    """Names come from run.json, else from the catalogue, else from the environments' numbers."""
    entry = catalog.DATASETS.get(name)
    names = tuple(str(environment["name"]) for environment in recorded.get("environments", ()))
    names = names or (entry.environments if entry else ())
    shape = recorded.get("input_shape")
    return Dataset(
        name,
        names if len(names) >= count else tuple(f"env{env}" for env in range(count)),
        bool(recorded.get("simulated") or (entry and entry.simulated)),
        tuple(map(str, recorded.get("class_names") or ())),
        entry.family == "large_images" if entry else not shape or (len(shape) == 3 and shape[1] > 1),
    )
