"""Arithmetic on dictionaries of tensors."""

import operator
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

Operand = Mapping[str, Tensor] | Tensor | float


class ParamDict(OrderedDict[str, Tensor]):
    """A state dict with +, -, * and /, against a number or key by key against another."""

    def _combined(self, other: Operand, operation: Callable[[Any, Any], Tensor]) -> "ParamDict":
        return ParamDict(
            (key, operation(value, other[key] if isinstance(other, Mapping) else other))
            for key, value in self.items()
        )

    def __add__(self, other: Operand) -> "ParamDict":
        return self._combined(other, operator.add)

    def __sub__(self, other: Operand) -> "ParamDict":
        return self._combined(other, operator.sub)

    def __mul__(self, other: Operand) -> "ParamDict":
        return self._combined(other, operator.mul)

    def __truediv__(self, other: Operand) -> "ParamDict":
        return self._combined(other, operator.truediv)

    def __neg__(self) -> "ParamDict":
        return self * -1

    def __rsub__(self, other: Operand) -> "ParamDict":
        return -self + other

    __radd__ = __add__
    __rmul__ = __mul__


def l2_between_dicts(dict_1: Mapping[str, Tensor], dict_2: Mapping[str, Tensor]) -> Tensor:
    """The mean squared difference over all entries, the tensors being paired in the order of their keys."""
    first, second = (torch.cat([one[key].reshape(-1) for key in sorted(one)]) for one in (dict_1, dict_2))
    return (first - second).square().mean()
