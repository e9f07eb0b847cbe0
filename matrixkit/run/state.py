"""The life of one cell, as a pure function. The scheduler feeds it events and performs its actions.

    PREPARING -> QUEUED -> RUNNING -> COLLECTING -> DONE
                   ^                      |
                   +------ BACKOFF <------+

A cell with `needs` is BLOCKED until those have passed, before or after PREPARING. It then goes
through PREPARING and STAGING. A cancelled cell is DONE at once if it waits, and goes through
STOPPING if it runs.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum, auto

from msgspec import Struct, structs

from matrixkit.model.result import Attempt, Outcome, Status
from matrixkit.prepare.tasks import backoff

# With the last look for containers and the summary, this keeps an ending within 7 s.
STOP_SECONDS = 4.8
# Most sandboxes close sooner than this, and their cells then end before the next one starts.
EARLY_RELEASE_SECONDS = 0.1
# Longer for a cell that others need, as one of those may well be the best use of its devices.
HANDOVER_SECONDS = 1.0
CUT_SHORT = "its artifacts are incomplete: the run was stopped"


class State(Enum):
    BLOCKED = auto()
    PREPARING = auto()
    STAGING = auto()
    QUEUED = auto()
    RUNNING = auto()
    COLLECTING = auto()
    BACKOFF = auto()
    STOPPING = auto()
    DONE = auto()


WAITING = (State.BLOCKED, State.PREPARING, State.STAGING, State.QUEUED, State.BACKOFF)


@dataclass(frozen=True)
class CellRun:
    retries: int
    infra_retries: int
    state: State = State.PREPARING
    attempts: tuple[Attempt, ...] = ()
    # The attempt under way, as far as it is known: `missing` until it has been judged.
    current: Attempt | None = None
    started_at: float = 0.0
    holds_allocation: bool = False
    # When its one timer is due.
    deadline: float | None = None
    # The outcomes that came with `Cancelled` and `Unhealthy`.
    cancelled: Outcome | None = None
    unhealthy: Outcome | None = None
    has_inputs: bool = False
    waits_for_needs: bool = False
    is_needed: bool = False

    @property
    def failures(self) -> list[Outcome]:
        """The outcomes of the attempts in which the code was at fault."""
        return [each.outcome for each in self.attempts if each.outcome.status.is_failure]


class Event(Struct, frozen=True):
    """Something that happened to a cell."""


class Prepared(Event, frozen=True):
    """A slot has its snapshot."""


class CannotStart(Event, frozen=True):
    """Its set-up or a cell that it needs did not pass, or the machine refused its request."""

    outcome: Outcome
    setup_log: str | None = None


class NeedsPassed(Event, frozen=True):
    """All the cells that it needs have passed. If one does not, it gets `CannotStart`."""


class Staged(Event, frozen=True):
    """Its machine has its inputs."""


class MachineReplaced(Event, frozen=True):
    """Its machine was taken away, and set-up starts again on another."""


class Allocated(Event, frozen=True):
    """It has its devices and a slot."""

    attempt: Attempt


class Judged(Event, frozen=True):
    """Its processes are gone and it has a verdict. Its artifacts are still to be copied."""

    attempt: Attempt
    may_release_early: bool = False


class Closed(Event, frozen=True):
    """The attempt is over, whether it was judged or lost."""

    attempt: Attempt
    jitter: float = 1.0


class TimerDue(Event, frozen=True):
    """A timer that was set for it is due. One that is out of date has no effect."""


class Cancelled(Event, frozen=True):
    """The run is stopping."""

    outcome: Outcome


class Unhealthy(Event, frozen=True):
    """Another cell found a fault in a part of the machine that this one needs."""

    outcome: Outcome


class Action(Struct, frozen=True):
    """Something for the scheduler to do for a cell."""


class Prepare(Action, frozen=True):
    """Have its snapshot built, and send `Prepared` or `CannotStart`."""


class Stage(Action, frozen=True):
    """Bring its inputs to its machine, and send `Staged` or `CannotStart`."""


class Enqueue(Action, frozen=True):
    """Ask for its devices, in its old place if it had one."""


class Withdraw(Action, frozen=True):
    """Undo `Prepare` and `Enqueue`."""


class Start(Action, frozen=True):
    """Run the attempt. Send `Judged` if it gets that far, and then `Closed`."""


class Release(Action, frozen=True):
    # If not, a container that could not be removed keeps the devices from other jobs.
    processes_are_gone: bool


class SetTimer(Action, frozen=True):
    deadline: float


class AnnounceFinishing(Action, frozen=True):
    pass


class AnnounceRetry(Action, frozen=True):
    attempt: Attempt


class Finish(Action, frozen=True):
    outcome: Outcome
    setup_log: str | None = None


Step = tuple[CellRun, list[Action]]


def begin(cell: CellRun, *, prepares_early: bool = True) -> Step:
    """Give a new cell's first state and actions. Set-up may begin while it waits for its needs."""
    if cell.waits_for_needs and not prepares_early:
        return replace(cell, state=State.BLOCKED), []
    return cell, [Prepare()]


def transition(cell: CellRun, event: Event, now: float) -> Step:
    """Give the cell's next state, and the actions that lead there."""
    if cell.state is State.DONE:
        return cell, []
    if isinstance(event, TimerDue) and (cell.deadline is None or now < cell.deadline):
        return cell, []
    if cell.state in WAITING:
        return _while_waiting(cell, event, now)
    return _while_running(cell, event, now)


def _while_waiting(cell: CellRun, event: Event, now: float) -> Step:
    match cell.state, event:
        case State.BLOCKED, NeedsPassed():
            return replace(cell, state=State.PREPARING, waits_for_needs=False), [Prepare()]
        case State.PREPARING, NeedsPassed():
            return replace(cell, waits_for_needs=False), []
        case State.PREPARING, Prepared() if cell.waits_for_needs:
            return replace(cell, state=State.BLOCKED), [Withdraw()]
        case State.PREPARING, Prepared() if cell.has_inputs:
            return replace(cell, state=State.STAGING), [Withdraw(), Stage()]
        case (
            (State.PREPARING, Prepared()) | (State.STAGING, Staged()) | (State.BACKOFF, TimerDue())
        ):
            return replace(cell, state=State.QUEUED, deadline=None), [Enqueue()]
        case State.QUEUED, Allocated(attempt):
            running = replace(
                cell, state=State.RUNNING, current=attempt, started_at=now, holds_allocation=True
            )
            return running, [Withdraw(), Start()]
        case _, MachineReplaced() if cell.state is not State.BLOCKED:
            return replace(cell, state=State.PREPARING, deadline=None), [Withdraw(), Prepare()]
        case _, CannotStart(outcome, setup_log):
            return _finish(cell, outcome, [Withdraw()], setup_log)
        case _, Cancelled(outcome) | Unhealthy(outcome):
            return _finish(cell, outcome, [Withdraw()])
    return cell, []


def _while_running(cell: CellRun, event: Event, now: float) -> Step:
    match cell.state, event:
        case State.RUNNING, Judged(attempt, may_release_early):
            cell = replace(cell, state=State.COLLECTING, current=attempt)
            # Artifacts and a large container can take minutes, which need no device.
            if may_release_early and attempt.outcome.status.is_pass:
                seconds = HANDOVER_SECONDS if cell.is_needed else EARLY_RELEASE_SECONDS
                return _with_timer(cell, now + seconds)
            return cell, []
        case State.STOPPING, Judged(attempt):
            return replace(cell, current=attempt), []
        case State.COLLECTING, TimerDue():
            released = replace(cell, holds_allocation=False, deadline=None)
            return released, [Release(processes_are_gone=True), AnnounceFinishing()]
        case State.RUNNING | State.COLLECTING, Cancelled(outcome):
            stopping = replace(cell, state=State.STOPPING, cancelled=outcome)
            return _with_timer(stopping, now + STOP_SECONDS)
        case State.STOPPING, TimerDue():
            return _abandon(cell, now)
        case _, Unhealthy(outcome):
            return replace(cell, unhealthy=outcome), []
        case _, Closed(attempt, jitter):
            return _close(cell, attempt, jitter, now)
    return cell, []


def _close(cell: CellRun, attempt: Attempt, jitter: float, now: float) -> Step:
    assert cell.current
    actions: list[Action] = []
    if cell.holds_allocation:
        # A job that passed was seen to end, whatever became of its container's files.
        actions.append(Release(processes_are_gone=cell.current.outcome.status.is_pass))
    cell = replace(cell, attempts=(*cell.attempts, attempt), current=None, holds_allocation=False)
    outcome = attempt.outcome
    if outcome.status is Status.CANCELLED:
        return _finish(cell, cell.cancelled or outcome, actions)
    if outcome.status is Status.ERROR and cell.unhealthy:
        return _finish(cell, cell.unhealthy, actions)
    delay = _retry_delay(cell)
    if delay is None or cell.cancelled or cell.unhealthy:
        return _finish(cell, outcome, actions)
    cell, timer = _with_timer(replace(cell, state=State.BACKOFF), now + delay * jitter)
    return cell, [*actions, AnnounceRetry(attempt), *timer]


def _retry_delay(cell: CellRun) -> float | None:
    """The seconds until the next attempt. None if the last one is final."""
    last = cell.attempts[-1].outcome
    if last.status.is_failure and len(cell.failures) <= cell.retries:
        return 0.0
    if last.status.is_failure or not last.transient:
        return None
    faults = sum(attempt.outcome.transient for attempt in cell.attempts)
    if faults > cell.infra_retries:
        return None
    return backoff(faults - 1)


def _abandon(cell: CellRun, now: float) -> Step:
    """Keep the log, and any verdict, of an attempt whose worker did not come back in time.

    Its allocation is not released, so that other runs give its work time to end.
    """
    attempt = cell.current
    assert attempt
    if attempt.outcome.status is Status.MISSING:
        seconds = round(now - cell.started_at, 3)
        attempt = structs.replace(attempt, outcome=cell.cancelled, seconds=seconds)
    else:
        attempt = structs.replace(attempt, warnings=(*attempt.warnings, CUT_SHORT))
    cell = replace(cell, attempts=(*cell.attempts, attempt), current=None)
    return _finish(cell, attempt.outcome, [])


def _with_timer(cell: CellRun, deadline: float) -> Step:
    return replace(cell, deadline=deadline), [SetTimer(deadline)]


def _finish(
    cell: CellRun, outcome: Outcome, first: list[Action], setup_log: str | None = None
) -> Step:
    if outcome.status is Status.PASSED and len(cell.attempts) > 1:
        before = cell.attempts[-2].outcome
        outcome = structs.replace(
            outcome, status=Status.FLAKY, cause=before.cause, reason=before.reason
        )
    elif outcome.status in (Status.CANCELLED, Status.ERROR, Status.SKIPPED) and cell.failures:
        # A retry that never got an answer does not undo the failure that led to it.
        outcome = cell.failures[-1]
    elif outcome.status is Status.SKIPPED and len(cell.attempts) > 1:
        # The fault of the machine may well be why the tests now skip.
        outcome = cell.attempts[-2].outcome
    return replace(cell, state=State.DONE, deadline=None), [*first, Finish(outcome, setup_log)]
