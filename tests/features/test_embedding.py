import os
from pathlib import Path

import numpy as np
import pytest
import torch

import domainbed
from domainbed import algorithms, datasets
from domainbed.datasets.store import Store
from domainbed.errors import DomainBedError
from domainbed.features.embedder import Embedder
from tests import tiny_backbones
from tests.tiny_backbones import pixels, save_timm, save_transformer, write_images


def features(name="Mine"):
    store = Store.open(Path("data", name))
    return np.concatenate([store.inputs(env) for env in range(len(store.environments))])


def test_a_weights_file_gives_timms_features_under_its_own_statistics(embed, images, vit):
    assert "Mine: 18 images, 2 classes, 3 domains" in embed()
    np.testing.assert_allclose(features(), vit(pixels(images, 0.5, 0.5)).detach(), atol=1e-4)
    store = Store.open("data/Mine")
    assert store.class_names == ["blue", "red"] and store.labels(2).tolist() == [0, 0, 0, 1, 1, 1]
    assert sorted(os.listdir("data")) == [".Mine.lock", "Mine"]

    embed("--precision", "bf16", name="Short")
    assert 1e-4 < np.abs(features("Short") - features()).max() < 0.1


@pytest.mark.parametrize("kind", ["dinov2", "dinov2_with_registers"])
def test_transformers_models_give_their_pooled_features(embed, images, tmp_path, kind):
    tower = save_transformer(tmp_path / kind, kind)
    embed(backbone=f"hf:{kind}")
    expected = tower(pixel_values=pixels(images, tiny_backbones.MEAN, tiny_backbones.STD)).pooler_output
    np.testing.assert_allclose(features(), expected.detach(), atol=1e-4)
    assert Store.open("data/Mine").preprocessing["backbone"] == f"hf:{tmp_path / kind}"
    embed("--image_size", 48, backbone=f"hf:{kind}", name="Larger")
    assert features("Larger").shape == (18, 16)


def test_a_manifest_a_prepared_and_a_built_in_dataset_give_the_folders_features(embed, cli, tmp_path):
    paths = write_images(tmp_path / "data/PACS", domains="acps")
    rows = [f"{path},{path.parts[-3]},{path.parts[-2]}" for path in paths]
    Path("list.csv").write_text("\n".join(["path,domain,label", *rows]))
    embed(source="list.csv")
    embed(source="PACS", name="BuiltIn")
    cli("prepare", "data/PACS", "--data_dir", "data", "--name", "Files", "--groups", "one=a,c", "two=p,s")
    embed(source="Files", name="Grouped")
    assert np.array_equal(features("BuiltIn"), features())
    np.testing.assert_allclose(features("Grouped"), features(), atol=1e-5)
    assert Store.open("data/BuiltIn").environments == ["A", "C", "P", "S"]
    grouped = Store.open("data/Grouped")
    assert [grouped.subject_names[number] for number in grouped.subjects(1)] == ["p"] * 6 + ["s"] * 6


def test_an_interrupted_command_carries_on_and_gives_the_same_store(embed, images, monkeypatch):
    embed("--views", 1, name="Whole")
    calls, call = [], Embedder.__call__

    def interrupted_once(embedder, batch):
        calls.append(len(batch))
        if len(calls) == 4:
            raise KeyboardInterrupt
        return call(embedder, batch)

    monkeypatch.setattr(Embedder, "__call__", interrupted_once)
    embed("--views", 1, status=130)
    assert not Path("data/Mine").exists()
    with pytest.raises(DomainBedError, match="repeat its `domainbed prepare`"):
        datasets.find_dataset("Mine", "data")
    with open("data/.Mine.embedding/features", "ab") as file:
        file.write(b"half a chunk")
    assert "differed in its views" in embed(status=2)
    save_timm("other.safetensors", seed=1)
    os.rename("test_vit.safetensors", "kept"), os.rename("other.safetensors", "test_vit.safetensors")
    assert "differed in its weights" in embed("--views", 1, status=2)
    os.replace("kept", "test_vit.safetensors")
    assert "6 of 18 images are embedded already" in embed("--views", 1)
    assert len(calls) == 8  # two domains were left, each with one view
    assert Store.open("data/Mine").fingerprint == Store.open("data/Whole").fingerprint


def test_views_are_trained_on_with_their_image_and_never_evaluated(embed, images):
    embed("--views", 2)
    embed(name="Plain")
    assert np.array_equal(features(), features("Plain"))
    store = Store.open("data/Mine")
    trained, evaluated = set(), set()

    def note(seen, x):
        for env in range(3):
            known = np.concatenate([store.inputs(env)[:, None], store.views(env)], axis=1)
            _, examples, views = (x.numpy()[:, None, None] == known).all(axis=-1).nonzero()
            seen.update((env, int(example), int(view)) for example, view in zip(examples, views))

    class WatchedOnViews(algorithms.ERM):
        def predict(self, x):
            note(trained if self.training else evaluated, x)
            return super().predict(x)

    flags = {"data_dir": "data", "dataset": "Mine", "test_envs": [2], "steps": 8, "skip_model_save": True}
    domainbed.train(algorithm="WatchedOnViews", output_dir="run", holdout_fraction=0.5, **flags)
    assert evaluated == {(env, example, 0) for env in range(3) for example in range(6)}
    examples = {(env, example) for env, example, _ in trained}
    assert sorted(env for env, _ in examples) == [0, 0, 0, 1, 1, 1]  # the halves that are not held out
    assert trained == {(*example, view) for example in examples for view in range(3)}

    plain = datasets.find_dataset("Mine", "data")("data", [2], {"data_augmentation": False})
    assert np.array_equal(plain[0].load(torch.arange(6), seed=1), store.inputs(0))


@pytest.mark.parametrize(
    ("flags", "options", "message"),
    [
        ([], {"backbone": "resnet81"}, "unknown backbone 'resnet81'"),
        ([], {"backbone": "mystery.pth"}, "does not tell its architecture"),
        ([], {"backbone": "absent.pth"}, "absent.pth does not exist: check its path"),
        ([], {"backbone": "facebook/dinov2-small"}, "write hf:facebook/dinov2-small"),
        (["--backbone_weights", "none"], {"backbone": "resnet18"}, "need trained weights"),
        (["--views", -1], {}, "--views must be from 0"),
        (["--image_size", 2], {}, "--image_size must be from 8"),
        ([], {"source": "PAKS"}, "Did you mean PACS?"),
        ([], {"source": "PACS"}, "domainbed download"),
        ([], {"source": "DSADS"}, "not a dataset of those"),
        ([], {"source": "rows.csv"}, "rows.csv holds rows"),
        (["--groups", 2], {"source": "PACS"}, "--groups is for reading files"),
        ([], {}, "a/red/bad.png cannot be read"),
    ],
)
def test_bad_input_is_refused_and_leaves_nothing(embed, images, flags, options, message):
    Path("rows.csv").write_text("domain,label,x\na,b,1.5\na,c,2.5\n")
    Path("mystery.pth").touch()
    Path("images/a/red/bad.png").write_text("no image")
    assert message in embed(*flags, **options, status=2)
    assert [path for path in Path("data").glob("*") if path.is_dir()] == []


def test_its_flags_need_features(cli):
    assert "give --features too" in cli(
        "prepare", ".", "--name", "A", "--data_dir", "d", "--views", 1, status=2
    )
