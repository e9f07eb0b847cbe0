"""Running the mixed states that `blame` asks for. Trials enter no history, and prune nothing."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from msgspec import structs

from matrixkit.agent.log import tail
from matrixkit.explain.bisect import Answer
from matrixkit.explain.commits import Commits
from matrixkit.explain.restore import Restored, Restorer
from matrixkit.explain.state import State
from matrixkit.model.errors import MatrixkitError
from matrixkit.model.result import Result
from matrixkit.record.record import Record
from matrixkit.run.packages import canonical

_CONFLICTING = re.compile(r"The user requested \(constraint\) ([\w.-]+)==")


@dataclass(frozen=True)
class Trial:
    title: str
    answer: Answer
    evidence: str
    record: Record | None


@dataclass
class Trials:
    restorer: Restorer
    run: Callable[[Restored], Record]
    started: Callable[[int, str], None]
    ended: Callable[[Trial], None]
    # Models are held to a revision only where the cell is offline.
    offline: bool
    done: list[Trial] = field(default_factory=list)

    @property
    def evidence(self) -> str:
        return self.done[-1].evidence

    def commits(self, state: State) -> Commits:
        repo = state.settings["repo"] if state.pinned else None
        return Commits(self.restorer.repositories.find(repo, state.code.commit).repository)

    def attempt(self, state: State, title: str) -> Answer:
        self.started(len(self.done) + 1, title)
        try:
            record = self._run(state)
        except MatrixkitError as error:
            trial = Trial(title, Answer.UNKNOWN, error.problem, None)
        else:
            result = record.rows[0][1]
            trial = Trial(title, self._answer(result), result.outcome.reason or "it passed", record)
        self.done.append(trial)
        self.ended(trial)
        return trial.answer

    def _run(self, state: State) -> Record:
        while True:
            restored = self.restorer.restore(state)
            settings = restored.cell.settings
            # A retry would hide the very flakiness that must be seen.
            settings = structs.replace(settings, retries=0, quarantine=None, skip=None)
            settings = structs.replace(settings, offline=settings.offline or self.offline)
            cell = structs.replace(restored.cell, settings=settings, defect=None)
            record = self.run(replace(restored, cell=cell))
            # Where the source itself pins another version, that version is part of the source.
            if not (overruled := _conflicts(record) & state.held_packages.keys()):
                return record
            state = replace(
                state, packages={n: p for n, p in state.packages.items() if n not in overruled}
            )

    def _answer(self, result: Result) -> Answer:
        if result.status.is_pass:
            return Answer.PASSES
        unbuilt = result.outcome.cause == "setup" != self.restorer.occasion.result.outcome.cause
        return Answer.FAILS if result.status.is_failure and not unbuilt else Answer.UNKNOWN


def _conflicts(record: Record) -> set[str]:
    result = record.rows[0][1]
    log = record.file(result.log) if result.status.is_failure else None
    names = _CONFLICTING.findall(tail(log, 64 << 10)) if log else []
    return {canonical(name) for name in names}
