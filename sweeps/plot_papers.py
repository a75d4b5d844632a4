"""Draw one of the two papers' figures as docs/STUDY.png, from the summaries of sweeps/STUDY.toml.

python sweeps/plot_papers.py ads_convergence
"""

import argparse
import tomllib
from collections.abc import Mapping
from pathlib import Path

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from domainbed.results import records_frame, results_frame
from domainbed.results.report.canvas import INK, colour, page_style
from domainbed.results.statistics import interval

SWEEPS = Path(__file__).parent
# Lu et al.'s accuracies. Those of a single technique and of the modes are read off their figures.
PUBLISHED_ABLATION = {
    "DSADS": {"DANN": 82.57, "+ VALD": 86.0, "+ OPTD": 89.0, "+ both": 89.66},
    "USCHAD": {"DANN": 71.16, "+ both": 74.89},
}
PUBLISHED_MODES = {"w-w": 87.3, "b-w": 86.2, "w-s": 87.6, "b-s": 88.1}


def _runs(study: Path, dataset: str, algorithm: str, variant: str, selection: str) -> pd.DataFrame:
    """The chosen checkpoint of each target and trial."""
    return results_frame(
        study, selection=selection, test_split="all", datasets=dataset, algorithms=algorithm, variants=variant
    )


def _first_trial(
    study: Path, variant: str, algorithm: str = "ParetoDANN", selection: str = "mixup"
) -> list[float]:
    """On DSADS, in percent. The paper's own setting has more trials than those that it is compared with."""
    return list(100 * _runs(study, "DSADS", algorithm, variant, selection).query("trial_seed == 0").test_acc)


def _means(axes: Axes, ours: Mapping[str, list[float]], published: Mapping[str, float]) -> None:
    for place, (label, values) in enumerate(ours.items()):
        if bounds := interval(values):
            axes.plot([place] * 2, bounds, color=colour(0), linewidth=1)
            axes.plot(
                place, sum(values) / len(values), "o", color=colour(0), label="ours, with its 95% interval"
            )
        if label in published:
            axes.plot(place + 0.12, published[label], "s", color=colour(1), label="published")
    axes.set_xticks(range(len(ours)), list(ours))
    axes.set(xlim=(-0.5, len(ours) - 0.5), ylabel="target accuracy, %")


def lu_ablation(figure: Figure, study: Path) -> None:
    """Their Figure 3."""
    rows = {
        "DANN": ("DANN_GRL", "iid"),
        "+ VALD": ("DANN_GRL", "mixup"),
        "+ OPTD": ("ParetoDANN", "iid"),
        "+ both": ("ParetoDANN", "mixup"),
    }
    for axes, (dataset, published) in zip(figure.subplots(1, 2), PUBLISHED_ABLATION.items()):
        ours = {
            label: list(100 * _runs(study, dataset, algorithm, "paper", selection).test_acc)
            for label, (algorithm, selection) in rows.items()
        }
        _means(axes, ours, published)
        axes.set_title(dataset)


def lu_modes(figure: Figure, study: Path) -> None:
    ours = {mode: _first_trial(study, mode.replace("w-w", "paper")) for mode in PUBLISHED_MODES}
    _means(figure.subplots(), ours, PUBLISHED_MODES)


def lu_alpha(figure: Figure, study: Path) -> None:
    """Their Figure 4."""
    axes, alphas = figure.subplots(), ("0.1", "0.2", "0.5", "1", "10")
    variants = {alpha: "paper" if alpha == "0.2" else f"alpha{alpha}" for alpha in alphas}
    _means(axes, {alpha: _first_trial(study, variant) for alpha, variant in variants.items()}, {})
    baseline = pd.Series(_first_trial(study, "paper", "DANN_GRL", "iid")).mean()
    axes.axhline(baseline, color=INK, linestyle="--", linewidth=1, label="our DANN")
    axes.set_xlabel("α")


def ads_convergence(figure: Figure, study: Path) -> None:
    """Gu et al.'s Figure A1, at the last split of each run."""
    last = records_frame(study).groupby("folder").tail(1).sort_values("args.test_envs")
    for axes, (_, run) in zip(figure.subplots(1, len(last), squeeze=False)[0], last.iterrows()):
        for start, marker in enumerate("os"):
            objectives = run.filter(like=f"start{start}_").sort_index()
            iterations = range(1, len(objectives) + 1)
            axes.plot(
                iterations, objectives, marker=marker, ms=4, color=colour(start), label=f"start {start + 1}"
            )
        axes.set(title=f"target {run['args.test_envs'][0]}", xlabel="iteration")
    figure.axes[0].set_ylabel("objective")


def main() -> None:
    figures = {draw.__name__: draw for draw in (lu_ablation, lu_modes, lu_alpha, ads_convergence)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("study", choices=figures)
    name = parser.parse_args().study
    runs = Path(tomllib.loads((SWEEPS / f"{name}.toml").read_text())["output_dir"]).name
    if not (study := SWEEPS / f"results/{runs}.jsonl").exists():
        parser.error(f"{study} is missing: run `python sweeps/study.py sweeps/{name}.toml` first.")
    with page_style():
        figure = Figure(figsize=(9, 2.6), layout="constrained")
        figures[name](figure, study)
        for axes in figure.axes:
            axes.grid(axis="y")
        entries = {label: handle for handle, label in zip(*figure.axes[0].get_legend_handles_labels())}
        figure.legend(
            entries.values(), entries, loc="outside lower center", ncols=len(entries), frameon=False
        )
        figure.savefig(SWEEPS.parent / f"docs/{name}.png", dpi=130)
    print(f"Wrote docs/{name}.png")


if __name__ == "__main__":
    main()
