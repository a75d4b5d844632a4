import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from domainbed import TrainConfig, catalog
from domainbed.__main__ import main
from domainbed.datasets.store import StoreWriter
from domainbed.sweeping.definition import Definition
from domainbed.sweeping.sweep_file import read_sweep_file
from tests.support import REPOSITORY
from tests.sweeping.helpers import ONE_DRAW, TOY_PLUGIN, runs, states

ABLATION = """
output_dir = "out"
plugins = ["toy_plugin.py"]
datasets = ["Toy"]
algorithms = ["ERM"]
test_envs = [0]
n_hparams = 1
n_trials = 1
steps = 9
save_model_every_checkpoint = true
device = "cpu"

[hparams]
lr = 0.01
weight_decay = 0.1

[[variant]]
name = "base"

[[variant]]
name = "fast"
single_test_envs = true
hparams = { lr = 0.5 }
"""


def test_a_file_plans_the_jobs_of_its_flags(sweep):
    flags = "--datasets DSADS --algorithms ERM ParetoDANN ParetoCORAL ADS ParetoADS --steps 2001 --single_test_envs"
    typed = sweep(
        "launch", *flags.split(), *ONE_DRAW, "--data_dir", "data", "--output_dir", "out", "--dry_run"
    )
    assert typed.out.startswith("20 jobs:")
    assert sweep("launch", "--dry_run", REPOSITORY / "sweeps/dsads.toml").out == typed.out


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Stand-ins for the prepared datasets that the shipped files name."""
    folder = tmp_path_factory.mktemp("data")
    prepared = {name: dataset.environments for name, dataset in catalog.EXTRA_DATASETS.items()}
    for name, environments in (prepared | dict.fromkeys(("SPSWHAR", "WISDM", "UMAFall"), "0123")).items():
        with StoreWriter(folder / name, "windows") as writer:
            for environment in environments:
                writer.add(environment, np.ones((2, 32, 3), np.float32), ["a", "b"], 0)
            writer.finish()
    for name in ("PACS_DINOv2", "PACS_ResNet18", "PACS_SigLIP", "Fifth_DINOv2", "Heart", "GasDrift"):
        with StoreWriter(folder / name, "features") as writer:
            for environment in "ACPS":
                writer.add(environment, np.ones((2, 8)), ["a", "b"])
            writer.finish()
    pictures = tmp_path_factory.mktemp("pictures")
    for shade, (environment, label) in enumerate(itertools.product("ACPS", "ab")):
        (pictures / environment / label).mkdir(parents=True)
        Image.new("RGB", (8, 8), (30 * shade, 0, 0)).save(pictures / environment / label / "0.png")
    assert not main(["prepare", str(pictures), "--data_dir", str(folder), "--name", "Fifth"])
    return folder


@pytest.mark.parametrize("file", sorted((REPOSITORY / "sweeps").rglob("*.toml")), ids=lambda file: file.name)
def test_every_shipped_file_passes_the_checks(sweep, data, file):
    Path("data").symlink_to(data)
    result = sweep("launch", file, *ONE_DRAW, "--dry_run")
    assert result.code == 0 and "Would launch" in result.out, result.err


def test_every_shared_flag_of_train_is_a_key():
    Path("sweep.toml").write_text(
        'log = ["tensorboard"]\ninit_from = "start"\nshared_init = true\ndata_on_device = "off"\nvald_alpha = 1'
    )
    config = Definition.from_options(read_sweep_file("sweep.toml").options).check()
    assert config == TrainConfig(
        log=["tensorboard"], init_from="start", shared_init=True, data_on_device="off", vald_alpha=1.0
    )


def test_variants_overlay_the_file_and_flags_overlay_both(sweep):
    Path("files").mkdir()
    shutil.copy(TOY_PLUGIN, "files")
    Path("files/ablation.toml").write_text(ABLATION)
    flags = ["files/ablation.toml", "--steps", 2, "--hparams", '{"batch_size": 4}', "--skip_confirmation"]
    assert sweep("launch", *flags, "--variants", "base").code == 0
    assert (states("out/base"), states("out/fast")) == (["done"], [])
    assert sweep("launch", *flags).out.startswith("4 jobs: 1 done, 0 incomplete, 3 not launched.")

    assert {"model_step0.pkl", "model_step1.pkl"} <= set(runs("out/base")[0].file_names())
    for variant, lr in {"base": 0.01, "fast": 0.5}.items():
        last = runs(f"out/{variant}")[0].records()[-1]
        assert json.loads(last["args"]["hparams"]) == {"lr": lr, "weight_decay": 0.1, "batch_size": 4}
        assert (last["step"], last["hparams"]["lr"]) == (1, lr)
    assert "  fast: 3 jobs: 3 done," in sweep("status", "--output_dir", "out").out
    assert sweep("status", "--output_dir", "out/base").out.startswith("1 job: 1 done,")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("steps = ", "TOML"),
        ("n_trails = 1", "n_trials"),
        ('steps = "5"', "steps"),
        ("n_trials = true", "n_trials"),
        ('single_test_envs = "false"', "single_test_envs"),
        ("algorithms = []", "algorithms"),
        ('test_envs = ["A"]', "test_envs"),
        ("data_dir = true", "data_dir"),
        ('eval = "quick"', "lean"),
        ("job_timeout = -1", "job_timeout"),
        ("slurm = 3", "slurm"),
        ("hparams = 3", "hparams"),
        ("[hparams]\nlr = 0.1\nsteps = 5", "steps"),
        ("[hparams]\nlr = 2020-01-01", "date"),
        ('[variant]\nname = "a"', "[[variant]]"),
        ("[[variant]]\nsteps = 1", "name"),
        ('[[variant]]\nname = "../a"', "../a"),
        ('[[variant]]\nname = "a"\n[[variant]]\nname = "A"', "two variants"),
        ('[[variant]]\nname = "a"\nworkers = 2', "workers"),
        ("shared_init = 1", "shared_init"),
        pytest.param("vald_alpha = " + "9" * 400, "vald_alpha", id="huge"),
        pytest.param("datasets = " + "[" * 5000 + "]" * 5000, "TOML", id="deep"),
        pytest.param("#" * 2**21, "1 MiB", id="long"),
        ("format_version = 2", "newer"),
    ],
)
def test_a_bad_file_gets_one_line(sweep, text, message):
    Path("sweep.toml").write_text(text)
    result = sweep("launch", "sweep.toml", "--output_dir", "out")
    assert result.code == 2 and message in result.err and result.err.count("\n") == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16"])
def test_a_file_reads_right_or_its_encoding_is_named(sweep, encoding):
    Path("sweep.toml").write_text('data_dir = "données"\r\n', encoding=encoding)
    if encoding.startswith("utf-8"):
        assert read_sweep_file("sweep.toml").options == {"data_dir": "données"}
    else:
        result = sweep("launch", "sweep.toml", "--output_dir", "out")
        assert result.code == 2 and "sweep.toml" in result.err and "UTF-8" in result.err
