"""Naming a process and its containers, so that another can later prove them dead.

A pid alone gets reused, and a container's engine may not answer.
"""

from __future__ import annotations

import getpass
import hashlib
import os
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from matrixkit.agent.processes import all_processes, read_proc, stat_fields

_UNKNOWN = "-"
# The end of `BOOTSTRAP` in `executors/docker/payload.py`. The mark of the owner follows it.
_SUPERVISOR = b'"$size")"\0matrixkit\0'
# The kernel gives its first pid namespace, which holds every process, this fixed number.
_FIRST_NAMESPACE = "pid:[4026531836]"


def own_identity() -> str:
    pid = os.getpid()
    return " ".join([machine_name(), *_boot_and_namespace(), str(pid), _start_time(pid)])


def is_provably_dead(identity: str) -> bool:
    """Whether it is known to have ended. That is never so on another machine or pid namespace."""
    parts = identity.split(" ")
    if len(parts) != 5 or not parts[3].isdigit():
        return False
    machine, boot, namespace, pid, started = parts
    own_boot, own_namespace = _boot_and_namespace()
    if _UNKNOWN in (boot, own_boot):
        if machine != machine_name():
            return False
    elif boot != own_boot:
        return machine == machine_name()
    if namespace != own_namespace:
        return False
    return _start_time(int(pid)) not in (started, _UNKNOWN)


def has_died_here(identity: str) -> bool:
    """As `is_provably_dead`, for what several machines share, such as a cluster.

    There, another boot proves nothing: CI runners from one image share a name and a machine id.
    """
    is_same_boot = identity.split(" ")[:2] == own_identity().split(" ")[:2]
    return is_same_boot and is_provably_dead(identity)


def live_pid(identity: str) -> int | None:
    """Return its pid, if it runs here and the pid is known not to have been used again."""
    parts = identity.split(" ")
    if len(parts) != 5 or parts[:3] != [machine_name(), *_boot_and_namespace()]:
        return None
    pid, started = parts[3:]
    if not pid.isdecimal() or not 0 < int(pid) < 1 << 31 or started == "ended":
        return None
    return int(pid) if _start_time(int(pid)) == started else None


def resume(identity: str) -> None:
    """Let a suspended process go on with the rest of its job, as a shell's `bg` does."""
    pid = live_pid(identity)
    if sys.platform != "win32" and pid:
        with suppress(OSError):
            os.kill(pid, signal.SIGCONT)
            os.killpg(os.getpgid(pid), signal.SIGCONT)


def interrupt(identity: str) -> bool:
    """Send it what Ctrl-C does. Returns whether that could be done."""
    pid = live_pid(identity)
    if sys.platform != "win32" and pid:
        with suppress(OSError):
            os.kill(pid, signal.SIGINT)
            return True
    return False


def user_name() -> str:
    with suppress(ImportError, KeyError, OSError):
        return getpass.getuser()
    return "an unnamed user"


@cache
def machine_name() -> str:
    machine_id = ""
    with suppress(OSError):
        machine_id = Path("/etc/machine-id").read_text().strip()[:8]
    return "-".join([*socket.gethostname().split(), machine_id])


@cache
def _boot_and_namespace() -> tuple[str, str]:
    try:
        return read_proc("sys/kernel/random/boot_id").strip(), os.readlink("/proc/self/ns/pid")
    except OSError:
        return _UNKNOWN, _UNKNOWN


def _start_time(pid: int) -> str:
    if sys.platform == "win32":
        from matrixkit.agent.windows import start_time

        return start_time(pid) or _UNKNOWN
    try:
        with suppress(PermissionError):
            os.kill(pid, 0)
    except ProcessLookupError:
        return "ended"
    try:
        fields = stat_fields(read_proc(f"{pid}/stat"))
    except OSError:
        return _UNKNOWN
    return "ended" if fields[0] in "ZX" else fields[19]


def owner_mark(owner: str) -> str:
    """Make the word that the command of each of this process's containers ends in."""
    return "run-" + hashlib.sha256(owner.encode()).hexdigest()[:16]


def sees_containers_of(owner: str) -> bool:
    """Whether /proc shows any. An empty `owner` stands for releases that set no mark."""
    return any(_supervisors_of(owner))


def sees_jobs_of(owner: str) -> bool:
    """Whether any of those containers runs more than its first process.

    An engine that is killed while it starts a container may forget it. That one never gets its job.
    """
    supervisors = set(_supervisors_of(owner))
    processes = all_processes(with_commands=False) if supervisors else ()
    return any(process.parent in supervisors for process in processes)


def _supervisors_of(owner: str) -> Iterator[int]:
    wanted = _SUPERVISOR + (f"{owner_mark(owner)}\0".encode() if owner else b"")
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if (path / "cmdline").read_bytes().endswith(wanted):
                yield int(path.name)


def sees_every_process() -> bool:
    """Whether /proc shows them all. Not in a container, or where it hides other users'."""
    try:
        is_outermost = os.readlink("/proc/self/ns/pid") == _FIRST_NAMESPACE
        return is_outermost and os.path.exists("/proc/1/stat")
    except OSError:
        return False
