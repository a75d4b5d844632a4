"""Building a run's dataset, and giving every environment, a plugin's too, the batch interface."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from domainbed.datasets.body_units import infer_body_units
from domainbed.datasets.environment import ArrayEnvironment, Environment
from domainbed.errors import DomainBedError, note
from domainbed.guidance.shifts import BodyUnits, Strengths, shifted
from domainbed.hparams import HParams
from domainbed.networks.base import is_sensor_shape
from domainbed.runs.config import TrainConfig, check_test_envs
from domainbed.system.machine import usable_cores
from domainbed.system.randomness import seed_streams, separate_streams

_SCAN_BATCH = 256
# The share of a GPU's free memory that data may take; the model and other jobs need the rest.
_DATA_SHARE = 0.2


@dataclass(frozen=True)
class Data:
    name: str
    dataset: Any  # as its class built it
    environments: list[Environment]
    environment_names: list[str]
    input_shape: tuple[int, ...]
    num_classes: int

    def attribute(self, name: str, default: Any = None) -> Any:
        """A fork's dataset need not subclass ours, so any attribute may be missing."""
        return getattr(self.dataset, name, default)


def load_data(config: TrainConfig, dataset_class: Any, hparams: HParams) -> Data:
    seed_streams(config.seed)
    dataset = dataset_class(config.data_dir, list(config.test_envs), hparams)
    for attribute in ("input_shape", "num_classes"):
        if getattr(dataset, attribute, None) is None:
            raise DomainBedError(f"dataset {config.dataset} must set `self.{attribute}` in its `__init__`.")
    count = len(dataset)
    names = [str(name) for name in getattr(dataset, "ENVIRONMENTS", None) or range(count)]
    if len(names) != count:
        raise DomainBedError(
            f"{config.dataset}.ENVIRONMENTS names {len(names)} domains, but it built {count}."
        )
    check_test_envs(config.test_envs, config.dataset, names)
    environments = []
    for index, name in enumerate(names):
        where = f"domain {name} of {config.dataset}"
        if not len(dataset[index]):
            raise DomainBedError(f"{where} has no examples.")
        environments.append(as_environment(dataset[index], where, getattr(dataset, "N_WORKERS", 0)))
        lowest, highest = (int(label) for label in environments[-1].labels.aminmax())
        if lowest < 0 or highest >= dataset.num_classes:
            raise DomainBedError(
                f"{where} has labels from {lowest} to {highest}; they must be from 0 to num_classes - 1, "
                f"{dataset.num_classes - 1}."
            )
    shape = tuple(int(size) for size in dataset.input_shape)
    if augmented := _sensor_augmentation(config.dataset, dataset, shape, hparams):
        environments = [
            each if env in config.test_envs else augmented(each) for env, each in enumerate(environments)
        ]
    return Data(config.dataset, dataset, environments, names, shape, int(dataset.num_classes))


def keep_on_device(data: Data, device: torch.device) -> None:
    """Move to a CUDA device the environments that fit. Their batches are the same wherever they lie."""
    if device.type in ("cpu", "mps"):  # these share the host's memory
        return
    budget = int(_DATA_SHARE * torch.cuda.mem_get_info(device)[0])
    with contextlib.suppress(torch.OutOfMemoryError):  # another job took the memory meanwhile
        for environment in data.environments:
            budget -= environment.keep_on(device, budget)


def body_units(dataset: Any) -> BodyUnits:
    declared, names = (getattr(dataset, name, None) for name in ("body_units", "channel_names"))
    return declared or infer_body_units(names or [])


def _sensor_augmentation(
    name: str, dataset: Any, shape: tuple[int, ...], hparams: HParams
) -> Callable[[Environment], Environment] | None:
    strengths = Strengths(*(hparams.get(f"augment_{field.name}", 0.0) for field in fields(Strengths)))
    if strengths == Strengths() or not hparams.get("data_augmentation", True) or not is_sensor_shape(shape):
        return None
    units = body_units(dataset)
    if strengths.rotation and not units and hparams.get("augment_rotation_optional"):
        note(f"{name} has no channels that are the x, y and z of a sensor, so nothing is rotated.")
        strengths = replace(strengths, rotation=0.0)
    if strengths.rotation and not units:
        raise DomainBedError(
            "augment_rotation, which --preset robust sets, needs channels that are the x, y and z of a sensor, "
            f"like `wrist_acc_x`, and {name} names none. "
            "Give `prepare` --axes, declare `body_units` on the class, or set augment_rotation to 0 in --hparams."
        )
    return lambda environment: _AugmentedWindows(environment, strengths, units)


def as_environment(dataset: Any, where: str, workers: int = 0) -> Environment:
    # A subclass that overrides `__getitem__` means its examples to come from there.
    if isinstance(dataset, Environment) and _reads_like(dataset, Environment):
        return dataset
    if (
        isinstance(dataset, TensorDataset)
        and _reads_like(dataset, TensorDataset)
        and len(dataset.tensors) == 2
    ):
        return ArrayEnvironment(dataset.tensors[0], dataset.tensors[1].cpu().long().flatten())
    return _ItemEnvironment(dataset, where, workers)


def _reads_like(dataset: Any, base: Any) -> bool:
    method = type(dataset).__getitem__
    return method is base.__getitem__ or method.__module__.startswith("domainbed.datasets.")


class _ItemEnvironment(Environment):
    """Any torch dataset of `(x, y)`. Its random transforms are seeded by the batch, not by the run's stream."""

    augments = True
    quick = False

    def __init__(self, dataset: Any, where: str, workers: int) -> None:
        self._dataset, self._where = dataset, where
        self.labels = self._read_labels(workers)

    def load(self, indices: Tensor, seed: int | None) -> Tensor:
        with separate_streams(int(indices[0]) if seed is None else seed):
            return torch.stack([torch.as_tensor(self._example(index)[0]) for index in indices.tolist()])

    def _example(self, index: int) -> tuple[Any, int]:
        try:
            x, y = self._dataset[index]
            return x, int(y)
        except (OSError, ValueError) as error:
            raise DomainBedError(
                f"example {index} of {self._where} cannot be read as (x, y): {type(error).__name__}: {error}"
            ) from error

    def _labels_from(self, starts: list[int]) -> list[int] | str:
        """One chunk's labels, or the error as text, which unlike an exception crosses processes unchanged."""
        indices = range(starts[0], min(starts[0] + _SCAN_BATCH, len(self._dataset)))
        try:
            with separate_streams(starts[0]):
                return [self._example(index)[1] for index in indices]
        except DomainBedError as error:
            return str(error)

    def _read_labels(self, workers: int) -> Tensor:
        """Read every example once, which also finds a corrupt one before training starts."""
        starts: Any = range(0, len(self._dataset), _SCAN_BATCH)
        workers = min(workers, usable_cores() - 1, len(starts) // 4)
        labels = []
        for chunk in DataLoader(starts, collate_fn=self._labels_from, **worker_options(workers)):
            if isinstance(chunk, str):
                raise DomainBedError(chunk)
            labels += chunk
        return torch.tensor(labels)


def worker_options(workers: int) -> dict[str, Any]:
    """DataLoader arguments for forked workers that leave the global random stream alone."""
    if workers < 1 or not hasattr(os, "fork"):
        return {"generator": torch.Generator()}
    return {
        "generator": torch.Generator(),
        "num_workers": workers,
        "multiprocessing_context": "fork",
        "worker_init_fn": _leave_process_group,
    }


def _leave_process_group(worker: int) -> None:
    # A signal to the group is for the trainer, which needs its workers until it has saved.
    os.setpgid(0, 0)


class _AugmentedWindows(Environment):
    """Augments training batches only: `augments` stays false, so that evaluation reads the plain windows."""

    def __init__(self, plain: Environment, strengths: Strengths, units: BodyUnits) -> None:
        self._plain, self._strengths, self._units = plain, strengths, units
        self.labels, self.recordings, self.quick = plain.labels, plain.recordings, plain.quick
        self.weights = plain.weights

    def load(self, indices: Tensor, seed: int | None) -> Tensor:
        return self._plain.load(indices, seed)

    def keep_on(self, device: torch.device, budget: int) -> int:
        return self._plain.keep_on(device, budget)

    def finish(self, batch: Tensor, seed: int | None) -> Tensor:
        x = self._plain.finish(batch, seed)
        return x if seed is None else shifted(x, self._strengths, self._units, seed)
