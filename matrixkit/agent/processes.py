"""Looking at the processes of this machine."""

from __future__ import annotations

import os
import re
import subprocess
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

# The workers of vLLM, SGLang and Ray give themselves new titles.
_PYTHON = re.compile(r"(?:^|/)[pP]ython[\d.]*t?$|^(?:VLLM|sglang|ray)::")
_SIGURG_BIT = 1 << 22


class ProcessInfo(NamedTuple):
    pid: int
    parent: int
    state: str
    command: str
    program: str
    # Whether it handles SIGURG, on which a Python with our hooks writes down its stacks.
    dumps_stacks: bool = False

    @property
    def is_python(self) -> bool:
        return self.state != "Z" and bool(_PYTHON.search(self.program))


def stat_fields(stat: str) -> list[str]:
    """Split /proc/PID/stat after the name, which may hold spaces and brackets."""
    return stat.rpartition(")")[2].split()


def from_proc(stat: str, command_line: str) -> ProcessInfo:
    fields = stat_fields(stat)
    state, parent = fields[:2]
    handles_sigurg = any(int(caught) & _SIGURG_BIT for caught in fields[31:32])
    words = command_line.split("\0")
    command = " ".join(" ".join(words).split()) or stat[stat.index("(") : stat.rindex(")") + 1]
    pid = int(stat.split()[0])
    return ProcessInfo(pid, int(parent), state, command, words[0], handles_sigurg)


def descendants(root: int, processes: Sequence[ProcessInfo]) -> list[ProcessInfo]:
    """List the processes below `root`, parents before their children."""
    return [process for _, process in _walk([root], processes)]


def render_tree(processes: Sequence[ProcessInfo]) -> str:
    roots = {process.parent for process in processes} - {process.pid for process in processes}
    lines = (
        f"{process.pid:>7} {process.state} {'  ' * min(depth, 20)}{process.command}"
        for depth, process in _walk(sorted(roots), processes)
    )
    return "\n".join(lines) or "(not available)"


def _walk(roots: list[int], processes: Sequence[ProcessInfo]) -> Iterator[tuple[int, ProcessInfo]]:
    children = defaultdict(list)
    for process in sorted(processes, reverse=True):
        children[process.parent].append(process)
    pending = [(0, child) for root in reversed(roots) for child in children.pop(root, ())]
    while pending:
        depth, process = pending.pop()
        yield depth, process
        pending += [(depth + 1, child) for child in children.pop(process.pid, ())]


def all_processes(*, with_commands: bool = True) -> list[ProcessInfo]:
    """List them. Reading the command of a process that is stuck in a driver can block."""
    if not os.path.exists("/proc/self/stat"):
        return _from_ps()
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        try:
            command_line = read_proc(f"{pid}/cmdline") if with_commands else ""
            found.append(from_proc(read_proc(f"{pid}/stat"), command_line))
        except (OSError, ValueError):
            continue
    return found


def memory_kills() -> int:
    """Count the processes near this one that the kernel has killed for want of memory.

    Our own control group's count goes first, as the machine's includes every container's.
    """
    for path in (*_memory_counters(), "/proc/vmstat"):
        with suppress(OSError), open(path) as file:
            if found := re.search(r"^oom_kill (\d+)", file.read(), re.MULTILINE):
                return int(found[1])
    return 0


def _memory_counters() -> Iterator[str]:
    try:
        groups = read_proc("self/cgroup")
    except OSError:
        return
    if found := re.search(r"^\d+:memory:(.*)", groups, re.MULTILINE):
        yield f"/sys/fs/cgroup/memory{found[1]}/memory.oom_control"
    elif found := re.search(r"^0::(.*)", groups, re.MULTILINE):
        yield f"/sys/fs/cgroup{found[1]}/memory.events"


def read_proc(name: str) -> str:
    with open(f"/proc/{name}", errors="replace") as file:
        return file.read()


def _from_ps() -> list[ProcessInfo]:
    command = ["ps", "-axo", "pid=,ppid=,state=,command="]
    listing = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    rows = (line.split(None, 3) for line in listing.stdout.splitlines())
    return [
        ProcessInfo(int(row[0]), int(row[1]), row[2][0], row[3], row[3].split()[0])
        for row in rows
        if len(row) == 4
    ]
