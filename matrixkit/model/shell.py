"""How a script setting becomes a file and the program that runs it."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from matrixkit.model import powershell

if TYPE_CHECKING:
    from matrixkit.model.settings import ScriptStep, Shell

_NAMES_ARGUMENTS = re.compile(r"\$\{?[@*1-9]")
_KEYWORD = re.compile(r"(?:if|for|while|until|case|function|select|[{!]|\[\[?)\s")
_ASSIGNMENTS_ONLY = re.compile(r"(?:\s*\w+=\S*)+\s*")
# `set -e` overlooks a failure inside `a && b` or behind `!`. The redirection hides it from `-x`.
_CHECK_STATUS = '{ mk_status=$?; [ "$mk_status" = 0 ] || exit "$mk_status"; } 2>/dev/null'
_PIPE = re.compile(r"(?<![|>])\|(?!\|)")
_TRY_PIPEFAIL = "if (set -o pipefail) 2>/dev/null; then set -o pipefail; else {}; fi; "
# Only bash can be watched for failures in pipes, and in POSIX mode it reads no BASH_ENV by itself.
_WATCH_PIPES_IN_SH = (
    'if [ -n "${BASH_VERSION-}" ] && [ -r "${BASH_ENV-}" ]; then . "$BASH_ENV"; '
    'elif [ -z "${BASH_VERSION-}" ] && command -v bash >/dev/null; '
    'then exec bash --posix -O xpg_echo -e "$0" "$@"; else '
    + _TRY_PIPEFAIL.format(
        "echo 'error: this sh has no pipefail; install bash, or set pipefail: false'; exit 2"
    )
    + "fi; "
)


@dataclass(frozen=True)
class Script:
    """Run as `program <file that holds text> args`."""

    program: tuple[str, ...]
    text: str
    args: tuple[str, ...] = ()
    # Whether this script, and the bash scripts that it starts, are watched for failures in pipes.
    pipefail: bool = False
    file_name: str = "script"
    # The scripts that it starts, by the names of their files. They lie beside it.
    files: Mapping[str, str] = field(default_factory=dict)

    @property
    def all_files(self) -> dict[str, str]:
        return {self.file_name: self.text, **self.files}


@dataclass(frozen=True)
class _Scan:
    names_arguments: bool
    # The text without its comments, if it is one simple command.
    simple_command: str | None


def takes_arguments(commands: Sequence[str], shell: Shell) -> bool:
    if shell == "pwsh":
        return powershell.with_arguments(commands) is not None
    return shell == "python" or _with_arguments(commands) is not None


def step_arguments(
    steps: Sequence[ScriptStep], shell: Shell, args: Sequence[str]
) -> list[tuple[str, ...]]:
    """Return the arguments that each step gets. Among several, only those that name them do."""

    def gets_them(commands: Sequence[str]) -> bool:
        if len(steps) == 1 or shell == "python":
            return takes_arguments(commands, shell)
        if shell == "pwsh":
            return powershell.with_arguments(commands) is commands
        return any(_scan(command).names_arguments for command in commands)

    return [tuple(args) if args and gets_them(step.run) else () for step in steps]


def script(
    commands: Sequence[str], shell: Shell, *, pipefail: bool, args: Sequence[str] = ()
) -> Script:
    if shell == "python":
        # Read, not run by path, so that imports start at the working directory.
        loader = (
            "import sys; del sys.argv[0]; "
            "exec(compile(open(sys.argv[0], 'rb').read(), sys.argv[0], 'exec'))"
        )
        return Script(("python", "-c", loader), "\n".join(commands) + "\n", tuple(args), pipefail)
    if shell == "pwsh":
        if args:
            commands = powershell.with_arguments(commands) or commands
        return Script(
            powershell.PROGRAM, powershell.text(commands, args), (), pipefail, "script.ps1"
        )
    if args:
        commands = _with_arguments(commands) or commands
    text = f"\n{_CHECK_STATUS}\n".join(commands) + "\n"
    if shell == "sh":
        if pipefail:
            text = (_WATCH_PIPES_IN_SH if _PIPE.search(text) else _TRY_PIPEFAIL.format(":")) + text
        return Script(("sh", "-e"), text, tuple(args), pipefail)
    program = ("bash", "-eo", "pipefail") if pipefail else ("bash", "-e")
    return Script(program, text, tuple(args), pipefail)


def written_line(commands: Sequence[str], line: int) -> int | None:
    """Turn a line of a shell script's file into one of the `commands`. None if it is our own."""
    end = 0
    for checks, command in enumerate(commands):
        end += command.count("\n") + 1
        if line <= end:
            # An item that ends in a line break has no more lines for that.
            return line - checks - sum(each.endswith("\n") for each in commands[:checks])
        end += 1
        if line == end:
            break
    return None


def _with_arguments(commands: Sequence[str]) -> Sequence[str] | None:
    scans = [_scan(command) for command in commands]
    if any(scan.names_arguments for scan in scans):
        return commands
    if len(scans) == 1 and scans[0].simple_command:
        return [scans[0].simple_command + ' "$@"']
    return None


def _scan(text: str) -> _Scan:
    kept: list[str] = []
    top_level: list[str] = []
    open_quotes: list[str] = []
    names_arguments = False
    at = 0
    while at < len(text):
        char, inside = text[at], open_quotes[-1] if open_quotes else ""
        width = 1
        if inside == "'":
            if char == "'":
                open_quotes.pop()
        elif char == "\\":
            width = 2
        elif char == "#" and not inside and (at == 0 or text[at - 1].isspace()):
            at = (text + "\n").index("\n", at)
            continue
        elif char == inside:
            open_quotes.pop()
        elif text.startswith("$(", at):
            open_quotes.append(")")
            width = 2
        elif char == "(" and inside == ")":
            open_quotes.append(")")
        elif char in '"`' or (char == "'" and inside != '"'):
            open_quotes.append(char)
        elif _NAMES_ARGUMENTS.match(text, at):
            names_arguments = True
        elif not inside:
            top_level.append(char)
        kept.append(text[at : at + width])
        at += width
    command = "".join(kept).strip()
    operators = re.sub(r"[<>]&|&>", "", "".join(top_level).strip())
    compound = (
        open_quotes
        or re.search(r"[;|&()\n]", operators)
        or _KEYWORD.match(command)
        or _ASSIGNMENTS_ONLY.fullmatch(command)
    )
    return _Scan(names_arguments, None if compound else command)
