"""The warning about untracked files that are costly to copy for every attempt."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from matrixkit.model.text import some

_MOST_BYTES = 50 << 20
_MOST_FILES = 10_000
_MOST_NAMED = 5


def bulk_warning(sizes: Mapping[str, int], *, in_git: bool) -> str | None:
    """`sizes` has the bytes of each source file that git does not track."""
    total = sum(sizes.values())
    if total < _MOST_BYTES and len(sizes) < _MOST_FILES:
        return None
    size_of: Counter[str] = Counter()
    files_in: Counter[str] = Counter()
    for path, size in sizes.items():
        top, slash, _ = path.partition("/")
        # A large file goes by its own name, and the others by their top folder's.
        folder = f"{top}/" if slash else "./"
        is_large = size * 10 > max(total, _MOST_BYTES)
        group = path if is_large else folder
        size_of[group] += size
        files_in[group] += 1

    def weight(group: str) -> float:
        return size_of[group] / _MOST_BYTES + files_in[group] / _MOST_FILES

    def described(group: str) -> str:
        if files_in[group] == 1 and group in sizes:
            return f"{group} ({_in_units(size_of[group])})"
        example = next(path for path in sizes if _is_in(path, group))
        return f"{files_in[group]:,} in {group} such as {example} ({_in_units(size_of[group])})"

    groups = sorted(size_of, key=weight, reverse=True)
    worst = [group for group in groups if weight(group) * 20 >= weight(groups[0])]
    if in_git:
        what, fix = "untracked files", "list them in .gitignore or .git/info/exclude"
    else:
        what, fix = "files", "move them out of the project, or use git and list them in .gitignore"
    return (
        f"warning: {what} ({len(sizes):,}, {_in_units(total)}) are copied for every attempt: "
        f"{some(worst, _MOST_NAMED, described)}. To leave them out, {fix}; "
        "a container can still reach them through mounts"
    )


def _is_in(path: str, group: str) -> bool:
    return "/" not in path if group == "./" else path.startswith(group)


def _in_units(size: int) -> str:
    return f"{size / (1 << 30):.1f} GB" if size >= 1 << 30 else f"{size / (1 << 20):.1f} MB"
