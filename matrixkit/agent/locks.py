"""File locks, and the folder that all users of a machine share them in."""

from __future__ import annotations

import os
import secrets
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

if sys.platform == "win32":
    from matrixkit.agent.windows import DEFAULT_FOLDER, Folder, open_folder_lock, try_lock, unlock
else:
    from matrixkit.agent.posix import DEFAULT_FOLDER, Folder, open_folder_lock, try_lock, unlock

__all__ = ["DEFAULT_FOLDER", "open_folder_lock", "try_lock", "unlock"]
_LARGEST_FILE = 1 << 22


def lock_folder_path() -> Path:
    return Path(os.path.expanduser(os.environ.get("MATRIXKIT_LOCK_DIR") or DEFAULT_FOLDER))


class SharedFolder(Folder):
    def __init__(self, path: Path) -> None:
        _make_folder(path, 0o1777)
        # Without the sticky bit, so that any user can clear away a dead run's files.
        _make_folder(path / "leases", 0o777)
        self.path = path / "leases"
        super().__init__(self.path)

    def close(self) -> None:
        os.close(self.descriptor)

    def read(self, name: str) -> bytes:
        with open(self.open(name), "rb") as file:
            return file.read(_LARGEST_FILE)

    def replace(self, name: str, content: bytes) -> None:
        draft = f"{name}.new"
        self.remove(draft)
        with open(self.create(draft), "wb") as file:
            file.write(content)
        self.rename(draft, name)

    def is_locked(self, name: str) -> bool:
        try:
            descriptor = self.open(name)
        except FileNotFoundError:
            return False
        try:
            return not try_lock(descriptor, shared=True)
        finally:
            os.close(descriptor)

    @contextmanager
    def lock(self, name: str, cancel: threading.Event) -> Iterator[bool]:
        """Be the only one on this machine to work on `name`. Yields False if cancelled first."""
        while (descriptor := self._try_lock(name)) is None:
            if cancel.wait(0.1):
                yield False
                return
        try:
            yield True
        finally:
            self.remove(name)
            os.close(descriptor)

    def _try_lock(self, name: str) -> int | None:
        try:
            descriptor = self.create(name)
        except FileExistsError:
            try:
                descriptor = self.open(name)
            except (FileNotFoundError, PermissionError):
                return None
        # The last holder removes the file, and a lock on a removed file guards nothing.
        if try_lock(descriptor) and os.fstat(descriptor).st_nlink:
            return descriptor
        os.close(descriptor)
        return None


def _make_folder(path: Path, mode: int) -> None:
    """Create it with its final mode in one step, so that no other user sees it closed."""
    if path.is_dir():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.{secrets.token_hex(8)}")
    draft.mkdir()
    draft.chmod(mode)
    # A rename would replace an empty folder that another process has just made and opened.
    (draft / "README").write_text("matrixkit keeps its device leases here.\n")
    try:
        draft.rename(path)
    except OSError:
        (draft / "README").unlink()
        draft.rmdir()
        if not path.is_dir():
            raise
