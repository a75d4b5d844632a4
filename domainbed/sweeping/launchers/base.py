"""What a launcher is given, and what it does."""

from collections.abc import Sequence
from dataclasses import dataclass

from domainbed.sweeping.claims import Claim
from domainbed.sweeping.job import PlannedJob
from domainbed.sweeping.settings import Settings
from domainbed.sweeping.sweep_folder import SweepFolder
from domainbed.sweeping.workers.client import Workers


@dataclass
class Launcher:
    sweep: SweepFolder
    settings: Settings
    workers: Workers

    def check(self, jobs: Sequence[PlannedJob]) -> None:
        """Refuse what cannot work, before anything is written."""
        raise NotImplementedError

    def run(self, jobs: Sequence[PlannedJob], claim: Claim) -> int | None:
        """Return an exit status if the jobs were not followed to their end. Else their folders tell."""
        raise NotImplementedError
