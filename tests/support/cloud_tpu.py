"""A stand-in for the Cloud TPU API on loopback. Each worker of a "VM" is a real local sshd."""

import json
import os
import re
import signal
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import datetime, timezone
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from support import needs
from support.sshd import require_ssh, running_sshd

PROJECT, ZONE = "my-project", "us-east5-b"
_PATH = re.compile(r"/v2/(projects/[^/]+/locations/[^/]+)/(\w+)(?:/([^/:]+))?(?::(\w+))?")
_WORKERS = {"v6e-16": 4, "v5p-16": 2}
# A worker listens on 22 and knows the user that the key names. Ours cannot, so this bridges the
# gap. It goes nowhere but to a worker, whatever the SSH config of whoever runs the tests says.
_SSH = """#!/bin/sh
for word; do
  [ "$previous" = -- ] && port=$(cat "{ports}/$word" 2>/dev/null)
  previous=$word
done
[ "$port" ] || {{ echo "ssh: connect to host: No route to host" >&2; exit 255; }}
exec {ssh} -oPort="$port" -oUser={user} -oProxyCommand=none -oIdentityAgent=none \\
  -oKexAlgorithms=curve25519-sha256 "$@"
"""
# A second line of defence, for every Python that the tests start with this environment.
_LOOPBACK_ONLY = """
import sys

def guard(event, arguments):
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in ("127.0.0.1", "localhost", "", None):
        with open({log!r}, "a") as log:
            print(host, file=log)
        raise RuntimeError(f"a test tried to reach {{host}}")

sys.addaudithook(guard)
"""


class ApiError(Exception):
    """Its arguments are the status and the message."""


@dataclass
class Resource:
    name: str
    request: dict
    state: str = "WAITING_FOR_RESOURCES"
    created: float = field(default_factory=time.time)
    failure: str = ""
    # The node, while there is one.
    labels: dict | None = None
    workers: list = field(default_factory=list)
    running: ExitStack = field(default_factory=ExitStack)

    @property
    def id(self):
        return self.name.rpartition("/")[2]

    @property
    def node(self):
        return self.request["tpu"]["nodeSpec"][0]["node"]

    def json(self):
        state = {"state": self.state}
        if self.failure:
            state["failedData"] = {"error": {"code": 8, "message": self.failure}}
        created = datetime.fromtimestamp(self.created, timezone.utc).isoformat()
        return {**self.request, "name": self.name, "state": state, "createTime": created}


class CloudTpu:
    def __init__(self, folder):
        self._folder = folder
        self.resources = {}
        # Every resource that was ever requested.
        self.requested = []
        # By type, the state in which requests stay. Others become active at the second look.
        self.stuck = {}
        # By (method, collection), errors to answer with. One whose status is 403 stays.
        self.errors = {}
        self.seconds_to_answer_a_delete = 0
        self.has_wrong_host_keys = False
        self._lock = threading.RLock()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _handler(self))
        self.address = f"127.0.0.1:{self._server.server_port}"
        self.env = self._environment()
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def _environment(self):
        # Here, since servers start in a thread of the stand-in, which cannot skip a test.
        require_ssh()
        folder = self._folder
        for name in ("bin", "ports", "python", "tmp"):
            (folder / name).mkdir(parents=True)
        ssh = _SSH.format(ports=folder / "ports", ssh=needs.program("ssh"), user=needs.account())
        (folder / "bin/ssh").write_text(ssh)
        (folder / "bin/ssh").chmod(0o755)
        guard = _LOOPBACK_ONLY.format(log=str(folder / "strays"))
        (folder / "python/sitecustomize.py").write_text(guard)
        paths = filter(None, (str(folder / "python"), os.environ.get("PYTHONPATH")))
        return {
            # Plain HTTP means anonymous credentials. Should any be looked for, none can be found.
            "CLOUDSDK_API_ENDPOINT_OVERRIDES_TPU": f"http://{self.address}/",
            "NO_GCE_CHECK": "true",
            **dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_IP"), self.address),
            "GOOGLE_APPLICATION_CREDENTIALS": str(folder / "no-credentials"),
            "CLOUDSDK_CONFIG": str(folder / "no-gcloud"),
            "GOOGLE_API_USE_CLIENT_CERTIFICATE": "false",
            **dict.fromkeys(("no_proxy", "NO_PROXY"), "127.0.0.1"),
            "PYTHONPATH": os.pathsep.join(paths),
            "PATH": f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}",
            "TMPDIR": str(folder / "tmp"),
        }

    @property
    def keys(self):
        """The private keys that runs have left on disk."""
        return list(self._folder.glob("tmp/*/key"))

    def add(self, name, zone=ZONE, *, age=0, state="ACTIVE", renewed=None, **node):
        """A resource of someone's making, with no workers."""
        path = f"projects/{PROJECT}/locations/{zone}/queuedResources/{name}"
        request = {"tpu": {"nodeSpec": [{"nodeId": name, "node": node}]}}
        labels = {**node.get("labels", {}), **(renewed or {})} if state == "ACTIVE" else None
        self.resources[path] = Resource(path, request, state, time.time() - age, labels=labels)

    def preempt(self, resource):
        with self._lock:
            resource.state, resource.labels = "SUSPENDED", None
            self._power_off(resource)

    def close(self):
        self._server.shutdown()
        self._server.server_close()
        for resource in self.requested:
            self._power_off(resource)
        assert not (self._folder / "strays").exists(), (self._folder / "strays").read_text()

    def answer(self, method, url, body):
        if not (found := _PATH.fullmatch(url.path)):
            raise ApiError(400, f"no such method: {url.path}")
        parent, collection, name, verb = found.groups()
        query = {key: values[0] for key, values in parse_qs(url.query).items()}
        time.sleep(self.seconds_to_answer_a_delete if method == "DELETE" else 0)
        with self._lock:
            if errors := self.errors.get((method, collection)):
                raise ApiError(*(errors[0] if errors[0][0] == 403 else errors.pop(0)))
            if name is None and method == "GET":
                return self._page(parent, int(query.get("pageToken", 0)))
            if name is None:
                return self._create(f"{parent}/{collection}/{query['queuedResourceId']}", body)
            resource = self.resources.get(f"{parent}/queuedResources/{name}")
            if resource is None or (collection == "nodes" and resource.labels is None):
                raise ApiError(404, f"{name} was not found")
            if collection == "nodes":
                return self._node(resource, method, verb, body)
            if method == "DELETE":
                return self._delete(resource, query.get("force") == "true")
            return self._look(resource)

    def _page(self, parent, start):
        there = [each for each in self.resources.values() if each.name.startswith(f"{parent}/")]
        token = str(start + 3) if there[start + 3 :] else ""
        page = [each.json() for each in there[start : start + 3]]
        return {"queuedResources": page, "nextPageToken": token}

    def _create(self, name, body):
        if name in self.resources:
            raise ApiError(409, "it exists already")
        self.resources[name] = Resource(name, body)
        self.requested.append(self.resources[name])
        return {"name": name.replace("queuedResources", "operations")}

    def _look(self, resource):
        before = resource.json()
        if resource.state == "WAITING_FOR_RESOURCES":
            resource.state = self.stuck.get(resource.node["acceleratorType"], "ACTIVE")
            if resource.state == "FAILED":
                resource.failure = "There is no more capacity in the zone"
            if resource.state == "ACTIVE":
                self._power_on(resource)
        return before

    def _delete(self, resource, force):
        if resource.state == "PROVISIONING" or (resource.state == "ACTIVE" and not force):
            raise ApiError(400, f"it cannot be deleted while it is {resource.state}")
        self._power_off(self.resources.pop(resource.name))
        return {"name": resource.name.replace("queuedResources", "operations")}

    def _node(self, resource, method, verb, body):
        if method == "PATCH":
            resource.labels = body["labels"]
            return {"name": "update"}
        if verb == "getGuestAttributes":
            file = "user-key.wrong" if self.has_wrong_host_keys else "host-key.pub"
            keys = [(each.folder / file).read_text().split() for each in resource.workers]
            items = [[{"key": key[0], "value": key[1]}] for key in keys]
            return {"guestAttributes": [{"queryValue": {"items": each}} for each in items]}
        endpoint = {"ipAddress": "127.0.0.1", "port": 8470}
        endpoints = [endpoint] * len(resource.workers)
        return {"state": "READY", "labels": resource.labels, "networkEndpoints": endpoints}

    def _power_on(self, resource):
        resource.labels = resource.node["labels"]
        for number in range(_WORKERS.get(resource.node["acceleratorType"], 1)):
            alias = f"{resource.id}-w{number}"
            sshd = running_sshd(self._folder / alias, STAND_IN_VM=resource.id)
            resource.workers.append(worker := resource.running.enter_context(sshd))
            authorized = worker.folder / "user-key.pub"
            (worker.folder / "user-key.wrong").write_text(authorized.read_text())
            authorized.write_text(resource.node["metadata"]["ssh-keys"].partition(":")[2])
            (self._folder / "ports" / alias).write_text(str(worker.port))

    def _power_off(self, resource):
        for port in self._folder.glob(f"ports/{resource.id}-*"):
            port.unlink()
        resource.running.close()
        # What its logins have started goes with it.
        mark = f"STAND_IN_VM={resource.id}".encode()
        for environment in Path("/proc").glob("[0-9]*/environ") if resource.workers else ():
            with suppress(OSError):
                if mark in environment.read_bytes().split(b"\0"):
                    os.kill(int(environment.parent.name), signal.SIGTERM)


def _handler(cloud):
    class Handler(BaseHTTPRequestHandler):
        def handle_any(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
            try:
                if self.headers["Authorization"]:
                    raise ApiError(400, "a token was sent in the clear")
                status, answer = 200, cloud.answer(self.command, urlsplit(self.path), body)
            except ApiError as error:
                status, message = error.args
                answer = {"error": {"code": status, "message": message}}
            with suppress(OSError):
                self.send_response(status)
                self.end_headers()
                self.wfile.write(json.dumps(answer).encode())

        do_GET = do_POST = do_PATCH = do_DELETE = handle_any

        def log_message(self, *_):
            pass

    return Handler


@contextmanager
def running_cloud(folder):
    cloud = CloudTpu(folder)
    try:
        yield cloud
    finally:
        cloud.close()


def tpu_vm(tpu_type="v6e-4", **more):
    """A value for the setting."""
    return {"type": tpu_type, "zone": ZONE, "version": "v2-alpha", "project": PROJECT, **more}
