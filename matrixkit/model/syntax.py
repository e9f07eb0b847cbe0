"""Shell text as a tree, regrouped where tree-sitter's grammar differs from bash's."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, lru_cache

import tree_sitter_bash
from tree_sitter import Language, Node, Parser


@dataclass(frozen=True, eq=False)
class Source:
    # From the project root; None for a script that is written in the config.
    path: str | None
    text: str
    root: Node
    # Where the text was quoted, as after `bash -c` or `eval`.
    quoted_at: Site | None = None

    def at(self, node: Node) -> Site:
        return self.quoted_at or Site(self, node.start_point[0] + 1, node.start_byte)


@dataclass(frozen=True)
class Site:
    source: Source
    line: int
    offset: int = 0


@dataclass
class Stage:
    node: Node
    # Words after a redirection's target, which are the command's arguments.
    more_words: list[Node] = field(default_factory=list)
    targets: list[Node] = field(default_factory=list)


@dataclass
class Pipeline:
    # `&&`, `||`, or nothing for the first of a list.
    joined_by: str
    negated: bool = False
    stages: list[Stage] = field(default_factory=list)


@cache
def _parser() -> Parser:
    return Parser(Language(tree_sitter_bash.language()))


@lru_cache(maxsize=4096)
def parse(text: str, path: str | None = None, quoted_at: Site | None = None) -> Source:
    tree = _parser().parse(text.encode(errors="replace") + b"\n")
    return Source(path, text, tree.root_node, quoted_at)


def text_of(node: Node | None) -> str:
    return (node.text or b"").decode(errors="replace") if node else ""


def descendants(node: Node, *types: str, enter: bool = True) -> Iterator[Node]:
    """Yield the nodes of those types, in order. Without `enter`, only the outermost."""
    waiting = node.named_children[::-1]
    while waiting:
        each = waiting.pop()
        if each.type in types:
            yield each
            if not enter:
                continue
        waiting += each.named_children[::-1]


def between(node: Node, start: str | None, *ends: str) -> list[Node]:
    """Return the children after one keyword and before another."""
    found, started = [], start is None
    for child in node.children:
        if started and child.type in ends:
            break
        if started:
            found.append(child)
        started = started or child.type == start
    return found


def statements(children: list[Node]) -> Iterator[tuple[Node, bool]]:
    """Yield each statement, and whether it goes to the background."""
    for child, after in zip(children, [*children[1:], None], strict=False):
        if child.is_named and child.type != "comment":
            yield child, after is not None and after.type == "&"


@lru_cache(maxsize=16384)
def and_or_list(node: Node) -> list[Pipeline]:
    """Group a list as bash does. tree-sitter reads `a && b 2>&1 | c` as `(a && b) | c`."""
    found = [Pipeline("")]
    _flatten(node, found)
    return found


def _flatten(node: Node, found: list[Pipeline]) -> None:
    stages = found[-1].stages
    if node.type in ("&&", "||"):
        found.append(Pipeline(node.type))
    elif node.type == "!":
        found[-1].negated = not found[-1].negated
    elif node.type in ("list", "pipeline", "negated_command", "redirected_statement"):
        for child in node.children:
            _flatten(child, found)
    elif node.type == "heredoc_redirect":
        # What follows `<<END` on its line is inside this node.
        right = node.child_by_field_name("right")
        for child in node.children:
            if child.type in ("file_redirect", "pipeline", "&&", "||") or child == right:
                _flatten(child, found)
    elif node.type == "file_redirect":
        if stages:
            words = node.children_by_field_name("destination")
            stages[-1].targets += words[:1]
            stages[-1].more_words += words[1:]
    elif node.is_named and node.type not in ("comment", "herestring_redirect"):
        stages.append(Stage(node))
