"""A board as a machine of the run."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from matrixkit.backends.hardware import Hardware
from matrixkit.backends.protocol import BackendContext
from matrixkit.backends.ssh.connection import from_root
from matrixkit.backends.ssh.host import BoardHost
from matrixkit.backends.ssh.leases import BoardLeases
from matrixkit.backends.ssh.mirroring import Mirroring
from matrixkit.backends.ssh.sessions import Sessions
from matrixkit.executors.protocol import Executor
from matrixkit.model.settings import Ssh


class SshMachine:
    """Nothing is connected until it is needed."""

    def __init__(self, target: Ssh, context: BackendContext, retries: int) -> None:
        self.name = target.host
        self._context = context
        self._sessions = Sessions(from_root(target, context.root), context, retries)
        self._source = Mirroring("source")
        system = self._sessions.service("system")
        self.hardware = Hardware(context.pools, system, self.name, context.note)
        self.leases = BoardLeases(self._sessions, context.wake)

    @property
    def cpus(self) -> int:
        session = self._sessions.latest
        return session.facts.cpus if session else 1

    def clock(self) -> float:
        session = self._sessions.latest
        return session.link.clock() if session else time.monotonic()

    def open_executor(self, *, containers: bool) -> Executor:
        if containers:
            from matrixkit.backends.ssh.docker import BoardDocker

            return BoardDocker(self._sessions, self._source, self._context)
        return BoardHost(self._sessions, self._source, self._context.cancel)

    def has_image(self, image_id: str) -> bool:
        return bool(self._sessions.service("engine").has_image(image_id))

    @contextmanager
    def turn(self, name: str, cancel: threading.Event) -> Iterator[bool]:
        with self._sessions.get().talk("leases", "turn", name) as channel:
            while not channel.stirs_within(0.1) and not cancel.is_set():
                pass
            yield not cancel.is_set() and channel.receive()

    def is_taken(self, name: str) -> bool:
        return bool(self._sessions.service("leases").is_locked(name))

    def close(self) -> None:
        self._sessions.close()
