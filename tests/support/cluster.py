"""A real Kubernetes cluster with two nodes and a registry, which all workers of a session share.

Each node offers four `nvidia.com/gpu` that are only a count. Pods have no route out.
"""

import json
import os
import secrets
import shutil
import socket
import socketserver
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import filelock
import yaml

from support import needs, quick

SCRIPT = Path(__file__).with_name("kubernetes.sh")
MANUAL_PAGE = Path(__file__).parents[2] / "docs/kubernetes.md"
# Names the folder of a cluster that outlives the tests. They start it if it does not run.
EXISTING = "MATRIXKIT_TESTS_CLUSTER"
_OWN = "MATRIXKIT_TESTS_OWN_CLUSTER"


@dataclass
class Cluster:
    # With an administrator's kubeconfig, kubectl on PATH, and the registry's address.
    env: dict

    @property
    def registry(self):
        return f"{self.env['REGISTRY']}/snapshots"

    def kubectl(self, *words, given=None):
        command = [shutil.which("kubectl", path=self.env["PATH"]), *map(str, words)]
        done = subprocess.run(command, env=self.env, input=given, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def namespace(self, folder):
        """Make a namespace, and an account that has only the manual's Role there."""
        name = f"test-{secrets.token_hex(4)}"
        role = json.loads(MANUAL_PAGE.read_text().partition("```json")[2].partition("```")[0])
        named = {"metadata": {"name": "matrixkit"}}
        binding = {"apiVersion": role["apiVersion"], "kind": "RoleBinding", **named}
        binding["roleRef"] = {"kind": "Role", "name": "matrixkit"}
        binding["subjects"] = [{"kind": "ServiceAccount", "name": "matrixkit", "namespace": name}]
        made = Namespace(self, name, folder / "kubeconfig")
        made.create(
            {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}},
            {"apiVersion": "v1", "kind": "ServiceAccount", **named},
            role,
            binding,
        )
        config = yaml.safe_load(Path(self.env["KUBECONFIG"]).read_text())
        config["users"][0]["user"] = {"token": made.kubectl("create", "token", "matrixkit").strip()}
        config["contexts"][0]["context"]["namespace"] = name
        made.kubeconfig.write_text(yaml.safe_dump(config))
        return made


@dataclass
class Namespace:
    cluster: Cluster
    name: str
    kubeconfig: Path

    @property
    def env(self):
        return {"KUBECONFIG": str(self.kubeconfig)}

    def kubectl(self, *words, given=None):
        return self.cluster.kubectl("--namespace", self.name, *words, given=given)

    def create(self, *objects):
        listed = {"apiVersion": "v1", "kind": "List", "items": objects}
        self.kubectl("create", "--validate=false", "-f", "-", given=json.dumps(listed))

    def objects(self, kinds="jobs,pods,secrets,configmaps,services"):
        found = json.loads(self.kubectl("get", kinds, "-o", "json"))["items"]
        return [each for each in found if each["metadata"]["name"] != "kube-root-ca.crt"]

    def pod_of(self, cell_id, worker=0):
        """The name of that worker's first pod that has not been deleted, if it has one."""
        for pod in self.objects("pods"):
            about = pod["metadata"]
            if (
                about["annotations"]["matrixkit.cell"] == cell_id
                and about["annotations"]["batch.kubernetes.io/job-completion-index"] == str(worker)
                and "deletionTimestamp" not in about
            ):
                return about["name"]
        return None


def choose_folder():
    """Tell this session's workers where the cluster belongs. Returns the function that stops it."""
    folder = Path(tempfile.gettempdir(), f"matrixkit-cluster-{secrets.token_hex(4)}")
    os.environ[_OWN] = str(folder)

    def stop():
        if folder.is_dir():
            subprocess.run(["bash", SCRIPT, "down", folder], check=True)
            shutil.rmtree(folder)
        Path(f"{folder}.lock").unlink(missing_ok=True)

    return stop


def started():
    quick.needs_server()
    folder = Path(os.environ.get(EXISTING) or os.environ[_OWN])
    needs.root("start Kubernetes")
    if sys.platform != "linux" or not Path("/sys/fs/cgroup/cpuset").is_dir():
        needs.lacking("the test cluster needs Linux with cgroup v1")
    for program in ("micromamba", "containerd", "iptables", "apt-get"):
        if not shutil.which(program, path=f"{os.environ['PATH']}:/usr/sbin"):
            needs.lacking(f"the test cluster needs {program}", ".ci/install")
    with filelock.FileLock(f"{folder}.lock"):
        if not (folder / "env").exists():
            up = ["bash", SCRIPT, "up", folder, "2"]
            done = subprocess.run(up, capture_output=True, text=True)
            assert done.returncode == 0, done.stdout + done.stderr
    show = ["bash", "-c", '. "$0" && env -0', folder / "env"]
    listed = subprocess.run(show, capture_output=True, text=True, check=True).stdout
    return Cluster(dict(each.partition("=")[::2] for each in listed.split("\0") if each))


class ApiProxy(socketserver.ThreadingTCPServer):
    """Stands between one test and the API server, so that an outage reaches no other test."""

    daemon_threads = True

    def __init__(self, namespace):
        super().__init__(("127.0.0.1", 0), _Forwarding)
        config = yaml.safe_load(namespace.kubeconfig.read_text())
        cluster = config["clusters"][0]["cluster"]
        self.target = ("127.0.0.1", urlsplit(cluster["server"]).port)
        cluster["server"] = f"https://127.0.0.1:{self.server_address[1]}"
        namespace.kubeconfig.write_text(yaml.safe_dump(config))
        self.answering = threading.Event()
        self.answering.set()
        self.connections = []
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def cut_connections(self):
        for each in self.connections:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def server_close(self):
        self.answering.set()
        self.shutdown()
        super().server_close()


class _Forwarding(socketserver.BaseRequestHandler):
    def handle(self):
        with socket.create_connection(self.server.target) as api:
            self.server.connections += [self.request, api]
            threading.Thread(target=self._copy, args=(api, self.request), daemon=True).start()
            self._copy(self.request, api)

    def _copy(self, source, target):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                self.server.answering.wait()
                target.sendall(data)
            target.shutdown(socket.SHUT_RDWR)
