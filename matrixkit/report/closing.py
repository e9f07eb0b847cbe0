"""What a run ends with: the summary, and in GitHub Actions all that goes with it."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from rich.text import Text

from matrixkit.model.errors import ExitCode
from matrixkit.record.record import Record
from matrixkit.report import actions, text
from matrixkit.report.invocation import Invocation
from matrixkit.report.terminal import show

_LEAST_USEFUL_BYTES = 4096


def conclude(record: Record, invocation: Invocation, here: Path, *, streamed: bool = False) -> None:
    if actions.in_actions():
        if not streamed and record.verdict is not ExitCode.INTERRUPTED:
            actions.fold_logs(record)
        actions.annotate(record)
        _add_step_summary(record, invocation)
    with actions.commands_suspended():
        show(text.summary(record, invocation, here))


def _add_step_summary(record: Record, invocation: Invocation) -> None:
    from matrixkit.report import markdown

    if not (path := os.environ.get("GITHUB_STEP_SUMMARY")):
        return
    try:
        with open(path, "ab") as file:
            room = markdown.LIMIT_BYTES - file.tell()
            if room >= _LEAST_USEFUL_BYTES:
                page = markdown.render(record, invocation, limit_bytes=room)
                file.write(f"\n{page}".encode(errors="replace"))
    except OSError as error:
        show([Text(f"matrixkit: cannot write the step summary: {error.strerror}")], sys.stderr)
