"""Spawrious (Lynch et al., 2023): four dog breeds whose backgrounds mislead."""

from collections.abc import Sequence
from pathlib import Path

from domainbed.datasets.image_dataset import ImageDataset, Samples, augmenting
from domainbed.datasets.image_files import list_images
from domainbed.datasets.locations import Root, data_folder, missing
from domainbed.errors import DomainBedError, warn
from domainbed.hparams import HParams

FOLDER = "spawrious224"
_CLASSES = ("bulldog", "corgi", "dachshund", "labrador")
_BREEDS = ("bulldog", "dachshund", "labrador", "corgi")  # the order in which places are given
_PER_BREED = 3168
_TYPICAL = (3072, 2756)  # of those, how many have the breed's usual place in each one-to-one group

_Part = tuple[int, str, str, int | None]  # half, place, breed, and how many images (None for all)


class SpawriousBenchmark(ImageDataset, register=False):
    """One-to-one if there is a `FILLER` place, else many-to-many."""

    TRAIN: str
    TEST: str
    FILLER: str | None = None

    def __init__(self, root_dir: Root, test_envs: Sequence[int], hparams: HParams) -> None:
        super().__init__()
        data = data_folder(root_dir, self)
        folder = data if (data / "0" / self.TRAIN.split()[0]).is_dir() else data / FOLDER
        if not (folder / "0").is_dir():
            raise missing(self, root_dir, folder)
        groups = self._one_to_one(self.FILLER) if self.FILLER else self._many_to_many()
        domains = [_samples(folder, parts) for parts in groups]
        if any(len(domain) < len(_BREEDS) * _PER_BREED for domain in domains[1:]):
            warn(f"{folder} has fewer images than Spawrious: results cannot be compared with published ones.")
        self._use_images(domains, _CLASSES, [0] if augmenting(hparams) else range(3), hparams, "none")

    def _one_to_one(self, filler: str) -> list[list[_Part]]:
        test: list[_Part] = [
            (half, place, breed, None) for half in (0, 1) for breed, place in zip(_BREEDS, self.TEST.split())
        ]
        groups: list[list[_Part]] = [
            [
                part
                for breed, place in zip(_BREEDS, self.TRAIN.split())
                for part in ((half, place, breed, typical), (half, filler, breed, _PER_BREED - typical))
            ]
            for half, typical in enumerate(_TYPICAL)
        ]
        return [test, *groups]

    def _many_to_many(self) -> list[list[_Part]]:
        def arranged(places: str, swap: int, count: int | None) -> list[_Part]:
            return [(0, places.split()[index ^ swap], breed, count) for index, breed in enumerate(_BREEDS)]

        test = arranged(self.TEST, 0, None) + arranged(self.TEST, 1, None)
        return [test, arranged(self.TRAIN, 0, _PER_BREED), arranged(self.TRAIN, 1, _PER_BREED)]


def _samples(root: Path, parts: Sequence[_Part]) -> Samples:
    samples: Samples = []
    for half, place, breed, count in parts:
        folder = root / str(half) / place / breed
        if not (images := list_images(folder)):
            raise DomainBedError(f"{folder} has no images: download Spawrious again.")
        samples += [(image, _CLASSES.index(breed)) for image in images[:count]]
    return samples


class SpawriousO2O_easy(SpawriousBenchmark):
    """Each breed has a background of its own, and another's in the test."""

    TRAIN, TEST, FILLER = "desert jungle dirt snow", "dirt snow desert jungle", "beach"


class SpawriousO2O_medium(SpawriousBenchmark):
    """As SpawriousO2O_easy, with backgrounds that mislead more."""

    TRAIN, TEST, FILLER = "mountain beach dirt jungle", "jungle dirt beach snow", "desert"


class SpawriousO2O_hard(SpawriousBenchmark):
    """As SpawriousO2O_easy, with the backgrounds that mislead most."""

    TRAIN, TEST, FILLER = "jungle mountain snow desert", "mountain snow desert jungle", "beach"


class SpawriousM2M_easy(SpawriousBenchmark):
    """Each pair of breeds shares two backgrounds, and has the other pair's in the test."""

    TRAIN, TEST = "desert mountain dirt jungle", "dirt jungle mountain desert"


class SpawriousM2M_medium(SpawriousBenchmark):
    """As SpawriousM2M_easy, with backgrounds that mislead more."""

    TRAIN, TEST = "beach snow mountain desert", "desert mountain beach snow"


class SpawriousM2M_hard(SpawriousBenchmark):
    """As SpawriousM2M_easy, with the backgrounds that mislead most."""

    TRAIN, TEST = "dirt jungle snow beach", "snow beach dirt jungle"
