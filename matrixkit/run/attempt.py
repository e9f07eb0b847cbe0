"""One attempt at one cell, on devices that it has leased. It runs on a worker's thread."""

from __future__ import annotations

import json
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from msgspec import structs

from matrixkit.agent.log import Log
from matrixkit.agent.supervise import GRACE_SECONDS, Limits, Stop
from matrixkit.backends.protocol import AttachedDevices, Machine
from matrixkit.backends.resources import Allocation
from matrixkit.executors.artifacts import ArtifactWriter
from matrixkit.executors.multi_node.nodes import WorkerError
from matrixkit.executors.multi_node.sandbox import MultiNodeSandbox
from matrixkit.executors.outputs import until_cancelled
from matrixkit.executors.protocol import Job, Sandbox
from matrixkit.executors.running import (
    Orphan,
    collecting_orphans,
    file_errors,
    run_to_completion,
    warnings_in,
)
from matrixkit.judge.context import JobContext
from matrixkit.judge.output_checks import crash_warnings
from matrixkit.model.errors import MachineError, MatrixkitError, StoppedError
from matrixkit.model.events import CellStage, CellStarted, CellWaiting
from matrixkit.model.result import Attempt, Outcome, Status
from matrixkit.model.sequence import cell_script, teardown_seconds
from matrixkit.model.shell import Script
from matrixkit.model.text import one_line
from matrixkit.model.workers import Master, worker_variables
from matrixkit.prepare.host_environment import HUB_TOKEN
from matrixkit.prepare.packages.targets import uses_uv_project
from matrixkit.prepare.prepared_slot import PreparedSlot
from matrixkit.prepare.recipe import helper_script
from matrixkit.prepare.runtimes import Placement
from matrixkit.run.cell_job import CellJob
from matrixkit.run.context import RunContext
from matrixkit.run.import_check import import_check
from matrixkit.run.options import ShellMode
from matrixkit.run.packages import packages_used
from matrixkit.run.python_path import reads_python_path
from matrixkit.run.snapshot_builds import Preparation
from matrixkit.run.state import CUT_SHORT
from matrixkit.run.step_variables import step_variable_warnings
from matrixkit.run.workers import in_worker, report_crash
from matrixkit.source.index import source_index

if TYPE_CHECKING:
    from matrixkit.run.cell_judge import CellJudge

T = TypeVar("T")


@cache
def _load_judge_early() -> None:
    """Import it while the first job runs, so that its verdict does not wait for that."""
    in_worker(partial(import_module, "matrixkit.run.cell_judge"))


def outcome_of(error: BaseException) -> Outcome:
    """Give the outcome of work that raised. An unexpected error also goes to the crash handler."""
    if isinstance(error, StoppedError):
        return Outcome.cancelled("stopped during set-up")
    if isinstance(error, WorkerError):
        return structs.replace(Outcome.of_error(error), worker=error.worker)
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


class AttemptRunner:
    def __init__(
        self,
        context: RunContext,
        machine: Machine,
        placement: Placement,
        preparation: Preparation,
        prepared: PreparedSlot,
        allocation: Allocation,
        *,
        number: int,
        is_final: bool,
    ) -> None:
        """`is_final` says that a failure of this attempt is not retried."""
        self._context = context
        self._record = context.record
        self._cancel = context.cancel
        self._machine = machine
        self._placement = placement
        self._settings = placement.settings
        self._preparation = preparation
        self.prepared = prepared
        self._allocation = allocation
        self._number = number
        self._is_final = is_final
        self._is_needed = placement.cell.id in context.needed
        # A shell is for the cell that was asked for.
        self._shell_mode = None if self._is_needed else context.options.shell
        self._limits = Limits(self._settings.timeout, self._settings.silence_timeout, machine.clock)
        self._log_name = self._record.attempt_log(placement.cell.id, number)
        self._artifacts_name = self._record.attempt_artifacts(placement.cell.id, number)
        # What it leaves that may still hold its devices.
        self.orphans: list[Orphan] = []
        # Whether the executor, and not a rule for the log, said that its engine was lost.
        self.lost_engine = False
        self._started_at = 0.0
        self._judged_at: float | None = None
        self._packages: str | None = None
        self._judge: CellJudge | None = None
        self._warnings: list[str] = []

    def unjudged(self) -> Attempt:
        """Make the attempt as it stands at its start."""
        return Attempt(
            outcome=Outcome(status=Status.MISSING),
            started=time.time(),
            seconds=0.0,
            devices=self._allocation.devices,
            log=self._log_name,
        )

    def run(self, on_judged: Callable[[Attempt], None]) -> Attempt:
        """Attach the devices and run the cell. The time in a machine's own queue does not count.

        `on_judged` is called once its processes are gone, before its artifacts are copied.
        """
        self._on_judged = on_judged
        with collecting_orphans(self.orphans), ExitStack() as stack:
            try:
                with file_errors():
                    self._attached = stack.enter_context(self._closing(self._attach()))
            except Exception as error:
                with suppress(OSError), self._open_log() as log:
                    log.note("matrixkit: this attempt never left the queue")
                return structs.replace(self.unjudged(), outcome=outcome_of(error))
            attempt = self._run()
        return structs.replace(attempt, warnings=tuple(self._warnings))

    @contextmanager
    def _closing(self, opening: AbstractContextManager[T]) -> Iterator[T]:
        """Enter it. If it then cannot be closed, that is a warning, and the outcome stands."""
        with ExitStack() as stack:
            yield stack.enter_context(opening)
            try:
                with file_errors():
                    stack.close()
            except MachineError as error:
                self._warnings.append(f"it was not cleaned up after: {error.problem}")

    def _attach(self) -> AbstractContextManager[AttachedDevices]:
        settings = self._settings
        time_limit = settings.timeout
        if time_limit and settings.preflight:
            time_limit *= 2
        if time_limit:
            time_limit += teardown_seconds(settings)
        if time_limit and self._shell_mode is ShellMode.ON_FAILURE:
            # Where a machine ends jobs by itself, the shell gets as long as the script.
            time_limit += settings.timeout or 0

        def waiting(reason: str) -> None:
            self._context.emit(CellWaiting(self._placement.cell.id, reason))

        allocation = replace(self._allocation, snapshot=self.prepared.snapshot)
        return self._machine.attach(allocation, settings, time_limit, waiting)

    def _enter_stage(self, text: str) -> None:
        self._context.emit(CellStage(self._placement.cell.id, self._record.hidden.mask_text(text)))

    def _open_log(self) -> Log:
        return Log(self._record.folder / self._log_name, self._record.hidden)

    def _run(self) -> Attempt:
        devices = self._attached.devices
        log_path = self._record.folder / self._log_name
        self._context.emit(CellStarted(self._placement.cell.id, self._number, devices, log_path))
        self._begun = structs.replace(self.unjudged(), devices=devices)
        self._started_at = time.monotonic()
        try:
            with file_errors(), self._open_log() as log:
                if self._shell_mode is ShellMode.INSTEAD:
                    outcome = self._only_shell()
                else:
                    outcome = self._preflight(log) or self._cell(log)
        except Exception as error:
            outcome = outcome_of(error)
            if isinstance(error, MachineError):
                self.lost_engine = error.cause == "daemon" and error.transient
        if (self._record.folder / self._artifacts_name).is_dir():
            return self._attempt(outcome, self._artifacts_name)
        return self._attempt(outcome)

    def _attempt(self, outcome: Outcome, artifacts: str | None = None) -> Attempt:
        return structs.replace(
            self._judge.add_to(self._begun) if self._judge else self._begun,
            outcome=outcome,
            seconds=round((self._judged_at or time.monotonic()) - self._started_at, 3),
            artifacts=artifacts,
            packages=self._packages,
            warnings=tuple(self._warnings),
        )

    def _preflight(self, log: Log) -> Outcome | None:
        settings = self._settings
        if not settings.preflight:
            return None
        from matrixkit.judge.outcome import judge_preflight

        self._enter_stage("preflight")
        job = self._job(helper_script(settings.preflight, settings))
        with self._closing(self.prepared.open(job)) as sandbox:
            describe = self._attached.describe
            with self._outlasting_loss():
                ending = run_to_completion(sandbox, log, self._limits, self._cancel, describe)
            outcome = judge_preflight(ending, self._job_context())
        return None if outcome.status.is_pass else outcome

    def _cell(self, log: Log) -> Outcome:
        if self._cancel.is_set():
            return Outcome.cancelled("stopped")
        recipe = self._preparation.recipe
        self._warnings += step_variable_warnings(
            self._placement, recipe, self._context.host_environment
        )
        cell_id = self._placement.cell.id
        cell_job = CellJob(self._context, self._job_context(), cell_id, self._number)
        job = replace(
            self._job(cell_job.script()),
            needed_outputs=self._needed_outputs(),
            epilogue=import_check(self._settings, recipe),
            keeps_python_path=reads_python_path(self._settings, source_index(recipe.source)),
        )
        with self._closing(self.prepared.open(cell_job.complete(job))) as sandbox:
            _load_judge_early()
            self._enter_stage("")
            with self._outlasting_loss():
                ending = cell_job.watch(sandbox, log, self._attached.describe, self._enter_stage)
            self._enter_stage("collecting its results")
            if ending.how is Stop.CANCELLED and not cell_job.failed_before_teardown:
                return Outcome.cancelled("stopped")
            from matrixkit.run.cell_judge import CellJudge

            judge = self._judge = CellJudge(self._context, cell_job, recipe.source)
            try:
                outcome = judge.judge(sandbox, ending)
            except StoppedError:
                return Outcome.cancelled("stopped")
            self._warnings += judge.warnings
            self._judged_at = time.monotonic()
            self._on_judged(self._attempt(outcome))
            if outcome.status.is_pass:
                # After the verdict, so that a long log keeps no device waiting.
                self._warnings += crash_warnings(log.printed(ending.printed_start), self._cancel)
            self._read_report(judge)
            self._collect(sandbox, outcome)
            if outcome.status.is_pass:
                self._keep_output(sandbox)
            if outcome.status.is_failure and self._is_final:
                self._offer_shell(sandbox, outcome)
        return outcome

    def _read_report(self, judge: CellJudge) -> None:
        assert self._preparation.base
        self._warnings += warnings_in(judge.report)
        packages = packages_used(
            judge.report,
            judge.environments,
            self._preparation.base.created,
            in_container=self._settings.in_container,
        )
        if packages:
            self._packages = self._record.add_packages(packages)

    def _only_shell(self) -> Outcome:
        job = replace(self._job(script=None), needed_outputs=self._needed_outputs())
        with self._closing(self.prepared.open(job)) as sandbox:
            self._offer_shell(sandbox, None)
        return Outcome.cancelled("a shell took the place of its script")

    def _offer_shell(self, sandbox: Sandbox, after: Outcome | None) -> None:
        debug_shell = self._context.options.debug_shell
        if debug_shell is None or self._shell_mode is None or self._cancel.is_set():
            return
        # Without marks, as nothing would take them out of the shell's output.
        script = cell_script(self._settings)
        if after and isinstance(sandbox, MultiNodeSandbox):
            sandbox.culprit = after.worker
        debug_shell(sandbox, script, after, self._record.hidden, self._cancel)

    @contextmanager
    def _outlasting_loss(self) -> Iterator[None]:
        try:
            yield
        except MachineError:
            # A container that we have lost sight of ends by itself, but not at once.
            if self._placement.resources.names:
                time.sleep(GRACE_SECONDS + 1)
            raise

    def _collect(self, sandbox: Sandbox, outcome: Outcome) -> None:
        writer = ArtifactWriter(
            self._record.folder / self._artifacts_name, self._record.hidden, self._cancel
        )
        try:
            with file_errors():
                sandbox.collect(writer)
        except StoppedError:
            self._warnings.append(CUT_SHORT)
        except MachineError as error:
            # Losing the artifacts must not hide why a cell failed.
            if outcome.status.is_pass:
                raise
            self._warnings.append(f"its artifacts are incomplete: {error.problem}")
        self._warnings += writer.warnings

    def _needed_outputs(self) -> Path | None:
        needs = self._placement.cell.needs
        return self._context.outputs.inputs(needs) if needs else None

    def _keep_output(self, sandbox: Sandbox) -> None:
        chunks = until_cancelled(sandbox.output(), self._cancel)
        # If the run is stopped, so are the cells that would have read it.
        with suppress(StoppedError), closing(chunks):
            self._warnings += self._context.outputs.save(
                self._placement.cell.id, chunks, even_if_empty=self._is_needed
            )

    def _job_context(self) -> JobContext:
        has_devices = bool(self._attached.devices)
        return JobContext(self._settings, self._limits, has_devices, self._placement.resources.port)

    def _job(self, script: Script | None) -> Job:
        assert self._preparation.fetched
        settings = self._settings
        host = self._context.host_environment
        env = {
            **host.passed(settings.pass_env),
            **self._attached.env,
            **self._lone_worker_variables(),
            **host.secrets([HUB_TOKEN]),
            **settings.env,
            **host.secrets(settings.secrets),
            **self._placement.cell.variables,
            "MATRIXKIT_ATTEMPT": str(self._number),
        }
        if self._context.options.only_tests and not self._is_needed:
            env["MATRIXKIT_PYTEST_ONLY"] = json.dumps(self._context.options.only_tests)
        return Job(
            self.prepared.snapshot,
            settings,
            script,
            workdir=settings.workdir,
            env=env,
            attachment=self._attached.attachment,
            host_inputs=self._preparation.fetched.host_inputs,
            allocation=self._allocation.name,
            uses_uv_project=self._uses_uv_project(),
        )

    def _lone_worker_variables(self) -> dict[str, str]:
        """With `nodes: 1` a cell gets the variables too, so that one script serves any number.

        Other cells do not, since many programs take `MASTER_ADDR` as a sign to wait for peers.
        """
        if not self._settings.has_nodes or self._settings.workers > 1:
            return {}
        port = self._attached.env.get("MASTER_PORT")
        return worker_variables(0, 1, Master.on_loopback(int(port) if port else None))

    def _uses_uv_project(self) -> bool:
        settings = self._settings
        if settings.in_container:
            return False
        source = source_index(self._preparation.recipe.source)
        return uses_uv_project(settings.scripts, settings.workdir, source)
