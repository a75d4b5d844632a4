"""Flags that the commands which read a sweep share."""

import argparse
import dataclasses
from typing import Any

from domainbed.plugins import load_plugins
from domainbed.results.collection import METRICS, RIVALS, TEST_SPLITS, Options
from domainbed.results.sweep import LEFT_OUT
from domainbed.runs.config import FLAGS
from domainbed.scripts._command import add_plugins_flag

_NAMES: dict[str, Any] = {"nargs": "+", "action": "extend"}


def add_inputs_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--input_dir",
        required=True,
        help="a sweep's --output_dir, one run's, or a study's file; several make one table",
        **_NAMES,
    )


def add_include_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--include", choices=LEFT_OUT, default=[], help="count these runs too", **_NAMES)


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    """For a command that runs a sweep's models: which of them, on what data, and where."""
    add = parser.add_argument
    for kind in ("datasets", "algorithms", "variants"):
        add(f"--{kind}", nargs="+", default=(), metavar="NAME", help=f"only these {kind}")
    add_include_flag(parser)
    add("--data_dir", help="where the data is now (the sweep's own)")
    add("--device", default="auto", help=FLAGS["device"].help)
    add_plugins_flag(parser)


def add_selection_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--selection",
        metavar="METHOD",
        help="names from `domainbed list`, such as iid (all that apply); in a table, ROW=METHOD gives a row its own",
        **_NAMES,
    )
    add(
        "--test_split",
        choices=TEST_SPLITS,
        help="score the test environment's in split, as DomainBed does (the default), or all of it",
    )
    add_include_flag(parser)
    add(
        "--complete_only",
        action="store_true",
        help="leave unfinished runs out of DomainBed's own folders too",
    )
    add_plugins_flag(parser)


def add_table_flags(parser: argparse.ArgumentParser, record_keys: bool = False) -> None:
    """With `record_keys`, --metric also takes any of those."""
    add = parser.add_argument
    add(
        "--by_source",
        action="store_true",
        help="one table per set of training environments, selecting on those alone",
    )
    for kind in ("datasets", "algorithms", "variants"):
        add(f"--{kind}", metavar="NAME", help=f"only these {kind}, in this order", **_NAMES)
    add(
        "--rows",
        metavar="KEY",
        help="a row for each value of these hyperparameters or flags, such as preset",
        **_NAMES,
    )
    add(
        "--compete",
        nargs="*",
        choices=RIVALS,
        help="let rows that differ only in these compete for one cell (variant)",
    )
    add(
        "--baseline",
        metavar="NAME",
        help="the row or algorithm that differences are from (the first row), "
        "or a variant, to compare each algorithm with its own row there",
    )
    add(
        "--baseline_selection",
        metavar="METHOD",
        help="select for the baseline by this method (the row's own)",
    )
    others = f": {', '.join(METRICS)}, or a record key such as step_time" if record_keys else ""
    add(
        "--metric",
        choices=None if record_keys else METRICS,
        help=f"what to report of the chosen checkpoints{others} (accuracy)",
    )


def reading_options(flags: argparse.Namespace, own_layout: bool = False) -> Options:
    load_plugins(flags.plugins)
    given = {
        field.name: value for field in dataclasses.fields(Options) if (value := vars(flags).get(field.name))
    }
    if vars(flags).get("compete") == []:
        given["compete"] = ["variant"]
    return Options(**given, own_layout=own_layout)
