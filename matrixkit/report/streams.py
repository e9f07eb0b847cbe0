"""Chooses where a run's results are printed as they come, so that no reader gets one twice."""

from __future__ import annotations

import os
import stat
import sys
from dataclasses import dataclass, field
from typing import TextIO

from matrixkit.record.origin import in_ci


@dataclass
class Printed:
    """What the reader of standard output has had already, and the summary leaves out."""

    heading: bool = False
    notes: set[str] = field(default_factory=set)
    # The cells' ids.
    results: set[str] = field(default_factory=set)


def reaches_stdout(stream: TextIO) -> bool:
    """Whether it leads to the same terminal, pipe or file as standard output."""
    if stream is sys.stdout or (stream.isatty() and sys.stdout.isatty()):
        return True
    ours, theirs = _status(stream), _status(sys.stdout)
    # On Windows, all pipes have the number 0.
    return bool(ours and theirs and ours.st_ino and os.path.samestat(ours, theirs))


def stream_for_results(progress: TextIO) -> TextIO | None:
    """Return the stream for each result as it comes, or None if they are to wait for the summary.

    Standard output always gets every result: as it comes if someone is watching there, and
    otherwise in a whole summary.
    """
    if reaches_stdout(progress):
        return progress
    if sys.stdout.isatty() or (in_ci() and _is_pipe(sys.stdout)):
        return sys.stdout
    # Whoever holds both pipes may well show them together.
    return None if _is_pipe(sys.stdout) and _is_pipe(progress) else progress


def stdout_may_be_watched(progress: TextIO) -> bool:
    """Whether the reader of that stream may see standard output too. A file apart is not seen."""
    return reaches_stdout(progress) or sys.stdout.isatty() or _is_pipe(sys.stdout)


def _is_pipe(stream: TextIO) -> bool:
    status = _status(stream)
    return status is not None and stat.S_IFMT(status.st_mode) in (stat.S_IFIFO, stat.S_IFSOCK)


def _status(stream: TextIO) -> os.stat_result | None:
    try:
        return os.fstat(stream.fileno())
    except (OSError, ValueError):
        # A noxfile may have put something that is no file in its place.
        return None
