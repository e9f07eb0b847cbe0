"""What `run --blame` found, with the cells that share a finding put together."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable

from msgspec import Struct

from matrixkit.model.change import Change
from matrixkit.model.result import Result
from matrixkit.model.text import one_line
from matrixkit.record.record import Record


class Blamed(Struct, frozen=True):
    # None if the search named none, or there was no search.
    culprit: str | None
    cell_ids: list[str]
    reason: str


def blamed(record: Record) -> list[Blamed]:
    """List the culprits, and then the reasons for which other cells have none."""
    groups: dict[Hashable, list[Result]] = defaultdict(list)
    for result in record.all_results:
        if result.culprit_reason:
            groups[result.culprit or result.culprit_reason].append(result)
    found = []
    for results in groups.values():
        culprit = results[0].culprit
        # The others have that of the cell which was searched, after its name.
        reason = min((each.culprit_reason or "" for each in results), key=len)
        found.append(
            Blamed(describe(culprit) if culprit else None, [each.id for each in results], reason)
        )
    return sorted(found, key=lambda each: each.culprit is None)


def describe(culprit: Change) -> str:
    after = short_value(culprit.after)
    if culprit.kind == "commit":
        return f"commit {after}" + ("" if culprit.name == "source" else f" of {culprit.name}")
    return f"{culprit.kind} {culprit.label}: {short_value(culprit.before)} → {after}"


def short_value(value: str | None) -> str:
    """Show one side of a change, with its hashes cut short."""
    if value is None:
        return "(none)"
    return one_line(re.sub(r"\b([0-9a-f]{12})[0-9a-f]{28,52}\b", r"\1", value), 250) or '""'
