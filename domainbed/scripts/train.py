"""Train one model. Started again on an unfinished folder, it resumes."""

import sys

from domainbed.scripts._command import Argv, command
from domainbed.scripts._train_flags import parse_train_flags


@command
def main(argv: Argv) -> None:
    config = parse_train_flags("train", __doc__, argv)
    from domainbed.training.run import train  # after the flags, so that a typo does not wait for torch

    train(config)


if __name__ == "__main__":
    sys.exit(main())
