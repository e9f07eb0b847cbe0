"""One batch job, from its submission to its end."""

from __future__ import annotations

import itertools
import re
import shlex
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from matrixkit.agent.log import tail
from matrixkit.backends.slurm.client import Status, SubmitLimitError
from matrixkit.backends.slurm.file_transport import FileTransport, NodeInfo, PollInterval
from matrixkit.backends.slurm.queue import Queue
from matrixkit.executors.host import trees
from matrixkit.model.errors import MachineError, StoppedError
from matrixkit.model.text import one_line

# The second is a pending job whose reservation has been deleted.
_PENDING = ("PENDING", "RESV_DEL_HOLD")
_WAITING = (*_PENDING, "CONFIGURING")
_ACTIVE = (*_WAITING, "RUNNING", "RESIZING", "SIGNALING")
# Reasons for waiting that no amount of waiting clears. Not InvalidAccount, which some versions
# give for a while to every job where there is no accounting.
_PERMANENT_REASONS = re.compile(
    r"Partition(?:TimeLimit|Config)|InvalidQOS|NotAllowed|DependencyNeverSatisfied"
    r"|Max\w*PerJob|Max\w*PerNode|QOSMin|launch.failed",
    re.IGNORECASE,
)
_FIT_LIMITS = "change timeout, devices, memory or what is under slurm to suit the site's limits"
# Reasons that a change to the cluster can lift, but that seldom pass, and the fix for each.
_STUCK = {
    r"BadConstraints|MaxMemPerLimit": _FIT_LIMITS,
    r"Reservation(?:Deleted|Invalid| .* was deleted)": "name a reservation that you can use",
    r"JobHeld|JobHold": "remove --hold from slurm.options, or ask the site why it holds the job",
}
# Twice the 30 s in which the controller looks again at jobs after a change to the nodes.
_STUCK_SECONDS = 60.0
_PREEMPTED = ("PREEMPTED", "SUSPENDED")
# For each state: what happened, whether another job may fare better, and the fix.
_ENDINGS = {
    "NODE_FAIL": ("its node failed", True, None),
    "BOOT_FAIL": ("its node did not boot", True, None),
    **dict.fromkeys(_PREEMPTED, ("it was pre-empted", True, None)),
    "CANCELLED": ("it was cancelled from outside matrixkit", False, None),
    "TIMEOUT": ("it reached Slurm's time limit", False, "use a partition that allows longer jobs"),
    "OUT_OF_MEMORY": ("it ran out of memory", False, "raise memory"),
}
# How long the controller gets to say why a job has ended.
_VERDICT_SECONDS = 45.0
_RESUBMIT_SECONDS = 30.0
_numbers = itertools.count(1)


class BatchJob:
    def __init__(self, queue: Queue, cancel: threading.Event) -> None:
        self._queue, self._cancel = queue, cancel
        self.number = next(_numbers)
        self.transport = FileTransport(queue.folder / str(self.number))
        self.poll_interval = PollInterval()
        self._job: str | None = None
        self._node_info: NodeInfo | None = None
        self._responses: dict[int | str, Any] = {}
        self._calls = itertools.count()
        self._lock = threading.Lock()
        self._ending_since: float | None = None
        self._stuck_since: float | None = None

    def start(self, options: Sequence[str], waiting: Callable[[str], None]) -> NodeInfo:
        """Submit the job, and wait in the queue for as long as it takes."""
        self.transport.create()
        self._job = self._submit(options, waiting)
        told = ""
        while (node_info := self.response("node info")) is None:
            if self._cancel.is_set():
                raise StoppedError
            self.check()
            if (status := self._queue.status(self._job)) and status.state in _WAITING:
                reason = "" if status.reason == "None" else f" ({status.reason})"
                if (text := f"Slurm job {self._job} is {status.state.lower()}{reason}") != told:
                    waiting(told := text)
            self.poll_interval.pause()
        assert isinstance(node_info, NodeInfo)
        self._node_info = node_info
        return node_info

    def notify(self, method: str, *arguments: Any) -> int:
        with self._lock:
            self.poll_interval.reset()
            self.transport.requests.send(number := next(self._calls), method, arguments)
        return number

    def call(self, method: str, *arguments: Any) -> Any:
        """Raises what the job raised, or a MachineError if it has been lost."""
        number = self.notify(method, *arguments)
        while (response := self.response(number)) is None:
            if self._cancel.is_set():
                raise StoppedError
            self.check()
            self.poll_interval.pause()
        result, error = response
        if error:
            raise MachineError(**error)
        return result

    def response(self, key: int | str) -> Any:
        """None while there is none."""
        with self._lock:
            self._responses.update(self.transport.responses.receive())
            return self._responses.get(key)

    def check(self) -> None:
        """Raises MachineError once the job has ended, and it is known why."""
        assert self._job
        status = self._queue.status(self._job) or Status("PENDING")
        if status.state in _PENDING:
            self._check_reason(status.reason)
        if status.state in _ACTIVE and "leaving" not in self._responses:
            return
        self._ending_since = self._ending_since or time.monotonic()
        self._queue.poll_soon()
        is_settled = status.state not in (*_ACTIVE, "COMPLETING")
        if is_settled or time.monotonic() - self._ending_since > _VERDICT_SECONDS:
            raise self._loss(status)

    def close(self) -> None:
        """A job that is told to leave completes; one that does not answer is cancelled."""
        has_ended = False
        if self._node_info:
            with suppress(OSError):
                self.notify("leave")
                deadline = time.monotonic() + (1 if self._cancel.is_set() else 10)
                while not self._ending_since and time.monotonic() < deadline:
                    if has_ended := bool(self.response("leaving")):
                        break
                    self.poll_interval.pause()
        if self._job:
            self._queue.forget(self._job, has_ended=has_ended)
        with suppress(OSError):
            trees.remove(self.transport.folder)

    def _check_reason(self, reason: str) -> None:
        """Raises MachineError if a job that waits for this reason is not worth waiting for."""
        if _PERMANENT_REASONS.search(reason):
            problem = f"Slurm will never start job {self._job}: {reason}"
            raise MachineError(problem, _FIT_LIMITS, cause="slurm")
        fix = next((fix for pattern, fix in _STUCK.items() if re.match(pattern, reason)), None)
        # By the listings' times: while the controller is silent, the reason may have passed.
        listed_at = self._queue.listed_at
        if fix is None:
            self._stuck_since = None
        elif self._stuck_since is None:
            self._stuck_since = listed_at
        elif listed_at - self._stuck_since >= _STUCK_SECONDS:
            problem = f"Slurm still holds job {self._job} back after a minute: {reason}"
            raise MachineError(problem, fix, cause="slurm")

    def _submit(self, options: Sequence[str], waiting: Callable[[str], None]) -> str:
        folder = self.transport.folder
        log = str(self.transport.slurm_log).replace("%", "%%")
        own = ["--nodes=1", "--no-requeue", "--export=ALL", f"--chdir={folder}", f"--output={log}"]
        while True:
            try:
                job = self._queue.submit([*options, *own], _script(folder), self._cancel)
            except SubmitLimitError:
                if not self._queue.has_jobs:
                    raise
                waiting("for room under the site's limit on submitted jobs")
                self._cancel.wait(_RESUBMIT_SECONDS)
                continue
            if job is None:
                raise StoppedError
            return job

    def _loss(self, status: Status) -> MachineError:
        job = f"Slurm job {self._job}" + (f" on {self._node_info.node}" if self._node_info else "")
        if status.state in _ENDINGS:
            what, transient, fix = _ENDINGS[status.state]
            cause = "preempted" if status.state in _PREEMPTED else "slurm"
            return MachineError(f"{job} ended: {what}", fix, cause=cause, transient=transient)
        lines = tail(self.transport.slurm_log, 2000).strip().splitlines()
        said = f": {one_line(lines[-1])}" if lines else ""
        fix = f"compute nodes must see {self._queue.folder.parent} and {sys.executable}"
        return MachineError(
            f"{job} ended without a result ({status.state.lower()}){said}",
            None if self._node_info else f"{fix}; slurm.dir moves the first",
            cause="slurm",
            transient=True,
        )


def _script(folder: Path) -> str:
    package = shlex.quote(str(Path(__file__).parents[3]))
    command = [sys.executable, "-m", "matrixkit.backends.slurm.node", str(folder)]
    return f"#!/bin/sh\nPYTHONPATH={package} exec {shlex.join(command)}\n"
