"""Accuracy and class weights, for training loops that people write themselves."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from domainbed.datasets.environment import Environment


def make_weights_for_balanced_classes(dataset: Any) -> Tensor:
    """One weight per example, such that the classes present share a total of 1 equally."""
    if isinstance(dataset, Environment):
        labels = dataset.labels
    else:
        labels = torch.tensor([int(dataset[index][1]) for index in range(len(dataset))], dtype=torch.long)
    _, classes, counts = labels.unique(return_inverse=True, return_counts=True)
    return 1 / (counts[classes] * len(counts))


def accuracy(
    network: Any, loader: Iterable[Any], weights: Tensor | None, device: str | torch.device
) -> float:
    """The share of examples that `network.predict` gets right, with `weights` in the loader's order.

    One logit is read as the evidence for class 1. The network is left in training mode.
    """
    hits = []
    network.eval()
    with torch.no_grad():
        for x, y in loader:
            logits = network.predict(x.to(device))
            predicted = logits[:, 0] > 0 if logits.shape[1] == 1 else logits.argmax(1)
            hits.append(predicted == y.to(device).reshape(-1))
    network.train()
    right = torch.cat(hits).cpu().double()
    if weights is None:
        return right.mean().item()
    shares = torch.as_tensor(weights)[: len(right)].cpu().double()
    return (right @ shares / shares.sum()).item()
