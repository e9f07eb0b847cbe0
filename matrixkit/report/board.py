"""What a run is doing now: a board for a terminal, and a few lines for a log."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from rich.console import Console, Group, RenderableType
from rich.text import Text

from matrixkit.agent.log import tail
from matrixkit.judge.logs.log_tail import lines_of
from matrixkit.model.result import Status
from matrixkit.model.text import duration, one_line
from matrixkit.report import wording

# Most chores are over at once, and are worth no line.
_CHORE_SHOWN_AFTER_SECONDS = 1.0
_BAR_WIDTH = 20
_MAX_REMINDED = 4
_REMINDER_WIDTH = 160


@dataclass
class Activity:
    title: str
    # A chore has none, and nor has a wait.
    log: Path | None = None
    where: str = ""
    # The part of the work that it is in, such as a cell's step.
    stage: str = ""
    started: float = field(default_factory=time.monotonic)
    _progress: str = ""
    _log_size: int = 0

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.started

    @property
    def is_worth_showing(self) -> bool:
        return self.log is not None or self.elapsed >= _CHORE_SHOWN_AFTER_SECONDS

    def say(self, progress: str) -> None:
        """Show this in place of the log's last line, until the log has a new one."""
        self._progress, self._log_size = one_line(progress), _size(self.log)

    def line(self, state: str, style: str = "cyan", *, with_log: bool = True) -> Text:
        parts = [(self.where, "cyan"), (duration(int(self.elapsed)), "dim"), (self.stage, "")]
        parts.append((self._latest() if with_log else "", "dim"))
        shown = ((f"  {text}", how) for text, how in parts if text)
        return Text.assemble((state.ljust(10), style), self.title, *shown)

    def _latest(self) -> str:
        if self.log is None or (self._progress and _size(self.log) == self._log_size):
            return self._progress
        return one_line("".join(lines_of(tail(self.log, 1024))[-1:]))


def _size(log: Path | None) -> int:
    try:
        return log.stat().st_size if log else 0
    except OSError:
        return 0


@dataclass
class Board:
    """What is running, what waits and why, and the totals so far."""

    total: int
    # Takes the place of the totals, where the run is a part of some larger work.
    caption: str = ""
    # Whether the only cell's log is being printed in view, so that its last line would be a repeat.
    is_streaming: bool = False
    tasks: dict[Hashable, Activity] = field(default_factory=dict)
    running: dict[str, Activity] = field(default_factory=dict)
    waiting: dict[str, Activity] = field(default_factory=dict)
    finished: Counter[Status] = field(default_factory=Counter)
    started: float = field(default_factory=time.monotonic)

    def render(self, console: Console) -> RenderableType:
        lines = list(islice(self._activities(), max(1, console.height - 3)))
        if self.total > 1 and not console.options.ascii_only:
            lines.append(Text.assemble(self._bar(), " ", self._totals()))
        elif self.total > 1 or self.caption:
            lines.append(self._totals())
        for line in lines:
            line.no_wrap, line.overflow = True, "ellipsis"
        return Group(*lines)

    def reminder(self) -> list[Text]:
        """Say in a few lines that the run is still going, and with what."""
        lines = list(islice(self._activities(), _MAX_REMINDED))
        for line in lines:
            line.truncate(_REMINDER_WIDTH, overflow="ellipsis")
        if self.total > 1 or self.caption or not lines:
            lines.append(Text.assemble(("progress  ", "cyan"), self._totals()))
        return lines

    def _activities(self) -> Iterator[Text]:
        for task in self.tasks.values():
            if task.is_worth_showing:
                yield task.line("preparing")
        for cell in self.running.values():
            yield cell.line("running", with_log=not self.is_streaming)
        for wait in self.waiting.values():
            yield wait.line("waiting", "yellow")

    def _bar(self) -> Text:
        done = "━" * (_BAR_WIDTH * self.finished.total() // self.total)
        colour = "red" if any(status.is_red for status in self.finished) else "green"
        return Text.assemble((done, colour), ("─" * (_BAR_WIDTH - len(done)), "dim"))

    def _totals(self) -> Text:
        counts = f"{self.finished.total()} of {self.total} done, {len(self.running)} running"
        line = Text.assemble((self.caption or counts, "bold"))
        for status, count in self.finished.items():
            line.append(f"  {count} {status.value}", wording.STYLES[status])
        line.append(f"  {duration(int(time.monotonic() - self.started))}", "dim")
        return line
