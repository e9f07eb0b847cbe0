"""Making one folder tree equal another, touching only what differs."""

from __future__ import annotations

import os
import shutil
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from matrixkit.executors.host.system import remove_file
from matrixkit.source.frozen import ORDER_MICROSECONDS, Files

_JUNCTION = 0xA0000003


def is_link(path: str | Path) -> bool:
    """Whether it is a link or a Windows junction, which otherwise passes for a folder."""
    try:
        status = os.lstat(path)
    except OSError:
        return False
    return stat.S_ISLNK(status.st_mode) or getattr(status, "st_reparse_tag", 0) == _JUNCTION


def is_missing(path: str) -> bool:
    """Whether the path is known not to exist. One that we may not look at is not."""
    try:
        os.stat(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return False


def remove(path: str | Path) -> None:
    """Remove a file or tree, also one that a job made read-only, as Go does with its cache."""
    try:
        if not stat.S_ISDIR(os.lstat(path).st_mode) or is_link(path):
            remove_file(path)
            return
    except FileNotFoundError:
        return
    with suppress(PermissionError):
        shutil.rmtree(path)
        return
    os.chmod(path, 0o700)
    for name in os.listdir(path):
        remove(os.path.join(path, name))
    os.rmdir(path)


def mirror(stored: str, live: str, clean_at: int) -> None:
    """Make `live` equal `stored`. Only a file unchanged since `clean_at` (ns) can be trusted."""
    if is_link(live) or not os.path.isdir(live):
        remove(live)
        os.mkdir(live)
    os.chmod(live, 0o700)
    wanted = {entry.name: entry for entry in os.scandir(stored)}
    present = {entry.name: entry for entry in os.scandir(live)}
    for name in present.keys() - wanted.keys():
        remove(present[name].path)
    for name, entry in wanted.items():
        target = os.path.join(live, name)
        if entry.is_dir(follow_symlinks=False):
            mirror(entry.path, target, clean_at)
        elif name not in present or not _is_same(entry.path, target, clean_at):
            remove(target)
            shutil.copy2(entry.path, target, follow_symlinks=False)
    os.chmod(live, os.stat(stored).st_mode)


def save(live: str, stored: str, earlier: str | None, clean_at: int) -> None:
    """Copy `live` to the new `stored`, sharing unchanged files with `earlier` by hard links."""
    os.mkdir(stored)
    for entry in os.scandir(live):
        target = os.path.join(stored, entry.name)
        previous = earlier and os.path.join(earlier, entry.name)
        if entry.is_dir(follow_symlinks=False):
            save(
                entry.path,
                target,
                None if previous and os.path.islink(previous) else previous,
                clean_at,
            )
            continue
        if (
            previous
            and entry.is_file(follow_symlinks=False)
            and _is_same(previous, entry.path, clean_at)
        ):
            with suppress(OSError):
                os.link(previous, target)
                continue
        if entry.is_symlink() or entry.is_file():
            shutil.copy2(entry.path, target, follow_symlinks=False)
    os.chmod(stored, os.stat(live).st_mode | stat.S_IRWXU)


def write_files(files: Files, folder: Path) -> None:
    for name in files.folders:
        if (folder / name).is_symlink() or not (folder / name).is_dir():
            remove(folder / name)
            (folder / name).mkdir()
    for file in files.files:
        path = folder / file.path
        remove(path)
        if file.link is not None:
            path.symlink_to(file.link)
            continue
        with path.open("wb") as target:
            target.writelines(files.content(file))
        path.chmod(file.mode)
        os.utime(path, (file.mtime, file.mtime))


@contextmanager
def restoring_ownership(folder: Path | None) -> Iterator[None]:
    """Give what root adds to another user's folder during the block to that user."""
    if sys.platform == "win32" or os.geteuid() or folder is None or not folder.is_dir():
        yield
        return
    earlier = {inode for inode, _, _ in _files_of_root(folder)}
    try:
        yield
    finally:
        for inode, name, parent in _files_of_root(folder):
            if inode not in earlier:
                with suppress(OSError):
                    owner = folder.stat()
                    os.chown(name, owner.st_uid, owner.st_gid, dir_fd=parent, follow_symlinks=False)


def _files_of_root(folder: Path) -> Iterator[tuple[int, str, int]]:
    """Yield each one's inode, name and folder descriptor, unless the folder is root's own."""
    if sys.platform == "win32":
        return
    with suppress(OSError):
        if folder.stat().st_uid == 0:
            return
        for _, folders, files, descriptor in os.fwalk(folder):
            for name in (*folders, *files):
                with suppress(FileNotFoundError):
                    status = os.lstat(name, dir_fd=descriptor)
                    if status.st_uid == 0:
                        yield status.st_ino, name, descriptor


def has_foreign_files(folder: Path) -> bool:
    owner = folder.stat().st_uid
    return any(
        os.lstat(os.path.join(parent, name)).st_uid != owner
        for parent, folders, files in os.walk(folder)
        for name in (*folders, *files)
    )


def _is_same(stored: str, live: str, clean_at: int) -> bool:
    try:
        a, b = os.lstat(stored), os.lstat(live)
    except OSError:
        return False
    # A job can set a file's mtime back, but not its ctime.
    alike = (a.st_mode, a.st_size, a.st_mtime_ns) == (b.st_mode, b.st_size, b.st_mtime_ns)
    if not (alike and b.st_ctime_ns < clean_at):
        return False
    # A time so near a whole second was given to the file, and another snapshot's may have it too.
    is_vague = stat.S_ISREG(a.st_mode) and a.st_mtime_ns % 10**9 <= ORDER_MICROSECONDS * 1000
    return not is_vague or _has_same_content(stored, live)


def _has_same_content(first: str, second: str) -> bool:
    """Compare two files. filecmp would remember its answers by size and time."""
    with suppress(OSError), open(first, "rb") as a, open(second, "rb") as b:
        while (chunk := a.read(1 << 20)) == b.read(1 << 20):
            if not chunk:
                return True
    return False
