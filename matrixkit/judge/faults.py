"""Whose fault a failure is, given the rule that explains it and what the job had."""

from __future__ import annotations

from msgspec.structs import replace

from matrixkit.judge.context import JobContext
from matrixkit.judge.logs import rules
from matrixkit.model.result import Outcome, Status
from matrixkit.model.settings import LogRule


def with_rule(failed: Outcome, rule: LogRule, context: JobContext) -> Outcome:
    """Give a failed outcome the rule's cause, fix and status. Its reason stays."""
    failed = replace(failed, cause=rule.cause, fix=rule.fix)
    if rule is rules.NO_GPU and not context.has_devices:
        return replace(failed, fix="the cell leased no device; set accelerator")
    # On a network of its own, the cell clashed with itself.
    if rule.fault == "code" or (rule is rules.PORT and not context.shares_network):
        return failed
    return replace(
        failed,
        status=Status.ERROR,
        transient=rule.fault == "transient",
        sick=rule.fault == "machine" and rule.cause == "device" and context.has_devices,
    )
