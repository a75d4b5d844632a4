"""An algorithm under test: an easy problem, hyperparameters fitted to a few steps, and two ways to train on it.

The problem has well-separated classes, moved a little in each domain. A hyperparameter's role is told by its name.
"""

import contextlib
import dataclasses
import functools
import itertools
import re
import signal
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from domainbed.algorithms import get_algorithm_class
from domainbed.algorithms.base import defining_class
from domainbed.datasets.store import StoreWriter
from domainbed.errors import DomainBedError, UnknownNameError
from domainbed.hparams import HParams
from domainbed.hparams.declaring import declared_on, parse_hparams
from domainbed.hparams.resolving import dataset_traits
from domainbed.networks import get_network_class
from domainbed.networks.base import input_kind
from domainbed.runs.config import TrainConfig
from domainbed.runs.folder import DIVERGED, RunFolder
from domainbed.system.randomness import seed_streams, separate_streams
from domainbed.training.evaluation import evaluating
from domainbed.training.logs import Averages
from domainbed.training.loop import Interrupted
from domainbed.training.resolving import resolve_config
from domainbed.training.resume import StateFile
from domainbed.training.run import train

NAME = "EasyProblem"
CLASSES = 5
SOURCES = 3  # domains 0 to 2; domain 3 is held out
# By the kind of input that a network takes. The first that suits is used.
SHAPES = {"vectors": (12,), "windows": (3, 24), "images": (3, 32, 32)}
TINY_IMAGE = (3, 6, 6)


@functools.cache
def _centres(shape: tuple[int, ...], domain: int) -> np.ndarray:
    shift = 0.2 * np.random.default_rng([1, domain]).standard_normal(shape)
    return np.random.default_rng([0]).standard_normal((CLASSES, *shape)) + shift


def examples(shape: Sequence[int], domain: int, count: int, draw: int = 0) -> tuple[Tensor, Tensor]:
    """The same for the same arguments, and independent of the global random streams."""
    random = np.random.default_rng([2, domain, draw])
    labels = random.integers(CLASSES, size=count)
    inputs = _centres(tuple(shape), domain)[labels] + 0.4 * random.standard_normal((count, *shape))
    return torch.from_numpy(inputs).float(), torch.from_numpy(labels)


def write_dataset(data_dir: Path, shape: tuple[int, ...] = SHAPES["vectors"]) -> str:
    """Make the problem a prepared dataset, for the trainer, and return its name."""
    kind = input_kind(shape)
    name = NAME if kind == "vectors" else NAME + "x".join(map(str, shape))
    if not (data_dir / name).exists():
        with StoreWriter(data_dir / name, "table" if kind == "vectors" else "arrays") as writer:
            for domain in range(SOURCES + 1):
                inputs, labels = examples(shape, domain, 10 if kind == "images" else 60)
                writer.add(f"domain{domain}", inputs.numpy(), map(str, labels.tolist()))
            writer.finish()
    return name


_SIZES = {
    "batch_size": 16,
    "mlp_width": 32,
    "mlp_depth": 3,
    "gile_width": 32,
    "ads_pool": 96,
    "optd_size": 96,
}
_LEARNING_RATE = 0.005
_IS_LEARNING_RATE = re.compile(r"(?!meta_)(.*_)?lr(_[dg])?")
_COUNTS_STEPS = {"iters", "iterations", "steps", "every", "warmup", "burnin"}
_WEIGHS = {
    "alpha", "beta", "coef", "coeff", "eta", "excitation", "factor", "gamma", "lam", "lambda", "lamda",
    "lmbda", "margin", "meta", "penalty", "quantile", "reg", "step", "tau", "w", "weight",
}  # fmt: skip
_ONLY_LOOKS_LIKE_A_WEIGHT = re.compile(
    r"decay|beta[12]$|^(n|num)_|_size$|^optd_alpha$|^margin_(gamma|top_k)$"
)


def scaled_down(hparams: HParams, given: Collection[str], anneal_at: int) -> HParams:
    """Nothing waits beyond step `anneal_at`. Unless `given`, networks are small and learning rates brisk."""

    def fitted(name: str, value: Any) -> Any:
        if not _is_number(value):
            return value
        if _words(name) & _COUNTS_STEPS:
            return min(value, anneal_at)
        if name in given:
            return value
        return _LEARNING_RATE if _IS_LEARNING_RATE.fullmatch(name) else _SIZES.get(name, value)

    return {name: fitted(name, value) for name, value in hparams.items()}


def penalty_weights(hparams: HParams, names: Iterable[str]) -> list[str]:
    """Those of `names` that say how much a term of the loss counts."""
    return [
        name
        for name in names
        if _is_number(hparams.get(name))
        and _words(name) & _WEIGHS
        and not _words(name) & _COUNTS_STEPS
        and not _ONLY_LOOKS_LIKE_A_WEIGHT.search(name)
    ]


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z]+", name.lower()))


STEPS = 10
ANNEAL_AT = 4
STOPS = (ANNEAL_AT - 1, ANNEAL_AT + 3, STEPS)


class Subject:
    """`config` names the algorithm and its hyperparameters. Runs go under its `output_dir`."""

    def __init__(self, config: TrainConfig) -> None:
        taken, given = (
            getattr(get_algorithm_class(config.algorithm), "INPUTS", ()),
            parse_hparams(config.hparams),
        )
        if given.get("backbone"):
            taken = ("images",)
        self.input_kinds = list(taken) or _input_kinds(resolve_config(config).hparams.get("network"))
        self.shape = SHAPES[self.input_kinds[0]]
        if "images" in taken[:1] and not given.keys() & {"network", "backbone"}:
            self.shape = TINY_IMAGE  # the usual image networks would take minutes on a CPU
            config = dataclasses.replace(config, hparams=given | {"network": "MNIST_CNN"})
        dataset = write_dataset(Path(str(config.data_dir)), self.shape)
        config = dataclasses.replace(config, dataset=dataset)
        resolved = resolve_config(config)
        self.algorithm_class = resolved.algorithm_class
        self._config, self._full_size = config, resolved.hparams
        self._dataset = dataset_traits(config.dataset, resolved.dataset_class)
        self._given = given

    def hparams(self, anneal_at: int = ANNEAL_AT) -> HParams:
        return scaled_down(self._full_size, self._given, anneal_at)

    def penalty_weights(self) -> tuple[list[str], list[str]]:
        """Those of `--hparams` or of the classes down from the one whose `update` runs, and the other parents'."""
        cls = self.algorithm_class
        heirs = cls.__mro__[: cls.__mro__.index(defining_class(cls, "update")) + 1]
        own = {*self._given}.union(*(vars(each).get("HPARAMS", ()) for each in heirs))
        names = penalty_weights(self._full_size, {**declared_on(cls, self._dataset), **self._given})
        return [name for name in names if name in own], [name for name in names if name not in own]

    def updates(self, hparams: HParams, shape: Sequence[int] = (), cls: Any = None) -> Iterator[Any]:
        """The algorithm when new, and then after each update. `cls` stands in for its class."""
        shape = shape or self.shape
        seed_streams(0)
        algorithm = (cls or self.algorithm_class)(tuple(shape), CLASSES, SOURCES, dict(hparams))
        yield algorithm
        for step in itertools.count(1):
            domains = range(SOURCES)
            minibatches = [examples(shape, domain, hparams["batch_size"], step) for domain in domains]
            Averages().add(algorithm.update(minibatches, None))  # refuses what a run could not record
            yield algorithm

    def trained(
        self, hparams: HParams, shape: Sequence[int] = (), steps: int = STEPS, cls: Any = None
    ) -> Any:
        return next(itertools.islice(self.updates(hparams, shape, cls), steps, None))

    def undisturbed_run(self) -> RunFolder:
        return self._run("undisturbed")

    @functools.cached_property
    def interrupted_run(self) -> tuple[RunFolder, Any]:
        """A run finished after `STOPS`, and the algorithm object at the last: None if it cannot be saved."""
        for stop in STOPS:
            saved = StateFile(self._run("interrupted", stop)).load(torch.device("cpu"))
        # A failed save leaves the one before.
        return self._run("interrupted"), saved.algorithm if saved and saved.steps_done == STEPS else None

    def _run(self, name: str, stop_after: int | None = None) -> RunFolder:
        folder = RunFolder(Path(self._config.output_dir, name))
        config = dataclasses.replace(
            self._config, output_dir=str(folder.path), hparams=self.hparams(), steps=STEPS
        )
        try:
            train(config, stop_after=stop_after)
        except Interrupted as stop:
            if stop_after is None or stop.args != (signal.SIGTERM,):
                raise  # the user's doing, not ours
        if DIVERGED in folder.file_names():
            raise DomainBedError((folder.path / DIVERGED).read_text().strip())
        return folder


def _input_kinds(network: object) -> list[str]:
    """The kinds of input that the network takes. A fork may have its own meaning for that hyperparameter."""
    taken: Sequence[str] = ()
    with contextlib.suppress(UnknownNameError):
        taken = getattr(get_network_class(str(network)), "INPUTS", ()) if network else ()
    return [kind for kind in SHAPES if kind in taken] or list(SHAPES)


def held_out_logits(algorithm: Any, shape: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The logits and labels of a domain that was not trained on."""
    x, y = examples(shape, SOURCES, 128)
    with evaluating(algorithm), separate_streams(0):
        return algorithm.predict(x), y
