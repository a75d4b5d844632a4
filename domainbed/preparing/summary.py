"""Telling the user what was understood, and what deserves a second look."""

from collections import Counter
from collections.abc import Mapping, Sequence

from domainbed.errors import DomainBedError, warn
from domainbed.preparing.channels import A_TIME
from domainbed.preparing.findings import NO_LABEL, Findings
from domainbed.preparing.names import listing
from domainbed.preparing.numbers import MISSING_MARKS
from domainbed.preparing.recipe import Recipe
from domainbed.preparing.windows import MISSING_VALUE, longest_fill

_MOST_NAMES = 60
_MOST_DOMAINS_ACROSS = 10
_EVENTS = {"gaps": "Gaps in time", "resets": "Times that start again", "filled": "Values interpolated"}


def reading_lines(findings: Findings) -> list[str]:
    """The columns used and the rows dropped."""
    lines = []
    if findings.channels and findings.kind != "images":
        lines.append(f"Channels ({len(findings.channels)}): {listing(findings.channels, _MOST_NAMES)}")
    if findings.columns:
        lines.append(
            "Columns: " + ", ".join(f"{role} from {name}" for role, name in findings.columns.items())
        )
    if findings.left_out:
        reasons = (f"{name} ({reason})" for name, reason in findings.left_out.items())
        lines.append(f"Columns left out: {listing(reasons, _MOST_NAMES)}")
    if findings.steps:
        step, longest = next(iter(findings.steps.values()))
        lines.append(f"Time: the usual step is {step:.4g}, and one above {longest:.4g} is a gap (--max_gap)")
    lines += [
        f"{title}: {findings.events[event]:,}" for event, title in _EVENTS.items() if findings.events[event]
    ]
    if +findings.missing:
        lines.append(f"Missing values: {_counted(findings.missing)}")
    if +findings.skipped:
        lines.append(f"Rows that are not data: {_counted(findings.skipped)}")
    return [*lines, f"Rows dropped: {_counted(findings.dropped) or 'none'}"]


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


def warn_of_reading(findings: Findings, recipe: Recipe) -> None:
    if findings.guessed_encodings:
        warn(
            f"not UTF-8, so read as Windows-1252: {listing(findings.guessed_encodings, 3)}. "
            "If names look wrong, give --encoding."
        )
    if findings.guessed_row_names:
        warn(
            f"the header is one cell short in {listing(findings.guessed_row_names, 3)}, so the first column was "
            "taken for row names, as R writes them. If it is data, complete the header."
        )
    clocks = [name for name, reason in findings.left_out.items() if reason == A_TIME]
    if clocks and recipe.window and not recipe.time:
        warn(f"without --time {clocks[0]}, windows may cross gaps in time.")
    if spacing := findings.spacing:
        fine, coarse = (pick(spacing, key=lambda file: spacing[file]) for pick in (min, max))
        if spacing[coarse] > 1.2 * spacing[fine]:
            warn(
                f"rows are {spacing[fine]:.4g} apart in {fine} and {spacing[coarse]:.4g} "
                f"in {coarse}. Nothing is resampled: bring the files to one rate, unless only the clocks' units differ."
            )
    if findings.dropped.total() > findings.events["rows"] / 2 > 0:
        warn(f"most rows were dropped. {_advice(findings, recipe)}".strip())


def warn_of_classes(findings: Findings, counts: Mapping[str, Counter[str]], subjects_kept: set[str]) -> None:
    classes = sum(counts.values(), Counter[str]())
    for domain, present in counts.items():
        if absent := [name for name in classes if not present[name]]:
            warn(f"the domain {domain} has no example of {listing(absent)}.")
    for role, kept in (("label", classes), ("domain", subjects_kept)):
        if lost := [name for name in findings.names[role].names if name not in kept]:
            warn(f"no example is left of the {role} {listing(lost)}.")
        for name in (name for name in kept if name in MISSING_MARKS):
            fix = f"pass --ignore_labels {name}" if role == "label" else "empty its cells"
            warn(f"{name} was taken as the name of a {role}. If it means that there is none, {fix}.")
    if len(counts) == 1:
        warn("there is only one domain, so none can be held out: train with --test_envs none.")


def nothing_found(source: object, findings: Findings, recipe: Recipe) -> DomainBedError:
    example = f"window of {recipe.window} rows" if recipe.window else "example"
    message = f"{source} gives no {example}. Rows dropped: {_counted(findings.dropped)}."
    return DomainBedError(f"{message} {_advice(findings, recipe)}".strip())


def _advice(findings: Findings, recipe: Recipe) -> str:
    events, window = findings.events, recipe.window
    rows, dropped = events["rows"], findings.dropped
    for role, reason in (("label", NO_LABEL), ("domain", "no domain"), ("time", "no time")):
        if role in findings.columns and dropped[reason] > rows / 2 > 0:
            ignored = " or ignored" if role == "label" and recipe.ignore_labels else ""
            return (
                f"The column {findings.columns[role]} is empty{ignored} in {dropped[reason]:,} of {rows:,} rows, "
                f"and every row needs its {role}: if one stands for the rows below it, fill it down."
            )
    if +findings.missing and rows >= (window or 1) and dropped[MISSING_VALUE] * (window or 1) > rows / 2:
        return _advice_on_missing(findings, recipe)
    if not window:
        return "Choose --channels that have values."
    if events["changes"] * window > events["rows"] / 2 and "time" not in findings.columns:
        return "If subjects' rows are interleaved, give --time or sort them; otherwise shorten --window."
    if events["gaps"] * window > events["rows"] / 2:
        return "If the clock is uneven, raise --max_gap."
    return (
        "A shorter --window may keep more." if not findings.predicting else "Give longer unbroken stretches."
    )


def _advice_on_missing(findings: Findings, recipe: Recipe) -> str:
    ((channel, count),), rows = findings.missing.most_common(1), findings.events["rows"]
    cause = f"The channel {channel} has no value in {count:,} of {rows:,} rows"
    fix = "fill it in" if findings.predicting else "fill it in, or name the others with --channels"
    if not recipe.window:
        return f"{cause}: {fix}."
    longest = longest_fill(recipe.window)
    if recipe.missing == "interpolate" or count > longest * (rows - count):
        return f"{cause}, in runs too long to interpolate (over {longest} rows): {fix}."
    return f"{cause}: pass --missing interpolate, or {fix}."


def _counted(counts: Counter[str]) -> str:
    return listing(f"{count:,} ({reason})" for reason, count in (+counts).most_common())
