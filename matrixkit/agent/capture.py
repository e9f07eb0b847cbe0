"""Running a command for its output, within limits, and leaving none of its processes."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

from matrixkit.agent.processes import all_processes, descendants
from matrixkit.agent.watchdog import Watchdog

_CHUNK = 1 << 16
_KEPT_OF_ERRORS = 1 << 20
# After the command has ended, for output that is still in a filter or a background process.
_DRAIN_SECONDS = 3.0
_PR_SET_CHILD_SUBREAPER = 36


@dataclass(frozen=True)
class Captured:
    # None if it ran out of time.
    status: int | None
    # Over `most_bytes` long if it was stopped for that.
    output: bytes
    # The end of its standard error.
    errors: bytes
    # Whether a process still held the output open, well after the command had ended.
    is_cut_off: bool


def capture(
    command: Sequence[str],
    *,
    folder: Path,
    env: Mapping[str, str],
    seconds: float | None,
    most_bytes: int,
) -> Captured:
    output, errors = bytearray(), bytearray()
    with ExitStack() as cleanup:
        process = subprocess.Popen(
            command,
            cwd=folder,
            env=env,
            bufsize=0,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            # Without our terminal, a prompt for a password fails and does not wait.
            start_new_session=True,
            preexec_fn=_orphan_adopter(),
        )
        cleanup.callback(process.wait)
        cleanup.callback(_kill_tree, process)
        if sys.platform != "win32":
            watchdog = Watchdog(["kill", "-s", "KILL", "--", f"-{process.pid}"])
            cleanup.callback(watchdog.close)
            cleanup.callback(watchdog.dismiss)

        def add_output(chunk: bytes) -> bool:
            output.extend(chunk)
            if len(output) > most_bytes:
                _kill_tree(process)
            return len(output) <= most_bytes

        def add_errors(chunk: bytes) -> bool:
            errors.extend(chunk)
            del errors[:-_KEPT_OF_ERRORS]
            return True

        output_reader = _start_reader(process.stdout, add_output)
        error_reader = _start_reader(process.stderr, add_errors)
        status = None
        with suppress(subprocess.TimeoutExpired):
            status = process.wait(seconds)
        if status == 0:
            output_reader.join(_DRAIN_SECONDS)
        is_cut_off = output_reader.is_alive()
    # A daemon that has left the session may hold a pipe for good.
    for reader in (output_reader, error_reader):
        reader.join(0.5)
    return Captured(status, bytes(output), bytes(errors), is_cut_off)


def _start_reader(stream: IO[bytes] | None, add: Callable[[bytes], bool]) -> threading.Thread:
    """Hand each chunk to `add`, for as long as that returns True."""

    def read() -> None:
        assert stream
        with stream:
            for chunk in iter(partial(stream.read, _CHUNK), b""):
                if not add(chunk):
                    return

    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    return reader


def _orphan_adopter() -> Callable[[], object] | None:
    """Make the call by which the command keeps its daemons below itself. Only Linux has one."""
    if sys.platform != "linux":
        return None
    import ctypes

    return partial(ctypes.CDLL(None).prctl, _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _kill_tree(process: subprocess.Popen[bytes]) -> None:
    is_running = process.returncode is None
    if sys.platform == "win32":
        if is_running:
            command = ["taskkill", "/F", "/T", "/PID", str(process.pid)]
            subprocess.run(command, capture_output=True, check=False)
        return
    # Listed first, as those in another group are lost from sight once their parent has died.
    below = descendants(process.pid, all_processes(with_commands=False)) if is_running else []
    with suppress(OSError):
        os.killpg(process.pid, signal.SIGKILL)
    for each in below:
        with suppress(OSError):
            os.kill(each.pid, signal.SIGKILL)
