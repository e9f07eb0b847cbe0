"""Which commit broke a cell."""

from __future__ import annotations

from dataclasses import dataclass, replace

from matrixkit.explain.search import Answer, NoCulpritError, Search
from matrixkit.explain.state import Source, State
from matrixkit.source.git import Commits


@dataclass(frozen=True)
class CommitSearch:
    search: Search
    commits: Commits
    # All but the code stays as it is here.
    state: State
    # What the older commits may need in its place, as when a setting changed with the code.
    older: State | None = None

    def at(self, source: Source) -> State:
        if self.state.pinned:
            return replace(self.state, pinned=source.commit)
        return replace(self.state, source=source)

    def attempt(self, source: Source, title: str) -> Answer:
        answer = self.search.attempt(self.at(source), title)
        if answer is Answer.PASSES or self.older is None:
            return answer
        second = replace(self, state=self.older).at(source)
        other = self.search.attempt(second, f"{title}, as the good end was set")
        return other if other in (Answer.PASSES, Answer.FAILS) else answer

    def breaking_step(self, good: Source, bad: Source) -> tuple[Source, Source]:
        """Find a commit and its parent, or two sources that differ by uncommitted changes."""
        assert good.commit
        assert bad.commit
        if good.commit == bad.commit:
            return good, bad
        # Not the good commit by itself: its uncommitted changes have most likely been committed.
        between = [*self.commits.between(good.commit, bad.commit), bad.commit]
        before, after = self._bisect([good, *map(Source, between), bad])
        if before == good:
            before, after = self._from_parent(good, after)
        while branch := self._merged_branch(before, after):
            before, after = self._bisect(branch)
        return before, after

    def describe(self, before: Source, after: Source) -> str:
        if after.changes:
            return "the uncommitted changes"
        if before.changes:
            return "losing the uncommitted changes that the good run had"
        return self.commits.describe(after.label)

    def _bisect(self, line: list[Source]) -> tuple[Source, Source]:
        line = list(dict.fromkeys(line))
        names = [name_of(source) for source in line]
        first = self.search.first_bad(names[1:], lambda n: self.attempt(line[n], names[n]))
        return line[first - 1], line[first]

    def _from_parent(self, good: Source, first: Source) -> tuple[Source, Source]:
        """Find what passes just before `first`, whose parent the good source need not be."""
        parents = [Source(each) for each in self.commits.parents(first.label)]
        if good in parents:
            return good, first
        if parents and self.attempt(parents[0], name_of(parents[0])) is Answer.PASSES:
            return parents[0], first
        if Source(good.commit) in parents:
            return good, first
        raise NoCulpritError(
            f"it is in the source, but {name_of(first)} fails and does not follow from the good "
            f"{name_of(good)}; name a pass of an ancestor with --against, "
            "or in a shallow clone use 'git fetch --unshallow'"
        )

    def _merged_branch(self, before: Source, after: Source) -> list[Source]:
        """Return the branch that `after` merges, if that branch fails by itself."""
        if before.changes or after.changes or before.commit is None:
            return []
        for tip in self.commits.parents(after.label):
            fork = self.commits.merge_base(before.commit, tip)
            if fork is None or fork == tip:
                continue
            branch = self.commits.between(fork, tip)
            # A branch that took in its base along the way does not lead straight from the fork.
            first_parent = self.commits.parents(branch[0])[:1]
            line = [Source(commit) for commit in first_parent + branch]
            if (
                self.attempt(line[-1], "the merged branch") is Answer.FAILS
                and self.attempt(line[0], "where it forked") is Answer.PASSES
            ):
                return line
        return []


def name_of(source: Source) -> str:
    if source.commit is None:
        return source.label
    return f"commit {source.commit:.12}" + (" with uncommitted changes" if source.changes else "")
