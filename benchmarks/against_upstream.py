"""Work that both packages can do. Each function yields table rows."""

import json
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.arithmetic import limit
from benchmarks.bench import Bench, Timing, one_after_another, row
from domainbed.datasets import find_dataset

_PATCHED = Path(__file__).with_name("patched_upstream.py")
_TIME_INPUT = Path(__file__).with_name("time_input.py")
_LAUNCH = ("-m", "domainbed.scripts.sweep", "launch", "--algorithms", "ERM", "--n_hparams", 1)
_LOCAL = ("--single_test_envs", "--command_launcher", "local", "--skip_confirmation")


def sensor_sweep(bench: Bench) -> Iterator[str]:
    dataset = find_dataset(bench.sensor_dataset, bench.data_dir)(bench.data_dir, [0], {})
    tensors = [(env.finish(env.inputs, None).contiguous(), env.labels.clone()) for env in dataset]
    torch.save(tensors, bench.scratch / "windows.pt")
    hparams = json.dumps({"lr": 0.01, "weight_decay": 5e-4, "batch_size": 32})

    def upstream_job(workers: int, env: int, steps: int) -> Timing:
        flags = ("--dataset", "Windows", "--data_dir", bench.scratch, "--hparams", hparams, "--steps", steps)
        return bench.upstream(
            _PATCHED, workers, *flags, "--test_envs", env, "--output_dir", bench.new_folder()
        )

    def our_sweep(*more: object) -> Timing:
        flags = ("--datasets", bench.sensor_dataset, "--data_dir", bench.data_dir, "--algorithms", "ERM")
        flags += ("--steps", "1001", "--n_trials", "1", "--hparams", '{"batch_size": 32}')
        sharing = ("--jobs_per_gpu", 4) if bench.device == "cuda" else ()
        launch = ("-m", "domainbed", "sweep", "launch", "--skip_confirmation")
        return bench.ours(*launch, *flags, *more, *sharing, "--output_dir", bench.new_folder())

    workers = min((0, 1, 2), key=lambda workers: upstream_job(workers, 0, 101).seconds)
    # Upstream's local launcher runs one job after another.
    theirs, ours, halved = bench.interleaved(
        lambda: one_after_another([upstream_job(workers, env, 1001) for env in range(4)]),
        lambda: our_sweep("--single_test_envs", "--n_hparams", 1),
        lambda: our_sweep("--test_envs", 0, "--n_hparams", 20, "--halving"),
    )
    least = limit(bench.device, (45, 1, 125), {}, 4 * 1001 * 96, 4 * 11 * sum(map(len, dataset)))
    notes = f"arithmetic limit {least:.3g} s; upstream at its fastest, {workers} loader workers"
    yield row(f"{bench.sensor_dataset} sweep: ERM, 4 jobs, 1,001 steps", theirs, ours, notes)
    # At one batch size, every draw takes upstream as long as any other.
    twenty = replace(theirs, seconds=5 * theirs.seconds)
    yield row("a search of 20 such jobs, with --halving", twenty, halved, "upstream on 4 of the jobs")


def tiny_jobs(bench: Bench) -> Iterator[str]:
    def flags(trials: int) -> tuple[object, ...]:
        tiny = ("--datasets", "Debug28", "--data_dir", "none", "--steps", 1, "--hparams", '{"batch_size": 2}')
        return (*_LAUNCH, *_LOCAL, *tiny, "--n_trials", trials, "--output_dir", bench.new_folder())

    # Upstream starts a process per job, one after another, so its time per job does not depend on their number.
    theirs, ours = bench.interleaved(lambda: bench.upstream(*flags(2)), lambda: bench.ours(*flags(20)))
    theirs, ours = replace(theirs, seconds=theirs.seconds / 6), replace(ours, seconds=ours.seconds / 60)
    yield row("60 tiny jobs, per job", theirs, ours, "launcher included; upstream on 6 of the jobs")


def _inner_time(bench: Bench, what: str) -> list[Timing]:
    """Timings that leave out starting Python, since the script prints its own."""

    def printed(timing: Timing) -> Timing:
        return replace(timing, seconds=float(timing.output.split()[-1]))

    arguments = (_TIME_INPUT, bench.data_dir, what)
    return bench.interleaved(
        lambda: printed(bench.upstream(*arguments)), lambda: printed(bench.ours(*arguments))
    )


def image_input(bench: Bench) -> Iterator[str]:
    yield row("PACS: an augmented image", *_inner_time(bench, "augmented"), "one core")
    yield row("PACS: an evaluation image", *_inner_time(bench, "plain"), "one core")


def rotated_mnist(bench: Bench) -> Iterator[str]:
    bench.ours(_TIME_INPUT, bench.data_dir, "mnist")
    yield row("building RotatedMNIST again", *_inner_time(bench, "mnist"))


def resnet(bench: Bench) -> Iterator[str]:
    depth, steps, workers = (50, 300, 8) if bench.device == "cuda" else (18, 20, 0)
    hparams = {"resnet18": depth == 18, "resnet50_augmix": False, "backbone_weights": "none"}

    def flags() -> tuple[object, ...]:
        work = (
            "--dataset",
            "PACS",
            "--data_dir",
            bench.data_dir,
            "--steps",
            steps,
            "--hparams",
            json.dumps(hparams),
        )
        return (*work, "--output_dir", bench.new_folder())

    def ours(precision: str) -> Timing:
        return bench.ours("-m", "domainbed", "train", *flags(), "--precision", precision)

    # On a GPU upstream's convolutions are TF32, which is torch's default and not ours.
    precisions = ("fp32", "tf32", "bf16") if bench.device == "cuda" else ("fp32",)
    theirs, *timings = bench.interleaved(
        lambda: bench.upstream(_PATCHED, workers, *flags()), *(lambda p=p: ours(p) for p in precisions)
    )
    images = sum(path.is_file() for path in (bench.data_dir / "PACS").glob("*/*/*"))
    least = limit(bench.device, (3, 224, 224), hparams, steps * 96, 2 * images)
    for precision, timing in zip(precisions, timings):
        work = f"PACS ({images} images), ResNet-{depth}, {steps} steps, {precision}"
        yield row(work, theirs, timing, f"arithmetic limit of direct fp32 convolution {least:.3g} s")


def collect(bench: Bench) -> Iterator[str]:
    sweep = shutil.copytree(
        bench.upstream_checkout / "domainbed/misc/test_sweep_data", bench.scratch / "vlcs"
    )
    command = ("-m", "domainbed.scripts.collect_results", "--input_dir", sweep)
    theirs, ours = bench.interleaved(lambda: bench.upstream(*command), lambda: bench.ours(*command))
    yield row("`collect_results`, 200 records", theirs, ours)
