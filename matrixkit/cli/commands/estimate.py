"""`matrixkit estimate`."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from matrixkit.cli import arguments
from matrixkit.cli.config_warnings import print_warnings
from matrixkit.cli.process import print_warning
from matrixkit.model.errors import ExitCode, UsageError
from matrixkit.model.text import counted, duration, one_line, some
from matrixkit.plan.project import load_project
from matrixkit.plan.selection import Selection, select
from matrixkit.report import data
from matrixkit.report.wording import minutes
from matrixkit.run.estimate import Estimate, estimate

_NAMED_CELLS = 5


def print_estimate(args: Namespace) -> int:
    if args.shard and args.shards:
        raise UsageError("--shard is one shard, and --shards is all of them", "give only one")
    project = load_project(args.config)
    print_warnings(project)
    criteria = arguments.criteria(args, project, Path.cwd(), plans_shards=True)
    selection = select(project, criteria)
    found = estimate(project.context, selection, args.shards, args.jobs, print_warning)
    if absent := [each for each in found.not_starting if not each.cell.never_starts]:
        assert absent[0].outcome
        names = some([each.cell.id for each in absent], _NAMED_CELLS)
        print_warning(one_line(f"not counted: {names}: {absent[0].outcome.reason}", 600))
    if args.json:
        print(data.as_json(_as_data(selection, found)))
    else:
        print("\n".join(_lines(selection, found, args.shards)))
    return ExitCode.GREEN


def _as_data(selection: Selection, found: Estimate) -> dict[str, float]:
    return {
        "cells": len(selection.cells),
        "unknown": len(found.unknown),
        "device_seconds": round(found.device_seconds, 3),
        "wall_seconds": round(found.wall_seconds, 3),
    }


def _lines(selection: Selection, found: Estimate, shards: int | None) -> Iterator[str]:
    if not selection.cells:
        yield f"nothing to run: {selection.empty_because}"
        return
    cells = counted(len(selection.cells), "cell")
    if not found.wall_seconds:
        would_start = len(found.not_starting) < len(selection.cells)
        why = "no history yet; run them once" if would_start else "none would start here"
        yield f"{cells}: {why}"
        return
    how_long = f"{'at least' if found.unknown else 'about'} {duration(found.wall_seconds)}"
    if shards:
        how_long += " for the slowest shard"
    yield f"{cells}: {how_long}, and {minutes(found.device_seconds)} device-minutes, without set-up"
    if found.unknown:
        names = one_line(some(found.unknown, _NAMED_CELLS), 600)
        yield f"no history for {counted(len(found.unknown), 'cell')}: {names}"
