"""One fact about whether cells could run on a machine."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from matrixkit.backends.resources import NoHardwareError
from matrixkit.model.errors import MatrixkitError, UnavailableError


class State(Enum):
    OK = auto()
    WARNING = auto()
    BROKEN = auto()
    # A list of runtimes passes over these two.
    UNAVAILABLE = auto()
    NO_HARDWARE = auto()


@dataclass(frozen=True)
class Diagnostic:
    area: str
    text: str
    state: State = State.OK
    fix: str | None = None
    # Whether it is about the machine as a whole, like free space, and so is listed with no cell.
    general: bool = False

    @property
    def rules_out_runtime(self) -> bool:
        return self.state in (State.UNAVAILABLE, State.NO_HARDWARE) and not self.general

    def on(self, machine: str) -> Diagnostic:
        return replace(self, text=f"on {machine}: {self.text}")

    @classmethod
    def from_probe(cls, result: Sequence[str]) -> Diagnostic:
        area, text, state, fix = result
        return cls(area, text, State[state], fix or None)

    @classmethod
    def from_error(cls, area: str, error: MatrixkitError) -> Diagnostic:
        if isinstance(error, NoHardwareError):
            fix = "use a machine that has it, or rehearse on CPUs with --set accelerator=none"
            return cls(area, error.problem, State.NO_HARDWARE, error.fix or fix)
        state = State.UNAVAILABLE if isinstance(error, UnavailableError) else State.BROKEN
        return cls(area, error.problem, state, error.fix or "correct that, and look again")
