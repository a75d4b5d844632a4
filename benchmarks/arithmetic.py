"""The least time that a network's direct multiplications could take, at the machine's matrix-product rate."""

import functools
import time

import torch
from torch.utils.flop_counter import FlopCounterMode

from domainbed.networks import Featurizer


@functools.cache
def peak_flops(device: str) -> float:
    size, best = (8192 if device == "cuda" else 2048), float("inf")
    matrix = torch.randn(size, size, device=device)
    for _ in range(8):
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        best = min(best, time.perf_counter() - started)
    return 2 * size**3 / best


def limit(device: str, input_shape: tuple[int, ...], hparams: dict, trained: int, evaluated: int) -> float:
    """Seconds for `trained` examples forward and backward, and `evaluated` forward."""
    network, x = Featurizer(input_shape, hparams).to("meta"), torch.empty(2, *input_shape, device="meta")
    with FlopCounterMode(display=False) as forward:
        features = network(x)
    with FlopCounterMode(display=False) as backward:
        features.sum().backward()
    flops = (trained + evaluated) * forward.get_total_flops() + trained * backward.get_total_flops()
    return flops / len(x) / peak_flops(device)
