"""For `crash_timeout`: whether a job that has gone silent got over its last error.

A wrong answer here ends a job that would have passed, or leaves a lost one to its timeout. So the
lines after an error are read more closely than they are to explain a failure.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from matrixkit.judge.logs import phrases
from matrixkit.judge.logs.activity import LITTLE_WORK, MUCH_WORK, Activity
from matrixkit.judge.logs.complaints import last_complaints
from matrixkit.judge.logs.findings import Finding
from matrixkit.judge.logs.log_error import Fate, LogError
from matrixkit.judge.logs.log_lines import Line

# So much work after an error shows that the job survived it. Before they come to wait for a dead
# worker, the others may do a few steps. A script may catch and print what looks uncaught.
_WORK_OF_SURVIVOR = {Fate.ENDED_WORKER: MUCH_WORK, Fate.UNCAUGHT: LITTLE_WORK}
_FATAL_LINE = re.compile(
    r"(?i:(?<![\w-])(?<!not )fatal\b(?!\W+(?:false|none|no|off|0)\W*(?:[,;]|$)))"
    r"|^[\w.]+(?:Error|Exception): |\bKilled\b|\b(?:CUDA|HIP) error: "
)
# A shell's word on a child, and a traceback that breaks off before it names its error.
_DEATH = re.compile(
    r"Aborted +\(core dumped\)|\d Aborted  |^Killed$|^Traceback \(most recent call last\):$"
)
_WAITS_FOR_PEERS = re.compile(
    r"(?i)^(?=.*\b(?:wait(?:s|ing)?|entering|blocked)\b)"
    r".*\b(?:rank|peer|worker|barrier|collective|all_?(?:reduce|gather))"
)
# pytest's dots, a word that the error was dealt with, and indented progress.
_GOES_ON = re.compile(
    r"^(?:\S+\.py )?[.sx]+ *\[ *\d+%\]$|^(?:\S+\.py )?\.[.sx]*$"
    r"|(?i:(?<!not )\b(?:handled|(?:carry|mov|go)ing on|still working)\b"
    r"|^\s+(?:step|epoch|iter(?:ation)?|batch) \d)"
)
_ABOUT_THE_ERROR = re.compile(r"(?i)fail|error|exception|could ?n|unable|\bback\b|retr|:$")
_CLOSING_LINES = 400


class Silence:
    """The output before a silence. `loose` are the lines that are in no traceback."""

    def __init__(self, lines: Sequence[Line], loose: Sequence[Line]) -> None:
        self._lines = lines
        # That is what the others say when a process has died, so it shows no work.
        self._loose = [line for line in loose if not _WAITS_FOR_PEERS.match(line.text[:400])]
        self._activity = Activity(lines, self._loose, _work_shown_by)

    def crashes(self, errors: Sequence[Finding]) -> list[Finding]:
        """List those of the errors that were not got over, or else such lines of tools."""
        if final := [each for each in errors if self._is_final(each.error)]:
            return final
        last_words = (Finding.of(each, self._lines) for each in last_complaints(self._loose, 0))
        closing = self._loose[-_CLOSING_LINES:]
        deaths = (LogError(line, Fate.MENTIONED) for line in closing if _DEATH.search(line.text))
        found = [*filter(_is_fatal_line, last_words), *map(Finding, deaths)]
        return [each for each in found if self._is_final(each.error)]

    def _is_final(self, error: LogError) -> bool:
        # Before a crash, "Resuming from step 5" is only the last thing that the program said.
        above = error.heading.rpartition("\n")[2]
        is_chance = error.fate is not Fate.CAUGHT and not _ABOUT_THE_ERROR.search(above)
        if self._activity.is_announced(error, by_heading=not is_chance):
            return False
        return self._activity.work_after(error, None) < _WORK_OF_SURVIVOR.get(error.fate, 1)


def _work_shown_by(text: str) -> int:
    return LITTLE_WORK if _GOES_ON.search(text[:400]) else phrases.work_shown_by(text)


def _is_fatal_line(found: Finding) -> bool:
    if found.rule:
        return not found.is_transient
    return bool(_FATAL_LINE.search(found.error.line.raw))
