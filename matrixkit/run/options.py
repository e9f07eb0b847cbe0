"""How a run was asked for."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matrixkit.config.lock import Lock
    from matrixkit.record.store import RunStore
    from matrixkit.run.debug_shell import DebugShell
    from matrixkit.source.tree import Tree


class ShellMode(Enum):
    INSTEAD = "--shell"
    ON_FAILURE = "--shell-on-failure"


@dataclass(frozen=True)
class Replay:
    """What a recorded cell runs with, in place of today's source and lock file."""

    of_run: str
    tree: Tree
    pins: Lock
    notes: tuple[str, ...]


@dataclass(frozen=True)
class RunOptions:
    max_parallel: int | None = None
    fail_fast: bool = False
    fresh: bool = False
    require_hardware: bool = False
    clear_caches: tuple[str, ...] = ()
    output: Path | None = None
    replay: Replay | None = None
    # For runs that are not to be among the project's own.
    store: RunStore | None = None
    shell: ShellMode | None = None
    # Who uses that shell.
    debug_shell: DebugShell | None = None
