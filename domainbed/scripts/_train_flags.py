"""The flags of `train` and `train_autolr`. Their defaults are `TrainConfig`'s."""

import functools

from domainbed.scripts._command import Argv, Parser
from domainbed.scripts._run_flags import add_flag, add_run_options, parse_test_envs
from domainbed.training.config import TrainConfig


def parse_train_flags(name: str, description: str | None, argv: Argv) -> TrainConfig:
    parser = Parser(name, description)
    flag = functools.partial(add_flag, parser)
    flag("data_dir", "the folder that holds the datasets")
    flag("dataset", "a name from `domainbed list`, or one made by `domainbed prepare` (RotatedMNIST)")
    flag("algorithm", "a name from `domainbed list`, or module:Class (ERM)")
    flag("task", "domain_adaptation also passes unlabelled target batches (domain_generalization)")
    flag("hparams", "a JSON object of hyperparameters to override", metavar="JSON")
    flag("hparams_seed", "0 for the default hyperparameters, else the number of a random draw (0)", type=int)
    flag("trial_seed", "seeds the splits and the hyperparameter draws (0)", type=int)
    flag("seed", "seeds everything else (0)", type=int)
    flag("steps", "training steps (the dataset's default)", type=int)
    flag("checkpoint_freq", "steps between records (the dataset's default)", type=int)
    flag("test_envs", "the held-out environments, or `none` to train on all (0)", nargs="+", metavar="N")
    flag("output_dir", "the run's folder (train_output)")
    flag("holdout_fraction", "the share of each environment kept for validation (0.2)", type=float)
    flag("uda_holdout_fraction", "the share of a test environment given unlabelled (0)", type=float)
    flag("skip_model_save", "write no model files", action="store_true")
    flag("save_model_every_checkpoint", "also write model_stepN.pkl", action="store_true")
    if name == "train_autolr":
        flag("auto_lr", "accepted for DomainBed's commands; this command always does it", action="store_true")
    parser.end_of_upstream_flags()
    add_run_options(parser)

    given = vars(parser.parse(argv))
    given.pop("auto_lr", None)
    if "test_envs" in given:
        given["test_envs"] = parse_test_envs(given["test_envs"])
    return TrainConfig(**given)
