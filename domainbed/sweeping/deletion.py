"""`delete_incomplete`: remove the folders of unfinished jobs, but never a live job's."""

import os
import shutil
from collections.abc import Callable

from domainbed.errors import note
from domainbed.runs.folder import FolderBusyError, RunFolder
from domainbed.sweeping import status
from domainbed.sweeping.claims import Claims
from domainbed.sweeping.request import Request
from domainbed.sweeping.survey import FINISHED, Hold, Standing, survey


def delete_incomplete(request: Request, *, dry_run: bool, confirm: Callable[[], bool]) -> int:
    standings = survey(request.sweep, request.definitions, Claims.read(request.sweep))
    print(status.upstream_summary(standings))
    if live := sum(standing.hold in (Hold.LIVE, Hold.STOPPING) for standing in standings):
        note(f"Sparing {status.count_of(live)}, running or queued.")
    doomed = {standing.job.name: standing.job for standing in standings if _is_dead(standing)}
    if dry_run:
        print(*doomed.values(), f"Would delete {status.count_of(len(doomed))}.", sep="\n")
        return 0
    if not doomed:
        print("Nothing to delete.")
        return 0
    print(f"About to delete {status.count_of(len(doomed))}.", flush=True)
    if not confirm():
        return 0
    with request.sweep.locked():  # jobs may have started or finished while the question stood
        standings = survey(request.sweep, request.definitions, Claims.read(request.sweep))
        deleted = [
            delete_run(each.job.folder) for each in standings if each.job.name in doomed and _is_dead(each)
        ]
    print(f"Deleted {status.count_of(sum(deleted))}.")
    return 0


def delete_run(folder: RunFolder) -> bool:
    """Delete a run's folder, unless a process is training in it."""
    # Renamed first, so that being killed half-way cannot leave half a run to resume from.
    doomed = folder.path.with_name(f".{folder.path.name}.deleted{os.getpid()}")
    try:
        with folder.locked(patience=0.2):
            folder.path.rename(doomed)
    except FolderBusyError:
        return False
    if doomed.is_symlink():
        doomed.unlink()
    else:
        shutil.rmtree(doomed)
    return True


def _is_dead(standing: Standing) -> bool:
    return standing.has_folder and standing.state not in FINISHED and standing.hold in (None, Hold.FOREIGN)
