"""Ways to mix two examples, and sets of mixed examples: Lu et al.'s OPTD, and those that select models."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from domainbed import catalog
from domainbed.errors import DomainBedError
from domainbed.guidance.pool import Pool
from domainbed.guidance.shifts import ANOTHER_WEARER, shifted
from domainbed.hparams import HParams
from domainbed.registry import Registry
from domainbed.system.devices import select_rows, to_device
from domainbed.system.seeds import seed_hash

REGISTRY = Registry("mix", fits=lambda cls: False)


class Mix:
    """A way to move an example toward a partner, or away from it. Defining a subclass registers it."""

    HPARAMS: ClassVar[dict[str, Any]] = {}
    MIXES_LABELS = False  # whether a mix of two classes is λ parts of one and 1 − λ of the other

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        REGISTRY.add(cls)

    def __init__(self, hparams: HParams | None = None) -> None:
        self.hparams = hparams or {}

    def mix(self, x: Tensor, partner: Tensor, lam: Tensor) -> Tensor:
        """`x` at λ = 1, nearest its partner at λ = 0, and pushed away from it above 1.

        `lam` has one value for each example, shaped to multiply `x`. Change neither batch in place.
        """
        raise NotImplementedError(f"{type(self).__name__} must define mix(self, x, partner, lam)")

    def __call__(self, x: Tensor, partner: Tensor, lam: Tensor) -> Tensor:
        mixed = self.mix(x, partner, lam.to(x.dtype).view(-1, *[1] * (x.dim() - 1)))
        if not isinstance(mixed, Tensor) or mixed.shape != x.shape:
            raise DomainBedError(f"{type(self).__name__}.mix must return a tensor of the shape of x.")
        return mixed


class Linear(Mix):
    """Mixup's weighted sum (Zhang et al., 2018). Two signals that are out of phase partly cancel."""

    MIXES_LABELS = True

    def mix(self, x: Tensor, partner: Tensor, lam: Tensor) -> Tensor:
        return partner.lerp(x, lam)


class Moments(Mix):
    """Keeps the waveform, and mixes each channel's mean and the logarithm of its deviation."""

    _LARGEST_RATIO = 100.0  # of two deviations; a channel that is nearly flat holds only noise to amplify

    def mix(self, x: Tensor, partner: Tensor, lam: Tensor) -> Tensor:
        (mean, movement, variance), (their_mean, _, their_variance) = map(self._moments, (x, partner))
        ratio = (their_variance / variance).sqrt().nan_to_num(1.0)
        gain = ratio.clamp(1 / self._LARGEST_RATIO, self._LARGEST_RATIO) ** (1 - lam)
        return their_mean.lerp(mean, lam).addcmul(movement, gain)

    def _moments(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        axes = _axes_of_a_channel(self, x)
        mean = x.mean(axes, keepdim=True)
        movement = x - mean
        return mean, movement, movement.square().mean(axes, keepdim=True)


class Spectrum(Mix):
    """Keeps the phases, and mixes each channel's mean and the amplitude of each frequency."""

    def mix(self, x: Tensor, partner: Tensor, lam: Tensor) -> Tensor:
        axes = _axes_of_a_channel(self, x)
        mean, their_mean = x.mean(axes, keepdim=True), partner.mean(axes, keepdim=True)
        own, theirs = torch.fft.rfftn(x - mean, dim=axes), torch.fft.rfftn(partner - their_mean, dim=axes)
        amplitudes = theirs.abs().lerp(own.abs(), lam).clamp(min=0)
        movement = torch.fft.irfftn(own.sgn() * amplitudes, x.shape[2:], dim=axes)
        return movement + their_mean.lerp(mean, lam)


def _axes_of_a_channel(mix: Mix, x: Tensor) -> tuple[int, ...]:
    if x.dim() < 3:
        raise DomainBedError(
            f"the mix {type(mix).__name__} needs signals or images, and these examples are rows: use Linear."
        )
    return tuple(range(2, x.dim()))


def named_mix(name: str, hparams: HParams) -> Mix:
    return REGISTRY.get(name, catalog.MIXES)(hparams)


_KEEP_BYTES = 2**26
LINEAR = Linear()
_SIDES: tuple[Literal["left", "right"], ...] = ("left", "right")


@dataclass(frozen=True)
class MixedBatch:
    x: Tensor
    first_labels: Tensor
    second_labels: Tensor
    lam: Tensor

    def losses(self, logits: Tensor) -> Tensor:
        """Each example's cross-entropy against its soft label."""
        first = F.cross_entropy(logits, self.first_labels, reduction="none")
        second = F.cross_entropy(logits, self.second_labels, reduction="none")
        return self.lam * first + (1 - self.lam) * second


@dataclass(frozen=True)
class MixupSet:
    """Example k is `mix(x[first[k]], x[second[k]], lam[k])`, made only when it is asked for."""

    first: Tensor
    second: Tensor
    lam: Tensor
    mix: Mix = LINEAR
    shift: float = 0.0  # the mixed windows are then shifted, by this many times what people differ by
    seed: int = 0  # of the shifts

    def __len__(self) -> int:
        return len(self.lam)

    def subset(self, rows: Tensor) -> "MixupSet":
        return replace(self, first=self.first[rows], second=self.second[rows], lam=self.lam[rows])

    def batch(self, pool: Pool, rows: Tensor) -> MixedBatch:
        first, second = self.first[rows], self.second[rows]
        x = pool.inputs(first)
        lam = to_device(self.lam[rows], x.device)
        x = self.mix(x, pool.inputs(second), lam)
        if self.shift:
            units = getattr(pool, "body_units", ())
            x = shifted(x, ANOTHER_WEARER.times(self.shift), units, seed_hash(self.seed, int(rows[0])))
        return MixedBatch(
            x, to_device(pool.labels[first], x.device), to_device(pool.labels[second], x.device), lam
        )


class KeptMixupSet:
    """Serves a set that is read many times. One of up to 64 MiB is mixed once, and is left out of pickles."""

    def __init__(self, pairs: MixupSet) -> None:
        self._pairs = pairs
        self._mixed: MixedBatch | None = None
        self._fits: bool | None = None

    def __len__(self) -> int:
        return len(self._pairs)

    def labels(self, pool: Pool) -> Tensor:
        return pool.labels[self._pairs.first]

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_mixed": None}

    def batch(self, pool: Pool, rows: Tensor) -> MixedBatch:
        if self._fits is None:
            self._fits = pool.inputs(torch.tensor([0])).nbytes * len(self) <= _KEEP_BYTES
        if not self._fits:
            return self._pairs.batch(pool, rows)
        if self._mixed is None:
            self._mixed = self._pairs.batch(pool, torch.arange(len(self)))
        return MixedBatch(*(select_rows(part, rows) for part in vars(self._mixed).values()))

    def batches(self, pool: Pool, size: int) -> Iterator[MixedBatch]:
        """The whole set, in batches of at least `size` if it has that many: BatchNorm needs no stragglers."""
        for rows in torch.arange(len(self)).tensor_split(max(1, len(self) // size)):
            in_pool_order = rows[self._pairs.second[rows].argsort()]  # which a pool serves fastest
            yield self.batch(pool, in_pool_order)


class ExtendedPool:
    """A pool, and after its examples those of a set that mixes within classes."""

    def __init__(self, pool: Pool, mixes: KeptMixupSet) -> None:
        self._pool, self._mixes = pool, mixes
        self.labels = torch.cat([pool.labels, mixes.labels(pool)])
        self.domains = F.pad(pool.domains, (0, len(mixes)), value=-1)

    def inputs(self, indices: Tensor, seed: int | None = None) -> Tensor:
        count = len(self._pool.labels)
        is_mixed = indices >= count
        parts = [self._pool.inputs(indices[~is_mixed], seed)] if not is_mixed.all() else []
        parts += [self._mixes.batch(self._pool, indices[is_mixed] - count).x] if is_mixed.any() else []
        return select_rows(torch.cat(parts), is_mixed.argsort(stable=True).argsort())


def optd(
    pool: Pool, size: int, alpha: float, seed: int, mix: Mix = LINEAR, away: float = 0.0, shift: float = 0.0
) -> MixupSet:
    """Mixes of one class across domains. If `mix` can, half are instead of any classes within a domain.

    Within a class λ reaches 1 + `away`, which pushes an example away from its partner.
    """
    random = np.random.default_rng(seed)
    labels, domains = pool.labels.numpy(), pool.domains.numpy()
    first = _cover(len(labels), size, random)
    second = _partners(first, labels, random, unlike=domains)
    second = np.where(second == first, _partners(first, labels, random), second)
    if mix.MIXES_LABELS:
        same_domain = _partners(first, domains, random)
        second = np.where(random.permutation(size) < size // 2, same_domain, second)
    pairs = _mixup_set(first, second, alpha, random)
    lam = pairs.lam * (1 + away * torch.from_numpy(labels[first] == labels[second]))
    return MixupSet(pairs.first, pairs.second, lam, mix, shift, seed)


def vald(pool: Pool, size: int, alpha: float, seed: int) -> MixupSet:
    """Mixes within a class, from any domains, so that every example keeps a hard label."""
    random = np.random.default_rng(seed)
    first = _cover(len(pool.labels), size, random)
    return _mixup_set(first, _partners(first, pool.labels.numpy(), random), alpha, random)


def extrapolated(pool: Pool, seed: int, mix: Mix) -> MixupSet:
    """Each example once, pushed away from a partner of its class by up to the distance between them."""
    random = np.random.default_rng(seed)
    first = np.arange(len(pool.labels))
    second = _partners(first, pool.labels.numpy(), random)
    lam = 1 + random.random(len(first), dtype=np.float32)
    return MixupSet(torch.from_numpy(first), torch.from_numpy(second), torch.from_numpy(lam), mix)


def _mixup_set(first: np.ndarray, second: np.ndarray, alpha: float, random: np.random.Generator) -> MixupSet:
    lam = random.beta(alpha, alpha, len(first)).astype(np.float32)
    return MixupSet(torch.from_numpy(first), torch.from_numpy(second), torch.from_numpy(lam))


def _cover(count: int, size: int, random: np.random.Generator) -> np.ndarray:
    """`size` indices below `count` in random order, none repeated before all are used."""
    return np.concatenate([random.permutation(count) for _ in range(-(-size // count))])[:size]


def _partners(
    anchors: np.ndarray, group: np.ndarray, random: np.random.Generator, unlike: np.ndarray | None = None
) -> np.ndarray:
    """For each anchor, a uniform draw from the others of its `group` that differ from it in `unlike`.

    An anchor that has no such partner is its own.
    """
    unlike = np.arange(len(group)) if unlike is None else unlike
    cell = group * (unlike.max() + 1) + unlike
    order = np.argsort(cell, kind="stable")
    # In this order a group is one stretch, and the examples to avoid are one stretch inside it.
    group_start, group_end = (np.searchsorted(group[order], group[anchors], side) for side in _SIDES)
    cell_start, cell_end = (np.searchsorted(cell[order], cell[anchors], side) for side in _SIDES)
    candidates = (group_end - group_start) - (cell_end - cell_start)
    position = group_start + random.integers(np.maximum(candidates, 1))
    position += np.where(position >= cell_start, cell_end - cell_start, 0)
    return np.where(candidates > 0, order[np.minimum(position, len(order) - 1)], anchors)
