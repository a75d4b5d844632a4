"""Validates on the examples that are farthest from the rest, by MMD (Napoli and White, 2025). Give it as --plugins.

This is kernel k-means with two clusters, in which each class of each source keeps its share. The kernel is Gaussian,
on windows' summary statistics. A test environment keeps its random split.
"""

import numpy as np
import torch
from sklearn.kernel_approximation import Nystroem
from sklearn.preprocessing import scale

from domainbed.algorithms._utils.summaries import summary_statistics
from domainbed.training import splits

MOST_ROUNDS = 50
random_split = splits.split_indices
found = {}  # by source; a process trains one run


def farthest(points, cells, fraction, seed):
    """A mask of `fraction` of each cell, whose mean point is far from that of the others."""
    members = [np.flatnonzero(cells == cell) for cell in np.unique(cells)]
    scores, held = np.random.default_rng(seed).random(len(points)), None
    for _ in range(MOST_ROUNDS):
        was, held = held, np.zeros(len(points), bool)
        for rows in members:
            held[rows[np.argsort(-scores[rows])[: round(fraction * len(rows))]]] = True
        if np.array_equal(held, was):
            break
        scores = points @ (points[held].mean(0) - points[~held].mean(0))
    return held


def split_indices(data, env, config):
    if env in config.test_envs:
        return random_split(data, env, config)
    if not found:
        sources = {at: data.dataset[at] for at in range(len(data.environments)) if at not in config.test_envs}
        rows = np.vstack([summary_statistics(each.inputs.mT, torch.empty(0)) for each in sources.values()])
        points = Nystroem(n_components=256, random_state=config.trial_seed).fit_transform(
            scale(rows.astype(float))
        )
        domains = np.repeat(list(sources), [len(each) for each in sources.values()])
        labels = np.concatenate([each.labels.numpy() for each in sources.values()])
        held = farthest(
            points, domains * data.num_classes + labels, config.holdout_fraction, config.trial_seed
        )
        found.update({at: held[domains == at] for at in sources})
    return {"in": np.flatnonzero(~found[env]), "out": np.flatnonzero(found[env])}


splits.split_indices = split_indices
