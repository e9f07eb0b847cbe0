"""`matrixkit logs`. The log goes to standard output as it is, and all else to standard error."""

from __future__ import annotations

import os
import select
import sys
import time
from argparse import Namespace
from pathlib import Path

from rich.text import Text

from matrixkit.cli.runs import Runs
from matrixkit.explain.cell_logs import CellLogs, Piece, Wanted
from matrixkit.explain.recorded_cell import find_recorded_cell
from matrixkit.model.errors import ExitCode, MatrixkitError
from matrixkit.model.text import one_line
from matrixkit.record.store import LATEST
from matrixkit.report.terminal import show
from matrixkit.report.text import status_line

_POLL_SECONDS = 0.1
_BLOCK = 1 << 20


def logs(args: Namespace) -> int:
    runs = Runs(Path.cwd(), args.config)
    if args.follow and args.from_run in (None, LATEST):
        runs.wait_for_starting_run()
    folders = runs.all_folders() if args.from_run is None else runs.newest_first(args.from_run)
    where = args.from_run or "this project's history"
    recorded = find_recorded_cell(args.cell, folders, where, needs_result=False)
    printer = _Printer(quiet=args.quiet)
    if args.from_run is None:
        if recorded.record.folder != folders[0]:
            printer.remark(f"this is from run {recorded.run_id}, as no later one has the cell")
        elif outdated := runs.outdated(folders[0]):
            printer.remark(outdated)
    wanted = Wanted(args.attempt, args.step, args.service, args.setup, args.worker)
    cell_logs = CellLogs(recorded, wanted)
    try:
        _print(cell_logs, printer, follow=args.follow)
    except BrokenPipeError:
        # The reader, such as `head`, has all that it wants.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return ExitCode.GREEN


def _print(cell_logs: CellLogs, printer: _Printer, *, follow: bool) -> None:
    has_followed = False
    while True:
        for piece in cell_logs.pieces():
            printer.copy(piece)
        if not follow or cell_logs.has_ended:
            break
        has_followed = True
        if waits := cell_logs.waits():
            printer.remark(waits)
        _wait()
    if not printer.has_found_any and cell_logs.has_ended:
        raise MatrixkitError(*cell_logs.why_none())
    for remark in cell_logs.remarks(was_followed=has_followed):
        printer.remark(remark)
    if has_followed and cell_logs.result:
        printer.say(status_line(cell_logs.result))


def _wait() -> None:
    """Sleep a moment. Raises BrokenPipeError if the reader has gone, though the log is silent."""
    if sys.platform == "win32":
        time.sleep(_POLL_SECONDS)
        return
    poll = select.poll()
    poll.register(sys.stdout, select.POLLERR)
    events = poll.poll(_POLL_SECONDS * 1000)
    if any(flags & (select.POLLERR | select.POLLHUP) for _, flags in events):
        raise BrokenPipeError
    if events:
        # macOS cannot poll a terminal, and says so at once.
        time.sleep(_POLL_SECONDS)


class _Printer:
    def __init__(self, *, quiet: bool) -> None:
        self._quiet = quiet
        # How far each file has been printed.
        self._copied: dict[Path, int] = {}
        self._last_remark = ""
        self._mid_line = False

    @property
    def has_found_any(self) -> bool:
        return bool(self._copied)

    def copy(self, piece: Piece) -> None:
        """Print what has not been printed of it."""
        is_new = piece.path not in self._copied
        at = self._copied.get(piece.path, piece.start)
        if not is_new and at >= piece.end:
            return
        try:
            file = piece.path.open("rb")
        except OSError as error:
            raise MatrixkitError(f"cannot read {piece.path}: {error.strerror}") from None
        if is_new and piece.title:
            self.remark(piece.title)
        with file:
            file.seek(at)
            while data := file.read(min(_BLOCK, max(0, piece.end - at))):
                sys.stdout.buffer.write(data)
                self._mid_line = not data.endswith(b"\n")
                at += len(data)
        sys.stdout.buffer.flush()
        self._copied[piece.path] = at

    def remark(self, text: str) -> None:
        if text != self._last_remark:
            self._last_remark = text
            self.say(Text(f"matrixkit: {one_line(text, 700)}", "dim"))

    def say(self, line: Text) -> None:
        if not self._quiet:
            show([Text(), line] if self._mid_line else [line], sys.stderr)
            self._mid_line = False
