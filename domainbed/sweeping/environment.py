"""Environment variables for the processes of jobs."""

import contextlib
import os
from collections.abc import Iterator, Mapping

# Records made on a CPU depend on the number of threads, so under every launcher a job has one, whatever the
# machine or the queue. Only --threads changes that.
ONE_THREAD = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


@contextlib.contextmanager
def variables_set(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)
