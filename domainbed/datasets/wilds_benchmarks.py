"""Two WILDS datasets (Koh et al., 2021), whole, and divided by one field of their metadata."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from domainbed.datasets.image_dataset import ImageDataset, augmenting
from domainbed.datasets.locations import Root, data_folder, missing
from domainbed.errors import DomainBedError, import_extra
from domainbed.hparams import HParams


class WILDSBenchmark(ImageDataset, register=False):
    """The `wilds` package reads the metadata, and the images take the same path as any others."""

    NAME: str
    VERSION: str
    FIELD: str

    def __init__(self, root: Root, test_envs: Sequence[int], hparams: HParams) -> None:
        super().__init__()
        folder = data_folder(root, self) / self.folder()
        if not (folder / self.release_file()).is_file():
            raise missing(self, root, folder)
        source, files, class_names = self._read(folder)
        groups = source.metadata_array[:, source.metadata_fields.index(self.FIELD)].numpy()
        labels = source.y_array.tolist()
        domains = [
            [(os.path.join(folder, files[row]), labels[row]) for row in np.flatnonzero(groups == group)]
            for group in np.unique(groups)
        ]
        if len(domains) != len(self.ENVIRONMENTS):
            raise DomainBedError(
                f"{folder} has {len(domains)} values of {self.FIELD}, not {len(self.ENVIRONMENTS)}: "
                "delete it and download it again."
            )
        plain = test_envs if augmenting(hparams) else range(len(domains))
        self._use_images(domains, class_names, plain, hparams, "resized")

    @classmethod
    def folder(cls) -> str:
        return f"{cls.NAME}_v{cls.VERSION}"

    @classmethod
    def release_file(cls) -> str:
        return f"RELEASE_v{cls.VERSION}.txt"

    def _read(self, folder: Path) -> tuple[Any, Sequence[str], Sequence[str]]:
        """The `wilds` dataset, its examples' files relative to `folder`, and its class names."""
        raise NotImplementedError


class WILDSCamelyon(WILDSBenchmark):
    """Tissue patches from five hospitals, with or without a tumour."""

    NAME, VERSION, FIELD = "camelyon17", "1.0", "hospital"

    def _read(self, folder: Path) -> tuple[Any, Sequence[str], Sequence[str]]:
        module = import_extra("wilds.datasets.camelyon17_dataset", "wilds")
        source = module.Camelyon17Dataset(self.VERSION, str(folder.parent))
        return source, source._input_array, ("normal", "tumor")


class WILDSFMoW(WILDSBenchmark):
    """Satellite images of 62 kinds of land use, in six regions of the world."""

    NAME, VERSION, FIELD = "fmow", "1.1", "region"

    def _read(self, folder: Path) -> tuple[Any, Sequence[str], Sequence[str]]:
        module = import_extra("wilds.datasets.fmow_dataset", "wilds")
        source = module.FMoWDataset(self.VERSION, str(folder.parent))
        return source, [f"images/rgb_img_{row}.png" for row in source.full_idxs], module.categories
