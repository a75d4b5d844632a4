"""What is measured at a checkpoint."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from domainbed.randomness import separate_streams
from domainbed.seeds import seed_hash
from domainbed.training.batches import Feeder
from domainbed.training.config import TrainConfig
from domainbed.training.evaluation import Outputs, evaluating, run_model, split_batches
from domainbed.training.scores import SelectionScores
from domainbed.training.splits import Split, Splits


@dataclass(frozen=True)
class Measurement:
    figures: dict[str, float]  # as they go into the record
    validation_loss: float | None  # the mean over sources of the loss on *out*
    confusion: dict[str, Any]  # by test environment, on *in* and on all of it: [true, predicted, count]


class Measurer:
    def __init__(
        self, splits: Splits, config: TrainConfig, batch_size: int, workers: int, contiguous: bool
    ) -> None:
        self._config, self._splits, self._batch_size = config, splits, batch_size
        read = [split for split in splits.all if config.eval == "full" or split.is_test or split.name != "in"]
        self._feeder = Feeder(read, workers, contiguous)
        self._scores = None
        if config.selection_scores == "on":
            self._scores = SelectionScores(splits, config, batch_size, contiguous)

    def measure(self, algorithm: nn.Module, step: int, poll: Callable[[], None]) -> Measurement:
        """Leaves the training random streams as they were."""
        seed, device = seed_hash(self._config.seed, "evaluation", step), self._splits.all[0].device
        figures: dict[str, float] = {}
        validation: list[Outputs] = []
        tests: dict[int, dict[str, Outputs]] = {}
        all_batches = split_batches(self._feeder, self._batch_size, self._config.trial_seed, seed)
        with evaluating(algorithm):
            for batches, split in zip(all_batches, self._feeder.splits):
                validates = split.name == "out" and not split.is_test
                # A stream per split, so that a model that predicts at random lets no target reach a source.
                with separate_streams(seed_hash(seed, split.env, split.name), device):
                    outputs = run_model(algorithm, batches, validates and self._scores is not None, poll)
                figures[self._key(split)] = outputs.accuracy()
                if validates:
                    validation.append(outputs)
                elif split.is_test:
                    tests.setdefault(split.env, {})[split.name] = outputs
            if self._scores is not None:
                with separate_streams(seed, device):
                    figures |= self._scores.measure(algorithm, validation, poll)

        confusion = {}
        for env, parts in tests.items():
            whole = Outputs(
                *(torch.cat([getattr(p, name) for p in parts.values()]) for name in ("logits", "labels"))
            )
            figures[f"env{env}_all_acc"] = whole.accuracy()
            confusion[str(env)] = {"in": _confusion(parts["in"]), "all": _confusion(whole)}
        losses = [
            F.cross_entropy(part.logits, part.labels).item()
            for part in validation
            if part.logits.shape[1] > 1
        ]
        return Measurement(figures, sum(losses) / len(losses) if losses else None, confusion)

    def _key(self, split: Split) -> str:
        # DomainBed numbers *uda* splits among themselves.
        number = (
            [s.env for s in self._splits.unlabeled].index(split.env) if split.name == "uda" else split.env
        )
        return f"env{number}_{split.name}_acc"


def _confusion(outputs: Outputs) -> list[list[int]]:
    classes = max(2, outputs.logits.shape[1])
    cells, counts = (outputs.labels * classes + outputs.predictions()).cpu().unique(return_counts=True)
    return [[*divmod(cell, classes), count] for cell, count in zip(cells.tolist(), counts.tolist())]
