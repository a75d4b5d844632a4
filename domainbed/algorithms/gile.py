"""Generalizable independent latent excitation (Qian, Pan and Miao, 2021).

As in the paper it has two Gaussian encoders of 50 dimensions, a mirrored decoder, learned priors and a
classifier on each code. With a `network` or adapters, each encoder is that network and a linear layer.
`gile_width` is the first block's channels, and the others have 1/2, 1/8 and 1/16 of them. `gile_beta` weighs the
KL terms, and `gile_head_weight` the classifiers' cross-entropy.

Independent excitation, weighed by `gile_excitation`, asks each classifier to fail on the other's code. In the
authors' code it has no gradient. Here it is the KL divergence from the uniform distribution to the prediction.
That form, its untuned weight, the widths for images, the decoder's nearest-neighbour upsampling and the search
ranges are ours.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from domainbed import networks
from domainbed.algorithms._utils.optimizers import make_optimizer
from domainbed.algorithms._utils.steps import as_floats, class_loss, descend, domain_labels, joined
from domainbed.algorithms.base import Algorithm, Metrics, Minibatches, Unlabeled
from domainbed.hparams import HParam, HParams, log_uniform
from domainbed.networks.base import Standardize
from domainbed.networks.featurizer import Featurizer, make_featurizer
from domainbed.system.devices import widened

_LATENT = 50
_NARROWING = (1, 2, 8, 16)  # 1024, 512, 128 and 64 channels at the paper's width
_KERNELS = (5, 1, 1, 1)
# The paper's width is meant for time series; an image has far more positions.
_IMAGE_WIDTHS = {"small_images": 128, "large_images": 64}

Gaussian = tuple[Tensor, Tensor]  # the mean and standard deviation of each component


def _as_gaussian(outputs: Tensor) -> Gaussian:
    mean, raw = widened(outputs).chunk(2, dim=1)
    return mean, F.softplus(raw) + 1e-7


def _summed_kl(q: Gaussian, p: Gaussian) -> Tensor:
    ratio = q[1] / p[1]
    return ((ratio.square() + ((q[0] - p[0]) / p[1]).square() - 1) / 2 - ratio.log()).sum()


def _summed_kl_from_uniform(logits: Tensor) -> Tensor:
    return -(widened(logits).log_softmax(1).mean(1) + math.log(logits.shape[1])).sum()


def _encoder_and_decoder(grid: Sequence[int], width: int) -> tuple[nn.Module, nn.Module]:
    """Four convolution-ReLU-pool blocks on (channels, height, width), and their mirror image.

    Kernels and pools shrink to fit a short side.
    """
    channels, rows, columns = grid
    down: list[nn.Module] = []
    up: list[nn.Module] = []
    for narrowing, side in zip(_NARROWING, _KERNELS):
        kernel, outputs = (min(side, rows), min(side, columns)), max(width // narrowing, 1)
        rows, columns = rows - kernel[0] + 1, columns - kernel[1] + 1
        pool = (min(2, rows), min(2, columns))
        down += [nn.Conv2d(channels, outputs, kernel), nn.MaxPool2d(pool), nn.ReLU()]
        up = [nn.ReLU(), nn.Upsample((rows, columns)), nn.ConvTranspose2d(outputs, channels, kernel), *up]
        channels, rows, columns = outputs, rows // pool[0], columns // pool[1]
    flat = channels * rows * columns
    encoder = nn.Sequential(*down, nn.Flatten(), nn.Linear(flat, 2 * _LATENT))
    return encoder, nn.Sequential(
        nn.Linear(2 * _LATENT, flat), nn.Unflatten(1, (channels, rows, columns)), *up
    )


def _encoder_from_network(input_shape: Sequence[int], hparams: HParams) -> nn.Module:
    featurizer = make_featurizer(input_shape, hparams)
    return nn.Sequential(featurizer, nn.Linear(featurizer.n_outputs, 2 * _LATENT))


class _Factor(nn.Module):
    """One latent: its encoder, its learned prior given a label, and a head that predicts the label."""

    def __init__(self, encoder: nn.Module, num_labels: int) -> None:
        super().__init__()
        self.encoder = encoder
        self.prior = nn.Embedding(num_labels, 2 * _LATENT)
        self.head = nn.Sequential(nn.ReLU(), nn.Linear(_LATENT, num_labels))

    def forward(self, x: Tensor, labels: Tensor, hparams: HParams) -> tuple[Tensor, Tensor, Tensor]:
        """A sample of the latent, and summed over the batch its KL from the prior and the head's loss."""
        mean, std = _as_gaussian(self.encoder(x))
        z = mean + std * torch.randn_like(std)
        kl = _summed_kl((mean, std), _as_gaussian(self.prior(labels)))
        return z, kl, class_loss(self.head(z), labels, hparams, reduction="sum")


class GILE(Algorithm):
    """A variational autoencoder with a class latent and a domain latent (Qian et al., 2021)."""

    HPARAMS = {
        "gile_width": lambda dataset: HParam(_IMAGE_WIDTHS.get(dataset.family, 1024), at_least=1),
        "gile_beta": HParam(1.0, log_uniform(-1, 1), at_least=0),
        "gile_head_weight": HParam(1000.0, at_least=0),
        "gile_excitation": HParam(1000.0, log_uniform(1, 3), at_least=0),
        "lr": HParam(1e-3, log_uniform(-4, -2.5), at_least=0),
    }
    MIN_SOURCE_DOMAINS = 2

    _has_network = False  # whether the encoders are the user's network, and not the paper's

    def __init__(
        self, input_shape: Sequence[int], num_classes: int, num_domains: int, hparams: HParams
    ) -> None:
        super().__init__(input_shape, num_classes, num_domains, hparams)
        channels, *sides = input_shape
        self.grid = (channels, math.prod(sides[:-1]), math.prod(sides[-1:]))
        self.standardize = Standardize(channels)
        class_encoder, self.decoder = _encoder_and_decoder(self.grid, hparams["gile_width"])
        domain_encoder, _ = _encoder_and_decoder(self.grid, hparams["gile_width"])
        if (
            hparams.get("network")
            or hparams.get("lora_rank")
            or (networks.Featurizer is not Featurizer and not hparams.get("built_in_featurizer"))
        ):
            self._has_network = True
            class_encoder, domain_encoder = (_encoder_from_network(input_shape, hparams) for _ in range(2))
        self.class_factor = _Factor(class_encoder, num_classes)
        self.domain_factor = _Factor(domain_encoder, num_domains)
        self.optimizer = make_optimizer(self.parameters(), hparams)

    def update(self, minibatches: Minibatches, unlabeled: Unlabeled = None) -> Metrics:
        x, y = joined(minibatches)
        grid = self._as_grid(x)
        x = x if self._has_network else grid
        z_y, kl_y, label_loss = self.class_factor(x, y, self.hparams)
        z_d, kl_d, domain_loss = self.domain_factor(x, domain_labels(minibatches), hparams={})
        reconstruction = F.mse_loss(self.decoder(torch.cat([z_y, z_d], dim=1)), grid)
        # Independent excitation: each head should be at a loss on the other's latent.
        crossed = self.class_factor.head(z_d), self.domain_factor.head(z_y)
        excitation = _summed_kl_from_uniform(crossed[0]) + _summed_kl_from_uniform(crossed[1])
        loss = (
            reconstruction
            + self.hparams["gile_beta"] * (kl_y + kl_d)
            + self.hparams["gile_head_weight"] * (label_loss + domain_loss)
            + self.hparams["gile_excitation"] * excitation
        )
        descend(loss, self.optimizer)
        return as_floats(
            loss=loss,
            reconstruction=reconstruction,
            kl=kl_y + kl_d,
            class_loss=label_loss,
            domain_loss=domain_loss,
            excitation=excitation,
        )

    def predict(self, x: Tensor) -> Tensor:
        mean, _ = _as_gaussian(self.class_factor.encoder(x if self._has_network else self._as_grid(x)))
        return self.class_factor.head(mean)

    def _as_grid(self, x: Tensor) -> Tensor:
        return self.standardize(x).reshape(-1, *self.grid)
