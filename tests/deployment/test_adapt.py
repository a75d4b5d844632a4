"""`domainbed adapt`, and `adapt` in Python."""

import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

import domainbed
from domainbed import catalog
from domainbed.adaptations import Adaptation
from domainbed.deployment import adapting
from domainbed.errors import DomainBedError
from domainbed.formats.model_file import read_export, write_export
from tests.support import REPOSITORY


def recording(wearable):
    return pd.read_csv(wearable.new, dtype={"activity": str}, comment="#")


def probabilities(model, source):
    return model.predict(source).filter(like="p_").to_numpy()


class Spy(Adaptation):
    def adapt(self, model, x, y):
        Spy.given = x, y


@pytest.fixture(scope="module")
def model(wearable):
    return domainbed.load(wearable.model)


def test_the_command_writes_a_model_that_says_what_it_was_adapted_on(wearable, model, cli, tmp_path):
    original, output = wearable.model.read_bytes(), tmp_path / "new.safetensors"
    cli("adapt", wearable.model, wearable.new, "--output", output)
    new, table = domainbed.load(output), model.predict(wearable.new)
    account = new.description["adaptation"]
    assert (account["input"], account["domains"]) == (str(wearable.new), [table["domain"][0]])
    assert account["labels"] == table["true_label"].value_counts().to_dict()
    assert new.description["validation_score"] is None is not account["original"]["validation_score"]
    assert wearable.model.read_bytes() == original

    assert probabilities(new, wearable.new) == pytest.approx(
        probabilities(model.adapt(wearable.new), wearable.new)
    )
    assert probabilities(model, wearable.new) == pytest.approx(table.filter(like="p_").to_numpy())
    assert "MovedMeans" in cli("predict", output, wearable.new, "--output", tmp_path / "p.csv")
    assert "already" in cli("adapt", output, wearable.new, "--output", tmp_path / "again", status=2)
    flags = ["--data_dir", wearable.root, "--dataset", "W", "--output_dir", tmp_path / "run", "--steps", 1]
    assert "adapted" in cli("train", *flags, "--init_from", output, status=2)


def test_a_few_labels_teach_a_sensor_that_is_worn_otherwise(wearable, model):
    table = recording(wearable)
    turned = table.assign(acc_x=table.acc_z, acc_y=-table.acc_x, acc_z=-table.acc_y)
    is_first = turned.groupby("activity").cumcount() < 64
    new = model.adapt(turned[is_first])
    before, after = (
        each.predict(turned[~is_first], window_label="whole").attrs["accuracy"] for each in (model, new)
    )
    assert before < 0.8 and after == 1


def test_labels_are_used_where_there_are_some(wearable, model):
    table = recording(wearable)
    first = table.activity[0]
    table.loc[table.activity != first, "activity"] = None
    model.adapt(table, adaptation=Spy)
    expected = model.predict(table)["true_label"].map({first: model.class_names.index(first), "": -1})
    assert sorted(Spy.given[1].tolist()) == sorted(expected) and set(expected) > {-1}
    assert model.adapt(table.drop(columns="activity")).description["adaptation"]["labels"] == {}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda table: table[:40].drop(columns="activity"), "too few"),
        (lambda table: table.assign(activity="swim"), "swim"),
        (lambda table: table.drop(columns="acc_y"), "acc_y"),
        (lambda table: table.assign(subject=np.where(table.index < 200, "ann", "bob")), "--together"),
        (
            lambda table: table.assign(**{f"acc_{axis}": table[f"acc_{axis}"] * 9.81 for axis in "xyz"}),
            "--scale",
        ),
    ],
)
def test_unfit_input_is_refused_and_nothing_is_written(wearable, cli, tmp_path, change, cause):
    change(recording(wearable)).to_csv(tmp_path / "in.csv", index=False)
    assert cause in cli("adapt", wearable.model, tmp_path / "in.csv", "--output", tmp_path / "new", status=2)
    assert not (tmp_path / "new").exists()


def test_the_flags_that_errors_name_work(wearable, model):
    table = recording(wearable)
    table = table.assign(subject=np.where(table.index < 200, "ann", "bob"))
    table.loc[:100, "activity"] = "swim"
    account = model.adapt(table, together=True, ignore_labels=["swim"]).description["adaptation"]
    assert account["domains"] == ["ann", "bob"]
    assert account["examples"] == (model.predict(table)["true_label"] != "swim").sum()


def test_neither_the_original_nor_anothers_file_is_replaced(wearable, cli, tmp_path):
    (notes := tmp_path / "notes").write_text("mine")
    for output in (wearable.model, notes):
        assert "--output" in cli("adapt", wearable.model, wearable.new, "--output", output, status=2)
    assert notes.read_text() == "mine"


def test_a_released_model_says_how_to_export_it_again(cli, tmp_path):
    project = REPOSITORY / "tests/released/project"
    words = [
        project / "model.safetensors",
        project / "new_subject.csv",
        "--plugins",
        project / "my_plugin.py",
    ]
    assert "domainbed export" in cli("adapt", *words[:2], "--output", tmp_path / "new", status=2)


def test_a_model_is_exported_without_its_data_but_cannot_be_adapted(wearable, cli, tmp_path):
    flags = [
        "--model_file",
        wearable.run.path / "model.pkl",
        "--data_dir",
        tmp_path,
        "--output",
        tmp_path / "m",
    ]
    assert "cannot be adapted" in cli("export", *flags)
    with pytest.raises(DomainBedError, match="--data_dir"):
        domainbed.load(tmp_path / "m").adapt(wearable.new)


def test_a_release_that_knows_no_adapting_cannot_take_the_file_for_the_original(wearable, model, tmp_path):
    model.adapt(wearable.new).save(tmp_path / "new")
    saved, description = read_export(tmp_path / "new")
    write_export(tmp_path / "as_seen", {key: saved[key] for key in saved.keys() - {"original"}}, description)
    with pytest.raises(DomainBedError, match="Adapted"):
        domainbed.load(tmp_path / "as_seen")

    saved["model_dict"]["correction.means"] = torch.zeros(2)
    write_export(tmp_path / "damaged", saved, description)
    with pytest.raises(DomainBedError, match="damaged"):
        domainbed.load(tmp_path / "damaged")


@pytest.mark.parametrize("name", ["BatchNorm", "TENT", "T3A", "SHOT"])
def test_each_peers_model_is_stored_as_it_predicts(wearable, model, tmp_path, name):
    before = probabilities(model, wearable.new)
    (new := model.adapt(wearable.new, adaptation=name)).save(tmp_path / "new")
    after = probabilities(domainbed.load(tmp_path / "new"), wearable.new)
    assert after == pytest.approx(probabilities(new, wearable.new)) and after != pytest.approx(
        before, abs=1e-4
    )
    assert probabilities(model, wearable.new) == pytest.approx(before)


def test_the_onnx_graph_is_of_the_adapted_model(wearable, cli, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    cli("adapt", wearable.model, wearable.new, "--output", tmp_path / "new.safetensors", "--onnx")
    x = np.random.default_rng(0).normal(size=(5, 3, 1, 32)).astype(np.float32)
    session = onnxruntime.InferenceSession(tmp_path / "new.onnx")
    expected = domainbed.load(tmp_path / "new.safetensors").probabilities(x)
    assert session.run(["probabilities"], {"inputs": x})[0] == pytest.approx(expected, abs=1e-3)
    assert json.loads(session.get_modelmeta().custom_metadata_map["domainbed"])["adaptation"]


def test_a_long_input_is_sampled_evenly_in_bounded_memory_and_keeps_its_few_labels(model, monkeypatch):
    monkeypatch.setattr(adapting, "_MOST_EXAMPLES", 300)
    sample, labels = adapting.Sample(model), np.full(20_000, -1)
    labels[[5, 9000, 19_999]] = 0, 1, 2
    for rows in np.split(np.arange(20_000), 200):
        sample.add(rows, labels[rows])
        assert sum(len(part[0]) for part in sample._parts) < 700
    x, y = sample.tensors(lambda rows: torch.from_numpy(rows)[:, None, None].expand(-1, 3, 32))
    rows = x[:, 0, 0, 0].numpy()
    assert len(set(rows)) == 300 and y.tolist() == labels[rows].tolist() and {0, 1, 2} < set(y.tolist())
    assert np.histogram(rows, 4, (0, 20_000))[0].min() > 50


def test_a_classifier_with_trees_adapts_to_a_site_of_a_table(tmp_path):
    random = np.random.default_rng(0)

    def site(count, shift):
        y = np.arange(count) % 3
        return 3 * np.eye(3, 4)[y] + shift + 0.4 * random.normal(size=(count, 4)), 10 * y + 10

    sites = [site(60, 0.3 * random.normal(size=4)) for _ in range(3)]
    X, y = map(np.concatenate, zip(*sites))
    settings = {
        "recipes": ["mlp", "trees"],
        "steps": 30,
        "skip_estimate": True,
        "workers": 1,
        "device": "cpu",
    }
    fitted = domainbed.Classifier(**settings).fit(X, y, np.repeat(range(3), 60))
    fitted.expected_accuracy_ = fitted.model_.description["expected_accuracy"] = 0.9
    (given, labels), test = site(30, shift := np.array([2.2, -1, 0, 0])), site(300, shift)
    before = fitted.score(*test)
    new = fitted.adapt(given, np.where(np.arange(30) < 9, labels, -1))
    assert before == fitted.score(*test) < 0.85 and new.score(*test) > 0.95
    assert new.model_.description["adaptation"]["labels"] == {"10": 3, "20": 3, "30": 3}

    new.save(tmp_path / "new")
    loaded = domainbed.load(tmp_path / "new")
    assert loaded.description["expected_accuracy"] is None is new.expected_accuracy_
    assert loaded.probabilities(test[0]) == pytest.approx(new.predict_proba(test[0]))
    with pytest.raises(DomainBedError, match="no class '1'"):
        fitted.adapt(given, np.ones(30, int))


def test_the_manuals_plugin_writes_a_model_that_needs_no_plugin(wearable, model, cli, tmp_path):
    example = REPOSITORY / "examples/self_training.py"
    assert example.read_text().split('"""\n\n', 1)[1] in (REPOSITORY / "docs/adapting.md").read_text()
    flags = ["--plugins", example, "--adaptation", "SelfTraining", "--hparams", '{"self_training_lr": 0.01}']
    cli("adapt", wearable.model, wearable.new, "--output", tmp_path / "new", *flags)
    new = domainbed.load(tmp_path / "new")
    assert new.description["adaptation"]["hparams"] == {"self_training_lr": 0.01}
    assert not new.algorithm.algorithm.classifier.bias.equal(model.algorithm.classifier.bias)


def test_an_arrays_labels_are_names_or_places_but_never_both(model):
    assert adapting.array_labels(model, [model.class_names[2], None, np.nan], 3).tolist() == [2, -1, -1]
    named = SimpleNamespace(class_names=["sit", "walk"], description={"preprocessing": {}}, named=list)
    assert adapting.array_labels(named, np.array([1.0, 0.0, -1.0]), 3).tolist() == [1, 0, -1]
    named.class_names = ["1", "2"]
    assert adapting.array_labels(named, [1, 2], 2).tolist() == [0, 1]
    for labels, cause in (([0, 1], "no class '0'"), ([1], "each of the 2")):
        with pytest.raises(DomainBedError, match=cause):
            adapting.array_labels(named, labels, 2)


@pytest.mark.cuda
@pytest.mark.parametrize("name", catalog.ADAPTATIONS)
def test_a_gpu_adapts_as_the_cpu_does(wearable, name):
    models = (domainbed.load(wearable.model, device=device) for device in ("cpu", "cuda"))
    on_cpu, on_gpu = (
        probabilities(each.adapt(wearable.new, adaptation=name), wearable.new) for each in models
    )
    assert on_gpu == pytest.approx(on_cpu, abs=0.05)


def test_nothing_is_lost_or_left_stale(wearable, model, cli, tmp_path):
    original, new = wearable.model.read_bytes(), tmp_path / "new.safetensors"
    (notes := tmp_path / "notes.txt").write_text("mine")
    for path in (wearable.model, notes):
        with pytest.raises(DomainBedError, match="another file"):
            model.adapt(wearable.new).save(path)
    assert (wearable.model.read_bytes(), notes.read_text()) == (original, "mine")

    cli("adapt", wearable.model, wearable.new, "--output", new)
    new.with_suffix(".onnx").touch()
    assert "--onnx" in cli("adapt", wearable.model, wearable.new, "--output", new, status=2)


def test_labels_too_short_for_any_window_are_not_dropped_in_silence(wearable, model):
    table = recording(wearable)
    sparse = table.assign(activity=table.activity.where(table.index % 30 == 0))
    with pytest.raises(DomainBedError, match="--ignore_labels"):
        model.adapt(sparse)
    assert model.adapt(sparse, ignore_labels=model.class_names).description["adaptation"]["labels"] == {}


def test_an_adaptation_that_returns_a_copy_is_refused(wearable, model):
    class Copying(Adaptation):
        def adapt(self, model, x, y):
            return torch.nn.Identity()

    with pytest.raises(DomainBedError, match="in place"):
        model.adapt(wearable.new, adaptation=Copying)
