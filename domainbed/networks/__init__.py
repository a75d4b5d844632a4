"""Featurizers and heads. Tensor names are DomainBed's, so checkpoints pass between the two."""

from domainbed.networks.context import ContextNet
from domainbed.networks.dense import MLP, Classifier, Identity
from domainbed.networks.dinov2 import DinoV2
from domainbed.networks.featurizer import Featurizer, WholeFish
from domainbed.networks.mnist_cnn import MNIST_CNN
from domainbed.networks.resnet import ResNet
from domainbed.networks.sensor import SensorCNN

__all__ = [
    "MLP",
    "MNIST_CNN",
    "Classifier",
    "ContextNet",
    "DinoV2",
    "Featurizer",
    "Identity",
    "ResNet",
    "SensorCNN",
    "WholeFish",
]
