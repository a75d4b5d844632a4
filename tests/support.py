"""Helpers that tests of several areas share."""

import subprocess
import sys
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parent.parent
SHARED = REPOSITORY.parent / "shared"


def run_command(*arguments, **options):
    """Run `domainbed ARGUMENTS` in a new process."""
    command = [sys.executable, "-m", "domainbed", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def comparable(records):
    """Records without what differs between identical runs: timings and the folder."""
    return [
        {key: value for key, value in record.items() if key not in ("step_time", "mem_gb", "args")}
        for record in records
    ]
