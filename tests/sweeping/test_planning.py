import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from domainbed.__main__ import main
from domainbed.scripts.sweep import Job, make_args_list
from domainbed.sweeping.definition import Definition, Settings
from domainbed.sweeping.folder import SweepFolder
from tests.sweeping.helpers import ONE_DRAW, TOY_PLUGIN, runs, toy_flags

PACS = ["--datasets", "PACS", "--algorithms", "ERM", *ONE_DRAW, "--output_dir", "out"]
DUMMY = ["--command_launcher", "dummy", "--skip_confirmation"]


def planned(result):
    assert result.code == 0, result.err
    return [line.split(" ", 1) for line in result.out.splitlines() if "trial_seed=" in line]


def held_out(result):
    return [json.loads(rest.split("=")[1].removesuffix(" hparams_seed")) for _, rest in planned(result)]


def finish_as_upstream(data_dir, hparams):
    """Four done jobs as DomainBed leaves them."""
    for args in make_args_list(
        1, ["PACS"], ["ERM"], 0, 1, None, data_dir, "domain_generalization", 0.2, True, hparams
    ):
        folder = Path(Job(args, "out").output_dir)
        folder.mkdir(parents=True)
        (folder / "results.jsonl").write_text(json.dumps({"args": args, "step": 0}) + "\n")
        (folder / "done").write_text("done")


def test_a_dry_run_writes_nothing_and_neither_it_nor_status_needs_torch():
    script = f"""
import subprocess, sys
from domainbed.scripts.sweep import main
subprocess.Popen = None
flags = ["--data_dir", "data", "--output_dir", "out", *{ONE_DRAW}]
assert main(["launch", "--dry_run", *flags]) == main(["status", *flags]) == 0
assert "torch" not in sys.modules
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    # n domains give n(n+1)/2 sets: seven datasets have 3, four have 4, one has 5, three have 6 and one has 10.
    jobs = 34 * (7 * 6 + 4 * 10 + 15 + 3 * 21 + 55)
    assert result.stdout.startswith(f"{jobs} jobs: 0 done, 0 incomplete, {jobs} not launched.\n")
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--single_test_envs"], [[0], [1], [2], [3]]),
        (["--test_envs", 3, 1, 2], [[1, 2, 3]]),
        (["--test_env", "none"], [[]]),
        (["--single_source"], [[1, 2, 3], [0, 2, 3], [0, 1, 3], [0, 1, 2]]),
    ],
)
def test_held_out_sets(sweep, flags, expected):
    assert held_out(sweep("launch", *PACS, *flags, "--dry_run")) == expected


@pytest.mark.parametrize(
    ("flags", "same_folders"),
    [
        (["--device", "cpu", "--threads", 2, "--skip_model_save", "--workers", 3], True),
        (["--save_model_every_checkpoint"], True),
        (["--log", "tensorboard", "--data_on_device", "off"], True),
        (["--shared_init"], False),
        (["--init_from", "model.pkl"], False),
        (["--eval", "full", "--vald_alpha", 0.2, "--uda_holdout_fraction", 0, "--precision", "fp32"], True),
        (["--eval", "lean"], False),
        (["--fixed_hparams"], False),
        (["--checkpoint_freq", 7], False),
        (["--uda_holdout_fraction", 0.1], False),
        (["--preset", "domainbed2020"], False),
    ],
)
def test_only_flags_that_change_results_change_the_folders(sweep, flags, same_folders):
    before, after = (planned(sweep("launch", *PACS, *extra, "--dry_run")) for extra in ([], flags))
    assert (before == after) is same_folders


def test_commands_carry_the_new_flags_and_parse_as_train_flags(sweep):
    flags = ["--test_envs", "none", "--shared_init", "--threads", 2, "--data_dir", "it's $HOME", "--steps", 1]
    printed = sweep("launch", *PACS, "--datasets", "Debug28", *flags, *DUMMY).out
    words = shlex.split(printed.partition("Dummy launcher: ")[2])
    assert words[:3] == [sys.executable, "-m", "domainbed.scripts.train"] and main(["train", *words[3:]]) == 0
    args = runs()[0].manifest()["args"]
    assert [args[name] for name in ("test_envs", "shared_init", "threads", "data_dir")] == [
        [],
        True,
        2,
        "it's $HOME",
    ]


@pytest.mark.parametrize(
    ("data_dir", "hparams", "done"),
    [
        ("data/", '{"lr":0.01,"batch_size":8}', 4),
        ("./data", '{ "batch_size": 8, "lr": 1e-2 }', 4),
        ("{cwd}/data", '{"lr": 0.01, "batch_size": 8}', 4),
        ("other", '{"lr":0.01,"batch_size":8}', 0),
        ("data", '{"lr":0.02,"batch_size":8}', 0),
    ],
)
def test_finished_jobs_are_found_under_other_spellings(sweep, data_dir, hparams, done):
    finish_as_upstream("data", '{"lr":0.01,"batch_size":8}')
    flags = ["--data_dir", data_dir.format(cwd=Path.cwd()), "--hparams", hparams]
    assert sweep("status", *PACS, *flags).out.startswith(f"10 jobs: {done} done,")


def test_two_spellings_remembered_by_one_folder_are_one_set_of_jobs(sweep):
    sweep("launch", *PACS, "--data_dir", "data", "--single_test_envs", *DUMMY)
    again = sweep("launch", *PACS, "--data_dir", "./data/", *DUMMY)
    assert again.out.startswith("10 jobs: 0 done, 4 incomplete, 6 not launched.")
    assert len(runs()) == 10 and "mix" not in again.err
    assert sweep("status", "--output_dir", "out").out.startswith("10 jobs:")


def test_a_folder_remembers_every_launch_and_can_be_narrowed_or_moved(sweep):
    sweep("launch", *PACS, *DUMMY)
    sweep("launch", *PACS, "--algorithms", "IRM", "--single_test_envs", *DUMMY)
    shutil.move("out", "moved")
    assert sweep("status", "--output_dir", "moved").out.startswith("14 jobs:")
    assert sweep("status", "--output_dir", "moved", "--algorithms", "IRM").out.startswith("4 jobs:")


def test_other_settings_in_the_same_folder_are_refused_unless_asked_for(sweep):
    sweep("launch", *PACS, *DUMMY)
    refused = sweep("launch", *PACS, *DUMMY, "--steps", 5)
    assert refused.code == 2 and "--steps" in refused.err and len(runs()) == 10
    assert sweep("launch", *PACS, *DUMMY, "--steps", 5, "--allow_mixed").code == 0 and len(runs()) == 20
    assert len(planned(sweep("resume", "--output_dir", "out", "--dry_run"))) == 20


def test_a_launch_that_left_no_result_gives_way_to_other_settings(sweep):
    sweep("launch", *PACS, *DUMMY)
    for run in runs():
        run.record_failure("out of memory")
    assert sweep("launch", *PACS, *DUMMY, "--hparams", '{"batch_size": 4}').code == 0
    assert len(planned(sweep("resume", "--output_dir", "out", "--dry_run"))) == 10


def test_status_of_an_upstream_sweep_needs_no_flags(sweep):
    finish_as_upstream("data", None)
    (runs()[0].path / "done").unlink()
    assert sweep("status", "--output_dir", "out").out.startswith("4 jobs: 3 done, 0 running, 1 interrupted,")


def test_a_newer_or_damaged_memory_is_refused(sweep):
    Path("out").mkdir()
    for text, message in [('{"format_version": 2}', "newer domainbed"), ("{", "move it away")]:
        Path("out/sweep.json").write_text(text)
        result = sweep("status", "--output_dir", "out")
        assert result.code == 2 and message in result.err


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("n_trials", 10**12),
        ("n_hparams", "many"),
        ("datasets", "PACS"),
        ("directory", None),
        ("n_environments", {"PACS": 10**9}),
        ("run", {"task": "domain_generalization", "holdout_fraction": 0.2, "steps": -1}),
        ("run", {"task": "domain_generalization", "holdout_fraction": 0.2, "stpes": 1}),
        ("unheard_of", 1),
        ("workers", "4"),
        ("slurm", 3),
    ],
)
def test_a_wrong_value_in_the_memory_gets_one_line(sweep, key, value):
    folder = SweepFolder("out")
    with folder.locked():
        folder.remember([Definition.from_options({"datasets": ["PACS"]})], Settings())
    memory = json.loads(Path("out/sweep.json").read_text())
    (memory["settings"] if key in memory["settings"] else memory["definitions"][0])[key] = value
    Path("out/sweep.json").write_text(json.dumps(memory))
    result = sweep("status", "--output_dir", "out")
    assert result.code == 2 and "sweep.json is damaged" in result.err and result.err.count("\n") == 1


@pytest.mark.parametrize(
    "held_out", [{}, {"single_source": True}, {"single_test_envs": True}, {"test_envs": [1]}]
)
def test_jobs_are_counted_without_listing_them(held_out):
    options = {"datasets": ["PACS", "Debug28", "Two"], "algorithms": ["ERM", "IRM"], "n_hparams_from": 17}
    definition = Definition.from_options(options | held_out)
    definition.n_environments["Two"] = 2
    assert definition.n_jobs() == len(list(definition.jobs()))


def test_later_trials_are_the_jobs_that_a_longer_sweep_would_add(sweep):
    def jobs(*flags):
        return set(map(tuple, planned(sweep("launch", *toy_flags("ERM"), *flags, "--dry_run"))))

    later = jobs("--first_trial", 3, "--n_trials", 2)
    assert later == jobs("--n_trials", 5) - jobs("--n_trials", 3) != set()


def test_upstreams_pairs_keep_an_algorithm_that_wants_two_sources(sweep):
    result = sweep("launch", *toy_flags("CORAL", held_out=()), "--dry_run")
    assert len(planned(result)) == 6 and result.err.count("CORAL needs 2 source domains") == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--algorithms", "CORRAL"], "Did you mean CORAL?"),
        (["--datasets", "pacs"], "Did you mean PACS?"),
        (["--test_envs", 7], "--test_envs 7"),
        (["--test_envs", 0, 0], "--test_envs"),
        (["--test_envs", 0, 1, 2, 3], "--test_envs"),
        (["--test_envs", "A"], "--test_envs"),
        (["--test_envs", 0, "--single_source"], "--single_source"),
        (["--single_source", "--algorithms", "ERM", "CORAL"], "CORAL"),
        (["--test_envs", 0, 1, 2, "--algorithms", "CORAL"], "CORAL"),
        (["--hparams", "{lr: 1}"], "--hparams"),
        (["--hparams", '{"class_balanced": "false"}'], "class_balanced"),
        (["--preset", "domainbed202"], "domainbed2020"),
        (["--plugins", "missing.py"], "missing.py"),
        (["--n_trials", 0], "--n_trials"),
        (["--n_hparams", 10**9], "1,000,000"),
        (["--n_hparams", 10**4, "--n_trials", 11], "1,100,000 jobs"),
        (["--n_hparams", 10**400], "--n_hparams"),
        (["--workers", 10**9], "--workers"),
        (["--jobs_per_gpu", 10**9], "--jobs_per_gpu"),
        (["--hparams", "[" * 5000], "--hparams"),
        (["--n_hparams_from", 1], "--n_hparams_from"),
        (["--steps", 0], "--steps"),
        (["--holdout_fraction", 1], "--holdout_fraction"),
        (["--task", "domain_adaptation"], "--uda_holdout_fraction"),
        (["--workers", 0], "--workers"),
        (["--retries", -1], "--retries"),
        (["--job_timeout", "soon"], "--job_timeout"),
        (["--slurm", "gpu"], "KEY=VALUE"),
        (["--command_launcher", "multigpu"], "Did you mean multi_gpu?"),
        (["--command_launcher", "multi_gpu"], "found no GPU"),
        (["--device", "cuda"], "cuda"),
        (["--variants", "a"], "unknown variant"),
        (["--output_dir", "pause"], "is a file"),
        (["--data_dir", "nowhere"], "domainbed download"),
    ],
)
def test_bad_input_gets_one_line_and_nothing_is_written(sweep, monkeypatch, flags, message):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    result = sweep("launch", *PACS, "--skip_confirmation", *flags)
    assert result.code == 2 and message in result.err and result.err.count("\n") == 1
    assert not Path("out").exists()


@pytest.mark.parametrize("action", ["launch", "resume", "status", "delete_incomplete"])
def test_a_folder_that_holds_no_sweep_is_refused(sweep, action):
    result = sweep(action, "--output_dir", "out")
    assert result.code == 2 and "no sweep" in result.err


def test_a_plugins_dataset_of_a_built_in_name_is_planned_with_its_own_domains(sweep):
    Path("mine.py").write_text(TOY_PLUGIN.read_text().replace("class Toy(", "class PACS("))
    result = sweep("launch", *PACS, "--plugins", "mine.py", "--single_test_envs", "--dry_run")
    assert held_out(result) == [[0], [1], [2]]
