"""What `folder_posix` offers, on Windows."""

from __future__ import annotations

import sys

assert sys.platform == "win32"

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from matrixkit.agent.windows import open_shared

T = TypeVar("T")
DEFAULT_FOLDER = os.path.join(os.environ.get("PROGRAMDATA", r"C:\ProgramData"), "matrixkit-locks")


def open_folder_lock(folder: Path, *, create: bool) -> int:
    """A folder itself cannot be locked."""
    return open_shared(folder / ".lock", os.O_CREAT if create else os.O_RDONLY)


def _patiently(action: Callable[[], T]) -> T:
    """A file that is being read, replaced, removed or scanned is refused for a moment."""
    for _ in range(100):
        with suppress(PermissionError):
            return action()
        time.sleep(0.01)
    return action()


class Folder:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.descriptor = open_folder_lock(path, create=True)

    def names(self) -> list[str]:
        return os.listdir(self._path)

    def open(self, name: str) -> int:
        return _patiently(lambda: open_shared(self._path / name, os.O_RDONLY))

    def create(self, name: str) -> int:
        flags = os.O_RDWR | os.O_CREAT | os.O_EXCL
        return _patiently(lambda: open_shared(self._path / name, flags))

    def rename(self, name: str, new_name: str) -> None:
        _patiently(lambda: os.replace(self._path / name, self._path / new_name))

    def remove(self, name: str) -> None:
        # Another account's files stay until that account runs again.
        with suppress(FileNotFoundError, PermissionError):
            os.unlink(self._path / name)
