"""Putting an error into words: its message, its place and the lines around it, all masked."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import takewhile

from matrixkit.agent.masking import Secrets
from matrixkit.judge.frames import describe, is_users
from matrixkit.judge.logs import phrases
from matrixkit.judge.logs.log_error import Fate, Frame, LogError
from matrixkit.judge.logs.log_lines import Line
from matrixkit.judge.logs.outages import GAVE_UP, trouble_in
from matrixkit.model.settings import LogRule
from matrixkit.model.text import one_line

# The first line of such a message only announces the rest.
_UNFINISHED = re.compile(
    r"[:,]$|^[\w.]+$|\(Request ID: [^)]*\)$|validation errors? for|Failure$|^--- FAIL"
    r"|are not (?:close|equal)!$|^CMake Error|^× |^error: Failed to|^error: Request failed"
    r"|An error occurred while calling"
)
_CAUSE = re.compile(r" *(?:cause:|Caused by:|[├╰]─▶) ")
_LONGEST_MESSAGE = 450
_LINES_ABOVE, _LINES_BELOW = 8, 3


def message_of(error: LogError, rule: LogRule | None, secrets: Secrets) -> str:
    """Quote the error, with the words for which the rule applies."""
    parts = [error.line.quote(secrets, error.column, _telling_words(error.line.text, rule))]
    for line in _rest_of_message(error, rule):
        parts.append(line.quote(secrets, 0, _telling_words(line.text, rule)))
    return one_line(" ".join(parts), _LONGEST_MESSAGE * (2 if rule else 1))


def _rest_of_message(error: LogError, rule: LogRule | None) -> list[Line]:
    causes = [line for line in error.more if _CAUSE.match(line.text)]
    if causes and causes[0] is error.more[0] and rule is None:
        return [line for line in error.more if line.index >= causes[-1].index][:2]
    telling = [line for line in error.more if _telling_words(line.text, rule) is not None]
    # "Request failed" comes before the line that says how, and the last cause says most.
    telling.sort(key=lambda line: (_only_gave_up(line.text), line not in causes[-1:]))
    is_told = _telling_words(error.line.text, rule) is not None
    if telling and (not is_told or _only_gave_up(error.title) or " " not in error.title):
        return telling[:1]
    if _UNFINISHED.search(error.title) and not is_told:
        return _announced_part(error)
    return _wrapped_part(error)


def _only_gave_up(text: str) -> bool:
    found = trouble_in(text)
    return found is not None and found.re is GAVE_UP


def _announced_part(error: LogError) -> list[Line]:
    """Where a message quotes code, as Triton's does, its point follows the mark under that."""
    marks = [at for at, line in enumerate(error.more[:-1]) if line.text.strip() == "^"]
    rest = error.more[marks[0] + 1 :] if marks else error.more
    rest = [line for line in rest if re.search(r"\w", line.text)]
    return [*rest[:2], *(line for line in rest[2:3] if line.text.startswith("\t"))]


def _wrapped_part(error: LogError) -> list[Line]:
    """rich breaks a message at the width of its box."""
    if not (error.frames and error.frames[-1].line.text.lstrip().startswith("│")):
        return []
    width = len(error.frames[-1].line.text)
    lines = [error.line, *error.more[:3]]
    count = next((at for at, line in enumerate(lines) if len(line.text) < width - 24), 3)
    return error.more[:count]


def effects_of(error: LogError, rule: LogRule | None, secrets: Secrets) -> tuple[str, ...]:
    """Quote what the error was turned into, as far as that says more."""
    later = [each for each in (*error.led_to, error.in_handler) if each]
    effects = [each for each in later if not phrases.is_consequence(each.title)]
    if rule is None:
        # The last link is often a library's general error.
        effects = effects[-2:]
    elif _has_telling_words(error, rule):
        effects = effects[-1:]
    else:
        effects = [each for each in later if _has_telling_words(each, rule)][-1:] + effects[-1:]
    by_title = {each.title: each for each in effects if each.title != error.title}
    return tuple(message_of(each, rule, secrets) for each in by_title.values())


def _has_telling_words(error: LogError, rule: LogRule) -> bool:
    return any(_telling_words(line.text, rule) is not None for line in (error.line, *error.more))


def _telling_words(text: str, rule: LogRule | None) -> int | None:
    if rule is None:
        return None
    found = re.search(rule.pattern, text) if rule.pattern else trouble_in(text)
    return found.start() if found else None


def own_frame(error: LogError) -> Frame | None:
    """The innermost frame in the user's code. One in `python -c` has no file to look at."""
    own = [each for each in error.all_frames if is_users(each.path) and each.path != "<string>"]
    return own[-1] if own else None


def place_of(frame: Frame, workspace: str, secrets: Secrets) -> str:
    path, function = secrets.mask_text(frame.path), secrets.mask_text(frame.function)
    return one_line(describe(path, frame.number, function, workspace))


def lines_around(error: LogError, lines: Sequence[Line], secrets: Secrets) -> tuple[str, ...]:
    """Quote the lines that lead up to the error. Those of other writers are left out."""
    at = error.line.index
    is_traced = error.fate is not Fate.MENTIONED and error.first < at
    near = lines[error.first if is_traced else max(0, at - 200) : at + 200]
    own = [line for line in near if line.source == error.line.source]
    above = [line for line in own if line.index < at][-_LINES_ABOVE:]
    below = [line for line in own if line.index > at][:_LINES_BELOW]
    if is_traced:
        below = list(takewhile(lambda line: not line.text.startswith("---"), below))
        below = below[: len(error.more)]
    shown = [*above, lines[at], *below]
    frame = own_frame(error)
    if frame and frame.line.index not in (line.index for line in shown):
        with_code = [line for line in own if line.index >= frame.line.index][: 1 + bool(frame.code)]
        extra = [line for line in with_code or [frame.line] if line not in shown]
        shown = sorted([*extra, *shown], key=lambda line: line.index)
    quoted = []
    position = {line.index: number for number, line in enumerate(own)}
    for previous, line in zip([None, *shown], shown, strict=False):
        if previous and position.get(line.index, 0) - position.get(previous.index, -9) != 1:
            quoted.append("…")
        quoted.append(line.quote_whole(secrets))
    return tuple(quoted)
