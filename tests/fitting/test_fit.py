"""`domainbed fit` and `domainbed.Classifier`, from start to end on small made-up data."""

import pickle
import re
import shutil
import tarfile

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from sklearn.model_selection import GroupKFold, cross_val_score

import domainbed
from domainbed.datasets.store import StoreWriter
from domainbed.fitting import procedure, report
from domainbed.model_files import read_model_file, restore_algorithm

CLASSES = ["<b>still</b>", "=moving"]
SIGNS = """
import torch
from torch.utils.data import TensorDataset
from domainbed.datasets import MultipleDomainDataset

class Signs(MultipleDomainDataset):
    ENVIRONMENTS, FAMILY = ["a", "b"], "tables"

    def __init__(self, root, test_envs, hparams):
        super().__init__()
        with open(f"{root}/sign.txt") as file:
            self.data_fingerprint = sign = file.read()
        self.input_shape, self.num_classes = (2,), 2
        inputs = torch.randn(2, 100, 2, generator=torch.Generator().manual_seed(0))
        self.datasets = [TensorDataset(x, (int(sign) * x[:, 0] > 0).long()) for x in inputs]
"""


def table(seed=0):
    """Six subjects of 30 rows. The first column tells the class, with noise."""
    random = np.random.default_rng(seed)
    y, subjects = np.arange(180) % 2, np.repeat(range(6), 30)
    x = random.normal(size=(180, 3)).astype(np.float32)
    x[:, 0] += 3 * y
    return x, np.array(CLASSES)[y], subjects


def write(folder, x, y, subjects):
    with StoreWriter(folder / "T", "table") as writer:
        for group in range(3):
            own = subjects // 2 == group
            writer.add(f"group{group}", x[own], y[own], subjects=[f"s{each}" for each in subjects[own]])
        writer.finish(channel_names=list("abc"))


def fit_flags(folder):
    settings = ["--steps", 25, "--recipes", "mlp", "linear", "trees", "--device", "cpu", "--workers", 2]
    return [
        "fit",
        "--data_dir",
        folder,
        "--dataset",
        "T",
        "--output",
        folder / "model.safetensors",
        *settings,
    ]


def fold_model(folder, held_out):
    return read_model_file(folder / f"model_runs/fit/T_test_envs_{held_out}/model.pkl")


def test_the_estimate_comes_from_folds_that_never_saw_their_domain(tmp_path, cli):
    x, y, subjects = table()
    write(first := tmp_path / "first", x, y, subjects)
    said = cli(*fit_flags(first))
    model = domainbed.load(first / "model.safetensors")
    correct = np.zeros(180, bool)
    for group in range(3):
        own, fold = subjects // 2 == group, fold_model(first, group)
        assert all(member["args"]["test_envs"] == [group] for member in fold["members"])
        with torch.no_grad():
            predicted = restore_algorithm(fold).predict(torch.from_numpy(x[own])).argmax(1)
        correct[own] = np.array(model.class_names)[predicted] == y[own]
    expected, found = model.description["expected_accuracy"], model.description["estimate"]
    assert expected == pytest.approx(correct.mean()) and expected > 0.8
    assert found["by_subject"] == pytest.approx(
        {f"s{each}": correct[subjects == each].mean() for each in range(6)}
    )
    assert (
        f"new domain: {expected:.1%}" in said and "Over 6 held-out subjects" in said and "warning" not in said
    )
    assert model.algorithm.temperature.item() == pytest.approx(found["temperature"])
    assert model.predict(pd.DataFrame(x, columns=list("abc")).assign(label=y)).attrs["accuracy"] > 0.85
    page = (first / "model.html").read_text()
    assert f"{100 * expected:.1f}%" in page and "&lt;b&gt;still" in page and CLASSES[0] not in page
    assert "scores 50.0%" in said and "NO BETTER" not in said and "Do not rely" not in page
    worse = model.description | {"estimate": found | {"beats_baseline": False}}
    assert "NO BETTER" in " ".join(report.summary_lines(worse)) and "Do not rely" in report.page(worse, "")

    records = {
        file: file.stat().st_mtime_ns for file in first.glob("model_runs/[rf][ai][cn]*/*/results.jsonl")
    }
    assert f"{expected:.1%}" in cli(*fit_flags(first))
    assert len(records) > 12 and all(file.stat().st_mtime_ns == time for file, time in records.items())

    # Another first group, with other labels: the fold that holds it out must not change by a bit.
    x[:60], y[:60] = 5 * table(seed=1)[0][:60], y[:60][::-1].copy()
    write(second := tmp_path / "second", x, y, subjects)
    cli(*fit_flags(second), "--test_envs", 0, "--skip_estimate")
    ours, theirs = fold_model(first, 0), fold_model(second, 0)
    assert ours["model_dict"].keys() == theirs["model_dict"].keys()
    assert all(torch.equal(value, theirs["model_dict"][key]) for key, value in ours["model_dict"].items())
    description = domainbed.load(second / "model.safetensors").description
    assert description["expected_accuracy"] is None and description["fit"]["test_accuracies"]["group0"] < 0.5


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--dataset", "U"], "no prepared dataset of that name"),
        (["--recipes", "tree"], "Did you mean trees?"),
        (["--budget", "soon"], "--budget must be"),
        (["--test_envs", 0, 1, 2], "leaves no environment"),
        (["--steps", 0], "--steps must be"),
        (["--seed", -1], "--seed must be"),
        (["--command_launcher", "dummy"], "its launcher must run them"),
        (["--output", "{}/T/dataset.json"], "own files"),
        (["--report", "{}/model.safetensors"], "need different names"),
    ],
)
def test_bad_input_is_refused_before_any_run(tmp_path, cli, flags, words):
    write(tmp_path, *table())
    assert words in cli(*fit_flags(tmp_path), *(str(word).format(tmp_path) for word in flags), status=2)
    assert not list(tmp_path.glob("model*"))


def test_a_seed_repeats_its_model_and_shares_no_run_with_another(tmp_path, cli):
    x, y, subjects = table()
    write(tmp_path, x, y, subjects)

    def fitted(seed, work_dir):
        flags = ["--recipes", "mlp", "--skip_estimate", "--seed", seed, "--work_dir", tmp_path / work_dir]
        cli(*fit_flags(tmp_path), *flags)
        return domainbed.load(tmp_path / "model.safetensors").predict(x)

    first, second = fitted(0, "both"), fitted(1, "both")
    assert not first.equals(second) and second.equals(fitted(1, "alone"))
    runs = [len(list(tmp_path.glob(f"{work_dir}/final_*/*/done"))) for work_dir in ("both", "alone")]
    assert runs == [4, 2]  # the one network is trained twice


def test_it_is_a_scikit_learn_classifier(tmp_path):
    x, y, subjects = table()
    windows = np.repeat(x[:, :, None], 16, axis=2) + np.random.default_rng(0).normal(0, 0.1, (180, 3, 16))
    labels = np.where(y == CLASSES[0], 10, 9)  # which sort otherwise as text
    classifier = domainbed.Classifier(recipes=["trees"], device="cpu")
    scores = cross_val_score(
        classifier, windows, labels, groups=subjects, cv=GroupKFold(2), error_score="raise"
    )
    assert scores.min() > 0.8

    frame = pd.DataFrame(x, columns=list("abc"))
    with pytest.raises(domainbed.DomainBedError, match="channel_names"):
        classifier.set_params(channel_names=list("bax")).fit(frame, y)
    classifier.set_params(budget="1h", channel_names=list("cab")).fit(frame, y, groups=subjects // 3)
    assert 0.8 < classifier.expected_accuracy_ < 1 and list(classifier.classes_) == CLASSES
    frame.to_csv(tmp_path / "t.csv")
    with pytest.raises(domainbed.DomainBedError, match="exists and is not a model"):
        classifier.save(tmp_path / "t.csv")
    with pytest.raises(domainbed.DomainBedError, match="units"):
        classifier.predict(1000 * frame)
    classifier.save(tmp_path / "model")
    table_of_file = domainbed.load(tmp_path / "model").predict(frame[list("cba")])
    assert list(table_of_file["label"]) == list(pickle.loads(pickle.dumps(classifier)).predict(frame))


@pytest.mark.parametrize("name", ["model.safetensors", "model.html"])
def test_a_users_own_file_is_not_replaced(tmp_path, cli, name):
    write(tmp_path, *table())
    own = (
        safetensors.torch.save({"w": torch.ones(1)})
        if "safe" in name
        else b"<!DOCTYPE html>\n<p>my notes</p>"
    )
    (tmp_path / name).write_bytes(own)
    assert name in cli(*fit_flags(tmp_path), status=2)
    assert (tmp_path / name).read_bytes() == own and not (tmp_path / "model_runs").exists()


def test_data_that_is_prepared_again_in_mid_fit_gives_no_model(tmp_path, cli, monkeypatch):
    x, y, subjects = table()
    write(tmp_path, x, y, subjects)

    def prepare_again(message):
        if message.startswith("Predicting"):
            shutil.rmtree(tmp_path / "T")
            write(tmp_path, x, y[::-1], subjects)

    monkeypatch.setattr(procedure, "note", prepare_again)
    assert "changed while fit" in cli(*fit_flags(tmp_path), "--recipes", "trees", status=2)
    assert not (tmp_path / "model.safetensors").exists()


def test_a_plugins_new_fingerprint_trains_again(tmp_path, cli):
    (tmp_path / "signs.py").write_text(SIGNS)
    flags = [
        "--plugins",
        tmp_path / "signs.py",
        "--data_dir",
        tmp_path,
        "--dataset",
        "Signs",
        "--skip_estimate",
    ]
    for sign in (1, -1):
        (tmp_path / "sign.txt").write_text(str(sign))
        cli("fit", *flags, "--recipes", "trees", "--device", "cpu", "--output", tmp_path / "m")
        assert domainbed.load(tmp_path / "m").probabilities([[sign, 0], [-sign, 0]]).argmax(1).tolist() == [
            1,
            0,
        ]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda x, y, groups: (x, y, np.where(groups, groups, np.nan)), "groups is missing for 30"),
        (lambda x, y, groups: (x, y, [None, *groups[1:].astype(str)]), "groups is missing for 1"),
        (lambda x, y, groups: (np.c_[x, np.where(y == y[0], 7, 3)], y, groups), "leaks"),
        (lambda x, y, groups: (np.tile(x[:90], (2, 1)), y, groups), "repeats"),
        (lambda x, y, groups: (x, np.arange(180), groups), "regression"),
    ],
)
@pytest.mark.filterwarnings("ignore:The number of unique classes")
def test_the_classifier_refuses_what_would_flatter_it(change, cause):
    with pytest.raises(domainbed.DomainBedError, match=f"(?i){cause}"):
        domainbed.Classifier(recipes=["trees"]).fit(*change(*table()))


def test_real_hapt_from_its_files_to_a_new_persons_segments(tmp_path, cli, shared):
    with tarfile.open(shared("data/hapt.tar.xz")) as archive:
        for member in archive:
            if re.search(r"RawData/(.*_user0[1-4]|.*exp09_user05|labels)\.txt", member.name):
                folder = tmp_path / ("new" if "user05" in member.name else "raw")
                folder.mkdir(exist_ok=True)
                (folder / member.name.rpartition("/")[2]).write_bytes(archive.extractfile(member).read())
    cli("prepare", tmp_path / "raw", "--recipe", "HAPT", "--name", "H", "--data_dir", tmp_path)
    short = ["--steps", 100, "--recipes", "wearable", "trees", "--skip_estimate", "--device", "cpu"]
    cli("fit", "--data_dir", tmp_path, "--dataset", "H", "--output", tmp_path / "model", *short)
    said = cli(
        "predict",
        tmp_path / "model",
        tmp_path / "new",
        "--recipe",
        "HAPT",
        "--labels",
        tmp_path / "raw/labels.txt",
        "--segments",
        tmp_path / "s.csv",
    )
    assert "warning" not in said

    segments = pd.read_csv(tmp_path / "s.csv")
    truth = pd.read_csv(
        tmp_path / "raw/labels.txt", sep=" ", names=["experiment", "user", "label", "first", "last"]
    )
    truth = truth.query("experiment == 9 and label <= 6")
    middles = (truth["first"] + truth["last"]) / 2 / 50
    found = segments["label"].to_numpy()[segments["end"].searchsorted(middles)]
    assert (found == truth["label"]).mean() > 0.7 and len(segments) < 2.5 * len(truth)
