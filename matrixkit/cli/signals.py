"""The signals that stop matrixkit."""

from __future__ import annotations

import select
import signal
import sys
from collections.abc import Callable
from types import FrameType


def catch_stop_signals(handler: Callable[[int, FrameType | None], object]) -> None:
    numbers = [signal.SIGINT, signal.SIGTERM]
    if sys.platform == "win32":
        numbers.append(signal.SIGBREAK)
    # Whoever uses nohup wants the run to outlive the terminal.
    elif signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    for number in numbers:
        signal.signal(number, handler)


def interrupt_on_stop_signals() -> None:
    """Treat each like Ctrl-C, until a run installs its own handler."""
    catch_stop_signals(signal.default_int_handler)


def output_is_blocked() -> bool:
    """Whether a write would block. Windows cannot tell, and there it is taken to."""
    return sys.platform == "win32" or len(select.select([], [1, 2], [], 0)[1]) < 2
