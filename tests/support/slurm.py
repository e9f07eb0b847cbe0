"""A real Slurm on loopback: a controller, and two nodes that each declare two GPUs."""

import os
import secrets
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from support import needs, quick, tools
from support.checkout import wait_for

_CONFIG = """
ClusterName=tests
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
ReturnToService=1
GresTypes=gpu
NodeName=one NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=4 Gres=gpu:nvidia_h100:2
NodeName=two NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=4 Gres=gpu:a100:2
PartitionName=gpu Nodes=one,two Default=YES MaxTime=120
PartitionName=urgent Nodes=one,two PriorityTier=2
"""
_GRES = """
NodeName=one Name=gpu Type=nvidia_h100 File={folder}/gpu[0-1]
NodeName=two Name=gpu Type=a100 File={folder}/gpu[2-3]
"""


class Slurm:
    def __init__(self, folder):
        self.folder = folder
        # What a user of this cluster has.
        self.env = {"SLURM_CONF": str(folder / "slurm.conf")}

    def run(self, *command):
        env = {**os.environ, **self.env}
        done = subprocess.run(command, env=env, cwd=self.folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def queue(self, form="%i"):
        """The jobs that have not ended."""
        return self.run("squeue", "--noheader", f"--format={form}").splitlines()

    def jobs(self, comment):
        """What scontrol shows of each job, ended or not, that has this comment."""
        lines = self.run("scontrol", "--oneliner", "show", "job").splitlines()
        jobs = [dict(word.partition("=")[::2] for word in line.split()) for line in lines]
        return [job for job in jobs if job.get("Comment") == comment]

    def occupy(self, *options):
        """Someone else's job. Returns its id."""
        return self.run("sbatch", "--parsable", *options, "--wrap=exec sleep 600").strip()

    def empty(self):
        self.run("scancel", f"--user={os.getuid()}")
        wait_for(lambda: not self.queue(), "the queue to empty")


def _free_ports(count):
    with ExitStack() as stack:
        taken = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in taken]


def _write_config(folder):
    host = socket.gethostname().partition(".")[0]
    # Slurm listens on the address of this machine's name.
    if not socket.gethostbyname(socket.gethostname()).startswith("127."):
        needs.lacking("this machine's name does not lead to loopback")
    config = _CONFIG.format(folder=folder, host=host, ports=_free_ports(3))
    if needs.program("slurmd") == str(tools.BIN / "slurmd"):
        config += f"PluginDir={tools.libraries_of(tools.root_of('slurm'))}/slurm-wlm\n"
    (folder / "slurm.conf").write_text(config)
    (folder / "gres.conf").write_text(_GRES.format(folder=folder))
    for number in range(4):
        (folder / f"gpu{number}").symlink_to(os.devnull)
    (folder / "munge.key").write_bytes(secrets.token_bytes(128))
    (folder / "munge.key").chmod(0o600)


@contextmanager
def running_slurm():
    quick.needs_server()
    needs.root("run slurmd")
    names = ("munged", "slurmctld", "slurmd", "slurmstepd", "sbatch")
    munged, slurmctld, slurmd, slurmstepd, _ = map(needs.program, names)
    with ExitStack() as stack:
        # Not under pytest's folder, whose paths are too long for sockets.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        folder.chmod(0o755)
        _write_config(folder)
        slurm = Slurm(folder)

        def start(*command):
            with (folder / "daemons.log").open("ab") as log:
                env = {**os.environ, **slurm.env}
                daemon = subprocess.Popen(command, env=env, cwd=folder, stdout=log, stderr=log)
            stack.callback(daemon.wait)
            stack.callback(daemon.terminate)

        files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        start(munged, "-F", *(f"--{name}={folder}/munge.{end}" for name, end in files.items()))
        wait_for((folder / "munge.socket").exists, "munged")
        start(slurmctld, "-D")
        wait_for((folder / "state/clustername").exists, "slurmctld")
        for node in ("one", "two"):
            start(slurmd, "-D", "-d", slurmstepd, "-N", node)
        wait_for(lambda: set(slurm.run("sinfo", "-ho", "%t").split()) == {"idle"}, "the nodes", 60)
        stack.callback(slurm.empty)
        yield slurm
