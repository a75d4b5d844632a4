"""Run `domainbed fit` with each domain as the target, keeping summaries in sweeps/results/fit.jsonl.

    python sweeps/fit_study.py DSADS HAPT --estimate HAPT

Trials that have a summary are skipped. `fit` trains on all the source examples, where other studies
keep a fifth for validation, so the trees of its ensemble are summarised too, as a control.
"""

import argparse
import itertools
import subprocess
import sys
from pathlib import Path

from study import RESULTS, current_commit

from domainbed.datasets import find_dataset
from domainbed.formats.model_file import read_export
from domainbed.results.records import Summary, read_study, summarise, write_study
from domainbed.runs.folder import RunFolder

STUDY = RESULTS / "fit.jsonl"


def _fit(dataset: str, target: int, trial: int, estimate: bool, flags: list[str]) -> list[Summary]:
    # One folder for all targets, since the folds of two targets that hold each other out are the same runs.
    work = Path("runs/fit", dataset)
    model = work.with_name(f"{dataset}_{target}.safetensors")
    command = [sys.executable, "-m", "domainbed", "fit", "--data_dir", "data", "--dataset", dataset, *flags]
    command += ["--test_envs", str(target), "--seed", str(trial)]
    command += ["--work_dir", str(work), "--output", str(model)]
    subprocess.run(command + ["--skip_estimate"] * (not estimate), check=True)

    run = RunFolder(work / "fit" / f"{dataset}_test_envs_{target}")
    name = f"{dataset}_target{target}_trial{trial}"
    ensemble = summarise(run, f"fit/{name}")
    description = read_export(model)[1]
    # The run's record is of the likeliest class, and the model may answer by a threshold.
    (accuracy,) = description["fit"]["test_accuracies"].values()
    ensemble["curves"][f"env{target}_all_acc"] = [round(accuracy, 5)]
    if estimate:
        ensemble["curves"]["expected_accuracy"] = [round(description["expected_accuracy"], 5)]
    members = (RunFolder(work / member["folder"]) for member in run.manifest()["ensemble"]["members"])
    summaries = (summarise(member, f"all_examples/{name}") for member in members)
    found = [ensemble, *(each for each in summaries if each["args"]["algorithm"] == "SummaryTrees")]
    # Tables pair rows by trial, and a fit's members have trial seeds of their own.
    return [each | {"args": each["args"] | {"trial_seed": trial}} for each in found]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("datasets", nargs="+", metavar="NAME", help="in data/")
    parser.add_argument("--estimate", nargs="+", default=[], metavar="NAME", help="those to estimate on")
    parser.add_argument("--n_trials", type=int, default=3, help="each is a --seed of `domainbed fit` (3)")
    parser.add_argument("--workers", help="as for `domainbed fit`")
    args = parser.parse_args()
    flags, commit = ["--workers", args.workers] if args.workers else [], current_commit()
    summaries = read_study(STUDY) if STUDY.exists() else []
    Path("runs/fit").mkdir(parents=True, exist_ok=True)
    for trial, dataset in itertools.product(range(args.n_trials), args.datasets):
        for target in range(len(find_dataset(dataset, "data").ENVIRONMENTS)):
            if not any(each["folder"] == f"fit/{dataset}_target{target}_trial{trial}" for each in summaries):
                found = _fit(dataset, target, trial, dataset in args.estimate, flags)
                summaries += [summary | {"commit": commit} for summary in found]
                write_study(STUDY, summaries)


if __name__ == "__main__":
    main()
