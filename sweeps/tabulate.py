"""Print Markdown tables from the run summaries in sweeps/results/.

    python sweeps/tabulate.py development_guidance --baseline development_baselines

Accuracy is on the whole target, in percent. A difference is the row under `mixup` minus its unguided
counterpart (or ERM) under `iid`, paired by target and trial, with Student's 95% interval over those pairs.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from statistics import mean

from scipy import stats
from study import read_summaries, records_of

from domainbed.model_selection import checkpoint_methods

_COUNTERPART = {"ParetoDANN": "DANN_GRL", "ParetoCORAL": "CORAL"}
_COLUMNS = ("iid", "mixup", "late", "worst late")

Runs = dict[tuple[int, int], dict[str, float]]  # by target and trial: the accuracy under each way of choosing


def read_study(study: str) -> dict[tuple[str, str], Runs]:
    """The runs of each variant and algorithm."""
    rows: dict[tuple[str, str], Runs] = defaultdict(dict)
    for summary in read_summaries(study):
        args, records = summary["args"], records_of(summary)
        (target,) = args["test_envs"]
        key = f"env{target}_all_acc"
        late = [record[key] for record in records[len(records) // 2 :]]
        chosen = {
            method.KEY: max(records, key=method.checkpoint_score)[key] for method in checkpoint_methods()
        }
        chosen |= {
            "late": mean(late),
            "worst late": min(late),
            "best": max(record[key] for record in records),
        }
        variant = summary["folder"].rpartition("/")[0]
        rows[variant, args["algorithm"]][target, args["trial_seed"]] = {k: 100 * v for k, v in chosen.items()}
    return rows


def with_interval(values: list[float], sign: str = "") -> str:
    if len(values) < 2:
        return ""
    return f"{mean(values):{sign}.1f} ± {stats.t.ppf(0.975, len(values) - 1) * stats.sem(values):.1f}"


def accuracy_rows(study: str, baseline: str) -> Iterator[list[str]]:
    baselines = {algorithm: runs for (_, algorithm), runs in read_study(baseline).items()}
    yield ["algorithm", "variant", "runs", *_COLUMNS, "difference"]
    for (variant, algorithm), runs in sorted(read_study(study).items(), key=lambda row: row[0][::-1]):
        against = baselines.get(_COUNTERPART.get(algorithm, "ERM"), {})
        differences = [run["mixup"] - against[pair]["iid"] for pair, run in runs.items() if pair in against]
        means = [f"{mean(run[column] for run in runs.values()):.1f}" for column in _COLUMNS]
        yield [algorithm, variant, str(len(runs)), *means, with_interval(differences, "+")]


def regret_rows(studies: list[str]) -> Iterator[list[str]]:
    runs = [run for study in studies for runs in read_study(study).values() for run in runs.values()]
    yield ["selection", "runs", "points below the run's best checkpoint", "difference from `iid`"]
    for key in (method.KEY for method in checkpoint_methods()):
        gain = with_interval([run[key] - run["iid"] for run in runs], "+") if key != "iid" else ""
        yield [f"`{key}`", str(len(runs)), with_interval([run["best"] - run[key] for run in runs]), gain]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("studies", nargs="+", help="names of files in sweeps/results/, without .jsonl")
    parser.add_argument("--baseline", default="development_baselines")
    parser.add_argument(
        "--regret", action="store_true", help="compare selection methods over all the studies"
    )
    args = parser.parse_args()
    tables = (
        [regret_rows(args.studies)]
        if args.regret
        else [accuracy_rows(s, args.baseline) for s in args.studies]
    )
    for header, *rows in tables:
        for row in (header, ["---"] * len(header), *rows):
            print(f"| {' | '.join(row)} |")
        print()


if __name__ == "__main__":
    main()
