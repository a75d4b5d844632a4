import shlex

import domainbed
from domainbed.__main__ import main


def trained(folder, source, flags, steps=1):
    assert main(["prepare", str(source), "--name", "T", "--data_dir", str(folder), *shlex.split(flags)]) == 0
    settings = {
        "test_envs": [],
        "holdout_fraction": 0,
        "steps": steps,
        "selection_scores": "off",
        "device": "cpu",
    }
    run = domainbed.train(data_dir=folder, dataset="T", output_dir=folder / "run", **settings)
    assert (
        main(["export", "--model_file", str(run.path / "model.pkl"), "--output", str(folder / "model")]) == 0
    )
    return domainbed.load(folder / "model", device="cpu")


def probabilities(table):
    return table.filter(regex="^p_").to_numpy()
