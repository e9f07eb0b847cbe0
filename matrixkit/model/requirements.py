"""The requirements under `packages`, and which of them count."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import cache
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

if TYPE_CHECKING:
    from packaging.requirements import Requirement


def canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


@cache
def parse(text: str) -> Requirement:
    """Raises ValueError if it is no requirement."""
    # It is slow to import, and most configs have no packages.
    from packaging.requirements import Requirement

    return Requirement(text)


def name_of(text: str) -> str:
    return canonical(parse(text).name)


def in_force(packages: Iterable[str]) -> list[str]:
    """Drop each one that a later one replaces. One with a marker of its own may not apply."""
    kept: list[str] = []
    for later in filter(None, packages):
        kept = [earlier for earlier in kept if not _replaces(later, earlier)]
        kept.append(later)
    return kept


def _replaces(later: str, earlier: str) -> bool:
    marker = parse(later).marker
    return name_of(later) == name_of(earlier) and marker in (None, parse(earlier).marker)


def at_commits(packages: Iterable[str], url_constraints: Iterable[str]) -> list[str]:
    """Hold each requirement that is in force to the recorded commit of its repository."""
    pins = {(name_of(pin), _repository(pin)): parse(pin).url for pin in url_constraints}
    held = []
    for text in in_force(packages):
        url, own_url = pins.get((name_of(text), _repository(text))), parse(text).url
        held.append(text.replace(own_url, url, 1) if url and own_url else text)
    return held


def _repository(text: str) -> str:
    url = urlsplit(parse(text).url or "")
    return f"{url.hostname}{url.path.partition('@')[0].removesuffix('.git')}"


def rounds(packages: Iterable[str]) -> list[list[str]]:
    """Group them for installing, so that no group names a package twice and the later one wins."""
    groups: list[list[str]] = []
    seen: list[str] = []
    for text in in_force(packages):
        number = seen.count(name_of(text))
        if number == len(groups):
            groups.append([])
        groups[number].append(text)
        seen.append(name_of(text))
    return groups
