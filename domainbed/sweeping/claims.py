"""Which jobs a launch has taken, so that no other takes them too.

A claim is a file that lists them. It counts while its launcher holds its lock, or while Slurm has the task
that a job went into, so a killed launcher never leaves anything to clean up by hand.
"""

import contextlib
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from domainbed.errors import DomainBedError, warn
from domainbed.sweeping import slurm_queue
from domainbed.sweeping.sweep_folder import SweepFolder, read_versioned, write_versioned


class Claim:
    """Make one under the sweep's lock, and release it when the launch ends."""

    def __init__(self, sweep: SweepFolder, names: Iterable[str]) -> None:
        import filelock

        self.id = secrets.token_hex(4)
        self._path = sweep.path / f".claim-{self.id}.json"
        self._names = list(names)
        self._tasks: Mapping[str, list[str]] = {}
        self._lock = filelock.FileLock(self._path.with_suffix(".lock"))
        self._lock.acquire()
        self._write()

    def pass_to_slurm(self, tasks: Mapping[str, list[str]]) -> None:
        """Record which task each job goes into, before the tasks are submitted."""
        self._tasks = tasks
        self._write()

    def release(self) -> None:
        self._lock.release()
        if not self._tasks:
            _remove(self._path)

    def _write(self) -> None:
        write_versioned(self._path, {"jobs": self._names, "slurm_tasks": self._tasks})


@dataclass
class Claims:
    live: set[str] = field(default_factory=set)  # queued or running under a launch that goes on
    orphaned: set[str] = field(default_factory=set)  # their launcher died; any still running are stopping
    spent: list[Path] = field(default_factory=list)

    @classmethod
    def read(cls, sweep: SweepFolder) -> "Claims":
        claims = cls()
        for path in sweep.path.glob(".claim-*.json"):
            held = _is_held(path)  # first: once it is free, the file is final and Slurm has every task
            contents = read_versioned(path) or {"jobs": [], "slurm_tasks": {}}
            if live := contents["jobs"] if held else _in_slurm(path, contents["slurm_tasks"]):
                claims.live.update(live)
            else:
                claims.orphaned.update(contents["jobs"])
                claims.spent.append(path)
        return claims

    def remove_spent(self) -> None:
        for path in self.spent:
            _remove(path)


def _is_held(claim: Path) -> bool:
    import filelock

    if not claim.with_suffix(".lock").exists():
        return False
    try:
        # The wait outlasts another process asking the same question.
        with filelock.FileLock(claim.with_suffix(".lock"), timeout=0.2):
            return False
    except filelock.Timeout:
        return True
    except OSError:  # a read-only copy of a sweep
        return False


def _in_slurm(claim: Path, tasks: Mapping[str, list[str]]) -> list[str]:
    try:
        queued = slurm_queue.queued(tasks)
    except DomainBedError as error:
        warn(f"{error} The jobs sent to Slurm count as queued; if they are not, delete {claim}.")
        queued = set(tasks)
    return [name for task in queued for name in tasks[task]]


def _remove(claim: Path) -> None:
    for path in (claim, claim.with_suffix(".lock")):
        with contextlib.suppress(OSError):
            path.unlink()
