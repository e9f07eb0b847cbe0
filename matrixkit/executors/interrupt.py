"""Ending one script of a sequence by signals, while its driver and the others go on."""

from __future__ import annotations

import time
from collections.abc import Sequence

from matrixkit.agent.diagnosis import Processes
from matrixkit.agent.processes import ProcessInfo, descendants
from matrixkit.agent.supervise import GRACE_SECONDS
from matrixkit.model.sequence import DRIVER_FILE


class Drivers:
    """One worker's driver. Its subshells hold the services."""

    def __init__(self, job: Processes) -> None:
        self._job = job
        self.pids: list[int] = []

    def pause(self) -> None:
        """Keep them from starting the next script. On some machines they cannot be found."""
        shells = [each for each in self._job.processes() if _is_driver_or_subshell(each)]
        own = {shell.pid for shell in shells}
        self.pids = [shell.pid for shell in shells if shell.parent not in own]
        self._signal(self.pids, "STOP")

    def resume(self, *, skip_steps: bool) -> None:
        self._signal(self.pids, *(("USR1", "CONT") if skip_steps else ("CONT",)))

    def foreground(self) -> list[int]:
        """List the processes of the script that is running now, not counting services."""
        processes = self._job.processes()
        scripts = [each for each in self._children(processes) if not _is_driver_or_subshell(each)]
        return _with_descendants([script.pid for script in scripts], processes)

    def services(self) -> list[int]:
        processes = self._job.processes()
        subshells = filter(_is_driver_or_subshell, self._children(processes))
        return [each.pid for shell in subshells for each in descendants(shell.pid, processes)]

    def end(self, pids: list[int]) -> None:
        """Ask the processes to stop, and kill those that are still there after the grace."""
        self._signal(pids, "TERM", "CONT")
        deadline = time.monotonic() + GRACE_SECONDS
        while pids and time.monotonic() < deadline:
            time.sleep(0.05)
            alive = [each for each in self._job.processes() if each.state != "Z"]
            pids = _with_descendants([each.pid for each in alive if each.pid in pids], alive)
        self._signal(pids, "KILL")

    def _children(self, processes: Sequence[ProcessInfo]) -> list[ProcessInfo]:
        return [each for each in processes if each.parent in self.pids]

    def _signal(self, pids: Sequence[int], *names: str) -> None:
        if pids:
            self._job.send_signal(pids, *names)


def _is_driver_or_subshell(process: ProcessInfo) -> bool:
    return process.command.endswith(f"/{DRIVER_FILE}")


def _with_descendants(pids: list[int], processes: Sequence[ProcessInfo]) -> list[int]:
    below = [each.pid for pid in pids for each in descendants(pid, processes)]
    return list(dict.fromkeys([*pids, *below]))
