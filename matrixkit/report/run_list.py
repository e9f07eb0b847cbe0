"""A project's runs, one to a line or as JSON data."""

from __future__ import annotations

import shlex
import time
from collections.abc import Iterator, Sequence
from typing import Any

from rich.text import Text

from matrixkit.model.errors import ExitCode
from matrixkit.model.text import counted, duration, one_line
from matrixkit.record.record import Record
from matrixkit.report import wording
from matrixkit.report.terminal import table

_STYLES = {ExitCode.GREEN: "green", ExitCode.FAILED: "bold red"}
_UNITS = (("day", 86400), ("hour", 3600), ("minute", 60))


def as_data(record: Record) -> dict[str, Any]:
    plan = record.plan
    seconds = _seconds(record)
    return {
        "run": plan.run_id,
        "state": record.state,
        "totals": {status.value: count for status, count in record.totals.items()},
        "exit_status": int(record.verdict),
        "started": plan.started,
        "seconds": None if seconds is None else round(seconds, 3),
        "commit": plan.origin.commit,
        "arguments": list(plan.arguments),
        "repro_of": plan.replay_of,
        "path": str(record.folder),
    }


def lines(records: Sequence[Record]) -> Iterator[Text]:
    return table(("RUN", "STATE", "STARTED", "TIME", "RESULTS", "CELLS"), map(_row, records))


def _row(record: Record) -> list[Text]:
    seconds = _seconds(record)
    totals = (Text(f"{n} {each.value}", wording.STYLES[each]) for each, n in record.totals.items())
    return [
        Text(one_line(record.plan.run_id)),
        _state(record),
        Text(_ago(time.time() - record.plan.started)),
        Text("-" if seconds is None else duration(seconds)),
        Text(", ").join(totals) or Text("nothing to run", "dim"),
        Text(one_line(_subject(record), 70), "dim"),
    ]


def _state(record: Record) -> Text:
    if record.end is None:
        return Text(record.state, "cyan" if record.is_live else "bold magenta")
    return Text(wording.verdict(record).lower(), _STYLES.get(record.verdict, "yellow"))


def _seconds(record: Record) -> float | None:
    if record.state == "killed":
        return None
    until = record.end.finished if record.end else time.time()
    return max(0.0, until - record.plan.started)


def _ago(seconds: float) -> str:
    for unit, size in _UNITS:
        if seconds >= size:
            return f"{counted(int(seconds // size), unit)} ago"
    return "just now"


def _subject(record: Record) -> str:
    """Say what was run: the one cell, or the suites."""
    plan, cells = record.plan, record.plan.own_cells
    names = [cells[0].id] if len(cells) == 1 else dict.fromkeys(cell.suite for cell in cells)
    text = ", ".join(names)
    if plan.replay_of:
        return f"repro of {text}"
    return f"{text} -- {shlex.join(plan.arguments)}" if plan.arguments else text
