"""A host behind SSH as a machine of the run."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from matrixkit.backends.devices.hardware import Hardware
from matrixkit.backends.ledger_machine import LedgerMachine
from matrixkit.backends.protocol import BackendContext, Diagnostic, Machine, StaticBackend
from matrixkit.backends.remote.hub_client import RemoteHubCache
from matrixkit.backends.ssh.connection import from_root
from matrixkit.backends.ssh.host import SshHostExecutor
from matrixkit.backends.ssh.leases import RemoteLedger
from matrixkit.backends.ssh.session import Sessions
from matrixkit.executors.protocol import Executor
from matrixkit.model.settings import Settings, Ssh

if TYPE_CHECKING:
    from matrixkit.backends.ssh.check import SshCheck


class SshBackend(StaticBackend):
    def __init__(self, context: BackendContext) -> None:
        super().__init__(context)
        self._checks: dict[Ssh, SshCheck] = {}

    def make_machine(self, settings: Settings) -> SshMachine:
        assert settings.ssh
        return SshMachine(settings.ssh, self.context, settings.infra_retries)

    def machine(self, settings: Settings) -> Machine:
        machine = super().machine(settings)
        assert isinstance(machine, SshMachine)
        machine.allow_retries(settings.infra_retries)
        return machine

    def check(self, settings: Settings) -> Iterable[Diagnostic]:
        from matrixkit.backends.ssh.check import SshCheck

        target = settings.ssh
        assert target
        if target not in self._checks:
            self._checks[target] = SshCheck(target, self.context)
        return self._checks[target].check(settings)


class SshMachine(LedgerMachine):
    hub_cache: RemoteHubCache

    def __init__(self, target: Ssh, context: BackendContext, retries: int) -> None:
        self.name = target.host
        self._context = context
        self._sessions = Sessions(from_root(target, context.root), context, retries)
        system = self._sessions.service("system")
        hardware = Hardware(context.pools, system, self.name, context.note)
        self.hub_cache = RemoteHubCache(self.name, lambda: self._sessions.get().rpc, context)
        self.ledger = RemoteLedger(self._sessions, context.wake)
        super().__init__(hardware, self.ledger.exchange, context.note)

    @property
    def max_jobs(self) -> int:
        session = self._sessions.latest
        return session.info.cpus if session else 1

    def allow_retries(self, retries: int) -> None:
        """Give the connection the most retries of any cell that shares it."""
        self._sessions.retries = max(self._sessions.retries, retries)

    def clock(self) -> float:
        session = self._sessions.latest
        return session.link.clock() if session else time.monotonic()

    def executor(self, *, containers: bool) -> Executor:
        if containers:
            from matrixkit.backends.ssh.docker import SshDockerExecutor

            return SshDockerExecutor(self._sessions, self._context)
        return SshHostExecutor(self._sessions, self._context)

    @contextmanager
    def lock(self, name: str, cancel: threading.Event) -> Iterator[bool]:
        with self._sessions.get().rpc.stream("leases.lock", name) as channel:
            while not channel.readable_within(0.1) and not cancel.is_set():
                pass
            yield not cancel.is_set() and channel.receive()

    def is_locked(self, name: str) -> bool:
        return bool(self._sessions.service("leases").is_locked(name))

    def pinned(self) -> set[str]:
        theirs: set[str] = self._sessions.service("leases").snapshots_in_use()
        return theirs | self._pinned

    def close(self) -> None:
        self._sessions.close()
