"""Small multiples in the page's style, saved as SVG that the page embeds."""

import base64
import contextlib
import io
import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from domainbed.results.escaping import printable

INK, MUTED, FAINT = "#1c2430", "#5b6675", "#c3cad4"

# Okabe and Ito's colours, then Tol's: told apart with any colour vision.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#332288", "#999933", "#882255")
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a name with dollar signs is not a formula
    "svg.fonttype": "none",
    "svg.hashsalt": "domainbed",
    "font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"],
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.titley": 1.0,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": FAINT,
    "axes.labelcolor": MUTED,
    "axes.axisbelow": True,
    "grid.color": "#eceff3",
    "text.color": INK,
    **{f"{axis}tick.color": FAINT for axis in "xy"},
    **{f"{axis}tick.labelcolor": MUTED for axis in "xy"},
}
_WIDTH, _COLUMNS, _GAP, _TITLE = 11.0, 4, 0.5, 0.32  # inches


class LegendEntry(NamedTuple):
    glyph: str
    colour: str
    label: str


@dataclass(frozen=True)
class Picture:
    title: str
    caption: str
    legend: Sequence[LegendEntry]
    uri: str


def colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


def shortened(name: str, limit: int) -> str:
    """A label that fits. The middle goes, as similar names tend to differ at an end."""
    name = printable(name)
    return name if len(name) <= limit else f"{name[: limit // 2]}…{name[1 - limit // 2 :]}"


@contextlib.contextmanager
def page_style() -> Iterator[None]:
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        # The browser draws the text, with its own fonts.
        warnings.filterwarnings("ignore", message="Glyph .* missing|Matplotlib currently does not support")
        yield


def small_multiples(
    titles: Sequence[str], y_label: str, height: float = 1.75, left: float = 0.62, below: float = 0.48
) -> tuple[Figure, list[Axes]]:
    """Titled axes in rows of four. They are placed by hand: a layout engine would draw everything twice."""
    pitch = _TITLE + height + below
    total = pitch * math.ceil(len(titles) / _COLUMNS)
    width = (_WIDTH - left - 0.2 - _GAP * (_COLUMNS - 1)) / _COLUMNS
    figure = Figure(figsize=(_WIDTH, total))
    for index, title in enumerate(titles):
        row, column = divmod(index, _COLUMNS)
        x, y = left + column * (width + _GAP), total - (row + 1) * pitch + below
        axes = figure.add_axes((x / _WIDTH, y / total, width / _WIDTH, height / total))
        axes.set_title(title)
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_locator(MaxNLocator(int(3.5 * height), steps=[1, 2, 5, 10]))
        axes.xaxis.set_label_coords(0.5, -(below - 0.2) / height)
        axes.yaxis.set_label_coords(-(left - 0.18) / width, 0.5)
        axes.grid(axis="y")
        if column == 0:
            axes.set_ylabel(y_label)
    return figure, figure.axes


def as_uri(figure: Figure) -> str:
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
