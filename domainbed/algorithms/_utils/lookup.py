"""Algorithms by name. `ParetoNAME` is NAME's guided form, unless some class is really called that."""

import itertools
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from domainbed import catalog, migrations
from domainbed.algorithms.base import REGISTRY
from domainbed.algorithms.pareto import guided_form, has_guided_form
from domainbed.errors import UnknownNameError
from domainbed.hparams import HParams
from domainbed.registry import BUILT_IN, qualified_name

_UNLISTED = (*catalog.PEER_ALGORITHMS, *catalog.ONE_STEP_ALGORITHMS)


def get_algorithm_class(algorithm_name: str) -> Any:
    """The class called `algorithm_name` or `module:Class`. A user's class wins its name."""
    return _assigned(algorithm_name) or _find(full_name(algorithm_name))


def algorithm_names() -> list[str]:
    """The built-in algorithms, and then the plugins', each followed by its guided form if it has one."""
    listed = sys.modules["domainbed.algorithms"].ALGORITHMS  # to which forks append
    return list(dict.fromkeys([*listed, *_UNLISTED, *_plugin_names()]))


def full_name(name: str) -> str:
    """What a user means who types `name`, as a run records it."""
    if assigned := _assigned(name):
        is_findable = assigned in REGISTRY.plugins().values()
        return qualified_name(assigned) if _is_taken(name) and is_findable else name
    if users := REGISTRY.users(name):
        return users if _is_taken(name) else name
    if (unguided := unguided_name(name)) and not REGISTRY.built_in(name):
        return guided_name(full_name(unguided))
    return name


def stored_name(args: Mapping[str, Any], hparams: HParams) -> str:
    """The full name of the algorithm that a stored run or model trained, whoever has its name today."""
    name = args["algorithm"]
    if not _is_taken(name):
        is_guided_peer = unguided_name(name) in catalog.PEER_ALGORITHMS  # ours have no guided forms
        return full_name(name) if is_guided_peer else name
    today = full_name(name)
    ours = vars(_find(BUILT_IN + name)).get("HPARAMS", {})
    module = (REGISTRY.users(name) or "").partition(":")[0]
    if not migrations.meant_a_users_class(args, module, bool(ours) and hparams.keys().isdisjoint(ours)):
        return name if today == name else BUILT_IN + name
    if today == name:
        raise _not_built_in(name)
    return today


def stored_algorithm_class(args: Mapping[str, Any], hparams: HParams) -> Any:
    """The class that a stored run or model trained."""
    try:
        return _find(stored_name(args, hparams))
    except UnknownNameError:
        raise _not_built_in(args["algorithm"]) from None


def _is_taken(name: str) -> bool:
    """Whether a built-in class, or the guided form of one, has this name."""
    return name in catalog.ALGORITHMS or REGISTRY.built_in(name) is not None


def _not_built_in(name: str) -> UnknownNameError:
    return UnknownNameError(
        f"this model was trained with {name}, which is not built in: "
        "pass the file that defines it as --plugins FILE, or import it first."
    )


def _find(name: str) -> Any:
    if assigned := _assigned(name):
        return assigned
    try:
        return REGISTRY.get(name, itertools.chain(catalog.ALGORITHMS, _UNLISTED, _plugin_names()))
    except UnknownNameError as unknown:
        if not (unguided := unguided_name(name)):
            raise
        try:
            algorithm = _find(unguided)
        except UnknownNameError:
            raise unknown from None
    return guided_form(algorithm)


def guided_name(name: str) -> str:
    """`ParetoNAME` for `NAME`, and `module:ParetoNAME` for `module:NAME`."""
    module, colon, plain = name.rpartition(":")
    return f"{module}{colon}Pareto{plain}"


def unguided_name(name: str) -> str | None:
    """The name of which `name` would be the guided form."""
    module, colon, plain = name.rpartition(":")
    return module + colon + plain.removeprefix("Pareto") if plain.startswith("Pareto") else None


def _assigned(name: str) -> type | None:
    """A class that a fork has put into the package, with `setattr(algorithms, name, cls)`."""
    cls = vars(sys.modules["domainbed.algorithms"]).get(name)
    if not isinstance(cls, type) or cls is REGISTRY.built_in(name):
        return None
    return None if "_GUIDED_FORM_OF" in vars(cls) and cls.__name__ == name else cls


def _plugin_names() -> Iterator[str]:
    for name, cls in REGISTRY.plugins().items():
        yield name
        if has_guided_form(cls):
            yield guided_name(name)


def attribute(name: str) -> Any:
    """`algorithms.ParetoNAME`, for a guided form that no module defines."""
    missing = f"module 'domainbed.algorithms' has no attribute {name!r}"
    if not unguided_name(name):
        raise AttributeError(missing)
    try:
        return _find(name)
    except UnknownNameError as error:
        raise AttributeError(f"{missing}: {error}") from None
