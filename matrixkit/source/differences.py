"""How the source differs from a commit.

This compares content, since `git status` and `git diff` can be told to overlook a change: by
assume-unchanged, skip-worktree, a sparse checkout, core.fileMode, a clean filter, a file system
monitor, or an edit that keeps a file's size and time.
"""

from __future__ import annotations

import hashlib
import os
import posixpath
import stat
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from msgspec import Struct

from matrixkit.agent.files import read_chunks, sha256
from matrixkit.source.frozen import Files
from matrixkit.source.git import GitError, diff_names, git, git_list, merge_base, private_index
from matrixkit.source.listing import Listing

_FILE, _EXECUTABLE, LINK, SUBMODULE = "100644", "100755", "120000", "160000"


@dataclass
class Differences:
    # Files that were added, edited or deleted. A folder stands for all that is in it.
    uncommitted: set[str] = field(default_factory=set)
    # Those of them that the commit has with other content.
    edited: set[str] = field(default_factory=set)
    # Files that are not as git stores them, but are as it checks them out here.
    converted: set[str] = field(default_factory=set)
    # Those of them that a filter made. They may be huge (LFS) or decrypted (git-crypt).
    filtered: set[str] = field(default_factory=set)


class Content(Struct, frozen=True):
    # As git writes it.
    mode: str
    size: int
    chunks: Callable[[], Iterable[bytes]]

    @classmethod
    def of_link(cls, target: str) -> Content:
        data = os.fsencode(target)
        return cls(LINK, len(data), lambda: [data])

    @classmethod
    def on_disk(cls, path: str | Path) -> Content:
        status = os.lstat(path)
        if stat.S_ISLNK(status.st_mode):
            return cls.of_link(os.readlink(path))
        mode = _EXECUTABLE if status.st_mode & stat.S_IXUSR else _FILE
        return cls(mode, status.st_size, partial(_read, path))

    def is_blob(self, object_id: str) -> bool:
        return _is_blob(object_id, self.size, self.chunks())

    def is_lfs_object(self, object_id: str) -> bool:
        """Tell whether that blob is the LFS pointer to this, without having LFS write a copy."""
        lines = (
            "version https://git-lfs.github.com/spec/v1",
            f"oid sha256:{sha256(self.chunks())}",
        )
        pointer = "\n".join((*lines, f"size {self.size}\n")).encode()
        return _is_blob(object_id, len(pointer), [pointer])


def frozen_differences(root: Path, files: Files, commit: str | None) -> Differences:
    """Compare a frozen copy of the checkout at `root` with the commit."""
    if commit is None:
        return Differences({"."})
    contents = {}
    for file in files.files:
        if file.link is None:
            mode = _EXECUTABLE if file.executable else _FILE
            contents[file.path] = Content(mode, file.size, partial(files.content, file))
        else:
            contents[file.path] = Content.of_link(file.link)
    return _Comparison(root, contents, files.empty_folders).against(commit)


def changed_since(source: Listing, ref: str) -> list[str]:
    """Return the paths that differ from the merge base with `ref`, deleted ones included."""
    base = merge_base(source.root, ref)
    contents = {}
    for path in source.files:
        with suppress(OSError):
            contents[path] = Content.on_disk(f"{source.root}/{path}")
    found = _Comparison(source.root, contents, source.empty_folders).against(base).uncommitted
    # Only git can tell that a submodule has moved on when it is not checked out.
    return sorted(found | diff_names(source.root, base))


class _Comparison:
    def __init__(
        self, root: Path, contents: Mapping[str, Content], empty_folders: Sequence[str]
    ) -> None:
        self._root = root
        self._contents = contents
        self._empty_folders = set(empty_folders)
        self._committed: set[str] = set()
        self._found = Differences()

    def against(self, commit: str) -> Differences:
        self._compare("", commit)
        if not self._committed:
            # The commit may not even have the project's folder.
            return Differences({"."})
        self._found.uncommitted |= self._contents.keys() - self._committed
        return self._found

    def _compare(self, prefix: str, commit: str) -> None:
        """Compare the project's own files, or those of the submodule at `prefix`."""
        differing: dict[str, str] = {}
        for entry in git_list(self._root / prefix, "ls-tree", "-r", "-z", commit):
            about, _, name = entry.partition("\t")
            mode, _, object_id = about.split()
            path = prefix + name
            if mode == SUBMODULE:
                self._compare_submodule(path, object_id)
                continue
            self._committed.add(path)
            content = self._contents.get(path)
            # Windows has neither executable files nor, as a rule, links.
            if content is None or (content.mode != mode and sys.platform != "win32"):
                self._found.uncommitted.add(path)
            if content and not content.is_blob(object_id):
                differing[name] = object_id
        if differing:
            self._classify(prefix, commit, differing)

    def _compare_submodule(self, path: str, commit: str) -> None:
        if path in self._empty_folders:
            return
        folder = self._root / path
        if not folder.is_symlink() and os.path.lexists(folder / ".git"):
            # Its clone may lack the commit.
            with suppress(GitError):
                self._compare(f"{path}/", commit)
                return
        self._found.uncommitted.add(path)

    def _classify(self, prefix: str, commit: str, differing: Mapping[str, str]) -> None:
        """Tell edits from what git itself does to a file, such as changing its line endings."""
        folder = self._root / prefix
        unreported = sorted(differing.keys() - diff_names(folder, commit))
        contents = {name: self._contents[prefix + name] for name in unreported}
        filtered = _with_filter(folder, unreported) if unreported else set()
        converted = {name for name in filtered if contents[name].is_lfs_object(differing[name])}
        rest = {name: contents[name] for name in unreported if name not in converted}
        if rest:
            converted |= _as_checked_out(folder, commit, rest)
        edited = {prefix + name for name in differing if name not in converted}
        self._found.uncommitted |= edited
        self._found.edited |= edited
        self._found.converted |= {prefix + name for name in converted}
        self._found.filtered |= {prefix + name for name in converted & filtered}


def _with_filter(folder: Path, names: Sequence[str]) -> set[str]:
    words = git(folder, "check-attr", "-z", "--stdin", "filter", stdin="\0".join(names)).split("\0")
    values = dict(zip(words[0:-1:3], words[2::3], strict=True))
    return {name for name, value in values.items() if value not in ("unspecified", "unset")}


def _as_checked_out(folder: Path, commit: str, contents: Mapping[str, Content]) -> set[str]:
    """Return the files whose content is what a new checkout of the commit would have here."""
    with tempfile.TemporaryDirectory(prefix="matrixkit-") as scratch:
        env = private_index(Path(scratch, "index"))
        try:
            prefix = git(folder, "rev-parse", "--show-prefix").rstrip("\n")
            git(folder, "read-tree", "--no-sparse-checkout", commit, env=env)
            options = (f"--prefix={scratch}/files/", "-z", "--stdin")
            git(folder, "checkout-index", *options, env=env, stdin="\0".join(contents))
        except GitError:
            return set()
        same = set()
        for name, content in contents.items():
            written = Content.on_disk(posixpath.join(scratch, "files", prefix, name))
            if sha256(written.chunks()) == sha256(content.chunks()):
                same.add(name)
        return same


def _is_blob(object_id: str, size: int, chunks: Iterable[bytes]) -> bool:
    content = hashlib.new("sha1" if len(object_id) == 40 else "sha256", usedforsecurity=False)
    content.update(b"blob %d\0" % size)
    for chunk in chunks:
        content.update(chunk)
    return content.hexdigest() == object_id


def _read(path: str | Path) -> Iterator[bytes]:
    """Yield a file's chunks. One that cannot be read has none, and so counts as changed."""
    with suppress(OSError):
        yield from read_chunks(path)
