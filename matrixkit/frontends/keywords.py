"""Nox's `-k`, for words that hold `/`, `-` or `.`, as ids do."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

from matrixkit.plan.expressions import Expression, parse_expression


@cache
def _parsed(text: str) -> Expression:
    return parse_expression(text, "-k")


def matches(expression: str, names: Sequence[str]) -> bool:
    return _parsed(expression).holds(lambda word: any(word in name for name in names))
