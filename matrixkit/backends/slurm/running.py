"""A job on a compute node, as seen from here."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from matrixkit.agent.processes import ProcessInfo
from matrixkit.backends.slurm.batch_job import BatchJob
from matrixkit.backends.slurm.node.request import LaunchRequest
from matrixkit.backends.slurm.store import Store
from matrixkit.executors.artifacts import ArtifactWriter
from matrixkit.executors.protocol import Exit, Process, Sandbox, Snapshot
from matrixkit.executors.running import file_errors
from matrixkit.model.errors import MachineError, StoppedError

_numbers = itertools.count(1)


class _NodeSandbox(Sandbox):
    def __init__(self, batch_job: BatchJob, request: LaunchRequest, store: Store) -> None:
        self._batch_job, self._request, self._store = batch_job, request, store
        # The key of the answer that says how much output there is in all.
        self.ended = f"ended {next(_numbers)}"
        self._lost: MachineError | None = None
        self._killed = False

    @property
    def process(self) -> Process:
        return self

    def read(self) -> bytes:
        batch_job, output = self._batch_job, self._batch_job.transport.output
        try:
            with file_errors():
                while not self._killed:
                    size = batch_job.response(self.ended)
                    if data := output.read():
                        return data
                    if size is not None and output.offset >= size:
                        break
                    batch_job.check()
                    batch_job.poll_interval.pause()
        except MachineError as error:
            self._lost = error
        return b""

    def stop(self) -> None:
        with suppress(OSError):
            self._batch_job.notify("stop")

    def kill(self) -> None:
        self._killed = True
        with suppress(OSError):
            self._batch_job.notify("kill")

    def processes(self) -> list[ProcessInfo]:
        with suppress(MachineError, StoppedError, OSError):
            return list(self._batch_job.call("processes"))
        return []

    def send_signal(self, pids: Sequence[int], *names: str) -> None:
        with suppress(MachineError, StoppedError, OSError):
            self._batch_job.call("send_signal", list(pids), *names)

    def wait(self) -> Exit:
        """The status is the job's own word, so no state of Slurm's can pass for one."""
        if self._lost:
            raise self._lost
        end: Exit = self._batch_job.call("wait")
        return end

    def collect(self, artifacts: ArtifactWriter) -> None:
        names, left_out = self._batch_job.call("collect")
        for number, name in enumerate(names):
            with (self._batch_job.transport.artifacts / str(number)).open("rb") as content:
                artifacts.add(name, content)
        for name_and_reason in left_out:
            artifacts.leave_out(*name_and_reason)

    def report(self) -> list[str]:
        return list(self._batch_job.call("report"))

    def commit(self, key: str, seconds: float) -> Snapshot:
        self._batch_job.call("commit", key, seconds)
        return self._store.adopt(self._request.draft, key, self._request.job.snapshot, seconds)


@contextmanager
def launch(batch_job: BatchJob, request: LaunchRequest, store: Store) -> Iterator[Sandbox]:
    running = _NodeSandbox(batch_job, request, store)
    batch_job.transport.put_request(request)
    batch_job.call("launch", running.ended)
    try:
        yield running
    finally:
        with suppress(OSError):
            batch_job.notify("finish")
