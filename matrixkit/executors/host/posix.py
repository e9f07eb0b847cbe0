"""Host jobs on Linux and macOS: their processes, shells and conventions."""

from __future__ import annotations

import sys

assert sys.platform != "win32"

import fcntl
import getpass
import json
import logging
import os
import selectors
import signal
import struct
import subprocess
import termios
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from io import FileIO
from pathlib import Path
from typing import Any

from matrixkit.agent.processes import ProcessInfo, all_processes, descendants, memory_kills
from matrixkit.agent.supervise import GRACE_SECONDS
from matrixkit.executors.protocol import Exit, Shell
from matrixkit.executors.running import Reports
from matrixkit.model.errors import MachineError

_log = logging.getLogger(__name__)
_START = (
    "import sys; sys.path.append(sys.argv[1]); "
    "from matrixkit.agent.host_supervisor import main; main()"
)
# In a virtual environment.
SCRIPTS, SITE_PACKAGES = "bin", "lib/python*/site-packages"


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

        The supervisor removes the `leftovers` if we are killed before `close`.
        """
        self._memory_kills = memory_kills()
        self._host_supervisor = subprocess.Popen(
            [sys.executable, "-ISB", "-c", _START, str(Path(__file__).parents[3])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            bufsize=0,
            # Out of reach of the terminal's Ctrl-C, and of a kill aimed at our process group.
            start_new_session=True,
            pass_fds=(*locks, *streams),
        )
        assert self._host_supervisor.stdin
        assert self._host_supervisor.stdout
        assert self._host_supervisor.stderr
        self._input, self._output = self._host_supervisor.stdin, self._host_supervisor.stdout
        self._control = self._host_supervisor.stderr
        self._reports = Reports()
        self._supervised = True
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
        _log.debug("host supervisor %d started in %s", self._host_supervisor.pid, workdir)
        request = json.dumps(job).encode() + b"\n"
        with suppress(BrokenPipeError):
            while request:
                request = request[self._input.write(request) :]

    def read(self) -> bytes:
        # Once the supervisor is gone, a process that escaped it must not keep us waiting.
        while self._ready.get_map():
            ready = self._ready.select(None if self._supervised else 0)
            if not ready:
                break
            for key, _ in ready:
                data = os.read(key.fd, 1 << 20)
                if not data:
                    self._ready.unregister(key.fileobj)
                if key.fileobj is self._control:
                    self._reports.add(data)
                    self._supervised = bool(data)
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
        return descendants(self._host_supervisor.pid, all_processes())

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
        """End the job, and wait until the supervisor has seen its last process end."""
        with suppress(OSError, ValueError):
            self._input.write(b"done\n")
        with suppress(OSError):
            self._input.close()
        self._host_supervisor.wait()
        self._ready.close()
        self._output.close()
        self._control.close()

    def _kill_group(self) -> None:
        if (leader := self._reports.get("started")) and self._reports.get("exit") is None:
            with suppress(OSError):
                os.killpg(int(leader), signal.SIGKILL)


class _HostShell:
    def __init__(
        self, process: HostProcess, keys: FileIO, screen: FileIO, script_command: Sequence[str]
    ) -> None:
        self._process, self._keys, self._screen = process, keys, screen
        self.script_command = script_command

    def read(self) -> bytes:
        try:
            return self._screen.read(1 << 16)
        except (OSError, ValueError):
            # A terminal ends with an error.
            return b""

    def write(self, data: bytes) -> None:
        with suppress(OSError, ValueError):
            while data:
                data = data[self._keys.write(data) :]

    def end_input(self) -> None:
        self._keys.close()

    def resize(self, size: os.terminal_size) -> None:
        _resize(self._screen.fileno(), size)

    def status(self) -> int:
        self._process.read()
        end = self._process.wait()
        if end.code is None:
            raise MachineError(f"cannot open a shell: {end.problem}", cause="script")
        return end.code


@contextmanager
def open_shell(
    start: Callable[[Sequence[int]], HostProcess],
    terminal: os.terminal_size | None,
    script_command: Sequence[str],
) -> Iterator[Shell]:
    if terminal:
        screen, device = os.openpty()
        _resize(screen, terminal)
        keys, theirs = os.dup(screen), [device]
    else:
        (their_input, keys), (screen, their_output) = os.pipe(), os.pipe()
        theirs = [their_input, their_output]
    with ExitStack() as stack:
        ours = (stack.enter_context(FileIO(keys, "w")), stack.enter_context(FileIO(screen)))
        try:
            process = start(theirs)
        finally:
            for descriptor in theirs:
                os.close(descriptor)
        stack.callback(process.close)
        yield _HostShell(process, *ours, script_command)


def _resize(terminal: int, size: os.terminal_size) -> None:
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", size.lines, size.columns, 0, 0))


def user_environment(home: Path, scratch: Path) -> dict[str, str]:
    user = str(os.getuid())
    with suppress(KeyError, OSError):
        user = getpass.getuser()
    return {"HOME": str(home), "TMPDIR": str(scratch), "USER": user, "LOGNAME": user}


def detached(locks: Sequence[int]) -> dict[str, Any]:
    """Return Popen's options for a process that Ctrl-C misses, and that keeps the locks."""
    return {"start_new_session": True, "pass_fds": locks}


link_folder = Path.symlink_to
remove_file = os.unlink
