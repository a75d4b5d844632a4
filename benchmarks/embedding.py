"""`domainbed prepare --features` on a folder of JPEG files, against its backbone's bare forward pass.

python -m benchmarks.embedding [--precision bf16] [--scale 5]

Listing, checking, decoding and storing the images all count. Loading the backbone counts on neither side.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch

from domainbed.doctor.runs import write_photographs
from domainbed.features import PRECISIONS, Embedding
from domainbed.features import embedder as embedder_module
from domainbed.features.embedder import CHUNK, CPU_BATCH, Embedder
from domainbed.system.devices import pick_device, synchronize

# Of 28 folders.
PER_FOLDER = {"resnet18.a1_in1k": 16, "hf:facebook/dinov2-small": 4, "hf:google/siglip-base-patch16-224": 4}


def bare_seconds(embedder: Embedder, count: int) -> float:
    """The backbone alone, on a batch that is ready on its device."""
    device, backbone = embedder.device, embedder.network[-1]
    size = CPU_BATCH if device.type == "cpu" else CHUNK
    batch = torch.randn(size, 3, 224, 224, device=device).contiguous(memory_format=torch.channels_last)
    passes = max(1, count // size)
    with torch.no_grad(), torch.autocast(device.type, torch.bfloat16, embedder.embedding.precision == "bf16"):
        backbone(batch)
        synchronize(device)
        started = time.perf_counter()
        for _ in range(passes):
            backbone(batch)
        synchronize(device)
    return (time.perf_counter() - started) * count / (passes * size)


def prepare_seconds(embedder: Embedder, images: Path) -> float:
    started = time.perf_counter()
    with mock.patch.object(embedder_module, "Embedder", return_value=embedder):
        embedder_module.prepare_features(images, images.with_name("Features"), {}, embedder.embedding)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--precision", choices=PRECISIONS, default="fp32")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--scale", type=int, default=1, help="use this many times as many images")
    args = parser.parse_args()
    print(f"{args.device}, {torch.get_num_threads()} threads, {args.precision}\n")
    print(
        "| backbone | images | bare, a second | prepare, a second | ratio of times |\n|---|---|---|---|---|"
    )
    for backbone, per_folder in PER_FOLDER.items():
        embedder = Embedder(
            Embedding(backbone, precision=args.precision, joint=True), pick_device(args.device)
        )
        count = 28 * per_folder * args.scale
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["DOMAINBED_CACHE"] = os.path.join(scratch, "cache")
            write_photographs(images := Path(scratch, "images"), 227, per_folder * args.scale)
            # Half before and half after, so that a machine that slows down slows both.
            bare = bare_seconds(embedder, count // 2)
            ours = prepare_seconds(embedder, images)
            bare += bare_seconds(embedder, count // 2)
        print(
            f"| {backbone} | {count} | {count / bare:.1f} | {count / ours:.1f} | {ours / bare:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
