"""`domainbed fit`, with no options, beside a few lines of scikit-learn in the same folds.

    python benchmarks/first_try.py --data_dir data Heart CWRU

It adds a line for each dataset to first_try.jsonl, and prints the table of all. The baselines are scored as
`fit` scores itself: by its metric, and with a threshold from the other folds where the classes are uneven.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.signal import welch
from sklearn.ensemble import ExtraTreesClassifier, HistGradientBoostingClassifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from domainbed.catalog import METRICS
from domainbed.datasets.store import Store
from domainbed.fitting.estimate import estimate
from domainbed.fitting.task import Task
from domainbed.formats.model_file import read_export
from domainbed.results.statistics import interval

RESULTS = Path(__file__).with_suffix(".jsonl")
_COLUMNS = ("logistic regression", "boosting", "extra trees", "regression on the spectrum", "fit")
_MOST_SAMPLES = 1024  # of a window that a regression takes as it is

Json = dict[str, Any]


def _baselines(x: np.ndarray, is_uneven: bool) -> dict[str, tuple[Any, np.ndarray]]:
    """Each model, with its rows. Windows are (example, time, channel)."""
    regression = LogisticRegression(max_iter=1000, class_weight="balanced" if is_uneven else None)
    filling = SimpleImputer(strategy="median")
    linear = make_pipeline(filling, StandardScaler(), regression)
    if x.ndim == 2:
        return {
            "logistic regression": (linear, x),
            "boosting": (HistGradientBoostingClassifier(random_state=0), x),
            "extra trees": (make_pipeline(filling, ExtraTreesClassifier(random_state=0)), x),
        }
    power = welch(x, nperseg=min(256, x.shape[1]), axis=1)[1].reshape(len(x), -1)
    found = {"regression on the spectrum": (linear, np.log(power + 1e-10 * power.mean()))}
    if x.shape[1] <= _MOST_SAMPLES:
        found["logistic regression"] = linear, (x - x.mean(1, keepdims=True)).reshape(len(x), -1)
    return found


def _score_baselines(data_dir: str, dataset: str) -> Json:
    task, store = (
        Task(data_dir=data_dir, dataset=dataset, work_dir=Path()),
        Store.open(Path(data_dir, dataset)),
    )
    x, y = (np.concatenate(list(map(part, task.sources))) for part in (store.inputs, store.labels))
    folds = {env: number for number, fold in enumerate(task.folds) for env in fold}
    domains = np.repeat(store.environments, store.sizes)
    held_out = pd.DataFrame({"domain": domains, "subject": domains, "label": y, "weight": 1.0})
    held_out["fold"] = np.repeat([folds[env] for env in task.sources], store.sizes)
    scores = {}
    for name, (model, rows) in _baselines(x, task.goal.metric != "accuracy").items():
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            found = cross_val_predict(
                model, rows, y, cv=PredefinedSplit(held_out["fold"]), method="predict_proba"
            )
        scores[name] = _kept(estimate(held_out, found, task.class_names, task.goal))
    return scores


def _measure(data_dir: str, dataset: str) -> Json:
    commit = subprocess.check_output(
        ["git", "describe", "--always", "--dirty"], cwd=RESULTS.parent, text=True
    )
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "model.safetensors")
        flags = ["--data_dir", data_dir, "--dataset", dataset, "--output", str(model)]
        subprocess.run([sys.executable, "-m", "domainbed", "fit", *flags], check=True)
        description = read_export(model)[1]
    found, made = description["estimate"], description["fit"]
    return {
        "dataset": dataset,
        "commit": commit.strip(),
        "metric": found["metric"],
        "members": {each["name"]: each["members"] for each in made["recipes"] if each["members"]},
        "scores": {"fit": _kept(found), **_score_baselines(data_dir, dataset)},
    }


def _kept(found: Mapping[str, Any]) -> Json:
    recalls = {name: each["recall"] for name, each in found["by_class"].items()}
    return {"mean": found["score"], "domains": found["scores_by_domain"], "recalls": recalls}


def table(lines: list[Json]) -> str:
    rows = [["dataset", "metric", *_COLUMNS, "`fit` − the best other"], ["---"] * 2 + ["---:"] * 6]
    for line in lines:
        scores = line["scores"]
        ours = scores["fit"]
        best = max((each for each in scores.values() if each is not ours), key=lambda each: each["mean"])
        lead = 100 * (ours["mean"] - best["mean"])
        low, high = (
            interval([100 * (ours["domains"][name] - each) for name, each in best["domains"].items()]) or ()
        )
        means = [f"{100 * scores[name]['mean']:.1f}" if name in scores else "" for name in _COLUMNS]
        rows.append(
            [line["dataset"], METRICS[line["metric"]], *means, f"{lead:+.1f} [{low:+.1f}, {high:+.1f}]"]
        )
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "datasets", nargs="*", metavar="NAME", help="prepared datasets; with none, only the table"
    )
    parser.add_argument("--data_dir", default="data")
    args = parser.parse_args()
    stored = map(json.loads, RESULTS.read_text().splitlines() if RESULTS.exists() else ())
    lines = {line["dataset"]: line for line in stored}
    for dataset in args.datasets:
        lines[dataset] = _measure(args.data_dir, dataset)
        RESULTS.write_text("".join(json.dumps(line) + "\n" for line in lines.values()))
    print(table(list(lines.values())))


if __name__ == "__main__":
    main()
