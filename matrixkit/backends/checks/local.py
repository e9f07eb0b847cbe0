"""Checks of the machine that matrixkit itself runs on."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING

from matrixkit.agent.system import System
from matrixkit.backends.checks import probe
from matrixkit.backends.checks.diagnostic import Diagnostic
from matrixkit.backends.checks.requirements import DeviceCheck, needs_nvidia_runtime, shell_program
from matrixkit.backends.protocol import BackendContext
from matrixkit.model.settings import Settings

if TYPE_CHECKING:
    from matrixkit.backends.checks.engine import EngineCheck


class LocalCheck:
    def __init__(self, context: BackendContext) -> None:
        self._context = context
        self._devices = DeviceCheck.probing(context.pools, System(), "this machine")

    def check(self, settings: Settings) -> Iterator[Diagnostic]:
        devices = self._devices.check(settings)
        yield from devices
        if any(each.rules_out_runtime for each in devices):
            return
        if settings.in_container:
            needs_nvidia = needs_nvidia_runtime(settings, self._context.pools)
            yield from self._engine.check(settings, needs_nvidia=needs_nvidia)
        else:
            yield from map(Diagnostic.from_probe, probe.shell(shell_program(settings)))

    @cached_property
    def _engine(self) -> EngineCheck:
        # Imported here, so that a project without containers does not pay for docker-py.
        from matrixkit.backends.checks.engine import EngineCheck

        return EngineCheck(self._context.root)
