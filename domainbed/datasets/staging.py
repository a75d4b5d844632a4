"""Folders that appear whole or not at all."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from domainbed.errors import note


@contextlib.contextmanager
def locked(destination: Path) -> Iterator[None]:
    """Be the only process that is making `destination`, waiting for any other."""
    from filelock import FileLock, Timeout

    destination.parent.mkdir(parents=True, exist_ok=True)
    # A singleton, so that a step of a larger installation may take the lock again.
    lock = FileLock(os.path.abspath(_beside(destination, "lock")), is_singleton=True)
    try:
        lock.acquire(timeout=5)
    except Timeout:
        note(f"waiting for another process to finish {destination}")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def staging_folder(destination: Path) -> Iterator[Path]:
    """A hidden empty folder beside `destination`, removed at the end, like any that a killed process left."""
    with locked(destination):
        staging = _beside(destination, "partial")
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir()
        try:
            yield staging
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def install(finished: Path, destination: Path) -> None:
    """Rename `finished` to `destination`, replacing what is there. The caller holds the lock."""
    for path in finished.iterdir():
        if path.is_file():
            with open(path, "rb") as file:
                os.fsync(file.fileno())
    replaced = _beside(destination, "replaced")
    shutil.rmtree(replaced, ignore_errors=True)
    if destination.is_symlink():
        destination.unlink()
    elif destination.exists():
        destination.rename(replaced)
    finished.rename(destination)
    shutil.rmtree(replaced, ignore_errors=True)


def _beside(destination: Path, suffix: str) -> Path:
    return destination.with_name(f".{destination.name}.{suffix}")
