import csv
import re
import shlex

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import domainbed
from domainbed import datasets
from domainbed.datasets.mnist import FILES
from domainbed.datasets.store import Store
from tests.support import REPOSITORY


@pytest.fixture
def exported(cli, tmp_path):
    def train_and_load(**flags):
        run = domainbed.train(**{"steps": 2, "selection_scores": "off", **flags}, output_dir=tmp_path / "run")
        cli("export", "--input_dir", run.path, "--output", tmp_path / "model")
        return domainbed.load(tmp_path / "model", device="cpu")

    return train_and_load


def assert_predicts(model, table, inputs):
    with torch.no_grad():
        expected = model.algorithm.predict(torch.as_tensor(np.array(inputs))).softmax(1).numpy()
    np.testing.assert_allclose(table[[f"p_{name}" for name in model.class_names]], expected, atol=1e-5)


def test_the_manuals_walk_through(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(REPOSITORY / "examples")
    blocks = re.findall(r"```sh\n(.*?)```", (REPOSITORY / "docs/your-data.md").read_text(), re.DOTALL)
    commands = [shlex.split(line) for line in "".join(blocks).replace("\\\n", "").splitlines()]
    _, fitted, predicted, _, adapted, _, patients, _, _, pumps, _ = (cli(*words[1:]) for words in commands)
    assert "Expected balanced accuracy" in patients and "spectr" in pumps
    assert len(pd.read_csv("runs/patients.csv")) == len(
        pd.read_csv("examples/simulated_patients.csv", comment="#")
    )
    assert pd.read_csv("runs/pumps.csv").eval("label == true_label").mean() > 0.9
    assert "Over 6 held-out subjects" in fitted
    assert pd.read_csv("runs/segments.csv")["label"].tolist() == ["sit", "walk", "run"]
    table = pd.read_csv("runs/predictions.csv")
    accuracy = (table["label"] == table["true_label"]).mean()
    assert len(table) == 45 and accuracy > 0.8 and f"Accuracy {accuracy:.2%}" in predicted
    before, after = (
        domainbed.load(f"runs/{name}.safetensors")
        .predict("examples/simulated_tilted_later.csv")
        .attrs["accuracy"]
        for name in ("wearable", "s8")
    )
    assert before < 0.8 < 0.9 < after and f"Accuracy {after:.2%}" in adapted


def test_predict_cuts_the_windows_that_prepare_stored(wearable):
    model, store = domainbed.load(wearable.model, device="cpu"), Store.open(wearable.root / "W")
    table = model.predict(wearable.root / "old.csv", window_label="whole")
    assert_predicts(
        model, table, np.concatenate([store.inputs(env) for env in range(3)]).transpose(0, 2, 1)[:, :, None]
    )
    assert table.loc[[0, 13], ["first_row", "last_row", "time"]].values.tolist() == [
        [3, 34, "0.00"],
        [131, 162, "5.12"],
    ]


def test_the_csv_keeps_names_as_text(wearable, cli, tmp_path):
    cli("predict", wearable.model, wearable.new, "--output", tmp_path / "new" / "out.csv")
    with open(tmp_path / "new" / "out.csv", encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    assert (
        {row["true_label"] for row in rows}
        == {row["label"] for row in rows}
        == {"'=1+1", "-1", "läuft, schnell"}
    )
    for row in rows:
        probabilities = {name[2:]: float(cell) for name, cell in row.items() if name.startswith("p_")}
        assert max(probabilities, key=probabilities.get) == row["label"].removeprefix("'")


def test_channels_are_matched_by_name_and_nothing_else_is_needed(wearable, tmp_path):
    model, frame = domainbed.load(wearable.model, device="cpu"), pd.read_csv(wearable.new, skiprows=1)
    frame[["acc_z", "acc_x", "acc_y"]].rename(columns=str.upper).to_csv(
        tmp_path / "in.csv", sep=";", decimal=","
    )
    windows = frame[model.channel_names].to_numpy(np.float32).reshape(12, 1, 32, 3).transpose(0, 3, 1, 2)
    for table in (
        model.predict(tmp_path / "in.csv", stride=32, source_rate=25),
        model.predict(frame.assign(activity=None), stride=32),
        model.predict(windows),
    ):
        assert_predicts(model, table, windows)
        assert "accuracy" not in table.attrs and "true_label" not in table


def test_accuracy_and_macro_f1(wearable):
    model, frame = domainbed.load(wearable.model, device="cpu"), pd.read_csv(wearable.new, skiprows=1)
    # Four copies each of a window that the model calls sit, one that it calls walk and one that it calls run.
    firsts = model.predict(frame).drop_duplicates("label")
    sit, walk, run = firsts["label"]
    windows = [frame[model.channel_names][row - 1 : row + 31] for row in firsts["first_row"].repeat(4)]
    frame = pd.concat(windows)
    frame["truth"] = np.repeat([sit] * 6 + [walk] * 2 + [run] * 2 + ["swim", ""], 32)
    scores = model.predict(frame, stride=32, label="truth", source_rate=25).attrs
    assert (scores["accuracy"], scores["scored"], scores["unknown_labels"]) == (0.8, 10, ["swim"])
    assert scores["macro_f1"] == pytest.approx((8 / 10 + 4 / 6 + 1) / 3)


def test_bad_input(wearable, cli, tmp_path):
    lines = wearable.new.read_text(encoding="utf-8").splitlines(keepends=True)

    def predict(text, *flags, status=2):
        (tmp_path / "in.csv").write_text(text, encoding="utf-8")
        return cli(
            "predict",
            wearable.model,
            tmp_path / "in.csv",
            "--output",
            tmp_path / "out.csv",
            *flags,
            status=status,
        )

    assert "no column 'acc_y'" in predict("".join(lines).replace("acc_y", "gyro_y"))
    assert "gives no window of 32 rows" in predict("".join(lines[:20]))
    assert "no column 'truth' for --label" in predict("".join(lines), "--label", "truth")
    assert "would overwrite an input" in predict("".join(lines), "--output", tmp_path / "in.csv")
    assert not (tmp_path / "out.csv").exists()
    assert "Resampled from 0.5 times" in predict("".join(lines[1::2]), status=0)
    with pytest.raises(domainbed.DomainBedError, match=r"shape \(3, 32\), not of \(32, 3\)"):
        domainbed.load(wearable.model).predict(np.zeros((2, 32, 3)))


def test_a_clock_of_another_unit_is_not_another_rate(wearable):
    model, frame = domainbed.load(wearable.model, device="cpu"), pd.read_csv(wearable.new, skiprows=1)
    expected, coarse = model.predict(frame)["label"], frame.assign(time=frame["time"] // 1)
    assert model.predict(frame.assign(time=frame["time"] * 1000))["label"].equals(expected)
    with pytest.raises(domainbed.DomainBedError, match="--source_rate"):
        model.predict(coarse)
    assert model.predict(coarse, source_rate=25)["label"].equals(expected)


def test_renamed_columns_are_asked_for_and_a_named_index_is_read(wearable):
    model, frame = domainbed.load(wearable.model, device="cpu"), pd.read_csv(wearable.new, skiprows=1)
    pd.testing.assert_frame_equal(model.predict(frame.set_index(["subject", "time"])), model.predict(frame))
    with pytest.raises(domainbed.DomainBedError, match="--domain user"):
        model.predict(frame.rename(columns={"subject": "user"}))
    pd.testing.assert_frame_equal(
        model.predict(frame.rename(columns={"subject": "user"}), domain="user"), model.predict(frame)
    )


def test_mistaken_files_and_arrays(wearable, cli, tmp_path):
    def refusal(model, source, output):
        return cli("predict", model, source, "--output", tmp_path / output, status=2)

    (tmp_path / "m.onnx").touch()
    assert "give the .safetensors" in refusal(tmp_path / "m.onnx", wearable.new, "out.csv")
    assert "end it in .csv" in refusal(wearable.model, wearable.new, "out.xlsx")
    assert "put it outside" in refusal(wearable.model, tmp_path, "out.csv")
    with pytest.raises(domainbed.DomainBedError, match="DataFrame"):
        domainbed.load(wearable.model).predict(np.zeros((100, 3)))


def test_one_subject_never_changes_anothers_predictions(wearable, exported):
    model = exported(data_dir=wearable.root, dataset="W", algorithm="MTL")
    frame = pd.read_csv(wearable.root / "old.csv", skiprows=1)
    together, alone = model.predict(frame), model.predict(frame[frame["subject"] == "s2"])
    np.testing.assert_allclose(
        together[together["domain"] == "s2"].filter(like="p_"), alone.filter(like="p_")
    )


def test_a_built_in_sensor_dataset(exported, tmp_path):
    model, dataset = exported(dataset="SimulatedWearable"), datasets.SimulatedWearable(None, [0], {})
    windows = torch.stack([dataset[0][index][0] for index in range(3)])
    rows = windows[:, :, 0].transpose(1, 2).flatten(0, 1).numpy()
    pd.DataFrame(rows, columns=dataset.channel_names).to_parquet(tmp_path / "in.parquet")
    np.savez(tmp_path / "in.npz", x=windows.flip(1).numpy(), channel_names=dataset.channel_names[::-1])
    for name in ("in.parquet", "in.npz"):
        assert_predicts(model, model.predict(tmp_path / name), windows.numpy())


def test_a_table(exported, cli, tmp_path, capsys):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 2)).astype(np.float32), columns=["u", "v"])
    frame.assign(label=frame["u"] > 0, domain=["a", "b"] * 20).to_csv(tmp_path / "in.csv")
    cli("prepare", tmp_path / "in.csv", "--name", "T", "--data_dir", tmp_path)
    model = exported(dataset="T", data_dir=tmp_path, steps=40)
    table = model.predict(tmp_path / "in.csv")
    assert_predicts(model, table, frame)
    assert table["row"].tolist() == list(range(2, 42)) and table.attrs["accuracy"] > 0.8

    frame = frame.set_axis(range(140, 100, -1))
    frame.loc[138, "v"] = np.nan
    frame["predicted"] = model.predict(frame, missing="drop")["label"]
    assert frame["predicted"].fillna("").tolist() == table["label"].mask(table.index == 2, "").tolist()
    assert "no prediction for 1 row, as values are missing in v" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["Pictures", "PACS"])
def test_images(exported, cli, tmp_path, name):
    draw, root = np.random.default_rng(0), tmp_path / ("PACS" if name == "PACS" else "raw")
    for domain in ("art_painting", "cartoon", "photo", "sketch"):
        for label, number in [(label, number) for label in ("dog", "horse") for number in range(3)]:
            (root / domain / label).mkdir(parents=True, exist_ok=True)
            Image.fromarray(draw.integers(0, 255, (20, 30, 3), np.uint8)).save(
                root / domain / label / f"{number}.png"
            )
    if name != "PACS":
        cli("prepare", root, "--name", name, "--data_dir", tmp_path)
    hparams = {"backbone": "test_resnet", "backbone_weights": "none", "image_size": 32, "batch_size": 2}
    model = exported(dataset=name, data_dir=tmp_path, hparams=hparams)
    environment = datasets.find_dataset(name, tmp_path)(tmp_path, [0], hparams)[0]
    table = model.predict(root / "art_painting")
    assert_predicts(model, table, [environment[index][0].numpy() for index in range(6)])
    assert table["true_label"].tolist() == ["dog"] * 3 + ["horse"] * 3 and "accuracy" in table.attrs
    (root / "photo" / "dog").rename(tmp_path / "inbox")
    assert list(model.predict(tmp_path / "inbox")) == ["file", "label", "p_dog", "p_horse"]


@pytest.mark.parametrize("name", ["RotatedMNIST", "ColoredMNIST"])
def test_digits(exported, tmp_path, name):
    (raw := tmp_path / "MNIST" / "raw").mkdir(parents=True)
    for file in FILES:
        shape = (30, 28, 28) if "images" in file else (30,)
        values = np.random.default_rng(0).integers(0, 255 if "images" in file else 10, shape, np.uint8)
        (raw / file).write_bytes(
            bytes([0, 0, 8, len(shape)]) + np.array(shape, ">u4").tobytes() + values.tobytes()
        )
    model = exported(dataset=name, data_dir=tmp_path, hparams={"batch_size": 2})
    digit = datasets.get_dataset_class(name)(tmp_path, [0], {})[0][0][0]
    planes = [*(digit * 255).round().byte().numpy(), np.zeros((28, 28), np.uint8)]
    Image.fromarray(planes[0] if len(digit) == 1 else np.dstack(planes)).save(tmp_path / "digit.png")
    assert_predicts(model, model.predict(tmp_path / "digit.png"), digit[None].numpy())
