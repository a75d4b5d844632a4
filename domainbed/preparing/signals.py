"""Files of evenly sampled signals, which state their own rate: sound, WFDB and EDF; and their annotations."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from domainbed.errors import DomainBedError, import_extra, one_line
from domainbed.preparing.cells import BLOCK_BYTES, Block, Table
from domainbed.preparing.files import EDF_SUFFIXES, SOUND_SUFFIXES
from domainbed.preparing.joining import MAX_RATIO
from domainbed.preparing.names import fits

_FILTER_REACH = 10  # samples at the lower rate, on either side, in `scipy.signal.resample_poly`


class _Signals(NamedTuple):
    """Those that are read together."""

    names: list[str]
    rate: float
    length: int
    read: Callable[[int, int], np.ndarray]  # from a start to a stop, as (sample, signal)

    def ratio(self, rate: float) -> Fraction:
        return Fraction(rate / self.rate).limit_denominator(10 * MAX_RATIO)

    def at(self, rate: float, start: int, stop: int) -> np.ndarray:
        """Those rows of the whole signal, resampled."""
        up, down = self.ratio(rate).as_integer_ratio()
        if up == down:
            return self.read(start, stop)
        from scipy.signal import resample_poly

        margin = math.ceil(_FILTER_REACH / min(up, down)) + 1  # in periods of `down` samples and `up` rows
        first, last = max(0, start // up - margin), stop // up + 1 + margin
        samples = self.read(first * down, min(self.length, last * down))
        return resample_poly(samples, up, down, padtype="edge")[start - first * up : stop - first * up]


class SignalTable(Table):
    """Its rows are at `own_rate`, that of the fastest signal that is wanted, until `rate` is set to another."""

    rate: float

    def __init__(self, path: Path, signals: list[_Signals], wanted: Sequence[str]) -> None:
        super().__init__(path, [name for some in signals for name in some.names])
        if not self.names:
            raise DomainBedError(f"{path} holds no signal. If it holds annotations, name it in --labels.")
        used = [some for some in signals if any(fits(name, one) for name in some.names for one in wanted)]
        self._signals = signals
        self.rate = self.own_rate = max(some.rate for some in used or signals)

    def _read(self) -> Iterator[Block]:
        ratio = self.own_rate / self.rate
        if not 1 / MAX_RATIO <= ratio <= MAX_RATIO:
            raise DomainBedError(
                f"{self.source} is at {self.own_rate:g} Hz, and cannot be read at {self.rate:g}: "
                f"the limit is a factor of {MAX_RATIO:,}. Check --rate."
            )
        count = min(math.ceil(int(some.length) * some.ratio(self.rate)) for some in self._signals)
        size = max(1, int(BLOCK_BYTES / 4 / len(self.names) / max(1, ratio)))
        for start in range(0, count, size):
            stop = min(count, start + size)
            with _naming_damage(self.source):
                values = np.hstack([some.at(self.rate, start, stop) for some in self._signals])
            rows = 1 + (np.arange(start, stop) * ratio + 1e-6).astype(int)
            yield Block([pa.array(column) for column in values.T], rows)


@contextlib.contextmanager
def open_signals(path: Path, wanted: Sequence[str]) -> Iterator[SignalTable]:
    suffix = path.suffix.lower()
    with contextlib.ExitStack() as stack:
        with _naming_damage(path):
            if suffix in SOUND_SUFFIXES:
                signals = [_sound(stack.enter_context(import_extra("soundfile", "sound").SoundFile(path)))]
            elif suffix in EDF_SUFFIXES:
                file = stack.enter_context(import_extra("pyedflib", "edf").EdfReader(str(path)))
                signals = [_edf_signal(file, number) for number in range(file.signals_in_file)]
            else:
                signals = [_wfdb_record(str(path.absolute().with_suffix("")))]
        yield SignalTable(path, signals, wanted)


def _sound(file: Any) -> _Signals:
    def read(start: int, stop: int) -> np.ndarray:
        file.seek(start)
        return file.read(stop - start, always_2d=True)

    names = [f"sound_{number + 1}" for number in range(file.channels)] if file.channels > 1 else ["sound"]
    return _Signals(names, file.samplerate, file.frames, read)


def _edf_signal(file: Any, number: int) -> _Signals:
    def read(start: int, stop: int) -> np.ndarray:
        return file.readSignal(number, start, stop - start)[:, None]

    return _Signals(
        [file.getLabel(number)], file.getSampleFrequency(number), file.getNSamples()[number], read
    )


def _wfdb_record(name: str) -> _Signals:
    wfdb = import_extra("wfdb", "wfdb")
    header = wfdb.rdheader(name, rd_segments=True)

    def read(start: int, stop: int) -> np.ndarray:
        return wfdb.rdrecord(name, start, stop).p_signal

    if header.sig_len is None:  # then the library reads only the whole
        whole = wfdb.rdrecord(name).p_signal
        return _Signals(_named(header.sig_name), header.fs, len(whole), lambda start, stop: whole[start:stop])
    return _Signals(_named(header.sig_name), header.fs, header.sig_len, read)


def _named(names: Sequence[str | None] | None) -> list[str]:
    return [name or f"signal_{number}" for number, name in enumerate(names or (), 1)]


def annotations(path: Path, of_events: bool) -> pa.Table:
    """Of an EDF+ file or a WFDB record, with their times in seconds."""
    with _naming_damage(path):
        if path.suffix.lower() in EDF_SUFFIXES:
            with import_extra("pyedflib", "edf").EdfReader(str(path)) as file:
                starts, durations, labels = file.readAnnotations()
            found = pa.table(
                {"start": starts, "end": starts + durations.clip(0), "label": labels.astype(str)}
            )
            return found if of_events else found.filter(durations > 0)  # `Recording starts` is no interval
        found = import_extra("wfdb", "wfdb").rdann(str(path.absolute().with_suffix("")), path.suffix[1:])
        return pa.table({"time": found.sample / found.fs, "label": pa.array(found.symbol, from_pandas=True)})


@contextlib.contextmanager
def _naming_damage(path: Path | str) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, ValueError, IndexError, KeyError, TypeError) as error:
        raise DomainBedError(f"{path} cannot be read ({one_line(error)}): copy or export it again.") from None
