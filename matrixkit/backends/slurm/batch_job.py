"""One batch job, from its submission to its end."""

from __future__ import annotations

import itertools
import logging
import math
import re
import shlex
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import closing
from pathlib import Path

from matrixkit.agent.cleanup import remove_quietly
from matrixkit.agent.link import Link
from matrixkit.agent.log import tail
from matrixkit.agent.rpc import Client
from matrixkit.agent.threads import in_thread
from matrixkit.backends.slurm.client import Status, SubmitLimitError
from matrixkit.backends.slurm.file_transport import (
    STARTED,
    WINDOW,
    FileTransport,
    create_files,
    poll_interval,
)
from matrixkit.backends.slurm.node.request import NodeInfo
from matrixkit.backends.slurm.queue import Queue
from matrixkit.executors.running import file_errors
from matrixkit.model.errors import MachineError, StoppedError
from matrixkit.model.text import one_line

_log = logging.getLogger(__name__)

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
# How long a job gets to end its work once the run is cancelled, and otherwise to leave.
_CANCEL_SECONDS = 3.0
_CLOSE_SECONDS = 10.0
_LOG = "slurm.log"
_numbers = itertools.count(1)


class BatchJob:
    # Once the job has started.
    rpc: Client

    def __init__(self, queue: Queue, cancel: threading.Event) -> None:
        self._queue = queue
        self._cancel = cancel
        self.folder = queue.folder / str(next(_numbers))
        self.node: NodeInfo | None = None
        # When it reaches its time limit, by the monotonic clock.
        self.ends_at: float | None = None
        self._job: str | None = None
        self._link: Link | None = None
        # Ends when the job has left in good order, or with the error that says why it is lost.
        self._exchanging: Future[None] | None = None
        self._is_closing = False
        self._give_up_at = math.inf
        self._ending_since: float | None = None
        self._stuck_since: float | None = None

    @property
    def title(self) -> str:
        return f"Slurm job {self._job}" + (f" on {self.node.name}" if self.node else "")

    def start(
        self, options: Sequence[str], minutes: int | None, waiting: Callable[[str], None]
    ) -> NodeInfo:
        """Submit the job, and wait in the queue for as long as it takes."""
        create_files(self.folder)
        limit = [f"--time={minutes}"] if minutes else []
        self._job = self._submit([*options, *limit], waiting)
        self._wait_in_queue(self._job, waiting)
        if minutes:
            self.ends_at = time.monotonic() + minutes * 60
        transport = FileTransport(self.folder, on_node=False)
        link = self._link = Link(window=WINDOW, heartbeats=False)
        link.attach(transport.wire)
        self._exchanging = in_thread(lambda: self._exchange(transport, link))
        self.rpc = Client(link, self._await_loss, self._note)
        node: NodeInfo = self.rpc.call("node.info")
        _log.debug("Slurm job %s runs on %s", self._job, node)
        self.node = node
        return node

    def check(self, *, link_has_ended: bool = False) -> None:
        """Raise MachineError once the job has ended, and it is known why."""
        assert self._job
        status = self._queue.status(self._job) or Status("PENDING")
        if status.state in _PENDING:
            self._check_reason(status.reason)
        if status.state in _ACTIVE and not link_has_ended:
            return
        self._ending_since = self._ending_since or time.monotonic()
        self._queue.poll_soon()
        is_settled = status.state not in (*_ACTIVE, "COMPLETING")
        if is_settled or time.monotonic() - self._ending_since > _VERDICT_SECONDS:
            raise self._loss(status)

    def close(self) -> None:
        """End the job. One that leaves when asked completes, and any other is cancelled."""
        has_left = False
        if self._link and self._exchanging:
            self._is_closing = True
            self._give_up_at = min(self._give_up_at, time.monotonic() + _CLOSE_SECONDS)
            self._link.close()
            has_left = self._exchanging.exception() is None
        if self._job:
            self._queue.forget(self._job, has_ended=has_left)
        # What stays goes with the run's folder, or is named then.
        remove_quietly(self.folder)

    def _wait_in_queue(self, job: str, waiting: Callable[[str], None]) -> None:
        submitted_at = time.monotonic()
        told = ""
        while not (self.folder / STARTED).read_text():
            if self._cancel.is_set():
                raise StoppedError
            self.check()
            status = self._queue.status(job)
            if status and status.state in _WAITING:
                text = f"Slurm job {job} is {status.state.lower()}"
                if status.reason != "None":
                    text += f" ({status.reason})"
                if text != told:
                    waiting(text)
                    told = text
            time.sleep(poll_interval(submitted_at))

    def _exchange(self, transport: FileTransport, link: Link) -> None:
        """Carry the link's bytes until the job has left. When this ends, so does every call."""
        with closing(link), closing(transport), file_errors():
            while not (self._is_closing and transport.has_received_all):
                if self._cancel.is_set():
                    self._give_up_at = min(self._give_up_at, time.monotonic() + _CANCEL_SECONDS)
                if time.monotonic() > self._give_up_at:
                    raise StoppedError
                # A job's last output is passed on before its loss is.
                if not transport.exchange() and not self._is_closing:
                    self.check(link_has_ended=transport.is_closed or transport.has_received_all)

    def _note(self, text: str) -> None:
        assert self.node
        self._queue.note(f"{text} (on {self.node.name})")

    def _await_loss(self) -> BaseException:
        """Give up on a job that left a call without a response, and wait to hear why it did."""
        assert self._link
        assert self._exchanging
        self._link.close()
        return self._exchanging.exception() or StoppedError()

    def _check_reason(self, reason: str) -> None:
        """Raises MachineError if a job that waits for this reason is not worth waiting for."""
        if _PERMANENT_REASONS.search(reason):
            problem = f"Slurm will never start job {self._job}: {reason}"
            raise MachineError(problem, _FIT_LIMITS, cause="slurm")
        fix = _fix_for_stuck(reason)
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
        folder = self.folder
        log = str(folder / _LOG).replace("%", "%%")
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
        job = self.title
        if status.state in _ENDINGS:
            what, transient, fix = _ENDINGS[status.state]
            cause = "preempted" if status.state in _PREEMPTED else "slurm"
            return MachineError(f"{job} ended: {what}", fix, cause=cause, transient=transient)
        lines = tail(self.folder / _LOG, 2000).strip().splitlines()
        said = f": {one_line(lines[-1])}" if lines else ""
        fix = f"compute nodes must see {self._queue.folder.parent} and {sys.executable}"
        return MachineError(
            f"{job} ended without a result ({status.state.lower()}){said}",
            None if self.node else f"{fix}; slurm.dir moves the first",
            cause="slurm",
            transient=True,
        )


def _fix_for_stuck(reason: str) -> str | None:
    for pattern, fix in _STUCK.items():
        if re.match(pattern, reason):
            return fix
    return None


def _script(folder: Path) -> str:
    package = shlex.quote(str(Path(__file__).parents[3]))
    command = [sys.executable, "-m", "matrixkit.backends.slurm.node", str(folder)]
    return f"#!/bin/sh\nPYTHONPATH={package} exec {shlex.join(command)}\n"
