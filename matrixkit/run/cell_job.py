"""The job that runs a cell's own scripts: what it is given, and following it to its end."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import partial

from matrixkit.agent.log import Log
from matrixkit.executors.marks import new_token
from matrixkit.executors.monitor import JobMonitor
from matrixkit.executors.protocol import Job, Sandbox
from matrixkit.executors.python_hooks import PythonHooks
from matrixkit.executors.running import Ending, run_monitored
from matrixkit.executors.sequence import PartRun, ScriptRun, SequenceMonitor
from matrixkit.judge.context import JobContext
from matrixkit.judge.crash_watch import CrashWatch
from matrixkit.judge.live_search import LiveSearch
from matrixkit.judge.versions import checks_versions
from matrixkit.model.sequence import ScriptPart, cell_script, is_sequence, script_parts
from matrixkit.model.shell import Script
from matrixkit.record.progress import StepOutput
from matrixkit.run.context import RunContext
from matrixkit.run.version_check import with_version_check


class CellJob:
    def __init__(self, run: RunContext, context: JobContext, cell_id: str, attempt: int) -> None:
        self.context = context
        self.cell_id = cell_id
        self.attempt = attempt
        # Once it has run, if it has steps, services or a teardown.
        self.sequence: SequenceMonitor | None = None
        self._record = run.record
        self._cancel = run.cancel
        self._settings = context.settings
        self._token = new_token()

    @property
    def hooks(self) -> PythonHooks | None:
        if self._settings.collect_tests:
            return "cell"
        return "environments" if checks_versions(self._settings) else None

    @property
    def failed_before_teardown(self) -> bool:
        """Whether its steps are over and one is red, so that a stop cannot change its result."""
        if self.sequence is None or not self.sequence.has_reached("script"):
            return False
        return any(run.exit_code or run.stop for run in self.sequence.of_kind("step"))

    def script(self) -> Script:
        """Make the cell's script, with the marks that `watch` follows."""
        return cell_script(self._settings, self._token)

    def complete(self, job: Job) -> Job:
        return dataclasses.replace(
            job,
            python_hooks=self.hooks,
            epilogue=with_version_check(self._settings, job.epilogue),
            junit=self._settings.junit,
        )

    def watch(
        self,
        sandbox: Sandbox,
        log: Log,
        device_state: Callable[[], str],
        on_stage: Callable[[str], None],
    ) -> Ending:
        limits = self.context.limits
        following = (sandbox.process, log, limits, self._cancel, device_state)
        if is_sequence(self._settings):
            self.sequence = SequenceMonitor(
                *following,
                script_parts(self._settings),
                self._token,
                on_begin=lambda part: on_stage(_stage(part, len(self._settings.steps))),
                on_step_output=self._note_step_output,
            )
        monitor = self.sequence or JobMonitor(*following)
        search, crashes = LiveSearch(monitor, self._settings), CrashWatch(monitor, self.context)
        monitor.check_output = lambda: search.check() or crashes.check()
        with search.running():
            return run_monitored(sandbox.process, monitor)

    def _note_step_output(self, run: PartRun, own: ScriptRun) -> None:
        assert self.sequence
        name = self._record.hidden.mask_text(run.part.name)
        step = partial(StepOutput, self.cell_id, self.attempt, name)
        is_over = not run.running and self.sequence.has_begun_everywhere(run)
        self._record.progress.add(step(run.start.stored, run.end.stored if is_over else None))
        if self.sequence.has_several_workers:
            end = own.output_end.stored if own.output_end else None
            self._record.progress.add(step(own.start.stored, end, own.worker))


def _stage(part: ScriptPart, steps: int) -> str:
    if part.kind == "step":
        return f"step {part.number} of {steps}: {part.name}" if part.name else ""
    return "teardown" if part.kind == "teardown" else f"starting the service {part.name}"
