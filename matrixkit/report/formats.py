"""Writing a record to standard output in one of the formats."""

from __future__ import annotations

import sys
from pathlib import Path

from matrixkit.record.record import Record
from matrixkit.report import data, text
from matrixkit.report.invocation import Invocation
from matrixkit.report.terminal import show, writing_to


def write(name: str, record: Record, invocation: Invocation, here: Path) -> None:
    if name == "text":
        show(text.summary(record, invocation, here))
        return
    with writing_to(sys.stdout):
        print(data.as_json(data.of_record(record)))
