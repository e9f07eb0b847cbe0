"""Reading what executors/pipes/commands.bash recorded about a script that failed."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

_ITEM, _FIELD = "\x1e", "\x1f"


@dataclass(frozen=True)
class Frame:
    file: str
    # Bash gives any of the lines of a command that has several.
    line: int
    # Its start, as bash prints it.
    command: str


@dataclass
class Failure:
    # None where it was recorded before the command ran.
    status: int | None
    # PIPESTATUS, which only simple commands and subshells are sure to set.
    stages: tuple[int, ...]
    # `command`, `subshell`, `hidden` (by a pipe), `assignment`, `job` or `exec`.
    kind: str
    pid: int
    parent_pid: int
    # The process that its shell last started in the background, or 0.
    latest_job: int
    # Its shell's `$0`.
    program: str
    # Innermost first.
    frames: list[Frame] = field(default_factory=list)
    # How `cause` is related: `child`, `stage`, `job`, `earlier` or `kept`. It is only a candidate.
    link: str = ""
    cause: Failure | None = None


@dataclass(frozen=True)
class Trace:
    failure: Failure
    workspace: str
    # The text of the scripts, by their paths.
    sources: dict[str, str]


def read_trace(report: Iterable[str], file_name: str) -> Trace | None:
    """Return the last trace of one of the job's scripts, unless it is missing or damaged."""
    prefix = f"command {file_name} "
    trace = None
    try:
        for line in report:
            if not line.startswith(prefix):
                continue
            kind, _, quoted = line.removeprefix(prefix).partition(" ")
            if kind == "trace":
                workspace, *items = _unquoted(quoted).split(_ITEM)
                trace = Trace(_chain(items), posixpath.normpath(workspace), {})
            elif trace:
                path, _, text = _unquoted(quoted).partition(_FIELD)
                trace.sources[posixpath.normpath(path)] = text
    except (ValueError, IndexError):
        return None
    return trace


def _unquoted(quoted: str) -> str:
    """Undo `printf %q`, which quotes a text with control characters as `$'...'`."""
    if not (quoted.startswith("$'") and quoted.endswith("'")):
        raise ValueError("cut short")
    # Python knows all of bash's escapes but this one.
    escaped = re.sub(r"\\.", lambda m: r"\033" if m[0] == r"\E" else m[0], quoted[2:-1])
    return escaped.encode().decode("unicode_escape").encode("latin-1").decode(errors="replace")


def _chain(items: list[str]) -> Failure:
    failures: list[Failure] = []
    for item in items:
        name, *fields = item.split(_FIELD)
        if name == "failure":
            failures.append(_failure(fields))
            if len(failures) > 1:
                failures[-2].cause = failures[-1]
        elif name == "frame":
            file, line, command = fields
            failures[-1].frames.append(Frame(posixpath.normpath(file), int(line), command))
        else:
            (failures[-1].link,) = fields
    return failures[0]


def _failure(fields: list[str]) -> Failure:
    status, stages, kind, pid, parent_pid, latest_job, program = fields
    return Failure(
        status=int(status) if status else None,
        stages=tuple(int(each) for each in stages.split()),
        kind=kind,
        pid=int(pid),
        parent_pid=int(parent_pid),
        latest_job=int(latest_job or 0),
        program=program,
    )
