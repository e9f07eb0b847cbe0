"""The source: what git tracks plus untracked files that it does not ignore."""

from __future__ import annotations

import os
import posixpath
import stat
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from matrixkit.source.git import git, in_git

STATE_FOLDER = ".matrixkit"
PLAN_FILE = "matrixkit-plan.json"
_MOST_LINKS = 40
_TOOL_FOLDERS = frozenset(
    (
        *(STATE_FOLDER, ".git", ".hg", ".svn", ".nox", ".tox", ".venv", "__pycache__"),
        *(".mypy_cache", ".pytest_cache", ".ruff_cache", "node_modules"),
    )
)


@dataclass(frozen=True)
class Listing:
    """Paths are from `root`, with `/`, sorted."""

    root: Path
    files: tuple[str, ...]
    # Submodules that have not been checked out.
    empty_folders: tuple[str, ...] = ()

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
            *passed, target = _way_to(unfollowed.pop(), links)
            inside = (p for p in self.files if target in (p, ".") or p.startswith(f"{target}/"))
            new = set(inside) - found
            found |= {*new, *passed}
            unfollowed += new & links.keys()
        return sorted(found)


def _way_to(path: str, links: Mapping[str, str]) -> list[str]:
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
    return [str(path) for path in glob.globfilter(paths, list(patterns), flags=flags)]


def list_source(root: Path) -> Listing:
    empty_folders: list[str] = []
    # Where git fails, walking the folder instead would ship ignored files, such as credentials.
    files = list(_from_git(root, "", empty_folders)) if in_git(root) else []
    # Records that `--output` or a download put here would give every run a new source.
    records = tuple(p.removesuffix(PLAN_FILE) for p in files if p.endswith(f"/{PLAN_FILE}"))
    files = [path for path in files if not path.startswith(records)]
    # Nothing at all means that an outer repository ignores the whole project.
    files = files or list(_from_disk(root))
    return Listing(root, tuple(sorted(set(files))), tuple(sorted(empty_folders)))


def _from_git(folder: Path, prefix: str, empty_folders: list[str]) -> Iterator[str]:
    listed = git(folder, "ls-files", "-z", "--cached", "--others", "--exclude-standard")

    @cache
    def is_behind_link(parent: str) -> bool:
        """git still lists what it tracked in a folder that a link has replaced."""
        above = posixpath.dirname(parent)
        return bool(parent) and (os.path.islink(folder / parent) or is_behind_link(above))

    for name in listed.split("\0"):
        name = name.rstrip("/")
        if name in ("", ".") or STATE_FOLDER in name.split("/"):
            continue
        if is_behind_link(name.rpartition("/")[0]):
            continue
        try:
            mode = os.lstat(f"{folder}/{name}").st_mode
        except (FileNotFoundError, NotADirectoryError):
            continue
        if stat.S_ISREG(mode) or stat.S_ISLNK(mode):
            yield prefix + name
        elif os.path.lexists(folder / name / ".git"):
            yield from _from_git(folder / name, f"{prefix}{name}/", empty_folders)
        elif stat.S_ISDIR(mode) and not os.listdir(folder / name):
            empty_folders.append(prefix + name)


def _from_disk(root: Path) -> Iterator[str]:
    for folder, subfolders, names in os.walk(root):
        here = Path(folder)
        if here != root and ("pyvenv.cfg" in names or PLAN_FILE in names):
            subfolders.clear()
            continue
        subfolders[:] = [name for name in subfolders if name not in _TOOL_FOLDERS]
        for path in (here / name for name in (*names, *subfolders)):
            if path.is_symlink() or path.is_file():
                yield path.relative_to(root).as_posix()
