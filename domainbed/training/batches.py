"""Training batches. Those of a step depend only on the seed and the step, so a resumed run sees the same."""

import dataclasses
import functools
import itertools
import os
import shutil
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from domainbed.errors import DomainBedError
from domainbed.guidance.mixup import named_mix
from domainbed.hparams import HParams
from domainbed.system.devices import to_device
from domainbed.system.seeds import seed_hash
from domainbed.training.data import worker_options
from domainbed.training.splits import Split, SplitPool

_DRAWN_AHEAD = 32
_SHARED_BYTES = 4 << 30  # what eight workers may have waiting, with room to spare


# A split's position in the feeder's list, indices into its environment, and the augmentation's seed.
Request = tuple[int, np.ndarray, int | None]
Batch = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Feeder:
    """Turns requests into batches on the device, through prefetching workers where loading is slow."""

    splits: Sequence[Split]
    workers: int
    contiguous: bool  # plugins call `view` on inputs, which a channels-last batch refuses

    def batches(self, requests: Iterable[Request]) -> Generator[Batch, None, None]:
        prepared: Iterable[Any] = ((request, None) for request in requests)
        if self.workers and not all(split.environment.quick for split in self.splits):
            prepared = DataLoader(
                _Loading(self.splits, _has_shared_memory()),
                batch_size=None,
                sampler=requests,
                collate_fn=tuple,
                pin_memory=self.splits[0].device.type == "cuda",
                **worker_options(self.workers),
            )
        for (position, indices, seed), loaded in prepared:
            split, rows = self.splits[position], torch.from_numpy(indices)
            loaded = split.environment.load(rows, seed) if loaded is None else torch.as_tensor(loaded)
            x = split.finish(loaded, rows, seed)
            yield (
                x.contiguous() if self.contiguous else x,
                to_device(split.environment.labels[rows], x.device),
            )


@dataclass(frozen=True)
class _Loading(Dataset[Any]):
    """A worker's share. It leaves quick environments alone: they may be on a GPU, which a fork cannot use."""

    splits: Sequence[Split]
    shares_memory: bool  # torch hands a tensor over in shared memory, and an array through a pipe

    def __getitem__(self, request: Request) -> tuple[Request, Tensor | np.ndarray | None]:
        position, indices, seed = request
        environment = self.splits[position].environment
        if environment.quick:
            return request, None
        loaded = environment.load(torch.from_numpy(indices), seed)
        return request, loaded if self.shares_memory else loaded.numpy()


def _has_shared_memory() -> bool:
    """Docker gives 64 MB, which the workers' first batches of images fill."""
    return not os.path.isdir("/dev/shm") or shutil.disk_usage("/dev/shm").free >= _SHARED_BYTES


@dataclass(frozen=True)
class Sampling:
    batch_size: int
    seed: int
    class_balanced: bool = False
    with_replacement: bool = True


class _Sampler:
    def __init__(self, split: Split, sampling: Sampling) -> None:
        self._sampling = sampling
        self._indices = split.indices.numpy()
        self._seed = seed_hash(sampling.seed, split.env, split.name)
        weights = None if split.weights is None else split.weights.double().numpy()
        # The labels of a *uda* split are not the algorithm's to know.
        if sampling.class_balanced and not split.is_test:
            labels = split.labels.numpy()
            weights = (1 if weights is None else weights) / np.bincount(labels, weights)[labels]
        self._cumulative = None if weights is None else weights.cumsum()
        self._epoch_order = functools.lru_cache(maxsize=2)(self._shuffled)

    def draw(self, step: int) -> tuple[np.ndarray, int]:
        """The step's indices, and a seed for their augmentation."""
        random = np.random.default_rng([self._seed, step])
        size, count = self._sampling.batch_size, len(self._indices)
        if self._cumulative is not None:
            rows = self._cumulative.searchsorted(random.random(size) * self._cumulative[-1])
        elif self._sampling.with_replacement:
            rows = random.integers(count, size=size)
        else:
            places = (divmod(place, count) for place in range(step * size, (step + 1) * size))
            rows = np.array([self._epoch_order(epoch)[offset] for epoch, offset in places])
        return self._indices[rows], int(random.integers(2**31))

    def _shuffled(self, epoch: int) -> np.ndarray:
        return np.random.default_rng([self._seed, epoch, 1]).permutation(len(self._indices))


def training_batches(feeder: Feeder, sampling: Sampling, steps: range) -> Generator[list[Batch], None, None]:
    """For each step, one batch from each of the feeder's splits."""
    samplers = [_Sampler(split, sampling) for split in feeder.splits]

    def requests() -> Iterator[Request]:
        # Many steps at once: between two steps the model pushes NumPy's code out of the processor's cache.
        for first in range(0, len(steps), _DRAWN_AHEAD):
            yield from [
                (position, *sampler.draw(step))
                for step in steps[first : first + _DRAWN_AHEAD]
                for position, sampler in enumerate(samplers)
            ]

    batches = feeder.batches(requests())
    try:
        for _ in steps:
            yield list(itertools.islice(batches, len(samplers)))
    finally:
        batches.close()


def with_mixing(training: Sequence[Split], hparams: HParams) -> list[Split]:
    """The sources' *in* splits, whose augmented batches are also mixed if `augment_mix` asks for it."""
    if not (hparams.get("augment_mix") and hparams.get("data_augmentation", True)):
        return list(training)
    mixer = _Mixer(SplitPool(training), hparams)
    return [dataclasses.replace(split, mixer=mixer) for split in training]


class _Mixer:
    """A partner is a training example of the same class, from any source, so labels stay as they are."""

    def __init__(self, pool: SplitPool, hparams: HParams) -> None:
        example = pool.inputs(torch.tensor([0]))
        if not example.is_floating_point():
            raise DomainBedError("augment_mix needs inputs that are real numbers, and these are whole ones.")
        self._pool, self._mix = pool, named_mix(hparams["augment_mix"], hparams)
        self._mix(example, example, example.new_ones(1))  # one that cannot take these inputs says so now
        self._share = hparams["augment_mix_share"]
        self._reach = -hparams["augment_mix_away"], hparams["augment_mix_toward"]
        self._by_class = pool.labels.numpy().argsort(kind="stable")
        self._class_starts = np.append(0, np.bincount(pool.labels.numpy()).cumsum())

    def __call__(self, x: Tensor, labels: Tensor, seed: int) -> Tensor:
        random = np.random.default_rng([seed, 1])
        (rows,) = (random.random(len(x)) < self._share).nonzero()
        if not len(rows):
            return x
        classes = labels.numpy()[rows]
        partners = self._by_class[
            random.integers(self._class_starts[classes], self._class_starts[classes + 1])
        ]
        lam = torch.from_numpy(1 - random.uniform(*self._reach, len(rows)).astype(np.float32))
        chosen = to_device(torch.from_numpy(rows), x.device)
        mixed = self._mix(x[chosen], self._pool.inputs(torch.from_numpy(partners)), to_device(lam, x.device))
        return x.index_put((chosen,), mixed)
