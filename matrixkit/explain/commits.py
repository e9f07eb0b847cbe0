"""The line of commits between a good source and a bad one."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from matrixkit.source.git import GitError, git


@dataclass(frozen=True)
class Commits:
    repository: Path

    def between(self, good: str, bad: str) -> list[str]:
        """List the commits after `good` up to `bad`, oldest first, along first parents."""
        options = ("--first-parent", "--reverse")
        return git(self.repository, "rev-list", *options, f"{good}..{bad}").split()

    def parents(self, commit: str) -> list[str]:
        return git(self.repository, "rev-parse", f"{commit}^@").split()

    def merge_base(self, a: str, b: str) -> str | None:
        try:
            return git(self.repository, "merge-base", a, b).strip()
        except GitError:
            return None

    def describe(self, commit: str) -> str:
        options = ("-1", "--no-show-signature", "--format=%h %s (%an)")
        return git(self.repository, "log", *options, commit, "--").strip()
