import numpy as np
import pytest
import torch
from scipy import signal

from domainbed.networks import LogSpectrum, SpectrogramCNN


def test_the_log_spectrum_is_welchs():
    x = torch.randn(3, 2, 1, 1024, generator=torch.Generator().manual_seed(0))
    _, density = signal.welch(
        (x - x.mean(3, keepdim=True))[:, :, 0].numpy(),
        window=signal.windows.cosine(256) ** 2,
        detrend=False,
        return_onesided=False,
    )
    features = LogSpectrum(x.shape[1:], {}).eval()(x).detach()
    np.testing.assert_allclose(features, np.log(density[..., :129]).reshape(3, -1), atol=1e-3)


def test_the_spectrogram_sees_the_level_in_one_feature_alone():
    network, x = SpectrogramCNN((1, 1, 800), {}).eval(), torch.randn(3, 1, 1, 800)
    change = (network(10 * x) - network(x)).detach()
    np.testing.assert_allclose(change, [[0] * 128 + [np.log(100) / 4]] * 3, atol=1e-4)


@pytest.mark.parametrize("cls", [LogSpectrum, SpectrogramCNN])
@pytest.mark.parametrize("length", [2, 5, 33, 1000])
def test_only_training_changes_the_colour_and_silence_is_finite(cls, length):
    x = torch.randn(4, 2, 1, length) * torch.tensor([0, 1, 1, 1.0]).view(4, 1, 1, 1)
    network, plain = (cls(x.shape[1:], {"data_augmentation": each}) for each in (True, False))
    assert network(x).isfinite().all() and not torch.equal(network(x), network(x))
    assert torch.equal(plain(x), plain(x)) and torch.equal(network.eval()(x), network(x))
