"""The activity-recognition benchmarks of Lu et al. An environment is named after its subjects."""

from collections.abc import Sequence

import torch

from domainbed import catalog
from domainbed.datasets.base import Root
from domainbed.datasets.environment import WindowEnvironment
from domainbed.datasets.prepared import PreparedDataset
from domainbed.hparams import HParam, HParams


def _channels(places: Sequence[str], sensors: Sequence[str]) -> tuple[str, ...]:
    return tuple(f"{place}{sensor}_{axis}" for place in places for sensor in sensors for axis in "xyz")


class SensorBenchmark(PreparedDataset, register=False):
    """What `download` needs to know to prepare the store."""

    CLASSES: tuple[str, ...]
    CHANNELS: tuple[str, ...]
    WINDOW, STRIDE, RATE_HZ = 200, 100, 100
    RECORDINGS_OF_A_SUBJECT: int | None = None  # where all have equally many, numbered subject by subject

    def __init__(self, root: Root, test_envs: Sequence[int], hparams: HParams) -> None:
        super().__init__(root, test_envs, hparams)
        if self.RECORDINGS_OF_A_SUBJECT and all(each.recordings is not None for each in self.datasets):
            self.example_subjects = [
                each.recordings // self.RECORDINGS_OF_A_SUBJECT for each in self.datasets
            ]


class DSADS(SensorBenchmark, catalogued=True):
    """Daily and Sports Activities (Barshan and Altun): 19 activities, five body units, eight subjects."""

    FOLDER = "DSADS"
    WINDOW, STRIDE, RATE_HZ = 125, 125, 25
    RECORDINGS_OF_A_SUBJECT = 19
    CHANNELS = _channels(
        ("torso_", "right_arm_", "left_arm_", "right_leg_", "left_leg_"), ("acc", "gyro", "mag")
    )
    CLASSES = (
        "sitting", "standing", "lying on back", "lying on right side", "ascending stairs",
        "descending stairs", "standing in elevator", "moving in elevator", "walking in parking lot",
        "walking on flat treadmill", "walking on inclined treadmill", "running on treadmill", "stepper",
        "cross trainer", "cycling horizontal", "cycling vertical", "rowing", "jumping", "basketball",
    )  # fmt: skip


class DSADSPosition(DSADS, register=False):
    """DSADS with each body unit as a domain, worn by all eight subjects."""

    ENVIRONMENTS = list(catalog.EXTRA_DATASETS["DSADSPosition"].environments)
    CHANNELS = _channels(("",), ("acc", "gyro", "mag"))

    def __init__(self, root: Root, test_envs: Sequence[int], hparams: HParams) -> None:
        super().__init__(root, test_envs, hparams)
        subjects, width = self.datasets, len(self.CHANNELS)
        labels = torch.cat([each.labels for each in subjects])
        recordings = torch.cat([each.recordings for each in subjects])
        units = zip(*(each.inputs.split(width, dim=2) for each in subjects))
        self.datasets = [WindowEnvironment(torch.cat(unit), labels, recordings) for unit in units]
        self.example_subjects = [torch.cat(list(self.example_subjects or ()))] * len(self.datasets)
        self.input_shape = (width, *self.input_shape[1:])
        self.channel_names = list(self.CHANNELS)


class USCHAD(SensorBenchmark, catalogued=True):
    """The USC Human Activity Dataset (Zhang and Sawchuk): 12 activities, one hip unit, 14 subjects."""

    FOLDER = "USCHAD"
    RECORDINGS_OF_A_SUBJECT = 60
    HPARAMS = {"sensor_kernel": HParam(6, at_least=1)}
    CHANNELS = _channels(("",), ("acc", "gyro"))
    CLASSES = (
        "walking forward", "walking left", "walking right", "walking upstairs", "walking downstairs",
        "running forward", "jumping up", "sitting", "standing", "sleeping", "elevator up", "elevator down",
    )  # fmt: skip


class PAMAP2(SensorBenchmark, catalogued=True):
    """Physical Activity Monitoring (Reiss and Stricker): 12 activities, three body units, nine subjects."""

    FOLDER = "PAMAP2"
    POLICIES = ("drop", "interpolate")
    HPARAMS = {"pamap2_missing": HParam(POLICIES[0], options=POLICIES)}
    CHANNELS = _channels(("hand_", "chest_", "ankle_"), ("acc", "gyro", "mag"))
    CLASSES = (
        "lying", "sitting", "standing", "walking", "running", "cycling", "Nordic walking", "stairs up",
        "stairs down", "vacuuming", "ironing", "rope jumping",
    )  # fmt: skip

    def _store_name(self, hparams: HParams) -> str:
        return f"{self.FOLDER}/{hparams.get('pamap2_missing', self.POLICIES[0])}"
