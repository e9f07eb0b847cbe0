"""The cells that one invocation is about, and why each of the others is left out."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from matrixkit.config.include import Included
from matrixkit.config.layer import variables_in
from matrixkit.model.cell import NO_RUNNER, Cell
from matrixkit.model.errors import UsageError, suggest
from matrixkit.plan import needs, patterns, shards
from matrixkit.plan.arguments import with_arguments
from matrixkit.plan.changes import Changes
from matrixkit.plan.expressions import parse_expression
from matrixkit.plan.host_variables import over_defaults
from matrixkit.plan.project import Project

_MANUAL = "it is manual, so only its exact id or one of its tags selects it"


@dataclass(frozen=True)
class Criteria:
    patterns: Sequence[str] = ()
    # The cells that Nox has queued, in its order, and those of them that it was told by id or tag.
    among: Sequence[str] | None = None
    named: Collection[str] = ()
    tags: Sequence[str] = ()
    runner: str | None = None
    changed: Sequence[str] | None = None
    # What `--changed` was given.
    changed_ref: str | None = None
    failed: Collection[str] | None = None
    shard: tuple[int, int] | None = None
    timings: Mapping[str, float] | None = None
    # The cells that were red in the run that the timings are from.
    red_before: Collection[str] = ()
    runtime: str | None = None
    assignments: tuple[str, ...] = ()
    # What followed `--`.
    arguments: tuple[str, ...] = ()


@dataclass(frozen=True)
class Selection:
    criteria: Criteria
    # What this invocation runs.
    cells: tuple[Cell, ...]
    # What all runners and shards together run.
    whole: tuple[Cell, ...]
    reasons: dict[str, str]
    # Why it is right that no cell is left.
    empty_because: str | None = None
    # What a reader of the summary would otherwise assume had been run.
    notes: tuple[str, ...] = ()
    # Whether a setting names a host variable, so that each shard's machine may give another value.
    depends_on_host: bool = False
    # The host variables that replaced a default, with their values.
    variables: tuple[tuple[str, str], ...] = ()
    included: tuple[Included, ...] = ()
    # The cells that are there only because others need them.
    only_needed: frozenset[str] = frozenset()

    @property
    def asked_for(self) -> list[Cell]:
        return [cell for cell in self.cells if cell.id not in self.only_needed]


class _Filter:
    """The cells that are left, and why each of the others is not."""

    def __init__(self, cells: Sequence[Cell]) -> None:
        self.cells = list(cells)
        self.reasons: dict[str, str] = {}
        self.empty_because: str | None = None

    def keep(
        self, wanted: Callable[[Cell], object], otherwise: str | Callable[[Cell], str]
    ) -> None:
        kept = []
        for cell in self.cells:
            if wanted(cell):
                kept.append(cell)
            else:
                self.reasons[cell.id] = otherwise if isinstance(otherwise, str) else otherwise(cell)
        self.cells = kept

    def may_be_empty(self, because: str) -> None:
        if not self.cells:
            self.empty_because = self.empty_because or because


def select(project: Project, criteria: Criteria) -> Selection:
    known = dict.fromkeys(project.cells if criteria.among is None else criteria.among)
    matched = patterns.select(criteria.patterns, known) if criteria.patterns else known
    ids = [each for each in known if each in matched]
    remaining = _Filter(project.altered(ids, criteria.assignments, criteria.runtime))
    remaining.reasons = {
        each: "no pattern matches it" for each in project.cells if each not in matched
    }
    tags = _by_tag(remaining, project, criteria)
    _without_manual(remaining, criteria, tags)
    find_needed = _finder(project, criteria)
    if criteria.runner is not None:
        labels = {cell.runner for cell in _with_needs(remaining.cells, find_needed)}
        if criteria.runner not in labels:
            problem = f"no selected cell has the runner {criteria.runner!r}"
            raise UsageError(problem, suggest(criteria.runner, labels))
    if criteria.changed is not None:
        changes = Changes(project, criteria.changed, criteria.changed_ref)
        affected = _affected(_with_needs(remaining.cells, find_needed), changes)
        remaining.keep(lambda cell: cell.id in affected, "no change affects it")
        remaining.reasons |= {cell.id: affected[cell.id] for cell in remaining.cells}
        remaining.may_be_empty("no change affects a selected cell")
    failed = criteria.failed
    if failed is not None:
        remaining.keep(lambda cell: cell.id in failed, "it is not among the failures")
        remaining.may_be_empty(_nothing_failed(failed))
    remaining.cells = [with_arguments(cell, criteria.arguments) for cell in remaining.cells]
    only_needed = _add_needs(remaining, find_needed, project, criteria)
    manual = [each for each in failed or () if remaining.reasons.get(each) == _MANUAL]
    notes = [f"{each} did not pass and is not run again: {_MANUAL}" for each in sorted(manual)]
    notes += [f"warning: {each}" for each in _unknown_tags(tags, project)]
    whole = tuple(remaining.cells)
    _by_runner_and_shard(remaining, criteria)
    default = "it matches the selection" if failed is None else "it did not pass"
    reasons = {each: remaining.reasons.get(each, default) for each in project.cells}
    layers = [*project.config.layers, *project.last_layers(criteria.assignments, None)]
    named = variables_in(layers)
    return Selection(
        criteria,
        tuple(remaining.cells),
        whole,
        reasons,
        remaining.empty_because,
        tuple(notes),
        depends_on_host=bool(named),
        variables=over_defaults(named),
        only_needed=only_needed,
        included=project.config.included,
    )


def _finder(project: Project, criteria: Criteria) -> Callable[[str], Cell]:
    """Make the function that gives a cell as it runs when another needs it."""
    layers = project.last_layers(
        needs.assignments_for_needs(criteria.assignments), criteria.runtime
    )
    if not layers:
        return project.cells.__getitem__
    return cache(lambda cell_id: project.planner.cell(cell_id, layers))


def _with_needs(cells: Sequence[Cell], find_needed: Callable[[str], Cell]) -> list[Cell]:
    if not any(cell.needs for cell in cells):
        return list(cells)
    given = {cell.id: cell for cell in cells}
    return needs.with_needs(cells, lambda cell_id: given.get(cell_id) or find_needed(cell_id))


def _affected(cells: Sequence[Cell], changes: Changes) -> dict[str, str]:
    """Say why each affected cell is. Each comes after those that it needs."""
    reasons: dict[str, str] = {}
    for cell in cells:
        through_needs = (
            f"it needs {each}, which is affected" for each in cell.needs if each in reasons
        )
        if reason := changes.reason(cell) or next(through_needs, None):
            reasons[cell.id] = reason
    return reasons


def _add_needs(
    remaining: _Filter, find_needed: Callable[[str], Cell], project: Project, criteria: Criteria
) -> frozenset[str]:
    """Add what the cells need, and return the ids of those that were not there."""
    if not any(cell.needs for cell in remaining.cells):
        return frozenset()
    cells = _with_needs(remaining.cells, find_needed)
    if (criteria.assignments or criteria.runtime) and (cycle := needs.find_cycle(cells)):
        raise UsageError(*needs.describe_cycle(cycle))
    added = frozenset({cell.id for cell in cells} - {cell.id for cell in remaining.cells})
    for cell in reversed(cells):
        remaining.reasons |= {each: f"{cell.id} needs it" for each in cell.needs if each in added}
    if criteria.among is None:
        by_id = {cell.id: cell for cell in cells}
        cells = [by_id[each] for each in project.cells if each in by_id]
    remaining.cells = needs.with_shared_runners(cells)
    return added


def _by_tag(remaining: _Filter, project: Project, criteria: Criteria) -> set[str]:
    """Returns the tags that were asked for."""
    expressions = [parse_expression(text, "--tag") for text in criteria.tags]
    words = {word for expression in expressions for word in expression.words.values()}
    remaining.keep(
        lambda cell: all(each.holds(cell.settings.tags.__contains__) for each in expressions),
        lambda cell: f"--tag does not match its tags ({', '.join(cell.settings.tags) or 'none'})",
    )
    if not remaining.cells:
        raise UsageError(
            f"no selected cell matches --tag {' and '.join(map(repr, criteria.tags))}",
            next(_unknown_tags(words, project), None),
        )
    return {word for expression in expressions for word in expression.wanted_words()}


def _unknown_tags(words: set[str], project: Project) -> Iterator[str]:
    cells = project.cells.values() if words else ()
    tags = {tag for cell in cells for tag in cell.settings.tags}
    for word in sorted(words - tags):
        yield f"no cell has the tag {word!r}; {suggest(word, tags)}"


def _without_manual(remaining: _Filter, criteria: Criteria, tags: set[str]) -> None:
    exact = {*criteria.named, *(patterns.unwrap(each).rstrip("/") for each in criteria.patterns)}
    exact.update(criteria.patterns)
    first = remaining.cells[0].id
    # It must have a tag that was asked for: `not slow` is no reason to run a billed cell.
    remaining.keep(
        lambda cell: not cell.settings.manual or cell.id in exact or tags & {*cell.settings.tags},
        _MANUAL,
    )
    if not remaining.cells:
        raise UsageError(
            "every selected cell is manual",
            f"name one by its exact id, such as {first}, or by --tag",
        )


def _by_runner_and_shard(remaining: _Filter, criteria: Criteria) -> None:
    if criteria.runner is not None:
        needs.require_shared_runners(remaining.cells)
        moved = [c for c in remaining.cells if (c.settings.runner or NO_RUNNER) == criteria.runner]
        remaining.keep(
            lambda cell: cell.runner == criteria.runner, lambda c: f"its runner is {c.runner}"
        )
        if moved:
            other = f"the runner {moved[0].runner}, with the cells that needs connects it to"
            remaining.may_be_empty(f"{moved[0].id} runs on {other}")
        remaining.may_be_empty(f"no affected cell has the runner {criteria.runner}")
    if criteria.shard is not None:
        number, count = criteria.shard
        shard = shards.split(remaining.cells, count, criteria.timings)
        remaining.keep(
            lambda c: shard[c.id] == number, lambda c: f"it is in shard {shard[c.id]}/{count}"
        )
        remaining.may_be_empty(f"shard {number}/{count} has no cell")


def _nothing_failed(failed: Collection[str]) -> str:
    if not failed:
        return "no cell is red, or was left without a result"
    return f"what did not pass, such as {min(failed)}, is not in this selection"
