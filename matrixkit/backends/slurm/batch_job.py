"""One batch job, from its submission to its end."""

from __future__ import annotations

import itertools
import logging
import re
import shlex
import sys
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from matrixkit.agent.cleanup import remove_quietly
from matrixkit.agent.log import tail
from matrixkit.agent.threads import parallel_map
from matrixkit.backends.slurm.client import Status, SubmitLimitError
from matrixkit.backends.slurm.file_transport import STARTED, create_files, poll_interval
from matrixkit.backends.slurm.node.request import NodeInfo
from matrixkit.backends.slurm.node_link import NodeLink
from matrixkit.backends.slurm.queue import Queue
from matrixkit.model.errors import MachineError, StoppedError
from matrixkit.model.text import one_line, some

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
_LOG = "slurm.log"
# Whatever the site's defaults are: each node's one task may use all that the job has there, and
# the job ends when one of them is killed.
_SRUN_OPTIONS = (
    *("--ntasks-per-node=1", "--cpu-bind=none", "--mpi=none", "--export=ALL"),
    *("--kill-on-bad-exit=1", "--wait=0"),
)
_numbers = itertools.count(1)


class BatchJob:
    def __init__(self, queue: Queue, cancel: threading.Event, nodes: int = 1) -> None:
        self._queue = queue
        self._cancel = cancel
        # One for each node. The first also has the files of the job as a whole.
        self._folders = [queue.folder / str(next(_numbers)) for _ in range(nodes)]
        self.folder = self._folders[0]
        # These two are by worker, once the job has started.
        self.links: list[NodeLink] = []
        self.nodes: list[NodeInfo] = []
        # When it reaches its time limit, by the monotonic clock.
        self.ends_at: float | None = None
        self._job: str | None = None
        self._ending_since: float | None = None
        self._stuck_since: float | None = None

    @property
    def title(self) -> str:
        names = [node.name for node in self.nodes]
        return f"Slurm job {self._job}" + (f" on {some(names, 4)}" if names else "")

    def start(
        self, options: Sequence[str], minutes: int | None, waiting: Callable[[str], None]
    ) -> list[NodeInfo]:
        """Submit the job, and wait in the queue for as long as it takes."""
        for folder in self._folders:
            create_files(folder)
        limit = [f"--time={minutes}"] if minutes else []
        self._job = self._submit([*options, *limit], waiting)
        self._wait_in_queue(self._job, waiting)
        if minutes:
            self.ends_at = time.monotonic() + minutes * 60
        for folder in self._folders:
            self.links.append(NodeLink(folder, self._cancel, self.check, self._queue.note))
        self.nodes = parallel_map(self.links, NodeLink.introduce)
        _log.debug("Slurm job %s runs on %s", self._job, self.nodes)
        return self.nodes

    def check(self, link_has_ended: bool = False) -> None:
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
        have_left = parallel_map(self.links, NodeLink.close)
        if self._job:
            self._queue.forget(self._job, has_ended=bool(have_left) and all(have_left))
        for folder in self._folders:
            # What stays goes with the run's folder, or is named then.
            remove_quietly(folder)

    def _wait_in_queue(self, job: str, waiting: Callable[[str], None]) -> None:
        submitted_at = time.monotonic()
        told = ""
        while not all((folder / STARTED).read_text() for folder in self._folders):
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
        own = [f"--nodes={len(self._folders)}", "--no-requeue", "--export=ALL"]
        own += [f"--chdir={folder}", f"--output={log}"]
        script = _script(self._folders)
        while True:
            try:
                job = self._queue.submit([*options, *own], script, self._cancel)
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
            if len(self._folders) > 1:
                what = what.replace("its node", "one of its nodes")
            return MachineError(f"{job} ended: {what}", fix, cause=cause, transient=transient)
        lines = tail(self.folder / _LOG, 2000).strip().splitlines()
        said = f": {one_line(lines[-1])}" if lines else ""
        fix = f"compute nodes must see {self._queue.folder.parent} and {sys.executable}"
        return MachineError(
            f"{job} ended without a result ({status.state.lower()}){said}",
            None if self.nodes else f"{fix}; slurm.dir moves the first",
            cause="slurm",
            transient=True,
        )


def _fix_for_stuck(reason: str) -> str | None:
    for pattern, fix in _STUCK.items():
        if re.match(pattern, reason):
            return fix
    return None


def _script(folders: Sequence[Path]) -> str:
    package = shlex.quote(str(Path(__file__).parents[3]))
    command = [sys.executable, "-m", "matrixkit.backends.slurm.node", *map(str, folders)]
    if len(folders) > 1:
        size = [f"--nodes={len(folders)}", f"--ntasks={len(folders)}"]
        command = ["srun", *size, *_SRUN_OPTIONS, *command]
    return f"#!/bin/sh\nPYTHONPATH={package} exec {shlex.join(command)}\n"
