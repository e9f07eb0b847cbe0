"""A host behind SSH as a machine of the run."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING

from matrixkit.agent.threads import parallel_map
from matrixkit.backends.hardware import Hardware
from matrixkit.backends.ledger_machine import LedgerMachine
from matrixkit.backends.protocol import AttachedDevices, Backend, BackendContext
from matrixkit.backends.resources import Allocation, Resources
from matrixkit.backends.ssh.connection import from_root
from matrixkit.backends.ssh.host import SshHostExecutor
from matrixkit.backends.ssh.leases import RemoteLedger
from matrixkit.backends.ssh.session import Sessions
from matrixkit.executors.protocol import Executor
from matrixkit.model.settings import DeviceCount, Settings, Ssh

if TYPE_CHECKING:
    from matrixkit.backends.checks.diagnostic import Diagnostic
    from matrixkit.backends.ssh.check import SshCheck


class SshBackend(Backend):
    def __init__(self, context: BackendContext) -> None:
        self._context = context
        self._machines: dict[Ssh, SshMachine] = {}
        self._checks: dict[Ssh, SshCheck] = {}

    def machine(self, settings: Settings) -> SshMachine:
        target = settings.ssh
        assert target
        if target not in self._machines:
            self._machines[target] = SshMachine(target, self._context, settings.infra_retries)
        return self._machines[target]

    def check(self, settings: Settings) -> Iterable[Diagnostic]:
        from matrixkit.backends.ssh.check import SshCheck

        target = settings.ssh
        assert target
        if target not in self._checks:
            self._checks[target] = SshCheck(target, self._context)
        return self._checks[target].check(settings)

    def close(self) -> None:
        parallel_map(self._machines.values(), SshMachine.close)


class SshMachine(LedgerMachine):
    def __init__(self, target: Ssh, context: BackendContext, retries: int) -> None:
        self.name = target.host
        self._context = context
        self._sessions = Sessions(from_root(target, context.root), context, retries)
        system = self._sessions.service("system")
        self.hardware = Hardware(context.pools, system, self.name, context.note)
        self.ledger = RemoteLedger(self._sessions, context.wake)
        super().__init__(self.ledger.exchange, context.note, self.hardware.foreign_processes)

    @property
    def max_jobs(self) -> int:
        session = self._sessions.latest
        return session.info.cpus if session else 1

    def clock(self) -> float:
        session = self._sessions.latest
        return session.link.clock() if session else time.monotonic()

    def resolve(self, settings: Settings, count: DeviceCount | None = None) -> Resources:
        return self.hardware.resolve(settings, count)

    def facts(self, settings: Settings) -> dict[str, str]:
        return self.hardware.facts(settings)

    def attach(
        self,
        allocation: Allocation,
        settings: Settings,
        time_limit: float | None,
        waiting: Callable[[str], None],
    ) -> AbstractContextManager[AttachedDevices]:
        return nullcontext(self.hardware.attach(allocation, settings))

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
