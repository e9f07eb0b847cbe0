"""What the JUnit, Markdown and HTML reports say about a run, before it is given a form."""

from __future__ import annotations

import html
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from msgspec.structs import replace

from matrixkit.model.cell import Cell
from matrixkit.model.result import Attempt, Result, Status
from matrixkit.model.text import counted, duration
from matrixkit.record.record import Record
from matrixkit.report import wording

Fault = Literal["code", "machine", "stopped"]
# In the order in which reports list them.
_FAULTS: dict[Fault, str] = {
    "code": "failed in the code",
    "machine": "got no result from the machine",
    "stopped": "did not get to finish",
}
# GitHub Actions obeys these if a report is printed to its log.
_WORKFLOW_COMMAND = re.compile(r"#(?=#\[)|^[^\S\n]*:(?=:)", re.MULTILINE)


def fault(result: Result) -> Fault | None:
    """Why this cell keeps the run from being green, if it does."""
    if result.status.is_failure:
        return None if result.is_excused else "code"
    if result.status in (Status.ERROR, Status.MISSING):
        return "machine"
    return "stopped" if result.status is Status.CANCELLED else None


@dataclass(frozen=True)
class Trouble:
    """One cell that is not green, or several that one fault kept from starting."""

    fault: Fault
    cells: list[Cell]
    results: list[Result]

    @property
    def first(self) -> Result:
        return self.results[0]

    @property
    def owners(self) -> list[str]:
        return list(dict.fromkeys(owner for cell in self.cells for owner in cell.settings.owners))

    @property
    def trend(self) -> str | None:
        trends = {result.trend for result in self.results}
        return "new" if "new" in trends else self.first.trend


def troubles(record: Record) -> list[Trouble]:
    """The code's faults before the machine's, and new ones before old."""
    cells = {cell.id: cell for cell in record.cells}
    found = [
        Trouble(kind, [cells[result.id] for result in group], group)
        for kind in _FAULTS
        for group in wording.grouped([r for _, r in record.rows if fault(r) == kind])
    ]
    return sorted(found, key=lambda each: (list(_FAULTS).index(each.fault), each.trend != "new"))


def findings(record: Record) -> list[str]:
    """A phrase for each kind of fault, such as `3 cells failed in the code (2 new)`."""
    found = []
    for kind, phrase in _FAULTS.items():
        trends = Counter(result.trend for _, result in record.rows if fault(result) == kind)
        if trends:
            new = f" ({trends['new']} new)" if trends["new"] else ""
            found.append(f"{counted(trends.total(), 'cell')} {phrase}{new}")
    if fixed := sum(result.trend == "fixed" for _, result in record.rows):
        found.append(f"{counted(fixed, 'cell')} fixed")
    return found


def facts(cell: Cell, result: Result) -> dict[str, str]:
    last = result.attempts[-1] if result.attempts else None
    exit_code = result.outcome.exit_code
    quarantine = cell.settings.quarantine if result.quarantined else None
    known = {
        "why": result.outcome.reason,
        "fix": result.outcome.fix,
        "cause": result.outcome.cause,
        "exit status": str(exit_code) if exit_code else None,
        "quarantine": quarantine and f"{quarantine.reason} (until {quarantine.until})",
        "history": wording.history(result),
        "owners": ", ".join(cell.settings.owners),
        "time": last and duration(result.seconds),
        "runtime": result.runtime,
        "machine": result.machine,
        "devices": last and wording.devices(last.devices),
        "log": result.log,
        "artifacts": last and last.artifacts,
    }
    return {name: value for name, value in known.items() if value}


def number(value: float) -> str:
    return f"{value:.10g}"


def defused(text: str, spell: Callable[[str], str] = lambda mark: f"&#{ord(mark)};") -> str:
    """Without workflow commands. By default for XML or HTML, where the text reads the same."""
    return _WORKFLOW_COMMAND.sub(lambda found: found[0][:-1] + spell(found[0][-1]), text)


class Excerpts:
    """The ends of a run's logs, which get shorter as there are more of them."""

    def __init__(self, record: Record, total_bytes: int) -> None:
        self._record = record
        logs = Counter(
            outcome.status.is_pass
            for _, result in record.rows
            for outcome in [a.outcome for a in result.attempts] or [result.outcome]
        )
        self._bytes_of_pass = total_bytes // 5 // max(1, logs[True])
        self._bytes_of_other = total_bytes * 4 // 5 // max(1, logs[False])

    def of(self, result: Result, attempt: Attempt | None = None) -> str:
        if attempt:
            result = replace(result, outcome=attempt.outcome, attempts=(attempt,))
        passed = result.status.is_pass
        most, room = (15, self._bytes_of_pass) if passed else (80, self._bytes_of_other)
        return _last_within(wording.excerpt(self._record, result, most, min(500, room // 2)), room)


def _last_within(lines: Sequence[str], room: int) -> str:
    kept: list[str] = []
    for line in reversed(lines):
        room -= len(defused(html.escape(line)).encode()) + 1
        if room < 0:
            break
        kept.append(line)
    return "\n".join(reversed(kept))
