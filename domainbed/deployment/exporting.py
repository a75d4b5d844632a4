"""Which file of a run holds the chosen model, and what its export says of it: inputs, classes and sources."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from domainbed import algorithms, catalog, datasets
from domainbed.datasets.image_files import image_preprocessing
from domainbed.deployment.adapting import measure_sources
from domainbed.deployment.model import Model
from domainbed.errors import DomainBedError, note, one_line, warn
from domainbed.features import backbone_name
from domainbed.formats.model_file import read_model_file
from domainbed.hparams.resolving import resolve_hparams
from domainbed.model_selection import IIDAutoLRAccuracySelectionMethod
from domainbed.results.candidates import Choice, has_second_stage
from domainbed.results.lookup import RETRAINED, retrain_args, retrain_command
from domainbed.runs.config import TrainConfig
from domainbed.runs.folder import DONE, LAST_MODEL, RunFolder, plain
from domainbed.system.randomness import separate_streams
from domainbed.version import __version__

_FACTS = ("class_names", "channel_names", "preprocessing")


class NotKeptError(DomainBedError):
    """A run has no model file of the step that was chosen."""


def chosen_model(choice: Choice) -> tuple[Path, dict[str, Any]]:
    """The path and the contents of the model file of exactly the chosen step."""
    if choice.folder is None or choice.step is None:
        raise DomainBedError(f"{choice.method} picks no single checkpoint: choose another --selection.")
    folder, step = RunFolder(choice.folder), choice.step
    records = folder.records()
    last = [LAST_MODEL] if DONE in folder.file_names() else []
    names = [best["file"] for best in folder.selected().values() if best["step"] == step and best["file"]]
    if choice.method == IIDAutoLRAccuracySelectionMethod.KEY:
        names = last
    elif not _has_two_stages(records):  # whose second stage reuses the first's step numbers
        names += [f"model_step{step}.pkl", *(last if records[-1]["step"] == step else [])]
    for path in filter(Path.is_file, (folder.path / name for name in names)):
        saved = read_model_file(path)
        # A run that is still going may have replaced its best model since its records were read.
        if saved.get("model_step", step) == step or path.name == LAST_MODEL:
            return path, saved
    again = _command_to_retrain(
        folder, {**(choice.args or {}), "save_model_every_checkpoint": True}, choice.hparams or {}
    )
    raise NotKeptError(
        f"{choice.method} chose step {step} of {folder.path}, whose model was not kept. Retrain it with "
        f"`{again}`, then export with --model_file {RETRAINED}/model_step{step}.pkl."
    )


def describe(
    path: Path, saved: Mapping[str, Any], choice: Choice | None, data_dir: str | None
) -> dict[str, Any]:
    """Of the model file at `path`, which holds `saved`."""
    folder, args = RunFolder(path.parent), saved["args"]
    manifest = folder.manifest()
    if manifest and manifest.get("dataset") and manifest["args"]["dataset"] == args["dataset"]:
        facts = manifest["dataset"]
    else:
        facts = _facts_from_dataset(saved, data_dir or args.get("data_dir"))
    classes = facts.get("class_names") or range(max(2, saved["model_num_classes"]))
    step = choice.step if choice else saved.get("model_step")
    hparams = [each["model_hparams"] for each in saved.get("members") or [saved]]
    adapted = [backbone_name(each) for each in hparams if each.get("lora_rank")]
    return {
        **({"adapted_backbone": " and ".join(dict.fromkeys(adapted))} if adapted else {}),
        "version": __version__,
        "dataset": args["dataset"],
        "simulated": facts.get("simulated", False),
        "data_fingerprint": facts.get("fingerprint"),
        "algorithm": args["algorithm"],
        "input_shape": list(saved["model_input_shape"]),
        "class_names": [str(name) for name in classes],
        "channel_names": facts.get("channel_names"),
        # A dataset that does not say how it makes its inputs can only be given finished ones.
        "preprocessing": {"kind": "arrays", **(facts.get("preprocessing") or {})},
        "step": step,
        "selection": choice and choice.method,
        "trial_seed": args.get("trial_seed"),
        "test_env": choice and choice.test_env,
        "validation_score": choice and choice.val_acc,
        "test_accuracy": choice and choice.test_acc,
        "retrain_command": saved.get("command")
        or _command_to_retrain(folder, args, (choice and choice.hparams) or plain(saved["model_hparams"])),
    }


def with_sources(
    saved: dict[str, Any], description: dict[str, Any], data_dir: str | None, device: torch.device
) -> dict[str, Any]:
    """`saved`, with the statistics that adapting needs, if the model's own dataset is at hand."""
    try:
        model = Model(saved, description, device)
        found = measure_sources(model, *model.own_data(data_dir, data_augmentation=False))
    except Exception as error:  # a user's dataset may raise anything when its files are gone
        cause = str(error) if isinstance(error, DomainBedError) else one_line(error)
        note(f"The model will predict, but cannot be adapted, as its sources could not be measured: {cause}")
        return saved
    return {**saved, "model_dict": saved["model_dict"] | found}


def _facts_from_dataset(saved: Mapping[str, Any], data_dir: str | None) -> dict[str, Any]:
    """DomainBed's runs do not record their classes' names, so the dataset is asked if it is at hand."""
    name, shape = saved["args"]["dataset"], saved["model_input_shape"]
    dataset = None
    with contextlib.suppress(DomainBedError, OSError), separate_streams(0):
        dataset = datasets.find_dataset(name, data_dir)  # its class attributes serve if it cannot be built
        dataset = dataset(data_dir, list(saved["args"]["test_envs"]), dict(saved["model_hparams"]))
    facts = plain({fact: getattr(dataset, fact, None) for fact in _FACTS})
    if len(facts["class_names"] or ()) != saved["model_num_classes"]:
        facts["class_names"] = None
        warn(
            f"the names of {name}'s classes were not found, so they are numbered. --data_dir may supply them."
        )
    if not facts["preprocessing"] and name in catalog.UPSTREAM_DATASETS and shape[-1] == 224:
        facts["preprocessing"] = image_preprocessing(224)
    return facts


def _command_to_retrain(folder: RunFolder, args: Mapping[str, Any], hparams: Mapping[str, Any]) -> str:
    """`hparams` are those that the run used."""
    flags = retrain_args(folder.path, args, hparams, folder.manifest() or {})
    with contextlib.suppress(DomainBedError):  # its plugin need not be at hand
        flags["algorithm"] = algorithms.stored_name(args, dict(hparams))
    return retrain_command(flags, hparams, drawn_today(flags), _has_two_stages(folder.records()))


def drawn_today(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Nothing is known if the run's plugin or dataset is not at hand."""
    try:
        config = TrainConfig(**flags)
        algorithm = algorithms.get_algorithm_class(config.algorithm)
        return plain(
            resolve_hparams(config, algorithm, datasets.find_dataset(config.dataset, config.data_dir))
        )
    except DomainBedError:
        return {}


def _has_two_stages(records: list[dict[str, Any]]) -> bool:
    return bool(records) and has_second_stage(records[-1])
