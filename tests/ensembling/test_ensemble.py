"""`domainbed ensemble`, against averages worked out from the members' own files."""

import json
import shutil

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

import domainbed
from domainbed import datasets
from domainbed.datasets.store import StoreWriter
from domainbed.ensembling.combining import averaged_predictions, averaged_weights
from domainbed.formats.model_file import read_export, write_export
from domainbed.lib.misc import seed_hash
from domainbed.model_files import read_model_file, restore_algorithm
from domainbed.results import results_frame
from domainbed.runs.folder import RunFolder


def write_data(folder, seed=0):
    random = np.random.default_rng(seed)
    with StoreWriter(folder / "D", "windows", overwrite=True) as writer:
        for domain in "abc":
            for label in range(3):
                writer.add(domain, random.normal(0.25 * label, 1, (30, 24, 3)), str(label))
        writer.finish(channel_names=["x", "y", "z"], preprocessing={"window": 24})


def train(sweep, name, **flags):
    settings = {"data_dir": sweep.parent, "dataset": "D", "steps": 9, "checkpoint_freq": 4, "device": "cpu"}
    return domainbed.train(**settings | flags, output_dir=sweep / name)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("ensembles")
    write_data(root)
    for draw in range(3):
        train(root / "sweep", f"run{draw}", hparams_seed=draw, seed=draw, shared_init=True)
    return root


@pytest.fixture
def sweep(trained, tmp_path):
    """A moved copy, with its data."""
    return shutil.copytree(trained, tmp_path / "copy") / "sweep"


def examples(sweep, env):
    environment = datasets.find_dataset("D", sweep.parent)(sweep.parent, [0], {})[env]
    return torch.stack([x for x, _ in environment]), environment.labels


@torch.no_grad()
def probabilities(path, x):
    return restore_algorithm(read_model_file(path)).predict(x).softmax(1)


def test_an_ensemble_is_a_row_and_exports_as_one_file(sweep, cli, tmp_path):
    flags = ["ensemble", "--input_dir", sweep, "--members", "all", "--selection", "iid"]
    assert "ERM on D, test_envs 0, trial 0: 3 of 3 runs, ranked by iid" in cli(*flags)
    x, y = examples(sweep, 0)
    expected = sum(probabilities(run / "model_best_iid.pkl", x) for run in sweep.glob("run?")) / 3
    results = results_frame(sweep, selection="iid", test_split="all").set_index("row")
    assert list(results.index) == ["ERM", "ERM (ensemble)"]
    assert results.test_acc["ERM (ensemble)"] == pytest.approx(
        (expected.argmax(1) == y).double().mean().item()
    )
    assert "mix" not in cli("collect_results", "--input_dir", sweep, "--selection", "iid")
    cli("report", "--input_dir", sweep)

    said = cli("export", "--input_dir", sweep / "ensemble", "--output", tmp_path / "model", "--verify")
    assert "Retrain it with: domainbed ensemble --input_dir" in said and "warning" not in said
    np.testing.assert_allclose(domainbed.load(tmp_path / "model").probabilities(x), expected, atol=1e-6)

    (file,) = sweep.glob("ensemble/*/model.pkl")
    written = file.stat().st_mtime_ns
    assert "3 of 3 runs" in cli(*flags) and file.stat().st_mtime_ns == written
    assert "2 of 3 runs" in cli(*flags, "--members", 2) and len(read_model_file(file)["members"]) == 2

    saved, description = read_export(tmp_path / "model")
    for damage in (
        {"members": saved["members"][:2]},
        {"members": [{"args": 1}]},
        {"members": [saved["members"][0] | {"members": []}]},
    ):
        write_export(tmp_path / "damaged", saved | damage, description)
        with pytest.raises(domainbed.DomainBedError, match="damaged"):
            domainbed.load(tmp_path / "damaged")


def test_greedy_members_are_chosen_on_the_sources_alone(sweep, cli):
    def members():
        shutil.rmtree(sweep / "ensemble", ignore_errors=True)
        cli("ensemble", "--input_dir", sweep, "--selection", "iid")
        (folder,) = sweep.glob("ensemble/test*")
        return [member["folder"] for member in RunFolder(folder).manifest()["ensemble"]["members"]]

    ranked = sorted(sweep.glob("run?"), key=lambda run: -RunFolder(run).selected()["iid"]["score"])
    held_out = []
    for env in (1, 2):
        x, y = examples(sweep, env)
        out = np.random.RandomState(seed_hash(0, env)).permutation(90)[:18]
        held_out.append((x[out], y[out]))
    x, y = map(torch.cat, zip(*held_out))

    def hits(runs):
        return (sum(probabilities(run / "model_best_iid.pkl", x) for run in runs).argmax(1) == y).sum()

    kept = ranked[:1]
    for run in ranked[1:]:
        kept += [run] * bool(hits([*kept, run]) >= hits(kept))
    assert members() == [run.name for run in kept]
    for file in sweep.glob("run?/results.jsonl"):
        records = [json.loads(line) for line in file.read_text().splitlines()]
        flipped = (
            {key: 1 - value if key.startswith("env0") else value for key, value in each.items()}
            for each in records
        )
        file.write_text("".join(json.dumps(record) + "\n" for record in flipped))
    assert members() == [run.name for run in kept]


def test_weights_are_averaged_and_batch_norm_is_estimated_again(sweep, cli):
    cli("ensemble", "--input_dir", sweep, "--average", "weights", "--members", "all", "--last")
    members = [read_model_file(path) for path in sorted(sweep.glob("run?/model.pkl"))]
    (file,) = sweep.glob("weight_ensemble/*/model.pkl")
    for name, value in restore_algorithm(read_model_file(file)).named_parameters():
        torch.testing.assert_close(value.data, sum(each["model_dict"][name] for each in members) / 3)

    batches = examples(sweep, 1)[0].split(30)
    network = restore_algorithm(averaged_weights(members, batches, torch.device("cpu"))).featurizer
    outputs = [network.block1.conv(network.standardize(x)).data for x in batches]
    for name, statistic in (("running_mean", torch.mean), ("running_var", torch.var)):
        expected = sum(statistic(each, dim=(0, 2, 3)) for each in outputs) / 3
        torch.testing.assert_close(getattr(network.block1.norm, name), expected, atol=1e-5, rtol=1e-4)


def test_shares_and_temperature(sweep):
    paths, x = sorted(sweep.glob("run?/model.pkl"))[:2], examples(sweep, 0)[0]
    model = restore_algorithm(averaged_predictions(list(map(read_model_file, paths)), [0.25, 0.75], 0.5))
    squares = (0.25 * probabilities(paths[0], x) + 0.75 * probabilities(paths[1], x)) ** 2
    torch.testing.assert_close(model.predict(x).softmax(1).data, squares / squares.sum(1, keepdim=True))


@pytest.mark.parametrize(
    ("run", "flags", "words"),
    [
        ({"holdout_fraction": 0.1}, [], "different --holdout_fraction"),
        ({}, ["--average", "weights"], "sweep with --shared_init"),
        (
            {"shared_init": True, "hparams": {"sensor_kernel": 3}},
            ["--average", "weights"],
            "different networks",
        ),
        ({"skip_model_save": True}, [], "without --skip_model_save"),
        ({"selection_scores": "off"}, ["--selection", "mixup"], "lack what mixup selects by"),
        (None, ["--selection", "oracle"], "on their sources alone"),
        (None, ["--name", "run0"], "holds no ensembles"),
        (None, ["--members", "0"], "greedy, all or a number"),
    ],
)
def test_refusals_come_before_anything_is_written(sweep, cli, run, flags, words):
    if run is not None:
        train(sweep, "other", hparams_seed=7, steps=1, **run)
    before = set(sweep.iterdir())
    assert words in cli("ensemble", "--input_dir", sweep, *flags, status=2)
    assert set(sweep.iterdir()) == before


def test_a_member_that_may_have_seen_the_target_is_refused(sweep, cli):
    seen = domainbed.train(
        data_dir=sweep.parent, dataset="D", steps=1, test_envs=[1], output_dir=sweep.parent / "seen"
    )
    records = train(sweep, "other", hparams_seed=7, steps=1).path / "results.jsonl"
    # Training refuses such a start, which earlier versions allowed.
    records.write_text(records.read_text().replace('"init_from": null', f'"init_from": "{seen.path}"'))
    assert "which was trained on a" in cli("ensemble", "--input_dir", sweep, status=2)
    shutil.rmtree(sweep / "other")
    write_data(sweep.parent, seed=1)
    assert "D has changed since" in cli("ensemble", "--input_dir", sweep, "--include", "stale", status=2)
    train(sweep, "other", hparams_seed=7, steps=1)
    assert "have different data" in cli("ensemble", "--input_dir", sweep, "--include", "stale", status=2)


def test_a_dataset_that_each_seed_deals_anew_is_refused(tmp_path, cli, monkeypatch):
    class Dealt(datasets.MultipleDomainDataset, register=False):
        ENVIRONMENTS, FAMILY = ["a", "b"], "tables"
        input_shape, num_classes = (1,), 2

        def __init__(self, root, test_envs, hparams):
            order = torch.randperm(40)
            self.datasets = [TensorDataset(some[:, None].float(), some % 2) for some in order.split(20)]

    monkeypatch.setattr(datasets, "Dealt", Dealt, raising=False)
    train(tmp_path / "sweep", "run0", dataset="Dealt", steps=1)
    assert "has two finished runs" in cli("ensemble", "--input_dir", tmp_path / "sweep", status=2)
    train(tmp_path / "sweep", "run1", dataset="Dealt", steps=1, hparams_seed=1, seed=1)
    assert "deals its examples to the domains anew" in cli(
        "ensemble", "--input_dir", tmp_path / "sweep", status=2
    )


def test_an_ensemble_inherits_its_members_staleness(sweep, cli):
    start = train(sweep.parent / "starts", "first", steps=1).path / "model.pkl"
    member = train(sweep, "other", hparams_seed=7, steps=1, init_from=start).path
    making = ["ensemble", "--input_dir", sweep, "--members", "all"]
    reading = ["collect_results", "--input_dir", sweep / "ensemble"]
    assert "4 of 4 runs" in cli(*making)
    shutil.copy(sweep / "run1/model.pkl", start)
    assert "domainbed ensemble --input_dir" in cli(*reading, status=2)
    cli("export", "--input_dir", sweep / "ensemble", "--output", sweep / "model", status=2)
    assert "4 of 4 runs" in cli(*making, "--include", "stale")
    shutil.rmtree(member)
    train(sweep, "other", hparams_seed=7, steps=1)
    assert "replaced" in cli(*reading, status=2)
    (sweep / "run2/done").unlink()
    assert "3 of 3 runs" in cli(*making) and "stale" not in cli(*reading)
