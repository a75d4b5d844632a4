"""The process that workers are forked from.

Forking is safe because it has one thread, runs no torch operation, never touches a GPU and imports no plugin.
"""

import contextlib
import gc
import importlib
import os
import pickle
import signal
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import IO

from domainbed.sweeping.workers import child
from domainbed.sweeping.workers.protocol import STOP_SIGNALS, Call, Ended, Signal

_PRELOADED = ("torch", "filelock", "domainbed.training.run", "domainbed.scripts.train")
# What one worker imports from these, the server imports for the next. They do nothing else on import.
# torch's own optimisers import torch._dynamo, which takes as long as torch itself.
_SAFE_TO_SHARE = ("numpy", "scipy", "PIL", "torchvision", "timm", "filelock", "torch._dynamo")
_STDERR_KEPT = 20_000


@dataclass(frozen=True)
class _Worker:
    id: int
    result: IO[bytes]
    stderr: IO[bytes]


class _Server:
    def __init__(self, launcher: Connection, warm: bool) -> None:
        self._launcher = launcher
        self._warm = warm
        self._workers: dict[int, _Worker] = {}
        self._wanted: dict[str, None] = {}
        self._lifeline, self._lifeline_holder = os.pipe()
        self._child_ended, self._wakeup = os.pipe()

    def serve(self) -> None:
        """Until the launcher goes. The workers then find their lifeline cut, and save and stop."""
        os.set_blocking(self._wakeup, False)
        signal.set_wakeup_fd(self._wakeup)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        while True:
            ready = wait([self._launcher, self._child_ended])
            if self._child_ended in ready:
                os.read(self._child_ended, 4096)
                self._reap()
            if self._launcher in ready:
                message = self._launcher.recv()
                (self._signal if isinstance(message, Signal) else self._fork)(message)

    def _fork(self, call: Call) -> None:
        _preload(self._wanted)
        self._wanted.clear()
        worker = _Worker(call.id, tempfile.TemporaryFile(), tempfile.TemporaryFile())  # noqa: SIM115
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # the worker must not inherit and ignore one
        pid = os.fork()
        if pid == 0:
            signal.set_wakeup_fd(-1)
            self._launcher.close()
            for descriptor in (self._lifeline_holder, self._child_ended, self._wakeup):
                os.close(descriptor)
            child.run(call, self._lifeline, worker.result, worker.stderr)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        self._workers[pid] = worker

    def _signal(self, message: Signal) -> None:
        for pid, worker in self._workers.items():
            if worker.id == message.id:
                os.kill(pid, message.number)

    def _reap(self) -> None:
        for pid in list(self._workers):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(pid, signal.SIGKILL)  # its data loaders
                self._report(self._workers.pop(pid), os.waitstatus_to_exitcode(status))

    def _report(self, worker: _Worker, exit_code: int) -> None:
        value, modules = None, []
        with worker.result, worker.stderr:
            worker.result.seek(0)
            with contextlib.suppress(EOFError, pickle.UnpicklingError):  # it was killed
                value, modules = pickle.load(worker.result)
            worker.stderr.seek(max(0, worker.stderr.seek(0, os.SEEK_END) - _STDERR_KEPT))
            stderr = worker.stderr.read().decode(errors="replace")
        if self._warm:
            self._wanted.update({name: None for name in modules if _is_safe_to_share(name)})
        self._launcher.send(Ended(worker.id, exit_code, value, stderr))


def _is_safe_to_share(module: str) -> bool:
    return module in _SAFE_TO_SHARE or module.partition(".")[0] in _SAFE_TO_SHARE


def _preload(modules: Iterable[str]) -> None:
    for name in modules:
        with contextlib.suppress(Exception):  # the worker that needs it reports the error
            importlib.import_module(name)
    gc.freeze()  # or each worker's collector would walk, and so copy, the whole heap


def main(descriptor: int, warm: bool) -> None:
    # Slurm signals every process of a task, and the launcher decides what follows.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    gc.disable()
    _preload(_PRELOADED if warm else ())
    gc.enable()
    with contextlib.suppress(EOFError, ConnectionError):
        _Server(Connection(descriptor), warm).serve()
    os._exit(0)  # unloading torch takes most of a second


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2] == "warm")
