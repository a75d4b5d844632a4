"""The numbers of every table, apart from any format: results, paired differences, and regret.

A difference or a regret is a mean over pairs of target and trial, in which every dataset weighs the same, and its
interval is over those pairs. One over a few trials' means would be narrow whenever these happened to agree.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from domainbed.model_selection.base import Method, mean
from domainbed.results.collection import COSTS, Collection, Panel, Trials
from domainbed.results.rows import Row, in_row_order
from domainbed.results.statistics import Estimate, holm

BLANK: Literal[""] = ""  # a cell that has no meaning, such as a baseline's difference; None lacks its result
Cell = Estimate | int | float | None | Literal[""]  # an int is a count, and a float a p-value
Best = Literal["highest", "lowest"] | None
Spread = Literal["none", "error", "interval"]
Cells = Callable[[Panel, Row], Sequence[Trials]]


@dataclass(frozen=True)
class Table:
    method: Method
    panel: Panel | None  # None for the averages
    panels: Sequence[Panel]  # those that it covers
    columns: Sequence[str]
    rows: Mapping[Row, Sequence[Trials]]
    worst: bool = False  # whether a row ends in its worst cell, and not in its average

    @property
    def subject(self) -> str:
        return self.panel.label if self.panel else "Averages"

    @property
    def last_column(self) -> str:
        return "Worst" if self.worst else "Avg"

    def overall(self, row: Row) -> Estimate | None:
        """A row's last cell. Its spread is over the trials that have every cell."""
        cells = self.rows[row]
        if self.worst:
            return estimate(trial_minima(cells))
        if not all(cells):
            return None
        return Estimate.over_trials(trial_means(cells), mean([mean(list(cell.values())) for cell in cells]))


def tables(collection: Collection, method: Method, partial: bool = False) -> Iterator[Table]:
    worst = collection.options.metric == "worst_env"
    for panel in collection.panels:
        columns = [panel.dataset.environments[env] for env in panel.envs]
        rows = {row: collection.results(method, panel, row) for row in collection.rows}
        yield Table(method, panel, [panel], columns, rows, worst)
    if panels := collection.panels:
        rows = {
            row: [
                over_environments(collection, collection.results(method, panel, row), partial)
                for panel in panels
            ]
            for row in collection.rows
        }
        yield Table(method, None, panels, [panel.coverage for panel in panels], rows)


def estimate(cell: Trials) -> Estimate | None:
    return Estimate.over_trials(cell) if cell else None


def over_environments(collection: Collection, cells: Sequence[Trials], partial: bool = False) -> Trials:
    """A dataset's cell of the averages, from the trials that have every target or, if `partial`, any."""
    return trial_minima(cells) if collection.options.metric == "worst_env" else trial_means(cells, partial)


def trial_means(cells: Sequence[Trials], partial: bool = False) -> dict[int, float]:
    """Each trial's mean, if it has every cell or, with `partial`, over those that it has."""
    trials = sorted({trial for cell in cells for trial in cell})
    values = {trial: [cell[trial] for cell in cells if trial in cell] for trial in trials}
    return {trial: mean(found) for trial, found in values.items() if partial or len(found) == len(cells)}


def trial_minima(cells: Sequence[Trials]) -> dict[int, float]:
    """Each trial's lowest cell, if it has them all."""
    whole = (trial for trial in sorted(cells[0]) if all(trial in cell for cell in cells))
    return {trial: min(cell[trial] for cell in cells) for trial in whole}


# Paired comparisons: a row with its baseline, and a selection method with hindsight.


@dataclass(frozen=True)
class Hindsight:
    """How a selection method did, over all rows."""

    chosen: Estimate
    regret: Estimate
    gain: Estimate | None  # over the method that it is compared with
    choices: int

    @property
    def best(self) -> float:
        return self.chosen.mean + self.regret.mean


def baseline_name(collection: Collection) -> str:
    name = collection.options.baseline or (collection.rows[0].label if collection.rows else "")
    if len(distinct := set(collection.baselines.values())) == 1:
        name = distinct.pop().label
    method = collection.options.baseline_method()
    return f"{name} under {method.KEY}" if method else name


def has_baseline(collection: Collection, method: Method, row: Row) -> bool:
    """False for a baseline itself, unless another method selects for it."""
    other = collection.baselines.get(row), collection.options.baseline_method() or method
    return other[0] is not None and other != (row, method)


def difference(collection: Collection, method: Method, row: Row, panels: Sequence[Panel]) -> Estimate | None:
    """A row minus its baseline, over the trials that both have. None unless that covers every target."""
    if not has_baseline(collection, method, row):
        return None
    pairs = paired(collection, method)
    covers_all = not any(unpaired(collection, method, row, panel) for panel in panels)
    return _pooled(collection, pairs, [row], panels) if covers_all else None


def is_tie(collection: Collection, found: Estimate) -> bool:
    return found.is_constant if collection.options.record_key else found.is_tie


def p_values(collection: Collection, differences: Sequence[Cell]) -> list[tuple[float, float] | None]:
    """Each difference's p-value, alone and with Holm's correction for all of these.

    One that ties or has a single pair gets none, but counts among the comparisons that were made.
    """
    found = {
        place: None if is_tie(collection, cell) else cell.p_value
        for place, cell in enumerate(differences)
        if isinstance(cell, Estimate)
    }
    corrected = holm([1.0 if p is None else p for p in found.values()])
    both = {place: (p, adjusted) for (place, p), adjusted in zip(found.items(), corrected) if p is not None}
    return [both.get(place) for place in range(len(differences))]


def unpaired(collection: Collection, method: Method, row: Row, panel: Panel) -> list[int]:
    """The targets that some run holds out, and on which a row and its baseline share no trial."""
    cells = paired(collection, method)(panel, row)
    if collection.options.metric == "worst_env":
        return [] if any(cells) else list(panel.envs)
    return [env for env, cell in zip(panel.envs, cells) if not cell and env not in panel.never_held_out]


def paired(collection: Collection, method: Method) -> Cells:
    """Each row minus its baseline, cell by cell."""
    theirs = _results(collection, collection.options.baseline_method() or method)
    return _minus(_results(collection, method), lambda panel, row: theirs(panel, collection.baselines[row]))


def hindsight(collection: Collection, method: Method, panels: Sequence[Panel]) -> Hindsight | None:
    """Regret is the best checkpoint's result minus the chosen one's. The gain is over `gain_reference`.

    None for a method that lacks a cell which another method has, as their means could not be ranked.
    """
    ours, rows, reference = _results(collection, method), collection.rows, gain_reference(collection)
    best = _by_metric(collection, collection.best_results)
    chosen = _pooled(collection, ours, rows, panels)
    regret = _pooled(collection, _minus(best, ours), rows, panels)
    if chosen is None or regret is None or not _has_every_cell(collection, method, panels):
        return None
    gains = _minus(ours, _results(collection, reference))
    gain = _pooled(collection, gains, rows, panels) if _covers(gains, ours, rows, panels) else None
    count = sum(
        len(cell) for panel in panels for row in rows for cell in collection.results(method, panel, row)
    )
    return Hindsight(chosen, regret, None if method is reference else gain, count)


def regret_among_runs(collection: Collection, method: Method, panels: Sequence[Panel]) -> Estimate | None:
    """What is lost by the choice of run alone: the best run's result minus the chosen one's."""
    if not _has_every_cell(collection, method, panels):
        return None
    best = _by_metric(collection, lambda panel, row: collection.best_run_results(method, panel, row))
    return _pooled(collection, _minus(best, _results(collection, method)), collection.rows, panels)


def gain_reference(collection: Collection) -> Method:
    return collection.options.baseline_method() or collection.methods[0]


def _choice_counts(collection: Collection, panels: Sequence[Panel]) -> Mapping[Method, Counter[Row]]:
    """Under --compete, in how many targets and trials each method chose each recipe."""
    recipes = {(run.folder, run.algorithm): recipe for run, recipe in collection.recipes.items()}
    counts: dict[Method, Counter[Row]] = defaultdict(Counter)
    for method, panel, row, env in collection.cells():
        if panel in panels:
            choices = collection.choices(method, panel.target(env), row).values()
            counts[row.selection or method].update(
                recipes[choice.folder, choice.algorithm] for choice in choices if choice.folder
            )
    return counts


def _results(collection: Collection, method: Method) -> Cells:
    return _by_metric(collection, lambda panel, row: collection.results(method, panel, row))


def _by_metric(collection: Collection, cells: Cells) -> Cells:
    if collection.options.metric == "worst_env":
        return lambda panel, row: [trial_minima(cells(panel, row))]
    return cells


def _has_every_cell(collection: Collection, method: Method, panels: Sequence[Panel]) -> bool:
    ours = _results(collection, method)
    return all(
        _covers(ours, _results(collection, other), collection.rows, panels) for other in collection.methods
    )


def _covers(cells: Cells, others: Cells, rows: Sequence[Row], panels: Sequence[Panel]) -> bool:
    """Whether `cells` has a value wherever `others` has one."""
    return all(
        ours or not theirs
        for panel in panels
        for row in rows
        for ours, theirs in zip(cells(panel, row), others(panel, row), strict=True)
    )


def _minus(left: Cells, right: Cells) -> Cells:
    return lambda panel, row: [
        {trial: ours[trial] - theirs[trial] for trial in ours if trial in theirs}
        for ours, theirs in zip(left(panel, row), right(panel, row), strict=True)
    ]


def _pooled(
    collection: Collection, cells: Cells, rows: Sequence[Row], panels: Iterable[Panel]
) -> Estimate | None:
    """Rows share their data in a target and trial, so there they are averaged into one value."""
    groups = []
    for panel in panels:
        names = [panel.dataset.environments[env] for env in panel.envs]
        targets = ["worst"] if collection.options.metric == "worst_env" else names
        values: defaultdict[str, list[float]] = defaultdict(list)
        for row in rows:
            for target, cell in zip(targets, cells(panel, row), strict=True):
                for trial, value in cell.items():
                    values[f"{panel.label}, {target}, trial {trial}"].append(value)
        groups.append({name: mean(found) for name, found in values.items()})
    return Estimate.pooled(groups)


# The tables that `collect_results` offers.


@dataclass(frozen=True)
class Column:
    label: str
    cells: Sequence[Cell]
    spread: Spread = "none"
    signed: bool = False
    best: Best = None
    paired: bool = False  # whether its values are pairs of target and trial, and not trials


@dataclass(frozen=True)
class View:
    subject: str
    method: Method | None  # None if it covers several
    corner: str
    rows: Sequence[str]
    columns: Sequence[Column]
    adapted: bool = False  # whether its models have seen their targets

    @property
    def title(self) -> str:
        return f"{self.subject}, model selection method: {self.method.name}" if self.method else self.subject


def views(collection: Collection, kind: str, intervals: bool) -> list[View]:
    """`kind` is tables, averages, summary or regret."""
    if not (collection.panels and collection.methods):
        return []
    spread: Spread = "interval" if intervals else "error"
    if kind == "summary":
        views = [_summary(collection, spread)]
    elif kind == "regret":
        views = [_regret(collection)]
    else:
        views = [_view_of(collection, table, spread) for table in _tables(collection, kind)]
    return [*views, times_chosen(collection, collection.panels)] if collection.options.compete else views


def times_chosen(collection: Collection, panels: Sequence[Panel]) -> View:
    counts = _choice_counts(collection, panels)
    names = {panel.dataset.name for panel in panels}
    entered = [recipe for run, recipe in collection.recipes.items() if run.test_envs and run.dataset in names]
    recipes = in_row_order(entered, collection.options.algorithms)
    columns = [Column(method.KEY, [counts[method][recipe] for recipe in recipes]) for method in counts]
    return View("Times chosen, over targets and trials", None, "Recipe", [r.label for r in recipes], columns)


def _tables(collection: Collection, kind: str) -> Iterator[Table]:
    for method in collection.methods:
        *each, averages = tables(collection, method)
        yield from each if kind == "tables" else ()
        if kind == "averages" or len(each) > 1 or collection.like_upstream:
            yield averages


def _view_of(collection: Collection, table: Table, spread: Spread) -> View:
    rows, best = collection.rows, _best(collection)
    columns = [
        Column(label, [estimate(table.rows[row][place]) for row in rows], spread, best=best)
        for place, label in enumerate(table.columns)
    ]
    last: Spread = "none" if collection.like_upstream else spread
    columns.append(Column(table.last_column, [table.overall(row) for row in rows], last, best=best))
    if collection.compares:
        columns += _differences(collection, table.method, table.panels, "")
    return View(table.subject, table.method, "Algorithm", [row.label for row in rows], columns)


def _summary(collection: Collection, spread: Spread) -> View:
    rows, columns = collection.rows, []
    for method in collection.methods:
        *each, averages = tables(collection, method)
        cells = [(averages if each[1:] else each[0]).overall(row) for row in rows]
        columns.append(Column(method.KEY, cells, spread, best=_best(collection)))
    for method in collection.methods if collection.compares else ():
        columns += _differences(collection, method, collection.panels, f"{method.KEY} ")
    return View(f"Summary of {_covered(collection)}", None, "Algorithm", [row.label for row in rows], columns)


def _regret(collection: Collection) -> View:
    methods, reference = collection.methods, gain_reference(collection)
    found = [hindsight(collection, method, collection.panels) for method in methods]
    gains: list[Cell] = [
        BLANK if method is reference else each.gain if each else None for method, each in zip(methods, found)
    ]
    columns = [
        Column("Choices", [each.choices if each else 0 for each in found]),
        Column("Chosen", [each.chosen if each else None for each in found], best="highest"),
        Column("Best checkpoint", [Estimate(each.best, {}) if each else None for each in found]),
        Column(
            "Regret",
            [each.regret if each else None for each in found],
            "interval",
            best="lowest",
            paired=True,
        ),
        *_compared(collection, gains, "", reference.KEY),
    ]
    lost = [regret_among_runs(collection, method, collection.panels) for method in methods]
    if any(each and each.mean for each in lost):
        best_runs = [
            Estimate(each.chosen.mean + regret.mean, {}) if each and regret else None
            for each, regret in zip(found, lost)
        ]
        columns[2:2] = [
            Column("Best run", best_runs),
            Column("Regret among runs", lost, "interval", best="lowest", paired=True),
        ]
    subject = f"Regret in hindsight on {_covered(collection)}"
    return View(subject, None, "Selection", [method.KEY for method in methods], columns)


def _differences(
    collection: Collection, method: Method, panels: Sequence[Panel], prefix: str
) -> list[Column]:
    cells: list[Cell] = [
        difference(collection, method, row, panels) if has_baseline(collection, method, row) else BLANK
        for row in collection.rows
    ]
    return _compared(collection, cells, prefix, baseline_name(collection))


def _compared(collection: Collection, cells: Sequence[Cell], prefix: str, baseline: str) -> list[Column]:
    """A column of differences and, on request, one of their p-values."""
    columns = [Column(f"{prefix}vs {baseline}", cells, "interval", signed=True, paired=True)]
    if collection.options.p_values:
        tested = zip(cells, p_values(collection, cells))
        corrected: list[Cell] = [BLANK if cell == BLANK else p[1] if p else None for cell, p in tested]
        columns.append(Column(f"{prefix}p (Holm)", corrected, signed=True))
    return columns


def _best(collection: Collection) -> Best:
    key = collection.options.record_key
    return "lowest" if key in COSTS else None if key else "highest"


def _covered(collection: Collection) -> str:
    return ", ".join(panel.coverage for panel in collection.panels)
