"""A run's side of `matrixkit cancel`.

The request is a file in the record, and the run then sends itself the signal. So nobody signals a
pid that may be another process's by now, and it works from a container or another machine too.
"""

from __future__ import annotations

import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from matrixkit.model.text import one_line
from matrixkit.record.progress import CANCEL_FILE

_POLL_SECONDS = 0.2


def obey_cancel_request(folder: Path, note: Callable[[str], None], ended: threading.Event) -> None:
    def watch() -> None:
        while not ended.wait(_POLL_SECONDS):
            if not os.path.exists(folder / CANCEL_FILE):
                continue
            user = "another user"
            with suppress(OSError):
                user = (folder / CANCEL_FILE).read_text("utf-8", errors="replace")
                # After sudo, it would be root's.
                (folder / CANCEL_FILE).unlink()
            note(f"stopped with 'matrixkit cancel' by {one_line(user, 60)}")
            _press_ctrl_c()
            return

    threading.Thread(target=watch, daemon=True).start()


def _press_ctrl_c() -> None:
    if sys.platform == "win32":
        signal.raise_signal(signal.SIGINT)
    else:
        # To that thread, as Nox may be waiting there for a command of the user's own session.
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
