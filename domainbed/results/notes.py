"""What a reader should know beside the tables: which runs are missing or differ, and why each X is one."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from domainbed.errors import counted
from domainbed.model_selection import (
    IIDAutoLRAccuracySelectionMethod,
    LeaveOneOutSelectionMethod,
    selection_methods,
)
from domainbed.model_selection.base import BUILT_IN, Method, is_recorded
from domainbed.results.candidates import has_second_stage
from domainbed.results.collection import Collection, Panel, Trials
from domainbed.results.escaping import printable
from domainbed.results.rows import Row
from domainbed.results.sweep import RunInfo, Sweep
from domainbed.results.tables import has_baseline, paired, trial_means, unpaired
from domainbed.runs import launches
from domainbed.runs.config import Role, flag_names
from domainbed.runs.folder import RunFolder, RunState

_NAMED_PER_STATE = 100
_MOST_VALUES = 6
# Algorithms need different values of these flags, so they must agree only within a row.
_SHARED_BY_A_ROW = ("hparams", "search")
_SHARED_BY_A_TABLE = [name for name in flag_names(Role.PROTOCOL) if name not in _SHARED_BY_A_ROW]


def explain(collection: Collection, with_differences: bool = False) -> list[str]:
    """`with_differences` is for an output that shows them although nobody asked."""
    sweep, include = collection.sweep, collection.options.included(collection.sweep)
    lines = [
        *sweep.problems,
        *(
            f"{folder} is a sweep of its own and is left out: give it as --input_dir."
            for folder in sweep.nested
        ),
        *sweep.left_out_notes(sweep.runs, include),
        *_troubled_runs(sweep, include),
        *provenance_notes({run: collection.recipes[run] for run in collection.counting}),
        *_unloaded_methods(collection),
        *_uneven_searches(collection),
        *_uneven_contests(collection),
        *_unused_runs(collection),
        *_mismatched_methods(collection),
        *explain_gaps(collection),
        *(_explain_differences(collection) if collection.compares or with_differences else ()),
        *_single_trial(collection),
    ]
    return [printable(line) for line in lines]


def _troubled_runs(sweep: Sweep, include: set[str]) -> Iterator[str]:
    by_state: defaultdict[RunState, list[RunInfo | Path]] = defaultdict(list)
    for run in sweep.runs:
        by_state[run.state].append(run)
    for folder, state in sweep.unidentified.items():
        by_state[state].append(folder)
    by_state.pop(RunState.STOPPED, None)  # as planned, and counted in one note
    if waiting := by_state.pop(RunState.WAITING, None):
        yield f"{counted(len(waiting), 'run')} not started."
    by_state[RunState.DONE] = [
        run for run in by_state[RunState.DONE] if isinstance(run, Path) or not run.has_records
    ]
    for state, runs in by_state.items():
        for entry in runs[:_NAMED_PER_STATE]:
            yield _describe(entry, state, isinstance(entry, RunInfo) and not sweep.left_out(entry, include))
        if len(runs) > _NAMED_PER_STATE:
            yield f"{len(runs) - _NAMED_PER_STATE} more runs are {state}; see `domainbed sweep status`."


def _describe(run: RunInfo | Path, state: RunState, counts: bool) -> str:
    folder = run if isinstance(run, Path) else run.folder
    what = {
        RunState.DONE: "is marked done",
        RunState.DIVERGED: "diverged",
        RunState.RUNNING: "is unfinished (still running)",
        RunState.INTERRUPTED: "is unfinished",
        RunState.PAUSED: "is unfinished (paused by --halving)",
        RunState.FAILED: f"failed ({RunFolder(folder).describe_failure()})",
    }[state]
    if isinstance(run, Path):
        return f"{folder} {what}, with no records."
    if not run.has_records:
        effect = "it has no records"
    elif not counts:
        effect = "it is left out"
    else:
        effect = (
            "its earlier checkpoints count" if state == RunState.DIVERGED else "its checkpoints so far count"
        )
    return f"{folder} ({_name(run)}) {what}; {effect}."


def _uneven_searches(collection: Collection) -> Iterator[str]:
    """The best of fewer hyperparameter draws tends to be worse."""
    seeds: defaultdict[tuple[str, str, int, tuple[int, ...]], set[int]] = defaultdict(set)
    holds_ensembles = functools.cache(launches.holds_ensembles)
    for run in _contenders(collection):
        if run.variant and holds_ensembles(run.folder.parent):  # each stands for several draws
            continue
        seeds[run.dataset, collection.recipes[run].label, run.trial_seed, run.test_envs].add(run.hparams_seed)
    fewest: defaultdict[str, dict[str, int]] = defaultdict(dict)
    most: Counter[str] = Counter()
    for (dataset, row, *_), draws in sorted(seeds.items()):
        fewest[dataset][row] = min(len(draws), fewest[dataset].get(row, len(draws)))
        most[dataset] = max(most[dataset], len(draws))
    for dataset, counts in fewest.items():
        if short := [
            f"{name} (as few as {count})" for name, count in counts.items() if count < most[dataset]
        ]:
            fewer = f"fewer than {most[dataset]} hyperparameter draws"
            yield f"some cells on {dataset} select among {fewer}: {', '.join(short)}."


def _uneven_contests(collection: Collection) -> Iterator[str]:
    """Under --compete, rows may differ in their recipes on purpose, but one row's cells should not."""
    entered: defaultdict[tuple[str, str], defaultdict[object, set[Row]]] = defaultdict(
        lambda: defaultdict(set)
    )
    for run in _contenders(collection):
        cells = entered[collection.row_of(run).label, run.dataset]
        cells[run.trial_seed, run.test_envs].add(collection.recipes[run])
    has_rivals = any(len(recipes) > 1 for cells in entered.values() for recipes in cells.values())
    if collection.options.compete and len(collection.rows) > 1 and not has_rivals:
        yield "no two rows differ only in what --compete names: add `input_dir` or `algorithm` to it."
    for (row, dataset), cells in entered.items():
        fewest, recipes = min(map(len, cells.values())), set[Row]().union(*cells.values())
        if fewest < len(recipes):
            yield f"some cells of {row} on {dataset} select among only {fewest} of its {len(recipes)} recipes."


def _contenders(collection: Collection) -> Iterator[RunInfo]:
    """A draw that --halving stopped was tried, and lost."""
    stopped = (run for run in collection.sweep.runs if run.state is RunState.STOPPED)
    for run in (*collection.counting, *stopped):
        if len(run.test_envs) == 1 or (run.test_envs and collection.options.by_source):
            yield run


def _mismatched_methods(collection: Collection) -> Iterator[str]:
    keys, newer = collection.record_keys, collection.sweep.newer_scores()
    for method in collection.options.methods():
        if method not in (*collection.methods, *BUILT_IN.values()) and not is_recorded(method, keys):
            yield f"{method.__name__} has no tables, as no record has its RECORD_KEY {method.RECORD_KEY!r}."
        elif method.RECORD_KEY in newer and method in collection.methods:
            lacking = [run for run in collection.sweep.runs if run.lacks]
            yield (
                f"{method.RECORD_KEY} is missing from {counted(len(lacking), 'run')}, such as "
                f"{lacking[0].folder}, so {method.KEY} ranks every run by its earlier score, which chooses "
                "badly: use --selection extrapolated or iid."
            )


def _unused_runs(collection: Collection) -> Iterator[str]:
    sizes = Counter(min(len(run.test_envs), 3) for run in collection.sweep.runs)
    if sizes[0]:
        yield (
            f"{counted(sizes[0], 'run')} trained on every environment, with nothing to test on: no table shows them, "
            "and `domainbed export --test_env none` selects among them."
        )
    if sizes[3] and not collection.options.by_source:
        yield f"{counted(sizes[3], 'run')} held out three or more environments: only --by_source tabulates them."
    if has_second_stage(collection.record_keys) and all(
        method.KEY != "auto_lr" for method in collection.options.methods()
    ):
        yield "these tables ignore the second stage of train_autolr runs: --auto_lr reads it."


def _unloaded_methods(collection: Collection) -> Iterator[str]:
    """Training names the methods that it kept a checkpoint for, and some may be a plugin's."""
    if collection.options.selection:
        return
    sweep = collection.sweep
    examples = {run.setup.plugins: run for run in sweep.runs if run.setup.plugins and run.has_records}
    kept = {key for run in examples.values() for key in sweep.selected(run.folder)}
    if unknown := sorted(kept - {method.KEY for method in selection_methods()}):
        yield f"these runs were also scored by {', '.join(unknown)}: to select by that, give its file as --plugins."


def _single_trial(collection: Collection) -> Iterator[str]:
    if len({run.trial_seed for run in collection.counting if run.test_envs}) == 1:
        yield "there is one trial, so the tables cannot show how far another seed would move a result."


def _name(run: RunInfo) -> str:
    held_out = " ".join(map(str, run.test_envs)) or "none"
    seeds = f"trial {run.trial_seed}, hparams seed {run.hparams_seed}"
    return f"{run.algorithm} on {run.dataset}, test_envs {held_out}, {seeds}"


# Where runs that are compared were made differently.


def provenance_notes(recipes: Mapping[RunInfo, Row]) -> Iterator[str]:
    """Of the runs in `recipes`. Variants, inputs and --rows differ on purpose, and are not compared."""
    several_datasets = len({run.dataset for run in recipes}) > 1
    yield from _disagreements(
        fact for run, row in recipes.items() for fact in _facts(run, row, several_datasets)
    )
    yield from _twins(recipes)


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
    for name in (*_SHARED_BY_A_ROW, "preset") if several_datasets else _SHARED_BY_A_ROW:
        yield f"runs of {row.label} mix values of --{name}", flags.get(name, "the default")
    if run.hparams_seed == 0 and not flags.keys() & {*_SHARED_BY_A_ROW, "preset"}:
        for name in sorted(run.hparams):
            yield f"runs of {row.label} on {run.dataset} mix defaults of {name}", run.setting(name)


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


# Why a cell is empty or rests on less than its neighbours. Cells with one cause share one line.


def explain_gaps(collection: Collection) -> list[str]:
    lines, methods = [], []
    for method in collection.methods if collection.panels else ():
        if cause := _cause_for_all(collection, method):
            lines.append(f"every cell under {method.KEY} is X: {cause}.")
        else:
            methods.append(method)
    runs: defaultdict[tuple[str, Row], list[RunInfo]] = defaultdict(list)
    for run in collection.sweep.runs:
        runs[run.dataset, collection.row_of(run)].append(run)

    # The methods that each finding holds under, then the rows that share both.
    findings: defaultdict[tuple[Panel, str, str], list[str]] = defaultdict(list)
    for panel in collection.panels:
        trials = sorted(
            {run.trial_seed for row in collection.rows for run in runs[panel.dataset.name, row.plain]}
        )
        for method in methods:
            for row in collection.rows:
                cells, own = collection.results(method, panel, row), runs[panel.dataset.name, row.plain]
                empty = [env for env, cell in zip(panel.envs, cells) if not cell]
                found = [
                    *_empty_cells(collection, row.selection or method, panel, empty, own),
                    *_thin_cells(collection, panel, cells, trials),
                ]
                for finding in found:
                    findings[panel, row.label, finding].append(method.KEY)
    shared: defaultdict[tuple[Panel, str, str], list[str]] = defaultdict(list)
    for (panel, label, finding), keys in findings.items():
        shared[panel, "" if len(keys) == len(methods) else f" under {', '.join(keys)}", finding].append(label)
    for (panel, under, finding), labels in shared.items():
        lines.append(f"{', '.join(labels)} on {panel.label}{under}: {finding}.")
    for panel in collection.panels:
        if panel.others and not panel.by_source:
            left_out = panel.dataset.names(panel.others)
            lines.append(f"no run holds out {left_out} of {panel.label} alone: the tables cover the others.")
    return lines


def _explain_differences(collection: Collection) -> Iterator[str]:
    """The targets on which a row cannot be set against its baseline."""
    findings: defaultdict[tuple[Row, str], list[str]] = defaultdict(list)
    for method in collection.methods:
        for row in collection.rows:
            if has_baseline(collection, method, row):
                for finding in _unpaired(collection, method, row):
                    findings[row, finding].append(method.KEY)
    for (row, finding), keys in findings.items():
        under = "" if len(keys) == len(collection.methods) else f" under {', '.join(keys)}"
        yield f"{row.label} vs {collection.baselines[row].label}{under}: {finding}."


def _unpaired(collection: Collection, method: Method, row: Row) -> Iterator[str]:
    pairs = [paired(collection, method)(panel, row) for panel in collection.panels]
    if not any(map(any, pairs)):  # the notes on their cells say why
        return
    for panel, cells in zip(collection.panels, pairs):
        if envs := unpaired(collection, method, row, panel):
            where = f"{panel.dataset.names(envs)} of {panel.label}" if any(cells) else panel.label
            yield f"the difference is X, as they have no pair of results on {where}"


def _cause_for_all(collection: Collection, method: Method) -> str | None:
    if not is_recorded(method, collection.record_keys):
        return f"no record has {method.RECORD_KEY}"
    if issubclass(method, IIDAutoLRAccuracySelectionMethod):
        return (
            None
            if has_second_stage(collection.record_keys)
            else "no record is from the second stage of train_autolr"
        )
    if method is LeaveOneOutSelectionMethod and all(len(run.test_envs) != 2 for run in collection.sweep.runs):
        return "it needs runs that hold out two environments, and there are none"
    return None


def _empty_cells(
    collection: Collection, method: Method, panel: Panel, envs: Iterable[int], runs: list[RunInfo]
) -> Iterator[str]:
    by_cause: defaultdict[str, list[int]] = defaultdict(list)
    for env in envs:
        by_cause[_cause(collection, method, panel, env, runs)].append(env)
    return (f"X for {panel.dataset.names(group)}, as {cause}" for cause, group in by_cause.items())


def _cause(collection: Collection, method: Method, panel: Panel, env: int, runs: list[RunInfo]) -> str:
    own = [run for run in runs if run.test_envs == (panel.held_out or (env,))]
    if not own and panel.held_out is None and any(env in run.test_envs for run in runs):
        return "it was only held out together with others (--by_source tabulates such runs)"
    if not own:
        return "no such run has started"
    if not any(run.has_records for run in own):
        return "no such run has a record yet"
    include = collection.options.included(collection.sweep)
    reasons = {collection.sweep.left_out(run, include) for run in own if run.has_records}
    if all(reasons):
        return f"its runs are {' or '.join(sorted(filter(None, reasons)))}"
    if differing := collection.incomparable.get((method, panel.target(env), collection.row_of(own[0]))):
        return f"its runs differ in {differing}, and scores measured on different examples cannot compete"
    chosen = collection.choices(method, panel.target(env), collection.row_of(own[0]))
    if chosen and collection.options.reads_f1:
        return "the chosen checkpoints have no macro-F1, which DomainBed and earlier versions did not record"
    if chosen and (key := collection.options.record_key):
        return f"the chosen checkpoints have no finite number as {key}"
    if cause := _cause_for_all(collection, method):
        return cause
    if method is LeaveOneOutSelectionMethod:
        return (
            "no step has exactly one record of its own run and one from its pair with each other environment"
        )
    if method.RECORD_KEY:
        return f"its records have no finite {method.RECORD_KEY}"
    if method.KEY in ("iid", "oracle"):
        return "its records have no accuracy on an out split (--holdout_fraction 0?)"
    return "the method finds no result in its records"


def _thin_cells(
    collection: Collection, panel: Panel, cells: list[Trials], trials: list[int]
) -> Iterator[str]:
    """Trials that lack an environment, and rows with fewer trials than the dataset has."""
    present = list(trial_means(cells, partial=True))
    by_gap: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
    for trial in present:
        if lacking := tuple(env for env, cell in zip(panel.envs, cells) if trial not in cell):
            by_gap[lacking].append(trial)
    for lacking, group in by_gap.items():
        names, covered = panel.dataset.names(lacking), f"{len(cells) - len(lacking)} of {len(cells)}"
        if collection.like_upstream and collection.sweep.is_upstreams:
            yield f"the average of {_trials(group)} covers {covered} environments (not {names})"
        else:
            what = "worst environment" if collection.options.metric == "worst_env" else "average"
            yield f"the {what} leaves out {_trials(group)}, with no result for {names}"
    if present and (absent := [trial for trial in trials if trial not in present]):
        yield f"no result in {_trials(absent)}"


def _trials(seeds: list[int]) -> str:
    return f"trial{'s' * (len(seeds) > 1)} {', '.join(map(str, seeds))}"
