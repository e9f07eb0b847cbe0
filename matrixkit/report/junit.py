"""The report as JUnit XML, in the dialect that Jenkins and GitLab read.

It is written a case at a time, as a cell may have 100,000 tests.
"""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from matrixkit.model.cell import Cell
from matrixkit.model.errors import ExitCode
from matrixkit.model.result import UNFINISHED, Result, Status
from matrixkit.model.testcases import Case
from matrixkit.model.text import one_line, plain
from matrixkit.record.record import Record
from matrixkit.report import analysis, failed_tests, inside, wording
from matrixkit.report.excerpts import Excerpts
from matrixkit.report.invocation import Invocation

# GitLab refuses a file of 30 MB.
_LOG_BYTES = 12_000_000
_TRACEBACK_BYTES = 8_000_000
_OWN_NAME = "matrixkit"
_MAX_STANDSTILLS = 20
_MAX_FRAMES = 12


@dataclass(frozen=True)
class _Entry:
    """A cell's own case, and the result whose tests follow it."""

    case: Element
    result: Result | None
    # Of its cases, by the element that says how each ended. A pass has none.
    endings: Counter[str | None]


def render(record: Record, invocation: Invocation) -> Iterator[str]:
    return map(wording.escape_commands, _pieces(record, invocation))


def _pieces(record: Record, invocation: Invocation) -> Iterator[str]:
    by_suite = _entries(record, invocation)
    every_entry = [entry for entries in by_suite.values() for entry in entries]
    failures = sum(result.tests.failed for result in record.all_results if result.tests)
    room = _TRACEBACK_BYTES // max(1, failures)
    started = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.plan.started))
    yield '<?xml version="1.0" encoding="UTF-8"?>\n'
    yield _start_tag("testsuites", name=_OWN_NAME, **_counts(every_entry))
    for name, entries in by_suite.items():
        skipped = str(sum(entry.endings["skipped"] for entry in entries))
        counts = _counts(entries)
        yield "  " + _start_tag(
            "testsuite", name=name, **counts, skipped=skipped, timestamp=started
        )
        for entry in entries:
            yield _written(entry.case)
            if entry.result:
                yield from map(_written, _tests(record, entry.result, room))
        yield "  </testsuite>\n"
    yield "</testsuites>\n"


def _entries(record: Record, invocation: Invocation) -> dict[str, list[_Entry]]:
    excerpts = Excerpts(record, _LOG_BYTES)
    by_suite: dict[str, list[_Entry]] = defaultdict(list)
    for cell, result in record.rows:
        case = _case(cell, result, invocation.commands(record, cell.id), excerpts)
        endings = Counter(_test_ending(each, result) for each in failed_tests.cases(record, result))
        endings[_ending(case)] += 1
        by_suite[cell.suite].append(_Entry(case, result, endings))
    overall = _case_for_the_run(record)
    if overall is not None:
        by_suite[_OWN_NAME].append(_Entry(overall, None, Counter([_ending(overall)])))
    return by_suite


def _tests(record: Record, result: Result, room: int) -> Iterator[Element]:
    """Yield a case for each of the cell's tests. `room` is the bytes for one failure's text."""
    classname = _class_name(result.id)
    named = {failure.name: failure for failure in failed_tests.failures_of(result)}
    flaky = set(result.tests.flaky if result.tests else ())
    for test in failed_tests.cases(record, result):
        case = _element("testcase", name=test.name, classname=classname, time=f"{test.seconds:.3f}")
        tag = _test_ending(test, result)
        if test.status == "failed":
            tags = failed_tests.tags([named[test.name]]) if test.name in named else []
            message = one_line(test.message, max(80, min(700, room // 4)))
            if result.is_excused:
                message = f"failed in quarantine: {message}"
            text = _failure_text(test, message, tags, room)
            case.append(_element(tag or "", text, type="failed", message=message))
        elif tag:
            case.append(_element(tag, message=one_line(test.message)))
        elif test.name in flaky:
            message = "passed only when tried again"
            case.append(_element("flakyFailure", type="failed", message=message))
        yield case


def _test_ending(test: Case, result: Result) -> str | None:
    if test.status == "passed":
        return None
    return "failure" if test.status == "failed" and not result.is_excused else "skipped"


def _failure_text(test: Case, message: str, tags: Sequence[str], room: int) -> str:
    facts = {
        "why": message,
        "at": ", ".join(filter(None, (test.frame, wording.ranks([test.rank])))),
        "trend": ", ".join(tags),
    }
    text = "\n".join(f"{name}: {one_line(value, 700)}" for name, value in facts.items() if value)
    details = wording.last_that_fit(test.details.splitlines(), room - len(text))
    return f"{text}\n\n{details}".rstrip()


def _class_name(name: str) -> str:
    # Jenkins would take a dot for the end of a package's name.
    return name.replace(".", "_")


def _case(cell: Cell, result: Result, commands: dict[str, str], excerpts: Excerpts) -> Element:
    classname = _class_name(cell.suite)
    case = _element("testcase", name=cell.id, classname=classname, time=f"{result.seconds:.3f}")
    text = _case_text(cell, result, commands, excerpts)
    if result.status.is_pass:
        case.extend([*_earlier_attempts(result, excerpts), _element("system-out", text)])
        return case
    message = one_line(result.outcome.reason or result.status.value)
    if result.is_excused:
        tag, message = "skipped", f"{result.status.value} in quarantine: {message}"
    elif result.status is Status.SKIPPED:
        tag = "skipped"
    elif result.status in UNFINISHED:
        # The case for the run as a whole keeps the report from being green.
        tag, message = "skipped", f"{result.status.value} {message}"
    else:
        tag = "failure" if result.status.is_failure else "error"
    # GitLab shows this element's text, and no attribute.
    case.append(_element(tag, text, type=result.status.value, message=message))
    if tag != "skipped":
        case.extend(list(_earlier_attempts(result, excerpts)))
    return case


def _case_text(cell: Cell, result: Result, commands: dict[str, str], excerpts: Excerpts) -> str:
    trend = f" ({wording.TRENDS[result.trend]})" if result.trend else ""
    facts = [
        ("status", result.status.value + trend),
        *wording.facts(cell, result).items(),
        *((view.title, _part_text(view)) for view in inside.parts(result)),
        *(("metric", f"{name}={wording.number(value)}") for name, value in result.metrics.items()),
        *(("warning", warning) for warning in result.warnings),
    ]
    lines = [f"{one_line(name)}: {one_line(value, 700)}" for name, value in facts]
    for each in inside.standstills(result)[:_MAX_STANDSTILLS]:
        lines.append(one_line(f"stack: {each.who} at {each.place}", 700))
        lines += [f"    {one_line(frame)}" for frame in each.frames[:_MAX_FRAMES]]
    lines += [f"{name}: {command}" for name, command in commands.items()]
    lines += ["", excerpts.of(result)]
    for view in inside.untold_parts(result):
        lines += ["", f"{one_line(view.title)}:", excerpts.of_part(view.part)]
    return "\n".join(lines).rstrip()


def _part_text(view: inside.PartView) -> str:
    return ", ".join(filter(None, (view.status.value, view.time, view.reason)))


def _earlier_attempts(result: Result, excerpts: Excerpts) -> Iterator[Element]:
    for attempt in result.attempts[:-1]:
        status = attempt.outcome.status
        tag = "flaky" if result.status.is_pass else "rerun"
        tag += "Failure" if status.is_failure else "Error"
        element = _element(tag, type=status.value, message=one_line(attempt.outcome.reason or ""))
        element.append(_element("stackTrace", excerpts.of(result, attempt)))
        yield element


def _case_for_the_run(record: Record) -> Element | None:
    """Report what no cell's case does: that the run is not green, or that it had no cells."""
    is_green = record.verdict is ExitCode.GREEN
    if (is_green and record.cells) or any(map(analysis.fault, record.all_results)):
        return None
    text = "\n".join([wording.totals(record), *wording.run_notes(record)])
    verdict = wording.verdict(record).lower()
    case = _element("testcase", name="the run as a whole", classname=_OWN_NAME, time="0.000")
    message = one_line(text.replace("\n", "; "))
    if is_green:
        # Jenkins fails a build whose reports hold no case.
        case.append(_element("skipped", text, message=message))
    else:
        case.append(_element("error", text, type=verdict, message=f"{verdict}: {message}"))
    return case


def _ending(case: Element) -> str | None:
    return next((each.tag for each in case if each.tag in ("failure", "error", "skipped")), None)


def _counts(entries: Sequence[_Entry]) -> dict[str, str]:
    return {
        "tests": str(sum(entry.endings.total() for entry in entries)),
        "failures": str(sum(entry.endings["failure"] for entry in entries)),
        "errors": str(sum(entry.endings["error"] for entry in entries)),
        # A cell's time holds that of its tests.
        "time": f"{sum(float(entry.case.attrib['time']) for entry in entries):.3f}",
    }


def _start_tag(tag: str, /, **attributes: str) -> str:
    element = _element(tag, **attributes)
    whole = ElementTree.tostring(element, encoding="unicode", short_empty_elements=False)
    return whole.removesuffix(f"</{tag}>") + "\n"


def _written(case: Element) -> str:
    ElementTree.indent(case, level=2)
    return f"    {ElementTree.tostring(case, encoding='unicode')}\n"


def _element(tag: str, text: str = "", /, **attributes: str) -> Element:
    """Make an element without the characters that XML forbids, which ElementTree would write."""
    element = Element(tag, {name: plain(value) for name, value in attributes.items()})
    element.text = plain(text)
    return element
