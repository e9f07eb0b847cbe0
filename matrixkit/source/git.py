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
# Or the user's settings would run hooks, leave files out, and write beside their own index.
_PLAIN_INDEX = (
    "core.splitIndex=false",
    "core.fsmonitor=",
    "core.sparseCheckout=false",
    "core.ignoreStat=false",
    f"core.hooksPath={os.devnull}",
)


class GitError(UsageError):
    pass


def in_git(folder: Path) -> bool:
    return any(os.path.lexists(each / ".git") for each in (folder, *folder.parents))


def git(folder: Path, *words: str, env: Mapping[str, str] | None = None, feed: str = "") -> str:
    return os.fsdecode(git_bytes(folder, *words, env=env, feed=feed))


def git_bytes(
    folder: Path, *words: str, env: Mapping[str, str] | None = None, feed: str = ""
) -> bytes:
    """What the command prints, given `feed` as its input."""
    inherited = {k: value for k, value in os.environ.items() if k not in _REPOSITORY_VARIABLES}
    try:
        done = subprocess.run(
            # Or merely looking would write to the user's index.
            ["git", "--no-optional-locks", *words],
            cwd=folder,
            env={**inherited, **(env or {})},
            input=os.fsencode(feed),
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
    return done.stdout


def private_index(path: Path) -> dict[str, str]:
    """The variables with which git uses that index, and leaves the user's own alone."""
    settings = [os.environ.get("GIT_CONFIG_PARAMETERS", ""), *(f"'{s}'" for s in _PLAIN_INDEX)]
    return {"GIT_INDEX_FILE": str(path), "GIT_CONFIG_PARAMETERS": " ".join(settings).strip()}


def head(root: Path) -> str | None:
    """None outside git, and before the first commit."""
    try:
        return git(root, "rev-parse", "--verify", "HEAD").strip() if in_git(root) else None
    except GitError:
        return None


def merge_base(root: Path, ref: str) -> str:
    """The commit that `--changed REF` compares with."""
    if head(root) is None:
        raise UsageError("--changed needs a git checkout with a commit", "select by pattern")
    fetch = "fetch it with its history; in GitHub Actions, check out with fetch-depth: 0"
    try:
        other = git(root, "rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}").strip()
    except GitError:
        raise UsageError(f"--changed: git knows no commit {ref!r}", fetch) from None
    try:
        return git(root, "merge-base", "HEAD", other).strip()
    except GitError:
        raise UsageError(f"--changed: {ref!r} and HEAD share no commit here", fetch) from None


def diff_names(root: Path, commit: str) -> set[str]:
    """The tracked paths that git sees as differing from that commit. It can overlook some."""
    # Without rename detection, so that a moved file counts where it was and where it is.
    options = ("-z", "--name-only", "--no-renames", "--relative", "--ignore-submodules=dirty")
    return set(git(root, "diff", *options, commit, "--").split("\0")[:-1])
