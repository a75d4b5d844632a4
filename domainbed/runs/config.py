"""What one run is asked to do. Each flag is one field, from which parsers, sweep files and notes derive."""

import dataclasses
import enum
import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from domainbed import catalog, migrations
from domainbed.errors import DomainBedError
from domainbed.flags import Check, check_fields, flag, flags_of, parse_test_envs, whole
from domainbed.hparams.declaring import parse_hparams
from domainbed.hparams.search import search_text
from domainbed.registry import is_built_in, qualified_name


class Role(enum.Enum):
    """What a flag has to do with a run's results. All but EXECUTION are part of a job's identity."""

    GRID = enum.auto()  # a sweep sets it for each job
    PROTOCOL = enum.auto()  # runs that one table compares should agree on it
    DETAIL = enum.auto()  # it may change the records, but runs that differ in it can be compared
    EXECUTION = enum.auto()  # it cannot change the records, and may change when a run resumes


def _hparams_text(given: Any) -> Any:
    """JSON text, as typed. Python callers and sweep files may give a mapping."""
    return json.dumps(_as_plain(given), sort_keys=True, default=str) if isinstance(given, Mapping) else given


_PATH = Check(bool, "a path")
_ANY_SEED = Check(lambda n: abs(n) < 2**64, "a whole number below 2^64")
_SEED = Check(lambda n: 0 <= n < 2**32, "from 0 to 2^32 - 1")
_FRACTION = Check(lambda x: 0 <= x < 1, "at least 0 and below 1")
_ALPHA = Check(lambda x: 1e-30 <= x <= 10**6, "from 1e-30 to 1,000,000")
_DEVICE = Check(
    lambda name: bool(re.fullmatch(r"auto|cpu|mps|cuda(:\d{1,3})?", name)), "auto, cpu, mps, cuda or cuda:N"
)


@dataclass(kw_only=True)
class TrainConfig:
    """The flags of `domainbed train`, under the same names. Checked on construction."""

    # fmt: off
    data_dir: str | None = flag(
        None, "the folder that holds the datasets",
        role=Role.DETAIL, upstream=True)
    dataset: str = flag(
        "RotatedMNIST", "a name from `domainbed list`, or one made by `domainbed prepare`",
        role=Role.GRID, upstream=True)
    algorithm: str = flag(
        "ERM", "a name from `domainbed list`, or module:Class",
        role=Role.GRID, upstream=True)
    task: str = flag(
        "domain_generalization", "domain_adaptation also passes unlabelled target batches",
        role=Role.PROTOCOL, choices=("domain_generalization", "domain_adaptation"), upstream=True)
    hparams: Any = flag(
        None, "a JSON object of hyperparameters to override",
        role=Role.PROTOCOL, parse=_hparams_text, metavar="JSON", upstream=True)
    hparams_seed: int = flag(
        0, "0 for the default hyperparameters, else the number of a random draw",
        role=Role.GRID, type=int, check=_ANY_SEED, upstream=True)
    trial_seed: int = flag(
        0, "seeds the splits and the hyperparameter draws",
        role=Role.GRID, type=int, check=_ANY_SEED, upstream=True)
    seed: int = flag(
        0, "seeds everything else",
        role=Role.GRID, type=int, check=_SEED, upstream=True)
    steps: int | None = flag(
        None, "training steps (the dataset's default)",
        role=Role.PROTOCOL, **whole(1, 10**9), upstream=True)
    checkpoint_freq: int | None = flag(
        None, "steps between records (the dataset's default)",
        role=Role.PROTOCOL, **whole(1, 10**12), upstream=True)
    test_envs: Sequence[int] = flag(
        (0,), "the held-out environments, or `none` to train on all (0)",
        role=Role.GRID, parse=parse_test_envs, metavar="N", upstream=True)
    output_dir: str = flag(
        "train_output", "the run's folder",
        role=Role.GRID, upstream=True)
    holdout_fraction: float = flag(
        0.2, "the share of each environment kept for validation",
        role=Role.PROTOCOL, type=float, check=_FRACTION, upstream=True)
    uda_holdout_fraction: float = flag(
        0, "the share of a test environment given unlabelled",
        role=Role.PROTOCOL, type=float, check=_FRACTION, upstream=True)
    skip_model_save: bool = flag(
        False, "write no model files",
        role=Role.EXECUTION, type=bool, upstream=True)
    save_model_every_checkpoint: bool = flag(
        False, "also write model_stepN.pkl",
        role=Role.EXECUTION, type=bool, upstream=True)

    preset: str | None = flag(
        None, "a named set of hyperparameters, under --hparams; see `domainbed list`",
        role=Role.PROTOCOL)
    search: Any = flag(
        None, "a JSON object that gives hyperparameters a grid of values, or a range to be drawn from",
        role=Role.PROTOCOL, parse=lambda given: search_text(_as_plain(given)), metavar="JSON")
    fixed_hparams: bool = flag(
        False, "draw the same hyperparameters in every trial",
        role=Role.DETAIL, type=bool)
    shared_init: bool = flag(
        False, "give all runs of a trial the same initial weights",
        role=Role.PROTOCOL, type=bool)
    init_from: str | None = flag(
        None, "start from the weights of a run's folder, a model file or an exported model; "
        "given a sweep, of its run with this target and trial",
        role=Role.PROTOCOL, check=_PATH, metavar="PATH")
    vald_alpha: float = flag(
        0.2, "the Beta parameter of the Mixup validation set",
        role=Role.PROTOCOL, type=float, check=_ALPHA)
    vald_source: str = flag(
        "in", "the source split that the Mixup validation set mixes",
        role=Role.PROTOCOL, choices=("in", "out"))
    split_by: str | None = flag(
        None, "hold out single examples, whole recordings, or blocks that overlap no training window "
        "(block if your own windows overlap, else example)",
        role=Role.PROTOCOL, choices=("example", "recording", "block"))
    eval: str = flag(
        "full", "lean skips the splits that no selection method reads",
        role=Role.DETAIL, choices=("full", "lean"))
    selection_scores: str = flag(
        "on", "record the scores that selection methods measure",
        role=Role.DETAIL, choices=("on", "off"))
    val_metric: str | None = flag(
        None, "also record this, on the sources' validation splits together, as `val_metric`",
        role=Role.DETAIL, choices=tuple(catalog.METRICS))
    precision: str = flag(
        "fp32", "tf32 and bf16 are faster on recent GPUs, and change the numbers",
        role=Role.PROTOCOL, choices=("fp32", "tf32", "bf16"))
    compile: bool = flag(
        False, "train the featurizer through torch.compile",
        role=Role.DETAIL, type=bool)

    device: str = flag(
        "auto", "cpu, cuda, cuda:N or mps; auto takes the first there is of cuda, mps and cpu",
        role=Role.EXECUTION, check=_DEVICE)
    data_on_device: str = flag(
        "on", "keep data on the GPU if it fits in a fifth of the free memory",
        role=Role.EXECUTION, choices=("on", "off"))
    threads: int | None = flag(
        None, "CPU threads per run",
        role=Role.EXECUTION, **whole(1, 1024))
    log: Sequence[str] = flag(
        (), "also send every record to these",
        role=Role.EXECUTION, choices=("tensorboard", "wandb"))
    plugins: Sequence[str] = flag(
        (), "import these first, to use the classes that they define",
        role=Role.EXECUTION, metavar="FILE_OR_MODULE")
    # fmt: on

    def __post_init__(self) -> None:
        self.algorithm, self.dataset = _as_plain(self.algorithm), _as_plain(self.dataset)
        check_fields(self)
        parse_hparams(self.hparams)
        if len(set(self.test_envs)) != len(self.test_envs):
            raise DomainBedError(f"--test_envs must be without repeats, not {self.test_envs}.")
        if self.task == "domain_adaptation" and not (self.uda_holdout_fraction and self.test_envs):
            raise DomainBedError(
                "--task domain_adaptation needs unlabelled target data: "
                "give a test environment and a --uda_holdout_fraction above 0."
            )

    def as_args(self) -> dict[str, Any]:
        """The `args` of a record."""
        return dataclasses.asdict(self)


FLAGS = flags_of(TrainConfig)


def flag_names(*roles: Role) -> tuple[str, ...]:
    return tuple(name for name, declared in FLAGS.items() if declared.role in roles)


def recorded_flags(args: Mapping[str, Any]) -> dict[str, Any]:
    """Today's flags, from a record's `args`. One that the run's version lacked has its default."""
    args = migrations.run_args(args)
    return {name: args.get(name, declared.default) for name, declared in FLAGS.items()}


def as_words(flags: Mapping[str, Any]) -> list[str]:
    """The command-line words that give `train` these flags, in their order."""
    words = []
    for name, value in flags.items():
        if name == "test_envs" and not value:
            value = "none"
        if value is True:
            words.append(f"--{name}")
        elif isinstance(value, list | tuple):
            words += [f"--{name}", *map(str, value)] if value else []
        elif value is not None and value is not False:
            words += [f"--{name}", str(value)]
    return words


def _as_plain(value: Any) -> Any:
    """What a flag would hold for the paths, classes and NumPy values that Python callers pass."""
    if isinstance(value, type):
        is_namesake = value.__name__ in (*catalog.ALGORITHMS, *catalog.DATASETS) and not is_built_in(value)
        return qualified_name(value) if is_namesake else value.__name__
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {key: _as_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_as_plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def check_test_envs(test_envs: Sequence[int], dataset: str, environments: Sequence[str]) -> None:
    """Refuse held-out environments that the dataset lacks, or that leave none to train on."""
    listing = ", ".join(f"{index} ({name})" for index, name in enumerate(environments))
    for env in test_envs:
        if env >= len(environments):
            raise DomainBedError(
                f"--test_envs {env} is not an environment of {dataset}, which has {listing}."
            )
    if len(test_envs) >= len(environments):
        raise DomainBedError(f"--test_envs leaves no environment of {dataset} to train on; it has {listing}.")
