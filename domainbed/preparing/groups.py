"""What belongs together: subjects in domains (`--groups`), and channels in body units (`--axes`)."""

import itertools
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from domainbed.datasets.body_units import infer_body_units
from domainbed.datasets.store import natural_order
from domainbed.errors import DomainBedError, suggestion
from domainbed.preparing.columns import Schema
from domainbed.preparing.names import column_key, find_name, listing, tidy
from domainbed.preparing.recipe import MAX_DOMAINS

BodyUnits = list[list[list[int]]]  # unit, sensor, the channels of x, y and z


class Groups:
    def __init__(self, members: dict[str, list[str]]) -> None:
        if len(members) > MAX_DOMAINS:
            raise DomainBedError(f"--groups makes {len(members):,} domains, past the limit of {MAX_DOMAINS}.")
        self.members = members
        self._group = {member: name for name, some in members.items() for member in some}
        self._met: dict[str, str] = {}  # the data's spelling of a subject, and that of --groups

    @classmethod
    def parse(cls, words: Sequence[str]) -> "Groups":
        """From `north=ann,bo south=cy`. A group without a name is called `ann+bo`. `1-9` is a range."""
        members: dict[str, list[str]] = {}
        for word in words:
            name, equals, listed = word.partition("=")
            some = [tidy(member) for member in (listed if equals else word).split(",")]
            name = tidy(name) if equals else "+".join(some)
            if not name or not all(some) or name in members:
                raise DomainBedError(
                    f"--groups {word} is empty or repeats a name: write groups as north=ann,bo south=cy,di."
                )
            members[name] = some
        everyone = [member for some in members.values() for member in some]
        if twice := [member for member in everyone if everyone.count(member) > 1]:
            raise DomainBedError(f"--groups lists {twice[0]} twice: put each subject in one group.")
        return cls(members)

    def domain_of(self, subject: str) -> str:
        if subject not in self._met:
            everyone = list(self._group)
            if (place := find_name(subject, everyone)) is None and (
                place := _range_of(subject, everyone)
            ) is None:
                raise DomainBedError(
                    f"the data has the subject {subject!r}, which is in none of --groups: add it."
                    + suggestion(subject, everyone)
                )
            self._met[subject] = everyone[place]
        return self._group[self._met[subject]]

    def check_all_found(self, subjects: list[str]) -> None:
        ranges = set(self._met.values())  # a range need not be full
        if absent := [one for one in self._group if find_name(one, subjects) is None and one not in ranges]:
            raise DomainBedError(
                f"--groups lists {listing(absent)}, but the data has only {listing(subjects)}."
            )


def deal_subjects(classes: Mapping[str, Collection[str]], count: int) -> dict[str, list[str]]:
    """`count` even groups, from each subject's classes: consecutive, unless that would set the classes apart."""
    subjects = sorted(classes, key=natural_order)
    if not 0 < count <= len(subjects):
        raise DomainBedError(f"--groups {count} must be from 1 to the number of subjects, {len(subjects)}.")
    ends = [len(subjects) * group // count for group in range(count + 1)]
    groups = [subjects[start:end] for start, end in itertools.pairwise(ends)]
    has_one_class = any(len({name for one in group for name in classes[one]}) == 1 for group in groups)
    owners = Counter(name for own in classes.values() for name in own)
    # Where a subject has one class, as a patient has, each group can have every class that is common enough.
    common = {name for name in owners if owners[name] >= count and owners.total() <= len(subjects)}
    lacks_a_class = any(common.difference(*(classes[one] for one in group)) for group in groups)
    if has_one_class or lacks_a_class or confined_classes(groups, classes):
        # Subjects of one class, the rarest first, go to the groups in turn.
        subjects.sort(key=lambda one: sorted((owners[name], name) for name in classes[one]))
        groups = sorted(
            (sorted(subjects[first::count], key=natural_order) for first in range(count)),
            key=lambda group: natural_order(group[0]),
        )
    return {f"group{number}": group for number, group in enumerate(groups, 1)}


def confined_classes(
    groups: Collection[Collection[str]], classes: Mapping[str, Collection[str]]
) -> list[str]:
    """Those that several subjects have, all in one group. A model that is tested on it has never met them."""
    owners = Counter(name for own in classes.values() for name in own)
    spread = Counter(name for group in groups for name in {name for one in group for name in classes[one]})
    return sorted(name for name in owners if owners[name] > 1 == spread[name] < len(groups))


def _range_of(subject: str, members: Sequence[str]) -> int | None:
    """The place of the member, such as `1-9`, that holds a numbered subject."""
    if not re.fullmatch(r"[0-9]{1,18}", subject):
        return None
    ranges = {
        place: re.fullmatch(r"([0-9]{1,18})-([0-9]{1,18})", member) for place, member in enumerate(members)
    }
    places = [
        place for place, ends in ranges.items() if ends and int(ends[1]) <= int(subject) <= int(ends[2])
    ]
    if len(places) > 1:
        raise DomainBedError(f"--groups lists {subject} twice: put each subject in one group.")
    return places[0] if places else None


def parse_axes(words: Sequence[str]) -> list[list[str]]:
    """The channels of each unit, from `wrist=ax,ay,az,gx,gy,gz`. The name before `=` is for the reader."""
    units = [[tidy(name) for name in word.split("=", 1)[-1].split(",")] for word in words]
    for word, names in zip(words, units):
        if len(names) % 3 or not all(names):
            raise DomainBedError(
                f"--axes {word} must list channels in threes, as in wrist=ax,ay,az,gx,gy,gz."
            )
    return units


def body_units(axes: list[list[str]], schema: Schema) -> BodyUnits | None:
    if not axes:
        return None
    if schema.kind != "windows":
        raise DomainBedError("--axes is for recordings: give --window too, or leave it out.")
    channels = list(schema.channels or ())
    places = {column_key(name): place for place, name in enumerate(channels)}
    taken: set[int] = set()

    def place_of(name: str) -> int:
        place = channels.index(name) if name in channels else places.get(column_key(name))
        if place is None:
            raise DomainBedError(
                f"--axes lists {name}, which is not a channel.{suggestion(name, channels)} "
                f"The channels are {listing(channels)}."
            )
        if place in taken:
            raise DomainBedError(f"--axes lists {name} twice: put each channel in one triple.")
        taken.add(place)
        return place

    return [[list(map(place_of, names[x : x + 3])) for x in range(0, len(names), 3)] for names in axes]


def axes_lines(given: BodyUnits | None, schema: Schema) -> list[str]:
    if schema.kind != "windows":
        return []
    channels = schema.channels or ()
    if not (units := given or infer_body_units(channels)):
        return ["Body units: none in the channels' names; to augment by rotation, give --axes"]
    spelt = (" ".join(f"({', '.join(channels[axis] for axis in xyz)})" for xyz in unit) for unit in units)
    return [f"Body units, {'as given' if given else 'from the names'} (--axes): {'; '.join(spelt)}"]
