"""`matrixkit runs`."""

from __future__ import annotations

import sys
from argparse import Namespace
from contextlib import suppress
from pathlib import Path

from matrixkit.cli.runs import Runs
from matrixkit.model.errors import ExitCode, UsageError
from matrixkit.record.record import read_record
from matrixkit.report import data, run_list
from matrixkit.report.terminal import show


def list_runs(args: Namespace) -> int:
    folders = Runs(Path.cwd(), args.config).all_folders()
    records = []
    for folder in folders[: args.limit]:
        # Another run may be pruning it.
        with suppress(UsageError):
            records.append(read_record(folder))
    if args.json:
        print(data.as_json(list(map(run_list.as_data, records))))
        return ExitCode.GREEN
    show(run_list.lines(records))
    if not args.quiet and not folders:
        print("this project has no run yet; start one with 'matrixkit run'", file=sys.stderr)
    if not args.quiet and len(folders) > args.limit:
        print(f"and {len(folders) - args.limit} more; -n {len(folders)} shows all", file=sys.stderr)
    return ExitCode.GREEN
