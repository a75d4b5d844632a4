"""An adaptation in a plugin. docs/adapting.md explains it."""

import torch
from torch.nn import functional as F

from domainbed.adaptations import NO_LABEL, Adaptation
from domainbed.hparams import HParam


class SelfTraining(Adaptation):
    """Trains on the labels, and elsewhere on the model's own predictions."""

    HPARAMS = {"self_training_lr": HParam(1e-3, above=0)}

    def adapt(self, model, x, y):
        optimizer = torch.optim.SGD(model.parameters(), self.hparams["self_training_lr"])
        for inputs, labels in zip(x.split(64), y.split(64)):
            logits = model.predict(inputs)
            optimizer.zero_grad()
            F.cross_entropy(logits, labels.where(labels != NO_LABEL, logits.argmax(1))).backward()
            optimizer.step()
