"""`predict` reads new recordings with the rate, scale, names and sensors that the model's data was prepared with."""

import copy
import re
import shlex

import numpy as np
import pandas as pd
import pytest

import domainbed
from domainbed.datasets.store import Store
from domainbed.formats.model_file import read_export, write_export
from tests.deployment.support import probabilities, trained
from tests.support import REPOSITORY

INPUTS = REPOSITORY / "tests/preparing/inputs"
NEW = INPUTS / "predict-units-rate-segments"
FLAGS = "--domain subject --label activity --time time --window 32 --stride 1"


def refusal(model, source, **options):
    with pytest.raises(domainbed.DomainBedError) as caught:
        model.predict(source, **options)
    return str(caught.value)


def advised(message):
    flag, value = shlex.split(re.search(r"--(scale|rate) \S+(?=\.( |$))", message)[0])
    return {flag[2:]: value if flag == "--scale" else float(value)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("at50")


@pytest.fixture(scope="module")
def model(folder):
    return trained(folder, NEW / "train.csv", f"{FLAGS} --rate 50", steps=60)


@pytest.mark.parametrize("name", ["hz60.csv", "hz100.csv"])
def test_another_rate_is_resampled_to_the_stored_one(model, name, capsys):
    assert model.predict(NEW / name, stride=32)["label"].tolist() == ["sit", "walk"]
    assert not capsys.readouterr().err


def test_other_units_are_refused_with_advice_that_converts_them(model):
    advice = advised(refusal(model, NEW / "ms2.csv", stride=32))
    assert advice == {"scale": "*=1/9.81"}
    assert model.predict(NEW / "ms2.csv", stride=32, **advice)["label"].tolist() == ["sit", "walk"]


@pytest.mark.parametrize(
    ("spoil", "flag"),
    [
        (lambda t: t.assign(**{name: 9.81 * t[name] for name in ("acc_x", "acc_y", "acc_z")}), "--scale"),
        (lambda t: t.drop(columns="time"), "--source_rate"),
        (lambda t: t.assign(acc_x=t["acc_x"].mask(t.index % 50 == 7, -9999)), "--missing_values"),
        (
            lambda t: pd.concat([t.assign(sensor="acc"), t.assign(sensor="gyro")]).sort_index(kind="stable"),
            "--sensor",
        ),
    ],
)
def test_a_spoilt_recording_gets_no_predictions(model, folder, tmp_path, cli, spoil, flag):
    frame = spoil(pd.read_csv(NEW / "labelled.csv"))
    frame.to_csv(tmp_path / "in.csv", index=False)
    outputs = ["--output", tmp_path / "p.csv", "--segments", tmp_path / "s.csv", "--plot", tmp_path / "s.png"]
    assert flag in cli("predict", folder / "model", tmp_path / "in.csv", *outputs, status=2)
    assert flag in refusal(model, frame) and [path.name for path in tmp_path.iterdir()] == ["in.csv"]


def test_other_names(model):
    table = model.predict(NEW / "renamed.csv", rename={f"a{axis}": f"acc_{axis}" for axis in "xyz"})
    assert table["label"].tolist() == ["sit"]


def test_the_labels_do_not_decide_where_windows_fall(model):
    labelled = model.predict(NEW / "labelled.csv", stride=32)
    unlabelled = model.predict(NEW / "unlabelled.csv", stride=32)
    assert labelled["true_label"].tolist() == ["sit", "sit", "walk"]
    np.testing.assert_array_equal(probabilities(labelled), probabilities(unlabelled))
    segments = model.segments(NEW / "unlabelled.csv", stride=8)
    assert segments["label"].tolist() == ["sit", "walk"] and segments["end"][0] == pytest.approx(
        0.96, abs=0.33
    )
    assert model.segments(NEW / "labelled.csv", stride=32)["label"].tolist() == ["sit", "walk"]


def test_without_a_stated_rate_the_training_clock_gives_it(tmp_path, capsys):
    model = trained(tmp_path, NEW / "train.csv", FLAGS)
    capsys.readouterr()
    for name, ratio in (("hz60.csv", "1.2"), ("hz100.csv", "2")):
        frame = pd.read_csv(NEW / name)
        expected = probabilities(model.predict(frame, stride=32, rate=50))
        for unit in (1, 1000):
            table = model.predict(frame.assign(time=frame["time"] * unit), stride=32)
            assert table["true_label"].tolist() == ["sit", "walk"]
            assert f"Resampled from {ratio} times the model's rate" in table.attrs["notes"]
            np.testing.assert_allclose(probabilities(table), expected, atol=1e-5)
    assert not capsys.readouterr().err
    slow = frame.assign(time=frame["time"] * 40)  # 2.5 Hz, or 2,500 in milliseconds
    assert advised(refusal(model, slow)) == {"rate": 50}
    clockless = frame.drop(columns="time")
    assert "--source_rate" in refusal(model, clockless)
    np.testing.assert_allclose(
        probabilities(model.predict(clockless, stride=32, source_rate=100)), expected, atol=1e-5
    )


@pytest.mark.parametrize(
    ("source", "flags", "options"),
    [
        (
            "file-per-sensor-two-rates/in",
            "--pattern {domain}/{label}/{sensor}.csv --time 'Time (s)' --rate 25 --window 4",
            {},
        ),
        (
            "sensor-named-in-a-column/in.csv",
            "--domain subject --label activity --sensor sensor --window 8 --scale 'acc*=0.1' --rename gyro=turn x=u",
            {},
        ),
        (
            "labels-as-intervals/in",
            "--recipe HAPT --window 8 --stride 8 --groups 2",
            {"recipe": "HAPT", "stride": 8},
        ),
        ("short-clips/in", "--pattern {domain}/{label}/* --clips --window 16 --sums all=x+y+z", {}),
        ("quaternion-as-axes/in", "--pattern {domain}/{label}/* --window 8 --positions FreeAcc Quat", {}),
        ("text-features/in.csv", "--domain site --label outcome --accept leaks", {}),
    ],
)
def test_the_training_files_give_the_stored_examples(tmp_path, source, flags, options):
    model, store = trained(tmp_path, INPUTS / source, flags), Store.open(tmp_path / "T")
    table = model.predict(INPUTS / source, **options, window_label="whole" if "--window" in flags else None)
    table = table[table["true_label"] != ""].sort_values(
        "position" if "position" in table else "domain", kind="stable"
    )
    stored = np.concatenate([store.inputs(index) for index in range(len(store.sizes))])
    stored = stored.transpose(0, 2, 1)[:, :, None] if store.kind == "windows" else stored
    np.testing.assert_allclose(probabilities(table), model.probabilities(stored), atol=1e-6)


def test_joined_sensors_may_come_side_by_side(tmp_path):
    source = INPUTS / "sensor-named-in-a-column/in.csv"
    model = trained(tmp_path, source, "--domain subject --label activity --sensor sensor --window 8")
    wide = pd.DataFrame(
        pd.read_csv(source)[list("xyz")].to_numpy().reshape(-1, 6), columns=model.channel_names
    )
    np.testing.assert_allclose(
        probabilities(model.predict(wide, source_rate=50)), probabilities(model.predict(source)), atol=1e-6
    )


def test_the_command_takes_a_recipe_and_flags(model, folder, tmp_path, cli):
    (tmp_path / "new.toml").write_text(
        'skip_rows = 1\ncolumns = ["time", "subject", "activity", "x", "y", "z"]\n'
    )
    names = ["--rename", *(f"{axis}=acc_{axis}" for axis in "xyz"), "--scale", "1/9.81", "--stride", 32]
    said = cli(
        "predict",
        folder / "model",
        NEW / "ms2.csv",
        "--output",
        tmp_path / "p.csv",
        "--recipe",
        tmp_path / "new.toml",
        *names,
    )
    assert "expects 50 rows a second" in said and "Accuracy 100.00%" in said and "warning" not in said


def test_a_stated_rate_is_brought_to_the_models_or_refused(model, capsys):
    frame = pd.read_csv(NEW / "hz100.csv")
    expected, frame = probabilities(model.predict(frame)), frame.drop(columns="time")
    built_in = {**model.description, "preprocessing": {**model.description["preprocessing"], "rate": None}}
    other = copy.copy(model)
    other.description = built_in
    np.testing.assert_allclose(probabilities(other.predict(frame, source_rate=100)), expected, atol=1e-5)
    assert not capsys.readouterr().err
    built_in["preprocessing"] |= {"rate_hz": None, "time_step": 0.02}
    np.testing.assert_allclose(probabilities(other.predict(frame, source_rate=100)), expected, atol=1e-5)
    assert not capsys.readouterr().err
    assert advised(refusal(other, frame, source_rate=5)) == {"rate": 50}


def test_a_stray_value_is_located_and_not_taken_for_another_unit(model):
    frame = pd.read_csv(NEW / "labelled.csv")
    frame.loc[5, "acc_y"] = -4321
    message = refusal(model, frame)
    assert "row 6, column acc_y: -4321" in message and "--scale" not in message


def test_an_absent_channel_names_the_flag(model):
    with pytest.raises(domainbed.DomainBedError, match="--rename OLD=acc_x"):
        model.predict(NEW / "renamed.csv")


@pytest.mark.parametrize(
    ("key", "junk"),
    [
        *((key, junk) for key in ("time_step", "rate_hz", "window", "format_version") for junk in ("x", [1])),
        *(("magnitudes", junk) for junk in ("x", [1], [[[99], 1.0, 1.0, 1.0]], [[[0], "x", 1.0, 1.0]])),
        *(("rate_hz", -1), ("window", 7), ("scale", ["x"]), ("pattern", "{domain:(}"), ("time", {"a": 1})),
    ],
)
def test_damaged_preprocessing_gets_one_line(model, folder, tmp_path, cli, key, junk):
    saved, description = read_export(folder / "model")
    description["preprocessing"][key] = junk
    write_export(tmp_path / "model", saved, description)
    said = cli("predict", tmp_path / "model", NEW / "hz60.csv", "--output", tmp_path / "p.csv", status=2)
    assert "is damaged" in said and said.count("\n") == 1
