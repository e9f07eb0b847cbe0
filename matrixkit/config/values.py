"""Readers for the kinds of value that settings take."""

from __future__ import annotations

import math
import posixpath
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from datetime import datetime
from difflib import SequenceMatcher
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

import yaml

from matrixkit.config.document import (
    ODD_SPACE,
    Items,
    Node,
    Scalar,
    Table,
    is_blank,
    is_null,
)
from matrixkit.model.errors import suggest
from matrixkit.model.settings import VARIABLE_NAME

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

T = TypeVar("T")
Reader = Callable[[Node], T]

_POSIX_CLASS = re.compile(
    r"(?<!\\)\[[^]]*(?<!\\)(\[:(?:alnum|alpha|blank|digit|lower|punct|space|upper|xdigit):\])"
)
TRUE = ("true", "yes", "on")
FALSE = ("false", "no", "off")
NOTHING = ("null", "none", "~")
_NUMBER = r"(\d+(?:\.\d+)?)"
SECONDS = {
    "ms": 0.001,
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}
_MAX_RAW_NODES = 10_000


def text(node: Node) -> str:
    if isinstance(node, Scalar):
        return node.text
    if isinstance(node, Table):
        raise node.error("expected text, not a mapping", 'put quotes around text that holds ": "')
    raise node.error("expected text, not a list", "give one value, in quotes if it starts with [")


def matching(pattern: str, what: str, fix: str) -> Reader[str]:
    def read(node: Node) -> str:
        value = text(node).strip()
        if not re.fullmatch(pattern, value, re.ASCII):
            raise node.error(f"{value!r} is not {what}", fix)
        return value

    return read


variable_name = matching(VARIABLE_NAME.regex, VARIABLE_NAME.what, VARIABLE_NAME.fix)
word = matching(r"\w[\w.-]*", "a name", "use letters, digits, '_', '.' and '-'")


def label(node: Node) -> str:
    """Read text that becomes part of an id, a tag or a message."""
    value = text(node)
    if not value.strip() or not value.isprintable():
        raise node.error(f"{value!r} is empty or holds a control character", "give it a name")
    return value


def one_of(*choices: str) -> Reader[str]:
    def read(node: Node) -> str:
        value = text(node)
        if value not in choices:
            raise node.error(f"{value!r} is not a choice here", suggest(value, choices))
        return value

    return read


def boolean(node: Node) -> bool:
    value = text(node).strip()
    if value.lower() not in (*TRUE, *FALSE):
        raise node.error(f"{value!r} is neither true nor false", "write true or false")
    return value.lower() in TRUE


def integer(minimum: int) -> Reader[int]:
    def read(node: Node) -> int:
        value = text(node).strip()
        if not re.fullmatch(r"[0-9]{1,9}", value) or int(value) < minimum:
            raise node.error(
                f"{value!r} is not a whole number from {minimum} up",
                f"write one such as {minimum + 1}",
            )
        return int(value)

    return read


def number(node: Node) -> float:
    written = text(node).strip()
    try:
        value = float(written)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise node.error(f"{written!r} is not a finite number", "write one such as 2.5 or 1e-3")
    return value


def date(node: Node) -> str:
    written = text(node).strip()
    # Only forms in which the day cannot be mistaken for the month.
    for form in ("%Y-%m-%d", "%Y/%m/%d", "%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y"):
        with suppress(ValueError):
            return datetime.strptime(written, form).date().isoformat()
    raise node.error(
        f"{written!r} is not a date in a known order", "write it as year-month-day: 2030-01-31"
    )


def time_limit(node: Node) -> float | None:
    value = text(node).strip()
    if value.lower() == "off":
        return None
    if re.fullmatch(_NUMBER, value):
        raise node.error(f"{value!r} has no unit", f"write {value}s, {value}m or {value}h")
    part = rf"{_NUMBER}\s*([a-z]+)\s*"
    parts = re.findall(part, value.lower()) if re.fullmatch(f"(?:{part})+", value.lower()) else []
    if not parts or any(unit not in SECONDS for _, unit in parts):
        raise node.error(f"{value!r} is not a duration", "write one such as 90s, 10m or 1h30m")
    seconds: float = sum(float(count) * SECONDS[unit] for count, unit in parts)
    if not 0 < seconds < 1e9:
        raise node.error(f"{value!r} cannot be a limit", "write off for no limit")
    return seconds


def required_limit(problem: str, fix: str, shortest: float = 0) -> Reader[float]:
    """Make a reader of a time limit that cannot be `off`."""

    def read(node: Node) -> float:
        seconds = time_limit(node)
        if seconds is None or seconds < shortest:
            raise node.error(problem, fix)
        return seconds

    return read


def size(node: Node) -> int:
    """Read a size in bytes. As in Docker, every unit is a power of 1024."""
    value = text(node).strip()
    match = re.fullmatch(rf"{_NUMBER}\s*(?:([kmgt])i?b?|b)", value.lower())
    if not match or not 0 < float(match[1]) < 1e15:
        raise node.error(f"{value!r} is not a size", "write one with its unit, such as 512m or 16g")
    power = " kmgt".index(match[2] or " ")
    return int(float(match[1]) * (1 << 10 * power))


def project_path(node: Node) -> str:
    value = text(node).strip()
    if "\\" in value:
        raise node.error(f"{value!r} holds a backslash", "separate folders with /")
    path = posixpath.normpath(value)
    if path.startswith(("/", "../")) or path == "..":
        raise node.error(f"{value!r} is outside the project", "give a path from the project root")
    return path


def project_glob(node: Node) -> str:
    """Read a glob of files inside the project."""
    value = text(node).strip()
    fix = "write a path from the project root, such as reports/*.xml"
    if re.match(r"/|~/|[A-Za-z]:/", value) or ".." in value.split("/"):
        raise node.error(f"{value!r} is absolute or holds '..'", fix)
    if re.search(r"\$[{A-Za-z_]", value):
        raise node.error(f"{value!r} names a variable, but none is expanded here", fix)
    if value.lower() in (*TRUE, *FALSE):
        raise node.error(f"expected a glob, not {value!r}", f"{fix}; an empty value clears it")
    if re.search(r"\{.*,.*\}|,\s|\n", value):
        raise node.error(f"{value!r} holds several globs", "write them as a list: [a.xml, b.xml]")
    if value.startswith("!"):
        raise node.error(f"{value!r} cannot leave files out", "name only the files to read")
    if any("**" in part and part != "**" for part in value.split("/")):
        raise node.error(f"{value!r} has ** inside a name", "write one such as reports/**/*.xml")
    glob = project_path(node)
    if glob == "." or value.endswith("/") or not value.isprintable():
        raise node.error(f"{value!r} can match no file", fix)
    return glob


def ignore_patterns(node: Node) -> tuple[str, ...]:
    """Read a list of patterns, or a block of them as in a .gitignore."""
    found = []
    for item in items(node):
        lines = [line.strip() for line in text(item).split("\n")]
        if len(lines) > 1:
            lines = [line for line in lines if line and not line.startswith("#")]
        found += [_ignore_pattern(line, item) for line in lines]
    return tuple(found)


@cache
def gitignore(*patterns: str) -> GitIgnoreSpec:
    # pathspec is slow to import, and most configs have no pattern.
    from pathspec import GitIgnoreSpec

    return GitIgnoreSpec.from_lines(patterns)


def _ignore_pattern(value: str, node: Node) -> str:
    if value.lower() in ("true", "false", "null", "~"):
        raise node.error(
            f"{value!r} would be the name of a file here, not a switch",
            f"leave the value empty to undo an earlier one, or write **/{value} for such a file",
        )
    try:
        is_pattern = any(pattern.include is not None for pattern in gitignore(value).patterns)
    except (ValueError, re.error):
        is_pattern = False
    if not is_pattern or value.lstrip("!").startswith(("./", "../")):
        raise node.error(f"{value!r} can match no file", "write it as in a .gitignore, without ./")
    return value


def regular_expression(node: Node) -> str:
    value = text(node)
    if found := _POSIX_CLASS.search(value):
        raise node.error(
            f"{value!r} has {found[1]}, which grep knows but Python's regular expressions do not",
            r"write \d, \s, \w or a range such as a-z in its place",
        )
    try:
        re.compile(value)
    except (re.error, RecursionError, OverflowError) as error:
        raise node.error(
            f"{value!r} is not a regular expression: {error}",
            "put a backslash before characters such as ( and [ to match them as they are",
        ) from None
    if not value:
        raise node.error("an empty pattern matches everything", "write the text to look for")
    return value


def items(node: Node) -> tuple[Node, ...]:
    """Return a list's items. A single item stands for a list of one."""
    if isinstance(node, Items):
        return node.items
    return () if is_blank(node) else (node,)


def list_of(read: Reader[T]) -> Reader[tuple[T, ...]]:
    return lambda node: tuple(read(item) for item in items(node))


def table(node: Node, example: str) -> Table:
    if isinstance(node, Table):
        return node
    if is_blank(node) or is_null(node):
        return Table(node.where, {}, {})
    if isinstance(node, Scalar) and (odd := ODD_SPACE.search(node.text)):
        fix = f"replace the U+{ord(odd[0]):04X} with a plain space"
        raise node.error("expected a mapping", fix)
    raise node.error("expected a mapping", f"write it like {example}")


def fields(node: Node, known: Collection[str], example: str) -> dict[str, Node]:
    """Read a mapping with fixed keys, leaving out those that start with `x-`."""
    found = table(node, example)
    for name, key in found.keys.items():
        if name not in known and not name.startswith("x-"):
            raise key.error(f"unknown key {name!r}", _suggest_key(name, known))
    return {name: value for name, value in found.entries.items() if name in known}


def _suggest_key(name: str, known: Collection[str]) -> str:
    """Suggest only what it may be a slip for. A key that does not exist is near many words."""

    def is_near(key: str) -> bool:
        similarity = SequenceMatcher(None, name.lower(), key).ratio()
        is_part = min(len(key), len(name)) > 3 and (key in name or name in key)
        is_shuffled = sorted(name) == sorted(key)
        return is_part or is_shuffled or similarity >= (0.75 if name[:2] == key[:2] else 0.82)

    if near := list(filter(is_near, known)):
        return suggest(name, near)
    return f"choose from {', '.join(sorted(known))}"


def required(found: dict[str, Node], name: str, owner: Node, example: str) -> Node:
    if name not in found or is_blank(found[name]):
        raise owner.error(f"{name!r} is missing", f"write it like {example}")
    return found[name]


def raw(node: Node) -> Any:
    """Convert to plain data, with numbers and booleans as YAML types them."""
    budget = _MAX_RAW_NODES

    def convert(part: Node) -> Any:
        nonlocal budget
        budget -= 1
        if budget < 0:
            raise node.error(f"expands to over {_MAX_RAW_NODES} values", "use fewer aliases")
        if isinstance(part, Table):
            return {name: convert(value) for name, value in part.entries.items()}
        if isinstance(part, Items):
            return [convert(item) for item in part.items]
        assert isinstance(part, Scalar)
        # With a colon, YAML would read `user: 1000:10` as a number in base 60.
        if part.quoted or not re.fullmatch(r"[\w.+~-]*", part.text) or part.text in ("-", "---"):
            return part.text
        try:
            value = yaml.safe_load(part.text)
        except (yaml.YAMLError, ValueError):
            return part.text
        return value if isinstance(value, int | float | None) else part.text

    return convert(node)
