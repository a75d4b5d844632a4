"""What each column is for: a role, the clock, a channel, or nothing."""

import contextlib
import re
import shlex
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import pyarrow as pa

from domainbed.errors import DomainBedError, counted
from domainbed.preparing.cells import (
    BadCell,
    Block,
    NumberReader,
    Table,
    differ_in_decimals,
    distinct,
)
from domainbed.preparing.choosing import A_TIME, Survey, choose_channels, is_missing
from domainbed.preparing.clocks import STEPS_TO_JUDGE, TimeReader, is_same_rate
from domainbed.preparing.files import DataFile
from domainbed.preparing.names import (
    BadName,
    Vocabulary,
    category_of,
    column_key,
    find_name,
    is_time_name,
    listing,
)
from domainbed.preparing.recipe import MAX_SENSORS, ROLES, FileFormat, Recipe, check_example_size
from domainbed.preparing.stages import Notes

_OWN_CLOCK = re.compile(r"time|[(\[][mµu]?s(ec)?[)\]]", re.IGNORECASE)
_SAMPLE = 200


class Schema:
    """The columns that the first file settles, and later files must follow."""

    def __init__(self, recipe: Recipe, file_format: FileFormat, predicting: bool, surveyed: Survey) -> None:
        self._recipe, self._format, self._predicting = recipe, file_format, predicting
        self.surveyed = surveyed
        self.kind = ""  # of the examples, as the store calls it
        self.channels: Sequence[str] | None = recipe.channels
        self.columns: dict[str, str] = {}  # by role; also those of the time, the path and the sensor
        self.left_out: dict[str, str] = {}  # the other columns, and why
        self.categories = list(surveyed.categories or recipe.categories)  # columns
        self.sensors: SensorChannels | None = None
        self.clock: str | None = None  # a column that could be --time
        self.has_dates = False  # whether times are seconds since 1970, and not the file's own numbers
        self.rates: dict[float, str] = {}  # that files state, each with the first such file
        if self.channels and surveyed.categories:
            own = {column_key(name): channels for name, channels in surveyed.categories.items()}
            names = {column_key(name): name for name in [*surveyed.categories, *self.channels]}
            order = dict.fromkeys(map(column_key, [*self.channels, *surveyed.categories]))
            self.channels = [channel for key in order for channel in own.get(key, [names[key]])]
        if recipe.sensors:
            self.settle_sensors(recipe.sensors)

    @property
    def sensor_names(self) -> list[str]:
        return self.sensors.names if self.sensors else []

    def settle_sensors(self, names: Sequence[str]) -> None:
        self.sensors = SensorChannels(names, self.channels)
        self.channels = self.sensors.channels

    def roles_in(self, table: Table, wanted: Mapping[str, str], is_lead: bool) -> dict[str, int]:
        """The places of the `wanted` columns. Of several sensors' files, only the lead needs labels."""
        optional = {"label": not is_lead, "domain": self._recipe.positions and not self._recipe.domain}
        places = {}
        for role, name in wanted.items():
            may_lack = self._predicting or optional.get(role)
            if (place := table.find(name) if may_lack else table.require(name, f"--{role}")) is not None:
                places[role] = place
                self.columns.setdefault(role, table.names[place])
        return places

    def channels_in(self, table: Table, first: Block, taken: set[int], sensor: str) -> "Channels":
        """Those already settled, or else those that the `first` block shows. `taken` columns have other uses."""
        names = self.sensors.columns.get(sensor) if sensor and self.sensors else self.channels
        if names is None:
            names, left_out = choose_channels(table, first, taken, self._recipe, self.surveyed)
            if sensor and self.sensors:
                self.sensors.columns[sensor], left_out = names, self.left_out | left_out
            self.channels = self.sensors.channels if sensor and self.sensors else names
            self.left_out = {name: why for name, why in left_out.items() if not self._of_a_sensor(name)}
        check_example_size((len(names), self._recipe.window or 1))
        # A sensor's column `x` may have the channel's full name, `acc_x`.
        full = {name: f"{sensor}_{name}" for name in names if sensor and table.find(name) is None}
        spelt = {name: other for name, other in full.items() if table.find(other) is not None}
        channels = Channels(
            table, names, spelt, taken, self.categories, self._recipe, self._format, self._predicting
        )
        self.surveyed.check_spelling(table, channels.columns)
        reason = "not a channel" if self._recipe.channels else "not in the first file"
        for place in sorted(set(range(len(table.names))) - taken - set(channels.columns)):
            if (name := table.names[place]) and not self._of_a_sensor(name):
                why = self.left_out.setdefault(name, A_TIME if is_time_name(name) else reason)
                if (
                    why == A_TIME
                    and table.names.count(name) == 1
                    and self._is_wanted_clock(first.columns[place])
                ):
                    self.clock = name
        return channels

    def _of_a_sensor(self, column: str) -> bool:
        return bool(self.sensors and self.sensors.uses(column))

    def _is_wanted_clock(self, cells: pa.Array) -> bool:
        if self._recipe.window and not (self._recipe.time or self.clock):
            with contextlib.suppress(BadCell):
                steps = np.diff(TimeReader(self._format).read(cells.slice(0, STEPS_TO_JUDGE)))
                ticks, first = steps[steps != 0], steps[:_SAMPLE]
                in_whole_seconds = 2 < len(ticks) < len(steps) / 5 and np.mean(ticks == 1) > 0.8
                return bool(in_whole_seconds or 3 * (first > 0).sum() > 2 * len(first))
        return False


def wanted_columns(source: DataFile, recipe: Recipe, file_format: FileFormat) -> dict[str, str]:
    """By role, the columns to look for. A domain or label that nothing else gives is under its own name."""
    named = {role: getattr(recipe, role) for role in (*ROLES, "time", "path")}
    for role in ("domain", "label"):
        named[role] = named[role] or role
    elsewhere = [*source.fields, *["label"] * bool(file_format.labels)]
    elsewhere += ["path"] * ("{" in (recipe.path or ""))
    return {role: name for role, name in named.items() if name and role not in elsewhere}


def name_codes(vocabulary: Vocabulary, names: Sequence[str], which: np.ndarray) -> np.ndarray:
    """The code of each cell, given the different `names` and `which` of them each cell holds."""
    codes: list[int] = []
    for name in names:
        try:
            codes.append(vocabulary.code(name))
        except BadName as problem:
            raise BadCell(np.argmax(which == len(codes)), str(problem)) from None
    return np.array(codes, np.int64)[which]


def keep_position(table: Table, position: str, positions: Sequence[str]) -> bool:
    """Call `wrist_acc_x` just `acc_x`, and hide the other positions' columns. False if it has no such column."""
    longest_first = sorted(positions, key=len, reverse=True)
    words = {
        one: re.compile(rf"(?<![^\W_])(?i:{re.escape(one)})(?![a-z0-9])[\s_.-]*") for one in longest_first
    }
    owners = [next((one for one, word in words.items() if word.search(name)), None) for name in table.names]
    if position not in owners:
        return False
    table.hidden |= {place for place, owner in enumerate(owners) if owner not in (None, position)}
    table.rename(
        [
            words[position].sub("", name, 1).strip(" _.-") or "value" if owner == position else name
            for name, owner in zip(table.names, owners)
        ]
    )
    return True


def own_clocks(table: Table) -> list[int]:
    """The time columns of a table in which each stands to the left of channels at a rate of their own."""
    steps = {}
    for place, name in enumerate(table.names[:-1]):
        if is_time_name(name) or _OWN_CLOCK.search(name):
            with contextlib.suppress(BadCell):
                times = NumberReader(None, ",").read(table.first.columns[place].slice(0, _SAMPLE))
                rises = np.diff(times[~np.isnan(times)])
                if len(rises) and rises.min() >= 0 and rises.any():
                    steps[place] = rises.mean()
    ratio = max(steps.values(), default=1) / min(steps.values(), default=1)
    # One clock may be written twice, in two units.
    is_one_rate = any(is_same_rate(ratio, units) for units in (1, 60, 3600, 1e3, 1e6, 1e9))
    return [] if is_one_rate or any(place + 1 in steps for place in steps) else list(steps)


class Channels:
    """The channels of one table. Each is a column of numbers, a sum of such columns, or one value of a category."""

    def __init__(
        self,
        table: Table,
        names: Sequence[str],
        spelt: Mapping[str, str],
        taken: Collection[int],
        categories: Sequence[str],
        recipe: Recipe,
        file_format: FileFormat,
        predicting: bool,
    ) -> None:
        self._table, self.names = table, names
        self._recipe, self._decimal, self._predicting = recipe, file_format.decimal, predicting
        self._readers: list[tuple[NumberReader, list[int]]] = []  # each with its places in `numeric`
        sums = {column_key(name): columns for name, columns in recipe.addends().items()}
        self._terms: dict[int, list[int]] = {}  # by channel, the columns to add
        self._categories: dict[int, dict[str, int]] = {}  # by column, the channel of each value
        for channel, name in enumerate(names):
            if category := category_of(name, categories):
                values = self._categories.setdefault(table.require(category, "a channel"), {})
                values[name[len(category) + 1 :]] = channel
            elif column_key(name) in sums and not (predicting and table.find(name) is not None):
                self._terms[channel] = [table.require(one, "--sums") for one in sums[column_key(name)]]
            elif table.rate and len(table.names) < len(names) and table.find(name) is None:
                raise DomainBedError(
                    f"{table.source} has {counted(len(table.names), 'channel')} ({listing(table.names)}), and the "
                    f"{'model' if predicting else 'dataset'} {len(names)} ({listing(names)}): give a file with all."
                )
            else:
                advice = f" If one of them is {name}, pass --rename OLD={shlex.quote(name)}."
                self._terms[channel] = [table.require(spelt.get(name, name), "a channel", advice)]
        used = set(taken)
        for channel, places in self._terms.items():
            if len(places) == 1 and places[0] in used:
                raise DomainBedError(f"the column {names[channel]} is used twice: take it out of --channels.")
            used.update(places if len(places) == 1 else ())
        self.numeric = list(dict.fromkeys(place for places in self._terms.values() for place in places))
        self.columns = [*self.numeric, *self._categories]
        self.leftmost = [min(self._terms.get(channel, [0])) for channel in range(len(names))]
        self._is_plain = [[place] for place in self.numeric] == [
            self._terms.get(n) for n in range(len(names))
        ]

    def numbers(self, block: Block, usable: np.ndarray, bad: np.ndarray | None) -> np.ndarray:
        """(row, `numeric` column). Given `bad`, a row with an unreadable cell is marked there, and is no error."""
        numbers = np.empty((len(usable), len(self.numeric)))
        self._readers = self._readers or self._new_readers(block)
        for reader, own in self._readers:
            # Columns of one type are parsed in one go, which wide tables need.
            for kind in dict.fromkeys(block.columns[self.numeric[index]].type for index in own):
                alike = [index for index in own if block.columns[self.numeric[index]].type == kind]
                places = [self.numeric[index] for index in alike]
                numbers[:, alike] = self._table.parsed(reader.read, block, places, usable, bad).T
        return numbers

    def _new_readers(self, first: Block) -> list[tuple[NumberReader, list[int]]]:
        """Columns share a reader, and so a decimal mark, unless their marks or their codes for a gap differ."""
        apart = not self._decimal and differ_in_decimals([first.columns[place] for place in self.numeric])
        groups: dict[tuple[int, tuple[float, ...]], list[int]] = {}
        for index, place in enumerate(self.numeric):
            codes = tuple(self._recipe.missing_numbers(self._table.names[place]))
            groups.setdefault((index * apart, codes), []).append(index)
        advice = (
            " The model takes this column as numbers, or as true and false."
            if self._predicting
            else " If the column holds categories, name it in --categories; to leave it out, in --ignore_columns."
        )
        return [
            (NumberReader(self._decimal, self._table.separator, codes, advice), own)
            for (_, codes), own in groups.items()
        ]

    def values(self, block: Block, numbers: np.ndarray, usable: np.ndarray, notes: Notes) -> np.ndarray:
        """A category that is missing, or new, is 0 in all its channels."""
        if self._is_plain:
            return numbers
        values = np.zeros((len(numbers), len(self.names)))
        index = {place: index for index, place in enumerate(self.numeric)}
        for channel, places in self._terms.items():
            values[:, channel] = numbers[:, [index[place] for place in places]].sum(axis=1)
        for place, channels in self._categories.items():
            names, which = distinct(block.columns[place])
            known, column = list(channels), self._table.names[place]
            encoded, codes = np.zeros((len(names), len(known))), self._recipe.missing_numbers(column)
            for name, code, count in zip(names, encoded, np.bincount(which[usable], minlength=len(names))):
                if name not in known and is_missing(name, codes):
                    # Where rows are dropped, `predict` still answers for a word that the model never met.
                    if self._recipe.keeps_gaps or (name and self._predicting):
                        notes.missing[column] += int(count)
                    else:
                        code[:] = np.nan
                elif (found := find_name(name, known)) is not None:
                    code[found] = 1
                else:
                    notes.remarks[
                        f"in training, {column} was never {{}}: read as none of its values.", name
                    ] = None
            values[:, list(channels.values())] = encoded[which]
        return values


class SensorChannels:
    """`given` are channels; or, if none begins with a sensor's name, the columns to take from every sensor."""

    def __init__(self, sensors: Sequence[str], given: Sequence[str] | None) -> None:
        if not 0 < len(sensors) <= MAX_SENSORS:
            raise DomainBedError(
                f"there must be from 1 to {MAX_SENSORS} sensors: check --sensor, or {{sensor}} in --pattern."
            )
        longest_first = sorted(sensors, key=len, reverse=True)
        owners = [
            next((one for one in longest_first if name.startswith(f"{one}_")), None) for name in given or ()
        ]
        self._given = given if any(owners) else None
        self.names = [sensor for sensor in dict.fromkeys(sensors) if sensor in owners or not self._given]
        self.columns: dict[str, list[str]] = {}  # by sensor
        for name, owner in zip(given or (), owners):
            if self._given and owner is None:
                raise DomainBedError(
                    f"the channel {name} must begin with its sensor, one of {listing(sensors)}."
                )
            for sensor in [owner] if owner else self.names:
                self.columns.setdefault(sensor, []).append(name.removeprefix(f"{owner}_"))

    @property
    def channels(self) -> Sequence[str] | None:
        """None until each sensor's columns are known."""
        return self._given or (self._side_by_side() if len(self.columns) == len(self.names) else None)

    def uses(self, column: str) -> bool:
        return any(column in columns for columns in self.columns.values())

    def order(self) -> list[int]:
        """Where each channel is among the sensors' columns laid side by side."""
        places = {name: place for place, name in enumerate(self._side_by_side())}
        return [places[name] for name in self.channels or ()]

    def _side_by_side(self) -> list[str]:
        return [f"{sensor}_{name}" for sensor in self.names for name in self.columns[sensor]]
