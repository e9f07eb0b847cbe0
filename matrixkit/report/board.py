"""The live board: what is running, what waits and why, and the totals so far."""

from __future__ import annotations

import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from rich.console import Group, RenderableType
from rich.text import Text

from matrixkit.agent.log import tail
from matrixkit.judge.log_tail import lines_of
from matrixkit.model.result import Status
from matrixkit.model.text import duration, one_line
from matrixkit.report.wording import STYLES


@dataclass
class Activity:
    title: str
    log: Path
    where: str = ""
    progress: str | None = None
    started: float = field(default_factory=time.monotonic)

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.started

    @property
    def latest(self) -> str:
        return self.progress or one_line("".join(lines_of(tail(self.log, 1024))[-1:]))


@dataclass
class Board:
    total: int
    tasks: dict[Path, Activity] = field(default_factory=dict)
    running: dict[str, Activity] = field(default_factory=dict)
    waiting: dict[str, str] = field(default_factory=dict)
    finished: Counter[Status] = field(default_factory=Counter)

    def render(self, height: int) -> RenderableType:
        room = max(1, height - 3)
        active = [("preparing", each) for each in self.tasks.values()]
        active += [("running", each) for each in self.running.values()]
        lines = [
            Text.assemble(
                (state.ljust(10), "cyan"),
                each.title,
                (f"  {each.where}" if each.where else "", "cyan"),
                (f"  {duration(int(each.elapsed))}  {each.latest}", "dim"),
            )
            for state, each in active[:room]
        ]
        for name, reason in list(self.waiting.items())[: room - len(lines)]:
            lines.append(Text.assemble(("waiting   ", "yellow"), name, (f"  {reason}", "dim")))
        lines.append(self._totals())
        for line in lines:
            line.no_wrap, line.overflow = True, "ellipsis"
        return Group(*lines)

    def _totals(self) -> Text:
        done = sum(self.finished.values())
        line = Text(f"{done} of {self.total} done, {len(self.running)} running", "bold")
        for status, count in self.finished.items():
            line.append(f"  {count} {status.value}", STYLES[status])
        return line
