"""A private single-node Slurm on loopback, from Debian's slurm-wlm and munge.

`python -m tests.sweeping.slurm_cluster COMMAND...` runs a command against it and then stops it.
"""

import contextlib
import getpass
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.sweeping.helpers import wait_for

ARRAY_LIMIT = 2
_PATH = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin"])
_CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={root}/munge.socket
StateSaveLocation={root}/state
SlurmdSpoolDir={root}/spool
SlurmctldPidFile={root}/slurmctld.pid
SlurmdPidFile={root}/slurmd.pid
PlugStackConfig={root}/plugstack.conf
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
MaxArraySize={array_limit}
NodeName={host} NodeAddr=127.0.0.1 CPUs=1
PartitionName=main Nodes={host} Default=YES State=UP
"""


def why_unavailable():
    for program in ("munged", "slurmctld", "slurmd", "sbatch"):
        if not shutil.which(program, path=_PATH):
            return f"{program} is not installed (apt-get install slurm-wlm munge)"
    if os.geteuid() != 0:
        return "slurmd needs root"
    hosts = [line.split() for line in Path("/etc/hosts").read_text().splitlines()]
    if not any(words[0] == "127.0.0.1" for words in hosts if socket.gethostname() in words[1:]):
        return "Slurm listens on the host name's address, and /etc/hosts does not make that 127.0.0.1"
    return None


@contextlib.contextmanager
def slurm_cluster():
    """Yields the environment variables that point Slurm's commands at it."""
    with tempfile.TemporaryDirectory(prefix="slurm") as name, contextlib.ExitStack() as stack:
        root = Path(name)
        variables = _write_config(root)
        environment = {**os.environ, **variables, "PATH": _PATH}
        log = stack.enter_context(open(root / "daemons.log", "w"))

        def start(*command):
            daemon = subprocess.Popen(command, env=environment, stdout=log, stderr=log, cwd=root)
            stack.callback(daemon.wait)
            stack.callback(daemon.terminate)

        def ask(*command):
            return subprocess.run(command, env=environment, capture_output=True, text=True).stdout.strip()

        files = [f"--{kind}-file={root}/munge.{kind}" for kind in ("key", "pid", "seed")]
        start("munged", "--foreground", f"--socket={root}/munge.socket", *files)
        try:
            wait_for((root / "munge.socket").exists, seconds=30)
            start("slurmctld", "-D")
            start("slurmd", "-D")
            wait_for(lambda: ask("sinfo", "--noheader", "--format=%t") == "idle", seconds=60)
        except AssertionError:
            raise RuntimeError(f"Slurm did not start:\n{(root / 'daemons.log').read_text()}") from None
        try:
            yield variables
        finally:
            ask("scancel", "--partition=main")
            wait_for(lambda: not ask("squeue", "--noheader"), seconds=60)


def _write_config(root):
    root.chmod(0o755)
    (root / "munge.key").touch(0o600)
    (root / "munge.key").write_bytes(secrets.token_bytes(128))
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        ports = [first.getsockname()[1], second.getsockname()[1]]
    host = socket.gethostname().partition(".")[0]
    config = _CONFIG.format(
        root=root, host=host, ports=ports, user=getpass.getuser(), array_limit=ARRAY_LIMIT
    )
    (root / "slurm.conf").write_text(config)
    return {"SLURM_CONF": str(root / "slurm.conf")}


if __name__ == "__main__":
    if reason := why_unavailable():
        sys.exit(reason)
    with slurm_cluster() as cluster:
        sys.exit(subprocess.call(sys.argv[1:], env={**os.environ, **cluster}))
