"""The machine that matrixkit itself runs on."""

from __future__ import annotations

import socket
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from matrixkit.agent.system import System
from matrixkit.backends.hardware import Hardware
from matrixkit.backends.ledger_machine import LedgerMachine
from matrixkit.backends.lock_folder import open_ledger, user_and_process
from matrixkit.backends.protocol import AttachedDevices, Backend, BackendContext
from matrixkit.backends.resources import Allocation, Resources
from matrixkit.executors.protocol import Executor
from matrixkit.model.settings import DeviceCount, Settings


class LocalBackend(Backend):
    shares_hub_cache = True

    def __init__(self, context: BackendContext) -> None:
        self._machine = LocalMachine(context)

    def machine(self, settings: Settings) -> LocalMachine:
        return self._machine

    def close(self) -> None:
        self._machine.close()


class LocalMachine(LedgerMachine):
    def __init__(self, context: BackendContext) -> None:
        self.name = socket.gethostname()
        self._context = context
        self._cpus = System().cpus()
        self._hardware = Hardware(context.pools, System(), note=context.note)
        self._folder, self._ledger = open_ledger(user_and_process())
        super().__init__(self._ledger.exchange, context.note, self._hardware.foreign_processes)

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

        return HostExecutor(context.state, context.state / "caches", (self._ledger.alive,))

    def lock(self, name: str, cancel: threading.Event) -> AbstractContextManager[bool]:
        return self._folder.lock(name, cancel)

    def is_locked(self, name: str) -> bool:
        return self._folder.is_locked(name)

    def pinned(self) -> set[str]:
        return self._ledger.snapshots_in_use() | self._pinned

    def close(self) -> None:
        self._ledger.close()
