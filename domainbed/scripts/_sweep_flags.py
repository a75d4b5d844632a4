"""The flags of `domainbed sweep`. A flag that is not given is absent, so that a sweep file can supply it."""

import argparse
import json
from typing import Any

from domainbed.errors import DomainBedError, warn
from domainbed.scripts._command import Argv, Parser
from domainbed.scripts._run_flags import add_flag, add_run_options, parse_test_envs
from domainbed.sweeping.settings import parse_duration


class _FileAnywhereParser(Parser):
    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        return self.parse_intermixed_args(args, namespace)


def parse_flags(argv: Argv, description: str | None) -> dict[str, Any]:
    parser = _FileAnywhereParser("sweep", description)
    parser.add_argument("command", choices=["launch", "resume", "status", "delete_incomplete"])
    parser.add_argument("file", nargs="?", help="a TOML file whose keys are these flags, which override it")
    _add_upstream_flags(parser)
    parser.end_of_upstream_flags()
    _add_job_flags(parser)
    _add_launch_flags(parser)
    flags = vars(parser.parse(argv))
    for name in ("datasets", "algorithms", "test_envs", "variants", "plugins"):
        for word in flags.get(name, ()):
            _refuse_sweep_file(name, word)
    if flags.pop("seed", 0):
        warn(
            "--seed has no effect, as in DomainBed: a job's seed follows from its trial and its other flags."
        )
    if "test_envs" in flags:
        flags["test_envs"] = parse_test_envs(flags["test_envs"])
    if "slurm" in flags:
        flags["slurm"] = dict(flags["slurm"])
    return flags


def _refuse_sweep_file(flag: str, word: str) -> None:
    if word.endswith(".toml"):
        raise DomainBedError(
            f"--{flag} took {word} as one of its values: put the sweep file first, before any flag."
        )


def _add_upstream_flags(parser: argparse.ArgumentParser) -> None:
    add_flag(parser, "datasets", "(DomainBed's, without Debug28 and Debug224)", nargs="+", metavar="NAME")
    add_flag(parser, "algorithms", "(DomainBed's 34)", nargs="+", metavar="NAME")
    add_flag(parser, "task", "(domain_generalization)")
    add_flag(
        parser, "n_hparams_from", "the first hyperparameter seed; seed 0 means the defaults (0)", type=int
    )
    add_flag(parser, "n_hparams", "hyperparameter seeds stop below this (20)", type=int)
    add_flag(parser, "output_dir", "the sweep's folder")
    add_flag(parser, "data_dir", "the folder that holds the datasets")
    add_flag(parser, "seed", "accepted for DomainBed's commands; has no effect", type=int)
    add_flag(parser, "n_trials", "repetitions, each with its own splits and draws (3)", type=int)
    add_flag(parser, "command_launcher", "local (the default), multi_gpu, slurm, ray, dummy, or your own")
    add_flag(parser, "steps", "updates per job (the dataset's)", type=int)
    add_flag(parser, "hparams", "JSON that overrides hyperparameters in every job")
    add_flag(
        parser, "holdout_fraction", "the share of each environment kept for validation (0.2)", type=float
    )
    add_flag(parser, "single_test_envs", "hold out each environment, but no pairs", action="store_true")
    add_flag(parser, "skip_confirmation", "do not ask before launching or deleting", action="store_true")


def _add_job_flags(parser: argparse.ArgumentParser) -> None:
    add_flag(
        parser, "test_envs", "hold out just this set; `none` trains on every domain", nargs="+", metavar="N"
    )
    add_flag(parser, "single_source", "train on each domain alone", action="store_true")
    add_flag(parser, "variants", "only these variants of a sweep file", nargs="+", metavar="NAME")
    add_flag(parser, "checkpoint_freq", "steps between checkpoints (the dataset's)", type=int)
    add_flag(
        parser, "uda_holdout_fraction", "the share of a test environment used unlabelled (0)", type=float
    )
    add_flag(parser, "skip_model_save", "keep no model files", action="store_true")
    add_flag(parser, "save_model_every_checkpoint", "also write model_stepN.pkl", action="store_true")
    add_run_options(parser)


def _add_launch_flags(parser: argparse.ArgumentParser) -> None:
    add_flag(parser, "dry_run", "show the plan and write nothing", action="store_true")
    add_flag(parser, "workers", "jobs at once (one per core, or --jobs_per_gpu per GPU)", type=int)
    add_flag(parser, "jobs_per_gpu", "jobs that share a GPU (1)", type=int)
    add_flag(parser, "retries", "further attempts at a job that crashes or times out (0)", type=int)
    add_flag(parser, "job_timeout", "stop an attempt after this long: 90, 30m, 2h, none", type=parse_duration)
    add_flag(parser, "skip_data_check", "for data that only the nodes can see", action="store_true")
    add_flag(parser, "jobs_per_task", "jobs in each Slurm task (1)", type=int)
    add_flag(
        parser, "slurm", "sbatch options: partition=gpu gpus_per_node=1 time=240",
        nargs="+", action="extend", type=_slurm_option, metavar="KEY=VALUE",
    )  # fmt: skip
    add_flag(parser, "detach", "return once the jobs are in Slurm's queue", action="store_true")
    add_flag(parser, "ray_address", "the Ray cluster to use (a new instance on this machine)")


def _slurm_option(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not (key and equals and value):
        _refuse_sweep_file("slurm", text)
        raise DomainBedError(f"--slurm takes KEY=VALUE, such as partition=gpu, not {text!r}.")
    if value.isdecimal():
        return key, int(value)
    return key, json.loads(value) if value in ("true", "false") else value
