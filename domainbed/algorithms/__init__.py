"""The algorithms. Subclassing `Algorithm`, or any class here, adds one."""

from domainbed import catalog as _catalog
from domainbed.algorithms.base import REGISTRY as _REGISTRY
from domainbed.algorithms.base import Algorithm
from domainbed.algorithms.erm import ERM

__all__ = ["ALGORITHMS", "ERM", "Algorithm", "get_algorithm_class"]

ALGORITHMS = list(_catalog.ALGORITHMS)


def get_algorithm_class(algorithm_name: str) -> type[Algorithm]:
    """The class called `algorithm_name` or `module:Class`. One set as an attribute of this module wins."""
    found = globals().get(algorithm_name)
    return found if isinstance(found, type) else _REGISTRY.get(algorithm_name, ALGORITHMS)
