"""Flags that the commands which read a sweep share."""

import argparse

from domainbed.plugins import load_plugins
from domainbed.results.collection import TEST_SPLITS, Options
from domainbed.scripts._command import add_plugins_flag


def add_input_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--input_dir", required=True, help="a sweep's --output_dir, or one run's")


def add_reading_flags(parser: argparse.ArgumentParser, by_source: bool = True) -> None:
    parser.add_argument(
        "--selection",
        nargs="+",
        action="extend",
        default=[],
        metavar="METHOD",
        help="iid, leave_one_out, oracle, mixup, adversarial, mixup_adversarial or a plugin's "
        "(default: all that apply)",
    )
    parser.add_argument(
        "--test_split",
        choices=TEST_SPLITS,
        default="in",
        help="score the test environment's in split, as DomainBed does (the default), or all of it",
    )
    parser.add_argument("--complete_only", action="store_true", help="leave unfinished runs out")
    if by_source:
        parser.add_argument(
            "--by_source",
            action="store_true",
            help="one table per set of training environments, selecting on those alone",
        )
    add_plugins_flag(parser)


def reading_options(flags: argparse.Namespace) -> Options:
    load_plugins(flags.plugins)
    return Options(
        selection=flags.selection,
        test_split=flags.test_split,
        by_source=getattr(flags, "by_source", False),
        complete_only=flags.complete_only,
    )
