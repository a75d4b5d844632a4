"""`domainbed NAME` runs `python -m domainbed.scripts.NAME`."""

import importlib
import sys
from collections.abc import Sequence

from domainbed.errors import note, suggestion
from domainbed.version import __version__

_COMMANDS = {
    "demo": "sweep the main algorithms on simulated sensor data and print the tables",
    "doctor": "try every algorithm on this machine's GPU or CPU, and time it",
    "download": "get and prepare benchmark datasets",
    "prepare": "make a dataset from your own recordings, tables, arrays or images",
    "fit": "find the best model for a dataset, and estimate its accuracy on a new domain",
    "list": "show the algorithms, datasets, selection methods and presets",
    "train": "train one model",
    "train_autolr": "train in two stages with ERM++'s automatic learning rate",
    "sweep": "launch, resume, inspect or clean up a sweep",
    "collect_results": "print a sweep's tables",
    "list_top_hparams": "rank the runs behind a table cell",
    "report": "write a sweep's report as one HTML file",
    "ensemble": "combine the runs behind each table cell into one model",
    "export": "write the model behind a table cell",
    "extract": "write a model's features and logits, by domain, to an .npz file",
    "predict": "apply an exported model to new data",
    "adapt": "fit an exported model to one new person or site",
    "adapt_sweep": "measure what adapting to the target gains on a sweep's models",
    "check_algorithm": "run the contract suite on an algorithm",
    "save_images": "save sample pictures of each environment",
}


def main(argv: Sequence[str] | None = None) -> int:
    name, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name == "--version":
        print(f"domainbed {__version__}")
        return 0
    if name in ("-h", "--help", "help"):
        print("usage: domainbed COMMAND [--help] ...\n")
        print("\n".join(f"  {command:<18}{summary}" for command, summary in _COMMANDS.items()))
        return 0
    if name not in _COMMANDS:
        note(f"error: unknown command {name!r}.{suggestion(name, _COMMANDS)} See `domainbed --help`.")
        return 2
    return importlib.import_module(f"domainbed.scripts.{name}").main(arguments)


if __name__ == "__main__":
    sys.exit(main())
