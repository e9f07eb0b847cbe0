"""Writes to a terminal or pipe that may have gone, without changing how a run ends."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TextIO

from rich.console import Console
from rich.text import Text


class _Console(Console):
    def on_broken_pipe(self) -> None:
        # rich's own answer is to exit with status 1.
        raise BrokenPipeError


def console(stream: TextIO) -> Console:
    with suppress(AttributeError, OSError):
        stream.reconfigure(errors="replace")  # type: ignore[attr-defined]
    # Unwrapped, so that paths and rerun lines can be pasted.
    return _Console(file=stream, soft_wrap=True, highlight=False, markup=False, emoji=False)


@contextmanager
def writing_to(stream: TextIO) -> Iterator[None]:
    try:
        yield
        stream.flush()
    except (OSError, ValueError):
        # Or Python's own last flush would fail too, and replace the exit status.
        with suppress(OSError, ValueError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def table(titles: Sequence[str], rows: Iterable[Sequence[Text]]) -> Iterator[Text]:
    """Yield aligned lines, which are never cut or wrapped. An empty column is left out."""
    columns = [
        [Text(title, "dim"), *entries]
        for title, entries in zip(titles, zip(*rows, strict=True), strict=False)
        if any(entries)
    ]
    widths = [max(entry.cell_len for entry in column) for column in columns]
    for entries in zip(*columns, strict=True):
        line = Text()
        for entry, width in zip(entries, widths, strict=True):
            line.append_text(entry).append(" " * (width - entry.cell_len + 2))
        line.rstrip()
        yield line


def show(lines: Iterable[Text], stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    screen = console(stream)
    # Each line is made outside `writing_to`, which would take its error for a closed pipe.
    for line in lines:
        with writing_to(stream):
            if screen.color_system is None:
                stream.write(f"{line.plain}\n")
            else:
                screen.print(line)
