"""Draw the figures of docs/results.md from the run summaries, into sweeps/results/.

python sweeps/figures.py
"""

import numpy as np
from matplotlib.figure import Figure
from study import RESULTS
from study_runs import by_setting, read_runs


def guidance() -> Figure:
    """ω and target accuracy along the first target's run, without and with the floor."""
    settings = by_setting(read_runs("development_guidance"))
    figure = Figure(figsize=(8, 4.2), layout="constrained")
    weights, accuracy = figure.subplots(2, sharex=True)
    for variant, label in (("unchanged", "no floor"), ("floor0.5", "floor 0.5")):
        run = settings["ParetoCORAL", variant][0, 0]
        weights.plot(run.curves["step"], run.curves["omega_class"], drawstyle="steps-pre", label=label)
        accuracy.plot(run.curves["step"], run.target)
    weights.set(title="ParetoCORAL on DSADS, target 0", ylabel="ω on classification")
    weights.legend(loc="lower left")
    accuracy.set(xlabel="step", ylabel="target accuracy (%)")
    return figure


def ads_convergence() -> Figure:
    """The mean and range over all targets and trials."""
    runs = by_setting(read_runs("dsads_final"))["ADS", "default"].values()
    figure = Figure(figsize=(8, 3), layout="constrained")
    axes, steps = figure.subplots(), next(iter(runs)).curves["step"]
    for key, label in (
        ("ads_objective", "the split's objective"),
        ("hard_loss", "hard side"),
        ("loss", "easy side"),
    ):
        curves = np.array([run.curves[key] for run in runs])
        axes.plot(steps, curves.mean(axis=0), label=label)
        axes.fill_between(steps, curves.min(axis=0), curves.max(axis=0), alpha=0.2)
    axes.set(
        title=f"ADS on DSADS: mean and range of {len(runs)} runs", xlabel="step", ylabel="loss", yscale="log"
    )
    axes.legend()
    return figure


if __name__ == "__main__":
    for draw in (guidance, ads_convergence):
        draw().savefig(RESULTS / f"{draw.__name__}.png", dpi=100)
