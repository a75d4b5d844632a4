"""Fit a model to one new person or site, from their data with or without labels, and write it as a new model."""

import sys
from pathlib import Path

from domainbed import catalog
from domainbed.errors import DomainBedError
from domainbed.hparams.declaring import parse_hparams
from domainbed.preparing.recipe import PREDICT_FLAGS, RECIPE_HELP
from domainbed.runs.config import FLAGS
from domainbed.scripts._command import Argv, Parser, add_plugins_flag, command, show
from domainbed.system.outputs import MODEL, check_no_stale_onnx, check_output


def _parser() -> Parser:
    parser = Parser("adapt", f"{__doc__} Files are read as `predict` reads them.")
    add = parser.add_argument
    add("model", type=Path, help="a file that `domainbed fit` or `export` wrote")
    add("input", type=Path, help="a file or a folder")
    add("--output", required=True, type=Path, metavar="NEW", help="the model file to write")
    add("--onnx", action="store_true", help="also write NEW with the ending .onnx, checked in onnxruntime")
    add(
        "--adaptation",
        default=catalog.DEFAULT_ADAPTATION,
        metavar="NAME",
        help=f"one from `domainbed list adaptations` ({catalog.DEFAULT_ADAPTATION})",
    )
    add("--hparams", metavar="JSON", help="a JSON object of the adaptation's hyperparameters")
    add("--together", action="store_true", help="adapt to several domains as if they were one")
    add("--ignore_labels", nargs="+", default=(), metavar="LABEL", help="leave out the examples with these")
    add("--device", default="auto", help=FLAGS["device"].help)
    add_plugins_flag(parser)
    add(
        "--backbone",
        help="for a model of frozen features or adapters: where its backbone is, if that has moved",
    )
    add("--recipe", metavar="FILE", help=RECIPE_HELP)
    parser.add_flags(PREDICT_FLAGS)
    return parser


@command
def main(argv: Argv) -> None:
    options = vars(_parser().parse(argv))
    path, source, output, as_onnx = (options.pop(name) for name in ("model", "input", "output", "onnx"))
    options["hparams"] = parse_hparams(options["hparams"])
    if output.suffix.lower() == ".onnx":
        raise DomainBedError(
            f"--output {output} would hold safetensors: end it in .safetensors, and add --onnx."
        )
    check_output(output, MODEL, inputs=[path, source])
    onnx_path = output.with_suffix(".onnx")
    if as_onnx:
        if onnx_path.resolve() == path.with_suffix(".onnx").resolve():
            raise DomainBedError(
                f"--onnx would write {onnx_path}, which is the original's: name another --output."
            )
    else:
        check_no_stale_onnx(output)

    from domainbed.deployment import onnx_export
    from domainbed.deployment.adapting import adaptation_line
    from domainbed.deployment.model import load

    if as_onnx:
        onnx_export.check_onnx(onnx_path)
    model = load(path, **{name: options.pop(name) for name in ("plugins", "device", "backbone")})
    new = model.adapt(source, **options)
    lines = [adaptation_line(new.description["adaptation"])]
    if as_onnx:
        lines.append(onnx_export.write_onnx(onnx_path, new))
    new.save(output)
    show([*lines, f"Wrote {output}. To measure it, predict on other data of the same domain."])


if __name__ == "__main__":
    sys.exit(main())
