"""Adapting an exported model: what it keeps of its sources, the new examples, and the model that results."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from domainbed.adaptations import NO_LABEL, AdaptableModel, Adaptation, CannotAdaptError
from domainbed.adaptations.sources import FEWEST_IN_A_MEAN, Sources
from domainbed.deployment.inputs import Inputs, Source
from domainbed.errors import DomainBedError, counted, note, suggestion
from domainbed.formats.model_file import ADAPTED, SOURCES
from domainbed.model_files import restore_algorithm, restore_sources
from domainbed.preparing import summary
from domainbed.preparing.names import find_name, listing
from domainbed.training.data import Data
from domainbed.training.splits import Splits

if TYPE_CHECKING:
    from domainbed.deployment.model import Model

FEWEST_EXAMPLES, FEWEST_LABELLED = 10, 2  # either is enough
_MOST_EXAMPLES, _MOST_SOURCE_EXAMPLES = 4096, 8192
_MOST_VALUES = 1 << 26
# What was measured of the original says nothing of the adapted model.
_MEASURED = ("expected_accuracy", "estimate", "fit", "test_env", "test_accuracy", "validation_score")


# The sources


def subjects_of(data: Data, env: int) -> np.ndarray:
    """A number for each example. A domain that does not tell its subjects apart is one."""
    known = data.attribute("example_subjects")
    return (
        np.unique(np.asarray(known[env]), return_inverse=True)[1]
        if known
        else np.zeros(len(data.environments[env]), int)
    )


def measure_sources(model: "Model", data: Data, splits: Splits) -> dict[str, Tensor]:
    """The entries that the model's state needs in order to adapt, from a sample with equally many of each class."""
    sources = [split for split in splits.all if not split.is_test]
    labels = np.concatenate([split.labels.numpy() for split in sources])
    if len(labels) < FEWEST_IN_A_MEAN:
        raise DomainBedError("the sources have so few examples that their averages would give them away")
    counts = np.bincount(labels, minlength=len(model.class_names))
    order = np.random.default_rng(0).permutation(len(labels))
    most = max(FEWEST_IN_A_MEAN, _how_many(model.input_shape, _MOST_SOURCE_EXAMPLES) // len(counts))
    chosen = np.sort(order[_ranks(labels[order]) < most])
    starts = np.cumsum([0, *map(len, sources)])
    rows = [torch.from_numpy(chosen[(a <= chosen) & (chosen < b)] - a) for a, b in pairwise(starts)]
    subjects = [
        subjects_of(data, split.env)[split.indices.numpy()] * len(data.environments) + split.env
        for split in sources
    ]

    def batches() -> Iterator[Tensor]:
        for split, own in zip(sources, rows):
            yield from (split.inputs(some).contiguous() for some in own.split(model.batch_size) if len(some))

    columns = labels[chosen], np.concatenate(subjects)[chosen], counts
    with model.running():
        found = Sources.measured(model.algorithm, batches, *map(torch.from_numpy, columns))
    return {f"{SOURCES}.{name}": values for name, values in found.state_dict().items()}


def _how_many(input_shape: Sequence[int], most: int) -> int:
    return max(FEWEST_EXAMPLES, min(most, _MOST_VALUES // math.prod(input_shape)))


def _ranks(labels: np.ndarray) -> np.ndarray:
    """How many earlier examples have the same label."""
    return pd.Series(labels).groupby(labels).cumcount().to_numpy()


# The new examples


@dataclass
class Sample:
    """A random sample of bounded size, in random order, from examples that come batch by batch.

    Up to half of it is kept for labelled examples, evenly by class, so that a few labels are never lost.
    """

    model: "Model"
    counts: Counter[int] = field(default_factory=Counter)  # of all that came, by label
    domains: list[str] = field(default_factory=list)
    _parts: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = field(default_factory=list)
    _random: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))
    _waiting: int = 0

    def __post_init__(self) -> None:
        self.size = _how_many(self.model.input_shape, _MOST_EXAMPLES)

    def add(self, items: np.ndarray, labels: np.ndarray) -> None:
        """`items` are inputs, or whatever stands for them until they are loaded."""
        self.counts.update(labels.tolist())
        for start in range(0, len(labels), self.size):
            some = slice(start, start + self.size)
            self._parts.append((items[some], labels[some], self._random.random(len(labels[some]))))
            self._waiting += len(labels[some])
            if self._waiting >= self.size:
                self._thin()

    def tensors(self, load: Callable[[np.ndarray], Tensor] = torch.from_numpy) -> tuple[Tensor, Tensor]:
        self._thin()
        items, labels, _ = self._parts[0]
        return self.model.shaped(load(items)), torch.from_numpy(labels)

    def _thin(self) -> None:
        items, labels, lots = (np.concatenate(each) for each in zip(*self._parts))
        order = lots.argsort()
        places = max(1, self.size // 2 // len(self.model.class_names))
        is_kept = (labels[order] != NO_LABEL) & (_ranks(labels[order]) < places)
        is_kept[np.flatnonzero(~is_kept)[: max(0, self.size - is_kept.sum())]] = True
        self._parts, self._waiting = [(items[kept := order[is_kept]], labels[kept], lots[kept])], 0


def read_examples(
    model: "Model",
    source: Source,
    sample: Sample,
    together: bool,
    ignored: Sequence[str],
    options: Mapping[str, Any],
) -> tuple[Tensor, Tensor]:
    """Of files or a DataFrame, which get all the checks of `predict`."""
    inputs = Inputs(model.description, options, model.algorithm, model.embedder)
    reader, unknown, has_labels = inputs.reader, set(), False
    ignored = [*reader.recipe.ignore_labels, *ignored]
    for _, examples in inputs.read(source):
        domains = filter(None, reader.names.spelt("domain", np.unique(examples.domain)))
        sample.domains = list(dict.fromkeys([*sample.domains, *domains]))
        if len(sample.domains) > 1 and not together:
            raise DomainBedError(
                f"the input holds several domains, such as {listing(sample.domains)}, and a model is adapted to one: "
                "give each its own input, or pass --together to fit one model to them all."
            )
        codes, which = np.unique(examples.label, return_inverse=True)
        names = model.named(reader.names.spelt("label", codes))
        labels = _class_numbers(names, model.class_names)
        is_ignored = np.array([find_name(name, ignored) is not None for name in names])
        unknown |= {
            name for name, label in zip(np.array(names)[~is_ignored], labels[~is_ignored]) if label < 0
        }
        has_labels |= bool((labels >= 0).any())
        is_images = reader.schema.kind == "images"
        if has_labels or not is_images or reader.schema.columns:  # else they may be any folders' names
            _refuse_unknown(unknown, model.class_names, "correct it, or leave it out with --ignore_labels")
        if len(examples := examples[kept := ~is_ignored[which]]):
            items = examples.inputs if is_images else model.shaped(inputs.tensor(examples.inputs)).numpy()
            sample.add(items, labels[which][kept])
    for line in summary.reading_lines(reader):
        note(line)
    written = model.named(reader.names["label"].names)
    meant = [name for name in written if name in model.class_names and find_name(name, ignored) is None]
    if meant and not has_labels and reader.recipe.window:
        raise DomainBedError(
            f"the labels {listing(meant)} fill half of no window of {reader.recipe.window} rows, so none would "
            "be used: label longer stretches, or name them in --ignore_labels."
        )
    check_enough(sample)
    return sample.tensors(inputs.tensor if reader.schema.kind == "images" else torch.from_numpy)


def array_labels(model: "Model", labels: Any, count: int) -> np.ndarray:
    """From the classes' names or places. None, NaN and -1 are no label, unless a class is called so."""
    if labels is None:
        return np.full(count, NO_LABEL)
    values = np.asarray(labels.cpu() if isinstance(labels, Tensor) else labels, object)
    if values.shape != (count,):
        raise DomainBedError(
            f"labels has the shape {values.shape}: give one for each of the {count} examples."
        )
    which, distinct = pd.factorize(values)
    names = model.named(
        [str(int(each) if isinstance(each, float) and each % 1 == 0 else each) for each in distinct]
    )
    numbers = _class_numbers(names, model.class_names)
    spellings = [*model.class_names, *(model.description["preprocessing"].get("class_labels") or ())]
    has_numbers_as_names = any(name.lstrip("-").replace(".", "").isdecimal() for name in spellings)
    for place, (value, name) in enumerate(zip(distinct, names)):
        is_place = name.isdecimal() and int(name) < len(model.class_names) and not isinstance(value, str)
        if numbers[place] < 0 and is_place and not has_numbers_as_names:
            numbers[place] = int(name)
    unknown = {name for name, number in zip(names, numbers) if number < 0} - {str(NO_LABEL)}
    _refuse_unknown(unknown, list(dict.fromkeys(spellings)), "correct it, or leave those examples out")
    return np.append(numbers, NO_LABEL)[which]


def _class_numbers(names: Sequence[str], classes: list[str]) -> np.ndarray:
    places = (find_name(name, classes) if name else None for name in names)
    return np.array([NO_LABEL if place is None else place for place in places], np.int64)


def _refuse_unknown(names: set[str], classes: Sequence[str], advice: str) -> None:
    for name in sorted(filter(None, map(str, names))):
        raise DomainBedError(
            f"the model has no class {name!r}, and adapting adds none: {advice}.{suggestion(name, classes)} "
            f"Its classes are {listing(classes)}."
        )


def check_enough(sample: Sample) -> None:
    total = sample.counts.total()
    if total < FEWEST_EXAMPLES and total - sample.counts[NO_LABEL] < FEWEST_LABELLED:
        raise DomainBedError(
            f"too few examples to adapt on: the input gives {counted(total, 'example')}. "
            f"Give at least {FEWEST_EXAMPLES}, or {FEWEST_LABELLED} with labels."
        )


# The adapted model


def check_adaptable(model: "Model", adaptation: Adaptation) -> None:
    if model.description.get("adaptation"):
        raise DomainBedError(
            "this model is adapted already: adapt the original, on the old and new data at once."
        )
    if (model.description.get("fit") or {}).get("recall"):
        raise DomainBedError(
            "adapting changes the probabilities, so this model's threshold would lose the recall that it was set "
            "for: fit without --recall, or add the new domain's labelled examples to the data and fit again."
        )
    if adaptation.NEEDS_SOURCES and not model.source_state:
        fitted = model.description.get("fit")
        how = (
            f"repeat `{model.description['retrain_command']}`, which reuses the runs that are still there"
            if fitted
            else "repeat its `domainbed export`, with the training data as --data_dir"
        )
        raise CannotAdaptError(
            f"this model's file has no statistics of its sources, which adapting needs. To export it again, {how}."
        )


def adapted(model: "Model", adaptation: Adaptation, x: Tensor, y: Tensor) -> dict[str, Any]:
    """What the adapted model's file holds. Under a name of its own, no older release can take it for the original."""
    saved, device = model.saved, model.device
    sources = restore_sources(saved) if adaptation.NEEDS_SOURCES else None
    copy = AdaptableModel(restore_algorithm(saved), sources, model.batch_size)
    copy.to(device).eval()
    with model.running(), torch.enable_grad():
        returned = adaptation.adapt(copy, x.to(device, copy=True), y.to(device, copy=True))  # type: ignore[func-returns-value]
    if returned is not None and returned is not copy:
        raise DomainBedError(
            f"{type(adaptation).__name__}.adapt must change `model` in place, and return nothing."
        )
    state = copy.cpu().state_dict()
    if not all(each.isfinite().all() for each in copy.parameters()) or (
        copy.correction and not copy.correction.means.isfinite().all()
    ):
        raise CannotAdaptError(
            f"{type(adaptation).__name__} diverged: check the inputs' units, and --hparams."
        )
    original = {key: value for key, value in saved.items() if key != "model_dict"}
    shared = {key: value for key, value in original.items() if key != "members"}
    return {
        **shared,
        "args": {**saved["args"], "algorithm": ADAPTED},
        "original": original,
        "model_dict": state,
    }


def describe_adapted(
    model: "Model", name: str, adaptation: Adaptation, source: str, sample: Sample, used: int
) -> dict[str, Any]:
    measured = {key: model.description[key] for key in _MEASURED if key in model.description}
    labels = sorted(sample.counts.keys() - {NO_LABEL})
    account = {
        "method": name,
        "hparams": adaptation.hparams,
        "input": source,
        "domains": sample.domains,
        "examples": sample.counts.total(),
        "used": used,
        "labels": {model.class_names[label]: sample.counts[label] for label in labels},
        "original": measured,
    }
    return {**model.description, **dict.fromkeys(measured), "adaptation": account}


def adaptation_line(account: Mapping[str, Any]) -> str:
    labels = account["labels"]
    labelled = (
        f"{sum(labels.values()):,} with labels, of {listing(labels)}" if labels else "none with a label"
    )
    whom = f" to {listing(account['domains'])}" * bool(account["domains"])
    drawn = f"; a random {account['used']:,} were used" * (account["used"] < account["examples"])
    return (
        f"Adapted{whom} by {account['method']}, on {counted(account['examples'], 'example')} "
        f"of {account['input']} ({labelled}){drawn}"
    )
