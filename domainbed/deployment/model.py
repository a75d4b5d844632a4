"""An exported model in Python: `domainbed.load(path)`."""

import contextlib
import functools
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from domainbed import catalog, datasets
from domainbed.adaptations.base import named_adaptations
from domainbed.algorithms._utils.ensemble import to_probabilities
from domainbed.deployment import adapting
from domainbed.deployment.checks import check_array_units
from domainbed.deployment.inputs import Source
from domainbed.deployment.predicting import Predictions, table_of
from domainbed.deployment.segments import SMOOTHING, Segmenter
from domainbed.deployment.streaming import Stream
from domainbed.errors import DomainBedError
from domainbed.features import needing_backbone, stored_embedding
from domainbed.features.embedder import Embedder, embedder_again
from domainbed.formats.model_file import SOURCES, read_export, write_export
from domainbed.model_files import restore_algorithm, with_backbone_at
from domainbed.model_selection import IIDAutoLRAccuracySelectionMethod
from domainbed.plugins import load_plugins
from domainbed.preparing.names import find_name
from domainbed.runs.config import TrainConfig, recorded_flags
from domainbed.system.devices import pick_device, to_device
from domainbed.system.outputs import MODEL, check_output
from domainbed.system.randomness import separate_streams
from domainbed.system.seeds import seed_hash
from domainbed.training.batches import Feeder
from domainbed.training.data import Data, load_data
from domainbed.training.evaluation import (
    Outputs,
    Snapshot,
    evaluation_batch_size,
    evaluation_order,
    joined,
    run_model,
    split_batches,
)
from domainbed.training.gaps import Gaps
from domainbed.training.numerics import torch_settings
from domainbed.training.splits import Split, Splits, make_splits

__all__ = ["Model", "load"]

MOST_ACCURACY_GAP = 0.02  # another device, or other batches for ARM and MTL, change a few predictions

_Path = str | os.PathLike[str]


def load(
    path: _Path, *, plugins: _Path | Iterable[_Path] = (), device: str = "auto", backbone: _Path | None = None
) -> "Model":
    """Open what `domainbed export` wrote. The file imports nothing: name a plugin's file in `plugins`.

    A model of frozen features or adapters finds its backbone as before, unless `backbone` says where it is now.
    """
    saved, description = read_export(Path(path))
    load_plugins([plugins] if isinstance(plugins, str | os.PathLike) else plugins)
    model = Model(saved, description, pick_device(device), backbone)
    model._file = Path(path).absolute()
    return model


class Model:
    """Made by `load`. `description` also holds the step, the recorded accuracy and the retraining command."""

    _file: Path | None = None  # that it was loaded from
    _originals_file: Path | None = None  # if it was adapted since

    def __init__(
        self,
        saved: dict[str, Any],
        description: dict[str, Any],
        device: torch.device,
        backbone: _Path | None = None,
    ) -> None:
        self.description = description
        self.class_names: list[str] = description["class_names"]
        self.channel_names: list[str] | None = description["channel_names"]
        self.input_shape: tuple[int, ...] = tuple(description["input_shape"])
        adapted = description.get("adapted_backbone")
        if adapted and backbone:
            saved = with_backbone_at(saved, os.fspath(backbone))
        with needing_backbone(adapted) if adapted else contextlib.nullcontext():
            self.algorithm = restore_algorithm(saved)
        self.algorithm.to(device)
        self.device, self._args, self._hparams = device, saved["args"], saved["model_hparams"]
        self.batch_size = evaluation_batch_size(self.algorithm, self.input_shape, device)
        self._needs_plain_inputs = getattr(self.algorithm, "NEEDS_PLAIN_INPUTS", True)
        self._settings = {key: value for key, value in saved.items() if key != "model_dict"}
        self.source_state = {
            key: value for key, value in saved["model_dict"].items() if key.startswith(f"{SOURCES}.")
        }
        self.gaps = Gaps.restored(saved["model_fill"]) if saved.get("model_fill") else None
        self.decision: list[float] | None = description.get("decision")  # see `results.metrics`
        self._embedding = stored_embedding(description)
        self._backbone_moved_to = os.fspath(backbone) if backbone else None
        if backbone and not (self._embedding or adapted):
            raise DomainBedError(
                "--backbone is for models of frozen features or adapters, and this one holds all its weights."
            )

    def predict(self, source: Source | np.ndarray | Tensor, **options: Any) -> pd.DataFrame:
        """The table that `domainbed predict` writes, for a file, a folder, a DataFrame or finished inputs.

        `options` are that command's flags. With labels present, `.attrs` has `accuracy` and `macro_f1`.
        """
        if isinstance(source, Source):
            return Predictions(self, **options).table(source)
        min_confidence = options.pop("min_confidence", 0.0)
        batch = self._checked_batch(source, options)
        return table_of({"index": np.arange(len(batch))}, self.run(batch), self, min_confidence)

    def adapt(
        self,
        source: Source | np.ndarray | Tensor,
        y: Any = None,
        *,
        adaptation: str | type = catalog.DEFAULT_ADAPTATION,
        hparams: Mapping[str, Any] | None = None,
        together: bool = False,
        ignore_labels: str | Sequence[str] = (),
        **options: Any,
    ) -> "Model":
        """A new model, fitted to the one domain in `source`, which is what `predict` takes. This one stays as it is.

        `y` labels an array's examples, with None or -1 for those that have no label. The rest are the command's flags.
        """
        ((name, method),) = named_adaptations([adaptation], hparams or {}).items()
        adapting.check_adaptable(self, method)
        sample = adapting.Sample(self)
        if isinstance(source, Source):
            if y is not None:
                raise DomainBedError("y is for arrays: name a table's column of labels as label=.")
            ignored = [ignore_labels] if isinstance(ignore_labels, str) else list(map(str, ignore_labels))
            inputs, labels = adapting.read_examples(self, source, sample, together, ignored, options)
            origin = "a DataFrame" if isinstance(source, pd.DataFrame) else os.fspath(source)
        else:
            batch = self._checked_batch(source, options | ({"ignore_labels": True} if ignore_labels else {}))
            sample.add(np.arange(len(batch)), adapting.array_labels(self, y, len(batch)))
            adapting.check_enough(sample)
            (inputs, labels), origin = sample.tensors(lambda rows: batch[rows]), "an array"
        description = adapting.describe_adapted(self, name, method, origin, sample, len(labels))
        saved = adapting.adapted(self, method, inputs, labels)
        if self.decision:  # the correction counts the classes' shares once more, with this weight
            power = 1 + float(saved["model_dict"].get("correction.weight", 0))
            description["decision"] = [weight**power for weight in self.decision]
        new = Model(saved, description, self.device, self._backbone_moved_to)
        new._originals_file = self._file
        return new

    def save(self, path: _Path) -> None:
        """Write a file for `load` and `domainbed predict`."""
        check_output(Path(path), MODEL, "the path", inputs=filter(None, [self._originals_file]))
        write_export(Path(path), self.saved, self.description)

    @property
    def saved(self) -> dict[str, Any]:
        """What its file holds beside the description."""
        state = self.algorithm.state_dict()
        state.update({key: value.cpu() for key, value in state.items() if isinstance(value, Tensor)})
        state.update(self.source_state)
        return {**self._settings, "model_dict": state}

    def segments(self, source: Source, smoothing: float = SMOOTHING, **options: Any) -> pd.DataFrame:
        """The table that `domainbed predict --segments` writes: stretches of one class."""
        if not isinstance(source, Source):
            raise DomainBedError(
                "segments need a recording: give its file, or a DataFrame with a row for each sample."
            )
        predictions = Predictions(self, **options)
        segmenter = Segmenter(predictions, smoothing)
        predictions.make(source)
        return segmenter.table()

    def stream(self, **options: Any) -> Stream:
        """Takes samples as they arrive, and gives `predict`'s windows. `options` are its flags."""
        return Stream(self, **options)

    def probabilities(self, inputs: np.ndarray | Tensor) -> np.ndarray:
        """(example, class) for inputs of `input_shape`, taken in the order given. Their units are not checked."""
        return self.run(self._as_batch(inputs))

    def test_accuracy(self, data_dir: _Path | None = None) -> float:
        """Measure again, in the batches that the run used, what it recorded as `description["test_accuracy"]`."""
        description = self.description
        env = description["test_env"]
        if env is None:
            raise DomainBedError(
                "this model was not chosen for a test environment, so it has no accuracy to check."
            )
        splits = [split for split in self.own_data(data_dir)[1].all if (split.env, split.name) == (env, "in")]
        return joined([outputs for _, _, outputs in self.outputs(splits)]).accuracy()

    def own_data(self, data_dir: _Path | None, **hparams: Any) -> tuple[Data, Splits]:
        """The dataset that the model was trained on, split as its run split it. `hparams` replace the run's."""
        flags = recorded_flags(self._args)
        if self.description["selection"] == IIDAutoLRAccuracySelectionMethod.KEY:
            flags["holdout_fraction"] = 0  # the second stage uses whole environments
        config = TrainConfig(**{**flags, "data_dir": data_dir or flags["data_dir"]})
        hparams = {**self._hparams, **hparams}
        with separate_streams(config.seed):
            data = load_data(config, datasets.find_dataset(config.dataset, config.data_dir), hparams)
        then, now = self.description["data_fingerprint"], data.attribute("data_fingerprint")
        if then and now and then != now:
            raise DomainBedError(
                f"{config.dataset} has changed since this model was trained: give the data of then."
            )
        return data, make_splits(data, config, self.device)

    def outputs(
        self, splits: Sequence[Split], with_features: bool = False
    ) -> Generator[tuple[Split, np.ndarray, Outputs], None, None]:
        """Of each batch that the run measured, with its examples' places in their environment."""
        config = TrainConfig(**recorded_flags(self._args))
        seed, size = seed_hash(config.seed, "evaluation", self.description["step"]), self.batch_size
        feeder, snapshot = Feeder(splits, 0, self._needs_plain_inputs), Snapshot(self.algorithm)
        for batches, split in zip(split_batches(feeder, size, config.trial_seed, seed), splits):
            order = evaluation_order(split.indices.numpy(), config.trial_seed, split.env, split.name)
            with self.running(seed_hash(seed, split.env, split.name)), snapshot.restored_afterwards():
                for number, batch in enumerate(batches):
                    outputs = run_model(self.algorithm, [batch], with_features, lambda: None)
                    yield split, order[number * size : (number + 1) * size], outputs

    def named(self, labels: Sequence[str]) -> list[str]:
        """A file's labels, with the classes' names in place of the numbers that stand for them."""
        known = self.description["preprocessing"].get("class_labels") or []
        places = {label: find_name(label, known) for label in set(labels)}
        names = {label: label if at is None else self.class_names[at] for label, at in places.items()}
        return [names[label] for label in labels]

    @functools.cached_property
    def embedder(self) -> Embedder | None:
        """The backbone of a model of frozen features. It is loaded with the first files: features need none."""
        if self._embedding is None:
            return None
        return embedder_again(self._embedding, self.device, self._backbone_moved_to)

    def run(self, items: Any, load: Callable[[Any], Tensor] = lambda batch: batch) -> np.ndarray:
        """Probabilities, batch by batch as the trainer evaluates. `load` makes inputs of a slice of `items`."""
        parts = []
        with self.running():
            for start in range(0, len(items), self.batch_size):
                batch = to_device(self.shaped(load(items[start : start + self.batch_size])), self.device)
                logits = self.algorithm.predict(batch.contiguous() if self._needs_plain_inputs else batch)
                parts.append(to_probabilities(logits.float()))
        probabilities = torch.cat(parts).cpu().numpy()
        if np.isnan(probabilities).any():
            raise DomainBedError(
                "the model's output is not a number: check the inputs' units, or export another step."
            )
        return probabilities

    @contextlib.contextmanager
    def running(self, seed: int = 0) -> Iterator[None]:
        settings = torch_settings(self.device, torch.get_num_threads(), "fp32")
        with settings, separate_streams(seed, self.device), torch.no_grad():
            yield

    def shaped(self, inputs: Tensor) -> Tensor:
        """As the algorithm takes them: in its shape, and without gaps."""
        shape, expected = _without_unit_height(inputs.shape[1:]), _without_unit_height(self.input_shape)
        if shape != expected:
            uncut = len(expected) == 2 and shape == expected[:1]
            hint = " Give an uncut recording to `predict` as pandas.DataFrame(array, columns=model.channel_names)."
            raise DomainBedError(
                f"this model takes a batch of examples of shape {expected}, not of {shape}.{hint * uncut}"
            )
        inputs = inputs.reshape(len(inputs), *self.input_shape)
        return self.gaps.filled(inputs) if self.gaps else inputs

    def _checked_batch(self, inputs: Any, options: Mapping[str, Any]) -> Tensor:
        for name in options.keys() - {"accept"}:
            raise DomainBedError(
                f"an array holds finished examples, so {name} does not apply: give a DataFrame."
            )
        batch = self._as_batch(inputs)
        check_array_units(batch, self.algorithm, self.description, options.get("accept", ()))
        return batch

    def _as_batch(self, inputs: Any) -> Tensor:
        try:
            batch = (
                inputs.detach().float()
                if isinstance(inputs, Tensor)
                else torch.tensor(np.ascontiguousarray(inputs, np.float32))
            )
        except (ValueError, TypeError) as error:
            raise DomainBedError(
                f"the inputs are not an array of numbers ({error}). To predict on several files, give their "
                'folder, or for images a DataFrame with their names in a column "path".'
            ) from error
        batch = self.shaped(batch)
        if str(getattr(inputs, "dtype", "")).endswith("uint8") and inputs.ndim == 4:
            batch = batch / 255  # as when the same pixels are read from an .npz file
        if not len(batch) or not batch.isfinite().all():
            raise DomainBedError(
                "the inputs are empty, or hold a missing or infinite value: mend or remove it."
            )
        return batch


def _without_unit_height(shape: Sequence[int]) -> tuple[int, ...]:
    """(channels, time) and (channels, 1, time) stand for each other."""
    return tuple(shape[::2] if len(shape) == 3 and shape[1] == 1 else shape)
