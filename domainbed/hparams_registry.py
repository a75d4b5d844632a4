"""The hyperparameters of an algorithm on a dataset, gathered from the classes that declare them."""

import contextlib

from domainbed import algorithms, catalog, datasets
from domainbed.algorithms.base import REGISTRY
from domainbed.errors import DomainBedError, UnknownNameError
from domainbed.hparam_families import COMMON, FAMILIES
from domainbed.hparams import DatasetTraits, HParam, HParams, declared_on

__all__ = ["default_hparams", "random_hparams"]


def default_hparams(algorithm: str, dataset: str) -> HParams:
    return _values(algorithm, dataset, None)


def random_hparams(algorithm: str, dataset: str, seed: int) -> HParams:
    return _values(algorithm, dataset, seed)


def dataset_traits(name: str, cls: type | None) -> DatasetTraits:
    family = catalog.DATASETS[name].family if cls is None and name in catalog.DATASETS else "large_images"
    family = getattr(cls, "FAMILY", family)
    if family not in FAMILIES:
        raise DomainBedError(f"{name}.FAMILY is {family!r}, and must be one of {', '.join(FAMILIES)}.")
    inherited = DatasetTraits(name, family, COMMON | FAMILIES[family])
    return DatasetTraits(name, family, {**inherited.hparams, **(declared_on(cls, inherited) if cls else {})})


def declared_hparams(algorithm: type | None, dataset: DatasetTraits) -> dict[str, HParam]:
    declared = dict(dataset.hparams)
    if algorithm is not None:
        # A fork's own IRM declares nothing, and reads what DomainBed's registry gives that name.
        for cls in (REGISTRY.built_in(algorithm.__name__), algorithm):
            declared |= declared_on(cls, dataset) if cls else {}
    return declared


def _values(algorithm: str, dataset: str, seed: int | None) -> HParams:
    """An unknown name gets the common set, as in DomainBed."""
    algorithm_class = dataset_class = None
    with contextlib.suppress(UnknownNameError):
        algorithm_class = algorithms.get_algorithm_class(algorithm)
    with contextlib.suppress(UnknownNameError):
        dataset_class = datasets.get_dataset_class(dataset)
    declared = declared_hparams(algorithm_class, dataset_traits(dataset, dataset_class))
    return {name: hparam.value(name, seed) for name, hparam in declared.items()}
