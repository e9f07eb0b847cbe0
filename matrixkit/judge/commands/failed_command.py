"""The command at which a script failed. Where that is in doubt, none is named.

`a` is named for `a` under `set -e`, `a || exit 1`, a status that is saved and passed to `exit`, and
`a &` with a `wait` for its id. After `a || true` or `if a`, a later `exit` is named and never `a`.
For a script outside the project, or past a script's first 100 KB, the calling line is named.

None is named after a timeout, a syntax error, a signal or a failing EXIT trap; in a subshell within
a subshell; or once the script has set a RETURN trap or `set +T`, or started 1,000 background jobs.
"""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from msgspec.structs import replace

from matrixkit.agent.masking import Secrets
from matrixkit.judge.commands.statements import (
    Statement,
    find_statement,
    is_in_background,
    words_of,
)
from matrixkit.judge.commands.trace import Failure, Trace, read_trace
from matrixkit.model.result import FailedCommand, Outcome, Status
from matrixkit.model.shell import written_line
from matrixkit.model.syntax import and_or_list, descendants, parse, statements, text_of
from matrixkit.model.text import one_line

# A command, and the calls that led to it, innermost first.
Calls = list[Statement]

# Programs that start a script, and end with its status.
_LAUNCHERS = frozenset(
    {"bash", "sh", "env", "exec", "command", "time", "timeout", "nohup", "nice", "stdbuf"}
    | {"taskset", "numactl", "xvfb-run", "conda", "mamba", "micromamba", "uv", "poetry", "pixi"}
)
_PASSES_STATUS = re.compile(r"""(exit|return)( "?\$\{?\?\}?"?)?|.*=.*(\$\?|PIPESTATUS).*""")
_RUNS_ARGUMENTS = re.compile(r"(eval |time |command )?\$\{?[@*]\}?")
_SIMPLE = ("command", "variable_assignment", "declaration_command", "test_command")
_NOT_THE_USERS = re.compile(r"^\.\./|(^|/)(\.?venv|site-packages|node_modules)/")
_ALWAYS_OPENS = re.compile(r"/dev/null|\d|[<>]\(.*", re.DOTALL)
_NAMES_AN_ERROR = re.compile(r"error|exception|fail|fatal|line \d+:", re.IGNORECASE)
_NO_OUTPUT = ", with no output"


def failed_command(
    report: Iterable[str], file_name: str, commands: Sequence[str], secrets: Secrets
) -> FailedCommand | None:
    """Find where the job's script `file_name`, which was made of the `commands`, failed."""
    trace = read_trace(report, file_name)
    calls: Calls = []
    # A list of a thousand commands is too deep a tree.
    with suppress(RecursionError):
        calls = _blame(trace, trace.failure) if trace else []
    places = [_described(statement, commands, secrets) for statement in calls]
    if not places or places[0] is None:
        return None
    if len(places) > 1 and places[1] and _is_one_of_several_calls(calls[1]):
        return replace(places[0], called_from=places[1].place)
    return places[0]


def with_command(
    outcome: Outcome, command: FailedCommand | None, commands: Sequence[str]
) -> Outcome:
    """Add the command to the outcome of a script that exited with a status other than 0."""
    has_exited = outcome.status in (Status.FAILED, Status.ERROR) and outcome.exit_code
    if command is None or not has_exited:
        return outcome
    is_exit = command.text.split()[0] in ("exit", "return")
    is_only_line = command.script is None and "\n" not in "\n".join(commands).strip()
    if (is_only_line and is_exit) or (command.script is None and _is_one_command(commands)):
        return outcome
    outcome = replace(outcome, command=command)
    reason = outcome.reason or ""
    if outcome.cause != "test" or outcome.frame or _NAMES_AN_ERROR.search(reason):
        return outcome
    is_silent = reason.endswith(_NO_OUTPUT)
    if is_silent and not is_exit:
        reason = f"'{one_line(command.text, 80)}' ended with {reason}"
        return replace(outcome, reason=f"{reason} ({command.place})", detail=reason)
    # A script that exits has most often just said why.
    if is_only_line or (is_exit and not is_silent):
        return outcome
    # The reason is only the log's last line, which an earlier command may have printed.
    detail = outcome.detail or reason
    return replace(outcome, reason=f"{reason} (failed at {command.place})", detail=detail)


def _is_one_command(commands: Sequence[str]) -> bool:
    found = [node for node, _ in statements(parse("\n".join(commands)).root.children)]
    if len(found) != 1 or len(pipelines := and_or_list(found[0])) != 1:
        return False
    return all(stage.node.type in _SIMPLE for stage in pipelines[0].stages)


def _described(
    statement: Statement, commands: Sequence[str], secrets: Secrets
) -> FailedCommand | None:
    script = statement.source.path
    line = statement.line if script else written_line(commands, statement.line)
    if line is None:
        return None
    # Masked first, as joining lines and cutting could hide a secret from the search.
    text = secrets.mask_text(statement.text).replace("\\\n", "")
    return FailedCommand(
        script=script and one_line(secrets.mask_text(script)), line=line, text=one_line(text)
    )


def _is_one_of_several_calls(call: Statement) -> bool:
    name = call.words[:1]
    if name in (["source"], ["."]):
        return False
    return sum(words_of(node)[:1] == name for node in descendants(call.source.root, "command")) > 1


def _blame(trace: Trace, failure: Failure, *, may_be_handled: bool = False) -> Calls:
    """Return the statement that a failure began at, or nothing."""
    calls = _locate(trace, failure)
    if not calls:
        return []
    if calls[0].words[:1] in (["exit"], ["return"]):
        return _blame_exit(trace, failure, calls)
    calls = _that_ended(failure, calls)
    if not calls or _may_be_next_statements(failure, calls[0]):
        return []
    if calls[0].is_handled and not may_be_handled and failure.kind != "hidden":
        return []
    # In `run() { "$@"; }` it is the call that says what ran.
    while len(calls) > 1 and _RUNS_ARGUMENTS.fullmatch(" ".join(calls[0].words)):
        calls = calls[1:]
    return _blame_inside(trace, failure, calls[0]) or calls


def _locate(trace: Trace, failure: Failure) -> Calls:
    """Find the frames that are in the user's own scripts."""
    found = []
    for frame in failure.frames:
        if (text := trace.sources.get(frame.file)) is None:
            continue
        path = None
        if frame.file != posixpath.normpath(trace.failure.program):
            path = posixpath.relpath(frame.file, trace.workspace)
            if _NOT_THE_USERS.search(path):
                continue
        if statement := find_statement(parse(text, path), frame.line, frame.command):
            found.append(statement)
    return found


def _outwards(calls: Calls) -> Iterator[Calls]:
    """Yield the calls from each statement that holds the first, and from each of its callers."""
    for depth, call in enumerate(calls):
        for statement in call.with_outer():
            yield [statement, *calls[depth + 1 :]]


def _that_ended(failure: Failure, calls: Calls) -> Calls:
    """Go out from the latest command to the statement that gave the statuses."""
    count = len(failure.stages)
    if count > 1:
        pipes = (each for each in _outwards(calls) if len(each[0].pipeline.stages) == count)
        return next(pipes, [])
    negated = next((each for each in _outwards(calls) if each[0].pipeline.negated), [])
    if failure.kind == "subshell" and failure.status == 1:
        return negated or calls
    if failure.kind != "command" or failure.stages == (failure.status,):
        return calls
    # No command gave this status. It is from `!`, a test, or an error that bash itself found.
    if failure.status != 1:
        return []
    is_test = text_of(calls[0].stage).startswith(("[[", "(("))
    return negated or (calls if is_test else [])


def _may_be_next_statements(failure: Failure, statement: Statement) -> bool:
    """Whether a block after it may have failed to open a file. No trap tells of that."""
    following = statement.following
    if failure.status != 1 or failure.kind == "hidden" or following is None:
        return False
    first = and_or_list(following)[0].stages[:1]
    if not first or first[0].node.type in _SIMPLE:
        return False
    if all(_ALWAYS_OPENS.fullmatch(text_of(target)) for target in first[0].targets):
        return False
    is_certain = failure.kind == "command" and 1 in failure.stages
    is_last = statement.index == len(statement.pipelines) - 1
    return first[0].node.type == "subshell" or not (is_certain and is_last)


def _blame_exit(trace: Trace, failure: Failure, calls: Calls) -> Calls:
    """Follow an `exit` or a `return` back to the command whose failure it passes on."""
    cause = failure.cause
    if cause and failure.link == "kept":
        assignment = _locate(trace, cause)
        found = _passed_on(trace, cause, assignment) if assignment else []
        if found:
            return found
    elif found := _passed_on(trace, failure, calls):
        return found
    # A function such as `die` always exits, so it is the call that says why.
    if len(calls) > 1 and calls[0].is_unconditional:
        return _passed_on(trace, failure, calls[1:]) or calls[1:]
    return calls


def _passed_on(trace: Trace, failure: Failure, calls: Calls) -> Calls:
    """Blame the earlier failure, if the statement takes its status or runs because of it."""
    earlier = failure.cause
    if earlier is None or failure.link != "earlier":
        return []
    if _PASSES_STATUS.fullmatch(calls[0].text):
        is_same = failure.status is None or failure.status in (earlier.status, *earlier.stages)
        return _blame(trace, earlier, may_be_handled=True) if is_same else []
    for handler in calls[0].with_outer():
        if handler.pipeline.joined_by == "||":
            before = (each[0] for each in _outwards(_locate(trace, earlier)))
            if any(statement.is_before(handler) for statement in before):
                return _blame(trace, earlier, may_be_handled=True)
            break
        if handler.index or handler.stage.type not in ("command", "compound_statement"):
            break
    return []


def _blame_inside(trace: Trace, failure: Failure, statement: Statement) -> Calls:
    """Blame a command in the script or function that the statement ran, or the job it awaited."""
    inner = failure.cause
    if inner is None:
        return []
    statuses = (failure.status, *failure.stages)
    if None not in (inner.status, failure.status) and inner.status not in statuses:
        return []
    if failure.link == "job":
        calls = _locate(trace, inner)
        return calls if calls and _is_latest_job(calls[0]) else []
    if failure.link == "stage":
        first_stage = statement.pipeline.stages[0].node
        if not any(each[0].stage == first_stage for each in _outwards(_locate(trace, inner))):
            return []
    elif failure.link != "child" or not _starts(statement, failure, inner):
        return []
    return _blame(trace, inner)


def _is_latest_job(statement: Statement) -> bool:
    """Whether it went to the background, and no block, of which no trap tells, went after it."""
    if not is_in_background(statement.node) or len(statement.pipelines) > 1:
        return False
    following = statement.following
    if following is None or not is_in_background(following):
        return True
    first, *others = and_or_list(following)
    return not others and any(stage.node.type in _SIMPLE for stage in first.stages)


def _starts(statement: Statement, failure: Failure, child: Failure) -> bool:
    """Whether the statement started that script, and so failed with it."""
    stages = [stage.node for stage in statement.pipeline.stages]
    if len(stages) == len(failure.stages) > 1:
        stages = [node for node, status in zip(stages, failure.stages, strict=True) if status]
    name = posixpath.basename(child.program)
    is_direct = failure.pid in (child.parent_pid, child.pid) and child.pid > failure.latest_job
    for stage in stages:
        for command in (stage, *descendants(stage, "command")):
            words = words_of(command)
            if words and posixpath.basename(words[0]) not in _LAUNCHERS:
                words = words[:1]
            if any(posixpath.basename(word) == name for word in words):
                return True
            if is_direct and any("$" in word for word in words):
                return True
    return False
