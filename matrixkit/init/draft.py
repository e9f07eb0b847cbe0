"""The parts of a first config, and its text."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field
from typing import Any

_HEADER = "# 'matrixkit list' shows the cells, and 'matrixkit check' those that cannot fail.\n"
_PLAIN = re.compile(r"[A-Za-z0-9_](?:[\w ./=@+-]|:(?=\S))*(?<! )", re.ASCII)
_WIDTH = 100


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
        lines.append(f"  runtime: {_flow(self.preferred if self.preferred[1:] else 'host')}")
        lines.append("  timeout: 30m")
        if self.setup:
            lines.append("  setup: # Runs once, into a snapshot that the cells share.")
            for step in self.setup:
                first, *rest = _block(step, " " * 6) if isinstance(step, dict) else [_flow(step)]
                lines += [f"    - {first.lstrip()}", *rest]
        for title, parts in (("runtimes", self.runtimes), ("suites", self.suites)):
            lines += ["", f"{title}:"]
            for part in parts:
                lines.append(f"  {_flow(part.name)}: # {part.comment}")
                lines += _block(part.settings, "    ")
        return "\n".join(lines) + "\n"


def _block(settings: dict[str, Any], indent: str) -> list[str]:
    lines = []
    for name, value in settings.items():
        line = f"{indent}{name}: {_flow(value)}"
        if len(line) > _WIDTH and isinstance(value, dict):
            lines += [f"{indent}{name}:", *_block(value, f"{indent}  ")]
        elif len(line) > _WIDTH and isinstance(value, list):
            lines += [f"{indent}{name}:", *(f"{indent}  - {_flow(item)}" for item in value)]
        else:
            lines.append(line)
    return lines


def _flow(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name}: {_flow(each)}" for name, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_flow, value)) + "]"
    if isinstance(value, str) and _PLAIN.fullmatch(value):
        return value
    return json.dumps(value, ensure_ascii=not str(value).isprintable())
