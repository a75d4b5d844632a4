"""The on-disk format of prepared datasets, shared by the sensor benchmarks and `prepare`.

A store is a folder with `dataset.json` and, per environment, flat little-endian files: `STEM.inputs`
(float32) or, for images, `STEM.files` (a JSON string a line); `STEM.labels` and `STEM.recordings` (int64).
A table's inputs, and no other kind's, hold NaN where a number is missing.
Where environments are groups of subjects, `STEM.subjects` (int64) numbers each example's subject.
`STEM.weights` (float32), if `preprocessing` says `weighted`, has how much each example counts in training.
Frozen features may have `STEM.views` (float32): for each example, those of its augmented copies; and
`STEM.files`, the images that they came from. If `preprocessing` has `class_texts`, `classes.head` (float32)
has their embeddings, scaled so that their products with the features are logits.
"""

import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from domainbed.datasets.image_files import inspect_image
from domainbed.datasets.staging import install, staging_folder
from domainbed.errors import DomainBedError
from domainbed.system import atomic
from domainbed.system.image_folders import images_fingerprint

FORMAT_VERSION = 1
DESCRIPTION = "dataset.json"
KINDS = ("windows", "table", "arrays", "images", "features")
_FLOAT, _INTEGER = np.dtype("<f4"), np.dtype("<i8")
_CHUNK = 1 << 20
_OWN_FILES = re.compile(
    r"dataset\.json|classes\.head|part\d+\.(inputs|files|labels|recordings|subjects|views|weights)"
)


def is_store(folder: str | os.PathLike[str]) -> bool:
    """Other tools write a `dataset.json` too, and their folders must never be taken for ours and replaced."""
    try:
        with open(Path(folder) / DESCRIPTION, "rb") as file:
            return b'"format_version"' in (text := file.read(1 << 24)) and b'"fingerprint"' in text
    except OSError:
        return False


@dataclass(frozen=True)
class Store:
    """A prepared dataset. Its arrays are memory-mapped, and writing to them leaves the files alone."""

    folder: Path
    kind: str
    environments: list[str]
    stems: list[str]
    sizes: list[int]
    example_shape: list[int]  # as stored: (time, channel) for windows, empty for images
    has_recordings: bool
    class_names: list[str]
    channel_names: list[str] | None
    preprocessing: dict[str, Any]
    hparams: dict[str, Any]
    fingerprint: str
    body_units: list[list[list[int]]] | None = None
    subject_names: list[str] | None = None
    images_fingerprint: str | None = None  # of the files behind frozen features

    @classmethod
    def open(cls, folder: str | os.PathLike[str]) -> Self:
        path = Path(folder) / DESCRIPTION
        try:
            description = json.loads(path.read_bytes())
            if (version := description.pop("format_version")) > FORMAT_VERSION:
                raise DomainBedError(
                    f"{path} has format {version}, and this version of domainbed reads up to "
                    f"{FORMAT_VERSION}: upgrade domainbed."
                )
            return cls(Path(folder), **description)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise DomainBedError(f"{path} does not describe a prepared dataset: prepare it again.") from error

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of an example as a network gets it."""
        if self.kind == "windows":
            time, channels = self.example_shape
            return (channels, 1, time)
        return tuple(self.example_shape)

    def inputs(self, environment: int) -> np.ndarray:
        return self._map(environment, "inputs", _FLOAT, self.example_shape)

    def views(self, environment: int) -> np.ndarray | None:
        """(example, view, feature)."""
        count = self.preprocessing.get("views")
        return self._map(environment, "views", _FLOAT, [count, *self.example_shape]) if count else None

    def weights(self, environment: int) -> np.ndarray | None:
        return self._map(environment, "weights", _FLOAT) if self.preprocessing.get("weighted") else None

    def text_head(self) -> np.ndarray | None:
        """(class, feature)."""
        shape = (len(self.class_names), *self.example_shape)
        return self._mapped("classes.head", _FLOAT, shape) if self.preprocessing.get("class_texts") else None

    def labels(self, environment: int) -> np.ndarray:
        return self._map(environment, "labels", _INTEGER)

    def recordings(self, environment: int) -> np.ndarray | None:
        return self._map(environment, "recordings", _INTEGER) if self.has_recordings else None

    def subjects(self, environment: int) -> np.ndarray | None:
        """Places in `subject_names`."""
        return self._map(environment, "subjects", _INTEGER) if self.subject_names else None

    def files(self, environment: int) -> list[str]:
        lines = (self.folder / f"{self.stems[environment]}.files").read_text().splitlines()
        return [json.loads(line) for line in lines]

    def _map(self, environment: int, part: str, dtype: np.dtype, example: Sequence[int] = ()) -> np.ndarray:
        return self._mapped(f"{self.stems[environment]}.{part}", dtype, (self.sizes[environment], *example))

    def _mapped(self, name: str, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
        path = self.folder / name
        if not path.is_file() or path.stat().st_size != np.prod(shape) * dtype.itemsize:
            raise DomainBedError(
                f"{path} is missing or cut short: delete {self.folder} and prepare it again."
            )
        return np.asarray(np.memmap(path, dtype, mode="c", shape=shape))


class StoreWriter:
    """Streams examples to disk in any order. Nothing appears at `folder` until `finish`."""

    def __init__(self, folder: str | os.PathLike[str], kind: str, *, overwrite: bool = False) -> None:
        if kind not in KINDS:
            raise ValueError(f"kind must be one of {KINDS}, not {kind!r}")
        self.counts: dict[str, Counter[str]] = {}
        self._folder, self._kind, self._overwrite = Path(folder), kind, overwrite
        self._stems: dict[str, str] = {}
        self._codes: dict[str, int] = {}  # classes by first appearance, until `finish` knows their order
        self._subjects: dict[str, int] = {}
        self._digests: dict[tuple[str, str], Any] = {}
        self._layout: tuple[tuple[int, ...], bool] | None = None

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._staging = stack.enter_context(staging_folder(self._folder))
            self._check_destination()
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def add(
        self,
        environment: str,
        inputs: Any,
        labels: str | Iterable[str],
        recordings: Any = None,
        subjects: Iterable[str] = (),
        views: Any = (),
        files: Sequence[str | os.PathLike[str]] = (),
        weights: Any = (),
    ) -> None:
        """Append examples. `labels` (class names) and `recordings` hold one value, or one per example.

        `subjects`, `views`, `files` and `weights` have an entry for each example, in every call or in none.
        """
        names = [labels] * len(inputs) if isinstance(labels, str) else [str(label) for label in labels]
        if len(names) != len(inputs):
            raise ValueError(f"{len(inputs)} inputs came with {len(names)} labels")
        if not names:
            return
        layout = (() if self._kind == "images" else np.shape(inputs)[1:], recordings is not None)
        self._layout = self._layout or layout
        if layout != self._layout:
            raise ValueError(f"(shape, has recordings) changed from {self._layout} to {layout}")
        stem = self._stems.setdefault(environment, f"part{len(self._stems)}")
        if self._kind == "images":
            files = inputs
            for path in files:
                self._digest(stem, "inputs").update(inspect_image(path).digest)
        else:
            self._append(stem, "inputs", _finite(inputs, environment, self._kind == "table"))
        if len(files):
            with open(self._staging / f"{stem}.files", "a") as file:
                file.writelines(json.dumps(os.path.abspath(path)) + "\n" for path in files)
        for part, values in (("views", views), ("weights", weights)):
            if np.size(values):
                self._append(stem, part, _finite(values, environment))
        codes = [self._codes.setdefault(name, len(self._codes)) for name in names]
        self._append(stem, "codes", np.array(codes, _INTEGER))
        if recordings is not None:
            self._append(stem, "recordings", np.broadcast_to(recordings, len(names)).astype(_INTEGER))
        if numbers := [self._subjects.setdefault(name, len(self._subjects)) for name in subjects]:
            self._append(stem, "subjects", np.array(numbers, _INTEGER))
        self.counts.setdefault(environment, Counter()).update(names)

    def add_text_head(self, weights: Any) -> None:
        """In the order of the `class_names` that `finish` will be given."""
        self._append("classes", "head", _finite(weights, "the head from text"))

    def finish(
        self,
        environments: Sequence[str] | None = None,
        class_names: Sequence[str] | None = None,
        channel_names: Sequence[str] | None = None,
        preprocessing: dict[str, Any] | None = None,
        body_units: list[list[list[int]]] | None = None,
        check: Callable[[Store], None] | None = None,
    ) -> Store:
        """Install the store, unless `check` raises. Environments and classes are in natural order by default."""
        if self._layout is None:
            raise DomainBedError(f"there are no examples to put in {self._folder}.")
        environments = list(environments or sorted(self._stems, key=natural_order))
        class_names = list(class_names or sorted(self._codes, key=natural_order))
        if odd := set(environments) ^ set(self._stems):
            raise DomainBedError(f"environments {', '.join(sorted(odd))} are empty or were not expected.")
        stems = [self._stems[name] for name in environments]
        numbers = np.array([class_names.index(name) for name in self._codes], _INTEGER)
        for stem in stems:
            self._write_labels(stem, numbers)
        example_shape, has_recordings = self._layout
        store = Store(
            folder=self._folder,
            kind=self._kind,
            environments=environments,
            stems=stems,
            sizes=[self.counts[name].total() for name in environments],
            example_shape=list(example_shape),
            has_recordings=has_recordings,
            class_names=class_names,
            channel_names=None if channel_names is None else list(channel_names),
            preprocessing={**(preprocessing or {}), "kind": self._kind},
            hparams={},
            fingerprint=self._fingerprint(stems, example_shape, body_units),
            body_units=body_units,
            subject_names=list(self._subjects) or None,
            images_fingerprint=images_fingerprint(self._staging) if self._kind == "features" else None,
        )
        if check:
            check(replace(store, folder=self._staging))
        description = {key: value for key, value in asdict(store).items() if key != "folder"}
        for key in ("body_units", "subject_names", "images_fingerprint"):
            if description[key] is None:
                del description[key]
        atomic.write_json(self._staging / DESCRIPTION, {"format_version": FORMAT_VERSION, **description})
        install(self._staging, self._folder, _OWN_FILES.fullmatch)
        return store

    def _check_destination(self) -> None:
        if is_store(self._folder):
            if not self._overwrite:
                raise DomainBedError(f"{self._folder} is already a dataset: delete it, or use another name.")
        elif self._folder.exists() and (self._folder.is_file() or any(self._folder.iterdir())):
            raise DomainBedError(f"{self._folder} holds other files: move it, or use another --data_dir.")

    def _digest(self, stem: str, part: str) -> Any:
        return self._digests.setdefault((stem, part), hashlib.sha256())

    def _append(self, stem: str, part: str, values: np.ndarray) -> None:
        # Reopened each time, so that any number of environments stays within the limit on open files.
        with open(self._staging / f"{stem}.{part}", "ab") as file:
            file.write(values.data)
        self._digest(stem, part).update(values.data)

    def _write_labels(self, stem: str, numbers: np.ndarray) -> None:
        codes = self._staging / f"{stem}.codes"
        with open(codes, "rb") as file:
            while len(chunk := np.fromfile(file, _INTEGER, _CHUNK)):
                self._append(stem, "labels", numbers[chunk])
        codes.unlink()

    def _fingerprint(self, stems: Sequence[str], example_shape: Sequence[int], body_units: object) -> str:
        whole = hashlib.sha256(str((self._kind, example_shape)).encode())
        for stem in stems:
            optional = [part for part in ("views", "weights") if (stem, part) in self._digests]
            for part in ("inputs", "labels", "recordings", *optional):
                whole.update(self._digest(stem, part).digest())
        if ("classes", "head") in self._digests:
            whole.update(self._digest("classes", "head").digest())
        if body_units:
            whole.update(json.dumps(body_units).encode())
        return whole.hexdigest()


def natural_order(name: str) -> tuple[list[Any], str]:
    """A sort key that puts subject2 before subject10."""
    pieces = re.split(r"(\d+)", name.casefold())
    return [int(piece) if place % 2 else piece for place, piece in enumerate(pieces)], name


def _finite(inputs: Any, environment: str, may_be_missing: bool = False) -> np.ndarray:
    with np.errstate(over="ignore"):
        values = np.ascontiguousarray(inputs, _FLOAT)
    if np.isinf(values).any() if may_be_missing else not np.isfinite(values).all():
        raise DomainBedError(f"{environment} has values that are missing, infinite or too large for float32.")
    return values
