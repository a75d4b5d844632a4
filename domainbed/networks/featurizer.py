"""Choosing a network for an input shape."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from domainbed.errors import DomainBedError
from domainbed.hparams import HParams
from domainbed.networks.backbones import pretrained_weights_skipped
from domainbed.networks.dense import DEFAULT_MLP_WIDTH, MLP, Classifier
from domainbed.networks.dinov2 import DinoV2
from domainbed.networks.mnist_cnn import MNIST_CNN
from domainbed.networks.resnet import ResNet
from domainbed.networks.sensor import SensorCNN, is_sensor_shape
from domainbed.networks.wide_resnet import Wide_ResNet


def Featurizer(input_shape: Sequence[int], hparams: HParams) -> Any:
    """A module from a batch of `input_shape` to its `n_outputs` features, ending in its `activation`."""
    if len(input_shape) == 1:
        width = hparams.get("mlp_width", DEFAULT_MLP_WIDTH)
        return MLP(input_shape[0], width, hparams, standardize=bool(hparams.get("standardize")))
    if is_sensor_shape(input_shape):
        return SensorCNN(input_shape, hparams)
    if len(input_shape) != 3:
        raise DomainBedError(
            f"no built-in network takes inputs of shape {tuple(input_shape)}: give each example as "
            "(features,), (channels, time) or (channels, height, width)."
        )
    return _image_featurizer(input_shape, hparams)


def _image_featurizer(input_shape: Sequence[int], hparams: HParams) -> nn.Module:
    # Photographs that were shrunk to 28 or 32 pixels keep their pretrained network.
    if not any(hparams.get(name) for name in ("backbone", "backbone_weights", "image_size")):
        if tuple(input_shape[1:]) == (28, 28):
            return MNIST_CNN(input_shape)
        if tuple(input_shape[1:]) == (32, 32):
            return Wide_ResNet(input_shape, 16, 2, 0.0)
    if hparams.get("vit") and hparams.get("dinov2"):
        return DinoV2(input_shape, hparams)
    if hparams.get("vit") and not hparams.get("backbone"):
        raise DomainBedError(
            'hyperparameter vit needs a model: add "dinov2": true, or name one, as in '
            '"backbone": "vit_base_patch16_224".'
        )
    return ResNet(input_shape, hparams)


class WholeFish(nn.Module):
    """A featurizer and a classifier as one module, whose whole state Fish replaces."""

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        hparams: HParams,
        weights: Mapping[str, Tensor] | None = None,
    ) -> None:
        super().__init__()
        # Forks build one of these at every step, so it must not read pretrained weights only to replace them.
        with pretrained_weights_skipped(weights is not None):
            featurizer = Featurizer(input_shape, hparams)
        classifier = Classifier(featurizer.n_outputs, num_classes, hparams.get("nonlinear_classifier", False))
        self.net = nn.Sequential(featurizer, classifier)
        if weights is not None:
            self.reset_weights(weights)

    def reset_weights(self, weights: Mapping[str, Tensor]) -> None:
        self.load_state_dict(weights)

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x)
