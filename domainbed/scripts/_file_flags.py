"""What `prepare`, `export` and `predict` share in reading and writing users' files."""

import argparse
import sys
from collections.abc import Iterable
from pathlib import Path

from domainbed.errors import DomainBedError
from domainbed.preparing.recipe import FileFormat


def add_file_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--encoding", help="of text files (their byte-order mark's, else UTF-8, else Windows-1252)")
    add("--decimal", metavar="MARK", help="the decimal mark, . or , (as each file's numbers show)")
    add("--time_format", help="of the time column, as for strptime: '%%d/%%m/%%Y %%H:%%M:%%S'")
    add("--columns", nargs="+", metavar="NAME", help="names for the columns of files that have no header")


def file_format(args: argparse.Namespace) -> FileFormat:
    return FileFormat(
        encoding=args.encoding, decimal=args.decimal, time_format=args.time_format, columns=args.columns
    )


def check_output(output: Path, inputs: Iterable[Path]) -> None:
    """Refuse to write over a folder or an input, and make the folder to write in."""
    if output.is_dir():
        raise DomainBedError(f"--output {output} is a folder: name a file.")
    if output.exists() and any(path.exists() and output.samefile(path) for path in inputs):
        raise DomainBedError(f"--output {output} would overwrite an input: name another file.")
    output.parent.mkdir(parents=True, exist_ok=True)


def show(lines: Iterable[str]) -> None:
    encoding = sys.stdout.encoding or "utf-8"  # a console may lack the letters of a class's name
    print("\n".join(lines).encode(encoding, "backslashreplace").decode(encoding))
