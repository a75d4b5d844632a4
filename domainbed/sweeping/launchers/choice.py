"""Finding a launcher by its name."""

import contextlib
import pkgutil
from collections.abc import Sequence

from domainbed import command_launchers
from domainbed.command_launchers import CommandLauncher
from domainbed.errors import DomainBedError, suggestion
from domainbed.plugins import load_plugins
from domainbed.sweeping.definition import Definition
from domainbed.sweeping.launchers.base import Launcher
from domainbed.sweeping.plan import runnable_here

_SUPERVISING = {
    "local": "local:LocalLauncher",
    "multi_gpu": "local:LocalLauncher",
    "slurm": "slurm:SlurmLauncher",
    "ray": "ray:RayLauncher",
}
_STAND_INS = {"local": command_launchers.local_launcher, "multi_gpu": command_launchers.multi_gpu_launcher}


def find_launcher(name: str, definitions: Sequence[Definition]) -> type[Launcher] | CommandLauncher:
    """A user's entry in the registry wins: many labs have a `slurm` of their own."""
    registry = command_launchers.REGISTRY
    if name not in registry:
        for definition in definitions:
            with contextlib.chdir(runnable_here(definition).directory):
                load_plugins(definition.run.get("plugins", ()))
    if name in registry and registry[name] is not _STAND_INS.get(name):
        return registry[name]
    if name in _SUPERVISING:
        return pkgutil.resolve_name(f"domainbed.sweeping.launchers.{_SUPERVISING[name]}")
    known = list({**registry, **_SUPERVISING})
    raise DomainBedError(
        f"unknown launcher {name!r}.{suggestion(name, known)} --command_launcher takes {', '.join(known)}, "
        "or a name that a plugin adds to command_launchers.REGISTRY."
    )
