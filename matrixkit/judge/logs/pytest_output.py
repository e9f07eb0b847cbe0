"""Reading the failures that pytest prints."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from matrixkit.judge.logs import phrases
from matrixkit.judge.logs.chains import first_of_each_chain
from matrixkit.judge.logs.crashes import read_crashes
from matrixkit.judge.logs.log_error import Fate, Frame, Link, LogError
from matrixkit.judge.logs.log_lines import Line
from matrixkit.judge.logs.tracebacks import LINK, read_tracebacks

_PART = re.compile(r"={2,} (.+?) ={2,}$")
_TEST = re.compile(r"_+ (?!_ )(\S.*?) _+$")
_CAPTURED = re.compile(r"-{2,} Captured .* -{2,}$")
_MESSAGE = re.compile(r"E(?: {3,}|$)")
_PLACE = re.compile(r"(\S{1,500}\.py):(\d{1,9}):(?: in (\S+)| \w+)?$")
_DEFINITION = re.compile(r" {4,}(?:async )?def (\w+)")
_SUMMARY = re.compile(r"(?:FAILED|ERROR) \S+\.py\b.*? - (?=\S)")
# Tracebacks in these parts failed no test.
_HARMLESS_PARTS = ("warnings summary", "XFAILURES", "PASSES", "RERUNS", "rerun test summary info")


def read_pytest(lines: Sequence[Line]) -> tuple[list[LogError], list[Line]]:
    """Return the errors of failed tests, and the lines that are not part of pytest's report."""
    by_source = defaultdict(list)
    for line in lines:
        by_source[line.source].append(line)
    errors: list[LogError] = []
    others: list[Line] = []
    for own in by_source.values():
        found: list[LogError] = []
        for is_test, section in _sections(own):
            if is_test:
                found += _errors_of_test(section)
            else:
                others += section
        errors += found or _summarised(own)
    return errors, sorted(others, key=lambda line: line.index)


def _sections(lines: list[Line]) -> Iterator[tuple[bool, list[Line]]]:
    """Cut the lines at pytest's headings. Says of each section whether it is a failed test's."""
    part = ""
    section: list[Line] = []
    for line in [*lines, None]:
        heading = line and _PART.match(line.text)
        if line is None or heading or line.follows_gap or _TEST.match(line.text):
            has_message = any(each.text.startswith("E   ") for each in section)
            is_titled = bool(section and _TEST.match(section[0].text))
            if part not in _HARMLESS_PARTS:
                yield has_message or (is_titled and part in ("FAILURES", "ERRORS")), section
            section = []
            if line and (heading or line.follows_gap):
                part = heading[1] if heading else ""
        if line:
            section.append(line)


def _errors_of_test(section: list[Line]) -> list[LogError]:
    end = next((at for at, line in enumerate(section) if _CAPTURED.match(line.text)), len(section))
    report, captured = section[:end], section[end:]
    # With --tb=native, and for a crash, there are no marked lines.
    errors = first_of_each_chain(list(_exceptions(report)) or read_tracebacks(report))
    if all(phrases.is_consequence(error.title) for error in errors):
        # The test only noticed that something had died, which may have said why.
        printed = [*first_of_each_chain(read_tracebacks(captured)), *read_crashes(captured)]
        causes = [error for error in printed if not _is_harmless(error)]
        for error in causes:
            error.outer_frames = [*(errors[0].all_frames if errors else []), *error.outer_frames]
        if not all(phrases.is_consequence(error.title) for error in causes):
            errors = causes
    is_teardown = " at teardown of " in section[0].text
    for error in errors:
        error.heading = f"{section[0].text}\n{error.heading}"
        error.fate = Fate.CAUGHT if is_teardown else Fate.FAILED_TEST
    return errors


def _is_harmless(error: LogError) -> bool:
    above = error.heading.rpartition("\n")[2]
    return error.fate is Fate.IGNORED or (
        error.fate is Fate.CAUGHT and phrases.makes_light_of(above)
    )


def _exceptions(report: list[Line]) -> Iterator[LogError]:
    link: Link | None = None
    start = 0
    for at, line in enumerate([*report, None]):
        found = line and LINK.match(line.text)
        if line is None or found:
            yield from _exception(report[start:at], link)
            link = "cause" if found and found[1] else "context"
            start = at + 1


def _exception(lines: list[Line], link: Link | None) -> list[LogError]:
    marked = [line for line in lines if _MESSAGE.match(line.text) and line.text != "E"]
    if not marked:
        return []
    margin = _margin(marked[0])
    message = [replace(line, text=line.text[min(margin, _margin(line)) :]) for line in marked]
    error = LogError(message[0], Fate.FAILED_TEST, more=message[1:12], link=link)
    error.frames, error.first, error.last = _frames(lines), lines[0].index, lines[-1].index
    quoted = [each for each in read_tracebacks(message) if each.frames]
    if quoted and not error.title.startswith("assert "):
        quoted[0].link = "inner"
        return [error, *quoted]
    return [error]


def _margin(line: Line) -> int:
    return len(line.text) - len(line.text[1:].lstrip())


def _frames(lines: list[Line]) -> list[Frame]:
    """In the long style a frame's place follows its source. In the short style it comes first."""
    frames: list[Frame] = []
    function = code = ""
    for line in lines:
        if place := _PLACE.match(line.text):
            frames.append(Frame(place[1], int(place[2]), place[3] or function, line, code))
            function = code = ""
        elif definition := _DEFINITION.match(line.text):
            function = function or definition[1]
        elif line.text.startswith(">"):
            code = line.text[1:].strip()
        elif frames and frames[-1].line.index == line.index - 1 and line.text.startswith("    "):
            frames[-1].code = frames[-1].code or line.text.strip()
    return frames


def _summarised(lines: list[Line]) -> list[LogError]:
    found = ((line, _SUMMARY.match(line.text)) for line in lines)
    return [LogError(line, Fate.FAILED_TEST, summary.end()) for line, summary in found if summary]
