"""`ci plan --format gitlab|buildkite`: the options and the entry under `ci`, as one pipeline."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from matrixkit.ci.buildkite import BuildkiteWriter
from matrixkit.ci.child import ChildPipeline, Event, History, Parent
from matrixkit.ci.child_writer import ChildWriter
from matrixkit.ci.gitlab import GitLabWriter
from matrixkit.ci.install import install_commands_if_any, install_warnings
from matrixkit.ci.jobs import (
    cells_to_push,
    describe,
    digest_of_ids,
    plan_jobs,
    split_labels,
    write_plan_record,
)
from matrixkit.ci.location import Location
from matrixkit.cli import arguments
from matrixkit.cli.process import print_warning
from matrixkit.config.ci import HOSTED, Workflow
from matrixkit.config.document import Node
from matrixkit.model.errors import UsageError, suggest
from matrixkit.model.text import digest, file_name, plain, some
from matrixkit.plan.patterns import as_argument
from matrixkit.plan.project import Project, load_project
from matrixkit.plan.selection import Criteria, Selection, select
from matrixkit.source.git import merge_base

_WRITERS: dict[str, type[ChildWriter]] = {"gitlab": GitLabWriter, "buildkite": BuildkiteWriter}
_NO_ENTRY = Workflow("pipeline", Node("--format"))


def print_pipeline(args: Namespace) -> None:
    project = load_project(args.config)
    writer = _WRITERS[args.format]
    parent = writer.parent()
    workflow = _workflow(project, args.workflow)
    selection = _select(_with_entry(args, workflow, parent), project)
    default_runner = _labels(args.default_runner, workflow.runner)
    report_runner = _labels(args.idle_runner, workflow.report_runner)
    shards = workflow.shards if isinstance(args.shards, arguments.DefaultNumber) else args.shards
    changed = _changed(args, workflow, parent)
    base = None if changed is None or args.failed else merge_base(project.root, changed)
    notifies = workflow.notify and parent.event is not Event.PULL_REQUEST
    pipeline = ChildPipeline(
        workflow=workflow,
        location=Location.of(project),
        event=parent.event,
        parent_job_id=parent.job_id,
        jobs=plan_jobs(selection, shards, default_runner, report_runner),
        report_runner=report_runner,
        selection=_selection_words(selection, base),
        expected=digest_of_ids(selection),
        has_base=base is not None,
        timings=selection.criteria.timings,
        install=install_commands_if_any(project, workflow),
        webhooks=project.config.notify if notifies else (),
        history=_history(args, project, workflow, parent),
        has_registry=bool(cells_to_push(project, selection.whole)),
    )
    warn_once = cache(print_warning)
    text = writer(pipeline, warn_once).text()
    for warning in install_warnings(workflow):
        print_warning(warning)
    if args.output is not None:
        write_plan_record(project, selection, Path(args.output).resolve())
    if not args.quiet:
        entry = "" if workflow is _NO_ENTRY else f", by the entry {workflow.name} under ci"
        print(plain(describe(selection, pipeline.jobs) + entry), file=sys.stderr)
    if pipeline.jobs and not pipeline.install and not args.quiet:
        print("there is no 'install', so jobs use the matrixkit on their PATH", file=sys.stderr)
    sys.stdout.write(text)


def _workflow(project: Project, name: str | None) -> Workflow:
    entries = {workflow.name: workflow for workflow in project.config.ci}
    if name is not None:
        if name not in entries:
            fix = suggest(name, entries) if entries else "add it, or drop --workflow"
            raise UsageError(f"--workflow: there is no entry {name!r} under ci", fix)
        return entries[name]
    if len(entries) == 1:
        return project.config.ci[0]
    if entries:
        print_warning(
            f"no entry under ci is used; choose with --workflow: {some(list(entries), 8)}"
        )
    return _NO_ENTRY


def _labels(option: str, of_entry: tuple[str, ...]) -> Sequence[str]:
    if not isinstance(option, arguments.Default):
        return split_labels(option)
    # The default is GitHub's own machine. A label that the user wrote is another tuple.
    return () if of_entry is HOSTED else of_entry


def _changed(args: Namespace, workflow: Workflow, parent: Parent) -> str | None:
    if args.changed is not None:
        return str(args.changed)
    return parent.base if workflow.pull_request else None


def _with_entry(args: Namespace, workflow: Workflow, parent: Parent) -> Namespace:
    """Add the entry's selection. Patterns or tags that were typed replace its own."""
    merged = Namespace(**vars(args))
    if not (args.patterns or args.tags):
        merged.patterns, merged.tags = workflow.select, workflow.tag
    if args.runtime is None:
        merged.runtime = workflow.runtime
    merged.changed = _changed(args, workflow, parent)
    return merged


def _select(args: Namespace, project: Project) -> Selection:
    criteria = arguments.criteria(args, project, Path.cwd(), plans_shards=True)
    if criteria.changed is not None:
        # The jobs will not have untracked files, such as the one that this command prints to.
        tracked = [path for path in criteria.changed if path not in project.source.untracked]
        criteria = replace(criteria, changed=tracked)
    selection = select(project, criteria)
    if (timings := criteria.timings) is None:
        return selection
    # Every shard's script holds these, so they are kept short.
    ids = [cell.id for cell in selection.whole if cell.id in timings]
    short = {each: float(f"{timings[each]:.3g}") for each in ids}
    return replace(selection, criteria=replace(criteria, timings=short))


def _selection_words(selection: Selection, base: str | None) -> list[str]:
    """Return the arguments that select the same cells in a new checkout, which has no past runs."""
    criteria: Criteria = selection.criteria
    patterns, tags = criteria.patterns, criteria.tags
    if criteria.failed is not None:
        patterns, tags = [cell.id for cell in selection.asked_for], ()
    words = [as_argument(each) for each in patterns]
    words += [f"--tag={tag}" for tag in tags]
    words += [f"--set={assignment}" for assignment in criteria.assignments]
    if criteria.runtime is not None:
        words.append(f"--runtime={criteria.runtime}")
    if base is not None:
        words.append(f"--changed={base}")
    return words


def _history(
    args: Namespace, project: Project, workflow: Workflow, parent: Parent
) -> History | None:
    if not parent.branch:
        return None
    is_whole = args.changed is None and not args.failed
    is_written = is_whole and parent.event in (Event.SCHEDULE, Event.PUSH)
    source = workflow if is_written else workflow.history_source(project.config.ci) or workflow
    # What was typed makes it another pipeline, which must not replace the results of this one.
    typed = (args.patterns, args.tags, args.assignments, args.runtime)
    which = digest(Location.of(project).suffix, parent.branch, typed)[:10]
    return History(f"matrixkit-history-{file_name(source.name)}-{which}", is_written)
