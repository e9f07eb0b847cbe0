"""`matrixkit repro` and `blame`, which run a recorded cell again."""

from __future__ import annotations

import sys
from argparse import Namespace
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from rich.text import Text

from matrixkit.cli.commands.why import cell_and_pass, recorded_cell
from matrixkit.cli.console_run import ConsoleRun
from matrixkit.cli.process import program
from matrixkit.cli.runs import scratch_store
from matrixkit.explain.blame import Blame, Finding
from matrixkit.explain.recorded_cell import RecordedCell
from matrixkit.explain.repro import compared_with_record, moved_models, prepare_repro, run_arguments
from matrixkit.explain.restore import Restored, Restorer
from matrixkit.explain.search import Search
from matrixkit.explain.state import State, changes_between
from matrixkit.explain.trials import CellTrialRunner, refused_pins
from matrixkit.model.errors import ExitCode, UsageError
from matrixkit.model.result import Status
from matrixkit.model.text import counted, one_line
from matrixkit.plan.project import ProjectContext, config_path, load_project
from matrixkit.record.record import Record
from matrixkit.report import data, explanation
from matrixkit.report.invocation import Invocation
from matrixkit.report.terminal import show

_REPEATS = 3
_REPEATS_IF_FLAKY = 6


def repro(args: Namespace) -> int:
    original = recorded_cell(args)
    restorer = Restorer(_project_context(args, original), original)
    state = State.of(original)
    while True:
        console_run = _run_again(args, restorer, state)
        # As when one step installs a version, and a later one replaces it.
        refused = refused_pins(console_run.finish()) & state.pinnable_packages.keys()
        if not refused or console_run.run.was_interrupted or console_run.shell_status is not None:
            break
        console_run.give_up_control()
        print(f"again, leaving {', '.join(sorted(refused))} to set-up", file=sys.stderr)
        state = state.without_packages(refused)
    config = ("--config", args.config) if args.config else ()
    # By then, `latest` or a part of an id may stand for another run.
    source = args.from_run if args.from_run and Path(args.from_run).is_dir() else original.run_id
    words = (*program("matrixkit"), "repro", *config, "--from", source)
    return console_run.summarise(Invocation(words), Path.cwd())


def _run_again(args: Namespace, restorer: Restorer, state: State) -> ConsoleRun:
    project, original = restorer.project, restorer.original
    output = Path(args.output).resolve() if args.output else None
    if output == original.record.folder.resolve():
        raise UsageError("--output names the record that is to be repeated", "name another folder")
    selection, options = prepare_repro(project, original, restorer.restore(state), args.assignments)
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
    if obstacle := _why_not_search(good, bad):
        found, runs = Finding(None, obstacle), 0
    else:
        assert good
        found, runs = _find_culprit(args, good, bad)
    if args.json:
        print(data.as_json({**asdict(found), "runs": runs}))
    else:
        show(explanation.finding(found, runs))
    return ExitCode.GREEN if found.culprit else ExitCode.NO_VERDICT


def _why_not_search(good: RecordedCell | None, bad: RecordedCell) -> str | None:
    if not bad.result.status.is_failure:
        return f"the code did not fail in run {bad.run_id}: the cell is {bad.result.status.value}"
    if bad.cell.defect and (bad.settings.ref or bad.settings.repo):
        return f"the cell was never started: {bad.cell.defect}"
    if good is None:
        return "no pass is on record to start from; name one with --against RUN"
    for end in (good, bad):
        if name := end.masked_command(end.settings):
            return f"run {end.run_id} cannot be repeated: its {name} held a secret"
    return None


def _find_culprit(args: Namespace, good: RecordedCell, bad: RecordedCell) -> tuple[Finding, int]:
    """Search, with progress on standard error. Returns the finding and the number of runs."""

    def say(line: Text) -> None:
        if not args.quiet:
            show([line], sys.stderr)

    project = _project_context(args, bad)
    sibling = f"{good.cell.id} in " if good.cell.id != bad.cell.id else ""
    say(Text(one_line(f"good: {sibling}run {good.run_id}; bad: run {bad.run_id}")))
    store = scratch_store(project.state / "blame")

    def execute(restored: Restored) -> Record:
        selection, options = run_arguments(bad, restored, restored.gaps)
        options = replace(options, store=store)
        console_run = ConsoleRun(
            project, selection, options, quiet=True, brief=args.quiet, caption=runner.current
        )
        try:
            console_run.execute([bad.cell.id])
            return console_run.finish()
        finally:
            console_run.give_up_control()

    changes = changes_between(good, bad)
    runner: CellTrialRunner = CellTrialRunner(
        Restorer(project, bad),
        execute,
        ended=lambda *trial: say(explanation.trial_line(*trial)),
        note=lambda text: say(Text(one_line(text), "dim")),
        offline=any(change.kind == "model" for change in changes) or bool(moved_models(bad)),
        bad_packages=State.of(bad).pinnable_packages,
    )
    past = (*bad.result.past, *good.result.history)
    has_flaked = any(each.status is Status.FLAKY for each in past)
    repeats = args.repeat or (_REPEATS_IF_FLAKY if has_flaked else _REPEATS)
    host_changes = [change for change in changes if change.kind == "host"]
    search = Search(runner, bad.result.outcome, repeats)
    try:
        ends = runner.restorer.with_builds_following(State.of(good), State.of(bad))
        found = Blame(*ends, search, host_changes).find()
    except KeyboardInterrupt:
        say(Text(f"interrupted after {counted(len(search.trials), 'run')}, so no culprit is named"))
        raise
    say(Text(f"the runs' records are in {store.state.relative_to(project.root) / 'runs'}", "dim"))
    return found, runner.count


def _project_context(args: Namespace, original: RecordedCell) -> ProjectContext:
    """Use the record's pools. Today's config adds this machine's, but may be broken or gone."""
    pools = original.record.plan.pools
    with suppress(UsageError):
        project = load_project(args.config).context
        return replace(project, pools={**pools, **project.pools})
    with suppress(UsageError):
        return ProjectContext(config_path(args.config).parent, pools)
    return ProjectContext(Path.cwd(), pools)
