"""Which failures of a run are new, and which of those can share one search."""

from __future__ import annotations

from collections.abc import Sequence

from matrixkit.explain.failure_matching import is_same_failure
from matrixkit.explain.recorded_cell import RecordedCell
from matrixkit.explain.state import State, changes_between
from matrixkit.model.change import Change
from matrixkit.model.result import Result


def is_new_failure(result: Result) -> bool:
    """Whether it failed, and passed when its code was last tried, whatever errors came between."""
    tried = [each for each in result.past if each.status.judges_code]
    has_passed = bool(tried) and tried[-1].status.is_pass
    return has_passed and result.status.is_failure and result.is_red


def alike_groups(failures: Sequence[RecordedCell]) -> list[list[RecordedCell]]:
    """Group the cells that fail alike. The largest group is first, and in each the quickest."""
    groups: list[list[RecordedCell]] = []
    for failure in sorted(failures, key=_seconds):
        for group in groups:
            if is_same_failure(group[0].result.outcome, failure.result.outcome):
                group.append(failure)
                break
        else:
            groups.append([failure])
    return sorted(groups, key=len, reverse=True)


def _seconds(cell: RecordedCell) -> float:
    """How long a trial of it takes. A failure may have ended early."""
    own = max(each.seconds for each in cell.result.history)
    return own + sum(need.result.seconds for need in cell.needs.values())


def has_change(good: RecordedCell, bad: RecordedCell, culprit: Change) -> bool:
    """Whether another cell's culprit is among this cell's own changes, and so may be its too."""
    if culprit.kind == "package" and bad.packages is None:
        # Its set-up failed before they were listed.
        return True
    same = [
        c for c in changes_between(good, bad) if (c.kind, c.name) == (culprit.kind, culprit.name)
    ]
    # A range of commits has been narrowed to one.
    return any(culprit.kind == "commit" or change.after == culprit.after for change in same)


def may_hold_culprit(its_pass: RecordedCell, searched_pass: RecordedCell, culprit: Change) -> bool:
    """Whether a cell may have passed with the commit that broke another, which would clear it."""
    code = State.of(its_pass).code
    if culprit.kind != "commit" or code == State.of(searched_pass).code:
        return False
    is_later = (its_pass.result.run_id or "") > (searched_pass.result.run_id or "")
    return is_later and code.label != culprit.before
