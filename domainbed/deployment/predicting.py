"""The table of predictions: where each example is, its class and the probabilities; its scores; and its CSV."""

import itertools
import pickle
import re
import tempfile
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from domainbed.deployment.inputs import Inputs, Source
from domainbed.errors import DomainBedError
from domainbed.preparing import summary
from domainbed.preparing.names import find_name
from domainbed.preparing.stages import Examples
from domainbed.results.escaping import for_spreadsheet
from domainbed.results.metrics import decided
from domainbed.results.statistics import macro_f1
from domainbed.system import atomic
from domainbed.training.evaluation import predicts_from_batch

if TYPE_CHECKING:
    from domainbed.deployment.model import Model

UNSURE = "unsure"
STREAM = ("domain", "recording", "position")  # with the file, these tell one recording from another

_POOL_BYTES = 1 << 24
_SHUFFLED_POOL_BYTES = 1 << 28
_ROWS_TO_SORT = 50_000


class Predictions:
    """One pass over new files, in bounded memory. Each of `observers` gets files, examples and probabilities."""

    def __init__(self, model: "Model", /, min_confidence: float = 0.0, **options: Any) -> None:
        _check_confidence(min_confidence, model.class_names)
        self.classes, self.min_confidence, self._model = model.class_names, min_confidence, model
        self.inputs = Inputs(model.description, options, model.algorithm, model.embedder)
        self.decision = model.decision
        self.reader = self.inputs.reader
        self.observers: list[Callable[[np.ndarray, Examples, np.ndarray], None]] = []
        self._outcomes: Counter[tuple[str, int, bool]] = (
            Counter()
        )  # by true name, predicted class and sureness
        self._filled: set[str] = set()  # the columns that say something in some row

    def __len__(self) -> int:
        return self._outcomes.total()

    def make(self, source: Source) -> None:
        """For the observers and the figures alone."""
        deque(self._parts(source), maxlen=0)

    def table(self, source: Source) -> pd.DataFrame:
        whole = pd.concat(_in_order(self._parts(source)), ignore_index=True)
        table = whole[self._columns(whole)].copy()
        if isinstance(source, pd.DataFrame) and self.reader.schema.kind != "windows":
            table.index = source.index[whole["_row"].to_numpy() - 1]
        table.attrs = self.figures()
        return table

    def write(self, source: Source, path: Path) -> None:
        """The parts wait on disk, since only the last settles whether the input is fit, and which columns it fills."""
        with tempfile.TemporaryFile(dir=path.parent) as spool:
            count = 0
            for part in _in_order(self._parts(source)):
                pickle.dump(part, spool)
                count += 1
            spool.seek(0)
            parts = (pickle.load(spool) for _ in range(count))
            write_csv((part[self._columns(part)] for part in parts), path, "%.7g")

    def figures(self) -> dict[str, Any]:
        """Scores are over the examples whose label is a class. An unsure one counts as the class that it would get."""
        figures: dict[str, Any] = {"notes": summary.reading_lines(self.reader)}
        places = self._places()
        if self.min_confidence:
            figures["unsure"] = sum(count for (_, _, sure), count in self._outcomes.items() if not sure)
        if places and not self._labels_are_just_folders():
            ignored = list(self.reader.recipe.ignore_labels)
            figures["unknown_labels"] = [
                name for name, place in places.items() if place is None and find_name(name, ignored) is None
            ]
        scored = [
            (true, predicted, count, sure)
            for (name, predicted, sure), count in self._outcomes.items()
            if (true := places.get(name)) is not None
        ]
        if scored:
            figures["accuracy"] = _accuracy(scored)
            by_class = itertools.groupby(sorted(scored), key=lambda each: each[0])
            figures["recalls"] = {self.classes[label]: _accuracy(list(own)) for label, own in by_class}
            figures["macro_f1"] = macro_f1(each[:3] for each in scored)
            figures["scored"] = sum(each[2] for each in scored)
        if self.min_confidence and (sure_ones := [each for each in scored if each[3]]):
            figures["accuracy_when_sure"] = _accuracy(sure_ones)
        return figures

    def _parts(self, source: Source) -> Iterator[pd.DataFrame]:
        shuffled = predicts_from_batch(self._model.algorithm)
        numbers: dict[str, int] = {}
        for files, examples in _pools(
            self.inputs.read(source), _SHUFFLED_POOL_BYTES if shuffled else _POOL_BYTES
        ):
            probabilities = np.empty((len(examples), len(self.classes)), np.float32)
            for places in _mixed_by_domain(examples.domain) if shuffled else [np.arange(len(examples))]:
                probabilities[places] = self._model.run(examples.inputs[places], self.inputs.tensor)
            for observe in self.observers:
                observe(files, examples, probabilities)
            order = {
                "_file": [numbers.setdefault(file, len(numbers)) for file in files],
                "_row": examples.row,
            }
            part = self.rows_of(files, examples, probabilities).assign(**order)
            named, sure = _answers(self._model, probabilities, self.min_confidence)
            self._outcomes.update(zip(part["true_label"].tolist(), named.tolist(), sure.tolist()))
            self._filled.update(name for name in part if name in self._filled or (part[name] != "").any())
            yield part

    def rows_of(self, files: np.ndarray, examples: Examples, probabilities: np.ndarray) -> pd.DataFrame:
        """With every column, even those that say nothing."""
        kind, spelt = self.reader.schema.kind, self.reader.names.spelt
        place: dict[str, Any]
        if kind == "images":
            place = {"file": [str(path) for path in examples.inputs]}
        elif str(files[0]).lower().endswith(".npz"):
            place = {"file": files, "index": examples.row - 1}
        elif kind == "windows":
            place = {"file": files, "first_row": examples.row, "last_row": examples.last_row}
        else:
            place = {"file": files, "row": examples.row}
        positions = {
            **place,
            "time": [(stamp or "").strip() for stamp in examples.stamp],
            **{role: spelt(role, getattr(examples, role)) for role in STREAM},
            "true_label": self._model.named(spelt("label", examples.label)),
        }
        return table_of(positions, probabilities, self._model, self.min_confidence)

    def _columns(self, part: pd.DataFrame) -> list[str]:
        unwanted = {"_file", "_row", *["true_label"] * self._labels_are_just_folders()}
        return [name for name in part if name in self._filled - unwanted]

    def _places(self) -> dict[str, int | None]:
        """Of each true label, among the classes."""
        return {name: find_name(name, self.classes) for name, _, _ in self._outcomes if name}

    def _labels_are_just_folders(self) -> bool:
        schema = self.reader.schema
        return schema.kind == "images" and not schema.columns and set(self._places().values()) <= {None}


def table_of(
    positions: dict[str, Any], probabilities: np.ndarray, model: "Model", min_confidence: float = 0.0
) -> pd.DataFrame:
    _check_confidence(min_confidence, classes := model.class_names)
    named, sure = _answers(model, probabilities, min_confidence)
    labels = np.where(sure, np.array(classes, object)[named], UNSURE)
    by_class = pd.DataFrame(probabilities, columns=[f"p_{name}" for name in classes])
    return pd.concat([pd.DataFrame({**positions, "label": labels}), by_class], axis=1)


def _answers(
    model: "Model", probabilities: np.ndarray, min_confidence: float
) -> tuple[np.ndarray, np.ndarray]:
    """Each example's class, and whether that class is likely enough."""
    named = decided(probabilities, model.decision)
    return named, probabilities[np.arange(len(named)), named] >= min_confidence


def write_csv(parts: Iterable[pd.DataFrame], path: Path, float_format: str | None = None) -> None:
    """Text that a spreadsheet would run as a formula stays text."""
    with atomic.replacing(path) as scratch, open(scratch, "w", encoding="utf-8", newline="") as file:
        for number, part in enumerate(parts):
            texts = part.select_dtypes(exclude="number")
            safe = part.assign(**{name: texts[name].map(_as_text) for name in texts})
            safe.to_csv(file, header=not number, index=False, lineterminator="\n", float_format=float_format)


def _as_text(cell: str) -> str:
    return cell if re.fullmatch(r"[-+]?[0-9.]+", cell) else for_spreadsheet(cell)


def _check_confidence(min_confidence: float, classes: Sequence[str]) -> None:
    if not 0 <= min_confidence <= 1:
        raise DomainBedError(f"--min_confidence must be a probability, from 0 to 1, not {min_confidence:g}.")
    if min_confidence and UNSURE in classes:
        raise DomainBedError(
            f"--min_confidence marks predictions `{UNSURE}`, which is one of this model's classes."
        )


def _pools(batches: Iterable[tuple[str, Examples]], size: int) -> Iterator[tuple[np.ndarray, Examples]]:
    """Examples joined across files into pools of about `size` bytes, with each one's file."""
    files: list[str] = []
    held: list[Examples] = []
    taken = 0
    for file, examples in batches:
        if held and (taken >= size or examples.inputs.shape[1:] != held[0].inputs.shape[1:]):
            yield np.array(files, object), Examples.joined(held)
            files, held, taken = [], [], 0
        files += [file] * len(examples)
        held.append(examples)
        taken += examples.inputs.nbytes
    yield np.array(files, object), Examples.joined(held)


def _mixed_by_domain(domains: np.ndarray) -> Iterator[np.ndarray]:
    """ARM and MTL were trained on random batches of one domain; neighbours in a file are mostly of one class."""
    for domain in np.unique(domains):
        yield np.random.default_rng(0).permutation(np.flatnonzero(domains == domain))


def _in_order(parts: Iterable[pd.DataFrame]) -> Iterator[pd.DataFrame]:
    """In the input's order, though interleaved subjects finish their windows out of it."""
    held: list[pd.DataFrame] = []
    for part in parts:
        held.append(part)
        if sum(map(len, held)) > 2 * _ROWS_TO_SORT:
            ordered = _sorted(held)
            yield ordered[:-_ROWS_TO_SORT]
            held = [ordered[-_ROWS_TO_SORT:]]
    yield _sorted(held)


def _sorted(parts: list[pd.DataFrame]) -> pd.DataFrame:
    return pd.concat(parts, ignore_index=True).sort_values(["_file", "_row"], kind="stable")


def _accuracy(scored: Sequence[tuple[int, int, int, bool]]) -> float:
    hits = sum(count for true, predicted, count, _ in scored if true == predicted)
    return hits / sum(count for _, _, count, _ in scored)
