"""Files to examples: the one path by which both `prepare` and `predict` read.

`Reader._examples` is the pipeline that turns a table into windows.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from tqdm import tqdm

from domainbed.errors import DomainBedError, note
from domainbed.preparing.arrays import image_path, listed_images, read_arrays, read_image
from domainbed.preparing.benchmark_formats import SvmlightTable
from domainbed.preparing.cells import Table
from domainbed.preparing.checks import Extremes
from domainbed.preparing.choosing import Survey, survey
from domainbed.preparing.clocks import OTHER_RATE, STEPS_TO_JUDGE, in_unit_of, step_to_resample_at, usual_step
from domainbed.preparing.columns import Schema, keep_position, own_clocks, wanted_columns
from domainbed.preparing.derived import derive, sources_of
from domainbed.preparing.files import DataFile, Found, find_files, find_new_files
from domainbed.preparing.joining import Joiner
from domainbed.preparing.labels import LabelFile, LabelFiles, drop_unlabelled
from domainbed.preparing.names import column_key, listing
from domainbed.preparing.recipe import FileFormat, Recipe
from domainbed.preparing.rows import Names, RowParser, parse_by_clock, parse_rows
from domainbed.preparing.sensors import (
    Overlaps,
    advising_on_other_files,
    check_file_names,
    files_by_recording,
    rows_by_sensor,
    sensors_in,
)
from domainbed.preparing.signals import SignalTable
from domainbed.preparing.stages import Examples, Notes, Rows, Stage
from domainbed.preparing.tables import frame_table, open_table
from domainbed.preparing.units import Scales
from domainbed.preparing.windows import Windower

_T = TypeVar("_T")


class _Recording(NamedTuple):
    rows: Iterator[Rows]
    parser: RowParser  # of the first sensor
    has_clock: bool
    is_joined: bool  # or resampled, so that its gaps in time are marked already


class Reader:
    """Reads one set of files. When `predicting`, no row needs a label or a domain, and their columns may be absent.

    `trained_step` is the time between a model's rows, in its clock's unit, and `trained_rate` is in Hz, if known.
    With `grouped`, there may be more subjects than domains.
    """

    def __init__(
        self,
        recipe: Recipe,
        file_format: FileFormat,
        predicting: bool = False,
        trained_step: float | None = None,
        trained_rate: float | None = None,
        grouped: bool = False,
        surveyed: Survey | None = None,
    ) -> None:
        self.recipe, self.file_format = recipe, file_format
        self.predicting, self.trained_step, self.trained_rate = predicting, trained_step, trained_rate
        self.schema = Schema(recipe, file_format, predicting, surveyed or Survey())
        self.names = Names(recipe, file_format.decimal, predicting, grouped)
        self.scales = Scales(recipe.scale)
        self.notes = Notes()  # those of all the stages that have finished
        self._extremes, self._overlaps = Extremes(), Overlaps(recipe, file_format)

    def files(self, root: Path, kinds: Sequence[str]) -> Iterator[tuple[Path, Examples]]:
        """As `read`, of the "tables", "arrays" or "images" at `root`."""
        found = (find_new_files if self.predicting else find_files)(
            root, kinds, self.recipe, self.file_format
        )
        if found.unread:
            note(found.unread)
        return self.read(found)

    def frame(self, frame: Any) -> Iterator[Examples]:
        """Of a pandas DataFrame."""
        found = Found(Path(), "tables", [DataFile(Path("frame"), frame=frame)], "")
        return (examples for _, examples in self.read(found))

    def survey(self, found: Found) -> Survey:
        """What must be known of all the files before the first row is read."""
        recipe, lead = self.recipe, found.files[0]
        if found.kind != "tables" or recipe.sensor or "sensor" in lead.fields:
            return Survey()
        with self.open(lead) as table:
            may_choose = not (recipe.positions or table.rate or image_path(table, recipe, self.schema, False))
        if isinstance(table, SvmlightTable):
            names = {name for other in self._each_table(found.files) for name in other.names}
            self.schema.surveyed = Survey(also_wanted=list(names))
        elif may_choose and recipe.keeps_gaps and len(found.files) > 1:
            headers = {other.source: other.header() for other in self._each_table(found.files)}
            self.schema.surveyed = Survey(headers=headers)
        known = self.schema.surveyed
        surveyed = survey(self._each_table(known.fullest_first(found.files)), recipe, may_choose)
        return dataclasses.replace(surveyed, also_wanted=known.also_wanted, headers=known.headers)

    def read(self, found: Found) -> Iterator[tuple[Path, Examples]]:
        """Batches of examples, none empty, each with the file that it came from."""
        batches = self._tables(found) if found.kind == "tables" else self._whole_examples(found)
        return ((path, examples) for path, examples in batches if len(examples))

    def check(self) -> None:
        """Stop at what shows only once all is read."""
        self._extremes.check()
        notes, stop = self.notes, self.file_format.stop
        if self.recipe.clips and notes.gaps and notes.clocks and notes.lengths:
            step = max(clock.step for clock in notes.clocks.values())
            if max(notes.gaps) > step * max(10, min(notes.lengths) / 4):
                stop(
                    "gaps",
                    f"a gap of {max(notes.gaps):.4g} in time within a clip would be closed up. "
                    "If it parts two recordings, name those with --recording.",
                )
        if notes.events["marked"] > notes.events["rows"] / 2:
            stop(
                "labels", "most rows have a marker. Name the one that stands for no event: --ignore_labels 0."
            )
        if len(rates := self.schema.rates) > 1 and self.recipe.clips != "stretch" and not self.predicting:
            stated = listing((f"{file} is at {rate:g} Hz" for rate, file in rates.items()), 3)
            stop("rates", f"{stated}. Bring them to one rate with --rate {min(rates):g}.")
        spacing = notes.spacing | notes.odd_spacing
        if spacing and self.recipe.clips != "stretch" and not self.trained_step:
            fine, coarse = (pick(spacing, key=lambda file: spacing[file]) for pick in (min, max))
            if spacing[coarse] > OTHER_RATE * spacing[fine]:
                stop(
                    "rates",
                    f"rows are {spacing[fine]:.4g} apart in {fine} and {spacing[coarse]:.4g} in {coarse}. "
                    "Bring them to one rate with --rate HZ.",
                )

    def _run(self, stage: Stage[_T]) -> Iterator[_T]:
        """A stage's results. Its notes are kept."""
        self.notes += yield from stage

    def _whole_examples(self, found: Found) -> Iterator[tuple[Path, Examples]]:
        self.notes.events["files"] = len(found.files)
        for file in _with_progress(found.files):
            if found.kind == "images":
                self.schema.kind, stage = "images", read_image(file, self.names)
            else:
                stage = read_arrays(
                    file, self.recipe, self.schema, self.names, self._extremes, self.predicting
                )
            yield from ((file.path, examples) for examples in self._run(stage))

    def _tables(self, found: Found) -> Iterator[tuple[Path, Examples]]:
        recipe = self.recipe
        if "sensor" in found.files[0].fields:
            recordings = list(self._run(files_by_recording(found.files, self.schema, recipe)))
        else:
            recordings = [{"": file} for file in self.schema.surveyed.fullest_first(found.files)]
            if recipe.window and not recipe.sensor:
                check_file_names(found.files, recipe, self.file_format)
        label_files = LabelFiles(found.root, recipe, self.file_format, self.names, self.predicting)
        for files in _with_progress(recordings):
            self.notes.events["files"] += len(files)
            lead = next(iter(files.values()))
            labels = label_files.of(lead) if self.file_format.labels else None
            for position in self._positions(lead):
                with advising_on_other_files(files, recipe), contextlib.ExitStack() as stack:
                    tables = {
                        name: stack.enter_context(self.open(file, position)) for name, file in files.items()
                    }
                    for examples in self._examples(files, tables, labels):
                        examples.position[:] = self.names["position"].code(position)
                        yield lead.path, examples
                for table in tables.values():
                    self.notes.skipped += table.skipped
        self._overlaps.check_lengths()
        for labels in label_files.read.values():
            self.notes += labels.notes()

    def _examples(
        self, files: Mapping[str, DataFile], tables: Mapping[str, Table], labels: LabelFile | None
    ) -> Iterator[Examples]:
        """Of one file, under the name ""; or of the files of one recording, by sensor."""
        recipe, file, table = self.recipe, next(iter(files.values())), next(iter(tables.values()))
        if path := image_path(table, recipe, self.schema, self.predicting):
            self.schema.kind = "images"
            yield from self._run(listed_images(self.parser(table, file), path))
            return
        self.schema.kind = "windows" if recipe.window else "table"
        if table.rate:
            self.schema.rates.setdefault(table.rate, str(table.source))
            self.schema.columns.setdefault("time", "the file's rate")

        # Choose the columns, parse the rows, and bring them to one clock.
        if self.is_long(table) or "" not in files:
            rows, parser, has_clock, is_joined = self._join_sensors(files, tables)
        elif recipe.window and not table.rate and (clocks := own_clocks(table)):
            rows, parser, has_clock, is_joined = self._join_clocks(file, table, clocks)
        else:
            rows, parser, has_clock, is_joined = self._one_sensor(file, table)
        if self.predicting and not (has_clock or recipe.source_rate):
            rows = _timed_by_count(rows, self.trained_step or 1.0)

        # Label them.
        if labels:
            rows = labels.labelled(rows, parser, has_clock or bool(recipe.source_rate))
        if not (self.predicting or recipe.crosses_labels):
            rows = self._run(drop_unlabelled(rows))

        # Cut them into windows.
        windower = Windower(str(table.source), recipe, has_clock and not is_joined, self.predicting)
        yield from self._run(windower.cut(rows))
        self.schema.has_dates = parser.times.in_seconds and not table.rate

    def _one_sensor(self, file: DataFile, table: Table) -> _Recording:
        """Resampled if that is asked for, or if the first rows show another rate than the model's."""
        is_resampled = bool(self.recipe.rate or self.recipe.source_rate)
        is_plain = not (is_resampled or self.file_format.labels or self.predicting)
        parser = self.parser(
            table, file, needs_label=is_plain and not self.recipe.crosses_labels, absolute=not is_plain
        )
        rows = self._parsed(parser)
        if table.rate:  # it is read at the right rate, and has no gaps
            return _Recording(rows, parser, True, True)
        if parser.is_timed and self.trained_step and not is_resampled:
            first = next(rows)
            steps = first[first.usable].steps_within_streams()[:STEPS_TO_JUDGE]
            rows, forward = itertools.chain([first], rows), steps[steps > 0]
            is_fine = len(forward) > 0.8 * len(steps)
            is_resampled = is_fine and bool(step_to_resample_at(usual_step(forward), self.trained_step))
        if is_resampled:
            rows = self._joined((("", some) for some in rows), [""], parser, parser.is_timed, self.recipe)
        return _Recording(rows, parser, parser.is_timed, is_resampled)

    def _parsed(self, parser: RowParser) -> Iterator[Rows]:
        """Of a file that is read as a whole recording, though it may yet prove one sensor's."""
        for _, rows in self._run(parse_rows((("", block) for block in parser.table.blocks()), {"": parser})):
            yield rows
        if parser.first and self.recipe.window:
            self._overlaps.add(parser.file, parser.first, parser.count, parser.start, parser.end)

    def _join_sensors(self, files: Mapping[str, DataFile], tables: Mapping[str, Table]) -> _Recording:
        """From a file for each sensor, or a long table."""
        schema, lead, table = self.schema, next(iter(files.values())), next(iter(tables.values()))
        if self.is_long(table):
            places = [table.require(column, "--sensor") for column in self.recipe.sensor]
            table.hidden.update(places)
            schema.columns.setdefault("sensor", " and ".join(table.names[place] for place in places))
            if schema.sensors is None:
                with self.open(lead) as again:
                    schema.settle_sensors(sensors_in(again, self.recipe))
            blocks = self._run(rows_by_sensor(table, schema.sensor_names, self.recipe))
            parsers = {name: self.parser(table, lead, name) for name in schema.sensor_names}
        else:
            blocks = ((name, block) for name in files for block in tables[name].blocks())
            parsers = {name: self.parser(tables[name], file, name, lead) for name, file in files.items()}
        first, is_timed = next(iter(parsers.values())), all(one.is_timed for one in parsers.values())
        rows = self._joined(
            self._run(parse_rows(blocks, parsers)), list(parsers), first, is_timed, self.recipe
        )
        assert schema.sensors
        return _Recording(_in_order(rows, schema.sensors.order), first, first.is_timed, True)

    def _join_clocks(self, file: DataFile, table: Table, clocks: list[int]) -> _Recording:
        """Each channel is on the clock to its left. They are joined on that of --time, or the first."""
        named = [
            place for place in clocks if column_key(table.names[place]) == column_key(self.recipe.time or "")
        ]
        lead = [*named, *clocks][0]
        self.schema.clock = self.schema.columns.setdefault("time", table.names[lead])
        table.hidden.update(clocks)
        parser = self.parser(table, file, recipe=dataclasses.replace(self.recipe, time=None, missing="drop"))
        owners = np.take(clocks, (np.searchsorted(clocks, parser.channels(table.first).leftmost) - 1).clip(0))
        used = sorted(set(owners.tolist()), key=lambda clock: (clock != lead, clock))
        sensors = {f"column {clock + 1}": clock for clock in used}
        timed = dataclasses.replace(self.recipe, time=table.names[lead], source_rate=())
        rows = self._joined(
            self._run(parse_by_clock(parser, sensors, owners)), list(sensors), parser, True, timed
        )
        order = np.argsort(np.concatenate([np.flatnonzero(owners == clock) for clock in used]))
        return _Recording(_in_order(rows, order.tolist), parser, True, True)

    def _joined(
        self,
        rows: Iterable[tuple[str, Rows]],
        sensors: list[str],
        lead: RowParser,
        is_timed: bool,
        recipe: Recipe,
    ) -> Iterator[Rows]:
        if lead.table.rate:
            recipe = dataclasses.replace(recipe, time=None, source_rate=())
        joiner = Joiner(
            str(lead.table.source), sensors, recipe, self.file_format, self.predicting, self.trained_step
        )
        return self._run(joiner.join(rows, lead.times if is_timed else None))

    def parser(
        self,
        table: Table,
        file: DataFile,
        sensor: str = "",
        lead: DataFile | None = None,
        recipe: Recipe | None = None,
        needs_label: bool = False,
        absolute: bool = True,
    ) -> RowParser:
        shared = (self.file_format, self.schema, self.names, self.scales, self._extremes, self.predicting)
        return RowParser(
            table, file, recipe or self.recipe, *shared, sensor, lead or file, needs_label, absolute
        )

    def is_long(self, table: Table) -> bool:
        """A model that was trained on a long table may be given the sensors side by side."""
        return bool(self.recipe.sensor) and not (
            self.predicting and table.find(self.recipe.sensor[0]) is None
        )

    def _positions(self, file: DataFile) -> Sequence[str]:
        positions = self.recipe.positions
        if positions and self.predicting:  # a new file may hold only some, or one without its name
            with self.open(file) as table:
                positions = [one for one in positions if keep_position(table, one, self.recipe.positions)]
        return positions or [""]

    def _each_table(self, files: Iterable[DataFile]) -> Iterator[Table]:
        """With the columns hidden that cannot be channels, as they have other uses."""
        for file in files:
            with self.open(file) as table:
                taken = wanted_columns(file, self.recipe, self.file_format).values()
                table.hidden.update(place for name in taken for place in table.places(name))
                yield table

    @contextlib.contextmanager
    def open(self, file: DataFile, position: str = "") -> Iterator[Table]:
        """With its columns renamed, those that it lacks added, and those of other positions hidden."""
        recipe = self.recipe
        wanted = [*wanted_columns(file, recipe, self.file_format).values(), *(self.schema.channels or ())]
        wanted += [*recipe.sensor, *recipe.categories, *sources_of(recipe), *self.schema.surveyed.also_wanted]
        with (
            open_table(file.path, wanted, self.file_format, recipe)
            if file.frame is None
            else contextlib.nullcontext(frame_table(file.frame))
        ) as table:
            self.notes.names.update(table.names)
            derive(table, recipe)
            self.notes.names.update(table.names)
            if absent := [name for name in self.schema.surveyed.columns.values() if not table.places(name)]:
                table.add_empty(absent)
            if isinstance(table, SignalTable):
                self._set_rate(table)
            if position and not keep_position(table, position, recipe.positions):
                raise DomainBedError(
                    f"{table.source} has no column with {position} in its name, for --positions. "
                    f"Its columns are {listing(filter(None, table.names))}."
                )
            yield table

    def _set_rate(self, table: SignalTable) -> None:
        """That of --rate, or the model's. The file's own is exact, so even a near one is resampled."""
        recipe, own, step = self.recipe, table.own_rate, self.trained_step
        if not recipe.window:
            raise DomainBedError(f"{table.source} is a recording: give --window, or a table in its place.")
        if recipe.source_rate and not self.predicting:
            raise DomainBedError(f"{table.source} states its rate, {own:g} Hz: leave out --source_rate.")
        rate = recipe.rate or self.trained_rate
        if step and not rate:  # the unit of the training files' clock is not known
            if (seconds := in_unit_of(1 / own, step)) is None:
                raise DomainBedError(f"{table.source} is at {own:g} Hz: give the model's rate as --rate.")
            rate = 1 / seconds if step_to_resample_at(1 / own, step) else own
        if not rate or rate == own:
            return
        if rate > own and self.predicting:
            self.file_format.stop(
                "rates",
                f"{table.source} is at {own:g} Hz and the model at {rate:g}, so the file lacks the highest "
                "frequencies that the model may rely on.",
            )
        if table.find(recipe.label or "label") is not None:
            raise DomainBedError(
                f"resampling would blur the labels in {table.source}: give them in --labels."
            )
        table.rate, self.notes.rates[f"{own:g} Hz"] = rate, None


def _in_order(blocks: Iterable[Rows], order: Callable[[], list[int]]) -> Iterator[Rows]:
    """The channels' `order` is known only once every sensor has been read."""
    return (dataclasses.replace(rows, values=rows.values[:, order()]) for rows in blocks)


def _timed_by_count(blocks: Iterable[Rows], step: float) -> Iterator[Rows]:
    return (dataclasses.replace(rows, time=(rows.sample - 1) * step) for rows in blocks)


def _with_progress(files: Sequence[Any]) -> Iterator[Any]:
    return iter(tqdm(files, unit="file", leave=False, delay=2, disable=None))
