"""Why few or no examples are left, and what would keep more."""

import numpy as np

from domainbed.errors import counted
from domainbed.preparing.findings import BAD_ROW, DISAGREEING, INCOMPLETE, NO_LABEL, UNCOVERED, Findings
from domainbed.preparing.names import listing
from domainbed.preparing.recipe import Recipe
from domainbed.preparing.windows import LEFT_OVER, MISSING_VALUE, longest_fill


def unmeant_drops(findings: Findings) -> float:
    """The share of rows that were dropped, among those that were not left unlabelled on purpose."""
    meant = max(0, findings.dropped[NO_LABEL] - findings.events["empty labels"])
    rows = findings.events["rows"] - meant
    return (findings.dropped.total() - meant) / rows if rows > 0 else 0.0


def main_cause(findings: Findings, recipe: Recipe) -> str:
    events, dropped, window = findings.events, findings.dropped, recipe.window or 1
    rows = max(events["rows"], dropped.total())
    if findings.incomplete and dropped[INCOMPLETE] >= rows / 2:
        file, sensor = next(iter(findings.incomplete.items()))
        others = f" Others found: {listing(sorted(findings.other_sensors))}." * bool(findings.other_sensors)
        return f"{file} has no rows of the sensor {sensor}: name those to join with --sensors.{others}"
    empty = {"label": events["empty labels"], "domain": dropped["no domain"], "time": dropped["no time"]}
    for role, count in empty.items():
        if role in findings.columns and count > events["read"] / 2 > 0 and not findings.predicting:
            return (
                f"The column {findings.columns[role]} is empty in {count:,} of {events['read']:,} rows, "
                f"and every row needs its {role}: if one stands for the rows below it, fill it down."
            )
    if dropped[NO_LABEL] == rows > 0 or (events["unlabelled windows"] and not unmeant_drops(findings) > 0.5):
        return (
            "No row has a label that is kept: check --ignore_labels, or that --labels fits these recordings."
        )
    wanted = rows - dropped[NO_LABEL]
    stated = {
        BAD_ROW: f"Most rows cannot be read, such as {listing(findings.bad_rows, 1)}: check --columns and --decimal.",
        UNCOVERED: "The sensors seldom record together: check that they share a clock, or raise --max_gap.",
        DISAGREEING: "The sensors have different labels at the same times: tell recordings apart with --recording.",
        "no time": "Most rows have no time: name another column with --time.",
    }
    for reason, advice in stated.items():
        if dropped[reason] > wanted / 2:
            return advice
    if not recipe.window:
        return (
            _advice_on_missing(findings, recipe)
            if +findings.missing
            else "Choose --channels that have values."
        )
    # What breaks the rows most often, if it leaves stretches too short for a window.
    breaks = {"missing": dropped[MISSING_VALUE], "gaps": events["gaps"], "changes": events["changes"]}
    breaks |= {"resets": events["resets"], "files": findings.files}
    commonest = max(breaks, key=breaks.__getitem__)
    if recipe.missing == "interpolate" and events["gaps"] * window > rows:  # nothing is filled across a gap
        commonest = "gaps"
    if commonest == "missing" and +findings.missing:
        return _advice_on_missing(findings, recipe)
    if commonest == "gaps" and findings.gaps:
        enough = float(f"{1.05 * np.quantile(findings.gaps, 0.95, method='higher'):.3g}")
        return (
            f"The clock has {counted(events['gaps'], 'gap')}, which no window crosses. "
            f"If it is only uneven, pass --max_gap {enough:g}."
        )
    longest = findings.longest_stretch
    if commonest == "changes" and longest < min(4, window) and "time" not in findings.columns:
        return "If subjects' rows are interleaved, give --time or sort them; otherwise shorten --window."
    if (recipe.stride or 0) > 2 * window and dropped[LEFT_OVER] and longest >= window:
        return "--stride is longer than --window, so the rows between windows are not used."
    cause = f"The longest unbroken stretch has {counted(longest, 'row')}"
    if findings.predicting:
        return f"{cause}: give longer ones."
    majority = ", pass --window_label majority" * (commonest == "changes" and not recipe.by_majority)
    return f"{cause}: shorten --window{majority}, or make each recording one example with --clips."


def _advice_on_missing(findings: Findings, recipe: Recipe) -> str:
    ((channel, count),), rows = findings.missing.most_common(1), findings.events["read"]
    cause = f"The channel {channel} has no value in {count:,} of {rows:,} rows"
    fix = "fill it in" if findings.predicting else "fill it in, or name the others with --channels"
    if not recipe.window:
        return f"{cause}: {fix}."
    longest = longest_fill(recipe.window)
    if recipe.missing == "interpolate" or count > longest * (rows - count):
        return f"{cause}, in runs too long to interpolate (over {longest} rows): {fix}."
    return f"{cause}: pass --missing interpolate, or {fix}."
