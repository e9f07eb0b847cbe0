"""The report as JUnit XML, in the dialect that Jenkins and GitLab read."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from matrixkit.model.cell import Cell
from matrixkit.model.errors import ExitCode
from matrixkit.model.result import Result, Status
from matrixkit.model.text import one_line, plain
from matrixkit.record.record import Record
from matrixkit.report import analysis, wording
from matrixkit.report.invocation import Invocation
from matrixkit.report.wording import Excerpts

# GitLab refuses a file of 30 MB.
_LOG_BYTES = 12_000_000
_OWN_NAME = "matrixkit"


def render(record: Record, invocation: Invocation) -> str:
    excerpts = Excerpts(record, _LOG_BYTES)
    by_suite: dict[str, list[Element]] = defaultdict(list)
    for cell, result in record.rows:
        commands = invocation.commands(record, cell.id)
        by_suite[cell.suite].append(_case(cell, result, commands, excerpts))
    overall = _case_for_the_run(record)
    if overall is not None:
        by_suite[_OWN_NAME].append(overall)

    every_case = [case for cases in by_suite.values() for case in cases]
    root = _element("testsuites", name=_OWN_NAME, **_counts(every_case))
    root.extend([_suite(record, name, cases) for name, cases in by_suite.items()])
    ElementTree.indent(root)
    body = wording.escape_commands(ElementTree.tostring(root, encoding="unicode"))
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{body}\n'


def _suite(record: Record, name: str, cases: Sequence[Element]) -> Element:
    started = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.plan.started))
    skipped = _count_with("skipped", cases)
    suite = _element("testsuite", name=name, **_counts(cases), skipped=skipped, timestamp=started)
    suite.extend(cases)
    return suite


def _case(cell: Cell, result: Result, commands: dict[str, str], excerpts: Excerpts) -> Element:
    # Jenkins would take a dot for the end of a package's name.
    classname = cell.suite.replace(".", "_")
    case = _element("testcase", name=cell.id, classname=classname, time=f"{result.seconds:.3f}")
    text = _case_text(cell, result, commands, excerpts.of(result))
    if result.status.is_pass:
        case.extend([*_earlier_attempts(result, excerpts), _element("system-out", text)])
        return case
    message = one_line(result.outcome.reason or result.status.value)
    if result.is_excused:
        tag, message = "skipped", f"{result.status.value} in quarantine: {message}"
    elif result.status is Status.SKIPPED:
        tag = "skipped"
    else:
        tag = "failure" if result.status.is_failure else "error"
    # GitLab shows this element's text, and no attribute.
    case.append(_element(tag, text, type=result.status.value, message=message))
    if tag != "skipped":
        case.extend(list(_earlier_attempts(result, excerpts)))
    return case


def _case_text(cell: Cell, result: Result, commands: dict[str, str], excerpt: str) -> str:
    trend = f" ({wording.TRENDS[result.trend]})" if result.trend else ""
    facts = [
        ("status", result.status.value + trend),
        *wording.facts(cell, result).items(),
        *(("metric", f"{name}={wording.number(value)}") for name, value in result.metrics.items()),
        *(("warning", warning) for warning in result.warnings),
    ]
    lines = [f"{name}: {one_line(value, 700)}" for name, value in facts]
    lines += [f"{name}: {command}" for name, command in commands.items()]
    return "\n".join([*lines, "", excerpt]).rstrip()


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
    verdict = wording.VERDICTS[record.verdict].lower()
    case = _element("testcase", name="the run as a whole", classname=_OWN_NAME, time="0.000")
    message = one_line(text.replace("\n", "; "))
    if is_green:
        # Jenkins fails a build whose reports hold no case.
        case.append(_element("skipped", text, message=message))
    else:
        case.append(_element("error", text, type=verdict, message=f"{verdict}: {message}"))
    return case


def _counts(cases: Sequence[Element]) -> dict[str, str]:
    return {
        "tests": str(len(cases)),
        "failures": _count_with("failure", cases),
        "errors": _count_with("error", cases),
        "time": f"{sum(float(case.attrib['time']) for case in cases):.3f}",
    }


def _count_with(tag: str, cases: Sequence[Element]) -> str:
    return str(sum(case.find(tag) is not None for case in cases))


def _element(tag: str, text: str = "", /, **attributes: str) -> Element:
    """Make an element without the characters that XML forbids, which ElementTree would write."""
    element = Element(tag, {name: plain(value) for name, value in attributes.items()})
    element.text = plain(text)
    return element
