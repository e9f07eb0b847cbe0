"""Writing a record to standard output as a document, in UTF-8 whatever the locale."""

from __future__ import annotations

import os
import sys

from matrixkit.model.errors import MachineError
from matrixkit.record.record import Record
from matrixkit.report import data, junit, markdown
from matrixkit.report.invocation import Invocation


def write(name: str, record: Record, invocation: Invocation) -> None:
    _write_whole(_document(name, record, invocation).encode())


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


def _write_whole(document: bytes) -> None:
    """Unbuffered, so that a write that fails does so here and not again at exit."""
    rest = memoryview(document)
    try:
        while rest:
            rest = rest[os.write(sys.stdout.fileno(), rest) :]
    except BrokenPipeError:
        # The reader, such as `head`, has all that it wants.
        return
    except OSError as error:
        raise MachineError(
            f"cannot write the report: {error.strerror}",
            "send it somewhere that is writable and has room",
            cause="disk",
        ) from None
