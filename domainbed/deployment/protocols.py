"""What one subject of a benchmark gives to adapt on, and what the adapted model is then tested on."""

import re
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from domainbed.errors import DomainBedError

_CLASSES = {
    "all": "all classes",
    "tail": "all classes, from common to rare",
    "third": "a third of the classes",
    "one": "one class",
    "skewed": "shares of 80, 15 and 5%",
    "some": "all classes, a third of them labelled",
}
_SKEWED = np.array([0.8, 0.15, 0.05])
_RAREST = 0.1  # of the commonest class, under `tail`


def offered_half(labels: np.ndarray, recordings: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """A mask of about half of each class: whole recordings or, where it has only one, the start of that.

    The examples are in the order of time.
    """
    sizes = np.bincount(labels).clip(min=1)
    by_recording = recordings.argsort(kind="stable")
    pieces = np.split(by_recording, np.flatnonzero(np.diff(recordings[by_recording])) + 1)
    offered, lead = np.zeros(len(labels), bool), np.zeros(len(sizes))
    for piece in (pieces[number] for number in random.permutation(len(pieces))):
        shares = np.bincount(labels[piece], minlength=len(sizes)) / sizes
        offered[piece] = is_behind = shares @ lead <= 0
        lead += shares if is_behind else -shares
    for label in np.unique(labels):
        own = np.flatnonzero(labels == label)
        if offered[own].all() or not offered[own].any():
            offered[own] = np.arange(len(own)) < len(own) // 2
    return offered


class Given(NamedTuple):
    places: np.ndarray  # among the offered examples; shuffled, or their order would tell of their classes
    is_labelled: np.ndarray
    weights: (
        np.ndarray
    )  # by class: how much a tested example counts among the given classes; 0 for the others


@dataclass(frozen=True)
class Protocol:
    """`third+3` is a third of the classes, with three labels in each. `third+3only` leaves the rest out."""

    classes: str
    labels: int = 0
    only_labelled: bool = False

    @classmethod
    def named(cls, name: str) -> "Protocol":
        if not (found := re.fullmatch(rf"({'|'.join(_CLASSES)})(?:\+([1-9]\d{{0,5}})(only)?)?", name)):
            raise DomainBedError(
                f"there is no protocol {name!r}: give one of {', '.join(_CLASSES)}. "
                "Add +3 for three labels a class, or +3only for those examples alone."
            )
        if name == "some":
            raise DomainBedError("the protocol `some` needs a number of labels a class, as in some+3.")
        return cls(found[1], int(found[2] or 0), bool(found[3]))

    def __str__(self) -> str:
        labels = f"{self.labels or 'no'} label{'s' * (self.labels != 1)}{' a class' * bool(self.labels)}"
        return f"{_CLASSES[self.classes]}; {'only ' * self.only_labelled}{labels}"

    def draw(self, labels: np.ndarray, num_classes: int, random: np.random.Generator) -> Given:
        """From the labels of the offered examples."""
        sizes = np.bincount(labels, minlength=num_classes)
        present = random.permutation(np.flatnonzero(sizes))
        counts = np.zeros(num_classes, int)
        wanted = self._counts(sizes[present])
        counts[present[: len(wanted)]] = wanted
        scored = present[: _third(len(present)) if self.classes == "some" else None]
        kept, labelled, weights = (
            np.zeros(len(labels), bool),
            np.zeros(len(labels), bool),
            np.zeros(num_classes),
        )
        weights[scored] = counts[scored] / sizes[scored]
        for label in present:
            kept[own := np.flatnonzero(labels == label)[: counts[label]]] = True
            labelled[random.permutation(own)[: self.labels * (label in scored)]] = True
        places = random.permutation(np.flatnonzero(labelled if self.only_labelled else kept))
        return Given(places, labelled[places], weights)

    def _counts(self, sizes: np.ndarray) -> np.ndarray:
        """How many examples the first few of these classes keep."""
        if self.classes in ("skewed", "tail"):
            shares = (
                _SKEWED[: len(sizes)] if self.classes == "skewed" else np.geomspace(1, _RAREST, len(sizes))
            )
            return (shares * (sizes[: len(shares)] / shares).min()).round().clip(min=1)
        return sizes[: {"one": 1, "third": _third(len(sizes))}.get(self.classes)]


def _third(count: int) -> int:
    return max(1, round(count / 3))
