"""Splitting a valid regular expression into its items, as `re` has no public parser."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Literal

Kind = Literal["character", "anchor", "group", "special group"]

_GLOBAL_FLAGS = re.compile(r"(?:\(\?[aimsu]+\))*")
_CHARACTER = re.compile(
    r"""\[\^?\]?(?:[^\]\\]|\\.)*\]
    | \\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|[dDsSwWafnrtv]|[^0-9A-Za-z])
    | [^\\()\[|^$*+?]""",
    re.VERBOSE | re.DOTALL,
)
_ANCHOR = re.compile(r"[$^]|\\[bB]")
_GROUP = re.compile(r"\((?!\?)|\(\?:|\(\?P<\w+>|\(\?(?:i|-i):")
_SPECIAL_GROUP = re.compile(r"\(\?(?:[=!>]|<[=!])")
_REPEAT = re.compile(r"(?:(?:[*+?]|\{(?:[0-9]+|[0-9]*,[0-9]*)\})[?+]?)?")
_UNBOUNDED = re.compile(r"(?:[*+]|\{[0-9]*,\})\??")


class UnsupportedError(Exception):
    """The pattern has a part that is not modelled here, such as a backreference."""


@dataclass(frozen=True)
class Item:
    kind: Kind
    # What matches one character, the anchor, or what opens the group.
    text: str
    repeat: str
    alternatives: tuple[tuple[Item, ...], ...] = ()

    @property
    def character(self) -> str | None:
        """A pattern for the one character that it matches each time, as for `.` and `(.|\\n)`."""
        if self.kind == "character":
            return self.text
        choices = [items[0] for items in self.alternatives if len(items) == 1]
        if self.text not in ("(", "(?:") or len(choices) != len(self.alternatives):
            return None
        if any(each.kind != "character" or each.repeat for each in choices):
            return None
        return "|".join(each.text for each in choices)

    @property
    def is_run(self) -> bool:
        """Whether it matches any number of one kind of character, as `.*` and `\\d+` do."""
        return self.character is not None and bool(_UNBOUNDED.fullmatch(self.repeat))

    def __str__(self) -> str:
        if not self.alternatives:
            return self.text + self.repeat
        inside = "|".join("".join(map(str, items)) for items in self.alternatives)
        return f"{self.text}{inside}){self.repeat}"


Alternatives = tuple[tuple[Item, ...], ...]


def parse(pattern: str) -> tuple[str, Alternatives]:
    """Returns the leading flags, such as `(?i)`, and the items of each alternative."""
    flags = _text_at(_GLOBAL_FLAGS, pattern, 0)
    alternatives, _ = _alternatives(pattern, len(flags))
    return flags, alternatives


def _alternatives(pattern: str, at: int) -> tuple[Alternatives, int]:
    found: list[list[Item]] = [[]]
    while at < len(pattern) and pattern[at] != ")":
        if pattern[at] == "|":
            found.append([])
            at += 1
        else:
            item, at = _item(pattern, at)
            found[-1].append(item)
    return tuple(map(tuple, found)), at


def _item(pattern: str, at: int) -> tuple[Item, int]:
    kinds: dict[Kind, re.Pattern[str]] = {
        "character": _CHARACTER,
        "anchor": _ANCHOR,
        "group": _GROUP,
        "special group": _SPECIAL_GROUP,
    }
    for kind, opening in kinds.items():
        if not (text := _text_at(opening, pattern, at)):
            continue
        at += len(text)
        inside: Alternatives = ()
        if kind in ("group", "special group"):
            inside, closing = _alternatives(pattern, at)
            at = closing + 1
        repeat = _text_at(_REPEAT, pattern, at)
        return Item(kind, text, repeat, inside), at + len(repeat)
    raise UnsupportedError


def _text_at(expression: re.Pattern[str], pattern: str, at: int) -> str:
    found = expression.match(pattern, at)
    return found[0] if found else ""
