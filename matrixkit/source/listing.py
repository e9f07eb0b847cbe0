"""The source: what git tracks plus untracked files that it does not ignore."""

from __future__ import annotations

import os
import posixpath
import stat
from bisect import bisect_left
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from matrixkit.model.errors import UsageError
from matrixkit.model.text import one_line, some
from matrixkit.source.bulk import bulk_warning
from matrixkit.source.git import git, in_git
from matrixkit.source.record_files import PLAN_FILE as PLAN_FILE
from matrixkit.source.record_files import (
    hidden_beside_record,
    is_record_file,
    record_folders_among,
)

STATE_FOLDER = ".matrixkit"
_MOST_LINKS = 40
_TOOL_FOLDERS = frozenset(
    (
        *(STATE_FOLDER, ".git", ".hg", ".svn", ".nox", ".tox", ".venv", "__pycache__"),
        *(".mypy_cache", ".pytest_cache", ".ruff_cache", "node_modules"),
    )
)


class PatternError(UsageError):
    """A glob that cannot be used."""


@dataclass(frozen=True)
class Listing:
    """Paths are from `root`, with `/`, sorted."""

    root: Path
    files: tuple[str, ...]
    # Submodules that have not been checked out.
    empty_folders: tuple[str, ...] = ()
    untracked: frozenset[str] = frozenset()
    # What a run should tell its user about this source.
    warnings: tuple[str, ...] = ()

    @cached_property
    def folders(self) -> frozenset[str]:
        found = {".", *self.empty_folders}
        for path in (*self.files, *self.empty_folders):
            while (path := posixpath.dirname(path)) and path not in found:
                found.add(path)
        return frozenset(found)

    @cached_property
    def file_set(self) -> frozenset[str]:
        return frozenset(self.files)

    def under(self, path: str) -> Sequence[str]:
        """That file, or the files in that folder."""
        if path == ".":
            return self.files
        # `0` comes right after `/`.
        start, end = (bisect_left(self._in_order, path + each) for each in "/0")
        return [*([path] if path in self.file_set else []), *self._in_order[start:end]]

    @cached_property
    def _in_order(self) -> list[str]:
        return sorted(self.files)

    def matching(self, patterns: Sequence[str]) -> list[str]:
        """The files that the globs name, or that lie in a folder that they name."""
        below = ["**" if pattern == "." else f"{pattern}/**" for pattern in patterns]
        found = glob_filter(self.files, [*patterns, *below], hidden=True)
        return sorted({*found, *(self.file_set & set(patterns))})

    def reached_by(self, patterns: Sequence[str], links: Mapping[str, str]) -> list[str]:
        """What `matching` gives, and all of the source that the links among it lead to."""
        found = set(self.matching(patterns))
        unfollowed = list(found & links.keys())
        while unfollowed:
            *passed, target = way_to(unfollowed.pop(), links)
            new = set(self.under(target)) - found
            found |= {*new, *passed}
            unfollowed += new & links.keys()
        return sorted(found)


def way_to(path: str, links: Mapping[str, str]) -> list[str]:
    """The links on the way, then where it ends, which may be outside the source."""
    passed: list[str] = []
    here, ahead = ".", path.split("/")
    while ahead and len(passed) < _MOST_LINKS:
        step = posixpath.normpath(f"{here}/{ahead.pop(0)}")
        if step not in links:
            here = step
        elif links[step].startswith("/"):
            return [*passed, step, "/"]
        else:
            passed.append(step)
            ahead[:0] = links[step].split("/")
    return [*passed, "/" if ahead else here]


def glob_filter(paths: Sequence[str], patterns: Sequence[str], *, hidden: bool) -> list[str]:
    """`*` stays inside one path segment and `**` crosses them."""
    from wcmatch import glob

    flags = glob.GLOBSTAR | glob.BRACE | glob.FORCEUNIX | (glob.DOTGLOB if hidden else 0)
    found: set[str] = set()
    # One by one, as wcmatch's limit on alternatives is for all that it is given at once.
    for pattern in patterns:
        try:
            found.update(map(str, glob.globfilter(paths, pattern, flags=flags)))
        except Exception as error:  # wcmatch has no public name for what it raises.
            raise PatternError(
                f"{one_line(pattern, 100)} has too many alternatives, or is too complex: {error}",
                "use *",
            ) from None
    return [path for path in paths if path in found]


@dataclass(frozen=True)
class _Found:
    path: str
    size: int
    is_tracked: bool


def list_source(root: Path) -> Listing:
    empty_folders: list[str] = []
    # Where git fails, walking the folder instead would ship ignored files, such as credentials.
    from_git = list(_from_git(root, "", empty_folders)) if in_git(root) else []
    files, records = _without_records(root, from_git)
    warnings = _about_hidden_files(root, records, {file.path for file in files} if records else ())
    is_from_git = bool(files)
    # Nothing at all means that an outer repository ignores the whole project.
    if not is_from_git:
        files, _ = _without_records(root, list(_from_disk(root)))
    untracked = {file.path: file.size for file in files if not file.is_tracked}
    if warning := bulk_warning(untracked, in_git=is_from_git):
        warnings.append(warning)
    paths = tuple(sorted({file.path for file in files}))
    return Listing(root, paths, tuple(sorted(empty_folders)), frozenset(untracked), tuple(warnings))


def _without_records(root: Path, files: list[_Found]) -> tuple[list[_Found], set[str]]:
    """Records that `--output` or a download put here would give every run a new source."""
    records = record_folders_among(file.path for file in files)
    kept = [f for f in files if f.is_tracked or not is_record_file(root, f.path, records)]
    return kept, records


def _about_hidden_files(root: Path, records: set[str], listed: Collection[str]) -> list[str]:
    warnings = []
    for folder in sorted(records):
        rules = posixpath.join(folder, ".gitignore")
        # Rules that git tracks are the user's own.
        hidden = [] if rules in listed else hidden_beside_record(root, folder)
        if hidden := [path for path in hidden if path not in listed]:
            warnings.append(
                f"warning: no cell sees {some(hidden, 3)}, as {rules} hides all that is beside "
                "the record there; if that is source, move it or delete that .gitignore"
            )
    return warnings


def _from_git(folder: Path, prefix: str, empty_folders: list[str]) -> Iterator[_Found]:
    # A record's plan is listed even if it is ignored, to show where the records are.
    options = ("--cached", "--others", "--exclude-standard", f"--exclude=!{PLAN_FILE}")
    listed = git(folder, "ls-files", "-z", "-t", *options)

    @cache
    def is_behind_link(parent: str) -> bool:
        """git still lists what it tracked in a folder that a link has replaced."""
        above = posixpath.dirname(parent)
        return bool(parent) and (os.path.islink(folder / parent) or is_behind_link(above))

    for entry in listed.split("\0"):
        tag, _, name = entry.rstrip("/").partition(" ")
        is_tracked = tag != "?"
        if name in ("", ".") or (not is_tracked and STATE_FOLDER in name.split("/")):
            continue
        if is_behind_link(name.rpartition("/")[0]):
            continue
        try:
            status = os.lstat(f"{folder}/{name}")
        except (FileNotFoundError, NotADirectoryError):
            continue
        if stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
            yield _Found(prefix + name, status.st_size, is_tracked)
        elif os.path.lexists(folder / name / ".git"):
            for file in _from_git(folder / name, f"{prefix}{name}/", empty_folders):
                yield file if is_tracked else _Found(file.path, file.size, is_tracked=False)
        elif stat.S_ISDIR(status.st_mode) and not os.listdir(folder / name):
            empty_folders.append(prefix + name)


def _from_disk(root: Path) -> Iterator[_Found]:
    for folder, subfolders, names in os.walk(root):
        here = Path(folder)
        if here != root and "pyvenv.cfg" in names:
            subfolders.clear()
            continue
        subfolders[:] = [name for name in subfolders if name not in _TOOL_FOLDERS]
        for path in (here / name for name in (*names, *subfolders)):
            try:
                status = path.lstat()
            except FileNotFoundError:
                continue
            if stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
                yield _Found(path.relative_to(root).as_posix(), status.st_size, is_tracked=False)
