"""The parts of a first config, and its text."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import yaml

_HEADER = "# 'matrixkit list' shows the cells, and 'matrixkit check' those that cannot fail.\n"


@dataclass(frozen=True)
class Section:
    """A runtime or a suite."""

    name: str
    comment: str
    settings: dict[str, Any]


@dataclass
class Draft:
    # What was seen in the repository, in words.
    found: list[str] = field(default_factory=list)
    setup: list[str | dict[str, Any]] = field(default_factory=list)
    runtimes: list[Section] = field(default_factory=list)
    preferred: list[str] = field(default_factory=list)
    suites: list[Section] = field(default_factory=list)

    def text(self) -> str:
        lines = [_HEADER, "defaults:"]
        if len(self.preferred) > 1:
            lines.append("  # The first that this machine has. With CI set, only the first counts.")
            lines.append(f"  runtime: [{', '.join(self.preferred)}]")
        else:
            lines.append("  runtime: host")
        lines.append("  timeout: 30m")
        if self.setup:
            lines += _entry("setup", self.setup, "Runs once, into a snapshot that the cells share.")
        for title, sections in (("runtimes", self.runtimes), ("suites", self.suites)):
            lines += ["", f"{title}:"]
            for section in sections:
                lines += _entry(section.name, section.settings, section.comment)
        return "\n".join(lines) + "\n"


def _entry(key: str, value: Any, comment: str) -> list[str]:
    text = yaml.safe_dump({key: value}, sort_keys=False, allow_unicode=True, width=math.inf)
    first, *rest = text.removesuffix("\n").split("\n")
    return [f"  {line}" for line in (f"{first} # {comment}", *rest)]
