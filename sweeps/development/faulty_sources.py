"""DSADS and USC-HAD with a fault in their first source, for guidance to steer around. Give it as --plugins."""

import torch

from domainbed.datasets import DSADS, USCHAD
from domainbed.datasets.environment import WindowEnvironment


class Faulty:
    def __init__(self, root, test_envs, hparams):
        super().__init__(root, test_envs, hparams)
        first = next(env for env in range(len(self.datasets)) if env not in test_envs)
        sound = self.datasets[first]
        self.datasets[first] = WindowEnvironment(*self.spoilt(sound.inputs, sound.labels), sound.recordings)


class Mislabelled(Faulty):
    """Every label is that of the next class."""

    def spoilt(self, windows, labels):
        return windows, (labels + 1) % self.num_classes


class Turned(Faulty):
    """Every sensor is turned by half a circle about its z axis."""

    def spoilt(self, windows, labels):
        return windows * torch.tensor([-1.0, -1.0, 1.0]).repeat(windows.shape[2] // 3), labels


class DSADSMislabelled(Mislabelled, DSADS):
    pass


class USCHADMislabelled(Mislabelled, USCHAD):
    pass


class DSADSTurned(Turned, DSADS):
    pass


class USCHADTurned(Turned, USCHAD):
    pass
