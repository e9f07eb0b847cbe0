"""A suite as written: discovery, matrices and settings."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Annotated

from msgspec import Struct

from matrixkit.config import values
from matrixkit.config.document import Node, Scalar, Table, is_empty
from matrixkit.config.kinds import SETTING_KINDS, keys_of
from matrixkit.config.layer import Layer, read_layer
from matrixkit.model.cell import axis_variable
from matrixkit.model.errors import suggest

MAX_CELLS = 100_000
# The values of each axis that it names. A combination that has one of each is dropped.
Exclusion = dict[str, tuple[str, ...]]

_axis_name = values.matching(
    r"[A-Za-z_][\w-]*", "an axis name", "use letters, digits, '_' and '-', as it names a variable"
)


class Discovery(Struct, frozen=True):
    node: Node
    root: Annotated[str, "path"] = "."
    dirs: Annotated[tuple[str, ...], "path"] = ()
    script: Annotated[str | None, "path"] = None
    files: Annotated[tuple[str, ...], "path"] = ()
    exclude: Annotated[tuple[str, ...], "ignore_patterns"] = ()


class AxisValue(Struct, frozen=True):
    node: Node
    text: str
    layer: Layer


class Matrix(Struct, frozen=True):
    node: Node
    axes: dict[str, tuple[AxisValue, ...]]
    exclude: tuple[Exclusion, ...]


class Suite(Struct, frozen=True):
    node: Node
    name: str
    layer: Layer
    discovery: Discovery | None
    matrices: tuple[Matrix, ...]

    def add_cells(self, earlier: int, paths: int = 1) -> int:
        """Add the suite's cells to a count, and refuse too many before any is made."""
        each = sum(math.prod(map(len, matrix.axes.values())) for matrix in self.matrices) or 1
        count = earlier + paths * each
        if count > MAX_CELLS:
            raise self.node.error(
                f"{self.name} takes the config over the limit of {MAX_CELLS:,} cells, "
                "counted before exclusions",
                "write a union of the smaller matrices that you need",
            )
        return count


def read_suites(entries: Iterable[tuple[Scalar, Node]]) -> tuple[Suite, ...]:
    suites = []
    count = 0
    for key, node in entries:
        suites.append(_suite(key, node))
        count = suites[-1].add_cells(count)
    return tuple(suites)


def _suite(key: Scalar, node: Node) -> Suite:
    name = values.label(key)
    if "" in name.split("/"):
        raise key.error(f"the suite name {name!r} has an empty part", "remove the stray /")
    layer = read_layer(node, beside=("discover", "matrix"))
    found = values.table(node, "{run: pytest}").entries
    discovery = _discovery(found["discover"]) if "discover" in found else None
    matrices = values.items(found["matrix"]) if "matrix" in found else ()
    return Suite(key, name, layer, discovery, tuple(_matrix(matrix) for matrix in matrices))


def _discovery(node: Node) -> Discovery:
    example = '{root: examples, dirs: "*/*", script: test_ci.sh}'
    keys = keys_of(Discovery)
    found = values.fields(node, keys, example)
    found = {name: value for name, value in found.items() if not is_empty(value)}
    if ("dirs" in found) == ("files" in found):
        raise node.error("discover takes either dirs or files", f"write it like {example}")
    if "files" in found and "script" in found:
        raise found["script"].error("script goes with dirs, not files", "use run instead")
    return Discovery(node, **{name: keys[name].read(value) for name, value in found.items()})


def _matrix(node: Node) -> Matrix:
    found = values.table(node, "{engine: [vanilla, vllm]}")
    if "include" in found.keys:
        raise found.keys["include"].error(
            "a matrix has no include",
            "for more cells, write a union: matrix: [{engine: [a, b]}, {engine: [c]}]; "
            'for more settings on some cells, write overrides: {"suite/a": {timeout: 2h}}',
        )
    axes: dict[str, tuple[AxisValue, ...]] = {}
    for name, key in found.keys.items():
        if name == "exclude":
            continue
        twins = [other for other in axes if axis_variable(other) == axis_variable(name)]
        if twins:
            raise key.error(
                f"the axes {twins[0]!r} and {name!r} would both set {axis_variable(name)}",
                "rename one",
            )
        axes[_axis_name(key)] = _axis(key, found.entries[name])
    if not axes:
        raise node.error("this matrix has no axis", "add one, such as engine: [vanilla, vllm]")
    exclusions = values.items(found.entries["exclude"]) if "exclude" in found.keys else ()
    return Matrix(node, axes, tuple(_exclusion(entry, axes) for entry in exclusions))


def _axis(key: Scalar, node: Node) -> tuple[AxisValue, ...]:
    if is_empty(node):
        raise key.error(f"the axis {key.text!r} has no values", "list at least one")
    if isinstance(node, Table):
        return tuple(
            AxisValue(value, values.label(value), read_layer(layer))
            for value, layer in node.items()
        )
    for item in values.items(node):
        if isinstance(item, Table):
            example = next((name for name in item.keys if name not in SETTING_KINDS), "value")
            raise item.error(
                "a list of axis values holds only names",
                f"for settings, write the axis as a mapping: {key.text}: {{{example}: {{...}}}}",
            )
    return tuple(AxisValue(item, values.label(item), {}) for item in values.items(node))


def _exclusion(node: Node, axes: dict[str, tuple[AxisValue, ...]]) -> Exclusion:
    found = values.table(node, "{engine: vllm, topology: colocated}")
    if not found.entries:
        raise node.error("an empty exclude would drop every cell", "name an axis and a value")
    excluded = {}
    for name, key in found.keys.items():
        if name not in axes:
            raise key.error(f"exclude names {name!r}, which is no axis", suggest(name, axes))
        known = [value.text for value in axes[name]]
        excluded[name] = values.list_of(values.text)(found.entries[name])
        for value in excluded[name] or ("",):
            if value not in known:
                raise key.error(
                    f"this exclude matches no cell: {name} has no value {value!r}",
                    suggest(value, known),
                )
    return excluded
