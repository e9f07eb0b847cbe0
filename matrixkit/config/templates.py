"""`${{ matrix.NAME }}`, `${{ path }}` and `${{ env.NAME }}` in data settings."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from matrixkit.config.document import ConfigError, Items, Node, Scalar, Table
from matrixkit.model.cell import axis_variable
from matrixkit.model.errors import suggest

# Stands among a cell's axes for its discovered path. No axis can have this name.
PATH = "${{ path }}"

_EXPRESSION = re.compile(r"\$\{\{(.*?)(\}\}|$)", re.DOTALL)
_AXIS = re.compile(r"\s*matrix\.([\w-]+)\s*")
_VARIABLE = re.compile(r"\s*env\.([A-Za-z_]\w*)\s*(?:\|\|\s*'((?:[^']|'')*)'\s*)?", re.ASCII)


class Verbatim(Scalar, frozen=True):
    """A script's text inside a data setting. Nothing is replaced in it."""


class Variable(NamedTuple):
    """One `${{ env.NAME }}`. While the variable is unset, the expression stays in the text."""

    node: Scalar
    expression: str
    name: str
    default: str | None

    @property
    def value(self) -> str | None:
        # As in GitHub's workflows, which pass an absent value on as an empty one.
        found = os.environ.get(self.name)
        return found if self.default is None else found or self.default.replace("''", "'")

    @property
    def is_absent(self) -> bool:
        """Whether it is unset or empty, and has no default."""
        return not self.value and self.default is None

    def absence(self) -> ConfigError:
        state = "not set" if self.value is None else "empty"
        return self.node.error(
            f"the variable {self.name} is {state}",
            f"export {self.name}, or give a default: ${{{{ env.{self.name} || 'text' }}}}",
        )


def cell_values(matrix: Mapping[str, str], path: str | None) -> Mapping[str, str]:
    """Return what `substitute` needs to know of a cell."""
    return matrix if path is None else {**matrix, PATH: path}


def has_expression(node: Node) -> bool:
    return any("${{" in scalar.text for scalar in scalars(node))


def axes_named(node: Node) -> tuple[str, ...]:
    """List the axes that a value refers to, and `PATH`. An unknown expression is an error."""
    found = []
    for scalar, expression in _expressions(node):
        axis = _axis_in(expression)
        if not expression[2] or not (axis or _VARIABLE.fullmatch(expression[1])):
            raise scalar.error(f"cannot replace {expression[0]}", _what_to_write(expression[1]))
        if axis:
            found.append(axis)
    return tuple(dict.fromkeys(found))


def variables_named(node: Node) -> tuple[Variable, ...]:
    return tuple(
        Variable(scalar, expression[0], *found.groups())
        for scalar, expression in _expressions(node)
        if (found := _VARIABLE.fullmatch(expression[1]))
    )


def _axis_in(expression: re.Match[str]) -> str | None:
    if expression[1].strip() == "path":
        return PATH
    axis = _AXIS.fullmatch(expression[1])
    return axis[1] if axis else None


def _what_to_write(expression: str) -> str:
    if re.match(r"\s*secrets\.", expression):
        return "name it under secrets, and use $NAME in the script"
    if re.match(r"\s*env\..*\|\|", expression):
        return "put the default in single quotes: ${{ env.NAME || 'text' }}"
    return "write ${{ matrix.NAME }}, ${{ path }} or ${{ env.NAME }}"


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


def substitute(node: Node, cell: Mapping[str, str], *, is_glob: bool = False) -> Node:
    """Replace the expressions. With `is_glob`, the discovered path matches only itself."""
    if not has_expression(node):
        return node
    if isinstance(node, Items):
        items = (substitute(item, cell, is_glob=is_glob) for item in node.items)
        return replace(node, items=tuple(items))
    if isinstance(node, Table):
        entries = {name: substitute(value, cell) for name, value in node.entries.items()}
        return replace(node, entries=entries)
    assert isinstance(node, Scalar)

    def value_of(expression: re.Match[str]) -> str:
        if found := _VARIABLE.fullmatch(expression[1]):
            return _text_of(Variable(node, expression[0], *found.groups()))
        axis = _axis_in(expression)
        assert axis
        if axis not in cell:
            raise _lacking(node, axis, cell)
        return glob.escape(cell[axis]) if is_glob and axis == PATH else cell[axis]

    return replace(node, text=_EXPRESSION.sub(value_of, node.text))


def _text_of(variable: Variable) -> str:
    if variable.value is None:
        return variable.expression
    if re.search("[\ud800-\udfff]", variable.value):
        raise variable.node.error(f"the variable {variable.name} is not valid text", "use UTF-8")
    return variable.value


def _lacking(node: Scalar, axis: str, cell: Mapping[str, str]) -> ConfigError:
    if axis == PATH:
        return node.error(
            "a cell that gets this setting has no discovered path",
            "set this only for suites that have discover",
        )
    axes = cell.keys() - {PATH}
    fix = suggest(axis, axes) if axes else "set this only for cells that have the axis"
    return node.error(f"a cell that gets this setting has no axis {axis!r}", fix)


def _expressions(node: Node) -> Iterator[tuple[Scalar, re.Match[str]]]:
    for scalar in scalars(node):
        for expression in _EXPRESSION.finditer(scalar.text):
            yield scalar, expression


def scalars(node: Node, seen: set[int] | None = None) -> Iterator[Scalar]:
    """Yield each piece of data in a value once, however many aliases lead to it."""
    seen = set() if seen is None else seen
    if id(node) in seen or isinstance(node, Verbatim):
        return
    seen.add(id(node))
    if isinstance(node, Scalar):
        yield node
    elif isinstance(node, Items | Table):
        for child in node.items if isinstance(node, Items) else node.entries.values():
            yield from scalars(child, seen)
