"""The built-in datasets' classes have names, though their files and stores have numbers."""

import json

import numpy as np
import pytest

import domainbed
from domainbed.datasets import find_dataset
from domainbed.datasets.store import Store, StoreWriter
from domainbed.model_files import read_model_file
from domainbed.preparing.recipe import read_recipe


def stored(folder, labels, pattern):
    with StoreWriter(folder, "windows") as writer:
        writer.add("a", np.zeros((len(labels), 4, 1)), labels)
        writer.finish(preprocessing={"pattern": pattern})
    return find_dataset(folder.name, folder.parent)(folder.parent, [], {})


@pytest.mark.parametrize(
    ("name", "names"),
    [
        ("HAPT", {"1": "walking", "4": "sitting", "6": "laying"}),
        ("EMG", {"1": "hand at rest", "6": "ulnar deviation"}),
        ("UTDMHAD", {"2": "swipe right", "11": "draw triangle", "22": "jogging in place", "27": "squat"}),
        ("MotionSense", {"dws": "downstairs", "std": "standing", "wlk": "walking"}),
    ],
)
def test_names_follow_the_labels_and_a_users_own_data_keeps_its_own(tmp_path, name, names):
    pattern = read_recipe(name)["pattern"]
    assert stored(tmp_path / name, names, pattern).class_names == list(names.values())
    assert stored(tmp_path / "Mine", names, pattern).class_names == list(names)
    assert stored(tmp_path / "own" / name, names, None).class_names == list(names)


def test_raw_numbers_are_scored_and_a_model_of_numbered_classes_still_fits(tmp_path, cli):
    random, raw = np.random.default_rng(0), tmp_path / "raw"
    for subject in ("01", "10", "19", "28"):
        (raw / subject).mkdir(parents=True)
        rows = np.c_[np.arange(2000), random.normal(size=(2000, 2)), np.repeat([1, 3], 1000)]
        file = raw / subject / "1_raw_data_a.txt"
        np.savetxt(file, rows, "%g", "\t", header="time\tchannel1\tchannel2\tclass", comments="")
    cli("prepare", raw, "--recipe", "EMG", "--name", "EMG", "--data_dir", tmp_path)
    assert Store.open(tmp_path / "EMG").class_names == ["1", "3"]
    settings = {
        "data_dir": tmp_path,
        "dataset": "EMG",
        "steps": 2,
        "selection_scores": "off",
        "device": "cpu",
    }
    run = domainbed.train(**settings, output_dir=tmp_path / "run")

    def predicted():
        cli("export", "--input_dir", run.path, "--output", tmp_path / "model")
        return domainbed.load(tmp_path / "model", device="cpu").predict(raw)

    named = predicted()
    assert set(named["true_label"]) == {"hand at rest", "wrist flexion"} and "p_wrist flexion" in named
    assert named.attrs["accuracy"] == (named["label"] == named["true_label"]).mean()
    assert named.attrs["scored"] == len(named)

    manifest = json.loads((run.path / "run.json").read_text())
    manifest["dataset"]["class_names"] = manifest["dataset"]["preprocessing"].pop("class_labels")
    (run.path / "run.json").write_text(json.dumps(manifest))
    numbered = predicted()
    assert numbered.attrs.pop("recalls")["3"] == named.attrs.pop("recalls")["wrist flexion"]
    assert numbered["p_3"].equals(named["p_wrist flexion"]) and numbered.attrs == named.attrs

    still = {"hparams": {"lr": 0.0}, "seed": 1, "init_from": run.path}
    again = domainbed.train(**settings, **still, output_dir=tmp_path / "again")
    first, second = (read_model_file(each.path / "model.pkl")["model_dict"] for each in (run, again))
    assert first["classifier.weight"].equal(second["classifier.weight"])
