"""The part of a run's source that no commit holds, kept in its record."""

from __future__ import annotations

import gzip
import posixpath
import shutil
import tarfile
import zlib
from collections.abc import Collection
from contextlib import suppress
from operator import attrgetter
from pathlib import Path, PurePosixPath

from matrixkit.agent.masking import Masker, Secrets
from matrixkit.model.errors import UsageError
from matrixkit.model.text import digest
from matrixkit.record import format as files
from matrixkit.record.format import FORMAT, SOURCE_FOLDER, Versioned
from matrixkit.source.differences import Differences
from matrixkit.source.frozen import File, Files
from matrixkit.source.revision import Tree

_STATE_FILE = f"{SOURCE_FOLDER}/source.json"
_ARCHIVE = f"{SOURCE_FOLDER}/uncommitted.tar.gz"
_MAX_BYTES = 32 << 20


class SourceState(Versioned, frozen=True, kw_only=True):
    # Of all the files, by which a restored source is checked.
    digest: str
    # Paths whose committed content does not count. The archive has what stood there instead.
    replaced: tuple[str, ...] = ()
    # Tells one set of uncommitted changes from another.
    changes: str | None = None
    left_out: dict[str, str] = {}
    # The unchanged files that are not as git stores them, such as LFS's. None if that is unknown.
    converted: tuple[str, ...] | None = None
    # Submodules that were not checked out.
    empty_folders: tuple[str, ...] = ()
    # Tells one set of edits to the commit's files from another, even those that git overlooks.
    edits: str | None = None


def content_digest(source: Files) -> str:
    """Digest the files alone: a submodule that was not checked out makes no difference."""
    return digest(source.entries)


def store_source(folder: Path, tree: Tree, hidden: Secrets) -> None:
    found = tree.differences()
    uncommitted = tuple(sorted(found.uncommitted))
    changed = [file for file in tree.files.files if _is_under(file.path, found.uncommitted)]
    # Another machine's git may give these other line endings. They get what room is left.
    wanted = found.converted - found.filtered - found.uncommitted
    converted = [file for file in tree.files.files if file.path in wanted]
    left_out, kept, room = {}, [], _MAX_BYTES
    size = attrgetter("size")
    for file in sorted(changed, key=size) + sorted(converted, key=size):
        if file.size > room:
            left_out[file.path] = f"a record keeps {_MAX_BYTES >> 20} MB of uncommitted files"
        elif hidden and _holds_secret(tree.files, file, hidden):
            left_out[file.path] = "it holds a secret"
        else:
            kept.append(file.path)
            room -= file.size
    (folder / SOURCE_FOLDER).mkdir(exist_ok=True)
    if kept:
        with gzip.open(folder / _ARCHIVE, "wb", compresslevel=1) as archive:
            archive.writelines(tree.files.only(kept).archive())
    changes = digest(uncommitted, [(file.digest, file.executable) for file in changed])
    state = SourceState(
        format=FORMAT,
        digest=content_digest(tree.files),
        replaced=tuple(path for path in uncommitted if path not in left_out),
        changes=changes if uncommitted else None,
        left_out={hidden.mask_text(p): why for p, why in left_out.items() if p not in wanted},
        converted=tuple(sorted(found.converted)),
        empty_folders=tree.files.empty_folders,
        edits=digest([(file.path, file.digest) for file in changed if file.path in found.edited]),
    )
    files.store(folder / _STATE_FILE, files.scrubbed(state, Secrets()))


def _is_under(path: str, names: Collection[str]) -> bool:
    while names and path:
        if path in names:
            return True
        path = posixpath.dirname(path)
    return "." in names


def read_source(folder: Path) -> SourceState | None:
    return files.load(folder / _STATE_FILE, SourceState)


def copy_source(folder: Path, target: Path) -> None:
    """Copy what one record holds of its source to another."""
    (target / SOURCE_FOLDER).mkdir(parents=True, exist_ok=True)
    for name in (_STATE_FILE, _ARCHIVE):
        if (folder / name).is_file():
            shutil.copyfile(folder / name, target / name)


def restore_source(folder: Path, state: SourceState, export: Path) -> Differences:
    """Turn an export of the recorded commit into the recorded source."""
    for name in (*state.replaced, *state.empty_folders):
        _remove(_inside(export, name))
    _remove_empty_parents(export, state.replaced)
    export.mkdir(exist_ok=True)
    archived = _extract_all(folder / _ARCHIVE, export)
    for name in state.empty_folders:
        _inside(export, name).mkdir(parents=True, exist_ok=True)
    converted = set(state.converted or ())
    return Differences(set(state.replaced), converted=converted, filtered=converted - archived)


def _extract_all(path: Path, export: Path) -> set[str]:
    """Extract the archive, and return the names in it."""
    if not path.exists():
        return set()
    try:
        _verify_checksum(path)
        with tarfile.open(path) as archive:
            for member in archive:
                if not (member.isdir() or PurePosixPath(member.name).parts):
                    raise tarfile.TarError("one of its files has no name")
                _extract(archive, member, _inside(export, member.name))
            return set(archive.getnames())
    except (tarfile.TarError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise UsageError(f"{path} is damaged: {error}", "copy it again") from None


def _verify_checksum(path: Path) -> None:
    """gzip checks it at the very end, which tarfile may never reach."""
    with gzip.open(path) as stream:
        while stream.read(1 << 20):
            pass


def _holds_secret(source: Files, file: File, hidden: Secrets) -> bool:
    masker = Masker(hidden)
    plain = b"".join(source.content(file))
    names = f"{file.path} {file.link}"
    return masker.feed(plain) + masker.flush() != plain or hidden.mask_text(names) != names


def _inside(export: Path, name: str) -> Path:
    """Return a path in the export. Refuse one that leaves it, by `..` or through a link."""
    path = export / name
    parts = PurePosixPath(name).parts
    if parts and (".." in parts or not path.parent.resolve().is_relative_to(export.resolve())):
        raise UsageError(f"the record names a file outside its source: {name}", "do not trust it")
    return path


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    elif path.is_symlink() or path.exists():
        path.unlink()


def _remove_empty_parents(export: Path, names: Collection[str]) -> None:
    """Remove the folders that are left empty, since the source has no such folder."""
    folders = {str(parent) for name in names for parent in PurePosixPath(name).parents}
    for folder in sorted(folders - {"."}, reverse=True):
        with suppress(OSError):
            _inside(export, folder).rmdir()


def _extract(archive: tarfile.TarFile, member: tarfile.TarInfo, path: Path) -> None:
    if member.isdir():
        return
    _remove(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if member.issym():
        path.symlink_to(member.linkname)
    elif member.isfile() and (content := archive.extractfile(member)):
        with path.open("wb") as target:
            shutil.copyfileobj(content, target)
        path.chmod(0o755 if member.mode & 0o100 else 0o644)
