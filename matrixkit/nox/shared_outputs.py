"""Handing generators' outputs to the children of `nox -j`, which each load the noxfile again."""

from __future__ import annotations

import atexit
import os
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import msgspec

from matrixkit.agent.watchdog import Watchdog
from matrixkit.config.generator import OUTPUTS, Output

_VARIABLE = "_MATRIXKIT_GENERATED"


def share_with_workers() -> None:
    if not OUTPUTS:
        return
    # A variable is too small for the outputs themselves.
    descriptor, path = tempfile.mkstemp(prefix="matrixkit-")
    atexit.register(Path(path).unlink, missing_ok=True)
    if sys.platform != "win32":
        watchdog = Watchdog(["true"], remove_after=[path])
        atexit.register(watchdog.close, wait=1)
    with os.fdopen(descriptor, "wb") as file:
        file.write(msgspec.msgpack.encode(OUTPUTS))
    os.environ[_VARIABLE] = path


def take_from_parent() -> None:
    # Without the file, the commands are run again.
    with suppress(KeyError, OSError):
        data = Path(os.environ[_VARIABLE]).read_bytes()
        OUTPUTS.update(msgspec.msgpack.decode(data, type=dict[tuple[bytes, str], Output]))
