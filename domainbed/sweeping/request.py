"""From what was typed, a sweep file and what the folder remembers, to the sweep that is meant."""

import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from domainbed.errors import DomainBedError, suggestion, warn
from domainbed.sweeping.definition import GRID_OPTIONS, RUN_OPTIONS, Definition
from domainbed.sweeping.job import UNHASHED
from domainbed.sweeping.settings import SETTINGS, Settings
from domainbed.sweeping.sweep_file import Options, SweepFile, overlaid
from domainbed.sweeping.sweep_folder import SweepFolder

_NARROWING = {"datasets", "algorithms"}


@dataclass
class Request:
    sweep: SweepFolder
    definitions: list[Definition]  # none if nothing was typed and nothing is remembered
    settings: Settings
    typed: list[str]  # the settings given on the command line
    inherited: list[str]  # those that come from an earlier launch


def resolve(command: str, flags: Options, file: SweepFile | None) -> Request:
    options = overlaid(file.options, flags) if file else flags
    if not options.get("output_dir"):
        raise DomainBedError("--output_dir is required: give the sweep's folder.")
    sweep, variant = SweepFolder.locate(options["output_dir"])
    remembered = sweep.definitions()
    defining = {name for name in (*GRID_OPTIONS, *RUN_OPTIONS) if name in flags} - UNHASHED
    if file and file.variants:
        definitions = [
            Definition.from_options(overlaid(overlaid(file.options, overlay), flags), name)
            for name, overlay in file.variants.items()
        ]
    elif file or (defining and (not remembered or _stand_alone(command, flags))):
        definitions = [Definition.from_options(options, variant)]
    else:
        definitions = _amended(remembered, flags)
    fresh_start = command == "launch" and (file or defining)
    earlier = Settings() if fresh_start else sweep.settings()
    settings = earlier.updated(options)
    return Request(
        sweep,
        _of_variants(definitions, [variant] if variant else flags.get("variants")),
        settings,
        typed=[name for name in SETTINGS if name in flags],
        inherited=[name for name in earlier.not_default() if name not in options or name == "slurm"],
    )


def _stand_alone(command: str, flags: Options) -> bool:
    """Whether the flags describe a whole sweep, rather than amend the remembered ones."""
    upstreams = command == "delete_incomplete" and {"data_dir", "command_launcher"} <= flags.keys()
    return command == "launch" or upstreams or {"data_dir", *_NARROWING} <= flags.keys()


def _amended(remembered: Sequence[Definition], flags: Options) -> list[Definition]:
    narrowed = [_narrowed(known, flags) for known in remembered]
    kept = [each for each in narrowed if each.datasets and each.algorithms]
    if remembered and not kept:
        raise DomainBedError(
            f"{flags['output_dir']} has no jobs of these datasets and algorithms: `sweep launch` adds them."
        )
    for key in sorted(_NARROWING & flags.keys()):
        if absent := [name for name in flags[key] if all(name not in getattr(each, key) for each in kept)]:
            warn(f"{flags['output_dir']} has no jobs of {', '.join(absent)}: `sweep launch` adds them.")
    return [_with_flags(each, flags) for each in kept]


def _narrowed(definition: Definition, flags: Options) -> Definition:
    kept: dict[str, Any] = {
        key: [name for name in getattr(definition, key) if name in flags[key]]
        for key in _NARROWING & set(flags)
    }
    return dataclasses.replace(definition, **kept)


def _with_flags(known: Definition, flags: Options) -> Definition:
    changes = {name: value for name, value in flags.items() if name not in _NARROWING}
    if "data_dir" in changes and known.directory != os.getcwd():  # its jobs start where it was launched
        changes["data_dir"] = os.path.abspath(changes["data_dir"])
    before = {**known.run, **{name: getattr(known, name) for name in GRID_OPTIONS}}
    return dataclasses.replace(
        Definition.from_options(overlaid(before, changes), known.variant),
        directory=known.directory,
        n_environments=known.n_environments,
        names_checked=known.names_checked and not changes.keys() & {"test_envs", "single_source", "data_dir"},
    )


def _of_variants(definitions: list[Definition], wanted: Sequence[str] | None) -> list[Definition]:
    known = [definition.variant for definition in definitions if definition.variant]
    for name in wanted or ():
        if name not in known:
            listing = ", ".join(dict.fromkeys(known)) or "none"
            raise DomainBedError(
                f"unknown variant {name!r}.{suggestion(name, known)} This sweep has {listing}."
            )
    return [definition for definition in definitions if not wanted or definition.variant in wanted]
