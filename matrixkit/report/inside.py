"""What ran inside a cell's attempt: its services, steps and teardown, and its stacks."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable

from msgspec import Struct

from matrixkit.model.result import Part, Result, Stack, Status
from matrixkit.model.text import duration, some
from matrixkit.report import wording

_LIBRARY_FOLDER = re.compile(r"^/.*/python\d[\d.]*t?/")
_RANK = re.compile(r"rank (\d{1,9})")


class PartView(Struct, frozen=True):
    # `service`, `step` or `teardown`.
    kind: str
    part: Part

    @property
    def title(self) -> str:
        return self.kind if self.kind == "teardown" else f"{self.kind} {self.part.name}"

    @property
    def status(self) -> Status:
        return Status(self.part.status)

    @property
    def time(self) -> str:
        if self.status is Status.SKIPPED:
            return ""
        ready = self.part.ready_seconds
        return duration(self.part.seconds) + (f", ready in {duration(ready)}" if ready else "")

    @property
    def reason(self) -> str:
        code = self.part.exit_code
        return self.part.reason or (f"exit status {code}" if code and self.status.is_red else "")


def parts(result: Result) -> list[PartView]:
    """Return the parts of the attempt that gave the outcome, in the order in which they began."""
    attempt = result.deciding_attempt
    if attempt is None:
        return []
    found = [PartView("service", each) for each in attempt.services]
    found += [PartView("step", each) for each in attempt.steps]
    return [*found, PartView("teardown", attempt.teardown)] if attempt.teardown else found


def red_parts(result: Result) -> list[PartView]:
    return [view for view in parts(result) if view.status.is_red]


def deciding_part(result: Result) -> Part | None:
    """Return the step or service that the cell's reason is about."""
    reason = result.outcome.reason_without_worker
    named = (view.part for view in red_parts(result) if reason.startswith(f"{view.title}: "))
    return next(named, None)


def untold_parts(result: Result) -> list[PartView]:
    """Return the red parts that the cell's reason is not about."""
    deciding = deciding_part(result)
    return [view for view in red_parts(result) if view.part is not deciding]


class Standstill(Struct, frozen=True):
    """The processes that stood at one place when time ran out."""

    stacks: list[Stack]

    @property
    def who(self) -> str:
        names = [stack.process for stack in self.stacks]
        ranks = [int(match[1]) for name in names if (match := _RANK.fullmatch(name))]
        others = [name for name in names if not _RANK.fullmatch(name)]
        return ", ".join(filter(None, (wording.ranks(ranks), some(others, 3))))

    @property
    def frames(self) -> tuple[str, ...]:
        return self.stacks[0].frames

    @property
    def own_frame(self) -> str | None:
        return self.stacks[0].own_frame

    @property
    def place(self) -> str:
        """The frame in the user's code, and the innermost one if that is another."""
        innermost = self.frames[0] if self.frames else "an unknown place"
        if self.own_frame in (None, innermost):
            return innermost
        return f"{self.own_frame}, inside {_LIBRARY_FOLDER.sub('', innermost)}"


def standstills(result: Result) -> list[Standstill]:
    """Group equal stacks. Those in the user's code come first, and the odd one out leads them."""
    attempt = result.deciding_attempt
    groups: dict[Hashable, list[Stack]] = defaultdict(list)
    for stack in attempt.stacks if attempt else ():
        groups[stack.own_frame, stack.frames].append(stack)
    found = map(Standstill, groups.values())
    return sorted(found, key=lambda each: (each.own_frame is None, len(each.stacks)))


def main_standstills(result: Result) -> list[Standstill]:
    """Leave out launchers and helpers, if any process was in the user's code."""
    found = standstills(result)
    return [each for each in found if each.own_frame] or found
