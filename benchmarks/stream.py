"""A stream's delay: from pushing the sample that completes a window to holding that window's prediction.

python -m benchmarks.stream [--windows 300] [--model FILE]

Without --model it fits, on noise, an ensemble like `fit`'s for each shape. Pushes that complete no window are timed
too, since the samples of one second must take less than a second.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import domainbed
from benchmarks.adapting import SHAPES, fitted
from domainbed.deployment.model import Model

WARM_UP = 5  # windows


def measure(model: Model, chunk: int, windows: int) -> str:
    made = model.description["preprocessing"]
    window, stride, names = made["window"], made["stride"], model.channel_names
    count = window + stride * (windows + WARM_UP)
    frame = pd.DataFrame(np.random.default_rng(0).standard_normal((count, len(names))), columns=names)
    options = {"source_rate": made["rate_hz"]} if made.get("rate_hz") else {}
    if made.get("time") and not options:
        frame[made["time"]] = np.arange(count) * made["time_step"]
    stream, delays, others = model.stream(accept=["units"], **options), [], []
    for start in range(0, count, chunk):
        samples, started = frame[start : start + chunk], time.perf_counter()
        completed = len(stream.push(samples))
        (delays if completed else others).append(1000 * (time.perf_counter() - started))
    median, late = np.quantile(delays[WARM_UP:], [0.5, 0.99])
    return f"{chunk} | {median:.1f} | {late:.1f} | {f'{np.median(others):.1f}' if others else ''}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--windows", type=int, default=300)
    parser.add_argument("--model", type=Path, help="a model of sliding windows, in place of the made-up ones")
    args = parser.parse_args()
    print("| model | rows in a push | median delay, ms | 99th percentile | a push without a window |")
    print("|---|---|---|---|---|")
    for name, shape in ({args.model.name: ()} if args.model else SHAPES).items():
        with tempfile.TemporaryDirectory() as folder:
            model = domainbed.load(args.model or fitted(Path(folder), *shape), device="cpu")
        for chunk in (1, model.description["preprocessing"]["stride"]):
            print(f"| {name} | {measure(model, chunk, args.windows)} |", flush=True)


if __name__ == "__main__":
    main()
