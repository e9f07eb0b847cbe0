"""One job on every worker, as a single job that succeeds only if all of them do."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import IO, cast

from matrixkit.agent.processes import ProcessInfo
from matrixkit.agent.threads import parallel_map
from matrixkit.backends.tpu_vm.chorus import Chorus
from matrixkit.backends.tpu_vm.vm import Vm
from matrixkit.executors.artifacts import ArtifactWriter
from matrixkit.executors.protocol import Exit, Process, Sandbox, Snapshot

# The others would wait for a failed worker for ever. They get this long to say what they saw.
_LAST_WORDS_SECONDS = 5.0
# Above any real pid, so that the process tree shows the worker in front of each.
_PIDS = 10_000_000
_TAIL = 2000


class RunningOnSlice(Sandbox):
    def __init__(
        self, parts: Sequence[Sandbox], vm: Vm, join: Callable[[Sequence[Snapshot]], Snapshot]
    ) -> None:
        self._parts, self._vm, self._join = parts, vm, join
        self._chorus = Chorus(len(parts))
        # In the order of their ending.
        self._ends: dict[int, Exit | Exception] = {}
        self._verdict: bytes | None = None
        self._over = threading.Event()
        self._lock = threading.Lock()
        # A job that only lays files on is never read.
        self._unstarted = [
            threading.Thread(target=self._follow, args=(worker,), daemon=True)
            for worker in range(len(parts))
        ]

    @property
    def process(self) -> Process:
        return self

    def read(self) -> bytes:
        while self._unstarted:
            self._unstarted.pop().start()
        if data := self._chorus.read():
            return data
        verdict, self._verdict = self._verdict, None
        return self._chorus.aside(verdict) if verdict else b""

    def stop(self) -> None:
        self._over.set()
        for worker, part in enumerate(self._parts):
            if worker not in self._ends:
                part.process.stop()

    def kill(self) -> None:
        for part in self._parts:
            part.process.kill()

    def processes(self) -> list[ProcessInfo]:
        return [
            each._replace(pid=worker * _PIDS + each.pid, parent=worker * _PIDS + each.parent)
            for worker, found in enumerate(
                parallel_map(self._parts, lambda part: part.process.processes())
            )
            for each in found
        ]

    def send_signal(self, pids: Sequence[int], *names: str) -> None:
        # Only a job that is about to be stopped gets signals, and no worker is to blame for them.
        self._over.set()
        for worker, part in enumerate(self._parts):
            if theirs := [pid % _PIDS for pid in pids if pid // _PIDS == worker]:
                part.process.send_signal(theirs, *names)

    def wait(self) -> Exit:
        ends = list(self._ends.values())
        assert len(ends) == len(self._parts)
        # Losing a worker makes the others fail, and they may well say so first.
        if lost := next((end for end in ends if isinstance(end, Exception)), None):
            with self._vm.watched():
                raise lost
        # Pre-emption begins with a SIGTERM, on which a script fails, or saves and exits 0.
        self._vm.check()
        exits = cast(list[Exit], ends)
        if failed := next((end for end in exits if end.code != 0), None):
            return failed
        return replace(exits[0], out_of_memory=any(end.out_of_memory for end in exits))

    def collect(self, artifacts: ArtifactWriter) -> None:
        with self._vm.watched():
            for worker, part in enumerate(self._parts):
                alone = len(self._parts) == 1
                part.collect(artifacts if alone else _Folder(artifacts, f"worker-{worker}/"))

    def report(self) -> list[str]:
        with self._vm.watched():
            return self._parts[0].report()

    def commit(self, key: str, seconds: float) -> Snapshot:
        with self._vm.watched():
            return self._join(parallel_map(self._parts, lambda part: part.commit(key, seconds)))

    def _follow(self, worker: int) -> None:
        part, tail = self._parts[worker].process, b"\n"
        end: Exit | Exception
        try:
            while data := part.read():
                self._chorus.write(worker, data)
                tail = (tail + data)[-_TAIL:]
            end = part.wait()
        except Exception as error:
            end = error
        with self._lock:
            failed_first = not _succeeded(end) and all(map(_succeeded, self._ends.values()))
            self._ends[worker] = end
            if failed_first and not self._over.is_set() and len(self._parts) > 1:
                self._verdict = _verdict(worker, end, tail)
            if len(self._ends) == len(self._parts):
                self._over.set()
        self._chorus.end(worker)
        if failed_first and not self._over.wait(_LAST_WORDS_SECONDS):
            self.stop()


def _succeeded(end: Exit | Exception) -> bool:
    return isinstance(end, Exit) and end.code == 0


def _verdict(worker: int, end: Exit | Exception, tail: bytes) -> bytes:
    """The log's last line, which becomes the reason unless an error explains more."""
    if not isinstance(end, Exit):
        return b"worker %d was lost" % worker
    # Only a whole line: part of one could hold part of a secret, which nothing would mask.
    _, whole, last = tail.rstrip().rpartition(b"\n")
    said = b": " + last if whole else b""
    return f"worker {worker} failed first, with exit status {end.code}".encode() + said


class _Folder(ArtifactWriter):
    def __init__(self, whole: ArtifactWriter, prefix: str) -> None:
        self._whole, self._prefix = whole, prefix
        self.warnings = whole.warnings

    def add(self, name: str, content: IO[bytes]) -> None:
        self._whole.add(self._prefix + name, content)

    def add_copy(self, name: str, of: str) -> None:
        self._whole.add_copy(self._prefix + name, self._prefix + of)

    def leave_out(self, name: str, *why: str) -> None:
        self._whole.leave_out(self._prefix + name, *why)
