"""The SSH host's host executor, as seen from here."""

from __future__ import annotations

import io
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from matrixkit.agent.processes import ProcessInfo
from matrixkit.backends.ssh.mirroring import Mirroring, local_files
from matrixkit.backends.ssh.remote_host.messages import Channel
from matrixkit.backends.ssh.session import LostError, Session
from matrixkit.backends.ssh.sessions import Sessions
from matrixkit.executors.artifacts import ArtifactWriter, ChunkReader
from matrixkit.executors.protocol import (
    Executor,
    Exit,
    Garbage,
    Job,
    Process,
    Sandbox,
    Slot,
    Snapshot,
    SnapshotStore,
    StartTask,
)
from matrixkit.model.errors import MachineError, StoppedError
from matrixkit.model.settings import Settings
from matrixkit.source.frozen import Files

if TYPE_CHECKING:
    from matrixkit.backends.ssh.remote_host.host import HostService

_LOOK_SECONDS = 0.5
# All that the host executor reads of a job's settings.
_HOST_SETTINGS = ("caches", "constraints")


class SshHostExecutor(Executor):
    def __init__(self, sessions: Sessions, source: Mirroring, cancel: threading.Event) -> None:
        self._sessions, self._source, self._cancel = sessions, source, cancel
        self._tools = Mirroring("tools")
        self.service: HostService = sessions.service("host")
        # These keep only this run's jobs apart. Each job takes the real lock on the SSH host.
        self._slots: dict[Slot, threading.Lock] = {}
        self._fresh = False
        self._bases: dict[int, Snapshot] = {}
        self._closed = threading.Event()
        # As of the last look.
        self.held_by_others: set[str] = set()
        threading.Thread(target=self._watch_slots, daemon=True).start()

    def base(self, settings: Settings, source: Files, start: StartTask, *, fresh: bool) -> Snapshot:
        self._fresh = fresh
        session = self._sessions.get()
        # Now, so that no device waits for it.
        self._source.send(session, source, start)
        return self._populate(session)

    @property
    def snapshots(self) -> SnapshotStore:
        return self.service

    def slots(self, pool_key: str) -> list[Slot]:
        found = self.service.slots(pool_key)
        for slot in found:
            self._slots.setdefault(slot, threading.Lock())
        return found

    def reserve(self, slot: Slot) -> bool:
        return slot.name not in self.held_by_others and self._slots[slot].acquire(blocking=False)

    def release(self, slot: Slot) -> None:
        self._slots[slot].release()

    def clear_cache(self, name: str) -> list[str]:
        return self.service.clear_cache(name)

    def clean(self, what: Garbage, *, dry_run: bool = False) -> list[str]:
        if what == "this_run":
            self._closed.set()
            return []
        return self.service.clean(what, dry_run)

    @contextmanager
    def open(self, slot: Slot, job: Job) -> Iterator[Sandbox]:
        session = self._sessions.for_job(job)
        self._populate(session)
        bundles = _frozen(*job.host_inputs.ca_files.values())
        self._tools.send(session, bundles)
        parts = {
            "source": None if job.files is None else self._source.send(session, job.files),
            "settings": {name: getattr(job.settings, name) for name in _HOST_SETTINGS},
            "ca_files": dict(zip(job.host_inputs.ca_files, bundles.files, strict=True)),
        }
        host_inputs = session.host_inputs(job.host_inputs)
        bare = replace(job, settings=cast(Any, None), files=None, host_inputs=host_inputs)
        with session.stream("host", "launch", slot, bare, parts) as channel:
            while not channel.readable_within(0.05):
                if self._cancel.is_set():
                    _abort_launch(channel)
                    raise StoppedError
            number = channel.receive()
            try:
                yield _RemoteSandbox(session, number, channel)
            finally:
                channel.shutdown()
                with suppress(LostError):
                    session.call("host", "await_end", number)

    def _populate(self, session: Session) -> Snapshot:
        """Each new agent has to be told how to make a virtual environment."""
        if session.number not in self._bases:
            wheels = self._tools.send(session, _frozen(*_wheels(session.facts.python)))
            self._bases[session.number] = session.call("host", "base", wheels, self._fresh)
        return self._bases[session.number]

    def _watch_slots(self) -> None:
        while not self._closed.wait(_LOOK_SECONDS):
            session, names = self._sessions.live, [slot.name for slot in list(self._slots)]
            held: set[str] = set()
            if session and names:
                with suppress(MachineError, OSError):
                    held = session.call("host", "held_by_others", names)
            self.held_by_others = held


class _RemoteSandbox(Sandbox):
    def __init__(self, session: Session, number: int, channel: Channel) -> None:
        self._session, self._number, self._channel = session, number, channel
        self._has_all_output = False
        self._tell = partial(session.notify, "host", "control", number)
        self._ask = partial(session.call, "host", "control", number)

    @property
    def process(self) -> Process:
        return self

    def read(self) -> bytes:
        try:
            data: bytes = self._channel.receive()
        except MachineError:
            return b""
        self._has_all_output = not data
        return data

    def stop(self) -> None:
        self._tell("stop")

    def kill(self) -> None:
        self._tell("kill")

    def processes(self) -> list[ProcessInfo]:
        with suppress(LostError):
            return list(self._ask("processes") or ())
        return []

    def send_signal(self, pids: Sequence[int], *names: str) -> None:
        with suppress(LostError):
            self._ask("send_signal", list(pids), *names)

    def wait(self) -> Exit:
        """The status is the guardian's own word, so no broken connection can pass for one."""
        if not self._has_all_output or not isinstance(end := self._ask("wait"), Exit):
            raise self._session.lost()
        return end

    def collect(self, artifacts: ArtifactWriter) -> None:
        with self._session.stream("host", "collect", self._number) as channel:
            for kind, name, *reason in iter(channel.receive, None):
                if kind != "add":
                    artifacts.leave_out(name, *reason)
                    continue
                chunks = channel.chunks()
                artifacts.add(name, io.BufferedReader(ChunkReader(chunks)))
                # What is left of a file that was refused.
                for _ in chunks:
                    pass

    def report(self) -> list[str]:
        # Like artifacts, it must not hide why a cell failed.
        with suppress(LostError):
            return list(self._ask("report") or ())
        return []

    def commit(self, key: str, seconds: float) -> Snapshot:
        made: Snapshot = self._session.call("host", "commit", self._number, key, seconds)
        return made


def _abort_launch(channel: Channel) -> None:
    """The job may be starting just now, and its lease must last until it has ended."""
    with suppress(MachineError, OSError):
        channel.send(None)
        for _ in iter(channel.receive, None):
            pass


@cache
def _frozen(*paths: Path) -> Files:
    return local_files(paths)


def _wheels(python: tuple[int, int]) -> list[Path]:
    """What virtualenv would put into an environment of that Python. Nothing, for an old one."""
    names = ("pip", "setuptools") if python < (3, 12) else ("pip",)
    try:
        from virtualenv.seed.wheels.embed import get_embed_wheel

        wheels = [get_embed_wheel(name, "{}.{}".format(*python)) for name in names]
        return [wheel.path for wheel in wheels if wheel]
    except (ImportError, AttributeError, TypeError):
        # That is not virtualenv's public API. With no wheels, the SSH host uses its own ensurepip.
        return []
