"""A time column as numbers, and what its steps show: the usual one, what is a gap, and their unit."""

import itertools
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from domainbed.preparing.cells import BadCell, NumberReader, first_true, looks_numeric, without_missing
from domainbed.preparing.recipe import TICKS_PER_SECOND, FileFormat

STEPS_TO_JUDGE = 1000
OTHER_RATE = 1.15  # times, which tells 50 Hz from 60
SAME_RATE = 1.1  # two clocks of one nominal rate differ by less
_PLAUSIBLE_RATES = (0.2, 11)  # times the expected one. Under another unit a rate is off a thousandfold
_STEPS_TO_COMPARE = 30
_TICKS_TO_COMPARE = 5
_LONGEST_SKIP = 3.5  # usual steps: up to two ticks are skipped
_DAYS = (
    "%Y/%m/%d", "%Y.%m.%d", "%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%m-%Y", "%m-%d-%Y", "%d/%m/%y",
    "%m/%d/%y", "%d.%m.%y", "%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y", "%B %d, %Y", "",
)  # fmt: skip
_HOURS = ("%H:%M:%S.%f", "%H:%M:%S.%f%z", "%I:%M:%S.%f %p", "%H:%M", "%I:%M %p", "%M:%S.%f", "")
DATE = r"\d{1,2}[-/.]\d{1,2}[-/.]\d\d(\d\d)?\b|\d{4}[-/.]\d{1,2}[-/.]\d{1,2}"
TIME_OF_DAY = r"\d{1,2}:\d\d:\d\d([.,:]\d+)?( [AP]M)?|\d\d:\d\d|\d{1,2}:\d\d [AP]M"


def are_spelt(cells: pa.Array, spelling: str) -> bool:
    """Whether the first filled cells fit a regular expression, but for a few, such as a total's title."""
    if cells.type != pa.string():
        return False
    filled = without_missing(cells.slice(0, STEPS_TO_JUDGE)).drop_null()
    return pc.match_substring_regex(filled, f"^({spelling})$").true_count > 0.9 * len(filled)


class TimeReader:
    """Reads the times of one file. Dates are counted from the first, to keep their precision."""

    def __init__(self, file_format: FileFormat) -> None:
        self._given_format = file_format.time_format
        self._numbers = NumberReader(file_format.decimal, ",")
        self._numeric = False
        self._origins: dict[str, Any] = {}  # the file's first time, under each format that still fits
        self.in_seconds = False

    @property
    def origin(self) -> float:
        """What to add to the times read so far, to compare them with another file's."""
        return next(iter(self._origins.values())).timestamp() if self._origins else 0.0

    def read(self, cells: pa.Array) -> np.ndarray:
        """float64, with NaN for a missing time."""
        if pa.types.is_temporal(cells.type):
            self.in_seconds = True
            cells = cells.cast(pa.timestamp("s")) if pa.types.is_date(cells.type) else cells
            ticks = cells.view(pa.int32() if cells.type.bit_width == 32 else pa.int64())
            return self._numbers.read(ticks) / TICKS_PER_SECOND[cells.type.unit]
        if cells.type != pa.string():
            return self._numbers.read(cells)
        cells = without_missing(cells)
        if (first := first_true(cells.is_valid())) < 0:
            return np.full(len(cells), np.nan)
        if not (self._numeric or self._origins):
            self._settle_formats(cells, first)
        return self._numbers.read(cells) if self._numeric else self._seconds(cells)

    def _settle_formats(self, cells: pa.Array, first: int) -> None:
        import pandas as pd

        text = self._uniform(cells.slice(first, 1))[0].as_py()
        if self._given_format:
            formats = [self._given_format]
        else:
            known = (f"{day} {hour}".strip() for day, hour in itertools.product(_DAYS, _HOURS))
            formats = [spelling for spelling in known if _fits(text, spelling)]
            if not formats and looks_numeric(text):
                self._numeric = True
                return
            formats = ["ISO8601"] if not formats or text[4:5] == "-" else formats
        try:
            self._origins = {form: pd.to_datetime(text, format=form, utc=True) for form in formats}
        except ValueError:
            raise _unreadable(cells, first) from None

    def _uniform(self, cells: pa.Array) -> pa.Array:
        """Gives whole seconds a fraction, as files mix `10:00:00` with `10:00:00.02`."""
        if self._given_format:
            return cells
        cells = pc.replace_substring_regex(cells, r"(\d:\d\d:\d\d)[,:](\d+)", r"\1.\2")
        return pc.replace_substring_regex(cells, r"^([^:]*\d:\d\d:\d\d)($|[^.])", r"\1.0\2")

    def _seconds(self, cells: pa.Array) -> np.ndarray:
        import pandas as pd

        self.in_seconds = True
        texts = self._uniform(cells).to_pandas()
        readings, failures = {}, []
        for form, origin in self._origins.items():
            times = pd.to_datetime(texts, format=form, utc=True, errors="coerce")
            if (failed := (times.isna() & texts.notna()).to_numpy()).any():
                failures.append(failed)
            else:
                readings[form] = (times - origin).dt.total_seconds().to_numpy()
        if not readings:
            failed = max(failures, key=np.argmax)
            raise _unreadable(cells, int(failed.argmax()), failed)
        self._origins = {form: self._origins[form] for form in readings}
        seconds, *others = readings.values()
        for other in others:
            if (differ := np.abs(other - seconds) > 0).any():
                place = int(differ.argmax())
                raise BadCell(
                    place,
                    f"{cells[place]} may have the day or the month first: "
                    "give its format, such as --time_format '%d/%m/%Y %H:%M:%S'.",
                )
        return seconds


def _fits(text: str, spelling: str) -> bool:
    try:
        datetime.strptime(text, spelling)
    except ValueError:
        return False
    return True


def _unreadable(cells: pa.Array, place: int, all_such: np.ndarray | None = None) -> BadCell:
    return BadCell(
        place,
        f"{cells[place].as_py()[:60]!r} cannot be read as a time. "
        "Mend it, or give the column's format, such as --time_format '%d/%m/%Y %H:%M:%S'.",
        all_such,
    )


@dataclass(frozen=True)
class Clock:
    step: float
    max_gap: float

    @classmethod
    def judged(cls, steps: np.ndarray, max_gap: float | None, window: float) -> "Clock":
        """From a file's first steps forward. `window` is in rows."""
        usual = usual_step(steps)
        strict = usual + max(0.5 * usual, 6 * usual_step(np.abs(steps - usual)))
        lenient = max(strict, _LONGEST_SKIP * usual)

        def windows(longest: float) -> float:
            stretches = np.diff([-1, *np.flatnonzero(steps > longest), len(steps)])
            return (stretches // max(1, window)).sum()

        # One lost sample is a gap, unless samples are lost so often that most windows would be too.
        skips = ((steps > strict) & (steps <= lenient)).sum()
        skipping = 2 <= skips <= len(steps) / 4 and 2 * windows(strict) < max(1, windows(lenient))
        return cls(usual, max_gap or (lenient if skipping else strict))

    def is_unlike(self, steps: np.ndarray) -> bool:
        """Whether these steps forward are of another rate, beyond what jitter explains."""
        if len(steps) < _STEPS_TO_COMPARE:
            return False
        short, long = np.quantile(steps, [0.2, 0.8])
        return bool(short > OTHER_RATE * self.step or long < self.step / OTHER_RATE)

    def step_between_ticks(self, steps: np.ndarray) -> float | None:
        """The mean step of rows whose times repeat, as whole seconds do. None if there are too few ticks."""
        ticks = np.flatnonzero(steps > 0)
        times, rows = steps[ticks[1:]], np.diff(ticks)
        whole = ~self.is_gap(times)
        return float(times[whole].sum() / rows[whole].sum()) if whole.sum() >= _TICKS_TO_COMPARE else None

    def is_gap(self, steps: np.ndarray) -> np.ndarray:
        return steps > self.max_gap * (1 + 1e-4)  # a step of exactly --max_gap is no gap through rounding


def usual_step(steps: np.ndarray) -> float:
    return float(np.quantile(steps, 0.5, method="lower"))


def likely_unit(step: float, rate: float) -> str | None:
    """The unit in which a clock's `step` gives a rate near `rate`."""
    low, high = _PLAUSIBLE_RATES
    return next(
        (unit for unit, ticks in TICKS_PER_SECOND.items() if low <= ticks / step / rate <= high), None
    )


def in_unit_of(step: float, trained: float) -> float | None:
    """A model's step, in the unit in which another clock's `step` is plausibly counted."""
    low, high = _PLAUSIBLE_RATES
    steps = (trained * 1000.0**power for power in range(-3, 4))
    return next((each for each in steps if low <= each / step <= high), None)


def is_same_rate(step: float, other: float) -> bool:
    return 1 / SAME_RATE < step / other < SAME_RATE


def step_to_resample_at(step: float, trained: float | None) -> float | None:
    """None if the rows are at the model's rate already, or if it is not known how far they are from it."""
    wanted = in_unit_of(step, trained) if trained else None
    return wanted if wanted and not is_same_rate(step, wanted) else None
