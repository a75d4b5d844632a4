"""Rows of a table, for scripts that people write themselves."""

from collections.abc import Iterable

import numpy as np


def print_row(row: Iterable[object], colwidth: int = 10, latex: bool = False) -> None:
    """Cells are padded or cut to `colwidth`. Floats get ten decimals first."""
    cells = (f"{cell:.10f}" if isinstance(cell, float | np.floating) else str(cell) for cell in row)
    line = (" & " if latex else "  ").join(cell[:colwidth].ljust(colwidth) for cell in cells)
    print(line, r"\\" if latex else "")


def print_separator() -> None:
    print("=" * 80)
