"""Train a sweep, adapt its `iid` checkpoints under each protocol, and keep summaries in sweeps/results/.

    python sweeps/adaptation_study.py sweeps/adaptation.toml
    python sweeps/adaptation_study.py --plot        # docs/labels.png, from the summaries

STUDY.jsonl compares the adaptations. STUDY_labels.jsonl has the controls, and other numbers of labels.
"""

import argparse
import tomllib
from itertools import product
from pathlib import Path

import matplotlib.pyplot as plt
from study import RESULTS, current_commit

from domainbed import catalog
from domainbed.__main__ import main as domainbed
from domainbed.deployment.protocols import Protocol
from domainbed.results import adapted
from domainbed.results.collection import Options, collect
from domainbed.results.records import summarise, write_study
from domainbed.results.sweep import Sweep
from domainbed.runs.folder import RunFolder

LABELS = (1, 3, 5, 10)
CONTROLS = str(Path(__file__).with_name("adaptation_controls.py"))
# By the ending of a summary's name, the protocols and adaptations that it holds.
ROUNDS = {
    "": [("all tail third one skewed all+3only third+3only", " ".join(catalog.ADAPTATIONS))],
    "_labels": [
        ("all", "MovedMeans T3A UnmovedMeans CautiousMeans"),
        (" ".join(f"all+{k} all+{k}only" for k in LABELS) + " some+3", "MovedMeans T3A"),
    ],
}
LINES = {
    "MovedMeans, with the unlabelled rest": ("MovedMeans", False, "#0072b2", "-"),
    "MovedMeans, on the labelled windows alone": ("MovedMeans", True, "#0072b2", "--"),
    "T3A, with the unlabelled rest": ("T3A", False, "#d55e00", "-"),
    "T3A, on the labelled windows alone": ("T3A", True, "#d55e00", "--"),
}


def run(file: Path, trained: list[str] | None, data_dir: str | None) -> None:
    output, commit = Path(tomllib.loads(file.read_text())["output_dir"]), current_commit()
    if not trained and domainbed(["sweep", "launch", str(file), "--skip_confirmation"]):
        raise SystemExit(1)
    folder, trained_at = (Path(trained[0]), trained[1]) if trained else (output, commit)
    common = ["--input_dir", str(folder), "--selection", "iid", "--plugins", CONTROLS]
    common += ["--data_dir", data_dir] if data_dir else []
    for protocols, names in (map(str.split, each) for rounds in ROUNDS.values() for each in rounds):
        if domainbed(["adapt_sweep", *common, "--protocols", *protocols, "--adaptations", *names]):
            raise SystemExit(1)
    write_summaries(folder, output.name, trained_at, commit)


def write_summaries(sweep: Path, study: str, trained_at: str | None, adapted_at: str | None) -> None:
    for ending, rounds in ROUNDS.items():
        wanted = [
            (str(Protocol.named(protocol)), name)
            for protocols, names in rounds
            for protocol, name in product(protocols.split(), names.split())
        ]
        summaries = [
            _summary(path, sweep)
            | {"commit": trained_at, "adaptations": [_entry(own, wanted) | {"commit": adapted_at}]}
            for path, own in adapted.entries(Sweep.open(sweep)).items()
        ]
        write_study(RESULTS / f"{study}{ending}.jsonl", summaries)


def _summary(path: Path, sweep: Path) -> dict:
    """With only the curves that `iid` reads. They are not rounded, which could break a tie another way."""
    folder = RunFolder(path)
    summary, records = summarise(folder, path.relative_to(sweep).as_posix()), folder.records()
    keys = [key for key in summary["curves"] if key.endswith(("step", "in_acc", "out_acc"))]
    curves = {key: [record.get(key) for record in records] for key in keys}
    return summary | {"args": summary["args"] | {"data_dir": "data"}, "curves": curves}


def _entry(entries: list[adapted.Entry], wanted: list[tuple[str, str]]) -> adapted.Entry:
    """The latest outcome of each wanted protocol and adaptation, without its plugin's path."""
    latest = {(each["protocol"], each["adaptation"]): each for own in entries for each in own["outcomes"]}
    outcomes = [
        {name: value for name, value in latest[key].items() if name != "plugin"}
        for key in wanted
        if key in latest
    ]
    return {key: entries[-1][key] for key in ("selection", "step", "test_env")} | {"outcomes": outcomes}


def plot() -> None:
    figure, axes = plt.subplots(1, 2, figsize=(9, 4.2), layout="constrained")
    for axis, (title, name) in zip(
        axes, {"Suite": "adaptation", "Confirmation sets": "adaptation_confirmation"}.items()
    ):
        collection = collect(Sweep.open(RESULTS / f"{name}_labels.jsonl"), Options(selection=["iid"]))
        (outcomes,) = adapted.outcomes_by_row(collection).values()
        before = 100 * outcomes.accuracy((str(Protocol("all")), "MovedMeans"), outcomes.panels, False).mean
        axis.axhline(before, color="grey", linewidth=1, label="not adapted")
        for label, (adaptation, alone, colour, style) in LINES.items():
            counts = LABELS if alone else (0, *LABELS)
            gains = [
                outcomes.gain((str(Protocol("all", k, alone)), adaptation), "given_classes") for k in counts
            ]
            axis.plot(
                counts,
                [before + 100 * gain.mean for gain in gains],
                style,
                marker="o",
                color=colour,
                label=label,
            )
            if not alone:
                low, high = ([before + 100 * gain.interval[end] for gain in gains] for end in (0, 1))
                axis.fill_between(counts, low, high, color=colour, alpha=0.12, linewidth=0)
        axis.set(title=title, xlabel="labelled windows a class", ylabel="accuracy (%)", xticks=(0, *LABELS))
        axis.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(RESULTS.parent.parent / "docs/labels.png", dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    task = parser.add_mutually_exclusive_group(required=True)
    task.add_argument("file", nargs="?", type=Path, help="a sweep file that has `output_dir`")
    task.add_argument("--plot", action="store_true")
    parser.add_argument("--trained", nargs=2, metavar=("SWEEP", "COMMIT"), help="use these finished runs")
    parser.add_argument("--data_dir", help="where that sweep's data is now")
    flags = parser.parse_args()
    plot() if flags.plot else run(flags.file, flags.trained, flags.data_dir)
