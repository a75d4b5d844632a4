"""Datasets read from a store."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from domainbed.datasets.base import MultipleDomainDataset, Root, data_folder, missing
from domainbed.datasets.environment import ArrayEnvironment, ViewEnvironment, WindowEnvironment
from domainbed.datasets.image_files import image_preprocessing
from domainbed.datasets.images import ImageDataset, augmenting
from domainbed.datasets.recipes import class_names
from domainbed.datasets.store import Store, is_store
from domainbed.errors import DomainBedError
from domainbed.hparams import HParams
from domainbed.hparams.defaults import TEXT_FEATURES
from domainbed.system.image_folders import images_fingerprint


class PreparedDataset(MultipleDomainDataset, register=False):
    """The windows, rows, arrays or features of the store `FOLDER` in the data folder."""

    FOLDER: str

    def __init__(self, root: Root, test_envs: Sequence[int], hparams: HParams) -> None:
        super().__init__()
        folder = data_folder(root, self) / self._store_name(hparams)
        if not is_store(folder):
            raise missing(self, root, folder)
        store = Store.open(folder)
        _check_features(store, test_envs)
        self.image_places = [folder] if store.images_fingerprint else []
        self.datasets = [
            _environment(store, index, augmenting(hparams) and index not in test_envs)
            for index in range(len(store.environments))
        ]
        self.input_shape = store.input_shape
        self.num_classes = len(store.class_names)
        self.class_names = class_names(store)
        self.channel_names = store.channel_names
        self.body_units = store.body_units or self.body_units
        self.preprocessing = store.preprocessing
        if self.class_names != store.class_names:  # what raw files call the classes
            self.preprocessing = {**store.preprocessing, "class_labels": store.class_names}
        self.data_fingerprint = store.fingerprint
        if (head := store.text_head()) is not None:
            self.text_head = torch.from_numpy(head)
        self.example_subjects = _subjects(store)

    def _store_name(self, hparams: HParams) -> str:
        return self.FOLDER


class PreparedImages(ImageDataset, register=False):
    """The images that the store `FOLDER` in the data folder lists."""

    FOLDER: str

    def __init__(self, root: Root, test_envs: Sequence[int], hparams: HParams) -> None:
        super().__init__()
        store = Store.open(data_folder(root, self) / self.FOLDER)
        indices = range(len(store.environments))
        domains = [list(zip(store.files(index), store.labels(index).tolist())) for index in indices]
        plain = test_envs if augmenting(hparams) else indices
        as_shown = bool(store.preprocessing.get("as_shown"))
        self.image_places = [store.folder]
        self._use_images(domains, store.class_names, plain, hparams, as_shown=as_shown)
        self.preprocessing = {**store.preprocessing, **image_preprocessing(self.input_shape[-1])}
        self.example_subjects = _subjects(store)


def prepared_names(data_dir: Root) -> list[str]:
    """The stores in a data folder."""
    if data_dir is None or not os.path.isdir(data_dir):
        return []
    return sorted(name for name in os.listdir(data_dir) if name[0] != "." and is_store(Path(data_dir, name)))


def prepared_class(folder: Path) -> type[MultipleDomainDataset]:
    """The dataset class of what `prepare` wrote to `folder`."""
    store = Store.open(folder)
    parent = PreparedImages if store.kind == "images" else PreparedDataset
    attributes = {
        "__doc__": f"Prepared {store.kind}.",
        "FOLDER": folder.name,
        "ENVIRONMENTS": store.environments,
        "FAMILY": _family(store),
        "HPARAMS": store.hparams | (TEXT_FEATURES if store.preprocessing.get("class_texts") else {}),
    }
    return type(folder.name, (parent,), attributes, register=False)


def _subjects(store: Store) -> list[Any] | None:
    return [store.subjects(env) for env in range(len(store.environments))] if store.subject_names else None


def _check_features(store: Store, test_envs: Sequence[int]) -> None:
    name, then = store.folder.name, store.images_fingerprint
    if then and images_fingerprint(store.folder) not in (None, then):
        raise DomainBedError(
            f"the images behind the features of {name} have changed: "
            "repeat its `domainbed prepare` command with --overwrite."
        )
    learned = store.preprocessing.get("backbone_trained_on", ())
    if seen := [each for env, each in enumerate(store.environments) if env in test_envs and each in learned]:
        raise DomainBedError(
            f"the backbone behind {name} was trained on {', '.join(seen)}, so that cannot be a target: "
            "hold out the domain that its run held out, or make features with other weights."
        )


def _family(store: Store) -> str:
    match store.input_shape:
        case (_,):
            return "features" if store.kind == "features" else "tables"
        case (_, _) | (_, 1, _):
            return "sensors"
        case (_, 28, 28) | (_, 32, 32):
            return "small_images"
    return "large_images"


def _environment(store: Store, index: int, with_views: bool) -> ArrayEnvironment:
    recordings = store.recordings(index)
    plain = (WindowEnvironment if store.kind == "windows" else ArrayEnvironment)(
        torch.from_numpy(store.inputs(index)),
        torch.from_numpy(store.labels(index)),
        None if recordings is None else torch.from_numpy(recordings),
    )
    if (weights := store.weights(index)) is not None:
        plain.weights = torch.from_numpy(weights)
    views = store.views(index) if with_views else None
    return plain if views is None else ViewEnvironment(plain, torch.from_numpy(views))
