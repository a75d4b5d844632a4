"""The base class of adaptations, and finding them by name."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor

from domainbed import catalog
from domainbed.adaptations.model import AdaptableModel
from domainbed.errors import DomainBedError, suggestion
from domainbed.hparams import DatasetTraits, HParam, HParams
from domainbed.hparams.declaring import declared_on
from domainbed.registry import Registry

NO_LABEL = -1
REGISTRY = Registry("adaptation", fits=lambda cls: False)


class CannotAdaptError(DomainBedError):
    """The model lacks what this adaptation works on. A benchmark then shows an X."""


class Adaptation:
    """A way to fit a trained model to one new domain. Defining a subclass registers it."""

    HPARAMS: ClassVar[dict[str, Any]] = {}
    NEEDS_SOURCES = False  # whether it reads `model.sources`

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        REGISTRY.add(cls)

    def __init__(self, hparams: HParams | None = None) -> None:
        defaults = {name: each.default for name, each in declared_hparams(type(self)).items()}
        self.hparams = defaults | (hparams or {})

    def adapt(self, model: AdaptableModel, x: Tensor, y: Tensor) -> None:
        """Change the parameters or buffers of `model`, which is a fresh copy in eval mode.

        `x` holds the new domain's examples, shuffled, and `y` their classes or NO_LABEL. Both are on its device.
        """
        raise NotImplementedError(f"{type(self).__name__} must define adapt(self, model, x, y)")


def declared_hparams(cls: type) -> dict[str, HParam]:
    """They are the same for all datasets."""
    return declared_on(cls, DatasetTraits("", "", {}))


def named_adaptations(names: Sequence[str | type], overrides: Mapping[str, Any]) -> dict[str, Adaptation]:
    """By full name. Each takes those of the `overrides` that it declares."""
    classes = {}
    for name in names:
        if isinstance(name, type):
            classes[name.__name__] = name
        else:
            full_name = REGISTRY.full_name(name)
            classes[full_name] = REGISTRY.get(full_name, catalog.ADAPTATIONS)
    declared = {name: declared_hparams(cls) for name, cls in classes.items()}
    known = sorted({key for own in declared.values() for key in own})
    for key in overrides.keys() - known:
        raise DomainBedError(
            f"{key} is no hyperparameter of {' or '.join(classes)}.{suggestion(key, known)} "
            "`domainbed list adaptations` shows them."
        )
    return {
        name: classes[name]({key: own[key].checked(key, overrides[key]) for key in own if key in overrides})
        for name, own in declared.items()
    }
