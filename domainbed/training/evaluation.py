"""Running a model over whole splits, and undoing whatever that changes in it."""

import contextlib
import copy
import functools
import itertools
import math
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from domainbed.guidance.hardest_split import split_score
from domainbed.registry import source_file
from domainbed.results.statistics import mean_f1
from domainbed.system.seeds import seed_hash
from domainbed.training.batches import Batch, Feeder, Request

_UPSTREAM_BATCH = 64
# Input values per batch: what keeps a CPU in its cache, and what keeps a GPU busy.
_CPU_VALUES = 2**20
_ACCELERATOR_VALUES = 2**25
_CONTAINERS = (dict, list, set, deque)
_STATEFUL = (nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, SimpleNamespace)
_LIBRARIES = {"domainbed", "torch", "torchvision", "timm", "transformers", "peft"}


@dataclass(frozen=True)
class Outputs:
    logits: Tensor
    labels: Tensor
    features: Tensor | None = None  # what the last linear layer was given, if asked for and there is one
    has_bias: bool = False

    def accuracy(self) -> float:
        return int(self.right().sum()) / len(self.labels) if len(self.labels) else math.nan

    def right(self) -> Tensor:
        return self.predictions() == self.labels

    def macro_f1(self) -> float:
        """The mean F1 of the classes that occur or are predicted."""
        predictions, classes = self.predictions(), max(2, self.logits.shape[1])
        hits = self.labels[predictions == self.labels].bincount(minlength=classes).cpu().double()
        mentions = torch.cat([self.labels, predictions]).bincount(minlength=classes).cpu()
        return mean_f1(hits, mentions[: len(hits)])

    def split_score(self, seed: int) -> float:
        """exp(−mean loss) on the hardest fifth of the examples, after a virtual step on the rest."""
        if len(self.labels) < 2 or self.logits.shape[1] < 2:
            return math.nan
        return split_score(self.logits, self.labels, self.features, self.has_bias, seed)

    def predictions(self) -> Tensor:
        # One logit stands for two classes, as in DomainBed.
        return (self.logits[:, 0] > 0).long() if self.logits.shape[1] == 1 else self.logits.argmax(dim=1)


def joined(parts: Sequence[Outputs]) -> Outputs:
    features = [part.features for part in parts if part.features is not None]
    return Outputs(
        torch.cat([part.logits for part in parts]),
        torch.cat([part.labels for part in parts]),
        torch.cat(features) if len(features) == len(parts) else None,
        parts[0].has_bias,
    )


def predicts_from_batch(algorithm: nn.Module) -> bool:
    """Whether predictions may depend on the batch. A user's class may, unless it declares otherwise."""
    return bool(getattr(algorithm, "PREDICTS_FROM_BATCH", True))


def evaluation_batch_size(algorithm: nn.Module, input_shape: Iterable[int], device: torch.device) -> int:
    if predicts_from_batch(algorithm):
        return _UPSTREAM_BATCH
    values = _CPU_VALUES if device.type == "cpu" else _ACCELERATOR_VALUES
    return int(np.clip(values // np.prod(tuple(input_shape)), 32, 2048))


def evaluation_order(indices: np.ndarray, trial_seed: int, env: int, split: str) -> np.ndarray:
    """A split's indices, shuffled as the trial fixes, since ARM's and MTL's predictions depend on the batch."""
    return np.random.default_rng(seed_hash(trial_seed, env, split, "evaluation")).permutation(indices)


@contextlib.contextmanager
def evaluating(algorithm: nn.Module) -> Iterator[None]:
    algorithm.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        algorithm.train()


def run_model(
    algorithm: Any, batches: Iterable[Batch], with_features: bool, poll: Callable[[], None]
) -> Outputs:
    """`poll` is called between batches, and may raise."""
    calls: list[tuple[nn.Linear, Tensor, Tensor]] = []

    def remember(layer: nn.Linear, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        calls[:] = [(layer, inputs[0], output)] if inputs else []

    logits, labels, features = [], [], []
    has_bias = False
    with contextlib.ExitStack() as hooks:
        for layer in algorithm.modules() if with_features else ():
            if type(layer) is nn.Linear:
                hooks.enter_context(layer.register_forward_hook(remember))
        for x, y in batches:
            poll()
            logits.append(algorithm.predict(x))
            labels.append(y)
            if calls and calls[0][2] is logits[-1]:
                features.append(calls[0][1])
                has_bias = calls[0][0].bias is not None
    if not logits:
        return Outputs(torch.empty(0, 2), torch.empty(0, dtype=torch.long))
    ends_in_linear = len(features) == len(logits)
    return Outputs(
        torch.cat(logits).float(),
        torch.cat(labels),
        torch.cat(features).float() if ends_in_linear else None,
        has_bias,
    )


def split_batches(feeder: Feeder, size: int, trial_seed: int, seed: int) -> Iterator[Iterator[Batch]]:
    """For each of the feeder's splits, its batches, augmented if its training batches are."""
    requests: list[list[Request]] = []
    for position, split in enumerate(feeder.splits):
        order = evaluation_order(split.indices.numpy(), trial_seed, split.env, split.name)
        # A test environment is read the same way at every step, and by an exported model.
        key = (trial_seed if split.is_test else seed, split.env, split.name)
        requests.append([
            (position, order[start : start + size], seed_hash(*key, start) if split.environment.augments else None)
            for start in range(0, len(order), size)
        ])  # fmt: skip
    with contextlib.closing(feeder.batches(itertools.chain.from_iterable(requests))) as batches:
        for of_split in requests:
            yield itertools.islice(batches, len(of_split))


class Snapshot:
    """An algorithm's weights, gradients, buffers, modes, hooks, attributes and optimisers.

    They are put back in place, because many algorithms hold something that cannot be deep-copied.
    """

    def __init__(self, algorithm: nn.Module) -> None:
        self._algorithm = algorithm

    @functools.cached_property
    def _held(self) -> list[tuple[Any, Any]]:
        """Each changeable thing that the algorithm holds, with a copy of its contents."""
        held: list[tuple[Any, Any]] = []
        seen: set[int] = set()
        waiting: list[Any] = [self._algorithm]
        while waiting:
            value = waiting.pop()
            if id(value) in seen:
                continue
            seen.add(id(value))
            if isinstance(value, Tensor) and value.is_leaf and not nn.parameter.is_lazy(value):
                held.append((value, (value.data, value.data.clone(), value.grad, value.requires_grad)))
            elif isinstance(value, np.ndarray) and value.flags.writeable:
                held.append((value, value.copy()))
            elif isinstance(value, torch.Generator):
                held.append((value, value.get_state()))
            elif isinstance(value, _CONTAINERS):
                held.append((value, copy.copy(value)))
                waiting += value.values() if isinstance(value, dict) else value
            elif isinstance(value, tuple):
                waiting += value
            elif isinstance(value, _STATEFUL) or _is_users_state(value.__class__):
                waiting.append(getattr(value, "__dict__", None))
        return held

    @contextlib.contextmanager
    def restored_afterwards(self, only_predicting: bool = True) -> Iterator[None]:
        """The copy is made at the first use that needs it, and serves all later ones."""
        held = [] if only_predicting and not _may_adapt(self._algorithm) else self._held
        for value, _ in held:
            if isinstance(value, Tensor):
                value.grad = None
        try:
            yield
        finally:
            for value, was in held:
                _put_back(value, was)


def _put_back(value: Any, was: Any) -> None:
    if isinstance(value, Tensor):
        storage, contents, gradient, requires_grad = was
        unchanged = storage.layout == torch.strided and torch.equal(storage, contents)
        value.data = storage if unchanged else storage.copy_(contents)
        value.requires_grad_(requires_grad).grad = gradient
    elif isinstance(value, np.ndarray):
        value[...] = was
    elif isinstance(value, torch.Generator):
        value.set_state(was)
    elif value or was:
        value.clear()
        value.update(was) if isinstance(value, dict | set) else value.extend(was)


@functools.cache
def _is_users_state(cls: type) -> bool:
    """A user's own helper, such as a memory bank. A library's objects, such as loggers, are left alone."""
    file = source_file(cls)
    is_installed = not file or any(map(file.is_relative_to, (sys.prefix, sys.base_prefix)))
    return not (is_installed or _package(cls) in _LIBRARIES or issubclass(cls, Dataset | type))


def _package(cls: type) -> str:
    return cls.__module__.partition(".")[0]


def _may_adapt(algorithm: nn.Module) -> bool:
    """Whether `predict` runs a user's code. No built-in class adapts, which spares a large model its copy."""
    classes = {type(module) for module in algorithm.modules()}
    return not all(_package(cls) in _LIBRARIES and cls.__module__.count(".") > 1 for cls in classes)
