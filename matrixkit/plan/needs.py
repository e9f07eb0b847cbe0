"""Which cells need which: from patterns to ids, and the groups that this makes."""

from __future__ import annotations

import bisect
import graphlib
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from itertools import accumulate

from msgspec.structs import replace

from matrixkit.model.cell import NO_RUNNER, Cell
from matrixkit.model.errors import UsageError
from matrixkit.plan import patterns

MAX_EDGES = 200_000
# `--set` of these is meant for the cells that were asked for, and not for what those need.
_OWN_SETTINGS = (
    *("run", "steps", "args", "shell", "workdir", "services", "teardown"),
    *("expect", "forbid", "metrics", "golden", "junit", "needs"),
)
_LONGEST_CYCLE_SHOWN = 8


class IdIndex:
    """Matches thousands of patterns against thousands of ids, without trying every pair."""

    def __init__(self, ids: Collection[str]) -> None:
        self._ids = ids
        self.matches = cache(self._matches)
        self._count = cache(lambda text: self._joined.count(text))

    @cached_property
    def _listed(self) -> list[str]:
        return list(self._ids)

    @cached_property
    def _joined(self) -> str:
        return "\n".join(self._listed)

    @cached_property
    def _ends(self) -> list[int]:
        return list(accumulate(len(each) + 1 for each in self._listed))

    def _matches(self, pattern: str) -> list[str]:
        if pattern in self._ids:
            return [pattern]
        # Whatever a bracket starts, the text before it is in every match.
        head = patterns.unwrap(pattern).rstrip("/").partition("[")[0]
        rarest = min(filter(None, re.split(r"[*?]", head)), key=self._count, default=None)
        candidates = dict.fromkeys(self._containing(rarest)) if rarest else self._ids
        return patterns.matches(pattern, candidates)

    def _containing(self, text: str) -> Iterator[str]:
        at = self._joined.find(text)
        while at >= 0:
            number = bisect.bisect_right(self._ends, at)
            yield self._listed[number]
            at = self._joined.find(text, self._ends[number])


def find_cycle(cells: Iterable[Cell]) -> list[str]:
    """Return ids of which each needs the next, and the last is the first. Empty if none do."""
    graph = {cell.id: cell.needs for cell in cells if cell.needs}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return list(reversed(error.args[1]))
    return []


def describe_cycle(cycle: Sequence[str]) -> tuple[str, str]:
    """Give the problem and the fix."""
    if len(cycle) == 2:
        return f"{cycle[0]} needs itself, which is a cycle", "give it an empty needs, or narrow it"
    shown = list(cycle)
    if len(cycle) > _LONGEST_CYCLE_SHOWN:
        shown[4:-2] = [f"({len(cycle) - 6} more)"]
    return f"needs has a cycle: {' needs '.join(shown)}", "remove one of these needs"


def with_needs(cells: Iterable[Cell], find: Callable[[str], Cell | None]) -> list[Cell]:
    """List the cells, each after all that it needs. A cell that never starts needs nothing."""
    seen = set()
    ordered = []
    for first in cells:
        # Each with whether its needs are listed. A chain may be too long for recursion.
        stack = [(first, False)]
        while stack:
            cell, is_ready = stack.pop()
            if is_ready:
                ordered.append(cell)
            elif cell.id not in seen:
                seen.add(cell.id)
                stack.append((cell, True))
                unseen = [each for each in reversed(_needed_by(cell)) if each not in seen]
                stack += [(need, False) for need in map(find, unseen) if need]
    return ordered


def ids_with_needs(ids: Iterable[str], among: Mapping[str, Cell]) -> list[str]:
    """As `with_needs`, by id. An id or a need that is not among those cells is left out."""
    given = [among[each] for each in ids if each in among]
    return [cell.id for cell in with_needs(given, among.get)]


def _needed_by(cell: Cell) -> tuple[str, ...]:
    return () if cell.needs and cell.never_starts else cell.needs


def assignments_for_needs(assignments: Sequence[str]) -> list[str]:
    """Keep the `--set` options that also apply to a cell which is only run for another."""
    return [each for each in assignments if re.split("[.=]", each)[0] not in _OWN_SETTINGS]


def never_starting(cells: Sequence[Cell]) -> set[str]:
    """Find the cells that are known not to start, by themselves or for what they need."""
    found: set[str] = set()
    for cell in with_needs(cells, {cell.id: cell for cell in cells}.get):
        if cell.never_starts or not found.isdisjoint(cell.needs):
            found.add(cell.id)
    return found


def groups(cells: Sequence[Cell]) -> list[list[Cell]]:
    """Divide the cells so that each is with all that it needs. Groups keep the cells' order."""
    neighbours: dict[str, list[str]] = defaultdict(list)
    for cell in cells:
        for need in _needed_by(cell):
            neighbours[cell.id].append(need)
            neighbours[need].append(cell.id)
    group_of: dict[str, list[Cell]] = {}
    found = []
    for cell in cells:
        if cell.id not in group_of:
            found.append(group_of.setdefault(cell.id, []))
            pending = [cell.id]
            while pending:
                for other in neighbours.pop(pending.pop(), ()):
                    group_of[other] = found[-1]
                    pending.append(other)
        group_of[cell.id].append(cell)
    return found


def with_shared_runners(cells: Sequence[Cell]) -> list[Cell]:
    """Give connected cells one runner, where it is clear which."""
    if not any(cell.needs for cell in cells):
        return list(cells)
    shared: dict[str, str] = {}
    for group in groups(cells):
        if len(runners := _deciding_runners(group)) == 1:
            (runner,) = runners
            shared |= {cell.id: runner for cell in group if cell.runner != runner}
    return [replace(c, shared_runner=shared[c.id]) if c.id in shared else c for c in cells]


def require_shared_runners(cells: Sequence[Cell]) -> None:
    for group in groups(cells):
        if len(runners := _deciding_runners(group)) > 1:
            first, second, *_ = runners.values()
            raise UsageError(
                f"needs connects {first.id} and {second.id}, so one job must run both, "
                f"but their runners are {first.runner} and {second.runner}",
                "give them one runner, and reach the other hardware with a back end such as ssh",
            )


def _deciding_runners(group: Sequence[Cell]) -> Mapping[str, Cell]:
    """Return the runners that the group could go to, each with a cell that asks for it."""
    starting = [cell for cell in group if not cell.never_starts] or group
    with_devices = [cell for cell in starting if cell.settings.has_accelerator]
    needed = {need for cell in group for need in cell.needs}
    last = [cell for cell in starting if cell.id not in needed]
    for cells in (with_devices,) if with_devices else (last, starting):
        if named := {cell.runner: cell for cell in cells if cell.runner != NO_RUNNER}:
            return named
    return {NO_RUNNER: group[0]}
