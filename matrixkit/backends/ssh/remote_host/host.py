"""The host executor, run on the SSH host on the orchestrator's behalf."""

from __future__ import annotations

import shlex
import subprocess
import sys
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from matrixkit.agent.rpc import Channel, ChannelClosedError, register_dataclass
from matrixkit.backends.ssh.remote_host.mirror import Mirror
from matrixkit.executors.host import interpreters, trees
from matrixkit.executors.host.executor import HostExecutor
from matrixkit.executors.host.slot import HostSlot
from matrixkit.executors.protocol import Garbage, Job, Sandbox, Slot, Snapshot
from matrixkit.model.errors import MachineError
from matrixkit.source.frozen import File

# In the folder that a checkout has on the SSH host.
LAST_USED = "last-used-by-matrixkit"
_FORGOTTEN_DAYS = 30


@register_dataclass
@dataclass(frozen=True)
class HostRequest:
    """A job for the host executor. Its files are in the mirrors."""

    slot: Slot
    job: Job
    # The source's key, and the CA bundle for each variable.
    source: str | None
    ca_files: dict[str, File]


class HostService(HostExecutor):
    def __init__(
        self,
        state: Path,
        caches: Path,
        source: Mirror,
        tools: Mirror,
        locks: tuple[int, ...],
        note: Callable[[str], None],
    ) -> None:
        super().__init__(state, caches, locks, self._make_venv_with_wheels, note)
        self._state = state
        self._source = source
        self._tools = tools
        # By the setting `python`.
        self._wheels: dict[str | None, list[Path]] = {}
        self._held: set[str] = set()

    def python_version(self, python: str) -> tuple[int, int]:
        return interpreters.find(python).minor_version

    def seeded_base(self, wheels: str, python: str | None, fresh: bool) -> Snapshot:
        """Get the base, and from now on put these mirrored wheels into new environments."""
        self._wheels[python] = [self._tools.path(file) for file in self._tools.files(wheels).files]
        return self.empty_environment(python, fresh=fresh)

    def held_by_others(self, names: list[str]) -> set[str]:
        found = set()
        for name in set(names) - self._held:
            slot = self.slot(name)
            if slot.folder.exists() and not slot.try_lock():
                found.add(slot.name)
            slot.release()
        return found - self._held

    def clean(self, what: Garbage, dry_run: bool = False) -> list[str]:
        removed = super().clean(what, dry_run=dry_run)
        if what != "unused":
            return removed
        if self._source.remove_unused(dry_run=dry_run):
            removed.append("mirrored source")
        # Nothing here can tell whether a checkout elsewhere still exists.
        for mark in self._state.parent.glob(f"*/{LAST_USED}"):
            if time.time() - mark.stat().st_mtime > _FORGOTTEN_DAYS * 86400:
                removed.append(f"{mark.parent}, unused for {_FORGOTTEN_DAYS} days,")
                if not dry_run:
                    trees.remove(mark.parent)
        return removed

    @contextmanager
    def open_when_free(self, channel: Channel, request: HostRequest) -> Iterator[Sandbox]:
        """Take the slot and start the job. Waiting ends when the channel becomes readable."""
        slot = request.slot
        # The orchestrator chose it on old news, so another run may have taken it since.
        while not self.reserve(slot):
            if channel.readable_within(0.1):
                raise ChannelClosedError
        self._held.add(slot.name)
        try:
            with self.open(slot, self._with_files(request)) as sandbox:
                yield sandbox
        finally:
            self.release(slot)
            self._held.discard(slot.name)

    def _with_files(self, request: HostRequest) -> Job:
        job = request.job
        bundles = {name: self._tools.path(file) for name, file in request.ca_files.items()}
        files = self._source.files(request.source) if request.source else None
        return replace(job, files=files, host_inputs=replace(job.host_inputs, ca_files=bundles))

    def _make_venv_with_wheels(self, slot: HostSlot) -> None:
        """Make the slot's venv, with the orchestrator's pip if it fits: Debian's has none."""
        folder = slot.live / "venv"
        interpreter = interpreters.find(slot.python or sys.executable)
        version = "{}.{}".format(*interpreter.minor_version)
        wheels = self._wheels.get(slot.python, [])
        command = [interpreter.path, "-I", "-m", "venv", str(folder)]
        if wheels:
            command.append("--without-pip")
        try:
            subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True)
        except subprocess.CalledProcessError:
            raise MachineError(
                f"Python {version} on the SSH host cannot put pip into a virtual environment",
                "install python3-venv there, or name a newer Python with python under ssh",
                cause="host",
            ) from None
        for wheel in wheels:
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(next(folder.glob("lib/*/site-packages")))
        python = shlex.quote(str(folder / "bin/python"))
        for name in ("pip", "pip3", f"pip{version}"):
            (folder / "bin" / name).write_text(f'#!/bin/sh\nexec {python} -m pip "$@"\n')
            (folder / "bin" / name).chmod(0o755)
