"""What is built in, known without importing torch: enough to plan a sweep and to tabulate one."""

from dataclasses import dataclass

UPSTREAM_ALGORITHMS = (
    "ERM", "ERMPlusPlus", "Fish", "IRM", "GroupDRO", "Mixup", "MLDG", "CORAL", "MMD", "DANN", "CDANN", "MTL",
    "SagNet", "ARM", "VREx", "RSC", "SD", "ANDMask", "SANDMask", "IGA", "SelfReg", "Fishr", "TRM", "IB_ERM",
    "IB_IRM", "CAD", "CondCAD", "Transfer", "CausIRL_CORAL", "CausIRL_MMD", "EQRM", "RDM", "ADRMX", "URM",
)  # fmt: skip
_GUIDED = (
    "VREx", "IRM", "IB_ERM", "IB_IRM", "SD", "MMD", "CausIRL_CORAL", "CausIRL_MMD", "RDM", "IGA", "Fishr",
    "SelfReg", "CAD", "CondCAD",
)  # fmt: skip
ALGORITHMS = (
    *UPSTREAM_ALGORITHMS, "GILE", "DANN_GRL", "ParetoERM", "ParetoDANN", "ParetoCORAL", "ADS", "ParetoADS",
    *(f"Pareto{name}" for name in _GUIDED),
)  # fmt: skip
# Some of these suit only one kind of data, so they stay out of ALGORITHMS, which programs sweep over.
PEER_ALGORITHMS = ("DIVERSIFY", "SDMix", "FIXED", "LAG", "DDLearn", "MIRO", "SAM", "SAGM", "MixStyle")
ONE_STEP_ALGORITHMS = ("LogisticRegression", "GradientBoosting", "SummaryTrees", "ZeroShot")
METRICS = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "macro_f1": "macro-F1",
    "auc": "AUC",
    "average_precision": "average precision",
}
MIXES = ("Linear", "Moments", "Spectrum")
DEFAULT_ADAPTATION = "MovedMeans"
ADAPTATIONS = (DEFAULT_ADAPTATION, "BatchNorm", "TENT", "T3A", "SHOT")


@dataclass(frozen=True)
class DatasetEntry:
    name: str
    environments: tuple[str, ...]
    family: str = "large_images"  # a key of hparams.families.FAMILIES
    checkpoint_freq: int = 100
    n_steps: int = 5001
    simulated: bool = False


def _names(text: str) -> tuple[str, ...]:
    return tuple(text.split())


_UPSTREAM = (
    DatasetEntry("Debug28", _names("0 1 2"), "small_images"),
    DatasetEntry("Debug224", _names("0 1 2")),
    DatasetEntry("ColoredMNIST", _names("+90% +80% -90%"), "small_images"),
    DatasetEntry("RotatedMNIST", _names("0 15 30 45 60 75"), "small_images"),
    DatasetEntry("VLCS", _names("C L S V"), checkpoint_freq=300),
    DatasetEntry("PACS", _names("A C P S"), checkpoint_freq=300),
    DatasetEntry("OfficeHome", _names("A C P R"), checkpoint_freq=300),
    DatasetEntry("TerraIncognita", _names("L100 L38 L43 L46"), checkpoint_freq=300),
    DatasetEntry("DomainNet", _names("clip info paint quick real sketch"), checkpoint_freq=1000),
    DatasetEntry(
        "SVIRO", _names("aclass escape hilux i3 lexus tesla tiguan tucson x5 zoe"), checkpoint_freq=300
    ),
    DatasetEntry("WILDSCamelyon", tuple(f"hospital_{i}" for i in range(5))),
    DatasetEntry("WILDSFMoW", tuple(f"region_{i}" for i in range(6))),
    *(
        DatasetEntry(f"Spawrious{kind}_{level}", _names("Test SC_group_1 SC_group_2"))
        for kind in ("O2O", "M2M")
        for level in ("easy", "medium", "hard")
    ),
)
# A sensor environment is named after its subjects.
_SENSORS = (
    DatasetEntry("DSADS", _names("p1+2 p3+4 p5+6 p7+8"), "sensors", n_steps=15000),
    DatasetEntry("USCHAD", _names("s1+3+7+9 s5+6+13+14 s2+4+8+10 s11+12"), "sensors", n_steps=15000),
    DatasetEntry("PAMAP2", _names("s104+103+109 s102+106 s101+108 s105+107"), "sensors", n_steps=15000),
    DatasetEntry("SimulatedWearable", _names("sim0 sim1 sim2 sim3"), "sensors", 50, 301, simulated=True),
)

DATASETS = {entry.name: entry for entry in (*_UPSTREAM, *_SENSORS)}
UPSTREAM_DATASETS = tuple(entry.name for entry in _UPSTREAM)

# `download` prepares these in the data folder, where users may have prepared their own under the same name. So
# the name says nothing of a run's data, and they stay out of DATASETS, from which sweeps are planned.
EXTRA_DATASETS = {
    name: DatasetEntry(name, _names(environments), "sensors")
    for name, environments in {
        "DSADSPosition": "torso right_arm left_arm right_leg left_leg",
        "MotionSense": "group1 group2 group3 group4",
        "HAPT": "group1 group2 group3 group4",
        "EMG": "1-9 10-18 19-27 28-36",
        "UTDMHAD": "group1 group2 group3 group4",
    }.items()
}
