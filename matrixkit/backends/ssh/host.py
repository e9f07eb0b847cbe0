"""The SSH host's host executor, as seen from here."""

from __future__ import annotations

import threading
from contextlib import AbstractContextManager, suppress
from functools import cache
from pathlib import Path

from matrixkit.backends.protocol import BackendContext
from matrixkit.backends.remote.client import RemoteSandbox, portable_job
from matrixkit.backends.ssh.remote_host.host import HostRequest, HostService
from matrixkit.backends.ssh.session import Session, Sessions
from matrixkit.executors.protocol import (
    Executor,
    Garbage,
    Job,
    Sandbox,
    Slot,
    Snapshot,
    SnapshotStore,
    StartTask,
)
from matrixkit.model.errors import MachineError
from matrixkit.model.settings import Settings
from matrixkit.source.frozen import Files, freeze
from matrixkit.source.listing import Listing

_POLL_SECONDS = 0.5


class SshHostExecutor(Executor):
    def __init__(self, sessions: Sessions, context: BackendContext) -> None:
        self._sessions = sessions
        self._context = context
        self._service: HostService = sessions.service("host")
        # These keep only this run's jobs apart. Each job takes the real lock on the SSH host.
        self._slots: dict[Slot, threading.Lock] = {}
        self._fresh = False
        self._bases: dict[tuple[Session, str | None], Snapshot] = {}
        self._closed = threading.Event()
        # As of the last poll.
        self._held_by_others: set[str] = set()
        threading.Thread(target=self._watch_slots, daemon=True).start()

    def base(self, settings: Settings, source: Files, start: StartTask, *, fresh: bool) -> Snapshot:
        self._fresh = fresh
        session = self._sessions.get()
        # Now, so that no device waits for it.
        session.source.send(source, start)
        return self._base_in(session, settings.python)

    @property
    def snapshots(self) -> SnapshotStore:
        return self._service

    def slots(self, pool_key: str) -> list[Slot]:
        found = self._service.slots(pool_key)
        for slot in found:
            self._slots.setdefault(slot, threading.Lock())
        return found

    def reserve(self, slot: Slot) -> bool:
        return slot.name not in self._held_by_others and self._slots[slot].acquire(blocking=False)

    def release(self, slot: Slot) -> None:
        self._slots[slot].release()

    def clear_cache(self, name: str) -> list[str]:
        return self._service.clear_cache(name)

    def clean(self, what: Garbage, *, dry_run: bool = False) -> list[str]:
        if what == "this_run":
            self._closed.set()
            return []
        return self._service.clean(what, dry_run)

    def stage(self, needed_outputs: Path, start: StartTask) -> None:
        self._sessions.repeatable(lambda session: session.inputs.send(needed_outputs, start))

    def open(self, slot: Slot, job: Job) -> AbstractContextManager[Sandbox]:
        session = self._sessions.for_job(job)
        job = session.inputs.for_job(job)
        self._base_in(session, job.settings.python)
        bundles = _frozen(*job.host_inputs.ca_files.values())
        session.tools.send(bundles)
        request = HostRequest(
            slot=slot,
            job=portable_job(job, session.host_inputs(job.host_inputs)),
            source=None if job.files is None else session.source.send(job.files),
            ca_files=dict(zip(job.host_inputs.ca_files, bundles.files, strict=True)),
        )
        return RemoteSandbox(session.rpc).open(request, self._context.cancel)

    def _base_in(self, session: Session, python: str | None) -> Snapshot:
        """Get the base from a session's agent, which first needs the wheels for pip."""
        key = (session, python)
        if key not in self._bases:
            version = session.info.python
            if python:
                version = session.rpc.call("host.python_version", python)
            wheels = session.tools.send(_frozen(*_wheels(version)))
            self._bases[key] = session.rpc.call("host.seeded_base", wheels, python, self._fresh)
        return self._bases[key]

    def _watch_slots(self) -> None:
        while not self._closed.wait(_POLL_SECONDS):
            session = self._sessions.live
            names = [slot.name for slot in list(self._slots)]
            held: set[str] = set()
            if session and names:
                with suppress(MachineError, OSError):
                    held = session.rpc.call("host.held_by_others", names)
            self._held_by_others = held


@cache
def _frozen(*paths: Path) -> Files:
    """Freeze files from anywhere on this machine, in the order given."""
    return freeze(Listing(Path("/"), tuple(str(path.resolve())[1:] for path in paths)))


def _wheels(python: tuple[int, int]) -> list[Path]:
    """Find what virtualenv would put into an environment of that Python, if it knows it."""
    names = ("pip", "setuptools") if python < (3, 12) else ("pip",)
    try:
        from virtualenv.seed.wheels.embed import get_embed_wheel

        wheels = [get_embed_wheel(name, "{}.{}".format(*python)) for name in names]
        return [wheel.path for wheel in wheels if wheel]
    except (ImportError, AttributeError, TypeError):
        # That is not virtualenv's public API. With no wheels, the SSH host uses its own ensurepip.
        return []
