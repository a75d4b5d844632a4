import pytest
import torch
from torch import nn

from domainbed.networks import SensorCNN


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
