"""DINOv2, CLIP and SigLIP from the `transformers` library, as backbones called `hf:NAME`."""

import contextlib
import copy
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from domainbed.errors import DomainBedError, import_extra, one_line

PREFIX = "hf:"
# On CUDA, transformers would otherwise swap layers for kernels that it downloads from the hub.
_LOADING: dict[str, Any] = {"dtype": torch.float32, "use_kernels": False, "output_loading_info": True}
_KINDS = ("dinov2", "dinov2_with_registers", "clip_vision_model", "siglip_vision_model")
_TEXT_BATCH = 64
# Each version of transformers renames the tensors of published models to its own, and no other version's.
# So a stored model's names go back to the published ones first.
_PUBLISHED_DINOV2 = {
    "attention.q_proj": "attention.attention.query",
    "attention.k_proj": "attention.attention.key",
    "attention.v_proj": "attention.attention.value",
    "attention.o_proj": "attention.output.dense",
    "mlp.down_proj": "mlp.weights_out",
}


class ImageTower(nn.Module):
    """From images to the class token, or SigLIP's pooled token. Its attributes are named as timm's are.

    With a `projection` it is `joint`: it gives the unit vectors that the model compares with text.
    """

    joint = False

    def __init__(self, model: Any, processor: dict[str, Any], projection: nn.Module | None = None) -> None:
        super().__init__()
        self.model = model
        self.num_features = getattr(projection, "out_features", model.config.hidden_size)
        self.resample = processor.get("resample", 3)  # Pillow's number for the filter that it learned with
        if projection is not None:
            self.joint, self.projection = True, projection
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(not name.endswith("mask_token"))  # which only pretraining uses
        first = next(name for name, layer in self.named_modules() if isinstance(layer, nn.Conv2d))
        self.pretrained_cfg = {
            "mean": processor["image_mean"],
            "std": processor["image_std"],
            "first_conv": first,
            "classifier": "projection",  # which weights may have though the tower has none
        }

    def forward(self, x: Tensor) -> Tensor:
        # DINOv2 always fits its position table to the image, and the others only on request.
        options = {} if "dinov2" in self.model.config.model_type else {"interpolate_pos_encoding": True}
        pooled = self.model(pixel_values=x, **options).pooler_output
        return F.normalize(self.projection(pooled).float(), dim=1) if self.joint else pooled

    def renamed(self, state: Mapping[str, Any], prefix: str) -> dict[str, Any]:
        """`state`, with the tower's tensors under `prefix` named as the installed transformers names them."""
        stored = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
        if not stored or stored.keys() == self.model.state_dict().keys():
            return dict(state)
        config = copy.deepcopy(self.model.config)
        config.num_channels = self.get_submodule(self.pretrained_cfg["first_conv"]).in_channels
        with _loading("the stored weights"), torch.random.fork_rng(devices=[]):
            model, report = type(self.model).from_pretrained(
                None, config=config, state_dict=_as_published(stored, config), **_LOADING
            )
        if any(report.values()):  # not this model's: the caller names the first tensor that does not fit
            return dict(state)
        others = {key: value for key, value in state.items() if not key.startswith(prefix)}
        return others | model.state_dict(prefix=prefix)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        renamed = self.renamed(state, f"{prefix}model.")
        state.clear()  # torch's own copy, from which it goes on to load the layers
        state.update(renamed)
        super()._load_from_state_dict(state, prefix, *rest)


def with_installed_names(state: Mapping[str, Any], module: nn.Module) -> Mapping[str, Any]:
    """For a caller that compares a stored model's names with those of `module`, which may have an `hf:` backbone."""
    tower = next((each for each in module.modules() if isinstance(each, ImageTower)), None)
    for prefix in {found[0] for key in state if (found := re.match(r".*\bnetwork\.model\.", key))}:
        state = tower.renamed(state, prefix) if tower else state
    return state


def _as_published(state: Mapping[str, Tensor], config: Any) -> dict[str, Tensor]:
    if "dinov2" not in config.model_type:
        return {f"vision_model.{key.removeprefix('vision_model.')}": value for key, value in state.items()}
    published = {}
    for key, value in state.items():
        if ".mlp.gate_proj." in key:  # the giant model's two input layers are published as one
            value = torch.cat([value, state[key.replace("gate_proj", "up_proj")]])
        for name, old in {**_PUBLISHED_DINOV2, "mlp.gate_proj": "mlp.weights_in"}.items():
            key = key.replace(name, old)
        if ".mlp.up_proj." not in key:
            published[key] = value
    return published


def image_tower(backbone: str, pretrained: bool, joint: bool = False) -> ImageTower:
    """`backbone` is `hf:` and then a name on the Hugging Face hub, or a folder that `save_pretrained` wrote."""
    transformers, name = import_extra("transformers", "transformers"), backbone.removeprefix(PREFIX)
    advice = f" Check the name, or fetch the model elsewhere and give its folder as {PREFIX}FOLDER."
    if os.path.isabs(name) and not os.path.isdir(name):
        raise DomainBedError(f"there is no folder {name}.{advice}")
    with _loading(backbone, advice):
        whole = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        config = getattr(whole, "vision_config", whole)
        if config.model_type not in _KINDS:
            raise DomainBedError(
                f"{backbone} is a {config.model_type} model, and {PREFIX} takes DINOv2, CLIP and SigLIP. "
                "For other architectures give timm's name."
            )
        processor, _ = transformers.ImageProcessingMixin.get_image_processor_dict(name)
        projection: nn.Module | None = None
        if joint and whole.model_type == "siglip":
            projection = nn.Identity()
        elif joint and whole.model_type == "clip":
            projection = (
                _pretrained(backbone).visual_projection
                if pretrained
                else nn.Linear(config.hidden_size, whole.projection_dim, bias=False)
            )
        if not pretrained:
            return ImageTower(
                transformers.AutoModel.from_config(config, dtype=torch.float32), processor, projection
            )
        return ImageTower(_pretrained(backbone, config=config), processor, projection).train()


def has_text_tower(backbone: str) -> bool:
    if not backbone.startswith(PREFIX):
        return False
    from transformers import AutoConfig

    with _loading(backbone):
        return hasattr(
            AutoConfig.from_pretrained(backbone.removeprefix(PREFIX), trust_remote_code=False), "text_config"
        )


def has_tokenizer(backbone: str) -> bool:
    """Without its files, transformers makes an empty one."""
    from transformers.models.auto.tokenization_auto import get_tokenizer_config

    with _loading(backbone):
        return bool(get_tokenizer_config(backbone.removeprefix(PREFIX)))


@torch.no_grad()
def embed_texts(backbone: str, texts: Sequence[str]) -> tuple[Tensor, float]:
    """Their unit vectors, and what the model multiplies cosines by."""
    from transformers import AutoTokenizer

    with _loading(f"the text tower of {backbone}"):
        tokenizer = AutoTokenizer.from_pretrained(backbone.removeprefix(PREFIX), trust_remote_code=False)
        model = _pretrained(backbone)
    # SigLIP pools its last position, and was trained on texts that are padded to the full length.
    length, parts = model.config.text_config.max_position_embeddings, []
    for start in range(0, len(texts), _TEXT_BATCH):
        some = list(texts[start : start + _TEXT_BATCH])
        tokens = tokenizer(some, padding="max_length", max_length=length)
        for text, numbers in zip(some, tokens["input_ids"]):
            if len(numbers) > length:
                raise DomainBedError(
                    f'"{text[:60]}..." is longer than the {length} tokens that {backbone} reads.'
                )
        parts.append(model.get_text_features(**tokens.convert_to_tensors("pt")).pooler_output)
    return F.normalize(torch.cat(parts), dim=1), model.logit_scale.exp().item()


def _pretrained(backbone: str, **options: Any) -> Any:
    from transformers import AutoModel

    model, report = AutoModel.from_pretrained(backbone.removeprefix(PREFIX), **options, **_LOADING)
    if report["missing_keys"]:
        raise DomainBedError(f"{backbone} has no weights for {min(report['missing_keys'])}.")
    return model


@contextlib.contextmanager
def _loading(what: str, advice: str = "") -> Iterator[None]:
    from transformers import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # or it lists every tensor of the text tower as unused
    try:
        yield
    except DomainBedError:
        raise
    except Exception as error:  # the hub, safetensors and transformers each raise their own kinds
        raise DomainBedError(f"cannot load {what} ({one_line(error)}).{advice}") from error
    finally:
        logging.set_verbosity(verbosity)
