"""Ways to fit a trained model to one new domain, such as a person. Subclass `Adaptation` to add one."""

from domainbed.adaptations.base import NO_LABEL, Adaptation, CannotAdaptError
from domainbed.adaptations.model import AdaptableModel
from domainbed.adaptations.moved_means import MovedMeans
from domainbed.adaptations.peers import SHOT, T3A, TENT, BatchNorm

__all__ = [
    "NO_LABEL",
    "SHOT",
    "T3A",
    "TENT",
    "AdaptableModel",
    "Adaptation",
    "BatchNorm",
    "CannotAdaptError",
    "MovedMeans",
]
