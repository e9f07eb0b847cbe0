"""A job on a Linux or macOS host, seen through its guardian."""

from __future__ import annotations

import sys

assert sys.platform != "win32"

import json
import os
import selectors
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from matrixkit.agent.processes import ProcessInfo, all_processes, descendants, memory_kills
from matrixkit.agent.supervise import GRACE_SECONDS
from matrixkit.executors.protocol import Exit
from matrixkit.executors.reports import Reports
from matrixkit.model.errors import MachineError

_START = (
    "import sys; sys.path.append(sys.argv[1]); from matrixkit.agent.guardian import main; main()"
)


class HostProcess:
    def __init__(
        self,
        command: Sequence[str],
        workdir: Path,
        env: Mapping[str, str],
        scratch: Path,
        locks: Sequence[int],
        streams: Sequence[int] = (),
        *,
        leftovers: Sequence[Path] = (),
    ) -> None:
        """With `streams`, its input is the first of those descriptors and its output the last.

        The guardian removes the `leftovers` if we are killed before `close`.
        """
        self._memory_kills = memory_kills()
        self._guardian = subprocess.Popen(
            [sys.executable, "-ISB", "-c", _START, str(Path(__file__).parents[3])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            bufsize=0,
            # Out of reach of the terminal's Ctrl-C, and of a kill aimed at our process group.
            start_new_session=True,
            pass_fds=(*locks, *streams),
        )
        assert self._guardian.stdin
        assert self._guardian.stdout
        assert self._guardian.stderr
        self._input, self._output = self._guardian.stdin, self._guardian.stdout
        self._control = self._guardian.stderr
        self._reports = Reports()
        self._guarded = True
        self._ready = selectors.DefaultSelector()
        for stream in (self._output, self._control):
            self._ready.register(stream, selectors.EVENT_READ)
        job = {
            "command": list(command),
            "workdir": str(workdir),
            "env": dict(env),
            "scratch": str(scratch),
            "leftovers": [str(path) for path in leftovers],
            "streams": list(streams),
            "grace": GRACE_SECONDS,
        }
        request = json.dumps(job).encode() + b"\n"
        with suppress(BrokenPipeError):
            while request:
                request = request[self._input.write(request) :]

    def read(self) -> bytes:
        # Once the guardian is gone, a process that escaped it must not keep us waiting.
        while self._ready.get_map() and (ready := self._ready.select(None if self._guarded else 0)):
            for key, _ in ready:
                data = os.read(key.fd, 1 << 20)
                if not data:
                    self._ready.unregister(key.fileobj)
                if key.fileobj is self._control:
                    self._reports.add(data)
                    self._guarded = bool(data)
                    if not data and self._reports.get("exit") is None:
                        self._kill_group()
                elif data:
                    return data
        return b""

    def stop(self) -> None:
        with suppress(OSError, ValueError):
            self._input.write(b"stop\n")

    def kill(self) -> None:
        self.stop()
        self._kill_group()

    def processes(self) -> list[ProcessInfo]:
        return descendants(self._guardian.pid, all_processes())

    def send_signal(self, pids: Sequence[int], *names: str) -> None:
        ours = {process.pid for process in self.processes()}
        for name in names:
            for pid in ours.intersection(pids):
                with suppress(OSError):
                    os.kill(pid, signal.Signals[f"SIG{name}"])

    def wait(self) -> Exit:
        if problem := self._reports.get("problem"):
            return Exit(None, problem=problem)
        if (status := self._reports.get("exit")) is not None:
            killed = int(status) == 128 + signal.SIGKILL
            return Exit(
                int(status),
                out_of_memory=killed and memory_kills() > self._memory_kills,
                seconds=float(self._reports.get("seconds") or 0),
                longest_silence=float(self._reports.get("silence") or 0),
            )
        if self._reports.get("started") is None:
            raise MachineError(f"cannot start a process: {self._reports}", cause="host")
        raise MachineError(
            "the process that supervised the cell was killed",
            "see that nothing here, the cell included, kills processes by name",
            cause="host",
        )

    def close(self) -> None:
        """Returns once the guardian has seen the last of the job's processes end."""
        with suppress(OSError, ValueError):
            self._input.write(b"done\n")
        with suppress(OSError):
            self._input.close()
        self._guardian.wait()
        self._ready.close()
        self._output.close()
        self._control.close()

    def _kill_group(self) -> None:
        if (leader := self._reports.get("started")) and self._reports.get("exit") is None:
            with suppress(OSError):
                os.killpg(int(leader), signal.SIGKILL)
