"""What would make every later figure wrong: leaks in the finished examples, and codes among their values."""

import hashlib
import re
import shlex
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from domainbed.datasets.store import Store
from domainbed.errors import DomainBedError, note
from domainbed.preparing.names import category_of

_ROWS_OF_A_CLASS = 500  # in each domain, by which its channels are judged
_NEARLY_ALL = 0.98
_RIPPLE = 0.05  # of a step, that resampling leaves beside it
_ENOUGH_REPEATS = 20  # in a smaller table a true feature may be constant within each class by chance
_MANY_CLASSES = 20
_SPARSE = 1.2  # a numbering may skip a few
_RUN = 8  # rows, by which a window is recognised
_VALUES_AT_ONCE = 1 << 20
_SHARE_THAT_MATTERS = 0.01  # of a subject's examples
_GRAINS = 64  # in a column's standard deviation
_CHANCE = 1e-3  # of stopping honest data

_NINES = [float("9" * whole + tail) for whole in range(2, 9) for tail in ("", ".9", ".99", ".999")]
_REPEATED = [float(digit * count) for digit in "78" for count in range(3, 8)]
_INTEGER_LIMITS = (32767, 32768, 65535)
_CODES = np.unique(np.array([*_NINES, *_REPEATED, 999.25, *_INTEGER_LIMITS], np.float32))
_HUGE = 1e9  # from here on, any value may be a code
_OVERFLOWS = 1e19  # its square is past float32, so that no statistic of the channel is finite
_TIMES_FOR_A_CODE, _TIMES_FOR_ANY = 5, 100
_BANDS = 64  # of size, each 16 times the last, which is the range of float32
_FEWEST_ORDINARY = 8
_A_FEW = 10
_RARE = 0.01
Locate = Callable[[int, int], str]  # names the place of a value, from its row and channel


def check_store(store: Store, accept: Collection[str] = (), flag: str = "--accept {}") -> None:
    """Stop at a label that is no class, a channel that recodes it, or examples that two subjects share.

    `accept` names the checks to pass, and `flag` spells that for the user.
    """
    checks = {"classes": _continuous_label, "leaks": _recoded_label, "repeats": _copied_examples}
    for name, check in checks.items():
        if name not in accept and (problem := check(store)):
            raise DomainBedError(f"{problem} If the data is as it should be, pass {flag.format(name)}.")


def regression(names: Sequence[str], counts: np.ndarray | None = None) -> str | None:
    """The problem, if these classes are a measurement: numbers that seldom recur, or many that are no numbering."""
    if not all(re.fullmatch(r"[-+]?\d*[.,]?\d+([eE][-+]?\d+)?", name) for name in names):
        return None
    numbers = [float(name.replace(",", ".")) for name in names]
    has_fractions = any(number % 1 for number in numbers)
    # Numbered classes count up from 0 or 1, and ages or prices do not. Without `counts`, more may yet come.
    is_no_numbering = counts is not None and (
        min(numbers) not in (0, 1) or max(numbers) > _SPARSE * len(numbers)
    )
    seldom_recur = counts is not None and 3 * (counts == 1).sum() >= len(names) >= _MANY_CLASSES / 2
    if seldom_recur or ((has_fractions or is_no_numbering) and len(names) > _MANY_CLASSES):
        return (
            f"the label has {len(names):,} different numbers, such as {names[0]} and {names[1]}, and regression "
            "is not supported: name a column of classes, or sort the numbers into a few ranges."
        )
    return None


def _continuous_label(store: Store) -> str | None:
    labels = np.concatenate([store.labels(env) for env in range(len(store.sizes))])
    return regression(store.class_names, np.bincount(labels))


def _recoded_label(store: Store) -> str | None:
    if store.kind not in ("windows", "table"):
        return None
    rows, labels, domains = _sample_of_rows(store)
    columns, categories = columns_of(store), store.preprocessing.get("categories") or ()
    copies = [columns[place] for place in _copies_of(labels, rows)]
    if not (filled := filled_cells(store, rows)).all():  # a model can tell a gap from a value
        copies += [columns[place] for place in _copies_of(labels, filled.astype(np.float32))]
    copies += [one for one in categories if _spells_out(labels, rows[:, np.array(columns) == one])]
    if copies := list(dict.fromkeys(copies)):
        return (
            f"the values or gaps of {copies[0]} go with the classes in nearly all rows, so it may be a copy of the "
            f"label. Leave it out with --ignore_columns {shlex.join(copies[:12])}, or name the others with --channels."
        )
    if copies := list(dict.fromkeys(columns[place] for place in _copies_of(domains, rows))):
        note(f"Constant within each domain, so of no help on a new one: {', '.join(copies[:12])}.")
    return None


def columns_of(store: Store) -> list[str]:
    """The column of each channel: a category has several channels."""
    names = store.channel_names or map(str, range(store.example_shape[-1]))
    categories = store.preprocessing.get("categories") or ()
    return [category_of(name, categories) or name for name in names]


def filled_cells(store: Store, rows: np.ndarray) -> np.ndarray:
    """Whether each channel's column has a value. A category without one is 0 in all its channels."""
    filled, columns = ~np.isnan(rows), np.array(columns_of(store))
    for category in store.preprocessing.get("categories") or ():
        filled[:, columns == category] = rows[:, columns == category].any(axis=1, keepdims=True)
    return filled


def _sample_of_rows(store: Store) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Rows from all over each class of each domain, with their labels and domains."""
    rows, labels, domains = [], [], []
    most = max(
        8,
        min(
            _ROWS_OF_A_CLASS,
            16 * _VALUES_AT_ONCE // store.example_shape[-1] // len(store.sizes) // len(store.class_names),
        ),
    )
    for env in range(len(store.sizes)):
        inputs, own = store.inputs(env), store.labels(env)
        inputs = inputs.reshape(len(inputs), -1, inputs.shape[-1])
        length = inputs.shape[1]
        middle = np.arange(length // 4, length - length // 4)  # a filter blurs the label at a window's ends
        for label in np.unique(own):
            examples = np.flatnonzero(own == label)
            count = len(examples) * len(middle)
            which, when = np.divmod(np.linspace(0, count - 1, min(count, most)).astype(int), len(middle))
            rows.append(inputs[examples[which], middle[when]])
            labels.append(np.full(len(which), label))
            domains.append(np.full(len(which), env))
    return np.concatenate(rows), np.concatenate(labels), np.concatenate(domains)


def _copies_of(codes: np.ndarray, rows: np.ndarray) -> list[int]:
    """The channels that have one value for each of the codes, but not one for all."""
    which = np.unique(codes, return_inverse=True)[1]
    by_code = pd.DataFrame(rows).groupby(which)  # which passes over missing values
    values, sizes = by_code.median().to_numpy(), by_code.count().to_numpy()
    suspects = np.flatnonzero(sizes.any(axis=0))
    ripple = _RIPPLE * (np.fmax.reduce(values) - np.fmin.reduce(values))
    for code, (value, size) in enumerate(zip(values, sizes)):
        off = np.abs(rows[which == code][:, suspects] - value[suspects])
        is_exact = 2 * (off > 1e-6 * np.abs(value[suspects])).sum(axis=0) < size[suspects].clip(1)
        suspects = suspects[
            is_exact & ((off <= ripple[suspects]).sum(axis=0) >= _NEARLY_ALL * size[suspects])
        ]
    by_value = (pd.Series(sizes[:, place] - 1).groupby(values[:, place]).sum() for place in suspects)
    # The commonest value is no evidence: a rare feature is 0 nearly everywhere.
    return [
        int(place) for place, size in zip(suspects, by_value) if size.sum() - size.max() >= _ENOUGH_REPEATS
    ]


def _spells_out(labels: np.ndarray, channels: np.ndarray) -> bool:
    """Whether a category's value tells the class: in the rows that have one, or with a gap as one more value."""
    values = channels @ np.arange(1, channels.shape[1] + 1)
    for counts in (pd.crosstab(values[kept], labels[kept]).to_numpy() for kept in (values >= 0, values > 0)):
        if counts.size:
            sizes, told = (
                counts.sum(axis=0),
                np.bincount(counts.argmax(axis=1), counts.max(axis=1), counts.shape[1]),
            )
            # A value's first row is no evidence, nor is the commonest class.
            if (told >= _NEARLY_ALL * sizes).all() and sizes.sum() - sizes.max() - len(
                counts
            ) >= _ENOUGH_REPEATS / 2:
                return True
    return False


def _copied_examples(store: Store) -> str | None:
    """A table's rows may have been saved again with fewer digits, so they are also compared coarsely."""
    if (problem := _shared_examples(store)) or store.kind != "table":
        return problem
    spread = pd.DataFrame(_sample_of_rows(store)[0], dtype=float).std(ddof=0).to_numpy()
    return _shared_examples(store, grain=np.where(spread > 0, spread, 1) / _GRAINS)


def _shared_examples(store: Store, grain: np.ndarray | None = None) -> str | None:
    """Two subjects share examples if equal ones lie across them far more often than within them.

    Equal rows of a table of few values, and flat signals, are as common within a subject as across two.
    """
    from scipy import sparse
    from scipy.special import rel_entr

    names, owners, keys = _keys_by_owner(store, grain)
    _, which = np.unique(keys, return_inverse=True)
    counts = sparse.csr_array((np.ones(len(keys), int), (owners, which)), (len(names), which.max() + 1))
    sizes = counts.sum(axis=1)
    # A value that very many have is no copy, and would make every pair of them a suspect.
    present = (counts[:, np.flatnonzero((counts > 0).sum(axis=0) <= 20)] > 0).astype(int)
    pairs = sparse.triu(present @ present.T, 1).tocoo()
    surprise = np.log(max(1, len(names) * (len(names) - 1) / 2) / _CHANCE)
    for one, other, shared in zip(pairs.row, pairs.col, pairs.data):
        smaller = min(sizes[one], sizes[other])
        if shared < max(surprise, _SHARE_THAT_MATTERS * smaller):
            continue
        both = counts[[one, other]].tocoo()
        place = np.unique(both.col, return_inverse=True)[1]
        total, is_shared = np.bincount(place, both.data), np.bincount(place) == 2
        total, is_shared = total[total > 1], is_shared[total > 1]
        share = sizes[one] / (sizes[one] + sizes[other])
        # Were the two subjects' examples dealt at random, a repeated one would fall to both this often.
        expected, found = np.mean(1 - share**total - (1 - share) ** total), is_shared.mean()
        evidence = len(total) * (rel_entr(found, expected) + rel_entr(1 - found, 1 - expected))  # Chernoff
        if found > expected and evidence > surprise:
            return (
                f"{names[one]} and {names[other]} share {shared / smaller:.0%} of their examples, so a model "
                "would be tested on what it was trained on. Remove the copies, or leave their files out."
            )
    return None


def _keys_by_owner(store: Store, grain: np.ndarray | None) -> tuple[list[str], np.ndarray, np.ndarray]:
    """The subjects, or else the domains; and each example's, with a number that its copies have too."""
    owners, keys = [], []
    for env, size in enumerate(store.sizes):
        subjects = store.subjects(env)
        own = np.full(size, env) if subjects is None else subjects
        key = _keys(store, env, grain) + store.labels(env).astype(np.uint64)
        if store.kind == "windows":  # those that overlap may have one key
            is_new = np.append(True, (np.diff(key) != 0) | (np.diff(own) != 0))
            own, key = own[is_new], key[is_new]
        owners.append(own)
        keys.append(key)
    return store.subject_names or store.environments, np.concatenate(owners), np.concatenate(keys)


def _keys(store: Store, env: int, grain: np.ndarray | None) -> np.ndarray:
    if store.kind == "images":
        return np.frombuffer(b"".join(map(_file_key, store.files(env))), np.uint64)
    inputs = store.inputs(env)
    inputs = inputs if store.kind == "windows" else inputs.reshape(len(inputs), 1, -1)
    draw = np.random.default_rng(0)
    weights: Any = draw.integers(1 << 64, size=inputs.shape[2], dtype=np.uint64) | np.uint64(1)
    size, keys = max(1, _VALUES_AT_ONCE // inputs[0].size), []
    for start in range(0, len(inputs), size):
        values = inputs[start : start + size]
        if grain is not None:
            values = np.floor(values / grain + 0.5).astype(np.float32)
        if store.kind == "table":  # NaN has many spellings in bits
            values = np.where(np.isnan(values), np.float32(np.nan), values)
        rows = values.view(np.uint32) @ weights
        # The least hash of any run of rows, which a copy that was cut at other places mostly has too.
        runs = rows[:, : max(1, rows.shape[1] - _RUN + 1)]
        for step in range(1, min(_RUN, rows.shape[1])):
            runs = runs * weights[0] + rows[:, step : step + runs.shape[1]]
        keys.append(runs.min(axis=1, where=runs > 0, initial=np.iinfo(np.uint64).max))
    return np.concatenate(keys)


def _file_key(path: str) -> bytes:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").digest()[:8]


class Extremes:
    """Finds codes for a missing value, such as -9999, and strays: values far outside the rest of their channel."""

    def __init__(self) -> None:
        self._channels: dict[object, _Channels] = {}

    def observe(self, values: np.ndarray, locate: Locate, sensor: object = None) -> None:
        """`values` is (row, channel), and has the same channels whenever `sensor` is the same."""
        if not len(values):
            return
        if (overflows := np.abs(values) >= _OVERFLOWS).any():
            row, channel = np.argwhere(overflows)[0]
            raise DomainBedError(_report(locate(row, channel), values[row, channel], "too large to train on"))
        if sensor not in self._channels:
            self._channels[sensor] = _Channels(values.shape[1])
        self._channels[sensor].observe(values, locate)

    def check(self) -> None:
        """Stop at the most extreme suspect."""
        codes = [found for channels in self._channels.values() for found in channels.outlying()]
        strays = [found for channels in self._channels.values() for found in channels.sizes.strays()]
        if codes or strays:
            raise DomainBedError(max(codes or strays)[1])


class _Sizes:
    """The sizes of each channel's values in bands, which show a wide gap without the values being kept."""

    def __init__(self, count: int) -> None:
        self._counts = np.zeros((count, _BANDS), np.int64)
        self._least = np.full((count, _BANDS), np.inf, np.float32)
        self._most = np.zeros((count, _BANDS), np.float32)
        self._largest: dict[int, tuple[np.float32, str]] = {}

    def observe(self, values: np.ndarray, locate: Locate) -> None:
        """`values` is (channel, row) float32."""
        sizes = np.where(np.isfinite(values), np.abs(values), np.float32(0))
        for channel in np.flatnonzero(sizes.max(axis=1) > self._most.max(axis=1)).tolist():
            row = int(sizes[channel].argmax())
            self._largest[channel] = (values[channel, row], locate(row, channel))
        # The exponent of a float32, but for its last two bits.
        bands = (sizes.view(np.int32) >> 25) + _BANDS * np.arange(len(sizes))[:, None]
        bands, sizes = bands[sizes > 0], sizes[sizes > 0]
        self._counts += np.bincount(bands, minlength=self._counts.size).reshape(self._counts.shape)
        np.minimum.at(self._least.ravel(), bands, sizes)
        np.maximum.at(self._most.ravel(), bands, sizes)

    def strays(self) -> Iterator[tuple[float, str]]:
        """Where rare or repeated values lie beyond a gap: how far, and a report."""
        for channel, (value, place) in self._largest.items():
            used = self._counts[channel] > 0
            counts, least, most = (one[channel, used] for one in (self._counts, self._least, self._most))
            for first in 1 + np.flatnonzero(least[1:] / _TIMES_FOR_ANY >= most[:-1]):
                near, far, reach = counts[:first].sum(), counts[first:].sum(), float(most[first - 1])
                is_artefact = bool(far <= _A_FEW or (least[first:] == most[first:]).all())
                if near >= _FEWEST_ORDINARY and (is_artefact or far <= _RARE * near):
                    others = f", as are {far:,} in all" * int(far > 1)
                    problem = f"far from the channel's other values (within ±{reach:.4g}){others}"
                    yield abs(float(value)) / reach, _report(place, value, problem)
                    break


class _Channels:
    def __init__(self, count: int) -> None:
        self._low, self._high = np.full(count, np.nan), np.full(count, np.nan)  # of the ordinary values
        self._suspects: dict[tuple[int, float], tuple[np.float32, str]] = {}
        self.sizes = _Sizes(count)

    def observe(self, values: np.ndarray, locate: Locate) -> None:
        sizes = np.abs(values)
        suspect = sizes >= _CODES[0]
        if suspect.any():
            suspect[suspect] = np.isin(sizes[suspect], _CODES) | (sizes[suspect] >= _HUGE)
        ordinary = np.ascontiguousarray(np.where(suspect, np.nan, values).T)
        self.sizes.observe(ordinary, locate)
        self._low = np.fmin(self._low, np.fmin.reduce(ordinary, axis=1))
        self._high = np.fmax(self._high, np.fmax.reduce(ordinary, axis=1))
        for channel in np.flatnonzero(suspect.any(axis=0)).tolist():
            rows = np.flatnonzero(suspect[:, channel])
            rows = rows[np.argsort(sizes[rows, channel], kind="stable")]
            # All huge values are one suspect, for which the smallest stands.
            kinds = np.where(sizes[rows, channel] >= _HUGE, np.inf, values[rows, channel])
            for kind, first in zip(*np.unique(kinds, return_index=True)):
                value, known = values[rows[first], channel], self._suspects.get((channel, kind))
                if known is None or abs(value) < abs(known[0]):
                    self._suspects[channel, kind] = (value, locate(rows[first], channel))

    def outlying(self) -> list[tuple[float, str]]:
        """How many times the channel's largest ordinary value each such suspect is, with a report of it."""
        found = []
        for (channel, _), (value, place) in self._suspects.items():
            low, high = self._low[channel], self._high[channel]
            reach = max(abs(low), abs(high))
            times = float(abs(value) / reach) if reach > 0 else 0.0
            if times >= _TIMES_FOR_A_CODE or value < 0 <= low:
                problem = f"far from the channel's other values ({low:.4g} to {high:.4g})"
                found.append((times, _report(place, value, problem)))
        return found


def _report(place: str, value: np.float32, problem: str) -> str:
    spelt = str(value).removesuffix(".0")
    return (
        f"{place}: {spelt} is {problem}. If it stands for a missing value, pass --missing_values={spelt}; "
        "if it is real, --keep_extremes."
    )
