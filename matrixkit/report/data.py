"""Cells and records as JSON data. These fields are public: add to them, but change none."""

from __future__ import annotations

import json
from typing import Any

from msgspec.structs import asdict

from matrixkit.model.cell import Cell
from matrixkit.model.errors import ExitCode
from matrixkit.model.result import Attempt, FailedCommand, Part, Result, Stack
from matrixkit.model.testcases import Failure, Tests
from matrixkit.record.device_time import DeviceTime
from matrixkit.record.record import Record
from matrixkit.report import wording
from matrixkit.report.invocation import Invocation

REPORT_FORMAT = 1


def render(record: Record, invocation: Invocation) -> str:
    return as_json(of_record(record)) + "\n"


def as_json(value: Any) -> str:
    # Printed to a GitHub Actions log, this sequence would be a command anywhere in a line.
    return json.dumps(value, indent=2).replace("##[", "#\\u0023[")


def of_cell(cell: Cell) -> dict[str, Any]:
    settings = cell.settings
    return {
        "id": cell.id,
        "suite": cell.suite,
        "path": cell.path,
        "matrix": cell.matrix,
        "runtime": settings.runtime,
        "image": settings.image,
        "workdir": settings.workdir,
        "run": list(settings.run),
        "args": list(settings.args),
        "accelerator": settings.accelerator,
        "devices": settings.devices,
        "tags": list(settings.tags),
        "owners": list(settings.owners),
        "runner": settings.runner,
        "manual": settings.manual,
        "skip": settings.skip,
        "steps": [asdict(step) for step in settings.steps],
        "services": {name: asdict(service) for name, service in settings.services.items()},
        "teardown": list(settings.teardown),
        "needs": list(cell.needs),
        "nodes": settings.workers,
    }


def of_record(record: Record) -> dict[str, Any]:
    return {
        "format": REPORT_FORMAT,
        "run": record.plan.run_id,
        "path": str(record.folder),
        "commit": record.plan.origin.commit,
        "url": record.plan.origin.url,
        "ok": record.verdict is ExitCode.GREEN,
        "exit_status": int(record.verdict),
        "totals": {status.value: count for status, count in record.totals.items()},
        "notes": wording.run_notes(record),
        "state": record.state,
        "arguments": list(record.plan.arguments),
        "device_seconds": DeviceTime.of(record)._asdict(),
        "cells": [_of_result(cell, result) for cell, result in record.rows],
    }


def _of_result(cell: Cell, result: Result) -> dict[str, Any]:
    last = result.attempts[-1] if result.attempts else None
    deciding = result.deciding_attempt
    return {
        "id": result.id,
        "matrix": cell.matrix,
        "status": result.status.value,
        "exit_code": result.outcome.exit_code,
        "attempts": len(result.attempts),
        "seconds": round(result.seconds, 3),
        "runtime": result.runtime,
        "image": result.image,
        "device_ids": [device.id for device in last.devices] if last else [],
        "cause": result.outcome.cause,
        "reason": result.outcome.reason,
        "fix": result.outcome.fix,
        "log": result.log,
        "artifacts": last.artifacts if last else None,
        "metrics": result.metrics,
        "quarantined": result.quarantined,
        "trend": result.trend,
        "history": of_history(result),
        "owners": list(cell.settings.owners),
        "warnings": result.warnings,
        "each_attempt": [_of_attempt(attempt) for attempt in result.attempts],
        "error": result.outcome.detail,
        "rank": result.outcome.rank,
        "frame": result.outcome.frame,
        "command": _of_command(result.outcome.command),
        "excerpt": list(result.outcome.excerpt),
        "steps": [_of_step(step) for step in deciding.steps] if deciding else [],
        "services": [_of_service(service) for service in deciding.services] if deciding else [],
        "teardown": _of_step(deciding.teardown) if deciding and deciding.teardown else None,
        "tests": _of_tests(result.tests) if result.tests else None,
        "stacks": [_of_stack(stack) for stack in deciding.stacks] if deciding else [],
        "curves": deciding.curves if deciding else None,
        "needs": list(cell.needs),
        "culprit": result.culprit and result.culprit.as_json(),
        "culprit_reason": result.culprit_reason,
        "worker": result.outcome.worker,
    }


def _of_command(command: FailedCommand | None) -> dict[str, Any] | None:
    if command is None:
        return None
    place = {"script": command.script, "line": command.line, "called_from": command.called_from}
    return place | {"text": command.text}


def _of_part(part: Part) -> dict[str, Any]:
    return {
        "name": part.name,
        "status": part.status,
        "exit_code": part.exit_code,
        "seconds": round(part.seconds, 3),
        "reason": part.reason,
    }


def _of_step(step: Part) -> dict[str, Any]:
    return _of_part(step) | {"log_start": step.log_start, "log_end": step.log_end}


def _of_service(service: Part) -> dict[str, Any]:
    return _of_part(service) | {"ready_seconds": service.ready_seconds, "log": service.log}


def _of_tests(tests: Tests) -> dict[str, Any]:
    return {
        "passed": tests.passed,
        "failed": tests.failed,
        "skipped": tests.skipped,
        "failures": [_of_failure(failure) for failure in tests.failures],
        "flaky": list(tests.flaky),
        "file": tests.file,
    }


def _of_failure(failure: Failure) -> dict[str, Any]:
    return {
        "name": failure.name,
        "message": failure.message,
        "trend": failure.trend,
        "flaky": failure.is_flaky,
        "rank": failure.rank,
        "frame": failure.frame,
    }


def _of_stack(stack: Stack) -> dict[str, Any]:
    return {"process": stack.process, "frame": stack.own_frame, "frames": list(stack.frames)}


def of_history(result: Result) -> dict[str, Any]:
    runs = [
        {"run": p.run_id, "status": p.status.value, "seconds": p.seconds, "metrics": p.metrics}
        for p in result.past
    ]
    usual = wording.usual_seconds(result)
    return {"runs": runs, "flake_rate": wording.flake_rate(result), "usual_seconds": usual}


def _of_attempt(attempt: Attempt) -> dict[str, Any]:
    return {
        "status": attempt.outcome.status.value,
        "cause": attempt.outcome.cause,
        "reason": attempt.outcome.reason,
        "started": attempt.started,
        "seconds": attempt.seconds,
        "device_ids": [device.id for device in attempt.devices],
        "log": attempt.log,
        "artifacts": attempt.artifacts,
        "curves": attempt.curves,
        "worker": attempt.outcome.worker,
    }
