"""`matrixkit prepare`."""

from __future__ import annotations

import os
import threading
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from rich.text import Text

from matrixkit.cli import arguments, debug_log
from matrixkit.cli.cancel_request import obey_cancel_request
from matrixkit.cli.process import catch_stop_signals
from matrixkit.cli.runs import scratch_store
from matrixkit.model.errors import ExitCode, UsageError
from matrixkit.model.text import counted, one_line, some
from matrixkit.plan.project import load_project
from matrixkit.plan.selection import select
from matrixkit.record.origin import in_ci
from matrixkit.report import terminal
from matrixkit.report.live import Reporter
from matrixkit.run.options import RunOptions
from matrixkit.run.prepare import Prepared, Preparer

_NAMED_CELLS = 5
_STYLES = {"pushed": "green", "ready": "green", "left out": "dim"}
_INDENT = " " * 10


def prepare(args: Namespace) -> int:
    project = load_project(args.config)
    if args.push and project.config.registry is None:
        raise UsageError(
            f"--push needs a registry, and {project.config_name} names none",
            "add one at its top level, such as registry: ghcr.io/acme/snapshots, or set the "
            "variable that it names",
        )
    selection = select(project, arguments.criteria(args, project, Path.cwd()))
    options = RunOptions(
        fresh=args.fresh or bool(args.fresh_once),
        fresh_id=args.fresh_once or "",
        pushes=args.push,
        store=scratch_store(project.state / "prepare"),
    )
    cancel, ended = threading.Event(), threading.Event()
    # Setting an event takes a lock that the interrupted code may hold.
    catch_stop_signals(lambda *_: threading.Thread(target=cancel.set, daemon=True).start())
    reporter = Reporter([], plain_lines=in_ci(), caption="preparing")
    preparer = Preparer(project.context, selection, options, reporter.emit, cancel)
    debug_log.use_secrets(preparer.record.hidden)
    obey_cancel_request(preparer.record.folder, preparer.note, ended)
    if not args.quiet:
        reporter.start()
    try:
        outcomes = preparer.prepare(fetches_models=not args.no_models)
    finally:
        ended.set()
        reporter.stop(cancel)
    if cancel.is_set():
        print("interrupted; the snapshots that were finished are kept")
        return ExitCode.INTERRUPTED
    shown = [each for each in outcomes if each.failure or not args.quiet]
    mask = preparer.record.hidden.mask_text
    terminal.show([*(line for each in shown for line in _lines(each, mask)), _totals(outcomes)])
    return min((each.status for each in outcomes if each.failure), default=ExitCode.GREEN)


def _state(prepared: Prepared) -> str:
    if prepared.failure:
        return "failed" if prepared.status is ExitCode.FAILED else "error"
    if prepared.reference:
        return "pushed"
    return "ready" if prepared.is_built else "left out"


def _lines(prepared: Prepared, mask: Callable[[str], str]) -> Iterator[Text]:
    state = _state(prepared)
    style = _STYLES.get(state, "bold red")
    yield Text.assemble((state.ljust(len(_INDENT)), style), some(prepared.cell_ids, _NAMED_CELLS))
    details = [prepared.reference, prepared.remark]
    if failure := prepared.failure:
        log = f"log: {os.path.relpath(prepared.log)}" if prepared.log else None
        details = [failure.reason, failure.fix and f"fix: {failure.fix}", log]
    for text in filter(None, details):
        yield Text(_INDENT + one_line(mask(text), 600))


def _totals(outcomes: Sequence[Prepared]) -> Text:
    cells: Counter[str] = Counter()
    for each in outcomes:
        in_part = " in part" if each.is_built and each.remark else ""
        cells[_state(each) + in_part] += len(each.cell_ids)
    if not cells:
        return Text("nothing to prepare: no selected cell would start")
    counts = ", ".join(f"{count} {state}" for state, count in cells.items())
    style = "bold red" if any(each.failure for each in outcomes) else "green"
    return Text(f"{counted(cells.total(), 'cell')}: {counts}", style)
