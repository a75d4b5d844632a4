"""Write a sweep's tables, comparisons and figures as one HTML file that needs no network."""

import os
import sys
from pathlib import Path

from domainbed.errors import DomainBedError, counted
from domainbed.results.sweep import Sweep
from domainbed.scripts._command import Argv, Parser, command
from domainbed.scripts._reading_flags import (
    add_inputs_flag,
    add_selection_flags,
    add_table_flags,
    reading_options,
)
from domainbed.system import atomic, outputs


@command
def main(argv: Argv) -> None:
    parser = Parser("report", __doc__)
    add_inputs_flag(parser)
    parser.add_argument("--output", type=Path, help="the file to write (report.html in --input_dir)")
    parser.add_argument(
        "--figures", type=Path, metavar="DIR", help="also write each figure here, as PDF and SVG"
    )
    add_selection_flags(parser)
    add_table_flags(parser)
    flags = parser.parse(argv)
    options = reading_options(flags, own_layout=True)
    sweep = Sweep.open(flags.input_dir)
    output = flags.output or sweep.folder or Path()
    if output.is_dir():
        output /= "report.html"
    if not output.parent.is_dir():
        raise DomainBedError(f"cannot write in {output.parent}: give an --output in a writable folder.")
    outputs.check_output(output, outputs.REPORT, inputs=[*sweep.paths, *map(Path, flags.plugins)])
    if flags.figures:
        if flags.figures.exists() and not (flags.figures.is_dir() and os.access(flags.figures, os.W_OK)):
            raise DomainBedError(f"--figures {flags.figures} is not a writable folder: name another.")
        flags.figures.mkdir(parents=True, exist_ok=True)

    # After the checks, as matplotlib is slow to import.
    from domainbed.results.report.canvas import Gallery
    from domainbed.results.report.page import render

    gallery = Gallery(flags.figures)
    atomic.write_text(output, render(sweep, options, gallery))
    print(f"Wrote {output}")
    if flags.figures:
        print(f"Wrote {counted(len(gallery), 'figure')} to {flags.figures}, each as PDF and SVG")


if __name__ == "__main__":
    sys.exit(main())
