"""The memory and time of a training step with low-rank adapters, against fine-tuning every weight.

python -m benchmarks.adapters [--backbone hf:facebook/dinov2-small] [--batch_size 32]

Each is a process of its own that takes two steps of ERM on three domains. Its whole peak counts, Python's included.
"""

import argparse
import multiprocessing
import resource
import sys
import time

import torch

from domainbed.algorithms import ERM
from domainbed.system.devices import pick_device, synchronize


def measure(args: argparse.Namespace, rank: int) -> tuple[float, float]:
    """GiB, and the seconds of the second step."""
    device = pick_device(args.device)
    algorithm = ERM((3, 224, 224), 7, 3, {"backbone": args.backbone, "lora_rank": rank, "lr": 1e-5}).to(
        device
    )
    x, y = torch.randn(args.batch_size, 3, 224, 224), torch.arange(args.batch_size) % 7
    for _ in range(2):
        started = time.perf_counter()
        algorithm.update([(x.to(device), y.to(device))] * 3)
        synchronize(device)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peak = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else peak
    return peak / 2**30, time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--backbone", default="hf:facebook/dinov2-small")
    parser.add_argument("--batch_size", type=int, default=32, help="of each domain")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    print("| trained | peak, GiB | seconds a step |\n|---|---|---|")
    for name, rank in (("every weight", 0), ("adapters of rank 4", 4)):
        with multiprocessing.get_context("spawn").Pool(1) as process:
            memory, seconds = process.apply(measure, (args, rank))
        print(f"| {name} | {memory:.2f} | {seconds:.1f} |", flush=True)


if __name__ == "__main__":
    main()
