"""What a run writes into its folder: run.json, and at each checkpoint the record and the best models."""

import json
import os
import platform
import sys
from typing import Any

import numpy as np
import torch

from domainbed import model_selection, plugins
from domainbed.formats.model_file import FORMAT_VERSION
from domainbed.hparams import HParams
from domainbed.model_files import save_tensors
from domainbed.model_selection import SelectionMethod
from domainbed.model_selection.base import score_of
from domainbed.networks.backbones import located_backbone
from domainbed.runs.config import TrainConfig
from domainbed.runs.folder import RECORDS, SELECTED, RunFolder, best_model_name, plain
from domainbed.runs.staleness import prepared_data, record_weights
from domainbed.system import atomic
from domainbed.system.atomic import link_or_copy
from domainbed.system.image_folders import record_images
from domainbed.training.data import Data
from domainbed.training.init_from import backbone_files, training_of
from domainbed.training.resolving import Resolved
from domainbed.training.resume import TrainingState
from domainbed.training.splits import Splits
from domainbed.version import __version__


def describe(resolved: Resolved, command: str, data: Data, splits: Splits, steps: int) -> dict[str, Any]:
    """run.json: what the run is made from."""
    device = splits.all[0].device
    sizes = {(split.env, split.name): len(split) for split in splits.all}
    libraries = {"python": platform.python_version(), "torch": torch.__version__, "numpy": np.__version__}
    for name in ("torchvision", "timm", "transformers", "peft", "scipy", "PIL"):
        if name in sys.modules:
            libraries[name] = sys.modules[name].__version__
    origin = _origin(resolved, data)
    return plain({
        "version": __version__,
        "libraries": libraries,
        "command": command,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "threads": torch.get_num_threads(),
        "args": resolved.config.as_args(),
        "hparams": resolved.hparams,
        "steps": steps,
        "plugins": {name: each["sha256"] for name, each in origin["sources"].items() if each["plugin"] == name},
        "origin": origin,
        "dataset": {
            "name": data.name,
            "simulated": data.attribute("SIMULATED", False),
            "fingerprint": data.attribute("data_fingerprint") or _outline(data),
            "input_shape": data.input_shape,
            "num_classes": data.num_classes,
            **{name: data.attribute(name) for name in ("class_names", "channel_names", "preprocessing")},
            "environments": [
                {"name": name, "size": len(environment), **{s: sizes.get((env, s), 0) for s in ("in", "out", "uda")}}
                for env, (name, environment) in enumerate(zip(data.environment_names, data.environments))
            ],
        },
    })  # fmt: skip


def _origin(resolved: Resolved, data: Data) -> dict[str, Any]:
    """What `runs.staleness` needs to find the run's code and data again, and to compare them."""
    config = resolved.config
    sources: dict[str, dict[str, str]] = {}
    for module in resolved.plugins:
        plugin = plugins.public_module_name(module.__name__)
        for name, source in plugins.sources_of(module).items():
            if name == plugin or name not in sources:
                sources[name] = {"file": str(source.file), "sha256": source.sha256, "plugin": plugin}
    patched = any(map(plugins.patches, resolved.plugins))
    store = getattr(resolved.dataset_class, "FOLDER", config.dataset)
    return {
        "directory": os.getcwd(),
        "folder": os.path.abspath(config.output_dir),
        "sources": sources,
        "uses_plugins": patched or _uses_what_plugins_declare(resolved),
        "patched": patched,
        "prepared": prepared_data(config.data_dir, str(store), resolved.hparams),
        "images": record_images(data.attribute("image_places"), config.data_dir),
        "weights": record_weights(backbone_files(data.input_shape, resolved.hparams)),
    }


def _uses_what_plugins_declare(resolved: Resolved) -> bool:
    """False for a built-in baseline that only shares a sweep with a plugin's algorithm."""
    names = {name for module in resolved.plugins for name in plugins.sources_of(module)}
    modules = [*resolved.plugins, *filter(None, map(sys.modules.get, names))]
    ancestors = {*resolved.algorithm_class.__mro__, *resolved.dataset_class.__mro__}
    named = {value.rpartition(":")[2] for value in resolved.hparams.values() if isinstance(value, str)}
    is_registry = any(hasattr(module, "random_hparams") for module in modules)  # a fork's hparams_registry.py
    return is_registry or any(
        cls in ancestors or cls.__name__ in named or issubclass(cls, SelectionMethod)
        for module in modules
        for cls in vars(module).values()
        if isinstance(cls, type) and plugins.public_module_name(cls.__module__) in names
    )


def _outline(data: Data) -> str:
    """All that can be said of a dataset that gives no fingerprint, as its examples may depend on the seed."""
    sizes = "+".join(str(len(environment)) for environment in data.environments)
    return f"{sizes} of {'x'.join(map(str, data.input_shape))} in {data.num_classes}"


def update_selected(
    state: TrainingState, record: dict[str, Any], confusion: dict[str, Any], saving: bool
) -> None:
    """Note the methods whose best this checkpoint is. The earliest step wins a tie."""
    for method in model_selection.checkpoint_methods():
        score = score_of(method, record)
        best = state.selected.get(method.KEY)
        if score is not None and (best is None or score > best["score"]):
            file = best_model_name(method.KEY) if saving else None
            state.selected[method.KEY] = {
                "step": record["step"],
                "score": float(score),
                "file": file,
                "confusion": json.dumps(confusion),  # as text, it is quick to pickle at every checkpoint
            }


class Publisher:
    """Make it once run.json is written."""

    def __init__(self, folder: RunFolder, config: TrainConfig, data: Data, hparams: HParams) -> None:
        self._folder, self._config, self._hparams = folder, config, hparams
        self._backbone = located_backbone(hparams) if hparams.get("lora_rank") else {}
        self._about_model = {
            "format_version": FORMAT_VERSION,
            "args": config.as_args(),
            "model_input_shape": data.input_shape,
            "model_num_classes": data.num_classes,
            "model_num_domains": len(data.environments) - len(config.test_envs),
        }
        # With its ancestors' data beside its own, the last model of a chain tells all that its weights saw.
        if (ancestors := (folder.manifest() or {}).get("started_from")) is not None:
            own = training_of(config.as_args(), data.attribute("data_fingerprint"), data.environment_names)
            self._about_model["trained_on"] = [own, *ancestors]

    def publish(self, state: TrainingState) -> None:
        """Bring the folder to the state of `state`. Doing it again after a crash changes nothing."""
        records = self._folder.path / RECORDS
        if records.exists() and records.stat().st_size > state.records_bytes:
            os.truncate(records, state.records_bytes)
        record = state.unpublished
        if record is None:
            return
        improved = [
            best for best in state.selected.values() if best["step"] == record["step"] and not state.stage
        ]
        names = [best["file"] for best in improved if best["file"]]
        if self._config.save_model_every_checkpoint:
            names.append(f"model_step{record['step']}.pkl")
        self.save_model(state, names)
        if improved:
            methods = {
                key: {**best, "confusion": json.loads(best["confusion"])}
                for key, best in state.selected.items()
            }
            self._folder.write_versioned(SELECTED, {"methods": methods}, indent=None)
        atomic.append_line(records, json.dumps(record, sort_keys=True))
        state.records_bytes, state.unpublished = records.stat().st_size, None

    def save_model(self, state: TrainingState, names: list[str]) -> None:
        """Write the model once, under all of `names`."""
        if not names or self._config.skip_model_save:
            return
        contents = self._about_model | {
            "model_hparams": plain(self._hparams) | self._backbone,
            "model_step": state.steps_done - 1,
            **({"model_fill": state.fill} if state.fill else {}),
        }
        first, *others = (self._folder.path / name for name in names)
        with state.weight_average.applied(state.algorithm), atomic.replacing(first) as scratch:
            save_tensors({**contents, "model_dict": _on_cpu(state.algorithm.state_dict())}, scratch)
        for other in others:
            with atomic.replacing(other) as scratch:
                link_or_copy(first, scratch)


def _on_cpu(state: dict[str, Any]) -> dict[str, Any]:
    """A state dict that opens without a GPU. ERM lists each tensor under two keys; it is still stored once."""
    copies: dict[Any, Any] = {}
    for key, value in state.items():
        if hasattr(value, "is_cpu") and not value.is_cpu:
            identity = (value.data_ptr(), value.shape, value.stride(), value.dtype)
            if identity not in copies:
                copies[identity] = value.cpu()
            state[key] = copies[identity]
    return state
