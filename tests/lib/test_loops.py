"""What people's own training loops import."""

import itertools
from collections import Counter

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from domainbed import DomainBedError
from domainbed.datasets.environment import ArrayEnvironment
from domainbed.lib import misc
from domainbed.lib.fast_data_loader import (
    FastDataLoader,
    InfiniteDataLoader,
    InfiniteDataLoaderWithoutReplacement,
)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def numbers(count):
    return TensorDataset(torch.arange(count), torch.zeros(count))


def batches(loader, count):
    return [x.tolist() for x, _ in itertools.islice(loader, count)]


def test_endless_batches_follow_the_weights():
    drawn = Counter(itertools.chain(*batches(InfiniteDataLoader(numbers(3), [0.0, 1, 3], 50, 0), 40)))
    assert drawn.total() == 2000 and drawn[0] == 0
    assert drawn[2] / 2000 == pytest.approx(0.75, abs=0.03)


def test_without_replacement_a_pass_repeats_nothing():
    drawn = batches(InfiniteDataLoaderWithoutReplacement(numbers(10), None, 3, 0), 6)
    assert [len(set(itertools.chain(*one_pass))) for one_pass in (drawn[:3], drawn[3:])] == [9, 9]
    assert drawn[:3] != drawn[3:]


@pytest.mark.parametrize("loader", [InfiniteDataLoader, InfiniteDataLoaderWithoutReplacement])
def test_a_dataset_smaller_than_the_batch_fills_it_and_an_empty_one_is_refused(loader):
    assert [len(batch) for batch in batches(loader(numbers(3), None, 8, 0), 4)] == [8] * 4
    with pytest.raises(DomainBedError, match="from 0 examples"):
        loader(numbers(0), None, 8, 0)


def test_workers_do_not_change_the_batches():
    def drawn(workers):
        torch.manual_seed(1)
        loader = InfiniteDataLoader(numbers(9), None, 4, workers)
        return batches(loader, 3) + batches(loader, 3)

    assert drawn(0) == drawn(1)


def test_the_evaluation_loader_gives_everything_once_per_pass():
    loader = FastDataLoader(numbers(10), 4, 0)
    assert len(loader) == 3
    for _ in range(2):
        assert sorted(itertools.chain(*batches(loader, 99))) == list(range(10))


@pytest.mark.parametrize("kind", [TensorDataset, ArrayEnvironment])
def test_balancing_weights(kind):
    weights = misc.make_weights_for_balanced_classes(kind(torch.zeros(4, 1), torch.tensor([7, 0, 7, 7])))
    assert weights.tolist() == pytest.approx([1 / 6, 1 / 2, 1 / 6, 1 / 6])


class Echo(nn.Module):
    def predict(self, x):
        assert not self.training and not torch.is_grad_enabled()
        return x


@pytest.mark.parametrize("logits", [[[0, 1], [1, 0], [0, 1]], [[2], [-2], [2]]])
def test_accuracy(logits):
    x, y, network = torch.tensor(logits), torch.tensor([1, 0, 0]), Echo()
    loader = [(x[:2], y[:2]), (x[2:], y[2:])]
    assert misc.accuracy(network, loader, None, "cpu") == pytest.approx(2 / 3)
    assert misc.accuracy(network, loader, torch.tensor([1.0, 2, 7]), "cpu") == pytest.approx(0.3)
    assert network.training


def test_arithmetic_on_state_dicts():
    old = misc.ParamDict(a=torch.tensor([2.0]), b=torch.tensor([4.0]))
    new = misc.ParamDict(b=torch.tensor([0.0]), a=torch.tensor([6.0]))

    def values(state):
        return [state["a"].item(), state["b"].item()]

    assert values(old + 0.25 * (new - old)) == [3, 3]
    assert values(sum([old, new]) / 2) == [4, 2]
    assert values(1 - old) == [-1, -3]
    assert misc.l2_between_dicts(old, {"a": torch.tensor([5.0]), "b": torch.tensor([3.0])}) == 5


def test_printed_rows(capsys):
    misc.print_row(["step", 0.5, "a long name"], colwidth=6)
    misc.print_row([1, 0.25], colwidth=13, latex=True)
    assert capsys.readouterr().out == "step    0.5000  a long \n1             & 0.2500000000  \\\\\n"
