"""The machine that matrixkit itself runs on."""

from __future__ import annotations

import socket
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import TYPE_CHECKING

from matrixkit.agent.system import System
from matrixkit.backends.hardware import Hardware
from matrixkit.backends.ledger_machine import LocalLedgerMachine
from matrixkit.backends.protocol import AttachedDevices, Backend, BackendContext
from matrixkit.backends.resources import Allocation, Resources
from matrixkit.executors.protocol import Executor
from matrixkit.model.settings import DeviceCount, Settings

if TYPE_CHECKING:
    from matrixkit.backends.checks.diagnostic import Diagnostic
    from matrixkit.backends.checks.local import LocalCheck


class LocalBackend(Backend):
    shares_hub_cache = True

    def __init__(self, context: BackendContext) -> None:
        self._context = context
        self._machine = LocalMachine(context)

    def machine(self, settings: Settings) -> LocalMachine:
        return self._machine

    def check(self, settings: Settings) -> Iterable[Diagnostic]:
        return self._check.check(settings)

    def close(self) -> None:
        self._machine.close()

    @cached_property
    def _check(self) -> LocalCheck:
        from matrixkit.backends.checks.local import LocalCheck

        return LocalCheck(self._context)


class LocalMachine(LocalLedgerMachine):
    def __init__(self, context: BackendContext) -> None:
        self.name = socket.gethostname()
        self._context = context
        self._cpus = System().cpus()
        self._hardware = Hardware(context.pools, System(), note=context.note)
        super().__init__(context.note, self._hardware.foreign_processes)

    @property
    def max_jobs(self) -> int:
        return self._cpus

    def resolve(self, settings: Settings, count: DeviceCount | None = None) -> Resources:
        return self._hardware.resolve(settings, count)

    def facts(self, settings: Settings) -> dict[str, str]:
        return self._hardware.facts(settings)

    def attach(
        self,
        allocation: Allocation,
        settings: Settings,
        time_limit: float | None,
        waiting: Callable[[str], None],
    ) -> AbstractContextManager[AttachedDevices]:
        return nullcontext(self._hardware.attach(allocation, settings))

    def executor(self, *, containers: bool) -> Executor:
        context = self._context
        # Imported here, so that listing and host runs do not pay for docker-py.
        if containers:
            from matrixkit.executors.docker.executor import DockerExecutor

            return DockerExecutor(context.root, context.run_id, note=context.note)
        from matrixkit.executors.host.executor import HostExecutor

        return HostExecutor(
            context.state, context.state / "caches", (self.ledger.alive,), note=context.note
        )
