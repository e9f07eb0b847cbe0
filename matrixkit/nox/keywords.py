"""Nox's `-k`, for words that hold `/`, `-` or `.`, as ids do."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from functools import cache

from matrixkit.plan.expressions import parse_expression

_parse = cache(parse_expression)
_LOGIC = (
    *(ast.Expression, ast.Name, ast.Load, ast.BoolOp, ast.boolop, ast.UnaryOp, ast.Not),
    *(ast.BinOp, ast.BitOr, ast.BitAnd, ast.BitXor, ast.Compare, ast.Eq, ast.NotEq, ast.IfExp),
)


def nox_can_parse(expression: str) -> bool:
    """Whether Nox reads it as meant. As Python, `3-way` is a number, and so always true."""
    try:
        tree = ast.parse(expression, mode="eval")
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return all(
        isinstance(node.value, bool) if isinstance(node, ast.Constant) else isinstance(node, _LOGIC)
        for node in ast.walk(tree)
    )


def matches(expression: str, names: Sequence[str]) -> bool:
    return _parse(expression, "-k").holds(lambda word: any(word in name for name in names))
