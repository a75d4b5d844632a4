"""The formats in which machine learning's datasets are shared: ARFF and svmlight."""

import csv
import html
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from domainbed.errors import DomainBedError, one_line
from domainbed.preparing.cells import BLOCK_BYTES, TITLE_ROWS, Block, Table
from domainbed.preparing.names import as_number
from domainbed.preparing.recipe import check_column_count
from domainbed.preparing.text import open_text

_SVMLIGHT_LINE = re.compile(r"[-+\d.eE]+(\s+qid:\d+)?(\s+\d+:[-+\w.]+)+")
_QUOTED = re.compile(r"'[^']*'|\"[^\"]*\"")
_FEATURE = re.compile(r"feature_(\d{1,9})")


def read_arff(path: Path, encoding: str | None) -> tuple[pa.Table, list[int]]:
    """The cells, and the places of the nominal attributes."""
    from scipy.io.arff import loadarff

    with open_text(path, encoding) as file:
        # SciPy keeps nominal values as ASCII.
        lines = (line.replace("&", "&#38;").encode("ascii", "xmlcharrefreplace").decode() for line in file)
        text = "".join(line.strip() + "\n" for line in lines)
    try:
        rows, attributes = loadarff(io.StringIO(text))
    except (OSError, ValueError, IndexError, NotImplementedError, StopIteration, csv.Error) as error:
        raise DomainBedError(
            f"{path} cannot be read as ARFF ({one_line(error)}). Mend it, or, if it is sparse or has string "
            "attributes, save it as CSV."
        ) from None
    data = re.split(r"(?im)^@data.*$", text, maxsplit=1)[-1].splitlines()
    for line in (line for line in data if not line.startswith("%")):  # SciPy passes over spare cells
        if _QUOTED.sub("x", line).rstrip(",").count(",") >= len(attributes.names()):
            raise DomainBedError(
                f"{path}: {line[:60]!r} has more cells than there are attributes. Mend the row."
            )
    nominal = [place for place, kind in enumerate(attributes.types()) if kind == "nominal"]
    columns = [rows[name] for name in attributes.names()]
    for place in nominal:
        values, which = np.unique(columns[place], return_inverse=True)
        names = ["" if value == b"?" else html.unescape(value.decode()) for value in values]
        columns[place] = pa.array(names, pa.string()).take(which)
    return pa.table(columns, names=list(map(html.unescape, attributes.names()))), nominal


def is_svmlight(path: Path, encoding: str | None) -> bool:
    """It has no ending of its own, so its first row with a feature tells."""
    with open_text(path, encoding) as file:
        lines = (line.partition("#")[0].strip() for line in itertools.islice(file, TITLE_ROWS))
        first = next((line for line in lines if line and as_number(line) is None), "")
    return bool(_SVMLIGHT_LINE.fullmatch(first))


class SvmlightTable(Table):
    """The columns are `label`, perhaps `query_id`, and `feature_N`. A feature that is not written is 0."""

    def __init__(self, path: Path, wanted: Sequence[str], encoding: str | None) -> None:
        from sklearn.datasets import load_svmlight_file

        with open_text(path, encoding) as file:
            text = io.BytesIO(file.read().encode())
        try:
            self._features, labels, queries = load_svmlight_file(text, zero_based=True, query_id=True)
        except (ValueError, OverflowError) as error:
            raise DomainBedError(f"{path} cannot be read as svmlight ({one_line(error)}): mend it.") from None
        asked = [int(found[1]) for found in map(_FEATURE.fullmatch, wanted) if found]
        self._first = min([1, *asked, self._features.indices.min(initial=1)])
        width = max([self._features.shape[1] - 1, *asked]) + 1
        check_column_count(path, width)
        self._features.resize(len(labels), width)
        self._roles = {"label": labels} | ({"query_id": queries} if len(queries) == len(labels) else {})
        super().__init__(path, [*self._roles, *(f"feature_{number}" for number in range(self._first, width))])

    def _read(self) -> Iterator[Block]:
        size = max(1, BLOCK_BYTES // len(self.names))
        for start in range(0, self._features.shape[0], size):
            features = self._features[start : start + size, self._first :].toarray()
            columns = [*(cells[start : start + size] for cells in self._roles.values()), *features.T]
            yield Block(list(map(pa.array, columns)), start + 1 + np.arange(len(features)))
