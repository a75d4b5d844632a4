"""Checking device placement and host reads without a GPU: meta tensors hold no values to read."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def move_to_meta(algorithm):
    """In place, so that its optimisers keep hold of its parameters."""
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        algorithm.to("meta")
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


class CountedReads(TorchFunctionMode):
    """Answers the two ways to read a meta tensor that we allow. Any other, such as `if tensor`, raises."""

    def __init__(self, host_work=False):
        super().__init__()
        self.host_work = host_work
        self.reads = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in (torch.Tensor.item, torch.Tensor.tolist) and args[0].is_meta:
            self.reads += 1
            return 0 if func is torch.Tensor.item else [0.0] * len(args[0])
        assert self.host_work or func is not torch.tensor, "a tensor made from host data is a blocking copy"
        return func(*args, **(kwargs or {}))


class OneDevice(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        tensors = [leaf for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, torch.Tensor)]
        assert len({tensor.device for tensor in tensors if tensor.dim()}) <= 1, func
        return result
