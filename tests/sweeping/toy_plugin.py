"""A dataset that trains in milliseconds, and algorithms that misbehave. Only workers import this."""

import os
import signal
import time
from pathlib import Path

import torch
from torch.utils.data import TensorDataset

from domainbed.algorithms import ERM
from domainbed.datasets import MultipleDomainDataset


class Toy(MultipleDomainDataset):
    ENVIRONMENTS = ["a", "b", "c"]
    N_STEPS = 4
    CHECKPOINT_FREQ = 3
    N_WORKERS = 0
    FAMILY = "tables"
    HPARAMS = {"mlp_width": 8, "mlp_depth": 2, "mlp_dropout": 0.1, "batch_size": 8, "lr": 0.02}

    def __init__(self, root, test_envs, hparams):
        random = torch.Generator().manual_seed(0)
        self.input_shape, self.num_classes, self.datasets = (4,), 2, []
        for shift in range(len(self.ENVIRONMENTS)):
            y = torch.arange(100) % 2
            x = torch.randn(100, 4, generator=random) + y[:, None] + 0.3 * shift
            self.datasets.append(TensorDataset(x, y))


class Slow(ERM):
    """Each step takes as many seconds as the file `pause` in the working directory says."""

    def update(self, minibatches, unlabeled=None):
        Path(f"worker-{os.getpid()}").touch()
        time.sleep(float(Path("pause").read_text() or 0))
        return super().update(minibatches, unlabeled)


class Crashing(ERM):
    def update(self, minibatches, unlabeled=None):
        raise ValueError("no such tensor")


class KilledTwice(ERM):
    def update(self, minibatches, unlabeled=None):
        if len(list(Path().glob("killed-*"))) < 2:
            Path(f"killed-{os.getpid()}").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().update(minibatches, unlabeled)


class Hanging(ERM):
    def update(self, minibatches, unlabeled=None):
        time.sleep(600)


class Diverging(ERM):
    def update(self, minibatches, unlabeled=None):
        Path(f"worker-{os.getpid()}").touch()
        return {"loss": float("nan")}
