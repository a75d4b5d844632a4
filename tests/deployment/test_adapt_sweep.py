"""`domainbed adapt_sweep`: its protocols, what may reach a model, and its tables."""

import csv
import io
import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import domainbed
from domainbed.adaptations import MovedMeans
from domainbed.datasets.environment import WindowEnvironment
from domainbed.deployment import adapting_sweep
from domainbed.deployment.protocols import Protocol
from domainbed.results.lookup import find_choice
from domainbed.training.data import Data

PLUGIN = """
import torch
from domainbed.adaptations import Adaptation


class AlwaysOne(Adaptation):
    "Answers one class."

    HPARAMS = {"answer": 0}

    @torch.no_grad()
    def adapt(self, model, x, y):
        model.algorithm.classifier.bias[self.hparams["answer"]] = 1e6
"""


@pytest.fixture(scope="module")
def trained(wearable, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapting") / "sweep"
    for env in (0, 1):
        domainbed.train(**wearable.settings | {"steps": 11}, test_envs=[env], output_dir=folder / str(env))
    return folder


@pytest.fixture
def sweep(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "sweep")


def gains(cli, sweep, *flags):
    printed = cli("collect_results", "--input_dir", sweep, "--adapted", "--format", "csv", *flags)
    rows = csv.DictReader(io.StringIO(printed.partition("warning:")[0]))
    return {(row["row"], row["column"]): row["value"] and float(row["value"]) for row in rows}


def timed_data(recordings, labels, subjects):
    """Windows of 4 rows at a stride of 1."""
    windows = WindowEnvironment(
        torch.zeros(len(labels), 4, 1), torch.tensor(labels), torch.tensor(recordings)
    )
    dataset = SimpleNamespace(preprocessing={"window": 4, "stride": 1}, example_subjects=[subjects])
    return Data("", dataset, [windows], [""], (1, 1, 4), 3)


@pytest.mark.parametrize("seed", range(5))
def test_the_two_parts_share_no_sample_and_where_they_can_no_recording(seed):
    # The first subject has two recordings of each class. The second has one of all, in turns.
    recordings = np.r_[np.repeat(range(6), 10), np.full(120, 6)]
    labels = np.r_[np.repeat([0, 0, 1, 1, 2, 2], 10), np.repeat([0, 1, 2, 0, 1, 2], 20)]
    data = timed_data(recordings, labels, (recordings == 6) * 1)
    first, second = adapting_sweep.divide(data, 0, seed, whole_target=False)
    assert not set(recordings[first.offered]) & set(recordings[first.tested])
    assert sorted([*first.offered, *first.tested]) == list(range(60))
    assert min(*second.offered, *second.tested) >= 60
    assert np.abs(second.offered[:, None] - second.tested).min() >= 4
    for part in (first.offered, first.tested, second.offered, second.tested):
        assert np.bincount(labels[part], minlength=3).min() >= 10
    (whole,) = adapting_sweep.divide(data, 0, seed, whole_target=True)
    assert max(*whole.offered, *whole.tested) - min(*whole.offered, *whole.tested) == 179


@pytest.mark.parametrize(
    ("name", "counts", "labels", "scored"),
    [
        ("all", [80] * 6, [0] * 6, 6),
        ("tail", [80, 50, 32, 20, 13, 8], [0] * 6, 6),
        ("third", [80, 80, 0, 0, 0, 0], [0] * 6, 2),
        ("one", [80, 0, 0, 0, 0, 0], [0] * 6, 1),
        ("skewed", [80, 15, 5, 0, 0, 0], [0] * 6, 3),
        ("all+3", [80] * 6, [3] * 6, 6),
        ("third+2only", [2, 2, 0, 0, 0, 0], [2, 2, 0, 0, 0, 0], 2),
        ("some+3", [80] * 6, [3, 3, 0, 0, 0, 0], 2),
    ],
)
def test_a_protocol_gives_what_its_name_says(name, counts, labels, scored):
    y = np.repeat(range(6), 80)
    given = Protocol.named(name).draw(y, 6, np.random.default_rng(0))
    for places, expected in ((given.places, counts), (given.places[given.is_labelled], labels)):
        assert sorted(np.bincount(y[places], minlength=6), reverse=True) == expected
    assert np.count_nonzero(given.weights) == scored
    assert (np.diff(given.places) < 0).any()


@pytest.mark.parametrize("protocol", ["all", "all+2", "some+2"])
def test_no_label_or_example_of_the_test_part_reaches_the_adapted_model(trained, monkeypatch, protocol):
    """With every tested label and input falsified, the adapted models are the same to the bit."""
    target = adapting_sweep.Target(find_choice(trained, "W", "ERM", 0), None, torch.device("cpu"))
    subjects = list(adapting_sweep.divide(target._data, 0, 0, whole_target=False))
    monkeypatch.setattr(adapting_sweep, "divide", lambda *arguments: subjects)
    calls = []

    class Recorded(MovedMeans):
        def adapt(self, model, x, y):
            super().adapt(model, x, y)
            calls.append([x, y, *model.state_dict().values()])

    def measure():
        calls.clear()
        return target.measure({"": Recorded()}, [Protocol.named(protocol)], False), list(calls)

    honest_scores, honest = measure()
    tested = np.concatenate([subject.tested for subject in subjects])
    target._labels[tested] = (target._labels[tested] + 1) % 3
    target._environment.inputs[tested] *= -1
    false_scores, falsified = measure()
    assert len(honest) == len(subjects) == 2 and honest_scores != false_scores
    torch.testing.assert_close(honest, falsified, rtol=0, atol=0)
    assert {int((y >= 0).sum()) for _, y, *_ in honest} == {{"all": 0, "all+2": 6, "some+2": 2}[protocol]}


def test_the_tables_get_marked_rows_and_the_runs_stay_as_they_are(sweep, cli):
    def contents():
        return {path: path.read_bytes() for path in sweep.glob("*/*")}

    table = ["collect_results", "--input_dir", sweep, "--selection", "iid"]
    runs, before = contents(), cli(*table).splitlines()
    cli("adapt_sweep", "--input_dir", sweep, "--selection", "iid")
    after = cli(*table).splitlines()
    assert contents() == runs
    assert set(before) <= set(after)
    marked = [line.split()[2] for line in after if "(adapted)" in line]
    assert marked == ["MovedMeans", "BatchNorm", "TENT", "T3A", "SHOT"]
    assert "not domain generalization" in cli(*table, "--latex")
    assert "(adapted)" not in cli(*table[:-1], "oracle")


def test_a_plugins_gain_is_the_one_worked_out_by_hand(sweep, cli, tmp_path):
    (plugin := tmp_path / "always_one.py").write_text(PLUGIN)
    flags = ["--input_dir", sweep, "--plugins", plugin, "--adaptations", "AlwaysOne", "--selection", "iid"]
    assert "answer = 0" in cli("list", "adaptations", "--plugins", plugin)
    cli("adapt_sweep", *flags, "--hparams", '{"answer": 2}')

    expected = []
    for env in (0, 1):
        target = adapting_sweep.Target(
            find_choice(sweep, "W", "ERM", env, None, "iid"), None, torch.device("cpu")
        )
        for subject in adapting_sweep.divide(target._data, env, 0, whole_target=False):
            y = target._labels[subject.tested]
            predicted = target._model.probabilities(target._inputs(subject.tested)).argmax(1)
            expected.append((y == 2).mean() - (predicted == y).mean())
    found, row, column = gains(cli, sweep), "all classes; no labels", "AlwaysOne answer=2"
    assert found[row, column] == pytest.approx(np.mean(expected), abs=1e-4)
    assert found[f"{row}: worst subject", column] == pytest.approx(min(expected), abs=1e-4)

    plugin.write_text(PLUGIN.replace("1e6", "0"))
    assert "has changed" in cli("collect_results", "--input_dir", sweep)
    assert not any(gains(cli, sweep).values())


def test_a_gain_needs_every_checkpoint_as_it_was_adapted(sweep, cli):
    cli("adapt_sweep", "--input_dir", sweep, "--selection", "iid", "--adaptations", "T3A")
    key = "all classes; no labels", "T3A"
    gain = gains(cli, sweep)[key]
    with open(sweep / "adaptations.jsonl", "a") as file:
        file.write('{"format_version": 1, "adapted"')
    assert "damaged" in cli("collect_results", "--input_dir", sweep)
    assert gains(cli, sweep)[key] == gain != ""

    records = [
        json.loads(line) | {"loss": 9} for line in (sweep / "0/results.jsonl").read_text().splitlines()
    ]
    (sweep / "0/results.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    assert gains(cli, sweep)[key] == ""


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--selection", "oracle"], "sources alone"),
        (["--protocols", "half"], "half"),
        (["--adaptations", "Tent"], "TENT"),
        (["--hparams", '{"tent_rate": 1}'], "tent_rate"),
        (["--hparams", '{"tent_lr": -1}'], "tent_lr"),
    ],
)
def test_a_bad_request_is_refused_before_any_work(sweep, cli, flags, cause):
    assert cause in cli("adapt_sweep", "--input_dir", sweep, *flags, status=2)
    assert not (sweep / "adaptations.jsonl").exists()


def test_tables_say_when_they_leave_adapted_rows_out(cli, sweep):
    printed = cli("adapt_sweep", "--input_dir", sweep, "--adaptations", "T3A", "--protocols", "all+500")
    assert "--selection mixup_adversarial" in printed and "fewer than 500" in printed
    for flags in (["--selection", "iid"], ["--format", "json"]):
        assert "--adapted --selection mixup_adversarial" in cli(
            "collect_results", "--input_dir", sweep, *flags
        )
    assert "not shown" not in cli("collect_results", "--input_dir", sweep)
    assert "some+3" in cli("adapt_sweep", "--input_dir", sweep, "--protocols", "some", status=2)
