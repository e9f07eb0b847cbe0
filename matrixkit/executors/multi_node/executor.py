"""The workers' own executors, kept in step as one."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from operator import itemgetter
from pathlib import Path
from typing import IO, Protocol, TypeVar

from matrixkit.agent.processes import ProcessInfo
from matrixkit.agent.threads import parallel_map
from matrixkit.executors.artifacts import ArtifactWriter
from matrixkit.executors.multi_node.log_multiplexer import LogMultiplexer
from matrixkit.executors.protocol import (
    Attachment,
    Executor,
    Exit,
    Folder,
    Garbage,
    Job,
    Process,
    Pulled,
    Sandbox,
    Shell,
    ShellRequest,
    Slot,
    Snapshot,
    SnapshotStore,
    StartTask,
    Stored,
    Task,
)
from matrixkit.model.settings import Settings
from matrixkit.source.frozen import Files

T = TypeVar("T")
# The others would wait for a failed worker for ever. They get this long to print what they saw.
_STOP_OTHERS_AFTER_SECONDS = 5.0
# Above any real pid, so that the process tree shows the worker in front of each.
_PID_STRIDE = 10_000_000
_TAIL_BYTES = 2000


@dataclass(frozen=True)
class PerWorkerAttachment(Attachment):
    workers: tuple[Attachment, ...] = ()
    # The address and port at which the others reach the first worker.
    master: tuple[str, int] | None = None


@dataclass
class MultiNodeExecutor(Executor, SnapshotStore):
    """Does everything on all workers. The first one's slots and snapshots stand for those of all.

    It takes the nodes to be this run's alone and to end with it, so it lists nothing for pruning.
    """

    nodes: Nodes
    # Starts the nodes if need be, and opens an executor on each.
    open_executors: Callable[[StartTask], Sequence[Executor]]
    close: Callable[[], None]
    _executors: Sequence[Executor] = ()
    # Those of all workers, by the id of the first one's.
    _snapshots: dict[str, Sequence[Snapshot]] = field(default_factory=dict)

    def base(self, settings: Settings, source: Files, start: StartTask, *, fresh: bool) -> Snapshot:
        self._executors = self.open_executors(start)

        def base_on(worker: int) -> Snapshot:
            start_task = start
            if len(self._executors) > 1:
                start_task = partial(_start_for_worker, start, worker)
            return self._executors[worker].base(settings, source, start_task, fresh=fresh)

        return self._combine(self._on_all(base_on))

    @property
    def snapshots(self) -> SnapshotStore:
        return self

    def slots(self, pool_key: str) -> list[Slot]:
        found = self._on_all(lambda worker: self._executors[worker].slots(pool_key))
        # Workers build the same things in the same slots, though not at the very same moment.
        return [slot for slot in found[0] if all(slot in slots for slots in found)]

    def reserve(self, slot: Slot) -> bool:
        return self._executors[0].reserve(slot)

    def release(self, slot: Slot) -> None:
        self._executors[0].release(slot)

    def stage(self, needed_outputs: Path, start: StartTask) -> None:
        self._on_all(lambda worker: self._executors[worker].stage(needed_outputs, start))

    @contextmanager
    def open(self, slot: Slot, job: Job) -> Iterator[Sandbox]:
        def open_on(worker: int, own: Job) -> AbstractContextManager[Sandbox]:
            snapshot = self._snapshots[job.snapshot.id][worker]
            return self._executors[worker].open(slot, replace(own, snapshot=snapshot))

        workers = len(self._executors)
        with open_on_workers(job, workers, open_on, self.nodes, self._combine) as sandbox:
            yield sandbox

    def clean(self, what: Garbage, *, dry_run: bool = False) -> list[str]:
        if what == "this_run":
            self.close()
        return []

    def find(self, slot: Slot, key: str, parent: Snapshot) -> Snapshot | None:
        parents = self._snapshots[parent.id]

        def find_on(worker: int) -> Snapshot | None:
            return self._executors[worker].snapshots.find(slot, key, parents[worker])

        found = [snapshot for snapshot in self._on_all(find_on) if snapshot]
        return self._combine(found) if len(found) == len(parents) else None

    def pull(
        self, keys: Sequence[str], parent: Snapshot, start: StartTask, limit: float | None
    ) -> Pulled | None:
        parents = self._snapshots[parent.id]

        def pull_on(worker: int) -> Pulled | None:
            start_task = partial(_start_for_worker, start, worker) if len(parents) > 1 else start
            return self._executors[worker].snapshots.pull(keys, parents[worker], start_task, limit)

        found = [pulled for pulled in self._on_all(pull_on) if pulled]
        # Unless all have the same layers, they build them together.
        if len(found) < len(parents) or any(each.seconds != found[0].seconds for each in found):
            return None
        return Pulled(self._combine([each.snapshot for each in found]), found[0].seconds)

    def touch(self, snapshot: Snapshot) -> None:
        """Nothing is pruned here, so the time of last use does not matter."""

    def entries(self) -> list[Stored]:
        return []

    def remove(self, snapshot_id: str) -> bool:
        return False

    def _on_all(self, work: Callable[[int], T]) -> list[T]:
        """Do the work for each worker's number, all at once."""
        with self.nodes.detecting_loss():
            return parallel_map(range(len(self._executors)), work)

    def _combine(self, snapshots: Sequence[Snapshot]) -> Snapshot:
        self._snapshots[snapshots[0].id] = snapshots
        return snapshots[0]


@contextmanager
def open_on_workers(
    job: Job,
    workers: int,
    open_on: Callable[[int, Job], AbstractContextManager[Sandbox]],
    nodes: Nodes,
    combine: Callable[[Sequence[Snapshot]], Snapshot] = itemgetter(0),
) -> Iterator[Sandbox]:
    """Start the job on every worker at once, as one sandbox. `open_on` gets each worker's job."""
    stacks = [ExitStack() for _ in range(workers)]

    def open_one(worker: int) -> Sandbox:
        return stacks[worker].enter_context(open_on(worker, _job_for(worker, workers, job)))

    try:
        with nodes.detecting_loss():
            sandboxes = parallel_map(range(workers), open_one)
        yield MultiNodeSandbox(sandboxes, nodes, combine, job.script is not None)
    finally:
        with nodes.detecting_loss():
            parallel_map(stacks, ExitStack.close)


def _job_for(worker: int, workers: int, job: Job) -> Job:
    env = {**job.env, "MATRIXKIT_WORKER": str(worker), "MATRIXKIT_WORKERS": str(workers)}
    attachment = job.attachment
    if isinstance(attachment, PerWorkerAttachment):
        if attachment.master:
            env |= _rendezvous_variables(worker, workers, *attachment.master)
        attachment = attachment.workers[worker]
    return replace(job, env=env, attachment=attachment)


def _rendezvous_variables(worker: int, workers: int, address: str, port: int) -> dict[str, str]:
    """torch.distributed reads the first two, and torchrun the rest."""
    master = {"MASTER_ADDR": address, "MASTER_PORT": str(port)}
    options = {**master, "NNODES": str(workers), "NODE_RANK": str(worker)}
    return master | {f"PET_{name}": value for name, value in options.items()}


def _start_for_worker(start: StartTask, worker: int, title: str) -> AbstractContextManager[Task]:
    return start(f"{title} (worker {worker})")


_OF_SCRIPT = "command script "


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
    has_script: bool

    @cached_property
    def process(self) -> MultiNodeProcess:
        return MultiNodeProcess([sandbox.process for sandbox in self.sandboxes], self.nodes)

    def collect(self, writer: ArtifactWriter, folder: Folder = "artifacts") -> None:
        with self.nodes.detecting_loss():
            if len(self.sandboxes) == 1:
                self.sandboxes[0].collect(writer, folder)
                return
            for worker, sandbox in enumerate(self.sandboxes):
                sandbox.collect(_PrefixedWriter(writer, f"worker-{worker}/"), folder)

    def output(self) -> Iterator[bytes]:
        """Join the workers' outputs. The first one's comes last, so that its files stay."""
        with self.nodes.detecting_loss():
            for sandbox in reversed(self.sandboxes):
                yield from sandbox.output()

    def report(self) -> list[str]:
        """Give the first worker's report, and the others' failed commands under `worker-N/`.

        Those of a plain `script` are from the worker that failed first, and brought down the rest.
        """
        with self.nodes.detecting_loss():
            first = self.sandboxes[0].report()
            if (culprit := self.process.first_to_fail) is None or len(self.sandboxes) == 1:
                return first
            reports = [first, *parallel_map(self.sandboxes[1:], lambda each: each.report())]
        lines = [line for line in first if not line.startswith(_OF_SCRIPT)]
        lines += [line for line in reports[culprit] if line.startswith(_OF_SCRIPT)]
        for worker, report in enumerate(reports[1:], 1):
            commands = [line for line in report if line.startswith("command ")]
            lines += [line.replace(" ", f" worker-{worker}/", 1) for line in commands]
        return lines

    def commit(self, key: str, seconds: float) -> Snapshot:
        with self.nodes.detecting_loss():
            snapshots = parallel_map(self.sandboxes, lambda each: each.commit(key, seconds))
        return self.combine(snapshots)

    @contextmanager
    def shell(self, request: ShellRequest) -> Iterator[Shell]:
        """Open it on the worker that brought down the rest, or else on the first."""
        sandbox = self.sandboxes[self._culprit or 0]
        with self.nodes.detecting_loss(), sandbox.shell(request) as shell:
            yield shell

    def shell_notes(self) -> list[str]:
        if len(self.sandboxes) == 1:
            return []
        which = "0" if self._culprit is None else f"{self._culprit}, which failed first"
        return [
            f"of {len(self.sandboxes)} workers, this is worker {which}; the others stay idle, "
            "so a program that waits for them will hang"
        ]

    @property
    def _culprit(self) -> int | None:
        return self.process.culprit if self.has_script else None


class MultiNodeProcess(Process):
    def __init__(self, processes: Sequence[Process], nodes: Nodes) -> None:
        self._processes = processes
        self._nodes = nodes
        self._log = LogMultiplexer(len(processes))
        # By worker, in the order in which they ended.
        self._ends: dict[int, Exit | Exception] = {}
        self._failure_line: bytes | None = None
        # The first worker to fail, unless all were being stopped by then.
        self.culprit: int | None = None
        # Set once all workers have ended, or are being stopped.
        self._ending = threading.Event()
        self._lock = threading.Lock()
        for worker in range(len(processes)):
            threading.Thread(target=self._follow, args=(worker,), daemon=True).start()

    @property
    def first_to_fail(self) -> int | None:
        with self._lock:
            return next((worker for worker, end in self._ends.items() if not _succeeded(end)), None)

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
                self.culprit = worker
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
