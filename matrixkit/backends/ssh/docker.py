"""The SSH host's Docker engine, driven by the usual executor through the link."""

from __future__ import annotations

import os
import secrets
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import docker
from msgspec import structs

from matrixkit.backends.protocol import BackendContext
from matrixkit.backends.ssh.mounts import source_on_host
from matrixkit.backends.ssh.remote_host.agent import ENGINE
from matrixkit.backends.ssh.session import Session, Sessions
from matrixkit.executors.docker.engine import Engine, engine_error
from matrixkit.executors.docker.executor import SLOT, DockerExecutor
from matrixkit.executors.docker.snapshots import OWNER
from matrixkit.executors.protocol import (
    Executor,
    Garbage,
    Job,
    Sandbox,
    Slot,
    Snapshot,
    SnapshotStore,
    StartTask,
)
from matrixkit.model.errors import MachineError
from matrixkit.model.settings import Mount, Settings
from matrixkit.source.frozen import Files


class SshDockerExecutor(Executor):
    """Passes each call to the session's own executor, so none starts on a lost lease."""

    def __init__(self, sessions: Sessions, context: BackendContext) -> None:
        self._sessions = sessions
        self._context = context
        self._executors: dict[Session, DockerExecutor] = {}
        self._lock = threading.Lock()
        sessions.repeatable(self._executor_for)

    def base(self, settings: Settings, source: Files, start: StartTask, *, fresh: bool) -> Snapshot:
        session = self._sessions.get()
        base = self._executor_for(session).base(settings, source, start, fresh=fresh)
        session.source.send(source, start)
        return base

    @property
    def snapshots(self) -> SnapshotStore:
        return self._current.snapshots

    def push(self, snapshot: Snapshot, start: StartTask, limit: float | None) -> str:
        return self._current.push(snapshot, start, limit)

    def has_image(self, image_id: str) -> bool:
        return self._current.has_image(image_id)

    def slots(self, pool_key: str) -> list[Slot]:
        return [SLOT]

    def clear_cache(self, name: str) -> list[str]:
        return self._current.clear_cache(name)

    def clean(self, what: Garbage, *, dry_run: bool = False) -> list[str]:
        if what == "this_run":
            # The agent removes the run's containers when it leaves.
            return []
        return self._current.clean(what, dry_run=dry_run)

    def stage(self, needed_outputs: Path, start: StartTask) -> None:
        self._sessions.repeatable(lambda session: session.inputs.send(needed_outputs, start))

    @contextmanager
    def open(self, slot: Slot, job: Job) -> Iterator[Sandbox]:
        session = self._sessions.for_job(job)
        job = session.inputs.for_job(job)
        mounts = tuple(_resolve_mount(mount, session) for mount in job.settings.mounts)
        settings = structs.replace(job.settings, mounts=mounts)
        job = replace(job, settings=settings, host_inputs=session.host_inputs(job.host_inputs))
        with self._executor_for(session).open(slot, job) as sandbox:
            yield sandbox

    @property
    def _current(self) -> DockerExecutor:
        return self._executor_for(self._sessions.get())

    def _executor_for(self, session: Session) -> DockerExecutor:
        with self._lock:
            if session not in self._executors:
                engine = _RemoteEngine(session)
                context = self._context
                executor = DockerExecutor(
                    context.root, context.run_id, engine, context.note, context.registry
                )
                if self._executors:
                    # A killed agent could not remove its own.
                    executor.clean("dead_runs")
                self._executors[session] = executor
            return self._executors[session]


def _resolve_mount(mount: Mount, session: Session) -> Mount:
    source = source_on_host(mount.source, session.target.host, session.info.home)
    return structs.replace(mount, source=source)


class _RemoteEngine(Engine):
    def __init__(self, session: Session) -> None:
        self._session = session
        session.rpc.call("engine.open", session.target.host, f"{OWNER}={self.owner}")
        self._path = os.path.join(session.scratch, f"engine-{secrets.token_hex(4)}")
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(self._path)
        listener.listen(128)
        threading.Thread(target=self._tunnel, args=(listener,), daemon=True).start()
        super().__init__(session.target.host)

    @property
    def owner(self) -> str:
        return self._session.info.identity

    def connect(self, **options: Any) -> docker.DockerClient:
        return docker.DockerClient(f"unix://{self._path}", **options)

    def cli_variables(self) -> dict[str, str]:
        tunnel = {"DOCKER_HOST": f"unix://{self._path}", "DOCKER_CONTEXT": "default"}
        return {**tunnel, "DOCKER_TLS": "", "DOCKER_TLS_VERIFY": ""}

    def is_dead(self, owner: str) -> bool:
        return bool(self._session.rpc.call("agent.is_dead", owner))

    def containers_have_ended(self) -> bool:
        """Say no, since this machine's processes tell nothing of the SSH host's."""
        return False

    def lacks(self, path: str) -> bool:
        return bool(self._session.rpc.call("engine.lacks", path))

    def has_foreign_files(self, folder: Path) -> bool:
        return bool(self._session.rpc.call("engine.has_foreign_files", folder))

    def put_files(
        self, container: str, files: Files, prefix: str, owner: tuple[int, int], folders: list[str]
    ) -> None:
        key = self._session.source.send(files)
        with self.doing("copy the source in"):
            said = self._session.rpc.call("engine.put", container, key, prefix, owner, folders)
        if said is not None:
            raise engine_error("copy the source in", said)

    @contextmanager
    def doing(self, what: str) -> Iterator[None]:
        try:
            with super().doing(what):
                yield
        except MachineError:
            if self._session.is_lost:
                raise self._session.lost() from None
            raise

    def _tunnel(self, listener: socket.socket) -> None:
        with listener, suppress(OSError):
            while True:
                self._session.link.open(ENGINE, listener.accept()[0])
