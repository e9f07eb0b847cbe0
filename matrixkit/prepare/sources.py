"""The source that each cell gets: the project's, or a revision's, with or without history."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, cached_property

from matrixkit.model.errors import UsageError
from matrixkit.model.settings import Settings
from matrixkit.source.frozen import Files
from matrixkit.source.revision import Repositories, Revision, Tree, tree_at, with_history


class Sources:
    """Ask before any cell starts, so that a bad pin stops the run before it costs anything."""

    def __init__(self, repositories: Repositories, own: Callable[[], Tree]) -> None:
        self._repositories = repositories
        self._own = own
        self._revision = cache(repositories.find)
        self._files = cache(self._make)

    @cached_property
    def own(self) -> Tree:
        return self._own()

    def commit(self, settings: Settings) -> str | None:
        """What `ref` or `repo` stands for."""
        if settings.ref is None and settings.repo is None:
            return None
        return self._revision(settings.repo, settings.ref).commit

    def files(self, settings: Settings) -> Files:
        return self._files(settings.repo, self.commit(settings), settings.git)

    def _make(self, repo: str | None, commit: str | None, history: bool) -> Files:
        if history:
            return with_history(self._files(repo, commit, False), self._history_of(repo, commit))
        if commit is None:
            return self.own.files
        tree = tree_at(self._repositories, self._revision(repo, commit))
        if tree.absent_submodules:
            raise UsageError(
                f"the submodule {tree.absent_submodules[0]} of {commit:.12} cannot be fetched",
                "check its URL in .gitmodules, the network and git's credentials",
            )
        return tree.files

    def _history_of(self, repo: str | None, commit: str | None) -> Revision:
        if (commit := commit or self.own.commit) is None:
            raise UsageError("git: true needs a git checkout with a commit", "commit, or remove it")
        return self._repositories.deepened(self._revision(repo, commit))
