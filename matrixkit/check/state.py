"""What is known about a shell at one point of one path through a script."""

from __future__ import annotations

import posixpath
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal, TypeVar

from tree_sitter import Node

from matrixkit.model.syntax import Source

# Stands for any text, inside a value that is otherwise known.
UNKNOWN = "\0"
_MAX_PATHS = 24

Text = str | tuple[str, ...]
Jump = Literal["exit", "return", "break", "continue"]
_Default = TypeVar("_Default")


@dataclass(frozen=True)
class State:
    # Read one with `variable`, which keeps `used_names` complete.
    variables: dict[str, Text]
    # Where the project's root is.
    workspace: str
    folder: str
    args: tuple[str, ...] = ()
    status: int = 0
    errexit: bool = False
    pipefail: bool = False
    jump: Jump | None = None
    # Whether the suspected launch has failed on this path.
    has_failed: bool = False
    # The variables that any path has read or set. All states from one start share this set.
    used_names: set[str] = field(default_factory=set, compare=False)

    def variable(self, name: str, default: _Default) -> Text | _Default:
        self.used_names.add(name)
        return self.variables.get(name, default)

    def with_status(self, status: int) -> State:
        return self if status == self.status else replace(self, status=status)

    def either_status(self) -> list[State]:
        return [self.with_status(0), self.with_status(1)]

    def with_truth(self, truth: bool | None) -> list[State]:
        return self.either_status() if truth is None else [self.with_status(int(not truth))]

    def with_variables(self, values: dict[str, Text]) -> State:
        # The old value decides whether this path has become the same as another.
        self.used_names.update(values)
        return replace(self, variables={**self.variables, **values})

    def with_result_of(self, child: State) -> State:
        """Take the status of another process, which is all that comes back from it."""
        return replace(self, status=child.status, has_failed=child.has_failed)

    def absolute(self, path: str) -> str:
        joined = posixpath.join(self.folder, path)
        return UNKNOWN if UNKNOWN in joined else posixpath.normpath(joined)

    def in_project(self, path: str) -> str | None:
        full = self.absolute(path)
        is_inside = f"{full}/".startswith(f"{self.workspace}/")
        return posixpath.relpath(full, self.workspace) if is_inside else None


@dataclass
class Process:
    """What is kept for a whole shell, whichever path it takes."""

    name: str
    exported: set[str]
    functions: dict[str, tuple[Source, Node]] = field(default_factory=dict)
    on_exit: Source | None = None
    reads_args: bool = False
    inherits_errexit: bool = False


@dataclass(frozen=True)
class Context:
    source: Source
    process: Process
    # In a condition, where `set -e` does not apply.
    tested: bool = False
    # In a loop that stops at the first success.
    retrying: bool = False
    # The current item of each enclosing `for`.
    items: tuple[str, ...] = ()
    # Inside a function, `$1` is not the script's.
    own_args: bool = True
    depth: int = 0


def distinct(states: Iterable[State]) -> list[State]:
    """Drop repeated states. Beyond a limit, also merge those that differ only in variables."""
    found: list[State] = []
    for state in states:
        if state not in found:
            found.append(state)
    if len(found) <= _MAX_PATHS:
        return found
    joined: dict[object, State] = {}
    for each in found:
        key = (each.args, each.folder, each.status, each.errexit, each.pipefail, each.jump)
        earlier = joined.get((key, each.has_failed), each)
        joined[key, each.has_failed] = merged(each, earlier)
    return list(joined.values())


def merged(state: State, other: State) -> State:
    ours, theirs = state.variables, other.variables
    differing = [name for name in {*ours, *theirs} if ours.get(name) != theirs.get(name)]
    return state.with_variables(dict.fromkeys(differing, UNKNOWN))


def number(text: str) -> int | None:
    digits = text.strip().removeprefix("-")
    return int(text) if digits.isascii() and digits.isdigit() and len(digits) < 19 else None
