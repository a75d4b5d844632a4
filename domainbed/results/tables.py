"""DomainBed's tables as data: for each method, one per dataset, then the averages."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from domainbed.model_selection.averages import mean, standard_error
from domainbed.model_selection.lookup import Method
from domainbed.results.collection import Collection, Panel

Trials = Mapping[int, float]  # accuracy by trial seed

MISSING = "X"


@dataclass(frozen=True)
class Table:
    method: Method
    panel: Panel | None  # None for the averages
    columns: Sequence[str]
    rows: Mapping[str, Sequence[Trials]]

    @property
    def subject(self) -> str:
        return self.panel.label if self.panel else "Averages"


def tables(collection: Collection, method: Method) -> Iterator[Table]:
    rows = {panel: panel_rows(collection, method, panel) for panel in collection.panels}
    for panel in rows:
        yield Table(method, panel, [panel.dataset.environments[env] for env in panel.envs], rows[panel])
    if rows:
        averages = {
            name: [trial_means(rows[panel][name]) for panel in rows] for name in collection.algorithms
        }
        yield Table(method, None, [panel.label for panel in rows], averages)


def panel_rows(collection: Collection, method: Method, panel: Panel) -> dict[str, list[Trials]]:
    return {
        algorithm: [collection.accuracies(method, panel.target(env), algorithm) for env in panel.envs]
        for algorithm in collection.algorithms
    }


def trial_means(cells: Sequence[Trials]) -> dict[int, float]:
    """Each trial's mean over the cells that have it."""
    trials = sorted({trial for cell in cells for trial in cell})
    return {trial: mean([cell[trial] for cell in cells if trial in cell]) for trial in trials}


def format_mean(data: Sequence[float], latex: bool) -> tuple[float | None, float | None, str]:
    """Accuracies' mean and standard error in percent, and the text of their cell."""
    if len(data) == 0:
        return None, None, MISSING
    centre, error = 100 * mean(list(data)), 100 * standard_error(list(data))
    sign = r"$\pm$" if latex else "+/-"
    return centre, error, f"{centre:.1f} {sign} {error:.1f}"


def format_row(cells: Sequence[Trials], latex: bool) -> list[str]:
    """A row's cells and then their average, which any missing cell makes missing."""
    formatted = [format_mean(list(cell.values()), latex) for cell in cells]
    means = [centre for centre, _, _ in formatted if centre is not None]
    average = f"{sum(means) / len(means):.1f}" if len(means) == len(cells) else MISSING
    return [*(text for _, _, text in formatted), average]
