"""What is measured at a checkpoint: each split's accuracy, and the selection methods' scores on the sources."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from domainbed.algorithms._utils.ensemble import to_probabilities
from domainbed.errors import DomainBedError
from domainbed.guidance import Mix, mixup
from domainbed.guidance.mixup import LINEAR
from domainbed.model_selection.base import Method, measuring_methods
from domainbed.results.metrics import Answers, Goal, decided
from domainbed.runs.config import TrainConfig
from domainbed.system.devices import to_device
from domainbed.system.randomness import separate_streams
from domainbed.system.seeds import seed_hash
from domainbed.training.batches import Batch, Feeder
from domainbed.training.evaluation import (
    Outputs,
    Snapshot,
    evaluating,
    joined,
    run_model,
    split_batches,
)
from domainbed.training.splits import Split, SplitPool, Splits

_TRAINERS_KEYS = re.compile(
    r"step|epoch|loss|lr|step_time|mem_gb|hparams|args|env\d+_(in|out|uda|all)_(acc|f1)"
)
_KEEP_BYTES = 2**26
_PUSHES, _MOST_PUSHED = 3, 512  # of each example, and examples. The same for all runs, whose scores compete


class SourcePool(SplitPool):
    """A pool that can also be read from end to end."""

    def __init__(self, splits: Sequence[Split], batch_size: int, contiguous: bool) -> None:
        super().__init__(splits)
        self.batch_size, self.contiguous = batch_size, contiguous

    def inputs(self, indices: Tensor, seed: int | None = None) -> Tensor:
        x = super().inputs(torch.as_tensor(indices, device="cpu"), seed)
        return x.contiguous() if self.contiguous else x

    def can_be_mixed(self) -> bool:
        """False if it is empty, or holds whole numbers such as token ids."""
        return len(self) > 0 and self.inputs(torch.tensor([0])).is_floating_point()

    def batches(self) -> Iterator[Batch]:
        """Every example in order, not augmented. A batch holds one domain, as ARM and MTL expect."""
        for domain in torch.arange(len(self)).split(self.domains.bincount().tolist()) if len(self) else ():
            for indices in domain.split(self.batch_size):
                x = self.inputs(indices)
                yield x, to_device(self.labels[indices], x.device)


class MixedPool:
    """Mixes of a pool's examples that keep a hard label."""

    def __init__(self, pool: SourcePool, pairs: mixup.MixupSet) -> None:
        self._pool, self._pairs = pool, pairs
        self._kept: list[Batch] = []

    def batches(self) -> Iterator[Batch]:
        """Mixing costs a sensor network nearly as much as predicting, so the first batches are kept."""
        for number, rows in enumerate(torch.arange(len(self._pairs)).split(self._pool.batch_size)):
            if number < len(self._kept):
                x, y = self._kept[number]
            else:
                mixed = self._pairs.batch(self._pool, rows)
                x, y = mixed.x, mixed.first_labels
                if number == len(self._kept) and (number + 1) * x.nbytes <= _KEEP_BYTES:
                    self._kept.append((x, y))
            yield x.clone() if self._pool.contiguous else x, y  # a plugin may change its input in place


def mixup_validation_set(pool: SourcePool, held_out: int, alpha: float, seed: int) -> MixedPool | None:
    """VALD, if the pool can be mixed."""
    if not pool.can_be_mixed():
        return None
    size = held_out or math.ceil(len(pool) / 5)  # with nothing held out, what the default holdout would be
    return MixedPool(pool, mixup.vald(pool, size, alpha, seed))


@dataclass(frozen=True)
class Sources:
    """What a selection method's `measure` is given: the source domains of a run, and nothing of its target."""

    training: SourcePool
    validation: SourcePool
    mixup: MixedPool | None
    seed: int  # the same for every run of a trial
    _poll: Callable[[], None] = lambda: None
    # Outputs by pool, shared among methods that are known to leave the model as it is.
    _known: dict[Any, Outputs] | None = field(default=None, repr=False)
    _extrapolated: dict[Mix, MixedPool | None] = field(default_factory=dict, repr=False)
    _further_pushes: list[MixedPool] = field(default_factory=list, repr=False)

    def extrapolated(self, mix: Mix = LINEAR) -> MixedPool | None:
        """The validation examples, each pushed away from a partner of its class, if they can be mixed."""
        if mix not in self._extrapolated:
            pool = self.validation
            mixed = MixedPool(pool, mixup.extrapolated(pool, self.seed, mix)) if pool.can_be_mixed() else None
            self._extrapolated[mix] = mixed
        return self._extrapolated[mix]

    def hardest_mix_accuracy(self, algorithm: nn.Module) -> float:
        """The share of validation examples that stay right under each of several pushes. NaN if none can be mixed."""
        if (first := self.extrapolated()) is None:
            return math.nan
        pool, order = self.validation, torch.Generator().manual_seed(self.seed)
        rows = torch.randperm(len(pool), generator=order)[:_MOST_PUSHED].sort().values
        if not self._further_pushes:
            pushes = (mixup.extrapolated(pool, seed_hash(self.seed, n), LINEAR) for n in range(1, _PUSHES))
            self._further_pushes.extend(MixedPool(pool, pairs.subset(rows)) for pairs in pushes)
        right = self.evaluate(algorithm, first).right()[rows]
        for pushed in self._further_pushes:
            right &= self.evaluate(algorithm, pushed).right()
        return int(right.sum()) / len(right)

    def evaluate(self, algorithm: nn.Module, examples: SourcePool | MixedPool | Iterable[Batch]) -> Outputs:
        """The algorithm's outputs on a pool, or on any batches `(x, y)`."""
        if not isinstance(examples, SourcePool | MixedPool):
            return run_model(algorithm, examples, True, self._poll)
        known = {} if self._known is None else self._known
        if examples not in known:
            known[examples] = run_model(algorithm, examples.batches(), True, self._poll)
        return known[examples]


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
        """Leaves the algorithm and the training random streams as they were."""
        figures: dict[str, float] = {}
        validation: list[Outputs] = []
        tests: dict[int, dict[str, Outputs]] = {}
        snapshot = Snapshot(algorithm)
        with evaluating(algorithm):
            for split, outputs in self._outputs(algorithm, snapshot, self._feeder, step, poll):
                figures[f"{self._name(split)}_acc"] = outputs.accuracy()
                if split.is_test:
                    figures[f"{self._name(split)}_f1"] = outputs.macro_f1()
                    tests.setdefault(split.env, {})[split.name] = outputs
                elif split.name == "out":
                    validation.append(outputs)
            if self._config.val_metric and validation:
                figures |= _metric_figure(self._config.val_metric, joined(validation))
            if self._scores is not None:
                figures |= self._scores.measure(
                    algorithm, snapshot, joined(validation) if validation else None, poll
                )

        confusion = {}
        for env, parts in tests.items():
            whole = joined(list(parts.values()))
            figures |= {f"env{env}_all_acc": whole.accuracy(), f"env{env}_all_f1": whole.macro_f1()}
            confusion[str(env)] = {"in": _confusion(parts["in"]), "all": _confusion(whole)}
        return Measurement(figures, _mean_loss(validation), confusion)

    def validation_loss(self, algorithm: nn.Module, step: int, poll: Callable[[], None]) -> float | None:
        feeder = replace(self._feeder, splits=self._splits.validation)
        with evaluating(algorithm):
            return _mean_loss(
                [outputs for _, outputs in self._outputs(algorithm, Snapshot(algorithm), feeder, step, poll)]
            )

    def _outputs(
        self, algorithm: nn.Module, snapshot: Snapshot, feeder: Feeder, step: int, poll: Callable[[], None]
    ) -> Iterator[tuple[Split, Outputs]]:
        seed = seed_hash(self._config.seed, "evaluation", step)
        for batches, split in zip(
            split_batches(feeder, self._batch_size, self._config.trial_seed, seed), feeder.splits
        ):
            scored = self._scores is not None and split.name == "out" and not split.is_test
            # A stream per split, so that a model that predicts at random lets no target reach a source.
            with (
                separate_streams(seed_hash(seed, split.env, split.name), split.device),
                snapshot.restored_afterwards(),
            ):
                outputs = run_model(algorithm, batches, scored, poll)
            yield split, outputs

    def _name(self, split: Split) -> str:
        # DomainBed numbers *uda* splits among themselves.
        number = (
            [s.env for s in self._splits.unlabeled].index(split.env) if split.name == "uda" else split.env
        )
        return f"env{number}_{split.name}"


def _metric_figure(metric: str, outputs: Outputs) -> dict[str, float]:
    """Under the decision that is best for these examples. Where it is not defined, it is left out."""
    probabilities, labels = (
        to_probabilities(outputs.logits.float()).cpu().numpy(),
        outputs.labels.cpu().numpy(),
    )
    if not np.isfinite(probabilities).all():
        return {}
    answers = Answers(probabilities, labels, np.ones(len(labels)))
    goal = Goal(metric, np.bincount(labels, minlength=probabilities.shape[1]))
    score = goal.score(answers, decided(probabilities, goal.decision(answers)))
    return {} if math.isnan(score) else {"val_metric": score}


def _mean_loss(parts: Sequence[Outputs]) -> float | None:
    losses = [F.cross_entropy(part.logits, part.labels).item() for part in parts if part.logits.shape[1] > 1]
    return sum(losses) / len(losses) if losses else None


def _confusion(outputs: Outputs) -> list[list[int]]:
    classes = max(2, outputs.logits.shape[1])
    cells, counts = (outputs.labels * classes + outputs.predictions()).cpu().unique(return_counts=True)
    return [[*divmod(cell, classes), count] for cell, count in zip(cells.tolist(), counts.tolist())]


class SelectionScores:
    def __init__(self, splits: Splits, config: TrainConfig, batch_size: int, contiguous: bool) -> None:
        self._methods = measuring_methods()
        self._device = splits.all[0].device
        self._shared = _sources(splits, config, batch_size, contiguous)
        # Made anew for each call, so that nothing that a method does to them lasts.
        self._fresh = lambda: _sources(splits, config, batch_size, contiguous=True)

    def measure(
        self, algorithm: nn.Module, snapshot: Snapshot, validation: Outputs | None, poll: Callable[[], None]
    ) -> dict[str, float]:
        """`validation` holds the outputs on the sources' *out* splits, which were evaluated already."""
        known: dict[Any, Outputs] = {} if validation is None else {self._shared.validation: validation}
        scores: dict[str, float] = {}
        measured_by: dict[str, Method] = {}
        for method in self._methods:
            shares = getattr(method, "ONLY_EVALUATES", False)
            with (
                separate_streams(self._shared.seed, self._device),
                snapshot.restored_afterwards(only_predicting=shares),
            ):
                sources = replace(self._shared, _known=known) if shares else self._fresh()
                figures = _figures(method, algorithm, replace(sources, _poll=poll))
            for key, value in figures.items():
                first = measured_by.setdefault(key, method)
                is_repeat = getattr(first, "ONLY_EVALUATES", False) and issubclass(method, first)
                if scores.setdefault(key, value) != value and not is_repeat:
                    raise DomainBedError(
                        f"{first.__name__} and {method.__name__} both measure {key!r}: give each its own key."
                    )
        return scores


def _sources(splits: Splits, config: TrainConfig, batch_size: int, contiguous: bool) -> Sources:
    training = SourcePool(splits.training, batch_size, contiguous)
    validation = SourcePool(splits.validation, batch_size, contiguous)
    seed = seed_hash(config.trial_seed, "vald")
    mixed = training if config.vald_source == "in" else validation
    vald = mixup_validation_set(mixed, len(validation), config.vald_alpha, seed)
    return Sources(training, validation, vald, seed)


def _figures(method: Method, algorithm: nn.Module, sources: Sources) -> dict[str, float]:
    """A figure that is None or not finite is left out of the record."""
    where = f"{method.__name__}.measure"
    try:
        returned = method.measure(algorithm, sources)
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next:  # raised inside it
            raise
        raise DomainBedError(
            f"{where} must be a classmethod that takes (algorithm, sources): {error}."
        ) from None
    if not isinstance(returned, Mapping):
        raise DomainBedError(f"{where} must return a dict of numbers, not a {type(returned).__name__}.")
    figures = {}
    for key, value in returned.items():
        if not isinstance(key, str) or _TRAINERS_KEYS.fullmatch(key):
            raise DomainBedError(f"{where} cannot record a figure as {key!r}: choose another name.")
        try:
            figures[key] = math.nan if value is None else float(value)
        except (TypeError, ValueError, RuntimeError):
            raise DomainBedError(
                f"{where} must return one number under {key!r}, and returned a {type(value).__name__}."
            ) from None
    return {key: value for key, value in figures.items() if math.isfinite(value)}
