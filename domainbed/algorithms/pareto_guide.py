"""The state of Pareto guidance during a run: OPTD, the current weights ω, and when to solve again."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from domainbed.algorithms.base import Metrics
from domainbed.algorithms.gradients import gradients
from domainbed.algorithms.source_access import SourceAccess
from domainbed.algorithms.steps import trainable
from domainbed.guidance import mixup, pareto
from domainbed.guidance.pool import Pool
from domainbed.hparams import HParam, HParams, choice
from domainbed.randomness import separate_streams
from domainbed.seeds import seed_hash

GUIDE_HPARAMS = {
    "optd_alpha": HParam(0.2, choice(0.1, 0.2, 0.5, 1.0, 10.0), above=0),
    "optd_size": HParam(0, at_least=0),  # 0: the training set's size, capped for large inputs
    "optd_weight": HParam(0.0, at_least=0),
    "pareto_every": HParam(100, at_least=1),
    "pareto_guide": HParam("whole", options=("whole", "batch")),
    "pareto_epsilon": HParam(1e-3, at_least=0),
    "pareto_anchor": HParam(False),
    "pareto_heads": HParam("plain", options=("plain", "weighted")),
}

_LARGE_INPUT = 3 * 96 * 96
_LARGE_INPUT_OPTD_SIZE = 1024

Predict = Callable[[Tensor], Tensor]


@contextlib.contextmanager
def _leaving_no_trace(module: nn.Module, seed: int, device: torch.device) -> Iterator[None]:
    """Passes in training mode that change neither BatchNorm statistics nor the training random stream."""
    saved = [(buffer, buffer.clone()) for buffer in module.buffers()]
    try:
        with separate_streams(seed, device):
            yield
    finally:
        with torch.no_grad():
            for buffer, value in saved:
                buffer.copy_(value)


class ParetoGuide:
    """Each step calls `begin_step`; if that asks for it, `solve`; then `weights` and `metrics`."""

    def __init__(self, sources: SourceAccess) -> None:
        self._sources = sources
        self._seed = torch.initial_seed()  # the run's seed, read without advancing its stream
        self._step = -1
        self._optd: mixup.MixupSet | None = None
        self._own_pool: Pool | None = None
        self._optd_gradient: list[Tensor] = []
        self._weights: dict[str, float] = {}
        self._log = {"optd_loss": 0.0, "pareto_guided": 0.0, "pareto_fallbacks": 0.0, "pareto_skipped": 0.0}

    def begin_step(
        self, model: nn.Module, predict: Predict, shared: nn.Module, rows: int, hparams: HParams
    ) -> bool:
        """If a solve is due, measure the OPTD gradient on `shared`, and return True.

        Call it before the step's own forward pass, whose graph would not survive the restoring of buffers.
        """
        self._step += 1
        if self._step % hparams["pareto_every"] or not (parameters := trainable(shared)):
            return False
        optd = self._current_optd(hparams)
        whole = hparams["pareto_guide"] == "whole"
        batches = optd.batches(self._pool(), max(rows, 2)) if whole else [self._random_batch(rows)]
        total, count = parameters[0].new_zeros(()), 0
        summed = [torch.zeros_like(parameter) for parameter in parameters]
        with _leaving_no_trace(model, seed_hash(self._seed, "probe", self._step), parameters[0].device):
            for batch in batches:
                loss = batch.losses(predict(batch.x)).sum()
                torch._foreach_add_(summed, gradients(loss, parameters))
                total, count = total + loss.detach(), count + len(batch.x)
        self._optd_gradient = [part / count for part in summed]
        self._log["optd_loss"] = total.item() / count
        return True

    def solve(self, objectives: Mapping[str, Sequence[Tensor]], hparams: HParams) -> None:
        """Set ω from each objective's gradient on the shared parameters."""
        products = _gram([*objectives.values(), self._optd_gradient])
        self._optd_gradient = []
        solution = pareto.solve(
            products[:-1, :-1], products[-1, :-1], self._log["optd_loss"], hparams["pareto_epsilon"]
        )
        if solution is None:
            self._log["pareto_skipped"] += 1
            return
        self._weights = dict(zip(objectives, solution.weights.tolist()))
        self._log["pareto_guided"] = float(solution.guided)
        self._log["pareto_fallbacks"] += solution.fell_back

    def weights(self, names: Sequence[str]) -> dict[str, float]:
        """ω by objective: the last solution, or equal weights while there is none for these objectives."""
        return self._weights if set(names) == set(self._weights) else dict.fromkeys(names, 1 / len(names))

    def training_loss(self, predict: Predict, rows: int, hparams: HParams) -> Tensor | None:
        """`optd_weight` times the loss on a batch of OPTD, or None if that weight is 0."""
        if not hparams["optd_weight"]:
            return None
        if self._optd is None:
            self._current_optd(hparams)
        batch = self._random_batch(rows)
        return hparams["optd_weight"] * batch.losses(predict(batch.x)).mean()

    def metrics(self, names: Sequence[str]) -> Metrics:
        return {**self._log, **{f"omega_{name}": weight for name, weight in self.weights(names).items()}}

    def _current_optd(self, hparams: HParams) -> mixup.MixupSet:
        if self._optd is None or self._own_pool is not None or self._sources.offered is None:
            pool = self._sources.pool()
            self._own_pool = pool if self._sources.offered is None else None
            size = hparams["optd_size"] or len(pool.labels)
            if not hparams["optd_size"] and pool.inputs(torch.tensor([0])).numel() >= _LARGE_INPUT:
                size = min(size, _LARGE_INPUT_OPTD_SIZE)
            self._optd = mixup.optd(pool, max(size, 2), hparams["optd_alpha"], seed_hash(self._seed, "optd"))
        return self._optd

    def _pool(self) -> Pool:
        return self._own_pool or self._sources.pool()

    def _random_batch(self, rows: int) -> mixup.MixedBatch:
        assert self._optd is not None
        random = np.random.default_rng([self._seed, self._step])
        return self._optd.batch(
            self._pool(), torch.from_numpy(random.integers(len(self._optd), size=max(rows, 2)))
        )


def _gram(vectors: Sequence[Sequence[Tensor]]) -> np.ndarray:
    """The float64 inner products of vectors that are given tensor by tensor."""
    precise = (
        torch.device("cpu") if vectors[0][0].device.type == "mps" else vectors[0][0].device
    )  # MPS has no float64
    products = torch.zeros(len(vectors), len(vectors), dtype=torch.float64, device=precise)
    for parts in zip(*vectors):
        rows = torch.stack([part.detach().flatten() for part in parts]).to(precise).double()
        products += rows @ rows.T
    return products.cpu().numpy()
