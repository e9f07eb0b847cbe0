"""One container, from its creation to its removal."""

from __future__ import annotations

import base64
import logging
import secrets
import socket
import struct
import tarfile
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any

from docker.errors import APIError, NotFound

from matrixkit.agent.processes import ProcessInfo
from matrixkit.executors import running
from matrixkit.executors.artifacts import ArtifactWriter
from matrixkit.executors.docker.engine import ENGINE_ERRORS, Engine, root_cause
from matrixkit.executors.docker.inside import (
    LIST_PROCESSES,
    extract_artifacts,
    parse_processes,
    signal_script,
)
from matrixkit.executors.docker.payload import folder_path
from matrixkit.executors.protocol import Exit, Folder
from matrixkit.executors.running import Reports
from matrixkit.model.errors import MachineError
from matrixkit.model.text import one_line

_log = logging.getLogger(__name__)
_FRAME = struct.Struct(">BxxxL")
_STANDARD_OUTPUT = 1
# The arguments of docker-py's containers.create that its low-level calls take as they are.
_CONFIG = {
    *("image", "entrypoint", "command", "stdin_open", "labels", "environment"),
    *("use_config_proxy", "healthcheck"),
}
_HOST_CONFIG = {
    *("log_config", "tmpfs", "init", "mounts", "shm_size", "mem_limit", "memswap_limit"),
    *("network_mode", "privileged", "devices", "device_requests", "runtime", "ulimits", "cap_add"),
}


class Container:
    def __init__(self, engine: Engine, container_id: str) -> None:
        self.id = container_id
        self._engine = engine
        self._socket: Any = None
        self._received = bytearray()
        self.reports = Reports()
        self.end_mark = b"\x1e" + secrets.token_hex(16).encode()
        # Output that may be the beginning of the mark.
        self._pending = b""
        self._was_stopped_by_us = False

    def start(self, payload: bytes) -> None:
        """Attach, start and send the payload. Nothing is printed sooner, so no output is lost."""
        streams = {"stdin": 1, "stdout": 1, "stderr": 1, "stream": 1}
        with self._engine.doing("start a container"):
            attach = partial(self._engine.api.attach_socket, self.id, params=streams)
            self._stream = self._engine.open_stream(attach)
            self._socket = self._stream.socket
            self._engine.api.start(self.id)
            with suppress(BrokenPipeError, ConnectionResetError):
                self._socket.sendall(payload)
        _log.debug("container %.12s started", self.id)

    def restart(self, payload: bytes) -> None:
        """Run something else among the files that its job left."""
        self.close()
        with self._engine.doing("wait for a container"):
            if self._socket is not None:
                self._engine.api.wait(self.id)
        self._received.clear()
        self.reports = Reports()
        self.start(payload)

    def read(self) -> bytes:
        while self._socket is not None:
            if output := self._without_mark(take_frames(self._received, self.reports)):
                return output
            try:
                data = self._socket.recv(1 << 20)
            except (OSError, ValueError):
                break
            if not data:
                break
            self._received += data
        rest, self._pending = self._pending, b""
        return rest

    def _without_mark(self, output: bytes) -> bytes:
        """Take out the mark that says that all output is here, and then let the container end."""
        output, mark, later = (self._pending + output).partition(self.end_mark)
        self._pending = b""
        if mark:
            self._send_line()
            return output + later
        at = output.rfind(self.end_mark[:1], -len(self.end_mark))
        if at >= 0 and self.end_mark.startswith(output[at:]):
            output, self._pending = output[:at], output[at:]
        return output

    def stop(self) -> None:
        self._was_stopped_by_us = True
        self._send_line()

    def _send_line(self) -> None:
        # A line, not a half-close, which TLS and SSH connections cannot do.
        with suppress(OSError, AttributeError):
            self._socket.sendall(b"stop\n")

    def kill(self) -> None:
        self.disconnect()
        with suppress(*ENGINE_ERRORS):
            self._engine.api.kill(self.id)

    def disconnect(self) -> None:
        with suppress(OSError, AttributeError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        if self._socket is not None:
            self._stream.close()

    def processes(self) -> list[ProcessInfo]:
        return parse_processes(self._execute(LIST_PROCESSES))

    def send_signal(self, pids: Sequence[int], *names: str) -> None:
        self._execute(signal_script(pids, names))

    def _execute(self, script: str) -> bytes:
        try:
            created = self._engine.api.exec_create(self.id, ["sh", "-c", script], stderr=False)
            return bytes(self._engine.api.exec_start(created["Id"]))
        except ENGINE_ERRORS:
            return b""

    def wait(self) -> Exit:
        # If only the connection broke, the supervisor now ends the job.
        self.disconnect()
        with self._engine.doing("wait for a container"):
            try:
                code = int(self._engine.api.wait(self.id)["StatusCode"])
                state = self._engine.api.inspect_container(self.id)["State"]
            except NotFound:
                raise lost_container("the container was removed from outside") from None
        if problem := self.reports.get("problem"):
            return Exit(None, problem=problem)
        was_stopped = self.reports.get("stopped") is not None
        if was_stopped and not (state["OOMKilled"] or self._was_stopped_by_us):
            raise lost_container("the container was stopped from outside, or its connection broke")
        if self.reports.get("exit") == str(code) or state["OOMKilled"]:
            own = self.reports.timestamps
            return Exit(
                code, state["OOMKilled"], seconds=own.seconds, longest_silence=own.longest_silence
            )
        reported = str(self.reports)
        if "not found" in reported:
            raise MachineError(
                f"the image lacks a basic tool: {reported}",
                "install coreutils in it",
                cause="image",
            )
        raise lost_container(f"the container ended (status {code}) before its script did")

    def collect(self, writer: ArtifactWriter, folder: Folder) -> None:
        with closing(self.archive(folder)) as chunks:
            extract_artifacts(chunks, writer, folder)

    def archive(self, folder: Folder) -> Generator[bytes, None, None]:
        """Yield a tar stream of one of the job's folders, or nothing if that is empty."""
        if self.reports.get("exit") is not None:
            # The supervisor names each folder that is not empty.
            if self.reports.get(folder) is None:
                return
            if packed := self._packed(folder):
                yield packed
                return
        _log.debug("the engine copies the %s out of container %.12s", folder, self.id)
        what = f"copy the {folder} out"
        with self._engine.doing(what):
            if self._engine.podman_version:
                self._keep_mounted()
            try:
                chunks, _ = self._engine.api.get_archive(self.id, folder_path(folder))
            except NotFound:
                if self.reports.get(folder) is None:
                    return
                raise lost_container(f"the engine did not find the {folder}") from None
            # The engine does not remove a container while it is being read.
            with closing(chunks):
                yield from chunks

    def _packed(self, folder: Folder) -> bytes:
        """Return the folder's tar stream, if the supervisor sent it whole."""
        try:
            packed = base64.b64decode(self.reports.get(f"packed-{folder}") or "", validate=True)
        except ValueError:
            # A library that the job preloads may print into it.
            return b""
        return b"" if len(packed) % tarfile.BLOCKSIZE else packed

    def _keep_mounted(self) -> None:
        """Keep Podman from unmounting an ended container's files in the middle of a copy.

        It counts mounts, so one more keeps them until the container is removed.
        """
        api = self._engine.api
        url = f"{api.base_url}/v4.0.0/libpod/containers/{self.id}/mount"
        answer = api.post(url, timeout=api.timeout)
        if not answer.ok:
            raise lost_container(f"Podman could not mount the artifacts: {one_line(answer.text)}")


def take_frames(received: bytearray, reports: Reports) -> bytes:
    """Remove the whole frames. Returns their standard output, and adds the rest to `reports`."""
    output, at = [], 0
    while len(received) - at >= _FRAME.size:
        stream, size = _FRAME.unpack_from(received, at)
        end = at + _FRAME.size + size
        if end > len(received):
            break
        body, at = received[at + _FRAME.size : end], end
        if stream == _STANDARD_OUTPUT:
            output.append(body)
            reports.timestamps.add_output(size)
        else:
            reports.add(body)
    del received[:at]
    return b"".join(output)


def lost_container(problem: str) -> MachineError:
    return MachineError(problem, "check the engine's own log", cause="daemon", transient=True)


def remove_container(engine: Engine, container_id: str) -> bool:
    """Whether it is gone. When someone else is removing it, this waits some seconds for that."""
    for _ in range(50):
        try:
            engine.api.remove_container(container_id, v=True, force=True)
        except NotFound:
            return True
        except APIError as error:
            if "already in progress" not in str(error):
                raise
            time.sleep(0.1)
        else:
            _log.debug("container %.12s removed", container_id)
            return True
    return False


def remove_or_warn(engine: Engine, container_id: str) -> bool:
    """Remove a container, or warn that it is left. Returns whether it is gone."""
    try:
        return remove_container(engine, container_id)
    except APIError as error:
        why = one_line(str(error.explanation or error))
    except ENGINE_ERRORS as error:
        engine.lost.add(container_id)
        why = root_cause(error)
    engine.note(
        f"warning: the container {container_id[:12]} is left, as the engine did not remove it: "
        f"{why}; 'matrixkit clean' tries again"
    )
    return False


def _end_orphan(engine: Engine, container_id: str) -> bool:
    """Whether none of its processes is left. Its files may be."""
    try:
        return remove_container(engine, container_id) or has_stopped(engine, container_id)
    except APIError:
        return has_stopped(engine, container_id)
    except ENGINE_ERRORS:
        return engine.containers_have_ended()


def has_stopped(engine: Engine, container_id: str) -> bool:
    """Whether the engine says that none of the container's processes is left."""
    try:
        state = engine.api.inspect_container(container_id)["State"]
    except NotFound:
        return True
    except ENGINE_ERRORS:
        return False
    return not (state["Running"] or state["Paused"] or state["Status"] == "stopping")


def _create(engine: Engine, options: dict[str, Any]) -> str:
    if not options.keys() <= _CONFIG | _HOST_CONFIG:
        return str(engine.client.containers.create(**options).id)
    # containers.create would go on to ask the engine all about the container.
    config = {name: value for name, value in options.items() if name in _CONFIG}
    rest = {name: value for name, value in options.items() if name in _HOST_CONFIG}
    host_config = engine.api.create_host_config(**rest)
    return str(engine.api.create_container(host_config=host_config, **config)["Id"])


@contextmanager
def created(engine: Engine, options: dict[str, Any]) -> Iterator[Container]:
    with engine.doing("create a container"):
        container = Container(engine, _create(engine, options))
    _log.debug("container %.12s created from %s", container.id, options["image"])
    try:
        yield container
    finally:
        container.close()
        # The engine may fail to kill it, as when a process is stuck in a driver.
        if not remove_or_warn(engine, container.id) and not has_stopped(engine, container.id):
            running.report_orphan(partial(_end_orphan, engine, container.id))
