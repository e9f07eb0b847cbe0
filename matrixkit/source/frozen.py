"""The source as it was when the run began, so that an edit mid-run reaches no cell and no key."""

from __future__ import annotations

import hashlib
import os
import posixpath
import stat
import tarfile
import tempfile
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import IO

from matrixkit.model.errors import MachineError
from matrixkit.model.text import digest
from matrixkit.source.listing import Listing

_CHUNK = 1 << 20
_PROGRESS_SECONDS = 0.2
MICROSECONDS = 10**6
# The times that we give to files lie within this many microseconds of a whole second.
ORDER_MICROSECONDS = 1000

# All of a file that counts toward a key: its path, its digest, and whether it is executable.
Entry = tuple[str, str, bool]


@dataclass(frozen=True)
class File:
    path: str
    # Of the content, or of a link's target.
    digest: str
    mtime: float
    executable: bool = False
    link: str | None = None
    offset: int = 0
    size: int = 0

    @property
    def mode(self) -> int:
        return 0o755 if self.executable else 0o644


class _Spool:
    """One unnamed file that holds every file's content. It vanishes with the process."""

    def __init__(self) -> None:
        self._file: IO[bytes] = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._lock = threading.Lock()
        self._end = 0

    @property
    def size(self) -> int:
        return self._end

    def add(self, path: str, original: str) -> File:
        status = os.lstat(original)
        mtime = max(0, int(status.st_mtime))
        if stat.S_ISLNK(status.st_mode):
            target = os.readlink(original)
            return File(path, digest("link", target), mtime, link=target)
        content, offset = hashlib.sha256(), self._end
        with open(original, "rb", buffering=0) as source:
            # Python would set aside a whole chunk's memory for each read of a small file.
            while chunk := source.read(min(_CHUNK, max(status.st_size, 4096))):
                content.update(chunk)
                self.add_content(chunk)
        executable = bool(status.st_mode & stat.S_IXUSR)
        return File(path, content.hexdigest(), mtime, executable, None, offset, self._end - offset)

    def add_content(self, content: bytes) -> int:
        """Append the content, and return its offset."""
        with self._lock:
            offset = self._end
            self._file.seek(offset)
            while content:
                written = self._file.write(content)
                self._end += written
                content = content[written:]
        return offset

    def read(self, file: File) -> Iterator[bytes]:
        for start in range(0, file.size, _CHUNK):
            with self._lock:
                self._file.seek(file.offset + start)
                chunk = self._file.read(min(_CHUNK, file.size - start))
            yield chunk

    def close(self) -> None:
        self._file.close()


@dataclass(frozen=True)
class Files:
    """Some or all of the frozen source."""

    spool: _Spool
    files: tuple[File, ...]
    empty_folders: tuple[str, ...] = ()
    # Stands for the content where that differs in ways that do not matter.
    identity: str | None = None
    # For a patch: each of its files takes the place of one with the same path and mode.
    only_edits: bool = False

    @cached_property
    def digest(self) -> str:
        return self.identity or digest_of(self.entries, self.empty_folders)

    @property
    def entries(self) -> list[Entry]:
        return [(file.path, file.digest, file.executable) for file in self.files]

    @cached_property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def folders(self) -> list[str]:
        """Every folder that the files need, parents first."""
        listing = Listing(Path(), tuple(file.path for file in self.files), self.empty_folders)
        return sorted(listing.folders - {"."})

    def only(self, paths: Iterable[str]) -> Files:
        wanted = set(paths)
        return Files(self.spool, tuple(file for file in self.files if file.path in wanted))

    def without(self, paths: Collection[str]) -> Files:
        if not paths:
            return self
        rest = tuple(file for file in self.files if file.path not in paths)
        identity = self.identity and digest(self.identity, sorted(paths))
        return Files(self.spool, rest, self.empty_folders, identity)

    def not_before(self, second: int) -> Files:
        """Return the same files, with those that are older moved up to that second."""
        times = times_in_order([file for file in self.files if file.mtime < second], second)
        moved = tuple(
            replace(file, mtime=times[file.path] / MICROSECONDS) if file.path in times else file
            for file in self.files
        )
        return replace(self, files=moved, identity=digest(self.digest, second))

    def matching(self, patterns: Sequence[str]) -> Files:
        if not patterns:
            return self.only(())
        paths = tuple(file.path for file in self.files if not file.path.startswith(".git/"))
        links = {file.path: file.link for file in self.files if file.link is not None}
        return self.only(Listing(Path(), paths).reached_by(patterns, links))

    def with_content(self, path: str, content: bytes) -> Files:
        offset = self.spool.add_content(content)
        new = File(path, hashlib.sha256(content).hexdigest(), 0, offset=offset, size=len(content))
        return Files(self.spool, tuple(new if file.path == path else file for file in self.files))

    def under(self, folder: str) -> Files:
        """Return the files of one folder, with paths from there."""
        prefix = "" if folder == "." else folder + "/"
        inside = (file for file in self.files if file.path.startswith(prefix))
        return Files(self.spool, tuple(replace(f, path=f.path[len(prefix) :]) for f in inside))

    def content(self, file: File) -> Iterator[bytes]:
        return self.spool.read(file)

    def archive(
        self, prefix: str = "", owner: tuple[int, int] = (0, 0), folders: Iterable[str] = ()
    ) -> Iterator[bytes]:
        """Yield a tar stream of the files under `prefix`, after some `folders` of the caller's."""
        pending = bytearray()
        newest = int(max((file.mtime for file in self.files), default=0))
        for name in (*folders, *(posixpath.join(prefix, folder) for folder in self.folders)):
            pending += _header(File(name, "", newest, executable=True), owner, tarfile.DIRTYPE)
        for file in self.files:
            kind = tarfile.REGTYPE if file.link is None else tarfile.SYMTYPE
            pending += _header(replace(file, path=posixpath.join(prefix, file.path)), owner, kind)
            for chunk in self.content(file):
                pending += chunk
                if len(pending) >= _CHUNK:
                    yield bytes(pending)
                    pending.clear()
            pending += bytes(-file.size % tarfile.BLOCKSIZE)
        yield bytes(pending) + bytes(2 * tarfile.BLOCKSIZE)


def times_in_order(files: Sequence[File], second: int) -> dict[str, int]:
    """Return times within one second, in microseconds, that keep the files in their order.

    So a generated file that is committed stays older than a source that was edited since.
    """
    newest = sorted({file.mtime for file in files})[-ORDER_MICROSECONDS:]
    rank = {mtime: number for number, mtime in enumerate(newest)}
    return {file.path: second * MICROSECONDS + rank.get(file.mtime, 0) for file in files}


def digest_of(entries: list[Entry], empty_folders: tuple[str, ...]) -> str:
    return digest(entries, empty_folders)


def folder_archive(folders: Iterable[str], owner: tuple[int, int]) -> Iterator[bytes]:
    entries = (File(name, "", int(time.time()), executable=True) for name in folders)
    headers = b"".join(_header(entry, owner, tarfile.DIRTYPE) for entry in entries)
    yield headers + bytes(2 * tarfile.BLOCKSIZE)


def _header(file: File, owner: tuple[int, int], kind: bytes) -> bytes:
    member = tarfile.TarInfo(file.path)
    member.type, member.mode, member.mtime, member.size = kind, file.mode, file.mtime, file.size
    member.linkname = file.link or ""
    member.uid, member.gid = owner
    return member.tobuf(tarfile.PAX_FORMAT)


def freeze(
    listing: Listing, onto: Files | None = None, progress: Callable[[str], None] | None = None
) -> Files:
    files = list(onto.files if onto else ())
    path = "."
    told_at = time.monotonic()
    try:
        spool = onto.spool if onto else _Spool()
        for done, path in enumerate(listing.files):
            if progress and time.monotonic() - told_at > _PROGRESS_SECONDS:
                told_at = time.monotonic()
                progress(f"{done} of {len(listing.files)} files, {spool.size / 1e6:.0f} MB")
            with suppress(FileNotFoundError):
                files.append(spool.add(path, f"{listing.root}/{path}"))
    except PermissionError:
        raise MachineError(
            f"cannot read the source file {path}",
            "make it readable, or have git ignore it",
            cause="source",
        ) from None
    except OSError as error:
        raise MachineError(
            f"cannot copy the source file {path} to a temporary file: {error.strerror}",
            "free some space, point TMPDIR at a larger disk, or have git ignore large files",
            cause="disk",
        ) from None
    empty_folders = onto.empty_folders if onto else ()
    return Files(spool, tuple(files), empty_folders + listing.empty_folders)
