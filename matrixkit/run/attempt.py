"""One attempt at one cell, on devices that it has leased. It runs on a worker's thread."""

from __future__ import annotations

import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from msgspec import structs

from matrixkit.agent.log import Log
from matrixkit.agent.supervise import GRACE_SECONDS, Limits, Stop
from matrixkit.backends.protocol import Machine, Queueing
from matrixkit.backends.resources import Allocation
from matrixkit.executors.artifacts import ArtifactWriter
from matrixkit.executors.protocol import Enterable, Exit, Job, Running
from matrixkit.executors.reports import warnings_in
from matrixkit.executors.running import Ending, file_errors, run_to_completion
from matrixkit.judge.crashes import crash_warnings
from matrixkit.judge.outcome import JobContext, judge, judge_preflight
from matrixkit.judge.output_checks import check_output
from matrixkit.judge.search import SLOW_FIX, slow_pattern
from matrixkit.model.errors import MachineError, MatrixkitError, StoppedError
from matrixkit.model.events import CellStarted, CellWaiting, Emit
from matrixkit.model.result import Attempt, Outcome, Status
from matrixkit.model.shell import script
from matrixkit.model.text import one_line
from matrixkit.prepare.builder import Seat
from matrixkit.prepare.host_environment import HUB_TOKEN, HostEnvironment
from matrixkit.prepare.recipe import helper_script
from matrixkit.prepare.runtimes import Placement
from matrixkit.record.writer import RecordWriter
from matrixkit.run.import_check import import_check
from matrixkit.run.options import RunOptions, ShellMode
from matrixkit.run.packages import read_packages
from matrixkit.run.progress import CUT_SHORT
from matrixkit.run.snapshot_builds import Preparation
from matrixkit.run.step_variables import step_variable_warnings
from matrixkit.run.workers import report_crash


def outcome_of(error: BaseException) -> Outcome:
    """The outcome of work that raised. An unexpected error also goes to the crash handler."""
    if isinstance(error, StoppedError):
        return Outcome.cancelled("stopped during set-up")
    if isinstance(error, MatrixkitError):
        return Outcome.of_error(error)
    report_crash(error)
    where = traceback.extract_tb(error.__traceback__)[-1]
    return Outcome(
        status=Status.ERROR,
        cause="internal",
        reason=one_line(f"matrixkit itself failed in {where.name}, line {where.lineno}: {error!r}"),
        fix="report this as a bug",
    )


@dataclass
class AttemptRunner:
    machine: Machine
    host_environment: HostEnvironment
    record: RecordWriter
    cancel: threading.Event
    placement: Placement
    number: int
    seat: Seat
    preparation: Preparation
    held: Allocation
    options: RunOptions
    # Whether a failure of this attempt is not retried.
    is_final: bool
    emit: Emit
    # Called once its processes are gone and judged, before its artifacts are copied.
    judged: Callable[[Attempt], None]
    _begun: Attempt = field(init=False)
    _clock: float = 0.0
    _judged_at: float | None = None
    _packages: str | None = None
    _metrics: dict[str, float] = field(default_factory=dict)
    _warnings: list[str] = field(default_factory=list)

    @property
    def log_name(self) -> str:
        return self.record.attempt_log(self.placement.cell.id, self.number)

    def begun(self) -> Attempt:
        return Attempt(
            outcome=Outcome(status=Status.MISSING),
            started=time.time(),
            seconds=0.0,
            devices=self.held.devices,
            log=self.log_name,
        )

    def start(self) -> Callable[[], Attempt]:
        """On the scheduler's thread. Returns the work for a worker's."""
        if isinstance(self.machine, Queueing):
            return partial(self._run_when_allocated, self.machine)
        self._announce()
        return self._run

    def _announce(self) -> None:
        log = self.record.folder / self.log_name
        self.emit(CellStarted(self.placement.cell.id, self.number, self.held.devices, log))

    def _run_when_allocated(self, machine: Queueing) -> Attempt:
        """The time in the machine's queue is no part of the attempt."""
        name, settings = self.placement.cell.id, self.placement.settings
        seconds = settings.timeout and settings.timeout * (2 if settings.preflight else 1)

        def waiting(reason: str) -> None:
            self.emit(CellWaiting(name, reason))

        try:
            allocation = machine.allocate(
                name, self.placement.resources, settings, seconds, waiting
            )
            with file_errors(), allocation as self.held:
                self._announce()
                return self._run()
        except Exception as error:
            with suppress(OSError), self._open_log() as log:
                log.note("matrixkit: this attempt never left the queue")
            return structs.replace(self.begun(), outcome=outcome_of(error))

    def _open_log(self) -> Log:
        return Log(self.record.folder / self.log_name, self.record.hidden)

    def _run(self) -> Attempt:
        self._begun, self._clock = self.begun(), time.monotonic()
        artifacts = self.record.attempt_artifacts(self.placement.cell.id, self.number)
        try:
            with file_errors(), self._open_log() as log:
                if self.options.shell is ShellMode.INSTEAD:
                    outcome = self._only_visit()
                else:
                    outcome = self._preflight(log) or self._cell(log, artifacts)
        except Exception as error:
            outcome = outcome_of(error)
        has_artifacts = (self.record.folder / artifacts).is_dir()
        return self._attempt(outcome, artifacts if has_artifacts else None)

    def _attempt(self, outcome: Outcome, artifacts: str | None = None) -> Attempt:
        return structs.replace(
            self._begun,
            outcome=outcome,
            seconds=round((self._judged_at or time.monotonic()) - self._clock, 3),
            artifacts=artifacts,
            packages=self._packages,
            metrics=self._metrics,
            warnings=tuple(self._warnings),
        )

    def _preflight(self, log: Log) -> Outcome | None:
        settings = self.placement.settings
        if not settings.preflight:
            return None
        job = replace(self._job(), script=helper_script(settings.preflight, settings))
        with self.seat.site.launch(job) as running:
            outcome = judge_preflight(self._watch(running, log), self._circumstances())
        return None if outcome.status.is_pass else outcome

    def _cell(self, log: Log, artifacts: str) -> Outcome:
        if self.cancel.is_set():
            return Outcome.cancelled("stopped")
        recipe = self.preparation.recipe
        self._warnings += step_variable_warnings(self.placement, recipe, self.host_environment)
        job = replace(self._job(), epilogue=import_check(self.placement.settings, recipe))
        with self.seat.site.launch(job) as running:
            ending = self._watch(running, log)
            outcome = judge(ending, self._circumstances())
            if ending.how is Stop.CANCELLED:
                return outcome
            outcome = self._proven(outcome, ending)
            self._judged_at = time.monotonic()
            self.judged(self._attempt(outcome))
            if outcome.status.is_pass:
                # After the verdict, so that a long log keeps no device waiting.
                self._warnings += crash_warnings(log.printed(ending.printed_start), self.cancel)
            assert self.preparation.base
            listing = running.site_listing()
            self._warnings += warnings_in(listing)
            if packages := read_packages(listing, self.preparation.base.created):
                self._packages = self.record.add_packages(packages)
            self._collect(running, artifacts, outcome)
            if outcome.status.is_failure and self.is_final:
                self._visit(running, outcome)
        return outcome

    def _only_visit(self) -> Outcome:
        with self.seat.site.launch(replace(self._job(), script=None)) as running:
            self._visit(running, None)
        return Outcome.cancelled("a shell took the place of its script")

    def _visit(self, running: Running, after: Outcome | None) -> None:
        debug_shell = self.options.debug_shell
        if debug_shell is None or self.cancel.is_set() or not isinstance(running, Enterable):
            return
        runs = self._job().script
        assert runs
        debug_shell.visit(running, runs, after, self.record.hidden, self.cancel)

    def _proven(self, outcome: Outcome, ending: Ending) -> Outcome:
        settings = self.placement.settings
        if not outcome.status.is_pass:
            self._measure_failure(ending)
            return outcome
        try:
            proof = check_output(ending.log, ending.printed_start, settings, self.cancel)
        except StoppedError:
            return Outcome.cancelled("stopped")
        self._metrics = proof.metrics
        self._warnings += proof.warnings
        if violation := proof.violation():
            return violation
        if isinstance(ending.how, Exit) and ending.how.out_of_memory:
            self._warnings.append("it passed, but the kernel killed a process for want of memory")
        return outcome

    def _measure_failure(self, ending: Ending) -> None:
        """Record a red cell's metrics. Nothing that goes wrong here may hide why it is red."""
        settings = structs.replace(self.placement.settings, expect=(), forbid=())
        with suppress(StoppedError, MachineError, OSError):
            proof = check_output(ending.log, ending.printed_start, settings, self.cancel)
            self._metrics = proof.metrics
            self._warnings += proof.warnings
            if proof.findings.too_slow:
                self._warnings.append(f"{slow_pattern(proof.findings.too_slow)}; {SLOW_FIX}")

    def _watch(self, running: Running, log: Log) -> Ending:
        state = partial(self.machine.hardware.state, self.held.devices)
        try:
            return run_to_completion(running, log, self._circumstances().limits, self.cancel, state)
        except MachineError:
            # A container that we have lost sight of ends by itself, but not at once.
            if self.placement.resources.names:
                time.sleep(GRACE_SECONDS + 1)
            raise

    def _collect(self, running: Running, artifacts: str, outcome: Outcome) -> None:
        writer = ArtifactWriter(self.record.folder / artifacts, self.record.hidden, self.cancel)
        try:
            with file_errors():
                running.collect(writer)
        except StoppedError:
            self._warnings.append(CUT_SHORT)
        except MachineError as error:
            # Losing the artifacts must not hide why a cell failed.
            if outcome.status.is_pass:
                raise
            self._warnings.append(f"its artifacts are incomplete: {error.problem}")
        self._warnings += writer.warnings

    def _circumstances(self) -> JobContext:
        settings = self.placement.settings
        limits = Limits(settings.timeout, settings.silence_timeout, self.machine.clock)
        return JobContext(settings, limits, bool(self.held.devices), self.placement.resources.port)

    def _job(self) -> Job:
        assert self.preparation.fetched
        settings = self.placement.settings
        env = {
            **self.host_environment.passed(settings.pass_env),
            **self.machine.hardware.variables(self.held, self.placement.resources, settings),
            **self.host_environment.secrets([HUB_TOKEN]),
            **settings.env,
            **self.host_environment.secrets(settings.secrets),
            **self.placement.cell.variables,
            "MATRIXKIT_ATTEMPT": str(self.number),
        }
        return Job(
            self.seat.snapshot,
            settings,
            script(settings.run, settings.shell, pipefail=settings.pipefail, args=settings.args),
            self.seat.overlay,
            settings.workdir,
            env,
            self.machine.hardware.attachment(self.held.devices),
            self.preparation.fetched.host_inputs,
            self.held.locks,
        )
