"""Asks git about the checkout."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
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


def repository_top(folder: Path) -> Path | None:
    for each in (folder, *folder.parents):
        if os.path.lexists(each / ".git"):
            return each
    return None


def in_git(folder: Path) -> bool:
    return repository_top(folder) is not None


def git(folder: Path, *words: str, env: Mapping[str, str] | None = None, stdin: str = "") -> str:
    return os.fsdecode(git_bytes(folder, *words, env=env, stdin=stdin))


def git_line(folder: Path, *words: str) -> str | None:
    """Return the one line that a command prints, or None if it fails."""
    try:
        return git(folder, *words).strip()
    except GitError:
        return None


def git_list(folder: Path, *words: str, env: Mapping[str, str] | None = None) -> list[str]:
    """Return the items that a command prints with `-z`."""
    return git(folder, *words, env=env).split("\0")[:-1]


def git_bytes(
    folder: Path, *words: str, env: Mapping[str, str] | None = None, stdin: str = ""
) -> bytes:
    """Run git, and return its output."""
    inherited = {k: value for k, value in os.environ.items() if k not in _REPOSITORY_VARIABLES}
    try:
        done = subprocess.run(
            # Or merely looking would write to the user's index.
            ["git", "--no-optional-locks", *words],
            cwd=folder,
            env={**inherited, **(env or {})},
            input=os.fsencode(stdin),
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
    """Return the variables with which git uses that index, and leaves the user's own alone."""
    settings = [os.environ.get("GIT_CONFIG_PARAMETERS", ""), *(f"'{s}'" for s in _PLAIN_INDEX)]
    return {"GIT_INDEX_FILE": str(path), "GIT_CONFIG_PARAMETERS": " ".join(settings).strip()}


def find_commit(root: Path, ref: str) -> str | None:
    return git_line(root, "rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}")


def head(root: Path) -> str | None:
    """Return HEAD's commit, or None outside git and before the first commit."""
    return git_line(root, "rev-parse", "--verify", "HEAD") if in_git(root) else None


def merge_base(root: Path, ref: str) -> str:
    """Return the commit that `--changed REF` compares with."""
    if head(root) is None:
        raise UsageError("--changed needs a git checkout with a commit", "select by pattern")
    fetch = "fetch it with its history: fetch-depth: 0 in GitHub Actions, GIT_DEPTH: 0 in GitLab"
    other = find_commit(root, ref)
    if other is None:
        raise UsageError(f"--changed: git knows no commit {ref!r}", fetch)
    if base := git_line(root, "merge-base", "HEAD", other):
        return base
    raise UsageError(f"--changed: {ref!r} and HEAD share no commit here", fetch)


def diff_names(root: Path, commit: str, ignore_submodules: str = "dirty") -> set[str]:
    """Return the tracked paths that differ from that commit. git can overlook some."""
    # Without rename detection, so that a moved file counts where it was and where it is.
    options = ("-z", "--name-only", "--no-renames", "--relative")
    return set(
        git_list(root, "diff", *options, f"--ignore-submodules={ignore_submodules}", commit, "--")
    )


@dataclass(frozen=True)
class Commits:
    """Walks the history of one repository."""

    repository: Path

    def between(self, good: str, bad: str) -> list[str]:
        """List the commits after `good` up to `bad`, oldest first, along first parents."""
        options = ("--first-parent", "--reverse")
        return git(self.repository, "rev-list", *options, f"{good}..{bad}").split()

    def parents(self, commit: str) -> list[str]:
        return git(self.repository, "rev-parse", f"{commit}^@").split()

    def merge_base(self, a: str, b: str) -> str | None:
        return git_line(self.repository, "merge-base", a, b)

    def describe(self, commit: str) -> str:
        options = ("-1", "--no-show-signature", "--format=%h %s (%an)")
        return git(self.repository, "log", *options, commit, "--").strip()
