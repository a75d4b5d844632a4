"""Featurizers and heads. Tensor names are DomainBed's, so checkpoints pass between the two.

`featurizer` chooses and builds a `Network` (`base`). They lie by the input that they take:

- vectors: `dense`;
- windows: `sensor`, which runs as C code through `sensor_kernels`, `windows` and `spectral`;
- images: `small_images`, and `pretrained`, whose models come from `backbones` and `hugging_face`, and may take
  `adapters` and a head from `class_texts`.
"""

from domainbed.networks.base import Network, Standardize
from domainbed.networks.context import ContextNet
from domainbed.networks.dense import MLP, Classifier, Identity, LinearProbe, ResidualMLP
from domainbed.networks.featurizer import NETWORKS, Featurizer, WholeFish, get_network_class
from domainbed.networks.pretrained import DinoV2, ResNet
from domainbed.networks.sensor import SensorCNN
from domainbed.networks.small_images import MNIST_CNN, Wide_ResNet
from domainbed.networks.spectral import LogSpectrum, SpectrogramCNN
from domainbed.networks.windows import ConvLSTM, PooledCNN, ResNet1D, SensorTransformer

__all__ = [
    "MLP",
    "MNIST_CNN",
    "NETWORKS",
    "Classifier",
    "ContextNet",
    "ConvLSTM",
    "DinoV2",
    "Featurizer",
    "Identity",
    "LinearProbe",
    "LogSpectrum",
    "Network",
    "PooledCNN",
    "ResNet",
    "ResNet1D",
    "ResidualMLP",
    "SensorCNN",
    "SensorTransformer",
    "SpectrogramCNN",
    "Standardize",
    "WholeFish",
    "Wide_ResNet",
    "get_network_class",
]
