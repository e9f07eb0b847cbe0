"""The nodes that a config is made of. Each knows its line, and scalars stay text, as typed."""

from __future__ import annotations

import re

from msgspec import Struct

from matrixkit.model.errors import UsageError

# They look like spaces, but YAML takes them for text.
ODD_SPACE = re.compile("[\xa0\u2000-\u200b\u202f\u3000\ufeff]")
_FILE_AND_LINE = re.compile(r"(.*?):(\d+)(?: \(.*\))?", re.DOTALL)


class ConfigError(UsageError):
    """A mistake at one place in the config."""

    def __init__(self, where: str, mistake: str, fix: str | None) -> None:
        super().__init__(f"{where}: {mistake}", fix)
        self.where = where
        self.mistake = mistake


class Node(Struct, frozen=True, eq=False):
    # `file:line`, or the option that it came from. More may follow in brackets, such as the line
    # in the output of the command that is written there.
    where: str

    def error(self, problem: str, fix: str | None = None) -> ConfigError:
        return ConfigError(self.where, problem, fix)


class Scalar(Node, frozen=True):
    text: str
    quoted: bool = False
    is_single_quoted: bool = False


class Items(Node, frozen=True):
    items: tuple[Node, ...]


class Table(Node, frozen=True):
    entries: dict[str, Node]
    keys: dict[str, Scalar]

    def items(self) -> list[tuple[Scalar, Node]]:
        """Pair each key, as a node, with its value."""
        return [(self.keys[name], value) for name, value in self.entries.items()]


def file_and_line(where: str) -> tuple[str, int] | None:
    """Split a node's `where`. None for an option."""
    found = None if where.startswith("--") else _FILE_AND_LINE.fullmatch(where)
    return (found[1], int(found[2])) if found else None


def is_blank(node: Node) -> bool:
    """Whether nothing at all was written, as in `key:`."""
    return isinstance(node, Scalar) and not node.text and not node.quoted


def is_empty(node: Node) -> bool:
    if isinstance(node, Table):
        return not node.entries
    if isinstance(node, Items):
        return not node.items
    return isinstance(node, Scalar) and not node.text.strip()


def is_null(node: Node) -> bool:
    """Whether it is `null` or `~`, which count only where text would make no sense."""
    return isinstance(node, Scalar) and not node.quoted and node.text.lower() in ("null", "~")
