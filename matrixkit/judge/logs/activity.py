"""What a log shows of a program going on after an error."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import cached_property

from matrixkit.judge.logs import phrases
from matrixkit.judge.logs.log_error import LogError
from matrixkit.judge.logs.log_lines import Line

# Amounts of work. A line of progress counts 3, and another line at most 1.
LITTLE_WORK, SOME_WORK, MUCH_WORK = 3, 9, 18
# What another process prints says less about the one that had the error.
_OTHERS_SHARE = 0.2
# Advice, the rest of a message, and a script that goes on to its next run.
_NO_RECOVERY = re.compile(
    r"(?i)^\s|\b(?:you|please|if|can|next|remaining)\b|Exception ignored"
    r"|\b(?:because|due to|since|after)\b.{0,40}\bfail"
)
_IMPORT_ERROR = ("ImportError", "ModuleNotFoundError")


class Activity:
    """`loose` are the lines that are in no traceback, and in no report of a test."""

    def __init__(
        self,
        lines: Sequence[Line],
        loose: Sequence[Line],
        work_shown_by: Callable[[str], int] = phrases.work_shown_by,
    ) -> None:
        self._work_shown_by = work_shown_by
        self._lines = lines
        self._loose = {line.index for line in loose}

    def work_after(self, error: LogError, end: int | None, others: float = _OTHERS_SHARE) -> float:
        """Measure the work between an error and a later line, up to MUCH_WORK."""
        work = 0.0
        for at in range(error.last + 1, len(self._lines) if end is None else end):
            line = self._lines[at]
            shown = MUCH_WORK if line.follows_gap else self._work_by_line[at]
            is_own = not error.line.source or line.source == error.line.source
            work += shown if is_own else shown * others
            if work >= MUCH_WORK:
                break
        return work

    def is_near_the_end(self, index: int) -> bool:
        return sum(work > 1 for work in self._work_by_line[index:]) < SOME_WORK

    def is_recovered(self, error: LogError) -> bool:
        """Whether the lines right after the error say that the program goes on without it."""
        paths = {frame.path for frame in error.all_frames[:1]}
        # As in `python -c 'import flash_attn' || ...`
        is_probe = paths == {"<string>"} and error.title.startswith(_IMPORT_ERROR)
        return is_probe or any(map(phrases.RECOVERY.search, self._just_after(error)))

    def is_announced(self, error: LogError, *, by_heading: bool = True) -> bool:
        """Whether a caught error was logged as something to try again, or to do without."""
        above = error.heading.rpartition("\n")[2] if by_heading else ""
        if phrases.makes_light_of(above):
            return True
        is_retried = any(map(phrases.RETRY.search, [above, *self._just_after(error)]))
        return is_retried or self.is_recovered(error)

    def _just_after(self, error: LogError) -> list[str]:
        after = self._lines[error.last + 1 : error.last + 4]
        own = [line for line in after if line.source in ("", error.line.source)]
        loose = [line.text for line in own if line.index in self._loose]
        return [text for text in loose if not _NO_RECOVERY.search(text)]

    @cached_property
    def _work_by_line(self) -> list[int]:
        loose = self._loose
        return [line.index in loose and self._work_shown_by(line.text) for line in self._lines]
