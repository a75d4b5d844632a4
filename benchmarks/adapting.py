"""`adapt` on one person's recording, with an ensemble like `fit`'s: two `wearable` networks and the trees.

python -m benchmarks.adapting [--minutes 10 360 720]

The recordings are noise, with a window every half of a window. Time is counted after the imports.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import domainbed
from benchmarks.usage import usage_of
from domainbed.__main__ import main as run

SHAPES = {"6 channels at 100 Hz": (6, 100, 200), "45 channels at 25 Hz": (45, 25, 125)}  # and a window's rows
CLASSES = 8


def recording(subject: int, channels: int, rate: int, seconds: int) -> pd.DataFrame:
    rows = rate * seconds
    labels = np.arange(rows) * CLASSES // rows
    values = (
        np.random.default_rng(subject).standard_normal((rows, channels), np.float32) + labels[:, None] / 4
    )
    return (
        pd.DataFrame(values)
        .add_prefix("c")
        .assign(time=np.arange(rows) / rate, subject=subject, label=labels)
    )


def fitted(folder: Path, channels: int, rate: int, window: int) -> Path:
    pd.concat(recording(each, channels, rate, 600) for each in range(3)).to_csv(
        folder / "old.csv", index=False
    )
    roles = f"--domain subject --label label --time time --window {window} --stride {window // 2}"
    assert not run(
        ["prepare", str(folder / "old.csv"), "--name", "N", "--data_dir", str(folder), *roles.split()]
    )
    flags = [
        "--dataset",
        "N",
        "--recipes",
        "wearable",
        "trees",
        "--steps",
        11,
        "--skip_estimate",
        "--workers",
        1,
    ]
    usage_of("fit", "--data_dir", folder, *flags, "--output", folder / "model.safetensors")
    return folder / "model.safetensors"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--minutes", nargs="+", type=int, default=[10], help="of the new recording (10)")
    lengths = parser.parse_args().minutes
    load, lines = domainbed.load, []
    for name, (channels, rate, window) in SHAPES.items():
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            model, new, output = (
                fitted(folder, channels, rate, window),
                folder / "new.csv",
                folder / "new.safetensors",
            )
            for minutes in lengths:
                table = recording(9, channels, rate, 60 * minutes).drop(columns="label")
                table.to_csv(new, index=False, float_format="%.3f")
                started = time.perf_counter(), time.process_time()
                load(model, device="cpu").adapt(new).save(output)
                seconds, cpu = time.perf_counter() - started[0], time.process_time() - started[1]
                peak = usage_of("adapt", model, new, "--output", output, "--device", "cpu").peak_mib
                lines.append(f"| {name} | {minutes} | {seconds:.1f} | {cpu:.1f} | {peak:.0f} |")
    print("\n| recording | minutes | seconds | CPU seconds | the command's peak MiB |\n|---|--:|--:|--:|--:|")
    print("\n".join(lines))


if __name__ == "__main__":
    main()
