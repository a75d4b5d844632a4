"""The registered selection methods."""

from typing import cast

from domainbed.errors import UnknownNameError, suggestion
from domainbed.model_selection import accuracy, scores
from domainbed.model_selection.base import REGISTRY, SelectionMethod

Method = type[SelectionMethod]

_BUILT_IN = (
    accuracy.IIDAccuracySelectionMethod,
    accuracy.LeaveOneOutSelectionMethod,
    accuracy.OracleSelectionMethod,
    scores.MixupValidationSelectionMethod,
    scores.AdversarialSplitSelectionMethod,
    scores.MixupAdversarialSelectionMethod,
)
_HOOKS = ("checkpoint_score", "_step_acc", "run_acc", "hparams_accs", "sweep_acc")


def selection_methods() -> list[Method]:
    """The methods that get tables, in the tables' order: the built-in ones, then plugins'."""
    plugins = (cast(Method, cls) for cls in REGISTRY.plugins().values())
    return [*_BUILT_IN, *(cls for cls in plugins if _deciding_hook(cls))]


def checkpoint_methods() -> list[Method]:
    """The methods that take the checkpoint with the best `checkpoint_score`, from source data alone."""
    return [method for method in selection_methods() if _deciding_hook(method) == "checkpoint_score"]


def get_selection_method(key: str) -> Method:
    """The method with this `KEY`, class name or `module:Class`."""
    methods: list[Method] = [*selection_methods(), accuracy.IIDAutoLRAccuracySelectionMethod]
    keys = [method.KEY for method in methods]
    if key in keys:
        return methods[keys.index(key)]
    try:
        return cast(Method, REGISTRY.get(key))
    except UnknownNameError:
        raise UnknownNameError(
            f"unknown selection method {key!r}.{suggestion(key, keys)} There are {', '.join(keys)}; "
            "pass --plugins FILE for your own."
        ) from None


def _deciding_hook(method: Method) -> str | None:
    """What the nearest class that defines a rule defines. Overriding `run_acc` disowns an inherited score."""
    for cls in method.__mro__:
        if cls is not SelectionMethod and (defined := [hook for hook in _HOOKS if hook in vars(cls)]):
            return defined[0]
    return None
