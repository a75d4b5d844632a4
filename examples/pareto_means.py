"""A Pareto-guided plugin. Use it with `--plugins examples/pareto_means.py --algorithm ParetoMeans`."""

import torch

from domainbed.algorithms import ParetoGuided
from domainbed.hparams import HParam, log_uniform


class ParetoMeans(ParetoGuided):
    """Pareto guidance between classification and bringing the domains' mean features together."""

    HPARAMS = {"means_weight": HParam(1.0, log_uniform(-1, 1), at_least=0)}
    MIN_SOURCE_DOMAINS = 2

    def loss_terms(self, features, labels):
        means = torch.stack([z.mean(dim=0) for z in features])
        return {"means": self.hparams["means_weight"] * means.var(dim=0).mean()}
