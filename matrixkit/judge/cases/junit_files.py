"""Reading the JUnit XML of any test runner, a piece at a time."""

from __future__ import annotations

import codecs
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO
from xml.parsers import expat

from matrixkit.judge.cases.runs import CaseRun, Cleaner, RunStatus, junit_key
from matrixkit.model.limits import MAX_JUNIT_BYTES

_BLOCK = 1 << 20
# The parser holds a whole tag in memory, and each element that is open.
_LONGEST_TAG, _DEEPEST = 8 << 20, 200
# Of a failure's text, this much is kept from each end.
_KEPT = 16 << 10

_SUITES = ("testsuites", "testsuite")
_FAILURES = ("failure", "error")
# Maven Surefire's tries that failed before one that passed.
_EARLIER_TRIES = ("flakyFailure", "flakyError")
# Of `status` or `result`, as GoogleTest, CTest and Bazel write them.
_NOT_RUN = {"notrun", "disabled", "skipped", "suppressed", "ignored"}
_FAILED = {"fail", "failed", "failure", "error", "interrupted", "cancelled"}
# CTest counts these as failures, and writes them as skips.
_COULD_NOT_RUN = (
    "Unable to find executable",
    "Required Files Missing",
    "Fixture dependency failed",
)
# What runners write as the message of every failure.
_SAYS_NOTHING = re.compile(r"(?i)(?:test |collection )?(?:failed|failure|error)?\.?")
# GoogleTest's first lines, and the lines with which Go announces a test.
_PREAMBLE = re.compile(r"\A(?:\s*(?:\S+:\d+|unknown file|Failed|=== [A-Z]+ .*|--- FAIL: .*)\n)+")
# Runners copy a test's output into the file as it is, colour codes and all. XML forbids these.
_FORBIDDEN = re.compile(
    r"\x1b\[[0-9;]*m|[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]"
    r"|&#(?:27|x0*1[bB]);\[[0-9;]*m|&#(?:[0-8]|1[124-9]|2\d|3[01]|x0*(?:[0-8bcefBCEF]|1\w));"
)
_DECLARED = re.compile(rb"""\s*<\?xml[^>]*encoding\s*=\s*["']([\w.-]+)""")
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
    b"<\0": "utf-16-le",
    b"\0": "utf-16-be",
}


class JunitError(Exception):
    """Says what is wrong, as the end of a sentence that begins with the file."""


@dataclass
class _Text:
    """Both ends of a text that may be very long."""

    head: str = ""
    tail: str = ""

    def add(self, text: str) -> None:
        self.head += text[: _KEPT - len(self.head)]
        self.tail = (self.tail + text)[-_KEPT:]


@dataclass
class _Element:
    """A test case or a suite, while it is open."""

    attributes: dict[str, str]
    is_case: bool
    # The attributes and text of its first child of each kind.
    children: dict[str, tuple[dict[str, str], _Text]] = field(default_factory=dict)
    has_failure_inside: bool = False

    def child(self, *tags: str) -> tuple[dict[str, str], _Text] | None:
        return next((self.children[tag] for tag in self.children if tag in tags), None)


class JunitFile:
    def __init__(self, path: str, cleaner: Cleaner, worker: int) -> None:
        self._path = cleaner.name(path)
        self._clean = cleaner
        self._worker = worker
        self._tags: list[str] = []
        self._open: list[_Element] = []
        # Where text goes, and the depth of the element that it is in.
        self._text: tuple[_Text, int] | None = None
        self._runs: list[CaseRun] = []
        self._has_progressed = False

    def read(self, content: IO[bytes]) -> Iterator[CaseRun]:
        """Yield its tests. Raises JunitError where it cannot go on."""
        parser = expat.ParserCreate(encoding="utf-8")
        parser.buffer_text = True
        parser.StartElementHandler = self._start
        parser.EndElementHandler = self._end
        parser.CharacterDataHandler = self._characters
        parser.EntityDeclHandler = _refuse_entity
        unparsed, is_at_end = 0, False
        try:
            for text in _decoded(content):
                self._has_progressed = False
                parser.Parse(_FORBIDDEN.sub("", text).encode(errors="replace"))
                yield from self._take_runs()
                unparsed = 0 if self._has_progressed else unparsed + _BLOCK
                if unparsed >= _LONGEST_TAG:
                    raise JunitError(f"has a tag of more than {_LONGEST_TAG >> 20} MiB")
            is_at_end = True
            parser.Parse(b"", True)
            yield from self._take_runs()
        except expat.ExpatError as error:
            yield from self._take_runs()
            if is_at_end and self._tags:
                raise JunitError(f"is cut short: it ends inside <{self._tags[-1]:.40}>") from None
            raise JunitError(f"is not valid XML: {error}") from None

    def _take_runs(self) -> list[CaseRun]:
        runs, self._runs = self._runs, []
        return runs

    def _start(self, tag: str, attributes: dict[str, str]) -> None:
        self._has_progressed = True
        tag = tag.rpartition(":")[2]
        if not self._tags and tag not in _SUITES:
            raise JunitError(f"is not JUnit XML: it begins with <{tag:.40}>, not <testsuite>")
        if len(self._tags) >= _DEEPEST:
            raise JunitError(f"has elements more than {_DEEPEST} deep")
        parent = self._tags[-1] if self._tags else None
        self._tags.append(tag)
        if tag in (*_SUITES, "testcase"):
            self._open.append(_Element(attributes, is_case=tag == "testcase"))
        elif parent in (*_SUITES, "testcase"):
            children = self._open[-1].children
            is_wanted = tag in (*_FAILURES, *_EARLIER_TRIES, "skipped", "system-out")
            if is_wanted and tag not in children:
                children[tag] = (attributes, _Text())
                self._text = (children[tag][1], len(self._tags))

    def _characters(self, text: str) -> None:
        self._has_progressed = True
        if self._text:
            self._text[0].add(text)

    def _end(self, _: str) -> None:
        if self._text and self._text[1] == len(self._tags):
            self._text = None
        if self._tags.pop() not in (*_SUITES, "testcase"):
            return
        element = self._open.pop()
        runs = list(self._of_case(element) if element.is_case else self._of_suite(element))
        self._runs += runs
        if element.has_failure_inside or any(run.status in ("failed", "retried") for run in runs):
            for outer in self._open[-1:]:
                outer.has_failure_inside = True

    def _of_case(self, case: _Element) -> Iterator[CaseRun]:
        attributes = case.attributes
        words = {attributes.get(key, "").lower() for key in ("status", "result")}
        skip = case.child("skipped")
        reason = skip[0].get("message") or skip[1].head if skip else ""
        if case.child(*_FAILURES) or words & _FAILED or reason.startswith(_COULD_NOT_RUN):
            yield self._failed(case, "failed", *_FAILURES, "skipped")
        elif skip or words & _NOT_RUN:
            is_expected = bool(skip) and case.children["skipped"][0].get("type") == "pytest.xfail"
            run = self._run(case, "xfailed" if is_expected else "skipped")
            run.message = self._clean.message(_PREAMBLE.sub("", reason))
            yield run
        # An interrupted pytest leaves a case with no name.
        elif attributes.get("name") or attributes.get("classname"):
            if case.child(*_EARLIER_TRIES):
                yield self._failed(case, "retried", *_EARLIER_TRIES)
            yield self._run(case, "passed")

    def _of_suite(self, suite: _Element) -> Iterator[CaseRun]:
        """A suite can fail outside its tests, as when it cannot be loaded."""
        counted = sum(_number(suite.attributes.get(key, "")) for key in ("failures", "errors"))
        if suite.child(*_FAILURES):
            yield self._failed(suite, "failed", *_FAILURES)
        elif counted and not suite.has_failure_inside:
            run = self._run(suite, "failed")
            run.message = f"the suite counts {counted:g} failed, but names no failed test"
            yield run

    def _run(self, element: _Element, status: RunStatus) -> CaseRun:
        name = element.attributes.get("name", "")
        group = element.attributes.get("classname", "")
        dotted = ".".join(filter(None, [group, name]))
        if not group and element.is_case:
            group = self._open[-1].attributes.get("name", "")
        # Jest and CTest give the name twice.
        is_repeated = group.strip() == name.strip() or group in ("(empty)", "pytest")
        shown = ".".join(filter(None, ["" if is_repeated else group.strip(), name.strip()]))
        return CaseRun(
            name=self._clean.name(shown) or self._path,
            status=status,
            file=self._path,
            worker=self._worker,
            seconds=round(_number(element.attributes.get("time", "")), 4),
            junit_key=junit_key(dotted),
        )

    def _failed(self, element: _Element, status: RunStatus, *tags: str) -> CaseRun:
        attributes, text = element.child(*tags) or ({}, _Text())
        said = text.head.strip()
        if not said and (printed := element.child("system-out")):
            # CTest has only the test's output, which ends with what went wrong.
            text = printed[1]
            said = text.tail.strip().rpartition("\n")[2]
        error = attributes.get("message", "")[:_KEPT].strip()
        if _SAYS_NOTHING.fullmatch(error):
            error = said or error or attributes.get("type") or "it failed"
        run = self._run(element, status)
        run.error = self._clean.head(error)
        run.message = self._clean.message(_PREAMBLE.sub("", error))
        run.details = self._clean.tail(text.tail)
        return run


def _refuse_entity(name: str, *_: object) -> None:
    raise JunitError(f"defines the XML entity {name:.40}, and entities are not read")


def _decoded(content: IO[bytes]) -> Iterator[str]:
    """Yield its text. Bytes that a test printed in another encoding must not lose the file."""
    block = content.read(_BLOCK)
    decoder = codecs.getincrementaldecoder(_encoding(block))(errors="replace")
    size = len(block)
    # Nothing may come before XML's declaration, but a here-document often has a line there.
    text = decoder.decode(block).lstrip()
    if not text:
        raise JunitError("is empty")
    while block:
        # `_FORBIDDEN` must see each character reference whole.
        cut = text.rfind("&", -16)
        text, held = (text, "") if cut < 0 else (text[:cut], text[cut:])
        yield text
        block = content.read(_BLOCK)
        size += len(block)
        if size > MAX_JUNIT_BYTES:
            raise JunitError(f"is larger than {MAX_JUNIT_BYTES >> 20} MiB")
        text = held + decoder.decode(block)
    yield text


def _encoding(start: bytes) -> str:
    if marked := [name for mark, name in _MARKS.items() if start.startswith(mark)]:
        return marked[0]
    declared = _DECLARED.match(start[:1000])
    name = declared[1].decode() if declared else "utf-8"
    try:
        # Unlike `codecs.lookup`, this refuses codecs that are not for text.
        b"<".decode(name, "replace")
    except (LookupError, UnicodeError):
        raise JunitError(f"has the unknown encoding {name:.40}") from None
    # .NET declares UTF-16 for a string that is then saved as UTF-8.
    return "utf-8" if re.match("(?i)utf-?(?:16|32)", name) else name


def _number(text: str) -> float:
    """Surefire writes 1,234.5, and runners in other languages 1,5."""
    text = text.replace(",", "" if "." in text else ".")
    try:
        number = float(text)
    except ValueError:
        return 0.0
    return number if math.isfinite(number) and number > 0 else 0.0
