"""The source: what git tracks plus untracked files that it does not ignore."""

from __future__ import annotations

import os
import posixpath
import stat
from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path

from matrixkit.model.errors import UsageError
from matrixkit.model.text import one_line, some
from matrixkit.source import record_files
from matrixkit.source.git import git, in_git

STATE_FOLDER = ".matrixkit"
_MAX_LINKS = 40
_WARNING_BYTES = 50 << 20
_WARNING_FILES = 10_000
TOOL_FOLDERS = frozenset(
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
        """Return that file, or the files in that folder."""
        if path == ".":
            return self.files
        # `0` comes right after `/`.
        start, end = (bisect_left(self._in_order, path + each) for each in "/0")
        return [*([path] if path in self.file_set else []), *self._in_order[start:end]]

    @cached_property
    def _in_order(self) -> list[str]:
        return sorted(self.files)

    def matching(self, patterns: Sequence[str]) -> list[str]:
        """Return the files that the globs name, or that lie in a folder that they name."""
        below = ["**" if pattern == "." else f"{pattern}/**" for pattern in patterns]
        found = glob_filter(self.files, [*patterns, *below], hidden=True)
        return sorted({*found, *(self.file_set & set(patterns))})

    def reached_by(self, patterns: Sequence[str], links: Mapping[str, str]) -> list[str]:
        """Return what `matching` gives, and all the source that the links among it lead to."""
        found = set(self.matching(patterns))
        unfollowed = list(found & links.keys())
        while unfollowed:
            *passed, target = follow_links(unfollowed.pop(), links)
            new = set(self.under(target)) - found
            found |= {*new, *passed}
            unfollowed += new & links.keys()
        return sorted(found)


def joined(*parts: str) -> str:
    return posixpath.normpath(posixpath.join(*parts))


def follow_links(path: str, links: Mapping[str, str]) -> list[str]:
    """Return the links that a path passes, then its target, which may be outside the source."""
    passed: list[str] = []
    here, ahead = ".", path.split("/")
    while ahead and len(passed) < _MAX_LINKS:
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
    """Return the paths that match. `*` stays inside one path segment and `**` crosses them."""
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
class _ListedFile:
    path: str
    size: int
    is_tracked: bool


def list_source(root: Path) -> Listing:
    empty_folders: list[str] = []
    # Where git fails, walking the folder instead would ship ignored files, such as credentials.
    from_git = list(_from_git(root, "", empty_folders)) if in_git(root) else []
    files, records = _without_records(root, from_git)
    listed = {file.path for file in files} if records else ()
    warnings = _hidden_file_warnings(root, records, listed)
    is_from_git = bool(files)
    # Nothing at all means that an outer repository ignores the whole project.
    if not is_from_git:
        files, _ = _without_records(root, list(_from_disk(root)))
    untracked = {file.path: file.size for file in files if not file.is_tracked}
    if warning := size_warning(untracked, in_git=is_from_git):
        warnings.append(warning)
    paths = tuple(sorted({file.path for file in files}))
    return Listing(root, paths, tuple(sorted(empty_folders)), frozenset(untracked), tuple(warnings))


def _without_records(root: Path, files: list[_ListedFile]) -> tuple[list[_ListedFile], set[str]]:
    """Drop records' files, which would give every run a new source. Return their folders too."""
    records = record_files.record_folders_among(file.path for file in files)
    is_record_file = partial(record_files.is_record_file, root, records=records)
    kept = [file for file in files if file.is_tracked or not is_record_file(file.path)]
    return kept, records


def _hidden_file_warnings(root: Path, records: set[str], listed: Collection[str]) -> list[str]:
    warnings = []
    for folder in sorted(records):
        rules = posixpath.join(folder, ".gitignore")
        # Rules that git tracks are the user's own.
        hidden = [] if rules in listed else record_files.hidden_beside_record(root, folder)
        hidden = [path for path in hidden if path not in listed]
        if hidden:
            warnings.append(
                f"warning: no cell sees {some(hidden, 3)}, as {rules} hides all that is beside "
                "the record there; if that is source, move it or delete that .gitignore"
            )
    return warnings


def _from_git(folder: Path, prefix: str, empty_folders: list[str]) -> Iterator[_ListedFile]:
    # A record's plan is listed even if it is ignored, to show where the records are.
    options = ("--cached", "--others", "--exclude-standard", f"--exclude=!{record_files.PLAN_FILE}")
    listed = git(folder, "ls-files", "-z", "-t", *options)

    @cache
    def is_behind_link(parent: str) -> bool:
        """Tell whether a link has replaced the folder. git still lists what it tracked there."""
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
            yield _ListedFile(prefix + name, status.st_size, is_tracked)
        elif os.path.lexists(folder / name / ".git"):
            for file in _from_git(folder / name, f"{prefix}{name}/", empty_folders):
                yield file if is_tracked else _ListedFile(file.path, file.size, is_tracked=False)
        elif stat.S_ISDIR(status.st_mode) and not os.listdir(folder / name):
            empty_folders.append(prefix + name)


def _from_disk(root: Path) -> Iterator[_ListedFile]:
    for folder, subfolders, names in os.walk(root):
        here = Path(folder)
        if here != root and "pyvenv.cfg" in names:
            subfolders.clear()
            continue
        subfolders[:] = [name for name in subfolders if name not in TOOL_FOLDERS]
        for path in (here / name for name in (*names, *subfolders)):
            try:
                status = path.lstat()
            except FileNotFoundError:
                continue
            if stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
                yield _ListedFile(
                    path.relative_to(root).as_posix(), status.st_size, is_tracked=False
                )


def size_warning(sizes: Mapping[str, int], *, in_git: bool) -> str | None:
    """Warn if the untracked files, given with sizes, are costly to copy so often."""
    total = sum(sizes.values())
    if total < _WARNING_BYTES and len(sizes) < _WARNING_FILES:
        return None
    size_of: Counter[str] = Counter()
    files_in: Counter[str] = Counter()
    for path, size in sizes.items():
        top, slash, _ = path.partition("/")
        # A large file goes by its own name, and the others by their top folder's.
        folder = f"{top}/" if slash else "./"
        is_large = size * 10 > max(total, _WARNING_BYTES)
        group = path if is_large else folder
        size_of[group] += size
        files_in[group] += 1

    def weight(group: str) -> float:
        return size_of[group] / _WARNING_BYTES + files_in[group] / _WARNING_FILES

    def described(group: str) -> str:
        if files_in[group] == 1 and group in sizes:
            return f"{group} ({_format_size(size_of[group])})"
        example = next(path for path in sizes if _is_in(path, group))
        return f"{files_in[group]:,} in {group} such as {example} ({_format_size(size_of[group])})"

    groups = sorted(size_of, key=weight, reverse=True)
    worst = [group for group in groups if weight(group) * 20 >= weight(groups[0])]
    if in_git:
        what, fix = "untracked files", "list them in .gitignore or .git/info/exclude"
    else:
        what, fix = "files", "move them out of the project, or use git and list them in .gitignore"
    return (
        f"warning: {what} ({len(sizes):,}, {_format_size(total)}) are copied for every attempt: "
        f"{some(worst, 5, described)}. To leave them out, {fix}; "
        "a container can still reach them through mounts"
    )


def _is_in(path: str, group: str) -> bool:
    return "/" not in path if group == "./" else path.startswith(group)


def _format_size(size: int) -> str:
    return f"{size / (1 << 30):.1f} GB" if size >= 1 << 30 else f"{size / (1 << 20):.1f} MB"
