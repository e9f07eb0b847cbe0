"""Locks, and a folder that every user can write to, on Linux and macOS."""

from __future__ import annotations

import sys

assert sys.platform != "win32"

import fcntl
import os
from contextlib import suppress
from pathlib import Path

# Not TMPDIR, which differs from user to user.
DEFAULT_FOLDER = "/tmp/matrixkit-locks"


def try_lock(descriptor: int, *, shared: bool = False) -> bool:
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def unlock(descriptor: int) -> None:
    fcntl.flock(descriptor, fcntl.LOCK_UN)


def open_folder_lock(folder: Path, *, create: bool) -> int:
    """Open the descriptor to lock a folder by. Only on Windows is there anything to create."""
    return os.open(folder, os.O_RDONLY)


class Folder:
    """Anyone can write here, so no link is followed and no existing file is written to."""

    def __init__(self, path: Path) -> None:
        self.descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)

    def names(self) -> list[str]:
        return os.listdir(self.descriptor)

    def open(self, name: str) -> int:
        return os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=self.descriptor)

    def create(self, name: str) -> int:
        created = os.open(name, os.O_RDWR | os.O_CREAT | os.O_EXCL, dir_fd=self.descriptor)
        os.fchmod(created, 0o644)
        return created

    def rename(self, name: str, new_name: str) -> None:
        os.replace(name, new_name, src_dir_fd=self.descriptor, dst_dir_fd=self.descriptor)

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(name, dir_fd=self.descriptor)
