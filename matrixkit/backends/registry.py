"""The table of back ends, and those that one run has opened."""

from __future__ import annotations

import pkgutil
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from matrixkit.agent.threads import parallel_map
from matrixkit.backends.protocol import Backend, BackendContext, Machine
from matrixkit.executors.protocol import Registry
from matrixkit.model.errors import UsageError
from matrixkit.model.settings import LOCAL, Settings
from matrixkit.plan.project import ProjectContext

# By the setting that selects each. A back end is imported only when a cell uses it.
BACKENDS = {
    LOCAL: "matrixkit.backends.local:LocalBackend",
    "ssh": "matrixkit.backends.ssh.machine:SshBackend",
    "slurm": "matrixkit.backends.slurm.machine:SlurmBackend",
    "kubernetes": "matrixkit.backends.kubernetes.machine:KubernetesBackend",
    "tpu_vm": "matrixkit.backends.tpu_vm.machine:TpuVmBackend",
}


class Backends:
    def __init__(self, context: BackendContext) -> None:
        self._context = context
        self._opened: dict[str, Backend] = {}

    def __getitem__(self, name: str) -> Backend:
        if name not in self._opened:
            if name != LOCAL and sys.platform == "win32":
                fix = "run these cells from Linux, or in WSL"
                raise UsageError(f"{name} does not work from Windows", fix)
            self._opened[name] = pkgutil.resolve_name(BACKENDS[name])(self._context)
        return self._opened[name]

    @property
    def local(self) -> Machine:
        return self[LOCAL].machine(Settings())

    def machine(self, settings: Settings) -> Machine:
        return self[settings.backend].machine(settings)

    def close(self) -> None:
        parallel_map(list(self._opened.values()), lambda backend: backend.close())


@contextmanager
def open_backends(project: ProjectContext, note: Callable[[str], None]) -> Iterator[Backends]:
    """Open them for a command that runs no cell. A machine that does not answer is tried once."""
    cancel = threading.Event()
    context = BackendContext(
        root=project.root,
        state=project.state,
        run_id="",
        pools=project.pools,
        cancel=cancel,
        note=note,
        with_retries=lambda work, most: work(),
        wake=lambda: None,
        registry=Registry(project.registry, cancel) if project.registry else None,
    )
    backends = Backends(context)
    try:
        yield backends
    finally:
        backends.close()
