"""One run from start to finish: claim the folder, load the data, start or resume, and mark the end."""

import contextlib
import dataclasses
import os
import traceback
from collections.abc import Iterator
from typing import Any

import torch

from domainbed.errors import DomainBedError, note, suggestion, warn
from domainbed.hparams.resolving import explaining_missing_hparams
from domainbed.runs import folder as files
from domainbed.runs.config import TrainConfig
from domainbed.runs.folder import RunFolder, RunState, plain
from domainbed.runs.staleness import Staleness
from domainbed.system import atomic
from domainbed.system.devices import pick_device
from domainbed.training import init_from, logs, numerics, resume
from domainbed.training.batches import with_mixing
from domainbed.training.checks import check_source_count
from domainbed.training.data import keep_on_device, load_data
from domainbed.training.initial_weights import build_algorithm
from domainbed.training.loop import Diverged, Interrupted, Paused, Setup, StopRequest, train_stages
from domainbed.training.publishing import Publisher, describe
from domainbed.training.resolving import Resolved, resolve_config
from domainbed.training.schedules import Schedule
from domainbed.training.splits import make_splits, with_split


def train(
    config: TrainConfig | None = None,
    *,
    stop_after: int | None = None,
    pause_at: int | None = None,
    **flags: Any,
) -> RunFolder:
    """Do what `domainbed train` does, and return the run's folder.

    `flags` are the command's, and override `config`. An unfinished folder is resumed, and a finished one
    is left as it is. With `stop_after`, the run saves and raises after that many steps, as on SIGTERM.
    With `pause_at`, it saves and returns at the first checkpoint past that percentage of its steps.
    """
    known = [field.name for field in dataclasses.fields(TrainConfig)]
    for name in flags.keys() - known:
        hint = suggestion(name, known) or f" Hyperparameters go in hparams={{{name!r}: ...}}."
        raise DomainBedError(f"train has no argument {name!r}.{hint}")
    return execute(dataclasses.replace(config or TrainConfig(), **flags), Schedule, stop_after, pause_at)


def execute(
    config: TrainConfig, schedule: type[Schedule], stop_after: int | None = None, pause_at: int | None = None
) -> RunFolder:
    folder = RunFolder(config.output_dir)
    folder.check_writable()
    with logs.copying_output() as copy_output_into:
        with _telling_the_sweep(folder):
            resolved, device = resolve_config(config), pick_device(config.device)
            if config.init_from and not folder.records():
                init_from.find_model(config.init_from, config.as_args())
        folder.path.mkdir(parents=True, exist_ok=True)
        with folder.locked():
            if begun := folder.begun():
                resolved = resume.continued(folder, begun, resolved, schedule.COMMAND)
            if files.DONE in folder.file_names():
                _refuse_if_stale(folder, resolved.config)
                note(f"{folder.path} is finished already; nothing to do.")
            else:
                copy_output_into(folder.path)
                with _recording_failure(folder):
                    _finish(folder, begun or {}, resolved, schedule, device, stop_after, pause_at)
            logs.print_selected(folder)
    return folder


def _finish(
    folder: RunFolder,
    begun: dict[str, Any],
    resolved: Resolved,
    schedule: type[Schedule],
    device: torch.device,
    stop_after: int | None,
    pause_at: int | None,
) -> None:
    """Train in a locked folder, from its saved state or from the start, and mark how it ended."""
    config, hparams = resolved.config, dict(resolved.hparams)
    atomic.remove_scratch_files(folder.path)
    (folder.path / files.FAILURE).unlink(missing_ok=True)
    folder.carry_on()
    # Sums on a CPU depend on the number of threads, so a resumed run keeps the number it began with.
    threads = config.threads or begun.get("threads") or torch.get_num_threads()
    with numerics.torch_settings(device, threads, config.precision):
        data = load_data(config, resolved.dataset_class, hparams)
        config = with_split(config, data)
        splits = make_splits(data, config, device)
        check_source_count(config, resolved.algorithm_class, len(splits.training))
        steps = config.steps or begun.get("steps") or data.attribute("N_STEPS", 5001)
        every = (
            config.checkpoint_freq or begun.get("checkpoint_freq") or data.attribute("CHECKPOINT_FREQ", 100)
        )
        manifest = describe(
            dataclasses.replace(resolved, config=config), schedule.COMMAND, data, splits, steps
        )
        if begun:
            resume.check_inputs(folder, begun, manifest)
        logs.print_start(manifest, hparams)
        if config.data_on_device == "on":
            keep_on_device(data, device)

        state = resume.saved_state(folder, hparams, device)
        if state is None:
            state = resume.TrainingState(schedule(hparams, steps))
            manifest |= {"checkpoint_freq": every, "flag_defaults": TrainConfig().as_args()}
            manifest["started_from"] = init_from.ancestry(config, data, hparams)
            if config.init_from:
                manifest["init_from_file"] = str(init_from.find_model(config.init_from, config.as_args()))
                manifest["init_from_sha256"] = init_from.model_digest(config.as_args())
            folder.write_versioned(files.MANIFEST, plain(manifest))
        publisher, state_file = Publisher(folder, config, data, hparams), resume.StateFile(folder)
        publisher.publish(state)  # whatever a crash left half written

        with logs.tracking(folder, config.as_args(), plain(hparams)) as track:
            setup = Setup(
                config, resolved.algorithm_class, hparams, data, device, steps, every,
                state_file, publisher, track, StopRequest(stop_after), pause_at,
            )  # fmt: skip
            try:
                train_stages(setup, state)
            except Paused as reason:
                atomic.write_text(folder.path / files.PAUSED, f"{reason}\n")
                note(f"{reason}; without --pause_at, the same command goes on.")
                return
            except Diverged as reason:
                atomic.write_text(folder.path / files.DIVERGED, f"{reason}\n")
                warn(f"the run diverged: {reason}. Its earlier checkpoints still count.")
    atomic.write_text(folder.path / files.DONE, "done")
    state_file.remove()


def _refuse_if_stale(folder: RunFolder, config: TrainConfig) -> None:
    if changes := Staleness().changes(folder.path, folder.manifest(), (os.getcwd(), config.as_args())):
        raise DomainBedError(
            f"{folder.path} holds a finished run that is stale: {changes[0]}. Choose another --output_dir."
        )


@contextlib.contextmanager
def _telling_the_sweep(folder: RunFolder) -> Iterator[None]:
    """Bad flags make no folder. If a sweep has made one already, it will look there for the cause."""
    try:
        yield
    except DomainBedError as error:
        if folder.path.is_dir() and folder.state() is RunState.WAITING:
            folder.record_failure(str(error))
        raise


@contextlib.contextmanager
def _recording_failure(folder: RunFolder) -> Iterator[None]:
    try:
        with explaining_missing_hparams(), numerics.explaining_compile_limits():
            yield
    except Interrupted:
        raise
    except Exception as error:
        expected = isinstance(error, DomainBedError)
        summary = str(error) if expected else f"{type(error).__name__}: {error}"
        folder.record_failure(summary.strip().splitlines()[0])
        with contextlib.suppress(OSError), open(folder.path / "err.txt", "a", encoding="utf-8") as log:
            log.write(f"error: {error}\n" if expected else traceback.format_exc())
        raise


def rehearse(config: TrainConfig) -> None:
    """Build the dataset, its splits and the algorithm once, on the CPU, as a sweep does to meet errors early."""
    if RunFolder(config.output_dir).records():
        config = dataclasses.replace(config, init_from=None)  # a run that has begun no longer needs it
    resolved = resolve_config(config)
    config, hparams = resolved.config, dict(resolved.hparams)
    with explaining_missing_hparams():
        data = load_data(config, resolved.dataset_class, hparams)
        splits = make_splits(data, config, torch.device("cpu"))
        with_mixing(splits.training, hparams)
        build_algorithm(resolved.algorithm_class, config, hparams, data, splits.training, rehearsing=True)
