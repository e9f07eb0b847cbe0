"""The outcome of a job that has steps, services or a teardown, and how each of them ended."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from matrixkit.agent.log import START, Log, Position
from matrixkit.agent.supervise import Stop
from matrixkit.executors.monitor import WorkerRun
from matrixkit.executors.protocol import Exit
from matrixkit.executors.running import Ending
from matrixkit.executors.sequence import PartRun, SequenceMonitor
from matrixkit.judge.context import JobContext
from matrixkit.judge.outcome import PASSED, judge
from matrixkit.model.result import Outcome, Part, PartStatus, Status
from matrixkit.model.text import duration, one_line

_UNFINISHED = Outcome(
    status=Status.FAILED, cause="script", reason="the job ended before its script did"
)
_STOPPED = Outcome(status=Status.FAILED, reason="stopped, as another worker failed")


@dataclass
class ServiceLog:
    """What a service printed, followed by the last try of its `ready`."""

    # From the record folder.
    name: str
    log: Log
    # Where each script's output lies, by the script's key and its worker.
    ranges: dict[tuple[str, int], tuple[Position, Position]] = field(default_factory=dict)


@dataclass(frozen=True)
class SequenceVerdict:
    outcome: Outcome
    steps: tuple[Part, ...] = ()
    services: tuple[Part, ...] = ()
    teardown: Part | None = None
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class SequenceJudge:
    monitor: SequenceMonitor
    # Of the whole job.
    ending: Ending
    context: JobContext
    log_name: str
    # By the service's number.
    service_logs: Mapping[int, ServiceLog]
    # Adds the command that failed to the outcome of a script.
    with_command: Callable[[Outcome, PartRun], Outcome]

    def verdict(self) -> SequenceVerdict:
        services = [(run, self._service(run)) for run in self.monitor.of_kind("service")]
        steps = [(run, self._script(run)) for run in self.monitor.of_kind("step")]
        teardown = None
        warnings = []
        for run in self.monitor.of_kind("teardown"):
            teardown = self._part(run, self._script(run))
            if teardown.status != "passed":
                warnings.append(_teardown_warning(teardown))
        return SequenceVerdict(
            self._outcome(_red(services), _red(steps)),
            tuple(self._part(run, outcome) for run, outcome in steps if run.part.name),
            tuple(self._service_part(run, outcome) for run, outcome in services),
            teardown,
            tuple(warnings),
        )

    def _outcome(
        self, services: list[tuple[PartRun, Outcome]], steps: list[tuple[PartRun, Outcome]]
    ) -> Outcome:
        if self.ending.log.error:
            return judge(self.ending, self.context)
        # A slow worker may have been stopped in an earlier step than the one that failed.
        were_stopped = [each for each in steps if each[1] is _STOPPED]
        steps = [each for each in steps if each[1] is not _STOPPED]
        if services:
            # The others may have needed the one that went first.
            service = min(services, key=lambda each: self._failed_at(each[0]))
            if not steps or not self._stands_apart(*steps[0], service[1]):
                return _named(*service)
        if steps:
            return _named(*steps[0])
        has_steps_left = not all(
            map(self.monitor.has_begun_everywhere, self.monitor.of_kind("step"))
        )
        if has_steps_left or were_stopped or not self.monitor.has_reached("script"):
            return _UNFINISHED if self.ending.succeeded else judge(self.ending, self.context)
        if self.monitor.has_reached("sequence") and isinstance(self.ending.how, Exit):
            # An image's entry point runs around the scripts, and may fail after them.
            return judge(self.ending, self.context)
        return PASSED

    def _failed_at(self, service: PartRun) -> float:
        return (service.ended or 0.0) if service in self.monitor.lost_services else float("inf")

    def _stands_apart(self, step: PartRun, outcome: Outcome, of_service: Outcome) -> bool:
        """Whether a red step decides, though a service failed too. A client often notices first."""
        if outcome.status is Status.TIMEOUT:
            return True
        begun = [run for run in self.monitor.of_kind("step") if run.began is not None]
        is_excuse = outcome.status is Status.FAILED and of_service.status is Status.ERROR
        return is_excuse and step is not begun[-1]

    def _script(self, run: PartRun) -> Outcome | None:
        """Judge a step or the teardown. One that never began, on some worker, has no outcome."""
        if run.began is None:
            return None
        if run.was_cut_short and self.monitor.lost_services:
            name = self.monitor.lost_services[0].part.name
            return Outcome(status=Status.FAILED, reason=f"stopped, as the service {name} exited")
        how = run.stop or self._exit(run)
        if run.running and not run.stop and not run.exit_code:
            if self.ending.succeeded:
                return _UNFINISHED
            how = self.ending.how
        workers = self._workers(run)
        is_only_stopped = any(w.was_stopped for w in workers) and not any(
            w.has_failed for w in workers
        )
        if is_only_stopped and not run.stop:
            return _STOPPED
        if failed := [each.exit for each in workers if each.has_failed and not run.stop]:
            how = failed[0] or how
        ending = self._ending(how, self.ending.log, run.start, run.stopped_at or run.end)
        ending = dataclasses.replace(ending, workers=workers)
        context = dataclasses.replace(self.context, limits=run.limits) if run.stop else self.context
        outcome = self.with_command(judge(ending, context), run)
        if outcome.status.is_pass and not self.monitor.has_begun_everywhere(run):
            return None
        return outcome

    def _workers(self, run: PartRun) -> tuple[WorkerRun, ...]:
        """Say how the script ended on each of several workers that began it."""
        found: list[WorkerRun] = []
        for whole in self.ending.workers:
            own = run.workers.get(whole.worker)
            if own is None:
                continue
            if own.worker in run.running and own.deadline is None:
                # It ended with its driver.
                found.append(dataclasses.replace(whole, start=own.start))
            elif own.exit and whole.exit and whole.exit.out_of_memory:
                found.append(dataclasses.replace(own, exit=Exit(own.exit.code, out_of_memory=True)))
            else:
                found.append(own)
        return tuple(found)

    def _service(self, run: PartRun) -> Outcome | None:
        if run.began is None:
            return None
        if run in self.monitor.lost_services:
            return self._exited(run)
        ready = self._ready_of(run)
        return self._never_ready(run, ready) if ready and ready.stop else PASSED

    def _exited(self, run: PartRun) -> Outcome:
        output = self._service_output(run, run.worker)
        if not run.exit_code:
            from matrixkit.judge.timeouts import last_lines, last_words

            lines = last_lines(output)
            return Outcome(
                status=Status.FAILED,
                cause="service",
                reason=f"it exited with status 0; {last_words(lines)}",
                fix="a service must keep running, in the foreground",
                exit_code=0,
                excerpt=lines,
                worker=self._worker_of(run),
            )
        outcome = replace(judge(output, self.context), worker=self._worker_of(run))
        outcome = self.with_command(outcome, run)
        return replace(outcome, cause="service") if outcome.status is Status.FAILED else outcome

    def _never_ready(self, run: PartRun, ready: PartRun) -> Outcome:
        whose = "its" if ready.limits.total == ready.part.timeout else "the cell's"
        late = Outcome(
            status=Status.FAILED,
            cause="service",
            reason=f"not ready after {duration(ready.limits.total or 0)}",
            fix=f"if it was only slow, raise {whose} timeout",
            worker=self._worker_of(ready),
        )
        from matrixkit.judge.timeouts import last_lines, unfinished

        late = unfinished(late, self._service_output(run, ready.worker), self.context)
        if answer := last_lines(self._service_output(ready, ready.worker)):
            return replace(late, reason=f"{late.reason}; ready said: {one_line(answer[-1], 150)}")
        return late

    def _worker_of(self, run: PartRun) -> int | None:
        return run.worker if self.monitor.has_several_workers else None

    def _ready_of(self, service: PartRun) -> PartRun | None:
        return self.monitor.runs.get(f"ready-{service.part.number}")

    def _service_output(self, run: PartRun, worker: int) -> Ending:
        own = self.service_logs[run.part.number]
        start, end = own.ranges.get((run.part.key, worker), (START, START))
        return self._ending(self._exit(run), own.log, start, end)

    def _exit(self, run: PartRun) -> Exit:
        # The kernel's kills are known only for the job as a whole.
        has_kill = isinstance(self.ending.how, Exit) and self.ending.how.out_of_memory
        return Exit(run.exit_code, out_of_memory=has_kill)

    def _ending(self, how: Stop | Exit, log: Log, start: Position, end: Position) -> Ending:
        return Ending(how, log, start.stored, start.printed, self.ending.cancel).until(end)

    def _part(self, run: PartRun, outcome: Outcome | None) -> Part:
        if outcome is None:
            return Part(name=run.part.name, status="skipped", worker_bytes=self._worker_bytes(run))
        return Part(
            name=run.part.name,
            status=_part_status(outcome),
            exit_code=outcome.exit_code,
            seconds=round(run.seconds, 3),
            reason=outcome.naming_worker().reason,
            log=self.log_name,
            log_start=run.start.stored,
            log_end=run.end.stored,
            worker_bytes=self._worker_bytes(run),
        )

    def _worker_bytes(self, run: PartRun) -> dict[int, tuple[int, int]]:
        if not self.monitor.has_several_workers or run.part.kind == "service":
            return {}
        return {
            worker: (own.start.stored, (own.output_end or own.start).stored)
            for worker, own in run.workers.items()
        }

    def _service_part(self, run: PartRun, outcome: Outcome | None) -> Part:
        part = self._part(run, outcome)
        if outcome is None:
            return part
        own = self.service_logs[run.part.number]
        part = replace(part, log=own.name, log_start=0, log_end=own.log.size)
        if outcome.status.is_pass:
            # It was ended with the job.
            part = replace(part, exit_code=None)
        ready = self._ready_of(run)
        if ready and ready.exit_code == 0 and not ready.stop and not ready.was_cut_short:
            return replace(part, ready_seconds=round((ready.ended or 0) - (run.began or 0), 3))
        return part


def _red(runs: list[tuple[PartRun, Outcome | None]]) -> list[tuple[PartRun, Outcome]]:
    return [(run, outcome) for run, outcome in runs if outcome and not outcome.status.is_pass]


def _named(run: PartRun, outcome: Outcome) -> Outcome:
    if not run.part.name:
        return outcome
    reason = f"{run.part.kind} {run.part.name}: {outcome.reason}"
    return replace(outcome, reason=reason, detail=outcome.detail or outcome.reason)


def _part_status(outcome: Outcome) -> PartStatus:
    if outcome.status is Status.TIMEOUT:
        return "timeout"
    return "passed" if outcome.status.is_pass else "failed"


def _teardown_warning(teardown: Part) -> str:
    if teardown.status == "skipped":
        return "its teardown did not run, as the job had ended"
    return f"its teardown failed: {teardown.reason}"
