"""`--init_from`: starting from a trained model's weights, unless they have seen what the run is measured on."""

import contextlib
import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from domainbed import networks
from domainbed.errors import DomainBedError, note
from domainbed.formats.model_file import (
    CLASSIFIER_PATHS,
    FEATURIZER_PATHS,
    first_part,
    is_export,
    read_export,
    read_model_file,
    tensors_under,
)
from domainbed.hparams import HParams
from domainbed.networks import featurizer
from domainbed.networks.adapters import check_signatures
from domainbed.networks.backbones import Restandardize
from domainbed.networks.base import Standardize, input_kind
from domainbed.networks.hugging_face import has_text_tower, with_installed_names
from domainbed.runs.config import TrainConfig, recorded_flags
from domainbed.runs.folder import LAST_MODEL, RunFolder
from domainbed.runs.starting_sweep import StartingSweep, is_sweep
from domainbed.training.data import Data
from domainbed.training.splits import with_split

_SPLIT_FLAGS = ("trial_seed", "holdout_fraction", "split_by")


# One training that weights have been through: its dataset, held-out domains and split, as plain JSON.
Training = dict[str, Any]
_State = Mapping[str, Any]


@dataclass(frozen=True)
class _TrainedModel:
    path: Path
    saved: Mapping[str, Any]
    # As far as its export, or the run.json beside it, tells.
    fingerprint: str | None
    class_names: list[str] | None
    class_labels: list[str] | None  # what the data's files call them, if not that
    channel_names: list[str] | None
    domains: list[str] | None

    @property
    def args(self) -> Mapping[str, Any]:
        return self.saved["args"]

    def is_of(self, data: Data) -> bool:
        if self.fingerprint and (fingerprint := data.attribute("data_fingerprint")):
            return self.fingerprint == fingerprint
        return self.args.get("dataset") == data.name

    def has_classes_of(self, data: Data) -> bool:
        if self.saved["model_num_classes"] != data.num_classes:
            return False
        names = data.attribute("class_names")
        if self.class_names is None or names is None:
            return self.is_of(data)
        labels = (data.attribute("preprocessing") or {}).get("class_labels") or names
        return any(
            list(map(str, ours)) == list(map(str, theirs))
            for ours, theirs in ((names, self.class_names), (labels, self.class_labels or self.class_names))
        )


def find_model(init_from: str, args: Mapping[str, Any]) -> Path:
    """The file that `--init_from` means to the run of `args`. A run's folder stands for its last model."""
    path = Path(init_from).expanduser()
    if is_sweep(path) and not (path / LAST_MODEL).is_file():
        path = StartingSweep(path).run_for(args).path
    if path.is_dir() and not (path / LAST_MODEL).is_file():
        others = ", ".join(sorted(file.name for file in path.glob("model*.pkl"))[:4])
        advice = (
            f"name one of its files ({others})"
            if others
            else "give a finished run's folder or a model's file"
        )
        raise DomainBedError(f"--init_from {init_from} holds no {LAST_MODEL}: {advice}.")
    if not path.exists():
        raise DomainBedError(
            f"--init_from {init_from} does not exist: give a run's or a sweep's folder, or a model file."
        )
    if path.is_file() and path.suffix.lower() == ".onnx":
        raise DomainBedError(
            f"--init_from {init_from} is for ONNX runtimes: give the .safetensors file that "
            "`domainbed export` writes, or the run's folder."
        )
    return path / LAST_MODEL if path.is_dir() else path


def model_digest(args: Mapping[str, Any]) -> str | None:
    """Of the model that the run of `args` starts from. None if the file is gone."""
    with contextlib.suppress(DomainBedError), open(find_model(args["init_from"], args), "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
    return None


def load_initial_weights(algorithm: nn.Module, config: TrainConfig, data: Data, hparams: HParams) -> None:
    """Give a new algorithm, whose standardisation is already fitted, the weights that `--init_from` names."""
    model = _read(find_model(config.init_from, config.as_args())) if config.init_from else None
    _refuse_leaks(config, data, hparams)
    if model is None:
        return
    _refuse_other_inputs(model, algorithm, data, hparams)
    standardizes = bool(hparams.get("standardize"))
    # The weights expect standardised inputs, which on other data only that data's own statistics give.
    keeps_statistics = model.is_of(data)
    kept = _Kept(model.args["algorithm"] == config.algorithm, model.has_classes_of(data), keeps_statistics)
    try:
        weights = with_installed_names(model.saved["model_dict"], algorithm)
        check_signatures(weights, algorithm)
        untrained = _copy_weights(weights, algorithm, kept, data.num_classes)
    except _MisfitError as error:
        theirs = _described(
            model.args["algorithm"], model.saved["model_input_shape"], model.saved["model_hparams"]
        )
        ours = _described(config.algorithm, data.input_shape, hparams)
        gains_adapters = hparams.get("lora_rank") and not model.saved["model_hparams"].get("lora_rank")
        raise DomainBedError(
            f"--init_from {model.path}, a model of {theirs}, does not fit this run of {ours}: {error}."
            + " To put adapters on that model's backbone, give it as backbone_weights." * bool(gains_adapters)
        ) from None

    note(f"starting from the weights of {model.path}.")
    if untrained:
        note(f"these start untrained: {', '.join(untrained)}.")
    if standardizes and not keeps_statistics:
        note("that model was trained on other data, so inputs are standardised by this run's sources.")


def _refuse_other_inputs(model: _TrainedModel, algorithm: nn.Module, data: Data, hparams: HParams) -> None:
    """Weights are of no use on inputs that are scaled or ordered otherwise than those that they learnt from."""
    theirs = model.saved["model_hparams"]
    needed: HParams = {}
    if bool(hparams.get("standardize")) != bool(theirs.get("standardize")):
        needed["standardize"] = bool(theirs.get("standardize"))
    restandardizes = any(isinstance(module, Restandardize) for module in algorithm.modules())
    if restandardizes and theirs.get("backbone_statistics") != "own":
        needed["backbone_statistics"] = "imagenet"
    from_text = bool(theirs.get("text_head"))  # which makes an image tower give unit vectors
    if bool(hparams.get("text_head")) != from_text and has_text_tower(hparams.get("backbone") or ""):
        needed["text_head"] = from_text
    if needed:
        raise DomainBedError(
            f"--init_from {model.path} scales its inputs or features otherwise: add {json.dumps(needed)} to --hparams."
        )
    here, there = list(data.attribute("channel_names") or ()), list(model.channel_names or ())
    if here != there and set(here) == set(there):
        raise DomainBedError(
            f"--init_from {model.path} has these channels in another order: prepare the data with "
            f"--channels {' '.join(there)}."
        )
    if here and there and here != there:
        note("that model's channels have other names, and are matched with this run's by position.")


def _described(algorithm: str, input_shape: Sequence[int], hparams: HParams) -> str:
    """The algorithm with its network, where the hyperparameters tell which that is."""
    has_its_own = algorithm == "GILE" and not hparams.get("network")
    if networks.Featurizer is featurizer.Featurizer and not has_its_own:
        with contextlib.suppress(DomainBedError):
            name, backbone = featurizer.network_name(input_shape, hparams), hparams.get("backbone")
            return f"{algorithm} on {backbone if backbone and name in ('ResNet', 'DinoV2') else name}"
    return algorithm


def _read(path: Path) -> _TrainedModel:
    if is_export(path):
        saved, facts = read_export(path)
        if saved.get("original"):
            raise DomainBedError(
                f"{path} is adapted to one domain, perhaps a target: start from the original."
            )
        facts = facts | {"fingerprint": facts["data_fingerprint"], "environments": None}
    else:
        saved = read_model_file(path)
        facts = (RunFolder(path.parent).manifest() or {}).get("dataset") or {}
        facts = facts if facts.get("name") == saved["args"].get("dataset") else {}
    domains = [each["name"] for each in facts.get("environments") or ()] or None
    classes, channels = facts.get("class_names"), facts.get("channel_names")
    labels = (facts.get("preprocessing") or {}).get("class_labels")
    return _TrainedModel(path, saved, facts.get("fingerprint"), classes, labels, channels, domains)


def _read_if_model(name: str, args: Mapping[str, Any]) -> _TrainedModel | None:
    """None for other people's weights, which say nothing of their training, and for a file that is gone."""
    try:
        path = find_model(name, args)
        return _read(path) if path.suffix == ".pkl" or is_export(path) else None
    except DomainBedError:
        return None


def _starts(args: Mapping[str, Any], input_shape: Sequence[int], hparams: HParams) -> list[str]:
    """What a run's first weights may come from. Only images have a backbone."""
    backbones = ("backbone", "backbone_weights") if input_kind(input_shape) == "images" else ()
    return [str(name) for name in (args.get("init_from"), *map(hparams.get, backbones)) if name]


def backbone_files(input_shape: Sequence[int], hparams: HParams) -> list[Path]:
    paths = [Path(name).expanduser() for name in _starts({}, input_shape, hparams)]
    return [file for path in paths if (file := path / LAST_MODEL if path.is_dir() else path).is_file()]


def training_of(args: Mapping[str, Any], fingerprint: str | None, domains: Sequence[str] | None) -> Training:
    flags = recorded_flags(args)
    kept = {name: flags[name] for name in ("dataset", "test_envs", *_SPLIT_FLAGS)}
    return kept | {"fingerprint": fingerprint, "domains": domains}


def ancestry(config: TrainConfig, data: Data, hparams: HParams) -> list[Training]:
    """Every training that the run's first weights have been through."""
    return _ancestry(config.as_args(), data.input_shape, hparams, set())


def _ancestry(
    args: Mapping[str, Any], input_shape: Sequence[int], hparams: HParams, visited: set[Path]
) -> list[Training]:
    found: list[Training] = []
    for name in _starts(args, input_shape, hparams):
        model = _read_if_model(name, args)
        if model is None and name == args.get("init_from"):
            found.append({"model": name, "unreadable": True})
        elif model and model.path not in visited:
            visited.add(model.path)
            for saved in model.saved.get("members") or [model.saved]:
                trainings = saved.get("trained_on") or [
                    training_of(saved["args"], model.fingerprint, model.domains),
                    *_ancestry(saved["args"], saved["model_input_shape"], saved["model_hparams"], visited),
                ]
                found += [{"model": str(model.path)} | each for each in trainings]
    return found


def _sources_of(training: Training, data: Data) -> list[int]:
    """The environments of `data` that it was trained on."""
    fingerprint, domains = training.get("fingerprint"), training.get("domains")
    is_same = fingerprint and fingerprint == data.attribute("data_fingerprint")
    if not is_same and training.get("dataset") != data.name:
        return []
    if is_same or not domains:
        return [env for env in range(len(data.environments)) if env not in training["test_envs"]]
    names = {name for env, name in enumerate(domains) if env not in training["test_envs"]}
    return [env for env, name in enumerate(data.environment_names) if name in names]


def why_target_may_be_seen(config: TrainConfig, data: Data, hparams: HParams) -> str | None:
    """How the weights that a run starts from may bring its target in."""
    return _seen_target(ancestry(config, data, hparams), config, data)


def _seen_target(trainings: list[Training], config: TrainConfig, data: Data) -> str | None:
    for each in trainings if config.test_envs else ():
        if each.get("unreadable"):
            return f"started from {each['model']}, which cannot be read to see what it was trained on"
        if seen := [
            data.environment_names[env] for env in _sources_of(each, data) if env in config.test_envs
        ]:
            return f"started from {each['model']}, which was trained on {', '.join(seen)}"
    return None


def _refuse_leaks(config: TrainConfig, data: Data, hparams: HParams) -> None:
    """The first weights must have seen neither the target nor the examples that this run validates on."""
    config, trainings = with_split(config, data), ancestry(config, data, hparams)
    if why := _seen_target(trainings, config, data):
        raise DomainBedError(
            f"this run's target would not be new to a model that {why}. "
            "Start from a model that held out the same domains, or give --test_envs none."
        )
    fingerprint = data.attribute("data_fingerprint")
    for each in trainings if config.holdout_fraction else ():
        if not _sources_of(each, data):
            continue
        flags = [f"--{name} {each[name]}" for name in _SPLIT_FLAGS if each[name] != getattr(config, name)]
        other_data = fingerprint and each["fingerprint"] not in (None, fingerprint)
        if flags or other_data:
            same = f"{' '.join(flags)}, as it had, or " if each["holdout_fraction"] and not other_data else ""
            raise DomainBedError(
                f"{each['model']} was trained on some of this run's validation examples, so their scores "
                f"would be too high. Give {same}--holdout_fraction 0."
            )


class _Kept(NamedTuple):
    """What is the same in the new run as in the saved one. The featurizer must be."""

    algorithm: bool
    classes: bool
    statistics: bool


class _MisfitError(Exception):
    pass


def _copy_weights(saved: _State, algorithm: nn.Module, kept: _Kept, num_classes: int) -> list[str]:
    """Returns the names of the algorithm's parts that are left with untrained weights."""
    state = algorithm.state_dict(keep_vars=True)
    own = {key: value for key, value in state.items() if isinstance(value, Tensor)}
    featurizers = _featurizer_paths(algorithm)
    if not featurizers and not kept.algorithm:
        raise _MisfitError(f"{type(algorithm).__name__} has no featurizer to take its weights")
    values = _featurizer_and_classifier(saved, state, featurizers) if featurizers else {}
    if kept.algorithm:
        values |= _same_names(saved, own)
    if not values:
        raise _MisfitError(_misfit(own, saved))

    # By identity, since an algorithm may list one tensor under several names.
    left: set[int] = set()
    if not kept.classes:
        left |= {id(each) for each in own.values() if each.shape[:1] == (num_classes,)}
        left -= _identities(own, *featurizers)
        left |= _identities(own, *CLASSIFIER_PATHS)
    if not kept.statistics:
        layers = (path for path, module in algorithm.named_modules() if isinstance(module, Standardize))
        left |= _identities(own, *layers)
    copied = [key for key in values if key in own and id(own[key]) not in left]
    with torch.no_grad():
        for key in copied:
            own[key].copy_(values[key])
    filled = {id(own[key]) for key in copied}
    untrained = (
        key
        for key, parameter in algorithm.named_parameters()
        if parameter.requires_grad and id(parameter) not in filled
    )
    return list(dict.fromkeys(map(_part_name, untrained)))


def _featurizer_paths(algorithm: nn.Module) -> list[str]:
    """The algorithm's main network, and then any others of its class, such as an averaged copy."""
    found = {
        path: type(each) for path, each in algorithm.named_modules() if path and hasattr(each, "n_outputs")
    }
    main = next((path for path in (*FEATURIZER_PATHS, *found) if path in found), None)
    return [] if main is None else [main, *(path for path in found if found[path] is found[main])]


def _featurizer_and_classifier(saved: _State, own: _State, featurizers: list[str]) -> dict[str, Any]:
    features = _saved_featurizer(saved, tensors_under(own, featurizers[0]))
    values: dict[str, Any] = {}
    for paths, part in ((featurizers, features), (CLASSIFIER_PATHS, first_part(saved, CLASSIFIER_PATHS))):
        for path in paths:
            if not _misfit(tensors_under(own, path), part):
                values |= {f"{path}.{key}": value for key, value in part.items()}
    return values


def _saved_featurizer(saved: _State, wanted: _State) -> _State:
    """A plugin may keep its featurizer under any name, so it is also looked for by its tensors."""
    ending = f".{next(iter(wanted), '')}"
    paths = [*FEATURIZER_PATHS, *(key.removesuffix(ending) for key in saved if key.endswith(ending))]
    for path in paths:
        if not _misfit(wanted, part := tensors_under(saved, path)):
            return part
    problem = _misfit(wanted, first_part(saved, paths))
    raise _MisfitError(f"{problem}. Give this run the same network, sizes and input channels")


def _same_names(saved: _State, own: _State) -> dict[str, Any]:
    """Buffers of the algorithm itself count its steps or weigh its domains, so they start afresh."""
    return {
        key: saved[key]
        for key, tensor in own.items()
        if ("." in key or isinstance(tensor, nn.Parameter))
        and getattr(saved.get(key), "shape", None) == tensor.shape
    }


def _misfit(own: _State, saved: _State) -> str | None:
    """Why `saved` is not a state of the module whose state is `own`, if it is not."""
    for key, tensor in own.items():
        if key not in saved:
            return f"it lacks {key}"
        here, there = (tuple(getattr(each, "shape", "?")) for each in (tensor, saved[key]))
        if here != there:
            return f"{key} has shape {there} there and {here} here"
    return next((f"it also has {key}" for key in saved if key not in own), None)


def _identities(state: _State, *paths: str) -> set[int]:
    return {id(tensor) for path in paths for tensor in tensors_under(state, path).values()}


def _part_name(key: str) -> str:
    return (
        "classifier" if key.startswith(tuple(f"{path}." for path in CLASSIFIER_PATHS)) else key.split(".")[0]
    )
