"""The one handler for bugs in matrixkit itself, on whichever thread they strike."""

from __future__ import annotations

import logging
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from traceback import format_exception, walk_tb
from typing import TYPE_CHECKING

from matrixkit.cli.debug_log import mask, versions
from matrixkit.model.errors import ExitCode, UsageError
from matrixkit.model.text import one_line, plain
from matrixkit.plan.project import config_path
from matrixkit.record.format import SOURCE_FOLDER
from matrixkit.record.store import ignore_in_git
from matrixkit.source.listing import STATE_FOLDER

if TYPE_CHECKING:
    from matrixkit.run.run import Run

_log = logging.getLogger(__name__)
CRASH_LOG = "crash.log"


class CrashedError(Exception):
    """Ends a command after a crash that the handler already has."""


class CrashHandler:
    def __init__(self) -> None:
        # These say where the traceback goes: in the run's record, or else beside the config.
        self.run: Run | None = None
        self.config: str | Path | None = None
        self.finish_run: Callable[[], object] = lambda: None
        self.errors: list[BaseException] = []
        self._other_threads = threading.excepthook

    def watch_threads(self) -> None:
        threading.excepthook = self._on_thread_error

    def add(self, error: BaseException) -> None:
        """Keep the error, and tell the run to stop. Any thread may call this."""
        if isinstance(error, CrashedError) or error in self.errors:
            return
        self.errors.append(error)
        _log.debug("crashed", exc_info=error)
        if self.run:
            self.run.abort("matrixkit crashed")

    def conclude(self) -> int:
        """Finish the record, write the crash log and say where it is. Returns the exit status."""
        if self.run:
            self.finish_run()
        self._report()
        return ExitCode.NO_VERDICT

    def set_aside(self) -> None:
        """Report the crashes so far, and go on. This is for work on which no verdict rests."""
        if self.errors:
            self._report()
            self.errors.clear()

    def _report(self) -> None:
        tracebacks = ["".join(format_exception(error)) for error in self.errors]
        text = mask("\n".join([versions(), *tracebacks]))
        first = self.errors[0]
        lines = [
            one_line(mask(f"matrixkit: internal error: {type(first).__name__}: {first}")),
            f"  versions:  {versions()}",
            "  fix:       report this as a bug, with the traceback",
        ]
        try:
            path = self._folder() / CRASH_LOG
            path.write_text(text, "utf-8", errors="backslashreplace")
            lines.append(f"  traceback: {path}")
        except (OSError, UsageError):
            lines.insert(0, text)
        with suppress(OSError, ValueError):
            print(plain("\n".join(lines)), file=sys.stderr, flush=True)

    def _folder(self) -> Path:
        if self.run:
            folder = self.run.folder / SOURCE_FOLDER
            folder.mkdir(exist_ok=True)
            return folder
        folder = config_path(self.config).parent / STATE_FOLDER
        folder.mkdir(exist_ok=True)
        ignore_in_git(folder)
        return folder

    def _on_thread_error(self, raised: threading.ExceptHookArgs) -> None:
        # Under Nox, the user's own sessions may have threads too.
        if raised.exc_value and passed_through(raised.exc_value, "matrixkit"):
            self.add(raised.exc_value)
        else:
            self._other_threads(raised)


def passed_through(error: BaseException, package: str) -> bool:
    """Whether any frame of the error's traceback is in that package."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__))
    return any(module.partition(".")[0] == package for module in modules)


crashes = CrashHandler()
