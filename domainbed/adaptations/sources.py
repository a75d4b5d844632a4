"""What a model keeps of its sources in order to adapt: where each class lies, and how people differ in that.

It is the model of probabilistic linear discriminant analysis (Ioffe, 2006): averages and no examples.
"""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from domainbed.algorithms._utils.ensemble import Ensemble
from domainbed.errors import DomainBedError
from domainbed.formats.model_file import FEATURIZER_PATHS

FEWEST_IN_A_MEAN = 5  # examples
_MOST_AXES = 256
_STILL = 1e-4  # in standard deviations: keeps the logarithm of a constant channel finite
_LEAST_SCALE = 0.1  # of the median feature's: a unit that hardly fires in the sources may in a new domain
_SHRINKAGE = 0.1
_LEAST_SPREAD = 0.3  # a few sources cannot show every way in which people differ


class Sources(nn.Module):
    """Maps an example to a point. One subject's points of one class have a variance of 1 on each axis."""

    input_moments: Tensor  # each channel's mean and deviation
    centre: Tensor
    projection: Tensor  # (feature, axis)
    means: Tensor  # (class, axis)
    spread: Tensor  # by axis: the variance of a class's mean between subjects
    shares: Tensor  # of the classes

    def __init__(self, **tensors: Tensor) -> None:
        super().__init__()
        for name, values in tensors.items():
            self.register_buffer(name, values.float())

    @classmethod
    def restored(cls, state: Mapping[str, Any], channels: int, classes: int) -> Self | None:
        if not state:
            return None
        features, axes = (*getattr(state.get("projection"), "shape", ()), -1, -1)[:2]
        shapes = {"input_moments": (2, channels), "centre": (features,), "projection": (features, axes)}
        shapes |= {"means": (classes, axes), "spread": (axes,), "shares": (classes,)}
        return cls(**stored_like(state, shapes))

    @classmethod
    @torch.no_grad()
    def measured(
        cls,
        algorithm: Any,
        batches: Callable[[], Iterable[Tensor]],
        y: Tensor,
        subjects: Tensor,
        counts: Tensor,
    ) -> Self:
        """From a sample of the sources, with its classes and subjects. `counts` are the classes' full sizes."""
        moments = _input_moments(batches())
        rows = torch.cat([_described(algorithm, x, moments)[1].cpu() for x in batches()]).double()
        if not rows.isfinite().all():
            raise DomainBedError("the model's features are not numbers")
        deviation, centre = torch.std_mean(rows, dim=0, correction=0)
        varying = deviation[deviation > 0]
        scale = deviation.clamp(min=_LEAST_SCALE * float(varying.median()) if len(varying) else 1)
        rows = (rows - centre) / scale
        basis = torch.eye(rows.shape[1]).double() if rows.shape[1] <= _MOST_AXES else _principal_axes(rows)
        rows = rows @ basis

        means = torch.stack([_mean_of_several(rows, y == label) for label in range(len(counts))])
        spread, axes = _discriminants(rows, means[y], subjects * len(counts) + y)
        return cls(
            input_moments=moments.cpu(),
            centre=centre,
            projection=(basis / scale[:, None]) @ axes,
            means=means @ axes,
            spread=spread,
            shares=(counts + 1) / (counts + 1).sum(),
        )

    def forward(self, algorithm: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        """A batch's logits and points."""
        logits, features = _described(algorithm, x, self.input_moments)
        if features.shape[1] != len(self.centre):
            raise DomainBedError(
                "the model's features are not those that it was exported with: use the version of its class of then."
            )
        return logits, (features - self.centre) @ self.projection


def stored_like(state: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Tensor]:
    """`state`, which was read from a file, if it has just these tensors."""
    if {name: getattr(values, "shape", None) for name, values in state.items()} != shapes:
        raise DomainBedError("this model's statistics for adapting are damaged: copy or export it again.")
    return dict(state)


def _described(algorithm: Any, x: Tensor, moments: Tensor) -> tuple[Tensor, Tensor]:
    """The logits, and as features a summary of the input beside those of each network.

    The summary has what networks learn to ignore, such as a sensor's tilt, and is all that trees have.
    """
    summary = _summary(x, moments)
    found: dict[int, Any] = {}
    with contextlib.ExitStack() as hooks:
        for number, member in enumerate(
            algorithm.members if isinstance(algorithm, Ensemble) else [algorithm]
        ):
            modules = dict(member.named_modules(remove_duplicate=False))
            featurizer = next((modules[path] for path in FEATURIZER_PATHS if path in modules), None)

            def remember(module: nn.Module, inputs: Any, output: Any, number: int = number) -> None:
                found[number] = inputs[0] if isinstance(module, nn.Linear) and inputs else output

            linear = [each for each in modules.values() if isinstance(each, nn.Linear)]
            for module in linear if featurizer is None else [featurizer]:
                hooks.enter_context(module.register_forward_hook(remember))
        logits = algorithm.predict(x)
    features = [
        each.flatten(1).float()
        for each in found.values()
        if isinstance(each, Tensor) and each.dim() > 1 and each.shape[0] == x.shape[0]
    ]
    return logits, torch.cat([summary, *features], 1)


def _summary(x: Tensor, moments: Tensor) -> Tensor:
    """A table's row; else each channel's mean, and the logarithms of how far it strays and how fast it changes."""
    values = (_by_channel(x) - moments[0, :, None]) / moments[1, :, None]
    mean = values.mean(2)
    if values.shape[2] == 1:
        return mean
    changes = (values - mean[..., None], values[..., 1:] - values[..., :-1])
    return torch.cat([mean, *((each.abs().mean(2) + _STILL).log() for each in changes)], 1)


def _by_channel(x: Tensor) -> Tensor:
    return (x.flatten(2) if x.dim() > 2 else x[..., None]).float().contiguous()


def _input_moments(batches: Iterable[Tensor]) -> Tensor:
    each = [torch.var_mean(_by_channel(x), dim=2, correction=0) for x in batches]
    variances, means = (torch.cat(parts) for parts in zip(*each))
    deviation = (variances.mean(0) + means.var(0, correction=0)).sqrt()
    return torch.stack([means.mean(0), torch.where(deviation > 0, deviation, 1)])


def _principal_axes(rows: Tensor) -> Tensor:
    return torch.svd_lowrank(rows.float(), min(_MOST_AXES, len(rows)))[2].double()


def _mean_of_several(rows: Tensor, own: Tensor) -> Tensor:
    """A rare class's mean takes in its nearest other examples, so that it gives away none of its own."""
    mean = rows[own].mean(0) if own.any() else rows.mean(0)
    if own.sum() >= FEWEST_IN_A_MEAN or not own.any():
        return mean
    distances = (rows - mean).norm(dim=1).masked_fill(own, -1)
    return rows[distances.argsort()[:FEWEST_IN_A_MEAN]].mean(0)


def _discriminants(rows: Tensor, class_means: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
    """The variances between groups, and the axes on which those are independent and that within a group is 1."""
    _, groups, sizes = groups.unique(return_inverse=True, return_counts=True)
    own_means = (rows.new_zeros(len(sizes), rows.shape[1]).index_add(0, groups, rows) / sizes[:, None])[
        groups
    ]
    strays, offsets = rows - own_means, own_means - class_means
    between = offsets.T @ offsets / len(rows)
    # `between` counts as one example, and so stands in where each subject has only one of a class.
    within = (strays.T @ strays + between) / (len(rows) - len(sizes) + 1)
    evened = torch.eye(len(within)).double() * within.diagonal().mean().clamp(min=1e-6)
    whitening = torch.linalg.cholesky(within.lerp(evened, _SHRINKAGE)).inverse()
    variances, axes = torch.linalg.eigh(whitening @ between @ whitening.T)
    return variances.clamp(min=0) + _LEAST_SPREAD, whitening.T @ axes
