import json
import os
import re
import shlex
import shutil

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch

import domainbed
from domainbed import catalog
from domainbed.datasets.store import Store
from domainbed.model_files import read_model_file
from domainbed.system import outputs
from domainbed.system.seeds import seed_hash
from domainbed.training.evaluation import evaluation_order
from tests.support import run_command


def same_weights(model, model_file):
    ours, theirs = model.algorithm.state_dict(), read_model_file(model_file)["model_dict"]
    return ours.keys() == theirs.keys() and all(torch.equal(ours[key].cpu(), theirs[key]) for key in ours)


@pytest.mark.parametrize("algorithm", catalog.ALGORITHMS)
def test_an_exported_model_reproduces_its_recorded_accuracy(wearable, cli, tmp_path, algorithm):
    settings = wearable.settings | {
        "steps": 3,
        "checkpoint_freq": 1,
        "selection_scores": "off",
        "split_by": "example",
    }
    run = domainbed.train(
        **settings, algorithm=algorithm, test_envs=[1], trial_seed=2, output_dir=tmp_path / "run"
    )
    cli("export", "--input_dir", run.path, "--output", tmp_path / "model")
    model, chosen = domainbed.load(tmp_path / "model", device="cpu"), run.selected()["iid"]
    recorded = run.records()[chosen["step"]]["env1_in_acc"]
    assert model.description["test_accuracy"] == recorded == model.test_accuracy()

    # And cell for cell, from the stored windows and DomainBed's rule for the split.
    store = Store.open(wearable.root / "W")
    split = np.random.RandomState(seed_hash(2, 1)).permutation(store.sizes[1])[int(store.sizes[1] * 0.2) :]
    order = evaluation_order(split, 2, 1, "in")
    predicted = model.probabilities(store.inputs(1)[order].transpose(0, 2, 1)).argmax(1)
    cells, counts = np.unique(np.c_[store.labels(1)[order], predicted], axis=0, return_counts=True)
    assert np.c_[cells, counts].tolist() == chosen["confusion"]["1"]["in"]


def test_the_default_is_mixup_adversarial_and_oracle_takes_the_last_step(wearable, cli, tmp_path):
    model = domainbed.load(wearable.model, device="cpu")
    best = max(wearable.run.records(), key=lambda record: record["hardest_mix_score"])
    assert (model.description["selection"], model.description["step"]) == ("mixup_adversarial", best["step"])
    assert same_weights(model, wearable.run.path / "model_best_mixup_adversarial.pkl")
    assert model.test_accuracy() == best["env0_in_acc"]
    assert model.channel_names == ["acc_x", "acc_y", "acc_z"] and model.input_shape == (3, 1, 32)

    printed = cli(
        "export",
        "--input_dir",
        wearable.run.path,
        "--selection",
        "oracle",
        "--verify",
        "--output",
        tmp_path / "m",
    )
    assert f"Measured again: {wearable.run.records()[-1]['env0_in_acc']:.2%}" in printed
    assert same_weights(domainbed.load(tmp_path / "m", device="cpu"), wearable.run.path / "model.pkl")


@pytest.mark.parametrize(
    ("lacking", "method"),
    [({"hardest_mix_score"}, "extrapolated"), ({"hardest_mix_score", "extrapolated_val_acc"}, "iid")],
)
def test_an_older_run_gets_the_default_of_its_time(wearable, cli, tmp_path, lacking, method):
    run = shutil.copytree(wearable.run.path, tmp_path / "run")
    records = [{k: v for k, v in each.items() if k not in lacking} for each in wearable.run.records()]
    (run / "results.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    cli("export", "--input_dir", run, "--output", tmp_path / "m")
    assert same_weights(model := domainbed.load(tmp_path / "m"), run / f"model_best_{method}.pkl")
    assert model.description["selection"] == method


@pytest.mark.parametrize("state", ["stale", "unfinished"])
def test_a_stale_or_unfinished_run_is_exported_only_when_asked(wearable, cli, tmp_path, state):
    prepare = ["prepare", wearable.root / "old.csv", "--name", "W", "--data_dir", tmp_path, "--overwrite"]
    prepare += ["--domain", "subject", "--label", "activity", "--window", 32, "--groups"]
    cli(*prepare, 2)
    run = domainbed.train(
        **wearable.settings | {"data_dir": tmp_path, "steps": 2}, output_dir=tmp_path / "run"
    )
    if state == "stale":
        cli(*prepare, 2, "--stride", 16)
    else:
        (run.path / "done").unlink()
    export = ["export", "--input_dir", run.path, "--output", tmp_path / "m"]
    assert state in cli(*export, status=2) and not (tmp_path / "m").exists()
    cli(*export, "--include", state)


def test_the_retraining_command_makes_the_same_model(wearable, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = domainbed.load(wearable.model, device="cpu")
    cli(*shlex.split(model.description["retrain_command"])[1:])
    assert same_weights(model, tmp_path / "retrained" / "model_best_mixup_adversarial.pkl")


def test_a_step_that_was_not_kept_is_retrained_as_the_error_says(wearable, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    domainbed.train(**wearable.settings, hparams={"lr": 0.005}, skip_model_save=True, output_dir="run")
    message = cli("export", "--input_dir", "run", "--output", "model", status=2)
    command, model_file = re.search(
        r"`domainbed (.*)`, then export with --model_file (.*)\.\n", message
    ).groups()
    cli(*shlex.split(command))
    cli("export", "--model_file", model_file, "--output", "model")
    assert same_weights(
        domainbed.load("model", device="cpu"), wearable.run.path / "model_best_mixup_adversarial.pkl"
    )


def test_a_run_of_domainbed_has_only_its_last_step(wearable, cli, tmp_path):
    (run := tmp_path / "run").mkdir()
    shutil.copy(wearable.run.path / "done", run)
    saved = torch.load(wearable.run.path / "model.pkl")
    torch.save(
        {key: saved[key] for key in saved.keys() - {"format_version", "model_step"}}, run / "model.pkl"
    )
    for best in (40, 10):
        records = [
            {key: record[key] for key in ("args", "hparams", "step")}
            | {
                f"env{env}_{split}_acc": float(record["step"] == best)
                for env in range(3)
                for split in ("in", "out")
            }
            for record in wearable.run.records()
        ]
        (run / "results.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        printed = cli("export", "--input_dir", run, "--output", tmp_path / "m", status=0 if best == 40 else 2)
    assert "iid chose step 10" in printed and "was not kept" in printed
    model = domainbed.load(tmp_path / "m", device="cpu")
    assert same_weights(model, run / "model.pkl") and "=1+1" in model.class_names


def test_leave_one_out(wearable, cli, tmp_path):
    settings = wearable.settings | {"steps": 3, "checkpoint_freq": 1, "save_model_every_checkpoint": True}
    single, *pairs = (
        domainbed.train(**settings, test_envs=envs, output_dir=tmp_path / "sweep" / str(envs))
        for envs in ([0], [0, 1], [0, 2])
    )
    step = np.argmax([a["env1_in_acc"] + b["env2_in_acc"] for a, b in zip(*(run.records() for run in pairs))])
    flags = [
        "export",
        "--input_dir",
        tmp_path / "sweep",
        "--selection",
        "leave_one_out",
        "--output",
        tmp_path / "m",
    ]
    assert "give --test_env" in cli(*flags, status=2)
    cli(*flags, "--test_env", 0)
    assert same_weights(domainbed.load(tmp_path / "m", device="cpu"), single.path / f"model_step{step}.pkl")


@pytest.mark.parametrize("selection", ["auto_lr", "iid"])
def test_each_stage_of_an_auto_lr_run(wearable, cli, tmp_path, selection):
    flags = ["--data_dir", wearable.root, "--dataset", "W", "--algorithm", "ERMPlusPlus", "--steps", 4]
    cli("train_autolr", *flags, "--hparams", '{"linear_steps": 1}', "--output_dir", tmp_path / "run")
    cli("export", "--input_dir", tmp_path / "run", "--selection", selection, "--output", tmp_path / "m")
    model = domainbed.load(tmp_path / "m")
    assert model.test_accuracy() == model.description["test_accuracy"]
    assert same_weights(
        model, tmp_path / "run" / ("model_best_iid.pkl" if selection == "iid" else "model.pkl")
    )
    assert model.description["retrain_command"].startswith("domainbed train_autolr ")


def test_a_plugin_is_imported_only_when_named(wearable, cli, tmp_path):
    marker, plugin = tmp_path / "imported", tmp_path / "exported_plugin.py"
    plugin.write_text(
        f"from domainbed.algorithms import ERM\nopen({str(marker)!r}, 'w').close()\n"
        "class Viewing(ERM):\n"
        "    def predict(self, x):\n        return self.network(x.view(len(x), -1).view(x.shape))\n"
    )
    # In a process of its own, as a plugin stays registered.
    flags = ["--data_dir", wearable.root, "--dataset", "W", "--algorithm", "Viewing", "--steps", 2]
    trained = run_command("train", *flags, "--plugins", plugin, "--output_dir", tmp_path / "run")
    assert trained.returncode == 0, trained.stderr
    marker.unlink()
    cli("export", "--input_dir", tmp_path / "run", "--output", tmp_path / "m")
    predict = ["predict", tmp_path / "m", wearable.new, "--output", tmp_path / "out.csv"]
    assert "--plugins" in cli(*predict, status=2) and not marker.exists()
    assert "Wrote 45 predictions" in run_command(*predict, "--plugins", plugin).stdout


def test_files_that_are_not_exports(wearable, cli, tmp_path):
    with safetensors.safe_open(wearable.model, "pt") as file:
        newer = json.dumps({**json.loads(file.metadata()["domainbed"]), "format_version": 2})
    safetensors.torch.save_file({}, tmp_path / "newer", {"domainbed": newer})
    safetensors.torch.save_file({"w": torch.ones(1)}, tmp_path / "foreign")
    (tmp_path / "cut").write_bytes(wearable.model.read_bytes()[:-9])
    pickled = wearable.run.path / "model.pkl"
    for path, message in {
        "newer": "newer",
        "foreign": "not an exported",
        "cut": "damaged",
        pickled: "--model_file",
    }.items():
        with pytest.raises(domainbed.DomainBedError, match=message):
            domainbed.load(tmp_path / path)
    assert "is not a model that domainbed wrote" in cli(
        "export", "--input_dir", wearable.run.path, "--output", pickled, status=2
    )


@pytest.mark.parametrize(("algorithm", "batch"), [("ERM", 5), ("ARM", 64)])
def test_onnx_gives_the_same_probabilities(wearable, cli, tmp_path, monkeypatch, algorithm, batch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    run = domainbed.train(
        **wearable.settings | {"steps": 3}, algorithm=algorithm, output_dir=tmp_path / "run"
    )
    cli("export", "--input_dir", run.path, "--output", tmp_path / "m.safetensors", "--onnx")
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1" and outputs.may_write(tmp_path / "m.onnx", outputs.ONNX)
    onnxruntime = pytest.importorskip("onnxruntime")
    inputs = np.ascontiguousarray(
        Store.open(wearable.root / "W").inputs(0)[:batch].transpose(0, 2, 1)[:, :, None]
    )
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx", providers=["CPUExecutionProvider"])
    expected = domainbed.load(tmp_path / "m.safetensors", device="cpu").probabilities(inputs)
    np.testing.assert_allclose(session.run(["probabilities"], {"inputs": inputs})[0], expected, atol=1e-5)


@pytest.mark.cuda
def test_cuda_predicts_as_the_cpu_does(wearable):
    cpu, cuda = (
        domainbed.load(wearable.model, device=name).predict(wearable.new) for name in ("cpu", "cuda")
    )
    np.testing.assert_allclose(cuda.filter(like="p_"), cpu.filter(like="p_"), atol=1e-4)


def test_a_test_environment_by_name_and_an_untrained_choice(wearable, cli, tmp_path):
    run = domainbed.train(**wearable.settings | {"steps": 1}, test_envs=[1], output_dir=tmp_path / "run")
    flags = ["export", "--input_dir", run.path, "--output", tmp_path / "m", "--test_env"]
    printed = cli(*flags, "group2")
    assert f"from {run.path}\n" in printed and "test environment 1" in printed and "untrained" in printed
    assert "0 (group1), 1 (group2), 2 (group3)" in cli(*flags, "north", status=2)
