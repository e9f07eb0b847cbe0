"""Putting failed tests in the order in which they ran."""

from __future__ import annotations

import re
from collections.abc import Sequence

from matrixkit.judge.logs.log_error import Fate, LogError
from matrixkit.judge.logs.log_lines import Line

# A test's result as it ran: a letter in a row of dots, or a word after its name.
_RESULT = re.compile(
    r"^(?:\S+\.py )?[.sxX]*([FE])[.sxXFE]*(?: +\[ *\d+%\])?$"
    r"|(?:\.\.\. |::\S+ |%\] )(?:(F)AIL(?:ED)?|(E)RROR)\b"
)
_ERROR_HEADING = re.compile(r"^(?:ERROR: \S+ \(|_+ ERROR at )", re.MULTILINE)


def in_run_order(errors: list[LogError], lines: Sequence[Line]) -> list[LogError]:
    """pytest and unittest list what they call errors above their failures, whichever came first."""
    errors = sorted(errors, key=lambda error: error.line.index)
    tests = [error for error in errors if error.fate is Fate.FAILED_TEST]
    if len(tests) < 2:
        return errors
    results = (_RESULT.search(line.text) for line in lines[: tests[0].first])
    first = next(filter(None, results), None)
    if first is None or first[first.lastindex or 0] == "E":
        return errors
    ordered = iter(sorted(tests, key=lambda error: bool(_ERROR_HEADING.search(error.heading))))
    return [next(ordered) if error.fate is Fate.FAILED_TEST else error for error in errors]
