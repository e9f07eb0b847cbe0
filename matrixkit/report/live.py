"""Shows a run as it goes, on a thread of its own, so that a slow reader delays no cell."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Hashable, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from queue import Empty, Queue

from msgspec import Struct
from rich.live import Live
from rich.text import Text

from matrixkit.model import events
from matrixkit.model.result import Result, Status
from matrixkit.model.text import duration, one_line, plain
from matrixkit.report import text_details, wording
from matrixkit.report.actions import commands_suspended, in_actions
from matrixkit.report.board import Activity, Board
from matrixkit.report.streams import (
    Printed,
    reaches_stdout,
    stdout_may_be_watched,
    stream_for_results,
)
from matrixkit.report.terminal import console, show, writing_to
from matrixkit.report.text import heading, id_width, status_line

_FRAME_SECONDS = 0.1
# Without the board, a reminder comes after the first of these, then less and less often.
_FIRST_REMINDER_SECONDS, _LONGEST_REMINDER_SECONDS = 15, 60
# The board comes back under a lone cell's output once that has paused for this long.
_PAUSE_SECONDS = 1.0
_FINISHING = "its devices are free; saving its artifacts and clearing up"
_PRINTED_EVENTS = (events.Note, events.TaskStarted, events.CellWaiting, events.CellStarted)


class _Announcement(Struct, frozen=True):
    text: str
    shown: threading.Event


class Reporter:
    """Shows a run's events. A lone cell's output goes to stdout, and progress to stderr."""

    def __init__(
        self, ids: Sequence[str], *, plain_lines: bool, quiet: bool = False, caption: str = ""
    ) -> None:
        """When `quiet`, it shows only the board, and what there is to wait for."""
        self.printed = Printed()
        self._quiet = quiet
        # For -v: among several cells too, print each attempt's output, whole, once it has ended.
        self.shows_every_log = False
        self._board = Board(len(ids), one_line(caption))
        self._id_width = id_width(ids)
        self._events: Queue[events.Event | _Announcement | None] = Queue()
        # The runner reads the two streams in no fixed order, and commands are suspended on one.
        self._out = sys.stdout if in_actions() and not quiet else sys.stderr
        self._console = console(self._out)
        self._shares_stdout = reaches_stdout(self._out)
        self._results_out = stream_for_results(self._out)
        self._results_reach_stdout = self._shares_stdout or self._results_out is sys.stdout
        self._is_live = self._console.is_interactive and not plain_lines
        self._heading: Text | None = None
        self._live: Live | None = None
        self._stream: _LogFollower | None = None
        # Whether a shell has the terminal.
        self._is_lent = False
        self._reminded_at = time.monotonic()
        self._reminder_seconds = _FIRST_REMINDER_SECONDS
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

    def introduce(self, run_id: str) -> None:
        """Begin with the summary's heading, if the results are to follow it as they come."""
        if self._results_reach_stdout and not self._quiet:
            self._heading = heading(run_id)

    def start(self) -> None:
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def stop(self, hurry: threading.Event) -> None:
        """Wait for all that was emitted to be shown, but not for long once `hurry` is set."""
        thread, self._thread = self._thread, None
        if thread is None:
            return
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
                is_following = self._stream and not self._live
                batch.append(self._events.get(timeout=0.01 if is_following else _FRAME_SECONDS))
                while len(batch) < 200:
                    batch.append(self._events.get_nowait())
            is_running = None not in batch
            for event in filter(None, batch):
                with writing_to(self._out):
                    self._handle(event)
            with writing_to(self._out):
                self._refresh(is_running)

    def _handle(self, event: events.Event | _Announcement) -> None:
        board = self._board
        # Not for chores, after which the run may yet prove to be a usage error.
        if self._heading and isinstance(event, _PRINTED_EVENTS):
            self._print_with_results(self._heading)
            self._heading, self.printed.heading = None, True
        match event:
            case _Announcement(text, shown):
                try:
                    self._is_lent = True
                    self._hide_board()
                    if self._stream:
                        self._stream.finish()
                    self._console.print(Text(plain(text), "bold"))
                finally:
                    shown.set()
            case events.Note(text) if not self._quiet:
                self._console.print(Text(plain(text)))
                if self._shares_stdout:
                    self.printed.notes.add(text)
            case events.TaskStarted(title, log):
                board.tasks[log] = Activity(one_line(title), log)
                self._print_unless_live("preparing", title)
            case events.ChoreStarted(key, title):
                board.tasks[key] = Activity(one_line(title))
            case events.TaskProgress(key, text) if key in board.tasks:
                board.tasks[key].say(text)
            case events.TaskFinished(key, ok) if key in board.tasks:
                self._task_finished(key, ok)
            case events.CellWaiting(name, reason):
                board.waiting.setdefault(name, Activity(one_line(name))).say(reason)
                self._print_unless_live("waiting", name, reason)
            case events.WaitEnded(name):
                board.waiting.pop(name, None)
            case events.CellStarted():
                self._started(event)
            case events.CellStage(name, text) if name in board.running:
                board.running[name].stage = one_line(text, 60)
            case events.CellFinishing(name) if name in board.running and not self._quiet:
                board.running[name].where = board.running[name].stage = ""
                board.running[name].say(_FINISHING)
                if not self._stream:
                    self._print_unless_live("finishing", name, _FINISHING)
            case events.CellRetrying(name, after):
                self._ended(name)
                why = f"{after.outcome.cause}: {after.outcome.reason}"
                self._console.print(_line("retrying", name, why))
            case events.CellFinished(result):
                self._ended(result.id)
                board.finished[result.status] += 1
                if result.attempts and result.status is not Status.CANCELLED and not self._quiet:
                    self._print_result(result)

    def _task_finished(self, key: Hashable, ok: bool) -> None:
        task = self._board.tasks.pop(key)
        if task.log or task.elapsed >= _FIRST_REMINDER_SECONDS:
            self._console.print(
                _line("prepared" if ok else "gave up", task.title, duration(task.elapsed))
            )

    def _started(self, event: events.CellStarted) -> None:
        where = wording.devices(event.devices)
        self._board.waiting.pop(event.id, None)
        self._board.running[event.id] = Activity(one_line(event.id), event.log, where, "starting")
        if self._quiet:
            return
        attempt = f"attempt {event.attempt}" if event.attempt > 1 else ""
        details = ", ".join(filter(None, [where, attempt]))
        if self._board.total == 1:
            self._hide_board()
            self._console.print(_line("running", event.id, details))
            self._stream = _LogFollower(event.log)
            self._board.is_streaming = stdout_may_be_watched(self._out)
        else:
            self._print_unless_live("running", event.id, details)

    def _ended(self, name: str) -> None:
        ended = self._board.running.pop(name, None)
        if ended and ended.log and self.shows_every_log and not self._stream:
            self._hide_board()
            self._console.print(_line("output", name, ""))
            self._stream = _LogFollower(ended.log)
        self._board.waiting.pop(name, None)
        if self._stream:
            self._hide_board()
            self._stream.finish()
            self._stream = None

    def _print_result(self, result: Result) -> None:
        line = status_line(result, self._id_width)
        self._print_with_results(line, *text_details.first_failure(result))
        if self._results_reach_stdout:
            self.printed.results.add(result.id)

    def _print_with_results(self, *lines: Text) -> None:
        if self._results_out is self._out:
            # The board stays under what its own console prints.
            for line in lines:
                self._console.print(line)
        elif self._results_out:
            show(lines, self._results_out)

    def _refresh(self, is_running: bool) -> None:
        if self._stream and self._stream.has_more():
            if self._board.is_streaming:
                self._hide_board()
                self._reminded_at = time.monotonic()
            self._stream.copy()
        if not is_running or self._is_lent:
            self._hide_board()
        elif self._is_live and self._has_room_for_board():
            self._show_board()
        else:
            self._remind()

    def _has_room_for_board(self) -> bool:
        if self._stream is None or not self._board.is_streaming:
            return True
        # Drawing it would wipe an unfinished line, or cut into what another program relays.
        if self._stream.mid_line or not self._shares_stdout:
            return False
        return time.monotonic() - self._reminded_at > _PAUSE_SECONDS

    def _remind(self) -> None:
        if time.monotonic() - self._reminded_at < self._reminder_seconds:
            return
        self._reminded_at = time.monotonic()
        self._reminder_seconds = min(2 * self._reminder_seconds, _LONGEST_REMINDER_SECONDS)
        if self._stream and self._shares_stdout:
            self._stream.finish()
        for line in self._board.reminder():
            self._console.print(line)

    def _show_board(self) -> None:
        if self._live is None:
            self._live = Live(
                console=self._console,
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._live.start()
        self._live.update(self._board.render(self._console), refresh=True)

    def _hide_board(self) -> None:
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
        self.mid_line = False

    def has_more(self) -> bool:
        try:
            return self._path.stat().st_size > self._copied
        except OSError:
            return False

    def copy(self) -> None:
        with suppress(OSError), self._path.open("rb") as file:
            file.seek(self._copied)
            while data := file.read(1 << 20):
                self._copied += len(data)
                self._write(data)

    def finish(self) -> None:
        self.copy()
        if self.mid_line:
            self._write(b"\n")

    def _write(self, data: bytes) -> None:
        self.mid_line = not data.endswith(b"\n")
        with writing_to(sys.stdout):
            sys.stdout.buffer.write(data)
