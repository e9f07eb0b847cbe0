"""The host executor, run on the SSH host on the orchestrator's behalf."""

from __future__ import annotations

import itertools
import shlex
import subprocess
import sys
import threading
import time
import venv
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any, cast

from matrixkit.backends.ssh.remote_host.messages import Channel
from matrixkit.backends.ssh.remote_host.mirror import Mirror
from matrixkit.executors.host import trees
from matrixkit.executors.host.executor import HostExecutor
from matrixkit.executors.host.slot import HostSlot
from matrixkit.executors.protocol import Garbage, Job, Process, Sandbox, Slot, Snapshot, Stored
from matrixkit.model.errors import MachineError
from matrixkit.source.frozen import File

# In the folder that a checkout has on the SSH host.
LAST_USED = "last-used-by-matrixkit"
_FORGOTTEN_DAYS = 30


@dataclass
class _Launched:
    sandbox: Sandbox
    # Held while its workspace is read, which the end of a launch would wipe.
    in_use: threading.Lock = field(default_factory=threading.Lock)
    over: threading.Event = field(default_factory=threading.Event)


class HostService:
    def __init__(
        self, state: Path, caches: Path, source: Mirror, tools: Mirror, locks: tuple[int, ...]
    ) -> None:
        self._executor = HostExecutor(state, caches, locks, self._make_venv)
        self._state = state
        self._source, self._tools = source, tools
        self._wheels: list[Path] = []
        self._jobs: dict[int, _Launched] = {}
        self._numbers = itertools.count()
        self._held: set[str] = set()

    def base(self, wheels: str, fresh: bool) -> Snapshot:
        self._wheels = [self._tools.path(file) for file in self._tools.files(wheels).files]
        return self._executor.empty_environment(fresh=fresh)

    def slots(self, pool_key: str) -> list[Slot]:
        return self._executor.slots(pool_key)

    def held_by_others(self, names: list[str]) -> set[str]:
        found = set()
        for slot in (self._executor.slot(name) for name in names if name not in self._held):
            if slot.folder.exists() and not slot.try_lock():
                found.add(slot.name)
            slot.release()
        return found - self._held

    def find(self, slot: Slot, key: str, parent: Snapshot) -> Snapshot | None:
        return self._executor.find(slot, key, parent)

    def touch(self, snapshot: Snapshot) -> None:
        self._executor.touch(snapshot)

    def entries(self) -> list[Stored]:
        return self._executor.entries()

    def remove(self, snapshot_id: str) -> bool:
        return self._executor.remove(snapshot_id)

    def clear_cache(self, name: str) -> list[str]:
        return self._executor.clear_cache(name)

    def clean(self, what: Garbage, dry_run: bool) -> list[str]:
        removed = self._executor.clean(what, dry_run=dry_run)
        if what != "unused":
            return removed
        if self._source.keep_only(set(), dry_run=dry_run):
            removed.append("mirrored source")
        # Nothing here can tell whether a checkout elsewhere still exists.
        for mark in self._state.parent.glob(f"*/{LAST_USED}"):
            if time.time() - mark.stat().st_mtime > _FORGOTTEN_DAYS * 86400:
                removed.append(f"{mark.parent}, unused for {_FORGOTTEN_DAYS} days,")
                if not dry_run:
                    trees.remove(mark.parent)
        return removed

    def launch(self, channel: Channel, slot: Slot, job: Job, parts: dict[str, Any]) -> None:
        """Send the job's number, then its output. It is ended when the orchestrator hangs up."""
        number = next(self._numbers)
        try:
            with (
                self._holding(slot, channel),
                self._executor.open(slot, self._restore_job(job, **parts)) as sandbox,
            ):
                launched = self._jobs[number] = _Launched(sandbox)
                run = sandbox.process
                pump = threading.Thread(target=_pump, args=(number, run, channel), daemon=True)
                pump.start()
                with suppress(EOFError):
                    channel.receive()
                run.stop()
                pump.join()
                launched.in_use.acquire()
        finally:
            if number in self._jobs:
                self._jobs.pop(number).over.set()

    def control(self, number: int, method: str, *arguments: Any) -> Any:
        """Call a method of its process, or `report`."""
        launched = self._jobs.get(number)
        if launched is None:
            return None
        target = launched.sandbox if method == "report" else launched.sandbox.process
        return getattr(target, method)(*arguments)

    def commit(self, number: int, key: str, seconds: float) -> Snapshot:
        with self._workspace(number) as running:
            return running.commit(key, seconds)

    def collect(self, channel: Channel, number: int) -> None:
        with self._workspace(number) as running:
            running.collect(cast(Any, _ArtifactSender(channel)))

    def await_end(self, number: int) -> None:
        if launched := self._jobs.get(number):
            launched.over.wait()

    @contextmanager
    def _workspace(self, number: int) -> Iterator[Sandbox]:
        launched = self._jobs[number]
        if not launched.in_use.acquire(blocking=False):
            raise EOFError
        try:
            yield launched.sandbox
        finally:
            launched.in_use.release()

    @contextmanager
    def _holding(self, slot: Slot, channel: Channel) -> Iterator[None]:
        """The orchestrator chose it on old news, so another run may have taken it since."""
        while not self._executor.reserve(slot):
            if channel.readable_within(0.1):
                raise EOFError
        self._held.add(slot.name)
        try:
            yield
        finally:
            self._executor.release(slot)
            self._held.discard(slot.name)

    def _restore_job(
        self, job: Job, source: str | None, settings: dict[str, Any], ca_files: dict[str, File]
    ) -> Job:
        """Put back what cannot travel as it is."""
        bundles = {name: self._tools.path(file) for name, file in ca_files.items()}
        return replace(
            job,
            settings=cast(Any, SimpleNamespace(**settings)),
            files=None if source is None else self._source.files(source),
            host_inputs=replace(job.host_inputs, ca_files=bundles),
        )

    def _make_venv(self, slot: HostSlot) -> None:
        """With the orchestrator's pip if that suits, as Debian's Pythons come without one."""
        folder = slot.live / "venv"
        version = "{}.{}".format(*sys.version_info)
        try:
            venv.EnvBuilder(symlinks=True, with_pip=not self._wheels).create(folder)
        # Debian's venv exits when it lacks ensurepip.
        except (subprocess.CalledProcessError, SystemExit):
            raise MachineError(
                f"Python {version} on the SSH host cannot put pip into a virtual environment",
                "install python3-venv there, or name a newer Python with python under ssh",
                cause="host",
            ) from None
        for wheel in self._wheels:
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(folder / f"lib/python{version}/site-packages")
        python = shlex.quote(str(folder / "bin/python"))
        for name in ("pip", "pip3", f"pip{version}"):
            (folder / "bin" / name).write_text(f'#!/bin/sh\nexec {python} -m pip "$@"\n')
            (folder / "bin" / name).chmod(0o755)


def _pump(number: int, running: Process, channel: Channel) -> None:
    """Reads on when no one listens, or a job that is ending could block on its own output."""
    for message in itertools.chain([number], iter(running.read, b""), [b""]):
        with suppress(EOFError):
            channel.send(message)


class _ArtifactSender:
    """Stands where an ArtifactWriter would. The real one, with the secrets, is at the other end."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def add(self, name: str, content: IO[bytes]) -> None:
        self._channel.send(("add", name))
        for chunk in iter(partial(content.read, 1 << 20), b""):
            self._channel.send(chunk)
        self._channel.send(b"")

    def leave_out(self, *name_and_reason: str) -> None:
        self._channel.send(("leave out", *name_and_reason))
