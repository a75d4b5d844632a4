"""The networks of photographs: a pretrained backbone, and what reads its features."""

import math
import re
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from domainbed.errors import DomainBedError, one_line
from domainbed.hparams import HParams
from domainbed.networks.adapters import add_adapters
from domainbed.networks.backbones import TORCHVISION, build_backbone, choose_backbone, to_own_statistics
from domainbed.networks.base import Network
from domainbed.networks.fast_convolutions import run_fast


class ResNet(Network, self_contained=True):
    """An ImageNet ResNet, or whatever `backbone` names, without its head and followed by dropout."""

    INPUTS = ("images",)

    def __init__(self, input_shape: Sequence[int], hparams: HParams) -> None:
        super().__init__()
        self.hparams = hparams
        backbone = choose_backbone(hparams, default=_default_backbone(hparams))
        self.network = build_backbone(backbone, input_shape[0], input_shape[1:])
        named = hparams.get("backbone")
        self.n_outputs = self._count_features(input_shape) if named else self.network.num_features
        self.dropout = nn.Dropout(hparams.get("resnet_dropout", 0.0))
        self.activation: nn.Module = nn.Identity()
        if hparams.get("backbone_statistics") == "own":
            self.restandardize = to_own_statistics(self.network, input_shape[0])
        if hparams.get("freeze_backbone"):
            self.network.requires_grad_(False)
        if hparams.get("lora_rank"):
            add_adapters(self, input_shape, hparams, backbone.name)
        self.train()

    def forward(self, x: Tensor) -> Tensor:
        if restandardize := getattr(self, "restandardize", None):
            x = restandardize(x)
        features = run_fast(self.network, x)
        if getattr(self.network, "joint", False):
            features = features * self.n_outputs**0.5  # from unit length to about 1 each
        return self.activation(self.dropout(features))

    def to_unit(self) -> tuple[float, float]:
        """The scale and shift that turn its features into those that a head from text reads."""
        return self.n_outputs**-0.5, 0.0

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.hparams.get("freeze_backbone") or self.hparams.get("lora_rank"):
            self.network.eval()
        elif self.hparams.get("freeze_bn"):
            self.freeze_bn()
        return self

    def freeze_bn(self) -> None:
        """Hold BatchNorm's statistics until the next `train()`. Scale and shift still learn."""
        for module in self.network.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.eval()

    def _count_features(self, input_shape: Sequence[int]) -> int:
        try:
            with torch.no_grad():
                return self.network.eval()(torch.zeros(1, *input_shape)).shape[1]
        except (RuntimeError, AssertionError, ValueError) as error:
            raise DomainBedError(
                f"backbone {self.hparams['backbone']} cannot take images of shape {tuple(input_shape)} "
                f"({one_line(error)}): change image_size or the backbone."
            ) from error


def _default_backbone(hparams: HParams) -> str:
    if hparams.get("resnet18"):
        return f"{TORCHVISION}resnet18"
    return "resnet50.ram_in1k" if hparams.get("resnet50_augmix") else f"{TORCHVISION}resnet50"


_PATCH = 14
_BLOCKS_READ = 4


class DinoV2(Network, self_contained=True):
    """DINOv2 (Oquab et al., 2023): the last four blocks' class tokens and the last one's mean patch token."""

    INPUTS = ("images",)

    def __init__(self, input_shape: Sequence[int], hparams: HParams) -> None:
        super().__init__()
        backbone = choose_backbone(hparams, default="vit_base_patch14_dinov2.lvd142m")
        if not re.fullmatch(r"vit_[a-z]+_patch14_dinov2(\..+)?", backbone.name):
            raise DomainBedError(
                f"for DINOv2, backbone must be like vit_small_patch14_dinov2, not {backbone.name}: "
                "drop vit, dinov2 and network to use another model."
            )
        if min(input_shape[1:]) < _PATCH:
            raise DomainBedError(f"DINOv2 needs images of at least {_PATCH}×{_PATCH}: raise image_size.")
        self.hparams = hparams
        self.network = build_backbone(backbone, input_shape[0])
        # Only pretraining uses it, but DomainBed's checkpoints hold it.
        self.network.register_buffer("mask_token", torch.zeros(1, self.network.embed_dim))
        self.n_outputs = (_BLOCKS_READ + 1) * self.network.embed_dim
        self.dropout = nn.Dropout(hparams.get("vit_dropout", 0.0))
        self.activation: nn.Module = nn.Identity()
        if hparams.get("freeze_backbone"):
            self.network.requires_grad_(False)
        elif hparams.get("vit_attn_tune"):
            for name, parameter in self.network.named_parameters():
                parameter.requires_grad_(".attn." in name)
        if hparams.get("lora_rank"):
            add_adapters(self, input_shape, hparams, backbone.name)

    def forward(self, x: Tensor) -> Tensor:
        tokens = self._embed(x)
        for block in self.network.blocks[:-_BLOCKS_READ]:
            tokens = block(tokens)
        features = []
        for block in self.network.blocks[-_BLOCKS_READ:]:
            tokens = block(tokens)
            features.append(self.network.norm(tokens[:, 0]))
        features.append(self.network.norm(tokens[:, 1:]).mean(1))
        return self.activation(self.dropout(torch.cat(features, 1)))

    to_unit = ResNet.to_unit

    def _embed(self, x: Tensor) -> Tensor:
        patches = self.network.patch_embed.proj(x)
        table = self.network.pos_embed
        side = math.isqrt(table.shape[1] - 1)
        positions = table[:, 1:].transpose(1, 2).unflatten(2, (side, side))
        if patches.shape[2:] != positions.shape[2:]:
            # The authors' resampling, with its tenth of a patch to spare. timm's own gives other features.
            scales = [(count + 0.1) / side for count in patches.shape[2:]]
            positions = F.interpolate(positions, scale_factor=scales, mode="bicubic")
        class_token = (self.network.cls_token + table[:, :1]).expand(len(x), -1, -1)
        return torch.cat([class_token, (patches + positions).flatten(2).transpose(1, 2)], 1)
