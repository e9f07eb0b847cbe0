"""A process that cleans up after this one, however this one ends."""

from __future__ import annotations

import shlex
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

# A shell, because it may wait for hours and should cost no memory. Its arguments are the command.
_SCRIPT = """
run() {{
    for pause in {retry_pauses} 0; do
        rm -rf -- {remove_before}
        "$@" && return
        sleep "$pause"
    done
}}

repeat_after={repeat_after}
while read -r message; do
    [ "$message" = dismiss ] && break
    [ "$message" = cancel-repeat ] && repeat_after=0
done

if [ "$message" != dismiss ]; then
    run "$@"
    if [ "$repeat_after" != 0 ]; then
        sleep "$repeat_after"
        run "$@"
    fi
    sleep {linger}
fi
rm -rf -- {remove_before} {remove_after}
"""


class Watchdog:
    """Runs a command when its pipe closes, as it does on `kill -9`, unless it was dismissed.

    A child process that inherits the descriptor `pipe` delays the command until it has ended.
    """

    def __init__(
        self,
        command: Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        retry_pauses: Sequence[int] = (),
        repeat_after: int = 0,
        linger: int = 0,
        remove_before: Sequence[str | Path] = (),
        remove_after: Sequence[str | Path] = (),
    ) -> None:
        """Start the watchdog. All times are in seconds.

        A command that fails is tried again after each of `retry_pauses`. With `repeat_after` it
        runs a second time, for what a request in flight may yet create. `remove_before` goes before
        each try, and `remove_after` goes `linger` after the last. Both go at once on dismissal.
        """
        script = _SCRIPT.format(
            retry_pauses=_words(retry_pauses),
            repeat_after=repeat_after,
            linger=linger,
            remove_before=_words(remove_before),
            remove_after=_words(remove_after),
        )
        self._process = subprocess.Popen(
            ["sh", "-c", script, "matrixkit-watchdog", *command],
            env=env,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            # So that a signal to our process group does not end it too.
            start_new_session=True,
        )
        assert self._process.stdin
        self._input = self._process.stdin
        self.pipe = self._input.fileno()

    def cancel_repeat(self) -> None:
        """Say that no request is in flight any more, so that running the command once is enough."""
        self._send(b"cancel-repeat\n")

    def dismiss(self) -> None:
        """Say that the command is not needed."""
        self._send(b"dismiss\n")

    def close(self, wait: float | None = None) -> None:
        """Close the pipe, and wait at most `wait` seconds for the watchdog to finish."""
        self._input.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(wait)

    def _send(self, message: bytes) -> None:
        if self._input.closed:
            return
        # Someone may have killed the watchdog.
        with suppress(OSError):
            self._input.write(message)


def _words(values: Sequence[object]) -> str:
    return shlex.join(map(str, values))
