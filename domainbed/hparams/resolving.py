"""A run's hyperparameters: defaults or draws, then the preset, then the user's search and values, checked."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from domainbed import catalog
from domainbed.errors import DomainBedError, UnknownNameError, warn_once
from domainbed.hparams import HParams
from domainbed.hparams.declaring import (
    DatasetTraits,
    HParam,
    check_size,
    declared_on,
    drop_fractions,
    parse_hparams,
)
from domainbed.hparams.defaults import ADAPTER_LR, COMMON, FAMILIES, MIXING, OPTIONAL, preset_values
from domainbed.hparams.fork_registry import edited_hparams
from domainbed.hparams.search import parse_search
from domainbed.registry import REGISTRIES, plain_name
from domainbed.system.seeds import seed_hash

if TYPE_CHECKING:
    from domainbed.runs.config import TrainConfig


def dataset_traits(name: str, cls: type | None, network: type | None = None) -> DatasetTraits:
    name = plain_name(name)
    # A fork's own RotatedMNIST declares no family, and expects what DomainBed's registry gives that name.
    family = catalog.DATASETS[name].family if name in catalog.DATASETS else "large_images"
    owners = (each for each in getattr(cls, "__mro__", ()) if each.__name__ != "MultipleDomainDataset")
    family = next((vars(each)["FAMILY"] for each in owners if "FAMILY" in vars(each)), family)
    if family not in FAMILIES:
        raise DomainBedError(f"{name}.FAMILY is {family!r}, and must be one of {', '.join(FAMILIES)}.")
    traits = DatasetTraits(name, family, COMMON | FAMILIES[family])
    for declarer in filter(None, (network, cls)):
        traits = DatasetTraits(name, family, {**traits.hparams, **declared_on(declarer, traits)})
    return traits


def declared_hparams(algorithm: type | None, dataset: DatasetTraits) -> dict[str, HParam]:
    declared = dict(dataset.hparams)
    if algorithm is None:
        return declared
    name = algorithm.__name__
    # A fork's own IRM declares nothing, and reads what DomainBed's registry gives that name.
    namesake = REGISTRIES["algorithm"].built_in(name) if name in catalog.UPSTREAM_ALGORITHMS else None
    for cls in filter(None, (namesake, algorithm)):
        declared |= declared_on(cls, dataset)
    return declared | edited_hparams(
        name, dataset.name, lambda each: _upstreams(each, dataset.name), declared
    )


def _upstreams(algorithm: str, dataset: str) -> dict[str, HParam]:
    """What DomainBed's own registry declares for these names."""
    traits = dataset_traits("", None)
    if dataset in catalog.UPSTREAM_DATASETS:
        traits = dataset_traits(dataset, REGISTRIES["dataset"].built_in(dataset))
    cls = REGISTRIES["algorithm"].built_in(algorithm) if algorithm in catalog.UPSTREAM_ALGORITHMS else None
    return {**traits.hparams, **(declared_on(cls, traits) if cls else {})}


def run_declarations(
    algorithm: type | None, dataset_name: str, dataset: type | None, seed: int | None, network: Any = None
) -> dict[str, HParam]:
    """All that a run declares, with the HPARAMS of `network`, or else of the network that its classes name."""
    declared = declared_hparams(algorithm, dataset_traits(dataset_name, dataset))
    if network is None and "network" in declared:
        network = declared["network"].value("network", seed)
    if not (network and isinstance(network, str)):
        return declared
    try:
        cls = REGISTRIES["network"].get(network)
    except UnknownNameError:  # refused where networks are built, unless a fork has its own use for the key
        return declared
    return declared_hparams(algorithm, dataset_traits(dataset_name, dataset, cls))


def resolve_hparams(
    config: TrainConfig, algorithm: type, dataset: type, full_names: HParams | None = None
) -> HParams:
    """The values that the run will use. `full_names` replace those of its network and mixes."""
    traits, search = dataset_traits(config.dataset, dataset), parse_search(config.search)
    draw, point = search.locate(config.hparams_seed)
    given = point | parse_hparams(config.hparams) | (full_names or {})
    preset = {} if config.preset is None else preset_values(config.preset, traits)
    trial = 0 if config.fixed_hparams else config.trial_seed
    seed = seed_hash(draw, trial) if draw else None

    def drawn(known: dict[str, HParam]) -> HParams:
        """From the user's ranges. Draw 0 keeps the defaults, of those hyperparameters that have one."""
        return {
            name: each.draw(name, seed_hash(draw, trial), known.get(name, HParam(None)))
            for name, each in search.ranges.items()
            if draw or name not in known
        }

    chosen = preset | (drawn({}) if draw else {}) | given  # enough to know the network and the mixes
    declared = run_declarations(algorithm, config.dataset, dataset, seed, chosen.get("network"))
    declared = _mixing(declared, chosen, traits, seed) | declared
    if chosen.get("lora_rank") and declared["lr"] is FAMILIES["large_images"]["lr"]:
        declared["lr"] = ADAPTER_LR
    known = OPTIONAL | declared
    given = drawn(known) | given
    preset = {name: value for name, value in preset.items() if name in known}
    pinned = [name for name in preset if known[name].draw is not None and name not in search.names]
    if seed is not None and pinned:
        warn_once(f"--preset {config.preset} fixes {', '.join(pinned)}, which the random search would draw.")
    values = {name: hparam.value(name, seed) for name, hparam in declared.items()} | preset
    for name, value in given.items():
        # An undeclared key is kept: plugins read keys that they never declare.
        values[name] = known.get(name, HParam(None)).checked(name, value)
    # What a plugin's own tensors hold is unknown, and the default backbones learned with ImageNet's.
    if values["backbone"] and getattr(dataset, "_HAS_IMAGENET_STATISTICS", False):
        values.setdefault("backbone_statistics", "own")
        if (
            values.get("lora_rank")
            and values["backbone"].startswith("hf:")
            and not values["backbone_weights"]
        ):
            values.setdefault("text_head", True)
    for name, value in values.items():
        check_size(name, value)
    drop_fractions(values["lr_drop_at"])
    return values


def _mixing(
    declared: dict[str, HParam], chosen: HParams, dataset: DatasetTraits, seed: int | None
) -> dict[str, HParam]:
    """What a run declares through its mixes."""
    known = OPTIONAL | declared
    added: dict[str, HParam] = {}
    for key, settings in (("augment_mix", MIXING), ("optd_mix", {})):
        name = key in known and known[key].checked(key, chosen.get(key, known[key].value(key, seed)))
        if name and isinstance(name, str):
            added |= settings | declared_on(REGISTRIES["mix"].get(name, catalog.MIXES), dataset)
    return added


def names_declared_by(classes: Iterable[type], dataset: DatasetTraits) -> set[str]:
    """With those that every run on this dataset may have."""
    return {*OPTIONAL, *MIXING, *dataset.hparams}.union(
        *(vars(parent).get("HPARAMS", ()) for cls in classes for parent in cls.__mro__)
    )


@contextlib.contextmanager
def explaining_missing_hparams() -> Iterator[None]:
    """A fork's keys used to live in DomainBed's registry. Say so when its code fails to find one."""
    try:
        yield
    except KeyError as error:
        frame, line = list(traceback.walk_tb(error.__traceback__))[-1]
        hparams = frame.f_locals.get("hparams", getattr(frame.f_locals.get("self"), "hparams", None))
        key = error.args[0] if error.args else None
        if not (isinstance(hparams, dict) and isinstance(key, str)) or key in hparams:
            raise
        raise DomainBedError(
            f"{Path(frame.f_code.co_filename).name}, line {line}, looks up {key!r}, which is not set. If that is a "
            "hyperparameter, declare it in the class's HPARAMS, or give it in --hparams."
        ) from error
