"""Which VM a cell gets, and how long that VM is kept."""

from __future__ import annotations

from msgspec.structs import replace

from matrixkit.backends.protocol import BackendContext
from matrixkit.backends.tpu_vm.machine import TpuMachine
from matrixkit.model.settings import Settings, TpuVm


class Rentals:
    """Cells that ask for the same share one VM. One that is taken away is replaced."""

    def __init__(self, context: BackendContext) -> None:
        self._context = context
        self.machines: list[TpuMachine] = []
        self._current: dict[TpuVm, TpuMachine] = {}
        self._unfinished: dict[str, TpuVm] = {}
        # Since a cell last ended on one.
        self._replacements: dict[TpuVm, int] = {}

    def machine(self, settings: Settings) -> TpuMachine:
        assert settings.tpu_vm
        wanted = _kind(settings.tpu_vm)
        if (current := self._current.get(wanted)) is not None:
            current.vm.wait = max(current.vm.wait, settings.tpu_vm.wait)
            replacements = self._replacements.get(wanted, 0)
            if current.vm.loss is None or replacements >= settings.infra_retries:
                return current
            self._replacements[wanted] = replacements + 1
            self._context.note(f"{current.vm.loss.problem}; requesting another")
        made = TpuMachine(settings.tpu_vm, self._context, settings.infra_retries)
        self._current[wanted] = made
        self.machines.append(made)
        return made

    def expect(self, cells: dict[str, Settings]) -> None:
        self._unfinished = {name: _kind(s.tpu_vm) for name, s in cells.items() if s.tpu_vm}

    def finished(self, cell_id: str) -> None:
        if (wanted := self._unfinished.pop(cell_id, None)) is None:
            return
        vm = self._current[wanted].vm
        if vm.loss is None:
            self._replacements[wanted] = 0
        if wanted not in self._unfinished.values():
            vm.give_back()


def _kind(wanted: TpuVm) -> TpuVm:
    """Patience does not make another VM: the longest `wait` counts."""
    return replace(wanted, wait=0.0)
