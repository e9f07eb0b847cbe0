"""The parts of logs that reports quote."""

from __future__ import annotations

from collections import Counter
from pathlib import Path

from matrixkit.agent.diagnosis import DIAGNOSIS_MARK
from matrixkit.agent.log import tail
from matrixkit.judge.logs.log_tail import lines_of
from matrixkit.model.result import Attempt, Outcome, Part, Result
from matrixkit.record.record import Record
from matrixkit.report import inside, wording

_EXCERPT_BYTES = 32 << 10
_WIDTH = 200
# The evidence may be cut short in an outcome.
_RECOGNISED_LENGTH = 60
_LINES_AFTER_EVIDENCE = 2


def excerpt(record: Record, result: Result, max_lines: int) -> list[str]:
    """Return the lines around the evidence, or else the last that the cell itself printed."""
    lines = _around_evidence(result.outcome, max_lines)
    if not lines and (part := inside.deciding_part(result)):
        return of_part(record, part, max_lines)
    return _narrowed(lines or _end_of(record.file(result.log), max_lines), _WIDTH)


def of_part(record: Record, part: Part, max_lines: int, width: int = _WIDTH) -> list[str]:
    """Return the last lines of a step, service or teardown."""
    log = record.file(part.log)
    if log is None:
        return []
    start = max(0, part.log_start, part.log_end - _EXCERPT_BYTES)
    try:
        with log.open("rb") as file:
            file.seek(start)
            text = file.read(max(0, part.log_end - start)).decode(errors="replace")
    except OSError:
        return []
    return _narrowed(_last_lines(text, max_lines), width)


class Excerpts:
    """Excerpts of all of a run's logs, which get shorter as there are more of them."""

    def __init__(self, record: Record, total_bytes: int) -> None:
        self._record = record
        logs: Counter[bool] = Counter()
        for result in record.all_results:
            outcomes = [attempt.outcome for attempt in result.attempts] or [result.outcome]
            logs.update(outcome.status.is_pass for outcome in outcomes)
            logs.update(view.status.is_pass for view in inside.parts(result))
            logs[False] += bool(result.outcome.excerpt)
        self._room = {
            True: total_bytes // 5 // max(1, logs[True]),
            False: total_bytes * 4 // 5 // max(1, logs[False]),
        }

    def of(self, result: Result, attempt: Attempt | None = None) -> str:
        """Return the lines around the evidence, or else the end of the log."""
        return self.evidence((attempt or result).outcome) or self.end(result, attempt)

    def evidence(self, outcome: Outcome) -> str:
        if outcome.status.is_pass:
            return ""
        return self._fitted(_around_evidence(outcome, _most_lines(False)), is_pass=False)

    def end(self, result: Result, attempt: Attempt | None = None) -> str:
        source = attempt or result
        is_pass = source.outcome.status.is_pass
        lines = _end_of(self._record.file(source.log), _most_lines(is_pass))
        return self._fitted(lines, is_pass=is_pass)

    def of_part(self, part: Part) -> str:
        is_pass = part.status == "passed"
        lines = of_part(self._record, part, _most_lines(is_pass), 500)
        return self._fitted(lines, is_pass=is_pass)

    def _fitted(self, lines: list[str], *, is_pass: bool) -> str:
        return wording.last_that_fit(lines, self._room[is_pass])


def _most_lines(is_pass: bool) -> int:
    return 15 if is_pass else 80


def _around_evidence(outcome: Outcome, max_lines: int) -> list[str]:
    lines = lines_of("\n".join(outcome.excerpt))
    evidence = (outcome.detail or outcome.reason or "")[:_RECOGNISED_LENGTH]
    found = [at for at, line in enumerate(lines) if evidence in line]
    end = max(max_lines, found[-1] + 1 + _LINES_AFTER_EVIDENCE) if found else len(lines)
    return lines[:end][-max_lines:]


def _end_of(log: Path | None, max_lines: int) -> list[str]:
    return _last_lines(tail(log, _EXCERPT_BYTES), max_lines) if log else []


def _last_lines(text: str, max_lines: int) -> list[str]:
    lines: list[str] = []
    for raw in reversed(text.partition(DIAGNOSIS_MARK)[0].splitlines()):
        lines[:0] = lines_of(raw)
        if len(lines) == max_lines:
            break
    return lines


def _narrowed(lines: list[str], width: int) -> list[str]:
    return [wording.narrowed(line, width) for line in lines]
