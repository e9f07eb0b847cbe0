"""Running the mixed states that `blame` asks for. Trials enter no history, and prune nothing."""

from __future__ import annotations

import re
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace

from msgspec import structs

from matrixkit.agent.log import tail
from matrixkit.explain.recorded_cell import RecordedCell
from matrixkit.explain.restore import Restored, Restorer, package_gaps
from matrixkit.explain.search import Answer, Trial
from matrixkit.explain.state import State
from matrixkit.model.causes import STOPPING_CAUSES
from matrixkit.model.cell import Cell
from matrixkit.model.errors import MatrixkitError, UsageError
from matrixkit.model.requirements import canonical
from matrixkit.model.result import Outcome, Result, Status
from matrixkit.record.format import SETUP_FOLDER
from matrixkit.record.record import Record
from matrixkit.source.git import Commits, GitError

_LOG_BYTES = 256 << 10
# Their names must fit in a variable, also on Windows.
_MOST_TESTS, _MOST_CHARACTERS = 100, 20_000
_PIP_CONFLICT = re.compile(r"The user requested \(constraint\) ([\w.-]+)==")
_UV_CONFLICT = re.compile(r"No solution found when resolving(.*)", re.DOTALL)
_PIN = re.compile(r"([\w.-]+)==")
_FETCHED = re.compile(r"([A-Za-z][\w.-]*?)(?:-|==)(\d+(?:\.\d+)+(?:\.?(?:a|b|rc|post|dev)\d+)*)")
_FETCHING = re.compile(r"\s*(?:Downloading|Using cached|Processing|Successfully installed|\+) ")


@dataclass
class CellTrialRunner:
    restorer: Restorer
    execute: Callable[[Restored, tuple[str, ...]], Record]
    ended: Callable[[int, str, Trial, Answer], None]
    note: Callable[[str], None]
    # Models are held to a revision only where the cell is offline.
    offline: bool
    # Where a version is refused, the bad end's is the next to try, ahead of today's.
    bad: State
    count: int = 0
    # The trial that is under way, in words.
    current: str = ""
    # Enters the key of each set-up step. A snapshot from before the search may hold an older state
    # of something unrecorded, and the first change to cause a rebuild would be blamed for that.
    _cache_buster: str = field(default_factory=lambda: f"# search {secrets.token_hex(8)}")
    _resolved: list[tuple[State, State]] = field(default_factory=list)

    def commits(self, good: State, bad: State) -> Commits:
        repo = bad.settings["repo"] if bad.pinned else None
        for state in (bad, good):
            commits = Commits(self.restorer.repositories.find(repo, state.code.commit).repository)
            with suppress(GitError):
                commits.between(str(good.code.commit), str(bad.code.commit))
                return commits
        raise UsageError("this clone lacks the history between the two commits; fetch it")

    def run(self, state: State, title: str, only_tests: tuple[str, ...]) -> Trial:
        self.count += 1
        self.current = f"run {self.count}: {title}"
        try:
            record, gaps = self._run(state, only_tests)
        except MatrixkitError as error:
            return Trial(Outcome(status=Status.ERROR, reason=error.problem))
        ran = RecordedCell.of(record, self.restorer.original.cell.id)
        found = ran.packages or {}
        # One that is absent was not needed, as happens in a mix of the two ends.
        wanted = {name: each for name, each in state.pinnable_packages.items() if name in found}
        fetched = {} if ran.result.attempts else _fetched_versions(record)
        gaps = (*package_gaps(wanted, found), *gaps)
        of_needs = {cell_id: need.packages for cell_id, need in ran.needs.items()}
        return Trial(ran.result.outcome, ran.packages, fetched, gaps, of_needs)

    def judged(self, title: str, trial: Trial, answer: Answer) -> None:
        self.ended(self.count, title, trial, answer)

    def _run(self, asked: State, only_tests: tuple[str, ...]) -> tuple[Record, tuple[str, ...]]:
        state = next((found for each, found in self._resolved if each == asked), asked)
        while True:
            restored = self.restorer.restore(state).with_each(self._for_trial)
            record = self.execute(restored, only_tests)
            # Where the source or another package asks for another version, that comes with it.
            need, refused = refused_pins(record, state)
            if not refused:
                self._resolved.append((asked, state))
                return record, restored.gaps
            self.note(f"again, as set-up cannot have that version of {', '.join(sorted(refused))}")
            state = state.with_cell(need, self._with_other_versions(state, need, refused))

    def _with_other_versions(self, whole: State, need: str | None, refused: set[str]) -> State:
        state = whole.of_cell(need)
        bad_packages = (self.bad.needs.get(need, state) if need else self.bad).pinnable_packages
        others = {}
        for name in refused & bad_packages.keys():
            if bad_packages[name] != state.packages[name]:
                others[name] = bad_packages[name]
        if others:
            return replace(state, packages={**state.packages, **others})
        return state.without_packages(refused)

    def _for_trial(self, cell: Cell) -> Cell:
        settings = cell.settings
        is_own = cell.id == self.restorer.original.cell.id
        settings = structs.replace(
            settings,
            # A retry would hide the very flakiness that must be seen.
            retries=0,
            quarantine=None,
            skip=None,
            # So that one failure has one cause, whichever end the other settings are from.
            log_rules=self.restorer.original.settings.log_rules,
            offline=settings.offline or (self.offline and (is_own or bool(settings.models))),
            constraints=(self._cache_buster, *settings.constraints),
        )
        return structs.replace(cell, settings=settings)


def failing_tests(bad: RecordedCell) -> tuple[str, ...]:
    """Name the tests that make the cell red, if it is tests that do, and not too many."""
    tests, outcome = bad.result.tests, bad.result.outcome
    if tests is None or not 0 < tests.failed <= _MOST_TESTS or not tests.passed:
        return ()
    names = tuple(failure.name for failure in tests.failures)
    is_reason = outcome.status is Status.FAILED and any(n in (outcome.reason or "") for n in names)
    # What a stopped cell was in the middle of is no evidence. Nor can JUnit's names be asked for.
    was_stopped = outcome.cause in STOPPING_CAUSES
    are_pytests = all("::" in name for name in names) and sum(map(len, names)) < _MOST_CHARACTERS
    return names if is_reason and are_pytests and not was_stopped else ()


def refused_pins(record: Record, state: State) -> tuple[str | None, set[str]]:
    """Find packages whose pins were refused, as something asked for another version.

    They come after the needed cell in which that happened, or None for the state's own.
    """
    for result in record.all_results:
        need = result.id if result.id in state.needs else None
        if refused := _refused_in(record, result) & state.of_cell(need).pinnable_packages.keys():
            return need, refused
    return None, set()


def _refused_in(record: Record, result: Result) -> set[str]:
    log = record.file(result.log) if result.status.is_failure else None
    text = tail(log, _LOG_BYTES) if log else ""
    names = _PIP_CONFLICT.findall(text)
    if conflict := _UV_CONFLICT.search(text):
        names += _PIN.findall(conflict[1])
    return set(map(canonical, names))


def _fetched_versions(record: Record) -> dict[str, str]:
    """Read package versions from the logs of a set-up that failed before it listed them."""
    logs = sorted((record.folder / SETUP_FOLDER).glob("*.log"), key=lambda log: log.stat().st_mtime)
    versions: dict[str, str] = {}
    for log in logs:
        for line in filter(_FETCHING.match, tail(log, _LOG_BYTES).splitlines()):
            versions |= {canonical(name): version for name, version in _FETCHED.findall(line)}
    return versions
