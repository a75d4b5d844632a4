"""Process-wide settings of torch for the length of a run."""

import contextlib
import ctypes
import functools
import platform
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from domainbed.errors import DomainBedError


@contextlib.contextmanager
def torch_settings(device: torch.device, threads: int, precision: str) -> Iterator[None]:
    """Deterministic cuDNN, TF32 only when asked for, and no slow denormal arithmetic."""
    keep_freed_memory()
    with contextlib.ExitStack() as undo:
        if threads != torch.get_num_threads():
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        torch.set_flush_denormal(True)
        undo.callback(torch.set_flush_denormal, False)
        if device.type == "cuda":
            undo.enter_context(torch.cuda.device(device))
            undo.enter_context(cuda_arithmetic(precision))
            torch.cuda.reset_peak_memory_stats(device)
        yield


@contextlib.contextmanager
def cuda_arithmetic(precision: str) -> Iterator[None]:
    cudnn, matmul, tf32 = torch.backends.cudnn, torch.backends.cuda.matmul, precision != "fp32"
    wanted = [
        (cudnn, "allow_tf32", tf32),
        (matmul, "allow_tf32", tf32),
        (cudnn, "deterministic", True),
        (cudnn, "benchmark", False),
    ]
    with contextlib.ExitStack() as undo:
        for backend, name, value in wanted:
            undo.callback(setattr, backend, name, getattr(backend, name))
            setattr(backend, name, value)
        yield


@functools.cache
def keep_freed_memory() -> None:
    """glibc hands a freed batch back to the kernel, and faulting it in again takes a third of a sensor step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # from malloc.h
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 2**30)
        mallopt(mmap_threshold, 2**30)


def step_precision(device: torch.device, precision: str) -> contextlib.AbstractContextManager[Any]:
    if precision != "bf16":
        return contextlib.nullcontext()
    # An update may use the weights again after changing them, which a cached cast would miss.
    return torch.autocast(device.type, torch.bfloat16, cache_enabled=False)


def compile_featurizers(algorithm: nn.Module) -> None:
    """Compile in place, so that the state dict keeps its keys."""
    import torch._functorch.config

    torch._functorch.config.donated_buffer = False  # many algorithms go backward through one graph twice
    for module in algorithm.modules():
        if hasattr(module, "n_outputs"):
            _compile_training_mode(module)


def _compile_training_mode(module: Any) -> None:
    """Eval mode stays eager: an exported model must reproduce it, and ADS takes forward derivatives there."""
    compiled = torch.compile(module._call_impl)

    def call(*arguments: Any, **options: Any) -> Any:
        return (compiled if module.training else module._call_impl)(*arguments, **options)

    module._compiled_call_impl = call  # where `Module.compile` puts it, and pickling leaves it out


@contextlib.contextmanager
def explaining_compile_limits() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "torch.compile" not in str(error) or "double backward" not in str(error):
            raise
        raise DomainBedError(
            "this algorithm differentiates twice, which torch.compile cannot: drop --compile."
        ) from error


def peak_memory_gb(device: torch.device) -> float:
    return torch.cuda.max_memory_allocated(device) / 2**30 if device.type == "cuda" else 0.0
