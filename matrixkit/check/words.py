"""Evaluating words, `test` and arithmetic, as far as they can be known without running anything.

Where they cannot, text is UNKNOWN, and a truth or a number is None.
"""

from __future__ import annotations

import operator
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from tree_sitter import Node

from matrixkit.check.state import UNKNOWN, Context, State, Text, number
from matrixkit.model.syntax import descendants, text_of
from matrixkit.source.listing import Listing, glob_filter

_EXPANSIONS = ("simple_expansion", "expansion", "command_substitution", "arithmetic_expansion")
# A variable with such a default is a switch, which the image or the host may well set.
_SWITCHES = ("", "0", "1", "true", "false", "yes", "no", "on", "off")
_MAX_TEXT = 10_000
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


class Words:
    def __init__(self, state: State, context: Context, files: Listing) -> None:
        self._state = state
        self._context = context
        self._files = files

    def fields(self, nodes: Iterable[Node]) -> list[str]:
        """Expand words, with splitting and globbing."""
        found: list[str] = []
        for node in nodes:
            value = self._value(node)
            parts = [value] if isinstance(value, str) else list(value)
            if node.type in _EXPANSIONS:
                parts = " ".join(parts).split()
            bare = [node] if node.type == "word" else node.named_children
            if any(each.type == "word" and "*" in text_of(each) for each in bare):
                parts = [path for part in parts for path in self._glob(part)]
            found += parts
        return found if len(found) < _MAX_TEXT else [UNKNOWN]

    def text(self, node: Node | None) -> str:
        value = self._value(node) if node else ""
        joined = value if isinstance(value, str) else " ".join(value)
        return joined if len(joined) < _MAX_TEXT else UNKNOWN

    def _value(self, node: Node) -> Text:
        kind, written = node.type, text_of(node)
        if kind in ("word", "number", "extglob_pattern", "test_operator") or not node.is_named:
            if node.named_children or written.startswith("~") or written in ("{", "}"):
                return UNKNOWN
            return re.sub(r"\\(.)", r"\1", written)
        if kind == "raw_string":
            return written[1:-1]
        if kind == "string":
            return self._quoted(node)
        if kind == "command_name":
            return self._value(node.children[0])
        if kind == "concatenation":
            return "".join(map(self.text, node.children))
        if kind in ("simple_expansion", "expansion"):
            return self._parameter(node)
        if kind == "command_substitution":
            return self._printed(node)
        if kind == "arithmetic_expansion":
            result, _ = calculate(node.named_children, self._state, self.text)
            return UNKNOWN if result is None else str(result)
        if kind == "brace_expression":
            return tuple(_sequence(written[1:-1].split("..")).split("\n"))
        return UNKNOWN

    def _quoted(self, node: Node) -> Text:
        inner = [child for child in node.named_children if child.type != "string_content"]
        written, at, parts = node.text or b"", 1, []
        for child in inner:
            # The grammar counts blanks before an expansion as part of it.
            start = child.end_byte - node.start_byte - len((child.text or b"").lstrip())
            if start == 1 and child.end_byte == node.end_byte - 1:
                return self._value(child)
            parts += [written[at:start].decode(errors="replace"), self.text(child)]
            at = child.end_byte - node.start_byte
        joined = "".join([*parts, written[at:-1].decode(errors="replace")])
        return re.sub(r'\\([$`"\\])', r"\1", joined.replace("\\\n", ""))

    def _parameter(self, node: Node) -> Text:
        parts = node.children[1:-1] if node.type == "expansion" else node.children[1:]
        values = [self._variable(part) for part in parts if part.is_named][:1]
        if not values or not parts[0].is_named:
            # `${!i}` is one way to walk through the arguments.
            self._context.process.reads_args |= text_of(node).lstrip().startswith("${!")
            return UNKNOWN
        value = values[0]
        if len(parts) == 1:
            return UNKNOWN if value is None else value
        default = "".join(map(self.text, parts[2:]))
        if parts[1].type in (":-", ":=", "-", "="):
            if value is None:
                return UNKNOWN if default.lower() in _SWITCHES else default
            return value or default
        if parts[1].type == "%" and default == "/*" and isinstance(value, str):
            return posixpath.dirname(value) or value
        return value if parts[1].type in (":?", "?") and value else UNKNOWN

    def _variable(self, node: Node) -> Text | None:
        state, process = self._state, self._context.process
        name = text_of(node.child_by_field_name("name") if node.type == "subscript" else node)
        position = number(name)
        if name in ("@", "*") or position:
            process.reads_args |= self._context.own_args
            if UNKNOWN in state.args:
                return UNKNOWN if position else state.args
            return "".join(state.args[position - 1 : position]) if position else state.args
        special = {
            "?": str(state.status),
            "#": UNKNOWN if UNKNOWN in state.args else str(len(state.args)),
            "0": process.name,
            "PWD": state.folder,
        }
        value = special.get(name, state.variable(name, None))
        if not isinstance(value, tuple):
            return value
        index = text_of(node.child_by_field_name("index")) or "0"
        if index in ("@", "*"):
            return value
        at = number(index)
        return value[at] if at is not None and 0 <= at < len(value) else UNKNOWN

    def _printed(self, node: Node) -> str:
        """Evaluate `$(...)` for the idioms with which scripts find their folder, or count."""
        state, printed = self._state, UNKNOWN
        for command in descendants(node, "command", enter=False):
            nodes = [n for n in command.named_children if n.type != "file_redirect"]
            name, *words = Words(state, self._context, self._files).fields(nodes) or [UNKNOWN]
            operands = [word for word in words if not word.startswith("-")]
            if name == "cd" and operands:
                state = replace(state, folder=state.absolute(operands[0]))
            elif name == "pwd":
                printed = state.folder
            elif name == "dirname" and operands and UNKNOWN not in operands[0]:
                printed = posixpath.dirname(operands[0]) or "."
            elif name in ("realpath", "readlink") and operands:
                printed = state.absolute(operands[0])
            elif name == "seq" and words == operands:
                printed = _sequence(words)
            elif name == "git" and "--show-toplevel" in words:
                printed = state.workspace
            else:
                return UNKNOWN
        return printed

    def _glob(self, pattern: str) -> list[str]:
        inside = self._state.in_project(pattern)
        if inside is None:
            return [UNKNOWN]
        folders = sorted(self._files.folders)
        paths = folders if pattern.endswith("/") else [*self._files.files, *folders]
        matched = glob_filter(paths, [inside.replace("{", "[{]")], hidden=False)
        start = "/" if pattern.startswith("/") else self._state.folder
        end = "/" if pattern.endswith("/") else ""
        root = self._state.workspace
        found = [posixpath.relpath(f"{root}/{path}", start) + end for path in sorted(matched)]
        prefix = next((each for each in ("/", "./") if pattern.startswith(each)), "")
        return [prefix + path for path in found] or [pattern]


def _sequence(bounds: list[str]) -> str:
    numbers = [n for n in map(number, bounds) if n is not None]
    if len(numbers) != len(bounds) or len(numbers) not in (1, 2):
        return UNKNOWN
    first, last = [1, *numbers][-2:]
    return "\n".join(map(str, range(first, last + 1))) if 0 <= last - first < 100 else UNKNOWN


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
        value = state.variable(text_of(node), text_of(node))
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
