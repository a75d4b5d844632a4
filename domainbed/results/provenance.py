"""Notes on what runs were made with: what has changed since, and where runs that are compared differ."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping

from domainbed.errors import counted
from domainbed.results.rows import Row
from domainbed.results.run_info import RunInfo
from domainbed.results.sweep import Sweep
from domainbed.runs.config import Role, flag_names
from domainbed.runs.launches import MEMORY, resume_command
from domainbed.runs.staleness import describe_changes

# Algorithms need different --hparams, so those must agree only within a row.
_SHARED_BY_A_TABLE = [name for name in flag_names(Role.PROTOCOL) if name != "hparams"]
_MOST_VALUES = 6


def provenance_notes(sweep: Sweep, recipes: Mapping[RunInfo, Row]) -> Iterator[str]:
    """Of the runs in `recipes`. Variants, inputs and --rows differ on purpose, and are not compared."""
    yield from staleness_notes(sweep, recipes)
    several_datasets = len({run.dataset for run in recipes}) > 1
    yield from _disagreements(
        fact for run, row in recipes.items() for fact in _facts(run, row, several_datasets)
    )
    yield from _twins(recipes)


def staleness_notes(sweep: Sweep, runs: Iterable[RunInfo]) -> Iterator[str]:
    stale = [run for run in runs if run in sweep.stale]
    yield from describe_changes(sweep.stale[run] for run in stale)
    # A run lies in its sweep's folder, or in a variant's folder within that.
    above = (folder for run in stale for folder in (run.folder.parent, run.folder.parent.parent))
    for folder in dict.fromkeys(above):
        if (folder / MEMORY).exists():
            yield f"`{resume_command(folder, '--rerun_stale')}` sets stale runs aside and trains them again."


def _facts(run: RunInfo, row: Row, several_datasets: bool) -> Iterator[tuple[str, str | None]]:
    """Each is a complaint with this run's value, and is made if another run has another."""
    setup, flags = run.setup, dict(run.setup.flags)
    table = f"{run.dataset} ({', '.join(row.details)})" if row.details else run.dataset
    yield "runs mix versions", setup.version
    yield "runs mix versions of torch", setup.torch
    yield f"runs on {run.dataset} mix different data", setup.data and f"fingerprint {setup.data[:12]}"
    for name, sha in setup.plugins:
        yield f"runs mix versions of plugin {name}", f"SHA-256 {sha[:12]}"
    for name in _SHARED_BY_A_TABLE:
        yield f"runs on {table} mix values of --{name}", flags.get(name, "the default")
    for name in ("hparams", "preset") if several_datasets else ("hparams",):
        yield f"runs of {row.label} mix values of --{name}", flags.get(name, "the default")
    if run.hparams_seed == 0 and not flags.keys() & {"hparams", "preset"}:
        for name, value in run.hparams:
            yield f"runs of {row.label} on {run.dataset} mix defaults of {name}", value


def _disagreements(facts: Iterable[tuple[str, str | None]]) -> Iterator[str]:
    seen: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for complaint, value in facts:
        if value:
            seen[complaint][value] += 1
    for complaint, counts in seen.items():
        if len(counts) > 1:
            values = [
                f"{value} ({counted(count, 'run')})" for value, count in counts.most_common(_MOST_VALUES)
            ]
            more = f" and {len(counts) - len(values)} more" if len(counts) > len(values) else ""
            yield f"{complaint}: {', '.join(values)}{more}."


def _twins(recipes: Mapping[RunInfo, Row]) -> Iterator[str]:
    first: dict[tuple[object, ...], RunInfo] = {}
    pairs = [
        (run, first.setdefault((row, run.identity), run)) for run, row in recipes.items() if run.has_records
    ]
    if twins := [(run, other) for run, other in pairs if run is not other]:
        yield (
            f"{counted(len(twins), 'run')} with the dataset, algorithm, test environments, trial and hparams seed of "
            f"another, such as {twins[0][0].folder} and {twins[0][1].folder}: as in DomainBed, their checkpoints "
            "compete as one run's. The tables' --rows KEY gives each value of a flag or hyperparameter a row."
        )
