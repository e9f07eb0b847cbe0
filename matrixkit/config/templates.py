"""`${{ matrix.NAME }}` in data settings."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from matrixkit.config.document import Items, Node, Scalar, Table
from matrixkit.model.cell import axis_variable
from matrixkit.model.errors import suggest

_EXPRESSION = re.compile(r"\$\{\{(.*?)(\}\}|$)", re.DOTALL)
_AXIS = re.compile(r"\s*matrix\.([\w-]+)\s*")


class Verbatim(Scalar, frozen=True):
    """A script's text inside a data setting. Nothing is replaced in it."""


def axes_named(node: Node) -> tuple[str, ...]:
    """List the axes that a value refers to. Any other expression is an error."""
    found = []
    for scalar in _scalars(node, set()):
        for expression in _EXPRESSION.finditer(scalar.text):
            axis = _AXIS.fullmatch(expression[1])
            if not axis or not expression[2]:
                raise scalar.error(
                    f"cannot replace {expression[0]}",
                    "only ${{ matrix.NAME }} is replaced; for host variables, use pass_env",
                )
            found.append(axis[1])
    return tuple(dict.fromkeys(found))


def refuse_in_script(node: Scalar) -> None:
    for expression in _EXPRESSION.finditer(node.text):
        # Anything else in double braces may be the script's own, as in a Python f-string.
        if axis := re.search(r"\bmatrix\.([\w-]+)", expression[1]):
            fix = f'write "${axis_variable(axis[1])}"'
        elif re.match(r"\s*(?:env|secrets|github|inputs|vars|runner|steps)\.", expression[1]):
            fix = "name it under pass_env or secrets, and use $NAME"
        else:
            continue
        raise node.error(f"{expression[0]} is never pasted into a script", fix)


def substitute(node: Node, matrix: Mapping[str, str]) -> Node:
    if not axes_named(node):
        return node
    if isinstance(node, Items):
        return replace(node, items=tuple(substitute(item, matrix) for item in node.items))
    if isinstance(node, Table):
        entries = {name: substitute(value, matrix) for name, value in node.entries.items()}
        return replace(node, entries=entries)
    assert isinstance(node, Scalar)

    def value_of(expression: re.Match[str]) -> str:
        axis = expression[1].strip().removeprefix("matrix.")
        if axis not in matrix:
            fix = suggest(axis, matrix) if matrix else "set this only for cells that have the axis"
            raise node.error(f"a cell that gets this setting has no axis {axis!r}", fix)
        return matrix[axis]

    return replace(node, text=_EXPRESSION.sub(value_of, node.text))


def _scalars(node: Node, seen: set[int]) -> Iterator[Scalar]:
    if id(node) in seen or isinstance(node, Verbatim):
        return
    seen.add(id(node))
    if isinstance(node, Scalar):
        yield node
    elif isinstance(node, Items | Table):
        for child in node.items if isinstance(node, Items) else node.entries.values():
            yield from _scalars(child, seen)
