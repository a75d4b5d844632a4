import contextlib
import io
import subprocess
import sys
import time
from pathlib import Path

from domainbed.runs.folder import RunFolder
from domainbed.scripts import collect_results
from tests.support import comparable

TOY_PLUGIN = Path(__file__).with_name("toy_plugin.py")
ONE_DRAW = ["--n_hparams", "1", "--n_trials", "1"]


def toy_flags(*algorithms, output_dir="out", held_out=("--single_test_envs",)):
    """Three quick jobs for each algorithm."""
    flags = ["--plugins", str(TOY_PLUGIN), "--datasets", "Toy", "--algorithms", *algorithms, *ONE_DRAW]
    return [*flags, *held_out, "--device", "cpu", "--output_dir", str(output_dir), "--skip_confirmation"]


def runs(output_dir="out"):
    return [RunFolder(path) for path in sorted(Path(output_dir).glob("?" * 32)) if path.is_dir()]


def states(output_dir="out"):
    return sorted(str(run.state()) for run in runs(output_dir))


def results(output_dir):
    """Each job's records, and the tables."""
    with contextlib.redirect_stdout(io.StringIO()) as tables:
        assert collect_results.main(["--input_dir", str(output_dir)]) == 0
    return {run.path.name: comparable(run.records()) for run in runs(output_dir)}, tables.getvalue()


@contextlib.contextmanager
def launcher_process(*arguments):
    """`domainbed sweep ARGUMENTS` in the background, writing to launcher.log."""
    command = [sys.executable, "-m", "domainbed", "sweep", *map(str, arguments)]
    with open("launcher.log", "ab") as log:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        log = Path("launcher.log")
        assert time.monotonic() < deadline, log.read_text() if log.exists() else "timed out"
        time.sleep(0.02)
    return value


def worker_ids():
    """The processes that have taken a step of the toy plugin's Slow or Diverging."""
    return {int(path.name.removeprefix("worker-")) for path in Path().glob("worker-*")}
