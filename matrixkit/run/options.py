"""How a run was asked for."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

if TYPE_CHECKING:
    import threading
    from collections.abc import Mapping

    from matrixkit.agent.masking import Secrets
    from matrixkit.config.lock import Lock
    from matrixkit.executors.protocol import Sandbox
    from matrixkit.model.result import Outcome
    from matrixkit.model.shell import Script
    from matrixkit.record.store import RunStore
    from matrixkit.source.revision import Tree


class ShellMode(Enum):
    INSTEAD = "--shell"
    ON_FAILURE = "--shell-on-failure"


class Replay(Struct, frozen=True):
    """What a recorded cell runs with, in place of today's source and lock file."""

    of_run: str
    tree: Tree
    pins: Lock
    notes: tuple[str, ...]
    # By id, the outputs of the needed cells that are not run again.
    outputs: Mapping[str, Path]


class BlameRequest(Struct, frozen=True):
    """`run --blame`."""

    most: int
    seconds: float | None
    # Where the earlier results are, if not in the project's history.
    against: str | None


@dataclass(frozen=True)
class RunOptions:
    max_parallel: int | None = None
    fail_fast: bool = False
    fresh: bool = False
    # From `--fresh-once`: what was pushed under this id counts as built anew.
    fresh_id: str = ""
    # Whether it is `prepare --push`.
    pushes: bool = False
    # Whether it is a trial of `blame`.
    is_trial: bool = False
    # For such a trial: the node ids to which its cell's pytest is limited.
    only_tests: tuple[str, ...] = ()
    require_hardware: bool = False
    clear_caches: tuple[str, ...] = ()
    output: Path | None = None
    replay: Replay | None = None
    # For runs that are not to be among the project's own.
    store: RunStore | None = None
    blame: BlameRequest | None = None
    shell: ShellMode | None = None
    # Lets the user into a cell, after that outcome. Returns when the shell ends, or on the event.
    debug_shell: (
        Callable[[Sandbox, Script, Outcome | None, Secrets, threading.Event], None] | None
    ) = None
