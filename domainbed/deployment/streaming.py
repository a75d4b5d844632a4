"""Samples as they arrive, to the predictions that `predict` would give for the whole recording."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from domainbed.deployment.predicting import Predictions
from domainbed.errors import DomainBedError
from domainbed.preparing.cells import Table
from domainbed.preparing.clocks import (
    SAME_RATE,
    STEPS_TO_JUDGE,
    Clock,
    in_unit_of,
    is_same_rate,
    step_to_resample_at,
    usual_step,
)
from domainbed.preparing.columns import keep_position, own_clocks
from domainbed.preparing.files import DataFile
from domainbed.preparing.names import listing
from domainbed.preparing.rows import RowParser
from domainbed.preparing.stages import Examples, Rows
from domainbed.preparing.windows import Windower
from domainbed.training.evaluation import predicts_from_batch

if TYPE_CHECKING:
    from domainbed.deployment.model import Model

_COLUMNS = {"time": "time", "domain": "domain", "recording": "recording", "label": "true_label"}
_NO_GAP = 1.5 / SAME_RATE  # of the model's steps: no clock at its rate has a gap so short


class Stream:
    """Made by `Model.stream`. `options` are `predict`'s flags. It keeps a window of rows, and ends at an error."""

    def __init__(self, model: "Model", /, **options: Any) -> None:
        self._model, self._predictions = model, Predictions(model, **options)
        self._reader = reader = self._predictions.reader
        recipe, stated = reader.recipe, reader.recipe.stated_rate()
        rates = {*recipe.source_rates().values(), recipe.rate} - {None}
        _refuse(
            {
                "this model does not take windows of a recording": not recipe.window
                or not model.channel_names,
                "a clip is known only once it has ended": recipe.clips,
                "this model's predictions depend on the rest of their batch": predicts_from_batch(
                    model.algorithm
                ),
                "labels from another file cannot be matched to samples as they arrive": reader.file_format.labels,
                f"the samples would have to be resampled, {self._at_its_rate}": (
                    len(rates) > 1
                    or (recipe.rate and not stated)
                    or (stated and not recipe.rate and step_to_resample_at(1 / stated, reader.trained_step))
                ),
            }
        )
        self._parser: RowParser | None = None
        self._names: list[Any] = []  # of the first chunk's columns
        self._count = 0
        self._is_open = True
        self._empty = pd.DataFrame()

    def push(self, samples: pd.DataFrame | np.ndarray) -> pd.DataFrame:
        """The predictions for the windows that these samples complete. An array is (sample, channel)."""
        if not self._is_open:
            raise DomainBedError("this stream has ended: start another with model.stream().")
        self._is_open = False  # after an error, its state is that of half a chunk
        frame = self._as_frame(samples)
        table = self._predicted(self._examples(frame)) if len(frame) else self._empty.copy()
        self._is_open = True
        return table

    def close(self) -> pd.DataFrame:
        """The predictions that were waiting for later samples."""
        was_open, self._is_open = self._is_open, False
        if not (was_open and self._parser):
            return self._empty.copy()
        released = self._gate.close() if self._gate else []
        return self._predicted([*self._cut(released), *self._windower.close()])

    @property
    def _at_its_rate(self) -> str:
        rate = self._reader.recipe.rate or self._reader.trained_rate
        return (
            f"so give them evenly at {rate:g} Hz, with source_rate={rate:g}"
            if rate
            else "so give them at the model's rate"
        )

    def _as_frame(self, samples: pd.DataFrame | np.ndarray) -> pd.DataFrame:
        if not isinstance(samples, pd.DataFrame):
            values, channels = np.asarray(samples), self._model.channel_names or []
            if values.ndim < 2 and (len(channels) == 1 or values.size in (0, len(channels))):
                values = values.reshape(-1, len(channels))
            if values.shape[1:] != (len(channels),):
                raise DomainBedError(
                    f"samples of shape {values.shape} are not (sample, channel), for the channels {listing(channels)}."
                )
            samples = pd.DataFrame(values, columns=channels)
        self._names = self._names or list(samples)
        if list(samples) == self._names:
            return samples
        if set(samples) != set(self._names):
            raise DomainBedError(
                f"every chunk must have the first one's columns: {listing(map(str, self._names))}."
            )
        return samples[self._names]

    def _examples(self, frame: pd.DataFrame) -> list[Examples]:
        file, examples = DataFile(Path("frame"), frame=frame), []
        with self._reader.open(file) as table:
            self._parser = parser = self._parser or self._start(table, file)
            for block in table.blocks():
                rows = parser.rows(dataclasses.replace(block, rows=block.rows + self._count))
                examples += self._cut(self._gate.push(rows) if self._gate else [rows])
        self._count += len(frame)
        return examples

    def _start(self, table: Table, file: DataFile) -> RowParser:
        reader, recipe = self._reader, self._reader.recipe
        _refuse(
            {
                "the sensors would have to be joined, so give each row all the channels": (
                    reader.is_long(table) or own_clocks(table)
                ),
                "a stream is of one position, so name its columns as the model's channels": any(
                    keep_position(table, one, recipe.positions) for one in recipe.positions
                ),
            }
        )
        reader.schema.kind = "windows"
        parser = reader.parser(table, dataclasses.replace(file, frame=None))
        parser.channels(table.first)
        if recipe.at_events and "label" not in parser.places:
            raise DomainBedError(
                f"this model predicts at events, and the samples have no column of markers, {recipe.label or 'label'}: "
                "add it, or name another with label=."
            )
        self._predictions.inputs.check()
        self._windower = Windower("the stream", recipe, parser.is_timed, predicting=True)
        self._gate = (
            _Gate(self._windower, reader.trained_step, self._at_its_rate) if parser.is_timed else None
        )
        filled = [column for role, column in _COLUMNS.items() if role in reader.schema.columns]
        classes = [f"p_{name}" for name in self._model.class_names]
        kinds = {"first_row": int, "last_row": int, **dict.fromkeys([*filled, "label"], str)}
        kinds |= dict.fromkeys(classes, np.float32)
        self._empty = pd.DataFrame({name: pd.Series(dtype=kind) for name, kind in kinds.items()})
        return parser

    def _cut(self, blocks: Iterable[Rows]) -> list[Examples]:
        return [examples for rows in blocks if len(rows) for examples in self._windower.push(rows)]

    def _predicted(self, parts: list[Examples]) -> pd.DataFrame:
        if not sum(map(len, parts)):
            return self._empty.copy()
        examples, inputs = Examples.joined(parts), self._predictions.inputs
        examples = examples[np.argsort(examples.row, kind="stable")]
        inputs.observe("", examples)
        inputs.check()
        probabilities = self._model.run(examples.inputs, inputs.tensor)
        return self._predictions.rows_of(np.full(len(examples), ""), examples, probabilities)[
            self._empty.columns
        ]


def _refuse(reasons: dict[str, Any]) -> None:
    for reason in (reason for reason, applies in reasons.items() if applies):
        raise DomainBedError(f"this cannot be streamed: {reason}. `predict` takes whole inputs.")


class _Gate:
    """Lets timed rows through to a windower, and watches their rate.

    `predict` settles what a gap is from a file's first 1,000 steps. Until as many have come, rows pass at once if no
    verdict could call their steps gaps, and otherwise wait.
    """

    def __init__(self, windower: Windower, trained_step: float | None, advice: str) -> None:
        self._windower, self._trained, self._advice = windower, trained_step, advice
        self._seen: list[Rows] = []  # since the rate was last checked
        self._count = self._passed = 0  # of those rows
        self._is_settled = False

    def push(self, rows: Rows) -> list[Rows]:
        self._seen.append(rows)
        self._count += len(rows)
        if self._is_settled:
            if self._count > STEPS_TO_JUDGE:
                self._restart()
            return [rows]
        self._seen = [seen := Rows.joined(self._seen)]
        self._is_settled = self._windower.judge(seen)
        if not (self._is_settled or self._is_plain(seen[seen.usable].steps_within_streams())):
            return []
        waiting, self._passed = seen[self._passed :], len(seen)
        if self._is_settled:
            self._restart()
        return [waiting]

    def close(self) -> list[Rows]:
        if self._is_settled:
            return []
        waiting = self._seen[0][self._passed :]
        self._restart()
        return [waiting]

    def _is_plain(self, steps: np.ndarray) -> bool:
        """Whether the first steps are at the model's rate, and none may prove a gap."""
        if not len(forward := steps[steps > 0]):
            return not len(steps)
        step = usual_step(forward)
        wanted = in_unit_of(step, self._trained) if self._trained else None
        if wanted is None:
            return bool(self._windower.recipe.max_gap and not self._trained)
        if Clock(wanted, np.inf).is_unlike(forward):
            self._check_rate(steps)
        is_even = self._windower.recipe.max_gap or forward.max() <= _NO_GAP * wanted
        return bool(is_even and is_same_rate(step, wanted) and 5 * (steps == 0).sum() < len(steps))

    def _restart(self) -> None:
        seen, self._seen, self._count = Rows.joined(self._seen), [], 0
        self._check_rate(seen[seen.usable].steps_within_streams()[:STEPS_TO_JUDGE])

    def _check_rate(self, steps: np.ndarray) -> None:
        if not (self._trained and len(steps)):
            return
        _refuse(
            {
                "times repeat, so they show no rate: state it with source_rate": 5 * (steps <= 0).sum()
                >= len(steps)
            }
        )
        step = usual_step(steps[steps > 0])
        is_other = not is_same_rate(step, in_unit_of(step, self._trained) or self._trained)
        _refuse(
            {
                f"the samples are {step:.4g} apart, and were {self._trained:.4g} in training, {self._advice}": is_other
            }
        )
