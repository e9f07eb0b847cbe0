"""The parent of a job on the host. It outlives a killed matrixkit just long enough to end the job.

It reads one line of JSON and starts that command. When the command ends, or its own standard input
closes, it ends every process below it. Its standard output is the job's; on standard error it
writes `started PID`, then `exit STATUS`.
"""

from __future__ import annotations

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from select import select
from typing import Any

from matrixkit.agent.processes import all_processes, descendants

_PR_SET_CHILD_SUBREAPER = 36


def main() -> None:
    request = sys.stdin.readline()
    if not request.endswith("\n"):
        return
    job = json.loads(request)
    try:
        _guard(job)
    finally:
        shutil.rmtree(job["scratch"], ignore_errors=True)


def _guard(job: dict[str, Any]) -> None:
    _adopt_orphans()
    wake, waker = os.pipe()
    os.set_blocking(waker, False)
    signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    # Stacks are had through SIGABRT, which must not leave a core file of a whole model.
    resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
    try:
        child = subprocess.Popen(
            job["command"],
            cwd=job["workdir"],
            env=job["env"],
            stdin=subprocess.DEVNULL,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            # The job shares the locks that we inherited, so its lease lasts even if we are killed.
            close_fds=False,
        )
    except OSError as error:
        _tell(f"problem cannot use {error.filename}: {error.strerror}")
        return
    _tell(f"started {child.pid}")
    family = _Family(child.pid)
    while family.reap() and family.status is None:
        if sys.stdin in select([sys.stdin, wake], [], [])[0]:
            family.signal(signal.SIGTERM)
            deadline = time.monotonic() + job["grace"]
            while family.reap() and time.monotonic() < deadline:
                time.sleep(0.02)
            break
        os.read(wake, 4096)
    family.signal(signal.SIGKILL, walk=False)
    pause = 0.005
    while family.reap():
        family.signal(signal.SIGKILL)
        time.sleep(pause)
        # A process that is stuck in a driver can take hours to die.
        pause = min(1.0, pause * 1.5)
    _tell(f"exit {family.status}")


class _Family:
    def __init__(self, leader: int) -> None:
        self._leader = leader
        self.status: int | None = None

    def reap(self) -> bool:
        """Collect the children that have ended, and say whether any is left."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._leader:
                    code = os.waitstatus_to_exitcode(ended[1])
                    self.status = code if code >= 0 else 128 - code
        except ChildProcessError:
            return False
        return True

    def signal(self, number: int, *, walk: bool = True) -> None:
        with suppress(OSError):
            os.killpg(self._leader, number)
        if not walk:
            return
        for process in descendants(os.getpid(), all_processes(with_commands=False)):
            with suppress(OSError):
                if os.getpgid(process.pid) != self._leader:
                    os.kill(process.pid, number)


def _adopt_orphans() -> None:
    """Keep daemons that leave the process group within reach. Only Linux offers this."""
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _tell(line: str) -> None:
    with suppress(OSError):
        os.write(2, os.fsencode(line) + b"\n")
