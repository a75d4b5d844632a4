"""Noise, for trying code without any data."""

from collections.abc import Sequence

import torch

from domainbed.datasets.base import MultipleDomainDataset
from domainbed.datasets.environment import ArrayEnvironment
from domainbed.datasets.locations import Root
from domainbed.hparams import HParams

_DOMAINS, _EXAMPLES = 3, 16


class Debug(MultipleDomainDataset, register=False):
    """Normal inputs of `INPUT_SHAPE` with two random classes, drawn from torch's global stream."""

    num_classes = 2
    class_names = ("0", "1")
    preprocessing = {"kind": "arrays"}
    data_fingerprint = "noise"

    def __init__(self, root: Root, test_envs: Sequence[int], hparams: HParams) -> None:
        super().__init__()
        self.input_shape = self.INPUT_SHAPE
        self.channel_names = [f"channel{channel}" for channel in range(self.input_shape[0])]
        self.datasets = [
            ArrayEnvironment(torch.randn(_EXAMPLES, *self.input_shape), torch.randint(2, (_EXAMPLES,)))
            for _ in range(_DOMAINS)
        ]


class Debug28(Debug):
    """Noise in the shape of small images."""

    INPUT_SHAPE = (3, 28, 28)


class Debug224(Debug):
    """Noise in the shape of large images."""

    INPUT_SHAPE = (3, 224, 224)
