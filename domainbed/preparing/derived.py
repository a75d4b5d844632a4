"""A table's columns as the flags describe them: renamed, left out, blanked, cut to a part, or joined."""

import functools
import re
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from domainbed.errors import DomainBedError
from domainbed.preparing.cells import Table, distinct, trimmed
from domainbed.preparing.clocks import DATE, TIME_OF_DAY, are_spelt
from domainbed.preparing.names import as_number
from domainbed.preparing.recipe import ROLES, Recipe


def sources_of(recipe: Recipe) -> list[str]:
    """The columns that `derive` looks for."""
    parted = [name.partition(":")[0] for role in ROLES if ":" in (name := getattr(recipe, role) or "")]
    joined = recipe.time.split("+") if recipe.time and "+" in recipe.time else []
    return [*recipe.new_names(), *parted, *joined]


def derive(table: Table, recipe: Recipe) -> None:
    """A column that is made of others takes the place of one, under the name by which its flag asks for it."""
    table.rename(list(map(recipe.renamed, table.names)))
    table.hidden.update(place for name in recipe.ignore_columns for place in table.places(name))
    names = list(table.names)
    for place, name in enumerate(table.names):
        if words := [mark for mark in recipe.missing_marks(name) if as_number(mark) is None]:
            table.edits.append(functools.partial(_blank, place, words))
    for role in ROLES:
        column, colon, regex = (given := getattr(recipe, role) or "").partition(":")
        if colon and given not in table.names and (whole := table.find(column)) is not None:
            try:
                table.edits.append(functools.partial(_take_part, whole, re.compile(regex)))
            except re.error as error:
                raise DomainBedError(f"--{role} {given} holds a wrong regular expression: {error}.") from None
            names[whole] = given
    if recipe.time and "+" in recipe.time and table.find(recipe.time) is None:
        date, time = map(table.find, recipe.time.split("+", 1))
        if date is not None and time is not None:
            table.edits.append(functools.partial(_join, date, time))
            table.hidden.add(date)
            names[time] = recipe.time
    if names != table.names:
        table.rename(names)


def with_date(table: Table, clock: str) -> str:
    """`date+clock`, if the clock holds times of day and one column holds dates."""
    columns = table.first.columns
    dates = [name for name, cells in zip(table.names, columns) if are_spelt(cells, DATE)]
    if (
        len(dates) == 1
        and (place := table.find(clock)) is not None
        and are_spelt(columns[place], TIME_OF_DAY)
    ):
        return f"{dates[0]}+{clock}"
    return clock


def _blank(place: int, words: Sequence[str], columns: list[pa.Array]) -> None:
    if (cells := columns[place]).type == pa.string():
        columns[place] = pc.if_else(pc.is_in(trimmed(cells), pa.array(words)), "", cells)


def _take_part(place: int, regex: re.Pattern[str], columns: list[pa.Array]) -> None:
    """The first match, or its first group."""
    names, which = distinct(columns[place])
    parts = [found[min(1, regex.groups)] if found else "" for found in map(regex.search, names)]
    columns[place] = pa.array(parts, pa.string()).take(which)


def _join(date: int, time: int, columns: list[pa.Array]) -> None:
    day, hour = (trimmed(columns[place].cast(pa.string())) for place in (date, time))
    columns[time] = pc.if_else(pc.equal(hour, ""), "", pc.binary_join_element_wise(day, hour, " "))
