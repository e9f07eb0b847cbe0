"""Showing a run as it goes, on a thread of its own, so that a slow reader delays no cell."""

from __future__ import annotations

import sys
import threading
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from queue import Empty, Queue

from rich.live import Live
from rich.text import Text

from matrixkit.model import events
from matrixkit.model.result import Status
from matrixkit.model.text import duration, one_line, plain
from matrixkit.report import wording
from matrixkit.report.actions import commands_suspended, in_actions
from matrixkit.report.board import Activity, Board
from matrixkit.report.terminal import console, writing_to
from matrixkit.report.text import status_line

_FRAME_SECONDS = 0.1
# Without a board, long set-up says this often that it is still going.
_REMINDER_SECONDS = 15
_FINISHING = "its devices are free; saving its artifacts and clearing up"


@dataclass(frozen=True)
class _Announcement:
    text: str
    shown: threading.Event


class Reporter:
    """A lone cell's output goes to standard output, and all else to standard error."""

    def __init__(self, total: int, *, plain_lines: bool, quiet: bool = False) -> None:
        """When `quiet`, it shows only the board, and what there is to wait for."""
        self._quiet = quiet
        self._board = Board(total)
        self._events: Queue[events.Event | _Announcement | None] = Queue()
        # The runner reads the two streams in no fixed order, and commands are suspended on one.
        self._out = sys.stdout if in_actions() and not quiet else sys.stderr
        self._screen = console(self._out)
        self._has_board = self._screen.is_interactive and not plain_lines
        self._live: Live | None = None
        self._stream: _Follower | None = None
        self._reminded: dict[Path, float] = {}
        self._thread: threading.Thread | None = None

    def emit(self, event: events.Event) -> None:
        if self._thread:
            self._events.put(event)

    def announce(self, text: str) -> None:
        """Returns once it and all before it is on the screen, which the caller may then take."""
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
        going = True
        while going:
            batch: list[events.Event | _Announcement | None] = []
            with suppress(Empty):
                batch.append(self._events.get(timeout=0.01 if self._stream else _FRAME_SECONDS))
                while len(batch) < 200:
                    batch.append(self._events.get_nowait())
            going = None not in batch
            for event in filter(None, batch):
                with writing_to(self._out):
                    self._handle(event)
            with writing_to(self._out):
                self._refresh(going)

    def _handle(self, event: events.Event | _Announcement) -> None:
        board = self._board
        match event:
            case _Announcement(text, shown):
                try:
                    if self._stream:
                        self._stream.finish()
                    self._say(Text(plain(text), "bold"))
                finally:
                    shown.set()
            case events.Note(text) if not self._quiet:
                self._say(Text(plain(text)))
            case events.TaskStarted(title, log):
                board.tasks[log] = Activity(one_line(title), log)
                self._say_unless_on_board("preparing", title)
            case events.TaskProgress(log, text) if log in board.tasks:
                board.tasks[log].progress = text
            case events.TaskFinished(log, ok) if log in board.tasks:
                task = board.tasks.pop(log)
                self._say(
                    _line("prepared" if ok else "gave up", task.title, duration(task.elapsed))
                )
            case events.CellWaiting(name, reason):
                board.waiting[name] = one_line(reason)
                self._say_unless_on_board("waiting", name, reason)
            case events.CellStarted():
                self._started(event)
            case events.CellFinishing(name) if name in board.running and not self._quiet:
                board.running[name].where = ""
                board.running[name].progress = _FINISHING
                if not self._stream:
                    self._say_unless_on_board("finishing", name, _FINISHING)
            case events.CellRetrying(name, after):
                self._ended(name)
                self._say(_line("retrying", name, f"{after.outcome.cause}: {after.outcome.reason}"))
            case events.CellFinished(result):
                self._ended(result.id)
                board.finished[result.status] += 1
                if result.attempts and result.status is not Status.CANCELLED and not self._quiet:
                    self._say(status_line(result))

    def _started(self, event: events.CellStarted) -> None:
        where = wording.devices(event.devices)
        self._board.waiting.pop(event.id, None)
        self._board.running[event.id] = Activity(event.id, event.log, where)
        details = ", ".join(filter(None, [where, f"attempt {event.attempt}" * (event.attempt > 1)]))
        if self._quiet:
            return
        if self._board.total == 1:
            self._hide_board()
            self._say(_line("running", event.id, details))
            self._stream = _Follower(event.log)
        else:
            self._say_unless_on_board("running", event.id, details)

    def _ended(self, name: str) -> None:
        self._board.running.pop(name, None)
        self._board.waiting.pop(name, None)
        if self._stream:
            self._stream.finish()
            self._stream = None

    def _refresh(self, going: bool) -> None:
        if self._stream:
            self._stream.copy()
        elif not going:
            self._hide_board()
        elif self._has_board:
            if self._live is None:
                self._live = Live(
                    console=self._screen,
                    auto_refresh=False,
                    transient=True,
                    redirect_stdout=False,
                    redirect_stderr=False,
                )
                self._live.start()
            self._live.update(self._board.render(self._screen.height), refresh=True)
        else:
            for log, task in self._board.tasks.items():
                if task.elapsed - self._reminded.get(log, 0) > _REMINDER_SECONDS:
                    self._reminded[log] = task.elapsed
                    self._say(_line("preparing", task.title, task.latest))

    def _hide_board(self) -> None:
        live, self._live = self._live, None
        if live:
            live.stop()

    def _say(self, line: Text) -> None:
        self._screen.print(line)

    def _say_unless_on_board(self, state: str, subject: str, details: str = "") -> None:
        if not self._has_board:
            self._say(_line(state, subject, details))


def _line(state: str, subject: str, details: str) -> Text:
    more = f"  {one_line(details)}" if details else ""
    return Text.assemble((state.ljust(10), "cyan"), one_line(subject), (more, "dim"))


class _Follower:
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
