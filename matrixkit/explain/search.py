"""The steps that every search for a culprit shares: bisecting states, and proving the result."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from matrixkit.explain.bisect import Answer, bisect
from matrixkit.explain.commits import Commits
from matrixkit.explain.failure_matching import is_same_failure, is_same_kind
from matrixkit.explain.state import State
from matrixkit.model.provenance import Packages
from matrixkit.model.result import Outcome

_log = logging.getLogger(__name__)
# Which side of a suspect runs next. No short cycle fits it, and neither does an outage that begins
# or ends along the way.
_SIDE_ORDER = (False, True, True, False, True, False)
_MOST_NAMED = 6


class NoCulpritError(Exception):
    pass


@dataclass(frozen=True)
class Trial:
    outcome: Outcome
    # What it had in fact. None if it did not get far enough to list them.
    packages: Packages | None = None
    # The versions that a set-up which failed was seen to fetch.
    fetched: dict[str, str] = field(default_factory=dict)
    # What was asked for and not had.
    gaps: tuple[str, ...] = ()

    @property
    def evidence(self) -> str:
        return self.outcome.reason or "it passed"


class TrialRunner(Protocol):
    def run(self, state: State, title: str) -> Trial: ...

    def judged(self, title: str, trial: Trial, answer: Answer) -> None: ...

    def commits(self, good: State, bad: State) -> Commits: ...


@dataclass
class Search:
    runner: TrialRunner
    # The recorded failure, which is the one to explain.
    failure: Outcome
    # How many times each side of a culprit must agree with itself.
    repeats: int
    # Off for a cell whose last words differ from one run to the next.
    compares_messages: bool = True
    trials: list[Trial] = field(default_factory=list)

    @property
    def last(self) -> Trial:
        return self.trials[-1]

    def attempt(self, state: State, title: str) -> Answer:
        self.trials.append(self.runner.run(state, title))
        answer = self.answer(self.last)
        _log.debug("%s: %s %s", title, answer.name, self.last.outcome)
        self.runner.judged(title, self.last, answer)
        return answer

    def answer(self, trial: Trial) -> Answer:
        outcome = trial.outcome
        if outcome.status.is_pass:
            return Answer.PASSES
        if (is_same_failure if self.compares_messages else is_same_kind)(outcome, self.failure):
            return Answer.FAILS
        ran = outcome.status.is_failure and outcome.cause != "setup"
        return Answer.OTHER_FAILURE if ran else Answer.UNKNOWN

    def first_bad(self, names: Sequence[str], attempt: Callable[[int], Answer]) -> int:
        """`attempt` tries the state after that many of the named steps."""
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
        """A trial of each side, once both have proved steady."""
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
        return seen[False][-1], seen[True][-1]
