"""What `accept` changes in a golden file, in a few lines however long its curves are."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence

from rich.text import Text

from matrixkit.explain.acceptance import Change, Update, run_of
from matrixkit.explain.recorded_cell import RecordedCell
from matrixkit.model.text import counted, one_line, some
from matrixkit.model.tolerance import exact
from matrixkit.report.terminal import table

_MOST_ROWS = 12
_ENDS = 3


def lines(update: Update) -> Iterator[Text]:
    sources = list(dict.fromkeys(_source(each.offer.recorded) for each in update.changes))
    yield Text.assemble((one_line(update.path), "bold"), (f"  from {some(sources, 3)}", "dim"))
    for change in update.changes:
        name = one_line(change.offer.name)
        if change.before:
            yield from _difference(name, change)
        else:
            values = change.offer.values
            yield Text(f"  {name}: new, {counted(len(values), 'point')}: {_ends(values)}")


def _source(recorded: RecordedCell) -> str:
    plan = recorded.record.plan
    options = [word for each in plan.assignments for word in ("--set", each)]
    if plan.arguments:
        options += ["--", *plan.arguments]
    altered = f" ({shlex.join(options)})" if options else ""
    return one_line(f"{recorded.cell.id} in run {run_of(recorded)}{altered}", 500)


def _difference(name: str, change: Change) -> Iterator[Text]:
    old, new, tolerance = change.before, change.offer.values, change.offer.tolerance
    shared = min(len(old), len(new))
    changed = [at for at in range(shared) if old[at] != new[at]]
    beyond = [at for at in changed if not tolerance.allows(new[at], old[at])]
    summary = f"  {name}: {len(changed)} of {counted(shared, 'point')} changed"
    yield Text(f"{summary}, {len(beyond)} by more than {tolerance}" if changed else summary)

    def size(at: int) -> float:
        return tolerance.distance(new[at], old[at])

    remarks = {}
    if len(changed) > 1:
        remarks[max(changed, key=lambda at: abs(size(at)))] = "largest"
    if len(beyond) > 1:
        remarks[beyond[0]] = ", ".join(filter(None, ("first off", remarks.get(beyond[0]))))
    shown = changed
    if len(changed) > _MOST_ROWS:
        shown = sorted({*changed[:_ENDS], *remarks, *changed[-_ENDS:]})
    unit = "%" if tolerance.is_relative else ""
    rows = [
        (
            Text(str(at + 1)),
            Text(exact(old[at]), "red"),
            Text(exact(new[at]), "green"),
            Text(f"{size(at):+.3g}{unit}"),
            Text(remarks.get(at, ""), "dim"),
        )
        for at in shown
    ]
    for row in table(("point", "before", "after", "change", ""), rows):
        yield Text("    ") + row
    if len(shown) < len(changed):
        yield Text(f"    and {len(changed) - len(shown)} more", "dim")
    for verb, rest in (("added", new[shared:]), ("removed", old[shared:])):
        if rest:
            yield Text(f"    {counted(len(rest), 'point')} {verb} at the end: {_ends(rest)}")


def _ends(values: Sequence[float]) -> str:
    if len(values) <= 2 * _ENDS + 1:
        return ", ".join(map(exact, values))
    return f"{_ends(values[:_ENDS])} … {_ends(values[-_ENDS:])}"
