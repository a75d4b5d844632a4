"""Rules that read a score which the trainer computed on source data."""

from domainbed.model_selection.base import Record, SelectionMethod, finite


class RecordedScore(SelectionMethod, register=False):
    RECORD_KEY: str

    @classmethod
    def checkpoint_score(cls, record: Record) -> float | None:
        return finite(record.get(cls.RECORD_KEY))


class MixupValidationSelectionMethod(RecordedScore):
    """The best accuracy on mixes of same-class source examples (VALD; Lu, Wang, Wang and Xie)."""

    name = "mixup validation set"
    KEY = "mixup"
    RECORD_KEY = "mixup_val_acc"


class AdversarialSplitSelectionMethod(RecordedScore):
    """The lowest loss on the hardest fifth of the sources' *out* examples, after a step on the rest."""

    name = "adversarial split"
    KEY = "adversarial"
    RECORD_KEY = "adv_split_score"


class MixupAdversarialSelectionMethod(RecordedScore):
    """The lowest loss on the hardest fifth of the Mixup validation set, after a step on the rest."""

    name = "mixup adversarial split"
    KEY = "mixup_adversarial"
    RECORD_KEY = "mixup_adv_score"
