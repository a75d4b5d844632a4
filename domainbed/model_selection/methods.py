"""The built-in selection methods: DomainBed's (Gulrajani and Lopez-Paz, 2021), then those that read a score."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from domainbed.lib.query import Q
from domainbed.migrations import FORMER_SCORES
from domainbed.model_selection.base import (
    BUILT_IN,
    SPLIT_FLAGS,
    Accuracies,
    Record,
    SelectionMethod,
    accuracies,
    environments,
    finite,
    first_best,
    get_test_records,
    mean,
)

if TYPE_CHECKING:
    from domainbed.training.scores import Sources


def source_accuracy(record: Record) -> float | None:
    """The mean accuracy on the *out* splits of the training environments."""
    held_out = record["args"]["test_envs"]
    values = [record[f"env{env}_out_acc"] for env in environments(record, "out") if env not in held_out]
    return finite(mean(values)) if values else None


class IIDAccuracySelectionMethod(SelectionMethod):
    """The best mean accuracy on data held out from the training environments."""

    name = "training-domain validation set"
    KEY = "iid"
    SCORED_ON = SPLIT_FLAGS

    @classmethod
    def checkpoint_score(cls, record: Record) -> float | None:
        return source_accuracy(record)


class LeaveOneOutSelectionMethod(SelectionMethod):
    """The best mean accuracy on each training environment, in the run that held that one out too."""

    name = "leave-one-domain-out cross-validation"
    KEY = "leave_one_out"
    SCORED_ON = SPLIT_FLAGS

    @classmethod
    def run_acc(cls, run_records: Q) -> Accuracies | None:
        return first_best(cls._step_acc(records) for _, records in Q(run_records).group("step"))

    @classmethod
    def _step_acc(cls, records: Q) -> Accuracies | None:  # type: ignore[override]
        tested = [record for record in records if len(record["args"]["test_envs"]) == 1]
        if len(tested) != 1:
            return None
        (test_env,) = tested[0]["args"]["test_envs"]
        validated = dict.fromkeys(environments(tested[0], "in", "out"))
        validated.pop(test_env, None)
        for record in records:
            pair = record["args"]["test_envs"]
            if len(pair) == 2 and test_env in pair and (env := sum(pair) - test_env) in validated:
                validated[env] = record.get(f"env{env}_in_acc")
        values = list(validated.values())
        if not values or None in values:
            return None
        return accuracies(mean(values), tested[0])  # type: ignore[arg-type]


class OracleSelectionMethod(SelectionMethod):
    """The best accuracy on the test environment's *out* split, at the last step.
    It reads target labels, so it is not a domain generalization result.
    """

    name = "test-domain validation set (oracle)"
    KEY = "oracle"
    SCORED_ON = SPLIT_FLAGS

    @classmethod
    def run_acc(cls, run_records: Q) -> Accuracies | None:
        by_step = get_test_records(run_records).sorted(key=lambda record: record["step"])
        if not by_step:
            return None
        last = by_step[-1]
        return accuracies(last.get(f"env{last['args']['test_envs'][0]}_out_acc"), last)


class IIDAutoLRAccuracySelectionMethod(SelectionMethod):
    """For `train_autolr`: selects on the first stage's validation accuracy, and tests the second stage."""

    name = "auto lr training-domain validation set"
    KEY = "auto_lr"
    SCORED_ON = SPLIT_FLAGS

    @classmethod
    def _step_acc(cls, record: Record) -> Accuracies | None:
        return accuracies(source_accuracy(record), record, "fd_env{}_in_acc")


class RecordedScore(SelectionMethod, register=False):
    RECORD_KEY: str

    @classmethod
    def checkpoint_score(cls, record: Record) -> float | None:
        return finite(record.get(cls.RECORD_KEY, record.get(FORMER_SCORES.get(cls.RECORD_KEY, ""))))


class MixupValidationSelectionMethod(RecordedScore):
    """The best accuracy on mixes of same-class source examples (VALD; Lu, Wang, Wang and Xie)."""

    name = "mixup validation set"
    KEY = "mixup"
    RECORD_KEY = "mixup_val_acc"
    ONLY_EVALUATES = True

    @classmethod
    def measure(cls, algorithm: Any, sources: Sources) -> dict[str, float]:
        if sources.mixup is None:
            return {}
        return {"mixup_val_acc": sources.evaluate(algorithm, sources.mixup).accuracy()}


class ExtrapolatedValidationSelectionMethod(RecordedScore):
    """The best accuracy on held-out source examples, each pushed away from a partner of its class."""

    name = "extrapolated validation set"
    KEY = "extrapolated"
    RECORD_KEY = "extrapolated_val_acc"
    ONLY_EVALUATES = True
    SCORED_ON = SPLIT_FLAGS

    @classmethod
    def measure(cls, algorithm: Any, sources: Sources) -> dict[str, float]:
        if (pushed := sources.extrapolated()) is None:
            return {}
        return {"extrapolated_val_acc": sources.evaluate(algorithm, pushed).accuracy()}


class SplitScore(RecordedScore, register=False):
    @classmethod
    def checkpoint_score(cls, record: Record) -> float | None:
        """Step 0 comes last: on the hardest examples, an even guess beats a confident mistake."""
        score = super().checkpoint_score(record)
        return score - 1 if score is not None and record.get("step") == 0 else score


class AdversarialSplitSelectionMethod(SplitScore):
    """The lowest loss on the hardest fifth of the sources' *out* examples, after a step on the rest."""

    name = "adversarial split"
    KEY = "adversarial"
    RECORD_KEY = "adv_split_score"
    ONLY_EVALUATES = True
    SCORED_ON = SPLIT_FLAGS

    @classmethod
    def measure(cls, algorithm: Any, sources: Sources) -> dict[str, float]:
        return {"adv_split_score": sources.evaluate(algorithm, sources.validation).split_score(sources.seed)}


class MixupAdversarialSelectionMethod(SplitScore):
    """The best accuracy on held-out source examples, each under the hardest of three outward mixes.

    It counts mistakes, since a loss there would mostly measure how confident a model is.
    """

    name = "mixup adversarial split"
    KEY = "mixup_adversarial"
    RECORD_KEY = "hardest_mix_score"
    ONLY_EVALUATES = True

    @classmethod
    def measure(cls, algorithm: Any, sources: Sources) -> dict[str, float]:
        scores = {"hardest_mix_score": sources.hardest_mix_accuracy(algorithm)}
        if sources.mixup is not None:  # what runs compete on where some lack the other
            scores["mixup_adv_score"] = sources.evaluate(algorithm, sources.mixup).split_score(sources.seed)
        return scores


BUILT_IN.update(
    (method.KEY, method)
    for method in (
        IIDAccuracySelectionMethod,
        LeaveOneOutSelectionMethod,
        OracleSelectionMethod,
        MixupValidationSelectionMethod,
        AdversarialSplitSelectionMethod,
        MixupAdversarialSelectionMethod,
        ExtrapolatedValidationSelectionMethod,
        IIDAutoLRAccuracySelectionMethod,
    )
)
