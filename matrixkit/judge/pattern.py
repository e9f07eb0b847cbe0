"""A user's regular expression, with `re`'s own matches but not its quadratic time on long lines.

`re` tries `.*error` from every character of a line, to the line's end each time. Two shortcuts
avoid that, and neither changes what is found:

- A match that starts with a run such as `.*` or `\\w+` is not tried from inside that run, since
  the try from the run's start would have found it.
- Text is passed over unless it holds each part between the runs, as `a` and `b` for `a.*b`.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum, auto
from itertools import groupby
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
_LONG_LINE = 2000
_LOOKAHEADS = ("(?=", "(?!")
_END_ANCHORS = ("$", r"\b", r"\B")


class Lookahead(IntEnum):
    """How much of the text after a match can undo it."""

    NONE = auto()
    CHARACTER = auto()
    LINE = auto()
    ANY = auto()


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
    """Split a pattern into its leading flags and items, as `re` has no public parser."""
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


class Pattern:
    def __init__(self, source: str) -> None:
        self._exact = self._guarded = re.compile(source, re.MULTILINE)
        # For each alternative, what must occur in this order for it to match.
        self._needed: list[list[re.Pattern[str]]] = [[]]
        self._stays_on_line = False
        try:
            flags, alternatives = parse(source)
        except UnsupportedError:
            may_look_far = any(each in source for each in (*_LOOKAHEADS, r"\Z", r"\z"))
            self.lookahead = Lookahead.ANY if may_look_far else Lookahead.CHARACTER
            return

        def compiled(*choices: Sequence[Item]) -> re.Pattern[str]:
            text = "|".join("".join(map(str, items)) for items in choices)
            return re.compile(flags + text, re.MULTILINE)

        self._guarded = compiled(*map(_with_guard, alternatives))
        self._needed = [list(map(compiled, _between_runs(items))) for items in alternatives]
        self._stays_on_line = _stays_on_line(flags, alternatives)
        lookaheads = (_lookahead(flags, item) for item in _all_items(alternatives))
        self.lookahead = max(lookaheads, default=Lookahead.NONE)

    def matches(self, text: str, start: int = 0) -> Iterator[re.Match[str]]:
        """What `finditer` gives from `start` on."""
        parts = _long_lines_apart(text, start) if self._stays_on_line else [(start, len(text))]
        for begin, end in parts:
            if any(_occur_in_order(needed, text, begin, end) for needed in self._needed):
                yield from self._matches_within(text, begin, end)

    def _matches_within(self, text: str, at: int, end: int) -> Iterator[re.Match[str]]:
        if self._guarded == self._exact:
            yield from self._exact.finditer(text, at, end)
            return
        # The guard holds only where the character before has been tried too.
        while found := self._exact.match(text, at, end) or self._guarded.search(text, at, end):
            if found.end() == found.start():
                # `re` has a rule of its own for what may follow an empty match.
                yield from self._exact.finditer(text, found.start(), end)
                return
            yield found
            at = found.end()


def _with_guard(items: Sequence[Item]) -> tuple[Item, ...]:
    """The items, with a lookbehind that keeps a leading run from starting in its own middle."""
    if not items:
        return ()
    first, *rest = items
    if first.is_run:
        return (Item("anchor", f"(?<!{first.character})", ""), *items)
    if first.kind == "group" and not first.repeat:
        first = replace(first, alternatives=tuple(map(_with_guard, first.alternatives)))
    return (first, *rest)


def _between_runs(items: Sequence[Item]) -> list[tuple[Item, ...]]:
    """The parts between the runs that are cheap to search for. Empty if there is no run."""
    flat = list(_ungrouped(items))
    if not any(item.is_run for item in flat):
        return []
    parts = [tuple(part) for is_run, part in groupby(flat, lambda each: each.is_run) if not is_run]
    return [part for part in parts if not _repeats(part)]


def _ungrouped(items: Sequence[Item]) -> Iterator[Item]:
    for item in items:
        if item.text == "(" and not item.repeat and len(item.alternatives) == 1:
            yield from _ungrouped(item.alternatives[0])
        else:
            yield item


def _repeats(items: Sequence[Item]) -> bool:
    """Whether there is any repeat but `?` among the items, at any depth."""
    return any(
        item.repeat not in ("", "?") or any(map(_repeats, item.alternatives)) for item in items
    )


def _all_items(alternatives: Alternatives) -> Iterator[Item]:
    for items in alternatives:
        for item in items:
            yield item
            yield from _all_items(item.alternatives)


def _stays_on_line(flags: str, alternatives: Alternatives) -> bool:
    characters = (item.text for item in _all_items(alternatives) if item.kind == "character")
    return not any(re.match(flags + each, "\n") for each in characters)


def _lookahead(flags: str, item: Item) -> Lookahead:
    if item.text == "(?=" and all(map(_is_one_step, item.alternatives)):
        return Lookahead.CHARACTER
    if item.text in _LOOKAHEADS:
        return Lookahead.LINE if _stays_on_line(flags, item.alternatives) else Lookahead.ANY
    return Lookahead.CHARACTER if item.text in _END_ANCHORS else Lookahead.NONE


def _is_one_step(items: Sequence[Item]) -> bool:
    """Whether it is one character or one anchor, as each side of `\\s|$` is."""
    return len(items) == 1 and not (items[0].repeat or items[0].alternatives)


def _occur_in_order(parts: list[re.Pattern[str]], text: str, at: int, end: int) -> bool:
    for part in parts:
        if not (found := part.search(text, at, end)):
            return False
        at = found.start()
    return True


def _long_lines_apart(text: str, start: int) -> Iterator[tuple[int, int]]:
    """The text as ranges of whole lines, in which each long line is by itself."""
    at = start
    while at + _LONG_LINE < len(text):
        if (line_feed := text.rfind("\n", at, at + _LONG_LINE)) >= 0:
            at = line_feed + 1
            continue
        if at > start:
            yield start, at - 1
            start = at
        if (line_feed := text.find("\n", at)) < 0:
            break
        yield start, line_feed
        start = at = line_feed + 1
    yield start, len(text)
