"""The machine that matrixkit itself runs on."""

from __future__ import annotations

import socket
import threading
from collections.abc import Iterable
from contextlib import AbstractContextManager
from functools import cached_property
from typing import TYPE_CHECKING

from matrixkit.agent.ledger import Ledger
from matrixkit.agent.locks import SharedFolder
from matrixkit.agent.system import System
from matrixkit.backends.devices.hardware import Hardware
from matrixkit.backends.ledger_machine import LedgerMachine
from matrixkit.backends.lock_folder import open_ledger, user_and_process
from matrixkit.backends.protocol import BackendContext, Diagnostic, StaticBackend
from matrixkit.executors.protocol import Executor
from matrixkit.model.settings import Settings

if TYPE_CHECKING:
    from matrixkit.backends.checks.engine import EngineCheck
    from matrixkit.backends.checks.requirements import DeviceCheck


class LocalBackend(StaticBackend):
    def make_machine(self, settings: Settings) -> LocalMachine:
        return LocalMachine(self.context)

    def check(self, settings: Settings) -> Iterable[Diagnostic]:
        # The checks are imported late, so that runs do not pay for them.
        from matrixkit.backends.checks import probe, requirements

        devices = self._device_check.check(settings)
        yield from devices
        if any(each.rules_out_runtime for each in devices):
            return
        if settings.in_container:
            yield from self._engine_check.check(settings)
        else:
            yield from map(Diagnostic.from_probe, probe.shell(requirements.shell_program(settings)))
            yield from requirements.python(settings)

    @cached_property
    def _device_check(self) -> DeviceCheck:
        from matrixkit.backends.checks.requirements import DeviceCheck

        return DeviceCheck.probing(self.context.pools, System(), "this machine")

    @cached_property
    def _engine_check(self) -> EngineCheck:
        from matrixkit.backends.checks.engine import EngineCheck

        return EngineCheck(self.context)


class LocalMachine(LedgerMachine):
    """Its leases, locks and pins are in this computer's lock folder."""

    def __init__(self, context: BackendContext) -> None:
        self.name = socket.gethostname()
        self._context = context
        self._cpus = System().cpus()
        hardware = Hardware(context.pools, System(), note=context.note)
        super().__init__(hardware, lambda update: self.ledger.exchange(update), context.note)
        self._opened: tuple[SharedFolder, Ledger] | None = None
        self._opening_ledger = threading.Lock()

    @property
    def max_jobs(self) -> int:
        return self._cpus

    def executor(self, *, containers: bool) -> Executor:
        context = self._context
        # Imported here, so that listing and host runs do not pay for docker-py.
        if containers:
            from matrixkit.executors.docker.executor import DockerExecutor

            return DockerExecutor(
                context.root, context.run_id, note=context.note, registry=context.registry
            )
        from matrixkit.executors.host.executor import HostExecutor

        return HostExecutor(
            context.state,
            context.state / "caches",
            (self.ledger.lock_descriptor,),
            note=context.note,
        )

    @property
    def ledger(self) -> Ledger:
        _, ledger = self._open()
        return ledger

    def lock(self, name: str, cancel: threading.Event) -> AbstractContextManager[bool]:
        folder, _ = self._open()
        return folder.lock(name, cancel)

    def is_locked(self, name: str) -> bool:
        folder, _ = self._open()
        return folder.is_locked(name)

    def pinned(self) -> set[str]:
        return self.ledger.snapshots_in_use() | self._pinned

    def close(self) -> None:
        if self._opened:
            self.ledger.close()

    def _introduce(self, ledger: Ledger) -> None:
        context = self._context
        if context.record:
            declared = [each for pool in context.pools for each in self.hardware.usable(pool)]
            resources = [device.resource for device in declared]
            ledger.introduce(context.run_id, str(context.root), str(context.record), resources)

    def _open(self) -> tuple[SharedFolder, Ledger]:
        """Open the lock folder, and create it if need be, at the first use."""
        with self._opening_ledger:
            if self._opened is None:
                self._opened = open_ledger(user_and_process())
                self._introduce(self._opened[1])
            return self._opened
