"""The flags that say how files become examples, from the command line, a TOML file or a model."""

import dataclasses
import functools
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from domainbed.errors import DomainBedError, suggestion
from domainbed.flags import Check, check_fields, flag, flags_of, pairs, whole
from domainbed.preparing.names import as_number, column_key, fits
from domainbed.system.documents import read_toml

FORMAT_VERSION = 1
MAX_COLUMNS = 10_000
MAX_CLASSES = 1_000
MAX_DOMAINS = 100
MAX_DOMAINS_TO_GROUP = 10_000
MAX_EXAMPLE_VALUES = 4_000_000
MAX_SENSORS = 200
MAX_SKIPPED_ROWS = 1_000_000
ROLES = ("domain", "label", "recording")
TICKS_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
CHECKS = (
    "leaks", "repeats", "classes", "groups", "names", "units", "rates", "gaps", "sensors", "header",
    "labels", "packets",
)  # fmt: skip
_NEED_A_WINDOW = ("stride", "sensor", "sensors", "rate", "source_rate", "max_gap", "clips", "window_label")
_OF_THE_MODEL = (
    "window", "channels", "clips", "categories", "sensors", "ignore_labels", "lookalikes", "groups", "axes",
    "before_event", "ignore_columns",
)  # fmt: skip
_ABOVE_ZERO: dict[str, Any] = {
    "type": float,
    "check": Check(lambda number: 0 < number < math.inf, "a number above 0"),
}
_ROWS = {"metavar": "ROWS", **whole(1, 10**9)}

BUILT_IN = {path.stem: path for path in sorted(Path(__file__).with_name("recipe_files").glob("*.toml"))}
RECIPE_HELP = f"a TOML file of these flags, or one of {', '.join(BUILT_IN)}"


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """What an example is. It is kept with the dataset, for `predict` to repeat."""

    domain: str | None = flag(
        None, "the subject, site or device of each row (domain); 'id:[^_]+' takes a part", metavar="COLUMN"
    )
    label: str | None = flag(None, "the class of each row (label)", metavar="COLUMN")
    recording: str | None = flag(None, "windows never cross a change in this column", metavar="COLUMN")
    time: str | None = flag(
        None, "the clock, or date+time; windows never cross a gap in it", metavar="COLUMN"
    )
    path: str | None = flag(None, "image paths, or how columns make them: 'img/{id}.png'", metavar="COLUMN")
    pattern: str | None = flag(None, "take roles from each file's path: '{domain}/{label}/{sensor}.csv'")
    window: int | None = flag(None, "cut windows of this length; without it a row is an example", **_ROWS)
    stride: int | None = flag(None, "from one window's start to the next (the window's length)", **_ROWS)
    window_label: str | None = flag(
        None,
        "whole: a window lies within one label; majority: it takes its commonest (whole; for predict, majority)",
        choices=("whole", "majority"),
    )
    clips: str | None = flag(
        None, "make each recording one example of --window rows", choices=("stretch", "pad"), bare="stretch"
    )
    before_event: int | None = flag(
        None,
        "cut one window at each event or marker, from this many rows before it",
        metavar="ROWS",
        **whole(0),
    )
    max_gap: float | None = flag(
        None, "the longest step in time that is no gap (1.5 usual steps)", **_ABOVE_ZERO
    )
    channels: Sequence[str] | None = flag(
        None, "the inputs (all that vary, but indexes and times)", metavar="COLUMN", many=True
    )
    ignore_columns: Sequence[str] = flag((), "leave these out; * is any text", metavar="COLUMN")
    channel_axis: str | None = flag(None, "of the arrays in an .npz or .mat file", choices=("first", "last"))
    rename: Sequence[str] = flag(
        (), "new names for columns and sensors: ax=acc_x 'X*_DE=DE'", metavar="OLD=NEW"
    )
    sums: Sequence[str] = flag((), "channels that add columns: acc_x=gravity_x+user_x", metavar="SUM")
    categories: Sequence[str] = flag(
        (), "columns to give a channel for each value (a table's text with few values)", metavar="COLUMN"
    )
    scale: Sequence[str] = flag(
        (),
        "multiply channels: 9.81 for all, 'acc_*=9.81' for some, 'acc_*@s3=1/9.81' in one subject or file",
        metavar="FACTOR",
    )
    sensor: Sequence[str] = flag((), "the column that names each row's sensor", metavar="COLUMN")
    sensors: Sequence[str] = flag((), "the sensors to join, on the clock of the first (all)", metavar="NAME")
    rate: float | None = flag(None, "resample to this many rows a second", metavar="HZ", **_ABOVE_ZERO)
    source_rate: Sequence[str] = flag((), "of files without a clock: 32, or acc=32 bvp=64", metavar="HZ")
    positions: Sequence[str] = flag((), "body units to be the domains: wrist ankle", metavar="NAME")
    missing: str | None = flag(
        None,
        "for rows with missing values (keep in a table, drop in a recording)",
        choices=("keep", "drop", "interpolate", "error"),
    )
    missing_values: Sequence[str] = flag(
        (), "what stands for a missing value: -9999, unknown, or in one column chol=0", metavar="VALUE"
    )
    keep_extremes: bool = flag(False, "values that look like such numbers are real", type=bool)
    ignore_labels: Sequence[str] = flag((), "drop the rows with these labels", metavar="LABEL")
    map_labels: Sequence[str] = flag(
        (), "rename or merge labels: 0=well '>0=ill' walk,run=moving '*=other'", metavar="OLD=NEW"
    )
    lookalikes: str = flag("error", "for Walk and walk, 1 and 1.0", choices=("error", "merge", "keep"))

    def __post_init__(self) -> None:
        check_fields(self)
        of_recordings = [f"--{name}" for name in _NEED_A_WINDOW if getattr(self, name)]
        of_recordings += ["--missing interpolate"] * (self.missing == "interpolate")
        of_recordings += ["--before_event"] * self.at_events
        if self.window is None and of_recordings:
            raise DomainBedError(f"{of_recordings[0]} is for recordings: give --window too.")
        if self.clips and self.by_majority:
            raise DomainBedError("a clip has one label: leave out --window_label or --clips.")
        if self.window and self.missing == "keep":
            raise DomainBedError("--missing keep is for tables: a window needs drop or interpolate.")
        if self.at_events and (self.clips or self.window_label or self.stride not in (None, self.window)):
            raise DomainBedError(
                "--before_event places each window: leave out --clips, --stride and --window_label."
            )
        if (self.before_event or 0) >= (self.window or 1):
            raise DomainBedError("--before_event must be less than --window, which holds the event.")
        self.new_names(), self.new_labels(), self.addends(), self.source_rates()

    @property
    def at_events(self) -> bool:
        return self.before_event is not None

    @property
    def crosses_labels(self) -> bool:
        """Whether a window may hold rows of several labels, or of none."""
        return self.by_majority or self.at_events

    @property
    def keeps_gaps(self) -> bool:
        return not self.window and self.missing in (None, "keep")

    @property
    def by_majority(self) -> bool:
        return self.window_label == "majority"

    def new_names(self) -> dict[str, str]:
        return pairs("rename", self.rename, "ax=acc_x")

    def renamed(self, name: str) -> str:
        by_key = self._new_names_by_key
        by_pattern = (new for old, new in reversed(by_key.items()) if "*" in old and fits(name, old))
        return by_key.get(column_key(name)) or next(by_pattern, name) if self.rename else name

    @functools.cached_property
    def _new_names_by_key(self) -> dict[str, str]:
        return {old if "*" in old else column_key(old): new for old, new in self.new_names().items()}

    def new_labels(self) -> dict[str, str]:
        merged = pairs("map_labels", self.map_labels, "walk,run=moving")
        return {old.strip(): new for olds, new in merged.items() for old in olds.split(",")}

    def missing_marks(self, column: str = "") -> list[str]:
        """Those of `missing_values` that hold everywhere, or in `column`."""
        parts = (word.rpartition("=") for word in self.missing_values)
        return [mark for where, _, mark in parts if not where or (column and fits(column, where))]

    def missing_numbers(self, column: str = "") -> list[float]:
        return [number for number in map(as_number, self.missing_marks(column)) if number is not None]

    def label_marks(self) -> list[str]:
        """Those of `missing_values` that name the label's column."""
        parts = (word.rpartition("=") for word in self.missing_values)
        return [mark for where, _, mark in parts if column_key(where) == column_key(self.label or "label")]

    def columns_named(self) -> dict[str, str]:
        """The columns that some file must have, each with the flag that names it."""
        of_marks = filter(None, (word.rpartition("=")[0] for word in self.missing_values))
        named = {
            "rename": self.new_names(),
            "ignore_columns": self.ignore_columns,
            "missing_values": of_marks,
        }
        return {column: name for name, columns in named.items() for column in columns}

    def addends(self) -> dict[str, list[str]]:
        """The columns of each of `sums`."""
        sums = pairs("sums", self.sums, "acc_x=gravity_x+user_x")
        return {name: [column.strip() for column in columns.split("+")] for name, columns in sums.items()}

    def source_rates(self) -> dict[str, float]:
        """By sensor; under "" is the rate of all others."""
        parts = [word.rpartition("=") for word in self.source_rate]
        return {sensor: positive_number("source_rate", rate) for sensor, _, rate in parts}

    def stated_rate(self) -> float | None:
        """What `source_rate` gives for the first of `sensors`."""
        rates = self.source_rates()
        return rates.get([*self.sensors, ""][0]) or rates.get("")

    def as_preprocessing(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self)
        del fields["channels"]  # they are the dataset's `channel_names`
        fields["missing"] = "keep" if self.keeps_gaps else self.missing or "drop"
        return {**fields, "stride": self.stride or self.window, "format_version": FORMAT_VERSION}


@dataclass(frozen=True, kw_only=True)
class FileFormat:
    """How one set of files is spelt, where they do not show it. Not kept with the dataset."""

    COLUMNS_FLAG: ClassVar[str] = "--columns"  # for advice

    encoding: str | None = flag(None, "of text files, such as cp1252 (UTF-8 or UTF-16, as each file shows)")
    decimal: str | None = flag(
        None, "the decimal mark (as each file shows)", choices=(".", ","), metavar="MARK"
    )
    time_format: str | None = flag(None, "of the time column, as for strptime: '%d/%m/%Y %H:%M:%S'")
    time_unit: str | None = flag(None, "of a clock of numbers, for --rate", choices=tuple(TICKS_PER_SECOND))
    columns: Sequence[str] | None = flag(None, "of files without a header", metavar="NAME", many=True)
    skip_rows: int = flag(0, "pass over each file's first rows", metavar="N", **whole(0, MAX_SKIPPED_ROWS))
    bad_rows: str = flag("error", "for unreadable rows", choices=("error", "skip"))
    table: str | None = flag(None, "the sheet, .mat variable or JSON list to read", metavar="NAME")
    exclude: Sequence[str] = flag((), "leave out the files whose paths end so; * is any text", metavar="PATH")
    labels: str | None = flag(
        None, "a table of labelled intervals, of events, or of each row's label", metavar="FILE"
    )
    label_columns: Sequence[str] | None = flag(
        None, "of the --labels file: recording domain label first_row last_row", metavar="NAME", many=True
    )
    accept: Sequence[str] = flag(
        (),
        f"checks to pass, as the data is as it should be: {', '.join(CHECKS)}",
        metavar="CHECK",
        choices=CHECKS,
    )

    def __post_init__(self) -> None:
        check_fields(self)
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise DomainBedError(f"--encoding {self.encoding} is unknown: try utf-8 or cp1252.") from None
        if self.label_columns and not self.labels:
            raise DomainBedError("--label_columns needs --labels.")

    def stop(self, check: str, problem: str) -> None:
        """Refuse what seems to be misread, unless the user has accepted it."""
        if check not in self.accept:
            raise DomainBedError(f"{problem} If the data is as it should be, pass --accept {check}.")


@dataclass(frozen=True, kw_only=True)
class Grouping:
    """Which subjects, and which channels, belong together."""

    groups: Sequence[str] = flag((), "merge subjects into domains: a number, or north=1,2 south=3-9")
    axes: Sequence[str] = flag(
        (), "x, y, z of each body unit's sensors: wrist=ax,ay,az,gx,gy,gz (from the names)", metavar="UNIT"
    )

    def __post_init__(self) -> None:
        check_fields(self)


FLAGS = {**flags_of(Recipe), **flags_of(Grouping), **flags_of(FileFormat)}
PREDICT_FLAGS = {name: declared for name, declared in FLAGS.items() if name not in _OF_THE_MODEL}


def read_recipe(recipe: str | os.PathLike[str]) -> dict[str, Any]:
    """The flags in a file, or in the built-in recipe of that name."""
    path = Path(recipe)
    if not path.is_file():
        by_name = {name.casefold(): file for name, file in BUILT_IN.items()}
        if str(recipe).casefold() not in by_name:
            raise DomainBedError(f"--recipe {recipe} is not a file, nor one of {', '.join(BUILT_IN)}.")
        path = by_name[str(recipe).casefold()]
    options = read_toml(path)
    for name in sorted(options.keys() - FLAGS.keys()):
        raise DomainBedError(f"{path}: {name} is not a flag for reading files.{suggestion(name, FLAGS)}")
    return options


def settings_from(kind: Any, options: Mapping[str, Any]) -> Any:
    """A `Recipe`, `Grouping` or `FileFormat` from those of `options` that are its own."""
    return kind(**{name: options[name] for name in flags_of(kind) if options.get(name) is not None})


def positive_number(name: str, text: str) -> float:
    """From `9.81` or `1/9.81`."""
    above, _, below = text.partition("/")
    try:
        number = float(above) / float(below or 1)
    except (ValueError, ZeroDivisionError):
        number = math.nan
    if not 0 < number < math.inf:
        raise DomainBedError(f"--{name} needs a number above 0, such as 50 or 1/9.81, and not {text[:60]!r}.")
    return number


def check_column_count(source: object, count: int) -> None:
    if count > MAX_COLUMNS:
        raise DomainBedError(f"{source} has {count:,} columns, past the limit of {MAX_COLUMNS:,}.")


def check_example_size(shape: Sequence[int]) -> None:
    if math.prod(shape) > MAX_EXAMPLE_VALUES:
        raise DomainBedError(
            f"an example of {' x '.join(map(str, shape))} values is past the limit of "
            f"{MAX_EXAMPLE_VALUES:,}: use a shorter --window or fewer --channels."
        )
