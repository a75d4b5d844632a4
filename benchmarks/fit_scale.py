"""Time and peak memory of `domainbed fit`, with its estimate, on a made-up table of a growing number of rows.

python -m benchmarks.fit_scale [--rows 25000 250000] [--classes 2]

The table has 20 columns, a twentieth of its cells missing, and six domains.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.datasets import make_classification

from benchmarks.usage import usage_of


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", type=int, default=[25_000, 250_000])
    parser.add_argument("--classes", type=int, default=2)
    args, flags = parser.parse_known_args()
    print("| rows | seconds | the largest process's peak MiB |\n|--:|--:|--:|")
    for rows in args.rows:
        x, y = make_classification(rows, n_informative=10, n_classes=args.classes, flip_y=0.1, random_state=0)
        x[np.random.default_rng(0).random(x.shape) < 0.05] = np.nan
        with tempfile.TemporaryDirectory() as folder:
            table, data = Path(folder, "table.parquet"), ("--data_dir", folder)
            pd.DataFrame(x).add_prefix("x").assign(label=y, site=np.arange(rows) % 6).to_parquet(table)
            usage_of("prepare", table, "--domain", "site", "--label", "label", "--name", "T", *data)
            usage = usage_of("fit", *data, "--dataset", "T", "--output", Path(folder, "model"), *flags)
        print(f"| {rows:,} | {usage.seconds:.0f} | {usage.peak_mib:.0f} |", flush=True)


if __name__ == "__main__":
    main()
