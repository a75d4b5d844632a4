"""Frozen features: images embedded once by a pretrained backbone, for training and for prediction.

This is the record of how, which travels with the features and their models. `embedder` does the work.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from domainbed import migrations
from domainbed.errors import DomainBedError
from domainbed.runs.folder import check_shape

PRECISIONS = ("fp32", "bf16")
_SHAPE = {
    "backbone": str,
    "backbone_weights": str,
    "image_size": int,
    "precision": str,
    "signature": [float],
    "joint": bool,
    "resample": range(6),
}


@dataclass(frozen=True)
class Embedding:
    backbone: str
    backbone_weights: str = ""  # a file, or empty for the published weights
    image_size: int = 224
    precision: str = "fp32"
    signature: Sequence[float] = ()  # see `networks.backbones`
    joint: bool = False  # whether these are the unit vectors that the backbone compares with text
    resample: int = 2  # Pillow's filter for resizing: bilinear, or a joint backbone's own

    def __post_init__(self) -> None:
        if not 8 <= self.image_size <= 4096:
            raise DomainBedError(f"--image_size must be from 8 to 4,096, not {self.image_size}.")
        if self.precision not in PRECISIONS:
            raise DomainBedError(f"--precision must be {' or '.join(PRECISIONS)}, not {self.precision!r}.")
        if self.backbone_weights.lower() == "none":
            raise DomainBedError("frozen features need trained weights: --backbone_weights cannot be none.")

    def __str__(self) -> str:
        return backbone_name(vars(self))


def backbone_name(settings: Mapping[str, Any]) -> str:
    weights = settings.get("backbone_weights")
    return (settings.get("backbone") or "DINOv2") + f" with the weights {weights}" * bool(weights)


@contextlib.contextmanager
def needing_backbone(name: str) -> Iterator[None]:
    """For loading the backbone of an exported model."""
    try:
        yield
    except DomainBedError as error:
        cause = str(error).partition(". ")[0].rstrip(".")  # the rest advises on training
        advice = "Say where that is with --backbone of `predict` or `adapt`, or `backbone=` of `load`."
        raise DomainBedError(f"{cause}. This model needs the backbone {name}. {advice}") from error


def stored_embedding(description: Mapping[str, Any]) -> Embedding | None:
    """That of an exported model, if it was trained on frozen features."""
    preprocessing = description["preprocessing"]
    if preprocessing["kind"] != "features":
        return None
    fields = {name: (migrations.FORMER_EMBEDDING | preprocessing).get(name) for name in _SHAPE}
    try:
        check_shape(fields, _SHAPE)
        return Embedding(**fields)
    except (ValueError, DomainBedError) as error:
        raise DomainBedError(
            f"the model's record of its backbone is damaged ({str(error).rstrip('.')}): copy or export it again."
        ) from None


def backbone_lines(description: Mapping[str, Any]) -> list[str]:
    """What a command tells of an exported model's backbone."""
    backbone = stored_embedding(description) or description.get("adapted_backbone")
    return [f"To read images, the model needs the backbone {backbone}"] if backbone else []
