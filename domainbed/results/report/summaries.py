"""The numbers of the report's tables, in percent or percentage points."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from domainbed.model_selection.averages import mean, standard_error
from domainbed.model_selection.lookup import Method
from domainbed.results.report.evidence import Hindsight
from domainbed.results.statistics import interval, paired_differences
from domainbed.results.tables import Table, Trials, trial_means


@dataclass(frozen=True)
class Estimate:
    """A mean over trials."""

    trials: Trials
    mean: float
    error: float
    interval: tuple[float, float] | None

    @property
    def verdict(self) -> str:
        """What the interval says, if this is a difference."""
        if self.interval is None:
            return "unknown"
        if is_tie(self.interval) and not self.interval[0] <= 0 <= self.interval[1]:
            return "tie"
        return "better" if self.interval[0] > 0 else "worse" if self.interval[1] < 0 else "noise"


@dataclass(frozen=True)
class Row:
    algorithm: str
    cells: Sequence[Estimate | None]
    average: float | None  # as in DomainBed: the mean of the cells' means, if there are all
    overall: Estimate | None  # over the trials that have every cell
    fewest_trials: int
    most_trials: int


@dataclass(frozen=True)
class Quality:
    """How a selection method did in hindsight, over the cells where it made a choice."""

    method: Method
    choices: int
    accuracy: float
    best: float
    regret: float
    regret_interval: tuple[float, float] | None
    correlation: float | None


def is_tie(ends: tuple[float, float]) -> bool:
    """Few trials on a small test set may agree by chance, and then show nothing of the noise."""
    return ends[1] - ends[0] < 0.1


def estimate(fractions: Trials) -> Estimate | None:
    if not fractions:
        return None
    values = list(fractions.values())
    percent = {trial: 100 * value for trial, value in fractions.items()}
    return Estimate(
        percent, 100 * mean(values), 100 * standard_error(values), interval(list(percent.values()))
    )


def rows(table: Table) -> list[Row]:
    return [_row(algorithm, cells) for algorithm, cells in table.rows.items()]


def differences(tables: Sequence[Table], baseline: str) -> dict[str, Estimate]:
    """Each algorithm against the baseline, largest gain first. Several datasets weigh the same."""
    found = {}
    for algorithm in tables[0].rows:
        paired = [paired_differences(table.rows[algorithm], table.rows[baseline]) for table in tables]
        if algorithm != baseline and (difference := estimate(trial_means(paired))):
            found[algorithm] = difference
    return dict(sorted(found.items(), key=lambda item: -item[1].mean))


def axis_reach(found: Mapping[str, Estimate]) -> float:
    """Half the width of the axis that differences are drawn on. A very wide interval runs off its end."""
    means = [abs(difference.mean) for difference in found.values()]
    ends = sorted(max(map(abs, difference.interval or (0,))) for difference in found.values())
    needed = max(1.0, *(1.15 * value for value in means), *ends[: max(1, round(0.9 * len(ends)))])
    return next((reach for reach in (1, 2, 3, 5, 8, 10, 15, 20, 30, 50) if reach >= needed), 100)


def quality(method: Method, verdicts: Sequence[Hindsight]) -> Quality:
    regrets: dict[int, list[float]] = {}
    for verdict in verdicts:
        regrets.setdefault(verdict.trial_seed, []).append(100 * (verdict.best - verdict.accuracy))
    by_trial = [mean(values) for values in regrets.values()]
    correlations = [verdict.correlation for verdict in verdicts if verdict.correlation is not None]
    return Quality(
        method,
        len(verdicts),
        100 * mean([verdict.accuracy for verdict in verdicts]),
        100 * mean([verdict.best for verdict in verdicts]),
        mean([regret for values in regrets.values() for regret in values]),
        interval(by_trial),
        mean(correlations) if correlations else None,
    )


def _row(algorithm: str, cells: Sequence[Trials]) -> Row:
    estimates = [estimate(cell) for cell in cells]
    means = [cell.mean for cell in estimates if cell]
    whole = {
        trial: value for trial, value in trial_means(cells).items() if all(trial in cell for cell in cells)
    }
    average = sum(means) / len(means) if len(means) == len(cells) else None
    return Row(algorithm, estimates, average, estimate(whole), min(map(len, cells)), max(map(len, cells)))
