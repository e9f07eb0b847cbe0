"""Expressions of words with `and`, `or`, `not` and brackets."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable
from contextlib import suppress

from msgspec import Struct

from matrixkit.model.errors import UsageError

_TOKEN = re.compile(r"""[()]|"[^"]*"|'[^']*'|[^\s()]+""")
_OPERATORS = ("and", "or", "not", "(", ")")
_MAX_TOKENS = 200
# Python would also take `a (b)` and `()`.
_LOGIC = (ast.Name, ast.Load, ast.BoolOp, ast.boolop, ast.UnaryOp, ast.Not)


class Expression(Struct, frozen=True):
    tree: ast.expr
    # By the name that stands for each in the tree, as a word need not be a Python name.
    words: dict[str, str]

    def holds(self, is_true: Callable[[str], bool]) -> bool:
        def evaluate(node: ast.expr) -> bool:
            if isinstance(node, ast.Name):
                return is_true(self.words[node.id])
            if isinstance(node, ast.UnaryOp):
                return not evaluate(node.operand)
            assert isinstance(node, ast.BoolOp)
            combine = all if isinstance(node.op, ast.And) else any
            return combine(map(evaluate, node.values))

        return evaluate(self.tree)

    def wanted_words(self) -> set[str]:
        """Find the words that it asks for, and not against."""

        def wanted(node: ast.expr, is_negated: bool) -> set[str]:
            if isinstance(node, ast.Name):
                return set() if is_negated else {self.words[node.id]}
            if isinstance(node, ast.UnaryOp):
                return wanted(node.operand, not is_negated)
            assert isinstance(node, ast.BoolOp)
            return {word for each in node.values for word in wanted(each, is_negated)}

        return wanted(self.tree, False)


def parse_expression(text: str, option: str) -> Expression:
    tokens = _TOKEN.findall(text)
    words = {}
    for at, token in enumerate(tokens):
        if token not in _OPERATORS:
            is_quoted = token[0] in "\"'" and token[0] == token[-1]
            tokens[at] = f"word{at}"
            words[tokens[at]] = token[1:-1] if is_quoted else token
    if len(tokens) <= _MAX_TOKENS:
        with suppress(SyntaxError):
            tree = ast.parse(" ".join(tokens), mode="eval").body
            if all(isinstance(node, _LOGIC) for node in ast.walk(tree)):
                return Expression(tree, words)
    raise UsageError(
        f"{option} {text!r} is not an expression",
        "join words with and, or, not and brackets, as in 'gpu and not slow'",
    )
