"""Heads from the classes' names, against what transformers computes."""

import contextlib
import os
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import domainbed
from domainbed import algorithms, catalog, networks
from domainbed.datasets.store import Store, StoreWriter
from domainbed.errors import DomainBedError
from domainbed.features.embedder import Embedder
from domainbed.formats import pixels as imagenet
from domainbed.model_files import read_model_file, restore_algorithm
from domainbed.networks import hugging_face
from domainbed.networks.class_texts import NoHead, class_texts
from domainbed.runs.config import TrainConfig
from domainbed.training.data import load_data
from domainbed.training.initial_weights import build_algorithm
from domainbed.training.resolving import resolve_config
from domainbed.training.splits import make_splits
from tests.tiny_backbones import MEAN, STD, pixels, save_image_text_model, save_transformer

SIGLIP = "google/siglip-base-patch16-224"


def train(**flags):
    defaults = {"data_dir": "data", "dataset": "Mine", "output_dir": "run", "steps": 1}
    return domainbed.train(**defaults | flags)


def theirs(model, tokenizer, texts, paths):
    length = model.config.text_config.max_position_embeddings
    tokens = tokenizer(texts, padding="max_length", max_length=length, return_tensors="pt")
    with torch.no_grad():
        return model(**tokens, pixel_values=pixels(paths, MEAN, STD))


@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_zero_shot_gives_the_models_probabilities_without_its_text_tower(
    embed, images, cli, monkeypatch, kind
):
    expected = theirs(
        *save_image_text_model(Path(kind), kind), ["a photo of a blue", "a photo of a red"], images
    )
    embed(backbone=f"hf:{kind}")
    np.testing.assert_allclose(Store.open("data/Mine").inputs(0), expected.image_embeds[:6], atol=1e-4)
    assert "head from text reads" in embed("--image_size", 48, backbone=f"hf:{kind}", name="Larger")
    train(algorithm="ZeroShot", steps=3)
    monkeypatch.delattr(hugging_face, "embed_texts")
    cli("export", "--input_dir", "run", "--output", "m")
    found = domainbed.load("m").predict("images/a").filter(like="p_")
    np.testing.assert_allclose(found, expected.logits_per_image[:6].softmax(1), atol=1e-3)


@pytest.mark.parametrize("kind", ["clip", "siglip"])
@pytest.mark.parametrize(
    ("algorithm", "hparams"), [("ZeroShot", {}), ("ERM", {"text_head": True}), ("CORAL", {"lora_rank": 2})]
)
def test_a_run_on_images_starts_from_text_too(images, cli, kind, algorithm, hparams):
    expected = theirs(*save_image_text_model(Path(kind), kind), ["a blue", "a red"], images)
    cli("prepare", "images", "--data_dir", "data", "--name", "Mine")
    hparams = hparams | {
        "backbone": f"hf:{kind}",
        "text_prompt": "a {}",
        "image_size": 32,
        "batch_size": 2,
        "lr": 0,
    }
    train(algorithm=algorithm, hparams=hparams)
    logits = restore_algorithm(read_model_file("run/model.pkl")).predict(
        pixels(images, imagenet.MEAN, imagenet.STD)
    )
    torch.testing.assert_close(logits.softmax(1), expected.logits_per_image.softmax(1), atol=1e-3, rtol=0)


def test_a_fine_tuned_tower_makes_features_and_is_not_mixed_up_with_an_ordinary_one(embed, images, cli):
    save_image_text_model(Path("clip"), "clip")
    cli("prepare", "images", "--data_dir", "data", "--name", "Mine")
    hparams = {"backbone": "hf:clip", "image_size": 32, "batch_size": 2, "text_head": True}
    train(hparams=hparams)
    assert "16 features" in embed("--backbone_weights", "run/model.pkl", backbone="hf:clip", name="Tuned")
    with pytest.raises(DomainBedError, match='"text_head": true'):
        train(hparams=hparams | {"text_head": False}, init_from="run", output_dir="next")


def test_new_texts_reuse_the_features_and_change_the_fingerprint(embed, images, monkeypatch):
    model, tokenizer = save_image_text_model(Path("siglip"), "siglip")
    embed("--views", 1, backbone="hf:siglip")
    before = Store.open("data/Mine")
    inputs, views = before.inputs(2).copy(), before.views(2).copy()
    monkeypatch.delattr(Embedder, "__call__")
    texts = ["--prompts", "a {}", "photo of {}", "--class_texts", "blue=red blue"]
    embed("--views", 1, "--overwrite", *texts, backbone="hf:siglip")
    after = Store.open("data/Mine")
    assert np.array_equal(after.inputs(2), inputs) and np.array_equal(after.views(2), views)
    assert after.fingerprint != before.fingerprint and after.class_names == ["blue", "red"]
    vectors = theirs(model, tokenizer, ["a red blue", "photo of red blue"], images).text_embeds.sum(0)
    np.testing.assert_allclose(after.text_head()[0], np.exp(3) * vectors / vectors.norm(), atol=1e-3)


@pytest.mark.parametrize(
    ("labels", "texts"),
    [
        (["0", "1", "2"], None),
        (["A", "B"], None),
        (["classA", "class_b"], None),
        (["1_dollar", "5_dollar", "SmallCoin"], ["1 dollar", "5 dollar", "small coin"]),
        (["n020-Chihuahua", "n021-Pug"], ["chihuahua", "pug"]),
        (["class_0", "class_1", "class_2"], None),
        (["n01440764", "n01443537"], None),
        (["001.Black_Tern", "002.Sooty_Albatross"], ["black tern", "sooty albatross"]),
        (
            ["Boeing 737", "Boeing 747", "Cessna", "Concorde"],
            ["boeing 737", "boeing 747", "cessna", "concorde"],
        ),
        (["猫", "犬"], ["猫", "犬"]),
    ],
)
def test_which_labels_are_names(labels, texts):
    with pytest.raises(NoHead) if texts is None else contextlib.nullcontext():
        assert class_texts(labels, {}) == texts


def test_numbers_get_an_ordinary_head_until_they_are_named(embed, images):
    save_image_text_model(Path("siglip"), "siglip")
    for domain in Path("images").iterdir():
        (domain / "blue").rename(domain / "0"), (domain / "red").rename(domain / "1")
    assert "--class_texts" in embed(backbone="hf:siglip")
    assert "text_head" not in train().records()[0]["hparams"]
    with pytest.raises(DomainBedError, match=r"ZeroShot needs.*--class_texts"):
        train(algorithm="ZeroShot", output_dir="none")
    assert "leaves out the class 1" in embed(
        "--overwrite", "--class_texts", "0=blue", backbone="hf:siglip", status=2
    )
    embed("--overwrite", "--class_texts", "0=blue", "1=red", backbone="hf:siglip")
    assert Store.open("data/Mine").preprocessing["class_texts"] == ["blue", "red"]


@pytest.mark.parametrize(
    ("flags", "backbone", "cause"),
    [
        (["--prompts", "a photo"], "siglip", "needs {}"),
        (["--prompts", "{} " + "a " * 70], "siglip", "64 tokens"),
        (["--class_texts", "bleu=sky"], "siglip", "Did you mean blue?"),
        (["--class_texts", "blue=red"], "siglip", "two classes"),
        (["--class_texts", "blue=C++", "red=C#"], "siglip", "two classes"),
        (["--prompts", "a {}"], "dinov2", "text tower"),
        (["--prompts", "a {}"], "clip", "tokenizer"),
    ],
)
def test_bad_texts_are_refused_before_any_image_is_embedded(embed, images, flags, backbone, cause):
    (save_image_text_model if backbone == "siglip" else save_transformer)(Path(backbone), backbone)
    assert cause in embed(*flags, backbone=f"hf:{backbone}", status=2)
    assert [path for path in Path("data").glob("*") if path.is_dir()] == []


@pytest.fixture(scope="module")
def made_up(tmp_path_factory):
    """A data folder of unit features that share a direction, as real ones do; the inputs; their logits."""
    folder, random = tmp_path_factory.mktemp("data"), np.random.default_rng(0)
    vectors = random.standard_normal((125, 32)) + random.standard_normal(32)
    vectors = (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)
    head, inputs = 50 * vectors[:5], vectors[5:]
    with StoreWriter(folder / "Mine", "features") as writer:
        for domain, rows in zip("abcd", np.split(inputs, 4)):
            writer.add(domain, rows, [f"c{row % 5}" for row in range(30)])
        writer.add_text_head(head)
        writer.finish(preprocessing={"class_texts": list("vwxyz")})
    return folder, torch.from_numpy(inputs), torch.from_numpy(inputs @ head.T)


def first_logits(made_up, algorithm, **hparams):
    folder, x, _ = made_up
    resolved = resolve_config(
        TrainConfig(data_dir=folder, dataset="Mine", algorithm=algorithm, hparams=hparams)
    )
    data = load_data(resolved.config, resolved.dataset_class, resolved.hparams)
    training = make_splits(data, resolved.config, torch.device("cpu")).training
    built = build_algorithm(resolved.algorithm_class, resolved.config, resolved.hparams, data, training)
    return built.eval().predict(x).detach()


@pytest.mark.parametrize("name", [*catalog.ALGORITHMS, "SAM", "SAGM", "ZeroShot"])
def test_every_algorithm_begins_with_the_zero_shot_predictions(made_up, name):
    agreement = (first_logits(made_up, name).argmax(1) == made_up[2].argmax(1)).float().mean()
    assert agreement >= (0.5 if name == "URM" else 1)  # URM passes its features through tanh


def test_other_heads_begin_there_too_and_an_ordinary_one_can_be_asked_for(made_up):
    class OwnLayers(algorithms.Algorithm):
        def __init__(self, input_shape, num_classes, num_domains, hparams):
            super().__init__(input_shape, num_classes, num_domains, hparams)
            self.body, self.top = networks.Featurizer(input_shape, hparams), nn.Linear(32, num_classes)

        def update(self, minibatches, unlabeled=None):
            return {}

        def predict(self, x):
            return self.top(self.body(x))

    expected = made_up[2].softmax(1)
    for name, hparams in (("OwnLayers", {}), ("ERM", {}), ("ERM", {"network": "LinearProbe"})):
        torch.testing.assert_close(
            first_logits(made_up, name, **hparams).softmax(1), expected, atol=1e-4, rtol=0
        )
    assert torch.equal(first_logits(made_up, "ERM", nonlinear_classifier=True).argmax(1), expected.argmax(1))
    for hparams in ({"text_head": False}, {"network": "MLP"}):
        assert first_logits(made_up, "ERM", **hparams).softmax(1).max() < 0.9 < expected.max()


@pytest.mark.parametrize("algorithm", ["ParetoCORAL", "ParetoDANN", "ADS"])
def test_guided_algorithms_and_ads_have_features_to_change(made_up, algorithm):
    folder, x, _ = made_up
    run = train(data_dir=folder, algorithm=algorithm, steps=4, hparams={"pareto_every": 1})
    features = restore_algorithm(read_model_file("run/model.pkl")).featurizer(x)
    assert not torch.allclose(features, x * 32**0.5, atol=1e-4)
    assert not run.records()[-1].get("pareto_skipped")


def test_a_copy_of_the_first_weights_is_of_the_head_and_a_prompt_cannot_be_ignored(made_up):
    class HeldNearStart(algorithms.ERM):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.anchors = [each.detach().clone() for each in self.parameters()]

        def penalties(self, batch):
            return {
                "anchor": sum(
                    (own - first).square().sum() for own, first in zip(self.parameters(), self.anchors)
                )
            }

    assert train(data_dir=made_up[0], algorithm="HeldNearStart").records()[0]["anchor_loss"] == 0
    with pytest.raises(DomainBedError, match="--prompts"):
        train(data_dir=made_up[0], hparams={"text_prompt": "a {}"}, output_dir="other")


def test_real_siglip_gives_transformers_probabilities(shared, cli):
    import transformers

    try:
        model = transformers.AutoModel.from_pretrained(SIGLIP)
        processor = transformers.AutoProcessor.from_pretrained(SIGLIP)
    except OSError as error:
        pytest.skip(f"{SIGLIP} cannot be had: {error}")
    classes = ["dog", "horse", "person"]
    with tarfile.open(shared("data/pacs-sample.tar.gz")) as archive:
        firsts = {os.path.dirname(each.name): each for each in archive if each.isfile()}
        wanted = [f"PACS/{domain}/{name}" for domain in ("cartoon", "sketch") for name in classes]
        archive.extractall(".", [firsts[name] for name in wanted], filter="data")
    cli("prepare", "PACS", "--data_dir", "data", "--name", "Mine", "--features", f"hf:{SIGLIP}")
    train(algorithm="ZeroShot", holdout_fraction=0)
    cli("export", "--model_file", "run/model.pkl", "--output", "m")
    found = domainbed.load("m").predict("PACS/sketch").filter(like="p_").to_numpy()

    pictures = [Image.open(firsts[name].name).convert("RGB") for name in wanted[3:]]
    texts = [f"a photo of a {name}" for name in classes]
    with torch.no_grad():
        inputs = processor(text=texts, images=pictures, padding="max_length", return_tensors="pt")
        expected = model(**inputs).logits_per_image.softmax(1).numpy()
    # Relative, so that the small ones count too. The two libraries round a resized pixel differently.
    np.testing.assert_allclose(found, expected, rtol=0.05, atol=1e-6)
