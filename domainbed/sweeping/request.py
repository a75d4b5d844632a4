"""From what was typed, a sweep file and what the folder remembers, to the sweep that is meant."""

import contextlib
import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from domainbed.errors import DomainBedError, note, suggestion, warn
from domainbed.plugins import check_exists, is_file
from domainbed.runs.folder import DamagedFileError
from domainbed.runs.staleness import prepared_data, recorded_prepared_data
from domainbed.sweeping import checks
from domainbed.sweeping.definition import (
    GRID_FLAGS,
    LAUNCH_FLAGS,
    RUN_FLAGS,
    UNHASHED,
    Definition,
    Settings,
    check_size,
)
from domainbed.sweeping.folder import SweepFolder
from domainbed.sweeping.jobs import PlannedJob, plan, real_folder
from domainbed.sweeping.sweep_file import Options, SweepFile, overlaid
from domainbed.sweeping.workers import Workers

_NAMES = ("datasets", "algorithms")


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
    for plugin in flags.get("plugins", ()) if command in ("launch", "resume") else ():
        check_exists(plugin)  # or a typo would be remembered, when there is no job to fail on it
    sweep, variant = SweepFolder.locate(options["output_dir"])
    wanted = [variant] if variant else flags.get("variants")
    remembered = sweep.definitions()
    stands_alone = bool(file) or _stands_alone(command, flags, remembered)
    if file and file.variants:
        variants = {name: overlaid(overlaid(file.options, own), flags) for name, own in file.variants.items()}
        definitions = _of_variants(
            [Definition.from_options(own, name) for name, own in variants.items()], wanted
        )
    elif stands_alone:
        definitions = _of_variants([Definition.from_options(options, variant)], wanted)
    elif command == "launch":
        definitions = _extended(_of_variants(remembered, wanted), flags)
    else:
        definitions = _amended(_of_variants(remembered, wanted), flags, may_add=False)
    check_size(definitions)
    earlier = Settings() if stands_alone and command == "launch" else sweep.settings()
    return Request(
        sweep,
        definitions,
        earlier.updated(options),
        typed=[name for name in LAUNCH_FLAGS if name in flags],
        inherited=[name for name in earlier.not_default() if name not in options or name == "slurm"],
    )


def _stands_alone(command: str, flags: Options, remembered: Sequence[Definition]) -> bool:
    """A command that says what to train, on what, and where that is, takes nothing from earlier launches."""
    if not remembered:
        return bool((flags.keys() & (GRID_FLAGS | RUN_FLAGS)) - UNHASHED)
    # DomainBed's command lines say the first two by default, and always have --command_launcher.
    is_domainbeds = command in ("launch", "delete_incomplete") and "command_launcher" in flags
    return "data_dir" in flags and (is_domainbeds or flags.keys() >= {*_NAMES})


def _extended(remembered: Sequence[Definition], flags: Options) -> list[Definition]:
    """Every algorithm named on every dataset named, with the settings of the launches that have that dataset."""
    if not flags.keys() >= {*_NAMES}:
        return _amended(remembered, flags, may_add=True)
    definitions = []
    for dataset in dict.fromkeys(flags["datasets"]):
        launches = [known for known in remembered if dataset in known.datasets] or remembered
        definitions += _amended(launches, flags | {"datasets": [dataset]}, may_add=True)
    return definitions


def _amended(remembered: Sequence[Definition], flags: Options, may_add: bool) -> list[Definition]:
    """The remembered launches, cut down to the datasets and algorithms named, with the other flags on top."""
    added: dict[str, list[str]] = {}
    for key in filter(flags.__contains__, _NAMES):
        absent = [name for name in flags[key] if all(name not in getattr(each, key) for each in remembered)]
        added[key] = absent if may_add else []
        if absent and may_add:
            note(
                f"Adding {', '.join(absent)} to the sweep in {flags['output_dir']}, with that sweep's settings."
            )
        elif absent and len(absent) < len(flags[key]):
            warn(f"{flags['output_dir']} has no jobs of {', '.join(absent)}: `sweep launch` adds them.")
    kept = []
    for known in remembered:
        names = {
            key: [name for name in getattr(known, key) if name in flags[key]] + added[key] for key in added
        }
        if all(names.values()):
            kept.append(_with_flags(known, flags | names, adding=any(added.values())))
    if remembered and not kept:
        raise DomainBedError(
            f"{flags['output_dir']} has no jobs of these datasets and algorithms: `sweep launch` adds them."
        )
    return kept


def _with_flags(known: Definition, flags: Options, adding: bool) -> Definition:
    changes = _with_absolute_paths(flags) if known.directory != os.getcwd() else dict(flags)
    if adding and "plugins" in changes:  # the sweep's own dataset or launcher may come from the old ones
        given = {os.path.basename(plugin) for plugin in changes["plugins"]}
        old = [plugin for plugin in known.run.get("plugins", ()) if os.path.basename(plugin) not in given]
        changes["plugins"] = old + changes["plugins"]
    before = {**known.run, **{name: getattr(known, name) for name in GRID_FLAGS}}
    after = overlaid(before, changes)
    amended = Definition.from_options(after, known.variant)
    unchanged = {name: old for name, old in known.run.items() if name not in changes and after[name] == old}
    needs_checking = adding or changes.keys() & {"test_envs", "single_source", "data_dir", "plugins"}
    return dataclasses.replace(
        amended,
        # A flag that has since become the default still names the jobs.
        run=amended.run | unchanged,
        directory=known.directory,
        hashed_as={name: value for name, value in known.hashed_as.items() if name not in changes},
        n_environments=amended.n_environments | known.n_environments,
        names_checked=known.names_checked and not needs_checking,
    )


def _with_absolute_paths(flags: Options) -> Options:
    """For jobs that start in the directory that they were first launched from, which is not this one."""
    paths: dict[str, Any] = {
        key: os.path.abspath(flags[key]) for key in flags.keys() & {"data_dir", "init_from"}
    }
    if "plugins" in flags:
        paths["plugins"] = [os.path.abspath(each) if is_file(each) else each for each in flags["plugins"]]
    return flags | paths


def _of_variants(definitions: list[Definition], wanted: Sequence[str] | None) -> list[Definition]:
    known = [definition.variant for definition in definitions if definition.variant]
    for name in wanted or ():
        if name not in known:
            listing = ", ".join(dict.fromkeys(known)) or "none"
            raise DomainBedError(
                f"unknown variant {name!r}.{suggestion(name, known)} This sweep has {listing}."
            )
    return [definition for definition in definitions if not wanted or definition.variant in wanted]


def complete(request: Request, workers: Workers) -> None:
    """Add what may take a worker to learn: each dataset's domains, and whether the data has only moved."""
    checked = [checks.with_names_checked(definition, workers) for definition in request.definitions]
    check_size(checked)
    remembered = request.sweep.definitions()
    request.definitions = [
        _following_moved_data(each, remembered, request.sweep, workers) for each in checked
    ]


def _following_moved_data(
    definition: Definition, remembered: list[Definition], sweep: SweepFolder, workers: Workers
) -> Definition:
    """The definition, with its jobs named after the data's former folder if the data has only moved."""
    related = [
        earlier
        for earlier in reversed(remembered)
        if earlier.variant == definition.variant and set(earlier.datasets) & set(definition.datasets)
    ]
    if same_place := [earlier for earlier in related if _data_folder(earlier) == _data_folder(definition)]:
        movers = (earlier for earlier in same_place if "data_dir" in earlier.hashed_as)
    else:
        movers = (earlier for earlier in related if _has_moved(earlier, definition, sweep, workers))
    if "data_dir" in definition.hashed_as or (former := next(movers, None)) is None:
        return definition
    return dataclasses.replace(
        definition, hashed_as=definition.hashed_as | {"data_dir": former.hashed["data_dir"]}
    )


def _data_folder(definition: Definition) -> str | None:
    return real_folder(definition.run["data_dir"], definition.directory)


def _has_moved(old: Definition, new: Definition, sweep: SweepFolder, workers: Workers) -> bool:
    """Fingerprints decide. Without them, the data has moved if it is no longer where it was."""
    same: dict[str, bool | None] = dict.fromkeys(set(old.datasets) & set(new.datasets))
    untried = set(same)
    for job in plan(sweep, [old], claimed=()):
        with contextlib.suppress(DamagedFileError):
            if (dataset := job.args["dataset"]) in untried and (manifest := job.folder.manifest()):
                untried.remove(dataset)
                same[dataset] = _is_same_data(job, manifest, new, workers)
    if False in same.values() or all(same.values()):
        return all(same.values())
    was, now = _data_folder(old), _data_folder(new)
    if not (was and now and os.path.isdir(now)):
        return False
    folders = [name for name in same if os.path.exists(os.path.join(now, name))]
    return not any(os.path.exists(os.path.join(was, name)) for name in folders or [""])


def _is_same_data(
    job: PlannedJob, manifest: dict[str, Any], new: Definition, workers: Workers
) -> bool | None:
    """Whether the job would find in the new folder what it was trained on. None if that cannot be told."""
    if then := recorded_prepared_data(manifest):
        return prepared_data(_data_folder(new), then["folder"], {}) == then
    config = dataclasses.replace(job.config, data_dir=new.run["data_dir"], plugins=new.run.get("plugins", ()))
    try:
        today = workers.call(checks.data_fingerprint, config, directory=new.directory)
    except DomainBedError:  # the checks before the first job say why
        return False
    return today == (manifest.get("dataset") or {}).get("fingerprint") if today else None
