"""Which of a record's files hold a cell's output, also while its run goes on."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count, takewhile
from pathlib import Path

from matrixkit.agent.log import worker_log
from matrixkit.explain.recorded_cell import RecordedCell
from matrixkit.model.errors import UsageError, suggest
from matrixkit.model.result import Part, Result, Status
from matrixkit.model.settings import Settings
from matrixkit.model.text import counted
from matrixkit.record.format import attempt_log
from matrixkit.record.progress import Progress, Running, is_held
from matrixkit.record.record import read_result
from matrixkit.record.unfinished import unfinished_outcomes

_TEARDOWN = "teardown"


@dataclass(frozen=True)
class Wanted:
    """With none of these: the last attempt, or else the set-up."""

    attempt: int | None = None
    step: str | None = None
    service: str | None = None
    setup: bool = False
    worker: int | None = None


@dataclass(frozen=True)
class Piece:
    path: Path
    start: int
    end: int
    # What to say before it, where it is not simply the log that was asked for.
    title: str | None = None


class CellLogs:
    def __init__(self, recorded: RecordedCell, wanted: Wanted) -> None:
        _check(wanted, recorded)
        self._record = recorded.record
        self._id = recorded.cell.id
        self._run = f"run {recorded.run_id}"
        # A single worker's output is the whole log.
        self._wanted = wanted if recorded.settings.workers > 1 else replace(wanted, worker=None)
        self._is_retried = recorded.settings.retries > 0
        self._progress = Progress(self._record.folder)
        # These are as of the last call of `pieces`.
        self.result: Result | None = None
        self._is_live = False
        self._attempts = 0
        # How many attempts had begun at the first call. A follower gets the last, and all later.
        self._attempts_at_first: int | None = None

    def pieces(self) -> list[Piece]:
        """Look at the record again, and list what there is to print by now, in order."""
        record, wanted = self._record, self._wanted
        # In this order, so that nothing can be added to a log after it is taken to be whole.
        self._is_live = record.is_live and is_held(record.folder)
        self.result = read_result(record.folder, record.plan, self._id)
        logs = self._attempt_logs()
        self._attempts = len(logs)
        wanted_logs = [self._of_wanted_worker(log) for log in logs]
        if self._attempts_at_first is None:
            self._attempts_at_first = len(logs)
        # After the sizes, so that it has the end of each step whose output lies within those.
        self._progress.refresh()
        if wanted.setup:
            return self._setup_logs()
        pieces = self._setup_logs() if self._shows_setup else []
        first = wanted.attempt or max(1, self._attempts_at_first)
        for number in range(first, min(wanted.attempt or len(logs), len(logs)) + 1):
            title = None
            if number > first or pieces:
                title = f"{self._id}, attempt {number}" if number > 1 else f"{self._id} has started"
            log = wanted_logs[number - 1]
            if log and (piece := self._part_of(log, number)):
                pieces.append(replace(piece, title=title))
        if wanted == Wanted() and logs and self.result and self.result.setup_log:
            # Its machine was replaced, and set-up then failed on the new one.
            pieces += filter(None, [self._whole(self.result.setup_log, "then set-up failed")])
        return pieces

    @property
    def has_ended(self) -> bool:
        """Whether nothing will be added to what was asked for."""
        wanted = self._wanted
        if self.result or not self._is_live:
            return True
        if wanted.setup:
            return self._attempts > 0
        if wanted.step and (wanted.attempt or not self._is_retried):
            attempt = wanted.attempt or self._attempts
            seen = self._progress.steps.get((self._id, attempt, wanted.step, wanted.worker))
            if seen and seen.end is not None:
                return True
        return bool(wanted.attempt and wanted.attempt < self._attempts and not wanted.service)

    def waits(self) -> str | None:
        """Say why there is no output to follow at present."""
        if isinstance(self._progress.cells.get(self._id), Running):
            if self._wanted.service:
                return "a service's log arrives when its cell ends"
            return None
        tasks = self._progress.tasks_for(self._id)
        if self._shows_setup and any(t.log not in self._progress.ended_tasks for t in tasks):
            return None
        reason = unfinished_outcomes(self._progress, [self._id])[self._id].reason
        return f"{self._id} is waiting {reason}"

    def remarks(self, *, was_followed: bool) -> Iterator[str]:
        """Yield what a reader of the printed log would otherwise not know."""
        wanted = self._wanted
        if self._attempts > 1 and not (wanted.attempt or wanted.setup or was_followed):
            yield f"this is attempt {self._attempts}; --attempt N prints an earlier one"
        if self.result is None and not self._is_live:
            yield f"{self._run} was killed before {self._id} ended"
        elif not self.has_ended:
            doing = "is still running" if self._attempts else "is still being set up"
            yield f"{self.waits() or f'{self._id} {doing}'}; -f follows it"
        elif self.result and not self._attempts and not wanted.setup:
            yield self._never_started(self.result)

    def why_none(self) -> tuple[str, str | None]:
        """Return the problem and the fix, for a cell that has ended without the wanted log."""
        wanted, result = self._wanted, self.result
        about = f"{self._id} in {self._run}"
        if wanted.setup:
            return f"no set-up ran for {about}", "if a snapshot stood for it, run with --fresh"
        if wanted.attempt and 0 < self._attempts < wanted.attempt:
            raise UsageError(f"{about} has only {counted(self._attempts, 'attempt')}")
        if result is None:
            return f"{about} has no such log: the run was killed first", None
        if self._attempts and (wanted.step or wanted.service):
            what = f"step {wanted.step}" if wanted.step else f"service {wanted.service}"
            return f"the {what} of {about} left no log", "see the cell's own log"
        if self._attempts and wanted.worker is not None:
            return f"worker {wanted.worker} of {about} left no log", "see the cell's own log"
        if result.attempts:
            return f"the log of {about} is not in the record", "name a whole record with --from"
        fix = "name another run with --from" if result.status is Status.CANCELLED else None
        return self._never_started(result), result.outcome.fix or fix

    def _never_started(self, result: Result) -> str:
        reason = f": {result.outcome.reason}" if result.outcome.reason else ""
        return f"{self._id} in {self._run} never started ({result.status.value}{reason})"

    @property
    def _shows_setup(self) -> bool:
        return self._wanted == Wanted() and not self._attempts_at_first

    def _attempt_logs(self) -> list[Piece]:
        if self.result:
            names = (attempt.log for attempt in self.result.attempts)
        else:
            names = (attempt_log(self._id, number) for number in count(1))
        return list(filter(None, takewhile(bool, map(self._whole, names))))

    def _setup_logs(self) -> list[Piece]:
        titles = {task.log: task.title for task in self._progress.tasks_for(self._id)}
        failed = self.result.setup_log if self.result else None
        if failed and not self._wanted.setup:
            titles = {failed: titles.get(failed, "set-up")}
        elif failed:
            titles.setdefault(failed, "set-up")
        return list(filter(None, (self._whole(log, title) for log, title in titles.items())))

    def _part_of(self, log: Piece, number: int) -> Piece | None:
        wanted = self._wanted
        attempt = self.result.attempts[number - 1] if self.result else None
        if wanted.service:
            service = _named(wanted.service, attempt.services) if attempt else None
            return self._whole(service.log) if service else None
        if not wanted.step:
            return log
        if seen := self._progress.steps.get((self._id, number, wanted.step, wanted.worker)):
            return replace(log, start=seen.start, end=log.end if seen.end is None else seen.end)
        step = _named(wanted.step, (*attempt.steps, attempt.teardown)) if attempt else None
        if step and wanted.worker is not None and wanted.worker in step.worker_bytes:
            start, end = step.worker_bytes[wanted.worker]
            return replace(log, start=start, end=end)
        if step is None or step.status == "skipped" or wanted.worker is not None:
            return None
        return replace(log, start=step.log_start, end=step.log_end)

    def _of_wanted_worker(self, log: Piece) -> Piece | None:
        if self._wanted.worker is None:
            return log
        own = worker_log(log.path, self._wanted.worker)
        return self._whole(os.path.relpath(own, self._record.folder))

    def _whole(self, name: str | None, title: str | None = None) -> Piece | None:
        path = self._record.file(name)
        if path is None or not path.is_file():
            return None
        return Piece(path, 0, path.stat().st_size, title)


def _named(name: str, parts: tuple[Part | None, ...]) -> Part | None:
    return next((part for part in parts if part and part.name == name), None)


def step_names(settings: Settings) -> list[str]:
    names = [step.name for step in settings.steps]
    return [*names, _TEARDOWN] if settings.teardown else names


def _check_worker(worker: int, wanted: Wanted, recorded: RecordedCell) -> None:
    if wanted.setup or wanted.service:
        flag = "--setup" if wanted.setup else "--service"
        raise UsageError(f"{flag} has one log for all workers", "drop --worker")
    workers = recorded.settings.workers
    if not 0 <= worker < workers:
        fix = f"choose from 0 to {workers - 1}" if workers > 1 else "it has only one; drop --worker"
        raise UsageError(f"{recorded.cell.id} has no worker {worker}", fix)


def _check(wanted: Wanted, recorded: RecordedCell) -> None:
    if wanted.setup and wanted.attempt:
        raise UsageError("set-up is no part of an attempt", "drop --setup or --attempt")
    if wanted.worker is not None:
        _check_worker(wanted.worker, wanted, recorded)
    for kind, name, known in (
        ("step", wanted.step, step_names(recorded.settings)),
        ("service", wanted.service, list(recorded.settings.services)),
    ):
        if name is not None and name not in known:
            fix = suggest(name, known) if known else f"it has no {kind}s; drop --{kind}"
            raise UsageError(f"{recorded.cell.id} has no {kind} {name!r}", fix)
