"""How cells and their attempts end."""

from __future__ import annotations

from enum import Enum
from typing import Literal

from msgspec.structs import replace

from matrixkit.model.change import Change
from matrixkit.model.errors import BuildError, MachineError, MatrixkitError
from matrixkit.model.provenance import Provenance
from matrixkit.model.settings import Value
from matrixkit.model.testcases import PastTests, Tests


class Status(str, Enum):
    PASSED = "passed"
    """The first attempt passed."""
    FLAKY = "flaky"
    """A later attempt passed. This counts as a pass."""
    FAILED = "failed"
    """The code is at fault, in the script or in set-up."""
    TIMEOUT = "timeout"
    """It went over a time limit. This counts as the code's fault."""
    ERROR = "error"
    """The machine is at fault, so the result says nothing about the code."""
    SKIPPED = "skipped"
    """It has a `skip`, its hardware is not here, or all of its tests were skipped."""
    CANCELLED = "cancelled"
    """It was stopped or never started, after a signal, `-x` or a fault of the machine."""
    MISSING = "missing"
    """It was planned, but no result came back. The run was killed, or a shard is absent."""
    RUNNING = "running"
    """Only while the run is live: an attempt is under way."""
    WAITING = "waiting"
    """Only while the run is live: it waits for set-up, devices, a retry or its turn."""

    @property
    def is_pass(self) -> bool:
        return self in (Status.PASSED, Status.FLAKY)

    @property
    def is_failure(self) -> bool:
        """Whether the code is at fault."""
        return self in (Status.FAILED, Status.TIMEOUT)

    @property
    def is_red(self) -> bool:
        return self.is_failure or self is Status.ERROR

    @property
    def judges_code(self) -> bool:
        """Whether the cell's code was tried, and passed or failed."""
        return self.is_pass or self.is_failure


UNFINISHED = (Status.RUNNING, Status.WAITING)
UNANSWERED = (Status.CANCELLED, Status.MISSING, *UNFINISHED)
PAST_RUNS = 10
Trend = Literal["new", "still", "fixed"]


def trend(now: Status, before: Status | None) -> Trend | None:
    was_red = before is not None and before.is_red
    if now.is_red:
        return "still" if was_red else "new"
    return "fixed" if now.is_pass and was_red else None


class FailedCommand(Value, frozen=True, kw_only=True):
    # From the project root. None for a script that is written in the config.
    script: str | None = None
    line: int
    # As it is written, with its variables not expanded.
    text: str
    # The place of the call, if it is in a function that is called from several.
    called_from: str | None = None

    @property
    def place(self) -> str:
        own = f"{self.script}, line {self.line}" if self.script else f"line {self.line}"
        return f"{own}, called from {self.called_from}" if self.called_from else own


class Outcome(Value, frozen=True, kw_only=True):
    status: Status
    cause: str | None = None
    reason: str | None = None
    # The part of the reason that says what went wrong, where the rest says in which place.
    detail: str | None = None
    fix: str | None = None
    exit_code: int | None = None
    # Another try may well succeed.
    transient: bool = False
    # Cells that need the same hardware would end the same way.
    sick: bool = False
    # Where the first error was raised. A frame reads "train.py:52 in step".
    rank: int | None = None
    frame: str | None = None
    command: FailedCommand | None = None
    # The lines around the evidence, masked.
    excerpt: tuple[str, ...] = ()
    # Of several, the one that it is about.
    worker: int | None = None

    def naming_worker(self) -> Outcome:
        """Begin the reason with the worker. That is done last, as the judge reads reasons too."""
        if self.worker is None or not self.reason:
            return self
        reason = f"worker {self.worker}: {self.reason}"
        return replace(self, reason=reason, detail=self.detail or self.reason)

    @property
    def reason_without_worker(self) -> str:
        return (self.reason or "").removeprefix(f"worker {self.worker}: ")

    @classmethod
    def of_error(cls, error: MatrixkitError) -> Outcome:
        if isinstance(error, SetupError):
            return error.outcome
        if not isinstance(error, MachineError):
            # Such as a Dockerfile's failing instruction, or arguments that docker-py refuses.
            detail = error.detail if isinstance(error, BuildError) else error.problem
            return cls(
                status=Status.FAILED,
                cause="setup",
                reason=error.problem,
                detail=detail,
                fix=error.fix,
            )
        return cls(
            status=Status.ERROR,
            cause=error.cause,
            reason=error.problem,
            fix=error.fix,
            transient=error.transient,
        )

    @classmethod
    def cancelled(cls, reason: str) -> Outcome:
        return cls(status=Status.CANCELLED, reason=reason)


class SetupError(MatrixkitError):
    """A set-up step did not pass."""

    def __init__(self, outcome: Outcome) -> None:
        super().__init__(outcome.reason or "set-up failed", outcome.fix)
        self.outcome = outcome
        self.transient = outcome.transient


class Device(Value, frozen=True, kw_only=True):
    pool: str
    # As the machine's own tools show it.
    id: str
    uuid: str | None = None
    model: str | None = None
    memory_mib: int | None = None
    driver: str | None = None

    @property
    def resource(self) -> str:
        """Its name in leases. A GPU's index can change; its UUID cannot."""
        return f"{self.pool}:{self.uuid or self.id}"


PartStatus = Literal["passed", "failed", "timeout", "skipped"]


class Part(Value, frozen=True, kw_only=True):
    """How one of an attempt's steps or services, or its teardown, ended."""

    name: str
    status: PartStatus
    exit_code: int | None = None
    seconds: float = 0.0
    reason: str | None = None
    # The log that has its output, and the bytes there. A service has a log of its own.
    log: str | None = None
    log_start: int = 0
    log_end: int = 0
    # Of a service: how long it took to be ready.
    ready_seconds: float | None = None
    # Of a step on several workers: its bytes in the log of each one that began it.
    worker_bytes: dict[int, tuple[int, int]] = {}


class Stack(Value, frozen=True, kw_only=True):
    """Where a Python process was when its time ran out. The log has all of its threads."""

    # Such as "rank 1" or "process 412".
    process: str
    # Innermost first, each as "train.py:52 in step".
    frames: tuple[str, ...]
    # The innermost frame in the user's code.
    own_frame: str | None = None


class Attempt(Value, frozen=True, kw_only=True):
    outcome: Outcome
    started: float
    seconds: float
    devices: tuple[Device, ...] = ()
    # Paths are from the record folder.
    log: str
    artifacts: str | None = None
    packages: str | None = None
    metrics: dict[str, float] = {}
    warnings: tuple[str, ...] = ()
    steps: tuple[Part, ...] = ()
    services: tuple[Part, ...] = ()
    teardown: Part | None = None
    tests: Tests | None = None
    stacks: tuple[Stack, ...] = ()
    # The file with each point of its metrics.
    curves: str | None = None


class RunStamp(Value, frozen=True, kw_only=True):
    """What a cell's history keeps of a run, whose record may be gone or on another machine."""

    # Its first 12 digits.
    commit: str | None = None
    # Whether tracked files had uncommitted edits.
    edited: bool = False
    # What the shards of one run have in common. None for a run that was not split.
    batch: str | None = None


class Past(Value, frozen=True, kw_only=True):
    """How a cell ended in one run."""

    run_id: str
    status: Status
    # Of the last attempt.
    seconds: float = 0.0
    metrics: dict[str, float] = {}
    tests: PastTests | None = None
    stamp: RunStamp | None = None


class Result(Value, frozen=True, kw_only=True):
    id: str
    outcome: Outcome
    attempts: tuple[Attempt, ...] = ()
    runtime: str | None = None
    image: str | None = None
    snapshot: str | None = None
    # The log of the image build or set-up step that kept the cell from starting.
    setup_log: str | None = None
    machine: str | None = None
    # Whether its quarantine was in force when it ran.
    quarantined: bool = False
    trend: Trend | None = None
    run_id: str | None = None
    # Oldest first.
    past: tuple[Past, ...] = ()
    provenance: Provenance | None = None
    # About the cell as a whole. Attempts have their own.
    remarks: tuple[str, ...] = ()
    stamp: RunStamp | None = None
    # From `run --blame`. The reason gives the evidence, or says why there is no culprit.
    culprit: Change | None = None
    culprit_reason: str | None = None

    @property
    def history(self) -> tuple[Past, ...]:
        """Its past, and this run if that gave an answer."""
        if not (self.status.is_pass or self.status.is_red):
            return self.past
        seconds = self.attempts[-1].seconds if self.attempts else 0.0
        now = Past(
            run_id=self.run_id or "",
            status=self.status,
            seconds=seconds,
            metrics=self.metrics,
            tests=PastTests.of(self.tests) if self.tests else None,
            stamp=self.stamp,
        )
        return (*self.past, now)

    @property
    def is_excused(self) -> bool:
        return self.quarantined and self.status.is_failure

    @property
    def is_red(self) -> bool:
        """Unlike `Status.is_red`, not so for a failure that a quarantine excuses."""
        return self.status.is_red and not self.is_excused

    @property
    def is_untested(self) -> bool:
        """Whether it ran, and is skipped because all of its tests were."""
        return self.status is Status.SKIPPED and bool(self.attempts)

    @property
    def metrics(self) -> dict[str, float]:
        return self.attempts[-1].metrics if self.attempts else {}

    @property
    def deciding_attempt(self) -> Attempt | None:
        """The attempt that gave the outcome. A later one may have got no answer."""
        alike = [attempt for attempt in self.attempts if attempt.outcome == self.outcome]
        return (alike or self.attempts)[-1] if self.attempts else None

    @property
    def tests(self) -> Tests | None:
        return self.deciding_attempt.tests if self.deciding_attempt else None

    @property
    def status(self) -> Status:
        return self.outcome.status

    @property
    def seconds(self) -> float:
        return sum(attempt.seconds for attempt in self.attempts)

    @property
    def log(self) -> str | None:
        return self.attempts[-1].log if self.attempts else self.setup_log

    @property
    def warnings(self) -> list[str]:
        of_attempts = (text for attempt in self.attempts for text in attempt.warnings)
        return list(dict.fromkeys([*of_attempts, *self.remarks]))
