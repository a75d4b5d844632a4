import os
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import domainbed
from domainbed.datasets.store import Store
from tests.tiny_backbones import save_timm


def train(**flags):
    return domainbed.train(
        **{"data_dir": "data", "dataset": "Mine", "output_dir": "run", "steps": 20} | flags
    )


def probabilities(table):
    return table.filter(like="p_").to_numpy()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_an_export_makes_of_image_files_the_features_that_it_was_trained_on(embed, images, cli, precision):
    embed("--precision", precision)
    train(hparams={"network": "LinearProbe"}, steps=2)
    assert "needs the backbone test_vit with the weights" in cli(
        "export", "--input_dir", "run", "--output", "m"
    )
    model = domainbed.load("m")
    expected = model.probabilities(Store.open("data/Mine").inputs(0))
    np.testing.assert_allclose(probabilities(model.predict("images/a")), expected, atol=1e-5)


def test_a_model_of_features_adapts_on_image_files_as_on_their_features(embed, images, cli):
    embed()
    train(steps=2)
    cli("export", "--input_dir", "run", "--output", "m")
    cli("adapt", "m", "images/a", "--output", "new")
    store, model = Store.open("data/Mine"), domainbed.load("m")
    expected = model.adapt(store.inputs(0), store.labels(0)).probabilities(store.inputs(1))
    assert not np.allclose(expected, model.probabilities(store.inputs(1)), atol=1e-3)
    np.testing.assert_allclose(probabilities(domainbed.load("new").predict("images/b")), expected, atol=1e-3)


def test_a_moved_backbone_is_named_anew_and_another_is_refused(embed, images, cli):
    embed()
    train()
    cli("export", "--input_dir", "run", "--output", "m")
    os.rename("test_vit.safetensors", "moved.safetensors")
    predict = ["predict", "m", "images/a", "--output", "out.csv"]
    assert "Say where that is with --backbone" in cli(*predict, status=2)
    assert domainbed.load("m").predict(Store.open("data/Mine").inputs(0))["label"][0] == "blue"
    assert "Accuracy 100.00%" in cli(*predict, "--backbone", "moved.safetensors")
    save_timm("other.safetensors", seed=1)
    assert "gives other features" in cli(*predict, "--backbone", "other.safetensors", status=2)


def test_fit_makes_an_ensemble_that_reads_a_manifest(embed, images, cli):
    embed()
    flags = ["--recipes", "linear", "--steps", 30, "--skip_estimate", "--output", "m.safetensors"]
    assert "needs the backbone test_vit" in cli("fit", "--data_dir", "data", "--dataset", "Mine", *flags)
    pd.DataFrame({"path": [images[0], images[-1]]}).to_csv("new.csv", index=False)
    assert domainbed.load("m.safetensors").predict("new.csv")["label"].tolist() == ["blue", "red"]


def test_pacs_from_files_through_dinov2_to_predictions(shared, cli):
    with tarfile.open(shared("data/pacs-sample.tar.gz")) as archive:
        by_folder = {}
        for member in sorted(filter(tarfile.TarInfo.isfile, archive), key=lambda member: member.name):
            by_folder.setdefault(os.path.dirname(member.name), []).append(member)
        chosen = [member for members in by_folder.values() for member in members[:3]]
        archive.extractall(".", sorted(chosen, key=lambda member: member.offset), filter="data")
    os.rename("PACS/photo", "photo")
    flags = ["--data_dir", "data", "--name", "Mine", "--image_size", 112]
    assert "63 images, 7 classes" in cli("prepare", "PACS", *flags, "--features", "hf:facebook/dinov2-small")
    train(test_envs=[], steps=100)
    cli("export", "--model_file", "run/model.pkl", "--output", "model.safetensors")
    cli("predict", "model.safetensors", "photo", "--output", "photo.csv")
    table = pd.read_csv("photo.csv")
    assert len(table) == 21 and (table["label"] == table["true_label"]).mean() > 0.6  # chance is 1/7


def test_a_feature_that_hardly_varied_does_not_decide_the_class(embed, images, cli):
    embed()
    for file in Path("data/Mine").glob("*.inputs"):
        values = np.fromfile(file, "<f4").reshape(6, -1)
        values[:, 0] = np.arange(6) % 2 * 1e-6
        values.tofile(file)
    train()
    cli("export", "--input_dir", "run", "--output", "m")
    model, inputs = domainbed.load("m"), Store.open("data/Mine").inputs(1).copy()
    expected = model.probabilities(inputs)
    inputs[:, 0] = 0.001
    np.testing.assert_allclose(model.probabilities(inputs), expected, atol=0.05)
