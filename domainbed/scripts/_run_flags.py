"""Flags that `train` and `sweep` share. A flag that is not given is absent from the parsed namespace."""

import argparse
from collections.abc import Sequence
from typing import Any

from domainbed.errors import DomainBedError
from domainbed.scripts._command import add_plugins_flag
from domainbed.training.config import CHOICES


def add_flag(parser: argparse.ArgumentParser, name: str, help: str, **options: Any) -> None:
    if name in CHOICES:
        options["choices"] = CHOICES[name]
    parser.add_argument(f"--{name}", help=help, default=argparse.SUPPRESS, **options)


def add_run_options(parser: argparse.ArgumentParser) -> None:
    """The flags of `config.RESULT_OPTIONS` and `config.EXECUTION_OPTIONS`."""
    add_flag(parser, "preset", "a named set of hyperparameters, under --hparams; see `domainbed list`")
    add_flag(parser, "fixed_hparams", "draw the same hyperparameters in every trial", action="store_true")
    add_flag(parser, "vald_alpha", "the Beta parameter of the Mixup validation set (0.2)", type=float)
    add_flag(parser, "vald_source", "the source split that the Mixup validation set mixes (in)")
    add_flag(parser, "split_by", "hold out single examples (the default) or whole recordings")
    add_flag(parser, "eval", "lean skips the splits that no selection method reads (full)")
    add_flag(parser, "selection_scores", "record the Mixup and adversarial selection scores (on)")
    add_flag(parser, "precision", "tf32 and bf16 are faster on recent GPUs, and change the numbers (fp32)")
    add_flag(parser, "compile", "train the featurizer through torch.compile", action="store_true")
    add_flag(parser, "device", "cpu, cuda, cuda:N or mps (auto: the first there is of cuda, mps, cpu)")
    add_flag(parser, "threads", "CPU threads per run", type=int)
    add_plugins_flag(parser, default=argparse.SUPPRESS)


def parse_test_envs(words: Sequence[str]) -> list[int]:
    """Environment numbers, or the word `none` for training on every domain."""
    if [word.lower() for word in words] == ["none"]:
        return []
    try:
        return [int(word) for word in words]
    except ValueError:
        raise DomainBedError(
            f"--test_envs takes environment numbers, or `none` alone, not {' '.join(words)!r}."
        ) from None
