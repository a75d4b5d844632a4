"""Tables laid out for reading: DomainBed's text and LaTeX, and Markdown."""

from collections.abc import Iterator, Sequence

from domainbed.model_selection.lookup import Method
from domainbed.results.collection import Collection
from domainbed.results.escaping import for_latex, for_markdown, printable
from domainbed.results.tables import Table, format_row, tables

Grid = Sequence[Sequence[str]]  # the header, then the rows

_DATASET_WIDTH, _AVERAGES_WIDTH = 20, 25


def as_text(collection: Collection) -> str:
    body = (method_tables(collection, method, latex=False) for method in collection.methods)
    return "".join([*(f"{line}\n" for line in _preamble(collection)), *body])


def as_latex(collection: Collection) -> str:
    lines = [
        r"\documentclass{article}",
        *(rf"\usepackage{{{package}}}" for package in ("booktabs", "adjustbox")),
        r"\begin{document}",
        r"\section{Full DomainBed results}",
        *(f"% {line}" for line in _preamble(collection)),
    ]
    parts = [f"{line}\n" for line in lines]
    for method in collection.methods if collection.panels else ():
        parts += [f"\n\\subsection{{Model selection: {for_latex(method.name)}}}\n"]
        parts += [method_tables(collection, method, latex=True)]
    return "".join([*parts, "\\end{document}\n"])


def as_markdown(collection: Collection) -> str:
    blocks = list(_preamble(collection))
    for method in collection.methods if collection.panels else ():
        blocks.append(f"## Model selection: {for_markdown(method.name)}")
        for table in tables(collection, method):
            grid = [[for_markdown(label) for label in _header(table)]]
            for name, cells in table.rows.items():
                grid.append([for_markdown(name), *(c.replace("+/-", "±") for c in format_row(cells, False))])
            widths = _widths(grid, 4)
            grid.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
            lines = ("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in grid)
            blocks += [f"### {for_markdown(table.subject)}", "\n".join(lines)]
    return "\n\n".join(blocks) + "\n"


def method_tables(collection: Collection, method: Method, latex: bool) -> str:
    """One method's tables. Columns have DomainBed's widths, and grow where it would cut a name."""
    escape = for_latex if latex else printable
    parts = []
    for table in tables(collection, method):
        header = [bold(escape(label)) if latex else escape(label) for label in _header(table)]
        grid = [header, *([escape(name), *format_row(cells, latex)] for name, cells in table.rows.items())]
        widths = _widths(grid, _DATASET_WIDTH if table.panel else _AVERAGES_WIDTH)
        if latex:
            parts.append(f"\n\\subsubsection{{{escape(table.subject)}}}\n" + latex_grid(grid, widths))
        else:
            title = (
                f"{'Dataset: ' if table.panel else ''}{table.subject}, model selection method: {method.name}"
            )
            parts.append(text_grid(escape(title), grid, widths))
    return "".join(parts)


def text_grid(title: str, grid: Grid, widths: Sequence[int]) -> str:
    rows = ("  ".join(map(str.ljust, row, widths)) + " \n" for row in grid)
    return "".join([f"\n-------- {title}\n", *rows])


def latex_grid(grid: Grid, widths: Sequence[int]) -> str:
    header, *rows = (" & ".join(map(str.ljust, row, widths)) + r" \\" for row in grid)
    columns = "l" + "c" * (len(grid[-1]) - 1)
    opening = [
        "",
        r"\begin{center}",
        r"\adjustbox{max width=\textwidth}{%",
        rf"\begin{{tabular}}{{{columns}}}",
    ]
    closing = [r"\bottomrule", r"\end{tabular}}", r"\end{center}", ""]
    return "\n".join([*opening, r"\toprule", header, r"\midrule", *rows, *closing])


def bold(latex: str) -> str:
    return rf"\textbf{{{latex}}}"


def _preamble(collection: Collection) -> Iterator[str]:
    yield f"Total records: {collection.total_records}"
    if collection.options.test_split == "all":
        yield "Accuracy is on the whole of each test environment."


def _header(table: Table) -> list[str]:
    return ["Algorithm", *table.columns, "Avg"]


def _widths(grid: Grid, least: int) -> list[int]:
    return [max(least, *map(len, column)) for column in zip(*grid)]
