"""Sweep baselines and the guided algorithms on simulated sensor data, and print the tables."""

import shlex
import sys
from pathlib import Path

from domainbed.errors import note
from domainbed.scripts import collect_results, sweep
from domainbed.scripts._command import Argv, Parser, command


@command
def main(argv: Argv) -> int:
    parser = Parser("demo", f"{__doc__} Other flags are passed on to `domainbed sweep launch`.")
    parser.add_argument("--output_dir", default="demo_output", help="the sweep's folder (demo_output)")
    args, others = parser.parse_known_args(argv)
    # In a file, so that the user's flags override it as they do any sweep file.
    launch = ["launch", str(Path(__file__).with_name("demo.toml")), "--output_dir", args.output_dir, *others]
    collect = [
        "--input_dir",
        args.output_dir,
        "--selection",
        "iid",
        "mixup",
        "adversarial",
        "mixup_adversarial",
    ]
    for name, script, arguments in (("sweep", sweep, launch), ("collect_results", collect_results, collect)):
        note(f"\n$ domainbed {name} {shlex.join(arguments)}")
        if status := script.main(arguments):
            return status
    note(
        "\nThe data is simulated and the runs are short: this shows the tools, not which method is best.\n"
        f"For curves and intervals: domainbed report --input_dir {shlex.quote(args.output_dir)}"
    )
    return 0


if __name__ == "__main__":
    sys.exit(main())
