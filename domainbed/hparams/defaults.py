"""The hyperparameters that every run has, those that each family of datasets adds, and the presets.

A preset replaces defaults and draws, and `--hparams` replaces the preset.
"""

from collections.abc import Callable

from domainbed.errors import DomainBedError, suggestion
from domainbed.hparams import DatasetTraits, HParam, HParams, choice, log_uniform, whole

_DROPOUT = HParam(0.0, choice(0.0, 0.1, 0.5), at_least=0, below=1)

COMMON = {
    "data_augmentation": HParam(True),
    "class_balanced": HParam(False),
    "nonlinear_classifier": HParam(False),
    "resnet18": HParam(False),
    "resnet50_augmix": HParam(True),
    "resnet_dropout": _DROPOUT,
    "freeze_bn": HParam(False),
    "dinov2": HParam(False),
    "vit": HParam(False),
    "vit_attn_tune": HParam(False),
    "vit_dropout": _DROPOUT,
    "lars": HParam(False),
    "linear_steps": HParam(500, at_least=-1),
    "backbone": HParam(""),
    "backbone_weights": HParam(""),
    "optimizer": HParam("adam", options=("adam", "adamw", "sgd")),
    "adam_beta1": HParam(0.9, at_least=0, below=1),
    "adam_beta2": HParam(0.999, at_least=0, below=1),
    "sgd_momentum": HParam(0.9, at_least=0, below=1),
    "sgd_nesterov": HParam(True),
    "lr_drop_at": HParam(""),
    "lr_drop_factor": HParam(0.1, above=0),
    "weight_average": HParam("none", options=("none", "ema", "swad")),
    "weight_average_decay": HParam(0.99, at_least=0, below=1),
}

PROMPT = "a photo of a {}"

# A run has these only if something sets them, so that the records of other runs do not mention them.
OPTIONAL = {
    "network": HParam(""),
    "freeze_backbone": HParam(False),
    "backbone_statistics": HParam("imagenet", options=("own", "imagenet")),
    "lora_rank": HParam(0, at_least=0),
    "text_head": HParam(False),
    "text_prompt": HParam(PROMPT),
    "first_weights_share": HParam(0.0, at_least=0, at_most=1),
    "lr_cosine": HParam(False),
    "lr_warmup_steps": HParam(0, at_least=0),
    "label_smoothing": HParam(0.0, at_least=0, below=1),
    "augment_rotation_optional": HParam(False),
    "augment_gain": HParam(0.0, at_least=0),
    "augment_speed": HParam(0.0, at_least=0),
    "augment_mix": HParam(""),
}
# And these if it has an `augment_mix`.
MIXING = {
    "augment_mix_share": HParam(0.5, at_least=0, at_most=1),
    "augment_mix_toward": HParam(1.0, at_least=0, at_most=1),
    "augment_mix_away": HParam(0.5, at_least=0),
}

_WEIGHT_DECAY_DRAW = log_uniform(-6, -2)

FAMILIES = {
    "small_images": {
        "lr": HParam(1e-3, log_uniform(-4.5, -2.5), at_least=0),
        "weight_decay": HParam(0.0, at_least=0),
        "batch_size": HParam(64, whole(log_uniform(3, 9, base=2)), at_least=1),
    },
    "large_images": {
        "lr": HParam(5e-5, log_uniform(-5, -3.5), at_least=0),
        "weight_decay": HParam(0.0, _WEIGHT_DECAY_DRAW, at_least=0),
        "batch_size": HParam(32, whole(log_uniform(3, 5.5, base=2)), at_least=1),
    },
    # The defaults are Lu et al.'s protocol; the search ranges are ours.
    "sensors": {
        "lr": HParam(1e-2, log_uniform(-3.5, -1.8), at_least=0),
        "weight_decay": HParam(5e-4, _WEIGHT_DECAY_DRAW, at_least=0),
        "batch_size": HParam(32, whole(log_uniform(4, 6, base=2)), at_least=1),
        "adam_beta1": HParam(0.5, at_least=0, below=1),
        "adam_beta2": HParam(0.9, at_least=0, below=1),
        "sensor_kernel": HParam(9, at_least=1),
        "augment_rotation": HParam(0.0, at_least=0),
        "augment_scale": HParam(0.0, at_least=0),
        "augment_jitter": HParam(0.0, at_least=0),
        "augment_warp": HParam(0.0, at_least=0),
        "augment_shift": HParam(0.0, at_least=0, at_most=1),
        "standardize": HParam(True),
    },
    "tables": {
        "lr": HParam(1e-3, log_uniform(-4, -2), at_least=0),
        "weight_decay": HParam(0.0, _WEIGHT_DECAY_DRAW, at_least=0),
        "batch_size": HParam(64, whole(log_uniform(4, 8, base=2)), at_least=1),
        "mlp_width": HParam(256, whole(log_uniform(6, 9, base=2)), at_least=1),
        "mlp_depth": HParam(3, choice(3, 4, 5), at_least=2),
        "mlp_dropout": _DROPOUT,
        "standardize": HParam(True),
    },
    # A frozen backbone has done most of the work, so the head is small and its size is not searched.
    "features": {
        "lr": HParam(1e-3, log_uniform(-4, -2.5), at_least=0),
        "weight_decay": HParam(0.0, _WEIGHT_DECAY_DRAW, at_least=0),
        "batch_size": HParam(32, whole(log_uniform(3, 5.5, base=2)), at_least=1),
        "mlp_width": HParam(128, at_least=1),
        "mlp_depth": HParam(2, at_least=2),
        "mlp_dropout": _DROPOUT,
        "standardize": HParam(True),
    },
}

# What features change of their family's, if they come with a head from text.
TEXT_FEATURES = {
    "text_head": HParam(True),
    "network": HParam("ResidualMLP"),
    "lr": HParam(1e-4, log_uniform(-4.5, -3.5), at_least=0),  # a higher one soon forgets the head
}
# Adapters start at zero and are few, so they take a higher rate than fine-tuning does.
ADAPTER_LR = HParam(2e-4, log_uniform(-4.5, -3.3), at_least=0)


PAPERS_OPTD = {"optd_mix": "Linear", "optd_away": 0.0, "optd_shift": 0.0}


def _domainbed2020(dataset: DatasetTraits) -> HParams:
    """The network of the DomainBed paper: torchvision's ResNet-50 with frozen BatchNorm."""
    return {"resnet18": False, "resnet50_augmix": False, "freeze_bn": True, "vit": False, "dinov2": False}


def _mixup_guided(dataset: DatasetTraits) -> HParams:
    """Lu et al.'s recipe for the dataset, and their guidance as the paper writes it."""
    recipe: HParams = {"weight_decay": 5e-4, "batch_size": 32}
    if dataset.family == "sensors":
        recipe |= {"optimizer": "adam", "lr": 0.01, "adam_beta1": 0.5, "adam_beta2": 0.9}
    elif dataset.family == "large_images":
        recipe |= {"resnet18": True, "resnet50_augmix": False, "resnet_dropout": 0.0, "freeze_bn": False}
        recipe |= {"optimizer": "sgd", "lr": 1e-3, "sgd_momentum": 0.9, "sgd_nesterov": True}
        recipe |= {"lr_drop_at": "0.7,0.9", "lr_drop_factor": 0.1}
    else:
        raise DomainBedError(
            f"--preset mixup_guided has recipes for sensor data and photographs, and {dataset.name} is neither."
        )
    recipe |= {"pareto_heads": "weighted", "pareto_anchor": False, "pareto_batches": 1}
    recipe |= {"pareto_floor": 0.0, "pareto_smoothing": 0.0}
    recipe |= PAPERS_OPTD
    return recipe | {"optd_alpha": 0.2, "optd_size": 0, "optd_weight": 0.0, "optd_refresh": False}


def _robust(dataset: DatasetTraits) -> HParams:
    """For sensor data, with the paper's network: rotated body units and a moving average of the weights."""
    if dataset.family != "sensors":
        raise DomainBedError(
            f"--preset robust is for sensor data, and {dataset.name} is not. "
            """For its weight averaging alone, pass --hparams '{"weight_average": "ema"}'."""
        )
    return {"weight_average": "ema", "weight_average_decay": 0.99, "augment_rotation": 0.4}


def _wearable(dataset: DatasetTraits) -> HParams:
    """Our best setting for sensor data: a pooled CNN, trained on windows as another wearer might make them."""
    recipe = _for_windows("wearable", dataset) | {"network": "PooledCNN", "pooled_statistics": True}
    recipe |= {"augment_rotation": 0.3, "augment_rotation_optional": True, "augment_mix": "Moments"}
    return recipe | {"augment_gain": 0.2, "augment_speed": 0.1, "augment_shift": 0.05}


def _spectrum(dataset: DatasetTraits) -> HParams:
    """For vibration and other steady signals: a linear model of the log spectrum."""
    return _for_windows("spectrum", dataset) | {"network": "LogSpectrum", "lr": 2e-2}


def _spectrogram(dataset: DatasetTraits) -> HParams:
    """For sound: a small network on the log spectrogram, under a changing level and tilt."""
    return _for_windows("spectrogram", dataset) | {"network": "SpectrogramCNN"}


def _for_windows(preset: str, dataset: DatasetTraits) -> HParams:
    if dataset.family != "sensors":
        raise DomainBedError(f"--preset {preset} is for sensor data, and {dataset.name} is not.")
    recipe: HParams = {
        "optimizer": "adamw",
        "lr": 5e-3,
        "weight_decay": 0.05,
        "adam_beta1": 0.9,
        "adam_beta2": 0.999,
    }
    return recipe | {"lr_warmup_steps": 50, "lr_cosine": True, "label_smoothing": 0.1}


PRESETS: dict[str, Callable[[DatasetTraits], HParams]] = {
    "domainbed2020": _domainbed2020,
    "mixup_guided": _mixup_guided,
    "robust": _robust,
    "wearable": _wearable,
    "spectrum": _spectrum,
    "spectrogram": _spectrogram,
}


def preset_values(name: str, dataset: DatasetTraits) -> HParams:
    if name not in PRESETS:
        raise DomainBedError(
            f"unknown --preset {name!r}.{suggestion(name, PRESETS)} There are {', '.join(PRESETS)}."
        )
    return PRESETS[name](dataset)
