"""From runs to cells: which runs share a row, and one pass over their records that applies every method."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from domainbed import catalog
from domainbed.errors import DomainBedError, suggestion
from domainbed.model_selection import checkpoint_methods, get_selection_method, selection_methods
from domainbed.model_selection.base import Method, finite, is_recorded, require_source_only
from domainbed.results.candidates import Candidates, Choice, Target, candidates_by_target
from domainbed.results.rows import (
    PerRow,
    Row,
    baselines_of,
    in_order,
    in_row_order,
    recipes_of,
    with_own_methods,
)
from domainbed.results.sweep import LEFT_OUT, Dataset, RunInfo, Sweep

TEST_SPLITS = ("in", "all")
METRICS = {"accuracy": "accuracy", "macro_f1": "macro-F1", "worst_env": "worst environment's accuracy"}
# Any other metric is a record key. Of these alone it is known that lower is better.
COSTS = {"step_time": "seconds a step", "mem_gb": "peak GPU memory in GiB"}
RIVALS = ("variant", "input_dir", "algorithm")  # what --compete takes
Trials = Mapping[int, float]  # a result for each trial seed


@dataclass(frozen=True, kw_only=True)
class Options:
    """Each field but the last is the flag of that name. An empty list means all that there are."""

    selection: Sequence[str | Method] = ()
    test_split: str = "in"
    by_source: bool = False
    include: Sequence[str] = ()
    complete_only: bool = False
    datasets: Sequence[str] = ()
    algorithms: Sequence[str] = ()
    variants: Sequence[str] = ()
    rows: Sequence[str] = ()
    compete: Sequence[str] = ()
    baseline: str | None = None
    baseline_selection: str | None = None
    metric: str = "accuracy"
    p_values: bool = False
    own_layout: bool = False  # whether the output is one that DomainBed does not have

    def __post_init__(self) -> None:
        for flag, values, allowed in (
            ("test_split", [self.test_split], TEST_SPLITS),
            ("compete", self.compete, RIVALS),
            ("include", self.include, LEFT_OUT),
        ):
            if wrong := [value for value in values if value not in allowed]:
                raise DomainBedError(f"--{flag} must be {' or '.join(allowed)}, not {wrong[0]!r}.")
        if self.complete_only and "unfinished" in self.include:
            raise DomainBedError("--complete_only contradicts --include unfinished: give one of them.")
        if self.selects_per_row and self.baseline_selection:
            raise DomainBedError(
                "--baseline_selection contradicts --selection ROW=METHOD, where each row has its own method: "
                "list the baseline there, and name it as --baseline ROW=METHOD."
            )
        self.methods()
        self.baseline_method()

    @property
    def like_upstream(self) -> bool:
        beyond = (self.own_layout, self.compete, self.baseline, self.baseline_selection, self.p_values)
        return self.metric == "accuracy" and not any(beyond) and not self.selects_per_row

    @property
    def selects_per_row(self) -> bool:
        return any(isinstance(entry, str) and "=" in entry for entry in self.selection)

    @property
    def record_key(self) -> str | None:
        """The metric, if it is a figure of the records, which is shown as recorded and not in percent."""
        return None if self.metric in METRICS else self.metric

    @property
    def reads_f1(self) -> bool:
        return self.metric == "macro_f1"

    @property
    def paired_by(self) -> str:
        return "dataset" if self.metric == "worst_env" else "target"

    def methods(self) -> list[Method]:
        if not self.selection:
            return checkpoint_methods() if self.by_source else selection_methods()
        return list(dict.fromkeys(method for _, method in self.entries()))

    def entries(self) -> list[tuple[str | None, Method]]:
        """Each METHOD or ROW=METHOD of --selection, as the row's name, if any, and the method."""
        parts = (each.rpartition("=") if isinstance(each, str) else ("", "", each) for each in self.selection)
        return [(name if sign else None, self._named(key)) for name, sign, key in parts]

    def baseline_method(self) -> Method | None:
        return self._named(self.baseline_selection) if self.baseline_selection else None

    def included(self, sweep: Sweep) -> set[str]:
        """DomainBed counts unfinished runs, and its own folders give the tables that it gives."""
        return {*self.include, *(["unfinished"] if sweep.is_upstreams and not self.complete_only else [])}

    def _named(self, key: str | Method) -> Method:
        method = get_selection_method(key) if isinstance(key, str) else key
        if self.by_source:
            require_source_only([method], "--by_source")
        return method


Observer = Callable[[Row, Candidates, dict[Method, Choice]], None]


@dataclass(frozen=True)
class Panel:
    """What one table covers: a dataset or, under --by_source, one set of its sources."""

    dataset: Dataset
    envs: tuple[int, ...]  # the columns
    by_source: bool = False
    never_held_out: tuple[int, ...] = ()  # columns that only DomainBed's layout shows

    @property
    def others(self) -> list[int]:
        return [env for env in range(len(self.dataset.environments)) if env not in self.envs]

    @property
    def held_out(self) -> tuple[int, ...] | None:
        return self.envs if self.by_source else None

    @property
    def sources(self) -> str | None:
        return self.dataset.names(self.others) if self.by_source else None

    @property
    def label(self) -> str:
        return f"{self.dataset.label} from {self.sources}" if self.by_source else self.dataset.label

    @property
    def coverage(self) -> str:
        """The label, with the targets if the sweep holds out only some."""
        is_whole = self.by_source or not self.others
        return self.label if is_whole else f"{self.label} on {self.dataset.names(self.envs)}"

    def target(self, env: int) -> Target:
        return Target(self.dataset.name, self.held_out, env)


@dataclass
class Collection:
    """What each method picked for each cell and trial. Every output is made from this."""

    sweep: Sweep
    options: Options
    recipes: Mapping[RunInfo, Row]  # each run's row if nothing competed
    rows: list[Row]
    baselines: Mapping[Row, Row]
    like_upstream: bool  # DomainBed shows every column and method, even those of which nothing was run
    panels: list[Panel]
    methods: list[Method] = field(default_factory=list)
    counting: list[RunInfo] = field(default_factory=list)  # the runs that are not left out
    # By cell, what its runs differ in, if that kept a method from choosing among them.
    incomparable: dict[tuple[Method, Target, Row], str] = field(default_factory=dict)
    total_records: int = 0
    record_keys: set[str] = field(default_factory=set)
    _choices: dict[tuple[Method, Target, Row], dict[int, Choice]] = field(default_factory=dict)
    _best: dict[tuple[Target, Row], dict[int, float]] = field(default_factory=dict)
    _best_runs: dict[tuple[Method, Target, Row], dict[int, float]] = field(default_factory=dict)

    @property
    def compares(self) -> bool:
        """Whether the tables get a column of paired differences."""
        asked = self.options.baseline or self.options.baseline_selection or self.options.p_values
        return bool(asked) or (len(self.rows) > 1 and any(row.details for row in self.rows))

    def row_of(self, run: RunInfo) -> Row:
        return self.recipes[run].without(self.options.compete)

    def choices(self, method: Method, target: Target, row: Row) -> dict[int, Choice]:
        """A cell's choices, by trial."""
        return self._choices.get((row.selection or method, target, row.plain), {})

    def results(self, method: Method, panel: Panel, row: Row) -> list[Trials]:
        """A row's cells: the metric of the chosen checkpoints."""
        cells = (self.choices(method, panel.target(env), row).items() for env in panel.envs)
        return [
            {trial: value for trial, choice in cell if (value := self.result(choice)) is not None}
            for cell in cells
        ]

    def result(self, choice: Choice) -> float | None:
        if key := self.options.record_key:
            value = finite((choice.record or {}).get(key))
            return None if value is None else float(value)
        return choice.test_f1 if self.options.reads_f1 else choice.test_acc

    def best_results(self, panel: Panel, row: Row) -> list[Trials]:
        """The same of the checkpoints that are best in hindsight."""
        return [self._best.get((panel.target(env), row.plain), {}) for env in panel.envs]

    def best_run_results(self, method: Method, panel: Panel, row: Row) -> list[Trials]:
        """The same of the runs that are best in hindsight, each at the checkpoint that `method` picks in it."""
        own = row.selection or method
        return [self._best_runs.get((own, panel.target(env), row.plain), {}) for env in panel.envs]

    def cells(self) -> Iterator[tuple[Method, Panel, Row, int]]:
        """Method, panel, row and test environment, in the tables' order."""
        for method, panel, row in itertools.product(self.methods, self.panels, self.rows):
            yield from ((method, panel, row, env) for env in panel.envs)

    def _add(self, row: Row, candidates: Candidates, chosen: Mapping[Method, Choice]) -> None:
        target, trial = candidates.target, candidates.trial_seed
        for method, choice in chosen.items():
            self._choices.setdefault((method, target, row), {})[trial] = choice
        read = candidates.test_f1 if self.options.reads_f1 else candidates.test_acc
        if values := [value for _, record in candidates.checkpoints if (value := read(record)) is not None]:
            self._best.setdefault((target, row), {})[trial] = float(max(values))

    def _add_best_runs(self, row: Row, candidates: Candidates, chosen: Mapping[Method, Choice]) -> None:
        runs = list(candidates.by_hparams_seed())
        for method in chosen:
            choices = filter(None, (run.choose(method) for run in runs))
            if values := [value for choice in choices if (value := self.result(choice)) is not None]:
                cell = self._best_runs.setdefault((method, candidates.target, row), {})
                cell[candidates.trial_seed] = max(values)


def collect(
    sweep: Sweep, options: Options, observe: Observer | None = None, best_runs: bool = False
) -> Collection:
    """`observe` is shown each cell's candidates in a trial, and the choices, while they are in memory.

    `best_runs` also applies each method to each run alone, for `best_run_results`.
    """
    collection = _empty_collection(sweep, options)
    methods = options.methods()
    applied = list(dict.fromkeys(filter(None, [*methods, options.baseline_method()])))
    collection.counting = sweep.require_counting(sweep.runs, options.included(sweep)) if sweep.runs else []
    by_row: defaultdict[Row, list[RunInfo]] = defaultdict(list)
    for run in collection.counting:
        by_row[collection.row_of(run)].append(run)
    for row, runs in by_row.items():
        own = {other.selection: other for other in collection.rows if other.selection and other.plain == row}
        for batch in sweep.batches(runs):
            for records in batch.values():
                collection.total_records += len(records)
                collection.record_keys.update(*records)
            for candidates in candidates_by_target(batch, options.test_split, options.by_source):
                chosen = {}
                for method in filter(candidates.applies, own or applied):
                    if not sweep.is_upstreams and (differing := candidates.different_sets(method)):
                        collection.incomparable[method, candidates.target, row] = differing
                    elif choice := candidates.choose(method):
                        chosen[method] = choice
                collection._add(row, candidates, chosen)
                if best_runs:
                    collection._add_best_runs(row, candidates, chosen)
                if observe and own:
                    for method, choice in chosen.items():
                        observe(own[method], candidates, {method: choice})
                elif observe:
                    observe(row, candidates, chosen)
    _check_metric(collection)
    if options.selects_per_row:
        methods = [PerRow]
    collection.methods = methods if options.selection else _applicable(collection, methods)
    return collection


def _check_metric(collection: Collection) -> None:
    options, sweep, keys = collection.options, collection.sweep, collection.record_keys - {"args", "hparams"}
    if (key := options.record_key) and key not in keys:
        raise DomainBedError(
            f"--metric {key} is neither {', '.join(METRICS)} nor a figure of the records in {sweep}."
            f"{suggestion(key, [*METRICS, *keys])} They have {', '.join(sorted(keys))}."
        )
    if options.reads_f1 and not collection._best:
        raise DomainBedError(
            f"--metric macro_f1 needs keys such as env0_{options.test_split}_f1, and no record in {sweep} has "
            "them. DomainBed and earlier versions of this package did not record F1: train the runs again."
        )


def _empty_collection(sweep: Sweep, options: Options) -> Collection:
    sweep.keep_only(options.datasets, options.algorithms, options.variants)
    recipes = recipes_of(sweep.runs, options.rows)
    tested = [run for run in sweep.runs if run.test_envs]
    if options.variants:
        tested.sort(key=lambda run: run.variant in options.variants and options.variants.index(run.variant))
    rows = in_row_order([recipes[run].without(options.compete) for run in tested], options.algorithms)
    if options.selects_per_row:
        rows = with_own_methods(rows, options.entries())
        shown = {row.plain for row in rows}
        recipes = {run: recipe for run, recipe in recipes.items() if recipe.without(options.compete) in shown}
        tested = [run for run in tested if run in recipes]
        sweep.keep(list(recipes))
    like_upstream = options.like_upstream and not any(row.details for row in rows)
    panels = _panels(sweep, tested, options, like_upstream)
    return Collection(
        sweep, options, recipes, rows, baselines_of(rows, options.baseline), like_upstream, panels
    )


def _applicable(collection: Collection, methods: Sequence[Method]) -> list[Method]:
    recorded = [method for method in methods if is_recorded(method, collection.record_keys)]
    with_a_result = {method for method, _, _ in (*collection._choices, *collection.incomparable)}
    if collection.like_upstream or not with_a_result:
        return recorded
    return [method for method in recorded if method in with_a_result]


def _panels(sweep: Sweep, runs: Sequence[RunInfo], options: Options, every_column: bool) -> list[Panel]:
    held_out = {(run.dataset, run.test_envs) for run in runs}
    panels = []
    for name in in_order((run.dataset for run in runs), options.datasets or list(catalog.DATASETS)):
        dataset, sets = sweep.datasets[name], [envs for other, envs in held_out if other == name]
        if options.by_source:
            # Descending held-out sets are ascending sources.
            sets.sort(key=lambda envs: (len(envs), envs), reverse=True)
            panels += [Panel(dataset, envs, by_source=True) for envs in sets]
        else:
            everything = range(len(dataset.environments))
            alone = tuple(env for env in everything if (env,) in sets) or tuple(everything)
            idle = tuple(env for env in everything if every_column and env not in alone)
            panels.append(Panel(dataset, tuple(sorted(alone + idle)), never_held_out=idle))
    return panels
