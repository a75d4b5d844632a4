"""A sweep's records as one list, and grouped as selection methods take them."""

import os
from collections import defaultdict
from collections.abc import Iterable

from domainbed.errors import warn
from domainbed.lib.query import Q
from domainbed.model_selection.base import Record
from domainbed.results.records import read_records, run_folders

__all__ = ["get_grouped_records", "load_records"]

_GROUP_KEYS = ("trial_seed", "dataset", "algorithm", "test_env")


def load_records(path: str | os.PathLike[str]) -> Q:
    """Every record of a sweep, or of one run. Damaged lines are skipped with a warning."""
    loaded = Q()
    for folder in run_folders(path):
        records, problems = read_records(folder)
        for problem in problems:
            warn(problem)
        # Callers edit records one by one, so each gets its own `args` and `hparams`.
        for record in records:
            record.update({key: value.copy() for key, value in record.items() if isinstance(value, dict)})
        loaded += records
    return loaded


def get_grouped_records(records: Iterable[Record]) -> Q:
    """Dicts of trial_seed, dataset, algorithm, test_env and records. A record joins one per test env."""
    groups: defaultdict[tuple[object, ...], Q] = defaultdict(Q)
    for record in records:
        args = record["args"]
        for env in args["test_envs"]:
            groups[args["trial_seed"], args["dataset"], args["algorithm"], env].append(record)
    return Q({**dict(zip(_GROUP_KEYS, key)), "records": group} for key, group in groups.items())
