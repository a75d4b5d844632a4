"""A plugin algorithm. Use it with `--plugins examples/flooding.py --algorithm Flooding`."""

import torch
import torch.nn.functional as F

from domainbed.algorithms import ERM
from domainbed.hparams import HParam, log_uniform


class Flooding(ERM):
    """ERM that keeps its loss from sinking below a level (Ishida et al., 2020)."""

    HPARAMS = {"flood_level": HParam(0.05, log_uniform(-3, -1), at_least=0)}

    def update(self, minibatches, unlabeled=None):
        x = torch.cat([x for x, _ in minibatches])
        y = torch.cat([y for _, y in minibatches])
        loss = F.cross_entropy(self.predict(x), y)
        level = self.hparams["flood_level"]

        self.optimizer.zero_grad()
        ((loss - level).abs() + level).backward()
        self.optimizer.step()
        return {"loss": loss.item()}
