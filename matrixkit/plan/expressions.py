"""Expressions of words with `and`, `or`, `not` and brackets."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator

from msgspec import Struct

from matrixkit.model.errors import UsageError

_TOKEN = re.compile(r"""[()]|"[^"]*"|'[^']*'|[^\s()]+""")
_MAX_TOKENS = 200


class Expression(Struct, frozen=True):
    # A word, if there are no operands.
    operator: str
    operands: tuple[Expression, ...] = ()

    def holds(self, is_true: Callable[[str], bool]) -> bool:
        if not self.operands:
            return is_true(self.operator)
        values = (operand.holds(is_true) for operand in self.operands)
        if self.operator == "not":
            return not any(values)
        return all(values) if self.operator == "and" else any(values)

    def words(self) -> Iterator[str]:
        if not self.operands:
            yield self.operator
        for operand in self.operands:
            yield from operand.words()


def parse_expression(text: str, option: str) -> Expression:
    tokens = _TOKEN.findall(text)[::-1]
    error = UsageError(
        f"{option} {text!r} is not an expression",
        "join words with and, or, not and brackets, as in 'gpu and not slow'",
    )

    def take(token: str) -> bool:
        is_next = tokens[-1:] == [token]
        if is_next:
            tokens.pop()
        return is_next

    def joined(operator: str, operand: Callable[[], Expression]) -> Expression:
        operands = [operand()]
        while take(operator):
            operands.append(operand())
        return Expression(operator, tuple(operands)) if len(operands) > 1 else operands[0]

    def disjunction() -> Expression:
        return joined("or", lambda: joined("and", factor))

    def factor() -> Expression:
        if take("not"):
            return Expression("not", (factor(),))
        if take("("):
            inner = disjunction()
            if not take(")"):
                raise error
            return inner
        if not tokens or tokens[-1] in (")", "and", "or"):
            raise error
        word = tokens.pop()
        return Expression(word[1:-1] if word[0] in "\"'" and word[0] == word[-1] else word)

    if len(tokens) > _MAX_TOKENS:
        raise error
    expression = disjunction()
    if tokens:
        raise error
    return expression
