"""DomainBed's own `train`, with only what it lacks put in. Run with its checkout on the path.

    python patched_upstream.py WORKERS [flags of train]

`--dataset Windows` reads the tensors that the benchmark saved and gets the paper's network. ResNets start
from random weights, as ours do in the benchmark, so that nothing is downloaded.
"""

import runpy
import sys
from pathlib import Path
from typing import Any

import torch
import torchvision
from torch import nn

from domainbed import datasets, networks


class Windows(datasets.MultipleDomainDataset):
    ENVIRONMENTS = ["0", "1", "2", "3"]

    def __init__(self, root: str, test_envs: list[int], hparams: dict[str, Any]) -> None:
        self.datasets = [
            torch.utils.data.TensorDataset(*pair) for pair in torch.load(Path(root, "windows.pt"))
        ]
        self.input_shape, self.num_classes = (45, 1, 125), 19


def sensor_network(input_shape: Any, hparams: Any) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in ((45, 16), (16, 32)):
        layers += [
            nn.Conv2d(inputs, outputs, (1, 9)),
            nn.BatchNorm2d(outputs),
            nn.ReLU(),
            nn.MaxPool2d((1, 2)),
        ]
    network: Any = nn.Sequential(*layers, nn.Flatten())
    network.n_outputs = 800
    return network


datasets.MultipleDomainDataset.N_WORKERS = int(sys.argv.pop(1))
if "Windows" in sys.argv:
    vars(datasets)["Windows"] = Windows
    vars(networks)["Featurizer"] = sensor_network
torchvision.models.resnet18 = lambda **_: torchvision.models.resnet.resnet18()
torchvision.models.resnet50 = lambda **_: torchvision.models.resnet.resnet50()
runpy.run_module("domainbed.scripts.train", run_name="__main__")
