"""Questions to Slurm's controller. submitit asks `sacct`, which lags and needs an accounting database."""

import re
import subprocess
from collections.abc import Collection

from domainbed.errors import DomainBedError


def task_key(job_name: str, index: int) -> str:
    """Names a task before Slurm has given it a number."""
    return f"{job_name}:{index}"


def queued(tasks: Collection[str]) -> set[str]:
    """Those of the tasks that are pending, running or being requeued."""
    if not tasks:
        return set()
    names = ",".join({task.rpartition(":")[0] for task in tasks})
    listing = ask("squeue", "--all", "--noheader", "--array", f"--name={names}", "--format=%j:%K")
    return set(listing.replace(":N/A", ":0").split()).intersection(tasks)  # a lone task is no array


def array_limit() -> int:
    limits = re.findall(r"(?:MaxArraySize|max_array_tasks)\s*=\s*(\d+)", ask("scontrol", "show", "config"))
    return max(1, min(map(int, limits), default=1))


def is_running(job_id: str) -> bool:
    return ask("squeue", "--noheader", f"--jobs={job_id}", "--format=%T").strip() == "RUNNING"


def ask(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    except FileNotFoundError:
        raise DomainBedError(f"{command[0]} was not found: run this on the Slurm cluster.") from None
    except subprocess.TimeoutExpired:
        raise DomainBedError(f"Slurm did not answer {command[0]}: try again later.") from None
    except subprocess.CalledProcessError as error:
        raise DomainBedError(f"{command[0]} failed: {' '.join(error.stderr.split()).rstrip('.')}.") from None
