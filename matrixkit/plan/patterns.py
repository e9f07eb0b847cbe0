"""Patterns that name cells."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Collection, Sequence
from difflib import get_close_matches

from matrixkit.model.errors import UsageError

SESSION = "examples"


def session_name(cell_id: str) -> str:
    return f"{SESSION}({cell_id})"


def unwrap(pattern: str) -> str:
    wrapped = re.fullmatch(rf"{SESSION}\((.*)\)", pattern, re.DOTALL)
    return wrapped[1] if wrapped else pattern


def matches(pattern: str, ids: Collection[str]) -> list[str]:
    """An exact id; else shell wildcards, where `*` crosses `/`; else a whole-segment prefix."""
    if pattern in ids:
        return [pattern]
    pattern = unwrap(pattern).rstrip("/")
    if pattern in ids:
        return [pattern]
    wildcard = re.compile(f"{fnmatch.translate(pattern)}|{fnmatch.translate(pattern + '/*')}")
    return [each for each in ids if wildcard.match(each) or each.startswith(pattern + "/")]


def nearest(pattern: str, ids: Collection[str]) -> str:
    """The fix for a pattern that matches nothing."""
    wanted = unwrap(pattern)
    containing = [each for each in ids if wanted.strip("*/") in each]
    near = get_close_matches(wanted, containing or ids, n=1, cutoff=0)
    return f"the nearest id is {near[0]}; 'matrixkit list' shows them all"


def select(patterns: Sequence[str], ids: Collection[str]) -> set[str]:
    """What any of the patterns matches. Each must match something."""
    selected: set[str] = set()
    for pattern in patterns:
        if not (found := matches(pattern, ids)):
            raise UsageError(f"no cell matches {pattern!r}", nearest(pattern, ids))
        selected.update(found)
    return selected
