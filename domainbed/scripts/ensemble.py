"""Combine the runs behind each cell of a sweep's tables into one model. The ensembles become a row of the tables."""

import re
import shlex
import sys

from domainbed.errors import DomainBedError, warn
from domainbed.model_selection.base import methods_to_try, require_source_only
from domainbed.plugins import load_plugins
from domainbed.results.sweep import Sweep
from domainbed.scripts._command import Argv, Parser, command, show
from domainbed.scripts._reading_flags import add_model_flags

_NAMES = {"predictions": "ensemble", "weights": "weight_ensemble"}


def _parser() -> Parser:
    parser = Parser("ensemble", __doc__)
    add = parser.add_argument
    add("--input_dir", required=True, help="a sweep's folder, in which the ensembles are written too")
    add(
        "--average",
        choices=_NAMES,
        default="predictions",
        help="weights needs a sweep with --shared_init (predictions)",
    )
    add(
        "--members",
        default="greedy",
        metavar="N",
        help="the N best runs, `all`, or those that do no harm (greedy)",
    )
    add(
        "--selection",
        metavar="METHOD",
        help="picks each run's checkpoint and ranks the runs (as in `export`)",
    )
    add(
        "--last",
        action="store_true",
        help="take each run's last checkpoint, the only one that DomainBed's keep",
    )
    add(
        "--compete",
        nargs="*",
        choices=("variant", "algorithm"),
        help="combine runs that differ in these (variant)",
    )
    add("--name", help="of the row and its folder (ensemble or weight_ensemble, after joint_ with --compete)")
    add_model_flags(parser)
    return parser


@command
def main(argv: Argv) -> None:
    words = list(sys.argv[1:] if argv is None else argv)
    flags = _parser().parse(words)
    name = flags.name or "joint_" * (flags.compete is not None) + _NAMES[flags.average]
    compete = ["variant"] if flags.compete == [] else flags.compete or []
    if not re.fullmatch(r"\w[\w.+=-]{0,99}", name):
        raise DomainBedError(f"--name must be letters, digits and _.+=-, not {name!r}.")
    if not re.fullmatch(r"greedy|all|[1-9]\d{0,5}", flags.members):
        raise DomainBedError(f"--members must be greedy, all or a number of runs, not {flags.members!r}.")
    if flags.average == "weights" and "algorithm" in compete:
        raise DomainBedError(
            "the weights of different algorithms cannot be averaged: use --average predictions."
        )
    load_plugins(flags.plugins)
    methods = methods_to_try(flags.selection)
    require_source_only(methods, "an ensemble")
    sweep = Sweep.open(flags.input_dir)
    if sweep.folder is None:
        raise DomainBedError(
            f"{sweep} holds only summaries: give the folder of a sweep that kept its models."
        )
    sweep.keep_only(flags.datasets, flags.algorithms, flags.variants)

    from domainbed.ensembling.making import Maker, find_cells
    from domainbed.system.devices import pick_device

    cells = find_cells(sweep, methods, compete, flags.last, flags.include)
    for line in sweep.problems:
        warn(line)
    maker = Maker(
        sweep=sweep.folder,
        name=name,
        by_weights=flags.average == "weights",
        top={"greedy": None, "all": len(sweep.runs)}[flags.members]
        if flags.members.isalpha()
        else int(flags.members),
        data_dir=flags.data_dir,
        plugins=flags.plugins,
        device=pick_device(flags.device),
        command=shlex.join(["domainbed", "ensemble", *words]),
    )
    for line in maker.make(cells):
        show([line])
    show([f"They are the rows marked ({name}) in the tables of `domainbed collect_results`."])


if __name__ == "__main__":
    sys.exit(main())
