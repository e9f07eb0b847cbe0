"""Patterns that name cells."""

from __future__ import annotations

import fnmatch
import heapq
import re
from collections.abc import Collection, Sequence
from difflib import get_close_matches

from matrixkit.model.errors import UsageError

SESSION = "examples"


def session_name(cell_id: str) -> str:
    return f"{SESSION}({cell_id})"


def as_argument(pattern: str) -> str:
    """Wrap a pattern or an id that a command line would take for an option."""
    return session_name(pattern) if pattern.startswith("-") else pattern


def unwrap(pattern: str) -> str:
    wrapped = re.fullmatch(rf"{SESSION}\((.*)\)", pattern, re.DOTALL)
    return wrapped[1] if wrapped else pattern


def matches(pattern: str, ids: Collection[str]) -> list[str]:
    """Match an exact id, else wildcards (`*` crosses `/`) or a prefix of whole segments."""
    if pattern in ids:
        return [pattern]
    pattern = unwrap(pattern).rstrip("/")
    if pattern in ids:
        return [pattern]
    if not re.search(r"[*?\[]", pattern):
        return [each for each in ids if each.startswith(pattern + "/")]
    wildcard = re.compile(fnmatch.translate(pattern))
    return [each for each in ids if wildcard.match(each) or each.startswith(pattern + "/")]


def nearest(pattern: str, ids: Collection[str]) -> str:
    """Suggest the fix for a pattern that matches nothing."""
    found = nearest_id(pattern, ids)
    if matches(f"{unwrap(pattern).rstrip('/')}/*", [found]):
        return f"the nearest id is {found}; add /* to select it"
    return f"the nearest id is {found}; 'matrixkit list' shows them all"


def nearest_id(pattern: str, ids: Collection[str]) -> str:
    wanted = unwrap(pattern).rstrip("/")
    if under := matches(f"{wanted}/*", ids):
        return under[0]
    # difflib takes seconds over ten thousand ids, so it only sees the likeliest.
    pairs = {wanted[at : at + 2] for at in range(min(len(wanted), 100))}
    containing = [each for each in ids if wanted.strip("*/") in each]
    likely = heapq.nlargest(
        200, containing or ids, key=lambda each: (sum(map(each.__contains__, pairs)), -len(each))
    )
    return get_close_matches(wanted, likely, n=1, cutoff=0)[0]


def select(patterns: Sequence[str], ids: Collection[str]) -> set[str]:
    """Return what any of the patterns matches. Each must match something."""
    selected: set[str] = set()
    for pattern in patterns:
        found = matches(pattern, ids)
        if not found:
            raise UsageError(f"no cell matches {pattern!r}", nearest(pattern, ids))
        selected.update(found)
    return selected
