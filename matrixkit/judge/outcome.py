"""The outcome of one job: whose fault it was, the evidence, and the setting that fixes it."""

from __future__ import annotations

import logging
from collections.abc import Sequence

from msgspec.structs import replace

from matrixkit.agent.supervise import Stop
from matrixkit.executors.multi_node.sandbox import reported_name
from matrixkit.executors.protocol import Sandbox
from matrixkit.executors.running import Ending, file_fault
from matrixkit.judge.context import JobContext
from matrixkit.model.result import Outcome, Status

_log = logging.getLogger(__name__)
PASSED = Outcome(status=Status.PASSED, exit_code=0)
# The search of the whole output then says which check it was.
STOPPED_FOR_CHECK = Outcome(
    status=Status.FAILED,
    cause="forbid",
    reason="stopped, as the output had failed a check",
    detail="the output failed a check",
)


def judge(ending: Ending, context: JobContext) -> Outcome:
    _log.debug("judging %s, which ended with %s", ending.log.path, ending.how)
    if ending.how is Stop.CANCELLED:
        return Outcome.cancelled("stopped")
    if ending.log.error:
        return Outcome.of_error(file_fault(ending.log.error))
    if ending.succeeded:
        return PASSED
    if ending.how is Stop.FAILED_CHECK:
        return STOPPED_FOR_CHECK
    return _judge_failure(ending, context)


def _judge_failure(ending: Ending, context: JobContext) -> Outcome:
    from matrixkit.judge.failure import failed_outcome
    from matrixkit.judge.timeouts import crashed, overran, timed_out
    from matrixkit.judge.workers import culprit

    if ending.workers and not ending.overran and (run := culprit(ending, context)):
        how = ending.how if isinstance(ending.how, Stop) else run.exit or ending.how
        outcome = judge(ending.of_worker(run, how), context.of_worker(run.worker))
        return replace(outcome, worker=run.worker)
    if ending.how is Stop.CRASH:
        return crashed(ending, context)
    if isinstance(ending.how, Stop):
        return timed_out(ending.how, ending, context)
    if ending.overran:
        return overran(ending.overran, ending.how, ending, context.limits)
    return failed_outcome(ending.how, ending, context)


def judge_step(
    ending: Ending, context: JobContext, title: str, commands: Sequence[str], sandbox: Sandbox
) -> Outcome:
    outcome = judge(ending, context)
    if not outcome.status.is_red:
        return outcome
    from matrixkit.judge.commands.failed_command import failed_command, with_command

    file_name = reported_name("script", outcome.worker)
    command = failed_command(sandbox.report(), file_name, commands, ending.log.secrets)
    outcome = with_command(outcome, command, commands).naming_worker()
    detail = outcome.detail or outcome.reason
    outcome = replace(outcome, reason=f"{title}: {outcome.reason}", detail=detail, sick=False)
    if outcome.status is Status.TIMEOUT:
        return replace(outcome, cause="setup", fix="raise setup_timeout")
    if outcome.status is Status.FAILED:
        fix = None if outcome.cause == "memory" else outcome.fix
        return replace(outcome, cause="setup", fix=fix)
    return outcome


def judge_preflight(ending: Ending, context: JobContext) -> Outcome:
    outcome = judge(ending, context)
    if not outcome.status.is_red or ending.log.error:
        return outcome
    outcome = outcome.naming_worker()
    return replace(
        outcome,
        status=Status.ERROR,
        cause="preflight",
        reason=f"preflight failed: {outcome.reason}",
        sick=True,
    )
