"""One thing to run."""

from __future__ import annotations

from matrixkit.model.defect import Defect
from matrixkit.model.errors import UsageError
from matrixkit.model.settings import Settings, Value

NO_RUNNER = "none"


class Cell(Value, frozen=True, kw_only=True):
    id: str
    suite: str
    path: str | None = None
    matrix: dict[str, str] = {}
    settings: Settings
    # The same cell on the later runtimes of a preference list.
    fallbacks: tuple[Settings, ...] = ()
    # Why it fails without being started, such as an absent script.
    defect: str | None = None
    # The ids that the patterns of its `needs` match.
    needs: tuple[str, ...] = ()
    # The runner of the cells that it is connected with, if that is not its own.
    shared_runner: str | None = None

    @property
    def variants(self) -> tuple[Settings, ...]:
        return (self.settings, *self.fallbacks)

    @property
    def script_defect(self) -> Defect | None:
        """`defect` as a value, for code that decides on it."""
        return Defect.parse(self.defect) if self.defect else None

    @property
    def runner(self) -> str:
        return self.shared_runner or self.settings.runner or NO_RUNNER

    @property
    def never_starts(self) -> bool:
        """Whether it would start on none of its runtimes."""
        return bool(self.defect) or all(each.skip for each in self.variants)

    def settings_on(self, runtime_name: str | None) -> Settings:
        """Give the settings of the runtime that a result names, or else those of its first."""
        named = (each for each in self.variants if each.runtime_name == runtime_name)
        return next(named, self.settings)

    def refusal_error(self, settings: Settings) -> UsageError:
        problem, fix = settings.refusal
        return UsageError(f"{problem}, and {self.id} needs it", fix)

    @property
    def variables(self) -> dict[str, str]:
        """The variables that tell this cell from its neighbours."""
        found = {axis_variable(axis): value for axis, value in self.matrix.items()}
        found["MATRIXKIT_CELL"] = self.id
        if self.path is not None:
            found["MATRIXKIT_PATH"] = self.path
        return found


def axis_variable(axis: str) -> str:
    return "MATRIX_" + axis.upper().replace("-", "_")
