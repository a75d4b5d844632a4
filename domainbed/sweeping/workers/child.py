"""A worker's life, from the fork to its exit."""

import atexit
import contextlib
import os
import pickle
import pkgutil
import signal
import sys
import threading
import time
import traceback
from typing import IO, Any, NoReturn

from domainbed.errors import DomainBedError
from domainbed.sweeping.workers.protocol import GRACE, STOP_SIGNALS, Call


def run(call: Call, lifeline: int, result: IO[bytes], stderr: IO[bytes]) -> NoReturn:
    exit_code = 1
    try:
        inherited = set(sys.modules)
        _become_own_process(call, lifeline, stderr)
        value = _outcome(call)
        pickle.dump((value, [name for name in list(sys.modules) if name not in inherited]), result)
        result.flush()
        exit_code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        with contextlib.suppress(BaseException):
            atexit._run_exitfuncs()
            sys.stderr.flush()
        os._exit(exit_code)


def _outcome(call: Call) -> Any:
    try:
        return pkgutil.resolve_name(call.function)(call.argument)
    except DomainBedError as error:
        return DomainBedError(str(error))  # a subclass's module might import torch into the launcher


def _become_own_process(call: Call, lifeline: int, stderr: IO[bytes]) -> None:
    os.setpgid(0, 0)
    os.dup2(stderr.fileno(), sys.stderr.fileno())
    atexit._clear()  # the server's
    threading.Thread(target=_stop_when_cut, args=[lifeline], daemon=True).start()
    for number in (*STOP_SIGNALS, signal.SIGCHLD):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    os.environ.clear()
    os.environ.update(call.environment)
    os.chdir(call.directory)


def _stop_when_cut(lifeline: int) -> None:
    os.read(lifeline, 1)  # returns when the server has gone, however it went
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(GRACE)
    os.killpg(0, signal.SIGKILL)
