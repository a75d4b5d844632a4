"""The built-in networks for sensors and tables, chosen by name."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

from domainbed import DomainBedError, algorithms, networks
from domainbed.deployment.onnx_export import write_onnx
from domainbed.hparams_registry import default_hparams, random_hparams
from domainbed.networks.featurizer import check_network

FOR_WINDOWS = ["PooledCNN", "ResNet1D", "ConvLSTM", "SensorTransformer"]
CASES = [*((name, (3, 1, 21)) for name in FOR_WINDOWS), ("LinearProbe", (5,))]


def build(name, shape, **hparams):
    torch.manual_seed(0)
    return networks.Featurizer(shape, {"network": name, "pooled_statistics": True, **hparams})


@pytest.mark.parametrize("name", [*FOR_WINDOWS, "LogSpectrum", "SpectrogramCNN"])
@pytest.mark.parametrize("shape", [(1, 1), (2, 1, 2), (3, 7), (45, 1, 125), (2, 5001)])
def test_short_and_long_windows_train_every_weight_in_the_default_layout(name, shape):
    network = build(name, shape)
    features = network(torch.randn(3, *shape))
    assert features.shape == (3, network.n_outputs)
    gradients = torch.autograd.grad(features.square().sum(), list(network.parameters()))
    assert all(tensor.isfinite().all() and tensor.is_contiguous() for tensor in (features, *gradients))
    assert sum(map(torch.numel, gradients)) < 300_000


@pytest.mark.parametrize(("name", "shape"), CASES)
def test_forward_and_second_derivatives_equal_finite_differences(name, shape):
    network, h = build(name, shape).double().eval(), 1e-7
    x, direction = torch.randn(2, 4, *shape, dtype=torch.float64)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(network(forward_ad.make_dual(x, direction))).tangent
    torch.testing.assert_close(
        tangent, (network(x + h * direction) - network(x - h * direction)) / (2 * h), atol=1e-6, rtol=1e-4
    )

    def gradient_norm(inputs):
        loss = network(inputs).sin().sum()
        return sum(
            each.square().sum()
            for each in torch.autograd.grad(loss, [*network.parameters()], create_graph=True)
        )

    network.train()
    (slope,) = torch.autograd.grad(gradient_norm(x.requires_grad_()), x)
    difference = (gradient_norm(x + h * direction) - gradient_norm(x - h * direction)) / (2 * h)
    assert (slope * direction).sum().item() == pytest.approx(difference.item(), rel=1e-4)


@pytest.mark.parametrize(
    ("name", "shape"), [*CASES, ("LogSpectrum", (2, 1, 100)), ("SpectrogramCNN", (2, 1, 1000))]
)
def test_onnxruntime_agrees(name, shape, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    small = {"lstm_steps": 3, "transformer_depth": 1, "transformer_tokens": 4, "pooled_statistics": True}
    algorithm = algorithms.ERM(shape, 3, 2, {"lr": 0.1, "network": name, **small})
    description = {"input_shape": shape, "algorithm": "ERM", "preprocessing": {"kind": "arrays"}}
    model = SimpleNamespace(algorithm=algorithm, description=description, gaps=None, decision=None)
    write_onnx(tmp_path / "m.onnx", model)
    x = torch.randn(5, *shape)
    (logits,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(["logits"], {"inputs": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(logits), algorithm.predict(x), atol=1e-4, rtol=0)


def test_the_lstm_equals_torchs():
    ours, theirs = build("ConvLSTM", (3, 20), lstm_width=5).lstm, nn.LSTM(64, 5, batch_first=True)
    theirs.weight_ih_l0.data, theirs.bias_ih_l0.data = ours.from_input.weight, ours.from_input.bias
    theirs.weight_hh_l0.data, theirs.bias_hh_l0.data = ours.from_state.weight, torch.zeros(20)
    x = torch.randn(2, 6, 64)
    torch.testing.assert_close(ours(x), theirs(x)[0][:, -1])


def test_the_attention_equals_torchs():
    ours = build("SensorTransformer", (3, 20)).blocks[0].attend[1]
    theirs = nn.MultiheadAttention(64, 4, batch_first=True)
    theirs.in_proj_weight, theirs.in_proj_bias, theirs.out_proj = (
        ours.qkv.weight,
        ours.qkv.bias,
        ours.projection,
    )
    x = torch.randn(2, 6, 64)
    torch.testing.assert_close(ours(x), theirs(x, x, x)[0])


def test_the_statistics_branch_reads_the_mean_and_two_log_sizes():
    network, seen = build("PooledCNN", (1, 4)).eval(), []
    network.statistics[0].register_forward_pre_hook(lambda module, inputs: seen.extend(inputs[0]))
    assert network(torch.tensor([[[0.0, 4.0, 4.0, 12.0]]])).shape == (1, 192)
    assert [seen[0][0], *seen[0][1:].exp()] == pytest.approx([5, 3.5, 4], abs=1e-3)
    assert networks.Featurizer((1, 4), {"network": "PooledCNN"}).n_outputs == 128


def test_the_linear_probe_is_linear():
    algorithm = algorithms.ERM((4,), 3, 2, {"lr": 0.1, "network": "LinearProbe"})
    algorithm.update([(torch.randn(8, 4), torch.randint(3, (8,)))])
    a, b = torch.randn(2, 5, 4)
    torch.testing.assert_close(
        algorithm.predict((a + b) / 2), (algorithm.predict(a) + algorithm.predict(b)) / 2
    )


@pytest.mark.parametrize(
    ("name", "shape"),
    [("MLP", (5,)), ("SensorCNN", (3, 20)), ("MNIST_CNN", (1, 28, 28)), ("Wide_ResNet", (1, 32, 32))],
)
def test_naming_the_default_network_changes_nothing(name, shape):
    torch.testing.assert_close(build(name, shape).state_dict(), build("", shape).state_dict(), rtol=0, atol=0)


def test_a_network_adds_its_hyperparameters_and_leaves_the_other_draws():
    plain, named = (random_hparams("ERM", "USCHAD", 3, name) for name in (None, "ResNet1D"))
    assert named.keys() - plain.keys() == {"network", "resnet1d_width", "resnet1d_blocks"}
    assert plain.items() <= named.items()
    assert default_hparams("DANN", "DSADS", "SensorTransformer")["lr"] == 1e-3


@pytest.mark.parametrize(
    ("name", "shape", "hparams", "message"),
    [
        ("PooledCnn1", (3, 20), {}, "Did you mean PooledCNN"),
        (
            "PooledCNN",
            (5,),
            {},
            r"takes windows .* shape \(5,\)\. For those there are MLP, LinearProbe, ResidualMLP\.",
        ),
        ("ResNet", (3, 1, 20), {}, "takes images"),
        ("SensorTransformer", (3, 20), {"transformer_heads": 5}, "multiple of transformer_heads"),
        ("MLP", (3,), {"mlp_width": 16_000, "mlp_depth": 100}, "1,000,000,000 weights"),
    ],
)
def test_a_network_that_cannot_be_built_is_refused(name, shape, hparams, message):
    with pytest.raises(DomainBedError, match=message):
        build(name, shape, **hparams)


@pytest.mark.parametrize(("name", "message"), [("ConvLSTM", "PACS has images"), ("Resnet5", "mean ResNet")])
def test_a_wrong_network_is_refused_before_images_are_read(name, message):
    from domainbed.datasets import PACS

    with pytest.raises(DomainBedError, match=message):
        check_network({"network": name}, algorithms.ERM, PACS)
