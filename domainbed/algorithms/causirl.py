"""Invariant causal mechanisms through distribution matching (Chevalley et al., 2022)."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from domainbed.algorithms.mmd import AbstractMMD
from domainbed.hparams import HParams


class AbstractCausIRL(AbstractMMD):
    """Matches the features of two random mixtures of the domains."""

    MIN_SOURCE_DOMAINS = 1

    def _feature_penalty(self, features: Sequence[Tensor]) -> Tensor:
        cuts = [np.random.randint(len(z)) for z in features]
        heads = torch.cat([z[:cut] for z, cut in zip(features, cuts)])
        tails = torch.cat([z[cut:] for z, cut in zip(features, cuts)])
        return self.mmd(heads, tails) if min(len(heads), len(tails)) > 1 else heads.new_zeros(())


class CausIRL_MMD(AbstractCausIRL):
    """Matches two random mixtures of the domains under Gaussian kernels (Chevalley et al., 2022)."""

    def __init__(
        self, input_shape: Sequence[int], num_classes: int, num_domains: int, hparams: HParams
    ) -> None:
        super().__init__(input_shape, num_classes, num_domains, hparams, gaussian=True)


class CausIRL_CORAL(AbstractCausIRL):
    """Matches the means and covariances of two random mixtures of the domains (Chevalley et al., 2022)."""

    def __init__(
        self, input_shape: Sequence[int], num_classes: int, num_domains: int, hparams: HParams
    ) -> None:
        super().__init__(input_shape, num_classes, num_domains, hparams, gaussian=False)
