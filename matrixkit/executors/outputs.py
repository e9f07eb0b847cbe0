"""Moving a cell's output to the cells that need it. It travels as a tar stream, and is not changed.

Unlike artifacts, an output is not masked and keeps its links, since a checkpoint must still load.
"""

from __future__ import annotations

import io
import os
import shutil
import stat
import tarfile
import threading
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path

from matrixkit.agent.files import read_chunks
from matrixkit.executors.artifacts import ChunkReader
from matrixkit.model.errors import MachineError, StoppedError

# tarfile copies what is left of its buffer at each header, so a larger one slows small files.
_BUFFER = 128 << 10
_MOST_WARNINGS = 5


def pack(folder: Path, name: str, *, read_only: bool = False, top: bool = True) -> Iterator[bytes]:
    """Yield a tar stream of the folder under that name. Without `top`, only of what it holds."""
    pending = [(folder, name)]
    while pending:
        path, inside = pending.pop()
        member = _member(path, inside)
        if read_only:
            member.mode &= 0o555
        if top or path != folder:
            yield member.tobuf(tarfile.PAX_FORMAT)
        if member.isdir():
            pending += [(child, f"{inside}/{child.name}") for child in path.iterdir()]
        elif member.size:
            yield from _content(path, member.size)
    yield bytes(2 * tarfile.BLOCKSIZE)


def pack_output(folder: Path) -> Iterator[bytes]:
    """Do what `Sandbox.output` does, for a job whose output is a folder on this machine."""
    if folder.is_symlink() or (folder.is_dir() and any(folder.iterdir())):
        yield from pack(folder, folder.name)


def _member(path: Path, name: str) -> tarfile.TarInfo:
    status = path.lstat()
    member = tarfile.TarInfo(name)
    member.mtime = int(status.st_mtime)
    member.mode = 0o755 if status.st_mode & stat.S_IXUSR else 0o644
    if stat.S_ISDIR(status.st_mode):
        member.type = tarfile.DIRTYPE
    elif stat.S_ISLNK(status.st_mode):
        member.type = tarfile.SYMTYPE
        member.linkname = os.readlink(path)
    elif stat.S_ISREG(status.st_mode):
        member.size = status.st_size
    else:
        member.type = tarfile.FIFOTYPE
    return member


def _content(path: Path, size: int) -> Iterator[bytes]:
    read = 0
    for chunk in read_chunks(path):
        read += len(chunk)
        yield chunk
    if read != size:
        raise MachineError(f"{path.name} changed while it was being copied", cause="host")
    if padding := -size % tarfile.BLOCKSIZE:
        yield bytes(padding)


def until_cancelled(
    chunks: Iterable[bytes], cancel: threading.Event
) -> Generator[bytes, None, None]:
    for chunk in chunks:
        if cancel.is_set():
            raise StoppedError
        yield chunk


def unpack(chunks: Iterator[bytes], folder: Path) -> list[str]:
    """Write what the streams' top folders hold into a new folder. Returns warnings.

    Streams may follow one another. Of two files with one name, the later stays.
    """
    folder.mkdir()
    folder.chmod(0o755)
    warnings = []
    links: dict[Path, str] = {}
    stream = io.BufferedReader(ChunkReader(chunks))
    try:
        with tarfile.open(fileobj=stream, mode="r|", bufsize=_BUFFER, ignore_zeros=True) as archive:
            for member in archive:
                path = _path_in(folder, member.name)
                if path == folder:
                    if not member.isdir():
                        warnings.append("its output is empty, as it replaced $MATRIXKIT_OUTPUT")
                elif member.issym():
                    links[path] = member.linkname
                elif member.isdev():
                    name = path.relative_to(folder)
                    warnings.append(f"the output {name} is left out: it is not a plain file")
                else:
                    _extract(archive, member, path, folder)
    except tarfile.TarError:
        raise MachineError("an output arrived incomplete", cause="host", transient=True) from None
    # Last, so that no file is written through one.
    warnings += _make_links(links, folder)
    return warnings[:_MOST_WARNINGS]


def _path_in(folder: Path, name: str) -> Path:
    path = Path(os.path.normpath(folder / name.partition("/")[2]))
    if not path.is_relative_to(folder):
        raise MachineError(f"the output {name} lies outside its folder", cause="host")
    return path


def _extract(archive: tarfile.TarFile, member: tarfile.TarInfo, path: Path, folder: Path) -> None:
    if member.isdir():
        path.mkdir(exist_ok=True)
        path.chmod(0o755)
        return
    path.unlink(missing_ok=True)
    if member.islnk():
        link_or_copy(_path_in(folder, member.linkname), path)
        return
    content = archive.extractfile(member)
    assert content
    with path.open("wb") as file:
        shutil.copyfileobj(content, file, 1 << 20)
    os.utime(path, (member.mtime, member.mtime))
    path.chmod(0o555 if member.mode & stat.S_IXUSR else 0o444)


def _make_links(links: dict[Path, str], folder: Path) -> list[str]:
    made = []
    for path, target in links.items():
        if is_inside(path.parent, folder) and not os.path.lexists(path):
            path.symlink_to(target)
            made.append(path)
    return [
        f"the output {path.relative_to(folder)} is a link to {links[path]}, which is no part of it"
        for path in made
        if not is_inside(path, folder)
    ]


def is_inside(path: Path, folder: Path) -> bool:
    """Whether the path leads to a place in the folder, through whatever links it has."""
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))


def link_or_copy(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        # It is on another file system, or on one without hard links.
        shutil.copy2(source, target)


def link_tree(source: Path, target: Path) -> None:
    """Make a copy of the folder that shares its files' content, where that is possible."""
    shutil.copytree(source, target, symlinks=True, copy_function=link_or_copy, dirs_exist_ok=True)


def read_only_copy(source: Path, target: Path) -> None:
    """Make a copy for a process on this machine, through which it cannot change the original."""
    # Permissions do not hold root back, and on Windows anyone may lift them.
    if hasattr(os, "geteuid") and os.geteuid():
        link_tree(source, target)
    else:
        shutil.copytree(source, target, symlinks=True, dirs_exist_ok=True)
    for parent, _, _ in os.walk(target):
        os.chmod(parent, 0o555)
