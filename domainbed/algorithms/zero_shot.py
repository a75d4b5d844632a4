"""Classifying by the classes' names alone (Radford et al., 2021)."""

from collections.abc import Sequence

from torch import Tensor, nn

from domainbed.algorithms.base import Algorithm, Metrics, Minibatches, Unlabeled
from domainbed.hparams import HParams
from domainbed.networks.featurizer import Featurizer


class ZeroShot(Algorithm):
    """The head from text of an image-text model, which the trainer installs. It learns nothing."""

    INPUTS = ("vectors", "images")
    UNTRAINED = ("featurizer", "classifier")

    def __init__(
        self, input_shape: Sequence[int], num_classes: int, num_domains: int, hparams: HParams
    ) -> None:
        super().__init__(input_shape, num_classes, num_domains, hparams)
        network = "LinearProbe" if len(input_shape) == 1 else "ResNet"
        self.featurizer = Featurizer(input_shape, hparams | {"network": network, "text_head": True})
        self.classifier = nn.Linear(self.featurizer.n_outputs, num_classes)

    def update(self, minibatches: Minibatches, unlabeled: Unlabeled = None) -> Metrics:
        return {}

    def predict(self, x: Tensor) -> Tensor:
        return self.classifier(self.featurizer(x))
