"""Finding the error among the lines of tools that print no traceback."""

from __future__ import annotations

import re
from collections.abc import Sequence

from matrixkit.judge.logs import phrases, rules
from matrixkit.judge.logs.log_error import Fate, LogError
from matrixkit.judge.logs.log_lines import Line
from matrixkit.judge.logs.outages import trouble_in

_COMPILER = re.compile(
    r"\S:\d+(?::\d+)?: (?:fatal )?error\b|\S\(\d+\): (?:fatal |catastrophic )?error\b|^ *error\[E\d"
    r"|\b(?:nvcc|ptxas) (?:fatal|error) |\b(?:cc1\w*|gcc|[cg]\+\+|clang\+*): (?:fatal )?error"
    r"|undefined reference to|\bld: cannot find|CMake Error|\.pyx:\d+:\d+: |^loc\(.*\): error"
)
# Libraries compile these to find out what the machine has, and go on whatever the answer.
_TRIAL_BUILD = re.compile(r"\b(?:conf)?test\.[co]\b|-l(?:aio|cufile)\b|libcufile|CMakeTmp")
BUILD_FAILED = re.compile(
    r"Error (?:building|compiling)|Compil\w+Error|LinkError|Ninja build failed|[Bb]uild failed"
    r"|[Cc]ompilation failed|ninja: build stopped|make(?:\[\d+\])?: \*\*\*|could not compile"
    r"|Failed (?:building|to build)|Configuring incomplete|command '.*' failed|\['(?:ninja|c?make)"
    r"|PassManager::run failed"
)
_BUILT = re.compile(r"Successfully installed|Loading extension module")
_ERROR = re.compile(
    r"(?i:(?<![\w-])(?:error|fatal|critical)\b(?:\[\w+\])? ?[:\]|!-])"
    r"|\b(?:ERROR|FATAL|CRITICAL)\b|^E: "
    r"|^Err:\d|\bnpm (?:ERR!|error)|^ *× |^(?:curl|wget|ssh|tar|gzip|unzip|cp|mv|rm|mkdir): "
    r"|\w(?:Error|Exception): |^[\w./-]+: line \d+: |command not found|: not found$|^error "
    r"|No such file or directory|Permission denied|cannot open shared object|No rule to make"
    r"|^(?:Failed to|Could not|Unable to|Cannot) |[Gg]iving up|not enough slots"
    r"|\berror (?:while|loading|during|when|in) |^\w+Error\("
    r"|^\S+:\d+:\d+: [A-Z]+\d{3}\b"
)
_NO_ERROR = re.compile(
    r"pip's dependency resolver does not|Unable to register cu\w+ factory|ld\.so: object"
    r"|computation placer already|^\++ |\b0 errors?\b|error_file|^\[notice\]|^ *(?:note|hint):"
)
_ERROR_PREFIX = re.compile(r"\bERROR\b|\bE\d{0,4} ")
# With more work than this after it, an error did not end the job.
_MOST_WORK = 4
_MOST_LINES = 2000


def compiler_error(lines: Sequence[Line]) -> LogError | None:
    """Find the first error of the last build."""
    first = None
    for line in lines:
        if _BUILT.search(line.text):
            first = None
        elif first is None and _COMPILER.search(line.text) and not _TRIAL_BUILD.search(line.text):
            first = line
    return _error_at(lines, lines.index(first)) if first else None


def last_complaints(lines: Sequence[Line], most_work: int = _MOST_WORK) -> list[LogError]:
    """Find, in order, the error lines after which the job did hardly any work."""
    found: list[LogError] = []
    work = 0
    for at in reversed(range(max(0, len(lines) - _MOST_LINES), len(lines))):
        line = lines[at]
        if _complains(line):
            found.append(_error_at(lines, at))
            work = 0
        elif not phrases.is_consequence(line.text):
            is_turn = found and (phrases.PROGRESS.search(line.text) or line.text.startswith("+ "))
            work += phrases.work_shown_by(line.text)
            if is_turn or _tells_of_going_on(line.text) or work > most_work:
                break
        if line.follows_gap:
            break
    return found[::-1]


def _tells_of_going_on(text: str) -> bool:
    if not (phrases.RECOVERY.search(text) or phrases.RETRY.search(text)):
        return False
    return bool(
        phrases.work_shown_by(text) or (phrases.WARNING.search(text) and "fail" not in text)
    )


def _complains(line: Line) -> bool:
    text = line.text
    if _NO_ERROR.search(text) or phrases.is_warning(line.prefix, text) or _TRIAL_BUILD.search(text):
        return False
    if phrases.RECOVERY.search(text) or phrases.RETRY.search(text):
        return False
    if _ERROR.search(text) or _ERROR_PREFIX.search(line.prefix) or phrases.VERDICT.search(text):
        return True
    return bool(phrases.FAILED_CHECK.match(text) or rules.matching(text) or trouble_in(text))


def _error_at(lines: Sequence[Line], at: int) -> LogError:
    line = lines[at]
    error = LogError(line, Fate.MENTIONED, len(line.text) - len(line.text.lstrip()))
    for later in lines[at + 1 : at + 9]:
        if later.source == line.source:
            if not phrases.may_go_on(later.text.strip()):
                break
            error.more.append(later)
    return error
