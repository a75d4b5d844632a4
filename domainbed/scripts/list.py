"""Show what is registered: algorithms, networks, datasets, mixes, selection methods, adaptations and presets."""

import json
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from domainbed import algorithms, catalog, datasets, model_selection, networks
from domainbed.adaptations.base import REGISTRY as ADAPTATIONS
from domainbed.datasets.base import REGISTRY as DATASETS
from domainbed.datasets.prepared import prepared_names
from domainbed.errors import UnknownNameError, suggestion
from domainbed.guidance.mixup import REGISTRY as MIXES
from domainbed.hparams import DatasetTraits, HParam
from domainbed.hparams.declaring import declared_on
from domainbed.hparams.defaults import COMMON, FAMILIES, MIXING, OPTIONAL, PRESETS
from domainbed.hparams.resolving import dataset_traits, declared_hparams
from domainbed.networks.base import REGISTRY as NETWORKS
from domainbed.plugins import load_plugins
from domainbed.scripts._command import Argv, Parser, add_plugins_flag, command

Entries = dict[str, list[str]]  # by name, the lines that describe it


@command
def main(argv: Argv) -> None:
    parser = Parser("list", __doc__)
    parser.add_argument(
        "names", nargs="*", metavar="NAME",
        help="algorithms, networks, datasets, mixes, selection, adaptations, presets, hparams, "
        "or entries of those (everything)",
    )  # fmt: skip
    parser.add_argument("--dataset", default="PACS", help="show algorithms' defaults on this dataset (PACS)")
    parser.add_argument("--data_dir", help="also show the datasets that `domainbed prepare` made there")
    add_plugins_flag(parser)
    args = parser.parse(argv)
    load_plugins(args.plugins)

    dataset = dataset_traits(args.dataset, datasets.find_dataset(args.dataset, args.data_dir))
    sections = {
        "algorithms": _algorithms(dataset),
        "networks": _networks(dataset),
        "datasets": _datasets(args.data_dir),
        "mixes": _mixes(dataset),
        "selection": {method.KEY: [method.name] for method in model_selection.selection_methods()},
        "adaptations": _adaptations(dataset),
        "presets": {name: [_summary(preset)] for name, preset in PRESETS.items()},
        "hparams": {"common": ["Every run has these.", *_hparam_lines(COMMON | OPTIONAL)]}
        | {
            name: ["Datasets of this family add these.", *_hparam_lines(own)]
            for name, own in FAMILIES.items()
        },
    }
    known = [*sections, *(name for entries in sections.values() for name in entries)]
    for name in args.names:
        if name not in known:
            raise UnknownNameError(f"nothing is called {name!r}.{suggestion(name, known)}")
    for title, entries in sections.items():
        shown = [name for name in entries if not args.names or title in args.names or name in args.names]
        if shown:
            print(f"{title}:")
            for name in shown:
                print(f"  {name}: " + "\n      ".join(entries[name]))
            print()


def _algorithms(dataset: DatasetTraits) -> Entries:
    entries = {}
    for name in algorithms.algorithm_names():
        cls = algorithms.get_algorithm_class(name)
        entries[name] = [_summary(cls), *_hparam_lines(declared_hparams(cls, dataset), dataset.hparams)]
    return entries


def _networks(dataset: DatasetTraits) -> Entries:
    entries = {}
    for name in dict.fromkeys([*networks.NETWORKS, *NETWORKS.plugins()]):
        cls = networks.get_network_class(name)
        inputs = " or ".join(getattr(cls, "INPUTS", ())) or "any input"
        entries[name] = [f"for {inputs}. {_summary(cls)}".strip(), *_hparam_lines(declared_on(cls, dataset))]
    return entries


def _mixes(dataset: DatasetTraits) -> Entries:
    mixes = {name: MIXES.get(name) for name in (*catalog.MIXES, *MIXES.plugins())}
    return {
        name: [_summary(cls), *_hparam_lines(MIXING | declared_on(cls, dataset))]
        for name, cls in mixes.items()
    }


def _adaptations(dataset: DatasetTraits) -> Entries:
    classes = {name: ADAPTATIONS.get(name) for name in (*catalog.ADAPTATIONS, *ADAPTATIONS.plugins())}
    return {name: [_summary(cls), *_hparam_lines(declared_on(cls, dataset))] for name, cls in classes.items()}


def _datasets(data_dir: str | None) -> Entries:
    entries = {}
    own = [*DATASETS.plugins(), *prepared_names(data_dir)]
    for name in dict.fromkeys([*datasets.DATASETS, *catalog.EXTRA_DATASETS, *own]):
        if (entry := catalog.EXTRA_DATASETS.get(name)) and name not in own:
            entries[name] = [f"{entry.family}; {_domains(entry.environments)}"]
            continue
        cls = datasets.find_dataset(name, data_dir)
        if environments := getattr(cls, "ENVIRONMENTS", None):
            traits = dataset_traits(name, cls)
            kind = traits.family + (", simulated" if getattr(cls, "SIMULATED", False) else "")
            entries[name] = [
                f"{kind}; {_domains(environments)}",
                *_hparam_lines(traits.hparams, COMMON | FAMILIES[traits.family]),
            ]
    return entries


def _domains(environments: Sequence[str]) -> str:
    return ", ".join(f"{index}={domain}" for index, domain in enumerate(environments))


def _summary(documented: Any) -> str:
    return " ".join((documented.__doc__ or "").strip().partition("\n\n")[0].split())


def _hparam_lines(declared: Mapping[str, HParam], inherited: Mapping[str, HParam] | None = None) -> list[str]:
    lines = []
    for name, hparam in declared.items():
        if hparam is not (inherited or {}).get(name):
            line = f"{name} = {json.dumps(hparam.default, default=str)}"
            if hparam.draw is not None:
                line += f"; searched: {'its own draw' if hasattr(hparam.draw, '__name__') else hparam.draw}"
            if hparam.options is not None:
                line += f"; may be {', '.join(map(str, hparam.options))}"
            lines.append(line)
    return lines


if __name__ == "__main__":
    sys.exit(main())
