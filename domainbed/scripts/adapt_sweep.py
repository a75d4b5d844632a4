"""Adapt a sweep's selected checkpoints to a part of their targets, and test them on the rest. The tables get rows."""

import argparse
import sys

from domainbed import catalog
from domainbed.errors import DomainBedError, counted, note, warn
from domainbed.hparams.declaring import parse_hparams
from domainbed.model_selection.base import methods_to_try, require_source_only
from domainbed.plugins import load_plugins
from domainbed.registry import is_built_in, source_file
from domainbed.results import adapted
from domainbed.results.candidates import Choice
from domainbed.results.collection import Options, collect
from domainbed.results.sweep import Sweep
from domainbed.scripts._command import Argv, Parser, command, show
from domainbed.scripts._reading_flags import add_model_flags


def _parser() -> Parser:
    parser = Parser("adapt_sweep", __doc__)
    add = parser.add_argument
    add("--input_dir", required=True, help=f"a sweep's folder, which gets the file {adapted.FILE}")
    add(
        "--adaptations",
        nargs="+",
        default=catalog.ADAPTATIONS,
        metavar="NAME",
        help="from `domainbed list adaptations` (the built-in ones)",
    )
    add(
        "--protocols",
        nargs="+",
        default=["all"],
        metavar="NAME",
        help="what a subject gives: all, tail, third, one, skewed or some; add +K for K labels a class, "
        "or +Konly for those examples alone (all)",
    )
    add("--whole_target", action="store_true", help="adapt to each target as a whole, not subject by subject")
    add(
        "--hparams", metavar="JSON", help="a JSON object of the adaptations' hyperparameters, for all targets"
    )
    add("--selection", metavar="METHOD", help="picks the checkpoints (as in `export`)")
    add("--by_source", action="store_true", help="for runs that hold out several environments")
    add_model_flags(parser)
    return parser


@command
def main(argv: Argv) -> None:
    flags = _parser().parse(argv)
    load_plugins(flags.plugins)
    sweep = Sweep.open(flags.input_dir)
    if sweep.folder is None:
        raise DomainBedError(
            f"{sweep} holds only summaries: give the folder of a sweep that kept its models."
        )
    adapted.check_writable(sweep.folder)
    choices = _choices(sweep, flags)

    from domainbed.adaptations.base import named_adaptations
    from domainbed.deployment.adapting_sweep import Target
    from domainbed.deployment.exporting import chosen_model
    from domainbed.deployment.protocols import Protocol
    from domainbed.system.devices import pick_device

    protocols = list(dict.fromkeys(map(Protocol.named, flags.protocols)))
    overrides = parse_hparams(flags.hparams)
    adaptations, device = named_adaptations(flags.adaptations, overrides), pick_device(flags.device)
    for choice in choices:  # a model that was not kept stops it before the work
        chosen_model(choice)
    measured = 0
    for number, choice in enumerate(choices, 1):
        where = f"test environment {choice.test_env}, trial {choice.trial_seed}"
        note(f"{number} of {len(choices)}: {choice.algorithm} on {choice.dataset}, {where}")
        target = Target(choice, flags.data_dir, device)
        outcomes = []
        for (name, protocol), scores in target.measure(adaptations, protocols, flags.whole_target).items():
            cls, own = type(adaptations[name]), adaptations[name].hparams
            label = " ".join([name, *(f"{key}={overrides[key]}" for key in sorted(overrides) if key in own)])
            plugin = None if is_built_in(cls) else source_file(cls)
            outcomes.append(adapted.outcome(label, str(protocol), flags.whole_target, scores, plugin))
        adapted.store(sweep.folder, choice, outcomes)
        measured += len(outcomes)
    if not measured:
        raise DomainBedError("none of these adaptations suits these models.")
    tables = f"`domainbed collect_results --selection {choices[0].method}`"
    show([f"Adapted {counted(len(choices), 'checkpoint')}. {tables} marks their rows (adapted)."])


def _choices(sweep: Sweep, flags: argparse.Namespace) -> list[Choice]:
    """By the first of the methods that fill the most cells."""
    methods = methods_to_try(flags.selection)
    require_source_only(methods, "adapting")
    names = ("by_source", "datasets", "algorithms", "variants", "include")
    options = Options(selection=methods, **{name: getattr(flags, name) for name in names})
    collection = collect(sweep, options)
    for line in (*sweep.problems, *sweep.left_out_notes(sweep.runs, options.included(sweep))):
        warn(line)
    found: dict[str, list[Choice]] = {method.KEY: [] for method in methods}
    for method, panel, row, env in collection.cells():
        found[method.KEY] += collection.choices(method, panel.target(env), row).values()
    if not (choices := max(found.values(), key=len)):
        raise DomainBedError(f"no table cell of {sweep} has a model: `domainbed collect_results` says why.")
    return choices


if __name__ == "__main__":
    sys.exit(main())
