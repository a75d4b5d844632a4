"""Write the model behind a table cell, with its preprocessing and names, in a form that runs no code."""

import argparse
import sys
from pathlib import Path
from typing import Any

from domainbed.errors import DomainBedError, warn
from domainbed.features import backbone_lines
from domainbed.plugins import load_plugins
from domainbed.preparing.names import find_name
from domainbed.results.candidates import Choice
from domainbed.results.lookup import choice_in
from domainbed.results.sweep import Sweep
from domainbed.runs.folder import RunFolder
from domainbed.runs.staleness import Staleness, require_fresh
from domainbed.scripts._command import Argv, Parser, add_plugins_flag, command, show
from domainbed.scripts._reading_flags import add_include_flag
from domainbed.system.outputs import MODEL, check_output

_MOST_VERIFY_GAP = 0.02  # another device, or other batches for ARM and MTL, change a few predictions
_CELL_FLAGS = (
    "input_dir",
    "dataset",
    "algorithm",
    "test_env",
    "selection",
    "trial_seed",
    "compete",
    "verify",
)


def _parser() -> Parser:
    parser = Parser("export", __doc__)
    add = parser.add_argument
    add("--input_dir", help="a sweep's folder, or one run's")
    add("--dataset", help="needed if there are several")
    add("--algorithm", help="needed if there are several")
    add(
        "--test_env", help="the held-out environment's number or name, or `none` for runs that trained on all"
    )
    add(
        "--selection",
        help="the selection method (mixup_adversarial; for runs without its score, extrapolated or iid)",
    )
    add("--trial_seed", type=int, help="the trial (the first)")
    add("--compete", action="store_true", default=None, help="choose among the runs of all variants")
    add_include_flag(parser)
    add("--model_file", type=Path, help="export this model file of a run, instead of choosing one")
    add("--output", required=True, type=Path, metavar="MODEL", help="the file to write")
    add("--onnx", action="store_true", help="also write MODEL with the ending .onnx, checked in onnxruntime")
    add("--verify", action="store_true", default=None, help="measure the recorded test accuracy again")
    add("--data_dir", help="the training data, for --verify and for what `adapt` needs (the sweep's own)")
    add_plugins_flag(parser)
    return parser


@command
def main(argv: Argv) -> None:
    args = _parser().parse(argv)
    if args.model_file and (given := [name for name in _CELL_FLAGS if getattr(args, name) is not None]):
        raise DomainBedError(f"--model_file names the model itself: leave out --{given[0]}.")
    if not (args.model_file or args.input_dir):
        raise DomainBedError("give --input_dir, the sweep to choose from, or --model_file.")
    if args.output.suffix == ".onnx" and not args.onnx:
        raise DomainBedError(
            f"--output {args.output} would not be ONNX: add --onnx, or end it in .safetensors."
        )
    if args.output.suffix != ".onnx":
        check_output(args.output, MODEL, inputs=filter(None, [args.model_file]))
    if args.onnx:
        from domainbed.deployment.onnx_export import check_onnx

        check_onnx(args.output.with_suffix(".onnx"))
    load_plugins(args.plugins)
    _export(args, None if args.model_file else _choose(args))


def _choose(args: argparse.Namespace) -> Choice:
    sweep = Sweep.open(args.input_dir)
    cell = {name: getattr(args, name) for name in ("dataset", "algorithm", "test_env")}
    if None in cell.values():
        runs = [run for run in sweep.runs if run.has_records]
        found = {
            "dataset": {run.dataset for run in runs},
            "algorithm": {run.algorithm for run in runs},
            "test_env": {str(env) for run in runs for env in run.test_envs or ["none"]},
        }
        for name in (name for name, value in cell.items() if value is None):
            if len(found[name]) != 1:
                raise DomainBedError(f"give --{name}: {args.input_dir} has {', '.join(sorted(found[name]))}.")
            (cell[name],) = found[name]
    env = _test_env(cell["test_env"], sweep, cell["dataset"])
    return choice_in(
        sweep,
        cell["dataset"],
        cell["algorithm"],
        env,
        args.trial_seed,
        args.selection,
        bool(args.compete),
        include=args.include,
    )


def _test_env(word: str, sweep: Sweep, dataset: str) -> int | None:
    if word.lower() == "none":
        return None
    if word.isdecimal():
        return int(word)
    datasets = sweep.datasets
    if dataset not in datasets:
        raise DomainBedError(f"no run has dataset {dataset}; there are {', '.join(datasets) or 'none'}.")
    names = list(datasets[dataset].environments)
    if (place := find_name(word, names)) is None:
        numbered = ", ".join(f"{number} ({name})" for number, name in enumerate(names))
        raise DomainBedError(
            f"--test_env {word} is not an environment of {dataset}: give {numbered} or `none`."
        )
    return place


def _export(args: argparse.Namespace, choice: Choice | None) -> None:
    import torch

    from domainbed.deployment import onnx_export
    from domainbed.deployment.exporting import chosen_model, describe, with_sources
    from domainbed.deployment.model import Model
    from domainbed.formats.model_file import read_model_file, write_export
    from domainbed.system.devices import pick_device

    path, saved = chosen_model(choice) if choice else (args.model_file, read_model_file(args.model_file))
    manifest = RunFolder(path.parent).manifest()
    data_dir = args.data_dir or Staleness().data_dir(path.parent, manifest)
    if not choice:
        require_fresh(path.parent, args.include)
    description = describe(path, saved, choice, data_dir)
    # A step's file is named after the first method that chose it, which need not be this one.
    lines = _summary(path.parent if choice else path, description)
    if description["step"] == 0:
        warn("the model of step 0 is all but untrained: train for longer, or try another --selection.")
    if args.verify:
        measured = Model(saved, description, pick_device("auto")).test_accuracy(data_dir)
        lines.append(f"Measured again: {measured:.2%}")
        if abs(measured - description["test_accuracy"]) > _MOST_VERIFY_GAP:
            raise DomainBedError(
                f"the model now scores {measured:.2%}, and its run recorded {description['test_accuracy']:.2%}, "
                "so it is not exported. Check --plugins and --data_dir, or leave out --verify."
            )
    if args.onnx:
        model = Model(saved, description, torch.device("cpu"))
        lines.append(onnx_export.write_onnx(args.output.with_suffix(".onnx"), model))
    if args.output.suffix != ".onnx":
        write_export(
            args.output, with_sources(saved, description, data_dir, pick_device("auto")), description
        )
        lines.append(f"Wrote {args.output}")
    show(lines)


def _summary(path: Path, about: dict[str, Any]) -> list[str]:
    lines = [f"{about['algorithm']} on {about['dataset']}{' (simulated)' * about['simulated']}, from {path}"]
    if about["selection"]:
        lines.append(f"Chosen by {about['selection']} in trial {about['trial_seed']}: step {about['step']}")
    if about["test_accuracy"] is not None:
        lines.append(
            f"Recorded accuracy on test environment {about['test_env']}: {about['test_accuracy']:.2%}"
        )
    return [*lines, *backbone_lines(about), f"Retrain it with: {about['retrain_command']}"]


if __name__ == "__main__":
    sys.exit(main())
