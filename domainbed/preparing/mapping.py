"""Labels under the names that `--map_labels` gives them."""

import operator

import pyarrow as pa

from domainbed.preparing.cells import MISSING_MARKS, BadCell, NumberReader, looks_numeric
from domainbed.preparing.names import (
    NO_NAME,
    BadName,
    Vocabulary,
    as_number,
    listing,
    lookalike_key,
    looks_like,
    tidy,
)
from domainbed.preparing.recipe import MAX_CLASSES, Recipe

_COMPARISONS = {"": operator.eq, "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_MOST_SHOWN = 20


def _value(name: str) -> str:
    """Equal for `-9` and `-9.0`."""
    return lookalike_key(name) if looks_numeric(name) else name


class Labels(Vocabulary):
    """A label takes the new name that is given for its own text, or for the first range it lies in, or for `*`."""

    def __init__(self, recipe: Recipe, decimal: str | None, predicting: bool) -> None:
        self._policy = "merge" if predicting and recipe.lookalikes == "error" else recipe.lookalikes
        if predicting and not recipe.at_events:  # rows are predicted whatever their labels
            super().__init__()
        else:
            limit = (MAX_CLASSES, "classes: check --label, as regression is not supported.")
            super().__init__(self._policy, recipe.ignore_labels, None if predicting else limit)
        self._new, self._decimal = recipe.new_labels(), decimal
        self._kept = {*MISSING_MARKS, *recipe.ignore_labels, *self._new.values()}  # which `*` passes over
        self._by_look = {lookalike_key(old): old for old in self._new}
        self._ranges = []
        for old, new in self._new.items():
            sign = old[: len(old) - len(old.lstrip("<>="))]
            if sign in _COMPARISONS and (bound := as_number(old.removeprefix(sign))) is not None:
                self._ranges.append((_COMPARISONS[sign], bound, new))
        self._ignored_numbers = set(map(as_number, recipe.ignore_labels))
        self._sources: dict[str, dict[str, None]] = {}
        self.ignored: dict[str, None] = {}  # those that were met, as the files spell them
        self._predicting = predicting
        marks = set(map(_value, recipe.missing_marks(recipe.label or "label"))) - set(map(_value, self._new))
        sure = set(map(_value, [*recipe.label_marks(), *recipe.ignore_labels]))
        # A code for the channels' gaps, such as 0 or -1, may also number a class.
        self._unsure = marks.intersection(map(_value, map(str, range(-1, MAX_CLASSES)))) - sure
        self._missing = (marks - self._unsure).union(map(_value, recipe.label_marks()))

    def code(self, name: str) -> int:
        if (value := _value(old := tidy(name))) in self._missing:
            return NO_NAME
        if value in self._unsure:
            if not self._predicting:
                raise BadName(
                    f"{old} is in --missing_values, and may be a class. If it means no label, add "
                    f"--ignore_labels={old}. If it is a class, say where it is missing, as in --missing_values "
                    f"COLUMN={old}, or name it in --map_labels."
                )
        elif self._new and (new := self._mapped(old)) != old:
            if len(sources := self._sources.setdefault(new, {})) < _MOST_SHOWN:
                sources[old] = None
            name = new
        if (code := super().code(name)) == NO_NAME and old:
            self.ignored[old] = None
        return code

    def lines(self) -> list[str]:
        return [f"Label {new}: {listing(sorted(old))}" for new, old in self._sources.items()]

    def _mapped(self, name: str) -> str:
        if name in self._new:
            return self._new[name]
        if (number := self._number(name)) is not None:
            if number in self._ignored_numbers:
                return name
            for holds, bound, new in self._ranges:
                if holds(number, bound):
                    return new
        if name in self._kept:
            return name
        if self._policy != "keep" and (twin := self._by_look.get(lookalike_key(name))):
            if self._policy == "error":
                raise looks_like(name, twin, "--map_labels")
            return self._new[twin]
        return self._new.get("*", name)

    def _number(self, name: str) -> float | None:
        if not (self._ranges and looks_numeric(name)):
            return None
        if self._decimal != "," and (number := as_number(name)) is not None:
            return number
        try:
            return NumberReader(self._decimal, ",").read(pa.array([name]))[0]
        except BadCell as problem:
            raise BadName(str(problem)) from None
