"""How flags, a sweep file and what the folder remembers combine. No job runs here."""

import json
from pathlib import Path

import pytest

from domainbed import TrainConfig, command_launchers
from domainbed.runs.launches import variants
from domainbed.sweeping.sweep_file import read_sweep_file
from tests.sweeping.helpers import ONE_DRAW, runs

OUT = ["--output_dir", "out"]
PACS = [
    "--datasets",
    "PACS",
    "--algorithms",
    "ERM",
    *ONE_DRAW,
    "--data_dir",
    "data",
    "--single_test_envs",
    *OUT,
]
MINE = ["--command_launcher", "mine", "--skip_data_check", "--skip_confirmation"]


@pytest.fixture(autouse=True)
def queue(monkeypatch):
    commands = []
    monkeypatch.setitem(command_launchers.REGISTRY, "mine", commands.extend)
    monkeypatch.setattr("domainbed.sweeping.checks.check_configs", lambda *_: None)
    return commands


def test_job_flags_amend_the_remembered_sweep(sweep, queue):
    sweep("launch", *PACS, *MINE, "--steps", 5, "--hparams", '{"lr":0.1}')
    for run in runs():
        run.record_failure("boom")
    assert "Would launch 8 jobs" in sweep("resume", *OUT, "--n_trials", 2, "--dry_run").out
    status = sweep("status", *OUT, "--test_envs", 0).out
    assert status.startswith("1 job: ") and "1 job failed: boom" in status
    assert "Would delete 1 job." in sweep("delete_incomplete", *OUT, "--test_envs", 0, "--dry_run").out
    assert "no jobs of IRM" in sweep("status", *OUT, "--algorithms", "ERM", "IRM").err
    sweep("resume", *OUT, "--n_trials", 2, "--skip_confirmation")
    assert set(queue[:4]) < set(queue[4:]) and sweep("status", *OUT).out.startswith("8 jobs:")


def test_a_command_that_stands_alone_takes_nothing_from_the_remembered_sweep(sweep):
    sweep("launch", *PACS, *MINE, "--steps", 5)
    upstreams = [*OUT, "--data_dir", "data", "--command_launcher", "local", "--datasets", "PACS", *ONE_DRAW]
    result = sweep("delete_incomplete", *upstreams, "--skip_confirmation")
    assert result.out == "340 jobs: 0 done, 0 incomplete, 340 not launched.\nNothing to delete.\n"
    assert sweep("resume", *PACS, "--dry_run").out.startswith("4 jobs: 0 done, 0 incomplete, 4 not launched.")


def test_launch_adds_an_algorithm_or_a_dataset_with_the_remembered_settings(sweep, queue):
    sweep("launch", *PACS, *MINE, "--steps", 5)
    assert "`sweep launch` adds them" in sweep("resume", *OUT, "--algorithms", "CORAL").err
    added = sweep("launch", *OUT, "--algorithms", "CORAL", "--skip_confirmation")
    assert added.code == 0 and "Adding CORAL" in added.err
    assert sweep("launch", *PACS, *MINE, "--steps", 5, "--algorithms", "CORAL").out.startswith(
        "4 jobs: 0 done, 4 incomplete"  # the same jobs as the whole command would make
    )
    sweep("launch", *OUT, "--datasets", "VLCS", "--skip_confirmation")
    assert len(queue) == 16 and all("--steps 5" in command for command in queue)
    assert sweep("status", *OUT).out.startswith("16 jobs:")
    assert sweep("launch", *OUT, "--algorithms", "ERM", "--dry_run").out.startswith(
        "8 jobs: 0 done, 8 incomplete"
    )


@pytest.mark.parametrize(
    ("flags", "jobs"),
    [
        (["--data_dir", "data", "--command_launcher", "local", "--algorithms", "CORAL"], 215 * 60),
        (["--datasets", "PACS", "--algorithms", "CORAL", "--data_dir", "data"], 10 * 60),
        (["--datasets", "SimulatedWearable", "--algorithms", "CORAL"], 4),
        (["--datasets", "PACS", "--algorithms", "CORAL"], 4),
        (["--datasets", "PACS", "VLCS", "--algorithms", "CORAL"], 8),
        (["--data_dir", "data", "--algorithms", "CORAL"], 4),
        (["--command_launcher", "local", "--algorithms", "CORAL"], 4),
    ],
)
def test_only_a_launch_that_stands_alone_takes_domainbeds_defaults(sweep, flags, jobs):
    sweep("launch", *PACS, *MINE)
    assert sweep("launch", *OUT, *flags, "--dry_run").out.startswith(f"{jobs} jobs: 0 done, 0 incomplete")


def test_jobs_keep_their_folders_when_their_flag_becomes_the_default(sweep, monkeypatch):
    sweep("launch", *PACS, *MINE, "--eval", "lean")
    monkeypatch.setitem(TrainConfig.__init__.__kwdefaults__, "eval", "lean")
    assert sweep("resume", *OUT, "--dry_run").out.startswith("4 jobs: 0 done, 4 incomplete")


def test_relaunching_one_variant_keeps_the_order_of_all(sweep):
    Path("v.toml").write_text('[[variant]]\nname = "z"\n[[variant]]\nname = "a"\nsteps = 5\n')
    sweep("launch", "v.toml", *PACS, *MINE)
    sweep("resume", *OUT, "--variants", "z", "--skip_confirmation")
    assert variants(Path("out")) == ["z", "a"]


def test_a_crashed_launcher_says_how_to_send_the_jobs(sweep, monkeypatch, queue):
    with monkeypatch.context() as patch:
        patch.setitem(command_launchers.REGISTRY, "mine", lambda commands: 1 / 0)
        result = sweep("launch", *PACS, *MINE)
    assert result.code == 1 and result.err.count("\n") == 1
    for part in (__file__, "ZeroDivisionError", "may not be queued", "sweep resume --output_dir out"):
        assert part in result.err
    assert sweep("resume", *OUT, "--skip_confirmation").code == 0 and len(queue) == 4


def test_inherited_settings_are_shown_and_a_timeout_can_be_lifted(sweep):
    assert "last launch" not in sweep("launch", *PACS, *MINE, "--job_timeout", "2m").err
    shown = "As in the last launch: --command_launcher mine --job_timeout 120s --skip_data_check\n"
    assert shown in sweep("resume", *OUT, "--dry_run").err
    assert "job_timeout" not in sweep("resume", *OUT, "--job_timeout", "none", "--skip_confirmation").err
    assert json.loads(Path("out/sweep.json").read_text())["settings"]["job_timeout"] is None


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--slurm", "time=5"], "--command_launcher slurm"),
        (["--jobs_per_task", 2], "--command_launcher slurm"),
        (["--detach", "--command_launcher", "mine"], "--command_launcher slurm"),
        (["--ray_address", "auto"], "--command_launcher ray"),
        (["--algorithms", "ERM", "v.toml"], "v.toml"),
        (["--slurm", "time=5", "v.toml"], "v.toml"),
    ],
)
def test_misplaced_flags_are_refused(sweep, flags, message):
    result = sweep("launch", *PACS, "--dry_run", *flags)
    assert result.code == 2 and message in result.err


def test_slurm_settings_are_accepted_from_a_file_and_for_slurm(sweep):
    Path("v.toml").write_text("[slurm]\ntime = 5\n")
    assert sweep("launch", "v.toml", *PACS, "--dry_run").code == 0
    assert sweep("launch", *PACS, "--dry_run", "--command_launcher", "slurm", "--detach").code == 0


def test_a_folder_or_a_plural_in_place_of_a_sweep_file_gets_a_hint(sweep):
    Path("out").mkdir()
    Path("v.toml").write_text('[[variants]]\nname = "a"\n')
    for word, hint in [("out", "--output_dir out"), ("v.toml", "[[variant]]")]:
        result = sweep("status", word)
        assert result.code == 2 and hint in result.err


def test_a_sweep_file_expands_the_home_folder(monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    Path("v.toml").write_text(
        'output_dir = "~/o"\nplugins = ["~/p.py"]\n[[variant]]\nname = "a"\ndata_dir = "~/d"\n'
    )
    file = read_sweep_file("v.toml")
    assert file.options == {"output_dir": "/home/me/o", "plugins": ["/home/me/p.py"]}
    assert file.variants == {"a": {"data_dir": "/home/me/d"}}
