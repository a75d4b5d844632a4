"""Refusing, before a run begins, what would not be trained as it was asked.

Forks read hyperparameters that no class declares, so a user's code is tried for two steps and watched.
"""

import contextlib
import difflib
import io
import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch

from domainbed import plugins
from domainbed.algorithms import ERM, Algorithm, ParetoGuided
from domainbed.algorithms.base import check_inputs, defining_class
from domainbed.algorithms.pareto import check_guided
from domainbed.errors import DomainBedError, suggestion, warn_once
from domainbed.hparams import DatasetTraits, HParams
from domainbed.hparams.declaring import parse_hparams
from domainbed.hparams.defaults import FAMILIES
from domainbed.hparams.resolving import (
    dataset_traits,
    declared_hparams,
    explaining_missing_hparams,
    names_declared_by,
    resolve_hparams,
)
from domainbed.networks.backbones import pretrained_weights_skipped
from domainbed.registry import REGISTRIES, is_built_in
from domainbed.runs.config import TrainConfig, check_test_envs
from domainbed.system.randomness import separate_streams
from domainbed.training.data import load_data

_KIND_OF_FAMILY = {"sensors": "windows", "small_images": "images", "large_images": "images"}


def check_classes(config: TrainConfig, algorithm: type, dataset: type) -> None:
    """Before any data is read, and so before a sweep launches."""
    for method in ("update", "predict"):
        if getattr(algorithm, method, None) in (None, getattr(Algorithm, method)):
            raise DomainBedError(f"{config.algorithm} cannot be trained: it does not define `{method}`.")
    if issubclass(algorithm, ParetoGuided):
        check_guided(algorithm)
    if config.task == "domain_adaptation" and is_built_in(defining_class(algorithm, "update")):
        warn_once(
            f"{config.algorithm} ignores the unlabelled target batches, as every built-in algorithm does."
        )
    if is_built_in(dataset):  # a plugin's family need not tell its shape
        kind = _KIND_OF_FAMILY.get(getattr(dataset, "FAMILY", ""), "vectors")
        check_inputs(algorithm, kind, f"{dataset.__name__} has {kind}")
    if environments := getattr(dataset, "ENVIRONMENTS", None):
        check_test_envs(config.test_envs, config.dataset, environments)
        check_source_count(config, algorithm, len(environments) - len(config.test_envs))


def check_penalties(config: TrainConfig, algorithm: Any, dataset: type, hparams: HParams) -> None:
    """Refuse a class that would train without the penalties or the guidance that its author gave it."""
    if not issubclass(algorithm, ERM):
        return
    parents = algorithm.__mro__
    stepper, stater = (defining_class(algorithm, name) for name in ("update", "penalties"))
    if stepper in (ERM, ParetoGuided):
        _refuse_misspelt_penalties(parents[: parents.index(stater)])
        others = [each for each in parents if "penalties" in vars(each) and not issubclass(stater, each)]
        if others and others != [ERM]:
            _refuse_dropped_penalties(_trial(config, algorithm, dataset, hparams), stater, others)
    # Only trying tells whether an `update` of the class's own goes on to `super().update`.
    elif issubclass(algorithm, ParetoGuided) or parents.index(stater) < parents.index(stepper):
        model = _trial(config, algorithm, dataset, hparams).model
        if model is not None and not model._penalised_updates:
            raise DomainBedError(
                f"{algorithm.__name__} would train without its penalties or guidance, as {stepper.__name__} takes "
                "its step in an `update` of its own. Call `super().update` there, or define only `penalties`."
            )


def _refuse_misspelt_penalties(classes: Sequence[type]) -> None:
    for owner in classes:
        methods = [name for name, member in vars(owner).items() if callable(member) and name[0] != "_"]
        for name in difflib.get_close_matches("penalties", methods):
            raise DomainBedError(
                f"{owner.__name__}.{name} is not trained on: name it `penalties`, or `_{name}` if it is a helper."
            )


def _refuse_dropped_penalties(trial: "_Trial", first: type, others: Sequence[Any]) -> None:
    """Of two parents with penalties, the second counts only if the first calls `super().penalties`."""
    if trial.model is None:
        return
    with separate_streams(0):
        batch, trained_on = trial.model._forward(trial.minibatches, step=10**9, probe=True)
        dropped = [each for each in others if each.penalties(trial.model, batch).keys() - trained_on.keys()]
    if dropped:
        calls = ", ".join(f"**{owner.__name__}.penalties(self, batch)" for owner in (first, *dropped))
        raise DomainBedError(
            f"{type(trial.model).__name__} inherits several `penalties`, and would train on one. "
            f"Define `penalties(self, batch)` to return `{{{calls}}}`."
        )


def check_source_count(config: TrainConfig, algorithm: type, sources: int) -> None:
    """Only a warning: DomainBed's own protocol leaves one source when it holds out two of three domains."""
    needed = getattr(algorithm, "MIN_SOURCE_DOMAINS", 1)
    if sources < needed:
        warn_once(
            f"{config.algorithm} needs {needed} source domains to compare, and this run of {config.dataset} "
            f"has {sources}. ERM and ADS need no domain labels."
        )


# What other toolkits call them; spelling alone would not find these.
_ALIASES = {"learning_rate": "lr", "wd": "weight_decay", "bs": "batch_size", "momentum": "sgd_momentum"}
_TRIAL_STEPS, _TRIAL_ROWS = 2, 4


def refuse_unread_hparams(config: TrainConfig, algorithm: type, dataset: type, hparams: HParams) -> None:
    traits = dataset_traits(config.dataset, dataset)
    registered = [cls for registry in REGISTRIES.values() for cls in registry.classes()]
    users_algorithms = list(REGISTRIES["algorithm"].plugins().values())
    # One sweep gives all its algorithms the same --hparams, so any class may declare a key.
    declared = names_declared_by([algorithm, dataset, *registered], traits).union(*FAMILIES.values())
    given = parse_hparams(config.hparams)
    undeclared = given.keys() - declared
    for cls in [algorithm, *users_algorithms] if undeclared else ():  # a fork's registry has keys by name
        undeclared -= declared_hparams(cls, traits).keys()
    refusals = _out_of_place(given, traits)
    smooths = not is_built_in(algorithm) and hparams.get("label_smoothing")
    if smooths and "label_smoothing" in given:
        refusals["label_smoothing"] = _ignores_smoothing(config)
    if not (undeclared or refusals or smooths):
        return

    has_users_code = plugins.loaded_modules() or not all(map(is_built_in, [algorithm, dataset, *registered]))
    read = _trial(config, algorithm, dataset, hparams).read if has_users_code else set()
    for name in sorted(undeclared - read):
        meant = _meant(name, declared | read)
        if has_users_code and not meant:
            warn_once(
                f"no class declares the hyperparameter {name!r}, so only a plugin's own code can use it."
            )
        elif not any(
            name in _read_by_other(config, cls, dataset) for cls in users_algorithms if cls is not algorithm
        ):
            hint = f" Did you mean {meant}?" if meant else suggestion(name, declared)
            refusals[name] = (
                f"nothing declares or reads the hyperparameter {name!r}.{hint} "
                "If your own class reads it later in a run, declare it in that class's HPARAMS."
            )
    for name in refusals.keys() - read:
        raise DomainBedError(refusals[name])
    if smooths and "label_smoothing" not in read:
        warn_once(_ignores_smoothing(config))


def _out_of_place(given: HParams, dataset: DatasetTraits) -> dict[str, str]:
    """Declared keys that the built-in code would ignore on this kind of data, and what to say of each."""
    refusals = {}
    if dataset.family in ("tables", "features") and given.get("optd_mix") in ("Moments", "Spectrum"):
        raise DomainBedError(f"optd_mix {given['optd_mix']} needs signals or images: use Linear on rows.")
    for name in ("backbone", "backbone_weights"):
        if given.get(name) not in (None, "", "none") and not dataset.family.endswith("images"):
            advice = "To start from a trained model, pass --init_from."
            if dataset.family == "features":
                advice = "Its backbone is the one that `prepare --features` was given."
            refusals[name] = f"the hyperparameter {name} is for images, and {dataset.name} has none. {advice}"
    if "text_prompt" in given and dataset.family == "features":
        refusals["text_prompt"] = (
            f"text_prompt is for images: {dataset.name} has those of `prepare --prompts`."
        )
    if given.get("lora_rank") and not dataset.family.endswith("images"):
        refusals["lora_rank"] = (
            f"lora_rank adapts a backbone, which needs images, and {dataset.name} has none."
        )
    return refusals


def _ignores_smoothing(config: TrainConfig) -> str:
    return (
        f"label_smoothing has no effect on {config.algorithm}, which computes its own loss: "
        'give `cross_entropy` label_smoothing=self.hparams.get("label_smoothing", 0).'
    )


def _meant(name: str, known: Collection[str]) -> str | None:
    """The known name of which `name` is a slip. `lambda2` and `lr_head` extend a name, and are none."""
    others = [
        each
        for each in known
        if not re.fullmatch(rf"{re.escape(each)}(\d+|_\w+)|\w+_{re.escape(each)}", name)
    ]
    close = difflib.get_close_matches(name.lower(), others, n=1, cutoff=0.85)
    return _ALIASES.get(name) or next(iter(close), None)


class _Watched(dict[str, Any]):
    """Notes each name that is looked up, whether it is there or not."""

    def __init__(self, hparams: HParams, read: set[str]) -> None:
        super().__init__(hparams)
        self._read = read

    def __getitem__(self, name: str) -> Any:
        self._read.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self._read.add(name)
        return super().get(name, default)

    def __contains__(self, name: object) -> bool:
        self._read.add(str(name))
        return super().__contains__(name)

    def copy(self) -> "_Watched":
        return _Watched(self, self._read)

    def __deepcopy__(self, memo: Any) -> "_Watched":
        return self.copy()


class _Trial(NamedTuple):
    read: set[str]  # the hyperparameters that were looked up
    model: Any  # None if it failed
    minibatches: Any


def _read_by_other(config: TrainConfig, algorithm: type, dataset: type) -> set[str]:
    with contextlib.suppress(DomainBedError):
        return _trial(config, algorithm, dataset, resolve_hparams(config, algorithm, dataset)).read
    return set()


def _trial(config: TrainConfig, algorithm: Any, dataset: type, hparams: HParams) -> _Trial:
    """Build the dataset and the algorithm, and take two steps on made-up inputs."""
    read: set[str] = set()
    watched = _Watched(hparams | {"batch_size": _TRIAL_ROWS}, read)
    with separate_streams(0), pretrained_weights_skipped(), contextlib.redirect_stdout(io.StringIO()):
        with explaining_missing_hparams():
            data = load_data(config, dataset, watched)
        sources = len(data.environments) - len(config.test_envs)
        labels = torch.arange(_TRIAL_ROWS) % data.num_classes
        batches = [(torch.randn(_TRIAL_ROWS, *data.input_shape), labels) for _ in range(sources)]
        unlabeled = [batches[0][0]] if config.task == "domain_adaptation" else None
        try:
            model = algorithm(data.input_shape, data.num_classes, sources, watched)
            for _ in range(_TRIAL_STEPS):
                model.update(batches, unlabeled)
            model.eval()
            model.predict(batches[0][0])
        except Exception:  # it may need a GPU or real inputs; if not, the run itself reports the error
            might_have_read = {"label_smoothing", "backbone", "backbone_weights"}
            return _Trial(read | might_have_read, None, batches)
    return _Trial(read, model, batches)
