"""Expected errors. Each names its cause and, where there is one, the fix."""

from __future__ import annotations

from collections.abc import Iterable
from difflib import get_close_matches
from enum import IntEnum


class ExitCode(IntEnum):
    GREEN = 0
    FAILED = 1
    USAGE = 2
    NO_VERDICT = 3
    INTERRUPTED = 130


class MatrixkitError(Exception):
    exit_code = ExitCode.NO_VERDICT

    def __init__(self, problem: str, fix: str | None = None) -> None:
        super().__init__(problem)
        self.problem = problem
        self.fix = fix
        # The log of the pull, build or step that it ended, from the record folder.
        self.log: str | None = None


class UsageError(MatrixkitError):
    """Bad arguments, config or environment. Nothing has run."""

    exit_code = ExitCode.USAGE


class SettingError(UsageError):
    """Settings do not fit together. Whoever knows where `key` was written adds that place."""

    def __init__(self, key: str, problem: str, fix: str) -> None:
        super().__init__(problem, fix)
        self.key = key


class MachineError(MatrixkitError):
    """The machine's fault, not the code's."""

    def __init__(
        self, problem: str, fix: str | None = None, *, cause: str, transient: bool = False
    ) -> None:
        super().__init__(problem, fix)
        self.cause = cause
        self.transient = transient


class UnavailableError(MachineError):
    """An engine or image does not exist here, so a list of runtimes may move on to the next."""


class LeftoverError(MachineError):
    """A dead run's container could not be ended. The engine itself works."""


class PreemptedError(MachineError):
    """A machine was taken away with its snapshots. Trying again takes another, and a new set-up."""

    def __init__(self, problem: str, fix: str) -> None:
        super().__init__(problem, fix, cause="preempted", transient=True)


class BuildError(MatrixkitError):
    """A Dockerfile's own instruction failed, which is the code's fault."""

    def __init__(
        self, problem: str, fix: str | None = None, *, detail: str | None = None, output: str = ""
    ) -> None:
        super().__init__(problem, fix)
        # The builder's own words, if the problem quotes them.
        self.detail = detail or problem
        # The end of what the failed instruction printed, masked.
        self.output = output


class StoppedError(Exception):
    """The work was told to stop before it finished."""


def suggest(word: str, known: Iterable[str]) -> str:
    """Suggest the fix for a name that is not among the known ones."""
    choices = sorted(known)
    by_lower_case = {choice.lower(): choice for choice in choices}
    if near := get_close_matches(word.lower(), by_lower_case, n=1):
        return f"did you mean {by_lower_case[near[0]]!r}?"
    return f"choose from {', '.join(choices)}" if choices else "define it first"
