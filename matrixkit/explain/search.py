"""The steps that every search for a culprit shares: bisecting states, and proving the result."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Protocol

from matrixkit.explain.failure_matching import is_same_failure, is_same_kind
from matrixkit.explain.state import State
from matrixkit.model.provenance import Packages
from matrixkit.model.result import Outcome
from matrixkit.source.git import Commits

_log = logging.getLogger(__name__)
# Which side of a suspect runs next. No short cycle fits it, and neither does an outage that begins
# or ends along the way.
_SIDE_ORDER = (False, True, True, False, True, False)
_MOST_NAMED = 6


class Answer(Enum):
    PASSES = "passes"
    FAILS = "fails"
    # Another failure may hide the one that is looked for, so it says no more than UNKNOWN does.
    OTHER_FAILURE = "fails in another way"
    UNKNOWN = "cannot be tried"


class NoCulpritError(Exception):
    """Ends a search, with the reason that it can name no culprit."""


class WholeCellNeededError(Exception):
    """The failing tests end otherwise by themselves than in their cell."""


@dataclass(frozen=True)
class Trial:
    outcome: Outcome
    # What it had in fact. None if it did not get far enough to list them.
    packages: Packages | None = None
    # The versions that a set-up which failed was seen to fetch.
    fetched: dict[str, str] = field(default_factory=dict)
    # What was asked for and not had.
    gaps: tuple[str, ...] = ()
    needs_packages: dict[str, Packages | None] = field(default_factory=dict)

    def packages_of(self, need: str | None) -> Packages | None:
        """Return those of a cell that it needs, or else its own."""
        return self.packages if need is None else self.needs_packages.get(need)

    @property
    def evidence(self) -> str:
        return self.outcome.reason or "it passed"


class TrialRunner(Protocol):
    def run(self, state: State, title: str, only_tests: tuple[str, ...]) -> Trial: ...

    def judged(self, title: str, trial: Trial, answer: Answer) -> None: ...

    def commits(self, good: State, bad: State) -> Commits: ...


@dataclass
class Search:
    runner: TrialRunner
    # The recorded failure, which is the one to explain.
    failure: Outcome
    # How many times each side of a culprit must agree with itself.
    repeats: int
    # Off for a cell whose error message differs from one run to the next.
    compares_messages: bool = True
    # The failing tests, if trials run only those.
    only_tests: tuple[str, ...] = ()
    trials: list[Trial] = field(default_factory=list)

    @property
    def last(self) -> Trial:
        return self.trials[-1]

    def attempt(self, state: State, title: str, *, whole: bool = False) -> Answer:
        self.trials.append(self.runner.run(state, title, () if whole else self.only_tests))
        answer = self.answer(self.last)
        _log.debug("%s: %s %s", title, answer.name, self.last.outcome)
        self.runner.judged(title, self.last, answer)
        return answer

    def answer(self, trial: Trial) -> Answer:
        outcome = trial.outcome
        if outcome.status.is_pass:
            return Answer.PASSES
        is_same = is_same_failure if self.compares_messages else is_same_kind
        if is_same(outcome, self.failure):
            return Answer.FAILS
        ran = outcome.status.is_failure and outcome.cause != "setup"
        return Answer.OTHER_FAILURE if ran else Answer.UNKNOWN

    def first_bad(self, names: Sequence[str], attempt: Callable[[int], Answer]) -> int:
        """Bisect the named steps. `attempt(n)` tries the state after the first n of them."""
        good, bad = bisect(len(names), attempt)
        if bad - good > 1:
            suspects = ", ".join(names[good:bad])
            if bad - good > _MOST_NAMED:
                suspects = f"the {bad - good} from {names[good]} to {names[bad - 1]}"
            raise NoCulpritError(
                f"it is one of {suspects}, which cannot be told apart: "
                "before the last of them, the cell cannot be built or fails in another way"
            )
        return bad

    def confirm(self, before: State, after: State, name: str) -> tuple[Trial, Trial]:
        """Repeat both sides of a suspect until they prove steady. Returns a trial of each."""
        seen: dict[bool, list[Trial]] = {False: [], True: []}
        for is_after in _SIDE_ORDER * self.repeats:
            if len(seen[is_after]) == self.repeats:
                continue
            title = f"with {name}" if is_after else f"just before {name}"
            answer = self.attempt(after if is_after else before, title)
            if answer in (Answer.UNKNOWN, Answer.OTHER_FAILURE):
                raise NoCulpritError(
                    f"the search led to {name}, which is not proven: "
                    f"{title} the cell {answer.value} ({self.last.evidence})"
                )
            if (answer is Answer.FAILS) != is_after:
                raise NoCulpritError(
                    f"the cell is flaky: the search led to {name}, but {title} it {answer.value}"
                )
            seen[is_after].append(self.last)
        if self.only_tests:
            self._confirm_on_whole_cell(after, name)
        return seen[False][-1], seen[True][-1]

    def _confirm_on_whole_cell(self, state: State, name: str) -> None:
        if self.attempt(state, f"the whole cell with {name}", whole=True) is not Answer.FAILS:
            raise WholeCellNeededError(f"with {name}, the whole cell does not fail as they do")


def bisect(steps: int, attempt: Callable[[int], Answer]) -> tuple[int, int]:
    """Find the last step that passes and the first that fails. 0 passes, and `steps` fails.

    They are neighbours unless those between them give no answer. Only so many of those are tried.
    """
    good, bad = 0, steps
    unknown: set[int] = set()
    while untried := [step for step in range(good + 1, bad) if step not in unknown]:
        unanswered = [step for step in unknown if good < step < bad]
        if len(unanswered) >= 2 * steps.bit_length():
            break
        # Broken steps come in runs, so take the one farthest from all that have been tried.
        tried = [good, bad, *unanswered]
        step = max(untried, key=lambda step: min(abs(step - other) for other in tried))
        match attempt(step):
            case Answer.PASSES:
                good = step
            case Answer.FAILS:
                bad = step
            case _:
                unknown.add(step)
    return good, bad
