"""`matrixkit doctor`."""

from __future__ import annotations

from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rich.text import Text

from matrixkit.cli import arguments
from matrixkit.doctor.doctor import examine
from matrixkit.model.errors import ExitCode
from matrixkit.model.text import counted, one_line, some
from matrixkit.plan.project import load_project
from matrixkit.plan.selection import select
from matrixkit.prepare.host_environment import HostEnvironment
from matrixkit.record.origin import in_ci
from matrixkit.report import data, terminal

_STYLES = {"ok": "green", "note": "dim", "warning": "yellow", "problem": "bold red"}
_NAMED_CELLS = 3


def doctor(args: Namespace) -> int:
    project = load_project(args.config)
    cells = select(project, arguments.criteria(args, project, Path.cwd())).cells
    mask = HostEnvironment(project.cells.values(), cells).hidden.mask_text
    findings = [
        {
            "area": each.diagnostic.area,
            "level": each.level,
            "text": mask(each.diagnostic.text),
            "fix": each.diagnostic.fix and mask(each.diagnostic.fix),
            "cells": list(each.cells),
        }
        for each in examine(project, cells, strict=args.require_hardware or in_ci())
    ]
    is_ready = all(each["level"] != "problem" for each in findings)
    if args.json:
        print(data.as_json({"format": 1, "ok": is_ready, "findings": findings}))
    else:
        terminal.show(_as_lines(findings, len(cells)))
    return ExitCode.GREEN if is_ready else ExitCode.NO_VERDICT


def _as_lines(findings: list[dict[str, Any]], cell_count: int) -> Iterator[Text]:
    width = max(len(each["area"]) for each in findings)
    indent = " " * (width + 11)
    for each in findings:
        level, cells = each["level"], each["cells"]
        yield Text.assemble(
            (f"{level:7}", _STYLES[level]),
            f"  {each['area']:{width}}  {one_line(each['text'], 600)}",
        )
        if cells:
            yield Text(f"{indent}for: {some(cells, _NAMED_CELLS)}")
        if each["fix"]:
            yield Text(f"{indent}fix: {one_line(each['fix'], 600)}")
    levels = Counter(each["level"] for each in findings)
    counts = [counted(levels[level], level) for level in ("problem", "warning") if levels[level]]
    verdict = f"{'not ready' if levels['problem'] else 'ready'} for {counted(cell_count, 'cell')}"
    yield Text()
    yield Text(", ".join([verdict, *counts]), "bold red" if levels["problem"] else "green")
