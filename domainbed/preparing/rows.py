"""Parsed rows and finished examples, as parallel arrays."""

from dataclasses import dataclass
from typing import Self

import numpy as np


@dataclass
class _Parallel:
    domain: np.ndarray  # codes of a `Vocabulary`, as are the next two
    label: np.ndarray
    recording: np.ndarray
    row: np.ndarray  # the number of the (first) row in its file
    stamp: np.ndarray  # its time as the file has it, or None

    def __len__(self) -> int:
        return len(self.row)

    def __getitem__(self, which: slice | np.ndarray) -> Self:
        return type(self)(**{name: array[which] for name, array in vars(self).items()})

    @classmethod
    def joined(cls, parts: list[Self]) -> Self:
        return cls(**{name: np.concatenate([vars(part)[name] for part in parts]) for name in vars(parts[0])})


@dataclass
class Rows(_Parallel):
    values: np.ndarray  # (row, channel) float32, with NaN where missing
    time: np.ndarray
    usable: np.ndarray  # False for a row that lacks a label, a domain or a time
    breaks: np.ndarray  # True where a row does not carry on from the one before


@dataclass
class Examples(_Parallel):
    inputs: np.ndarray  # windows as (example, time, channel); images as paths
    last_row: np.ndarray
    stretch: np.ndarray  # the first row of the unbroken stretch that it was cut from

    @classmethod
    def whole(cls, inputs: np.ndarray, row: np.ndarray, codes: dict[str, np.ndarray]) -> "Examples":
        """Examples that were not cut from anything."""
        return cls(**codes, inputs=inputs, row=row, last_row=row, stretch=row, stamp=np.full(len(row), None))
