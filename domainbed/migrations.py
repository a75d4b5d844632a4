"""Turning what earlier releases and DomainBed stored into today's form, as it is opened.

Other modules only give a default to a key that may be absent. The files themselves are left as they are.
"""

import importlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from domainbed import catalog
from domainbed.hparams.defaults import PAPERS_OPTD

Json = dict[str, Any]

# What a run used before these hyperparameters existed, where that is not their default.
FORMER_HPARAMS = PAPERS_OPTD | {"backbone_statistics": "imagenet"}
FORMER_EMBEDDING = {"joint": False, "resample": 2}
_ALWAYS_OURS = ("ParetoERM", "ParetoDANN", "ParetoCORAL", "ParetoADS", "ParetoGuided")
# Record keys, each with the one that its selection method read before it existed. The two never compete.
FORMER_SCORES = {"hardest_mix_score": "mixup_adv_score"}


def scores_newer_than(record: Mapping[str, Any]) -> frozenset[str]:
    """What must be left out of any record that is compared with this one."""
    return frozenset(key for key, former in FORMER_SCORES.items() if former in record and key not in record)


def without(record: Json, scores: frozenset[str]) -> Json:
    return {key: value for key, value in record.items() if key not in scores} if scores else record


def run_args(args: Mapping[str, Any]) -> Json:
    """A stored run's flags. DomainBed always splits by example, and does not say so."""
    return {**args, "split_by": args.get("split_by") or "example"}


def manifest(stored: Json) -> Json:
    """The contents of a run.json."""
    if dataset := stored.get("dataset"):
        dataset["simulated"] = bool(dataset.get("simulated"))
    return stored | {"args": run_args(stored["args"]), "origin": origin_of(stored)}


def origin_of(stored: Mapping[str, Any]) -> Json:
    """The first release kept only the plugins' hashes, and the fingerprint of all data but images."""
    if stored.get("origin"):
        return stored["origin"]
    args, dataset = stored["args"], stored.get("dataset") or {}
    prepared = None
    is_store = (dataset.get("preprocessing") or {}).get("kind") in ("windows", "table", "arrays")
    if is_store and re.fullmatch("[0-9a-f]{64}", dataset.get("fingerprint") or ""):
        folder = store_folder(args["dataset"], stored.get("hparams") or {})
        prepared = {"folder": folder, "fingerprint": dataset["fingerprint"]}
    return {
        "directory": os.getcwd(),
        "folder": os.path.abspath(args.get("output_dir") or ""),
        "sources": {
            name: {"sha256": sha, "plugin": name} for name, sha in (stored.get("plugins") or {}).items()
        },
        "prepared": prepared,
    }


def store_folder(dataset: str, hparams: Mapping[str, Any]) -> str:
    return f"{dataset}/{hparams['pamap2_missing']}" if "pamap2_missing" in hparams else dataset


def begun_run(opened: Json | None, records: Sequence[Json]) -> Json:
    """All that resuming reads of a run.json. DomainBed writes none, so its first record stands in."""
    first = {"args": {"dataset": ""} | records[0].get("args", {}), "hparams": records[0].get("hparams")}
    run = opened or manifest(first)
    # The first release did not record checkpoint_freq. The second record shows it, unless it is the last.
    second = records[1].get("step", 0) if records[1:] else 0
    every = run.get("checkpoint_freq") or (second if 0 < second < (run.get("steps") or 0) - 1 else None)
    # A run keeps its split in any case, so that this default has changed is no news.
    defaults = {name: value for name, value in (run.get("flag_defaults") or {}).items() if name != "split_by"}
    return run | {"checkpoint_freq": every, "flag_defaults": defaults, "hparams": run.get("hparams") or {}}


def sweep_folder(sweep: Path, memory: Json, definition: Json, output_dirs: Iterator[str]) -> str:
    """Where a sweep was. The first release's sweep.json does not say, but a job's --output_dir tells."""
    if memory.get("folder"):
        return memory["folder"]
    directory, here = definition["directory"], Path(os.path.abspath(sweep))
    if output_dir := next(output_dirs, None):
        return os.path.normpath(
            os.path.join(directory, output_dir, "../.." if definition["variant"] else "..")
        )
    if here.is_relative_to(Path.cwd()) and not here.is_relative_to(directory):
        return os.path.join(directory, os.path.relpath(here))  # as if this were the working directory again
    return str(here)


def preset_of(dataset: str, logged: Mapping[str, Any]) -> str | None:
    """DomainBed gained `resnet50_augmix` with its present network; logs without it used that of its paper."""
    entry = catalog.DATASETS.get(dataset)
    is_old = logged and "resnet50_augmix" not in logged and entry and entry.family == "large_images"
    return "domainbed2020" if is_old else None


def model_hparams(saved: Mapping[str, Any]) -> Json:
    """A model file's hyperparameters. DomainBed's files, which have no version, mean some of them otherwise."""
    hparams = dict(saved["model_hparams"])
    if "format_version" not in saved:
        if hparams.setdefault("resnet50_augmix", False):
            hparams["resnet18"] = False  # DomainBed ignores it then, and trains the ResNet-50
        hparams.setdefault("standardize", False)  # DomainBed's MLP does not
    return hparams


def newer_tensors(state: Mapping[str, Any]) -> Json:
    """What to put into an algorithm's state. A leaf of our trees once had a single vote, of no stated weight."""
    if not state.keys() >= {"roots", "thresholds", "branches", "votes"} or "values" in state:
        return {}
    votes = state["votes"][:, None]
    return {"votes": votes, "values": state["thresholds"].new_ones(votes.shape)}


def meant_a_users_class(args: Mapping[str, Any], module: str, lacks_our_hparams: bool) -> bool:
    """Whether a stored plain name meant a class of the user's, perhaps the one that `module` defines today.

    Until we had a SAM, a LogisticRegression or the like, or a guided form, a user's was stored under that name.
    """
    name = args["algorithm"]
    is_guided = name.startswith("Pareto") and name not in _ALWAYS_OURS
    was_open = is_guided or name in (
        *catalog.PEER_ALGORITHMS,
        *catalog.ONE_STEP_ALGORITHMS,
    )
    loaded = {Path(each).stem if each.endswith(".py") else each for each in args.get("plugins") or ()}
    return was_open and (lacks_our_hparams or module in loaded)


# resume.pt names classes and functions by their modules. Add a line when you move one that it can hold:
# a whole module, or "module:name".
MOVED = {
    **{
        f"domainbed.algorithms.{folder}{old}": f"domainbed.{new}"
        for folder in ("", "_utils.")
        for new, olds in (
            ("algorithms._utils.steps", ("steps", "gradients", "metrics", "pairing")),
            ("algorithms._utils.optimizers", ("optimizers", "lars", "schedules")),
            ("algorithms._utils.distances", ("distances", "contrastive")),
            ("algorithms._utils.pareto_guide", ("pareto_guide", "optd")),
            ("algorithms.pareto", ("pareto_variants", "pareto_ads", "guided_forms")),
            ("guidance.pool", ("source_access",)),
        )
        for old in olds
    },
    "domainbed.algorithms.summary_trees": "domainbed.algorithms.classical",
    "domainbed.guidance.mixes": "domainbed.guidance.mixup",
    **{f"domainbed.{name}": f"domainbed.system.{name}" for name in ("atomic", "devices", "randomness", "seeds")},
    **{
        f"domainbed.{name}": "domainbed.system.machine"
        for name in ("cache_folder", "cores", "system.cache_folder", "system.cores", "system.signals")
    },
    "domainbed.algorithms.precision": "domainbed.system.devices",
    "domainbed.system.precision": "domainbed.system.devices",
    **{
        f"domainbed.{package}.{old}": f"domainbed.{package}.{new}"
        for package, new, olds in (
            ("networks", "backbones", ("input_statistics",)),
            ("networks", "base", ("standardize",)),
            ("networks", "featurizer", ("adapting",)),
            ("networks", "pretrained", ("resnet", "dinov2")),
            ("networks", "small_images", ("mnist_cnn", "wide_resnet")),
            ("networks", "windows", ("layers", "pooled_cnn", "resnet1d", "conv_lstm", "transformer")),
            ("datasets", "cache", ("image_set",)),
            ("datasets", "generated", ("debug", "simulated")),
            ("datasets", "image_benchmarks", ("image_folder", "spawrious", "wilds_benchmarks")),
            ("datasets", "images", ("image_environment", "image_dataset")),
        )
        for old in olds
    },
    "domainbed.networks.resnet1d:_Block": "domainbed.networks.windows:_ResidualBlock",
    "domainbed.networks.transformer:_Block": "domainbed.networks.windows:_EncoderBlock",
    "domainbed.datasets.image_folder:MultipleEnvironmentImageFolder":
        "domainbed.datasets:MultipleEnvironmentImageFolder",
    "domainbed.body_units": "domainbed.datasets.body_units",
    **{
        f"domainbed.{old}": "domainbed.hparams.defaults"
        for old in ("hparam_families", "presets", "hparams.families", "hparams.presets")
    },
    "domainbed.hparams:_Draw": "domainbed.hparams.declaring:_Draw",
    "domainbed.training.config": "domainbed.runs.config",
    "domainbed.lib.tensor_dicts:ParamDict": "domainbed.lib.misc:ParamDict",
    "domainbed.training.progress:Averages": "domainbed.training.logs:Averages",
    "domainbed.training.progress:Progress": "domainbed.training.resume:TrainingState",
    "domainbed.training.state:Averages": "domainbed.training.logs:Averages",
    "domainbed.training.state:TrainingState": "domainbed.training.resume:TrainingState",
}  # fmt: skip


def present_name(module: str, name: str) -> tuple[str, str]:
    """Where the class or function that a pickle names is today."""
    if module.startswith("cloudpickle") and name == "subimport":  # a module that a pickled lambda uses
        return __name__, import_moved.__name__
    outermost, dot, rest = name.partition(".")
    module = module if f"{module}:{outermost}" in MOVED else MOVED.get(module, module)
    if moved := MOVED.get(f"{module}:{outermost}"):
        module, _, outermost = moved.partition(":")
    return module, outermost + dot + rest


def import_moved(module: str) -> ModuleType:
    return importlib.import_module(MOVED.get(module, module))
