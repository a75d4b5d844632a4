"""The state of Pareto guidance during a run: OPTD (its mixed examples), the weights ω, and when to solve again."""

import contextlib
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from domainbed import catalog
from domainbed.algorithms._utils.steps import gradients, trainable
from domainbed.algorithms.base import Metrics, Minibatches
from domainbed.guidance import mixup, pareto
from domainbed.guidance.mixup import named_mix
from domainbed.guidance.pool import Pool, SourceAccess
from domainbed.hparams import HParam, HParams, choice
from domainbed.hparams.defaults import PAPERS_OPTD
from domainbed.networks.base import is_sensor_shape
from domainbed.system.devices import to_device
from domainbed.system.randomness import separate_streams
from domainbed.system.seeds import seed_hash

OPTD_HPARAMS = {
    "optd_alpha": HParam(1.0, choice(0.1, 0.2, 0.5, 1.0, 10.0), above=0),
    "optd_size": HParam(1024, at_least=0),  # 0: the training set's size, capped for large inputs
    "optd_mix": lambda dataset: HParam("Moments" if dataset.family == "sensors" else "Linear"),
    # Within a class, λ is multiplied by 1 plus this.
    "optd_away": lambda dataset: HParam(0.5 if dataset.family == "sensors" else 0.0, at_least=0),
    # The best strength differs by dataset, so the search tries none too.
    "optd_shift": lambda dataset: (
        HParam(1.0, choice(0.0, 1.0, 2.0), at_least=0) if dataset.family == "sensors" else None
    ),
}

_LARGE_INPUT = 3 * 96 * 96
_LARGE_INPUT_OPTD_SIZE = 1024


def new_optd(pool: Pool, hparams: HParams, seed: int) -> mixup.MixupSet:
    example = pool.inputs(torch.tensor([0]))[0]
    size = hparams["optd_size"] or len(pool.labels)
    if not hparams["optd_size"] and example.numel() >= _LARGE_INPUT:
        size = min(size, _LARGE_INPUT_OPTD_SIZE)
    name, away, shift = (hparams.get(key, papers) for key, papers in PAPERS_OPTD.items())
    if example.dim() == 1 and name in catalog.MIXES and name != "Linear":
        name = "Linear"  # a default that was meant for windows; a user's own choice has been refused
    shift = shift if is_sensor_shape(example.shape) else 0.0
    return mixup.optd(pool, max(size, 2), hparams["optd_alpha"], seed, named_mix(name, hparams), away, shift)


GUIDE_HPARAMS = {
    **OPTD_HPARAMS,
    "optd_weight": HParam(1.0, at_least=0),
    # The batch that `optd_weight` trains on, as a share of the step's.
    "optd_batch": lambda dataset: HParam(0.75 if dataset.family == "sensors" else 0.25, above=0),
    "optd_refresh": HParam(True),  # draw OPTD anew at each solve
    "pareto_batches": HParam(1, at_least=1),  # each gradient is the mean over this many
    "pareto_smoothing": HParam(0.9, at_least=0, below=1),  # the share of the last ω that a solve keeps
    "pareto_floor": HParam(0.0, at_least=0, at_most=1),  # the share of ω that always goes to classification
    "pareto_every": HParam(100, at_least=1),  # the paper's B
    "pareto_guide": HParam("whole", options=("whole", "batch", "none")),
    "pareto_epsilon": HParam(1e-3, at_least=0),  # ParetoDA's value
    # As in ParetoDA, step along m·Σ ω_j g_j plus the classification gradient, for m losses.
    "pareto_anchor": HParam(False),
    # "weighted" applies ω to the whole model, as the paper's Algorithm 1 reads.
    "pareto_heads": HParam("plain", options=("plain", "weighted")),
}

Gradients = Mapping[str, Sequence[Tensor]]
# Given minibatches, the featurizer's gradients of the classification objectives, and of the others.
ObjectiveGradients = Callable[[Minibatches], tuple[Gradients, Gradients]]


@contextlib.contextmanager
def _leaving_no_trace(module: nn.Module, seed: int, device: torch.device) -> Iterator[None]:
    """Passes in training mode that change neither BatchNorm statistics nor the training random stream."""
    saved = [(buffer, buffer.clone()) for buffer in module.buffers()]
    assigned = [(layer, dict(layer._buffers)) for layer in module.modules()]  # a penalty may assign new ones
    try:
        with separate_streams(seed, device):
            yield
    finally:
        for layer, buffers in assigned:
            layer._buffers.update(buffers)
        with torch.no_grad():
            for buffer, value in saved:
                buffer.copy_(value)


class ParetoGuide:
    """Guides a `model` that has `featurizer`, `predict` and `hparams`. Each update begins with `advance`."""

    _restarted = False

    def __init__(self, sources: SourceAccess) -> None:
        self._sources = sources
        self._seed = torch.initial_seed()  # the run's seed, read without advancing its stream
        self._step = -1
        self._optd: mixup.KeptMixupSet | None = None
        self._own_pool: Pool | None = None
        self._weights: dict[str, float] = {}
        self._log = {"optd_loss": 0.0, "pareto_guided": 0.0, "pareto_fallbacks": 0.0, "pareto_skipped": 0.0}

    def advance(self, model: Any, minibatches: Minibatches, objective_gradients: ObjectiveGradients) -> None:
        """Solve for ω if that is due. No graph of the model survives this, as its buffers are restored."""
        self._step += 1
        hparams = model.hparams
        if self._step % hparams["pareto_every"] and not self._restarted:
            return
        self._restarted = False
        self._refresh_optd(hparams)
        if hparams["pareto_guide"] == "none" or not trainable(model.featurizer):
            return
        with _leaving_no_trace(model, seed_hash(self._seed, "probe", self._step), minibatches[0][0].device):
            guide = self._optd_gradient(model, minibatches)
            classification, others = objective_gradients(minibatches)
            summed = {**classification, **others}
            for _ in range(hparams["pareto_batches"] - 1):
                more = ChainMap(*map(dict, objective_gradients(self._draw_like(minibatches))))
                summed = {
                    name: torch._foreach_add(list(old), list(more[name])) for name, old in summed.items()
                }
        products = _gram([*summed.values(), guide])
        # With summed gradients C is k² and a is k times too large; the program allows one common factor.
        gram, alignment = products[:-1, :-1] / hparams["pareto_batches"], products[-1, :-1]
        solution = pareto.solve(gram, alignment, self._log["optd_loss"], hparams["pareto_epsilon"])
        if solution is None:
            self._log["pareto_skipped"] += 1
            return
        self._log["pareto_guided"] = float(solution.guided)
        self._log["pareto_fallbacks"] += solution.fell_back
        floor, smoothing, before = (
            hparams["pareto_floor"],
            hparams["pareto_smoothing"],
            self.weights(list(summed)),
        )
        self._weights = {}
        for name, solved in zip(summed, solution.weights.tolist()):
            floored = (1 - floor) * solved + floor * (name in classification) / len(classification)
            self._weights[name] = smoothing * before[name] + (1 - smoothing) * floored

    def restart(self) -> None:
        """A penalty's weight has jumped, so ω answers a problem that is gone. Begin again, and solve next step."""
        self._weights, self._restarted = {}, True

    def weights(self, names: Sequence[str]) -> dict[str, float]:
        """ω by objective: the last solution, or equal weights while there is none for these objectives."""
        return self._weights if set(names) == set(self._weights) else dict.fromkeys(names, 1 / len(names))

    def training_loss(self, model: Any, minibatches: Minibatches) -> Tensor | None:
        """`optd_weight` times the loss on a batch of OPTD, or None if that weight is 0."""
        if not model.hparams["optd_weight"]:
            return None
        batch = self._optd_batch(max(2, round(model.hparams["optd_batch"] * _rows(minibatches))))
        return model.hparams["optd_weight"] * batch.losses(model.predict(batch.x)).mean()

    def metrics(self, names: Sequence[str]) -> Metrics:
        return {**self._log, **{f"omega_{name}": weight for name, weight in self.weights(names).items()}}

    def _optd_gradient(self, model: Any, minibatches: Minibatches) -> list[Tensor]:
        assert self._optd is not None
        rows, whole = _rows(minibatches), model.hparams["pareto_guide"] == "whole"
        parameters = trainable(model.featurizer)
        total, count = parameters[0].new_zeros(()), 0
        summed = [torch.zeros_like(parameter) for parameter in parameters]
        for batch in self._optd.batches(self._pool(), rows) if whole else [self._optd_batch(rows)]:
            loss = batch.losses(model.predict(batch.x)).sum()
            torch._foreach_add_(summed, list(gradients(loss, parameters)))
            total, count = total + loss.detach(), count + len(batch.x)
        self._log["optd_loss"] = total.item() / count
        return [part / count for part in summed]

    def _refresh_optd(self, hparams: HParams) -> None:
        offered = self._sources.offered is not None
        if self._optd is not None and offered and self._own_pool is None and not hparams["optd_refresh"]:
            return
        pool = self._sources.pool()
        self._own_pool = None if offered else pool
        self._optd = mixup.KeptMixupSet(new_optd(pool, hparams, seed_hash(self._seed, "optd", self._step)))

    def _pool(self) -> Pool:
        return self._own_pool or self._sources.pool()

    def _optd_batch(self, rows: int) -> mixup.MixedBatch:
        assert self._optd is not None
        random = np.random.default_rng([self._seed, self._step])
        return self._optd.batch(self._pool(), torch.from_numpy(random.integers(len(self._optd), size=rows)))

    def _draw_like(self, minibatches: Minibatches) -> Minibatches:
        pool, drawn = self._pool(), []
        for domain, (x, y) in enumerate(minibatches):
            members = (pool.domains == domain).nonzero().flatten()
            indices = members[torch.randint(len(members), (len(y),))]
            inputs = pool.inputs(indices, seed=int(torch.randint(2**31, ())))
            drawn.append((inputs, to_device(pool.labels[indices], x.device)))
        return drawn


def _rows(minibatches: Minibatches) -> int:
    """The size of a step's joined batch, and at least the two rows that BatchNorm needs."""
    return max(2, sum(len(y) for _, y in minibatches))


def _gram(vectors: Sequence[Sequence[Tensor]]) -> np.ndarray:
    """The float64 inner products of vectors that are given tensor by tensor."""
    device = vectors[0][0].device
    if device.type == "mps":  # which has no float64
        device = torch.device("cpu")
    products = torch.zeros(len(vectors), len(vectors), dtype=torch.float64, device=device)
    for parts in zip(*vectors):
        rows = torch.stack([part.detach().flatten() for part in parts]).to(device).double()
        products += rows @ rows.T
    return products.cpu().numpy()
