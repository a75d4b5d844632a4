"""Progress for long preparations."""

import sys
from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")


def progress(items: Iterable[T], doing: str, total: int | None = None) -> Iterable[T]:
    """A bar on standard error, once the work has taken a while. A log file gets few updates."""
    from tqdm import tqdm

    interval = 0.2 if getattr(sys.stderr, "isatty", bool)() else 30
    return tqdm(items, doing, total, unit="", delay=2, mininterval=interval, maxinterval=30, leave=False)
