import shlex

import numpy as np
import pytest

import domainbed
from domainbed import DomainBedError, plugins
from domainbed.algorithms import ERM
from domainbed.algorithms.base import REGISTRY
from domainbed.runs.folder import RunFolder
from domainbed.scripts import train


@pytest.fixture
def run(tmp_path, toy_plugin, capsys, monkeypatch):
    # Other tests' plugins reuse built-in names, which would add warnings here.
    monkeypatch.setattr(REGISTRY, "_plugins", {})
    monkeypatch.setattr(plugins, "_loaded", {})

    def command(flags):
        base = ["--dataset", "ToyWindows", "--steps", "1", "--output_dir", str(tmp_path / "run")]
        return train.main([*base, "--plugins", toy_plugin, *shlex.split(flags)]), capsys.readouterr().err

    return command


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--test_envs 7", "which has 0 (ann), 1 (bo), 2 (cy)"),
        ("--test_envs 0 0", "without repeats"),
        ("--test_envs -1", "counted from 0"),
        ("--test_envs ann", "environment numbers"),
        ("--test_envs 0 1 2", "leaves no environment"),
        ("--algorithm Erm", "Did you mean ERM?"),
        ("--algorithm Algorithm", "does not define `update`"),
        ("--dataset pacs", "Did you mean PACS?"),
        ("""--hparams '{"class_balanced": "false"}'""", "true or false, without quotes"),
        ("""--hparams '{"lr": "0.1"}'""", "a finite number"),
        ("""--hparams '{"lr": [0.1, 1]}'""", "--search"),
        ("""--hparams '{"lr": -1}'""", "at least 0"),
        ("""--hparams '{"adam_beta1": 1}'""", "below 1"),
        ("""--hparams '{"batch_size": 2.5}'""", "a whole number"),
        ("""--hparams '{"optimizer": "lion"}'""", '["adam", "adamw", "sgd"]'),
        ("""--hparams '{"lr_drop_at": "700"}'""", "fractions of the run"),
        ("""--hparams '{"backbone": "resnet18"}'""", "backbone is for images"),
        ("""--hparams '{"learning_rate": 0.1}'""", "Did you mean lr?"),
        ("--hparams {lr:1}", "not valid JSON"),
        ("--hparams [1]", "a JSON object"),
        ("--steps 0", "at least 1"),
        ("--steps 1000000000000", "at most 1,000,000,000"),
        (f"--checkpoint_freq {'9' * 400}", "at most 1,000,000,000,000"),
        (f"--hparams_seed {'9' * 400}", "below 2^64"),
        (f"--trial_seed {'9' * 5000}", "--trial_seed"),
        (f"--test_envs {'9' * 400}", "environment numbers"),
        (f"--holdout_fraction {'9' * 400}", "below 1"),
        (f"--hparams {'[' * 100_000}", "not valid JSON"),
        ("--threads 1000000", "at most 1,024"),
        ("--vald_alpha 1e300", "to 1,000,000"),
        (f"--device cuda:{'9' * 400}", "auto, cpu, mps"),
        ("--init_from ''", "must be a path"),
        ("--log mlflow", "invalid choice"),
        ("--steps many", "invalid int"),
        ("--holdout_fraction 1", "below 1"),
        ("--seed -1", "from 0 to"),
        ("--vald_alpha nan", "from 1e-30"),
        ("--vald_alpha 1e-320", "from 1e-30"),
        ("--task domain_adaptation", "--uda_holdout_fraction above 0"),
        ("--preset mixup-guided", "Did you mean mixup_guided?"),
        ("--preset robust --dataset Debug28", "is for sensor data"),
        ("--device gpu", "auto, cpu, mps"),
        ("--device cuda:99", "pass --device cpu"),
        ("--plugins missing.py", "does not exist"),
        ("--epochs 3", "unrecognized arguments"),
    ],
    ids=lambda text: text[:40],
)
def test_a_bad_flag_gets_one_line_and_no_folder(run, tmp_path, flags, message):
    status, error = run(flags)
    assert status == 2 and message in error and error.count("\n") == 1
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--dataset ToyCorrupt", "example 31 of domain ann of ToyCorrupt cannot be read"),
        ("--split_by recording", "needs windows cut from recordings"),
        ("--dataset DSADS --data_dir nowhere", "domainbed download --data_dir nowhere --datasets DSADS"),
    ],
)
def test_bad_data_is_found_before_training_and_can_be_corrected(run, tmp_path, flags, message):
    status, error = run(flags)
    assert status == 2 and message in error and error.count("\n") == 1
    assert message in RunFolder(tmp_path / "run").failure()
    assert run("") == (0, "") and RunFolder(tmp_path / "run").failure() is None


@pytest.mark.parametrize("value", ["9.96921e+36", "-1e+20", "inf", "nan"])
def test_statistics_that_are_not_finite_stop_the_run(run, tmp_path, value):
    status, error = run(f"""--dataset ToyOutlier --holdout_fraction 0 --hparams '{{"outlier": "{value}"}}'""")
    assert status == 2 and "channel acc_y of ToyOutlier has no finite mean" in error
    assert f"example 17 of domain cy holds {value}." in error
    assert not RunFolder(tmp_path / "run").records()


def test_a_switch_is_not_set_by_a_word():
    with pytest.raises(domainbed.DomainBedError, match="--shared_init must be true or false, not 'no'"):
        domainbed.TrainConfig(shared_init="no")


def test_an_algorithm_that_needs_two_sources_says_so(run):
    status, error = run("--algorithm ParetoCORAL --test_envs 0 1")
    assert status == 0 and "ParetoCORAL needs 2 source domains" in error


def test_upstreams_abbreviations_survive_our_flags(run, tmp_path):
    assert run("--test_env 1 --c 5 --skip") == (0, "")  # --c would also fit --compile
    args = RunFolder(tmp_path / "run").records()[0]["args"]
    assert (args["test_envs"], args["checkpoint_freq"], args["skip_model_save"]) == ([1], 5, True)
    assert not list((tmp_path / "run").glob("*.pkl"))


@pytest.mark.parametrize(
    "flags, message",
    [
        (
            "--preset mixup_guided --hparams_seed 1",
            "fixes weight_decay, lr, which the random search",
        ),
        ("--task domain_adaptation --uda_holdout_fraction 0.5", "ERM ignores the unlabelled target batches"),
    ],
)
def test_a_setting_with_no_effect_gets_a_warning(run, flags, message):
    status, error = run(flags)
    assert status == 0 and message in error


def test_a_key_that_a_fork_reads_and_nobody_gives_is_explained(run, tmp_path):
    source = "from domainbed import algorithms\nclass Lab(algorithms.ERM):\n"
    (tmp_path / "lab.py").write_text(source + "    def update(self, *_): return self.hparams['lab_w']")
    status, error = run(f"--plugins {tmp_path}/lab.py --algorithm Lab")
    assert status == 2 and "lab.py, line 3" in error and "'lab_w'" in error


def test_python_callers_may_pass_classes_and_numpy_values(tmp_path):
    class OwnStep(ERM):
        def update(self, minibatches, unlabeled=None):
            return {"step": 99}

    flags = {"dataset": "SimulatedWearable", "steps": np.int64(1), "output_dir": tmp_path}
    run = domainbed.train(
        algorithm=OwnStep, test_envs=np.array([1]), hparams={"batch_size": np.int64(8)}, **flags
    )
    (record,) = run.records()
    assert (record["args"]["algorithm"], record["args"]["test_envs"], record["hparams"]["batch_size"]) == (
        "OwnStep",
        [1],
        8,
    )
    assert (record["step"], record["update_step"]) == (0, 99)
    with pytest.raises(domainbed.DomainBedError, match="Hyperparameters go in hparams"):
        domainbed.train(lr=0.1, **flags)


@pytest.mark.parametrize(
    "name", ["model.pkl", "run.json", "selected.json", "error.json", "model_best_iid.pkl"]
)
def test_a_users_own_file_in_the_output_folder_is_not_replaced(train, tmp_path, name):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / name).write_text('{"mine": 1}')
    with pytest.raises(DomainBedError, match=f"would replace its {name}"):
        train("mine")
    assert {path.name: path.read_text() for path in (tmp_path / "mine").iterdir()} == {name: '{"mine": 1}'}
