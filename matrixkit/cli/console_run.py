"""A run with live output, signal handling and a summary, for the command line and Nox."""

from __future__ import annotations

import logging
import os
import sys
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from types import FrameType

from matrixkit.cli import debug_log
from matrixkit.cli.cancel_request import obey_cancel_request
from matrixkit.cli.crash import CrashedError, crashes
from matrixkit.cli.debug_shell import ConsoleShell
from matrixkit.cli.process import catch_stop_signals, output_is_blocked
from matrixkit.model.errors import ExitCode, MatrixkitError, UsageError
from matrixkit.model.events import CellFinished, Event, TaskProgress
from matrixkit.model.gc import collect_less_often
from matrixkit.plan.project import ProjectContext
from matrixkit.plan.selection import Selection
from matrixkit.record.format import SOURCE_FOLDER
from matrixkit.record.origin import in_ci
from matrixkit.record.record import Record, read_record
from matrixkit.report.invocation import Invocation
from matrixkit.report.live import Reporter
from matrixkit.report.text import print_final_summary
from matrixkit.run.options import RunOptions, ShellMode
from matrixkit.run.run import Run

_log = logging.getLogger(__name__)
# After a signal, a reader who has stopped reading can keep us no longer than this.
_EXIT_AFTER_SECONDS = 6.0


class ConsoleRun:
    def __init__(
        self,
        project: ProjectContext,
        selection: Selection,
        options: RunOptions,
        *,
        is_trial: bool = False,
        brief: bool = False,
        caption: str = "",
    ) -> None:
        """A trial of `blame` shows only its set-up. `brief` is `-q`."""
        collect_less_often()
        self._brief = brief
        # A shell needs its announcements.
        self._is_silent = brief and not options.shell
        self._ended = threading.Event()
        _replace_closed_streams()
        self._signalled = threading.Event()
        ids = [cell.id for cell in selection.cells]
        self._reporter = Reporter(ids, plain_lines=in_ci(), quiet=is_trial, caption=caption)
        self._reporter.shows_every_log = debug_log.is_on() and not is_trial
        self._shell = ConsoleShell(self._reporter.announce)
        if options.shell:
            options = self._shell.attach(project, selection, options)
        self._options = options
        self._record: Record | None = None
        # While our code has control, a signal only asks it to stop.
        self._in_control = True
        self._got_signal = False
        catch_stop_signals(self._on_signal)
        self.run = Run(project, selection, options, self._emit)
        debug_log.use_secrets(self.run.secrets)
        crashes.run = self.run
        crashes.finish_run = self.finish
        # That mode leaves no record.
        if options.shell is not ShellMode.INSTEAD:
            debug_log.move_to(self.run.folder / SOURCE_FOLDER / "debug.log")
            self._reporter.introduce(self.run.id)
        obey_cancel_request(self.run.folder, self.run.note, self._ended)
        if self._got_signal:
            self._interrupt()

    def execute(self, ids: Sequence[str]) -> None:
        self._in_control = True
        _log.debug("executing %s", ", ".join(ids))
        if not self._is_silent:
            self._reporter.start()
        try:
            self.run.execute(ids)
        except UsageError:
            # The record has been discarded.
            crashes.run = None
            raise
        except Exception as error:
            crashes.add(error)
        finally:
            self._reporter.stop(self._signalled)
        if self.run.was_interrupted or crashes.errors:
            # Before Nox prints anything, which can block.
            self.finish()

    def finish(self) -> Record:
        self._in_control = True
        if self._record is None:
            try:
                self._record = self.run.finish()
            except MatrixkitError:
                crashes.run = None
                raise
            except Exception as error:
                crashes.add(error)
                # This process still holds the record, which would pass for that of a live run.
                self._record = replace(read_record(self.run.folder), is_live=False, unfinished={})
            finally:
                self._ended.set()
            _log.debug("the verdict is %s", self._record.verdict.name)
            debug_log.move_to_stderr()
        return self._record

    def give_up_control(self) -> None:
        """Let signals raise KeyboardInterrupt again, which is how Nox stops its own sessions."""
        self._in_control = False
        if self._got_signal:
            self._in_control = True
            raise KeyboardInterrupt
        if crashes.errors:
            raise CrashedError

    @property
    def shell_status(self) -> int | None:
        """What to exit with, if a shell took the place of the cell's script."""
        if self._options.shell is not ShellMode.INSTEAD or not self._shell.began or crashes.errors:
            return None
        if self.run.was_interrupted:
            return ExitCode.INTERRUPTED
        return ExitCode.NO_VERDICT if self._shell.status is None else self._shell.status

    def summarise(self, invocation: Invocation, here: Path) -> int:
        # A new one, as blame may have added to results that the old one has cached.
        record = replace(self.finish())
        if (status := self.shell_status) is not None and self._options.store:
            self._options.store.remove(record.plan.run_id)
            return status
        streamed = len(record.cells) == 1 and not self._is_silent
        printed = self._reporter.printed
        print_final_summary(
            record, invocation, here, streamed=streamed, brief=self._brief, printed=printed
        )
        return record.verdict

    def _emit(self, event: Event) -> None:
        if isinstance(event, CellFinished):
            _log.debug("%s is %s", event.result.id, event.result.status.value)
        elif not isinstance(event, TaskProgress):
            _log.debug("%s", event)
        self._reporter.emit(event)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if self._got_signal:
            return
        self._got_signal = True
        # Setting an event takes a lock that the interrupted code may hold.
        setter = threading.Thread(target=self._interrupt, daemon=True)
        setter.start()
        setter.join(0.1)
        threading.Thread(target=self._exit_if_output_blocks, daemon=True).start()
        if not self._in_control:
            self._in_control = True
            raise KeyboardInterrupt

    def _interrupt(self) -> None:
        self._signalled.set()
        # A signal may come while the run is still being made.
        if hasattr(self, "run"):
            self.run.interrupt()
        _log.debug("interrupted by a signal")

    def _exit_if_output_blocks(self) -> None:
        time.sleep(_EXIT_AFTER_SECONDS)
        while self._record is None or not output_is_blocked():
            time.sleep(0.1)
        os._exit(ExitCode.INTERRUPTED)


def _replace_closed_streams() -> None:
    """Point closed standard streams at the null device, or the next open file would become one."""
    while (null := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(null, True)
    if sys.stdout is None or sys.stderr is None:
        nowhere = os.fdopen(null, "w")
        sys.stdout, sys.stderr = sys.stdout or nowhere, sys.stderr or nowhere
    else:
        os.close(null)
