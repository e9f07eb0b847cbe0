"""Choosing, among the errors in a log, the one that began the failure.

An error is passed over if it only follows from another, or if the program went on after it.
A traceback or a crash goes before a tool's line, and that before the words of a peer or launcher.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cached_property

from matrixkit.judge.frames import is_users
from matrixkit.judge.logs import phrases, rules
from matrixkit.judge.logs.activity import LITTLE_WORK, MUCH_WORK, SOME_WORK, Activity
from matrixkit.judge.logs.chains import first_of_each_chain
from matrixkit.judge.logs.complaints import BUILD_FAILED, compiler_error, last_complaints
from matrixkit.judge.logs.crashes import read_crashes
from matrixkit.judge.logs.explanations import explained
from matrixkit.judge.logs.findings import Finding
from matrixkit.judge.logs.last_crash import Silence
from matrixkit.judge.logs.log_error import Fate, LogError
from matrixkit.judge.logs.log_lines import Line
from matrixkit.judge.logs.outages import trouble_in
from matrixkit.judge.logs.precedence import earliest, is_general, most_telling
from matrixkit.judge.logs.pytest_output import read_pytest
from matrixkit.judge.logs.run_order import in_run_order
from matrixkit.judge.logs.tracebacks import read_tracebacks

_FATAL = (Fate.UNCAUGHT, Fate.ENDED_WORKER, Fate.FAILED_TEST)
# Of more errors than twice this, only the first and the last are weighed.
_MOST_ERRORS = 150
# A launcher's or a build tool's last words lie in so many lines.
_CLOSING_LINES = 400
_BY_LAUNCHER = re.compile(r"Signal \d+ \(SIG(?!TERM)\w+\) received|failed \(exitcode: ")
_PLAINLY_AN_ERROR = re.compile(r"^(?:ERROR|FATAL|error|fatal|E):|^[\w.]+Error: ")
# A check is about a result. A script also says FAILED of a command that met a fault.
_ABOUT_A_RESULT = re.compile(r"(?i)accura|loss|score|expect|check|toleran|threshold|\d\.\d")
_NOT_FOUND = ("ImportError", "ModuleNotFoundError", "OSError", "FileNotFoundError")
_CLEAN_UP = re.compile(r"_*(?:clean_?up|tear_?down|shut_?down|close|exit)")
# matrixkit's own lines.
_HEADING = re.compile(r"--- (?:worker \d+|step .*|teardown) ---")
_FAREWELL = re.compile(
    r"(?i).{0,60}\b(?:cleaning up|shut(?:ting)? ?down|stopp(?:ed|ing)|exiting)\W*$"
)
_OUT_OF_MEMORY = re.compile(r"\boom[-_]kill")


class LogErrors:
    """The errors in a log."""

    def __init__(self, lines: Sequence[Line]) -> None:
        self._lines = lines
        of_tests, others = read_pytest(lines)
        raised = first_of_each_chain(read_tracebacks(others))
        traced = [error for error in raised if error.fate is not Fate.MENTIONED]
        self._loose = _outside(traced, others)
        self._activity = Activity(lines, self._loose)
        errors = in_run_order([*of_tests, *traced, *read_crashes(self._loose)], lines)
        errors = [error for error in errors if error.fate is not Fate.IGNORED]
        if len(errors) > 2 * _MOST_ERRORS:
            errors = [*errors[:_MOST_ERRORS], *errors[-_MOST_ERRORS:]]
        self._all = [Finding.of(error, lines) for error in errors]
        self._consequences = [each for each in self._all if each.is_consequence]
        self._causes = [each for each in self._all if not each.is_consequence]

    def first(self) -> Finding | None:
        """Find what began the failure of a job that has ended."""
        found = self._first()
        if found is None or found.blames_code:
            return found
        return self._hidden_by(found) or found

    def first_uncaught(self) -> Finding | None:
        """Find the first error that ended a process, a thread or a test."""
        fatal = [each for each in self._causes if each.error.fate in _FATAL]
        found = earliest([each for each in fatal if not self._activity.is_recovered(each.error)])
        return found and explained(found, self._lines, self._all)

    def last_crash(self) -> Finding | None:
        """Find a traceback or a fatal error after which a job, now silent, did no more work."""
        final = Silence(self._lines, self._loose).crashes(self._all)
        found = earliest([each for each in final if not each.is_consequence] or final)
        return found and explained(found, self._lines, self._all)

    def last_line(self) -> Line | None:
        """Find the last line that says something, for a log that shows no error."""
        with_words = [line for line in self._loose[-_CLOSING_LINES:] if re.search(r"\w", line.text)]
        with_words = [line for line in with_words if not _HEADING.fullmatch(line.text)]
        own = [line for line in with_words if _is_programs_own(line)]
        own = [line for line in own if not line.text.startswith((" ", "Exception ignored"))]
        own = [line for line in own if not _FAREWELL.match(line.text)]
        return next(reversed(own or with_words or self._lines), None)

    def has_assertion_after(self, index: int) -> bool:
        later = [each.error for each in self._all if each.error.line.index > index]
        return any(phrases.ASSERTION.match(error.title) for error in later)

    def _first(self) -> Finding | None:
        found = earliest([each for each in self._causes if self._stands(each)])
        found = found or self._by_tools or self._by_consequences()
        return found and explained(found, self._lines, self._all)

    def _stands(self, found: Finding) -> bool:
        """Whether the program did not get over this error."""
        error = found.error
        if error.fate is Fate.FAILED_TEST:
            return True
        later = next((each for each in self._causes if each.error.line.index > error.last), None)
        if later and _is_beside_the_point(found, later):
            return False
        if error.fate is Fate.CAUGHT:
            return not self._went_on_after_catching(found)
        is_recovered = self._activity.is_recovered(error)
        if error.fate is Fate.ENDED_WORKER and not (is_recovered and error.line.source):
            return True
        work = self._activity.work_after(error, later.error.first if later else None)
        if is_recovered:
            return later is None and work < LITTLE_WORK
        if later and found.blames_code and later.error.title.startswith("FileNotFoundError"):
            # A script went on without what the failed command should have written.
            return work < MUCH_WORK or not _is_side_work(error)
        if work < (1 if later and _is_side_work(error) else MUCH_WORK):
            return True
        if later:
            is_own = any(is_users(frame.path) for frame in error.all_frames[-1:])
            is_fault = found.blames_code and (is_own or not _is_side_work(error))
            return is_fault and not later.blames_code
        # Nothing else was raised. The work that went on may have been another process's.
        if self._killed and self._killed.line.index > error.last:
            return False
        is_noticed = any(each.error.first > error.last for each in self._consequences)
        return is_noticed or (found.blames_code and not self._by_tools)

    def _went_on_after_catching(self, found: Finding) -> bool:
        error = found.error
        later = [each for each in self._all if each.error.line.index > error.last]
        ends = (each for each in later if each.error.fate in _FATAL or each.is_consequence)
        end = next(ends, None)
        if end and end.error.fate is Fate.FAILED_TEST and not end.is_consequence:
            # Tests provoke errors that are caught and logged.
            return True
        work = self._activity.work_after(error, end.error.first if end else None)
        if self._activity.is_announced(error):
            return work > 0 or any(not each.is_consequence for each in later)
        if end is None or end.is_consequence or (found.blames_code and not end.blames_code):
            return work >= SOME_WORK
        return work >= LITTLE_WORK

    @cached_property
    def _last_consequences(self) -> list[Finding]:
        is_near = self._activity.is_near_the_end
        return [
            each
            for each in self._consequences
            if each.error.fate is Fate.FAILED_TEST or is_near(each.error.last)
        ]

    @cached_property
    def _by_tools(self) -> Finding | None:
        """Look among the lines that are in no traceback."""
        # What follows a launcher's or a peer's traceback is about that.
        end = min((each.error.first for each in self._last_consequences), default=len(self._lines))
        before = [line for line in self._loose if line.index < end]
        closing = self._lines[-_CLOSING_LINES:]
        if any(BUILD_FAILED.search(line.text) for line in closing) and (
            compiler := compiler_error(before)
        ):
            return Finding.of(compiler, self._lines)
        complaints = self._classified(last_complaints(before))
        found = most_telling([each for each in complaints if not each.is_consequence])
        if found is None or (found.rule is None and is_general(found.error.title)):
            earlier = self._classified(last_complaints(before, 2 * MUCH_WORK))
            causes = [each for each in earlier if each.blames_code and not each.is_consequence]
            # Further back, take any only if something is known to have failed without a word.
            if found or not (complaints or self._last_consequences):
                causes = [each for each in causes if _PLAINLY_AN_ERROR.search(each.error.title)]
            found = most_telling(causes) or found
        if found and (below := self._traceback_below(found.error.line)):
            return below
        # Libraries log errors that do no harm, so a vague one does not outweigh a death.
        is_vague = found and not (found.rule or phrases.DEFINITE.search(found.error.title))
        return None if is_vague and self._killed else found

    def _traceback_below(self, line: Line) -> Finding | None:
        below = (each for each in self._causes if each.error.first == line.index + 1)
        return next((each for each in below if each.blames_code), None)

    def _classified(self, errors: list[LogError]) -> list[Finding]:
        return [Finding.of(error, self._lines) for error in errors]

    @cached_property
    def _killed(self) -> LogError | None:
        """The word that a process was killed. A launcher gives the first such process last."""
        killed = [each.error for each in self._last_consequences[::-1]]
        killed += [LogError(line, Fate.MENTIONED) for line in self._loose[-_CLOSING_LINES:]]
        killed = [each for each in killed if phrases.KILLED.search(each.title)]
        killed.sort(key=lambda each: bool(_OUT_OF_MEMORY.search(each.title)))
        return _from_its_words(killed[-1]) if killed else None

    def _by_consequences(self) -> Finding | None:
        """With no sure cause, take what comes nearest to one."""
        if self._killed:
            return Finding.of(self._killed, self._lines)
        last = self._last_consequences
        if silent := self._last_words_of_a_worker(last[0].error.first if last else None):
            return silent
        closing = self._loose[-_CLOSING_LINES:]
        if last:
            before = [line for line in closing if line.index < last[0].error.first]
            said = self._classified([*last_complaints(before), *last_complaints(closing)])
        else:
            said = self._classified(last_complaints(closing))
        peers = [each for each in (*last, *said) if each.blames_peer]
        if peers:
            return next((each for each in peers if each.rule), peers[0])
        summaries = [line for line in closing if _BY_LAUNCHER.search(line.text)]
        if summaries and (message := _exit_message(closing, summaries[0])):
            return Finding(LogError(message, Fate.MENTIONED))
        for found in self._causes if last else []:
            if found.blames_code and not self._activity.is_announced(found.error):
                return found
        if summaries:
            return Finding(_from_its_words(LogError(summaries[-1], Fate.MENTIONED)))
        return next(iter(last), None)

    def _last_words_of_a_worker(self, end: int | None) -> Finding | None:
        """Find an error after which only other processes went on, until they missed this one."""
        for found in reversed(self._causes):
            error = found.error
            is_silent = self._activity.work_after(error, end, others=0) < MUCH_WORK
            if is_silent and found.blames_code and not self._activity.is_announced(error):
                return found
        return None

    def _hidden_by(self, fault: Finding) -> Finding | None:
        """Find a failure of the code, with no error of its own, that the machine's would excuse."""
        start = fault.error.first
        for earlier in (each for each in self._consequences if each.error.last < start):
            is_test = earlier.error.fate is Fate.FAILED_TEST
            if is_test or (earlier.error.fate in _FATAL and not earlier.blames_peer):
                found = LogErrors(self._lines[:start])._first()
                return found if found and found.blames_code else None
        if fault.error.fate is Fate.FAILED_TEST:
            return None
        if found := self._before_reporting(fault):
            return found
        for line in self._loose:
            is_check = bool(phrases.FAILED_CHECK.match(line.text)) and line is not fault.error.line
            if line.index > start:
                is_check = is_check and bool(_ABOUT_A_RESULT.search(line.text))
            if is_check and not _is_about_the_machine(line.text):
                return Finding(LogError(line, Fate.MENTIONED))
        return None

    def _before_reporting(self, fault: Finding) -> Finding | None:
        """If it was a script's upload or clean-up that met the fault, look before that."""
        start = fault.error.first
        above = self._lines[max(0, start - 6) : start]
        reporting = [line for line in above if phrases.REPORTING.search(line.text)]
        found = LogErrors(self._lines[: reporting[0].index])._first() if reporting else None
        return found if found and found.blames_code else None


def _outside(traced: list[LogError], lines: list[Line]) -> list[Line]:
    """Leave out the lines of tracebacks. Another writer's may lie among them."""
    taken = {(at, each.line.source) for each in traced for at in range(each.first, each.last + 1)}
    return [line for line in lines if (line.index, line.source) not in taken]


def _is_beside_the_point(found: Finding, later: Finding) -> bool:
    """Whether it is clean-up, or a library's look for a file, printed before the real error."""
    error, title = found.error, later.error.title
    is_caught = error.fate is Fate.CAUGHT or "Exception in thread" in error.heading
    is_same_writer = error.line.source == later.error.line.source
    if not (is_caught and is_same_writer and error.frames and later.error.fate in _FATAL):
        return False
    if is_general(title) or "NoneType" in title or not found.blames_code:
        return False
    is_library = not any(is_users(frame.path) for frame in error.all_frames)
    is_look = is_library and error.title.startswith(_NOT_FOUND)
    return is_look or (later.blames_code and bool(_CLEAN_UP.match(error.frames[0].function)))


def _is_side_work(error: LogError) -> bool:
    """Whether it came of a thread or an import, which a program may well do without."""
    if "Exception in thread" in error.heading:
        return True
    return any(frame.code.startswith(("import ", "from ")) for frame in error.frames[-1:])


def _exit_message(lines: list[Line], summary: Line) -> Line | None:
    """Find what a rank printed just before it exited, as `sys.exit("no data")` does."""
    own = [line for line in lines if line.index < summary.index]
    own = [line for line in own if not phrases.is_consequence(line.text)][-1:]
    if not own or "exitcode: -" in summary.text or not _is_programs_own(own[0]):
        return None
    has_words = re.search(r"[a-z]{2} [a-z]{2}", own[0].text)
    return own[0] if has_words and phrases.may_go_on(own[0].text) else None


def _is_programs_own(line: Line) -> bool:
    """Whether the line is no warning, and no word of a launcher, a tracker or `set -x`."""
    text = line.text
    is_aside = phrases.is_warning(line.prefix, text) or text.startswith(("wandb: ", "+ ", "++ "))
    return not (is_aside or phrases.is_consequence(text))


def _from_its_words(error: LogError) -> LogError:
    """Leave out the label that torchrun's table has before them."""
    if label := re.match(r" *traceback : ", error.line.text):
        error.column = label.end()
    return error


def _is_about_the_machine(text: str) -> bool:
    return bool(phrases.FETCHING.search(text) or trouble_in(text) or rules.matching(text))
