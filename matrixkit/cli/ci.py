"""`matrixkit ci`: writing the workflows, and the commands that their jobs call."""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Callable, Iterable
from dataclasses import asdict, replace
from pathlib import Path

from matrixkit.cli import arguments
from matrixkit.cli.runs import Runs
from matrixkit.config.ci import HOSTED, MAX_JOBS
from matrixkit.model.errors import ExitCode, UsageError
from matrixkit.model.text import counted, plain
from matrixkit.plan.project import load_project
from matrixkit.plan.selection import select

SUMMARY = "write workflows for GitHub Actions ('ci github'), and do their steps"


def add_commands(parser: argparse.ArgumentParser) -> None:
    chooser = parser.add_subparsers(metavar="COMMAND", title="commands", required=True)

    def add(
        name: str, command: Callable[[argparse.Namespace], int], summary: str
    ) -> argparse.ArgumentParser:
        added = chooser.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        added.add_argument("--config", metavar="FILE", help="by default, the nearest one")
        added.set_defaults(command=command)
        return added

    writing = add("github", github, "write a workflow for each entry under ci")
    writing.add_argument("--check", action="store_true", help="only exit 1 if one is out of date")

    plan = add("plan", _plan, "for a workflow: print its jobs, and record what they owe")
    arguments.add_selection_options(plan)
    plan.add_argument(
        "--shards", type=int, default=1, metavar="N", help="the most jobs for each runner"
    )
    for name, whose in (("default", "cells that name none"), ("idle", "shards that start nothing")):
        plan.add_argument(
            f"--{name}-runner", default=HOSTED[0], metavar="LABELS", help=f"the runner for {whose}"
        )

    history = add("history", _history, "for a workflow: write a run's results for the next run")
    arguments.add_runs(history)

    fetch = add("fetch", _fetch, "for a workflow: download the last run's results, if any")
    fetch.add_argument("artifact", help="the name under which they were uploaded")

    for each in (plan, history, fetch):
        each.add_argument("--output", required=True, metavar="DIR", help="the folder to write")


def github(args: argparse.Namespace) -> int:
    from matrixkit.ci.files import earlier_workflow_warnings, warnings, workflow_files

    project = load_project(args.config)
    # First, since the files stay as they are if what follows fails.
    _warn(earlier_workflow_warnings(project))
    if not (files := workflow_files(project)):
        raise UsageError(
            f"{project.config_name} has no entry under ci",
            'add one, such as ci: {weekly: {schedule: "0 16 * * 6"}}',
        )
    if not args.check:
        _warn(warnings(project))
    for file in files:
        path = os.path.relpath(file.path)
        if not file.is_stale:
            print(f"{path} is up to date")
        elif args.check:
            state = "absent" if file.present is None else "stale" if file.wanted else "left over"
            print(f"{path} is {state}; run 'matrixkit ci github'")
        else:
            file.update()
            print(f"{'wrote' if file.wanted else 'removed'} {path}")
    failed = args.check and any(file.is_stale for file in files)
    return ExitCode.FAILED if failed else ExitCode.GREEN


def _warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print(plain(f"matrixkit: warning: {warning}"), file=sys.stderr)


def _plan(args: argparse.Namespace) -> int:
    from matrixkit.ci.jobs import plan_jobs, write_plan_record

    if args.shard or args.runner is not None:
        raise UsageError("a plan is for all runners and shards", "drop --runner and --shard")
    if not 1 <= args.shards <= MAX_JOBS:
        raise UsageError(f"--shards goes from 1 to {MAX_JOBS}")
    project = load_project(args.config)
    # The one shard of one is the whole selection, and lets --timings be read as `run` reads it.
    args.shard = (1, 1)
    criteria = replace(arguments.criteria(args, project, Path.cwd()), shard=None)
    selection = select(project, criteria)
    runners = (args.default_runner.split(","), args.idle_runner.split(","))
    jobs = plan_jobs(selection, args.shards, *runners)
    write_plan_record(project, selection, Path(args.output).resolve())
    plan = f"{counted(len(selection.whole), 'cell')} in {counted(len(jobs), 'job')}"
    print(plan if jobs else f"nothing to run: {selection.empty_because}", file=sys.stderr)
    print(json.dumps([asdict(job) for job in jobs], separators=(",", ":")))
    return ExitCode.GREEN


def _history(args: argparse.Namespace) -> int:
    from matrixkit.ci.history import write_history

    runs = Runs(Path.cwd(), args.config)
    record, earlier = runs.compare(runs.read(args.runs), args.against)
    write_history(record, earlier, Path(args.output))
    return ExitCode.GREEN


def _fetch(args: argparse.Namespace) -> int:
    from matrixkit.ci.history import fetch_history

    print(plain(fetch_history(args.artifact, Path(args.output))))
    return ExitCode.GREEN
