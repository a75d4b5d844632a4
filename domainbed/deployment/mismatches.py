"""Warnings of how new data differs from what a model was trained on."""

import re
import shlex
from collections.abc import Iterable

from domainbed.errors import counted, warn
from domainbed.preparing.channels import is_named, is_time_name
from domainbed.preparing.clocks import in_unit_of, is_same_rate
from domainbed.preparing.findings import Findings
from domainbed.preparing.names import listing
from domainbed.preparing.recipe import TICKS_PER_SECOND, Recipe

_USUAL_NAMES = {
    "label": re.compile(r"(label|class|activity|target|gesture)(_?(name|id))?"),
    "domain": re.compile(r"(domain|subject|user|participant|patient|person|site)(_?(name|id))?"),
    "recording": re.compile(r"(recording|trial|session)(_?(name|id))?"),
}


def warn_of_absent_columns(findings: Findings, recipe: Recipe) -> None:
    """New data need not have a label or a domain, but may have one under another name."""
    if findings.kind != "windows":
        return
    spare = list(findings.left_out)
    guesses: dict[str, str | None] = {}
    for role, usual in _USUAL_NAMES.items():
        if role not in findings.columns and not findings.names[role].names:
            guess = next((name for name in spare if is_named(name, usual)), None)
            if getattr(recipe, role) or (guess and role != "recording"):
                guesses[role] = guess
    if recipe.time and "time" not in findings.columns and not recipe.source_rate:
        guesses["time"] = next(filter(is_time_name, spare), None)
    unexplained = [name for name in spare if name not in guesses.values() and not is_time_name(name)]
    roles = [role for role, guess in guesses.items() if guess or unexplained or role == "time"]
    if not roles:
        return
    changing = " or ".join(role for role in roles if role not in ("label", "time"))
    crossed = [f"changes of {changing}"] * bool(changing) + ["gaps in time"] * ("time" in roles)
    effects = [f"windows may cross {' and '.join(crossed)}"] * bool(crossed)
    effects += ["nothing is scored"] * ("label" in roles)
    hints = [f"--{role} {shlex.quote(guess)}" for role, guess in guesses.items() if guess]
    if hints:
        advice = f" If they are renamed, pass {' '.join(hints)}."
    else:
        flags = " or ".join(f"--{role}" for role in roles)
        advice = (
            f" If one of {listing(unexplained)} is such a column, pass it as {flags}." if unexplained else ""
        )
    absent = " or ".join(getattr(recipe, role) or role for role in roles)
    warn(f"there is no column {absent}, so {', and '.join(effects)}.{advice}")


def warn_of_rate(findings: Findings) -> None:
    """Of the rows that were not resampled."""
    if not (trained := findings.trained_step):
        return
    if not findings.rates and (coarse := [file for file in findings.clocks if file not in findings.spacing]):
        warn(
            f"times repeat in {listing(coarse, 3)}, so the rate is unchecked: rows "
            f"were {trained:.4g} apart in training."
        )
    spacing = findings.spacing | findings.odd_spacing
    differing = {file: step for file, step in spacing.items() if not is_same_rate(step, trained)}
    rescaled = [
        file for file, step in differing.items() if is_same_rate(step, in_unit_of(step, trained) or trained)
    ]
    for file in [file for file in differing if file not in rescaled][:1] or rescaled[:1]:
        advice = (
            "taken as the same rate, on a clock of another unit" if file in rescaled else _resampling(trained)
        )
        warn(f"rows are {differing[file]:.4g} apart in {file}, and were {trained:.4g} in training: {advice}.")


def warn_of_unknown_rate(trained: float | None, stated: Iterable[float]) -> None:
    if trained and any(in_unit_of(1 / rate, trained) for rate in stated):
        return
    advice = _resampling(trained) if trained else "give it as --rate"
    warn(f"the model has no stored rate, so --source_rate alone does not bring the rows to it: {advice}.")


def _resampling(step: float) -> str:
    rate = next((ticks / step for ticks in TICKS_PER_SECOND.values() if ticks > step), 1 / step)
    return f"resample them with --rate {rate:.4g}"


def warn_of_dropped_rows(findings: Findings) -> None:
    if findings.kind == "table" and (count := findings.dropped.total()):
        channels = listing(+findings.missing)
        cause = f", as values are missing in {channels}" if channels else ""
        warn(f"no prediction for {counted(count, 'row')}{cause}.")
