"""Finding the rank of an error whose lines have no prefix that gives it."""

from __future__ import annotations

import re
from collections.abc import Sequence

from matrixkit.judge.context import RankNote
from matrixkit.judge.logs.log_error import LogError
from matrixkit.judge.logs.log_lines import Line

_IN_OWN_WORDS = re.compile(
    r"\brank:? ?(\d{1,6})(?:\]| Error)|"
    r"\b(?:on|in) rank (\d{1,6})\b|\brank[= ](\d{1,6})\)?(?: failed|:|\)|>)"
    r"|\blocal_rank: (\d{1,6}) \(pid|\bprocess rank (\d{1,6}) with|\bprocess (\d{1,6}) terminated"
    r"|\bTP(\d{1,6})[\] ]",
    re.IGNORECASE,
)
_PID = re.compile(r"\bpid=(\d+)")
_RANK_OF_PID = re.compile(r"\b(?:world_|global_)?rank[=: ]{1,2}(\d{1,6})\b", re.IGNORECASE)
# The rank that failed first, in the words of torchrun, Open MPI, MPICH and srun.
_BY_LAUNCHER = re.compile(
    r"Root Cause \(first observed failure\):\n(?:.*\n){0,4}? *rank +: (\d{1,6})"
    r"|Process name: \[[^\n]*,(\d{1,6})\]$|process rank (\d{1,6}) with PID"
    r"|MPI_ABORT was invoked on rank (\d{1,6})|Abort\(\d+\) on node (\d{1,6})"
    r"|srun: error: \S+ task (\d{1,6}): (?!Terminated)",
    re.MULTILINE,
)


def rank_of(error: LogError, lines: Sequence[Line], notes: Sequence[RankNote]) -> int | None:
    if error.rank is not None:
        return error.rank
    printed = lines[error.first : error.line.index + 1]
    own = [line.raw for line in printed if not line.text.startswith(" ")]
    text = "\n".join([*error.heading.split("\n")[-1:], *own])
    after = lines[max(0, error.first - 8) :]
    found = _IN_OWN_WORDS.search(text) or _by_pid(text, lines)
    if not found and (noted := _by_notes(error, text, notes)) is not None:
        return noted
    found = found or _BY_LAUNCHER.search("\n".join(line.text for line in after))
    return int(found[found.lastindex or 0]) if found else None


def _by_notes(error: LogError, text: str, notes: Sequence[RankNote]) -> int | None:
    pids = _PID.findall(text)[-1:]
    ranks = [note.rank for note in notes if str(note.pid) in pids]
    ranks = ranks or [note.rank for note in notes if note.error and note.error in error.title]
    return min(ranks, default=None)


def _by_pid(text: str, lines: Sequence[Line]) -> re.Match[str] | None:
    """Ray names a worker by its process, which may have given its rank earlier."""
    pids = _PID.findall(text)
    if not pids:
        return None
    own = (line.text for line in lines if _PID.findall(line.raw)[-1:] == pids[-1:])
    return next(filter(None, map(_RANK_OF_PID.search, own)), None)
