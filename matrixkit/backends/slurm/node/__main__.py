"""The program of every batch job. It serves requests until it is told to leave."""

from __future__ import annotations

import sys

assert sys.platform != "win32"

import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

from matrixkit.agent.masking import Secrets
from matrixkit.backends.slurm.file_transport import (
    SILENT_SECONDS,
    FileTransport,
    NodeInfo,
    PollInterval,
)
from matrixkit.backends.slurm.node import apptainer, direct, tree
from matrixkit.backends.slurm.node.request import LaunchRequest
from matrixkit.executors.artifacts import ArtifactWriter
from matrixkit.executors.host import trees
from matrixkit.executors.protocol import Exit, Process, Sandbox
from matrixkit.executors.running import file_errors
from matrixkit.model.errors import MachineError

_GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK")
# Slurm signals a job's processes one by one, so the cell may hear of a pre-emption before we do.
_SIGNAL_SECONDS = 0.1


class _ArtifactBundle(ArtifactWriter):
    """Artifacts under numbers. Their names are masked, with their contents, on the way home."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, Secrets(()))
        self.names: list[str] = []
        self.left_out: list[tuple[str, ...]] = []

    def add(self, name: str, content: IO[bytes]) -> None:
        super().add(str(len(self.names)), content)
        self.names.append(name)

    def leave_out(self, name: str, *why: str) -> None:
        self.left_out.append((name, *why))


class Node:
    def __init__(self, transport: FileTransport) -> None:
        self._transport = transport
        self._stack, self._folders = ExitStack(), ExitStack()
        self._running: Sandbox | None = None
        self._writing = threading.Lock()
        self._output_error: OSError | None = None

    def serve(self) -> None:
        self._respond("node info", _node_info())
        poll_interval, heartbeat, last_seen = PollInterval(), 0.0, time.monotonic()
        while True:
            for number, method, arguments in self._transport.requests.receive():
                if method == "leave":
                    return
                self._respond(number, self._dispatch(method, arguments))
                poll_interval.reset()
            if heartbeat != (heartbeat := self._transport.last_heartbeat()):
                last_seen = time.monotonic()
            if time.monotonic() - last_seen > SILENT_SECONDS:
                self.finish()
                # Artifacts are not masked yet, and nobody else is left to remove them.
                trees.remove(self._transport.folder)
                return
            poll_interval.pause()

    def leave(self) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        try:
            self.finish()
            self._respond("leaving", True)
        finally:
            # Last, as it can take long. Slurm allows some seconds after its SIGTERM.
            self._folders.close()

    def launch(self, ended: str) -> None:
        request: LaunchRequest = self._transport.take_request()
        if (hub_cache := request.job.host_inputs.hub_cache) and not hub_cache.is_dir():
            fix = "point HF_HUB_CACHE at a file system that the nodes share"
            raise MachineError(f"the node has no Hub cache at {hub_cache}", fix, cause="slurm")
        request = _with_gpu_variables(request)
        self._folders.close()
        folder = self._folders.enter_context(tree.private_folder(request.scratch))
        if request.image:
            launching = apptainer.launch(request, request.image, folder)
        else:
            launching = direct.launch(request, folder)
        self._running = self._stack.enter_context(launching)
        running = self._running.process
        copying = threading.Thread(target=self._copy_output, args=(running, ended), daemon=True)
        copying.start()
        self._stack.callback(copying.join, 10)
        self._stack.callback(running.stop)

    def wait(self) -> Exit:
        assert self._running
        if self._output_error:
            raise self._output_error
        time.sleep(_SIGNAL_SECONDS)
        return self._running.process.wait()

    def collect(self) -> tuple[list[str], list[tuple[str, ...]]]:
        assert self._running
        self._running.collect(bundle := _ArtifactBundle(self._transport.artifacts))
        return bundle.names, bundle.left_out

    def finish(self) -> None:
        self._stack.close()

    def _dispatch(
        self, method: str, arguments: tuple[Any, ...]
    ) -> tuple[Any, dict[str, Any] | None]:
        targets = (self, self._running, self._running and self._running.process)
        work: Callable[..., Any] = next(getattr(t, method) for t in targets if hasattr(t, method))
        try:
            with file_errors():
                return work(*arguments), None
        except MachineError as error:
            fields = ("problem", "fix", "cause", "transient")
            return None, {name: getattr(error, name) for name in fields}

    def _copy_output(self, running: Process, ended: str) -> None:
        output = self._transport.output
        while data := running.read():
            try:
                output.write(data)
                output.offset += len(data)
            except OSError as error:
                self._output_error = error
                running.stop()
        with suppress(OSError):
            self._respond(ended, output.offset)

    def _respond(self, key: int | str, value: object) -> None:
        with self._writing:
            self._transport.responses.send(key, value)


def _node_info() -> NodeInfo:
    gpus = next(filter(None, map(os.environ.get, (*_GPU_VARIABLES, "SLURM_JOB_GPUS"))), "")
    node = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
    return NodeInfo(node, tuple(filter(None, gpus.split(","))), _port())


def _port() -> int:
    """By the job's number, so that jobs that share a node choose different ones."""
    first = int(os.environ["SLURM_JOB_ID"])
    for attempt in range(100):
        port = 20000 + (first + attempt * 1009) % 12000
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("", port))
            break
    return port


def _with_gpu_variables(request: LaunchRequest) -> LaunchRequest:
    """Slurm knows which of them the node's make of GPU obeys."""
    attachment = request.job.attachment
    ids = ",".join(attachment.gpus)
    env = {name: ids for name in _GPU_VARIABLES if name in os.environ or not ids}
    if "ROCR_VISIBLE_DEVICES" in env and "CUDA_VISIBLE_DEVICES" not in env:
        # HIP applies this one too, and counts among the devices that the other has left.
        env["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(len(attachment.gpus))))
    return replace(request, job=replace(request.job, attachment=replace(attachment, env=env)))


def _terminated(*_: object) -> None:
    raise SystemExit(128 + signal.SIGTERM)


def main() -> None:
    transport = FileTransport(Path(sys.argv[1]))
    if transport.responses.path.stat().st_size:
        sys.exit("this job has run before")
    node = Node(transport)
    # No result is given after this signal: whatever the cell does then, it did not finish.
    signal.signal(signal.SIGTERM, _terminated)
    try:
        # The folder goes when matrixkit does.
        with suppress(FileNotFoundError):
            node.serve()
    finally:
        with suppress(FileNotFoundError):
            node.leave()


if __name__ == "__main__":
    main()
