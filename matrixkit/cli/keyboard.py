"""Joining this process's input and output to a shell in a cell."""

from __future__ import annotations

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from queue import Empty, Queue
from select import select

from matrixkit.agent.masking import Masker
from matrixkit.executors.protocol import Shell
from matrixkit.run.workers import TICK, in_worker

_INPUT, _OUTPUT = 0, 1


def terminal_size() -> os.terminal_size | None:
    """None unless someone is typing."""
    if not os.isatty(_INPUT):
        return None
    with suppress(OSError):
        if all(size := os.get_terminal_size(_INPUT)):
            return size
    return os.terminal_size((80, 24))


def stream(shell: Shell, masker: Masker, cancel: threading.Event) -> int | None:
    """The shell's status, or None if cancelled first."""
    size = terminal_size()
    output: Queue[bytes] = Queue(16)
    over = threading.Event()
    with _raw_terminal() if size else nullcontext():
        in_worker(partial(_forward_input, shell, over, is_typed=size is not None))
        in_worker(partial(_fetch_output, shell, output, over))
        showing = in_worker(partial(_show, output, masker, is_typed=size is not None))
        try:
            while not showing.done():
                if cancel.wait(TICK):
                    return None
                if size and (now := terminal_size()) and now != size:
                    shell.resize(size := now)
        finally:
            over.set()
    return shell.status()


@contextmanager
def _raw_terminal() -> Iterator[None]:
    """Every key, Ctrl-C too, goes to the shell's own terminal."""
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


def _forward_input(shell: Shell, over: threading.Event, *, is_typed: bool) -> None:
    with suppress(OSError):
        while not over.is_set():
            if select([_INPUT], [], [], TICK)[0] and not over.is_set():
                if not (data := os.read(_INPUT, 1 << 16)):
                    break
                shell.write(data)
    if over.is_set():
        return
    if is_typed:
        # The terminal has gone, though no signal may say so.
        os.kill(os.getpid(), signal.SIGTERM)
    else:
        shell.end_input()


def _fetch_output(shell: Shell, output: Queue[bytes], over: threading.Event) -> None:
    while data := shell.read():
        if not over.is_set():
            output.put(data)
    output.put(b"")


def _show(output: Queue[bytes], masker: Masker, *, is_typed: bool) -> None:
    while True:
        try:
            # A key that might begin a secret is still echoed.
            data = output.get(timeout=0.1 if is_typed else None)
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
