"""Declaring hyperparameters, with a default, a draw for random search and limits; and reading a user's values."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any

from domainbed.errors import DomainBedError
from domainbed.system.documents import parse_json
from domainbed.system.seeds import seed_hash

if TYPE_CHECKING:
    from numpy.random import RandomState

HParams = dict[str, Any]


@dataclass(frozen=True)
class _Draw:
    sample: Callable[[RandomState], Any]
    text: str

    def __call__(self, random: RandomState) -> Any:
        return self.sample(random)

    def __str__(self) -> str:
        return self.text


def uniform(low: float, high: float) -> _Draw:
    return _Draw(lambda random: random.uniform(low, high), f"U({low}, {high})")


def log_uniform(low: float, high: float, base: float = 10) -> _Draw:
    """`base` to a power drawn uniformly between `low` and `high`."""
    return _Draw(lambda random: base ** random.uniform(low, high), f"{base}^U({low}, {high})")


def choice(*values: Any) -> _Draw:
    return _Draw(lambda random: values[random.choice(len(values))], f"one of {json.dumps(values)}")


def whole(draw: Callable[[RandomState], float]) -> _Draw:
    """The draw with its fraction cut off."""
    return _Draw(lambda random: int(draw(random)), f"int({draw})")


@dataclass(frozen=True)
class HParam:
    """A hyperparameter. Without `draw` it keeps its default in a random search.

    Values that a user gives must have the default's type, lie within `at_least`, `above`, `at_most` and
    `below`, and be among `options`, as far as those are set.
    """

    default: Any
    draw: Callable[[RandomState], Any] | None = None
    _: KW_ONLY
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None
    options: tuple[Any, ...] | None = None

    def value(self, name: str, seed: int | None) -> Any:
        """The default if `seed` is None, else a draw that no other hyperparameter influences."""
        if seed is None or self.draw is None:
            return self.default
        import numpy as np

        drawn = self.draw(np.random.RandomState(seed_hash(seed, name)))
        return drawn.item() if isinstance(drawn, np.generic) else drawn

    def checked(self, name: str, value: Any) -> Any:
        """`value` as this hyperparameter's type, or an error that says what it must be."""
        wanted = self._unmet_requirement(name, value)
        if wanted:
            raise wrong_value(name, wanted, value)
        return int(value) if self.is_whole(name) else value

    def is_whole(self, name: str) -> bool:
        return type(self.default) is int and type(self.value(name, seed=0)) is int

    def _unmet_requirement(self, name: str, value: Any) -> str | None:
        if self.options is not None:
            allowed = value in self.options and isinstance(value, bool) == isinstance(self.default, bool)
            return None if allowed else f"one of {json.dumps(self.options)}"
        if isinstance(self.default, bool):
            # DomainBed commands switch options with 0 and 1 too.
            return None if value in (True, False) else "true or false, without quotes"
        if isinstance(self.default, str):
            return None if isinstance(value, str) else "a string"
        if not isinstance(self.default, int | float):
            return None
        if isinstance(value, list):
            return "one number (a grid of them goes in --search)"
        if isinstance(value, bool) or not isinstance(value, int | float) or not -math.inf < value < math.inf:
            return "a finite number, without quotes"
        if abs(value) > LARGEST_NUMBER:
            return f"between -{LARGEST_NUMBER} and {LARGEST_NUMBER}"
        if self.is_whole(name) and value != int(value):
            return "a whole number"
        if self.at_least is not None and value < self.at_least:
            return f"at least {self.at_least}"
        if self.above is not None and value <= self.above:
            return f"above {self.above}"
        if self.at_most is not None and value > self.at_most:
            return f"at most {self.at_most}"
        if self.below is not None and value >= self.below:
            return f"below {self.below}"
        return None


@dataclass(frozen=True)
class DatasetTraits:
    """What an `HPARAMS` entry that is a function is given. It returns an `HParam`, or None to declare none."""

    name: str
    family: str
    hparams: Mapping[str, HParam]  # the common ones, the family's, the network's and the dataset's own


def declared_on(cls: type, dataset: DatasetTraits) -> dict[str, HParam]:
    """The `HPARAMS` of a class and of its parents, the subclass winning. A plain value is a constant."""
    merged = {}
    for ancestor in reversed(cls.__mro__):
        for name, entry in vars(ancestor).get("HPARAMS", {}).items():
            if callable(entry) and (entry := entry(dataset)) is None:
                continue
            merged[name] = entry if isinstance(entry, HParam) else HParam(entry)
    return merged


# Upper limits, far above real use, turn a slip of the keyboard into an error before memory runs out.
LARGEST_NUMBER = 1e38  # float32 ends soon after

# By name, so that they hold whichever class declares the hyperparameter, and in saved models too.
SIZE_LIMITS = {
    "batch_size": 1_000_000,
    **dict.fromkeys(("optd_size", "ads_pool"), 10_000_000),
    **dict.fromkeys(("pareto_batches", "ads_rounds", "d_steps_per_g_step", "d_steps_per_g"), 10_000),
    **dict.fromkeys(("mlp_width", "gile_width"), 16_384),
    **dict.fromkeys(("mlp_depth", "urm_discriminator_hidden_layers"), 1000),
    **dict.fromkeys(("image_size", "lstm_width", "lstm_steps", "transformer_tokens"), 4096),
    **dict.fromkeys(("transformer_width", "transformer_heads"), 1024),
    **dict.fromkeys(("transformer_depth", "resnet1d_blocks"), 32),
    "resnet1d_width": 512,
}


def check_size(name: str, value: Any) -> None:
    if name in SIZE_LIMITS and isinstance(value, int | float) and value > SIZE_LIMITS[name]:
        raise wrong_value(name, f"at most {SIZE_LIMITS[name]:,}", value)


def wrong_value(name: str, wanted: str, value: Any) -> DomainBedError:
    text = json.dumps(value, default=str)
    shown = text if len(text) <= 60 else f"{text[:40]}... ({len(text):,} characters)"
    return DomainBedError(f"hyperparameter {name} must be {wanted}, not {shown}.")


def parse_hparams(text: str | None) -> dict[str, Any]:
    """The overrides in a `--hparams` argument."""
    if not text:
        return {}
    example = """for example --hparams '{"lr": 0.001}'"""
    try:
        overrides = parse_json(text)
    except (TypeError, ValueError) as error:
        raise DomainBedError(f"--hparams is not valid JSON ({error}); {example}.") from None
    if not isinstance(overrides, dict):
        raise DomainBedError(f"--hparams must be a JSON object; {example}.")
    return overrides


def drop_fractions(text: str) -> list[float]:
    try:
        fractions = [float(part) for part in text.split(",") if part.strip()]
    except ValueError:
        fractions = [-1]
    if not all(0 < fraction < 1 for fraction in fractions):
        raise DomainBedError(
            f'hyperparameter lr_drop_at must be fractions of the run, as in "0.7,0.9", not "{text}".'
        )
    return fractions
