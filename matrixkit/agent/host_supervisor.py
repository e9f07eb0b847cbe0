"""The parent of a job on the host. It outlives a killed matrixkit just long enough to end the job.

It reads one line of JSON and starts that command. When the command ends, or more comes on its own
standard input, or that closes, it ends every process below it. Its standard output is the job's; on
standard error it writes `started PID`, `seconds N`, `silence N`, and last `exit STATUS`. The job's
scratch folder lasts until the input closes. If that closes without the line `done`, matrixkit was
killed, and the job's `leftovers` are removed too.
"""

from __future__ import annotations

import sys

assert sys.platform != "win32"

import fcntl
import json
import os
import resource
import signal
import stat
import subprocess
import termios
import threading
import time
from contextlib import suppress
from select import select
from typing import Any

from matrixkit.agent.cleanup import remove_quietly
from matrixkit.agent.processes import all_processes, descendants

_PR_SET_CHILD_SUBREAPER = 36
_FILTER_SECONDS, _BUSY_SECONDS = 5.0, 1.0
_STANDARD_OUTPUT = 1
_SAMPLE_SECONDS = 0.05


def main() -> None:
    request = b""
    while b"\n" not in request:
        if not (more := os.read(0, 1 << 20)):
            return
        request += more
    line, _, commands = request.partition(b"\n")
    job = json.loads(line)
    try:
        relay = _Relay()
        if commands:
            _report(f"exit {128 + signal.SIGTERM}")
        else:
            _supervise(job, relay)
        relay.finish()
        while more := os.read(0, 4096):
            commands += more
        if b"done\n" not in commands:
            for path in job["leftovers"]:
                remove_quietly(path)
    finally:
        remove_quietly(job["scratch"])


def _supervise(job: dict[str, Any], relay: _Relay) -> None:
    _adopt_orphans()
    wake, waker = os.pipe()
    os.set_blocking(waker, False)
    signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    # Stacks are had through SIGABRT, which must not leave a core file of a whole model.
    resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
    try:
        child = _start(job, relay.job_output)
    except OSError as error:
        _report(f"problem cannot use {error.filename}: {error.strerror}")
        return
    _report(f"started {child.pid}")
    group = _ProcessGroup(child.pid)
    while group.reap() and group.status is None:
        if sys.stdin in select([sys.stdin, wake], [], [])[0]:
            group.signal(signal.SIGTERM)
            deadline = time.monotonic() + job["grace"]
            while group.reap() and time.monotonic() < deadline:
                time.sleep(0.02)
            break
        os.read(wake, 4096)
    else:
        _report(f"seconds {relay.seconds()}\nsilence {relay.longest_silence()}")
        _drain(group)
    group.signal(signal.SIGKILL, walk=False)
    pause = 0.005
    while group.reap():
        group.signal(signal.SIGKILL)
        time.sleep(pause)
        # A process that is stuck in a driver can take hours to die.
        pause = min(1.0, pause * 1.5)
    _report(f"exit {group.status}")


def _drain(group: _ProcessGroup) -> None:
    """Wait for output that is still in a filter, as after `exec > >(tee log)`."""
    began = time.monotonic()
    while group.reap() and (waited := time.monotonic() - began) < _FILTER_SECONDS:
        left = descendants(os.getpid(), all_processes(with_commands=False))
        others = [each for each in left if not _reads_a_pipe(each.pid)]
        # One that is busy may be about to read a pipe.
        is_awaited = waited < _BUSY_SECONDS and any(each.state in "RDZ" for each in others)
        if len(others) == len(left) and not is_awaited:
            return
        # A daemon that holds a filter's pipe open keeps it from finishing.
        for process in others:
            if waited >= _BUSY_SECONDS and process.parent == os.getpid():
                with suppress(OSError):
                    os.kill(process.pid, signal.SIGKILL)
        if select([sys.stdin], [], [], 0.02)[0]:
            return


def _reads_a_pipe(pid: int) -> bool:
    try:
        return stat.S_ISFIFO(os.stat(f"/proc/{pid}/fd/0").st_mode)
    except OSError:
        return False


def _start(job: dict[str, Any], output: int) -> subprocess.Popen[bytes]:
    # A shell has an input and an output of its own, which may be one terminal.
    streams = job["streams"]
    for stream in streams:
        os.set_inheritable(stream, False)
    try:
        return subprocess.Popen(
            job["command"],
            cwd=job["workdir"],
            env=job["env"],
            stdin=streams[0] if streams else subprocess.DEVNULL,
            stdout=streams[-1] if streams else output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            preexec_fn=_take_terminal if streams and os.isatty(streams[0]) else None,
            # The job shares the locks that we inherited, so its lease lasts even if we are killed.
            close_fds=False,
        )
    finally:
        for stream in streams:
            os.close(stream)


def _take_terminal() -> None:
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)


class _ProcessGroup:
    def __init__(self, leader: int) -> None:
        self._leader = leader
        self.status: int | None = None

    def reap(self) -> bool:
        """Collect the children that have ended, and say whether any is left."""
        try:
            while True:
                pid, status = os.waitpid(-1, os.WNOHANG)
                if pid == 0:
                    return True
                if pid == self._leader:
                    code = os.waitstatus_to_exitcode(status)
                    self.status = code if code >= 0 else 128 - code
        except ChildProcessError:
            return False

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


def _report(line: str) -> None:
    with suppress(OSError):
        os.write(2, os.fsencode(line) + b"\n")


class _Relay:
    """Copies what is written to `job_output` to this process's standard output."""

    def __init__(self) -> None:
        self._source, self.job_output = os.pipe()
        self._finish_signal, self._finish_trigger = os.pipe()
        self._started = time.monotonic()
        # None while output is being passed on.
        self._silent_since: float | None = self._started
        self._longest_silence = 0.0
        self._blocked_seconds = 0.0
        threading.Thread(target=self._run, daemon=True).start()

    def seconds(self) -> float:
        """Return the job's time so far, less the time in which its output was blocked."""
        return time.monotonic() - self._started - self._blocked_seconds

    def longest_silence(self) -> float:
        since = self._silent_since
        return max(self._longest_silence, 0.0 if since is None else time.monotonic() - since)

    def finish(self) -> None:
        """Pass on what is left, and then close this process's outputs. Does not wait."""
        os.close(self._finish_trigger)

    def _run(self) -> None:
        os.set_blocking(_STANDARD_OUTPUT, False)
        while True:
            ready, _, _ = select([self._source, self._finish_signal], [], [])
            if self._source in ready:
                self._longest_silence = self.longest_silence()
                self._silent_since = None
                self._write(os.read(self._source, 1 << 20))
                self._silent_since = time.monotonic()
            # The job's last write may have come between the looks at the two pipes.
            elif not select([self._source], [], [], 0)[0]:
                break
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)

    def _write(self, data: bytes) -> None:
        while data:
            try:
                data = data[os.write(_STANDARD_OUTPUT, data) :]
            except BlockingIOError:
                self._wait_for_room()
            except OSError:
                # matrixkit is gone, and the job is about to be ended.
                return

    def _wait_for_room(self) -> None:
        is_job_blocked = not select([], [self.job_output], [], 0)[1]
        before = time.monotonic()
        select([], [_STANDARD_OUTPUT], [], _SAMPLE_SECONDS)
        if is_job_blocked:
            self._blocked_seconds += time.monotonic() - before
