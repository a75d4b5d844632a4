"""The scripts in sweeps/, and that the manual's tables are what they print."""

import json
import re
import shutil
import subprocess
import sys

import pytest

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
save_model_every_checkpoint = true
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
    run_script(root, "selection_leads", "runs/tiny")
    summary = json.loads((root / "sweeps/results/tiny.jsonl").read_text())
    assert summary["curves"]["step"] == [0, 5, 10] and summary["hparams"]["augment_rotation"] > 0
    assert "| `out_rotated` | 1 |" in run_script(root, "tabulate", "selection", "tiny")

    shutil.rmtree(root / "runs")
    assert run_script(root, "study", "tiny.toml").startswith("1 jobs: 1 done")
    assert json.loads((root / "sweeps/results/tiny.jsonl").read_text()) == summary
    with pytest.raises(AssertionError, match="runs restored from summaries have none"):
        run_script(root, "selection_leads", "runs/tiny")


def test_a_flag_that_would_change_the_runs_is_refused(root):
    with pytest.raises(AssertionError, match="unrecognized arguments: --steps"):
        run_script(root, "study", "sweeps/dsads_final.toml", "--steps", "5")


def test_tables_by_hand(root):
    def summary(algorithm, trial, target):
        """`iid` picks the first checkpoint and `mixup` the second; the third is the best."""
        curves = {"step": [0, 1, 2], "env1_out_acc": [0.9, 0.8, 0.7], "mixup_val_acc": [0.1, 0.9, 0.9]}
        args = {"dataset": "DSADS", "algorithm": algorithm, "test_envs": [0], "trial_seed": trial}
        curves |= {"env0_all_acc": target, "env0_out_acc": [0, 0, 1]}
        return json.dumps({"folder": "default/x", "args": args, "hparams": {}, "curves": curves}) + "\n"

    (root / "sweeps/results/hand.jsonl").write_text(
        summary("CORAL", 0, [0.5, 0.6, 0.9])
        + summary("CORAL", 1, [0.6, 0.6, 0.9])
        + summary("ParetoCORAL", 0, [0.1, 0.52, 0.9])
        + summary("ParetoCORAL", 1, [0.1, 0.64, 0.9])
    )
    # The differences are 2 and 4: their standard error is 1, and t with one degree of freedom is 12.7.
    # Under the same rule they are -8 and 4, with a standard error of 6.
    row = "| ParetoCORAL | 2 | 58.0 | 10.0 ± 0.0 | 58.0 ± 76.2 | +3.0 ± 12.7 | -2.0 ± 76.2 | 90.0 |"
    assert row in run_script(root, "tabulate", "targets", "hand")
    assert "| `mixup` | 4 | 31.0 ± 38.1 | +26.5 ± 6.4 | 31.0 ± 38.1 |" in run_script(
        root, "tabulate", "selection", "hand"
    )


def test_a_chosen_variant_is_still_compared_with_the_default():
    arguments = ("targets", "dsads_final")
    rows = run_script(REPOSITORY, "tabulate", *arguments).splitlines()
    chosen = run_script(REPOSITORY, "tabulate", *arguments, "--variants", "robust").splitlines()
    assert chosen[2:] == [row for row in rows if row.startswith("| ERM, robust |")] != []
    with pytest.raises(AssertionError, match="no runs of the variant robst; there are default, "):
        run_script(REPOSITORY, "tabulate", *arguments, "--variants", "robst")


def test_a_baseline_on_another_dataset_is_refused():
    with pytest.raises(AssertionError, match="the baseline is on USCHAD, and the study on DSADS"):
        run_script(REPOSITORY, "tabulate", "variants", "development_robust", "--baseline", "uschad_final")


def test_the_manuals_tables_are_the_summaries():
    page = (REPOSITORY / "docs/results.md").read_text()
    tables = re.findall(r"^python sweeps/tabulate.py (.+)\n```\n\n((?:\|.*\n)+)", page, re.MULTILINE)
    assert len(tables) == page.count("python sweeps/tabulate.py") > 0
    for arguments, table in tables:
        assert run_script(REPOSITORY, "tabulate", *arguments.split()) == table
