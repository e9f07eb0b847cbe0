"""The machine that matrixkit itself runs on."""

from __future__ import annotations

import socket
import threading
import time
from contextlib import AbstractContextManager

from matrixkit.agent.system import System
from matrixkit.backends.hardware import Hardware
from matrixkit.backends.lock_folder import open_ledger, user_and_process
from matrixkit.backends.protocol import BackendContext
from matrixkit.executors.protocol import Executor


class ThisMachine:
    def __init__(self, context: BackendContext) -> None:
        self._context = context
        self.name = socket.gethostname()
        self.cpus = System().cpus()
        self.hardware = Hardware(context.pools, System(), note=context.note)
        self._folder, self.leases = open_ledger(user_and_process())

    def clock(self) -> float:
        return time.monotonic()

    def open_executor(self, *, containers: bool) -> Executor:
        # Imported here, so that listing and host runs do not pay for docker-py.
        if containers:
            from matrixkit.executors.docker.executor import DockerExecutor

            return DockerExecutor(self._context.root, self._context.run_id, note=self._context.note)
        from matrixkit.executors.host.executor import HostExecutor

        return HostExecutor(self._context.state, self._context.state / "caches")

    def has_image(self, image_id: str) -> bool:
        from matrixkit.executors.docker.images import is_here

        return is_here(image_id)

    def turn(self, name: str, cancel: threading.Event) -> AbstractContextManager[bool]:
        return self._folder.turn(name, cancel)

    def is_taken(self, name: str) -> bool:
        return self._folder.is_locked(name)

    def close(self) -> None:
        self.leases.close()
