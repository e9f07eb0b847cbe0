"""The formats of `matrixkit report`. Documents are written in UTF-8, whatever the locale."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from matrixkit.model.errors import MachineError

if TYPE_CHECKING:
    from matrixkit.record.record import Record
    from matrixkit.report.invocation import Invocation

# Each module has a `render(record, invocation)`, which returns the text or yields its pieces. They
# are named and not imported, since every command reads this table when it starts.
DOCUMENTS = {
    "json": "matrixkit.report.data",
    "junit": "matrixkit.report.junit",
    "markdown": "matrixkit.report.markdown",
    "html": "matrixkit.report.html.page",
}
FORMATS = ("text", *DOCUMENTS)
BY_SUFFIX = {".json": "json", ".xml": "junit", ".md": "markdown", ".html": "html", ".htm": "html"}


def render(name: str, record: Record, invocation: Invocation, path: Path) -> Iterable[str]:
    """`path` is where it will be written, which may be a pipe or a device."""
    if path.resolve().is_file() or not path.exists():
        invocation = replace(invocation, destination=path)
    document = import_module(DOCUMENTS[name]).render(record, invocation)
    return [document] if isinstance(document, str) else document


def save(pieces: Iterable[str], path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            file.writelines(piece.encode() for piece in pieces)
    except OSError as error:
        raise MachineError(
            f"cannot write the report to {path}: {error.strerror}",
            "name a file that is writable and has room",
            cause="disk",
        ) from None


def write(name: str, record: Record, invocation: Invocation) -> None:
    pieces = render(name, record, invocation, Path("/dev/stdout"))
    try:
        # A file of its own, so that a write that fails does so here and not again at exit.
        with open(sys.stdout.fileno(), "wb", closefd=False) as stdout:
            stdout.writelines(piece.encode() for piece in pieces)
    except BrokenPipeError:
        # The reader, such as `head`, has all that it wants.
        return
    except OSError as error:
        raise MachineError(
            f"cannot write the report: {error.strerror}",
            "send it somewhere that is writable and has room",
            cause="disk",
        ) from None
