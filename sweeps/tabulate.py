"""Print a Markdown table from the run summaries in sweeps/results/.

    python sweeps/tabulate.py variants development_guidance --baseline development_baselines
    python sweeps/tabulate.py targets dsads_final
    python sweeps/tabulate.py selection dsads_final

Accuracy is on the whole target, in percent, and ± is Student's 95% interval. A difference is paired by
target and trial: the row under `mixup`, minus its unguided counterpart (or else ERM) under `iid`.
"Same rule" has `mixup` on both sides.
"""

import argparse
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from statistics import mean

from study import RESULTS
from study_runs import Cell, Run, by_setting, read_runs

from domainbed.results.statistics import interval

_COUNTERPART = {"ParetoDANN": "DANN_GRL", "ParetoCORAL": "CORAL"}
# Lu et al.'s Tables 1 and 2, at 15,000 steps: the guided algorithms under `mixup`, the others under `iid`.
_PUBLISHED = {
    "ERM": {"DSADS": 82.60, "USCHAD": 72.07},
    "ANDMask": {"DSADS": 81.38, "USCHAD": 70.72},
    "GILE": {"DSADS": 74.65, "USCHAD": 70.08},
    "DANN_GRL": {"DSADS": 82.57, "USCHAD": 71.16},
    "ParetoDANN": {"DSADS": 89.66, "USCHAD": 74.89},
    "CORAL": {"DSADS": 86.60, "USCHAD": 71.47},
    "ParetoCORAL": {"DSADS": 90.01, "USCHAD": 75.43},
}
_LIKE_THE_PAPER = ("default", "narrow")

Row = list[str]


def with_interval(values: list[float], sign: str = "") -> str:
    if not values:
        return ""
    bounds = interval(values)
    return f"{mean(values):{sign}.1f}" + (f" ± {bounds[1] - mean(values):.1f}" if bounds else "")


def _mean(values: Iterable[float]) -> str:
    values = list(values)
    return f"{mean(values):.1f}" if values else ""


def _over_trials(runs: dict[Cell, Run], rule: str) -> str:
    """The mean over targets, with the interval of the trials that have all of them."""
    targets = {target for target, _ in runs}
    trials = [trial for trial in {trial for _, trial in runs} if all((t, trial) in runs for t in targets)]
    return with_interval([mean(runs[target, trial].selected(rule) for target in targets) for trial in trials])


def _difference(
    algorithm: str, runs: dict[Cell, Run], baselines: list[Run], baseline_rule: str = "iid"
) -> str:
    against = by_setting(baselines).get((_COUNTERPART.get(algorithm, "ERM"), "default"), {})
    pairs = [(run, against[cell]) for cell, run in runs.items() if cell in against]
    return with_interval([run.selected("mixup") - other.selected(baseline_rule) for run, other in pairs], "+")


def variant_rows(runs: list[Run], baselines: list[Run]) -> Iterator[Row]:
    yield ["algorithm", "variant", "runs", "`iid`", "`mixup`", "late mean", "late worst", "difference"]
    for (algorithm, variant), cells in by_setting(runs).items():
        chosen = [_mean(run.selected(rule) for run in cells.values()) for rule in ("iid", "mixup")]
        late = [run.late for run in cells.values()]
        stability = [_mean(each.mean() for each in late), _mean([min(each.min() for each in late)])]
        yield [
            algorithm,
            variant,
            str(len(cells)),
            *chosen,
            *stability,
            _difference(algorithm, cells, baselines),
        ]


def target_rows(runs: list[Run], baselines: list[Run]) -> Iterator[Row]:
    targets = sorted({run.cell[0] for run in runs})
    by_target = "`mixup` on target " + " / ".join(map(str, targets))
    yield ["algorithm", "runs", by_target, "`iid`", "`mixup`", "difference", "same rule", "paper"]
    for (algorithm, variant), cells in by_setting(runs).items():
        each = [_mean(run.selected("mixup") for run in cells.values() if run.cell[0] == t) for t in targets]
        published = _PUBLISHED.get(algorithm, {}).get(runs[0].dataset) if variant in _LIKE_THE_PAPER else None
        yield [
            algorithm if variant == "default" else f"{algorithm}, {variant}",
            str(len(cells)),
            " / ".join(each),
            _over_trials(cells, "iid"),
            _over_trials(cells, "mixup"),
            _difference(algorithm, cells, baselines),
            _difference(algorithm, cells, baselines, "mixup"),
            f"{published:.1f}" if published else "",
        ]


def selection_rows(runs: list[Run], baselines: list[Run]) -> Iterator[Row]:
    """Runs of one cell share their data, so the intervals are over cells, each the mean of its runs."""
    yield ["rule", "runs", "regret within a run", "gain over `iid`", "regret across runs"]
    for rule in dict.fromkeys(rule for run in runs for rule in run.scores):
        cells: dict[tuple[str, Cell], list[Run]] = defaultdict(list)
        for run in runs:
            if rule in run.scores:
                cells[run.dataset, run.cell].append(run)
        within = [mean(run.target.max() - run.selected(rule) for run in cell) for cell in cells.values()]
        gain = [mean(run.selected(rule) - run.selected("iid") for run in cell) for cell in cells.values()]
        across = [
            max(run.target.max() for run in cell) - _pick(cell, rule)
            for cell in cells.values()
            if rule != "last"
        ]
        yield [
            f"`{rule}`",
            str(sum(map(len, cells.values()))),
            with_interval(within),
            "" if rule == "iid" else with_interval(gain, "+"),
            with_interval(across),
        ]


def _pick(runs: list[Run], rule: str) -> float:
    """The accuracy of the run that scores highest; the mean of those that tie."""
    best = max(run.scores[rule].max() for run in runs)
    return mean(run.selected(rule) for run in runs if run.scores[rule].max() == best)


TABLES = {"variants": variant_rows, "targets": target_rows, "selection": selection_rows}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("table", choices=TABLES)
    parser.add_argument("studies", nargs="+", help="names of files in sweeps/results/, without .jsonl")
    parser.add_argument(
        "--baseline", help="the study whose variant `default` is compared with (the same one)"
    )
    parser.add_argument("--variants", nargs="+", help="only the runs of these variants")
    args = parser.parse_args()
    studies = {name: read_runs(name) for name in (*args.studies, args.baseline) if name}
    if empty := [name for name, runs in studies.items() if not runs]:
        known = ", ".join(sorted(path.stem for path in RESULTS.glob("*.jsonl"))) or "none"
        parser.error(f"no study is named {empty[0]}: sweeps/results/ has {known}; sweeps/study.py adds one")
    runs = [run for name in dict.fromkeys(args.studies) for run in studies[name]]
    baselines = studies.get(args.baseline, runs)
    if baselines[0].dataset != runs[0].dataset:
        parser.error(f"the baseline is on {baselines[0].dataset}, and the study on {runs[0].dataset}")
    if args.variants:
        present = sorted({run.variant for run in runs})
        if unknown := [name for name in args.variants if name not in present]:
            parser.error(f"there are no runs of the variant {unknown[0]}; there are {', '.join(present)}")
    shown = [run for run in runs if not args.variants or run.variant in args.variants]
    if args.table != "selection" and all(run.variant != "default" for run in baselines):
        print(
            "note: there is no variant `default` to take differences from; see --baseline.", file=sys.stderr
        )
    header, *rows = TABLES[args.table](shown, baselines)
    print("\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)))


if __name__ == "__main__":
    main()
