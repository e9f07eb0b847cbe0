"""Writes a record to standard output as a document, in UTF-8 whatever the locale."""

from __future__ import annotations

import sys

from matrixkit.model.errors import MachineError
from matrixkit.record.record import Record
from matrixkit.report import data, junit, markdown
from matrixkit.report.invocation import Invocation


def write(name: str, record: Record, invocation: Invocation) -> None:
    document = _document(name, record, invocation).encode()
    try:
        # A file of its own, so that a write that fails does so here and not again at exit.
        with open(sys.stdout.fileno(), "wb", closefd=False) as stdout:
            stdout.write(document)
    except BrokenPipeError:
        # The reader, such as `head`, has all that it wants.
        return
    except OSError as error:
        raise MachineError(
            f"cannot write the report: {error.strerror}",
            "send it somewhere that is writable and has room",
            cause="disk",
        ) from None


def _document(name: str, record: Record, invocation: Invocation) -> str:
    if name == "json":
        return data.as_json(data.of_record(record)) + "\n"
    if name == "junit":
        return junit.render(record, invocation)
    if name == "markdown":
        return markdown.render(record, invocation)
    # Jinja2 is slow to import.
    from matrixkit.report.html import page

    return page.render(record, invocation)
