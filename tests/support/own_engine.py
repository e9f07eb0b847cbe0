"""A Docker engine that a test may stop, kill or fill without touching the machine's own."""

import shutil
import subprocess
import tempfile
from pathlib import Path

import docker
from docker.errors import DockerException

from support import images, needs, quick
from support.checkout import wait_for

# A network namespace of its own matters: with --bridge=none, dockerd deletes any docker0 it sees.
_APART = ("--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc")
_OPTIONS = (
    "--data-root /run/data --exec-root /run/exec --pidfile /run/dockerd.pid --bridge none "
    "--iptables=false --ip-forward=false --ip-masq=false --shutdown-timeout 3 "
    "--exec-opt native.cgroupdriver=cgroupfs"
)


class OwnEngine:
    """All of it lives under one shell, and goes when that shell's input closes."""

    def __init__(self):
        quick.needs_server()
        needs.root("start a Docker engine")
        self._dockerd = needs.program("dockerd")
        # Not under tmp_path, which is too long for a socket.
        self._folder = Path(tempfile.mkdtemp(prefix="matrixkit-engine-"))
        (self._folder / "daemon.json").write_text("{}")
        self.address = f"unix://{self._folder}/socket"
        self._shell = subprocess.Popen(
            [needs.program("unshare"), *_APART, "bash"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=self._folder,
            text=True,
            start_new_session=True,
        )
        if not self._do("mount -t tmpfs -o size=256m tmpfs /run"):
            self.close()
            needs.lacking("this machine allows no new namespaces")
        self.start()
        self.image = images.shell_image(self.client)

    def start(self, *options):
        where = " ".join(["--config-file daemon.json --host", self.address, *options])
        self._do(f"{self._dockerd} {where} {_OPTIONS} </dev/null >log 2>&1 & engine=$!")
        self.client = wait_for(self._connect, "the engine")

    def stop(self, signal_name):
        assert self._do(f"kill -{signal_name} $engine; wait $engine 2>/dev/null; true")

    def send(self, signal_name):
        assert self._do(f"kill -{signal_name} $engine")

    def kill_process(self, pid):
        """`pid` is as the engine gave it."""
        assert self._do(f"kill -KILL {pid}")

    def fill_disk(self):
        self._do("cat /dev/zero >/run/filler 2>/dev/null")

    def free_disk(self):
        self._do("rm -f /run/filler")

    def containers(self):
        return self.client.api.containers(all=True)

    def close(self):
        self._shell.communicate()
        shutil.rmtree(self._folder)

    def _do(self, command):
        try:
            print(f"{command}; echo $?", file=self._shell.stdin, flush=True)
        except BrokenPipeError:
            return False
        return self._shell.stdout.readline() == "0\n"

    def _connect(self):
        try:
            return docker.DockerClient(self.address, timeout=120)
        except DockerException:
            assert self._do("kill -0 $engine"), (self._folder / "log").read_text()
            return None
