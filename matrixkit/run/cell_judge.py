"""Judging all that a cell's job leaves: how its scripts ended, its tests, output and packages."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from itertools import chain

from msgspec.structs import replace

from matrixkit.agent.log import Log, tail
from matrixkit.agent.supervise import Stop
from matrixkit.executors.multi_node.sandbox import reported_name
from matrixkit.executors.protocol import Exit, Sandbox
from matrixkit.executors.running import Ending, file_errors
from matrixkit.executors.sequence import PartRun
from matrixkit.judge.cases.collector import CaseCollector, Collected
from matrixkit.judge.cases.verdict import gap_warning, judge_summaries, judge_tests
from matrixkit.judge.environments import Environment, probed_environments
from matrixkit.judge.golden_file import accept_command, golden_values
from matrixkit.judge.outcome import STOPPED_FOR_CHECK, judge
from matrixkit.judge.output_checks import check_output
from matrixkit.judge.search import SLOW_FIX, slow_pattern
from matrixkit.judge.sequence import SequenceJudge, SequenceVerdict, ServiceLog
from matrixkit.judge.stacks import dumps_in_log, stacks_of, with_stacks
from matrixkit.judge.versions import judge_versions
from matrixkit.judge.worker_checks import WorkerChecks
from matrixkit.model.errors import MachineError, StoppedError
from matrixkit.model.result import Attempt, Outcome, Stack, Status
from matrixkit.model.settings import Settings
from matrixkit.record.curves import curves_file, write_curves
from matrixkit.record.origin import in_ci
from matrixkit.run.cell_job import CellJob
from matrixkit.run.context import RunContext
from matrixkit.run.job_results import ResultsReader, StacksReader
from matrixkit.source.frozen import Files

_DIAGNOSIS_BYTES = 1 << 20
_SUMMARY_BYTES = 64 << 10


class CellJudge:
    def __init__(self, run: RunContext, job: CellJob, source: Files) -> None:
        self._source = source
        self._root = run.project.root
        self._record = run.record
        self._cancel = run.cancel
        self._must_run_tests = job.context.has_devices and (run.options.require_hardware or in_ci())
        self._context = job.context
        self._settings = job.context.settings
        self._cell_id = job.cell_id
        self._attempt = job.attempt
        self._hooks = job.hooks
        self._monitor = job.sequence
        self._verdict = SequenceVerdict(Outcome(status=Status.MISSING))
        self._collected = Collected()
        self._stacks: tuple[Stack, ...] = ()
        self._checks: WorkerChecks | None = None
        self._curves_file: str | None = None
        self.warnings: list[str] = []
        # What its supervisor said at the end.
        self.report: list[str] = []
        # What its Pythons said of themselves.
        self.environments: list[Environment] = []

    def add_to(self, attempt: Attempt) -> Attempt:
        return replace(
            attempt,
            metrics=self._checks.metrics if self._checks else {},
            steps=self._verdict.steps,
            services=self._verdict.services,
            teardown=self._verdict.teardown,
            tests=self._collected.tests,
            stacks=self._stacks,
            curves=self._curves_file,
        )

    def judge(self, sandbox: Sandbox, ending: Ending) -> Outcome:
        """Raises StoppedError if the run is stopped before there is a verdict."""
        with ExitStack() as stack:
            service_logs = self._open_service_logs(stack)
            lost = self._read_results(sandbox, service_logs)
            self._verdict = self._judge_scripts(ending, service_logs)
        self.warnings += self._verdict.warnings
        outcome = self._verdict.outcome
        if lost:
            # Its tests may have failed. But losing them must not hide why a cell is red.
            if outcome.status.is_pass:
                raise lost
            self.warnings.append(f"its tests and service logs are incomplete: {lost.problem}")
        if outcome.detail == STOPPED_FOR_CHECK.detail:
            outcome = self._failed_check(ending) or outcome
        outcome = self._judge_tests(outcome, ending)
        outcome = self._check_output(outcome, ending)
        probed = probed_environments(self.report)
        outcome = judge_versions(outcome, self._settings, self.environments, probed)
        # Last, so that a cell is only ever called off its golden values if all else is well.
        self._store_curves(acceptable=not outcome.status.is_red)
        if self._checks and not outcome.status.is_red:
            outcome = self._checks.golden_violation(self._how_to_accept()) or outcome
        return self._add_stacks(outcome, sandbox, ending).naming_worker()

    def _open_service_logs(self, stack: ExitStack) -> dict[int, ServiceLog]:
        logs = {}
        for number, service in enumerate(self._settings.services, 1):
            name = self._record.service_log(self._cell_id, self._attempt, number, service)
            log = stack.enter_context(Log(self._record.folder / name, self._record.hidden))
            logs[number] = ServiceLog(name, log)
        return logs

    def _read_results(self, sandbox: Sandbox, logs: dict[int, ServiceLog]) -> MachineError | None:
        """Returns the error that kept some of them back, if one did."""
        settings, record = self._settings, self._record
        file_name = record.attempt_tests(self._cell_id, self._attempt)
        lost = None
        with CaseCollector(settings, record.hidden) as cases:
            try:
                with file_errors():
                    self.report = sandbox.report()
                    if self._hooks or settings.junit or logs:
                        reader = ResultsReader(settings, cases, logs, self._cancel)
                        sandbox.collect(reader, "results")
                        ranks = tuple(reader.ranks)
                        self._context = dataclasses.replace(self._context, ranks=ranks)
                        self.environments = reader.environments
            except MachineError as error:
                lost = error
            self._collected = cases.finish(record.folder, file_name)
        self.warnings += self._collected.warnings
        return lost

    def _judge_scripts(self, ending: Ending, logs: dict[int, ServiceLog]) -> SequenceVerdict:
        if self._monitor is None:
            outcome = judge(ending, self._context)
            return SequenceVerdict(self._locate(outcome, "script", self._settings.run))
        log_name = self._record.attempt_log(self._cell_id, self._attempt)
        return SequenceJudge(
            self._monitor, ending, self._context, log_name, logs, self._with_command
        ).verdict()

    def _with_command(self, outcome: Outcome, run: PartRun) -> Outcome:
        return self._locate(outcome, run.part.file_name, run.part.commands)

    def _locate(self, outcome: Outcome, file_name: str, commands: Sequence[str]) -> Outcome:
        if not outcome.status.is_red:
            return outcome
        from matrixkit.judge.commands.failed_command import failed_command, with_command

        name = reported_name(file_name, outcome.worker)
        command = failed_command(self.report, name, commands, self._record.hidden)
        return with_command(outcome, command, commands)

    def _judge_tests(self, outcome: Outcome, ending: Ending) -> Outcome:
        settings = self._settings
        log_ends = [
            tail(own.log.path, _SUMMARY_BYTES, own.start, self._end_of_steps(worker))
            for worker, own in enumerate(_by_worker(ending) if settings.collect_tests else ())
        ]
        warnings = (gap_warning(each, self._collected) for each in log_ends)
        self.warnings += dict.fromkeys(filter(None, warnings))
        outcome = judge_summaries(outcome, log_ends, self._collected, must_run=self._must_run_tests)
        commands = [*settings.run, *(command for step in settings.steps for command in step.run)]
        lines = "\n".join(commands).replace("\\\n", " ").strip().splitlines()
        return judge_tests(
            outcome,
            self._collected,
            self._context,
            must_run=self._must_run_tests,
            is_only_command=len(lines) == 1,
        )

    def _end_of_steps(self, worker: int) -> int | None:
        """Where the teardown's part of its log begins. None if the cell is a single script."""
        if self._monitor is None:
            return None
        runs = (run.workers.get(worker) for run in self._monitor.of_kind("step"))
        return max((own.output_end.stored for own in runs if own and own.output_end), default=0)

    def _failed_check(self, ending: Ending) -> Outcome | None:
        """Say which check it was stopped for."""
        found = self._search(ending, replace(self._settings, expect=())).early_violation()
        if found is None:
            return None
        from matrixkit.judge.failure import uncaught_error

        reason = f"{found.reason}; it was stopped early"
        own = _by_worker(ending)[found.worker or 0]
        if error := uncaught_error(own, self._context):
            reason += f", after {error.reason}"
        return replace(found, reason=reason, detail=found.detail or found.reason, exit_code=None)

    def _check_output(self, outcome: Outcome, ending: Ending) -> Outcome:
        if outcome.status.is_red:
            if self._checks is None:
                self._measure_failure(ending)
            return outcome
        if violation := self._search(ending, self._settings).violation():
            return violation
        if isinstance(ending.how, Exit) and ending.how.out_of_memory:
            self.warnings.append("it passed, but the kernel killed a process for want of memory")
        return outcome

    def _measure_failure(self, ending: Ending) -> None:
        """Record a red cell's metrics. Nothing that goes wrong here may hide why it is red."""
        settings = replace(self._settings, expect=(), forbid=())
        with suppress(StoppedError, MachineError, OSError):
            if too_slow := self._search(ending, settings).too_slow:
                self.warnings.append(f"{slow_pattern(too_slow)}; {SLOW_FIX}")

    def _search(self, ending: Ending, settings: Settings) -> WorkerChecks:
        golden = golden_values(settings, self._source, self._root)
        outputs = [self._output(worker, own) for worker, own in enumerate(_by_worker(ending))]
        secrets = ending.log.secrets
        self._checks = WorkerChecks(
            [check_output(output, secrets, settings, self._cancel, golden) for output in outputs]
        )
        self.warnings += self._checks.warnings
        return self._checks

    def _store_curves(self, *, acceptable: bool) -> None:
        if not (self._checks and (curves := self._checks.curves)):
            return
        record, name = self._record, curves_file(self._cell_id, self._attempt)
        try:
            write_curves(record.folder / name, curves, record.hidden, acceptable=acceptable)
        except OSError as error:
            self.warnings.append(f"the points of its metrics are not recorded: {error.strerror}")
        else:
            self._curves_file = name

    def _how_to_accept(self) -> str:
        plan, command = self._record.plan, accept_command([self._cell_id])
        if self._settings.repo:
            return "update the golden file in the repository that the cell runs"
        if plan.origin.in_ci:
            advice = f"download the record and run: {command} --from FOLDER"
        elif plan.is_one_off:
            advice = f"run: {command} --from {plan.run_id}"
        else:
            advice = f"run: {command}"
        if self._settings.ref:
            return f"{advice}; then commit the file, and move ref to that commit"
        return advice

    def _output(self, worker: int, ending: Ending) -> Iterator[bytes]:
        """Read what a worker's script or steps printed, without our headings and the teardown."""
        if self._monitor is None:
            return ending.log.printed(ending.printed_start)
        ranges = self._monitor.script_output(worker)
        return chain.from_iterable(_whole_lines(ending.log.printed(*each)) for each in ranges)

    def _add_stacks(self, outcome: Outcome, sandbox: Sandbox, ending: Ending) -> Outcome:
        runs = self._monitor.runs.values() if self._monitor else ()
        stops = [run.stopped_at.stored for run in runs if run.stop and run.stopped_at]
        if ending.how in (Stop.TIMEOUT, Stop.SILENCE, Stop.CRASH):
            stops.append(ending.end or 0)
        if not stops:
            return outcome
        log = ending.log
        diagnosis = tail(log.path, _DIAGNOSIS_BYTES, min(stops), min(stops) + _DIAGNOSIS_BYTES)
        reader = StacksReader(log.secrets, self._context.ranks)
        if self._settings.collect_tests:
            with suppress(MachineError, OSError):
                sandbox.collect(reader, "stacks")
        dumps = reader.dumps()
        for dump in dumps:
            own = log if dump.worker is None else log.of_worker(dump.worker)
            own.note(dump.for_log)
        if not outcome.status.is_red:
            return outcome
        dumps += dumps_in_log(diagnosis, has_several_workers=bool(ending.workers))
        self._stacks = stacks_of(dumps, self._settings.workspace)
        was_waiting = outcome.status is Status.TIMEOUT or outcome.cause == "crash"
        return with_stacks(outcome, self._stacks) if was_waiting else outcome


def _by_worker(ending: Ending) -> list[Ending]:
    return [ending.of_worker(run, ending.how) for run in ending.workers] or [ending]


def _whole_lines(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """End the last line, so that it does not run into the first of the next step."""
    block = b"\n"
    for block in blocks:
        yield block
    if not block.endswith(b"\n"):
        yield b"\n"
