"""Two datasets in a plugin file.

domainbed train --plugins examples/my_dataset.py --dataset RotatedMoons --test_envs 3
"""

import math
from pathlib import Path

import torch
from torch.utils.data import TensorDataset

from domainbed.datasets import MultipleDomainDataset, MultipleEnvironmentImageFolder
from domainbed.hparams import HParam


class RotatedMoons(MultipleDomainDataset):
    """Simulated: two half circles, turned further in each domain."""

    ENVIRONMENTS = ["0", "10", "20", "30"]
    FAMILY = "tables"
    HPARAMS = {"moon_noise": HParam(0.1, at_least=0)}
    N_STEPS = 201
    CHECKPOINT_FREQ = 50
    SIMULATED = True

    def __init__(self, root, test_envs, hparams):
        super().__init__()
        self.input_shape = (2,)
        self.num_classes = 2
        self.class_names = ["upper", "lower"]
        generator = torch.Generator().manual_seed(0)  # the same data in every run
        self.datasets = [moons(int(name), hparams["moon_noise"], generator) for name in self.ENVIRONMENTS]


class Birds(MultipleEnvironmentImageFolder):
    """Images in DATA_DIR/birds/ENVIRONMENT/CLASS/."""

    ENVIRONMENTS = ["drawing", "photo", "toy"]  # the folders, in sorted order

    def __init__(self, root, test_envs, hparams):
        super().__init__(Path(root, "birds"), test_envs, hparams["data_augmentation"], hparams)


def moons(degrees, noise, generator, count=400):
    labels = torch.arange(count) % 2
    arc = torch.polar(torch.ones(count), math.pi * torch.rand(count, generator=generator))
    points = (arc - (0.5 + 0.25j)) * (1 - 2 * labels) * 1j ** (degrees / 90)
    inputs = torch.view_as_real(points) + noise * torch.randn(count, 2, generator=generator)
    return TensorDataset(inputs, labels)
