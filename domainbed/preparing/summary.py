"""Telling the user what was understood, what was dropped, and what would keep more."""

import shlex
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from domainbed.datasets.store import Store
from domainbed.errors import DomainBedError, counted, warn
from domainbed.preparing.cells import MISSING_MARKS
from domainbed.preparing.checks import columns_of, filled_cells, regression
from domainbed.preparing.choosing import TEXT
from domainbed.preparing.names import listing
from domainbed.preparing.reading import Reader
from domainbed.preparing.stages import (
    BAD_ROW,
    CUT_OFF,
    DISAGREEING,
    INCOMPLETE,
    LEFT_OVER,
    MISSING_VALUE,
    NO_LABEL,
    UNCOVERED,
    Notes,
)
from domainbed.preparing.windows import longest_fill

_MOST_NAMES = 60
_MOST_DOMAINS_ACROSS = 10
_EVENTS = {
    "gaps": "Gaps in time",
    "resets": "Times that start again",
    "filled": "Values interpolated",
    "unlabelled windows": "Windows dropped as mostly unlabelled",
    "lost events": "Events dropped as too near an end, a gap or a missing value",
}
_NEARLY_ALL = 0.9
_VALUES_AT_ONCE = 1 << 22


def reading_lines(reader: Reader) -> list[str]:
    """The columns used and the rows dropped."""
    notes, schema, lines = reader.notes, reader.schema, []
    if schema.channels and schema.kind != "images":
        lines.append(f"Channels ({len(schema.channels)}): {listing(schema.channels, _MOST_NAMES)}")
    if schema.columns:
        lines.append("Columns: " + ", ".join(f"{role} from {name}" for role, name in schema.columns.items()))
    if schema.left_out:
        reasons = (f"{name} ({reason})" for name, reason in schema.left_out.items())
        lines.append(f"Columns left out: {listing(reasons, _MOST_NAMES)}")
    if schema.kind == "table" and TEXT in schema.left_out.values():
        lines.append("To make inputs of a text column's values, name it in --categories")
    lines += reader.names.labels.lines()
    if (
        len(sensors := schema.sensor_names) > 1
        and notes.events["joined by time"] + notes.events["joined by row"]
    ):
        joined_by = "time" if notes.events["joined by time"] else "row"
        clock = f", on the clock of {sensors[0]}" * (joined_by == "time" and not notes.rates)
        lines.append(f"Sensors joined by {joined_by}{clock}: {listing(sensors, _MOST_NAMES)}")
    if notes.other_sensors:
        lines.append(
            f"Sensors left out{' (--sensors)' * (not reader.predicting)}: {listing(sorted(notes.other_sensors))}"
        )
    if clock_of_first := next(iter(notes.clocks.values()), None):
        step, longest = clock_of_first.step, clock_of_first.max_gap
        lines.append(f"Time: the usual step is {step:.4g}, and one above {longest:.4g} is a gap (--max_gap)")
    if notes.rates:
        lines.append(f"Resampled from {listing(notes.rates)}")
    if reader.recipe.clips and (lengths := notes.lengths):
        lines.append(f"Clips: {min(lengths):,} to {max(lengths):,} rows long")
    lines += [f"{title}: {notes.events[event]:,}" for event, title in _EVENTS.items() if notes.events[event]]
    if +notes.missing:
        lines.append(f"Missing values: {_counted(notes.missing)}")
    if +notes.skipped:
        lines.append(f"Rows that are not data: {_counted(notes.skipped)}")
    if schema.kind == "images" and not schema.columns and not +notes.dropped:  # a folder has no rows
        return lines
    return [*lines, f"Rows dropped: {_counted(notes.dropped) or 'none'}"]


def class_table(
    counts: Mapping[str, Counter[str]], domains: Sequence[str], classes: Sequence[str]
) -> list[str]:
    """Examples by class and domain, with the numbers that --test_envs takes."""
    table = [["", *(f"{number}: {domain}" for number, domain in enumerate(domains))]]
    table += [[name, *(f"{counts[domain][name]:,}" for domain in domains)] for name in classes]
    table += [["all", *(f"{counts[domain].total():,}" for domain in domains)]]
    if len(domains) > max(_MOST_DOMAINS_ACROSS, len(classes)):
        table = [list(column) for column in zip(*table)]
    first, *widths = (max(map(len, column)) for column in zip(*table))
    return ["  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in table]


def warn_of_reading(reader: Reader) -> None:
    notes, schema, recipe = reader.notes, reader.schema, reader.recipe
    warn_of_remarks(notes)
    if count := notes.dropped[BAD_ROW]:
        warn(f"skipped {counted(count, 'bad row')}: {'; '.join(notes.bad_rows)}{' and more' * (count > 3)}.")
    if notes.incomplete:
        lacking = (f"{file} (no {sensor})" for file, sensor in notes.incomplete.items())
        warn(f"recordings that lack a sensor were left out: {listing(lacking, 3)}.")
    if reader.predicting and schema.clock and not (recipe.time or recipe.source_rate):
        warn(f"without --time {shlex.quote(schema.clock)}, windows may cross gaps in time.")
    if notes.dropped[CUT_OFF]:
        warn(f"clips of up to {max(notes.lengths):,} rows were cut short: raise --window, or stretch them.")
    if _unmeant_drops(notes) > 0.5:
        warn(f"most rows were dropped. {main_cause(reader)}".strip())


def warn_of_remarks(notes: Notes) -> None:
    for message in dict.fromkeys(message for message, _ in notes.remarks):
        warn(message.replace("{}", listing((name for own, name in notes.remarks if own == message), 3), 1))


def warn_of_classes(reader: Reader, counts: Mapping[str, Counter[str]], subjects_kept: set[str]) -> None:
    classes = sum(counts.values(), Counter[str]())
    for domain, present in counts.items():
        if absent := [name for name in classes if not present[name]]:
            warn(f"the domain {domain} has no example of {listing(absent)}.")
    for role, kept in (("label", classes), ("domain", subjects_kept)):
        if lost := [name for name in reader.names[role].names if name not in kept]:
            warn(f"no example is left of the {role} {listing(lost)}.")
        for name in (name for name in kept if name and name in MISSING_MARKS):
            fix = f"pass --ignore_labels {name}" if role == "label" else "empty its cells"
            problem = f"{name} is taken as the name of a {role}. If it means that there is none, {fix}."
            if name in ("None", "-"):  # often true names
                warn(problem)
            else:
                reader.file_format.stop("names", problem)
    if len(counts) == 1:
        warn("there is only one domain, so none can be held out: train with --test_envs none.")


def warn_of_gaps(store: Store) -> None:
    if store.kind != "table" or not store.channel_names:
        return
    names = columns_of(store)
    filled, size = np.zeros((len(store.sizes), len(names)), int), max(1, _VALUES_AT_ONCE // len(names))
    for env, count in enumerate(store.sizes):
        for start in range(0, count, size):
            filled[env] += filled_cells(store, store.inputs(env)[start : start + size]).sum(axis=0)
    if empty := {name: None for name, count in zip(names, filled.sum(axis=0)) if not count}:
        raise DomainBedError(f"no row has a value of {listing(empty)}: leave it out with --ignore_columns.")
    lacking = [
        f"{domain} ({listing(rare, 6)})"
        for domain, counts, rows in zip(store.environments, filled, store.sizes)
        if (rare := {name: None for name, count in zip(names, counts) if count <= (1 - _NEARLY_ALL) * rows})
    ]
    if lacking:
        warn(f"some domains lack nearly all values of a channel: {listing(lacking, 6)}.")


def nothing_found(source: object, reader: Reader) -> DomainBedError:
    notes, recipe = reader.notes, reader.recipe
    warn_of_remarks(notes)
    if problem := regression(reader.names["label"].names):
        return DomainBedError(problem)
    example = f"window of {recipe.window} rows" if recipe.window else "example"
    message = f"{source} gives no {example}. Rows dropped: {_counted(notes.dropped) or 'none'}."
    return DomainBedError(f"{message} {main_cause(reader)}".strip())


def _unmeant_drops(notes: Notes) -> float:
    """The share of rows that were dropped, among those that were not left unlabelled on purpose."""
    meant = max(0, notes.dropped[NO_LABEL] - notes.events["empty labels"])
    rows = notes.events["rows"] - meant
    return (notes.dropped.total() - meant) / rows if rows > 0 else 0.0


def main_cause(reader: Reader) -> str:
    """Why few or no examples are left."""
    notes, schema, recipe = reader.notes, reader.schema, reader.recipe
    events, dropped, window = notes.events, notes.dropped, recipe.window or 1
    rows = max(events["rows"], dropped.total())
    if notes.incomplete and dropped[INCOMPLETE] >= rows / 2:
        file, sensor = next(iter(notes.incomplete.items()))
        others = f" Others found: {listing(sorted(notes.other_sensors))}." * bool(notes.other_sensors)
        return f"{file} has no rows of the sensor {sensor}: name those to join with --sensors.{others}"
    if recipe.at_events and not events["marked"]:
        if (ignored := reader.names.labels.ignored) and not events["unused intervals"]:
            fix = (
                "give the labels that training had, or none" if reader.predicting else "check --ignore_labels"
            )
            return f"Every event's label is ignored ({listing(ignored)}): {fix}, or rename them with --map_labels."
        return "No event was found: name a column of markers with --label, or a file of events with --labels."
    empty = {
        "label": 0 if recipe.at_events else events["empty labels"],
        "domain": dropped["no domain"],
        "time": dropped["no time"],
    }
    for role, count in empty.items():
        if role in schema.columns and count > events["read"] / 2 > 0 and not reader.predicting:
            return (
                f"The column {schema.columns[role]} is empty in {count:,} of {events['read']:,} rows, "
                f"and every row needs its {role}: if one stands for the rows below it, fill it down."
                + " If it marks events, pass --before_event."
                * (role == "label" and bool(recipe.window))
            )
    if dropped[NO_LABEL] == rows > 0 or (events["unlabelled windows"] and not _unmeant_drops(notes) > 0.5):
        return (
            "No row has a label that is kept: check --ignore_labels, or that --labels fits these recordings."
        )
    wanted = rows - dropped[NO_LABEL]
    stated = {
        BAD_ROW: f"Most rows cannot be read, such as {listing(notes.bad_rows, 1)}: check --columns and --decimal.",
        UNCOVERED: "The sensors seldom record together: check that they share a clock, or raise --max_gap.",
        DISAGREEING: "The sensors have different labels at the same times: tell recordings apart with --recording.",
        "no time": "Most rows have no time: name another column with --time.",
    }
    for reason, advice in stated.items():
        if dropped[reason] > wanted / 2:
            return advice
    if not recipe.window:
        return _advice_on_missing(reader) if +notes.missing else "Choose --channels that have values."
    # What breaks the rows most often, if it leaves stretches too short for a window.
    breaks = {"missing": dropped[MISSING_VALUE], "gaps": events["gaps"], "changes": events["changes"]}
    breaks |= {"resets": events["resets"], "files": events["files"]}
    commonest = max(breaks, key=breaks.__getitem__)
    if recipe.missing == "interpolate" and events["gaps"] * window > rows:  # nothing is filled across a gap
        commonest = "gaps"
    if commonest == "missing" and +notes.missing:
        return _advice_on_missing(reader)
    if commonest == "gaps" and notes.gaps:
        enough = float(f"{1.05 * np.quantile(notes.gaps, 0.95, method='higher'):.3g}")
        return (
            f"The clock has {counted(events['gaps'], 'gap')}, which no window crosses. "
            f"If it is only uneven, pass --max_gap {enough:g}."
        )
    longest = max(notes.lengths, default=0)
    if recipe.at_events:
        return "The events lie too near an end or a gap for a whole --window."
    if commonest == "changes" and longest < min(4, window) and "time" not in schema.columns:
        return "If subjects' rows are interleaved, give --time or sort them; otherwise shorten --window."
    if (recipe.stride or 0) > 2 * window and dropped[LEFT_OVER] and longest >= window:
        return "--stride is longer than --window, so the rows between windows are not used."
    cause = f"The longest unbroken stretch has {counted(longest, 'row')}"
    if reader.predicting:
        return f"{cause}: give longer ones."
    majority = ", pass --window_label majority" * (commonest == "changes" and not recipe.by_majority)
    return f"{cause}: shorten --window{majority}, or make each recording one example with --clips."


def _advice_on_missing(reader: Reader) -> str:
    notes, recipe = reader.notes, reader.recipe
    ((channel, count),), rows = notes.missing.most_common(1), notes.events["read"]
    cause = f"The channel {channel} has no value in {count:,} of {rows:,} rows"
    fix = "fill it in" if reader.predicting else "fill it in, or name the others with --channels"
    if not recipe.window:
        return f"{cause}: {fix}."
    longest = longest_fill(recipe.window)
    if recipe.missing == "interpolate" or count > longest * (rows - count):
        return f"{cause}, in runs too long to interpolate (over {longest} rows): {fix}."
    return f"{cause}: pass --missing interpolate, or {fix}."


def _counted(counts: Counter[str]) -> str:
    return listing(f"{count:,} ({reason})" for reason, count in (+counts).most_common())
