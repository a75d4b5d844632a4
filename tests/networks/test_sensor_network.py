import pytest
import torch
from torch import nn
from torch.nn import functional as F

from domainbed.networks import SensorCNN
from domainbed.networks.time_convolution import TimeConvolution


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
@pytest.mark.parametrize(
    "examples, channels, length, kernel", [(4, 5, 30, 9), (1, 3, 7, 6), (3, 1, 4, 1), (2, 2, 3, 3)]
)
def test_the_weight_gradient_is_torchs(examples, channels, length, kernel, layout):
    torch.manual_seed(0)
    layer = TimeConvolution(channels, 4, kernel).double()
    x = torch.randn(examples + 1, channels, 1, length).double().contiguous(memory_format=layout)[1:]
    for create_graph in (False, True):
        found, expected = (
            torch.autograd.grad(output.sin().sum(), layer.weight, create_graph=create_graph)[0]
            for output in (layer(x), F.conv2d(x, layer.weight))
        )
        assert torch.allclose(found, expected)
    assert torch.allclose(
        *(torch.autograd.grad(first.square().sum(), layer.weight)[0] for first in (found, expected))
    )


@pytest.mark.parametrize(
    "shape, kernel, features", [((45, 1, 125), 9, 800), ((27, 200), 9, 1408), ((6, 1, 200), 6, 1472)]
)
def test_it_is_the_papers_network(shape, kernel, features):
    torch.manual_seed(0)
    network, x = SensorCNN(shape, {"sensor_kernel": kernel}), torch.randn(3, *shape)
    layers = []
    for block in (network.block1, network.block2):
        convolution = nn.Conv2d(block.conv.in_channels, block.conv.out_channels, (1, kernel), bias=False)
        convolution.weight = block.conv.weight
        layers += [convolution, block.norm, nn.ReLU(), nn.MaxPool2d((1, 2))]
    for training in (True, False):
        network.train(training)
        with torch.set_grad_enabled(training):
            expected = nn.Sequential(*layers)(x.view(3, shape[0], 1, -1))[:, :, 0].mT.flatten(1)
            assert expected.shape[1] == network.n_outputs == features
            assert torch.allclose(network(x), expected, atol=1e-5)
