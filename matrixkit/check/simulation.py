"""One simulated run of a script: which launches fail in it, and what was seen on the way."""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import Enum

from matrixkit.check.budget import Budget
from matrixkit.check.programs import Role
from matrixkit.check.state import State
from matrixkit.model.syntax import Site, Source

# Any status that scripts are unlikely to treat as special.
FAILURE = 97


class Loss(Enum):
    """How a failure's status was first lost: what to say of the command, and the fix."""

    PIPE = (
        "is piped without pipefail, so only the last command's status counts",
        "add 'set -o pipefail' to the script, and run it with bash",
    )
    CARRIED_ON = (
        "can fail unnoticed: without -e, the script carries on",
        "add 'set -e' at the top of the script, or '|| exit' after the command",
    )
    IN_CONDITION = (
        "can fail unnoticed: -e is off in whatever is called from if, !, && or ||",
        "add '|| return' or '|| exit' after the command",
    )
    AND_LIST = (
        "can fail unnoticed: -e overlooks all but the last command of an && list",
        "put each command on its own line, or end the list with '|| exit'",
    )
    HANDLED = (
        "has its failure caught, and the script still exits 0",
        "end the handler with 'exit 1', or keep the status and exit with it at the end",
    )
    BACKGROUND = (
        "runs in the background, and nothing collects its status",
        'keep its id with pid=$!, then wait "$pid"',
    )
    BARE_WAIT = (
        "runs in the background, and a bare 'wait' always succeeds",
        'keep each id with pid=$!, then wait "$pid" for each',
    )
    SUBSTITUTION = (
        "runs inside $(...) in another command, which hides its status",
        "assign the output to a variable, on a line of its own",
    )


@dataclass(frozen=True)
class Launch:
    site: Site
    words: tuple[str, ...]
    role: Role
    retried: bool
    # The items of the loops around it, which tell one round from another.
    items: tuple[str, ...]


@dataclass
class Simulation:
    fails: Callable[[Launch], bool]
    budget: Budget
    launches: list[Launch] = field(default_factory=list)
    installs: bool = False
    may_have_unpacked: bool = False
    # The scripts that were entered, in order.
    sources: list[Source] = field(default_factory=list)
    # Whether it runs shell code that could not be found or followed.
    has_blind_spot: bool = False
    # Scripts that are called but cannot run, by the place of the call.
    absent: dict[Site, str] = field(default_factory=dict)
    # The names of files that it writes, fetches or looks for, and so may not expect to be there.
    touched: set[str] = field(default_factory=set)
    # Each script that was given arguments and read none.
    ignored_args: dict[str, tuple[str, ...]] = field(default_factory=dict)
    loss: tuple[Loss, Site] | None = None
    ends: list[State] = field(default_factory=list)

    def note_files(self, paths: Iterable[str]) -> None:
        self.touched.update(posixpath.basename(path) for path in paths if "*" not in path)

    def note_loss(self, states: list[State], how: Loss, site: Site) -> None:
        if self.loss is None and any(s.has_failed and s.status and not s.jump for s in states):
            self.loss = (how, site)

    @property
    def is_green(self) -> bool:
        """Whether every path exits 0. Of one with failures, only the paths that met one."""
        ends = [end for end in self.ends if end.has_failed] or self.ends
        return bool(ends) and not any(end.status for end in ends)
