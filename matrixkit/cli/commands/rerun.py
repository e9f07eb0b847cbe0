"""`matrixkit repro` and `blame`, which run a recorded cell again."""

from __future__ import annotations

import sys
from argparse import Namespace
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from matrixkit.cli.commands.why import cell_and_pass, recorded_cell
from matrixkit.cli.console_run import ConsoleRun
from matrixkit.cli.culprit_search import CulpritSearch, why_not_search
from matrixkit.cli.process import program
from matrixkit.explain.blame import Finding
from matrixkit.explain.recorded_cell import RecordedCell
from matrixkit.explain.repro import compared_with_record, prepare_repro
from matrixkit.explain.restore import Restorer
from matrixkit.explain.state import State
from matrixkit.explain.trials import refused_pins
from matrixkit.model.errors import ExitCode, UsageError
from matrixkit.plan.project import ProjectContext, config_path, load_context_without_generators
from matrixkit.record.store import RunStore
from matrixkit.report import data, explanation
from matrixkit.report.invocation import Invocation
from matrixkit.report.terminal import show
from matrixkit.run.outputs import kept_outputs


def repro(args: Namespace) -> int:
    original = recorded_cell(args)
    restorer = Restorer(_project_context(args, original), original)
    state = State.of(original)
    outputs = kept_outputs(RunStore(restorer.project.state), original.run_id, original.cell.needs)
    if outputs:
        state = replace(state, needs={})
    while True:
        console_run = _run_again(args, restorer, state, outputs)
        # As when one step installs a version, and a later one replaces it.
        need, refused = refused_pins(console_run.finish(), state)
        if not refused or console_run.run.was_interrupted or console_run.shell_status is not None:
            break
        console_run.give_up_control()
        print(f"again, leaving {', '.join(sorted(refused))} to set-up", file=sys.stderr)
        state = state.with_cell(need, state.of_cell(need).without_packages(refused))
    config = ("--config", args.config) if args.config else ()
    # By then, `latest` or a part of an id may stand for another run.
    source = args.from_run if args.from_run and Path(args.from_run).is_dir() else original.run_id
    invocation = Invocation(program("matrixkit"), ("repro", *config, "--from", source))
    return console_run.summarise(invocation, Path.cwd())


def _run_again(
    args: Namespace, restorer: Restorer, state: State, outputs: dict[str, Path] | None
) -> ConsoleRun:
    project, original = restorer.project, restorer.original
    output = Path(args.output).resolve() if args.output else None
    if output == original.record.folder.resolve():
        raise UsageError("--output names the record that is to be repeated", "name another folder")
    restored = restorer.restore(state)
    selection, options = prepare_repro(project, original, restored, args.assignments, outputs)
    options = replace(options, fresh=args.fresh or options.fresh, output=output, shell=args.shell)
    console_run = ConsoleRun(project, selection, options, brief=args.quiet)
    console_run.execute([original.cell.id])
    result = console_run.run.results.get(original.cell.id)
    if result and console_run.shell_status is None:
        for note in compared_with_record(original, result.outcome, console_run.run.folder):
            console_run.run.note(note)
    return console_run


def blame(args: Namespace) -> int:
    if args.repeat is not None and args.repeat < 1:
        raise UsageError(f"--repeat {args.repeat} would prove nothing", "give 1 or more")
    bad, good = cell_and_pass(args)
    if obstacle := why_not_search(good, bad):
        found, runs = Finding(None, obstacle), 0
    else:
        assert good
        search = CulpritSearch(_project_context(args, bad), good, bad, args.quiet, args.repeat)
        found, runs = search.find(), search.runs
    if args.json:
        print(data.as_json({**found.as_json(), "runs": runs}))
    else:
        show(explanation.finding(found, runs))
    return ExitCode.GREEN if found.culprit else ExitCode.NO_VERDICT


def _project_context(args: Namespace, original: RecordedCell) -> ProjectContext:
    """Use the record's pools and registry. Today's config wins, but may be broken or gone."""
    pools, registry = original.record.plan.pools, original.record.plan.usable_registry
    with suppress(UsageError):
        project = load_context_without_generators(args.config)
        pools, registry = {**pools, **project.pools}, project.registry or registry
        return replace(project, pools=pools, registry=registry)
    with suppress(UsageError):
        return ProjectContext(config_path(args.config).parent, pools, registry=registry)
    return ProjectContext(Path.cwd(), pools, registry=registry)
