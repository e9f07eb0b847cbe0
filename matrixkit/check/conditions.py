"""`test` and arithmetic. None is the answer wherever it cannot be known."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence

from tree_sitter import Node

from matrixkit.check.state import UNKNOWN, State, number
from matrixkit.check.syntax import descendants, text_of
from matrixkit.source.listing import Listing

_OPERATORS: dict[str, Callable[[int, int], int]] = {
    **dict.fromkeys(("-eq", "=="), operator.eq),
    **dict.fromkeys(("-ne", "!="), operator.ne),
    **dict.fromkeys(("-lt", "<"), operator.lt),
    **dict.fromkeys(("-le", "<="), operator.le),
    **dict.fromkeys(("-gt", ">"), operator.gt),
    **dict.fromkeys(("-ge", ">="), operator.ge),
    **dict.fromkeys(("+", "+="), operator.add),
    **dict.fromkeys(("-", "-="), operator.sub),
    **dict.fromkeys(("|", "|="), operator.or_),
    "=": lambda _, right: right,
}


def test_words(node: Node) -> Iterator[Node]:
    for child in node.children:
        if child.type.endswith("_expression"):
            yield from test_words(child)
        elif child.type not in ("[", "]", "[[", "]]"):
            yield child


def holds(words: Sequence[str], state: State, files: Listing) -> bool | None:
    if any(word in ("&&", "||", "-a", "-o", "(") for word in words):
        return None
    if len(words) > 1 and words[0] == "!":
        truth = holds(words[1:], state, files)
        return None if truth is None else not truth
    if any(UNKNOWN in word for word in words):
        return None
    if len(words) == 2:
        if words[0] in ("-z", "-n"):
            return bool(words[1]) == (words[0] == "-n")
        there = {"-f": [files.file_set], "-d": [files.folders]}
        there["-e"] = [files.file_set, files.folders]
        # What is not in the source may have been made since.
        return any(state.in_project(words[1]) in kind for kind in there.get(words[0], [])) or None
    if len(words) != 3:
        return None
    left, sign, right = words
    if sign in ("=", "==", "!="):
        return None if set(right) & set("*?[(") else (left == right) != (sign == "!=")
    result = _apply(sign, number(left), number(right)) if sign.startswith("-") else None
    return None if result is None else bool(result)


def calculate(
    nodes: Sequence[Node], state: State, expand: Callable[[Node], str]
) -> tuple[int | None, State]:
    result = None
    for node in nodes:
        result, state = _calculate(node, state, expand)
    return result, state


def _calculate(node: Node, state: State, expand: Callable[[Node], str]) -> tuple[int | None, State]:
    parts = node.children
    if node.type in ("variable_name", "word"):
        value = state.variables.get(text_of(node), text_of(node))
        return number(value) if isinstance(value, str) else None, state
    if not node.type.endswith("_expression") and node.type != "variable_assignment":
        return number(expand(node)), state
    if len(parts) == 3 and parts[1].type in _OPERATORS:
        sign = parts[1].type
        left, state = _calculate(parts[0], state, expand)
        right, state = _calculate(parts[2], state, expand)
        result = _apply(sign, 0 if sign == "=" else left, right)
        assigns = sign in ("=", "+=", "-=", "|=")
        return result, _stored(state, parts[0], result) if assigns else state
    if node.type == "postfix_expression":
        old, _ = _calculate(parts[0], state, expand)
        return old, _stored(state, parts[0], _apply(parts[1].type[0], old, 1))
    names = descendants(node, "variable_name", "word")
    return None, state.with_variables({text_of(name): UNKNOWN for name in names})


def _stored(state: State, name: Node, value: int | None) -> State:
    return state.with_variables({text_of(name): UNKNOWN if value is None else str(value)})


def _apply(sign: str, left: int | None, right: int | None) -> int | None:
    if left is None or right is None or sign not in _OPERATORS:
        return None
    return int(_OPERATORS[sign](left, right))
