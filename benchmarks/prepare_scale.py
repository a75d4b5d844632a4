"""Time and peak memory of `domainbed prepare` on a simulated recording, at a size and at a tenth of it.

Usage: python benchmarks/prepare_scale.py [--megabytes 2000] [--work_dir DIR]
The work folder needs about twice the size free. Linux and macOS only.
"""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

CHANNELS, SUBJECTS, CLASSES, BOUT_ROWS = 9, 8, 6, 5000


def write_recording(path: Path, megabytes: float) -> int:
    """Bouts of noise at 100 Hz with a few missing values. Returns the number of rows."""
    noise = np.random.default_rng(0).normal(size=(BOUT_ROWS, CHANNELS))
    cells = [",".join(f"{value:.5f}" for value in row) for row in noise]
    cells[BOUT_ROWS // 2] = "," * (CHANNELS - 1)
    bouts = 0
    with open(path, "w") as file:
        file.write("time,subject,activity," + ",".join(f"c{number}" for number in range(CHANNELS)) + "\n")
        while file.tell() < megabytes * 1e6:
            keys, first = f"s{bouts // CLASSES % SUBJECTS},a{bouts % CLASSES}", bouts * BOUT_ROWS
            file.write("".join(f"{tick / 100},{keys},{row}\n" for tick, row in enumerate(cells, first)))
            bouts += 1
    return bouts * BOUT_ROWS


def measure(source: Path) -> tuple[float, float, float]:
    """Seconds on the clock, CPU seconds and peak MiB of one `prepare`, start-up and torch's import included."""
    flags = shlex.split(
        "--name Scale --domain subject --label activity --time time --window 200 --stride 100"
    )
    command = [sys.executable, "-m", "domainbed", "prepare", str(source), "--data_dir", str(source.parent)]
    start = time.perf_counter()
    with subprocess.Popen([*command, *flags], stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("prepare failed")
    peak = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=2000)
    parser.add_argument("--work_dir", help="where to put the temporary files")
    args = parser.parse_args()
    print(f"{'MB':>8}{'rows':>14}{'seconds':>10}{'CPU s':>10}{'peak MiB':>10}")
    for megabytes in (args.megabytes / 10, args.megabytes):
        with tempfile.TemporaryDirectory(dir=args.work_dir) as folder:
            rows = write_recording(source := Path(folder, "recording.csv"), megabytes)
            seconds, cpu, peak = measure(source)
        print(f"{megabytes:8.0f}{rows:14,}{seconds:10.1f}{cpu:10.1f}{peak:10.0f}", flush=True)


if __name__ == "__main__":
    main()
