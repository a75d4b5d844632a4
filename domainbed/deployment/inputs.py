"""New files as a model's inputs, read as its training data was."""

import dataclasses
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import Tensor, nn

from domainbed.datasets.image_files import open_rgb, read_image
from domainbed.deployment import checks
from domainbed.errors import DomainBedError, counted, suggestion, warn
from domainbed.features.embedder import Embedder
from domainbed.flags import flags_of
from domainbed.preparing import summary
from domainbed.preparing.files import PathPattern
from domainbed.preparing.names import listing
from domainbed.preparing.reading import Reader
from domainbed.preparing.recipe import (
    FORMAT_VERSION,
    PREDICT_FLAGS,
    FileFormat,
    Recipe,
    read_recipe,
    settings_from,
)
from domainbed.preparing.stages import MISSING_VALUE, Examples
from domainbed.preparing.units import Scales
from domainbed.runs.folder import check_shape

Source: TypeAlias = str | os.PathLike | pd.DataFrame

_ADDED_TO_STORED = ("scale", "rename", "sums", "missing_values")
_MNIST_CHANNELS = (["gray"], ["red", "green"])


class Inputs:
    """`options` are `predict`'s flags, which override what the model's dataset was prepared with."""

    def __init__(
        self,
        description: Mapping[str, Any],
        options: Mapping[str, Any],
        algorithm: nn.Module,
        embedder: Embedder | None,
    ) -> None:
        known = ("recipe", *PREDICT_FLAGS)
        for name in options.keys() - known:
            raise DomainBedError(f"predict has no option {name}.{suggestion(name, known)}")
        self._given = {name: options[name] for name in PREDICT_FLAGS if options.get(name) is not None}
        written = read_recipe(options["recipe"]) if options.get("recipe") else {}
        options = {name: written[name] for name in PREDICT_FLAGS if name in written} | self._given

        self._preprocessing = preprocessing = description["preprocessing"]
        self._shape, self._embedder = description["input_shape"], embedder
        channels, rate = description["channel_names"], preprocessing.get("rate_hz")
        of_images = bool(embedder) or preprocessing["kind"] == "images"
        if of_images:
            self._file_kinds = ["images", "tables"]  # a table may list them
        elif channels and preprocessing["kind"] in ("windows", "table"):
            self._file_kinds = ["tables", "arrays"]
        else:
            self._file_kinds = ["arrays", "images"] if channels in _MNIST_CHANNELS else ["arrays"]

        stored = _stored_recipe(preprocessing, None if of_images else channels, self._shape)
        recipe = _overridden(stored, options, rate)
        step = (
            None
            if recipe.clips == "stretch"
            else preprocessing.get("time_step") or (rate and 1 / rate) or None
        )
        self.reader = Reader(
            recipe, settings_from(FileFormat, options), predicting=True, trained_step=step, trained_rate=rate
        )
        self._units = checks.UnitCheck(algorithm, description)
        if "scale" in self._given:
            Scales(Recipe(scale=self._given["scale"]).scale).check_channels(channels or ())

    def read(self, source: Source) -> Iterator[tuple[str, Examples]]:
        """Batches of examples, each with the name of its file. After the last, it raises if any was unfit."""
        reader = self.reader
        if isinstance(source, pd.DataFrame):
            if "tables" not in self._file_kinds:
                raise DomainBedError("this model takes arrays, not a DataFrame.")
            batches = (("", examples) for examples in reader.frame(source))
        else:
            batches = (
                (str(path), examples) for path, examples in reader.files(Path(source), self._file_kinds)
            )
        file = None
        for file, examples in batches:
            self.observe(file, examples)
            yield file, examples
        if file is None:
            raise summary.nothing_found(
                "the DataFrame" if isinstance(source, pd.DataFrame) else source, reader
            )

        self.check()
        summary.warn_of_reading(reader)
        if reader.schema.kind == "table" and (count := reader.notes.dropped.total()):
            cause = f", as values are missing in {listing(+reader.notes.missing)}" * bool(
                reader.notes.dropped[MISSING_VALUE]
            )
            warn(f"no prediction for {counted(count, 'row')}{cause}.")

    def observe(self, file: str, examples: Examples) -> None:
        reader = self.reader
        checks.check_flags_took(reader, self._given, file)
        if reader.schema.kind in ("windows", "table"):
            codes = np.unique(examples.domain)
            for code, subject in zip(codes, reader.names.spelt("domain", codes)):
                self._units.observe(examples.inputs[examples.domain == code], file, subject)

    def check(self) -> None:
        """Stop if what has been read and observed is unfit for the model."""
        reader = self.reader
        reader.check()
        checks.check_columns(reader)
        checks.check_rate(reader, "source_rate" in self._given)
        if problem := self._units.problem(bool(reader.recipe.scale)):
            reader.file_format.stop("units", problem)

    def tensor(self, inputs: np.ndarray) -> Tensor:
        """From `Examples.inputs` to a batch for the network."""
        kind, as_shown = self.reader.schema.kind, bool(self._preprocessing.get("as_shown"))
        if kind != "images":
            return torch.from_numpy(inputs).transpose(1, 2) if kind == "windows" else torch.from_numpy(inputs)
        if self._embedder:
            return self._embedder.of_files(list(inputs), as_shown)
        channels, _, side = self._shape
        if self._preprocessing["kind"] == "images":
            return torch.stack([read_image(path, side, as_shown) for path in inputs])
        return torch.stack([_digit(path, channels, side) for path in inputs])


def _digit(path: Path, channels: int, side: int) -> Tensor:
    """An image as the MNIST datasets hold it."""
    image = open_rgb(path).convert("L" if channels == 1 else "RGB")
    pixels = np.atleast_3d(np.array(image.resize((side, side), Image.Resampling.BILINEAR)))
    return torch.from_numpy(pixels).permute(2, 0, 1)[:channels] / 255


def _stored_recipe(preprocessing: Mapping[str, Any], channels: list[str] | None, shape: list[int]) -> Recipe:
    """What is wrong here is the fault of the model's file, and of no flag."""
    if isinstance(version := preprocessing.get("format_version"), int) and version > FORMAT_VERSION:
        raise DomainBedError("this model's data was prepared by a newer domainbed: upgrade the package.")
    numbers = {"time_step?": int | float, "rate_hz?": int | float}
    try:
        check_shape(dict(preprocessing), {"format_version?": int, **numbers})
        for name in ("time_step", "rate_hz"):
            if preprocessing.get(name) is not None and not 0 <= preprocessing[name] < 1e300:
                raise ValueError(f"{name} is out of range")
        # A model that does not say that it keeps gaps has nothing to fill them with.
        recipe = settings_from(Recipe, {"missing": "drop", **preprocessing, "channels": channels})
        if preprocessing["kind"] == "windows" and recipe.window not in (None, shape[-1]):
            raise ValueError("its window is not as long as its input")
        Scales(recipe.scale)
        if recipe.pattern:
            PathPattern(recipe.pattern)
    except (ValueError, DomainBedError) as error:
        raise DomainBedError(
            f"the model's stored preprocessing is damaged ({str(error).rstrip('.')}): copy or export it again."
        ) from None
    return recipe


def _overridden(stored: Recipe, options: Mapping[str, Any], model_rate: float | None) -> Recipe:
    given = {name: value for name, value in options.items() if name in flags_of(Recipe)}
    if stored.source_rate and not stored.rate:  # the model's rate, to which files of another are brought
        given = {"rate": stored.stated_rate(), **given}
    elif "source_rate" in given and model_rate:
        given = {"rate": model_rate, **given}
    # True labels must not decide where sliding windows fall.
    if stored.window and not (stored.clips or stored.at_events):
        given = {"window_label": "majority", **given}
    if "time" in given and "source_rate" not in given:
        given["source_rate"] = ()
    recipe = dataclasses.replace(stored, **given)
    added: dict[str, Any] = {
        name: [*getattr(stored, name), *getattr(recipe, name)] for name in _ADDED_TO_STORED if name in given
    }
    if "label" in given:  # its column has the same codes for a gap under another name
        marks = [f"{recipe.label}={mark}" for mark in stored.label_marks()]
        added["missing_values"] = [*added.get("missing_values", stored.missing_values), *marks]
    return dataclasses.replace(recipe, **added)
