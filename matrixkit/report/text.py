"""The summary for a terminal."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

from rich.cells import cell_len
from rich.text import Text

from matrixkit.model.errors import ExitCode
from matrixkit.model.result import UNANSWERED, Result, Status
from matrixkit.model.text import counted, duration, one_line, plain, some
from matrixkit.record.record import Record
from matrixkit.report import (
    actions,
    analysis,
    culprits,
    excerpts,
    failed_tests,
    inside,
    text_details,
    wording,
)
from matrixkit.report.invocation import Invocation
from matrixkit.report.streams import Printed
from matrixkit.report.terminal import show
from matrixkit.report.text_details import field, quoted, relative

_MAX_PASSES_LISTED = 60
_MAX_NAMED = 8
_EXCERPT_LINES = 10
_MAX_EXCERPTS = 10


def print_final_summary(
    record: Record,
    invocation: Invocation,
    here: Path,
    *,
    streamed: bool = False,
    brief: bool = False,
    printed: Printed | None = None,
) -> None:
    """Print the summary, and in GitHub Actions all that goes with it."""
    if actions.in_actions():
        if not streamed and record.verdict is not ExitCode.INTERRUPTED:
            actions.fold_logs(record)
        actions.annotate(record)
        actions.add_step_summary(record, invocation)
    with actions.commands_suspended():
        show(summary(record, invocation, here, brief=brief, printed=printed))


def summary(
    record: Record,
    invocation: Invocation,
    here: Path,
    *,
    brief: bool = False,
    printed: Printed | None = None,
) -> Iterator[Text]:
    """Yield the summary's lines, with the verdict last. Paths are shown from `here`.

    A `brief` one has only what is wrong.
    """
    yield from _opening(record, printed or Printed(), brief=brief)
    causes = analysis.by_cause(record)
    excused = [result for result in record.all_results if result.is_excused]
    owners = {cell.id: cell.settings.owners for cell in record.cells}
    groups = analysis.group_by_error(chain(*causes.values(), excused))
    # These come last, next to their tests.
    groups.sort(key=lambda group: failed_tests.is_explained_by_tests(group[0]))
    for number, group in enumerate(groups):
        named = dict.fromkeys(owner for result in group for owner in owners[result.id])
        yield from (Text(), _heading(group))
        if number < _MAX_EXCERPTS and not failed_tests.is_explained_by_tests(group[0]):
            yield from _excerpt(record, group[0])
        yield from _details(record, group, ", ".join(named), invocation, here)
    page = invocation.page(relative(record.folder, here))
    yield from text_details.errors(record, failed_tests.shared_errors(record.rows), page)
    yield from _culprits(record)
    if groups or not brief:
        yield Text()
    yield from text_details.flaky(record)
    if untested := analysis.untested(record):
        yield Text.assemble(("warning   ", "yellow"), f"no test ran in {_names(untested)}")
    for result in record.all_results:
        for warning in result.warnings:
            yield Text.assemble(("warning   ", "yellow"), one_line(f"{result.id}: {warning}", 500))
    if len(analysis.group_results(chain(*causes.values(), excused))) > 1:
        yield from (_cause_line(cause, results) for cause, results in causes.items())
    yield from (Text(one_line(line), "bold") for line in analysis.shared_axis_values(record))
    if not brief:
        if tests := failed_tests.totals(record):
            yield Text(f"tests: {tests}")
        if device_minutes := wording.device_minutes(record):
            yield Text(device_minutes)
        yield Text(f"record: {relative(record.folder, here)}", "dim")
    if record.outdated:
        yield Text.assemble(("warning   ", "yellow"), one_line(record.outdated, 700))
    style = "bold green" if record.verdict is ExitCode.GREEN else "bold red"
    if record.is_live:
        style = "bold cyan"
    totals = plain(wording.totals(record))
    yield Text.assemble((wording.verdict(record), style), f"  {totals}")


def _opening(record: Record, printed: Printed, *, brief: bool) -> Iterator[Text]:
    """Yield the heading, the notes and the results, less what was printed as the run went."""
    if not printed.heading and not brief:
        yield heading(record.plan.run_id)
    for note in wording.run_notes(record):
        # One with a second line tells the reader to act, and must not scroll away.
        if note != record.outdated and (note not in printed.notes or "\n" in note):
            yield Text(plain(note))
    results = [each for each in record.all_results if not brief or each.status in UNANSWERED]
    yield from _overview(results, printed.results)
    for grid in () if brief else analysis.grids(record):
        has_red = any(each and each.is_red for row in grid.rows.values() for each in row)
        if has_red or not printed.results:
            yield from _grid(grid)


def heading(run_id: str) -> Text:
    return Text(f"matrixkit run {plain(run_id)}", "bold")


def id_width(ids: Iterable[str]) -> int:
    return min(70, max(map(cell_len, ids), default=0))


def status_line(result: Result, width: int = 0) -> Text:
    details = [duration(result.seconds)] if result.attempts else []
    if len(result.attempts) > 1:
        details.append(f"{len(result.attempts)} attempts")
    if (result.status.is_red or result.is_untested) and result.outcome.cause:
        details.append(result.outcome.cause)
    if result.status in (Status.SKIPPED, Status.FLAKY) and result.outcome.reason:
        details.append(result.outcome.reason)
    if red := [view.title for view in inside.red_parts(result) if view.kind != "teardown"]:
        details.append(f"in {some(red, 3)}")
    if result.tests and not result.is_untested:
        details.append(wording.test_summary(result.tests))
    details += [f"{name} {value:g}" for name, value in result.metrics.items()]
    details += wording.history_warnings(result)
    if result.quarantined:
        details.append("in quarantine")
    if result.trend:
        details.append(wording.TRENDS[result.trend])
    line = Text.assemble(_label(result.status), _padded(plain(result.id), width), "  ")
    line.append(one_line(", ".join(details), 400), "dim").rstrip()
    return line


def _overview(results: Sequence[Result], printed: Collection[str]) -> Iterator[Text]:
    listed = [result for result in results if result.status not in UNANSWERED]
    if sum(result.status is Status.PASSED for result in listed) > _MAX_PASSES_LISTED:
        listed = list(filter(_is_notable, listed))
    width = id_width(result.id for result in (results if printed else listed))
    yield from (status_line(result, width) for result in listed if result.id not in printed)
    for group in analysis.group_results(each for each in results if each.status in UNANSWERED):
        reason = one_line(group[0].outcome.reason or "")
        yield Text.assemble(_label(group[0].status), _names(group), (f"  {reason}", "dim"))


def _is_notable(result: Result) -> bool:
    has_news = result.trend or wording.history_warnings(result)
    return result.status is not Status.PASSED or bool(has_news)


def _grid(grid: analysis.Grid) -> Iterator[Text]:
    rows = grid.rows
    if len(rows) > _MAX_PASSES_LISTED:
        rows = {name: row for name, row in rows.items() if any(r and r.is_red for r in row)}
    if not rows:
        return
    table = [[(grid.axes, "dim"), *((column, "bold") for column in grid.columns)]]
    for name, row in rows.items():
        marks = ((r.status.value, wording.STYLES[r.status]) if r else ("-", "dim") for r in row)
        table.append([(name, "bold"), *marks])
    widths = [max(cell_len(text) for text, _ in column) for column in zip(*table, strict=True)]
    yield from (Text(), Text(plain(grid.suite), "bold"))
    for entries in table:
        line = Text()
        for (text, style), width in zip(entries, widths, strict=True):
            line.append("  " + _padded(plain(text), width), style)
        line.rstrip()
        yield line


def _heading(group: Sequence[Result]) -> Text:
    first = group[0]
    outcome = first.outcome
    facts = [
        outcome.cause,
        first.runtime and f"runtime {first.runtime}",
        wording.devices(first.attempts[-1].devices) if first.attempts else None,
        None if outcome.exit_code is None else f"exit status {outcome.exit_code}",
        "in quarantine" if all(result.is_excused for result in group) else None,
    ]
    said = one_line(", ".join(filter(None, facts)))
    return Text.assemble(
        (f"{first.status.value} ", wording.STYLES[first.status]),
        (_names(group, 4 if first.attempts else _MAX_NAMED), "bold"),
        (f" ({said})" if said else "", "dim"),
    )


def _excerpt(record: Record, result: Result) -> Iterator[Text]:
    lines = excerpts.excerpt(record, result, _EXCERPT_LINES)
    if text_details.adds_to(result.outcome.reason or "", lines):
        yield from quoted(lines)


def _details(
    record: Record, group: Sequence[Result], owners: str, invocation: Invocation, here: Path
) -> Iterator[Text]:
    result = group[0]
    if why := one_line(analysis.reason_of(group), 700):
        yield field("why", why)
    others = analysis.other_points(group)
    yield from (field("also", one_line(each, 200)) for each in others[:_MAX_NAMED])
    if rest := others[_MAX_NAMED:]:
        yield field("also", counted(len(rest), "more cell"))
    if failed_tests.is_explained_by_tests(result):
        yield from text_details.parts(record, result, here)
    else:
        yield from text_details.where(record, result, here)
    log = record.file(result.log)
    # Cells that ran have each a history of their own.
    history = None if len(group) > 1 and result.attempts else wording.history(result)
    details = {
        "fix": one_line(analysis.fix_of(group), 2000),
        "owners": one_line(owners),
        "history": one_line(history or ""),
        "log": relative(log, here) if log else "",
    }
    for name, value in (details | invocation.commands(record, result.id)).items():
        if value:
            yield field(name, plain(value))


def _culprits(record: Record) -> Iterator[Text]:
    for each in culprits.blamed(record):
        yield Text()
        if each.culprit:
            yield Text.assemble(("culprit ", "bold red"), (one_line(each.culprit, 600), "bold"))
        else:
            yield Text("no culprit", "bold yellow")
        yield field("cells", some(each.cell_ids, _MAX_NAMED))
        yield field("why", one_line(each.reason, 700))


def _cause_line(cause: str, results: Sequence[Result]) -> Text:
    sides = {"the code" if result.status.is_failure else "the machine" for result in results}
    count = f" ({counted(len(results), 'cell')}, {' and '.join(sorted(sides))}): "
    return Text.assemble(("cause ", "dim"), (one_line(cause), "bold"), count, _names(results, 3))


def _label(status: Status) -> tuple[str, str]:
    return status.value.ljust(10), wording.STYLES[status]


def _padded(text: str, width: int) -> str:
    return text + " " * (width - cell_len(text))


def _names(group: Sequence[Result], most: int = _MAX_NAMED) -> str:
    return some([result.id for result in group], most)
