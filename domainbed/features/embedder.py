"""Running a frozen backbone, and `prepare --features`, which stores what it makes of a dataset of images."""

import contextlib
import dataclasses
import functools
import json
import os
import shutil
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from domainbed import catalog, datasets, migrations
from domainbed.datasets import cache
from domainbed.datasets.environment import Environment
from domainbed.datasets.image_files import File, decode, normalize_
from domainbed.datasets.images import ImageDataset
from domainbed.datasets.prepared import prepared_class, prepared_names
from domainbed.datasets.progress import progress
from domainbed.datasets.store import Store, StoreWriter, is_store
from domainbed.errors import DomainBedError, counted, note, one_line, suggestion
from domainbed.features import Embedding, needing_backbone
from domainbed.formats.model_file import is_export, read_export, read_model_file
from domainbed.hparams.defaults import PROMPT
from domainbed.networks.backbones import (
    build_backbone,
    choose_backbone,
    located_backbone,
    moved_backbone,
    same_signature,
    signature_of,
    signature_pattern,
    to_own_statistics,
)
from domainbed.networks.class_texts import NoHead, check_prompts, class_texts, text_head
from domainbed.preparing import summary
from domainbed.preparing.checks import check_store
from domainbed.preparing.writing import check_destination, prepare
from domainbed.runs.folder import RunFolder
from domainbed.system import atomic
from domainbed.system.devices import pick_device, to_device
from domainbed.system.machine import usable_cores
from domainbed.system.randomness import separate_streams
from domainbed.system.seeds import seed_hash
from domainbed.training.numerics import step_precision, torch_settings

# Images that are held at once. Augmented views depend on it, so it is the same on every device.
CHUNK = 64
CPU_BATCH = 8  # with more, a CPU's activations outgrow its cache
_MOST_VIEWS = 100
_FEATURES = "features"
_MOST_READERS = 8

Chunk = tuple[int, Tensor]  # an environment's number, and indices into it


class Embedder:
    """Maps an image dataset's inputs to features. `embedding` is the one asked for, with its signature."""

    def __init__(self, asked: Embedding, device: torch.device) -> None:
        chosen, size = choose_backbone(vars(asked) | {"text_head": asked.joint}, default=""), asked.image_size
        with separate_streams(0):
            model = build_backbone(chosen, 3, (size, size))
        self.device = device
        self.network = nn.Sequential(to_own_statistics(model, 3) or nn.Identity(), model).eval().to(device)
        self.network.to(memory_format=torch.channels_last)
        try:
            features = self._features(signature_pattern((3, size, size)), "fp32")
        except (RuntimeError, AssertionError, ValueError) as error:
            raise DomainBedError(
                f"{chosen.name} cannot take images of {size}×{size} ({one_line(error)}): change --image_size."
            ) from error
        if not features.isfinite().all():
            raise DomainBedError(f"{asked} gives features that are not numbers: its weights are damaged.")
        self.width, joint = features.shape[1], getattr(model, "joint", False)
        place = located_backbone({"backbone": chosen.name, "backbone_weights": str(chosen.file or "")})
        self.embedding = Embedding(
            place["backbone"], place["backbone_weights"], size, asked.precision, signature_of(features), joint,
            model.resample if joint else asked.resample,
        )  # fmt: skip
        for layer in model.modules() if asked.precision == "bf16" else ():
            if type(layer) is nn.Linear:  # or autocast would convert it for every batch
                layer.to(torch.bfloat16)

    def __call__(self, images: Tensor) -> Tensor:
        """Float32 features, on the CPU."""
        return self._features(images, self.embedding.precision)

    def of_files(self, paths: Sequence[File], as_shown: bool = False) -> Tensor:
        starts = range(0, len(paths), CHUNK)
        chunks = (self.read(paths[start : start + CHUNK], as_shown) for start in starts)
        return torch.cat([self(normalize_(pixels.float())) for pixels in chunks])

    def read(self, paths: Sequence[File], as_shown: bool) -> Tensor:
        """Pixels, in uint8. Threads call this, so it leaves torch alone, which would start more of its own."""
        size, resample = self.embedding.image_size, self.embedding.resample
        return torch.from_numpy(np.stack([decode(path, size, as_shown, resample) for path in paths]))

    def _features(self, images: Tensor, precision: str) -> Tensor:
        device = self.device
        batches = to_device(images, device).split(CPU_BATCH if device.type == "cpu" else CHUNK)
        settings = torch_settings(device, torch.get_num_threads(), "fp32")
        with settings, step_precision(device, precision), torch.no_grad():
            parts = [self.network(x.contiguous(memory_format=torch.channels_last)) for x in batches]
        return torch.cat(parts).float().cpu()


def embedder_again(stored: Embedding, device: torch.device, moved_to: str | None) -> Embedder:
    """The backbone that made a model's features, and no other. `moved_to` is its file, folder or name now."""
    asked = dataclasses.replace(stored, **moved_backbone(vars(stored), moved_to)) if moved_to else stored
    with needing_backbone(str(stored)):
        embedder = Embedder(asked, device)
        if not same_signature(stored.signature, embedder.embedding.signature):
            raise DomainBedError(f"{asked} gives other features than those that this model was trained on.")
    return embedder


class UnfinishedFeatures:
    """One file of float32, (image, 1 + views, feature), that grows by whole chunks.

    It is kept, so that an interrupted command carries on where it stopped.
    """

    def __init__(self, folder: Path, embedder: Embedder, views: int) -> None:
        self._file, self._job = folder / _FEATURES, folder / "job.json"
        self._embedder, self._views = embedder, views
        self._image_bytes = 4 * (1 + views) * embedder.width

    def begin(self, images_fingerprint: str | None, overwrite: bool, replaced: Store | None) -> None:
        """Keep what is there if the same job made it. Another job's is dropped only with `overwrite`.

        So are the features of the store that is being `replaced`, which makes new texts quick to try.
        """
        self._file.parent.mkdir(exist_ok=True)
        self._file.touch()
        job = {"images": images_fingerprint, "views": self._views, **vars(self._embedder.embedding)}
        if self._job.exists():
            if not (changed := _difference(job, json.loads(self._job.read_text()))):
                return
            if not overwrite:
                raise DomainBedError(
                    f"an interrupted command began this dataset, and differed in its {changed}: "
                    "repeat that command to finish it, or pass --overwrite to start again."
                )
        os.truncate(self._file, 0)
        atomic.write_json(self._job, job)
        if replaced and not _difference(job, replaced.preprocessing):
            # From a damaged part on, the images are embedded again.
            with contextlib.suppress(DomainBedError), open(self._file, "ab") as file:
                for env in range(len(replaced.environments)):
                    plain, views = replaced.inputs(env)[:, None], replaced.views(env)
                    (plain if views is None else np.concatenate([plain, views], axis=1)).tofile(file)

    def complete(self, environments: Sequence[Environment]) -> None:
        chunks = _chunks(environments)
        ends = np.cumsum([0, *(len(indices) for _, indices in chunks)])
        whole = int(ends.searchsorted(self._file.stat().st_size // self._image_bytes, "right")) - 1
        done, total = int(ends[whole]), int(ends[-1])
        os.truncate(self._file, done * self._image_bytes)
        if done:
            note(f"{done:,} of {total:,} images are embedded already; carrying on.")
        # Closed on an interruption, which ends its threads.
        with contextlib.closing(self._appended(environments, chunks[whole:])) as images:
            deque(progress(images, "embedding images", total - done), maxlen=0)

    def read(self, environments: Sequence[Environment]) -> Iterator[tuple[Chunk, np.ndarray]]:
        with open(self._file, "rb") as file:
            for chunk in _chunks(environments):
                values = np.frombuffer(file.read(len(chunk[1]) * self._image_bytes), "<f4")
                yield chunk, values.reshape(len(chunk[1]), 1 + self._views, -1)

    def _appended(
        self, environments: Sequence[Environment], chunks: Sequence[Chunk]
    ) -> Generator[int, None, None]:
        """Each image's index, once its features are on disk."""
        loads = (
            functools.partial(self._load, environments[env], indices, seed)
            for env, indices in chunks
            for seed in self._seeds(env, indices)
        )
        readers = min(usable_cores(), _MOST_READERS)
        with ThreadPoolExecutor(readers) as pool, open(self._file, "ab") as file:
            loaded = _ahead(pool, loads, readers)
            for env, indices in chunks:
                features = [
                    self._embedder(
                        environments[env].finish(to_device(next(loaded), self._embedder.device), seed)
                    )
                    for seed in self._seeds(env, indices)
                ]
                file.write(torch.stack(features, dim=1).numpy().astype("<f4").data)
                file.flush()
                os.fsync(file.fileno())
                yield from indices.tolist()

    def _load(self, environment: Any, indices: Tensor, seed: int | None) -> Tensor:
        """Images that are not augmented are read as `predict` will read them."""
        if seed is not None:
            return environment.load(indices, seed)
        return self._embedder.read(
            [environment.samples[row][0] for row in indices], environment.images.as_shown
        )

    def _seeds(self, env: int, indices: Tensor) -> list[int | None]:
        """None for the images as they are, then one for each view."""
        return [None, *(seed_hash("view", view, env, int(indices[0])) for view in range(self._views))]


def _difference(job: Mapping[str, Any], other: Mapping[str, Any]) -> str | None:
    """The first thing in which two jobs of embedding differ."""
    other = {**migrations.FORMER_EMBEDDING, **other}
    changed = next((name for name in job if name != "signature" and other.get(name) != job[name]), None)
    return changed or (None if same_signature(job["signature"], other["signature"]) else "weights")


def _chunks(environments: Sequence[Environment]) -> list[Chunk]:
    return [
        (env, rows) for env, each in enumerate(environments) for rows in torch.arange(len(each)).split(CHUNK)
    ]


def _ahead(pool: ThreadPoolExecutor, loads: Iterable[Callable[[], Tensor]], depth: int) -> Iterator[Tensor]:
    """Like `pool.map`, which would read every image into memory before the first is embedded."""
    running: deque[Future[Tensor]] = deque()
    for load in loads:
        running.append(pool.submit(load))
        if len(running) > depth:
            yield running.popleft().result()
    yield from (future.result() for future in running)


def prepare_features(
    source: Path,
    folder: Path,
    options: Mapping[str, Any],
    embedding: Embedding,
    views: int = 0,
    device: str = "auto",
    overwrite: bool = False,
    prompts: Sequence[str] = (),
    described: Mapping[str, str] = {},
) -> list[str]:
    """As `prepare`. `source` may also be a dataset of images that lies beside `folder`, or its name.

    `described` has the words for those classes whose labels are not their names.
    """
    check_prompts(prompts)
    if not 0 <= views <= _MOST_VIEWS:
        raise DomainBedError(f"--views must be from 0 to {_MOST_VIEWS}, not {views}.")
    reading = options.keys() - {"accept"}
    named = None if reading and source.exists() else _named_dataset(source, folder.parent)
    if named and reading:
        raise DomainBedError(
            f"--{min(reading)} is for reading files, and {source} is a dataset: leave it out."
        )
    check_destination(folder.parent / getattr(named, "FOLDER", "") if named else source, folder, overwrite)
    # Other weights are of the image tower alone, and need not match the text tower any more.
    embedder = Embedder(
        dataclasses.replace(embedding, joint=not embedding.backbone_weights), pick_device(device)
    )
    if (prompts or described) and not embedder.embedding.joint:
        raise DomainBedError(
            f"--prompts and --class_texts need a text tower, and {embedding} has none: "
            "give an hf: CLIP or SigLIP model, with its own weights."
        )
    work = folder.with_name(f".{folder.name}.embedding")
    with StoreWriter(folder, "features", overwrite=overwrite) as writer, _removed_unless_begun(work):
        if not named:
            prepare(source, work / "images", options, overwrite=True, only_images=True)
        cls: Any = named or prepared_class(work / "images")
        root = folder.parent if named else work
        with cache.not_growing():  # each image is read once
            images = cls(root, [], {"image_size": embedding.image_size, "data_augmentation": views > 0})
        seen = _trained_on(embedder.embedding.backbone_weights, cls.__name__, images)
        listed = root / getattr(cls, "FOLDER", "")
        if named and is_store(listed):  # an earlier version may have prepared it without these checks
            check_store(Store.open(listed), options.get("accept", ()))
        texts = {}
        if embedder.embedding.joint:
            texts = _add_text_head(writer, embedder, images.class_names, prompts, described)
        features = UnfinishedFeatures(work, embedder, views)
        features.begin(images.data_fingerprint, overwrite, Store.open(folder) if is_store(folder) else None)
        features.complete(images.datasets)
        _copy(features, images, Store.open(listed) if is_store(listed) else None, writer)
        kept = {name: value for name, value in images.preprocessing.items() if name not in ("mean", "std")}
        preprocessing = {**kept, **vars(embedder.embedding), **texts, "views": views}
        preprocessing["images"] = images.data_fingerprint
        preprocessing |= {"backbone_trained_on": seen} if seen else {}
        store = writer.finish(images.ENVIRONMENTS, images.class_names, None, preprocessing)
        shutil.rmtree(work)
    return [
        f"{folder.name}: {sum(store.sizes):,} images, {len(store.class_names):,} classes, "
        f"{counted(len(store.environments), 'domain')}",
        f"Each has {embedder.width:,} features from {embedder.embedding} in {embedding.precision}"
        + f", and {counted(views, 'augmented view')} for training" * (views > 0),
        *([f"The head from text reads {_sentences(texts)}"] if texts else []),
        "",
        *summary.class_table(writer.counts, store.environments, store.class_names),
    ]


def _add_text_head(
    writer: StoreWriter,
    embedder: Embedder,
    labels: list[str],
    prompts: Sequence[str],
    described: Mapping[str, str],
) -> dict[str, Any]:
    """Returns the store's record of it."""
    asked, prompts = bool(prompts or described), list(prompts or [PROMPT])
    try:
        texts = class_texts(labels, described)
        writer.add_text_head(text_head(embedder.embedding.backbone, texts, prompts).numpy())
    except NoHead as why:
        problem = (
            f"there is no head from text, as {why}. --class_texts LABEL=WORDS gives classes other names."
        )
        if asked:
            raise DomainBedError(problem) from None
        note(problem)
        return {}
    return {"class_texts": texts, "prompts": prompts}


def _sentences(record: Mapping[str, Any]) -> str:
    first, second = (record["prompts"][0].replace("{}", text) for text in (record["class_texts"] * 2)[:2])
    return f'"{first}", "{second}" and so on'


@contextlib.contextmanager
def _removed_unless_begun(work: Path) -> Iterator[None]:
    try:
        yield
    finally:
        if not (work / _FEATURES).exists():
            shutil.rmtree(work, ignore_errors=True)


def _named_dataset(source: Path, data_dir: Path) -> Any:
    """The class of the dataset that `source` stands for, or None if it is files to read."""
    names = [*catalog.DATASETS, *prepared_names(data_dir)]
    is_beside = source.resolve().parent == data_dir.resolve()
    if source.exists() and not (is_beside and source.name in names):
        return None
    if not source.exists() and str(source) not in names:
        raise DomainBedError(f"{source} is no file, folder or dataset.{suggestion(str(source), names)}")
    cls = datasets.find_dataset(source.name, data_dir)
    if not issubclass(cls, ImageDataset):
        raise DomainBedError(f"--features needs image files, and {source.name} is not a dataset of those.")
    return cls


def _trained_on(weights: str, name: str, images: Any) -> list[str]:
    """The domains of `images` that the backbone has learned, if its weights are a model of one of our runs."""
    file = Path(weights)
    if is_export(file):
        saved, description = read_export(file)
        fingerprint = description["data_fingerprint"]
    elif file.suffix == ".pkl":
        try:
            saved = read_model_file(file)
        except DomainBedError:  # plain weights, which say nothing of their training
            return []
        fingerprint = ((RunFolder(file.parent).manifest() or {}).get("dataset") or {}).get("fingerprint")
    else:
        return []
    if fingerprint != images.data_fingerprint and saved["args"].get("dataset") != name:
        return []
    held_out = saved["args"].get("test_envs") or ()
    return [domain for env, domain in enumerate(images.ENVIRONMENTS) if env not in held_out]


def _copy(features: UnfinishedFeatures, images: Any, listed: Store | None, writer: StoreWriter) -> None:
    """With the recordings and subjects that the store which `listed` the images knows."""
    for (env, indices), values in features.read(images.datasets):
        rows = indices.numpy()
        recordings, subjects = (listed.recordings(env), listed.subjects(env)) if listed else (None, None)
        subject_names = (listed and listed.subject_names) or []
        writer.add(
            images.ENVIRONMENTS[env],
            values[:, 0],
            [images.class_names[label] for label in images.datasets[env].labels[indices].tolist()],
            None if recordings is None else recordings[rows],
            () if subjects is None else [subject_names[number] for number in subjects[rows]],
            views=values[:, 1:],
            files=[images.datasets[env].samples[row][0] for row in rows],
        )
