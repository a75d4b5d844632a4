"""The base class of datasets, and what to tell a user whose data is not there."""

import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from domainbed import catalog
from domainbed.errors import DomainBedError
from domainbed.registry import Registry

Root = str | os.PathLike[str] | None
REGISTRY = Registry("dataset", fits=lambda cls: bool(getattr(cls, "ENVIRONMENTS", None)))


class MultipleDomainDataset:
    """A sequence of torch datasets of `(x, y)`, one per environment, built as `cls(root, test_envs, hparams)`.

    A subclass sets `datasets`, `input_shape` and `num_classes`. Defining it registers it.
    """

    N_STEPS = 5001
    CHECKPOINT_FREQ = 100
    N_WORKERS = 8
    ENVIRONMENTS: Any = None
    INPUT_SHAPE: Any = None
    FAMILY = "large_images"  # whose hyperparameters it takes: also small_images, sensors, tables or features
    HPARAMS: dict[str, Any] = {}
    SIMULATED = False

    datasets: Any
    input_shape: tuple[int, ...]
    num_classes: int

    # Optional, and stored with each run and model.
    class_names: Sequence[str] | None = None
    channel_names: Sequence[str] | None = None
    body_units: Sequence[Sequence[Sequence[int]]] | None = None  # unit, sensor, xyz; else read off the names
    preprocessing: dict[str, Any] | None = None  # plain JSON: how raw files become inputs
    data_fingerprint: str | None = None  # changes with the data on disk, and not with the seed
    example_subjects: Sequence[Any] | None = None  # for each domain that is a group: each example's subject
    image_places: Sequence[Any] = ()  # folders of images, whose change makes a run stale

    _DOWNLOAD: str | None = None  # the name under which `download` gets its files

    def __init_subclass__(cls, register: bool = True, catalogued: bool = False, **options: Any) -> None:
        """A `catalogued` class takes its domains and schedule from `catalog.DATASETS`, which needs no torch."""
        super().__init_subclass__(**options)
        if register:
            REGISTRY.add(cls)
            # Forks look datasets up as `vars(datasets)[name]`.
            vars(sys.modules["domainbed.datasets"]).setdefault(cls.__name__, cls)
        if catalogued:
            entry = catalog.DATASETS[cls.__name__]
            cls._DOWNLOAD, cls.ENVIRONMENTS = entry.name, list(entry.environments)
            cls.FAMILY, cls.SIMULATED = entry.family, entry.simulated
            cls.N_STEPS, cls.CHECKPOINT_FREQ = entry.n_steps, entry.checkpoint_freq

    def __getitem__(self, index: int) -> Any:
        return self.datasets[index]

    def __len__(self) -> int:
        return len(self.datasets)


class MissingDatasetError(DomainBedError):
    """The dataset is not in the data folder."""


def data_folder(root: Root, dataset: MultipleDomainDataset) -> Path:
    if root is None:
        advice = _how_to_get(dataset, "DIR")
        raise DomainBedError(f"{type(dataset).__name__} needs --data_dir, the folder that holds it.{advice}")
    return Path(root)


def missing(dataset: MultipleDomainDataset, root: Root, expected: Path) -> DomainBedError:
    advice = _how_to_get(dataset, str(root)) or " Check --data_dir."
    return MissingDatasetError(f"{type(dataset).__name__} was not found at {expected}.{advice}")


def _how_to_get(dataset: MultipleDomainDataset, data_dir: str) -> str:
    return f" Get it with `{download_command(dataset._DOWNLOAD, data_dir)}`." if dataset._DOWNLOAD else ""


def download_command(name: str, data_dir: str) -> str:
    return shlex.join(["domainbed", "download", "--data_dir", data_dir, "--datasets", name])
