"""What is checked before the first job. The functions that import torch or plugins run in a worker."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Sequence
from importlib.metadata import entry_points
from pathlib import Path

from domainbed import catalog
from domainbed.errors import DomainBedError, warn_once
from domainbed.hparams.declaring import parse_hparams
from domainbed.hparams.search import parse_search
from domainbed.plugins import load_plugins
from domainbed.registry import REGISTRIES, is_built_in
from domainbed.runs.config import TrainConfig, check_test_envs
from domainbed.runs.folder import DONE, RECORDS
from domainbed.runs.staleness import Staleness
from domainbed.runs.starting_sweep import StartingSweep, is_sweep
from domainbed.sweeping.definition import RUN_FLAGS, Definition
from domainbed.sweeping.jobs import PlannedJob
from domainbed.sweeping.workers import Workers
from domainbed.system.documents import parse_json


def with_names_checked(definition: Definition, workers: Workers) -> Definition:
    """The definition, ready to be planned: it knows how many environments each dataset has."""
    if _catalog_suffices(definition):
        for name in definition.datasets:
            check_test_envs(definition.test_envs or [], name, catalog.DATASETS[name].environments)
        return definition
    if definition.names_checked and not _domains_changed(definition):
        return definition
    n_environments = workers.call(_count_environments, definition, directory=definition.directory)
    return dataclasses.replace(definition, n_environments=n_environments, names_checked=True)


def _catalog_suffices(definition: Definition) -> bool:
    """Built-in names, and no request for a single source: no built-in algorithm needs more than two."""
    if definition.run.get("plugins") or os.environ.get("DOMAINBED_PLUGINS"):
        return False  # a plugin's class may take a built-in's name
    if entry_points(group="domainbed.plugins"):
        return False
    if set(definition.algorithms) - set(catalog.ALGORITHMS) or set(definition.datasets) - set(
        catalog.DATASETS
    ):
        return False
    return all(definition.chosen_sources(n) != 1 for n in definition.n_environments.values())


def _domains_changed(definition: Definition) -> bool:
    """Whether a dataset was prepared again, with another number of domains than the sweep remembers."""
    for name in definition.datasets:
        if name not in definition.n_environments:
            return True
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
            description = Path(definition.directory, definition.run["data_dir"], name, "dataset.json")
            if len(parse_json(description.read_bytes())["environments"]) != definition.n_environments[name]:
                return True
    return False


def _count_environments(definition: Definition) -> dict[str, int]:
    """Refuse unknown names and too few sources, and return each dataset's number of environments."""
    from domainbed import algorithms, datasets
    from domainbed.datasets.base import REGISTRY as DATASETS

    load_plugins(definition.run.get("plugins", ()))
    needs = {
        name: getattr(algorithms.get_algorithm_class(name), "MIN_SOURCE_DOMAINS", 1)
        for name in definition.algorithms
    }
    n_environments = {}
    for dataset in definition.datasets:
        environments = datasets.find_dataset(
            DATASETS.full_name(dataset), definition.run["data_dir"]
        ).ENVIRONMENTS
        if not environments:
            raise DomainBedError(
                f"{dataset} has no ENVIRONMENTS: to sweep it, list its domains' names there."
            )
        check_test_envs(definition.test_envs or [], dataset, environments)
        sources = definition.chosen_sources(len(environments))
        if short := [name for name, needed in needs.items() if sources is not None and sources < needed]:
            raise DomainBedError(
                f"at least {needs[short[0]]} source domains are needed by {', '.join(short)}, and this sweep "
                f"leaves {sources} of {dataset}: hold out fewer, or choose --algorithms such as ERM and ADS."
            )
        n_environments[dataset] = len(environments)
    return n_environments


def check_configs(jobs: Sequence[PlannedJob], workers: Workers, halves: bool = False) -> None:
    """Check the plugins and hyperparameters of each algorithm on each dataset."""
    by_directory: dict[str, list[TrainConfig]] = {}
    fewest_sources_first = sorted(jobs, key=lambda job: -len(job.args["test_envs"]))
    for job in _one_per(fewest_sources_first, "dataset", "algorithm", *RUN_FLAGS):
        by_directory.setdefault(job.directory, []).append(job.config)
    for directory, configs in by_directory.items():
        workers.call(_resolve, configs, halves, directory=directory)


def _resolve(configs: Sequence[TrainConfig], halves: bool) -> None:
    from domainbed.training.resolving import resolve_config

    for config in configs:
        resolved = resolve_config(config)
        dataset = resolved.dataset_class
        if idle := _idle_in_grid(config, resolved.algorithm_class, dataset):
            warn_once(
                f"{config.algorithm} has no {min(idle)}, so it trains alike at each of that grid's values. "
                "To spare that, give the grid to a variant."
            )
        steps = config.steps or int(getattr(dataset, "N_STEPS", 5001))
        if halves and (config.checkpoint_freq or int(getattr(dataset, "CHECKPOINT_FREQ", 100))) >= steps - 1:
            raise DomainBedError(
                f"--halving stops draws at checkpoints, and {steps} steps on {config.dataset} have none between "
                "the first and the last: lower --checkpoint_freq, to about a tenth of the steps."
            )
        for sample in parse_search(config.search).samples():
            hparams = parse_hparams(config.hparams) | sample
            # Without the job's folder, where a run that has begun would be spared some checks.
            resolve_config(dataclasses.replace(config, hparams=hparams, output_dir=os.devnull))


def _idle_in_grid(config: TrainConfig, algorithm: type, dataset: type) -> set[str]:
    """The grid's hyperparameters that only other algorithms have."""
    from domainbed.hparams.resolving import dataset_traits, declared_hparams, names_declared_by

    grid = parse_search(config.search).grid
    if not grid or not is_built_in(algorithm):  # a user's class may read what it never declares
        return set()
    traits = dataset_traits(config.dataset, dataset)
    own = names_declared_by([], traits) | declared_hparams(algorithm, traits).keys()
    return (names_declared_by(REGISTRIES["algorithm"].classes(), traits) - own) & grid.keys()


def check_starts(jobs: Sequence[PlannedJob]) -> None:
    """Under `--init_from` a sweep, each job that has not begun needs its own run there, finished and fresh."""
    staleness = Staleness()
    open_sweep = functools.cache(lambda path: StartingSweep(path) if is_sweep(path) else None)
    starting = (job for job in jobs if job.args.get("init_from"))
    # A job that has records resumes, unless it is done and so is here for --rerun_stale.
    new = [job for job in starting if job.folder.file_names() & {RECORDS, DONE} != {RECORDS}]
    for job in _one_per(new, "init_from", "dataset", "test_envs", "trial_seed"):
        given = job.args["init_from"]
        if not (sweep := open_sweep(Path(job.directory, os.path.expanduser(given)))):
            continue
        if job.folder.path.parent.resolve() in map(Path.resolve, sweep.folders):
            raise DomainBedError(f"--init_from {given} would hold these jobs too: use another --output_dir.")
        run = sweep.run_for(job.args)
        if changes := staleness.changes(run.path, run.manifest()):
            raise DomainBedError(
                f"--init_from needs {run.path}, which is stale: {changes[0]}. Resume its sweep with --rerun_stale."
            )


def check_data(jobs: Sequence[PlannedJob], workers: Workers) -> None:
    """Build each dataset once, which also fills its caches before jobs would race to."""
    for job in _one_per(jobs, "dataset", "data_dir", "split_by", "init_from"):
        workers.call(_rehearse, job.config, directory=job.directory)


def _rehearse(config: TrainConfig) -> None:
    from domainbed.training.run import rehearse

    rehearse(config)


def data_fingerprint(config: TrainConfig) -> str | None:
    from domainbed.training.data import load_data
    from domainbed.training.resolving import resolve_config

    resolved = resolve_config(config)
    return load_data(config, resolved.dataset_class, dict(resolved.hparams)).attribute("data_fingerprint")


def _one_per(jobs: Sequence[PlannedJob], *names: str) -> list[PlannedJob]:
    firsts: dict[str, PlannedJob] = {}
    for job in jobs:
        firsts.setdefault(str([job.directory, *map(job.args.get, names)]), job)
    return list(firsts.values())
