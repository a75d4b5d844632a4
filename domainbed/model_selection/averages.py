"""Means that equal NumPy's to the last bit, so that ties and roundings fall as in DomainBed."""

import functools
import math
import operator
from collections.abc import Sequence

# NumPy adds fewer values than this from left to right. Importing it would double a small sweep's time.
_PAIRWISE_FROM = 8


def mean(values: Sequence[float]) -> float:
    if len(values) < _PAIRWISE_FROM:
        return functools.reduce(operator.add, values, 0.0) / len(values)
    import numpy as np

    return float(np.mean(values))


def standard_error(values: Sequence[float]) -> float:
    """DomainBed's ±: the standard deviation without Bessel's correction, over √n."""
    scaled = [value / math.sqrt(len(values)) for value in values]
    centre = mean(scaled)
    return math.sqrt(mean([(value - centre) * (value - centre) for value in scaled]))
