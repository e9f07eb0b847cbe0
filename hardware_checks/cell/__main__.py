"""Compute on every visible device, say what was seen, and hold the devices until told to end.

Usage: python -m cell gpu|tpu FOLDER [SHARE]

It writes FOLDER/seen.json and locks FOLDER/alive. It ends when FOLDER/finish appears, or kills
itself when FOLDER/die does. SHARE is how much of each GPU's memory to take.
"""

from __future__ import annotations

import fcntl
import json
import os
import signal
import sys
import time
from pathlib import Path

from . import problem
from .cuda import Gpus
from .tpu import Tpus

# So that it cannot hold a device for long if the checks themselves are killed.
_MOST_SECONDS = 240


def main(kind: str, folder: Path, share: float) -> None:
    with (folder / "alive").open("rb") as alive:
        # A lock shows that it lives even in a container, whose process ids mean nothing outside.
        fcntl.flock(alive, fcntl.LOCK_EX)
        devices = Gpus() if kind == "gpu" else Tpus()
        results = devices.compute(problem.inputs(folder.name))
        if share and isinstance(devices, Gpus):
            devices.take_memory(share)
        seen = {
            "count": devices.count(),
            "identities": devices.identities(),
            "checksums": [problem.checksum(result) for result in results],
        }
        (folder / "draft").write_text(json.dumps(seen))
        (folder / "draft").replace(folder / "seen.json")
        wait_for_command(folder)


def wait_for_command(folder: Path) -> None:
    deadline = time.monotonic() + _MOST_SECONDS
    while not (folder / "finish").exists():
        if (folder / "die").exists():
            os.kill(os.getpid(), signal.SIGKILL)
        if time.monotonic() > deadline or not folder.exists():
            sys.exit("nobody told it to finish")
        time.sleep(0.05)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), float(sys.argv[3]) if sys.argv[3:] else 0.0)
