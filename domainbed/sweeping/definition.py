"""What a sweep runs, a grid of jobs with the flags of `train` that they share, and how they are run."""

import dataclasses
import itertools
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from domainbed import catalog
from domainbed.errors import DomainBedError
from domainbed.flags import check_fields, flag, flags_of, parse_duration, parse_test_envs, whole
from domainbed.hparams.declaring import parse_hparams
from domainbed.hparams.search import parse_search
from domainbed.runs.config import FLAGS, Role, TrainConfig, flag_names
from domainbed.system.seeds import seed_hash

TrainArgs = dict[str, Any]

MAX_JOBS = 1_000_000  # DomainBed's defaults make 438,600
RUN_FLAGS = {name: each for name, each in FLAGS.items() if each.role is not Role.GRID}
UNHASHED = frozenset(flag_names(Role.EXECUTION))  # these travel with a job, but cannot change its records
_ALWAYS_HASHED = ("data_dir", "task", "holdout_fraction")  # as in DomainBed; other flags only when set
_DEFAULT_DATASETS = tuple(name for name in catalog.UPSTREAM_DATASETS if not name.startswith("Debug"))


@dataclass(kw_only=True)
class Definition:
    # fmt: off
    datasets: Sequence[str] = flag(
        _DEFAULT_DATASETS, "(DomainBed's, without Debug28 and Debug224)", metavar="NAME", upstream=True)
    algorithms: Sequence[str] = flag(
        catalog.UPSTREAM_ALGORITHMS, "(DomainBed's 34)", metavar="NAME", upstream=True)
    n_hparams_from: int = flag(
        0, "the first hyperparameter seed; seed 0 means the defaults", **whole(0, 2**63), upstream=True)
    n_hparams: int = flag(
        20, "hyperparameter seeds stop below this", **whole(1, 2**63), upstream=True)
    n_trials: int = flag(
        3, "repetitions, each with its own splits and draws", **whole(1, MAX_JOBS), upstream=True)
    first_trial: int = flag(
        0, "the first trial's seed, from which the others count up", **whole(0, 2**32))
    test_envs: list[int] | None = flag(
        None, "hold out just this set; `none` trains on every domain", many=True, metavar="N", upstream=True,
        parse=lambda given: None if given is None else parse_test_envs(given))
    single_test_envs: bool = flag(
        False, "hold out each environment, but no pairs", type=bool, upstream=True)
    single_source: bool = flag(
        False, "train on each domain alone", type=bool)
    # fmt: on

    run: TrainArgs = field(default_factory=dict)
    variant: str = ""  # the sub-folder of its jobs
    directory: str = field(default_factory=os.getcwd)  # where relative paths start
    # The former values of paths in `run` that have moved. Jobs are still named after those.
    hashed_as: TrainArgs = field(default_factory=dict)

    # Learnt from the classes and remembered, so that planning again does not import them.
    n_environments: dict[str, int] = field(default_factory=dict)
    names_checked: bool = False

    @classmethod
    def from_options(cls, options: Mapping[str, Any], variant: str = "") -> "Definition":
        """Build it from flags or a sweep file's keys, checking each value."""
        definition = cls(variant=variant, **{name: options[name] for name in GRID_FLAGS if name in options})
        check_fields(definition)
        definition.datasets = list(dict.fromkeys(definition.datasets))
        definition.algorithms = list(dict.fromkeys(definition.algorithms))
        if definition.test_envs:
            definition.test_envs = sorted(definition.test_envs)
        definition.n_environments = {
            name: len(catalog.DATASETS[name].environments)
            for name in definition.datasets
            if name in catalog.DATASETS
        }
        definition.run = {name: options[name] for name in RUN_FLAGS if name in options}
        checked, default = definition.check().as_args(), TrainConfig().as_args()
        definition.run = {
            name: checked[name]
            for name in RUN_FLAGS
            if name in _ALWAYS_HASHED or checked[name] != default[name]
        }
        return definition

    def check(self) -> TrainConfig:
        """Refuse bad values. Returns the flags that the jobs share."""
        check_fields(self)
        if not (self.datasets and self.algorithms):
            raise DomainBedError("--datasets and --algorithms each need at least one name.")
        if self.n_hparams_from >= self.n_hparams:
            raise DomainBedError(
                f"--n_hparams ({self.n_hparams}) must be above --n_hparams_from ({self.n_hparams_from}): "
                "the hyperparameter seeds run from one up to the other."
            )
        if (self.test_envs is not None) + self.single_test_envs + self.single_source > 1:
            raise DomainBedError("give only one of --test_envs, --single_test_envs and --single_source.")
        shared = TrainConfig(**self.run, test_envs=[0] if self.test_envs is None else self.test_envs)
        if both := parse_search(shared.search).names & parse_hparams(shared.hparams).keys():
            raise DomainBedError(f"{min(both)} is both searched and fixed: drop it from search or hparams.")
        return shared

    @property
    def n_points(self) -> int:
        """Of the grid of --search, at each of which every draw is run."""
        return parse_search(self.run.get("search")).n_points

    @property
    def hashed(self) -> TrainArgs:
        """The shared flags that go into each job's hash."""
        return {name: value for name, value in self.run.items() if name not in UNHASHED} | self.hashed_as

    def identity(self) -> tuple[Any, ...]:
        """Equal for two definitions of the same jobs."""
        return (self.variant, self.hashed, *(getattr(self, name) for name in GRID_FLAGS))

    def chosen_sources(self, n_environments: int) -> int | None:
        """How many domains its jobs train on, if the user chose that and not DomainBed's protocol."""
        if self.single_source:
            return 1
        return None if self.test_envs is None else n_environments - len(self.test_envs)

    def jobs(self) -> Iterator[TrainArgs]:
        """The flags of each job, in DomainBed's order and with its seeds."""
        n_points = self.n_points
        hparams_seeds = range(self.n_hparams_from * n_points, self.n_hparams * n_points)
        trials = range(self.first_trial, self.first_trial + self.n_trials)
        for trial_seed, dataset, algorithm in itertools.product(trials, self.datasets, self.algorithms):
            for envs, hparams_seed in itertools.product(self._held_out_sets(dataset), hparams_seeds):
                yield {
                    **self.run,
                    "dataset": dataset,
                    "algorithm": algorithm,
                    "test_envs": envs,
                    "hparams_seed": hparams_seed,
                    "trial_seed": trial_seed,
                    # The points of a grid share their draw's seed, and so differ in nothing else.
                    "seed": seed_hash(dataset, algorithm, envs, hparams_seed // n_points, trial_seed),
                }

    def n_jobs(self) -> int:
        """Counted without listing them. A dataset whose environments are not known yet counts as one."""
        sets = 0
        for dataset in self.datasets:
            n = 1 if self.test_envs is not None else self.n_environments.get(dataset, 1)
            sets += n if self.single_test_envs or self.single_source or n < 3 else n * (n + 1) // 2
        runs = (self.n_hparams - self.n_hparams_from) * self.n_points
        return sets * len(self.algorithms) * self.n_trials * runs

    def _held_out_sets(self, dataset: str) -> list[list[int]]:
        if self.test_envs is not None:
            return [self.test_envs]
        if (n := self.n_environments[dataset]) < 2:
            raise DomainBedError(
                f"{dataset} has no environment to hold out: train on it with --test_envs none."
            )
        if self.single_source:
            return [[env for env in range(n) if env != source] for source in range(n)]
        return [[env] for env in range(n)] if self.single_test_envs else list(all_test_env_combinations(n))


GRID_FLAGS = flags_of(Definition)


def check_size(definitions: Sequence[Definition]) -> None:
    # Launches into one folder often repeat each other's jobs, but variants never do.
    largest: dict[str, int] = {}
    for definition in definitions:
        largest[definition.variant] = max(definition.n_jobs(), largest.get(definition.variant, 0))
    if (n := sum(largest.values())) > MAX_JOBS:
        raise DomainBedError(
            f"this sweep has at least {n:,} jobs, and the limit is {MAX_JOBS:,}: lower --n_hparams or "
            "--n_trials, or choose fewer --datasets, --algorithms, held-out sets or values to search."
        )


def all_test_env_combinations(n: int) -> Iterator[list[int]]:
    """Each environment and each pair, as far as they leave one to train on."""
    for first in range(n):
        held_out = [[first], *([first, second] for second in range(first + 1, n))]
        yield from (envs for envs in held_out if len(envs) < n)


def _parse_slurm(given: Mapping[str, Any] | Sequence[str]) -> dict[str, Any]:
    """sbatch's options, from a table or from words KEY=VALUE."""
    if isinstance(given, Mapping):
        return dict(given)
    options: dict[str, Any] = {}
    for word in given if isinstance(given, list | tuple) else [given]:
        key, _, value = str(word).partition("=")
        if not (key and value):
            raise DomainBedError(f"--slurm takes KEY=VALUE, such as partition=gpu, not {word!r}.")
        options[key] = int(value) if value.isdecimal() else {"true": True, "false": False}.get(value, value)
    return options


@dataclass(frozen=True, kw_only=True)
class Settings:
    """How a sweep's jobs are run. Nothing here changes their records."""

    # fmt: off
    command_launcher: str = flag(
        "local", "local, multi_gpu, slurm, ray, dummy, or your own", upstream=True)
    workers: int | None = flag(
        None, "jobs at once (one per core, or --jobs_per_gpu per GPU)", **whole(1, 100_000))
    jobs_per_gpu: int = flag(
        1, "jobs that share a GPU", **whole(1, 1000))
    retries: int = flag(
        0, "further attempts at a job that crashes or times out", **whole(0))
    job_timeout: float | None = flag(  # seconds
        None, "stop an attempt after this long: 90, 30m, 2h, none", parse=parse_duration)
    skip_data_check: bool = flag(
        False, "for data that only the nodes can see", type=bool)
    jobs_per_task: int = flag(
        1, "jobs in each Slurm task", **whole(1))
    slurm: Mapping[str, Any] = flag(
        (), "sbatch options: partition=gpu gpus_per_node=1 time=240", parse=_parse_slurm, metavar="KEY=VALUE")
    detach: bool = flag(
        False, "return once the jobs are in Slurm's queue", type=bool)
    ray_address: str | None = flag(
        None, "the Ray cluster to use (a new instance on this machine)")
    halving: str | bool = flag(
        False, "stop poor draws early, by this selection method (mixup_adversarial if it is recorded, else iid); "
        "`off` carries stopped draws on", bare="auto", metavar="METHOD")
    # fmt: on

    def __post_init__(self) -> None:
        check_fields(self)

    @property
    def runs_here(self) -> bool:
        """Whether jobs use this machine's devices, and not those of a cluster's nodes."""
        own_ray = self.command_launcher == "ray" and not self.ray_address
        return own_ray or self.command_launcher in ("local", "multi_gpu")

    @property
    def halves(self) -> bool:
        return self.halving not in (False, "off")

    def updated(self, options: Mapping[str, Any]) -> "Settings":
        given = {name: options[name] for name in LAUNCH_FLAGS if name in options}
        given["slurm"] = {**self.slurm, **options.get("slurm", {})}
        return dataclasses.replace(self, **given)

    def not_default(self) -> list[str]:
        default = Settings()
        return [name for name in LAUNCH_FLAGS if getattr(self, name) != getattr(default, name)]

    def as_flag(self, name: str) -> str:
        value = getattr(self, name)
        if name == "slurm":
            return shlex.join(["--slurm", *(f"{key}={item}" for key, item in value.items())])
        if name == "job_timeout":
            return f"--job_timeout {value:g}s"
        return f"--{name}" if value is True else f"--{name} {value}"


LAUNCH_FLAGS = flags_of(Settings)
