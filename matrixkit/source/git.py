"""Asking git about the checkout."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Mapping
from pathlib import Path

from matrixkit.model.errors import UsageError
from matrixkit.model.text import one_line

# A git hook exports these, and they would point git at the outer repository from a submodule.
_REPOSITORY_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")


class GitError(UsageError):
    pass


def in_git(folder: Path) -> bool:
    return any(os.path.lexists(each / ".git") for each in (folder, *folder.parents))


def git(folder: Path, *words: str, env: Mapping[str, str] | None = None) -> str:
    inherited = {k: value for k, value in os.environ.items() if k not in _REPOSITORY_VARIABLES}
    try:
        done = subprocess.run(
            # Or merely looking would write to the user's index.
            ["git", "--no-optional-locks", *words],
            cwd=folder,
            env={**inherited, **(env or {})},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=False,
        )
    except FileNotFoundError:
        raise UsageError(
            f"{folder} is a git checkout, but git is not installed", "install git"
        ) from None
    if done.returncode:
        raise GitError(
            f"git {words[0]} failed: {one_line(os.fsdecode(done.stderr))}",
            f"make 'git status' work in {folder}",
        )
    return os.fsdecode(done.stdout)


def head(root: Path) -> str | None:
    """None outside git, and before the first commit."""
    try:
        return git(root, "rev-parse", "--verify", "HEAD").strip() if in_git(root) else None
    except GitError:
        return None


def changed_since(root: Path, ref: str) -> list[str]:
    """The paths that differ between the work tree and its merge base with `ref`, deleted or not."""
    if head(root) is None:
        raise UsageError("--changed needs a git checkout with a commit", "select by pattern")
    fetch = "fetch it with its history; in GitHub Actions, check out with fetch-depth: 0"
    try:
        other = git(root, "rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}").strip()
    except GitError:
        raise UsageError(f"--changed: git knows no commit {ref!r}", fetch) from None
    try:
        base = git(root, "merge-base", "HEAD", other).strip()
    except GitError:
        raise UsageError(f"--changed: {ref!r} and HEAD share no commit here", fetch) from None
    return differing_from(root, base)


def differing_from(root: Path, commit: str) -> list[str]:
    """The paths that differ between the work tree and that commit, deleted or not."""
    # Without rename detection, so that a moved file counts where it was and where it is.
    options = ("-z", "--name-only", "--no-renames", "--relative", "--ignore-submodules=none")
    differing = git(root, "diff", *options, commit, "--")
    untracked = git(root, "ls-files", "-z", "--others", "--exclude-standard")
    return sorted({name.rstrip("/") for name in (differing + untracked).split("\0") if name})
