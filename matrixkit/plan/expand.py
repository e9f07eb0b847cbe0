"""From a config and the source to every cell."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence

from msgspec import Struct

from matrixkit.config.document import ConfigError, Items, Node
from matrixkit.config.file import Config
from matrixkit.config.layer import Entry, Layer, entries_in
from matrixkit.config.suite import AxisValue, Exclusion, Matrix, Suite
from matrixkit.config.templates import cell_values
from matrixkit.model.cell import Cell
from matrixkit.model.defect import Defect
from matrixkit.model.errors import suggest
from matrixkit.model.settings import Settings
from matrixkit.plan import needs, patterns
from matrixkit.plan.discover import Discovered, discover
from matrixkit.plan.resolve import Resolved, Validator
from matrixkit.source.listing import Listing

Combination = dict[str, AxisValue]


class _Draft(Struct):
    id: str
    suite: Suite
    found: Discovered | None
    combination: Combination
    # From the suite on, in order.
    layers: list[Layer]

    @property
    def node(self) -> Node:
        axis_values = list(self.combination.values())
        return axis_values[-1].node if axis_values else self.suite.node


class Planner:
    """Knows every id at once, and resolves a cell's settings when asked."""

    def __init__(self, config: Config, source: Listing) -> None:
        self._config = config
        self._validator = Validator(config.accelerators, source)
        self._drafts: dict[str, _Draft] = {}
        self._shared: dict[Hashable, tuple[Settings, ...]] = {}
        self._common_axes = _axes_in([config.defaults, *config.runtimes.values()])
        for suite, paths in _discovered(config.suites, source):
            for draft in _drafts(suite, paths):
                self._add(draft)
        self._index = needs.IdIndex(self._drafts)
        for override in config.overrides:
            pattern = override.pattern.text
            matched = self._index.matches(pattern)
            if not matched:
                raise override.pattern.error(
                    f"the override {pattern!r} matches no cell",
                    patterns.nearest(pattern, self._drafts),
                )
            for cell_id in matched:
                self._drafts[cell_id].layers.append(override.layer)

    def cells(self) -> dict[str, Cell]:
        """Resolve every cell, and see that their needs can be met."""
        cells = {}
        edges = 0
        for cell_id, draft in self._drafts.items():
            cells[cell_id] = self.cell(cell_id)
            edges += len(cells[cell_id].needs)
            if edges > needs.MAX_EDGES:
                raise draft.node.error(
                    f"{cell_id} takes the config over the limit of {needs.MAX_EDGES:,} needs",
                    "narrow the patterns, or put one cell between two large suites",
                )
        if cycle := needs.find_cycle(cells.values()):
            first = self._drafts[cycle[0]]
            written = _patterns_of(cells[first.id].variants)
            pattern = next(each for each in written if cycle[1] in self._index.matches(each))
            raise self._needs_error(first, (), pattern, *needs.describe_cycle(cycle))
        return cells

    def cell(self, cell_id: str, last_layers: Sequence[Layer] = ()) -> Cell:
        draft = self._drafts[cell_id]
        matrix = {axis: value.text for axis, value in draft.combination.items()}
        if last_layers:
            variants = self._variants(draft, [*draft.layers, *last_layers], matrix)
        else:
            variants = self._shared_variants(draft, matrix)
        defect = _defect(draft, variants[0])
        return Cell(
            id=cell_id,
            suite=draft.suite.name,
            path=draft.found.path if draft.found else None,
            matrix=matrix,
            settings=variants[0],
            fallbacks=variants[1:],
            defect=str(defect) if defect else None,
            needs=self._needed_ids(draft, variants, last_layers),
        )

    def _needed_ids(
        self, draft: _Draft, variants: Sequence[Settings], last_layers: Sequence[Layer]
    ) -> tuple[str, ...]:
        found: list[str] = []
        for pattern in _patterns_of(variants):
            matched = self._index.matches(pattern)
            if draft.id in matched and patterns.unwrap(pattern).rstrip("/") != draft.id:
                matched = [each for each in matched if each != draft.id] or matched
            if not matched:
                problem = f"{draft.id} needs {pattern!r}, which matches no cell"
                fix = patterns.nearest(pattern, self._drafts)
                raise self._needs_error(draft, last_layers, pattern, problem, fix)
            for need in matched:
                if ".." in need and ".." in need.split("/"):
                    problem = f"{draft.id} needs {need}, whose id cannot name a folder of inputs"
                    fix = "take the .. out of that id"
                    raise self._needs_error(draft, last_layers, pattern, problem, fix)
            found += matched
        return tuple(dict.fromkeys(found))

    def _needs_error(
        self, draft: _Draft, last_layers: Sequence[Layer], pattern: str, problem: str, fix: str
    ) -> ConfigError:
        """Point at the place where that pattern of the cell's `needs` is written."""
        config = self._config
        matrix = {axis: value.text for axis, value in draft.combination.items()}
        known = cell_values(matrix, draft.found.path if draft.found else None)
        layers = [*config.runtimes.values(), config.defaults, *draft.layers, *last_layers]
        for entry in reversed([layer["needs"] for layer in layers if "needs" in layer]):
            # A runtime that is not this cell's may name an axis that it lacks.
            if entry.clears or not known.keys() >= set(entry.axes):
                continue
            if pattern in (written := entry.value(known)):
                nodes = entry.node.items if isinstance(entry.node, Items) else (entry.node,)
                node: Node = nodes[written.index(pattern)]
                return node.error(problem, fix)
        return draft.node.error(problem, fix)

    def named_layers(self, cell: Cell) -> list[tuple[str, Layer]]:
        """List the config's layers that made the cell, in order."""
        config, draft, runtime = self._config, self._drafts[cell.id], cell.settings.runtime
        applied = set(map(id, draft.layers))
        return [
            ("defaults", config.defaults),
            *([(f"runtime {runtime}", config.runtimes[runtime])] if runtime else []),
            (f"suite {cell.suite}", draft.suite.layer),
            *((f"matrix {axis}={v.text}", v.layer) for axis, v in draft.combination.items()),
            *(
                (f"override {override.pattern.text}", override.layer)
                for override in config.overrides
                if id(override.layer) in applied
            ),
        ]

    def _shared_variants(self, draft: _Draft, matrix: dict[str, str]) -> tuple[Settings, ...]:
        """Resolve once for all cells that differ only in axis values which no setting names."""
        layers = [layer for layer in draft.layers if layer]
        named = [*self._common_axes, *_axes_in(layers)]
        key = (tuple(map(id, layers)), draft.found, tuple(map(matrix.get, named)))
        if key not in self._shared:
            self._shared[key] = self._variants(draft, layers, matrix)
        return self._shared[key]

    def _variants(
        self, draft: _Draft, layers: Sequence[Layer], matrix: dict[str, str]
    ) -> tuple[Settings, ...]:
        known = cell_values(matrix, draft.found.path if draft.found else None)
        all_layers = [self._config.defaults, *layers]
        entry = next((each["runtime"] for each in reversed(all_layers) if "runtime" in each), None)
        unset = [each for each in entry.variables if not each.value] if entry else []
        variants = []
        for runtime in [None] if unset else self._runtimes(entry, known):
            of_runtime = [self._config.runtimes[runtime]] if runtime else []
            resolved = Resolved([self._config.defaults, *of_runtime, *layers], known)
            if unset:
                resolved.note_lacking("runtime", unset[0])
            variants.append(
                self._validator.settings(draft.id, resolved, runtime, draft.found, draft.suite.node)
            )
        return tuple(variants)

    def _add(self, draft: _Draft) -> None:
        if twin := self._drafts.get(draft.id):
            origins = [d.found.path if d.found else d.node.where for d in (twin, draft)]
            raise draft.node.error(
                f"two cells have the id {draft.id} (from {origins[0]} and {origins[1]})",
                "rename or exclude one of them",
            )
        self._drafts[draft.id] = draft

    def _runtimes(self, entry: Entry | None, matrix: Mapping[str, str]) -> Sequence[str | None]:
        if entry is None or entry.clears:
            return [None]
        names: tuple[str, ...] = entry.value(matrix)
        for name in names:
            if name not in self._config.runtimes:
                raise entry.node.error(
                    f"there is no runtime {name!r}", suggest(name, self._config.runtimes)
                )
        return names


def _patterns_of(variants: Sequence[Settings]) -> list[str]:
    """List a cell's `needs`. One that is skipped or lacks a variable may name absent cells."""
    usable = (each for each in variants if each.needs and not each.refusal and each.skip is None)
    return [pattern for settings in usable for pattern in settings.needs]


def _defect(draft: _Draft, settings: Settings) -> Defect | None:
    found, discovery = draft.found, draft.suite.discovery
    if not found or not found.defect or not discovery:
        return None
    if discovery.files:
        # An empty data file is a fair input for a suite's own `run`.
        runs_it = settings.run == (found.run_from(settings.workdir),)
        return found.defect if runs_it else None
    return None if found.defect.is_replaced_by(settings.steps) else found.defect


def _axes_in(layers: Sequence[Layer]) -> list[str]:
    return [axis for entry in entries_in(layers) for axis in entry.axes]


def _discovered(
    suites: Sequence[Suite], source: Listing
) -> list[tuple[Suite, Sequence[Discovered | None]]]:
    """Discover each suite's paths, and refuse too many cells before any is made."""
    discovered = []
    count = 0
    for suite in suites:
        paths: Sequence[Discovered | None] = [None]
        if suite.discovery:
            paths = discover(suite.discovery, source)
        count = suite.add_cells(count, len(paths))
        discovered.append((suite, paths))
    return discovered


def _drafts(suite: Suite, paths: Sequence[Discovered | None]) -> Iterator[_Draft]:
    union = [combination for matrix in suite.matrices for combination in _product(matrix)]
    for found in paths:
        # A suite without a matrix has the one empty combination.
        for combination in union or [{}]:
            parts = [suite.name, *([found.name] if found else [])]
            parts += [value.text for value in combination.values()]
            cell_id = "/".join(parts)
            if not cell_id.isprintable():
                raise suite.node.error(
                    f"the discovered path in {cell_id!a} cannot be printed", "rename or exclude it"
                )
            layers = [suite.layer, *(value.layer for value in combination.values())]
            yield _Draft(cell_id, suite, found, combination, layers)


def _product(matrix: Matrix) -> list[Combination]:
    product = (
        dict(zip(matrix.axes, chosen, strict=True))
        for chosen in itertools.product(*matrix.axes.values())
    )
    kept = [each for each in product if not any(_drops(rule, each) for rule in matrix.exclude)]
    if not kept:
        raise matrix.node.error("exclude drops every cell of this matrix", "narrow it, or use skip")
    return kept


def _drops(exclusion: Exclusion, combination: Combination) -> bool:
    return all(combination[axis].text in values for axis, values in exclusion.items())
