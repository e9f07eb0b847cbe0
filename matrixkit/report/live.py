"""Shows a run as it goes, on a thread of its own, so that a slow reader delays no cell."""

from __future__ import annotations

import sys
import threading
import time
from collections import Counter
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from queue import Empty, Queue

from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from matrixkit.agent.log import tail
from matrixkit.judge.logs.log_tail import lines_of
from matrixkit.model import events
from matrixkit.model.result import Status
from matrixkit.model.text import duration, one_line, plain
from matrixkit.report import text_details, wording
from matrixkit.report.actions import commands_suspended, in_actions
from matrixkit.report.terminal import console, writing_to
from matrixkit.report.text import status_line

_FRAME_SECONDS = 0.1
# Without the live status, long set-up says this often that it is still going.
_REMINDER_SECONDS = 15
_FINISHING = "its devices are free; saving its artifacts and clearing up"


@dataclass(frozen=True)
class _Announcement:
    text: str
    shown: threading.Event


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
class LiveStatus:
    """What is running, what waits and why, and the totals so far."""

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
            line.append(f"  {count} {status.value}", wording.STYLES[status])
        return line


class Reporter:
    """Shows a run's events. A lone cell's output goes to stdout, and all else to stderr."""

    def __init__(self, total: int, *, plain_lines: bool, quiet: bool = False) -> None:
        """When `quiet`, it shows only the live status, and what there is to wait for."""
        self._quiet = quiet
        self._status = LiveStatus(total)
        self._events: Queue[events.Event | _Announcement | None] = Queue()
        # The runner reads the two streams in no fixed order, and commands are suspended on one.
        self._out = sys.stdout if in_actions() and not quiet else sys.stderr
        self._console = console(self._out)
        self._is_live = self._console.is_interactive and not plain_lines
        self._live: Live | None = None
        self._stream: _LogFollower | None = None
        self._reminded: dict[Path, float] = {}
        self._thread: threading.Thread | None = None

    def emit(self, event: events.Event) -> None:
        if self._thread:
            self._events.put(event)

    def announce(self, text: str) -> None:
        """Print a line, and wait until it is shown, so that the caller may take the terminal."""
        shown = threading.Event()
        self._events.put(_Announcement(text, shown))
        while self._thread and not shown.wait(_FRAME_SECONDS):
            pass

    def start(self) -> None:
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def stop(self, hurry: threading.Event) -> None:
        """Wait for all that was emitted to be shown, but not for long once `hurry` is set."""
        thread, self._thread = self._thread, None
        assert thread
        self._events.put(None)
        thread.join(0.3)
        while thread.is_alive() and not hurry.is_set():
            thread.join(0.05)

    def _work(self) -> None:
        with nullcontext() if self._quiet else commands_suspended():
            self._show_events()

    def _show_events(self) -> None:
        is_running = True
        while is_running:
            batch: list[events.Event | _Announcement | None] = []
            with suppress(Empty):
                batch.append(self._events.get(timeout=0.01 if self._stream else _FRAME_SECONDS))
                while len(batch) < 200:
                    batch.append(self._events.get_nowait())
            is_running = None not in batch
            for event in filter(None, batch):
                with writing_to(self._out):
                    self._handle(event)
            with writing_to(self._out):
                self._refresh(is_running)

    def _handle(self, event: events.Event | _Announcement) -> None:
        status = self._status
        match event:
            case _Announcement(text, shown):
                try:
                    if self._stream:
                        self._stream.finish()
                    self._console.print(Text(plain(text), "bold"))
                finally:
                    shown.set()
            case events.Note(text) if not self._quiet:
                self._console.print(Text(plain(text)))
            case events.TaskStarted(title, log):
                status.tasks[log] = Activity(one_line(title), log)
                self._print_unless_live("preparing", title)
            case events.TaskProgress(log, text) if log in status.tasks:
                status.tasks[log].progress = text
            case events.TaskFinished(log, ok) if log in status.tasks:
                task = status.tasks.pop(log)
                state = "prepared" if ok else "gave up"
                self._console.print(_line(state, task.title, duration(task.elapsed)))
            case events.CellWaiting(name, reason):
                status.waiting[name] = one_line(reason)
                self._print_unless_live("waiting", name, reason)
            case events.CellStarted():
                self._started(event)
            case events.CellFinishing(name) if name in status.running and not self._quiet:
                status.running[name].where = ""
                status.running[name].progress = _FINISHING
                if not self._stream:
                    self._print_unless_live("finishing", name, _FINISHING)
            case events.CellRetrying(name, after):
                self._ended(name)
                why = f"{after.outcome.cause}: {after.outcome.reason}"
                self._console.print(_line("retrying", name, why))
            case events.CellFinished(result):
                self._ended(result.id)
                status.finished[result.status] += 1
                if result.attempts and result.status is not Status.CANCELLED and not self._quiet:
                    for line in (status_line(result), *text_details.first_failure(result)):
                        self._console.print(line)

    def _started(self, event: events.CellStarted) -> None:
        where = wording.devices(event.devices)
        self._status.waiting.pop(event.id, None)
        self._status.running[event.id] = Activity(event.id, event.log, where)
        if self._quiet:
            return
        attempt = f"attempt {event.attempt}" if event.attempt > 1 else ""
        details = ", ".join(filter(None, [where, attempt]))
        if self._status.total == 1:
            self._hide_status()
            self._console.print(_line("running", event.id, details))
            self._stream = _LogFollower(event.log)
        else:
            self._print_unless_live("running", event.id, details)

    def _ended(self, name: str) -> None:
        self._status.running.pop(name, None)
        self._status.waiting.pop(name, None)
        if self._stream:
            self._stream.finish()
            self._stream = None

    def _refresh(self, is_running: bool) -> None:
        if self._stream:
            self._stream.copy()
        elif not is_running:
            self._hide_status()
        elif self._is_live:
            if self._live is None:
                self._live = Live(
                    console=self._console,
                    auto_refresh=False,
                    transient=True,
                    redirect_stdout=False,
                    redirect_stderr=False,
                )
                self._live.start()
            self._live.update(self._status.render(self._console.height), refresh=True)
        else:
            for log, task in self._status.tasks.items():
                if task.elapsed - self._reminded.get(log, 0) > _REMINDER_SECONDS:
                    self._reminded[log] = task.elapsed
                    self._console.print(_line("preparing", task.title, task.latest))

    def _hide_status(self) -> None:
        live, self._live = self._live, None
        if live:
            live.stop()

    def _print_unless_live(self, state: str, subject: str, details: str = "") -> None:
        if not self._is_live:
            self._console.print(_line(state, subject, details))


def _line(state: str, subject: str, details: str) -> Text:
    more = f"  {one_line(details)}" if details else ""
    return Text.assemble((state.ljust(10), "cyan"), one_line(subject), (more, "dim"))


class _LogFollower:
    """Copies a log to standard output as it grows."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._copied = 0
        self._mid_line = False

    def copy(self) -> None:
        with suppress(OSError), self._path.open("rb") as file:
            file.seek(self._copied)
            while data := file.read(1 << 20):
                self._copied += len(data)
                self._write(data)

    def finish(self) -> None:
        self.copy()
        if self._mid_line:
            self._write(b"\n")

    def _write(self, data: bytes) -> None:
        self._mid_line = not data.endswith(b"\n")
        with writing_to(sys.stdout):
            sys.stdout.buffer.write(data)
