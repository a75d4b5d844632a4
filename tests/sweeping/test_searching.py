import json
from pathlib import Path

import pytest

from domainbed import TrainConfig
from domainbed.results.collection import Options, collect
from domainbed.results.sweep import Sweep
from domainbed.sweeping.definition import Definition
from domainbed.sweeping.sweep_file import overlaid
from domainbed.training.resolving import resolve_config
from tests.sweeping.helpers import runs, toy_flags


def drawn(n_hparams, **options):
    """The hyperparameters of each job of one cell."""
    cell = {"datasets": ["DSADS"], "algorithms": ["CORAL"], "test_envs": [0], "n_trials": 1}
    jobs = Definition.from_options(cell | {"n_hparams": n_hparams, **options}).jobs()
    return [resolve_config(TrainConfig(**job)).hparams for job in jobs]


def test_a_grid_runs_every_draw_at_every_point():
    expected = [
        draw | {"lr": lr, "optimizer": optimizer}
        for draw in drawn(3)
        for lr in (0.1, 0.2, 0.3)
        for optimizer in ("sgd", "adam")
    ]
    search = {"optimizer": ["sgd", "adam"], "lr": [0.1, 0.2, 0.3]}
    assert drawn(3, search=search) == expected
    assert drawn(3, search=search, n_hparams_from=2) == expected[12:]


def test_a_range_changes_only_its_own_draws():
    search = {
        "lr": {"log_uniform": [1, 10_000]},
        "batch_size": {"uniform": [100, 102]},
        "optimizer": {"choice": ["sgd", "adamw"]},
    }
    plain, searched = drawn(40), drawn(40, search=search)
    assert searched[0] == plain[0]
    assert [each | dict.fromkeys(search) for each in searched] == [
        each | dict.fromkeys(search) for each in plain
    ]
    assert {len(str(int(each["lr"]))) for each in searched[1:]} == {1, 2, 3, 4}
    assert {repr(each["batch_size"]) for each in searched[1:]} == {"100", "101", "102"}
    assert {each["optimizer"] for each in searched[1:]} == {"sgd", "adamw"}


def test_a_search_beats_the_preset_and_a_searched_network_brings_its_hyperparameters():
    assert [each["lr"] for each in drawn(1, preset="wearable", search={"lr": [1, 2]})] == [1, 2]
    chosen = drawn(2, search={"network": {"choice": ["PooledCNN"]}})[1]
    assert chosen == drawn(2, hparams={"network": "PooledCNN"})[1]


def test_an_overlay_fixes_what_was_searched_and_searches_what_was_fixed():
    base = {"hparams": '{"a": 1, "b": 2}', "search": '{"c": [1, 2], "d": [3, 4]}'}
    merged = overlaid(base, {"hparams": '{"c": 5}', "search": '{"a": [6, 7]}'})
    assert json.loads(merged["hparams"]) == {"b": 2, "c": 5}
    assert json.loads(merged["search"]) == {"a": [6, 7], "d": [3, 4]}


def test_a_grid_point_is_the_run_of_that_value_and_the_points_share_a_row(sweep):
    Path("grid.toml").write_text("[search]\nlr = [0.0, 0.05]\n")
    held_out = ("--test_envs", "0")
    assert sweep("launch", "grid.toml", *toy_flags("ERM", held_out=held_out)).code == 0
    fixed = toy_flags("ERM", output_dir="fixed", held_out=held_out)
    assert sweep("launch", *fixed, "--hparams", '{"lr": 0.05}').code == 0
    by_rate = {run.records()[-1]["hparams"]["lr"]: run.records()[-1] for run in runs()}
    assert by_rate[0.05]["loss"] == runs("fixed")[0].records()[-1]["loss"] != by_rate[0.0]["loss"]

    collection = collect(Sweep.open("out"), Options(selection=["iid"]))
    [(method, panel, row, env)] = (cell for cell in collection.cells() if cell[3] == 0)
    assert collection.choices(method, panel.target(env), row)[0].hparams["lr"] == 0.05
    assert sweep("resume", "--output_dir", "out").out.startswith("2 jobs: 2 done")
    pinned = sweep("status", "--output_dir", "out", "--hparams", '{"lr": 1}')
    assert pinned.out.startswith("1 job: 0 done")


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ("lr = 0.1", "list of values"),
        ("lr = []", "list of values"),
        ("lr = [0.1, 0.1]", "twice"),
        ("lr = { normal = [0, 1] }", "log_uniform"),
        ("lr = { log_uniform = [-4, -2] }", "lowest and the highest"),
        ("lr = { uniform = [2, 1] }", "lowest and the highest"),
        ("weight_decay = [0.1, 0.2, -1]", "weight_decay must be at least 0"),
        ("adam_beta1 = { uniform = [0, 2] }", "below 1"),
        ("mlp_widht = [8, 16]", "mlp_width"),
        ("network = { choice = ['PooledCNN', 'Absent'] }", "Absent"),
        ("steps = [5, 6]", "not a hyperparameter"),
        ("lr = [1, 2]\n[hparams]\nlr = 3", "both searched and fixed"),
        ("\n".join(f"key{n} = {list(range(10))}" for n in range(7)), "limit"),
    ],
)
def test_a_bad_search_is_refused_before_any_job(sweep, lines, cause):
    Path("bad.toml").write_text(f"[search]\n{lines}\n")
    refused = sweep(
        "launch", "bad.toml", "--datasets", "SimulatedWearable", "--algorithms", "ERM", "--output_dir", "out"
    )
    assert (refused.code, cause in refused.err, Path("out").exists()) == (2, True, False)


def test_a_grid_that_one_algorithm_cannot_use_is_pointed_out(sweep):
    flags = ["--datasets", "SimulatedWearable", "--algorithms", "ERM", "CORAL", "--output_dir", "out"]
    planned = sweep("launch", *flags, "--search", '{"mmd_gamma": [0.1, 1], "lr": [0.1, 1]}', "--dry_run")
    assert planned.code == 0 and "ERM has no mmd_gamma" in planned.err and "CORAL" not in planned.err
