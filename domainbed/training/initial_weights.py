"""A new algorithm as it is before step 0: built, standardised, and given the weights that it starts from."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from domainbed.algorithms import ERM
from domainbed.errors import DomainBedError, note
from domainbed.hparams import HParams
from domainbed.networks.base import Standardize
from domainbed.runs.config import TrainConfig
from domainbed.system.randomness import seed_streams, separate_streams
from domainbed.system.seeds import seed_hash
from domainbed.training.data import Data
from domainbed.training.first_head import start_head
from domainbed.training.init_from import load_initial_weights
from domainbed.training.splits import Split

_CHUNK = 64
_LEAST_FEATURE_DEVIATION = 0.1  # of the median feature's


def build_algorithm(
    algorithm_class: Any,
    config: TrainConfig,
    hparams: HParams,
    data: Data,
    training: Sequence[Split],
    rehearsing: bool = False,
) -> Any:
    """The algorithm as it is before step 0."""
    # Seeded anew, so that no weight depends on how many draws the target's data took.
    seed_streams(config.seed, training[0].device)
    build = functools.partial(algorithm_class, data.input_shape, data.num_classes, len(training), hparams)
    algorithm = (
        with_shared_weights(build, config.trial_seed, data, hparams) if config.shared_init else build()
    )
    if hparams.get("standardize", True):
        fit_standardization(algorithm, training, data)
    start_head(algorithm, training, data, hparams, may_fit=not (rehearsing or config.init_from))
    load_initial_weights(algorithm, config, data, hparams)
    return algorithm


def with_shared_weights(
    build: Callable[[], nn.Module], trial_seed: int, data: Data, hparams: HParams
) -> nn.Module:
    """What `build` returns, holding the weights that ERM starts with in this trial.

    A common seed alone would not do: an algorithm may build a discriminator before its featurizer.
    """
    seed = seed_hash(trial_seed, "shared_init")
    with separate_streams(seed):
        algorithm = build()
    try:
        with separate_streams(seed):
            erm = ERM(data.input_shape, data.num_classes, 1, dict(hparams))
    except DomainBedError:  # no featurizer takes these inputs, so the algorithm has a network of its own
        unshared = ["featurizer", "classifier"]
    else:
        unshared = [name for name in ("featurizer", "classifier") if not _share(name, erm, algorithm)]
    if unshared:
        name = type(algorithm).__name__
        note(
            f"--shared_init: the {' and the '.join(unshared)} of {name} cannot start as ERM's, being built "
            f"otherwise. What differs is the same in all of this trial's runs of {name}."
        )
    return algorithm


def _share(name: str, erm: ERM, algorithm: nn.Module) -> bool:
    """Copy that part of ERM into its counterpart, as far as shapes agree. True if they all do."""
    source = erm.get_submodule(name)
    counterpart = _counterpart(name, source, algorithm)
    if counterpart is None:
        return False
    weights, own = source.state_dict(), _shapes(counterpart)
    fitting = {key: value for key, value in weights.items() if own.get(key) == value.shape}
    # A teacher or a moving average that began as a copy stays one.
    for twin in [module for module in algorithm.modules() if _are_equal(module, counterpart)]:
        twin.load_state_dict(fitting, strict=False)
    return len(fitting) == len(own) == len(weights)


def _counterpart(name: str, source: nn.Module, algorithm: nn.Module) -> nn.Module | None:
    """The attribute of that name; else the first module of the same class, and for a head of the same shapes."""
    if isinstance(named := getattr(algorithm, name, None), nn.Module):
        return named
    alike = (module for module in algorithm.modules() if type(module) is type(source))
    return next((each for each in alike if name == "featurizer" or _shapes(each) == _shapes(source)), None)


def _shapes(module: nn.Module) -> dict[str, torch.Size]:
    return {key: value.shape for key, value in module.state_dict().items()}


def _are_equal(first: nn.Module, second: nn.Module) -> bool:
    if type(first) is not type(second) or _shapes(first) != _shapes(second):
        return False
    return all(map(torch.equal, first.state_dict().values(), second.state_dict().values()))


def fit_standardization(algorithm: nn.Module, training: Sequence[Split], data: Data) -> None:
    layers = [module for module in algorithm.modules() if isinstance(module, Standardize)]
    if layers:
        mean, std = channel_statistics(training)
        if unusable := (~(mean.isfinite() & std.isfinite())).nonzero().flatten().tolist():
            raise DomainBedError(_blame(unusable[0], training, data))
        if (data.attribute("preprocessing") or {}).get("kind") == "features":
            # A feature that hardly fires on a few images would outweigh all the others when it does.
            std = std.clamp(min=_LEAST_FEATURE_DEVIATION * std.median())
        if (gaps := training[0].gaps) and gaps.present is not None:
            std = std / gaps.present.sqrt()  # that of the values that are there
        for layer in layers:
            layer.set_statistics(mean, std)


def channel_statistics(splits: Sequence[Split]) -> tuple[Tensor, Tensor]:
    """Each channel's mean and standard deviation; the deviation of a constant channel is given as 1."""
    # Sums of values near zero keep their precision in float32, whatever the sensor's offset.
    origin = _by_channel(splits[0].inputs(torch.tensor([0])))[0]
    moments, count = [], 0
    for split in splits:
        for rows in torch.arange(len(split)).split(_CHUNK):
            values = _by_channel(split.inputs(rows)) - origin
            moments.append(torch.stack([values.sum(dim=0), values.square_().sum(dim=0)]))
            count += len(values)
    mean, mean_square = torch.stack(moments).cpu().double().sum(dim=0) / count
    std = (mean_square - mean**2).clamp(min=0).sqrt()
    return (mean + origin.cpu()).float(), torch.where(std == 0, 1, std).float()


def _blame(channel: int, splits: Sequence[Split], data: Data) -> str:
    """Names the value of that channel that is furthest from zero, or is no number."""
    extremes = []
    for split in splits:
        for rows in torch.arange(len(split)).split(_CHUNK):
            values = split.inputs(rows)[:, channel].reshape(len(rows), -1).cpu()
            sizes = values.abs().nan_to_num(torch.inf, torch.inf)
            row, column = divmod(int(sizes.argmax()), values.shape[1])
            example = int(split.indices[rows[row]])
            extremes.append((float(sizes[row, column]), split.env, example, float(values[row, column])))
    _, env, example, value = max(extremes)
    names = data.attribute("channel_names") or ()
    return (
        f"channel {names[channel] if channel < len(names) else channel} of {data.name} has no finite mean "
        f"and deviation: example {example} of domain {data.environment_names[env]} holds {value:g}. "
        "If that stands for a missing value, prepare the data again without it."
    )


def _by_channel(x: Tensor) -> Tensor:
    return x.movedim(1, -1).reshape(-1, x.shape[1]).float()
