"""Which one difference from the last pass broke a cell."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from matrixkit.explain import differences
from matrixkit.explain.bisect import Answer, narrow
from matrixkit.explain.commits import Commits
from matrixkit.explain.differences import Change, Kind
from matrixkit.explain.state import Source, State
from matrixkit.model.text import counted

# These decide whether and when a cell is run or reported, not how it ends.
_HARMLESS = frozenset(
    ("runtime", "tags", "owners", "runner", "manual", "quarantine", "only_if_changed", "skip")
) | {"retries", "infra_retries", "busy_timeout", "log_rules", "repo"}
# Cheapest first: the later ones repeat set-up.
_ORDER: tuple[Kind, ...] = ("setting", "model", "image", "commit", "package")


@dataclass(frozen=True)
class Finding:
    culprit: Change | None
    reason: str


class NoCulpritError(Exception):
    pass


class Lab(Protocol):
    @property
    def evidence(self) -> str:
        """Why the last trial ended as it did."""

    def attempt(self, state: State, title: str) -> Answer: ...

    def commits(self, state: State) -> Commits: ...


@dataclass
class Blame:
    good: State
    bad: State
    lab: Lab
    # How many times each end, and then each side of the culprit, must agree with itself.
    repeats: int = 2
    # What differs between the two runs' machines, which no trial can swap.
    host_changes: Sequence[Change] = ()

    def find(self) -> Finding:
        try:
            self._confirm_ends()
            kind, before, together = self._guilty_kind()
            found = self._within_commits(before) if kind == "commit" else self._within(kind, before)
        except NoCulpritError as error:
            return Finding(None, str(error))
        also = f"; only together with the changed {' and '.join(together)}" if together else ""
        return replace(found, reason=found.reason + also)

    def _confirm_ends(self) -> None:
        hosts = "; ".join(f"{c.name} went from {c.before} to {c.after}" for c in self.host_changes)
        machines = f". The two runs' machines differ: {hosts}" if hosts else ""
        if self._steady(self.bad, "the bad end") is Answer.PASSES:
            raise NoCulpritError(
                "the bad end passes here, so the cell is flaky, "
                f"or its failure came from the machine or something unrecorded{machines}"
            )
        if self._steady(self.good, "the good end") is Answer.FAILS:
            raise NoCulpritError(
                f"the good end now fails too ({self.lab.evidence}), so the cell is flaky, "
                f"or depends on this machine or something unrecorded{machines}"
            )

    def _steady(self, state: State, title: str, expected: Answer | None = None) -> Answer:
        for _ in range(self.repeats):
            answer = self.lab.attempt(state, title)
            if answer is Answer.UNKNOWN:
                raise NoCulpritError(f"{title} cannot be run here: {self.lab.evidence}")
            if answer is not (expected := expected or answer):
                raise NoCulpritError(f"the cell is flaky: {title} both passed and failed")
        assert expected
        return expected

    def _guilty_kind(self) -> tuple[Kind, State, list[Kind]]:
        """The kind, a passing state that it breaks, and the kinds already swapped in that."""
        kinds = [kind for kind in _ORDER if self._changes(kind)]
        if not kinds:
            raise NoCulpritError("nothing recorded differs between the two, so the cell is flaky")
        for kind in kinds if len(kinds) > 1 else ():
            swapped = self._swapped(self.good, self._changes(kind))
            if self.lab.attempt(swapped, f"the good end with the bad {kind}s") is Answer.FAILS:
                return kind, self.good, []
        state = self.good
        for number, kind in enumerate(kinds[:-1]):
            swapped = self._swapped(state, self._changes(kind))
            title = f"the good end with the bad {'s and '.join(kinds[: number + 1])}s"
            if number and self.lab.attempt(swapped, title) is Answer.FAILS:
                return kind, state, kinds[:number]
            state = swapped
        return kinds[-1], state, kinds[:-1]

    def _changes(self, kind: Kind) -> list[Change]:
        good, bad = self.good, self.bad
        if kind == "package":
            held = good.held_packages.keys() | bad.held_packages.keys()
            return [each for each in differences.of_packages(good, bad) if each.name in held]
        if kind == "setting":
            return [
                each for each in differences.of_settings(good, bad) if each.name not in _HARMLESS
            ]
        others = {"commit": differences.of_code, "image": differences.of_image}
        return list(others.get(kind, differences.of_models)(good, bad))

    def _swapped(self, state: State, changes: Sequence[Change]) -> State:
        bad = self.bad
        for change in changes:
            if change.kind == "commit":
                settings = {**state.settings, "repo": bad.settings["repo"]}
                state = replace(state, source=bad.source, pinned=bad.pinned, settings=settings)
            elif change.kind == "image":
                state = replace(state, image=bad.image)
            else:
                part = f"{change.kind}s"
                values = {k: v for k, v in getattr(state, part).items() if k != change.name}
                values |= {k: v for k, v in getattr(bad, part).items() if k == change.name}
                state = replace(state, **{part: values})  # type: ignore[arg-type]
        return state

    def _within(self, kind: Kind, before: State) -> Finding:
        # One that was only added or dropped follows whichever package needs it.
        changes = sorted(self._changes(kind), key=lambda each: None in (each.before, each.after))
        states = [self._swapped(before, changes[:count]) for count in range(len(changes) + 1)]
        first = self._first_bad(
            states,
            lambda n: f"{n} of {counted(len(changes), f'changed {kind}')}",
            [c.name for c in changes],
        )
        self._confirm(states[first - 1], states[first], changes[first - 1].name)
        reason = f"it passes without this change and fails with it: {self.lab.evidence}"
        return Finding(changes[first - 1], reason)

    def _within_commits(self, before: State) -> Finding:
        (change,) = self._changes("commit")
        after = self._swapped(before, [change])
        good, bad = before.code, after.code
        if good.commit is None or bad.commit is None or before.settings != after.settings:
            self._confirm(before, after, "the changed source")
            return Finding(change, "the two sources share no history in which to look further")
        commits = self.lab.commits(after)
        middle = [good.commit, *commits.between(good.commit, bad.commit)]
        line = list(dict.fromkeys([good, *map(Source, middle), bad]))
        while True:
            states = [_at(after, source) for source in line]
            names = [f"{source.label:.12}" for source in line]
            first = self._first_bad(states, lambda n: f"commit {names[n]}", names[1:])  # noqa: B023
            if not (branch := self._merged_branch(commits, after, line[first - 1], line[first])):
                break
            line = branch
        good, bad = line[first - 1], line[first]
        self._confirm(states[first - 1], states[first], f"commit {names[first]}")
        if good.changes or bad.changes:
            what = "the uncommitted changes" + ("" if bad.changes else " that the good run had")
        elif good.commit not in commits.parents(bad.label):
            what = f"what the good run's commit has and {bad.label:.12} lacks, or that commit"
        else:
            what = commits.describe(bad.label)
        found = replace(change, before=good.label, after=bad.label)
        return Finding(found, f"it passes before and fails after {what}: {self.lab.evidence}")

    def _merged_branch(
        self, commits: Commits, state: State, good: Source, bad: Source
    ) -> list[Source]:
        """If the first bad commit is a merge of a branch that fails by itself, that branch."""
        if bad.changes or good.commit is None or len(parents := commits.parents(bad.label)) < 2:
            return []
        if (fork := commits.fork(good.commit, parents[1])) in (None, parents[1]):
            return []
        assert fork
        line = [Source(each) for each in (fork, *commits.between(fork, parents[1]))]
        if self.lab.attempt(_at(state, line[-1]), "the merged branch") is not Answer.FAILS:
            return []
        passes = self.lab.attempt(_at(state, line[0]), "where it forked") is Answer.PASSES
        return line if passes else []

    def _first_bad(
        self, states: Sequence[State], title: Callable[[int], str], names: Sequence[str]
    ) -> int:
        good, bad = narrow(len(states) - 1, lambda n: self.lab.attempt(states[n], title(n)))
        if bad - good > 1:
            raise NoCulpritError(
                f"it is one of {', '.join(names[good:bad])}, "
                "which cannot be told apart as all but the last cannot be built or run"
            )
        return bad

    def _confirm(self, before: State, after: State, name: str) -> None:
        self._steady(before, f"just before {name}", Answer.PASSES)
        self._steady(after, f"with {name}", Answer.FAILS)


def _at(state: State, source: Source) -> State:
    return replace(state, pinned=source.commit) if state.pinned else replace(state, source=source)
