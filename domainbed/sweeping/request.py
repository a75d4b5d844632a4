"""From what was typed, a sweep file and what the folder remembers, to the sweep that is meant."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from domainbed.errors import DomainBedError, suggestion
from domainbed.sweeping.definition import GRID_OPTIONS, RUN_OPTIONS, Definition
from domainbed.sweeping.job import UNHASHED
from domainbed.sweeping.settings import Settings
from domainbed.sweeping.sweep_file import Options, SweepFile, overlaid
from domainbed.sweeping.sweep_folder import SweepFolder

_NARROWING = {"datasets", "algorithms"}


@dataclass
class Request:
    sweep: SweepFolder
    definitions: list[Definition]  # none if nothing was typed and nothing is remembered
    settings: Settings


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
    elif file or defining - _NARROWING or (defining and (command == "launch" or not remembered)):
        definitions = [Definition.from_options(options, variant)]
    else:
        definitions = [_narrowed(known, flags).with_run_options(flags) for known in remembered]
        definitions = [each for each in definitions if each.datasets and each.algorithms]
        if remembered and not definitions:
            raise DomainBedError(f"{options['output_dir']} has no jobs of these datasets and algorithms.")
    fresh_start = command == "launch" and (file or defining)
    settings = (Settings() if fresh_start else sweep.settings()).updated(options)
    return Request(
        sweep, _of_variants(definitions, [variant] if variant else flags.get("variants")), settings
    )


def _narrowed(definition: Definition, flags: Mapping[str, Any]) -> Definition:
    kept: dict[str, Any] = {
        key: [name for name in getattr(definition, key) if name in flags[key]]
        for key in _NARROWING & set(flags)
    }
    return dataclasses.replace(definition, **kept)


def _of_variants(definitions: list[Definition], wanted: Sequence[str] | None) -> list[Definition]:
    known = [definition.variant for definition in definitions if definition.variant]
    for name in wanted or ():
        if name not in known:
            listing = ", ".join(dict.fromkeys(known)) or "none"
            raise DomainBedError(
                f"unknown variant {name!r}.{suggestion(name, known)} This sweep has {listing}."
            )
    return [definition for definition in definitions if not wanted or definition.variant in wanted]
