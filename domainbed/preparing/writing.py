"""`prepare`: read a user's files, check the examples, and write them as a dataset."""

import contextlib
import dataclasses
import functools
import itertools
import re
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from domainbed import catalog
from domainbed.datasets.store import Store, StoreWriter, is_store
from domainbed.errors import DomainBedError, counted, note
from domainbed.preparing.checks import check_store
from domainbed.preparing.derived import with_date
from domainbed.preparing.files import SOUND_SUFFIXES, Found, PathPattern, find_files, is_signals
from domainbed.preparing.groups import (
    Groups,
    axes_lines,
    body_units,
    confined_classes,
    deal_subjects,
    parse_axes,
)
from domainbed.preparing.names import NO_NAME, fits, listing
from domainbed.preparing.reading import Reader
from domainbed.preparing.recipe import FileFormat, Grouping, Recipe, settings_from
from domainbed.preparing.rows import Names
from domainbed.preparing.stages import Examples
from domainbed.preparing.summary import (
    class_table,
    main_cause,
    nothing_found,
    reading_lines,
    warn_of_classes,
    warn_of_gaps,
    warn_of_reading,
    warn_of_remarks,
)
from domainbed.preparing.units import Magnitudes

_ALSO_TAKEN = ("Debug", "MNIST", "office_home", "terra_incognita", "domain_net", "spawrious224")
_OF_TABLES = ("window", "path", "rename", "sums", "categories", "scale", "positions", "ignore_columns")
_NOUNS = {"windows": "windows", "table": "rows", "arrays": "arrays", "images": "images"}


def prepare(
    source: Path, folder: Path, options: Mapping[str, Any], overwrite: bool = False, only_images: bool = False
) -> list[str]:
    """Make the dataset `folder`, and return the lines that describe it. `options` are flags, as in a recipe."""
    recipe, file_format, grouping = (settings_from(kind, options) for kind in (Recipe, FileFormat, Grouping))
    _check_flags(recipe, file_format, grouping)
    check_destination(source, folder, overwrite)
    of_tables = any(getattr(recipe, name) for name in _OF_TABLES) or file_format.labels
    found = find_files(
        source, ["tables"] if of_tables else ["tables", "arrays", "images"], recipe, file_format
    )
    if found.unread:
        note(found.unread)
    if recipe.rate and not (recipe.time or recipe.source_rate or is_signals(found.files[0].path)):
        raise DomainBedError(
            "--rate needs a clock: name it with --time, or state the files' rate with --source_rate."
        )
    surveyed = Reader(recipe, file_format).survey(found)
    new_reader = functools.partial(
        Reader, file_format=file_format, grouped=bool(grouping.groups), surveyed=surveyed
    )
    recipe = _with_clock(found, new_reader(recipe))
    groups = _groups(grouping.groups, found, new_reader(recipe))
    while isinstance(
        made := _write(found, new_reader(recipe), grouping, groups, folder, overwrite, only_images), Groups
    ):
        groups = made
    return made


def _write(
    found: Found,
    reader: Reader,
    grouping: Grouping,
    groups: Groups | None,
    folder: Path,
    overwrite: bool,
    only_images: bool,
) -> list[str] | Groups:
    """The dataset's description; or, with nothing written, better groups, as the subjects' classes are now known."""
    recipe, schema, file_format = reader.recipe, reader.schema, reader.file_format
    if _count(grouping.groups):  # a subject whose files give nothing is still in a group
        _name_subjects_by_path(found, reader)
    axes, batches = parse_axes(grouping.axes), reader.read(found)
    if (first := next(batches, None)) is None:
        raise nothing_found(found.root, reader)
    if only_images and schema.kind != "images":
        raise DomainBedError(
            f"--features needs images or a manifest, and {found.root} holds {_NOUNS[schema.kind]}."
        )
    shape, units = first[1].inputs.shape[1:], body_units(axes, schema)
    reader.scales.check_channels(schema.channels or ())
    magnitudes, recordings = Magnitudes(schema.channels or ()), _RecordingNumbers()
    classes: dict[str, set[str]] = {}  # of each subject

    with StoreWriter(folder, schema.kind, overwrite=overwrite) as writer:
        for path, examples in itertools.chain([first], batches):
            if examples.inputs.shape[1:] != shape:
                raise DomainBedError(
                    f"{path} holds examples of another shape than the first file: make them agree."
                )
            numbers = (
                recordings.of(path, examples) if recipe.window or "recording" in schema.columns else None
            )
            _add(writer, examples, numbers, reader.names, groups)
            for subject, label in set(zip(examples.domain.tolist(), examples.label.tolist())):
                (name,) = reader.names.spelt("domain", np.array([subject]))
                classes.setdefault(name, set()).add(reader.names["label"].names[label])
            if schema.kind in ("windows", "table"):
                magnitudes.observe(str(path), examples.inputs, examples.domain, examples.label)

        _check_result(reader, groups, set().union(*classes.values()))
        if groups and (better := _mixed_groups(grouping.groups, groups, classes, file_format)):
            return better
        warn_of_reading(reader)
        if found.files[0].path.suffix.lower() not in SOUND_SUFFIXES:  # which has one unit, and any loudness
            magnitudes.check(reader.names["domain"].names, file_format, bool(recipe.scale))

        def check(staged: Store) -> None:
            check_store(staged, file_format.accept)
            warn_of_gaps(staged)
            warn_of_classes(reader, writer.counts, set(classes))

        domains = [name for name in (groups.members if groups else recipe.positions) if name in writer.counts]
        preprocessing = {**_preprocessing(reader, shape), "magnitudes": magnitudes.summary()}
        store = writer.finish(domains, None, schema.channels, preprocessing, units, check)

    noun = "clips" if recipe.clips else _NOUNS[store.kind]
    size = f" of {shape[0]} rows" * (store.kind == "windows") if shape else ""
    size += f" at {rate:g} Hz" if (rate := recipe.rate or (schema.rates and preprocessing["rate_hz"])) else ""
    return [
        f"{folder.name}: {sum(store.sizes):,} {noun}{size}, {len(store.class_names):,} classes, "
        f"{counted(len(store.environments), 'domain')}, from {counted(reader.notes.events['files'], 'file')}",
        *reading_lines(reader),
        *axes_lines(units, schema),
        *(f"Domain {name}: {', '.join(some)}" for name, some in (groups.members if groups else {}).items()),
        "",
        *class_table(writer.counts, store.environments, store.class_names),
    ]


def _with_clock(found: Found, reader: Reader) -> Recipe:
    """The recipe, with the column that is plainly a clock as its --time, and with its date."""
    recipe, file_format = reader.recipe, reader.file_format
    if recipe.window and not (recipe.time or recipe.source_rate or "gaps" in file_format.accept):
        next(reader.read(found), None)
        recipe = dataclasses.replace(recipe, time=reader.schema.clock)
    # Labels' intervals, or a format, may be meant for the time of day alone.
    if recipe.window and recipe.time and not file_format.labels and "%d" in (file_format.time_format or "%d"):
        with contextlib.suppress(DomainBedError), reader.open(found.files[0]) as table:  # reading reports it
            recipe = dataclasses.replace(recipe, time=with_date(table, recipe.time))
    if recipe.max_gap and not recipe.time:
        raise DomainBedError("--max_gap needs a clock: name it with --time.")
    return recipe


def _groups(words: Sequence[str], found: Found, reader: Reader) -> Groups | None:
    if (count := _count(words)) is None:
        return Groups.parse(words) if words else None
    # A number of groups needs every subject's name first.
    if not _name_subjects_by_path(found, reader):
        deque(reader.read(found), maxlen=0)
    return Groups(deal_subjects(dict.fromkeys(reader.names["domain"].names, ()), count))


def _name_subjects_by_path(found: Found, reader: Reader) -> bool:
    named = [reader.names.of_path("domain", file, 1) for file in found.files if "domain" in file.fields]
    return bool(named)


def _count(words: Sequence[str]) -> int | None:
    return int(words[0]) if len(words) == 1 and words[0].isdecimal() else None


def _mixed_groups(
    words: Sequence[str], groups: Groups, classes: Mapping[str, set[str]], file_format: FileFormat
) -> Groups | None:
    if "groups" in file_format.accept:
        return None
    if count := _count(words):
        everyone = {one: classes.get(one, set()) for some in groups.members.values() for one in some}
        if (dealt := deal_subjects(everyone, count)) != groups.members:
            return Groups(dealt)
    members = [[one for one in classes if groups.domain_of(one) == name] for name in groups.members]
    if confined := confined_classes(members, classes):
        file_format.stop(
            "groups",
            f"--groups puts every subject of the class {listing(confined)} in one group, so a model that is "
            "tested on that group has never met it. Mix the groups.",
        )
    return None


def _add(
    writer: StoreWriter,
    examples: Examples,
    recordings: np.ndarray | None,
    names: Names,
    groups: Groups | None,
) -> None:
    """Add each example to its domain, in order."""
    codes, subject_of = np.unique(examples.domain, return_inverse=True)
    subjects = names.spelt("domain", codes)
    domains = np.array([groups.domain_of(name) if groups else name for name in subjects], object)
    if examples.position[0] != NO_NAME:  # a batch is of one position
        domains[:] = names.spelt("position", examples.position[:1])[0]
    for domain in dict.fromkeys(domains):
        own = (domains == domain)[subject_of]
        labels = names.spelt("label", examples.label[own])
        members = names.spelt("domain", examples.domain[own]) if groups else ()
        writer.add(
            domain, examples.inputs[own], labels, None if recordings is None else recordings[own], members
        )


class _RecordingNumbers:
    """One number for each recording of each subject in each file; where none is named, for each unbroken stretch."""

    def __init__(self) -> None:
        self._path: Path | None = None
        self._earlier = 0
        self._numbers: dict[tuple[int, ...], int] = {}

    def of(self, path: Path, examples: Examples) -> np.ndarray:
        if path != self._path:
            self._path, self._earlier, self._numbers = path, self._earlier + len(self._numbers), {}
        stretch = np.where(examples.recording == NO_NAME, examples.stretch, 0)
        keys = zip(examples.domain.tolist(), examples.recording.tolist(), stretch.tolist())
        return self._earlier + np.array([self._numbers.setdefault(key, len(self._numbers)) for key in keys])


def _preprocessing(reader: Reader, shape: tuple[int, ...]) -> dict[str, object]:
    recipe, schema = reader.recipe, reader.schema
    if schema.kind == "windows":
        recipe = dataclasses.replace(
            recipe, window=shape[0], missing=None if recipe.keeps_gaps else recipe.missing
        )
    recipe = dataclasses.replace(recipe, sensors=schema.sensor_names, categories=schema.categories)
    steps, rate = (
        list(reader.notes.spacing.values()),
        recipe.rate or recipe.stated_rate() or min(schema.rates, default=None),
    )
    return {
        **recipe.as_preprocessing(),
        "time_step": float(np.median(steps)) if steps else None,
        "rate_hz": None if recipe.clips == "stretch" else rate,
        **({"as_shown": True} if schema.kind == "images" else {}),
    }


def _check_flags(recipe: Recipe, file_format: FileFormat, grouping: Grouping) -> None:
    roles = PathPattern(recipe.pattern).roles if recipe.pattern else []
    joins = recipe.sensor or "sensor" in roles
    problems = {
        "--before_event needs events: a column of markers as --label, or a file of them as --labels.": (
            recipe.at_events and "label" in roles
        ),
        "{sensor} is for recordings: give --window too.": joins and not recipe.window,
        "--sensors needs --sensor, or {sensor} in --pattern.": recipe.sensors and not joins,
        "--categories cannot be used with joined sensors.": recipe.categories and joins,
        "the label is given by both --labels and --pattern: keep one.": file_format.labels
        and "label" in roles,
        "the domains are given by both --positions and --groups: keep one.": recipe.positions
        and grouping.groups,
        "each recording is one example with --clips: leave out --stride.": recipe.clips and recipe.stride,
        "--max_gap is for a clock, and --source_rate stands in for one: keep one.": (
            recipe.max_gap and recipe.source_rate
        ),
    }
    for problem in (problem for problem, applies in problems.items() if applies):
        raise DomainBedError(problem)


def _check_result(reader: Reader, groups: Groups | None, classes: set[str]) -> None:
    reader.check()
    reader.scales.check_used()
    met = {*reader.notes.names, *(reader.schema.channels or ())}
    for name, flag in reader.recipe.columns_named().items():
        if name not in met and not any(fits(column, name) for column in met):
            raise DomainBedError(f"--{flag}: no file has a column or a sensor {name!r}.")
    if groups:
        groups.check_all_found(reader.names["domain"].names)
    if len(classes) < 2:
        lost = [name for name in reader.names["label"].names if name not in classes]
        warn_of_remarks(reader.notes)
        unfit = reader.notes.events["unused intervals"]
        cause = "Check that --labels fits these recordings." if unfit else main_cause(reader)
        advice = f"None is left of {listing(lost)}. {cause}" if lost else "Check --label."
        raise DomainBedError(f"every example is of the class {min(classes)}. {advice}")


def check_name(name: str) -> None:
    if not re.fullmatch(r"\w[\w.+-]{0,99}", name):
        raise DomainBedError(f"--name {name!r} must be letters, digits, _, ., + and -, such as MySensors.")
    # Compared without case, as the name becomes a folder beside the built-in datasets' own.
    if name.casefold() in {taken.casefold() for taken in (*catalog.DATASETS, *_ALSO_TAKEN)}:
        raise DomainBedError(f"--name {name} is a built-in dataset's: choose another, such as My{name}.")


def check_destination(source: Path, folder: Path, overwrite: bool) -> None:
    if source.resolve().is_relative_to(folder.resolve()):
        raise DomainBedError(
            f"the dataset would replace {folder}, which holds its source: use another --name."
        )
    if is_store(folder) and not overwrite:
        raise DomainBedError(f"{folder} is already a dataset: pass --overwrite, or use another --name.")
