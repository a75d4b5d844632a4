"""The summarised runs of a study, and the target accuracy that each selection rule gets from them."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from study import read_summaries, records_of

from domainbed.model_selection import checkpoint_methods

Cell = tuple[int, int]  # the target and the trial


@dataclass(frozen=True)
class Run:
    dataset: str
    algorithm: str
    variant: str
    cell: Cell
    curves: dict[str, list[float]]
    target: np.ndarray  # accuracy on the whole target at each checkpoint, in percent
    scores: dict[str, np.ndarray]  # by selection rule, at each checkpoint

    def selected(self, rule: str) -> float:
        """The earliest checkpoint wins a tie, as in `collect_results`."""
        return float(self.target[self.scores[rule].argmax()])

    @property
    def late(self) -> np.ndarray:
        return self.target[len(self.target) // 2 :]


def smoothed(scores: np.ndarray, reach: int = 2) -> np.ndarray:
    """The mean of each score and those within `reach` checkpoints of it."""
    return np.array([scores[max(0, at - reach) : at + reach + 1].mean() for at in range(len(scores))])


def read_runs(study: str) -> list[Run]:
    leads = {line["folder"]: line["curves"] for line in read_summaries(f"selection_leads/{study}")}
    runs = []
    for summary in read_summaries(study):
        args, records = summary["args"], records_of(summary)
        (target,) = args["test_envs"]
        scores = {
            method.KEY: np.array([method.checkpoint_score(record) for record in records], dtype=float)
            for method in checkpoint_methods()
        }
        scores |= {f"{rule}_smoothed": smoothed(scores[rule]) for rule in ("iid", "mixup")}
        scores |= {"last": np.arange(len(records))}
        scores |= {rule: np.array(curve) for rule, curve in leads.get(summary["folder"], {}).items()}
        runs.append(
            Run(
                args["dataset"],
                args["algorithm"],
                summary["folder"].rpartition("/")[0] or "default",
                (target, args["trial_seed"]),
                summary["curves"],
                100 * np.array(summary["curves"][f"env{target}_all_acc"]),
                {rule: np.nan_to_num(curve, nan=-np.inf) for rule, curve in scores.items()},
            )
        )
    return runs


def by_setting(runs: list[Run]) -> dict[tuple[str, str], dict[Cell, Run]]:
    """By algorithm and variant."""
    groups: dict[tuple[str, str], dict[Cell, Run]] = defaultdict(dict)
    for run in runs:
        if (
            groups[run.algorithm, run.variant].setdefault(run.cell, run) is not run
            or run.dataset != runs[0].dataset
        ):
            raise SystemExit(
                f"a table takes one dataset and one run per target and trial: see {run.algorithm}, {run.variant}."
            )
    return dict(sorted(groups.items()))
