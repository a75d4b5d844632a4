"""Tables laid out as text, Markdown and LaTeX. DomainBed's own layout is kept byte for byte."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from domainbed.model_selection.base import Method, mean
from domainbed.results.collection import COSTS, METRICS, Collection, Trials
from domainbed.results.escaping import for_latex, for_markdown, printable
from domainbed.results.statistics import Estimate, standard_error
from domainbed.results.tables import Column, View, is_tie, tables
from domainbed.runs.folder import RunState

Grid = Sequence[Sequence[str]]  # the header, then the rows
MISSING = "X"
_DATASET_WIDTH, _AVERAGES_WIDTH = 20, 25


def bold(latex: str) -> str:
    return rf"\textbf{{{latex}}}"


class _Dialect(NamedTuple):
    escape: Callable[[str], str]
    plus_minus: str
    minus: str = "-"
    emphasise: Callable[[str], str] = str


_TERMINAL_WIDTH = 100  # fixed, so that a saved table does not depend on the window
_TEXT = _Dialect(printable, "+/-")
_MARKDOWN = _Dialect(for_markdown, "±")
_LATEX = _Dialect(for_latex, r"$\pm$", "$-$", bold)


def as_text(collection: Collection, views: Sequence[View]) -> str:
    parts = [f"{line}\n" for line in _preamble(collection, views)]
    if collection.like_upstream:
        parts += [method_tables(collection, method, latex=False) for method in collection.methods]
    for view in _in_our_layout(collection, views):
        parts += [
            _text_table(collection, block) for block in ([view] if view.method else _blocks(collection, view))
        ]
    return "".join(parts)


def as_markdown(collection: Collection, views: Sequence[View]) -> str:
    blocks, method = list(map(for_markdown, _preamble(collection, views))), None
    for view in views:
        if view.method not in (None, method) and (method := view.method):
            blocks.append(f"## Model selection: {for_markdown(method.name)}")
        grid = _grid(collection, view, _MARKDOWN)
        widths = _widths(grid, 4)
        grid.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
        lines = ("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in grid)
        blocks += [f"{'###' if view.method else '##'} {for_markdown(view.subject)}", "\n".join(lines)]
    return "\n\n".join(blocks) + "\n"


def as_booktabs(collection: Collection, views: Sequence[View]) -> str:
    """Bare tabulars, to `\\input` into a paper's own table environment."""
    lines = [r"% Needs \usepackage{booktabs}.", *(f"% {line}" for line in _legend(collection, views))]
    for view in views:
        lines += ["", f"% {printable(view.title)}", _tabular(collection, view)]
    return "\n".join(lines) + "\n"


def as_latex(collection: Collection, views: Sequence[View]) -> str:
    """A whole document."""
    lines = [
        r"\documentclass{article}",
        *(rf"\usepackage{{{package}}}" for package in ("booktabs", "adjustbox")),
        r"\begin{document}",
        r"\section{Full DomainBed results}",
        *(f"% {line}" for line in _preamble(collection, views)),
    ]
    parts = [f"{line}\n" for line in lines]
    if collection.like_upstream:
        for method in collection.methods if collection.panels else ():
            parts += [f"\n\\subsection{{Model selection: {for_latex(method.name)}}}\n"]
            parts += [method_tables(collection, method, latex=True)]
    for view in _in_our_layout(collection, views):
        parts += [f"\n\\subsection{{{for_latex(view.title)}}}\n", centred(_tabular(collection, view))]
    return "".join([*parts, "\\end{document}\n"])


def _in_our_layout(collection: Collection, views: Sequence[View]) -> list[View]:
    return [view for view in views if view.adapted or not collection.like_upstream]


def _preamble(collection: Collection, views: Sequence[View]) -> Iterator[str]:
    yield f"Total records: {collection.total_records}"
    yield from _legend(collection, views)


def _text_table(collection: Collection, view: View) -> str:
    grid = _grid(collection, view, _TEXT)
    return text_grid(printable(view.title), grid, [width + 1 for width in _widths(grid, 4)])


def _blocks(collection: Collection, view: View) -> list[View]:
    """A table cut to fit a terminal: between its results and its differences, and then wherever it must be."""

    def fits(columns: Sequence[Column]) -> bool:
        return (
            len(_text_table(collection, replace(view, columns=columns)).splitlines()[-1]) <= _TERMINAL_WIDTH
        )

    if fits(view.columns):
        return [view]
    groups: list[list[Column]] = []
    for column in view.columns:
        if groups and groups[-1][-1].signed == column.signed and fits([*groups[-1], column]):
            groups[-1].append(column)
        else:
            groups.append([column])
    subjects = [view.subject, *[f"{view.subject}, continued"] * (len(groups) - 1)]
    return [replace(view, subject=subject, columns=group) for subject, group in zip(subjects, groups)]


def _tabular(collection: Collection, view: View) -> str:
    grid = _grid(collection, view, _LATEX)
    return tabular(grid, _widths(grid, 4))


def _grid(collection: Collection, view: View, dialect: _Dialect) -> list[list[str]]:
    header = [dialect.escape(label) for label in (view.corner, *(column.label for column in view.columns))]
    body = zip(
        map(dialect.escape, view.rows), *(_texts(collection, column, dialect) for column in view.columns)
    )
    return [header, *map(list, body)]


def _texts(collection: Collection, column: Column, dialect: _Dialect) -> Iterator[str]:
    as_recorded, sign = collection.options.record_key, "+" * column.signed
    # An interval may reach past what a fraction can be.
    least, most = (-math.inf, math.inf) if as_recorded else (-1 if column.signed else 0, 1)

    def number(value: float, centre: float) -> str:
        text = f"{value:{sign}z{_digits(centre or value)}}" if as_recorded else f"{100 * value:{sign}z.1f}"
        return text.replace("-", dialect.minus)

    # Rows that read the same are equally best.
    means = [cell.mean for cell in column.cells if isinstance(cell, Estimate)]
    top = (max if column.best == "highest" else min)(means) if column.best and means[1:] else None
    for cell in column.cells:
        if isinstance(cell, float):
            yield dialect.escape("<0.001") if cell < 0.001 else f"{cell:.3f}"
            continue
        if not isinstance(cell, Estimate):
            yield MISSING if cell is None else str(cell)
            continue
        text = number(cell.mean, cell.mean)
        if top is not None and text == number(top, top):
            text = dialect.emphasise(text)
        if column.spread == "error" and cell.error is not None:
            text += f" {dialect.plus_minus} {number(cell.error, cell.mean)}"
        elif column.spread == "interval" and is_tie(collection, cell):
            text += " [tie]"
        elif column.spread == "interval" and cell.interval:
            low, high = cell.interval
            reach = max(abs(low), abs(high))
            text += f" [{number(max(low, least), reach)}, {number(min(high, most), reach)}]"
        yield text


def _digits(value: float) -> str:
    """The format that gives `value` three significant digits, and keeps all of a count such as a step."""
    exponent = int(f"{value:.2e}".partition("e")[2] or 0)
    return f".{max(0, 2 - exponent)}f" if -5 < exponent < 7 else ".2e"


def _legend(collection: Collection, views: Sequence[View]) -> Iterator[str]:
    """What a reader must be told of the numbers."""
    options = collection.options
    if any(run.state is RunState.STOPPED for run in collection.sweep.runs):
        yield "The search was cut short by successive halving."
    if options.test_split == "all" and not options.record_key:
        yield f"{'Macro-F1' if options.reads_f1 else 'Accuracy'} is on the whole of each test environment."
    if any(view.adapted for view in views):
        yield "An adapted model is given one part of each subject's data, and tested on another."
        yield "Its gains are over the same model unadapted, with a 95% interval over targets and trials."
        yield "A number of labels is the most that a class gets: one with fewer examples labels all that it has."
    if collection.like_upstream:
        return
    if key := options.record_key:
        meaning = f" ({COSTS[key]})" if key in COSTS else ""
        yield f"Results are {printable(key)}{meaning}, as recorded at the selected checkpoint."
    elif options.metric == "worst_env":
        yield "Results are accuracies, in percent. A dataset's is that of its worst environment in each trial."
    else:
        yield f"Results are the {METRICS[options.metric]}, in percent."
    columns = [
        column
        for view in views
        for column in view.columns
        if any(isinstance(cell, Estimate) and len(cell.values) > 1 for cell in column.cells)
    ]
    if any(column.spread == "error" for column in columns):
        yield "A mean over trials is followed by its standard error."
    if any(column.spread == "interval" and not column.paired for column in columns):
        yield "A mean over trials is followed by its 95% interval."
    if any(column.paired for column in columns):
        yield (
            f"Differences and regrets are paired by {options.paired_by} and trial, "
            "with a 95% interval over those pairs."
        )
    with_intervals = (cell for column in columns if column.spread == "interval" for cell in column.cells)
    if any(isinstance(cell, Estimate) and is_tie(collection, cell) for cell in with_intervals):
        yield "A tie is among values too alike to show their noise, so it has no interval."
    if options.p_values:
        yield "p is of a two-sided paired t-test, corrected by Holm for the rows of its column."
        yield "A difference without an interval has no p."


# DomainBed's layout, and the pieces that ours shares with it.


def method_tables(collection: Collection, method: Method, latex: bool) -> str:
    """One method's tables. Columns have DomainBed's widths, and grow where it would cut a name."""
    escape = for_latex if latex else printable
    parts = []
    # DomainBed averages whichever targets a trial has, and its own folders give the tables that it gives.
    for table in tables(collection, method, partial=collection.sweep.is_upstreams):
        header = [escape(label) for label in ("Algorithm", *table.columns, "Avg")]
        body = ([escape(row.label), *_format_row(cells, latex)] for row, cells in table.rows.items())
        grid = [list(map(bold, header)) if latex else header, *body]
        widths = _widths(grid, _DATASET_WIDTH if table.panel else _AVERAGES_WIDTH)
        if latex:
            parts.append(f"\n\\subsubsection{{{escape(table.subject)}}}\n" + centred(tabular(grid, widths)))
        else:
            title = (
                f"{'Dataset: ' if table.panel else ''}{table.subject}, model selection method: {method.name}"
            )
            parts.append(text_grid(escape(title), grid, widths))
    return "".join(parts)


def _format_row(cells: Sequence[Trials], latex: bool) -> list[str]:
    """A row's cells and then their average, which any missing cell makes missing."""
    formatted = [format_mean(list(cell.values()), latex) for cell in cells]
    means = [centre for centre, _, _ in formatted if centre is not None]
    average = f"{sum(means) / len(means):.1f}" if len(means) == len(cells) else MISSING
    return [*(text for _, _, text in formatted), average]


def format_mean(data: Sequence[float], latex: bool) -> tuple[float | None, float | None, str]:
    """Accuracies' mean and standard error in percent, and the text of their cell."""
    if len(data) == 0:
        return None, None, MISSING
    centre, error = 100 * mean(list(data)), 100 * standard_error(list(data))
    sign = r"$\pm$" if latex else "+/-"
    return centre, error, f"{centre:.1f} {sign} {error:.1f}"


def text_grid(title: str, grid: Grid, widths: Sequence[int]) -> str:
    rows = ("  ".join(map(str.ljust, row, widths)) + " \n" for row in grid)
    return "".join([f"\n-------- {title}\n", *rows])


def tabular(grid: Grid, widths: Sequence[int]) -> str:
    header, *rows = (" & ".join(map(str.ljust, row, widths)) + r" \\" for row in grid)
    opening = rf"\begin{{tabular}}{{l{'c' * (len(grid[-1]) - 1)}}}"
    return "\n".join([opening, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"])


def centred(latex: str) -> str:
    """A tabular, shrunk to the page's width if need be."""
    return "\n".join(
        ["", r"\begin{center}", r"\adjustbox{max width=\textwidth}{%", latex + "}", r"\end{center}", ""]
    )


def _widths(grid: Grid, least: int) -> list[int]:
    return [max(least, *map(len, column)) for column in zip(*grid)]
