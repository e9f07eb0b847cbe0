"""Which one difference from the last pass broke a cell."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from msgspec import structs

from matrixkit.config.layer import SCRIPTS
from matrixkit.explain.commit_search import CommitSearch, name_of
from matrixkit.explain.failure_matching import is_same_failure, is_same_kind
from matrixkit.explain.search import (
    Answer,
    NoCulpritError,
    Search,
    Trial,
    WholeCellNeededError,
    bisect,
)
from matrixkit.explain.state import BUILD_KEYS, State, by_item, changes_of_kind, package_changes
from matrixkit.model.change import Change, Kind
from matrixkit.model.declaration import Scope
from matrixkit.model.errors import MatrixkitError
from matrixkit.model.settings import SETTINGS
from matrixkit.model.text import counted, some

# These decide whether and when a cell is run or reported, not how it ends.
_IRRELEVANT = {
    name
    for name, setting in SETTINGS.items()
    if setting.blameless or setting.scope in (Scope.SELECTION, Scope.REPORT)
} - {"needs"}
# Cheapest first: the later ones repeat set-up.
_ORDER: tuple[Kind, ...] = ("setting", "model", "image", "commit", "package")
_NEWEST = "its newest release"
# Settings that are undone one by one, where they cannot be bisected.
_MOST_UNDONE = 4


@dataclass(frozen=True)
class Finding:
    culprit: Change | None
    reason: str

    def with_remark(self, remark: str) -> Finding:
        return replace(self, reason=self.reason + remark)

    def as_json(self) -> dict[str, object]:
        return {"culprit": self.culprit and self.culprit.as_json(), "reason": self.reason}


@dataclass
class Blame:
    good: State
    bad: State
    search: Search
    # What differs between the two runs' machines, which no trial can swap.
    host_changes: Sequence[Change] = ()

    def __post_init__(self) -> None:
        good, bad = self.good, self.bad
        self.good, self.bad = _with_versions_from(good, bad), _with_versions_from(bad, good)

    def find(self) -> Finding:
        """Raises WholeCellNeededError, if the search runs only some tests."""
        try:
            self._confirm_ends()
            return self._narrowed(self._culprit(is_source_changed=bool(self._changes("commit"))))
        except NoCulpritError as error:
            return Finding(None, str(error))
        except MatrixkitError as error:
            return Finding(None, f"the search cannot go on: {error.problem}")

    def _narrowed(self, found: Finding) -> Finding:
        """Name the step or service, if only one of them changed."""
        items = by_item(found.culprit, self.good, self.bad) if found.culprit else []
        return replace(found, culprit=items[0]) if len(items) == 1 else found

    def _culprit(self, *, is_source_changed: bool) -> Finding:
        kind, before, also = self._culprit_kind()
        if kind == "commit":
            # Old code with a new setting never existed, nor the reverse: either can fail by itself.
            newer = self._apply(before, self._changes("setting"))
            if newer != before:
                return self._separate_from_commits(before, newer, "setting")
            return self._bisect_commits(before).with_remark(also)
        found = self._bisect_changes(self._changes(kind), before).with_remark(also)
        assert found.culprit
        if not is_source_changed or self._passes_without(found.culprit):
            return found
        if not self._changes("commit"):
            remark = "; it is not the only cause, as the bad end fails without it too"
            return found.with_remark(remark)
        return self._separate_from_commits(before, self._apply(before, self._changes(kind)), kind)

    def _passes_without(self, change: Change) -> bool:
        undone = self._apply(self.bad, [change], self.good)
        return self.search.attempt(undone, f"the bad end without {change.label}") is Answer.PASSES

    def _separate_from_commits(self, older: State, newer: State, kind: Kind) -> Finding:
        """Search where two states differ in that kind, and each commit may need either one."""
        answers = []
        for state, end in ((newer, "bad"), (older, "good")):
            moved = self._apply(state, self._changes("commit"))
            answers.append(self.search.attempt(moved, f"the bad commits with the {end} {kind}s"))
            if answers[-1] is Answer.PASSES:
                # From here on, no old code is mixed in.
                self.good = moved
                return self._culprit(is_source_changed=True)
        if Answer.FAILS not in answers:
            raise NoCulpritError(
                f"the changed {kind} and source cannot be told apart: with the bad commits, "
                f"the cell cannot be built or fails in another way ({self.search.last.evidence})"
            )
        return self._bisect_commits(older, newer, kind)

    def _undo_each_setting(self, commit: str) -> Finding:
        """Find a setting at fault, as that commit may only have needed one of the others."""
        changes = self._changes("setting")
        for change in changes[:_MOST_UNDONE]:
            if self._passes_without(change):
                self.good = self._apply(self.bad, [change], self.good)
                return self._culprit(is_source_changed=False)
        raise NoCulpritError(
            f"{commit} fails with the old settings, but may only need some of the new ones "
            f"({', '.join(each.label for each in changes)}), and the commit before it does not "
            "pass with them all; name a pass with more of the new settings with --against"
        )

    def _confirm_ends(self) -> None:
        search = self.search
        answers = self._run_end(self.bad, "the bad end")
        if Answer.PASSES in answers:
            raise self._unreliable_end("the bad end passes here")
        outcomes = [trial.outcome for trial in search.trials]
        if all(is_same_kind(each, search.failure) for each in outcomes):
            search.compares_messages = is_same_failure(outcomes[0], outcomes[-1])
        if any(search.answer(trial) is not Answer.FAILS for trial in search.trials):
            raise self._unreliable_end(
                f"the bad end fails in another way here ({search.last.evidence})"
            )
        if Answer.PASSES not in self._run_end(self.good, "the good end"):
            raise self._unreliable_end(f"the good end now fails too ({search.last.evidence})")

    def _run_end(self, state: State, title: str) -> set[Answer]:
        answers = set()
        for _ in range(min(2, self.search.repeats)):
            answers.add(self.search.attempt(state, title))
            trial = self.search.last
            if self.search.only_tests and trial.outcome.cause == "no-tests":
                raise self._unreliable_end(f"{title} skips them")
            if not trial.outcome.status.judges_code:
                raise NoCulpritError(f"{title} cannot be run here: {trial.evidence}")
        if Answer.PASSES in answers and len(answers) > 1:
            raise NoCulpritError(f"the cell is flaky: {title} both passed and failed")
        return answers

    def _unreliable_end(self, seen: str) -> Exception:
        if self.search.only_tests:
            return WholeCellNeededError(f"with only those tests, {seen}")
        text = f"{seen}, so the cell is flaky, or depends on the machine or something unrecorded"
        if gaps := self.search.last.gaps:
            text += f". Not restored: {'; '.join(gaps)}"
        if hosts := [f"{c.name} went from {c.before} to {c.after}" for c in self.host_changes]:
            text += f". The two runs' machines differ: {'; '.join(hosts)}"
        return NoCulpritError(text)

    def _culprit_kind(self) -> tuple[Kind, State, str]:
        """Return the kind at fault, a state that it breaks, and a remark on that state."""
        kinds = [kind for kind in _ORDER if self._changes(kind)]
        if not kinds:
            raise NoCulpritError("nothing recorded differs between the two, so the cell is flaky")
        alone: dict[Kind, Answer] = {}
        if len(kinds) > 1:
            for kind in kinds:
                alone[kind] = self._try([kind])
                if alone[kind] is Answer.FAILS:
                    return kind, self.good, ""
        # Those that cannot be tried alone come last, and of them the one that has steps between.
        passing = [kind for kind in kinds if alone.get(kind) is Answer.PASSES]
        untested = [kind for kind in kinds if kind not in passing]
        kinds = passing + sorted(untested, key=lambda kind: kind == "commit")
        count = min(2, len(kinds))
        while count < len(kinds) and self._try(kinds[:count]) is not Answer.FAILS:
            count += 1
        *together, kind = kinds[:count]
        how = "only together with" if kind in passing else "tried on top of"
        remark = f"; {how} the changed {' and '.join(together)}" if together else ""
        return kind, self._with_kinds(together), remark

    def _try(self, kinds: Sequence[Kind]) -> Answer:
        title = f"the good end with the bad {'s and '.join(kinds)}s"
        return self.search.attempt(self._with_kinds(kinds), title)

    def _with_kinds(self, kinds: Sequence[Kind]) -> State:
        return self._apply(self.good, [each for kind in kinds for each in self._changes(kind)])

    def _changes(self, kind: Kind) -> list[Change]:
        return list(filter(self._is_suspect, changes_of_kind(kind, self.good, self.bad)))

    def _is_suspect(self, change: Change) -> bool:
        good, bad = self.good.of_cell(change.cell), self.bad.of_cell(change.cell)
        if change.kind == "package":
            return change.name in good.pinnable_packages or change.name in bad.pinnable_packages
        if change.kind == "setting":
            # A move between `run` and `steps` is one change, named for what the bad end has.
            replaced = "run" if bad.settings["steps"] else "steps"
            return change.name not in (*_IRRELEVANT, replaced)
        return True

    def _apply(self, state: State, changes: Sequence[Change], end: State | None = None) -> State:
        """Return the state with each change as that end has it; by default, the bad end."""
        end = end or self.bad
        for change in changes:
            changed = _with_change(state.of_cell(change.cell), change, end.of_cell(change.cell))
            state = state.with_cell(change.cell, changed)
        return state

    def _bisect_changes(self, changes: Sequence[Change], before: State) -> Finding:
        states = [self._apply(before, changes[:count]) for count in range(len(changes) + 1)]
        whole = counted(len(changes), f"changed {changes[0].kind}")
        first = self.search.first_bad(
            [each.label for each in changes],
            lambda count: self.search.attempt(states[count], f"{count} of {whole}"),
        )
        change, before = changes[first - 1], states[first - 1]
        passed, failed = self.search.confirm(before, states[first], change.label)
        moved = _changed_packages(passed, failed, change.cell)
        if change.kind == "package":
            installed = failed.packages_of(change.cell)
            if installed is not None and change.name not in moved:
                raise NoCulpritError(
                    f"the search led to {change.label}, but both sides had the same version of it, "
                    "so the cause is something unrecorded in set-up"
                )
            # A release that needs newer versions of others brings them, and one may be the cause.
            later = [each for each in changes[first:] if each.cell == change.cell]
            brought = [each for each in later if each.name in moved]
            title = f"only what {change.label} brings with it"
            if brought and self.search.attempt(self._apply(before, brought), title) is Answer.FAILS:
                return self._bisect_changes(brought, before)
            if change.after is None:
                installed = installed or {}
                found = installed[change.name].label if change.name in installed else None
                change = structs.replace(
                    change, after=found or failed.fetched.get(change.name, _NEWEST)
                )
            moved.pop(change.name, None)
        reason = f"it passes without this change and fails with it: {failed.evidence}"
        reason += _side_effects(moved) + self._related_changes(changes[:first], states[0])
        return Finding(change, reason)

    def _related_changes(self, changes: Sequence[Change], start: State) -> str:
        """Name the earlier changes that the last one needs in order to fail, if any."""
        *earlier, last = changes

        def with_some(count: int) -> Answer:
            title = f"{last.label} with {count} of the changes before it"
            return self.search.attempt(self._apply(start, [*earlier[:count], last]), title)

        if not earlier or with_some(0) is not Answer.PASSES:
            return ""
        good, bad = bisect(len(earlier), with_some)
        return f"; only together with the changed {' or '.join(c.label for c in earlier[good:bad])}"

    def _bisect_commits(
        self, before: State, newer: State | None = None, kind: Kind = "setting"
    ) -> Finding:
        (change,) = self._changes("commit")
        after = self._apply(before, [change])
        good, bad = before.code, after.code
        if good.commit is None or bad.commit is None or before.settings != after.settings:
            self.search.confirm(before, after, "the changed source")
            return Finding(change, "the two sources share no history in which to look further")
        commits = CommitSearch(self.search, self.search.runner.commits(before, after), after)
        either = commits
        if newer:
            either = replace(commits, state=self._apply(newer, [change]), older=after)
        good, bad = either.breaking_step(good, bad)
        remark = ""
        if newer and self.search.attempt(either.at(good), name_of(good)) is Answer.PASSES:
            commits = either
        elif newer and kind == "setting" and len(self._changes(kind)) > 1:
            return self._undo_each_setting(name_of(bad))
        elif newer:
            remark = (
                f"; it is not the only cause, unless the changed {kind} came with it: "
                "the commit before it does not pass with that"
            )
        passed, failed = self.search.confirm(commits.at(good), commits.at(bad), name_of(bad))
        reason = (
            f"it passes before and fails after {commits.describe(good, bad)}: {failed.evidence}"
        )
        found = structs.replace(change, before=good.label, after=bad.label)
        return Finding(found, reason + _side_effects(_changed_packages(passed, failed)) + remark)


def _with_change(state: State, change: Change, end: State) -> State:
    """Return one cell's state, with that one thing as the end has it."""
    if change.kind == "commit" or (change.kind, change.name) == ("setting", "ref"):
        settings = {**state.settings, "repo": end.settings["repo"]}
        return replace(state, source=end.source, pinned=end.pinned, settings=settings)
    if change.kind == "image":
        return replace(state, image=end.image)
    if change.kind == "setting" and change.name.startswith(BUILD_KEYS):
        return replace(state, image=state.image.with_build_key(change.name, end.image))
    if change.kind == "setting" and change.name in SCRIPTS:
        # A cell has exactly one of the two.
        scripts = {name: end.settings[name] for name in SCRIPTS}
        return replace(state, settings={**state.settings, **scripts})
    part = f"{change.kind}s"
    values = {k: v for k, v in getattr(state, part).items() if k != change.name}
    values |= {k: v for k, v in getattr(end, part).items() if k == change.name}
    return replace(state, **{part: values})  # type: ignore[arg-type]


def _with_versions_from(state: State, other: State) -> State:
    """Add the versions that only the other end has, so that no mix of the two gets today's."""
    packages = dict(state.packages)
    # With none listed, as when set-up failed, today's versions are the very suspects.
    borrowed = other.pinnable_packages if packages else {}
    for name, theirs in borrowed.items():
        # A version only limits what is installed anyway, but a URL would be installed.
        if name in packages or not theirs.url:
            packages[name] = structs.replace(packages.get(name, theirs), preinstalled=False)
    # A cell that only the other end needs is run once `needs` is swapped.
    needs = dict(other.needs)
    for need, own in state.needs.items():
        needs[need] = _with_versions_from(own, other.needs.get(need, own))
    return replace(state, packages=packages, models={**other.models, **state.models}, needs=needs)


def _changed_packages(before: Trial, after: Trial, need: str | None = None) -> dict[str, Change]:
    """Return the packages that in fact differ, whatever was asked for."""
    old, new = before.packages_of(need), after.packages_of(need)
    if old is None or new is None:
        return {}
    return {each.name: each for each in package_changes(old, new)}


def _side_effects(moved: dict[str, Change], most: int = 6) -> str:
    named = [f"{c.name} {c.before or '(none)'} → {c.after or '(none)'}" for c in moved.values()]
    return f"; it brings {some(named, most)}" if named else ""
