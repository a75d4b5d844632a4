"""What a selection method is, and which ones there are."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Collection, Container, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from domainbed.errors import DomainBedError, UnknownNameError, suggestion, warn_once
from domainbed.lib.query import Q
from domainbed.migrations import FORMER_SCORES
from domainbed.registry import Registry, qualified_name

if TYPE_CHECKING:
    from domainbed.training.scores import Sources

Record = dict[str, Any]
Accuracies = dict[str, float]  # val_acc and test_acc

DEFAULT_SELECTION = ("mixup_adversarial", "extrapolated", "iid")
SPLIT_FLAGS = ("holdout_fraction", "split_by")
_HOOKS = ("checkpoint_score", "_step_acc", "run_acc", "hparams_accs", "sweep_acc")

REGISTRY = Registry(
    "selection method",
    fits=lambda cls: isinstance(getattr(cls, "name", None), str) and hasattr(cls, "run_acc"),
)


class SelectionMethod:
    """A rule that picks one checkpoint among the runs of a trial, dataset, algorithm and test environment.

    Defining a subclass registers it. It defines either `run_acc`, or `checkpoint_score` if the rule is
    "the best score on source data", which also makes training keep that checkpoint. If the rule needs a
    figure that records lack, it also defines `measure`.
    """

    name: str  # titles the tables
    KEY: str  # what --selection takes
    RECORD_KEY: str | None = None  # if set, the tables are printed only when some record has this key
    # The flags that decide which examples the score is measured on. Runs that differ in one never compete.
    SCORED_ON: tuple[str, ...] = (*SPLIT_FLAGS, "vald_alpha", "vald_source")
    ONLY_EVALUATES = False  # `measure` changes neither the model nor the sources, so training copies neither

    def __init_subclass__(cls, register: bool = True, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "name" not in vars(cls):
            cls.name = cls.__name__
        if "measure" in vars(cls):
            cls.ONLY_EVALUATES = vars(cls).get("ONLY_EVALUATES", False)
        cls.KEY = _free_key(cls)
        if cls.KEY in BUILT_IN:
            cls.name += f" ({qualified_name(cls)})"
        if register:
            REGISTRY.add(cls)

    @classmethod
    def measure(cls, algorithm: Any, sources: Sources) -> dict[str, float]:
        """Figures to add to each checkpoint's record. The algorithm is in eval mode, with gradients off."""
        return {}

    @classmethod
    def checkpoint_score(cls, record: Record) -> float | None:
        """Higher is better; None if the record lacks what it takes. Must read no test environment."""
        raise NotImplementedError(f"{cls.__name__} defines neither run_acc nor checkpoint_score")

    @classmethod
    def run_acc(cls, run_records: Q) -> Accuracies | None:
        """`val_acc` and `test_acc` of the checkpoint picked within one hparams seed, if there is one."""
        by_step = sorted(get_test_records(run_records), key=lambda record: record["step"])
        return first_best(map(cls._step_acc, by_step))

    @classmethod
    def hparams_accs(cls, records: Iterable[Record]) -> Q:
        """`(run_acc, records)` of each run that has a result, best first; the higher seed wins a tie."""
        runs = Q((cls.run_acc(run), run) for _, run in Q(records).group("args.hparams_seed"))
        ranked = runs.filter(lambda run: run[0] is not None).sorted(key=lambda run: run[0]["val_acc"])
        return Q(reversed(ranked))

    @classmethod
    def sweep_acc(cls, records: Iterable[Record]) -> float | None:
        """The best run's `test_acc`."""
        ranked = cls.hparams_accs(records)
        return ranked[0][0]["test_acc"] if ranked else None

    @classmethod
    def _step_acc(cls, record: Record) -> Accuracies | None:
        # Forks override this under the same name.
        return accuracies(score_of(cls, record), record)


Method = type[SelectionMethod]
BUILT_IN: dict[str, Method] = {}  # by KEY, in the tables' order. methods.py fills it


def selection_methods() -> list[Method]:
    """The methods that get tables, in the tables' order: the built-in ones, then plugins'."""
    return [method for key, method in _by_key().items() if key != "auto_lr"]


def checkpoint_methods() -> list[Method]:
    """The methods that take the checkpoint with the best `checkpoint_score`, from source data alone."""
    # A fork's copy of a built-in method has no score, and the checkpoint that it picks must still be kept.
    methods = (*BUILT_IN.values(), *_plugins())
    return list({each.KEY: each for each in methods if _deciding_hook(each) == "checkpoint_score"}.values())


def measuring_methods() -> list[Method]:
    """The methods that add figures to a record. One that inherits a built-in's `measure` adds none."""
    built_in = [method for method in BUILT_IN.values() if "measure" in vars(method)]
    # A class with a base of its own does not know our `measure`, and may use the name for something else.
    subclasses = (cls for cls in REGISTRY.plugins().values() if issubclass(cls, SelectionMethod))
    inherited = (SelectionMethod, *built_in)
    return [*built_in, *(cls for cls in subclasses if _definer(cls, "measure") not in inherited)]


def get_selection_method(key: str) -> Method:
    """The method with this `KEY`, class name or `module:Class`."""
    methods = _by_key()
    if method := methods.get(getattr(REGISTRY.built_in(key), "KEY", key)):
        return method
    try:
        return _as_method(REGISTRY.get(key))
    except UnknownNameError:
        raise UnknownNameError(
            f"unknown selection method {key!r}.{suggestion(key, methods)} There are {', '.join(methods)}; "
            "pass --plugins FILE for your own."
        ) from None


def methods_to_try(key: str | None) -> list[Method]:
    """For a command that needs one method: the one named, or else the defaults, for `first_measured`."""
    return [get_selection_method(each) for each in ([key] if key else DEFAULT_SELECTION)]


def first_measured(methods: Sequence[Method], records: Collection[Record]) -> Method:
    """The first whose own score is in every record, so that it passes over no older run. Else the last."""
    measured = (each for each in methods if all(each.RECORD_KEY in record for record in records))
    return next(measured, methods[-1])


def is_recorded(method: Method, keys: Container[str]) -> bool:
    """Whether these record keys hold the method's score, if it names one."""
    return not (key := method.RECORD_KEY) or key in keys or FORMER_SCORES.get(key, key) in keys


def require_source_only(methods: Iterable[Method], purpose: str) -> None:
    allowed = checkpoint_methods()
    for method in methods:
        if method not in allowed:
            raise DomainBedError(
                f"{purpose} needs a method that scores checkpoints on their sources alone, and {method.KEY} "
                f"is not one: choose --selection from {', '.join(other.KEY for other in allowed)}."
            )


def only_scores(method: Method) -> bool:
    """Whether `checkpoint_score` is all that the method changes of the base class's way to choose."""
    return [hook for hook in _HOOKS if _definer(method, hook) is not SelectionMethod] == ["checkpoint_score"]


def _by_key() -> dict[str, Method]:
    """A plugin's method with a built-in's key or class name takes its place."""
    return BUILT_IN | {method.KEY: method for method in _plugins() if _deciding_hook(method)}


def _plugins() -> list[Method]:
    # A fork's model_selection.py also holds a base class, which selects nothing.
    return [_as_method(cls) for cls in REGISTRY.plugins().values() if cls.__name__ != "SelectionMethod"]


@functools.cache
def _as_method(cls: type) -> Method:
    """A class that has a base of its own gets ours beneath it, for whatever it does not define."""
    if issubclass(cls, SelectionMethod):
        return cls
    auto_lr = BUILT_IN["auto_lr"]
    base = auto_lr if any(parent.__name__ == auto_lr.__name__ for parent in cls.__mro__) else SelectionMethod
    own = {key: vars(cls)[key] for key in ("__module__", "__doc__", "name", "KEY") if key in vars(cls)}
    return type(cls.__name__, (cls, base), own, register=False)


def _definer(method: Method, name: str) -> type:
    return next(cls for cls in method.__mro__ if name in vars(cls))


def _deciding_hook(method: Method) -> str | None:
    """What the nearest class that defines a rule defines. Overriding `run_acc` disowns an inherited score."""
    for cls in method.__mro__:
        if cls is not SelectionMethod and (defined := [hook for hook in _HOOKS if hook in vars(cls)]):
            return defined[0]
    return None


def _free_key(cls: type) -> str:
    """A key names a model file, and may be a built-in's but not another plugin's."""
    others = (other for other in REGISTRY.plugins().values() if qualified_name(other) != qualified_name(cls))
    taken = {vars(other).get("KEY") for other in others}
    wishes = (vars(cls).get("KEY", ""), getattr(REGISTRY.built_in(cls.__name__), "KEY", ""), cls.__name__)
    usable = (key for key in wishes if re.fullmatch(r"[\w.-]+", key) and key not in taken)
    return next(usable, qualified_name(cls).replace(":", "."))


# What methods are written with.


def score_of(method: Method, record: Record) -> float | None:
    """A checkpoint's score. None if it is NaN, or if the run did not measure what the method reads."""
    try:
        score = method.checkpoint_score(record)
    except KeyError as missing:
        warn_once(
            f"{method.__name__} reads {missing}, and passes over the checkpoints whose record lacks it."
        )
        return None
    return None if score is None or math.isnan(score) else score


def get_test_records(records: Iterable[Record]) -> Q:
    """The records of runs that held out exactly one environment."""
    return Q([record for record in records if len(record["args"]["test_envs"]) == 1])


def accuracies(val_acc: float | None, record: Record, test_key: str = "env{}_in_acc") -> Accuracies | None:
    """A score, with the accuracy on the one test environment of `record`; None if either is missing."""
    test_acc = record.get(test_key.format(record["args"]["test_envs"][0]))
    if val_acc is None or test_acc is None or math.isnan(val_acc):
        return None
    return {"val_acc": val_acc, "test_acc": test_acc}


def first_best(candidates: Iterable[Accuracies | None]) -> Accuracies | None:
    return max(filter(None, candidates), key=lambda candidate: candidate["val_acc"], default=None)


def environments(record: Record, *splits: str) -> tuple[int, ...]:
    """The environments for which a record has an accuracy on any of `splits`."""
    return _environments(tuple(record), splits)


@functools.lru_cache(maxsize=256)
def _environments(keys: tuple[str, ...], splits: tuple[str, ...]) -> tuple[int, ...]:
    matches = (re.fullmatch(rf"env(\d+)_(?:{'|'.join(splits)})_acc", key) for key in keys)
    return tuple(sorted({int(match[1]) for match in matches if match}))


def finite(value: Any) -> float | None:
    """`value`, unless it is missing or not a finite number."""
    return value if isinstance(value, (int, float)) and math.isfinite(value) else None


def mean(values: Sequence[float]) -> float:
    """NumPy's mean, as DomainBed's is, so that ties fall the same way. A short one is quicker by hand."""
    if not 0 < len(values) < 8:  # from there on, NumPy adds in another order
        return float(np.mean(values))
    total = 0.0
    for value in values:
        total += value
    return total / len(values)
