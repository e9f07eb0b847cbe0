"""A frozen source, together with the commit that it is and how it differs from that."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from matrixkit.source.differences import Differences, frozen_differences
from matrixkit.source.frozen import Files, freeze
from matrixkit.source.listing import Listing
from matrixkit.source.revision import Repositories, Revision, write_history


@dataclass(frozen=True)
class Tree:
    files: Files
    commit: str | None
    # Works out how it differs from the commit, which takes a look at every file.
    differences: Callable[[], Differences] = Differences
    absent_submodules: tuple[str, ...] = ()


def work_tree(listing: Listing, commit: str | None) -> Tree:
    files = freeze(listing)
    return Tree(files, commit, partial(frozen_differences, listing.root, files, commit))


def tree_at(
    repositories: Repositories,
    revision: Revision | None,
    alter: Callable[[Path], Differences] = lambda _: Differences(),
    converted: Collection[str] | None = None,
) -> Tree:
    """Export and freeze a revision. `alter` may change the exported folder, and says how."""
    with tempfile.TemporaryDirectory(prefix="matrixkit-") as scratch:
        folder = Path(scratch)
        absent = repositories.export(revision, folder, converted) if revision else []
        differences = alter(folder)
        files = freeze(_everything_in(folder))
    return Tree(files, revision.commit if revision else None, lambda: differences, tuple(absent))


def with_history(files: Files, revision: Revision) -> Files:
    with tempfile.TemporaryDirectory(prefix="matrixkit-") as scratch:
        name = write_history(revision, Path(scratch))
        both = freeze(_everything_in(Path(scratch)), onto=files)
    return replace(both, identity=f"{files.digest}+{name}")


def _everything_in(root: Path) -> Listing:
    files, empty = [], []
    for folder, subfolders, names in os.walk(root):
        for path in (Path(folder, name) for name in (*subfolders, *names)):
            relative = path.relative_to(root).as_posix()
            if path.is_symlink() or path.is_file():
                files.append(relative)
            elif not os.listdir(path):
                empty.append(relative)
    return Listing(root, tuple(sorted(files)), tuple(sorted(empty)))
