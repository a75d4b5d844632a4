import itertools
import json
import shlex
from pathlib import Path

import pytest
import torch

from domainbed import command_launchers
from domainbed.runs.folder import RunFolder
from domainbed.scripts import train as train_script
from tests.support import comparable
from tests.sweeping.helpers import runs, states, toy_flags


def by_seed(output_dir="out"):
    return {run.manifest()["args"]["hparams_seed"]: run for run in runs(output_dir)}


def outcome(run):
    models = {path.name: torch.load(path)["model_dict"] for path in run.path.glob("model*.pkl")}
    weights = {(name, key): value.tolist() for name in models for key, value in models[name].items()}
    return comparable(run.records()), weights, run.selected()


def test_survivors_and_carried_on_draws_are_the_runs_of_a_full_search(sweep):
    def flags(output_dir):
        toy = toy_flags("ERM", output_dir=output_dir, held_out=("--test_envs", "0"))
        hparams = json.dumps({"weight_average": "ema", "lr_cosine": True})
        search = json.dumps({"lr": [0.0, 0.001, 0.02, 0.2]})
        return [*toy, "--steps", "21", "--checkpoint_freq", "2", "--hparams", hparams, "--search", search]

    assert sweep("launch", *flags("full")).code == 0
    assert sweep("launch", *flags("out"), "--halving").code == 0
    full, halved = by_seed("full"), by_seed()

    def best(seed, step):
        return max(each["hardest_mix_score"] for each in full[seed].records() if each["step"] <= step), seed

    two = sorted(full, key=lambda seed: best(seed, 2))[2:]
    winner = max(two, key=lambda seed: best(seed, 6))
    last_steps = {seed: run.records()[-1]["step"] for seed, run in halved.items()}
    assert last_steps == dict.fromkeys(full, 2) | dict.fromkeys(two, 6) | {winner: 20}
    assert outcome(halved[winner]) == outcome(full[winner])

    assert "Nothing to launch" in sweep("resume", "--output_dir", "out").out
    assert "Nothing to launch" in sweep("launch", *flags("out"), "--halving").out
    assert "Nothing to delete" in sweep("delete_incomplete", "--output_dir", "out").out
    assert "3 stopped" in sweep("status", "--output_dir", "out").out
    assert states() == ["done", "stopped", "stopped", "stopped"]
    assert "Nothing to launch" in sweep("launch", "--output_dir", "out").out

    assert sweep("launch", "--output_dir", "out", "--halving", "off", "--skip_confirmation").code == 0
    assert states() == ["done"] * 4
    assert all(outcome(halved[seed]) == outcome(full[seed]) for seed in full)


def test_an_algorithm_that_is_added_to_a_halved_sweep_is_halved_too(sweep):
    flags = [*toy_flags("ERM", held_out=("--test_envs", "0")), "--steps", "11", "--checkpoint_freq", "2"]
    assert sweep("launch", *flags, "--search", '{"lr": [0.001, 0.02]}', "--halving").code == 0
    assert sweep("launch", "--output_dir", "out", "--algorithms", "CORAL", "--skip_confirmation").code == 0
    assert states() == ["done", "done", "stopped", "stopped"]


def test_a_users_queue_is_given_one_round_at_a_time(sweep, monkeypatch):
    queue = []
    monkeypatch.setitem(command_launchers.REGISTRY, "queue", queue.extend)
    flags = ["--datasets", "Debug28", "--algorithms", "ERM", "--test_envs", "0", "--n_trials", "1"]
    flags += ["--n_hparams", "2", "--steps", "3", "--checkpoint_freq", "1", "--selection_scores", "off"]
    flags += ["--hparams", '{"batch_size": 2}', "--output_dir", "out", "--skip_confirmation"]
    flags += ["--command_launcher", "queue", "--halving", "--data_dir", "."]
    assert sweep("launch", *flags).code == sweep("launch", *flags).code == 0
    for queued, after in ((2, ["paused", "paused"]), (1, ["done", "stopped"])):
        assert len(queue) == queued
        while queue:
            assert train_script.main(shlex.split(queue.pop())[3:]) == 0
        assert states() == after
        assert sweep("resume", "--output_dir", "out", "--skip_confirmation").code == 0
    assert not queue


@pytest.fixture
def scripted(sweep, monkeypatch):
    """scripted(score, FLAGS) halves runs of 101 steps that train nothing. Returns its code and their last steps.

    `score(seed, test_envs, step)` is the sources' accuracy, or "fail" or "diverge". Targets prefer low seeds.
    """

    def pretend(command, score):
        words = shlex.split(command)
        given = {word[2:]: value for word, value in itertools.pairwise(words) if word.startswith("--")}
        held_out = command.partition("--test_envs ")[2].partition(" --")[0]
        seed, envs = int(given["hparams_seed"]), [int(env) for env in held_out.split()]
        args = {
            "dataset": "PACS",
            "algorithm": "ERM",
            "test_envs": envs,
            "trial_seed": 0,
            "hparams_seed": seed,
        }
        run, lines = RunFolder(given["output_dir"]), ""
        for name in ("queued", "error.json"):
            (run.path / name).unlink(missing_ok=True)
        run.write_versioned("run.json", {"args": args, "steps": 101})
        marks = ["paused" if "pause_at" in given else "done"]
        for step in range(0, int(given.get("pause_at", 100)) + 1, 10):
            if (value := score(seed, envs, step)) == "fail":
                return run.record_failure("out of memory")
            if value == "diverge":
                marks = ["diverged", "done"]
                break
            accuracies = {f"env{env}_out_acc": 1 - seed if env in envs else value for env in range(4)}
            lines += json.dumps({"args": args, "step": step, **accuracies}) + "\n"
            (run.path / "results.jsonl").write_text(lines)
        for name in marks:
            (run.path / name).touch()

    def launch(score, *flags):
        monkeypatch.setitem(
            command_launchers.REGISTRY,
            "scripted",
            lambda commands: [pretend(each, score) for each in commands],
        )
        shared = (
            "--datasets PACS --algorithms ERM --n_trials 1 --data_dir . --output_dir out --skip_data_check"
        )
        ended = sweep(
            "launch",
            *shared.split(),
            "--skip_confirmation",
            "--command_launcher",
            "scripted",
            "--halving",
            *flags,
        )
        last = (run.records()[-1] for run in runs() if run.records())
        return ended.code, {
            (*each["args"]["test_envs"], each["args"]["hparams_seed"]): each["step"] for each in last
        }

    return launch


def test_twenty_draws_become_six_and_then_three_by_their_best_source_score(scripted):
    def score(seed, envs, step):
        return {10: seed / 100, 20: 0.5 if seed in (2, 14, 15) else 0}.get(step, 0)

    code, steps = scripted(score, "--test_envs", "0")
    expected = (
        dict.fromkeys(range(14), 10) | dict.fromkeys((16, 17, 18), 30) | dict.fromkeys((14, 15, 19), 100)
    )
    assert (code, steps) == (0, {(0, seed): step for seed, step in expected.items()})
    assert states() == ["done"] * 3 + ["stopped"] * 17


def test_a_draw_that_fails_or_diverges_holds_nobody_up_and_a_mended_one_still_competes(scripted):
    def score(seed, envs, step):
        return {1: "diverge", 2: "fail"}.get(seed, 0.1) if step else 0

    flags = ("--test_envs", "0", "--n_hparams", "3")
    assert scripted(score, *flags) == (1, {(0, 0): 100, (0, 1): 0, (0, 2): 0})
    assert scripted(lambda *_: 0.9, *flags) == (0, {(0, 0): 100, (0, 1): 0, (0, 2): 100})


def test_pairs_are_trained_for_the_survivors_of_either_target(scripted):
    code, steps = scripted(lambda seed, envs, step: float(seed == envs[0] // 2), "--n_hparams", "3")
    singles = {(env, env // 2) for env in range(4)}
    pairs = {(a, b, env // 2) for b in range(4) for a in range(b) for env in (a, b)}
    assert (code, {key for key, step in steps.items() if step == 100}) == (0, singles | pairs)
    assert set(states()) == {"done", "stopped"}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("oracle", "sources alone"),
        ("idd", "iid"),
        ("--holdout_fraction 0", "validation data"),
        ("mixup --selection_scores off", "--selection_scores"),
    ],
)
def test_what_cannot_be_scored_on_the_sources_is_refused(sweep, flags, cause):
    refused = sweep("launch", "--datasets", "PACS", "--output_dir", "out", "--halving", *flags.split())
    assert (refused.code, cause in refused.err, Path("out").exists()) == (2, True, False)


@pytest.mark.parametrize(("line", "flags"), [("true", ["--halving", "off"]), ("false", [])])
def test_halving_can_be_turned_off(sweep, line, flags):
    Path("file.toml").write_text(
        f"halving = {line}\ndatasets = ['PACS']\nholdout_fraction = 0\noutput_dir = 'out'"
    )
    assert sweep("launch", "file.toml", "--dry_run", *flags).code == 0
    assert sweep("launch", "file.toml", "--dry_run").code == (2 if flags else 0)


def test_a_search_with_no_checkpoint_to_stop_at_is_refused(sweep):
    flags = ["--datasets", "SimulatedWearable", "--algorithms", "ERM", "--data_dir", ".", "--steps", "20"]
    refused = sweep("launch", *flags, "--output_dir", "out", "--halving", "--skip_confirmation")
    assert (refused.code, "--checkpoint_freq" in refused.err, Path("out").exists()) == (2, True, False)
