"""Channels that are a copy of the label or of the domain, under another name."""

from collections import Counter

import numpy as np

from domainbed.errors import warn
from domainbed.preparing.findings import Findings
from domainbed.preparing.rows import Examples

_ENOUGH_REPEATS = 10  # in a smaller table a true feature may be constant within each class by chance
_HARM = {
    "label": "each class and differs between them, so it gives the label away",
    "domain": "each domain and differs between them, so it tells the model the domain",
}


class LeakWatch:
    """Keeps one value for each name of `role` and each channel that has not yet varied within one."""

    def __init__(self, role: str, channels: int) -> None:
        self._role = role
        self._suspects = np.arange(channels)
        self._values: dict[int, np.ndarray] = {}
        self._rows: Counter[int] = Counter()

    def observe(self, examples: Examples) -> None:
        codes = getattr(examples, self._role)
        for code in np.unique(codes).tolist():
            if not len(self._suspects):
                return
            rows = examples.inputs[codes == code][..., self._suspects].reshape(-1, len(self._suspects))
            self._rows[code] += len(rows)
            steady = (rows == self._values.setdefault(code, rows[0].copy())).all(axis=0)
            if not steady.all():
                self._suspects = self._suspects[steady]
                self._values = {known: values[steady] for known, values in self._values.items()}

    def warn(self, findings: Findings) -> None:
        for place, channel in enumerate(self._suspects.tolist()):
            repeats: Counter[float] = Counter()
            for code, values in self._values.items():
                repeats[float(values[place])] += self._rows[code] - 1
            # The commonest value is no evidence: a rare feature is 0 nearly everywhere.
            if findings.channels and repeats.total() - max(repeats.values()) >= _ENOUGH_REPEATS:
                warn(
                    f"the channel {findings.channels[channel]} is constant within {_HARM[self._role]}. "
                    "Unless it is a real input, name the others with --channels."
                )
