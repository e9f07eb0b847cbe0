"""YAML text to nodes that know their line. Scalars stay text, as typed."""

from __future__ import annotations

import codecs
import re
from dataclasses import dataclass

import yaml

from matrixkit.model.errors import UsageError

MAX_DEPTH = 50
_TAGGED = re.compile(r"(?:&\S+\s+)?!(?!!str\s)")
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


@dataclass(frozen=True, eq=False)
class Node:
    # `file:line`, or the option that it came from.
    where: str

    def error(self, problem: str, fix: str | None = None) -> UsageError:
        return UsageError(f"{self.where}: {problem}", fix)


@dataclass(frozen=True, eq=False)
class Scalar(Node):
    text: str
    quoted: bool = False


@dataclass(frozen=True, eq=False)
class Items(Node):
    items: tuple[Node, ...]


@dataclass(frozen=True, eq=False)
class Table(Node):
    entries: dict[str, Node]
    keys: dict[str, Scalar]


def is_blank(node: Node) -> bool:
    """Whether nothing at all was written, as in `key:`."""
    return isinstance(node, Scalar) and not node.text and not node.quoted


def is_empty(node: Node) -> bool:
    if isinstance(node, Table):
        return not node.entries
    if isinstance(node, Items):
        return not node.items
    return isinstance(node, Scalar) and not node.text.strip()


def decode(data: bytes, name: str) -> str:
    encoding = next((e for mark, e in _BYTE_ORDER_MARKS if data.startswith(mark)), "utf-8-sig")
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(
            f"{name}:{line}: byte {data[error.start]:#04x} is not valid {encoding.upper()[:6]}",
            "save the file as UTF-8",
        ) from None


def parse(text: str, name: str, *, with_lines: bool = True) -> Node:
    try:
        root = yaml.compose(text, Loader=yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text, name) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise UsageError(
            f"{name}:{line}: the character U+{error.character:04X} is not allowed in YAML",
            "remove it, and save the file as UTF-8",
        ) from None
    except RecursionError:
        raise UsageError(f"{name}: nested over {MAX_DEPTH} deep", "flatten it") from None
    if root is None:
        return Scalar(f"{name}:1", "")
    return _Converter(text, name, with_lines).convert(root, 0)


def _syntax_error(error: yaml.MarkedYAMLError, text: str, name: str) -> UsageError:
    mark = error.problem_mark or error.context_mark
    number = mark.line if mark else 0
    line = [*text.split("\n"), ""][number]
    problem = error.problem or ""
    if "\t" in line and "\\t" in problem:
        fix = "indent with spaces; YAML does not allow tabs there"
    elif "${{" in line:
        fix = "inside [...] or {...}, put quotes around a value that holds ${{ ... }}"
    elif "alias" in f"{error.context} {problem}":
        fix = 'put quotes around a value that starts with "*", or define the anchor first'
    elif "mapping values" in problem:
        fix = 'check the indentation, and put quotes around a value that holds ": "'
    else:
        fix = "check the indentation, brackets and quotes here and just above"
    context = f" ({error.context})" if error.context else ""
    return UsageError(f"{name}:{number + 1}: not valid YAML: {problem}{context}", fix)


class _Converter:
    def __init__(self, text: str, name: str, with_lines: bool) -> None:
        self._text = text
        self._name = name
        self._with_lines = with_lines
        # An alias shares its anchor's node, so a short file cannot grow without bound here.
        self._converted: dict[int, Node] = {}

    def convert(self, raw: yaml.Node, depth: int) -> Node:
        if id(raw) not in self._converted:
            self._converted[id(raw)] = self._convert(raw, depth)
        return self._converted[id(raw)]

    def _where(self, raw: yaml.Node) -> str:
        return f"{self._name}:{raw.start_mark.line + 1}" if self._with_lines else self._name

    def _convert(self, raw: yaml.Node, depth: int) -> Node:
        here = Node(self._where(raw))
        if depth > MAX_DEPTH:
            raise here.error(
                f"nested over {MAX_DEPTH} deep", "an anchor cannot be used inside itself"
            )
        # `run: ! grep error log` would silently lose its `!`, and with it its meaning.
        if _TAGGED.match(self._text, raw.start_mark.index):
            raise here.error('YAML reads a leading "!" as a tag', "put quotes around the value")
        if isinstance(raw, yaml.SequenceNode):
            return Items(here.where, tuple(self.convert(item, depth + 1) for item in raw.value))
        if isinstance(raw, yaml.MappingNode):
            return self._table(raw, depth)
        assert isinstance(raw, yaml.ScalarNode)
        if re.search("[\0\ud800-\udfff]", raw.value):
            raise here.error("a value holds a NUL or half of a character", "remove that escape")
        return Scalar(here.where, raw.value, quoted=bool(raw.style))

    def _table(self, raw: yaml.MappingNode, depth: int) -> Table:
        table = Table(self._where(raw), {}, {})
        written: dict[str, Scalar] = {}
        for raw_key, raw_value in raw.value:
            key, value = self.convert(raw_key, depth + 1), self.convert(raw_value, depth + 1)
            if not isinstance(key, Scalar):
                raise key.error("a key must be plain text", "put quotes around it")
            if key.text in written:
                raise key.error(
                    f"{key.text!r} is repeated (first at {written[key.text].where})",
                    "merge the two, or remove one",
                )
            written[key.text] = key
            if key.text == "<<" and not key.quoted:
                _merge_into(table, value)
            else:
                table.entries[key.text], table.keys[key.text] = value, key
        return table


def _merge_into(table: Table, merged: Node) -> None:
    for source in merged.items if isinstance(merged, Items) else (merged,):
        if not isinstance(source, Table):
            raise source.error("<< takes a mapping or a list of mappings", "write <<: *anchor")
        for name, value in source.entries.items():
            table.entries.setdefault(name, value)
            table.keys.setdefault(name, source.keys[name])
