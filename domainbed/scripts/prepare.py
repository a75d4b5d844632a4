"""Make a dataset from your own recordings, tables, arrays or images, for --dataset NAME to find."""

import shlex
import sys
from pathlib import Path
from typing import Any

from domainbed.errors import DomainBedError
from domainbed.features import PRECISIONS, Embedding
from domainbed.flags import pairs
from domainbed.hparams.defaults import PROMPT
from domainbed.preparing.recipe import FLAGS, RECIPE_HELP, read_recipe
from domainbed.scripts._command import Argv, Parser, command, given, show

_OF_FEATURES = ("backbone_weights", "image_size", "precision", "views", "device", "prompts", "class_texts")


def _parser() -> Parser:
    parser = Parser("prepare", __doc__)
    add = parser.add_argument
    add(
        "source",
        type=Path,
        help="a table or an .npz file, or a folder of them or of images; with --features also a dataset's name",
    )
    add("--name", required=True, help="what to call the dataset")
    add("--data_dir", required=True, type=Path, help="the folder that holds your datasets")
    add("--overwrite", action="store_true", help="replace a dataset of this name, once the new one is whole")
    add("--recipe", metavar="FILE", help=RECIPE_HELP)
    parser.add_flags(FLAGS)
    add(
        "--features",
        metavar="BACKBONE",
        help="embed images with this frozen model: a timm name, hf:NAME or a weights file",
    )
    add("--backbone_weights", metavar="FILE", help="weights for the architecture that --features names")
    add("--image_size", type=int, metavar="PIXELS", help="the side to which --features resizes images (224)")
    add("--precision", choices=PRECISIONS, help="of the arithmetic of --features (fp32)")
    add("--views", type=int, metavar="N", help="also embed N augmented copies of each image, to train on (0)")
    add(
        "--prompts",
        nargs="+",
        metavar="TEXT",
        help=f'for a head from text, with {{}} for the class ("{PROMPT}")',
    )
    add(
        "--class_texts",
        nargs="+",
        metavar="LABEL=WORDS",
        help="what to call classes in the prompts (their labels)",
    )
    add("--device", help="for --features: cpu, cuda, cuda:N or mps (auto)")
    return parser


@command
def main(argv: Argv) -> None:
    args = _parser().parse(argv)
    typed, written = given(args, FLAGS), read_recipe(args.recipe) if args.recipe else {}
    if len(typed.get("channels", ())) == 1:
        typed["channels"] = typed["channels"][0].split(",")
    if "accept" in written:  # it adds to a recipe's, where other flags override
        typed["accept"] = [*FLAGS["accept"].checked("accept", written["accept"]), *typed.get("accept", ())]
    options = written | typed
    flags = {name: value for name in _OF_FEATURES if (value := getattr(args, name)) is not None}
    if flags and args.features is None:
        raise DomainBedError(f"--{min(flags)} is for embedding images: give --features too.")

    from domainbed.preparing.writing import check_name, prepare

    check_name(args.name)
    folder = args.data_dir / args.name
    if args.features is None:
        lines = prepare(args.source, folder, options, args.overwrite)
    else:
        from domainbed.features.embedder import prepare_features

        running: dict[str, Any] = {
            name: flags.pop(name) for name in ("views", "device", "prompts") if name in flags
        }
        running["described"] = pairs("class_texts", flags.pop("class_texts", ()), "n01=dog")
        embedding = Embedding(args.features, **flags)
        lines = prepare_features(args.source, folder, options, embedding, overwrite=args.overwrite, **running)
    train = ["domainbed", "train", "--data_dir", str(args.data_dir), "--dataset", args.name]
    fit = ["domainbed", "fit", *train[2:], "--output", "model.safetensors"]
    show([*lines, "", f"Get a model with: {shlex.join(fit)}", f"Train on it with: {shlex.join(train)}"])


if __name__ == "__main__":
    sys.exit(main())
