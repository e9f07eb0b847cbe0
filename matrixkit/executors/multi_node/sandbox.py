"""One job on every worker, as a single job that succeeds only if all of them do."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import IO, Protocol

from matrixkit.agent.processes import ProcessInfo
from matrixkit.agent.threads import parallel_map
from matrixkit.executors.artifacts import ArtifactWriter
from matrixkit.executors.multi_node.log_multiplexer import LogMultiplexer
from matrixkit.executors.protocol import Exit, Process, Sandbox, Snapshot

# The others would wait for a failed worker for ever. They get this long to print what they saw.
_STOP_OTHERS_AFTER_SECONDS = 5.0
# Above any real pid, so that the process tree shows the worker in front of each.
_PID_STRIDE = 10_000_000
_TAIL_BYTES = 2000


class Nodes(Protocol):
    """The workers' machines, which their provider may take away."""

    def raise_if_lost(self) -> None:
        """Raise a MachineError if they have been taken away."""

    def detecting_loss(self) -> AbstractContextManager[None]:
        """If the block fails and they have been taken away, raise that error instead."""


@dataclass
class MultiNodeSandbox(Sandbox):
    sandboxes: Sequence[Sandbox]
    nodes: Nodes
    # Gives the snapshot that stands for one of each worker.
    combine: Callable[[Sequence[Snapshot]], Snapshot]

    @cached_property
    def process(self) -> Process:
        return MultiNodeProcess([sandbox.process for sandbox in self.sandboxes], self.nodes)

    def collect(self, artifacts: ArtifactWriter) -> None:
        with self.nodes.detecting_loss():
            if len(self.sandboxes) == 1:
                self.sandboxes[0].collect(artifacts)
                return
            for worker, sandbox in enumerate(self.sandboxes):
                sandbox.collect(_PrefixedWriter(artifacts, f"worker-{worker}/"))

    def report(self) -> list[str]:
        with self.nodes.detecting_loss():
            return self.sandboxes[0].report()

    def commit(self, key: str, seconds: float) -> Snapshot:
        with self.nodes.detecting_loss():
            snapshots = parallel_map(self.sandboxes, lambda each: each.commit(key, seconds))
        return self.combine(snapshots)


class MultiNodeProcess(Process):
    def __init__(self, processes: Sequence[Process], nodes: Nodes) -> None:
        self._processes = processes
        self._nodes = nodes
        self._log = LogMultiplexer(len(processes))
        # By worker, in the order in which they ended.
        self._ends: dict[int, Exit | Exception] = {}
        self._failure_line: bytes | None = None
        # Set once all workers have ended, or are being stopped.
        self._ending = threading.Event()
        self._lock = threading.Lock()
        for worker in range(len(processes)):
            threading.Thread(target=self._follow, args=(worker,), daemon=True).start()

    def read(self) -> bytes:
        data = self._log.read()
        if not data and self._failure_line:
            data = self._log.own_line(self._failure_line)
            self._failure_line = None
        return data

    def stop(self) -> None:
        self._ending.set()
        for worker, process in enumerate(self._processes):
            if worker not in self._ends:
                process.stop()

    def kill(self) -> None:
        for process in self._processes:
            process.kill()

    def processes(self) -> list[ProcessInfo]:
        listings = parallel_map(self._processes, lambda each: each.processes())
        found = []
        for worker, listing in enumerate(listings):
            offset = worker * _PID_STRIDE
            for each in listing:
                found.append(each._replace(pid=offset + each.pid, parent=offset + each.parent))
        return found

    def send_signal(self, pids: Sequence[int], *names: str) -> None:
        # Only a job that is about to be stopped gets signals, and no worker is to blame for them.
        self._ending.set()
        for worker, process in enumerate(self._processes):
            own_pids = [pid % _PID_STRIDE for pid in pids if pid // _PID_STRIDE == worker]
            if own_pids:
                process.send_signal(own_pids, *names)

    def wait(self) -> Exit:
        assert len(self._ends) == len(self._processes)
        exits = []
        for end in self._ends.values():
            # A lost worker counts before any exit: it makes the others fail, and often sooner.
            if isinstance(end, Exception):
                with self._nodes.detecting_loss():
                    raise end
            exits.append(end)
        # Pre-emption begins with a SIGTERM, on which a script fails, or saves and exits 0.
        self._nodes.raise_if_lost()
        for end in exits:
            if end.code != 0:
                return end
        return replace(exits[0], out_of_memory=any(end.out_of_memory for end in exits))

    def _follow(self, worker: int) -> None:
        """Copy one worker's output to the log. If it is the first to fail, stop the others."""
        process = self._processes[worker]
        tail = b"\n"
        end: Exit | Exception
        try:
            while data := process.read():
                self._log.write(worker, data)
                tail = (tail + data)[-_TAIL_BYTES:]
            end = process.wait()
        except Exception as error:
            end = error
        with self._lock:
            failed_first = not _succeeded(end) and all(map(_succeeded, self._ends.values()))
            self._ends[worker] = end
            if failed_first and not self._ending.is_set() and len(self._processes) > 1:
                self._failure_line = _describe_failure(worker, end, tail)
            if len(self._ends) == len(self._processes):
                self._ending.set()
        self._log.end(worker)
        if failed_first and not self._ending.wait(_STOP_OTHERS_AFTER_SECONDS):
            self.stop()


def _succeeded(end: Exit | Exception) -> bool:
    return isinstance(end, Exit) and end.code == 0


def _describe_failure(worker: int, end: Exit | Exception, tail: bytes) -> bytes:
    """Make the log's last line, which becomes the reason unless an error explains more."""
    if not isinstance(end, Exit):
        return b"worker %d was lost" % worker
    summary = f"worker {worker} failed first, with exit status {end.code}".encode()
    # Only a whole line: part of one could hold part of a secret, which nothing would mask.
    _, newline, last_line = tail.rstrip().rpartition(b"\n")
    return summary + b": " + last_line if newline else summary


class _PrefixedWriter(ArtifactWriter):
    def __init__(self, writer: ArtifactWriter, prefix: str) -> None:
        self._writer = writer
        self._prefix = prefix
        self.warnings = writer.warnings

    def add(self, name: str, content: IO[bytes]) -> None:
        self._writer.add(self._prefix + name, content)

    def add_copy(self, name: str, of: str) -> None:
        self._writer.add_copy(self._prefix + name, self._prefix + of)

    def leave_out(self, name: str, *why: str) -> None:
        self._writer.leave_out(self._prefix + name, *why)
