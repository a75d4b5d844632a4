"""Errors and notes meant for the user: one line that names the cause and the fix."""

import difflib
import functools
import importlib
import sys
from collections.abc import Iterable
from types import ModuleType


class DomainBedError(Exception):
    """Bad input. Commands print the message without a traceback and exit with `exit_code`."""

    exit_code = 2


class UnknownNameError(DomainBedError, NotImplementedError):
    """No such algorithm, dataset or selection method. DomainBed's callers catch NotImplementedError."""


def suggestion(name: str, known: Iterable[str]) -> str:
    """' Did you mean X?' if a known name is close to `name`, else ''."""
    by_lower = {candidate.lower(): candidate for candidate in known}
    close = difflib.get_close_matches(name.lower(), by_lower, n=1)
    return f" Did you mean {by_lower[close[0]]}?" if close else ""


def counted(count: int, noun: str) -> str:
    """As in '1 run' and '2,000 runs'."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def one_line(error: BaseException) -> str:
    """The kind of an error and the start of its message."""
    message = " ".join(str(error).split())
    message = f"{message[:160]} [...]" if len(message) > 160 else message.rstrip(".")
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


def note(message: str) -> None:
    """Tell the user something on standard error, keeping standard output for results."""
    print(message, file=sys.stderr, flush=True)


def warn(message: str) -> None:
    note(f"warning: {message}")


@functools.cache
def warn_once(message: str) -> None:
    warn(message)


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise DomainBedError(
            f"{error.name} is not installed. In this package's checkout run `pip install '.[{extra}]'`, "
            f"or anywhere `pip install {module.partition('.')[0]}`."
        ) from error
