"""Find the best model for a dataset, estimate its score on a new domain, and write it with a report."""

import shlex
import sys
import time
from pathlib import Path

from tqdm import tqdm

from domainbed.catalog import METRICS
from domainbed.errors import DomainBedError
from domainbed.flags import parse_duration, parse_test_envs
from domainbed.hparams.declaring import parse_hparams
from domainbed.runs.config import FLAGS
from domainbed.scripts._command import Argv, Parser, add_plugins_flag, command, show
from domainbed.sweeping.definition import LAUNCH_FLAGS, Settings
from domainbed.sweeping.folder import SweepFolder
from domainbed.system import atomic
from domainbed.system.outputs import MODEL, MODEL_REPORT, check_no_stale_onnx, check_output


def _parser() -> Parser:
    parser = Parser("fit", __doc__)
    add = parser.add_argument
    add("--data_dir", help="the folder that holds the datasets")
    add("--dataset", required=True, help="a name from `domainbed list`, or one made by `domainbed prepare`")
    add(
        "--output",
        required=True,
        type=Path,
        metavar="MODEL",
        help="the file to write, such as model.safetensors",
    )
    add("--onnx", action="store_true", help="also write MODEL with the ending .onnx, checked in onnxruntime")
    add(
        "--metric",
        choices=list(METRICS),
        help="what to choose and report by (accuracy; balanced_accuracy if a class is over 5 times another's size)",
    )
    add(
        "--recall",
        metavar="[CLASS=]SHARE",
        help="set the threshold so as to find this share of the class (the rarest), as in 0.9",
    )
    add("--report", type=Path, metavar="FILE", help="the page to write (MODEL, ending in .html)")
    add(
        "--work_dir",
        type=Path,
        metavar="DIR",
        help="for the runs, from which it resumes (MODEL, ending in _runs)",
    )
    add("--budget", metavar="TIME", help="shorten the work to take this long: 90, 10m, 2h (none)")
    add(
        "--skip_estimate",
        action="store_true",
        help="hold no domain out: a quarter of the work, and no calibration",
    )
    add(
        "--test_envs",
        nargs="+",
        default=["none"],
        metavar="N",
        help="keep these out of everything, and test on them",
    )
    add("--recipes", nargs="+", default=(), metavar="NAME", help="try only these (all that suit the data)")
    add("--steps", type=int, help="of a full run (1,001; 1,501 for most sensor windows)")
    add("--seed", type=int, default=0, help="another value gives other splits, first weights and batches (0)")
    add("--hparams", metavar="JSON", help="a JSON object of hyperparameters for every network")
    add("--device", default="auto", help=FLAGS["device"].help)
    add_plugins_flag(parser)
    parser.add_flags(
        {
            name: flag
            for name, flag in LAUNCH_FLAGS.items()
            if name not in ("detach", "skip_data_check", "halving")
        }
    )
    return parser


@command
def main(argv: Argv) -> None:
    started, words = time.monotonic(), list(sys.argv[1:] if argv is None else argv)
    flags = _parser().parse(words)
    output = flags.output
    check_output(output, MODEL)
    if output.suffix.lower() in (".onnx", ".pkl", ".html"):
        raise DomainBedError(f"--output {output} would hold safetensors: end it in .safetensors.")
    page = flags.report or output.with_suffix(".html")
    work_dir = flags.work_dir or output.with_name(f"{output.stem}_runs")
    if len({path.resolve() for path in (output, page, work_dir)}) < 3:
        raise DomainBedError("--output, --report and --work_dir need different names.")
    check_output(page, MODEL_REPORT, "--report")
    if work_dir.is_file():
        raise DomainBedError(f"--work_dir {work_dir} is a file: give a folder.")
    if not all(
        each.variant.startswith(("timing_", "race_", "final_"))
        for each in SweepFolder(str(work_dir)).definitions()
    ):
        raise DomainBedError(f"--work_dir {work_dir} holds another sweep: give a folder of its own.")
    options = {
        "budget": parse_duration(flags.budget, "--budget"),
        "test_envs": parse_test_envs(flags.test_envs),
        "hparams": parse_hparams(flags.hparams),
        "settings": Settings().updated(vars(flags)),
        "command": shlex.join(["domainbed", "fit", *words]),
        **{
            name: getattr(flags, name)
            for name in (
                "data_dir",
                "dataset",
                "steps",
                "seed",
                "skip_estimate",
                "metric",
                "recall",
                "device",
                "plugins",
            )
        },
    }

    import torch

    from domainbed.deployment import onnx_export
    from domainbed.deployment.model import Model
    from domainbed.fitting import report
    from domainbed.fitting.procedure import fit
    from domainbed.fitting.task import Task
    from domainbed.formats.model_file import write_export

    if flags.onnx:
        onnx_export.check_onnx(output.with_suffix(".onnx"))
    else:
        check_no_stale_onnx(output)
    saved, description = fit(Task(**options, candidate_names=flags.recipes, work_dir=work_dir), started)
    check_output(page, MODEL_REPORT, "--report")  # again: hours may have passed
    lines = list(report.summary_lines(description))
    if flags.onnx:
        model = Model(saved, description, torch.device("cpu"))
        lines.append(onnx_export.write_onnx(output.with_suffix(".onnx"), model))
    write_export(output, saved, description)
    atomic.write_text(page, report.page(description, output.name))
    took = tqdm.format_interval(time.monotonic() - started)
    show([*lines, f"Wrote {output} and {page} in {took}. The runs are in {work_dir}."])


if __name__ == "__main__":
    sys.exit(main())
