"""Print a sweep's tables under each selection method, and save them in its folder."""

import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from domainbed.errors import DomainBedError, warn
from domainbed.model_selection.base import Method, Record
from domainbed.results import adapted, layout, tidy
from domainbed.results.collection import Options, collect
from domainbed.results.layout import format_mean
from domainbed.results.notes import explain
from domainbed.results.sweep import Sweep
from domainbed.results.tables import views
from domainbed.scripts._command import Argv, Parser, command
from domainbed.scripts._reading_flags import (
    add_inputs_flag,
    add_selection_flags,
    add_table_flags,
    reading_options,
)
from domainbed.system import atomic, outputs

__all__ = ["format_mean", "main", "print_results_tables", "print_table"]

_FORMATS = {
    "text": (layout.as_text, "results.txt"),
    "latex": (layout.as_latex, "results.tex"),
    "booktabs": (layout.as_booktabs, "results_booktabs.tex"),
    "markdown": (layout.as_markdown, "results.md"),
    "csv": (tidy.as_csv, "results.csv"),
    "json": (tidy.as_json, "results.json"),
}
_SINGLE_TABLES = {
    "summary": "print one table, of rows by selection method",
    "averages": "print only each method's table of rows by dataset",
    "regret": "print one table of how far each selection method falls short of the best checkpoint",
}


def print_table(
    table: Sequence[Sequence[Any]],
    header_text: str,
    row_labels: Sequence[str],
    col_labels: Sequence[str],
    colwidth: int = 10,
    latex: bool = True,
) -> None:
    """Print a table in DomainBed's layout. `col_labels` is the whole header; cells are cut to `colwidth`."""
    header = [layout.bold(str(label).replace("%", r"\%")) for label in col_labels] if latex else col_labels
    rows = [header, *([label, *row] for label, row in zip(row_labels, table))]
    grid = [
        [(f"{cell:.10f}" if isinstance(cell, float) else str(cell))[:colwidth] for cell in row]
        for row in rows
    ]
    widths = [colwidth] * max(map(len, grid))
    if latex:
        print(layout.centred(layout.tabular(grid, widths)), end="")
    else:
        print(layout.text_grid(header_text, grid, widths), end="")


def print_results_tables(records: Iterable[Record], selection_method: Method, latex: bool) -> None:
    """Print one method's table for each dataset in `records`, then the averages."""
    collection = collect(Sweep.of_records(records), Options(selection=[selection_method]))
    print(layout.method_tables(collection, selection_method, latex), end="")


def _parser() -> Parser:
    parser = Parser("collect_results", __doc__)
    add = parser.add_argument
    add_inputs_flag(parser)
    add("--latex", action="store_true", help="the same as --format latex")
    add("--auto_lr", action="store_true", help="tabulate train_autolr's runs")
    parser.end_of_upstream_flags()
    add("--format", choices=_FORMATS, help="what to print and save (text); booktabs is LaTeX for a paper")
    add("--output", type=Path, metavar="FILE", help="save what is printed here, and nothing in --input_dir")
    add("--intervals", action="store_true", help="show 95%% intervals in place of standard errors")
    add_selection_flags(parser)
    add_table_flags(parser, record_keys=True)
    add("--p_values", action="store_true", help="test each row against the baseline, with Holm's correction")
    one_of = parser.add_mutually_exclusive_group()
    for kind, meaning in _SINGLE_TABLES.items():
        one_of.add_argument(
            f"--{kind}", dest="kind", action="store_const", const=kind, default="tables", help=meaning
        )
    one_of.add_argument(
        "--adapted",
        nargs="*",
        choices=adapted.MEASURES,
        help="print only what adapting gains, by protocol, in these measures (all)",
    )
    return parser


@command
def main(argv: Argv) -> None:
    flags = _parser().parse(argv)
    if flags.latex and flags.format not in (None, "latex"):
        raise DomainBedError(f"--latex contradicts --format {flags.format}: give one of them.")
    if flags.adapted is not None:
        flags.kind = "adapted"
        if flags.metric not in (None, "accuracy"):
            raise DomainBedError(f"--adapted has accuracies only: leave out --metric {flags.metric}.")
    if flags.auto_lr:
        flags.selection = [*(flags.selection or ()), "auto_lr"]
    form = flags.format or ("latex" if flags.latex else "text")
    options = reading_options(
        flags, own_layout=flags.kind != "tables" or flags.intervals or form == "booktabs"
    )
    if flags.kind == "regret" and options.record_key:
        raise DomainBedError(
            f"--regret measures what is lost on the target, and --metric {options.record_key} is a record key: "
            "give one of them."
        )
    sweep = Sweep.open(flags.input_dir)
    if flags.output:
        outputs.check_output(flags.output, outputs.TABLES, inputs=[*sweep.paths, *map(Path, flags.plugins)])

    collection = collect(sweep, options, best_runs=flags.kind == "regret")
    render, file_name = _FORMATS[form]
    # CSV and JSON have a richer form of their own for the full tables.
    own_form = flags.kind == "tables" and form in ("csv", "json")
    if flags.kind == "adapted":
        shown = adapted.gain_views(collection, flags.adapted or list(adapted.MEASURES))
    else:
        shown = [] if own_form else views(collection, flags.kind, flags.intervals)
    if shown and flags.kind == "tables" and options.metric == "accuracy":
        shown += adapted.full_views(collection)
    text = render(collection, shown)
    lines = explain(collection)
    if flags.kind == "tables" and not any(view.adapted for view in shown):
        lines += adapted.unshown(sweep)
    if flags.output:
        atomic.write_text(flags.output, text)
    elif sweep.folder and collection.panels and flags.kind == "tables":
        path = sweep.folder / file_name
        try:
            if outputs.may_write(path, outputs.TABLES):
                atomic.write_text(path, text)
            else:
                lines.append(f"the tables were not saved to {path}, which is not ours: give --output.")
        except OSError as error:
            lines.append(f"the tables were not saved to {path}: {error.strerror}.")
    print(text, end="", flush=True)
    for line in lines:
        warn(line)


if __name__ == "__main__":
    sys.exit(main())
