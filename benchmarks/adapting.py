"""`adapt` on one person's recording, with an ensemble like `fit`'s: two `wearable` networks and the trees.

python -m benchmarks.adapting [--minutes 10 360 720]

The recordings are noise, with a window every half of a window. Time is counted after the imports.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

from benchmarks.usage import usage_of

SHAPES = {"6 channels at 100 Hz": (6, 100, 200), "45 channels at 25 Hz": (45, 25, 125)}  # and a window's rows
CLASSES = 5
TIMED = """
import sys, time
from domainbed import load
started = time.perf_counter(), time.process_time()
load(sys.argv[1], device="cpu").adapt(sys.argv[2]).save(sys.argv[3])
print(f"{time.perf_counter() - started[0]:.1f} | {time.process_time() - started[1]:.1f}")
"""


def write_recording(
    path: Path, subjects: range, minutes: int, channels: int, rate: int, labelled: bool
) -> None:
    """A minute at a time, since a child's peak memory starts from this process's."""
    random, rows = np.random.default_rng(subjects[0]), 60 * rate
    with open(path, "wb") as file:
        for subject in subjects:
            for minute in range(minutes):
                values = (random.standard_normal((channels, rows)) + minute % CLASSES / 4).round(3)
                columns = {f"c{number}": each for number, each in enumerate(values)}
                columns |= {"time": 60 * minute + np.arange(rows) / rate, "subject": np.full(rows, subject)}
                columns |= {"label": np.full(rows, minute % CLASSES)} if labelled else {}
                csv.write_csv(pa.table(columns), file, csv.WriteOptions(include_header=not file.tell()))


def fitted(folder: Path, channels: int, rate: int, window: int) -> Path:
    write_recording(folder / "old.csv", range(3), 10, channels, rate, labelled=True)
    roles = f"--domain subject --label label --time time --window {window} --stride {window // 2}"
    usage_of("prepare", folder / "old.csv", "--name", "N", "--data_dir", folder, *roles.split())
    flags = "--dataset N --recipes wearable trees --steps 11 --skip_estimate --workers 1"
    usage_of("fit", "--data_dir", folder, *flags.split(), "--output", folder / "model.safetensors")
    return folder / "model.safetensors"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--minutes", nargs="+", type=int, default=[10], help="of the new recording (10)")
    lengths = parser.parse_args().minutes
    print("| recording | minutes | seconds | CPU seconds | the command's peak MiB |\n|---|--:|--:|--:|--:|")
    for name, (channels, rate, window) in SHAPES.items():
        with tempfile.TemporaryDirectory() as scratch:
            new, output = Path(scratch, "new.csv"), Path(scratch, "new.safetensors")
            model = fitted(Path(scratch), channels, rate, window)
            for minutes in lengths:
                write_recording(new, range(9, 10), minutes, channels, rate, labelled=False)
                times = subprocess.check_output([sys.executable, "-c", TIMED, model, new, output], text=True)
                peak = usage_of("adapt", model, new, "--output", output, "--device", "cpu").peak_mib
                print(f"| {name} | {minutes} | {times.strip()} | {peak:.0f} |", flush=True)


if __name__ == "__main__":
    main()
