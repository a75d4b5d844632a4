"""What every algorithm must do. Each check returns what it saw, or raises `Broken` or `NotApplicable`."""

import contextlib
import io
import itertools
import math
import tempfile
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch

from domainbed.algorithms import ERM
from domainbed.algorithms._utils.optimizers import meant_to_train, optimizers_of
from domainbed.contract.subject import (
    CLASSES,
    NAME,
    SOURCES,
    STEPS,
    Subject,
    examples,
    held_out_logits,
    write_dataset,
)
from domainbed.errors import DomainBedError
from domainbed.hparams import HParams
from domainbed.hparams.resolving import explaining_missing_hparams
from domainbed.model_files import read_model_file, restore_algorithm
from domainbed.networks.backbones import pretrained_weights_skipped
from domainbed.registry import source_file
from domainbed.runs.config import TrainConfig
from domainbed.runs.folder import LAST_MODEL, RunFolder
from domainbed.system.randomness import separate_streams
from domainbed.training.loop import Interrupted
from domainbed.training.numerics import torch_settings


class Broken(Exception):
    pass


class NotApplicable(Exception):
    pass


def first_difference(first: Mapping[str, Any], second: Mapping[str, Any]) -> str | None:
    def same(one: Any, other: Any) -> bool:
        if isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor):
            return one.shape == other.shape and bool(one.isclose(other, 0, 0, equal_nan=True).all())
        return repr(one) == repr(other)  # NaN equals itself

    return next((key for key in {**first, **second} if not same(first.get(key), second.get(key))), None)


_LEARN_ANNEAL_AT, _LEARN_STEPS, _LOOK_EVERY = 40, 300, 10
_GOOD_ACCURACY = 0.6
_NOT_COMPARED = ("step_time", "mem_gb", "args")
_UNPICKLABLE = "it cannot be pickled: keep open files, generators and locks out of its attributes"


def learns(subject: Subject) -> str:
    """Accuracy counts only once the annealing step has passed, so that a late penalty takes part."""
    hparams = subject.hparams(_LEARN_ANNEAL_AT)
    if subject.algorithm_class.__name__ == "SANDMask" and hparams.get("tau") == 1:
        raise NotApplicable("known exception: at tau = 1, DomainBed's default, the mask is zero")
    accuracy, steps = _accuracy_reached(subject, hparams)
    seen = f"{accuracy:.0%} on a new domain after {steps} steps, where chance is {1 / CLASSES:.0%}"
    if accuracy >= _GOOD_ACCURACY:
        return seen
    # Search ranges reach weights at which a constant prediction is the best: it has no penalty.
    own, inherited = subject.penalty_weights()
    heavy = {name: hparams[name] for name in own + inherited if hparams[name] > 1}
    if heavy and _accuracy_reached(subject, hparams | dict.fromkeys(heavy, 1.0))[0] >= _GOOD_ACCURACY:
        values = " and ".join(f"{name} = {value:.4g}" for name, value in heavy.items())
        raise NotApplicable(f"known exception: at {values} the penalty swamps the loss; at 1 it learns")
    raise Broken(f"only {seen}")


def parameters(subject: Subject) -> str:
    """Every parameter that the loss or the prediction depends on must move."""
    hparams = subject.hparams()
    if subject.algorithm_class.__name__ == "SANDMask" and hparams.get("tau") == 1:
        raise NotApplicable("known exception: at tau = 1, DomainBed's default, the mask is zero")
    updates = subject.updates(hparams)
    first = {name: each.detach().clone() for name, each in meant_to_train(next(updates)).items()}
    algorithm = next(itertools.islice(updates, STEPS - 1, None))
    still = {
        name: each
        for name, each in meant_to_train(algorithm).items()
        if each.requires_grad and name in first and torch.equal(each, first[name])
    }
    algorithm.eval()
    logits = algorithm.predict(examples(subject.shape, SOURCES, 16)[0])
    if still and logits.requires_grad:
        logits.square().sum().backward(inputs=list(still.values()))
    optimizers = (optimizer for module in algorithm.modules() for optimizer in optimizers_of(module))
    stepped = {id(each) for optimizer in optimizers for each in optimizer.state}  # though perhaps by nothing
    for name, each in still.items():
        if id(each) not in stepped and each.grad is not None and each.grad.abs().max() > 1e-6:
            raise Broken(
                f"{name} is used, and is never trained. Give it a gradient in `update` and an optimiser, "
                "or name its attribute in the class's UNTRAINED"
            )
    return "every parameter that is used is trained"


def penalty(subject: Subject) -> str:
    """Short runs that differ from the usual one in a single weight, or a single penalty, must end otherwise."""
    cls, hparams = subject.algorithm_class, subject.hparams()
    if "pareto_epsilon" in hparams:
        # Guidance may rightly give a term no weight for a while. Descent at every step must heed them all.
        hparams |= {"pareto_every": 1, "pareto_epsilon": math.inf}
    stated: dict[str, bool] = {}  # by name, whether the penalty was ever other than 0

    def weights(changes: HParams, scaled: str | None = None) -> dict[str, Any]:
        def penalties(model: Any, batch: Any) -> Mapping[str, Any]:
            terms = cls.penalties(model, batch)
            stated.update({name: stated.get(name, False) or bool(term) for name, term in terms.items()})
            return {name: term / 4 if name == scaled else term for name, term in terms.items()}

        states_any = issubclass(cls, ERM) and callable(cls.penalties) and cls.penalties is not ERM.penalties
        watched = type(cls.__name__, (cls,), {"penalties": penalties}, register=False) if states_any else cls
        return dict(subject.trained(hparams | changes, cls=watched).named_parameters())

    def idle(name: str) -> str | None:
        value = hparams[name] / 4 or 0.5  # lowered, since it may be a fraction that cannot rise
        if first_difference(weights({name: value}), usual):
            return None
        return f"{name} = {hparams[name]:g} and {value:g} give the same weights after {STEPS} steps"

    usual = weights({})
    terms = [name for name, seen in stated.items() if seen]
    for name in terms:
        if not first_difference(weights({}, scaled=name), usual):
            raise Broken(f"its penalty {name!r} has no effect on the weights. Compute it without `detach`.")
    own, inherited = subject.penalty_weights()
    for complaint in filter(None, map(idle, own)):
        raise Broken(
            f"{complaint}. To keep a parent's penalty, return `super().penalties(batch)` with your own."
        )
    # A fork may have put its own penalty in its parent's place.
    effective = own or [name for name in inherited if not idle(name)] or terms
    if inherited and not effective:
        raise Broken(
            f"its `update` ignores the penalty that it inherits ({', '.join(inherited)}). "
            "Call `super().update`, or subclass ERM."
        )
    if not effective:
        raise NotApplicable("it has no hyperparameter named like a weight (lambda, weight, beta, ...)")
    return f"the update depends on {', '.join(effective)}"


def deterministic(subject: Subject) -> str:
    if key := first_difference(*(subject.trained(subject.hparams()).state_dict() for _ in range(2))):
        raise Broken(
            f"{key} differs between two runs with one seed: draw from the global streams of torch, NumPy "
            "or random, and keep all state on the instance"
        )
    return "one seed gives the same weights twice"


def sensors(subject: Subject) -> str:
    if "windows" not in subject.input_kinds:
        raise NotApplicable(f"{_taker(subject)} takes no windows")
    shapes = [(3, 1, 24), (3, 24)]
    for shape in shapes:
        _valid_logits(subject.trained(subject.hparams(anneal_at=1), shape, steps=4), shape)
    return f"trains and predicts on windows of shape {' and '.join(map(str, shapes))}"


def model_file(subject: Subject) -> str:
    folder, trained = subject.interrupted_run
    if trained is None:
        raise NotApplicable(_UNPICKLABLE)
    path = folder.path / LAST_MODEL
    restored = restore_algorithm(read_model_file(path))
    torch.load(path, weights_only=True)  # stricter: it refuses NumPy scalars too
    if not torch.equal(*(held_out_logits(model, subject.shape)[0] for model in (restored, trained))):
        raise Broken(
            f"{LAST_MODEL} predicts differently from the trained model: "
            "keep what `predict` reads in parameters or buffers"
        )
    return f"{LAST_MODEL} opens with plain torch.load and predicts the same"


def resume(subject: Subject) -> str:
    resumed, saved = subject.interrupted_run
    if saved is None:
        raise Broken(_UNPICKLABLE)
    if key := first_difference(_results(subject.undisturbed_run()), _results(resumed)):
        raise Broken(f"{key} differs from an undisturbed run's: keep all state on the instance")
    return "stopped before and after annealing, it ends with the same records and weights"


CHECKS: dict[str, Callable[[Subject], str]] = {
    check.__name__: check
    for check in (learns, parameters, penalty, deterministic, sensors, model_file, resume)
}


def _taker(subject: Subject) -> str:
    cls = subject.algorithm_class
    network = subject.hparams().get("network") or subject.hparams()["backbone"]
    return cls.__name__ if getattr(cls, "INPUTS", ()) else f"the network {network}"


def _accuracy_reached(subject: Subject, hparams: HParams) -> tuple[float, int]:
    """The first good accuracy and its step, or else the last."""
    for step, algorithm in enumerate(itertools.islice(subject.updates(hparams), _LEARN_STEPS + 1)):
        if step > _LEARN_ANNEAL_AT and step % _LOOK_EVERY == 0:
            logits, labels = _valid_logits(algorithm, subject.shape)
            accuracy = (logits.argmax(1) == labels).float().mean().item()
            if accuracy >= _GOOD_ACCURACY:
                break
    return accuracy, step


def _valid_logits(algorithm: Any, shape: tuple[int, ...]) -> tuple[torch.Tensor, torch.Tensor]:
    logits, labels = held_out_logits(algorithm, shape)
    wanted = (len(labels), CLASSES)
    if not isinstance(logits, torch.Tensor) or logits.shape != wanted:
        raise Broken(f"`predict` must return a tensor of shape (examples, classes), here {wanted}")
    if not logits.isfinite().all():
        raise Broken("`predict` returns logits that are not finite")
    return logits, labels


def _results(folder: RunFolder) -> dict[str, Any]:
    figures = {
        f"{key} in record {number}": value
        for number, record in enumerate(folder.records(), 1)
        for key, value in record.items()
        if key not in _NOT_COMPARED
    }
    # A file that the check itself has just written; `model_file` is the judge of what it holds.
    return figures | torch.load(folder.path / LAST_MODEL, weights_only=False)["model_dict"]


Verdict = Literal["pass", "FAIL", "skip"]


@dataclass(frozen=True)
class Outcome:
    algorithm: str
    hparams_seed: int  # 0 for the defaults
    check: str
    verdict: Verdict
    detail: str


def run_suite(
    algorithms: Sequence[str],
    hparams: str | None = None,
    draws: int = 1,
    checks: Sequence[str] = tuple(CHECKS),
) -> Iterator[Outcome]:
    """Outcomes as they come. A bad name or hyperparameter is refused before the first."""
    with tempfile.TemporaryDirectory(prefix="domainbed-check-") as scratch:
        write_dataset(Path(scratch))
        subjects = {
            (name, seed): Subject(
                TrainConfig(
                    algorithm=name,
                    hparams=hparams,
                    hparams_seed=seed,
                    dataset=NAME,
                    data_dir=scratch,
                    test_envs=[SOURCES],
                    output_dir=f"{scratch}/runs/{number}-{seed}",
                    device="cpu",
                )
            )
            for number, name in enumerate(algorithms)
            for seed in range(draws + 1)
        }
        for (name, seed), subject in subjects.items():
            for check in checks:
                yield Outcome(name, seed, check, *_attempt(CHECKS[check], subject))


def _attempt(check: Callable[[Subject], str], subject: Subject) -> tuple[Verdict, str]:
    with (
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
        torch_settings(torch.device("cpu"), threads=1, precision="fp32"),
        separate_streams(0),
        pretrained_weights_skipped(),
    ):
        try:
            with explaining_missing_hparams():
                return "pass", check(subject)
        except Interrupted:
            raise KeyboardInterrupt from None
        except NotApplicable as reason:
            return "skip", str(reason)
        except (Broken, DomainBedError) as reason:
            return "FAIL", str(reason)
        except Exception as error:
            return "FAIL", _explained(error, subject)


def _explained(error: Exception, subject: Subject) -> str:
    """The error on one line, with the last line of the algorithm's own files that it passed through."""
    classes = [cls for cls in subject.algorithm_class.__mro__ if not cls.__module__.startswith("torch.")]
    own_files = set(map(source_file, classes))
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((frame for frame in reversed(frames) if Path(frame.filename) in own_files), frames[-1])
    text = f"{type(error).__name__}: {' '.join(str(error).split())} ({Path(frame.filename).name}, line {frame.lineno})"
    return text
