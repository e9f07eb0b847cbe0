"""The end of a job's output, sorted into errors, secondary errors and noise."""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cached_property

from matrixkit.model.text import plain

_LONGEST_LINE = 2000
# An error's message may go on for this many more lines.
_MESSAGE_LINES = 4
# As many lines as a program prints on its way out, after its last traceback.
_LINES_AT_EXIT = 30

# What torchrun, srun, Ray, vLLM and pytest put before each line of a traceback.
_PREFIX = re.compile(
    r"(?:\[[^\]]{0,60}\]:? ?|\([^)]{0,80}\) ?|\d{1,4}: |E {3,}|ERROR \d\d-\d\d [\d:.]+ ){0,5}"
)
_EXCEPTION = re.compile(r" {0,6}(?:[\w.]*(?:Error|Exception|Timeout)(?::|$)|what\(\):|Failed: )")
_ASSERTION = re.compile(r"AssertionError\b|assert |.*\bAssertion .* failed")
# These only pass on a failure that was reported above them, or that another rank had.
_SECONDARY_ERROR = re.compile(
    r"ChildFailedError|CalledProcessError|ProcessRaisedException|ProcessExitedException"
    r"|SignalException|Connection (?:reset|closed) by peer|BrokenPipeError|Engine core init"
    r"|EngineDeadError|WorkerProc initialization failed|NCCL (?:error|communicator)|nccl\w+Error"
    r"|Watchdog caught collective|DataLoader worker .* exited unexpectedly|short test summary info"
)
_HARMLESS = re.compile(r"Warning:|\bWARNING\b|^(?:SKIPPED|XFAIL) |(?i:falling back)")
_RECOVERY = re.compile(r"(?i)\b(?:retrying|retried|recovered|succeeded)\b")
# A script's own check. pytest's line, which names a test, only repeats the error above it.
_FAILED_CHECK = re.compile(r"(?i)(?!FAILED \S+\.py)(?:check |test )?fail(?:ed|ure)?\b *[:!]")
_FRAME = re.compile(r' +File ".*", line \d+')
_UNWINDING = re.compile(r" |frame #|Traceback |[IWE]\d{4} |wandb: ")
_CHAINED = "The above exception was the direct cause"


def lines_of(text: str) -> list[str]:
    """Split output into printable lines. A progress bar's carriage returns end lines too."""
    lines = (plain(line[:_LONGEST_LINE]).rstrip() for line in re.split(r"[\r\n]+", text))
    return [line for line in lines if line]


def shortened(line: str) -> str:
    """Keep both ends of a long line, since an error may follow an unfinished progress bar."""
    half = _LONGEST_LINE // 2
    return line if len(line) <= _LONGEST_LINE else f"{line[: half - 1]} {line[-half:]}"


class LogTail:
    """Classifies the last lines of a log. Each line is named by its index."""

    def __init__(self, lines: Sequence[str]) -> None:
        self.lines = lines
        self._unprefixed = texts = [_PREFIX.sub("", line, count=1) for line in lines]
        self.from_pytest = any(line.startswith("E   ") for line in lines)
        printed = [at for at in range(len(lines)) if not self._is_source(at)]
        self.assertions = [at for at in printed if _ASSERTION.match(texts[at])]
        self._errors = {*self.assertions, *(at for at in printed if _EXCEPTION.match(texts[at]))}
        self._secondary = {at for at in printed if _SECONDARY_ERROR.search(texts[at])}
        self._secondary -= set(self.assertions)
        # With the end of the log as a last stop.
        self._secondary_in_order = [*sorted(self._secondary), len(lines)]
        self.last_secondary = max(self._secondary, default=-1)
        self.last_recovery = max((at for at in printed if _RECOVERY.search(texts[at])), default=-1)
        # The program lived to raise this, so nothing that it printed earlier is why it failed.
        self.final = max(self._errors - self._secondary, default=None)
        start = self._start_of_chain()
        if self.final is not None and self._was_caught(self.final):
            start, self.final = self.final + 1, None
            self._errors = {at for at in self._errors if at >= start}
        self.candidates = [at for at in printed if at >= start and self._may_explain(at)]

    def is_raised(self, at: int) -> bool:
        return any(at - back in self._errors for back in range(_MESSAGE_LINES + 1))

    def continued_after(self, at: int) -> bool:
        """Whether the job went on after that line, to say more than a dying program does."""
        end = self._next_secondary(at)
        if self.last_recovery >= at or _count_between(self._failed_checks, at, end):
            return True
        is_traced = self.from_pytest or self._first_frame < at
        return not is_traced and _count_between(self._ordinary, at, end) > _MESSAGE_LINES

    # Worked out once, as every line of a long log may be a candidate.
    @cached_property
    def _ordinary(self) -> list[int]:
        lines = enumerate(self._unprefixed)
        return [at for at, line in lines if at not in self._errors and not _UNWINDING.match(line)]

    @cached_property
    def _failed_checks(self) -> list[int]:
        return [at for at in self._ordinary if _FAILED_CHECK.match(self._unprefixed[at])]

    @cached_property
    def _first_frame(self) -> int:
        frames = (at for at, line in enumerate(self._unprefixed) if _FRAME.match(line))
        return next(frames, len(self.lines))

    def _next_secondary(self, at: int) -> int:
        return self._secondary_in_order[bisect_right(self._secondary_in_order, at)]

    def _may_explain(self, at: int) -> bool:
        if at in self._secondary:
            return self.final is None
        return at in self._errors or not _HARMLESS.search(self._unprefixed[at])

    def _was_caught(self, at: int) -> bool:
        """Whether that error was caught and logged, and the work continued."""
        if self.from_pytest or at in self.assertions:
            return False
        end = self._next_secondary(at)
        after = [line for line in self._unprefixed[at + 1 : end] if not _UNWINDING.match(line)]
        return len(after) > _LINES_AT_EXIT or at < self.last_recovery < end

    def _is_source(self, at: int) -> bool:
        """Whether the line is code that a traceback quotes, which may name any error."""
        if self.from_pytest and self.lines[at].startswith(("    ", "> ")):
            return True
        is_indented = self._unprefixed[at].startswith("    ")
        return at > 0 and is_indented and bool(_FRAME.match(self._unprefixed[at - 1]))

    def _start_of_chain(self) -> int:
        """Follow `raise ... from` back to the error that explains the final one."""
        start = self.final or 0
        for earlier in sorted((at for at in self._errors if at < start), reverse=True):
            if not any(_CHAINED in line for line in self.lines[earlier:start]):
                break
            start = earlier
        return start


def _count_between(positions: list[int], after: int, before: int) -> int:
    return bisect_left(positions, before) - bisect_right(positions, after)
