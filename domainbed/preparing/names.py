"""Names of columns, classes and domains: when two are the same, what they suggest, and their numbers."""

import math
import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal
from fnmatch import fnmatchcase
from pathlib import Path

from domainbed.errors import DomainBedError

NO_NAME = -1
UNLABELLED_EVENT = -2  # in place of a label's code
BLANKS = " \t\r\n\0\xa0\u200b\ufeff"
_UNIT = r"([_ ]?[(\[].*[)\]]|_(s|sec|secs|seconds|ms|millis|us|ns|utc|unix|epoch))?"
_TIME_NAME = re.compile(
    rf"(t|ts|time|date|date_?time|(elapsed|epoch|unix|arrival|creation)(_?time)?|(milli|micro|nano)?seconds"
    rf"(_elapsed)?|millis|micros|ms|zeit|sample_?time(_?(fine|coarse))?|.*time_?stamp.*){_UNIT}"
)
FREE_TEXT = re.compile(r"(comment|note|remark|annotation)s?")
USUAL_NAMES = {
    "label": re.compile(r"(label|class|activity|target|gesture)(_?(name|id))?"),
    "domain": re.compile(r"(domain|subject|user|participant|patient|person|site)(_?(name|id))?"),
    "recording": re.compile(r"(recording|trial|session|experiment)(_?(name|id))?"),
}


class BadName(Exception):
    """The caller says where the name stood."""


def looks_like(name: str, twin: str, flag: str = "") -> Exception:
    """No row is at fault if the `twin` stands in a `flag`."""
    advice = "--lookalikes merge if they are the same, or --lookalikes keep if they differ."
    if flag:
        return DomainBedError(
            f"{flag} has {twin!r}, and the data {name!r}. Spell them alike, or pass {advice}"
        )
    return BadName(f"{name!r} looks like {twin!r}. Pass {advice}")


def tidy(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip(BLANKS)


def column_key(name: str) -> str:
    """Equal for `acc_x`, `Acc X` and `ACC.X`."""
    return re.sub(r"(?<=\w)[\s_.-]+(?=\w)", "_", unicodedata.normalize("NFKC", name).casefold().strip())


def lookalike_key(name: str) -> str:
    """Equal for `walk`, `Walk` and `walk.`, and for `1`, `01` and `1.0`."""
    key = " ".join(unicodedata.normalize("NFKC", name).casefold().split()).rstrip(".")
    if re.fullmatch(r"[-+]?[0-9]{1,20}([.,][0-9]{1,8})?", key):
        return str(Decimal(key.replace(",", ".")).normalize())
    return key


def category_of(channel: str, categories: Iterable[str]) -> str | None:
    """The column of which a channel such as `soil=clay` marks one value."""
    return next((column for column in categories if channel.startswith(f"{column}=")), None)


def listing(names: Iterable[str], most: int = 12) -> str:
    names = list(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def path_ends_with(path: Path, ending: str) -> bool:
    """`ending` is whole names, in which `*` is any text."""
    return fnmatchcase(
        f"/{path.as_posix()}", f"*/{ending.removeprefix('./').lstrip('/')}".replace("[", "[[]")
    )


def fits(name: str, pattern: str) -> bool:
    """Whether a column's name is `pattern`, in which `*` is any text."""
    if "*" not in pattern:
        return column_key(name) == column_key(pattern)
    return fnmatchcase(name.casefold(), pattern.casefold().replace("[", "[[]").replace("?", "[?]"))


def as_number(text: str) -> float | None:
    try:
        return None if math.isnan(number := float(text)) else number
    except ValueError:
        return None


def find_name(name: str, known: list[str]) -> int | None:
    """The place of `name` in `known`, or else of its only lookalike there."""
    if name in known:
        return known.index(name)
    places = [place for place, other in enumerate(known) if lookalike_key(other) == lookalike_key(name)]
    return places[0] if len(places) == 1 else None


def is_named(name: str, pattern: re.Pattern[str]) -> bool:
    """`PatientID` is tried as `patientid` and as `patient_id`."""
    parted = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name)
    return any(pattern.fullmatch(column_key(spelling)) for spelling in (name, parted))


def is_time_name(name: str) -> bool:
    return is_named(name, _TIME_NAME)


class Vocabulary:
    """Numbers the names of one role as they first appear. Names are text: `NA` and `01` stay as they are."""

    def __init__(
        self, lookalikes: str = "keep", ignored: Iterable[str] = (), limit: tuple[int, str] | None = None
    ) -> None:
        """`limit` is the most names allowed, and what to tell the user past it."""
        self.names: list[str] = []
        self._codes = dict.fromkeys(["", *map(tidy, ignored)], NO_NAME)
        self._by_key = {lookalike_key(name): name for name in self._codes if name}
        self._lookalikes = lookalikes
        self._limit = limit

    def code(self, name: str) -> int:
        name = tidy(name)
        if name not in self._codes:
            self._codes[name] = self._new_code(name)
        return self._codes[name]

    def _new_code(self, name: str) -> int:
        if re.search(r"[\x00-\x08\x0a-\x1f]", name):
            raise BadName(f"{name[:60]!r} holds a line break or control character: remove it.")
        twin = name if self._lookalikes == "keep" else self._by_key.setdefault(lookalike_key(name), name)
        if twin != name:
            if self._lookalikes == "merge":
                return self._codes[twin]
            raise looks_like(name, twin, "--ignore_labels" * (self._codes[twin] == NO_NAME))
        if self._limit and len(self.names) == self._limit[0]:
            raise BadName(f"{name!r} is past the limit of {self._limit[0]:,} {self._limit[1]}")
        self.names.append(name)
        return len(self.names) - 1
