"""What `doctor` sees."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from matrixkit.backends.resources import NoHardwareError
from matrixkit.model.errors import MatrixkitError, UnavailableError


class State(Enum):
    FINE = auto()
    DOUBTFUL = auto()
    BROKEN = auto()
    # A list of runtimes passes over these two.
    ABSENT = auto()
    NO_HARDWARE = auto()


@dataclass(frozen=True)
class Sign:
    area: str
    text: str
    state: State = State.FINE
    fix: str | None = None

    @property
    def is_absence(self) -> bool:
        return self.state in (State.ABSENT, State.NO_HARDWARE)

    @classmethod
    def of(cls, seen: Sequence[str]) -> Sign:
        """From `probe`."""
        area, text, state, fix = seen
        return cls(area, text, State[state], fix or None)

    def on(self, machine: str) -> Sign:
        return replace(self, text=f"on {machine}: {self.text}")

    @classmethod
    def of_error(cls, area: str, error: MatrixkitError) -> Sign:
        if isinstance(error, NoHardwareError):
            fix = "use a machine that has it, or rehearse on CPUs with --set accelerator=none"
            return cls(area, error.problem, State.NO_HARDWARE, error.fix or fix)
        state = State.ABSENT if isinstance(error, UnavailableError) else State.BROKEN
        return cls(area, error.problem, state, error.fix or "correct that, and look again")
