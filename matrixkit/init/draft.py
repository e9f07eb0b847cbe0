"""The parts of a first config, and its text."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import yaml

from matrixkit.init.repository import parents
from matrixkit.model.text import one_line

_HEADER = "# 'matrixkit list' shows the cells, and 'matrixkit check' those that cannot fail."
_WIDTH = 100


@dataclass(frozen=True)
class Commented:
    value: Any
    comment: str


@dataclass
class Suite:
    comment: str
    settings: dict[str, Any]
    # Each discovered cell's id, with the script or folder that it runs.
    paths: dict[str, str] = field(default_factory=dict)
    runs_pytest: bool = False


@dataclass
class Draft:
    # What was seen in the repository, and the edits that are left for the user, in words.
    found: list[str] = field(default_factory=list)
    left: list[str] = field(default_factory=list)
    # What goes before a command, so that it runs in the project's environment.
    launcher: str = ""
    setup: list[Commented] = field(default_factory=list)
    runtimes: dict[str, Commented] = field(default_factory=dict)
    preferred: list[str] = field(default_factory=list)
    suites: dict[str, Suite] = field(default_factory=dict)
    overrides: dict[str, dict[str, Any]] = field(default_factory=dict)

    def override(self, cell_id: str, **settings: Any) -> None:
        self.overrides.setdefault(cell_id, {}).update(settings)

    def text(self) -> str:
        runtime: object = "host"
        if len(self.preferred) > 1:
            comment = "The first that this machine has. With CI set, only the first counts."
            runtime = Commented(self.preferred, comment)
        defaults = {"runtime": runtime, "timeout": "30m"}
        if self.setup:
            defaults["setup"] = self.setup
        suites = {name: Commented(s.settings, s.comment) for name, s in self.suites.items()}
        sections: dict[str, dict[str, Any]] = {
            "defaults": defaults,
            "runtimes": self.runtimes,
            "suites": suites,
            "overrides": dict(sorted(self.overrides.items())),
        }
        parts = ["\n".join(_entry(key, value, "")) for key, value in sections.items() if value]
        return "\n\n".join([_HEADER, *parts]) + "\n"


def step(commands: list[str], inputs: list[str] | None, comment: str, **more: Any) -> Commented:
    """Make a set-up step. Without `inputs` it sees all of the source."""
    settings: dict[str, Any] = {"run": commands[0] if len(commands) == 1 else commands}
    if inputs is not None:
        settings["inputs"] = [
            p for p in dict.fromkeys(inputs) if set(inputs).isdisjoint(parents(p))
        ]
    settings |= {key: value for key, value in more.items() if value}
    return Commented(settings, comment)


# PyYAML writes no comments, so it is given only the values that have none.
def _entry(key: str, value: Any, indent: str) -> Iterator[str]:
    if isinstance(value, Commented):
        yield f"{indent}# {one_line(value.comment)}"
        value = value.value
    start = f"{indent}{_inline(key)}:"
    if isinstance(value, dict):
        yield start
        for name, inner in value.items():
            yield from _entry(name, inner, f"{indent}  ")
    elif isinstance(value, list) and (key == "run" or not _fits(start, value)):
        yield start
        for item in value:
            yield from _item(item, f"{indent}  ")
    else:
        yield f"{start} {_inline(value)}"


def _item(item: Any, indent: str) -> Iterator[str]:
    if not isinstance(item, Commented):
        yield f"{indent}- {_inline(item)}"
    elif isinstance(item.value, dict):
        yield f"{indent}# {one_line(item.comment)}"
        first, *rest = (line for pair in item.value.items() for line in _entry(*pair, ""))
        yield f"{indent}- {first}"
        yield from (f"{indent}  {line}" for line in rest)
    else:
        yield f"{indent}- {_inline(item.value)}  # {one_line(item.comment)}"


def _fits(start: str, items: list[Any]) -> bool:
    is_plain = all(isinstance(item, str) for item in items)
    return is_plain and len(start) + len(_inline(items)) < _WIDTH


def _inline(value: Any) -> str:
    texts = value if isinstance(value, list) else [value]
    text = yaml.safe_dump(
        value,
        default_flow_style=True,
        # Only these quotes keep a line break on one line.
        default_style=None if all(str(each).isprintable() for each in texts) else '"',
        allow_unicode=True,
        width=math.inf,
    )
    return text.removesuffix("\n").removesuffix("\n...")
