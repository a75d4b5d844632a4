"""Results for programs, one observation a row: CSV, JSON and pandas. Accuracies are fractions."""

from __future__ import annotations

import csv
import io
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from domainbed.errors import warn
from domainbed.model_selection.base import Method, mean
from domainbed.results.collection import Collection, Options, Panel, collect
from domainbed.results.escaping import for_spreadsheet
from domainbed.results.notes import explain
from domainbed.results.rows import Row
from domainbed.results.statistics import Estimate, standard_error
from domainbed.results.sweep import InputDirs, Sweep
from domainbed.results.tables import BLANK, View, difference, over_environments, p_values, trial_means

if TYPE_CHECKING:
    import pandas as pd

FORMAT_VERSION = 1

Line = dict[str, Any]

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
_CHOICE = (*_PLACE, *_CHOSEN, "folder", "test_f1", "row", "variant")
_COMPARED = ("row", "metric", "difference", "difference_low", "difference_high")
_TESTED = ("p_value", "p_holm")
_SHOWN = ("table", "selection", "row", "column", "value", "standard_error", "low", "high", "n")


def records_frame(input_dir: InputDirs) -> pd.DataFrame:
    """A row per record, with `args.NAME`, `hparams.NAME`, `folder`, `state`, `variant` and `stale`."""
    import pandas as pd

    sweep = Sweep.open(input_dir)
    frame = pd.DataFrame(
        {
            "folder": str(run.folder),
            "state": run.state.value,
            **_flattened(record),
            "variant": run.variant,
            "stale": run in sweep.stale,
        }
        for run in sorted(sweep.runs, key=lambda run: run.identity)
        for record in sweep.records(run)
    )
    for problem in sweep.problems:
        warn(problem)
    return frame


def results_frame(
    input_dir: InputDirs,
    *,
    selection: str | Sequence[str] = (),
    test_split: str = "in",
    by_source: bool = False,
    include: str | Sequence[str] = (),
    complete_only: bool = False,
    datasets: str | Sequence[str] = (),
    algorithms: str | Sequence[str] = (),
    variants: str | Sequence[str] = (),
    rows: str | Sequence[str] = (),
    compete: str | Sequence[str] = (),
) -> pd.DataFrame:
    """A row per method, table cell and trial: the chosen checkpoint and its accuracies."""
    import pandas as pd

    options = Options(
        selection=_listed(selection),
        test_split=test_split,
        by_source=by_source,
        include=_listed(include),
        complete_only=complete_only,
        datasets=_listed(datasets),
        algorithms=_listed(algorithms),
        variants=_listed(variants),
        rows=_listed(rows),
        compete=_listed(compete),
    )
    collection = collect(Sweep.open(input_dir), options)
    for line in explain(collection):
        warn(line)
    return pd.DataFrame(_choice_lines(collection), columns=list(_CHOICE))


def as_csv(collection: Collection, views: Sequence[View]) -> str:
    """The cells of `views` or, without any, those of all tables."""
    header = _SHOWN if views else _cell_header(collection)
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(header)
    for line in _shown_lines(views) if views else _cell_lines(collection):
        writer.writerow(
            for_spreadsheet(value) if isinstance(value, str) else value for value in line.values()
        )
    return text.getvalue()


def as_json(collection: Collection, views: Sequence[View]) -> str:
    document = {
        "format_version": FORMAT_VERSION,
        "total_records": collection.total_records,
        "cells": list(_cell_lines(collection)),
        "choices": list(_choice_lines(collection)),
        "notes": explain(collection),
        **({"table": list(_shown_lines(views))} if views else {}),
    }
    return json.dumps(document, indent=1) + "\n"


def _cell_header(collection: Collection) -> tuple[str, ...]:
    compared = () if collection.like_upstream else _COMPARED
    return *_CELL, *compared, *(_TESTED if collection.options.p_values else ())


def _cell_lines(collection: Collection) -> Iterator[Line]:
    """Each cell, and after each row of a table its average or worst, which has no `test_env`."""
    header = _cell_header(collection)
    for method in collection.methods:
        for panel in collection.panels:
            for row, compared in _comparisons(collection, method, panel).items():
                cells = collection.results(method, panel, row)
                overall = over_environments(collection, cells)
                for env, cell in (*zip(panel.envs, cells), (None, overall)):
                    values = list(cell.values())
                    summary = (mean(values), standard_error(values)) if values else (None, None)
                    covered = cells if env is None else [cell]
                    complete = bool(values) and all(
                        len(other) == len(trial_means(cells, partial=True)) for other in covered
                    )
                    place = _place(collection, row.selection or method, panel, row.algorithm, env)
                    line = dict(zip(_CELL, (*place, *summary, len(values), complete), strict=True))
                    line |= {"row": row.label, "metric": collection.options.metric}
                    line |= compared if env is None else {}
                    yield {name: line.get(name) for name in header}


def _comparisons(collection: Collection, method: Method, panel: Panel) -> dict[Row, Line]:
    """For each row, whichever of its difference, interval and p-values it has."""
    rows = collection.rows
    found = [difference(collection, method, row, [panel]) if collection.compares else None for row in rows]
    tests = p_values(collection, found) if collection.options.p_values else [None] * len(rows)
    return {
        row: dict(zip((*_COMPARED[2:], *_TESTED), (each.mean, *(each.interval or ()), *(p or ()))))
        if each
        else {}
        for row, each, p in zip(rows, found, tests)
    }


def _choice_lines(collection: Collection) -> Iterator[Line]:
    variants: dict[object, str] = {run.folder: run.variant for run in collection.sweep.runs}
    for method, panel, row, env in collection.cells():
        for choice in collection.choices(method, panel.target(env), row).values():
            place = _place(collection, row.selection or method, panel, choice.algorithm, env)
            chosen = (getattr(choice, name) for name in _CHOSEN)
            last = (
                choice.folder and str(choice.folder),
                choice.test_f1,
                row.label,
                variants.get(choice.folder, row.variant),
            )
            line = dict(zip(_CHOICE, (*place, *chosen, *last), strict=True))
            yield line | {"value": collection.result(choice)} if collection.options.record_key else line


def _shown_lines(views: Sequence[View]) -> Iterator[Line]:
    for view in views:
        for index, row in enumerate(view.rows):
            for column in view.columns:
                if (cell := column.cells[index]) == BLANK:
                    continue
                numbers: tuple[Any, ...] = (cell, None, None, None, None)
                if isinstance(cell, Estimate):
                    numbers = (
                        cell.mean,
                        cell.error,
                        *(cell.interval or (None, None)),
                        len(cell.values) or None,
                    )
                place = (view.subject, view.method and view.method.KEY, row, column.label)
                yield dict(zip(_SHOWN, (*place, *numbers), strict=True))


def _place(
    collection: Collection, method: Method, panel: Panel, algorithm: str, env: int | None
) -> list[Any]:
    dataset, options = panel.dataset, collection.options
    overall = "Worst" if options.metric == "worst_env" else "Avg"
    name = overall if env is None else dataset.environments[env]
    return [
        method.KEY,
        dataset.name,
        dataset.simulated,
        panel.sources,
        algorithm,
        env,
        name,
        options.test_split,
    ]


def _listed(names: str | Sequence[str]) -> Sequence[str]:
    return [names] if isinstance(names, str) else names


def _flattened(record: Mapping[str, Any]) -> Line:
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
