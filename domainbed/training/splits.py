"""Cutting each environment into its *in*, *out* and *uda* splits.

By example, with DomainBed's seeds; by recording; or, where a user's windows overlap, by block.
"""

import hashlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset

from domainbed.datasets.environment import Environment, WindowEnvironment
from domainbed.datasets.recipes import is_cut_by_a_recipe
from domainbed.datasets.sensors import SensorBenchmark
from domainbed.errors import DomainBedError
from domainbed.guidance.shifts import BodyUnits
from domainbed.runs.config import TrainConfig
from domainbed.system.devices import select_rows, to_device
from domainbed.system.seeds import seed_hash
from domainbed.training.data import Data
from domainbed.training.gaps import Gaps

_CHUNK = 4096
_PROBES = 32
_MOST_CANDIDATES = 20


def split_dataset(dataset: Any, n: int, seed: int = 0) -> tuple[Subset[Any], Subset[Any]]:
    """A random `n` examples, and the rest."""
    if not 0 <= n <= len(dataset):
        raise ValueError(f"cannot take {n} examples from a dataset of {len(dataset)}")
    order = np.random.RandomState(seed).permutation(len(dataset)).tolist()
    return Subset(dataset, order[:n]), Subset(dataset, order[n:])


@dataclass(frozen=True)
class Split:
    """Some of one environment's examples."""

    env: int
    name: str  # in, out or uda
    environment: Environment
    indices: Tensor
    device: torch.device
    is_test: bool
    mixer: Callable[[Tensor, Tensor, int], Tensor] | None = None  # given a batch, its labels and its seed
    gaps: Gaps | None = None  # of a table

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def labels(self) -> Tensor:
        return self.environment.labels[self.indices]

    @property
    def weights(self) -> Tensor | None:
        return None if self.environment.weights is None else self.environment.weights[self.indices]

    def finish(self, loaded: Tensor, indices: Tensor, seed: int | None) -> Tensor:
        """The inputs, from what the environment loaded for `indices`."""
        x = self.environment.finish(to_device(loaded, self.device), seed)
        x = self.gaps.filled(x) if self.gaps else x
        if self.mixer is None or seed is None:
            return x
        return self.mixer(x, self.environment.labels[indices], seed)

    def inputs(self, rows: Tensor, seed: int | None = None) -> Tensor:
        """The examples at these positions of the split, on the device."""
        indices = self.indices[rows]
        return self.finish(self.environment.load(indices, seed), indices, seed)


@dataclass(frozen=True)
class Splits:
    """Every split that has examples, in order of environment."""

    all: list[Split]

    @property
    def training(self) -> list[Split]:
        return [split for split in self.all if split.name == "in" and not split.is_test]

    @property
    def validation(self) -> list[Split]:
        return [split for split in self.all if split.name == "out" and not split.is_test]

    @property
    def unlabeled(self) -> list[Split]:
        return [split for split in self.all if split.name == "uda"]


def with_split(config: TrainConfig, data: Data) -> TrainConfig:
    """`config` with the `--split_by` that this data gets if none is given."""
    if config.split_by:
        return config
    reaches = (timeline(data, env).reach for env in range(len(data.environments)))
    return replace(
        config, split_by="block" if not _is_benchmark(data.dataset) and any(reaches) else "example"
    )


def make_splits(data: Data, config: TrainConfig, device: torch.device) -> Splits:
    config = with_split(config, data)
    splits = Splits([
        Split(env, name, environment, torch.from_numpy(indices), device, env in config.test_envs)
        for env, environment in enumerate(data.environments)
        for name, indices in split_indices(data, env, config).items()
        if len(indices)
    ])  # fmt: skip
    if config.task == "domain_adaptation" and not splits.unlabeled:
        raise DomainBedError(
            f"--uda_holdout_fraction {config.uda_holdout_fraction} leaves no unlabelled example to adapt to: raise it."
        )
    if config.split_by == "block" and config.holdout_fraction and not splits.validation:
        raise DomainBedError(
            f"the recordings of {data.name} are too short to validate on windows that overlap no training "
            "window: prepare it with a shorter --window or a longer --stride, or give --holdout_fraction 0."
        )
    if (data.attribute("preprocessing") or {}).get("kind") == "table" and splits.training:
        gaps = Gaps.learned_from(
            split.inputs(rows) for split in splits.training for rows in torch.arange(len(split)).split(_CHUNK)
        )
        return Splits([replace(split, gaps=gaps) for split in splits.all])
    return splits


def split_indices(data: Data, env: int, config: TrainConfig) -> dict[str, np.ndarray]:
    """The indices of environment number `env` that are *in*, *out* and *uda*."""
    environment = data.environments[env]
    line = timeline(data, env) if config.split_by == "block" else None
    where = f"domain {data.environment_names[env]} of {data.name}"
    seed, is_test = seed_hash(config.trial_seed, env), env in config.test_envs

    def cut(indices: np.ndarray, fraction: float) -> tuple[np.ndarray, np.ndarray]:
        count, labels = int(len(indices) * fraction), environment.labels.numpy()[indices]
        if config.split_by == "example":
            shuffled = indices[np.random.RandomState(seed).permutation(len(indices))]
            return shuffled[:count], shuffled[count:]
        if line:
            taken = _held_out_blocks(line, indices, labels, fraction, seed)
        elif environment.recordings is None:
            raise DomainBedError(
                f"--split_by recording needs windows cut from recordings, and {where} has none."
            )
        else:
            taken = _whole_recordings(environment.recordings[indices].tolist(), labels.tolist(), count, seed)
            if count and not taken.any() and not is_test:
                raise DomainBedError(
                    f"--split_by recording cannot hold any of {where} out: it is one recording."
                )
        return indices[taken], indices[~taken]

    out, rest = cut(np.arange(len(environment)), config.holdout_fraction)
    uda, rest = cut(rest, config.uda_holdout_fraction) if is_test else (rest[:0], rest)
    if line and not is_test:
        apart = rest[~line.overlapping(rest, out)]
        out, rest = (out, apart) if len(apart) else (out[:0], np.arange(len(environment)))
    return {"in": rest, "out": out, "uda": uda}


def _whole_recordings(recordings: Sequence[int], labels: Sequence[int], count: int, seed: int) -> np.ndarray:
    """A mask of random recordings that hold at least `count` windows, and never all recordings.

    A recording that has the last windows of some class is taken only if no other can be.
    """
    classes: dict[int, Counter[int]] = {}
    for recording, label in zip(recordings, labels):
        classes.setdefault(recording, Counter())[label] += 1
    order = np.random.RandomState(seed).permutation(sorted(classes)).tolist()
    left, taken = Counter(labels), []
    for recording in order:
        if len(labels) - left.total() >= count:
            break
        if all(left[label] > windows for label, windows in classes[recording].items()):
            left -= classes[recording]
            taken.append(recording)
    if count and not taken:
        taken = order[: min(len(order) - 1, max(1, round(len(order) * count / len(labels))))]
    return np.isin(recordings, taken)


@dataclass(frozen=True)
class _Timeline:
    """Where each window of an environment lies. Two overlap if their places differ by at most `reach`."""

    recordings: np.ndarray
    places: np.ndarray  # counted in strides, with a gap between recordings
    reach: int

    def overlapping(self, windows: np.ndarray, others: np.ndarray) -> np.ndarray:
        """A mask of the `windows` that share a sample with one of `others`."""
        places, taken = self.places[windows], np.sort(self.places[others])
        return taken.searchsorted(places - self.reach) < taken.searchsorted(places + self.reach, "right")


def _held_out_blocks(
    line: _Timeline, indices: np.ndarray, labels: np.ndarray, fraction: float, seed: int
) -> np.ndarray:
    """A mask of about `fraction` of each class: whole recordings, or if they are too long, one end of one."""
    random, taken = np.random.RandomState(seed), np.zeros(len(indices), bool)
    recordings, places = line.recordings[indices], line.places[indices]
    for label in np.unique(labels):
        (rows,) = (labels == label).nonzero()
        rows = rows[np.lexsort((places[rows], recordings[rows]))]
        blocks = np.split(rows, np.flatnonzero(np.diff(recordings[rows])) + 1)
        blocks = [blocks[number] for number in random.permutation(len(blocks))]
        wanted, held = round(len(rows) * fraction), 0
        for block in blocks:
            if len(block) <= 2 * (wanted - held) and held + len(block) < len(rows):
                taken[block], held = True, held + len(block)
        if 2 * held < wanted:
            # A whole recording is the better test, so one is cut only if that would cost half the class.
            block = min((block for block in blocks if not taken[block[0]]), key=len)
            if 2 * (held + len(block)) <= len(rows):
                taken[block] = True
            elif len(rows) - wanted - line.reach >= min(wanted, len(rows) // 4 + 1):
                taken[(block if random.randint(2) else block[::-1])[: wanted - held]] = True
    return taken


def timeline(data: Data, env: int) -> _Timeline:
    """From the stated window and stride. If those show no overlap, from the values: windows may come ready cut."""
    environment, made = data.environments[env], data.attribute("preprocessing") or {}
    window, stride = made.get("window"), made.get("stride")
    named = None if environment.recordings is None else environment.recordings.numpy()
    chains = np.zeros(len(environment), np.int64) if named is None else named
    order = chains.argsort(kind="stable")
    reach = (window - 1) // stride if window and stride else 0
    if window and not reach and isinstance(data.dataset[env], WindowEnvironment):
        windows = data.dataset[env].inputs.cpu().numpy()
        if stride := _shared_stride(windows):
            reach, (chains, order) = (window - 1) // stride, _chains(windows, stride)
    places = np.empty(len(order), np.int64)
    places[order] = np.arange(len(order)) + reach * np.cumsum(np.diff(chains[order], prepend=-1) != 0)
    return _Timeline(chains if named is None else named, places, reach)


def _shared_stride(windows: np.ndarray) -> int | None:
    """How far into one window another usually begins, if they overlap. They may lie in any order."""
    opening = max(2, windows.shape[1] // 256)  # samples. Of a long sound, any one or two recur by chance
    beginning_with: dict[bytes, list[int]] = {}
    for index, samples in enumerate(windows[:, :opening]):
        beginning_with.setdefault(samples.tobytes(), []).append(index)

    def next_start(window: np.ndarray) -> int | None:
        # A signal that is flat or periodic repeats itself without any overlap.
        (unlike_the_end,) = (window != window[-1]).any(1).nonzero()
        for start in range(1, unlike_the_end.max(initial=0) + 1):
            rest = window[start:]
            for other in beginning_with.get(rest[:opening].tobytes(), ())[:_MOST_CANDIDATES]:
                if np.array_equal(windows[other, : len(rest)], rest) and (rest != window[:-start]).any():
                    return start
        return None

    probes = np.random.default_rng(0).permutation(len(windows))[:_PROBES]
    found = Counter(filter(None, (next_start(windows[index]) for index in probes)))
    return min((start for start, count in found.items() if 8 * count >= len(probes)), default=None)


def _chains(windows: np.ndarray, stride: int) -> tuple[np.ndarray, np.ndarray]:
    """Each window's chain of overlapping neighbours, and the windows in order along those chains."""

    def digest(samples: np.ndarray) -> bytes:
        return hashlib.sha1(samples.tobytes(), usedforsecurity=False).digest()

    following: dict[int, int] = {}
    followers: set[int] = set()
    for start in range(stride, windows.shape[1], stride):  # the next few may have been left out
        unplaced = (index for index in range(len(windows)) if index not in followers)
        beginning_with = {digest(windows[index, :-start]): index for index in unplaced}
        for earlier in [index for index in range(len(windows)) if index not in following]:
            if (later := beginning_with.pop(digest(windows[earlier, start:]), None)) is not None:
                following[earlier] = later
                followers.add(later)
    chains, order = np.full(len(windows), -1), []
    for first in sorted(range(len(windows)), key=followers.__contains__):
        index: int | None = first
        while index is not None and chains[index] < 0:
            chains[index] = first
            order.append(index)
            index = following.get(index)
    return chains, np.array(order)


def _is_benchmark(dataset: Any) -> bool:
    """Whether its published figures split it by example: it is built in, or follows one of our recipes."""
    made = getattr(dataset, "preprocessing", None) or {}
    return isinstance(dataset, SensorBenchmark) or is_cut_by_a_recipe(made)


class SplitPool:
    """Several splits as one `guidance.pool.Pool`."""

    def __init__(self, splits: Sequence[Split], body_units: BodyUnits = ()) -> None:
        self._splits, self.body_units = splits, body_units
        sizes = torch.tensor([len(split) for split in splits], dtype=torch.long)
        self._starts = (sizes.cumsum(0) - sizes).tolist()
        self.labels = torch.cat([split.labels for split in splits] or [sizes])
        self.domains = torch.arange(len(splits)).repeat_interleave(sizes)
        weights = [split.weights for split in splits if split.weights is not None]
        self.weights = torch.cat(weights) if weights else None

    def __len__(self) -> int:
        return len(self.labels)

    def inputs(self, indices: Tensor, seed: int | None = None) -> Tensor:
        # In NumPy, whose small operations are several times quicker: mixing calls this for every batch.
        wanted = indices.numpy()
        domains = self.domains.numpy()[wanted]
        grouped = torch.cat([
            self._splits[domain].inputs(
                torch.from_numpy(wanted[domains == domain] - self._starts[domain]),
                None if seed is None else seed_hash(seed, domain),
            )
            for domain in np.unique(domains).tolist()
        ])  # fmt: skip
        if (domains[1:] >= domains[:-1]).all():
            return grouped
        return select_rows(grouped, torch.from_numpy(domains.argsort(kind="stable").argsort()))
