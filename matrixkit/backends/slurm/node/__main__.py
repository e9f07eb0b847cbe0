"""The program on a job's nodes. It serves sandboxes until matrixkit closes the link or dies."""

from __future__ import annotations

import sys

assert sys.platform != "win32"

import math
import os
import signal
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from matrixkit.agent.link import Link
from matrixkit.agent.rpc import Channel, Server
from matrixkit.agent.threads import in_thread
from matrixkit.backends.remote.server import SandboxServer
from matrixkit.backends.slurm.file_transport import (
    HEARTBEAT_SECONDS,
    SILENT_SECONDS,
    STARTED,
    WINDOW,
    FileTransport,
)
from matrixkit.backends.slurm.node import apptainer, tree
from matrixkit.backends.slurm.node.request import LaunchRequest, NodeInfo
from matrixkit.executors.host import trees
from matrixkit.executors.protocol import Exit, Sandbox
from matrixkit.model.errors import MachineError

_GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK")
# Slurm signals a job's processes one by one, so the cell may hear of a pre-emption before we do.
_SIGNAL_SECONDS = 0.1
# How long the cell's last output gets after SIGTERM.
_LAST_OUTPUT_SECONDS = 3.0
# For its processes to end and its files to be removed. Slurm may allow less.
_ENDING_SECONDS = 120.0


class Node(Server):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder
        self._terminated_at = math.inf
        self.expose("node", self, calls=["info"])
        SandboxServer(self, self._open_sandbox)

    def run(self) -> None:
        signal.signal(signal.SIGTERM, self._on_sigterm)
        threading.excepthook = self.keep_crash
        transport = FileTransport(self._folder, on_node=True)
        link = Link(self.accept, window=WINDOW, heartbeats=False)
        link.attach(transport.wire)
        try:
            # Not on this thread, where a slow file system would delay the signal's handler.
            in_thread(lambda: self._exchange(transport, link)).result()
        finally:
            link.close()
            self.join(time.monotonic() + _ENDING_SECONDS)

    def info(self) -> NodeInfo:
        name = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
        return NodeInfo(name, _allocated_gpus(), _free_port(), socket.gethostname())

    def respond(self, channel: Channel, response: object) -> None:
        """Give no response after SIGTERM: whatever the cell does then, it did not finish."""
        if isinstance(response, (Exit, Exception)):
            time.sleep(_SIGNAL_SECONDS)
        if self._terminated_at == math.inf:
            super().respond(channel, response)

    def _on_sigterm(self, *_: object) -> None:
        self._terminated_at = min(self._terminated_at, time.monotonic())

    def _exchange(self, transport: FileTransport, link: Link) -> None:
        """Carry the link's bytes for as long as there is a reason to."""
        last_heartbeat = 0.0
        last_seen = checked_at = time.monotonic()
        while not transport.has_sent_all:
            transport.exchange()
            now = time.monotonic()
            if transport.has_received_all or now > self._terminated_at + _LAST_OUTPUT_SECONDS:
                link.close()
            if now > self._terminated_at + _LAST_OUTPUT_SECONDS + 1:
                return
            if now - checked_at < HEARTBEAT_SECONDS:
                continue
            checked_at = now
            heartbeat = self._read_heartbeat()
            # Clocks differ between machines, so only a change counts.
            if heartbeat != last_heartbeat:
                last_heartbeat = heartbeat
                last_seen = now
            elif now - last_seen > SILENT_SECONDS:
                # Output may lie there unread, and nobody else is left to remove it.
                trees.remove(self._folder)
                return

    def _read_heartbeat(self) -> float:
        with open(f"{self._folder.parent}.alive") as mark:
            return os.fstat(mark.fileno()).st_mtime

    @contextmanager
    def _open_sandbox(self, channel: Channel, request: LaunchRequest) -> Iterator[Sandbox]:
        hub_cache = request.job.host_inputs.hub_cache
        if hub_cache and not hub_cache.is_dir():
            fix = "point HF_HUB_CACHE at a file system that the nodes share"
            raise MachineError(f"the node has no Hub cache at {hub_cache}", fix, cause="slurm")
        request = _with_gpu_variables(request)
        with tree.private_folder(request.scratch, self.note) as folder:
            if request.image:
                opening = apptainer.launch(request, request.image, folder)
            else:
                opening = tree.launch_directly(request, folder, self.note)
            with opening as sandbox:
                yield sandbox


def _allocated_gpus() -> tuple[str, ...]:
    for name in (*_GPU_VARIABLES, "SLURM_JOB_GPUS"):
        if listed := os.environ.get(name):
            return tuple(gpu for gpu in listed.split(",") if gpu)
    return ()


def _free_port() -> int:
    """Choose by the job's number, so that jobs that share a node choose different ports."""
    first = int(os.environ["SLURM_JOB_ID"])
    for attempt in range(100):
        port = 20000 + (first + attempt * 1009) % 12000
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("", port))
            break
    return port


def _with_gpu_variables(request: LaunchRequest) -> LaunchRequest:
    """Set the variables that Slurm has set, since it knows which the node's make of GPU obeys."""
    attachment = request.job.attachment
    ids = ",".join(attachment.gpus)
    env = {name: ids for name in _GPU_VARIABLES if name in os.environ or not ids}
    if "ROCR_VISIBLE_DEVICES" in env and "CUDA_VISIBLE_DEVICES" not in env:
        # HIP applies this one too, and counts among the devices that the other has left.
        env["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(len(attachment.gpus))))
    return replace(request, job=replace(request.job, attachment=replace(attachment, env=env)))


def main() -> None:
    # There is one for each node, and srun numbers its tasks.
    folders = sys.argv[1:]
    folder = Path(folders[int(os.environ["SLURM_PROCID"]) if len(folders) > 1 else 0])
    # The folder goes when matrixkit does.
    with suppress(FileNotFoundError):
        if (folder / STARTED).read_text():
            sys.exit("this job has run before")
        (folder / STARTED).write_text("yes")
        Node(folder).run()


if __name__ == "__main__":
    main()
