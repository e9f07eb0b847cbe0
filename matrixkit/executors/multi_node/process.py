"""The scripts of all workers, as one process."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from matrixkit.agent.processes import ProcessInfo
from matrixkit.agent.threads import parallel_map
from matrixkit.executors.multi_node.log_multiplexer import LogMultiplexer
from matrixkit.executors.multi_node.nodes import Nodes, first_fault
from matrixkit.executors.multi_node.start_gate import StartGate
from matrixkit.executors.protocol import Exit, Process
from matrixkit.model.errors import MachineError

# Above any real pid, so that the process tree shows the worker in front of each.
PID_STRIDE = 10_000_000


class WorkerEnd(NamedTuple):
    # An error if the worker was lost.
    how: Exit | Exception
    # By the monotonic clock.
    at: float
    # Whether it had been told to stop.
    was_stopped: bool

    @property
    def is_failure(self) -> bool:
        """Whether it failed, or was lost, by itself."""
        has_passed = isinstance(self.how, Exit) and self.how.code == 0
        return not (has_passed or self.was_stopped)


@dataclass(frozen=True)
class WorkerProcesses:
    """One worker's processes, by ids that no other worker's have."""

    worker: int
    process: Process

    def processes(self) -> list[ProcessInfo]:
        offset = self.worker * PID_STRIDE
        listing = self.process.processes()
        return [
            each._replace(pid=offset + each.pid, parent=offset + each.parent) for each in listing
        ]

    def send_signal(self, pids: Sequence[int], *names: str) -> None:
        if own := [pid % PID_STRIDE for pid in pids if pid // PID_STRIDE == self.worker]:
            self.process.send_signal(own, *names)


class MultiNodeProcess(Process):
    """It relies on each worker's `wait` giving an exit after `stop`, unless the worker is lost."""

    def __init__(self, processes: Sequence[Process], nodes: Nodes, gate: StartGate | None) -> None:
        self.workers = [WorkerProcesses(*each) for each in enumerate(processes)]
        self._processes = processes
        self._nodes = nodes
        self._gate = gate
        self._gate_error: Exception | None = None
        self._output = LogMultiplexer(len(processes))
        self._ends: dict[int, WorkerEnd] = {}
        self._is_stopping = False
        self._lock = threading.Lock()
        for worker in range(len(processes)):
            threading.Thread(target=self._follow, args=(worker,), daemon=True).start()
        if gate:
            threading.Thread(target=self._open, args=(gate,), daemon=True).start()

    @property
    def ends(self) -> dict[int, WorkerEnd]:
        """By worker, in the order in which they have ended so far."""
        with self._lock:
            return dict(self._ends)

    @property
    def is_at_gate(self) -> bool:
        return self._gate is not None and self._gate.is_holding

    @property
    def last_read_from(self) -> int:
        """The worker whose output `read` returned last."""
        return self._output.current

    def read(self) -> bytes:
        return self._output.read()

    def stop(self) -> None:
        if self._gate:
            self._gate.abandon()
        self._is_stopping = True
        ended = self.ends
        for worker, process in enumerate(self._processes):
            if worker not in ended:
                process.stop()

    def kill(self) -> None:
        for process in self._processes:
            process.kill()

    def processes(self) -> list[ProcessInfo]:
        listings = parallel_map(self.workers, WorkerProcesses.processes)
        return [each for listing in listings for each in listing]

    def send_signal(self, pids: Sequence[int], *names: str) -> None:
        parallel_map(self.workers, lambda each: each.send_signal(pids, *names))

    def wait(self) -> Exit:
        ends = self.ends
        assert len(ends) == len(self._processes)
        errors: dict[int, BaseException] = {
            worker: end.how for worker, end in ends.items() if isinstance(end.how, Exception)
        }
        with self._nodes.detecting_loss():
            # A lost worker counts before any exit: it makes the others fail, and often sooner.
            if errors:
                raise first_fault(errors, len(ends))
            if self._gate_error:
                raise self._gate_error
        # Pre-emption begins with a SIGTERM, on which a script fails, or saves and exits 0.
        self._nodes.raise_if_lost()
        return _joined([end.how for end in ends.values() if isinstance(end.how, Exit)])

    def _open(self, gate: StartGate) -> None:
        try:
            gate.open(self._processes)
        except Exception as error:
            self._gate_error = error
            self.stop()

    def _follow(self, worker: int) -> None:
        """Pass one worker's output on, and note how it ends."""
        process, gate = self._processes[worker], self._gate
        how: Exit | Exception
        try:
            while data := process.read():
                self._output.write(worker, gate.without_marks(worker, data) if gate else data)
            was_stopped = self._is_stopping
            how = process.wait()
        except Exception as error:
            how, was_stopped = error, self._is_stopping
        never_started = gate is not None and not gate.has_started(worker)
        if never_started and not was_stopped and isinstance(how, Exit) and how.code == 0:
            how = MachineError("it ended before its script began", cause="script")
        with self._lock:
            self._ends[worker] = WorkerEnd(how, time.monotonic(), was_stopped)
        if never_started and not self._is_stopping:
            self.stop()
        self._output.end(worker)


def _joined(exits: Sequence[Exit]) -> Exit:
    """Make one exit of the workers', which come in the order in which they ended."""
    if len(exits) == 1:
        return exits[0]
    if failed := [each for each in exits if each.code != 0]:
        whole = failed[0]
    else:
        whole = replace(exits[0], out_of_memory=any(each.out_of_memory for each in exits))
    # A worker's own clock also ran while it waited for the others, and they may talk while it is
    # silent.
    return replace(whole, seconds=min(each.seconds for each in exits), longest_silence=0.0)
