"""Finding the first failing step of a sequence, in which some steps give no answer."""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum


class Answer(Enum):
    PASSES = "passes"
    FAILS = "fails"
    # Another failure may hide the one that is looked for, so it says no more than UNKNOWN does.
    OTHER_FAILURE = "fails in another way"
    UNKNOWN = "cannot be tried"


def bisect(steps: int, attempt: Callable[[int], Answer]) -> tuple[int, int]:
    """The last that passes and the first that fails, given that 0 passes and `steps` fails.

    They are neighbours unless those between them give no answer. Only so many of those are tried.
    """
    good, bad = 0, steps
    unknown: set[int] = set()
    while untried := [step for step in range(good + 1, bad) if step not in unknown]:
        if sum(good < step < bad for step in unknown) >= 2 * steps.bit_length():
            break
        step = _most_informative(untried, good, bad, unknown)
        match attempt(step):
            case Answer.PASSES:
                good = step
            case Answer.FAILS:
                bad = step
            case _:
                unknown.add(step)
    return good, bad


def _most_informative(untried: list[int], good: int, bad: int, unknown: set[int]) -> int:
    """Broken steps come in runs, so this is the one farthest from all that have been tried."""
    tried = [good, bad, *(step for step in unknown if good < step < bad)]
    return max(untried, key=lambda step: min(abs(step - other) for other in tried))
