"""`matrixkit check`."""

from __future__ import annotations

import json
import sys
import time
from argparse import Namespace
from collections.abc import Collection, Iterator

from rich.text import Text

from matrixkit.check.review import Review, review
from matrixkit.cli.config_warnings import print_warnings
from matrixkit.model.errors import ExitCode
from matrixkit.model.text import counted, one_line, some, utc_day
from matrixkit.plan import patterns
from matrixkit.plan.project import Project, load_project
from matrixkit.report.terminal import show

_NAMED_CELLS = 5


def check(args: Namespace) -> int:
    project = load_project(args.config)
    print_warnings(project)
    chosen = patterns.select(args.patterns or ["*"], project.cells)
    result = review_today(project, chosen)
    if args.json:
        print(json.dumps(_as_data(result, len(chosen)), indent=2))
    else:
        for place, why in result.unread:
            print(one_line(f"{place}: not checked in full: {why}"), file=sys.stderr)
        show(_as_lines(result, len(chosen)))
    return ExitCode.FAILED if result.findings else ExitCode.GREEN


def review_today(project: Project, chosen: Collection[str]) -> Review:
    return review(project, chosen, utc_day(time.time()))


def tally(result: Review, checked: int) -> str:
    """Sum the findings up in one line."""
    affected = len({cell for finding in result.findings for cell in finding.cells})
    silenced = f" ({result.silenced} silenced)" if result.silenced else ""
    if not result.findings:
        return f"no findings in {counted(checked, 'cell')}{silenced}"
    among = f" in {affected} of {counted(checked, 'cell')}" if affected else ""
    return f"{counted(len(result.findings), 'finding')}{among}{silenced}"


def _as_data(result: Review, checked: int) -> dict[str, object]:
    findings = [
        {
            "rule": each.rule.value,
            "file": each.place.file,
            "line": each.place.line,
            "cells": each.cells,
            "problem": each.what,
            "why": each.why,
            "fix": each.fix,
        }
        for each in result.findings
    ]
    return {
        "format": 1,
        "ok": not findings,
        "checked": checked,
        "silenced": result.silenced,
        "findings": findings,
        "unchecked": [{"file": at.file, "line": at.line, "why": why} for at, why in result.unread],
    }


def _as_lines(result: Review, checked: int) -> Iterator[Text]:
    for each in result.findings:
        yield Text.assemble(
            (one_line(f"{each.place.file}:{each.place.line or 1}:", 1000), "bold"),
            f" {one_line(each.what, 1000)} ",
            (f"[{each.rule.value}]", "yellow"),
        )
        if each.cells:
            label = "cell: " if len(each.cells) == 1 else "cells:"
            yield Text(f"  {label} {some(each.cells, _NAMED_CELLS)}")
        yield Text(f"  why:   {one_line(each.why)}")
        yield Text(f"  fix:   {one_line(each.fix)}")
        yield Text()
    yield Text(tally(result, checked), "bold red" if result.findings else "green")
    if result.findings:
        yield Text(
            "To accept one, write '# matrixkit: ignore[RULE]' on or above its line, "
            "or in the config: check: {ignore: {CELL: RULE}}"
        )
