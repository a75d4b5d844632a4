import json

import numpy as np
import pytest
import torch

from domainbed import algorithms, datasets
from domainbed.lib.misc import seed_hash, split_dataset
from domainbed.scripts import train_autolr
from tests.support import comparable

SCORES = {"extrapolated_val_acc", "mixup_val_acc", "adv_split_score", "mixup_adv_score", "hardest_mix_score"}
ROBUST = {"weight_average": "ema", "augment_rotation": 0.2, "augment_jitter": 0.1}


def weights(folder, name="model.pkl"):
    return torch.load(folder.path / name)["model_dict"]


def restored(folder, name="model.pkl"):
    saved = torch.load(folder.path / name)
    model = algorithms.ERM((3, 16), 3, 2, saved["model_hparams"])
    model.load_state_dict(saved["model_dict"])
    return model.eval(), datasets.get_dataset_class("ToyWindows")(None, [0], saved["model_hparams"])


def upstream_split(dataset, env, trial_seed=0):
    """(out, in) by DomainBed's recipe."""
    order = list(range(len(dataset)))
    np.random.RandomState(seed_hash(trial_seed, env)).shuffle(order)
    return dataset[order[: len(order) // 5]], dataset[order[len(order) // 5 :]]


def accuracy(model, examples):
    return (model.predict(examples[0]).argmax(dim=1) == examples[1]).float().mean().item()


def test_seeds_and_splits_are_upstreams(shared):
    recorded = json.loads(shared("compat/sweep.json").read_text())
    assert [seed_hash(*case["args"]) for case in recorded["seed_hash"]] == [
        c["value"] for c in recorded["seed_hash"]
    ]
    for case in recorded["split_dataset"]:
        first, rest = split_dataset(range(case["size"]), case["n"], case["seed"])
        assert (list(first), list(rest)) == (case["first"], case["rest"])


@pytest.mark.parametrize("hparams", [{}, ROBUST, {"weight_average": "swad"}])
def test_a_record_holds_the_saved_models_accuracy_on_upstreams_splits(train, hparams):
    folder = train(trial_seed=3, hparams=hparams)
    records = folder.records()
    assert [record["step"] for record in records] == [0, 4, 8, 11]
    assert records[-1]["epoch"] == 11 / (32 / 8)
    model, dataset = restored(folder)
    for env in range(3):
        out, rest = upstream_split(dataset[env], env, trial_seed=3)
        assert records[-1][f"env{env}_out_acc"] == pytest.approx(accuracy(model, out))
        assert records[-1][f"env{env}_in_acc"] == pytest.approx(accuracy(model, rest))
    assert records[-1]["env0_all_acc"] == pytest.approx(accuracy(model, dataset[0].tensors))
    assert {
        "done",
        "out.txt",
        "err.txt",
        "run.json",
    } <= folder.file_names() and "resume.pt" not in folder.file_names()


def test_the_model_standardises_by_the_sources_training_splits(train):
    model, dataset = restored(train(steps=1))
    x = torch.cat([upstream_split(dataset[env], env)[1][0] for env in (1, 2)]).double()
    assert torch.allclose(model.featurizer.standardize.mean, x.mean(dim=(0, 2)).float())
    assert torch.allclose(model.featurizer.standardize.std, x.std(dim=(0, 2), correction=0).float())


def test_each_method_keeps_its_best_checkpoint_and_prints_it(train, capsys):
    folder = train(steps=40, save_model_every_checkpoint=True)
    printed, records = capsys.readouterr().out, folder.records()
    keys = {
        "mixup": ["mixup_val_acc"],
        "extrapolated": ["extrapolated_val_acc"],
        "adversarial": ["adv_split_score"],
        "mixup_adversarial": ["hardest_mix_score"],
    }
    for method, names in (keys | {"iid": ["env1_out_acc", "env2_out_acc"]}).items():
        best = max(records["adversarial" in method :], key=lambda record: sum(record[name] for name in names))
        kept = weights(folder, f"model_best_{method}.pkl")
        torch.testing.assert_close(kept, weights(folder, f"model_step{best['step']}.pkl"), rtol=0, atol=0)
        row = next(line.split() for line in printed.splitlines() if line.startswith(method + " "))
        assert (row[1], row[3]) == (str(best["step"]), f"{100 * best['env0_in_acc']:.1f}")
        cells = folder.selected()[method]["confusion"]["0"]["all"]
        assert (
            sum(count for true, predicted, count in cells if true == predicted) / 40 == best["env0_all_acc"]
        )
    assert "ann (target)" in printed and printed == (folder.path / "out.txt").read_text()


@pytest.mark.parametrize("dataset", ["ToyWindows", "ToyAugmented"])
@pytest.mark.parametrize("algorithm", ["Restless", "ParetoDANN", "ParetoADS"])
def test_nothing_but_the_targets_accuracy_depends_on_the_target(train, algorithm, dataset):
    runs = [
        train(algorithm=algorithm, dataset=dataset, hparams=ROBUST | {"toy_target": extra})
        for extra in (0, 17)
    ]
    first, second = (
        [
            {k: v for k, v in record.items() if not k.startswith(("env0_", "hparams"))}
            for record in comparable(run.records())
        ]
        for run in runs
    )
    assert first == second and first[0].keys() >= SCORES
    assert [r["env0_all_acc"] for r in runs[0].records()] != [r["env0_all_acc"] for r in runs[1].records()]
    torch.testing.assert_close(*map(weights, runs), rtol=0, atol=0)


@pytest.mark.parametrize("algorithm", ["Restless", "ParetoADS"])
def test_scores_and_lean_evaluation_do_not_touch_training(train, algorithm):
    full = train(algorithm=algorithm, dataset="ToyAugmented")
    bare = train(algorithm=algorithm, dataset="ToyAugmented", selection_scores="off", eval="lean")
    left_out = SCORES | {"env1_in_acc", "env2_in_acc"}
    assert [
        {k: v for k, v in r.items() if k not in left_out} for r in comparable(full.records())
    ] == comparable(bare.records())
    torch.testing.assert_close(weights(full), weights(bare), rtol=0, atol=0)


def test_the_seed_fixes_the_records(train):
    first, again, other = (comparable(train(algorithm="Restless", seed=seed).records()) for seed in (5, 5, 6))
    assert first == again != other


def test_vald_is_the_same_for_every_run_of_a_trial(train, monkeypatch):
    from domainbed.guidance import mixup

    sets, real = [], mixup.vald
    monkeypatch.setattr(mixup, "vald", lambda *arguments: sets.append(real(*arguments)) or sets[-1])
    for flags in (
        {},
        {"seed": 9, "hparams_seed": 2, "algorithm": "CORAL"},
        {"trial_seed": 1},
        {"vald_source": "out"},
    ):
        train(steps=1, **flags)
    assert torch.equal(sets[0].lam, sets[1].lam) and torch.equal(sets[0].second, sets[1].second)
    assert not torch.equal(sets[0].lam, sets[2].lam)
    assert len(sets[0]) == 16 and sets[0].first.max() >= 16 > sets[3].first.max()


def test_with_nothing_held_out_the_scores_that_need_it_are_left_out(train):
    folder = train(holdout_fraction=0)
    assert SCORES & folder.records()[0].keys() == {"mixup_val_acc", "mixup_adv_score"}
    assert set(folder.selected()) == {"mixup", "mixup_adversarial"}


def test_returned_values_are_averaged_since_the_last_checkpoint(train):
    assert [r["step_number"] for r in train(algorithm="Restless").records()] == [0, 2.5, 6.5, 10]


def test_a_domain_smaller_than_the_batch_just_works(train):
    records = train(algorithm="Restless", hparams={"toy_size": 3, "batch_size": 32}).records()
    assert (records[-1]["step"], records[-1]["rows"]) == (11, 64)


def test_class_balanced_batches(train):
    def share(balanced):
        hparams = {"toy_size": 10, "batch_size": 512, "class_balanced": balanced}
        return train(algorithm="Restless", test_envs=[0, 1], hparams=hparams, steps=5).records()[-1][
            "class_0"
        ]

    train(steps=1)  # loads the plugin
    dataset = datasets.get_dataset_class("ToyWindows")(None, [], {"toy_size": 10, "toy_target": 0})
    _, (_, labels) = upstream_split(dataset[2], 2)
    assert share(True) == pytest.approx(1 / len(labels.unique()), abs=0.03)
    assert share(False) == pytest.approx(labels.eq(0).float().mean().item(), abs=0.03)
    assert abs(share(True) - share(False)) > 0.1


def test_domain_adaptation_passes_unlabelled_target_batches(train):
    flags = {"algorithm": "Restless", "test_envs": [2], "uda_holdout_fraction": 0.25}
    adapted = train(task="domain_adaptation", **flags)
    assert adapted.records()[-1]["unlabeled_rows"] == 8 and "env0_uda_acc" in adapted.records()[-1]
    assert adapted.manifest()["dataset"]["environments"][2] == {
        "name": "cy",
        "size": 40,
        "in": 24,
        "out": 8,
        "uda": 8,
    }
    assert train(**flags).records()[-1]["unlabeled_rows"] == 0


def test_the_step_schedule(train):
    folder = train(
        algorithm="Restless", steps=10, checkpoint_freq=1, hparams={"lr_drop_at": "0.7,0.9", "lr": 0.01}
    )
    assert [r["lr_seen"] for r in folder.records()] == pytest.approx([1e-2] * 7 + [1e-3] * 2 + [1e-4])


def test_hparams_beat_the_preset_which_beats_the_draw(train):
    def hparams(**flags):
        return train(steps=1, hparams_seed=3, **flags).records()[0]["hparams"]

    chosen = hparams(preset="mixup_guided", hparams={"weight_decay": 0.25})
    assert (chosen["lr"], chosen["weight_decay"]) == (0.01, 0.25) and "pareto_heads" not in chosen
    assert hparams() == hparams(trial_seed=1, fixed_hparams=True) != hparams(trial_seed=1)


def test_autolr_replays_its_drops_on_the_whole_environments(tmp_path, toy_plugin, monkeypatch):
    from domainbed.runs.folder import RunFolder
    from domainbed.training import scores

    # A loss that never improves: with patience 1, drops come at the 3rd, 5th and 7th checkpoint that is fed.
    monkeypatch.setattr(scores, "_mean_loss", lambda parts: 1.0 if parts else None)
    flags = [
        "--dataset",
        "ToyWindows",
        "--algorithm",
        "Restless",
        "--steps",
        "50",
        "--checkpoint_freq",
        "1",
        "--auto_lr",
        "--hparams",
    ]
    assert (
        train_autolr.main(
            [*flags, '{"linear_steps": 1}', "--plugins", toy_plugin, "--output_dir", str(tmp_path)]
        )
        == 0
    )
    records = RunFolder(tmp_path).records()
    for stage, holdout, key in ((records[:8], 0.2, "env1_out_acc"), (records[8:], 0, "fd_env0_in_acc")):
        assert [r["step"] for r in stage] == list(range(8))
        assert [r["lr"] for r in stage] == pytest.approx([1e-2] * 4 + [1e-3] * 2 + [1e-4] * 2)
        assert [r["lr_seen"] for r in stage] == pytest.approx([1e-2] * 5 + [1e-3] * 2 + [1e-4])
        assert all(r["args"]["holdout_fraction"] == holdout and key in r for r in stage)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("algorithm", ["ERM", "ParetoADS"])
def test_bf16_is_recorded_and_changes_the_numbers_a_little(train, algorithm, device):
    exact, rounded = (
        train(algorithm=algorithm, steps=1, precision=p, device=device).records()[0] for p in ("fp32", "bf16")
    )
    assert rounded["args"]["precision"] == "bf16"
    assert rounded["loss"] != exact["loss"] and rounded["loss"] == pytest.approx(exact["loss"], rel=0.2)


def test_a_compiled_run_trains_alike_and_resumes(train, monkeypatch):
    from domainbed import DomainBedError
    from domainbed.training.loop import Interrupted

    graphs, real_compile = [], torch.compile

    def tracing_backend(graph, inputs):  # all of torch.compile but its slow code generation
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    monkeypatch.setattr(torch, "compile", lambda function: real_compile(function, backend=tracing_backend))
    flags = {"algorithm": "ParetoDANN", "steps": 3, "checkpoint_freq": 1}
    with pytest.raises(Interrupted):
        train("compiled", compile=True, stop_after=2, **flags)
    compiled, eager = train("compiled", compile=True, **flags), train(**flags)
    assert graphs and weights(compiled).keys() == weights(eager).keys()
    assert [r["loss"] for r in compiled.records()] == pytest.approx(
        [r["loss"] for r in eager.records()], rel=1e-3
    )
    with pytest.raises(DomainBedError, match="drop --compile"):
        train(algorithm="IGA", compile=True)
