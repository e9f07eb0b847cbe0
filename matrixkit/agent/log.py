"""A log on disk that never holds a secret, and the output as it was printed, for judging."""

from __future__ import annotations

import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

from matrixkit.agent.masking import Masker, Secrets

_BLOCK = 256 << 10


class Position(NamedTuple):
    """A place in a log: in its file, and in `Log.printed`."""

    stored: int
    printed: int


START = Position(0, 0)


def worker_log(path: Path, worker: int) -> Path:
    """Name the log that has one worker's share of the log at `path`."""
    return path.with_suffix(f".worker-{worker}.log")


class Log:
    def __init__(self, path: Path, secrets: Secrets) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.path = path
        self.size = 0
        # The first failed write. Output is lost from there on, so the job cannot pass.
        self.error: OSError | None = None
        self._file = path.open("wb", buffering=0)
        self.secrets = secrets
        self._masker = Masker(secrets)
        self._lock = threading.Lock()
        self._mid_line = False
        # From the first secret on, the output as it was printed. This file has no name, so it
        # cannot outlast this process. Until that point, the log itself is as it was printed.
        self._unmasked: IO[bytes] | None = None
        self._unmasked_from = 0
        self._unmasked_size = 0
        self._worker_logs: dict[int, Log] = {}
        # The worker whose heading the last lines stand under.
        self._heading: int | None = None
        # Of a worker's log: the whole job's log, and the worker's number.
        self._part_of: tuple[Log, int] | None = None

    def __enter__(self) -> Log:
        return self

    def __exit__(self, *_: object) -> None:
        for log in self._worker_logs.values():
            log.__exit__()
        self.flush()
        with self._lock:
            self._file.close()
            if self._unmasked:
                self._unmasked.close()

    def of_worker(self, worker: int) -> Log:
        """Open the log of one of several workers. This one gets a masked copy, under headings.

        Each is masked by itself, since another worker's output may come in the middle of a secret.
        """
        if worker not in self._worker_logs:
            log = self._worker_logs[worker] = Log(worker_log(self.path, worker), self.secrets)
            log._part_of = (self, worker)
        return self._worker_logs[worker]

    def write(self, data: bytes) -> None:
        with self._lock:
            held = self._masker.held
            self._store_output(self._masker.feed(data), held, data)

    def flush(self) -> None:
        """Call when a job's output has ended."""
        with self._lock:
            held = self._masker.held
            self._store_output(self._masker.flush(), held, b"")

    @property
    def printed_size(self) -> int:
        return self._unmasked_from + self._unmasked_size if self._unmasked else self.size

    @property
    def position(self) -> Position:
        return Position(self.size, self.printed_size)

    def printed(self, start: int, end: int | None = None) -> Iterator[bytes]:
        """Read the output with its secrets, from an earlier `printed_size` on. Never show it."""
        end = self.printed_size if end is None else end
        in_log = min(self._unmasked_from, end) if self._unmasked else end
        with self.path.open("rb") as file:
            file.seek(start)
            for at in range(start, in_log, _BLOCK):
                yield file.read(min(_BLOCK, in_log - at))
        for at in range(max(start, in_log), end, _BLOCK):
            assert self._unmasked
            with self._lock:
                self._unmasked.seek(at - self._unmasked_from)
                block = self._unmasked.read(min(_BLOCK, end - at))
            yield block

    def note(self, text: str) -> None:
        """Add lines of matrixkit's own."""
        # Past the masker, which may hold the first half of a secret.
        masked = self.secrets.mask_text(text.encode(errors="replace").decode())
        whole = self._part_of[0] if self._part_of else self
        with self._lock:
            # So that a reader who starts at this line knows whose output follows.
            whole._heading = None
            self._store_line(masked)

    def _store_line(self, text: str) -> None:
        start = "\n" if self._mid_line else ""
        self._store(f"{start}{text}\n".encode(errors="replace"))

    def _copy_from(self, worker: int, masked: bytes, error: OSError | None) -> None:
        with self._lock:
            self.error = self.error or error
            if masked and worker != self._heading:
                # Prefixes would get in the way of whoever searches the log.
                self._store_line(f"--- worker {worker} ---")
                self._heading = worker
            self._store(masked)

    def _store_output(self, masked: bytes, held: bytes, data: bytes) -> None:
        """Store what the masker made of `data`. Before that, the masker held `held`."""
        if self._masker.has_masked and not self.error and not self._file.closed:
            try:
                self._store_unmasked(data if self._unmasked else held + data)
            except OSError as error:
                self.error = error
        self._store(masked)

    def _store_unmasked(self, data: bytes) -> None:
        if self._unmasked is None:
            # First, since `printed` may be reading on another thread.
            self._unmasked_from = self.size
            # Beside the log, as the system's temporary folder may be in memory.
            self._unmasked = tempfile.TemporaryFile(buffering=0, dir=self.path.parent)  # noqa: SIM115
        self._unmasked.seek(self._unmasked_size)
        while data:
            written = self._unmasked.write(data)
            self._unmasked_size += written
            data = data[written:]

    def _store(self, data: bytes) -> None:
        self._append(data)
        if self._part_of:
            whole, worker = self._part_of
            whole._copy_from(worker, data, self.error)

    def _append(self, data: bytes) -> None:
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


def tail(path: Path, size: int, start: int = 0, end: int | None = None) -> str:
    """Read at most the last `size` bytes of a log, or of its part from `start` to `end`."""
    try:
        with path.open("rb") as file:
            end = file.seek(0, 2) if end is None else end
            start = file.seek(max(start, end - size))
            return file.read(max(0, end - start)).decode(errors="replace")
    except OSError:
        return ""
