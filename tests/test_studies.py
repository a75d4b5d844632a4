"""The scripts in sweeps/, and that the manual's tables are what its commands print."""

import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys

import pytest
from matplotlib.figure import Figure

from domainbed.results import results_frame
from domainbed.results.records import read_study
from tests.support import REPOSITORY

STUDY = """
output_dir = "runs/tiny"
datasets = ["SimulatedWearable"]
algorithms = ["ERM"]
test_envs = [0]
n_hparams = 1
n_trials = 1
steps = 11
checkpoint_freq = 5
preset = "robust"
plugins = ["sweeps/rules.py"]
"""


def run_script(root, name, *arguments):
    command = [sys.executable, f"sweeps/{name}.py", *arguments]
    result = subprocess.run(command, cwd=root, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture
def root(tmp_path):
    """A copy of the scripts, with no results."""
    shutil.copytree(REPOSITORY / "sweeps", tmp_path / "sweeps", ignore=shutil.ignore_patterns("results"))
    (tmp_path / "sweeps/results").mkdir()
    return tmp_path


def test_a_summarised_run_is_skipped_on_another_machine(root):
    (root / "tiny.toml").write_text(STUDY)
    run_script(root, "study", "tiny.toml")
    summary = json.loads((root / "sweeps/results/tiny.jsonl").read_text())
    assert summary["curves"]["step"] == [0, 5, 10] and summary["hparams"]["augment_rotation"] > 0
    assert len(summary["curves"]["hardest_mix_score"]) == 3
    folder, file = (results_frame(root / path) for path in ("runs/tiny", "sweeps/results/tiny.jsonl"))
    assert list(file.test_acc) == pytest.approx(list(folder.test_acc), abs=1e-5) != []

    shutil.rmtree(root / "runs")
    assert run_script(root, "study", "tiny.toml").startswith("1 job: 1 done")
    assert json.loads((root / "sweeps/results/tiny.jsonl").read_text()) == summary


@pytest.mark.slow
def test_a_halved_study_keeps_its_stopped_draws_until_they_are_carried_on(root):
    def stopped():
        return sorted("stopped" in summary for summary in read_study(root / "sweeps/results/tiny.jsonl"))

    two_draws = STUDY.replace("n_hparams = 1", "n_hparams = 2")
    (root / "tiny.toml").write_text(two_draws + 'halving = "iid"')
    run_script(root, "study", "tiny.toml")
    assert stopped() == [False, True]

    shutil.rmtree(root / "runs")
    (root / "tiny.toml").write_text(two_draws)
    run_script(root, "study", "tiny.toml")
    assert stopped() == [False, False]


def test_a_flag_that_would_change_the_runs_is_refused(root):
    with pytest.raises(AssertionError, match="unrecognized arguments: --steps"):
        run_script(root, "study", "sweeps/suite.toml", "--steps", "5")


def test_the_manuals_tables_are_what_its_commands_print():
    page = (REPOSITORY / "docs/results.md").read_text()
    found = re.findall(
        r"^domainbed collect_results ((?:.*\\\n)*.*)\n```\n\n((?:\|.*\n)+)", page, re.MULTILINE
    )
    assert len(found) == page.count("domainbed collect_results") > 0
    commands = [shlex.split(flags.replace("\\\n", "")) for flags, _ in found]
    # In a process of its own, since the plugin's rules stay registered.
    code = (
        f"from domainbed.scripts.collect_results import main\nfor flags in {commands}: assert not main(flags)"
    )
    printed = subprocess.run(
        [sys.executable, "-c", code], cwd=REPOSITORY, capture_output=True, text=True, check=True
    )
    for (_, table), output in zip(found, printed.stdout.split("Total records")[1:], strict=True):
        assert table in output


def test_the_manuals_figures_for_adapters_are_those_of_the_runs():
    runs = results_frame(REPOSITORY / "sweeps/results/pacs_adapters.jsonl", selection="iid", test_split="all")
    means = (100 * runs.groupby("variant").test_acc.mean()).round(1).to_dict()
    assert means == {"adapters": 93.2, "frozen": 91.8, "random_head": 85.4}


def test_the_manuals_table_of_fit_is_what_its_benchmark_prints():
    printed = subprocess.check_output([sys.executable, "benchmarks/first_try.py"], cwd=REPOSITORY, text=True)
    assert printed.count("\n") == 11 and printed in (REPOSITORY / "docs/results.md").read_text()


@pytest.mark.parametrize(
    ("study", "means"),
    [
        ("lu_ablation", [83.5, 84.4, 83.2, 82.4]),
        ("lu_modes", [83.0, 83.0, 85.6, 81.1]),
        ("lu_alpha", [83.9, 83.0, 80.6, 80.8, 82.8]),
    ],
)
def test_the_papers_figures_draw_the_tables_means(study, means):
    draw = runpy.run_path(REPOSITORY / "sweeps/plot_papers.py")[study]
    draw(figure := Figure(), REPOSITORY / "sweeps/results/lu_sensors.jsonl")
    drawn = [line.get_ydata()[0] for line in figure.axes[0].lines if line.get_marker() == "o"]
    assert drawn == pytest.approx(means, abs=0.06)
