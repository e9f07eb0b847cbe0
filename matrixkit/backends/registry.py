"""The machines of one run, and which of them a cell's settings name."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from matrixkit.backends.local import ThisMachine
from matrixkit.backends.protocol import BackendContext, Machine
from matrixkit.model.errors import UsageError
from matrixkit.model.settings import Settings, Slurm
from matrixkit.plan.project import ProjectContext

if TYPE_CHECKING:
    from matrixkit.backends.tpu_vm.rental import Rentals


class Backends:
    def __init__(self, context: BackendContext) -> None:
        self._context = context
        self.local: Machine = ThisMachine(context)
        self._remote: dict[Hashable, Machine] = {}
        self._rentals: Rentals | None = None

    @property
    def machines(self) -> list[Machine]:
        """Those that have been asked for."""
        rented = self._rentals.machines if self._rentals else []
        return [self.local, *self._remote.values(), *rented]

    def expect(self, cells: dict[str, Settings]) -> None:
        """A rented machine is given back when the last of its cells is `finished`."""
        if self._rentals:
            self._rentals.expect(cells)

    def finished(self, cell_id: str) -> None:
        if self._rentals:
            self._rentals.finished(cell_id)

    def machine(self, settings: Settings) -> Machine:
        """The same one each time, unless that has been taken away."""
        if settings.tpu_vm:
            from matrixkit.backends.tpu_vm.rental import Rentals

            self._rentals = self._rentals or Rentals(self._context)
            return self._rentals.machine(settings)
        if settings.slurm:
            return self._cluster(settings.slurm)
        if settings.ssh is None:
            return self.local
        if settings.ssh not in self._remote:
            if sys.platform == "win32":
                raise UsageError("ssh does not work from Windows", "run these cells from Linux")
            # Imported here, so that local runs do not pay for it.
            from matrixkit.backends.ssh.machine import SshMachine

            made = SshMachine(settings.ssh, self._context, settings.infra_retries)
            self._remote[settings.ssh] = made
        return self._remote[settings.ssh]

    def _cluster(self, slurm: Slurm) -> Machine:
        if slurm not in self._remote:
            if sys.platform == "win32":
                raise UsageError("slurm does not work from Windows", "run it on a login node")
            from matrixkit.backends.slurm.machine import Cluster

            self._remote[slurm] = Cluster(slurm, self._context)
        return self._remote[slurm]


@contextmanager
def open_backends(project: ProjectContext, note: Callable[[str], None]) -> Iterator[Backends]:
    """The machines for a command that runs no cell. One that does not answer is tried once."""
    context = BackendContext(
        root=project.root,
        state=project.state,
        run_id="",
        pools=project.pools,
        cancel=threading.Event(),
        note=note,
        with_retries=lambda work, most: work(),
        wake=lambda: None,
    )
    backends = Backends(context)
    try:
        yield backends
    finally:
        for machine in backends.machines:
            machine.close()
