"""Results for programs, one observation a row: CSV, JSON and pandas. Accuracies are fractions."""

from __future__ import annotations

import csv
import io
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from domainbed.errors import warn
from domainbed.model_selection.averages import mean, standard_error
from domainbed.model_selection.lookup import Method
from domainbed.results.collection import Collection, Options, Panel, collect
from domainbed.results.escaping import for_spreadsheet
from domainbed.results.notes import explain
from domainbed.results.sweep import Sweep
from domainbed.results.tables import panel_rows, trial_means

if TYPE_CHECKING:
    import pandas as pd

FORMAT_VERSION = 1

Row = dict[str, Any]

_PLACE = (
    "selection",
    "dataset",
    "simulated",
    "sources",
    "algorithm",
    "test_env",
    "environment",
    "test_split",
)
_CELL = (*_PLACE, "mean", "standard_error", "trials", "complete")
_CHOSEN = ("trial_seed", "hparams_seed", "step", "val_acc", "test_acc")
_CHOICE = (*_PLACE, *_CHOSEN, "folder")


def records_frame(input_dir: str | os.PathLike[str]) -> pd.DataFrame:
    """A row per record, with its run's `folder` and `state`, and columns `args.NAME` and `hparams.NAME`."""
    import pandas as pd

    sweep = Sweep.open(input_dir)
    rows = (
        {"folder": str(run.folder), "state": run.state.value, **_flattened(record)}
        for run in sorted(sweep.runs, key=lambda run: run.identity)
        for record in sweep.records(run)
    )
    frame = pd.DataFrame(rows)
    for problem in sweep.problems:
        warn(problem)
    return frame


def results_frame(
    input_dir: str | os.PathLike[str],
    *,
    selection: str | Sequence[str] = (),
    test_split: str = "in",
    by_source: bool = False,
    complete_only: bool = False,
) -> pd.DataFrame:
    """A row per method, table cell and trial: the chosen checkpoint and its accuracies."""
    import pandas as pd

    keys = [selection] if isinstance(selection, str) else selection
    options = Options(selection=keys, test_split=test_split, by_source=by_source, complete_only=complete_only)
    collection = collect(Sweep.open(input_dir), options)
    for line in explain(collection):
        warn(line)
    return pd.DataFrame(_choice_rows(collection), columns=list(_CHOICE))


def as_csv(collection: Collection) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(_CELL)
    for row in _cell_rows(collection):
        writer.writerow(for_spreadsheet(value) if isinstance(value, str) else value for value in row.values())
    return text.getvalue()


def as_json(collection: Collection) -> str:
    document = {
        "format_version": FORMAT_VERSION,
        "total_records": collection.total_records,
        "cells": list(_cell_rows(collection)),
        "choices": list(_choice_rows(collection)),
        "notes": explain(collection),
    }
    return json.dumps(document, indent=1) + "\n"


def _cell_rows(collection: Collection) -> Iterator[Row]:
    """Each cell, and after each row of a table its average, which has no `test_env`."""
    for method in collection.methods:
        for panel in collection.panels:
            for algorithm, cells in panel_rows(collection, method, panel).items():
                average = trial_means(cells)
                for env, cell in (*zip(panel.envs, cells), (None, average)):
                    values = list(cell.values())
                    summary = (mean(values), standard_error(values)) if values else (None, None)
                    covered = cells if env is None else [cell]
                    complete = bool(values) and all(len(other) == len(average) for other in covered)
                    place = _place(collection, method, panel, algorithm, env)
                    yield dict(zip(_CELL, (*place, *summary, len(values), complete), strict=True))


def _choice_rows(collection: Collection) -> Iterator[Row]:
    for method, panel, algorithm, env in collection.cells():
        place = _place(collection, method, panel, algorithm, env)
        for choice in collection.choices(method, panel.target(env), algorithm).values():
            chosen = (getattr(choice, name) for name in _CHOSEN)
            yield dict(zip(_CHOICE, (*place, *chosen, choice.folder and str(choice.folder)), strict=True))


def _place(
    collection: Collection, method: Method, panel: Panel, algorithm: str, env: int | None
) -> list[Any]:
    dataset = panel.dataset
    name = "Avg" if env is None else dataset.environments[env]
    split = collection.options.test_split
    return [method.KEY, dataset.name, dataset.simulated, panel.sources, algorithm, env, name, split]


def _flattened(record: Mapping[str, Any]) -> Row:
    row = {}
    for key, value in record.items():
        inner = (
            {f"{key}.{name}": item for name, item in value.items()}
            if isinstance(value, dict)
            else {key: value}
        )
        # Tuples, unlike lists, can be grouped by.
        row.update({name: tuple(item) if isinstance(item, list) else item for name, item in inner.items()})
    return row
