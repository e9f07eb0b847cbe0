"""`--shell` and `--shell-on-failure`."""

from __future__ import annotations

import os
import shlex
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from queue import Empty, Queue
from select import select

from matrixkit.agent.masking import Masker, Secrets
from matrixkit.cli.runs import scratch_store
from matrixkit.executors.protocol import Sandbox, Shell, ShellRequest
from matrixkit.model import powershell
from matrixkit.model.errors import MatrixkitError, UsageError
from matrixkit.model.result import Outcome
from matrixkit.model.shell import Script
from matrixkit.model.text import counted, one_line
from matrixkit.plan.project import ProjectContext
from matrixkit.plan.selection import Selection
from matrixkit.run.options import RunOptions, ShellMode
from matrixkit.run.workers import TICK, in_worker

_INPUT, _OUTPUT = 0, 1
# How long a terminal waits for the rest of what might be a secret. A typed key must show soon, but
# other output may have been split on its way from another machine.
_ECHO_SECONDS, _OUTPUT_SECONDS = 0.1, 2.0


class ConsoleShell:
    """A shell in a cell, joined to this process's input and output."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self.began = False
        # The shell's, once it has ended by itself.
        self.status: int | None = None

    def attach(
        self, project: ProjectContext, selection: Selection, options: RunOptions
    ) -> RunOptions:
        """Return the options with which a run opens this shell."""
        check_shell_options(selection, options)
        if options.shell is ShellMode.ON_FAILURE:
            return replace(options, debug_shell=self.open)
        # The record is kept only for the logs of a set-up that fails.
        return replace(options, debug_shell=self.open, store=scratch_store(project.state / "shell"))

    def open(
        self,
        sandbox: Sandbox,
        script: Script,
        after: Outcome | None,
        hidden: Secrets,
        cancel: threading.Event,
    ) -> None:
        size = _terminal_size()
        env = {"TERM": os.environ.get("TERM", "xterm")} if size else {}
        if after:
            self._say(f"{after.status.value} ({after.cause}): {one_line(after.reason or '')}")
        self.began = True
        try:
            with sandbox.shell(ShellRequest(script, size, env)) as shell:
                state = "as the failure left it" if after else "as it is before its script"
                self._say(f"this shell is in the cell, {state}; to leave, type exit")
                for note in sandbox.shell_notes():
                    self._say(note)
                command = _as_command_line(shell.script_command)
                self._say(hidden.mask_text(f"run its script with: {command}"))
                self.status = _stream(shell, Masker(hidden), cancel)
        except (MatrixkitError, OSError) as error:
            # A shell that fails must not change the verdict.
            self._say(hidden.mask_text(f"the shell failed: {error}"))


def _as_command_line(words: Sequence[str]) -> str:
    if words[0] == "pwsh":
        return " ".join([*words[:-1], powershell.literal(words[-1])])
    return shlex.join(words)


def check_shell_options(selection: Selection, options: RunOptions) -> None:
    assert options.shell
    flag = options.shell.value
    if sys.platform == "win32":
        raise UsageError(f"{flag} does not work on Windows", "leave it out")
    if len(cells := selection.asked_for) != 1:
        raise UsageError(
            f"{flag} needs exactly one cell, but the selection has {counted(len(cells), 'cell')}",
            f"name one by its id, such as {cells[0].id}" if cells else "name one by its id",
        )
    if options.output and options.shell is ShellMode.INSTEAD:
        raise UsageError("--shell leaves no record for --output", "leave one of them out")


def _terminal_size() -> os.terminal_size | None:
    """Return the size of the terminal, or None if the input is not one."""
    if not os.isatty(_INPUT):
        return None
    with suppress(OSError):
        if all(size := os.get_terminal_size(_INPUT)):
            return size
    return os.terminal_size((80, 24))


def _stream(shell: Shell, masker: Masker, cancel: threading.Event) -> int | None:
    """Copy input to the shell and its output back. Returns its status, or None if cancelled."""
    size = _terminal_size()
    output: Queue[bytes] = Queue(16)
    ended = threading.Event()
    last_key = bytearray()
    with _raw_terminal() if size else nullcontext():
        in_worker(partial(_forward_input, shell, ended, last_key, is_terminal=size is not None))
        in_worker(partial(_fetch_output, shell, output, ended))
        showing = in_worker(partial(_show, output, masker, last_key, is_terminal=size is not None))
        try:
            while not showing.done():
                if cancel.wait(TICK):
                    return None
                new_size = _terminal_size()
                if size and new_size and new_size != size:
                    size = new_size
                    shell.resize(size)
        finally:
            ended.set()
    return shell.status()


@contextmanager
def _raw_terminal() -> Iterator[None]:
    """Send every key, Ctrl-C too, to the shell's own terminal."""
    if sys.platform == "win32":
        # Shells are refused there.
        yield
    else:
        import termios
        import tty

        before = termios.tcgetattr(_INPUT)
        tty.setraw(_INPUT, termios.TCSANOW)
        try:
            yield
        finally:
            with suppress(termios.error):
                termios.tcsetattr(_INPUT, termios.TCSANOW, before)


def _forward_input(
    shell: Shell, ended: threading.Event, last_key: bytearray, *, is_terminal: bool
) -> None:
    with suppress(OSError):
        while not ended.is_set():
            if select([_INPUT], [], [], TICK)[0] and not ended.is_set():
                if not (data := os.read(_INPUT, 1 << 16)):
                    break
                last_key[:] = data[-1:]
                shell.write(data)
    if ended.is_set():
        return
    if is_terminal:
        # The terminal has gone, though no signal may say so.
        os.kill(os.getpid(), signal.SIGTERM)
    else:
        shell.end_input()


def _fetch_output(shell: Shell, output: Queue[bytes], ended: threading.Event) -> None:
    while data := shell.read():
        if not ended.is_set():
            output.put(data)
    output.put(b"")


def _show(output: Queue[bytes], masker: Masker, last_key: bytearray, *, is_terminal: bool) -> None:
    data = b""
    while True:
        patience = _ECHO_SECONDS if data[-1:] == last_key else _OUTPUT_SECONDS
        try:
            data = output.get(timeout=patience if is_terminal else None)
        except Empty:
            _write(masker.flush())
            continue
        _write(masker.feed(data) if data else masker.flush())
        if not data:
            return


def _write(data: bytes) -> None:
    with suppress(OSError):
        while data:
            data = data[os.write(_OUTPUT, data) :]
