import json
import subprocess
import sys

import pytest
import torch

from domainbed import DomainBedError, catalog, datasets
from domainbed.scripts import train
from tests.datasets.support import image_tree, write_files
from tests.support import REPOSITORY

GENERATED = ("Debug28", "Debug224", "SimulatedWearable")


@pytest.mark.parametrize("name", datasets.DATASETS)
def test_every_name_is_a_class_with_its_environments(name):
    assert datasets.get_dataset_class(name) is vars(datasets)[name]
    assert datasets.num_environments(name) == len(catalog.DATASETS[name].environments)


@pytest.mark.parametrize("name", [name for name in datasets.DATASETS if name not in GENERATED])
def test_a_missing_dataset_says_how_to_get_it(name, tmp_path):
    folder = tmp_path / "my data"
    with pytest.raises(DomainBedError) as raised:
        datasets.get_dataset_class(name)(str(folder), [0], {})
    assert f"`domainbed download --data_dir '{folder}' --datasets {name}`" in str(raised.value)
    assert not folder.exists()
    with pytest.raises(DomainBedError, match="needs --data_dir"):
        datasets.get_dataset_class(name)(None, [0], {})


@pytest.mark.parametrize("name", GENERATED)
def test_generated_datasets_describe_themselves(name):
    dataset = datasets.get_dataset_class(name)(None, [0], {})
    assert dataset[0][0][0].shape == dataset.input_shape
    assert (len(dataset.class_names), len(dataset.channel_names)) == (
        dataset.num_classes,
        dataset.input_shape[0],
    )
    assert dataset.preprocessing["kind"] and dataset.data_fingerprint


def test_an_assigned_class_is_found(monkeypatch):
    stand_in = type("StandIn", (), {"ENVIRONMENTS": ["a", "b"]})
    for name in ("Mine", "PACS"):
        monkeypatch.setattr(datasets, name, stand_in, raising=False)
        assert datasets.num_environments(name) == 2


@pytest.mark.parametrize("name", ["Nothing", "catalog", "Path", "MultipleDomainDataset"])
def test_other_names_are_unknown(name):
    with pytest.raises(NotImplementedError, match="unknown dataset"):
        datasets.get_dataset_class(name)


def test_importing_stays_light():
    heavy = ("torchvision", "timm", "pandas", "scipy", "wilds", "gdown", "matplotlib")
    code = f"import sys, domainbed.datasets; print([name for name in {heavy} if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_the_simulation_ignores_the_seed_and_shifts_between_domains():
    state = torch.get_rng_state()
    dataset = datasets.SimulatedWearable(None, [0], {})
    assert torch.equal(state, torch.get_rng_state())
    torch.manual_seed(5)
    assert torch.equal(dataset[3].inputs, datasets.SimulatedWearable(None, [1], {})[3].inputs)

    def features(domain):
        return torch.cat([domain.inputs.mean(1), domain.inputs.std(1)], 1)

    def accuracy(domain, rows):  # of the nearest neighbour among domain 0's even recordings
        known = dataset[0].recordings % 2 == 0
        nearest = torch.cdist(features(domain)[rows], features(dataset[0])[known]).argmin(1)
        return (dataset[0].labels[known][nearest] == domain.labels[rows]).float().mean()

    at_home, *away = (accuracy(domain, domain.recordings % 2 == 1) for domain in dataset)
    assert 2 / 6 < sum(away) / 3 < at_home - 0.1


def train_example(tmp_path, name, *flags):
    plugin = REPOSITORY / "examples/my_dataset.py"
    flags = [
        "--plugins",
        plugin,
        "--dataset",
        name,
        "--test_envs",
        1,
        "--output_dir",
        tmp_path / "run",
        *flags,
    ]
    assert train.main([str(flag) for flag in flags]) == 0
    return json.loads((tmp_path / "run/results.jsonl").read_text().splitlines()[-1])["env1_in_acc"]


def test_the_example_of_tensors_trains(tmp_path):
    assert train_example(tmp_path, "RotatedMoons", "--steps", 101) > 0.85


def test_the_example_of_image_folders_trains(tmp_path, data_dir):
    files = image_tree("birds/", ["drawing", "photo", "toy"], count=5)
    write_files(data_dir, {path: files[f"birds/toy/{path.split('/')[2]}/0.png"] for path in files})
    network = {"backbone": "test_resnet", "backbone_weights": "none"}
    hparams = json.dumps({**network, "image_size": 32, "batch_size": 8, "lr": 3e-3})
    assert train_example(tmp_path, "Birds", "--data_dir", data_dir, "--steps", 51, "--hparams", hparams) == 1
