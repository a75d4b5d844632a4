"""The training loop: steps, checkpoints, and stopping between them. `train_autolr` runs it in two stages."""

import contextlib
import copy
import math
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from domainbed import migrations
from domainbed.errors import DomainBedError
from domainbed.hparams import HParams
from domainbed.runs.config import TrainConfig
from domainbed.runs.folder import LAST_MODEL, plain, reaches
from domainbed.system.machine import handling_stops, usable_cores
from domainbed.system.randomness import restore_streams, seed_streams, stream_states
from domainbed.training import numerics
from domainbed.training.averaging import make_average
from domainbed.training.batches import Batch, Feeder, Sampling, training_batches, with_mixing
from domainbed.training.data import Data, body_units
from domainbed.training.evaluation import evaluation_batch_size
from domainbed.training.initial_weights import build_algorithm
from domainbed.training.logs import Averages, RecordPrinter
from domainbed.training.publishing import Publisher, update_selected
from domainbed.training.resume import StateFile, TrainingState
from domainbed.training.scores import Measurer
from domainbed.training.splits import SplitPool, make_splits


class Diverged(Exception):
    """The loss or a weight is not finite."""


class Paused(Exception):
    """The run has saved the checkpoint that `pause_at` asks for."""


class Interrupted(DomainBedError):
    """The run stopped on request, and the same command resumes it."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.exit_code = 128 + signal_number

    def __str__(self) -> str:
        return f"stopped by {signal.Signals(self.args[0]).name}; run the same command again to resume."


class StopRequest:
    """Turns SIGTERM and Ctrl-C into a request that the loop honours between steps."""

    def __init__(self, stop_after: int | None = None) -> None:
        self.signal_number: int | None = None
        self._stop_after = stop_after

    def count(self, steps_done: int) -> None:
        """Reaching `stop_after` steps acts as a SIGTERM."""
        if steps_done == self._stop_after:
            self.signal_number = signal.SIGTERM

    def poll(self) -> None:
        if self.signal_number is not None:
            raise Interrupted(self.signal_number)

    def listening(self) -> contextlib.AbstractContextManager[None]:
        return handling_stops(self._receive)

    def _receive(self, number: int) -> None:
        if number == signal.SIGINT == self.signal_number:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait; the last checkpoint is still there
        self.signal_number = number


@dataclass(frozen=True)
class Setup:
    """What stays fixed through all the stages of a run."""

    config: TrainConfig
    algorithm_class: Any
    hparams: HParams
    data: Data
    device: torch.device
    steps: int
    checkpoint_freq: int
    state_file: StateFile
    publisher: Publisher
    track: Callable[[dict[str, Any]], None]  # sends a record to the trackers of `--log`
    stop: StopRequest
    pause_at: int | None = None  # a percentage of the steps


def train_stages(setup: Setup, state: TrainingState) -> None:
    """Train from `state` to the end of the last stage, and write the last model."""
    with setup.stop.listening():
        try:
            _Stage(setup, state).train()
            while state.stage + 1 < state.schedule.STAGES:
                state = state.next_stage()
                _Stage(setup, state).train()
            setup.publisher.save_model(state, [LAST_MODEL])
        except (Diverged, Paused):
            raise
        except Exception:
            setup.stop.poll()  # a signal to the whole job may have killed a data worker first
            raise


class _Stage:
    def __init__(self, setup: Setup, state: TrainingState) -> None:
        self._setup, self._state = setup, state
        self._config = state.schedule.stage_config(state.stage, setup.config)
        self._splits = make_splits(setup.data, self._config, setup.device)
        state.fill = gaps.stored() if (gaps := self._splits.all[0].gaps) else None
        self._training = with_mixing(self._splits.training, setup.hparams)
        self._printer = RecordPrinter()
        # On a CPU the model's own threads already use the run's cores.
        self._workers = (
            0 if setup.device.type == "cpu" else min(setup.data.attribute("N_WORKERS", 0), usable_cores())
        )
        self._contiguous = getattr(setup.algorithm_class, "NEEDS_PLAIN_INPUTS", True)
        self._ready_algorithm()
        size = evaluation_batch_size(state.algorithm, setup.data.input_shape, setup.device)
        self._measurer = Measurer(self._splits, self._config, size, self._workers, self._contiguous)

    def train(self) -> None:
        """Train to the end of the stage. Raises Diverged, or Paused or Interrupted once the state is saved."""
        setup, state = self._setup, self._state
        seed_streams(self._config.seed, setup.device)  # for a device that the saved streams do not cover
        restore_streams(state.streams, setup.device)
        adapting = self._config.task == "domain_adaptation"
        feeder = Feeder(
            self._training + (self._splits.unlabeled if adapting else []), self._workers, self._contiguous
        )
        sampling = Sampling(
            setup.hparams["batch_size"],
            self._config.seed,
            setup.hparams["class_balanced"],
            state.schedule.WITH_REPLACEMENT,
        )
        batches = training_batches(feeder, sampling, range(state.steps_done, setup.steps))
        try:
            # The arithmetic is set again, as building a plugin's algorithm may have changed it.
            with contextlib.closing(batches), numerics.arithmetic(self._config.precision):
                while True:
                    goes_on = self._checkpoint() if state.owes_checkpoint else True
                    if not goes_on or state.steps_done >= setup.steps:
                        break
                    self._pause_if_due()
                    setup.stop.poll()
                    started = time.perf_counter()
                    self._step(next(batches), started)
        except Interrupted:
            self._save()
            raise

    def _pause_if_due(self) -> None:
        setup, step = self._setup, self._state.steps_done - 1
        if (
            setup.pause_at
            and step % setup.checkpoint_freq == 0
            and reaches(step, setup.steps, setup.pause_at)
        ):
            raise Paused(f"paused after step {step}")

    def _ready_algorithm(self) -> None:
        setup, state = self._setup, self._state
        if state.algorithm is None:
            state.algorithm = self._new_algorithm()
            state.algorithm.to(setup.device)
            state.weight_average = make_average(setup.hparams, state.algorithm)
            state.streams = stream_states(setup.device)
        if hasattr(state.algorithm, "receive_source_splits"):
            state.algorithm.receive_source_splits(SplitPool(self._training, body_units(setup.data.dataset)))
        if self._config.compile:
            numerics.compile_featurizers(state.algorithm)

    def _new_algorithm(self) -> Any:
        """The weights of `--init_from` are kept for a later stage, when their file may be gone."""
        setup, state = self._setup, self._state
        config = replace(self._config, init_from=None) if state.first_weights else self._config
        algorithm = build_algorithm(
            setup.algorithm_class, config, setup.hparams, setup.data, self._splits.training
        )
        if state.first_weights:
            algorithm.load_state_dict(state.first_weights)
            state.first_weights = None
        elif config.init_from and state.schedule.STAGES > 1:
            state.first_weights = copy.deepcopy(algorithm.state_dict())
        return algorithm

    def _step(self, batches: list[Batch], started: float) -> None:
        setup, state = self._setup, self._state
        step, sources = state.steps_done, len(setup.data.environments) - len(self._config.test_envs)
        state.schedule.apply(state.algorithm, step)
        with numerics.step_precision(setup.device, self._config.precision):
            values = state.algorithm.update(batches[:sources], [x for x, _ in batches[sources:]] or None)
        state.weight_average.after_step(state.algorithm)
        state.averages.add(values)
        state.averages.add({"step_time": time.perf_counter() - started})
        state.steps_done += 1
        state.owes_checkpoint = step % setup.checkpoint_freq == 0 or step == setup.steps - 1
        if not state.averages.loss_is_finite():
            raise Diverged(f"the loss is not finite at step {step}")
        setup.stop.count(state.steps_done)

    def _checkpoint(self) -> bool:
        """Measure and record the last step. False if the schedule ends the stage instead."""
        setup, state = self._setup, self._state
        step, means = state.steps_done - 1, state.averages.means()
        finite = [parameter.isfinite().all() for parameter in state.algorithm.parameters()]
        if not math.isfinite(means.get("loss", 0.0)) or (finite and not torch.stack(finite).all()):
            raise Diverged(f"the loss or the weights are not finite by step {step}")
        average = state.weight_average
        average.before_checkpoint(
            lambda: self._measurer.validation_loss(state.algorithm, step, setup.stop.poll)
        )
        with average.applied(state.algorithm):
            measured = self._measurer.measure(state.algorithm, step, setup.stop.poll)
        figures = state.schedule.figures(state.stage, step, measured.figures, measured.validation_loss)
        if figures is None:
            return False
        smallest = min(len(split) for split in self._splits.all if split.name == "in")
        record = {
            "step": step,
            "epoch": step / (smallest / setup.hparams["batch_size"]),
            **migrations.without(figures, state.newer_scores),
            "mem_gb": numerics.peak_memory_gb(setup.device),
            "hparams": plain(setup.hparams),
            "args": self._config.as_args(),
        }
        # An algorithm that returns its own `step` must not move the checkpoint.
        record |= {f"update_{key}" if key in record else key: mean for key, mean in means.items()}
        if not state.stage:
            update_selected(state, record, measured.confusion, saving=not self._config.skip_model_save)
        state.unpublished, state.owes_checkpoint, state.averages = record, False, Averages()
        # The state goes first, so that whatever a crash leaves half published can be finished from it.
        self._save()
        setup.publisher.publish(state)
        self._printer.print(record)
        setup.track(record)
        return True

    def _save(self) -> None:
        self._state.streams = stream_states(self._setup.device)
        self._setup.state_file.save(self._state)
