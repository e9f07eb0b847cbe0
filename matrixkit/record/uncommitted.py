"""The part of a run's source that no commit holds, kept in its record."""

from __future__ import annotations

import gzip
import shutil
import tarfile
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from matrixkit.agent.masking import Masker, Secrets
from matrixkit.model.errors import UsageError
from matrixkit.model.text import digest
from matrixkit.record import format as files
from matrixkit.record.format import FORMAT, SOURCE_FOLDER, Versioned
from matrixkit.source.frozen import File, Files
from matrixkit.source.tree import Tree

_ABOUT = f"{SOURCE_FOLDER}/source.json"
_ARCHIVE = f"{SOURCE_FOLDER}/uncommitted.tar.gz"
_MOST_BYTES = 32 << 20


class SourceState(Versioned, frozen=True, kw_only=True):
    # Of all the files, by which a restored source is checked.
    digest: str
    # Paths whose committed content does not count. The archive has what stood there instead.
    replaced: tuple[str, ...] = ()
    # Tells one set of uncommitted changes from another.
    changes: str | None = None
    left_out: dict[str, str] = {}


def content_digest(source: Files) -> str:
    """Without empty folders: a submodule that was not checked out makes no difference."""
    return digest(source.entries)


def store_source(folder: Path, tree: Tree, hidden: Secrets) -> None:
    named, folders = set(tree.uncommitted), tuple(f"{path}/" for path in tree.uncommitted)
    changed = [
        f for f in tree.files.files if "." in named or f.path in named or f.path.startswith(folders)
    ]
    left_out, room = {}, _MOST_BYTES
    for file in sorted(changed, key=lambda file: file.size):
        if (room := room - file.size) < 0:
            left_out[file.path] = f"a record keeps {_MOST_BYTES >> 20} MB of uncommitted files"
        elif hidden and _holds_secret(tree.files, file, hidden):
            left_out[file.path] = "it holds a secret"
    (folder / SOURCE_FOLDER).mkdir(exist_ok=True)
    if kept := [file.path for file in changed if file.path not in left_out]:
        with gzip.open(folder / _ARCHIVE, "wb", compresslevel=1) as archive:
            archive.writelines(tree.files.only(kept).archive())
    state = SourceState(
        format=FORMAT,
        digest=content_digest(tree.files),
        replaced=tuple(path for path in tree.uncommitted if path not in left_out),
        changes=digest(tree.uncommitted, [(f.digest, f.executable) for f in changed])
        if named
        else None,
        left_out={hidden.mask_text(path): why for path, why in left_out.items()},
    )
    files.store(folder / _ABOUT, files.scrubbed(state, Secrets()))


def read_source(folder: Path) -> SourceState | None:
    return files.load(folder / _ABOUT, SourceState)


def restorer(folder: Path, state: SourceState) -> Callable[[Path], tuple[str, ...]]:
    """What turns an export of the recorded commit into the recorded source."""

    def restore(export: Path) -> tuple[str, ...]:
        for name in state.replaced:
            _remove(_inside(export, name))
        export.mkdir(exist_ok=True)
        try:
            if (folder / _ARCHIVE).exists():
                with tarfile.open(folder / _ARCHIVE) as archive:
                    for member in archive:
                        _extract(archive, member, _inside(export, member.name))
        except (tarfile.TarError, EOFError, gzip.BadGzipFile) as error:
            raise UsageError(f"{folder / _ARCHIVE} is damaged: {error}", "copy it again") from None
        return state.replaced

    return restore


def _holds_secret(source: Files, file: File, hidden: Secrets) -> bool:
    masker, plain, masked = Masker(hidden), b"", b""
    for chunk in source.content(file):
        plain, masked = plain + chunk, masked + masker.feed(chunk)
    names = f"{file.path} {file.link}"
    return masked + masker.flush() != plain or hidden.mask_text(names) != names


def _inside(export: Path, name: str) -> Path:
    """A record from elsewhere must not reach outside the export, by `..` or through a link."""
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
