"""Classes in the styles of real DomainBed forks, which know nothing of this package's additions."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

from domainbed import algorithms, datasets, networks
from domainbed.lib.misc import ParamDict


class Blobs(datasets.MultipleDomainDataset):
    ENVIRONMENTS = ["near", "mid", "far"]
    CHECKPOINT_FREQ = 20

    def __init__(self, root, test_envs, hparams):
        super().__init__()
        self.input_shape, self.num_classes = (6,), 3
        y = torch.arange(60) % 3
        self.datasets = [
            TensorDataset(4 * F.one_hot(y, 6) + 0.5 * torch.randn(60, 6) + 0.1 * d, y) for d in range(3)
        ]


class BlobsAgain(vars(datasets)["Blobs"]):
    ENVIRONMENTS = ["near", "mid", "far"]


class ReplacesOptimiser(algorithms.ERM):
    def __init__(self, input_shape, num_classes, num_domains, hparams):
        super().__init__(input_shape, num_classes, num_domains, hparams)
        self.num_classes, self.device, self.update_count = num_classes, "cpu", 0
        self.optimizer = torch.optim.SGD(self.network.parameters(), lr=0.1, momentum=0.9)
        self.average = copy.deepcopy(self.network)

    def update(self, minibatches, unlabeled=None):
        self.update_count += 1
        return {**super().update(minibatches), "count": self.update_count}


class MyFish(algorithms.Fish):
    def create_clone(self, device):
        start = self.network.state_dict()
        clone = networks.WholeFish(self.input_shape, self.num_classes, self.hparams, weights=start).to(device)
        self.network_inner, self.optimizer_inner = clone, torch.optim.RMSprop(clone.parameters(), lr=0.005)
        if moments := self.optimizer_inner_state:
            self.optimizer_inner.load_state_dict(moments)

    def update(self, minibatches, unlabeled=None):
        first_inputs, _ = minibatches[0]
        self.create_clone(first_inputs.device)
        for inputs, labels in reversed(minibatches):
            self.network_inner.zero_grad()
            loss = F.cross_entropy(self.network_inner(inputs), labels)
            loss.backward()
            self.optimizer_inner.step()
        self.optimizer_inner_state = self.optimizer_inner.state_dict()
        old, new = ParamDict(self.network.state_dict()), self.network_inner.state_dict()
        self.network.reset_weights(
            self.fish(meta_weights=old, inner_weights=new, lr_meta=self.hparams["meta_lr"])
        )
        return {"loss": loss.item()}


class MyIRM(algorithms.IRM):
    def update(self, minibatches, unlabeled=None):
        late = self.update_count >= self.hparams["irm_penalty_anneal_iters"]
        weight = self.hparams["irm_lambda"] if late else self.hparams["early_weight"]
        logits = [(self.network(x), y) for x, y in minibatches]
        loss = sum(F.cross_entropy(out, y) + weight * self._irm_penalty(out, y) for out, y in logits)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.update_count += 1
        return {"loss": loss.item()}


class BareModule(nn.Module):
    def __init__(self, input_shape, num_classes, num_domains, hparams):
        super().__init__()
        self.linear = nn.Linear(input_shape[0], num_classes)
        self.optimizer = torch.optim.Adam(self.parameters(), lr=0.1)

    def update(self, minibatches, unlabeled=None):
        loss = sum(F.cross_entropy(self.linear(x), y) for x, y in minibatches)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return {"loss": loss.item()}

    def predict(self, x):
        return self.linear(x)


class ERM(algorithms.ERM):
    def update(self, minibatches, unlabeled=None):
        return {**super().update(minibatches), "is_the_forks": 1}


class ReturnsTensors(algorithms.ERM):
    def update(self, minibatches, unlabeled=None):
        losses = torch.stack([F.cross_entropy(self.predict(x), y) for x, y in minibatches])
        self.optimizer.zero_grad()
        losses.mean().backward()
        self.optimizer.step()
        return {
            "loss": losses.mean(),
            "each": losses,
            **({"large": losses.max()} if losses.max() > 1 else {}),
        }


def with_dropout(rate):
    class Dropped(algorithms.ERM):
        def predict(self, x):
            return self.classifier(F.dropout(self.featurizer(x), rate, self.training))

    return Dropped


setattr(algorithms, "Assigned", with_dropout(0.1))  # noqa: B010
