"""Each adaptation against an answer worked out another way."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from domainbed.adaptations import (
    NO_LABEL,
    SHOT,
    T3A,
    TENT,
    AdaptableModel,
    BatchNorm,
    CannotAdaptError,
    MovedMeans,
)
from domainbed.adaptations.sources import Sources

CLASSES, CHANNELS = 5, 6
CENTRES = 3 * torch.eye(CLASSES, CHANNELS)


class Nearest(nn.Module):
    """Answers the class whose centre is nearest to a window's mean."""

    def predict(self, x):
        return -torch.cdist(x.mean(2), CENTRES).square() / 2


class Layers(nn.Sequential):
    def predict(self, x):
        return self(x)


def windows(y, offsets, seed):
    """A subject has its own offset for each class."""
    noise = torch.randn(len(y), CHANNELS, 4, generator=torch.Generator().manual_seed(seed))
    return (CENTRES + offsets)[y, :, None] + 0.6 * noise


def offsets(seed):
    return 0.5 * torch.randn(CLASSES, CHANNELS, generator=torch.Generator().manual_seed(seed))


@pytest.fixture(scope="module")
def sources():
    y = torch.arange(100) % CLASSES
    x = [windows(y, offsets(subject), subject) for subject in range(8)]
    subjects = torch.arange(8).repeat_interleave(100)
    return Sources.measured(Nearest(), lambda: x, y.repeat(8), subjects, torch.full((CLASSES,), 160))


def recalls(model, own, seed=99):
    y = torch.arange(1000) % CLASSES
    hits = (model.predict(windows(y, own, seed)).argmax(1) == y).float()
    return hits.view(-1, CLASSES).mean(0)


def moved(sources, x, y):
    model = AdaptableModel(Nearest(), sources)
    MovedMeans().adapt(model, x, y)
    return model


def odd_subject():
    """Who does class 0 almost as others do class 1, and class 1 in an extreme way."""
    own = torch.zeros(CLASSES, CHANNELS)
    own[0], own[1] = 0.47 * (CENTRES[1] - CENTRES[0]), 0.3 * (CENTRES[1] - CENTRES[0])
    return own


def test_unlabelled_examples_of_all_classes_mend_a_confused_one(sources):
    own, y = odd_subject(), torch.arange(200) % CLASSES
    assert recalls(Nearest(), own)[0] < 0.75
    assert recalls(moved(sources, windows(y, own, 50), torch.full_like(y, NO_LABEL)), own).min() > 0.95


def test_labels_overrule_a_model_that_is_wrong(sources):
    own, y = odd_subject(), torch.arange(15) % CLASSES
    own[0] = 1.25 * own[0] + 2 * torch.eye(CHANNELS)[-1]
    assert recalls(Nearest(), own)[0] < 0.2
    assert recalls(moved(sources, windows(y, own, 50), y), own).min() > 0.9


@pytest.mark.parametrize("counts", [[100], [80, 15, 5], [0, 0, 50, 50]])
@pytest.mark.parametrize("labelled", [False, True])
def test_a_few_classes_cost_none_of_the_classes(sources, counts, labelled):
    own, y = offsets(20), torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    model = moved(sources, windows(y, own, 50), y if labelled else torch.full_like(y, NO_LABEL))
    assert (recalls(model, own) >= recalls(Nearest(), own) - 0.01).all()


def test_the_moved_means_are_the_posterior_of_the_gaussian_model(sources):
    y = torch.tensor([0, 0, 0, 2])
    x = windows(y, offsets(20), 50)
    model = moved(sources, x, y)
    points, design = model.locate(x)[1].double().numpy(), np.eye(CLASSES)[y]
    for axis in (0, -1):
        prior = float(sources.spread[axis]) * (np.eye(CLASSES) + 0.5)
        start = sources.means[:, axis].numpy()
        gain = prior @ design.T @ np.linalg.inv(design @ prior @ design.T + np.eye(len(y)) / 2)
        expected = start + gain @ (points[:, axis] - design @ start)
        assert model.correction.means[:, axis].numpy() == pytest.approx(expected, abs=1e-3)


def test_the_statistics_give_away_no_example_even_of_a_class_of_one():
    x = torch.randn(41, 3, generator=torch.Generator().manual_seed(0))
    y = torch.cat([torch.arange(40) % 2, torch.tensor([2])])
    found = Sources.measured(Layers(), lambda: [x], y, torch.arange(41) % 4, y.bincount())
    points = found(Layers(), x)[1]
    assert found.means[0] == pytest.approx(points[y == 0].mean(0), abs=1e-4)
    assert torch.cdist(found.means[2:], points[40:]).item() > 0.1


@pytest.fixture
def network():
    torch.manual_seed(0)
    return Layers(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3)).eval()


def adapt(adaptation, network, y=None):
    x = 2 + torch.randn(40, 4, generator=torch.Generator().manual_seed(1))
    model = AdaptableModel(copy.deepcopy(network))
    adaptation.adapt(model, x, torch.full((40,), NO_LABEL) if y is None else y)
    return model.algorithm, x


def changed(before, after):
    return {name for name, value in after.named_parameters() if not value.equal(before.get_parameter(name))}


def test_batch_norm_takes_the_new_mean_and_variance(network):
    after, x = adapt(BatchNorm(), network)
    torch.testing.assert_close(
        (after[1].running_var, after[1].running_mean), torch.var_mean(network[0](x), 0)
    )
    assert not changed(network, after)


def test_tents_first_step_goes_against_the_entropys_gradient_in_the_normalisation_alone(network):
    after, x = adapt(TENT(), network)
    torch.distributions.Categorical(logits=network.train()(x)).entropy().mean().backward()
    assert changed(network, after) == {"1.weight", "1.bias"}
    torch.testing.assert_close(after[1].bias, network[1].bias - 1e-3 * network[1].bias.grad.sign())


@torch.no_grad()
def test_t3a_averages_the_surest_supports(network):
    after, x = adapt(T3A({"t3a_supports": 2}), network)
    supports = [[] for _ in range(3)]
    for place, row in enumerate([*network[3].weight, *network[:3](x)]):
        logits = network[3](row)
        entropy = float(torch.distributions.Categorical(logits=logits).entropy())
        supports[place if place < 3 else logits.argmax()].append((entropy, row / row.norm()))
    sums = [sum(row for _, row in sorted(own, key=lambda each: each[0])[:2]) for own in supports]
    torch.testing.assert_close(after[3].weight, torch.stack([each / each.norm() for each in sums]))
    assert not after[3].bias.any()


def test_shot_keeps_the_head_and_raises_the_information(network):
    def information(layers):
        p = layers.train()(x).softmax(1).detach()
        return torch.special.entr(p.mean(0)).sum() - torch.special.entr(p).sum(1).mean()

    after, x = adapt(SHOT({"shot_lr": 0.3, "shot_epochs": 100}), network)
    assert {"0.weight"} <= changed(network, after) <= {"0.weight", "0.bias", "1.weight", "1.bias"}
    assert information(after) > information(network) + 0.2


@pytest.mark.parametrize("adaptation", [BatchNorm, TENT, T3A, SHOT])
def test_a_model_without_the_parts_is_refused(adaptation):
    with pytest.raises(CannotAdaptError, match=adaptation.__name__):
        adapt(adaptation(), Layers(nn.Linear(4, 3), nn.Tanh()))
