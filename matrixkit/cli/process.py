"""This process as the user meets it: its name, its error messages and the signals that stop it."""

from __future__ import annotations

import os
import select
import shutil
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from types import FrameType

from matrixkit.model.errors import MatrixkitError
from matrixkit.model.text import plain


def print_error(error: MatrixkitError) -> int:
    """Print the error and its fix. Returns its exit status."""
    fix = f"\n  fix: {error.fix}" if error.fix else ""
    with suppress(OSError):
        print(plain(f"matrixkit: error: {error.problem}{fix}"), file=sys.stderr)
    return int(error.exit_code)


def print_warning(text: str) -> None:
    print(plain(f"matrixkit: warning: {text}"), file=sys.stderr)


def program(name: str) -> tuple[str, ...]:
    """Return the words that start this same program from the user's shell."""
    started_as = sys.argv[0]
    on_path = shutil.which(name)
    beside_python = os.path.join(os.path.dirname(sys.executable), name)
    for path in (started_as, beside_python):
        with suppress(OSError):
            if on_path and os.path.samefile(on_path, path):
                return (name,)
    if os.path.basename(started_as) == name and os.path.isabs(started_as):
        return (started_as,)
    return (beside_python,) if os.path.exists(beside_python) else (sys.executable, "-m", name)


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
