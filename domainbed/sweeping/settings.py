"""How a sweep's jobs are run. Nothing here changes their records."""

import dataclasses
import math
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from domainbed.errors import DomainBedError

# The settings that only one launcher reads, and its name.
ONLY_FOR = {"slurm": "slurm", "jobs_per_task": "slurm", "detach": "slurm", "ray_address": "ray"}


@dataclass(frozen=True, kw_only=True)
class Settings:
    command_launcher: str = "local"
    workers: int | None = None
    jobs_per_gpu: int = 1
    retries: int = 0
    job_timeout: float | None = None  # seconds
    skip_data_check: bool = False
    jobs_per_task: int = 1
    slurm: dict[str, Any] = field(default_factory=dict)
    detach: bool = False
    ray_address: str | None = None

    def __post_init__(self) -> None:
        for name, least in {"workers": 1, "jobs_per_gpu": 1, "retries": 0, "jobs_per_task": 1}.items():
            value = getattr(self, name)
            if value is not None and value < least:
                raise DomainBedError(f"--{name} must be at least {least}, not {value}.")

    def updated(self, options: Mapping[str, Any]) -> "Settings":
        given = {name: options[name] for name in SETTINGS if name in options}
        given["slurm"] = {**self.slurm, **options.get("slurm", {})}
        return dataclasses.replace(self, **given)

    def not_default(self) -> list[str]:
        default = Settings()
        return [name for name in SETTINGS if getattr(self, name) != getattr(default, name)]

    def as_flag(self, name: str) -> str:
        value = getattr(self, name)
        if name == "slurm":
            return shlex.join(["--slurm", *(f"{key}={item}" for key, item in value.items())])
        if name == "job_timeout":
            return f"--job_timeout {value:g}s"
        return f"--{name}" if value is True else f"--{name} {value}"


SETTINGS = tuple(setting.name for setting in dataclasses.fields(Settings))


def parse_duration(text: str) -> float | None:
    """Seconds, from `90`, `90s`, `30m`, `2h` or `1d`. `none` is no limit."""
    if text.lower() == "none":
        return None
    units = {"s": 1, "m": 60, "h": 3600, "d": 86400}
    number, unit = (text[:-1], units[text[-1]]) if text[-1:] in units else (text, 1)
    try:
        seconds = float(number) * unit
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise DomainBedError(
            f"--job_timeout must be `none` or a time above 0, such as 90, 30m or 2h, not {text!r}."
        )
    return seconds
