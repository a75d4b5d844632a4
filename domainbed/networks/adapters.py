"""Low-rank adapters (Hu et al., 2022) on a frozen transformer's attention, through peft.

The state dict of an adapted featurizer holds the adapters, numbered so that no library's renaming reaches them,
and the backbone's signature in place of its weights.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from domainbed.errors import DomainBedError, import_extra
from domainbed.hparams import HParams
from domainbed.networks.backbones import SIGNATURE, same_signature, signature_of, signature_pattern
from domainbed.networks.fast_convolutions import is_traced
from domainbed.networks.sensor_kernels import takes_tangents

_PROJECTIONS = ("qkv", "query", "q_proj", "value", "v_proj")  # timm makes the three in one layer


def add_adapters(featurizer: Any, input_shape: Sequence[int], hparams: HParams, name: str) -> None:
    """Freeze `featurizer.network`, the backbone called `name`, and give it adapters that change nothing yet."""
    for other in ("freeze_backbone", "vit_attn_tune"):
        if hparams.get(other):
            raise DomainBedError(f"lora_rank and {other} each say what is trained: set only one.")
    peft, backbone, rank = import_extra("peft", "transformers"), featurizer.network, hparams["lora_rank"]
    layers = {path: layer for path, layer in backbone.named_modules() if isinstance(layer, nn.Linear)}
    targets = [path for path in layers if path.rpartition(".")[2] in _PROJECTIONS]
    if not targets:
        raise DomainBedError(
            f"lora_rank adapts attention layers called {', '.join(_PROJECTIONS)}, and {name} has none of those: "
            "choose a backbone such as hf:facebook/dinov2-small."
        )
    if rank > (width := min(layers[path].in_features for path in targets)):
        raise DomainBedError(f"lora_rank may be at most {width}, the width of {name}, not {rank}.")
    peft.inject_adapter_in_model(peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=targets), backbone)

    unused = {backbone.get_submodule(path) for path in targets}
    hooks = [layer.register_forward_pre_hook(lambda layer, _: unused.discard(layer)) for layer in unused]
    with torch.no_grad():
        features = featurizer.eval()(pattern := signature_pattern(input_shape))
    for hook in hooks:
        hook.remove()
    if unused:
        raise DomainBedError(
            f"{name} reads its attention's weights without calling those layers, so adapters would do nothing: "
            "choose another backbone."
        )
    _recompute_mlps(featurizer, pattern, features)
    backbone.frozen_signature = signature_of(features)
    frozen = ((name, each) for name, each in backbone.state_dict().items() if ".lora_" not in name)
    backbone.frozen_checksums = {name: _checksum(each) for name, each in frozen}
    backbone.register_state_dict_post_hook(_keep_trained)
    backbone.register_load_state_dict_pre_hook(_restore_backbone)
    featurizer.train()


class Recomputed(nn.Module):
    """A frozen MLP that runs again in the backward pass. What it would keep is nearly half of a block's."""

    def __init__(self, mlp: nn.Module) -> None:
        super().__init__()
        self.norm: nn.Module = nn.Identity()
        self.layers = mlp

    def forward(self, x: Tensor, *others: Any) -> Tensor:
        if not x.requires_grad or is_traced(x) or takes_tangents():
            return self._run(x, *others)
        return checkpoint(self._run, x, *others, use_reentrant=False)

    def _run(self, x: Tensor, *others: Any) -> Tensor:
        return self.layers(self.norm(x), *others)


@torch.no_grad()
def _recompute_mlps(featurizer: nn.Module, x: Tensor, features: Tensor) -> None:
    """Each takes in the normalisation before it, unless the `features` of `x` show that this lies elsewhere."""
    blocks: list[Any] = [each for each in featurizer.modules() if "mlp" in each._modules]
    blocks = [each for each in blocks if not any(weight.requires_grad for weight in each.mlp.parameters())]
    for block in blocks:
        block.mlp = Recomputed(block.mlp)
    norms = [(block, name) for block in blocks for name in ("norm2", "layer_norm2") if name in block._modules]

    def exchange_norms() -> None:
        for block, name in norms:
            block._modules[name], block.mlp.norm = block.mlp.norm, block._modules[name]

    exchange_norms()
    if not torch.equal(featurizer(x), features):
        exchange_norms()


def _stored_names(backbone: nn.Module) -> dict[str, str]:
    """From peft's names to ours. Adapters are counted by block, and within one by their layer's initial."""
    paths = [path for path, layer in backbone.named_modules() if hasattr(layer, "lora_A")]
    paths.sort(key=lambda path: ([*map(int, re.findall(r"\d+", path))], path.rpartition(".")[2][0]))
    return {
        f"{path}.lora_{factor}.default.weight": f"adapters.{number}.{factor}"
        for number, path in enumerate(paths)
        for factor in "AB"
    }


def _checksum(tensor: Tensor) -> int:
    """Of its bits, and so the same on every device."""
    return int((tensor.detach().view(torch.int32) if tensor.dtype is torch.float32 else tensor).sum())


def _keep_trained(backbone: Any, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """Beside the adapters, keep whatever an algorithm or an adaptation has changed all the same."""
    for name, stored in _stored_names(backbone).items():
        state[prefix + stored] = state.pop(prefix + name)
    for name, checksum in backbone.frozen_checksums.items():
        if _checksum(state[prefix + name]) == checksum:
            del state[prefix + name]
    state[prefix + SIGNATURE] = torch.tensor(backbone.frozen_signature)


def _restore_backbone(backbone: Any, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    """Complete a stored state with the backbone's own weights, which must be those that it was trained on."""
    if prefix + SIGNATURE in state:
        check_signatures({SIGNATURE: state.pop(prefix + SIGNATURE)}, backbone)
    for name, stored in _stored_names(backbone).items():
        if prefix + stored in state:
            state[prefix + name] = state.pop(prefix + stored)
    for name, tensor in (*backbone.named_parameters(), *backbone.named_buffers()):
        if name in backbone.frozen_checksums:
            state.setdefault(prefix + name, tensor)


def check_signatures(state: Mapping[str, Any], module: nn.Module) -> None:
    """Refuse a state whose adapters are for another backbone than those in `module`."""
    own: list[Any] = [each.frozen_signature for each in module.modules() if hasattr(each, "frozen_signature")]
    for stored in (value.flatten().tolist() for key, value in state.items() if key.endswith(SIGNATURE)):
        if own and not any(same_signature(stored, each) for each in own):
            raise DomainBedError("the adapters were trained on a backbone that gives other features.")
