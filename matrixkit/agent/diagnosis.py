"""Recording what a job was doing when its time ran out."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Sequence
from typing import Protocol

from matrixkit.agent.log import Log
from matrixkit.agent.processes import ProcessInfo, render_tree

DIAGNOSIS_MARK = "--- matrixkit:"
# What hangs a job, such as a wedged driver, can hang its diagnosis too.
DIAGNOSIS_SECONDS = 10.0
_MOST_ABORTED = 16


class Processes(Protocol):
    def processes(self) -> list[ProcessInfo]: ...

    def send_signal(self, pids: Sequence[int], *names: str) -> None:
        """Send signals, named as in `STOP`, to some of `processes()`."""


def diagnose(
    job: Processes,
    log: Log,
    why: str,
    device_state: Callable[[], str],
    may_abort: Collection[int] | None = None,
) -> None:
    """Log the process tree and the devices, and have each Python process show its stacks.

    That ends the ones which lack our hooks. `may_abort` limits it to some.
    """
    processes = job.processes()
    log.note(f"{DIAGNOSIS_MARK} {why}; process tree ---\n{render_tree(processes)}")
    if with_hooks := [process.pid for process in processes if process.dumps_stacks]:
        job.send_signal(with_hooks, "URG")
        time.sleep(0.5)
    if state := device_state():
        log.note(f"{DIAGNOSIS_MARK} devices ---\n{state}")
    # With PYTHONFAULTHANDLER, Python prints every thread's stack on SIGABRT. Children go first,
    # one at a time, to keep their stacks apart.
    others = [each.pid for each in reversed(processes) if each.is_python and not each.dumps_stacks]
    pids = [pid for pid in others if may_abort is None or pid in may_abort][:_MOST_ABORTED]
    if pids:
        job.send_signal(pids, "STOP")
    for pid in pids:
        log.note(f"{DIAGNOSIS_MARK} Python stacks of process {pid} ---")
        job.send_signal([pid], "ABRT", "CONT")
        time.sleep(0.2)
