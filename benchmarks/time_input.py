"""Print the seconds that some input work takes on one core, in whichever `domainbed` is on the path.

python time_input.py DATA_DIR augmented|plain|mnist
"""

import sys
import time
from collections.abc import Callable

import torch

from domainbed import datasets, hparams_registry


def seconds(work: Callable[[int], object], times: int) -> float:
    started = time.perf_counter()
    for turn in range(times):
        work(turn)
    return (time.perf_counter() - started) / times


def per_image(root: str, augmented: bool) -> float:
    torch.set_num_threads(1)
    environment = datasets.PACS(root, [0], hparams_registry.default_hparams("ERM", "PACS"))[int(augmented)]
    batches = torch.randint(len(environment), (20, 32), generator=torch.Generator().manual_seed(0))

    def batch(turn: int) -> object:
        if not hasattr(environment, "load"):
            return torch.stack([environment[index][0] for index in batches[turn].tolist()])
        seed = turn if augmented else None
        return environment.finish(environment.load(batches[turn], seed), seed)

    if hasattr(environment, "load"):
        from domainbed.training.numerics import keep_freed_memory

        keep_freed_memory()  # as in a run
    seconds(batch, 2)
    return seconds(batch, len(batches)) / batches.shape[1]


root, what = sys.argv[1:]
if what == "mnist":
    print(seconds(lambda _: datasets.RotatedMNIST(root, [0], {}), 1))
else:
    print(per_image(root, what == "augmented"))
