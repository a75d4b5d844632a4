"""How selected checkpoints scored after adapting to their targets: the file of that, and its tables.

They have seen the target, so they are kept apart from the runs. They never compete, and cannot be exported.
"""

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from domainbed.errors import DomainBedError
from domainbed.model_selection.base import Method
from domainbed.results.candidates import Choice
from domainbed.results.collection import Collection, Panel
from domainbed.results.extracted import checkpoint_digest
from domainbed.results.rows import Row
from domainbed.results.statistics import Estimate
from domainbed.results.sweep import Sweep
from domainbed.results.tables import BLANK, Cell, Column, View
from domainbed.runs.folder import check_shape
from domainbed.system import atomic, locks, outputs
from domainbed.system.documents import parse_json

FILE = "adaptations.jsonl"
FORMAT_VERSION = 1
# By name, what each is measured on. All but the last are of the part that was not adapted on.
MEASURES = {
    "given_classes": "Gain",
    "other_classes": "Other classes",
    "worst_subject": "Worst subject",
    "same_data": "Same data",
}
_TITLE = "Adapted to the target, which is not domain generalization"
_OUTCOME = {
    "adaptation": str,
    "protocol": str,
    "plugin?": [str],
    **{f"{name}?": [int | float] for name in MEASURES},
}
_ENTRY = {"selection": str, "step": int, "test_env": int, "outcomes": [_OUTCOME]}

Outcome = dict[str, Any]  # of one adaptation and protocol: each measure's accuracy before and after
Entry = dict[str, Any]  # a checkpoint's outcomes on one target


def outcome(
    name: str, protocol: str, whole_target: bool, scores: Mapping[str, Any], plugin: Path | None
) -> Outcome:
    found = {"adaptation": name, "protocol": "whole target; " * whole_target + protocol, **scores}
    return (
        found | {"plugin": [os.path.abspath(plugin), _digest(plugin)]}
        if plugin and plugin.is_file()
        else found
    )


def check_writable(folder: Path) -> None:
    outputs.check_output(folder / FILE, outputs.ADAPTATIONS, "the file")


def store(folder: Path, choice: Choice, outcomes: Sequence[Outcome]) -> None:
    """Add a line to the sweep's file. Of two outcomes of the same thing, the later counts."""
    assert choice.folder
    line = {
        "format_version": FORMAT_VERSION,
        "adapted": Path(os.path.relpath(choice.folder, folder)).as_posix(),
        "checkpoint": checkpoint_digest(choice.folder, choice.step),
        **{
            "selection": choice.method,
            "step": choice.step,
            "test_env": choice.test_env,
            "outcomes": outcomes,
        },
    }
    with locks.acquire(folder / f".{FILE}.lock"):
        atomic.append_line(folder / FILE, json.dumps(line))


def entries(sweep: Sweep) -> dict[Path, list[Entry]]:
    """By run folder, those that still hold. What is left out is added to the sweep's problems."""
    found: dict[Path, list[Entry]] = defaultdict(list)
    for folder, own in sweep.summarised_adaptations.items():
        try:
            found[folder] = [_checked(entry) for entry in own]
        except (ValueError, TypeError):
            sweep.problems[f"skipped the adaptations of {folder}, which are damaged."] = None
    for path in (folder / FILE for folder in sweep.paths if (folder / FILE).is_file()):
        for number, line in enumerate(path.read_bytes().splitlines(), 1):
            try:
                entry = parse_json(line)
                if entry["format_version"] > FORMAT_VERSION:
                    raise DomainBedError(f"{path} was written by a newer domainbed: upgrade the package.")
                folder, digest = path.parent / entry["adapted"], _checked(entry)["checkpoint"]
            except (ValueError, KeyError, TypeError):
                sweep.problems[f"skipped line {number} of {path}, which is damaged."] = None
                continue
            if digest == checkpoint_digest(folder, entry["step"]):  # else the run was trained afresh
                found[folder].append(entry)
    return found


def unshown(sweep: Sweep) -> Iterator[str]:
    """For tables that have no adapted row."""
    if methods := sorted({entry["selection"] for own in entries(sweep).values() for entry in own}):
        yield f"adapted checkpoints are not shown here: pass --adapted --selection {' '.join(methods)}."


def _checked(entry: Any) -> Entry:
    check_shape(entry, _ENTRY)
    if any(len(each.get(key, "ab")) != 2 for each in entry["outcomes"] for key in ("plugin", *MEASURES)):
        raise ValueError("not a pair")
    return entry


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


@dataclass
class _Outcomes:
    """Of one row of the tables, under one selection method."""

    # By protocol and adaptation; then by panel, target and trial.
    found: dict[tuple[str, str], dict[tuple[Panel, int, int], Outcome]] = field(default_factory=dict)
    cells: list[tuple[Panel, int, int]] = field(default_factory=list)  # all that have a checkpoint

    @property
    def panels(self) -> list[Panel]:
        adapted = {panel for own in self.found.values() for panel, _, _ in own}
        return list(dict.fromkeys(panel for panel, _, _ in self.cells if panel in adapted))

    def pairs(
        self, key: tuple[str, str], measure: str, panels: Sequence[Panel]
    ) -> list[dict[str, Any]] | None:
        """For each panel, the accuracies before and after. None unless every checkpoint has an outcome."""
        own, cells = self.found.get(key, {}), [cell for cell in self.cells if cell[0] in panels]
        if not all(cell in own for cell in cells):
            return None
        return [
            {
                f"{panel.label}, {env}, trial {trial}": own[panel, env, trial][measure]
                for at, env, trial in cells
                if at == panel and measure in own[panel, env, trial]
            }
            for panel in panels
        ]

    def accuracy(self, key: tuple[str, str], panels: Sequence[Panel], after: bool) -> Cell:
        groups = self.pairs(key, "given_classes", panels) or ()
        return Estimate.pooled({name: pair[after] for name, pair in group.items()} for group in groups)

    def gain(self, key: tuple[str, str], measure: str) -> Cell:
        if (groups := self.pairs(key, measure, self.panels)) is None:
            return None
        gains = [{name: after - before for name, (before, after) in group.items()} for group in groups]
        if not any(gains):
            return BLANK
        if measure == "worst_subject":
            return Estimate(min(gain for group in gains for gain in group.values()), {})
        return Estimate.pooled(gains)


def outcomes_by_row(collection: Collection) -> dict[tuple[Method, Row], _Outcomes]:
    stored = entries(collection.sweep)
    rows: dict[tuple[Method, Row], _Outcomes] = defaultdict(_Outcomes)
    for method, panel, row, env in collection.cells() if stored else ():
        for trial, choice in collection.choices(method, panel.target(env), row).items():
            own = rows[method, row]
            own.cells.append(cell := (panel, env, trial))
            for entry in stored.get(choice.folder, ()) if choice.folder else ():
                if (entry["selection"], entry["step"], entry["test_env"]) == (
                    choice.method,
                    choice.step,
                    env,
                ):
                    for each in entry["outcomes"]:
                        own.found.setdefault((each["protocol"], each["adaptation"]), {})[cell] = each
    for own in rows.values():
        _forget_changed_plugins(own, collection.sweep)
    return {key: own for key, own in rows.items() if own.found}


def _forget_changed_plugins(outcomes: _Outcomes, sweep: Sweep) -> None:
    for (_, name), own in outcomes.found.items():
        for cell, each in list(own.items()):
            if (
                "plugin" in each
                and (file := Path(each["plugin"][0])).is_file()
                and _digest(file) != each["plugin"][1]
            ):
                sweep.problems[
                    f"{file} has changed since {name} was measured: repeat `domainbed adapt_sweep`."
                ] = None
                del own[cell]


def full_views(collection: Collection) -> Iterator[View]:
    """For each protocol, a table with a row for each algorithm and each adaptation of it."""
    rows = outcomes_by_row(collection)
    for method, protocol in dict.fromkeys((m, key[0]) for (m, _), own in rows.items() for key in own.found):
        lines = []  # a label, the outcomes, their key, and whether the line is of the adapted models
        for (selected_by, row), own in rows.items():
            if selected_by is method and (keys := [key for key in own.found if key[0] == protocol]):
                fullest = max(keys, key=lambda key: len(own.found[key]))
                lines.append((row.label, own, fullest, False))
                lines += [(f"{row.label} + {key[1]} (adapted)", own, key, True) for key in keys]
        panels = list(dict.fromkeys(panel for _, own, _, _ in lines for panel in own.panels))
        covered = {panel.coverage: [panel] for panel in panels} | ({"Avg": panels} if panels[1:] else {})
        columns = [
            Column(
                label,
                [
                    own.accuracy(key, some, after) if set(some) <= set(own.panels) else None
                    for _, own, key, after in lines
                ],
            )
            for label, some in covered.items()
        ]
        for measure, label in MEASURES.items():
            cells = [
                (own.gain(key, measure) if own.panels == panels else None) if after else BLANK
                for _, own, key, after in lines
            ]
            if any(isinstance(cell, Estimate) for cell in cells) or measure == "given_classes":
                columns.append(_gains(label, cells))
        yield View(
            f"{_TITLE}: {protocol}", method, "Algorithm", [line[0] for line in lines], columns, adapted=True
        )


def gain_views(collection: Collection, measures: Sequence[str]) -> list[View]:
    """For each algorithm, one table of what its adaptations gain under every protocol."""
    views = []
    for (method, row), own in outcomes_by_row(collection).items():
        protocols, names = (list(dict.fromkeys(each)) for each in zip(*own.found))
        lines = {
            protocol + f": {MEASURES[measure].lower()}" * (measure != "given_classes"): [
                own.gain((protocol, name), measure) for name in names
            ]
            for protocol in protocols
            for measure in measures
            if any(
                measure in each
                for (at, _), found in own.found.items()
                if at == protocol
                for each in found.values()
            )
        }
        columns = [_gains(name, cells) for name, cells in zip(names, zip(*lines.values()))]
        subject = f"{_TITLE}: gains of {row.label} on {', '.join(panel.coverage for panel in own.panels)}"
        views.append(View(subject, method, "Adapted on", list(lines), columns, adapted=True))
    if not views:
        raise DomainBedError(
            f"no selected checkpoint of {collection.sweep} has been adapted: run `domainbed adapt_sweep` on it, "
            "with the same --selection."
        )
    return views


def _gains(label: str, cells: Sequence[Cell]) -> Column:
    return Column(label, cells, "interval", signed=True, paired=True)
