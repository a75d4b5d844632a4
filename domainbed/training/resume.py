"""How a run resumes. `run.py` calls the three steps in this order.

1. `continued`: the folder must hold the run that is asked for, and that run keeps its own settings.
2. `check_inputs`: once the data is loaded, it must be the data that the run began on.
3. `saved_state`: resume.pt gives back the `TrainingState`, or else the run starts again.

The loop saves that state before it publishes a checkpoint, and when it is told to stop. Batches depend only
on the seed and the step, so nothing else is needed to go on exactly as an undisturbed run would.
"""

import io
import json
import pickle
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn

from domainbed import migrations, plugins
from domainbed.errors import DomainBedError, import_extra, note, warn, warn_once
from domainbed.formats.model_file import is_whole_zip
from domainbed.hparams import HParams
from domainbed.hparams.declaring import parse_hparams
from domainbed.hparams.resolving import resolve_hparams
from domainbed.model_files import save_tensors
from domainbed.runs.config import FLAGS, Role, TrainConfig, flag_names
from domainbed.runs.folder import MANIFEST, RECORDS, RESUME, SELECTED, RunFolder, plain
from domainbed.system import atomic
from domainbed.training.averaging import WeightAverage
from domainbed.training.gaps import Fill
from domainbed.training.init_from import model_digest
from domainbed.training.logs import Averages
from domainbed.training.resolving import Resolved
from domainbed.training.schedules import Schedule

_FORMAT_VERSION = 1
# Data is compared by fingerprint and hyperparameters by value, not by how the flags spell them.
_COMPARED = FLAGS.keys() - {"output_dir", "data_dir", "hparams", *flag_names(Role.EXECUTION)}
_DATASET_DEFAULTS = {"steps": "N_STEPS", "checkpoint_freq": "CHECKPOINT_FREQ"}

Json = dict[str, Any]


@dataclass
class TrainingState:
    schedule: Schedule
    stage: int = 0
    # The whole object: many algorithms make state lazily, outside their state dict and optimisers.
    algorithm: Any = None
    weight_average: WeightAverage = field(default_factory=WeightAverage)
    steps_done: int = 0
    owes_checkpoint: bool = False  # the last step's checkpoint has not been measured yet
    averages: Averages = field(default_factory=Averages)
    streams: dict[str, Any] = field(default_factory=dict)
    records_bytes: int = 0  # the length of results.jsonl, without `unpublished`
    unpublished: dict[str, Any] | None = None  # a record that may or may not have reached the folder
    selected: dict[str, dict[str, Any]] = field(default_factory=dict)
    first_weights: dict[str, Any] | None = None  # what `--init_from` gave, until the next stage starts
    # Those that its first records lack. A run keeps the scores that it began with.
    newer_scores: frozenset[str] = frozenset()
    fill: Fill | None = None  # of a table's gaps, in this stage

    def next_stage(self) -> "TrainingState":
        """A new start, which continues the same records."""
        kept = {name: getattr(self, name) for name in ("records_bytes", "selected", "first_weights")}
        return TrainingState(self.schedule, self.stage + 1, **kept)


def continued(folder: RunFolder, begun: Json, resolved: Resolved, command: str) -> Resolved:
    """`resolved` with the settings that the folder's run began with. Another run is refused.

    Only what a user chose can make two runs differ. Where a default has changed since, the run keeps its own.
    Here and below, `then` is of the run that began, and `now` is of this command.
    """
    then, now = TrainConfig().as_args() | begun["args"], resolved.config.as_args()
    former_flags = _former_defaults(begun, then, now)
    kept = former_flags | {"split_by": now["split_by"] or then["split_by"]}
    _refuse_another_run(folder, begun, resolved, then, now | kept, command)
    if MANIFEST not in folder.file_names():  # DomainBed's run saved no state, so it starts again as ours
        return resolved

    used = begun["hparams"]
    former_hparams = {
        name: used[name] for name, value in resolved.hparams.items() if _differs(used, name, value)
    }
    if former := former_flags | former_hparams:
        today = plain(resolved.hparams) | now
        listing = ", ".join(f"{name} {value} (now {today[name]})" for name, value in former.items())
        warn(f"defaults have changed since this run began, and it keeps its own: {listing}.")
    hparams = used | resolved.hparams | former_hparams | _added_since(used, resolved)
    return replace(resolved, config=replace(resolved.config, **kept), hparams=hparams)


def _former_defaults(begun: Json, then: Json, now: Json) -> Json:
    """The flags that both commands left at their defaults, where that default has changed."""
    defaults = TrainConfig().as_args()
    return {
        name: former
        for name, former in begun["flag_defaults"].items()
        if name in _COMPARED
        and former != defaults[name]
        and (then[name], now[name]) == (former, defaults[name])
    }


def _refuse_another_run(
    folder: RunFolder, begun: Json, resolved: Resolved, then: Json, now: Json, command: str
) -> None:
    # What these two flags come to when they are not given.
    lengths = {
        name: (None if then[name] else begun.get(name)) or getattr(resolved.dataset_class, default, None)
        for name, default in _DATASET_DEFAULTS.items()
    }
    chosen = sorted(parse_hparams(then["hparams"]) | parse_hparams(now["hparams"]))

    def comparable(flags: Json, command: str, hparams: HParams) -> Json:
        return {
            **{name: value for name, value in flags.items() if name in _COMPARED},
            **{name: flags[name] or length for name, length in lengths.items()},
            **{"test_envs": sorted(flags["test_envs"]), "command": command},
            **{f"the hyperparameter {name}": hparams.get(name, "(not set)") for name in chosen},
        }

    if _is_same_model(begun, then, now):
        now = now | {"init_from": then["init_from"]}
    then = comparable(then, begun.get("command", command), begun["hparams"])
    now = comparable(now, command, plain(resolved.hparams))
    if differences := [
        f"{key} is {then[key]} there and {now[key]} here" for key in now if then[key] != now[key]
    ]:
        raise DomainBedError(
            f"{folder.path} holds another run: {'; '.join(differences)}. Choose another --output_dir."
        )


def _is_same_model(begun: Json, then: Json, now: Json) -> bool:
    """`--init_from` may be spelt otherwise after a project has moved, and its file may be gone."""
    if then["init_from"] == now["init_from"] or not (then["init_from"] and now["init_from"]):
        return then["init_from"] == now["init_from"]
    if digest := model_digest(now):
        return digest == begun.get("init_from_sha256")
    return Path(then["init_from"]).name == Path(now["init_from"]).name


def _differs(old: HParams, name: str, now: Any) -> bool:
    try:
        return name in old and json.dumps(now, sort_keys=True) != json.dumps(old[name], sort_keys=True)
    except TypeError:  # a plugin's own object, such as a function, which run.json holds only as text
        return False


def _added_since(old: HParams, resolved: Resolved) -> HParams:
    """Hyperparameters newer than the run get their plain defaults: a draw or a preset would change it."""
    if not (added := resolved.hparams.keys() - old.keys()):
        return {}
    config = replace(resolved.config, hparams_seed=0, preset=None, search=None)
    defaults = resolve_hparams(config, resolved.algorithm_class, resolved.dataset_class)
    return {name: migrations.FORMER_HPARAMS.get(name, defaults[name]) for name in added & defaults.keys()}


def check_inputs(folder: RunFolder, begun: Json, now: Json) -> None:
    """`now` is the run.json of a fresh start. Other data is refused; an edited plugin may be a crash's fix."""
    was, found = (begun.get("dataset") or {}).get("fingerprint"), now["dataset"]["fingerprint"]
    if was not in (None, found):
        raise DomainBedError(
            f"{folder.path} began on other data (fingerprint {was}, now {found}). Restore the data, "
            "or start again: with another --output_dir, or in a sweep with --rerun_stale."
        )
    # resume.pt holds transformers' own objects, whose layout differs between its versions.
    version = (begun.get("libraries") or {}).get("transformers")
    holds_them = version and str(now["hparams"].get("backbone")).startswith("hf:")
    if holds_them and version != import_extra("transformers", "transformers").__version__:
        raise DomainBedError(
            f"{folder.path} began with transformers {version}: install that version to resume it, "
            "or start again with another --output_dir."
        )
    then, today = begun["origin"], now["origin"]
    edited = {
        name: Path(source["file"]).name
        for name, source in today["sources"].items()
        if then["sources"].get(name, source)["sha256"] != source["sha256"]
    }
    if edited and (then.get("uses_plugins", True) or today["uses_plugins"]):
        for name in edited:
            warn(f"plugin {name} has changed since this run began; resuming with the new code.")
        files = sorted({*(begun.get("edited_in_mid_run") or ()), *edited.values()})
        folder.add_to_manifest(edited_in_mid_run=files)  # which makes the run stale


def saved_state(folder: RunFolder, hparams: HParams, device: torch.device) -> TrainingState | None:
    """The state to resume from. If there is none that fits the records, both are set aside."""
    records = folder.path / RECORDS
    size = records.stat().st_size if records.exists() else 0
    first = folder.records()[:1]
    state = StateFile(folder).load(device) if first else None
    if state is not None and size >= state.records_bytes:
        note(f"resuming after step {state.steps_done - 1}.")
        state.newer_scores = migrations.scores_newer_than(first[0])
        for name, values in migrations.newer_tensors(state.algorithm._buffers).items():
            state.algorithm.register_buffer(name, values)
        for module in state.algorithm.modules():  # today's code may read more hyperparameters than it holds
            if isinstance(own := getattr(module, "hparams", None), dict):
                own.update(hparams | own)
        return state
    if (folder.path / RESUME).exists():
        folder.set_aside(RESUME)
    (folder.path / SELECTED).unlink(missing_ok=True)
    if size:
        old = folder.set_aside(RECORDS)
        note(f"there is no state to resume; starting again, with the old records in {old}.")
    return None


class StateFile:
    """resume.pt, which no failure deletes. Unlike a model file it is a full pickle, so only its run loads it."""

    def __init__(self, folder: RunFolder) -> None:
        self._path = folder.path / RESUME

    def save(self, state: TrainingState) -> None:
        contents = {"format_version": _FORMAT_VERSION, "progress": state}
        try:
            with atomic.replacing(self._path) as scratch:
                save_tensors(contents, scratch, cloudpickle)
        except (OSError, MemoryError):
            raise
        except Exception as error:
            if repr(error) != repr(_pickling_error(contents)):
                raise  # the device failed, or a data worker died meanwhile
            outcome = "go back to its last saved state" if self._path.exists() else "start again"
            warn_once(f"the algorithm cannot be pickled ({error}), so if this run stops it will {outcome}.")

    def load(self, device: torch.device) -> TrainingState | None:
        """None if there is no file, or it is damaged. Any other failure, such as too little memory, raises."""
        if not self._path.exists():
            return None
        if not is_whole_zip(self._path):
            warn(f"{self._path} is damaged.")
            return None

        def place(storage: Any, location: str) -> Any:
            if location == "cpu":  # a run on a GPU keeps some tensors on the host
                return storage
            return torch.serialization.default_restore_location(storage, str(device))

        try:
            saved = torch.load(self._path, place, _PickleModule, weights_only=False)
        except (ImportError, AttributeError) as error:
            raise DomainBedError(
                f"{self._path} needs code that is not here ({error}). Restore that code or name its file "
                f"in --plugins; or delete {RESUME} to start again."
            ) from error
        if saved["format_version"] > _FORMAT_VERSION:
            raise DomainBedError(f"{self._path} was written by a newer domainbed: upgrade the package.")
        state = saved["progress"]
        if device.type != "cpu" and not state.streams.keys() & {"cuda", "mps"}:
            _move_from_cpu(state.algorithm, device)
        return state

    def remove(self) -> None:
        self._path.unlink(missing_ok=True)


class _PickleModule:
    """What `torch.load` takes in place of `pickle`, to find each class where it is today."""

    load = pickle.load

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            try:
                return super().find_class(*migrations.present_name(module, name))
            except (ImportError, AttributeError):
                # Users move their classes too, from one plugin file to another.
                namesakes = {cls for cls in plugins.defined_classes() if cls.__qualname__ == name}
                if len(namesakes) != 1 or module.startswith("domainbed."):
                    raise
                return namesakes.pop()


class _PicklerWithoutData(cloudpickle.Pickler):
    def persistent_id(self, value: Any) -> str | None:
        return "storage" if torch.is_storage(value) else None


def _pickling_error(contents: Any) -> Exception | None:
    """What pickling alone raises, with neither the device nor the disk involved."""
    try:
        _PicklerWithoutData(io.BytesIO(), protocol=torch.serialization.DEFAULT_PROTOCOL).dump(contents)
    except Exception as error:
        return error
    return None


def _move_from_cpu(algorithm: nn.Module, device: torch.device) -> None:
    """`Module.to`, and what it misses: optimisers' state, and modules and real tensors in plain attributes."""
    held = list(reachable(algorithm, set()))
    for value in held:
        if isinstance(value, nn.Module):
            value.to(device)
        elif isinstance(value, Tensor) and value.is_cpu and value.is_floating_point():
            torch.utils.swap_tensors(value, value.detach().to(device).requires_grad_(value.requires_grad))
    for value in held:
        if isinstance(value, torch.optim.Optimizer):
            value.load_state_dict(value.state_dict())  # which puts the state beside its parameters


def reachable(value: Any, seen: set[int]) -> Iterator[Any]:
    """`value`, and then what it holds if it is a module or a container."""
    if id(value) in seen:
        return
    seen.add(id(value))
    yield value
    members = vars(value) if isinstance(value, nn.Module) else value
    if isinstance(members, dict | list | tuple):
        for member in list(members.values() if isinstance(members, dict) else members):
            yield from reachable(member, seen)
