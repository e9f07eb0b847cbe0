"""`why`, `repro` and `blame` for a terminal."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from rich.text import Text

from matrixkit.explain.blame import Finding
from matrixkit.explain.recorded_cell import RecordedCell
from matrixkit.explain.search import Answer, Trial
from matrixkit.model.change import Change
from matrixkit.model.text import counted, one_line, plain
from matrixkit.report import excerpts, failed_tests, text_details, wording
from matrixkit.report.culprits import short_value
from matrixkit.report.invocation import Invocation

_EXCERPT_LINES = 10


def why(
    bad: RecordedCell, good: RecordedCell | None, changes: Sequence[Change], commits: Sequence[str]
) -> Iterator[Text]:
    result, outcome = bad.result, bad.result.outcome
    cause = f" ({outcome.cause})" if outcome.cause else ""
    status = (result.status.value, wording.STYLES[result.status])
    yield Text.assemble((plain(result.id), "bold"), " ", status, plain(f"{cause} in {_run(bad)}"))
    if result.status.is_red and not failed_tests.is_explained_by_tests(result):
        yield from text_details.quoted(excerpts.excerpt(bad.record, result, _EXCERPT_LINES))
    facts = {"why": outcome.reason, "fix": outcome.fix, "history": wording.history(result)}
    for name, value in facts.items():
        if value:
            yield text_details.field(name, one_line(value, 700))
    yield from text_details.where(bad.record, result, Path.cwd())
    errors = failed_tests.shared_errors([(bad.cell, result)])
    page = Invocation().page(text_details.relative(bad.record.folder, Path.cwd()))
    yield from text_details.errors(bad.record, errors, page)
    yield Text()
    if good and good.packages and bad.packages is None and outcome.cause != "needs":
        yield Text("it ended before its packages were listed; blame can look for a new release")
    if good is None:
        yield Text("no pass is on record to compare it with; name one with --against RUN")
        return
    whose = "its pass" if good.cell.id == bad.cell.id else f"the pass of {plain(good.cell.id)}"
    if not changes:
        hint = "; it may be flaky" if result.status.is_failure and result.attempts else ""
        yield Text(f"nothing recorded differs from {whose} in {_run(good)}{hint}")
        return
    yield Text(f"{counted(len(changes), 'difference')} from {whose} in {_run(good)}:", "bold")
    for change in changes:
        yield Text.assemble("  ", change_line(change))
        if change.kind == "commit":
            yield from (Text(f"            {one_line(line, 120)}", "dim") for line in commits)


def change_line(change: Change) -> Text:
    before, after = (short_value(value) for value in (change.before, change.after))
    return Text.assemble(
        (change.kind.ljust(8), "cyan"), one_line(f"{change.label}: {before} → {after}", 600)
    )


def trial_line(number: int, title: str, trial: Trial, answer: Answer) -> Text:
    evidence = "" if answer is Answer.PASSES else f"  {one_line(trial.evidence, 120)}"
    style = {Answer.PASSES: "green", Answer.FAILS: "red"}.get(answer, "yellow")
    return Text.assemble(
        f"run {number}: {one_line(title)}: ", (answer.value, style), (evidence, "dim")
    )


def finding(found: Finding, runs: int) -> Iterator[Text]:
    if found.culprit:
        yield Text.assemble(("culprit: ", "bold red"), change_line(found.culprit))
    else:
        yield Text("no culprit", "bold yellow")
    yield Text(one_line(found.reason, 1500))
    yield Text(f"after {counted(runs, 'run')}", "dim")


def _run(recorded: RecordedCell) -> str:
    day = time.strftime("%a %Y-%m-%d", time.gmtime(recorded.record.plan.started))
    return plain(f"run {recorded.run_id} ({day})")
