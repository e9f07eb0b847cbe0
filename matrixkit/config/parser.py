"""From a file's bytes to nodes, within limits that keep a runaway file from taking the machine."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import yaml
from msgspec import Struct

from matrixkit.config.document import ODD_SPACE, ConfigError, Items, Node, Scalar, Table, is_blank
from matrixkit.model.errors import UsageError

MAX_BYTES = 1 << 20
MAX_DEPTH = 50
MAX_VALUES = 1_000_000
_LINE_END = re.compile(r"\r\r?\n|\r")
_SAVE_AS_UTF8 = "save the file as UTF-8; UTF-16 needs a byte-order mark, and UTF-32 is not read"
_BROKEN_CHARACTER = re.compile("[\0\ud800-\udfff]")
_NULLS = ("null", "~")

# Makes a node's `where` from its line, counted from 1, and the keys that it lies under.
Locate = Callable[[int, Sequence[str]], str]


class YamlSyntaxError(ConfigError):
    def __init__(self, where: str, mistake: str, fix: str, line: int, column: int) -> None:
        """`line` and `column` count from 0."""
        super().__init__(where, mistake, fix)
        self.line = line
        self.column = column


class _Decoder(yaml.reader.Reader):
    def check_printable(self, data: str) -> None:
        """Leave that to `parse`, which can name the line."""


def read_text(path: Path) -> str:
    with path.open("rb") as file:
        return decode(file.read(MAX_BYTES + 1), path.name)


def decode(data: bytes, name: str) -> str:
    if len(data) > MAX_BYTES:
        raise UsageError(
            f"{name} is over the limit of {MAX_BYTES >> 20} MiB",
            "use discover and matrix in place of long lists, and move scripts into files",
        )
    return to_text(data, lambda line, _: f"{name}:{line}")


def to_text(data: bytes, locate: Locate) -> str:
    """Turn bytes into text as PyYAML does."""
    try:
        text: str = _Decoder(data).buffer
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        problem = f"byte {error.character:#04x} is not valid {error.encoding.upper()}"
        raise ConfigError(locate(line, ()), problem, _SAVE_AS_UTF8) from None
    # PyYAML keeps the byte-order mark, and ends its buffer with a NUL.
    return text[:-1].lstrip("\ufeff")


def lines_of(text: str) -> list[str]:
    """Split as `Node.where` counts lines. YAML ends one at three more characters."""
    return re.split("[\n\x85\u2028\u2029]", _LINE_END.sub("\n", text))


def parse(text: str, name: str, *, with_lines: bool = True) -> Node:
    return parse_with(text, lambda line, _: f"{name}:{line}" if with_lines else name)


def parse_with(text: str, locate: Locate, *, has_nulls: bool = False) -> Node:
    """With `has_nulls`, a bare `null` is an empty value. Otherwise it is text, like any word."""
    text = _LINE_END.sub("\n", text)
    builder = _Builder(text, locate, has_nulls)
    if odd := yaml.reader.Reader.NON_PRINTABLE.search(text):
        raise builder.at(text.count("\n", 0, odd.start())).error(
            f"the character U+{ord(odd[0]):04X} is not allowed in YAML",
            f"remove it, and {_SAVE_AS_UTF8}",
        )
    try:
        return builder.document()
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        number = mark.line if mark else 0
        if "nesting depth" in str(error.problem):
            raise _too_deep(builder.at(number)) from None
        context = error.context or ""
        if error.context_mark and error.context_mark.line != number:
            context += f" from line {error.context_mark.line + 1}"
        raise YamlSyntaxError(
            builder.at(number).where,
            f"not valid YAML: {error.problem}" + (f" ({context})" if context else ""),
            _syntax_fix(f"{context} {error.problem}", lines_of(text)[: number + 1]),
            number,
            mark.column if mark else 0,
        ) from None


def _too_deep(here: Node) -> UsageError:
    return here.error(f"this is nested over the limit of {MAX_DEPTH} deep", "flatten it")


def _syntax_fix(problem: str, lines: list[str]) -> str:
    """Suggest a fix. `lines` end where YAML gave up, and the cause may lie above that."""
    line = lines[-1]
    if re.match(r"[ -]*\t", line) or "tab " in problem or "\\t" in problem:
        return "indent with spaces; YAML does not allow tabs there"
    for number, earlier in list(enumerate(lines, 1))[-3:]:
        if odd := ODD_SPACE.search(earlier):
            return f"replace the U+{ord(odd[0]):04X} on line {number} with a plain space"
    if line.startswith("```"):
        return "remove the Markdown fence"
    if line.startswith(("<<<<<<<", "=======", ">>>>>>>")):
        return "resolve the merge conflict"
    if "${{" in line:
        return "inside [...] or {...}, put quotes around a value that holds ${{ ... }}"
    if "alias" in problem:
        return 'put quotes around a value that starts with "*"'
    if "escape" in problem:
        return "use single quotes around text that holds a backslash"
    if "mapping values" in problem:
        return 'check the indentation, and put quotes around a value that holds ": "'
    return "check the indentation, brackets and quotes here and just above"


class _Anchor(Struct, frozen=True):
    node: Node
    values: int
    height: int


class _Builder:
    """Builds nodes from events. PyYAML's composers recurse without limit, and can crash."""

    def __init__(self, text: str, locate: Locate, has_nulls: bool) -> None:
        self._events = yaml.parse(text, Loader=getattr(yaml, "CBaseLoader", yaml.BaseLoader))
        self._locate = locate
        self._has_nulls = has_nulls
        # Those that the next node lies under.
        self._keys: list[str] = []
        self._anchors: dict[str, _Anchor] = {}
        # Both count an alias as all that it stands for. A long text counts as several values.
        self._values = 0
        self._deepest = 0

    def at(self, line: int) -> Node:
        return Node(self._locate(line + 1, self._keys))

    def document(self) -> Node:
        root: Node = Scalar(self.at(0).where, "")
        for event in self._events:
            if not isinstance(event, yaml.NodeEvent):
                continue
            node = self._node(event, 0)
            if is_blank(node):
                continue
            if not is_blank(root):
                raise node.error("a second YAML document starts here", "remove the --- above")
            root = node
        return root

    def _node(self, event: Any, depth: int) -> Node:
        here = self.at(event.start_mark.line)
        if isinstance(event, yaml.AliasEvent):
            if (anchor := self._anchors.get(event.anchor or "")) is None:
                raise here.error(
                    f"*{event.anchor} is an alias, but no such anchor ends above it",
                    'put quotes around a value that starts with "*", '
                    "or define the anchor first, in the same file",
                )
            self._count(here, anchor.values, depth + anchor.height)
            return anchor.node
        # `run: ! grep error log` would silently lose its `!`, and with it its meaning.
        if event.tag not in (None, "tag:yaml.org,2002:str"):
            raise here.error('YAML reads a leading "!" as a tag', "put quotes around the value")
        values, deepest, self._deepest = self._values, self._deepest, 0
        length = len(event.value) if isinstance(event, yaml.ScalarEvent) else 0
        self._count(here, 1 + length // 100, depth)
        node = self._content(event, here, depth)
        if event.anchor:
            self._anchors[event.anchor] = _Anchor(
                node, self._values - values, self._deepest - depth
            )
        self._deepest = max(deepest, self._deepest)
        return node

    def _count(self, here: Node, values: int, depth: int) -> None:
        self._values += values
        self._deepest = max(self._deepest, depth)
        if depth > MAX_DEPTH:
            raise _too_deep(here)
        if self._values > MAX_VALUES:
            raise here.error(
                f"this has over the limit of {MAX_VALUES:,} values, with aliases expanded",
                "share settings through defaults, runtimes or overrides",
            )

    def _content(self, event: Any, here: Node, depth: int) -> Node:
        if isinstance(event, yaml.MappingStartEvent):
            return self._table(here, depth)
        if isinstance(event, yaml.SequenceStartEvent):
            items = []
            while not isinstance(item := next(self._events), yaml.SequenceEndEvent):
                items.append(self._node(item, depth + 1))
            return Items(here.where, tuple(items))
        if _BROKEN_CHARACTER.search(event.value):
            raise here.error("a value holds a NUL or half of a character", "remove that escape")
        quoted = bool(event.style or event.tag)
        if self._has_nulls and not quoted and event.value in _NULLS:
            return Scalar(here.where, "")
        return Scalar(here.where, event.value, quoted, is_single_quoted=event.style == "'")

    def _table(self, here: Node, depth: int) -> Table:
        table = Table(here.where, {}, {})
        written: dict[str, Scalar] = {}
        previous = None
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            key = _key(self._node(event, depth + 1), written)
            is_cut_off = _follows_a_bare_comma(event, previous)
            previous = next(self._events)
            self._keys.append(key.text)
            value = self._node(previous, depth + 1)
            self._keys.pop()
            if is_cut_off and is_blank(value):
                raise key.error(
                    f"inside {{...}} a comma ends the value, which cuts off {key.text!r}",
                    "put quotes around the whole value",
                )
            written[key.text] = key
            if key.text == "<<" and not key.quoted:
                _merge_into(table, value)
            else:
                table.entries[key.text], table.keys[key.text] = value, key
        return table


def _key(key: Node, written: dict[str, Scalar]) -> Scalar:
    if not isinstance(key, Scalar):
        raise key.error("a key must be plain text", "put quotes around it")
    if not key.quoted and (odd := ODD_SPACE.match(key.text)):
        raise key.error(
            f"this line is indented with U+{ord(odd[0]):04X}", "indent with plain spaces"
        )
    if key.text in written:
        raise key.error(
            f"{key.text!r} is repeated (first at {written[key.text].where})",
            "merge the two, or remove one",
        )
    return key


def _follows_a_bare_comma(key: Any, previous: Any) -> bool:
    """Whether a key follows a comma directly, as `cpu` does in `{JAX_PLATFORMS: tpu,cpu}`."""
    if not isinstance(previous, yaml.ScalarEvent) or previous.style or not previous.value:
        return False
    end: Any = previous.end_mark
    return (key.start_mark.line, key.start_mark.column) == (end.line, end.column + 1)


def _merge_into(table: Table, merged: Node) -> None:
    for source in merged.items if isinstance(merged, Items) else (merged,):
        if not isinstance(source, Table):
            raise source.error("<< takes a mapping or a list of mappings", "write <<: *anchor")
        for name, value in source.entries.items():
            table.entries.setdefault(name, value)
            table.keys.setdefault(name, source.keys[name])
