"""One model from several, by their predictions or their weights, measured and stored like a run."""

import contextlib
import dataclasses
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from domainbed import algorithms, datasets
from domainbed.algorithms._utils.ensemble import to_probabilities
from domainbed.formats.model_file import FORMAT_VERSION
from domainbed.model_files import restore_algorithm, save_tensors
from domainbed.model_selection import checkpoint_methods
from domainbed.model_selection.base import score_of
from domainbed.plugins import load_plugins
from domainbed.runs import launches
from domainbed.runs.config import TrainConfig, recorded_flags
from domainbed.runs.folder import DONE, LAST_MODEL, MANIFEST, RECORDS, SELECTED, RunFolder
from domainbed.system import atomic
from domainbed.system.randomness import separate_streams
from domainbed.training.batches import Feeder, Sampling, training_batches, with_mixing
from domainbed.training.data import load_data
from domainbed.training.evaluation import (
    Snapshot,
    evaluating,
    evaluation_batch_size,
    evaluation_order,
    predicts_from_batch,
    run_model,
    split_batches,
)
from domainbed.training.numerics import torch_settings
from domainbed.training.publishing import describe
from domainbed.training.resolving import Resolved
from domainbed.training.scores import Measurer
from domainbed.training.splits import Split, make_splits

Saved = dict[str, Any]


def averaged_predictions(
    members: Sequence[Saved], shares: Sequence[float] = (), temperature: float = 1
) -> Saved:
    """`shares` add up to 1, and are even by default."""
    state = {
        f"members.{number}.{key}": value
        for number, member in enumerate(members)
        for key, value in member["model_dict"].items()
    }
    state["shares"] = torch.tensor(shares or [1 / len(members)] * len(members))
    state["temperature"] = torch.tensor(float(temperature))
    return {
        **members[0],
        "args": {**members[0]["args"], "algorithm": "Ensemble"},
        "members": [{key: value for key, value in each.items() if key != "model_dict"} for each in members],
        "model_dict": state,
    }


def averaged_weights(members: Sequence[Saved], batches: Iterable[Tensor], device: torch.device) -> Saved:
    """BatchNorm's statistics are estimated again from `batches`, as those of an average are not their average."""
    states = [member["model_dict"] for member in members]
    state = {key: _mean([each.get(key, value) for each in states]) for key, value in states[0].items()}
    algorithm: Any = restore_algorithm({**members[0], "model_dict": state})
    algorithm.to(device)
    _estimate_batch_norm(algorithm, batches)
    algorithm.cpu()
    return {**members[0], "model_dict": algorithm.state_dict()}


def layout(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Equal for models whose weights can be averaged."""
    return {key: getattr(value, "shape", None) for key, value in saved["model_dict"].items()}


def _mean(values: Sequence[Any]) -> Any:
    is_real = isinstance(values[0], Tensor) and values[0].is_floating_point()
    return torch.stack(list(values)).mean(0) if is_real else values[0]


@torch.no_grad()
def _estimate_batch_norm(algorithm: Any, batches: Iterable[Tensor]) -> None:
    algorithm.train()  # which leaves frozen layers in eval mode
    layers = [each for each in algorithm.modules() if isinstance(each, _BatchNorm) and each.training]
    algorithm.eval()
    for count, x in enumerate(batches if layers else (), 1):
        for layer in layers:
            layer.train().momentum = 1 / count  # a plain mean
        algorithm.predict(x)


def config_of(args: Mapping[str, Any], **changes: Any) -> TrainConfig:
    """A recorded run's flags as today's. What chose its hyperparameters is left out: they are known."""
    flags = recorded_flags(args)
    flags.update({"hparams": None, "preset": None, "log": []}, **changes)
    return TrainConfig(**flags)


class RunData:
    """A run's data and splits, on which other models are measured as the trainer would measure them."""

    def __init__(self, config: TrainConfig, hparams: Mapping[str, Any], device: torch.device) -> None:
        self.config, self.device, self._hparams = config, device, dict(hparams)
        self._dataset_class = datasets.find_dataset(config.dataset, config.data_dir)
        with separate_streams(config.seed):
            self.data = load_data(config, self._dataset_class, self._hparams)
        self.splits = make_splits(self.data, config, device)

    def training_inputs(self, steps: int) -> Iterator[Tensor]:
        """Augmented, as in training."""
        feeder = Feeder(with_mixing(self.splits.training, self._hparams), 0, contiguous=True)
        sampling = Sampling(
            self._hparams["batch_size"], self.config.seed, self._hparams.get("class_balanced", False)
        )
        for batches in training_batches(feeder, sampling, range(steps)):
            yield torch.cat([x for x, _ in batches])

    def probabilities(self, saved: Saved, splits: Sequence[Split]) -> list[Tensor]:
        """For each split, on the CPU and in the order of its indices."""
        found = []
        with self._running(saved) as (algorithm, size):
            feeder, snapshot = Feeder(splits, 0, predicts_from_batch(algorithm)), Snapshot(algorithm)
            for batches, split in zip(split_batches(feeder, size, self.config.trial_seed, 0), splits):
                with snapshot.restored_afterwards():
                    logits = run_model(algorithm, batches, False, lambda: None).logits
                order = evaluation_order(
                    torch.arange(len(split)).numpy(), self.config.trial_seed, split.env, split.name
                )
                found.append(to_probabilities(logits).cpu()[order.argsort()])
        return found

    def publish(self, saved: Saved, folder: Path, algorithm: str, account: dict[str, Any]) -> None:
        """Measure the model, and write it as a finished run of `algorithm` with one record.

        `account` goes into run.json: the `command` that made it, and its `members`, each with a `folder` and `step`.
        """
        step = max(member["step"] for member in account["members"])
        config = dataclasses.replace(
            self.config, algorithm=algorithm, hparams_seed=0, output_dir=str(folder), eval="lean"
        )
        with self._running(saved) as (model, size):
            measurer = Measurer(self.splits, config, size, 0, predicts_from_batch(model))
            measured = measurer.measure(model, step, lambda: None)
        record = {"step": step, **measured.figures, "members": len(account["members"])}
        record |= {"hparams": {}, "args": config.as_args()}
        best = {"step": step, "file": LAST_MODEL, "confusion": measured.confusion}
        scores = {method.KEY: score_of(method, record) for method in checkpoint_methods()}
        classes = algorithms.stored_algorithm_class(self.config.as_args(), self._hparams), self._dataset_class
        resolved = Resolved(config, *classes, self._hparams, load_plugins(config.plugins))
        described = describe(resolved, "ensemble", self.data, self.splits, step + 1)
        args = config.as_args() | {"algorithm": saved["args"]["algorithm"]}
        contents = {
            "format_version": FORMAT_VERSION,
            "args": args,
            "model_step": step,
            "command": account["command"],
        }

        folder.mkdir(parents=True, exist_ok=True)
        (folder.parent / launches.ENSEMBLES).touch()
        with (run := RunFolder(folder)).locked():
            for name in (DONE, RECORDS):
                (folder / name).unlink(missing_ok=True)
            with atomic.replacing(folder / LAST_MODEL) as scratch:
                save_tensors(saved | contents, scratch)
            run.write_versioned(MANIFEST, described | {"ensemble": account})
            methods = {key: best | {"score": score} for key, score in scores.items() if score is not None}
            run.write_versioned(SELECTED, {"methods": methods}, indent=None)
            atomic.write_text(folder / RECORDS, json.dumps(record, sort_keys=True) + "\n")
            atomic.write_text(folder / DONE, "done")

    @contextlib.contextmanager
    def _running(self, saved: Saved) -> Iterator[tuple[Any, int]]:
        algorithm = restore_algorithm(saved)
        algorithm.to(self.device)
        settings = torch_settings(self.device, torch.get_num_threads(), "fp32")
        with settings, separate_streams(self.config.seed, self.device), evaluating(algorithm):
            yield algorithm, evaluation_batch_size(algorithm, self.data.input_shape, self.device)
