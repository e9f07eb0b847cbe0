"""A message about a run: whether it is due, what it says, and what a service must offer."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import chain
from typing import Any, Protocol

from matrixkit.model.errors import ExitCode
from matrixkit.model.result import UNANSWERED, Result
from matrixkit.model.text import counted, one_line
from matrixkit.record.record import Record
from matrixkit.report import analysis, culprits, failed_tests, wording
from matrixkit.report.analysis import Row
from matrixkit.report.failed_tests import SharedError

Body = dict[str, Any]
CHECK_URL = "check that the variable holds the whole URL of a webhook that still exists"
_MAX_ENTRIES = 8
_MAX_ERRORS = 5
_MAX_CULPRITS = 8
_MAX_NAMED = 3
_MAX_OWNERS = 20
_MAX_NOTES = 3


@dataclass(frozen=True)
class Entry:
    """Cells, or tests, that ended the same way. All text is one plain line, and may be hostile."""

    # Of the cells that are not green. An entry for tests or for a remark has none.
    count: int
    names: str
    # Such as `new · failed · code (setup)`.
    facts: str
    reason: str
    owners: tuple[str, ...]


@dataclass(frozen=True)
class Message:
    title: str
    verdict: ExitCode
    summary: tuple[str, ...]
    entries: tuple[Entry, ...]
    left_out: tuple[Entry, ...]
    # The run's id and commit.
    source: str
    link: str | None

    @property
    def shown(self) -> tuple[Entry, ...]:
        """The entries, and one more that names the owners of those that did not fit."""
        if not self.left_out:
            return self.entries
        count = sum(entry.count for entry in self.left_out)
        owners = _owners(owner for entry in self.left_out for owner in entry.owners)
        names = f"and {count} more" if count else "and more"
        return (*self.entries, Entry(count, names, "see the report", "", owners))

    def shortened(self) -> Message:
        return replace(self, entries=self.entries[:-1], left_out=self.entries[-1:] + self.left_out)


class Retry(Enum):
    NEVER = auto()
    LATER = auto()
    WITHOUT_MENTIONS = auto()


@dataclass(frozen=True)
class Refusal:
    problem: str
    fix: str | None = None
    retry: Retry = Retry.NEVER
    # The seconds that the service asked for.
    wait: float | None = None


class Service(Protocol):
    NAME: str
    MAX_BYTES: int

    def body(self, message: Message, signing_key: str | None, *, mentions: bool) -> Body: ...

    def refusal(self, status: int, reply: str) -> Refusal | None:
        """Return None only if the reply says that the message was taken."""


def is_due(when: str, record: Record, earlier: Record | None) -> bool:
    if when == "change":
        return _has_changed(record, earlier)
    return when == "always" or record.verdict is not ExitCode.GREEN


def _has_changed(record: Record, earlier: Record | None) -> bool:
    """Tell whether the red cells differ from last time. When in doubt, say that they do."""
    red = {result.id for result in record.all_results if result.is_red}
    # A cell that waited in vain adds nothing to the result of the one that it needs.
    gaps = (each for each in record.all_results if each.status in UNANSWERED)
    has_gaps = any(each.outcome.cause != "needs" for each in gaps)
    if has_gaps or (record.verdict is not ExitCode.GREEN and not red):
        return True
    failures = (failed_tests.failures_of(each) for each in record.all_results if each.is_red)
    if any(failure.trend == "new" for failure in chain.from_iterable(failures)):
        return True
    if earlier is not None:
        was_red = {result.id for _, result in earlier.rows if result.is_red}
        same_cells = {cell.id for cell in earlier.cells} <= {cell.id for cell in record.cells}
        if red != was_red & record.results.keys():
            return True
        return same_cells and record.verdict is not earlier.verdict
    for cell, result in record.rows:
        # A trend does not show that a quarantine has ended.
        may_be_new = result.trend != "still" or cell.settings.quarantine is not None
        if result.trend == "fixed" or (result.is_red and may_be_new):
            return True
    return False


def compose(record: Record, subject: str) -> Message:
    failures = [(cell, result) for cell, result in record.rows if analysis.fault(result)]
    fixed = [result.id for result in record.all_results if result.trend == "fixed"]
    warnings = [*analysis.shared_axis_values(record)[:_MAX_NOTES], *_warnings(record)]
    errors = failed_tests.shared_errors(row for row in record.rows if not row[1].is_excused)
    summary = [wording.totals(record), _counts(failures), _test_counts(errors), *warnings]
    if fixed:
        summary.append(f"fixed: {_names(fixed)}")
    if device_minutes := wording.device_minutes(record):
        summary.append(device_minutes)
    entries = _entries(failures)
    of_tests = map(_error_entry, errors[:_MAX_ERRORS])
    of_culprits = map(_culprit_entry, culprits.blamed(record)[:_MAX_CULPRITS])
    origin = record.plan.origin
    commit = f", commit {origin.commit[:12]}" if origin.commit else ""
    return Message(
        title=f"{wording.verdict(record)}: {one_line(subject, 100)}",
        verdict=record.verdict,
        summary=tuple(one_line(line) for line in summary if line),
        entries=(*of_culprits, *of_tests, *entries[:_MAX_ENTRIES], *_unproven(record)),
        left_out=entries[_MAX_ENTRIES:],
        source=one_line(f"matrixkit run {record.plan.run_id}{commit}", 100),
        link=wording.web_address(record),
    )


def _warnings(record: Record) -> list[str]:
    """Return the run's notes, without those that can wait, such as which runtime was chosen."""
    notes = record.end.notes if record.end else ()
    return [note for note in wording.run_notes(record) if note not in notes][:_MAX_NOTES]


def _fault(result: Result) -> str:
    if result.status in UNANSWERED:
        return "no result"
    return "code" if result.status.is_failure else "machine"


def _counts(failures: Sequence[Row]) -> str:
    faults = Counter(_fault(result) for _, result in failures)
    trends = Counter(result.trend for _, result in failures)
    parts = (
        (faults["code"], "from the code"),
        (faults["machine"], "from the machine"),
        (faults["no result"], "with no result"),
        (trends["new"], "new"),
        (trends["still"], "still red"),
    )
    return " · ".join(f"{count} {words}" for count, words in parts if count)


def _test_counts(errors: Sequence[SharedError]) -> str:
    if not errors:
        return ""
    rest = f"; the report has the other {len(errors) - _MAX_ERRORS}"
    return failed_tests.headline(errors) + (rest if errors[_MAX_ERRORS:] else "")


def _culprit_entry(blamed: culprits.Blamed) -> Entry:
    cells, reason = _names(blamed.cell_ids), one_line(blamed.reason, 300)
    if blamed.culprit is None:
        return Entry(0, cells, "no culprit found", reason, ())
    return Entry(0, one_line(blamed.culprit, 200), "culprit", f"it broke {cells}; {reason}", ())


def _error_entry(error: SharedError) -> Entry:
    place = f" at {one_line(error.place, 100)}" if error.place else ""
    names = [failed_tests.short_name(name, 100) for name in error.by_name]
    return Entry(
        count=0,
        names=_names(names),
        facts=" · ".join([error.size, *error.tags]),
        reason=one_line(error.message, 200) + place,
        owners=(),
    )


def _unproven(record: Record) -> Iterator[Entry]:
    if untested := analysis.untested(record):
        reason = one_line(untested[0].outcome.reason or "", 200)
        yield Entry(0, _names([each.id for each in untested]), "no test ran", reason, ())
    if flaky := list(failed_tests.flaky(record)):
        yield Entry(0, _names(flaky), "passed only when tried again", "", ())


def _entries(failures: Sequence[Row]) -> tuple[Entry, ...]:
    groups: dict[Hashable, list[Row]] = defaultdict(list)
    # New failures come first.
    for cell, result in sorted(failures, key=lambda row: row[1].trend == "still"):
        outcome = result.outcome
        error = analysis.error_key(result) or (outcome.status, outcome.cause, outcome.reason)
        groups[error, result.trend, cell.settings.owners].append((cell, result))
    return tuple(_entry(rows) for rows in groups.values())


def _entry(rows: Sequence[Row]) -> Entry:
    cell, result = rows[0]
    cause = f" ({one_line(result.outcome.cause, 30)})" if result.outcome.cause else ""
    history = one_line(wording.history(result) or "", 160) if len(rows) == 1 else None
    facts = (result.trend, result.status.value, _fault(result) + cause, history)
    return Entry(
        count=len(rows),
        names=_names([each.id for each, _ in rows]),
        facts=" · ".join(filter(None, facts)),
        reason=_reason([each for _, each in rows]),
        owners=_owners(cell.settings.owners),
    )


def _reason(group: Sequence[Result]) -> str:
    places = analysis.whereabouts(group[0])
    said = (one_line(analysis.reason_of(group), 200), one_line("; ".join(places), 200))
    return "; ".join(filter(None, said))


def _names(ids: Sequence[str]) -> str:
    named = ", ".join(one_line(each, 100) for each in ids[:_MAX_NAMED])
    rest = len(ids) - _MAX_NAMED
    return f"{named} and {counted(rest, 'other')}" if rest > 0 else named


def _owners(owners: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(one_line(owner, 60) for owner in owners))[:_MAX_OWNERS]
