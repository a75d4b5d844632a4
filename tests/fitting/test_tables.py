"""Tables with gaps, text and a rare class, and sound, from their files to one ONNX graph."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import domainbed
from domainbed.datasets.store import Store, StoreWriter
from domainbed.model_files import read_model_file, restore_algorithm
from domainbed.system.seeds import seed_hash
from domainbed.training.gaps import Gaps

NAN = float("nan")
EXAMPLES = Path(__file__).parents[2] / "examples"
QUICK = ["--steps", 30, "--device", "cpu", "--workers", 2]


def patients(count=1200, seed=0):
    random = np.random.default_rng(seed)
    ill = random.random(count) < 0.08
    table = pd.DataFrame({
        "marker": (100 + 10 * (random.normal(size=count) + 1.5 * ill)).round(2),
        "weight": random.normal(70, 9, count).round(1),
        "smokes": np.where(random.random(count) < 0.3 + 0.4 * ill, "yes", "no").astype(object),
    })  # fmt: skip
    table.loc[random.random(count) < 0.2, "weight"] = NAN
    table.loc[::7, "smokes"], table.loc[1::7, "smokes"] = "?", None
    return table, np.where(ill, "ill", "well"), np.array(list("abc"))[np.arange(count) % 3]


def test_a_gap_gets_the_mean_and_a_column_that_taught_nothing_is_ignored():
    rows = torch.tensor([[1, NAN, NAN, 7], [NAN, 5, NAN, 7], [5, NAN, NAN, 7], [6, NAN, NAN, 7]])
    gaps = Gaps.learned_from(rows.split(3))
    assert gaps.stored() == [4, None, None, 7] and gaps.present.tolist() == [0.75, 1, 1, 1]
    new = torch.tensor([[NAN, 200, 200, NAN], [2, NAN, NAN, 9]])
    assert Gaps.restored(gaps.stored()).filled(new).tolist() == [[4, 0, 0, 7], [2, 0, 0, 9]]


def test_only_the_training_rows_fill_a_gap(tmp_path):
    x = np.c_[np.arange(50.0) ** 2, np.arange(50) % 2]
    x[::3, 0] = NAN
    with StoreWriter(tmp_path / "T", "table") as writer:
        writer.add("source", x, np.arange(50) % 2)
        writer.add("target", x + 1000, np.arange(50) % 2)
        writer.finish(channel_names=["a", "b"])
    flags = {"dataset": "T", "data_dir": tmp_path, "test_envs": [1], "steps": 3, "device": "cpu"}
    run = domainbed.train(**flags, output_dir=tmp_path / "run")
    training = x[np.random.RandomState(seed_hash(0, 0)).permutation(50)[10:]]
    saved = read_model_file(run.path / "model.pkl")
    assert saved["model_fill"] == pytest.approx(np.nanmean(training, 0))
    std = restore_algorithm(saved).featurizer.standardize.std
    assert std.tolist() == pytest.approx(np.nanstd(training, 0), rel=1e-5)


def onnx_outputs(path, inputs, **text):
    session = pytest.importorskip("onnxruntime").InferenceSession(path)
    return session.run(
        ["probabilities", "label"], {"inputs": np.ascontiguousarray(inputs, np.float32), **text}
    )


def test_a_rare_class_is_found_in_every_form_of_the_model(tmp_path, cli):
    pytest.importorskip("onnxruntime")
    table, y, sites = patients()
    table[["marker", "smokes", "weight"]].assign(state=y, site=sites).to_csv(
        tmp_path / "old.csv", index=False
    )
    new, truth, _ = patients(3000, seed=1)
    new.to_csv(tmp_path / "new.csv", index=False)
    data = ["--data_dir", tmp_path]
    cli("prepare", tmp_path / "old.csv", "--domain", "site", "--label", "state", "--name", "T", *data)
    flags = ["fit", *data, "--dataset", "T", "--output", path := tmp_path / "m.safetensors", *QUICK]
    flags += ["--recipes", "linear", "logistic", "boosting", "trees"]
    assert "Expected balanced accuracy" in cli(*flags)
    model = domainbed.load(path)
    found, named = model.description["estimate"], model.predict(tmp_path / "new.csv")["label"].to_numpy()
    recalls = [(named[truth == each] == each).mean() for each in ("ill", "well")]
    # The marker alone allows Φ(0.75), 77%, where answering by the larger probability gets about 60%.
    assert min(recalls) > 0.6 and np.mean(recalls) > 0.73 and found["examples"] == 1200
    assert abs(found["score"] - np.mean(recalls)) < 0.06 and found["baseline"]["score"] == pytest.approx(0.5)
    assert f"{100 * found['by_class']['ill']['precision']:.1f}%" in (tmp_path / "m.html").read_text()

    later, later_truth, _ = patients(3000, seed=2)
    adapted = model.adapt(new.assign(state=truth)).predict(later.assign(state=later_truth))
    assert adapted.attrs["recalls"]["ill"] == pytest.approx(recalls[0], abs=0.1)

    cli(*flags, "--recall", "ill=0.95", "--onnx")
    assert "--recall" in cli("adapt", path, tmp_path / "new.csv", "--output", tmp_path / "a", status=2)
    predicted = domainbed.load(path).predict(tmp_path / "new.csv")
    assert 0.88 < (predicted["label"][truth == "ill"] == "ill").mean() < 1
    text = new[["smokes"]].fillna("").to_numpy(object)
    probabilities, labels = onnx_outputs(tmp_path / "m.onnx", new[["marker", "weight"]], categories=text)
    np.testing.assert_allclose(probabilities, predicted[["p_ill", "p_well"]], atol=1e-5)
    assert np.array(["ill", "well"])[labels].tolist() == predicted["label"].tolist()
    assert "m.onnx" in cli(*flags, status=2)  # which would be left behind
    for recall in ("90", "sick=0.9", "ill"):
        assert "--recall" in cli(*flags, "--onnx", "--recall", recall, status=2)


def test_sound_files_become_one_graph(tmp_path, cli):
    pytest.importorskip("onnxruntime")
    data = ["--data_dir", tmp_path]
    cli(
        "prepare",
        EXAMPLES / "simulated_sounds",
        "--pattern",
        "{domain}/{label}_{recording}.wav",
        "--window",
        1024,
        "--name",
        "S",
        *data,
    )
    cli(
        "fit",
        *data,
        "--dataset",
        "S",
        "--output",
        tmp_path / "m.safetensors",
        *QUICK,
        "--onnx",
        "--test_envs",
        0,
        "--skip_estimate",
    )
    model, store = domainbed.load(tmp_path / "m.safetensors"), Store.open(tmp_path / "S")
    assert {"spectrum", "spectrogram"} <= {each["name"] for each in model.description["fit"]["recipes"]}
    inputs = store.inputs(0).transpose(0, 2, 1)[:, :, None]
    inputs = np.concatenate([inputs, 0 * inputs[:1], 0 * inputs[:1] + 0.3])  # and silence
    probabilities, labels = onnx_outputs(tmp_path / "m.onnx", inputs)
    np.testing.assert_allclose(probabilities, model.probabilities(inputs), atol=1e-4)
    assert (labels[:-2] == store.labels(0)).mean() > 0.8


def test_the_classifier_takes_gaps_text_and_weights(tmp_path):
    (table, y, sites), (new, truth, _) = patients(), patients(3000, seed=1)
    settings = {"recipes": ["linear", "logistic"], "steps": 200, "device": "cpu", "skip_estimate": True}

    def found(sample_weight=None, **more):
        classifier = domainbed.Classifier(**settings, **more).fit(table, y, sites, sample_weight)
        return classifier, (classifier.predict(new)[truth == "ill"] == "ill").mean()

    (weighted, by_class), (same, _) = found(class_weight={"ill": 12}), found(np.where(y == "ill", 24, 2))
    assert found(metric="accuracy")[1] < 0.4 and by_class > 0.7
    assert np.array_equal(weighted.predict_proba(new), same.predict_proba(new))
    members = [
        each.predict(weighted.model_.shaped(torch.tensor([[110, NAN, 0, 0]])))
        for each in weighted.model_.algorithm.members
    ]
    assert all(each.softmax(1)[0, 0] > 0.4 for each in members)  # unweighted, it is about 0.1

    weighted.save(tmp_path / "m")
    assert weighted.model_.channel_names == ["marker", "weight", "smokes=no", "smokes=yes"]
    assert domainbed.load(tmp_path / "m").predict(new)["label"].tolist() == weighted.predict(new).tolist()
    for change, cause in (
        ({"weight": ["n/d", *range(1199)]}, "n/d"),
        ({"id": [f"p{n}" for n in range(1200)]}, "id"),
    ):
        with pytest.raises(domainbed.DomainBedError, match=cause):
            weighted.fit(table.assign(**change), y)
    with pytest.raises(domainbed.DomainBedError, match="negative"):
        weighted.fit(table, y, sample_weight=-np.ones(1200))
