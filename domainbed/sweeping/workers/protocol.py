"""What the launcher and the worker server tell each other."""

import signal
from dataclasses import dataclass
from typing import Any

GRACE = 30.0  # seconds that a job gets to save before it is killed
STOP_SIGNALS = tuple(
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR2") if hasattr(signal, name)
)


@dataclass(frozen=True)
class Call:
    id: int
    function: str  # module:name, so that only the worker imports it
    argument: Any
    directory: str
    environment: dict[str, str]


@dataclass(frozen=True)
class Signal:
    id: int
    number: int


@dataclass(frozen=True)
class Ended:
    id: int
    exit_code: int | None  # minus the signal that killed it; None if the server died under it
    value: Any = None  # what the function returned, or the DomainBedError that it raised
    stderr: str = ""
