"""Environments that serve a whole batch at once, which is how the trainer reads them."""

import random
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from domainbed.system.devices import to_device


class Environment(Dataset[tuple[Tensor, Any]]):
    """One domain. A batch is `finish(load(indices, seed).to(device), seed)`.

    Both halves are pure functions of their arguments, and use no global random stream, so a run resumes
    exactly. With `seed` None the batch is not augmented.
    """

    labels: Tensor  # int64, on the CPU
    recordings: Tensor | None = None  # for windows: the number of the recording that each was cut from
    weights: Tensor | None = None  # how much each example counts in training
    augments = False  # whether a seed changes the batch
    quick = True  # whether `load` is too cheap to be worth worker processes

    def load(self, indices: Tensor, seed: int | None) -> Tensor:
        """The host's half of the work, which may run in a worker process. `indices` is on the CPU."""
        raise NotImplementedError

    def finish(self, batch: Tensor, seed: int | None) -> Tensor:
        """The device's half: from what `load` returned to float32 inputs."""
        return batch

    def keep_on(self, device: torch.device, budget: int) -> int:
        """Move the data to an accelerator if it fits in `budget` bytes, and return the bytes taken.

        From then on the environment is `quick`, and `load` returns the same values, on that device.
        """
        return 0

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Any]:
        label = self.labels[index]  # raises the IndexError that ends iteration
        seed = random.getrandbits(31) if self.augments else None
        return self.finish(self.load(torch.tensor([int(index) % len(self)]), seed), seed)[0], label


class ArrayEnvironment(Environment):
    """Inputs held in one tensor, which may be memory-mapped."""

    def __init__(self, inputs: Tensor, labels: Tensor, recordings: Tensor | None = None) -> None:
        self.inputs = inputs
        self.labels = labels
        self.recordings = recordings

    def load(self, indices: Tensor, seed: int | None) -> Tensor:
        return self.inputs.index_select(0, to_device(indices, self.inputs.device))

    def keep_on(self, device: torch.device, budget: int) -> int:
        if self.inputs.nbytes > budget:
            return 0
        self.inputs = self.inputs.to(device)
        return self.inputs.nbytes


class ViewEnvironment(ArrayEnvironment):
    """Features, with those of augmented copies of each image. A training batch draws among an example's own.

    `augments` stays false, so that evaluation reads the plain features.
    """

    def __init__(self, plain: ArrayEnvironment, views: Tensor) -> None:
        super().__init__(plain.inputs, plain.labels, plain.recordings)
        self._views = views  # (example, view, feature), which stay on the host

    def load(self, indices: Tensor, seed: int | None) -> Tensor:
        plain = super().load(indices, seed)
        if seed is None:
            return plain
        # -1 stands for the image as it is.
        drawn = torch.from_numpy(np.random.default_rng(seed).integers(-1, self._views.shape[1], len(indices)))
        views, is_plain = (to_device(each, plain.device) for each in (self._views[indices, drawn], drawn < 0))
        return torch.where(is_plain[:, None], plain, views)


class WindowEnvironment(ArrayEnvironment):
    """Windows held as (example, time, channel) and served, without a copy, as (example, channel, 1, time)."""

    def finish(self, batch: Tensor, seed: int | None) -> Tensor:
        return batch.unsqueeze(1).permute(0, 3, 1, 2)
