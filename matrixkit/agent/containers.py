"""Finding a run's containers among this machine's processes, for when no engine answers."""

from __future__ import annotations

import hashlib
import os
from contextlib import suppress
from pathlib import Path

# The first process of each container has this command, and then the mark of its owner.
_SUPERVISOR = b'"$size")"\0matrixkit\0'
# The kernel gives its first pid namespace, which holds every process, this fixed number.
_FIRST_NAMESPACE = "pid:[4026531836]"


def owner_mark(owner: str) -> str:
    """A word for the command of each container of the process with this identity."""
    return "run-" + hashlib.sha256(owner.encode()).hexdigest()[:16]


def sees_containers_of(owner: str) -> bool:
    """An empty `owner` stands for the releases whose containers have no mark."""
    wanted = _SUPERVISOR + (f"{owner_mark(owner)}\0".encode() if owner else b"")
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if (path / "cmdline").read_bytes().endswith(wanted):
                return True
    return False


def sees_every_process() -> bool:
    """Not so inside a container, without /proc, or where it hides other users' processes."""
    try:
        return os.readlink("/proc/self/ns/pid") == _FIRST_NAMESPACE and os.path.exists(
            "/proc/1/stat"
        )
    except OSError:
        return False
