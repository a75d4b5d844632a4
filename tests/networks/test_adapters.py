"""`lora_rank`, and leaning on the first weights."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch

import domainbed
from domainbed import algorithms, catalog, hparams_registry, networks
from domainbed.errors import DomainBedError
from domainbed.model_files import read_model_file, restore_algorithm
from domainbed.networks import adapters
from domainbed.runs.folder import RunFolder
from domainbed.training.loop import Interrupted
from tests.tiny_backbones import save_timm, save_transformer, write_images

VIT = {"backbone": "test_vit.safetensors", "lora_rank": 2}
X = torch.randn(4, 3, 32, 32, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def vit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_images(tmp_path / "data/PACS", domains="acps")
    return save_timm("test_vit.safetensors")


def train(hparams, output_dir="run", **flags):
    hparams = {"image_size": 32, "batch_size": 2, "lr": 0.01} | hparams
    flags = {"data_dir": "data", "dataset": "PACS", "steps": 3, "selection_scores": "off"} | flags
    domainbed.train(hparams=hparams, output_dir=output_dir, **flags)
    return read_model_file(f"{output_dir}/model.pkl")


def test_a_model_is_its_backbone_plus_the_products_of_its_adapters(vit):
    saved = train(VIT | {"backbone_statistics": "imagenet"})
    state = saved["model_dict"]
    own = {key: value for key, value in state.items() if not key.startswith("network.")}
    blocks, width = len(vit.blocks), vit.embed_dim
    assert sum(map(torch.numel, own.values())) == blocks * 2 * (width + 3 * width) + 2 * (width + 1) + 16
    for number, block in enumerate(vit.blocks):
        up, down = (state[f"featurizer.network.adapters.{number}.{factor}"] for factor in "BA")
        assert up.any()
        block.attn.qkv.weight.data += up @ down
    torch.testing.assert_close(restore_algorithm(saved).featurizer(X), vit(X), atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["dinov2", "clip", "siglip"])
def test_a_transformers_model_resumes_and_is_exported(cli, tmp_path, monkeypatch, kind):
    save_transformer(Path(kind), kind)
    hparams = {"backbone": f"hf:{kind}", "lora_rank": 2}
    whole = train(hparams, "whole")["model_dict"]
    with pytest.raises(Interrupted):
        train(hparams, stop_after=2)
    torch.testing.assert_close(train(hparams)["model_dict"], whole, atol=0, rtol=0)
    assert all(whole[f"featurizer.network.adapters.{number}.B"].any() for number in (0, 1))
    assert "needs the backbone hf:" in cli("export", "--input_dir", "run", "--output", "m")
    monkeypatch.chdir("data")
    assert len(domainbed.load(tmp_path / "m").predict("PACS/a")) == 6


def test_an_export_checks_its_backbone_and_follows_it(cli):
    train(VIT)
    cli("export", "--input_dir", "run", "--output", "m.safetensors", "--onnx")
    expected = domainbed.load("m.safetensors").probabilities(X)
    os.rename("test_vit.safetensors", "moved.safetensors")
    predict = ["predict", "m.safetensors", "data/PACS/a", "--output", "out.csv"]
    assert "--backbone" in cli(*predict, status=2)
    moved = domainbed.load("m.safetensors", backbone="moved.safetensors")
    np.testing.assert_array_equal(moved.probabilities(X), expected)
    save_timm("test_vit.safetensors", seed=1)
    assert "other features" in cli(*predict, status=2)
    with pytest.raises(DomainBedError, match="other features"):
        train(VIT, "next", init_from="run")
    with pytest.raises(DomainBedError, match="only adapters"):
        train({"backbone": "test_vit", "backbone_weights": "run/model.pkl"}, "other")


@pytest.mark.parametrize("unmoved", [{"lr": 0}, {"first_weights_share": 1}])
def test_a_run_starts_from_anothers_adapters(unmoved, capsys):
    first = restore_algorithm(train(VIT))
    again = restore_algorithm(train(VIT | unmoved, "next", init_from="run"))
    assert torch.equal(again.predict(X), first.predict(X))
    assert "untrained" not in "".join(capsys.readouterr())


def test_frozen_weights_that_an_algorithm_changes_are_kept():
    algorithm, new = (algorithms.ERM((3, 32, 32), 2, 1, VIT | {"lr": 0.01}) for _ in range(2))
    before = algorithm.state_dict().keys()
    algorithm.featurizer.network.norm.requires_grad_(True)
    algorithm.update([(X, torch.tensor([0, 1, 0, 1]))])
    state = algorithm.requires_grad_(False).state_dict()
    assert {key.rpartition("network.")[2] for key in state.keys() - before} >= {"norm.weight", "norm.bias"}
    new.load_state_dict(state)
    assert torch.equal(new.predict(X), algorithm.predict(X))


def test_check_algorithm_takes_a_backbone_with_adapters(cli):
    assert " 0 failed" in cli("check_algorithm", "ERM", "--hparams", json.dumps(VIT))


@pytest.mark.parametrize("algorithm", ["ERM", "ADS", "SagNet"])
def test_the_head_knows_the_sources_before_any_step(algorithm):
    train(VIT | {"lr": 0}, algorithm=algorithm, steps=1)
    (record,) = RunFolder("run").records()
    assert record["env0_in_acc"] == record["env0_out_acc"] == 1  # red against blue, in the target


def test_random_weights_are_made_again():
    saved = train({"backbone": "test_vit", "backbone_weights": "none", "lora_rank": 1})
    assert torch.equal(restore_algorithm(saved).predict(X), restore_algorithm(saved).predict(X))


@pytest.mark.parametrize(
    "name", ["vit_tiny_patch16_224", "vit_base_patch16_rpn_224", "swin_tiny_patch4_window7_224"]
)
def test_new_adapters_leave_the_features_alone_wherever_a_block_normalises(name):
    hparams = {"backbone": name, "backbone_weights": "none"}
    torch.manual_seed(0)
    plain = networks.ResNet((3, 32, 32), hparams).eval()
    torch.testing.assert_close(networks.ResNet((3, 32, 32), hparams | {"lora_rank": 1})(X), plain(X))


def test_domainbeds_dinov2_takes_them_too():
    hparams = {"backbone": "vit_small_patch14_dinov2", "backbone_weights": "none", "lora_rank": 1}
    network = networks.DinoV2((3, 28, 28), hparams)
    network(torch.randn(1, 3, 28, 28)).sum().backward()
    assert sum(each.grad is not None for each in network.parameters()) == 24 == len(network.state_dict()) - 1


def stepped(name):
    hparams = hparams_registry.default_hparams(name, "PACS") | VIT | {"batch_size": 4, "lr": 0.01}
    hparams |= {
        "linear_steps": -1,
        "d_steps_per_g_step": 0,
        "d_steps_per_g": 0,
        "ads_pool": 8,
        "optd_size": 8,
    }
    hparams |= {
        "tau": 0.5,
        "gile_width": 16,
        "mlp_width": 8,
        "ads_second_order": name == "ADS",
    }
    hparams |= {key: 0 for key in hparams if key.endswith("iters")}
    torch.manual_seed(0), np.random.seed(0)
    algorithm = algorithms.get_algorithm_class(name)((3, 32, 32), 2, 2, hparams)
    frozen = [(each, each.clone()) for each in algorithm.parameters() if not each.requires_grad]
    for _ in range(2):
        algorithm.update([(X, torch.tensor([0, 1, 0, 1])), (X.flip(3), torch.tensor([0, 1, 1, 0]))])
    assert frozen and all(torch.equal(*pair) for pair in frozen)
    return algorithm.state_dict()


@pytest.mark.parametrize("name", [*catalog.ALGORITHMS, "MIRO", "SAM", "SAGM"])
def test_every_algorithm_trains_the_adapters_and_not_the_backbone(name):
    assert any(value.any() for key, value in stepped(name).items() if key.endswith(".B"))


@pytest.mark.parametrize("name", ["ERM", "ADS", "MLDG", "IGA", "SAM"])
def test_running_layers_again_changes_no_gradient(name, monkeypatch):
    recomputed = stepped(name)
    monkeypatch.setattr(adapters, "checkpoint", lambda module, x, use_reentrant: module(x))
    torch.testing.assert_close(recomputed, stepped(name))


@pytest.mark.parametrize(
    ("hparams", "cause"),
    [
        ({"backbone": "test_resnet", "backbone_weights": "none"}, "has none"),
        (
            {"backbone": "eva02_tiny_patch14_224", "backbone_weights": "none", "image_size": 28},
            "would do nothing",
        ),
        ({"freeze_backbone": True}, "only one"),
        ({"lora_rank": 65}, "at most 64"),
        ({"backbone": "", "network": "MNIST_CNN"}, "pretrained image models"),
    ],
)
def test_what_cannot_be_adapted_is_refused(hparams, cause):
    with pytest.raises(DomainBedError, match=cause):
        train(VIT | hparams)


def test_adapters_have_their_own_learning_rate_and_need_images():
    run = domainbed.train(
        data_dir="data", dataset="PACS", hparams=VIT | {"image_size": 32}, steps=1, output_dir="r"
    )
    assert run.records()[0]["hparams"]["lr"] == 2e-4
    with pytest.raises(DomainBedError, match=r"lora_rank.*image"):
        domainbed.train(dataset="SimulatedWearable", hparams={"lora_rank": 2}, output_dir="other")


@pytest.mark.parametrize("hparams", [VIT, VIT | {"lora_rank": 0}, VIT | {"weight_average": "ema"}])
def test_a_share_of_the_first_weights_moves_every_layer_in_proportion(hparams):
    def layers(name, **changes):
        state = train(hparams | changes, name)["model_dict"]
        factors = [state.get(f"featurizer.network.adapters.0.{factor}") for factor in "BA"]
        qkv = (
            factors[0] @ factors[1]
            if hparams["lora_rank"]
            else state["featurizer.network.blocks.0.attn.qkv.weight"]
        )
        return torch.cat([qkv.flatten(), state["classifier.weight"].flatten()])

    first, last = layers("first", lr=0), layers("last")
    torch.testing.assert_close(layers("between", first_weights_share=0.25), 0.25 * first + 0.75 * last)
