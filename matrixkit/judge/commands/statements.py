"""Finding a command that bash ran in its script's source, and what stands around it there."""

from __future__ import annotations

import operator
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile

from tree_sitter import Node

from matrixkit.model.syntax import (
    Pipeline,
    Source,
    and_or_list,
    between,
    descendants,
    statements,
    text_of,
)

_COMMANDS = (
    *("command", "declaration_command", "unset_command", "test_command"),
    *("variable_assignment", "variable_assignments", "compound_statement"),
)
_JOINERS = ("list", "pipeline", "negated_command", "redirected_statement", "heredoc_redirect")
_CLAUSES = ("do_group", "case_item", "elif_clause", "else_clause")
_BLOCKS = ("program", "compound_statement", "subshell", "if_statement", "while_statement")
# From here on, bash may print a command in another way than it was written.
_REPRINTED = re.compile(r"\d?[<>(`&].*|\$['\"].*|(?<=\[\[).*", re.DOTALL)


@dataclass(frozen=True)
class Statement:
    """One pipeline of an `a && b || c` list. A single command is a pipeline too."""

    source: Source
    # The whole list.
    node: Node
    index: int
    # The stage by which it was found.
    stage: Node

    @property
    def pipelines(self) -> list[Pipeline]:
        return and_or_list(self.node)

    @property
    def pipeline(self) -> Pipeline:
        return self.pipelines[self.index]

    @property
    def line(self) -> int:
        return self.pipeline.stages[0].node.start_point[0] + 1

    @property
    def text(self) -> str:
        first, last = self.pipeline.stages[0], self.pipeline.stages[-1]
        parts = [last.node, *last.targets, *last.more_words]
        if (after := last.node.next_named_sibling) and after.type == "heredoc_redirect":
            parts += after.named_children[:1]
        end = max(each.end_byte for each in parts)
        written = self.source.text.encode(errors="replace")[first.node.start_byte : end]
        return "! " * self.pipeline.negated + written.decode(errors="replace")

    @property
    def words(self) -> list[str]:
        return words_of(self.stage)

    @property
    def is_handled(self) -> bool:
        """Whether the script goes on to something else if this fails."""
        if any(each.joined_by == "||" for each in self.pipelines[self.index + 1 :]):
            return True
        body = self.node.parent
        if body is None or body.type not in ("if_statement", "elif_clause", "while_statement"):
            return False
        return self.node in between(body, None, "then", "do_group")

    @property
    def is_unconditional(self) -> bool:
        """Whether it stands directly in a function, outside any branch or loop."""
        owner = self.node.parent.parent if self.node.parent else None
        return owner is not None and owner.type == "function_definition" and self.index == 0

    @property
    def following(self) -> Node | None:
        """The next statement, which may come after the end of the block."""
        for each in self.with_outer():
            assert each.node.parent
            siblings = [node for node, _ in statements(each.node.parent.children)]
            later = [node for node in siblings if node.start_byte >= each.node.end_byte]
            if later:
                return later[0]
        return None

    def with_outer(self) -> Iterator[Statement]:
        """Yield this statement, and those that it lies in."""
        return statements_around(self.source, self.stage)

    def is_before(self, other: Statement) -> bool:
        """Whether both are of one list, and this comes first."""
        return self.node == other.node and self.index < other.index


def words_of(command: Node) -> list[str]:
    """Return a command's name and arguments, without their quotes."""
    nodes = [*command.children_by_field_name("name"), *command.children_by_field_name("argument")]
    return [re.sub("['\"]", "", text_of(node)) for node in nodes]


def is_in_background(node: Node) -> bool:
    return node.next_sibling is not None and node.next_sibling.type == "&"


def statements_around(source: Source, node: Node | None) -> Iterator[Statement]:
    """Yield the statements that hold a node, innermost first, less those inside a `$( )`."""
    found: list[Statement] = []
    while node and node.type != "function_definition":
        if node.type in ("command_substitution", "process_substitution"):
            found.clear()
        elif statement := _statement_of(source, node):
            found.append(statement)
        node = node.parent
    return iter(found)


def _statement_of(source: Source, stage: Node) -> Statement | None:
    whole = stage
    while whole.parent and whole.parent.type in _JOINERS:
        whole = whole.parent
    if (
        whole.parent is None
        or whole.parent.type not in _BLOCKS + _CLAUSES
        or stage.type in _CLAUSES
    ):
        return None
    for index, pipeline in enumerate(and_or_list(whole)):
        if any(each.node == stage for each in pipeline.stages):
            return Statement(source, whole, index, stage)
    return None


def find_statement(source: Source, line: int, printed: str) -> Statement | None:
    """Find the command on that line which bash prints so. Of two alike, one that can end it."""
    on_line = [node for node in descendants(source.root, *_COMMANDS) if _covers(node, line)]
    printed = _squeezed(printed)
    similarity = {node: _similarity(_squeezed(text_of(node)), printed) for node in on_line}
    best = max(similarity.values(), default=0)
    alike = [node for node in on_line if best and similarity[node] == best]
    # Bash names the commands inside an `eval`.
    alike = alike or [node for node in on_line if words_of(node)[:1] == ["eval"]]
    found = [each for node in alike if (each := next(statements_around(source, node), None))]
    return min(found, key=lambda each: each.is_handled, default=None)


def _covers(node: Node, line: int) -> bool:
    if node.type == "compound_statement" and not text_of(node).startswith("(("):
        return False
    is_redirected = node.parent is not None and node.parent.type == "redirected_statement"
    last = node.parent if node.parent and is_redirected else node
    return node.start_point[0] < line <= last.end_point[0] + 1


def _squeezed(text: str) -> str:
    return re.sub(r"\\\n|\s", "", text)


def _similarity(written: str, printed: str) -> int:
    """Rate how well they agree. It is 0 if they differ where bash changes nothing."""
    # The printed text may have been cut, in the middle of a character too.
    if not printed.startswith(_REPRINTED.sub("", written)[:40]):
        return 0
    shared = len(list(takewhile(bool, map(operator.eq, written, printed))))
    return shared + 2 * (written == printed)
