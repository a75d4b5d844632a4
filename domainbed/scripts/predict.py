"""Apply an exported model to new recordings, tables, arrays or images, and write the predictions as CSV."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from domainbed.errors import DomainBedError, counted, warn
from domainbed.preparing.names import listing
from domainbed.preparing.recipe import PREDICT_FLAGS, RECIPE_HELP
from domainbed.runs.config import FLAGS
from domainbed.scripts._command import Argv, Parser, add_plugins_flag, command, show
from domainbed.system.outputs import PICTURE, PREDICTIONS, SEGMENTS, check_output

_CSV = ("", ".csv", ".txt")
_ENDINGS = {"output": _CSV, "segments": _CSV, "plot": (".png", ".pdf", ".svg")}
_KINDS = {"output": PREDICTIONS, "segments": SEGMENTS, "plot": PICTURE}


def _parser() -> Parser:
    parser = Parser(
        "predict", f"{__doc__} Files are read as the model's dataset was prepared, but for these flags."
    )
    add = parser.add_argument
    add("model", type=Path, help="a file that `domainbed fit` or `export` wrote")
    add("input", type=Path, help="a file or a folder")
    add("--output", type=Path, metavar="FILE", help="write each example's prediction here, as CSV")
    add("--device", default="auto", help=FLAGS["device"].help)
    add_plugins_flag(parser)
    add("--recipe", metavar="FILE", help=RECIPE_HELP)
    parser.add_flags(PREDICT_FLAGS)
    add(
        "--segments",
        type=Path,
        metavar="FILE",
        help="write a recording's stretches of one class here, as CSV",
    )
    add("--plot", type=Path, metavar="FILE", help="draw those stretches over the signal: .png, .pdf or .svg")
    add(
        "--smoothing",
        type=float,
        metavar="WINDOWS",
        help="absorb stretches shorter than this many windows (1.5)",
    )
    add(
        "--min_confidence",
        type=float,
        default=0.0,
        metavar="P",
        help="call what is less likely than this `unsure`",
    )
    add(
        "--backbone",
        help="for a model of frozen features or adapters: its backbone's weights file or hf:FOLDER, if that has moved",
    )
    return parser


@command
def main(argv: Argv) -> None:
    options = vars(_parser().parse(argv))
    model_path, source, smoothing = (options.pop(name) for name in ("model", "input", "smoothing"))
    outputs = {name: path for name in _ENDINGS if (path := options.pop(name))}
    _check_outputs(outputs, [model_path, source])
    if smoothing is not None and outputs.keys() == {"output"}:
        raise DomainBedError("--smoothing is for --segments and --plot: give one of them.")

    from domainbed.deployment.model import load
    from domainbed.deployment.predicting import Predictions, write_csv
    from domainbed.deployment.segments import SMOOTHING, Plot, Segmenter

    model = load(model_path, **{name: options.pop(name) for name in ("plugins", "device", "backbone")})
    of_images = model.description["preprocessing"]["kind"] in ("images", "features")
    for name in () if of_images else ("output", "segments"):
        if name in outputs and outputs[name].resolve().is_relative_to(source.resolve()):
            raise DomainBedError(
                f"--{name} {outputs[name]} would be read as data the next time: put it outside {source}."
            )
    predictions = Predictions(model, **options)
    if outputs.keys() & {"segments", "plot"}:
        segmenter = Segmenter(predictions, SMOOTHING if smoothing is None else smoothing)
    if "plot" in outputs:
        plot = Plot(predictions, segmenter)

    written = []
    if path := outputs.get("output"):
        predictions.write(source, path)
        written.append(f"Wrote {counted(len(predictions), 'prediction')} to {path}")
    else:
        predictions.make(source)
    if path := outputs.get("segments"):
        write_csv([segments := segmenter.table()], path)
        written.append(f"Wrote {counted(len(segments), 'segment')} to {path}")
    if path := outputs.get("plot"):
        plot.draw(path)
        written.append(f"Wrote {path}")
    _summarise(model.description, predictions.figures(), written)


def _check_outputs(outputs: Mapping[str, Path], inputs: list[Path]) -> None:
    if not outputs:
        raise DomainBedError("give a file to write: --output, --segments or --plot.")
    if len({path.resolve() for path in outputs.values()}) < len(outputs):
        raise DomainBedError(f"--{' and --'.join(outputs)} need different files.")
    for name, path in outputs.items():
        if path.suffix.lower() not in _ENDINGS[name] and not path.is_dir():
            holds = "a picture: end it in .png, .pdf or .svg" if name == "plot" else "CSV: end it in .csv"
            raise DomainBedError(f"--{name} {path} would hold {holds}.")
        check_output(path, _KINDS[name], f"--{name}", inputs)


def _summarise(description: Mapping[str, Any], found: Mapping[str, Any], written: list[str]) -> None:
    from domainbed.deployment.adapting import adaptation_line

    if found.get("unknown_labels"):
        warn(f"not scored, as the model has no such class: {listing(found['unknown_labels'])}.")
    if description["simulated"]:
        warn("this model was trained on simulated data.")
    if (description.get("estimate") or {}).get("beats_baseline") is False:
        warn("on new domains this model did no better than always giving the commonest class.")
    lines = [*found["notes"], *written]
    if account := description.get("adaptation"):
        lines.insert(0, adaptation_line(account))
    if rate := description["preprocessing"].get("rate_hz"):
        lines.insert(0, f"The model expects {rate:g} rows a second, in the units of {description['dataset']}")
    if "unsure" in found:
        rest = (
            f"; accuracy on the others {found['accuracy_when_sure']:.2%}"
            if "accuracy_when_sure" in found
            else ""
        )
        lines.append(f"Predictions below --min_confidence: {found['unsure']:,}{rest}")
    if "accuracy" in found:
        lines.append(
            f"Accuracy {found['accuracy']:.2%}, macro-F1 {found['macro_f1']:.2%}, on {found['scored']:,} with labels"
        )
    if "accuracy" in found and description.get("decision"):
        recalls = found["recalls"]
        each = listing(f"{name} {share:.1%}" for name, share in recalls.items())
        lines.append(f"Balanced accuracy {sum(recalls.values()) / len(recalls):.2%}, from the recalls {each}")
    show(lines)


if __name__ == "__main__":
    sys.exit(main())
