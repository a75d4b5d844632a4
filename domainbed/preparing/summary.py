"""Telling the user what was understood, and what deserves a second look."""

from collections import Counter
from collections.abc import Mapping, Sequence

from domainbed.errors import DomainBedError, warn
from domainbed.preparing.channels import A_TIME
from domainbed.preparing.findings import Findings
from domainbed.preparing.names import listing
from domainbed.preparing.numbers import MISSING_MARKS
from domainbed.preparing.recipe import Recipe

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
    clocks = [name for name, reason in findings.left_out.items() if reason == A_TIME]
    if clocks and recipe.window and not recipe.time:
        warn(f"without --time {clocks[0]}, windows may cross gaps in time.")
    if findings.steps:
        fine, coarse = (pick(findings.steps, key=lambda file: findings.steps[file]) for pick in (min, max))
        if findings.steps[coarse][0] > 1.2 * findings.steps[fine][0]:
            warn(
                f"rows are {findings.steps[fine][0]:.4g} apart in {fine} and {findings.steps[coarse][0]:.4g} "
                f"in {coarse}. Nothing is resampled: bring the files to one rate."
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
    if not window:
        return "Choose --channels that have values."
    if events["changes"] * window > events["rows"] / 2 and "time" not in findings.columns:
        return "If subjects' rows are interleaved, give --time or sort them; otherwise shorten --window."
    if events["gaps"] * window > events["rows"] / 2:
        return "If the clock is uneven, raise --max_gap."
    return "A shorter --window, fewer --channels or --missing interpolate may keep more."


def _counted(counts: Counter[str]) -> str:
    return listing(f"{count:,} ({reason})" for reason, count in (+counts).most_common())
