"""Deleting a VM however long that takes, and whatever becomes of the run that made it."""

from __future__ import annotations

import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from matrixkit.backends.tpu_vm.cloud import ApiError, Zone, state_of

# The API refuses to delete what it is still provisioning, which can take this long.
_PATIENCE = 1800.0
_NOT_ALLOWED = (401, 403)
# A request whose answer never came may still arrive.
_IN_FLIGHT_SECONDS = 60
# Its last line of input is how far the run got. The pause leaves `ssh` the key for its goodbye.
_SCRIPT = f"""
case $(tail -n 1) in
  asking) "$@"; sleep {_IN_FLIGHT_SECONDS}; "$@" ;;
  made) "$@"; sleep 2 ;;
esac
rm -rf "$0"
"""


def pauses(longest: float = 10.0) -> Iterator[float]:
    pause = 0.2
    while True:
        yield pause
        pause = min(longest, pause * 1.5)


def delete_for_good(zone: Zone, name: str, told: Callable[[ApiError | None], None]) -> bool:
    """Whether it is gone. Each answer is `told`: why not yet, or None if deletion is under way."""
    deadline, pause = time.monotonic() + _PATIENCE, pauses()
    accepted = False
    while time.monotonic() < deadline:
        try:
            if accepted and (resource := zone.resource(name)) is None:
                return True
            # A deletion that was accepted can still fail.
            if not accepted or state_of(resource) not in ("DELETING", "SUSPENDING"):
                zone.delete(name)
                told(None)
            if not accepted:
                accepted = True
                continue
        except ApiError as error:
            if not accepted:
                told(error)
            if error.status in _NOT_ALLOWED:
                break
        time.sleep(next(pause))
    return False


class Undertaker:
    """A process that outlives matrixkit, to delete the VM if we have not, and then its key."""

    def __init__(self, zone: Zone, name: str, folder: Path) -> None:
        # With our own path: -m would put the project's modules before the standard library.
        program = f"import sys; sys.path[:] = {sys.path!a}; from {__name__} import main; main()"
        command = [sys.executable, "-c", program, zone.project, zone.name, name]
        self._process = subprocess.Popen(
            ["sh", "-c", _SCRIPT, folder, *command],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._tell(b"asking\n")

    def request_was_answered(self) -> None:
        self._tell(b"made\n")

    def dismiss(self) -> None:
        self._tell(b"gone\n")
        self._process.communicate()

    def _tell(self, line: bytes) -> None:
        assert self._process.stdin
        with suppress(OSError):
            self._process.stdin.write(line)


def main() -> None:
    delete_for_good(Zone(*sys.argv[1:3]), sys.argv[3], lambda _: None)
