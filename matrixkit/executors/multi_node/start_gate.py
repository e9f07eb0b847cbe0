"""Starting the scripts of all workers together, or of none.

Each worker's script is put behind `start_gate.sh`, which reports in the output how far it is, and
waits for a signal. So a back end needs only what steps need: to list and signal processes.
"""

from __future__ import annotations

import ipaddress
import shlex
import threading
from collections.abc import Sequence
from functools import cache
from importlib.resources import files

from matrixkit.agent.threads import parallel_map
from matrixkit.executors.marks import Mark, MarkReader, new_token
from matrixkit.executors.multi_node.nodes import WorkerError
from matrixkit.executors.protocol import Process
from matrixkit.model.errors import MachineError
from matrixkit.model.shell import Script
from matrixkit.model.text import duration

# A cluster's DNS may go on denying a new name for half a minute.
_RESOLVE_SECONDS = 120.0
_START_SECONDS = 120.0


class StartGate:
    def __init__(self, workers: int, master_address: str) -> None:
        self._address = master_address
        self._token = new_token()
        self._file_name = f"matrixkit-gate-{self._token[:8]}.sh"
        self._readers = [MarkReader(self._token) for _ in range(workers)]
        # By worker: the gate's process id, as that worker sees it.
        self._pids: dict[int, int] = {}
        # The workers that have reached each mark.
        self._reached: dict[str, set[int]] = {"pid": set(), "resolved": set(), "started": set()}
        self._is_abandoned = False
        self._changed = threading.Condition()

    def guarding(self, script: Script) -> Script:
        """Make the script that waits at this gate, and then becomes the given one."""
        name = "" if _is_ip_address(self._address) else self._address
        lines = [
            f"mk_token={self._token}",
            _gate_functions(),
            shlex.join(["mk_wait", name, script.program[0]]),
            f'exec {shlex.join(script.program)} "${{0%/*}}"/{shlex.quote(script.file_name)} "$@"',
        ]
        # dash would drop the functions that an entry point exports. With --posix, bash reads no
        # BASH_ENV.
        program = ("bash", "--posix") if script.program[0] == "bash" else ("sh",)
        text = "\n".join(lines) + "\n"
        return Script(
            program, text, script.args, script.pipefail, self._file_name, script.all_files
        )

    @property
    def is_holding(self) -> bool:
        """Whether all workers wait here, so that only the gate's own limits apply."""
        are_all_here = len(self._reached["pid"]) == len(self._readers)
        return are_all_here and not (self._reached["started"] or self._is_abandoned)

    def has_started(self, worker: int) -> bool:
        return worker in self._reached["started"]

    def without_marks(self, worker: int, data: bytes) -> bytes:
        """Take note of the gate's marks in a worker's output, and return the rest."""
        if self.has_started(worker):
            return data
        reader = self._readers[worker]
        output = b""
        for piece in reader.split(data):
            if isinstance(piece, Mark):
                self._note(worker, piece)
            else:
                output += piece
        return output + reader.flush() if self.has_started(worker) else output

    def open(self, processes: Sequence[Process]) -> None:
        """Start the scripts once all workers are ready, unless the gate is abandoned first."""
        # An image's entry point may take any time, so only the job's own limits apply to this.
        self._await_all("pid", None)
        if (late := self._await_all("resolved", _RESOLVE_SECONDS)) is not None:
            problem = f"MASTER_ADDR ({self._address}) did not resolve"
            fix = "check the DNS of the workers' network; Podman needs aardvark-dns"
            raise _fault(late, f"{problem} in {duration(_RESOLVE_SECONDS)}", fix)
        if self._is_abandoned:
            return
        workers = range(len(processes))
        pids = parallel_map(workers, lambda worker: self._find(worker, processes[worker]))
        if self._is_abandoned:
            return
        parallel_map(workers, lambda worker: processes[worker].send_signal([pids[worker]], "USR1"))
        if (late := self._await_all("started", _START_SECONDS)) is not None:
            raise _fault(late, "it did not get the signal to start", None)

    def abandon(self) -> None:
        with self._changed:
            self._is_abandoned = True
            self._changed.notify_all()

    def _note(self, worker: int, mark: Mark) -> None:
        key, _, pid = mark.key.partition("-")
        with self._changed:
            if pid:
                self._pids[worker] = int(pid)
            self._reached[key].add(worker)
            self._changed.notify_all()

    def _await_all(self, key: str, seconds: float | None) -> int | None:
        """Wait until all workers reach the mark. Returns one that has not done so in time."""
        everyone, reached = set(range(len(self._readers))), self._reached[key]
        with self._changed:
            if self._changed.wait_for(lambda: self._is_abandoned or reached == everyone, seconds):
                return None
            return min(everyone - reached)

    def _find(self, worker: int, process: Process) -> int:
        """Find the gate's process. Under Apptainer, the node knows it by another id."""
        gates = [each for each in process.processes() if f"/{self._file_name}" in each.command]
        # A child that it has just forked has the same command.
        pids = {each.pid for each in gates}
        return next((each.pid for each in gates if each.parent not in pids), self._pids[worker])


def _fault(worker: int, problem: str, fix: str | None) -> WorkerError:
    return WorkerError(worker, MachineError(problem, fix, cause="network", transient=True))


def _is_ip_address(address: str) -> bool:
    try:
        ipaddress.ip_address(address)
    except ValueError:
        return False
    return True


@cache
def _gate_functions() -> str:
    return files("matrixkit.executors.multi_node").joinpath("start_gate.sh").read_text()
