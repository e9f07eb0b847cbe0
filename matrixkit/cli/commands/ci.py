"""`matrixkit ci`: writing the workflows, and the commands that their jobs call."""

from __future__ import annotations

import json
import os
import sys
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path

from matrixkit.ci.files import earlier_workflow_warnings, warnings, workflow_files
from matrixkit.ci.history import fetch_history, write_history
from matrixkit.ci.jobs import describe, digest_of_ids, plan_jobs, split_labels, write_plan_record
from matrixkit.cli import arguments
from matrixkit.cli.child_pipeline import print_pipeline
from matrixkit.cli.process import print_warning
from matrixkit.cli.runs import Runs
from matrixkit.config.ci import MAX_JOBS
from matrixkit.model.errors import ExitCode, UsageError
from matrixkit.model.text import plain
from matrixkit.plan.project import load_project
from matrixkit.plan.selection import select


def github(args: Namespace) -> int:
    project = load_project(args.config)
    # First, since the files stay as they are if what follows fails.
    for warning in earlier_workflow_warnings(project):
        print_warning(warning)
    if not (files := workflow_files(project)):
        raise UsageError(
            f"{project.config_name} has no entry under ci",
            'add one, such as ci: {weekly: {schedule: "0 16 * * 6"}}',
        )
    if not args.check:
        for warning in warnings(project):
            print_warning(warning)
    for file in files:
        path = os.path.relpath(file.path)
        if not file.is_stale:
            print(f"{path} is up to date")
        elif args.check:
            state = "stale" if file.wanted else "left over"
            if file.present is None:
                state = "absent"
            print(f"{path} is {state}; run 'matrixkit ci github'")
        else:
            file.update()
            print(f"{'wrote' if file.wanted else 'removed'} {path}")
    failed = args.check and any(file.is_stale for file in files)
    return ExitCode.FAILED if failed else ExitCode.GREEN


def plan(args: Namespace) -> int:
    if args.shard or args.runner is not None:
        raise UsageError("a plan is for all runners and shards", "drop --runner and --shard")
    if not 1 <= args.shards <= MAX_JOBS:
        raise UsageError(f"--shards goes from 1 to {MAX_JOBS}")
    if args.format == "json":
        _print_jobs(args)
    else:
        print_pipeline(args)
    return ExitCode.GREEN


def _print_jobs(args: Namespace) -> None:
    pipeline = "--format gitlab or --format buildkite"
    if args.output is None:
        raise UsageError("--output is required", f"name a folder for the record, or add {pipeline}")
    if args.workflow is not None:
        raise UsageError("--workflow goes with a pipeline", f"add {pipeline}")
    project = load_project(args.config)
    criteria = arguments.criteria(args, project, Path.cwd(), plans_shards=True)
    selection = select(project, criteria)
    if args.expect not in (None, digest_of_ids(selection)):
        raise UsageError(
            "this job selects other cells than the job that printed the pipeline",
            "give both the same files, submodules and variables, with no uncommitted edits",
        )
    runners = (split_labels(args.default_runner), split_labels(args.idle_runner))
    jobs = plan_jobs(selection, args.shards, *runners)
    write_plan_record(project, selection, Path(args.output).resolve())
    if not args.quiet:
        print(describe(selection, jobs), file=sys.stderr)
    print(json.dumps([asdict(job) for job in jobs], separators=(",", ":")))


def history(args: Namespace) -> int:
    runs = Runs(Path.cwd(), args.config)
    record, earlier = runs.compare(runs.read(args.runs), args.against)
    write_history(record, earlier, Path(args.output))
    return ExitCode.GREEN


def fetch(args: Namespace) -> int:
    print(plain(fetch_history(args.artifact, Path(args.output))))
    return ExitCode.GREEN
