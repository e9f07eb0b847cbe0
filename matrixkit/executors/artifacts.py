"""Bringing a job's artifacts into the record."""

from __future__ import annotations

import io
import threading
import time
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Any

from matrixkit.agent.masking import Masker, Secrets
from matrixkit.model.errors import StoppedError

# Once the run is stopped, this is enough for small files, and leaves time to clean up.
_LAST_SECONDS = 1.0


class ArtifactWriter:
    """Writes plain files only: a link could reach outside the record, or break when it moves."""

    def __init__(
        self, folder: Path, secrets: Secrets, cancel: threading.Event | None = None
    ) -> None:
        self._folder = folder
        self._secrets = secrets
        self._cancel = cancel
        self._deadline: float | None = None
        self.warnings: list[str] = []

    def add(self, name: str, content: IO[bytes]) -> None:
        name = self._secrets.mask_text(name)
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            self.leave_out(name, "it lies outside the artifacts folder")
            return
        path = self._folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        masker = Masker(self._secrets)
        file = path.open("wb")
        try:
            with file:
                while chunk := self._read(content):
                    file.write(masker.feed(chunk))
                file.write(masker.flush())
        except BaseException:
            # Part of a file could pass for the whole.
            path.unlink()
            raise
        if masker.has_masked:
            self.warnings.append(f"a secret was masked in the artifact {name}")

    def _read(self, content: IO[bytes]) -> bytes:
        if self._cancel and self._cancel.is_set():
            self._deadline = self._deadline or time.monotonic() + _LAST_SECONDS
            if time.monotonic() > self._deadline:
                raise StoppedError
        return content.read(1 << 20)

    def add_copy(self, name: str, of: str) -> None:
        original = self._folder / self._secrets.mask_text(of)
        if ".." not in PurePosixPath(of).parts and original.is_file():
            with original.open("rb") as content:
                self.add(name, content)

    def leave_out(self, name: str, why: str = "it is not a plain file") -> None:
        if len(self.warnings) < 20:
            self.warnings.append(f"the artifact {self._secrets.mask_text(name)} is left out: {why}")


class ChunkReader(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._rest:
            self._rest = memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size
