"""A log on disk that never holds a secret."""

from __future__ import annotations

import threading
from pathlib import Path
from types import TracebackType

from matrixkit.agent.masking import Masker, Secrets


class Log:
    def __init__(self, path: Path, secrets: Secrets) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.path = path
        self.size = 0
        # The first failed write. Output is lost from there on, so the job cannot pass.
        self.error: OSError | None = None
        self._file = path.open("wb", buffering=0)
        self._secrets = secrets
        self._masker = Masker(secrets)
        self._lock = threading.Lock()
        self._mid_line = False

    def __enter__(self) -> Log:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self.flush()
        with self._lock:
            self._file.close()

    def write(self, data: bytes) -> None:
        with self._lock:
            self._store(self._masker.feed(data))

    def flush(self) -> None:
        """Call when a job's output has ended."""
        with self._lock:
            self._store(self._masker.flush())

    def note(self, text: str) -> None:
        """Add lines of matrixkit's own."""
        # Past the masker, which may hold the first half of a secret.
        masked = self._secrets.mask_text(text.encode(errors="replace").decode())
        with self._lock:
            start = "\n" if self._mid_line else ""
            self._store(f"{start}{masked}\n".encode(errors="replace"))

    def _store(self, data: bytes) -> None:
        if not data or self.error or self._file.closed:
            return
        self._mid_line = not data.endswith(b"\n")
        try:
            while data:
                written = self._file.write(data)
                self.size += written
                data = data[written:]
        except OSError as error:
            self.error = error


def tail(path: Path, size: int, start: int = 0) -> str:
    """At most the last `size` bytes of a log, and none before `start`."""
    try:
        with path.open("rb") as file:
            file.seek(max(start, file.seek(0, 2) - size))
            return file.read(size).decode(errors="replace")
    except OSError:
        return ""
