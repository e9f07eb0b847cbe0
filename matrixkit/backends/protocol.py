"""Where a job runs: `Backend` and `Machine`, and the values that they take.

Subclass a protocol to get its defaults. docs/architecture.md shows how to add a back end.
"""

from __future__ import annotations

import threading
import time
from abc import abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from enum import Enum, auto
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, TypeVar

from msgspec import Struct

from matrixkit.agent.threads import parallel_map
from matrixkit.backends.hub_cache import CachedModel
from matrixkit.backends.hub_view import Ref
from matrixkit.backends.resources import Allocation, NoHardwareError, Resources
from matrixkit.executors.protocol import Attachment, Executor, Registry, StartTask
from matrixkit.executors.running import Orphan
from matrixkit.model.errors import MachineError, MatrixkitError, UnavailableError
from matrixkit.model.result import Device
from matrixkit.model.settings import DeviceCount, Pool, Settings

if TYPE_CHECKING:
    from matrixkit.plan.project import Project

T = TypeVar("T")


class Retrying(Protocol):
    def __call__(self, work: Callable[[], T], most: int) -> T:
        """Try again after transient errors, with growing pauses, and tell the user."""


class BackendContext(Struct, frozen=True):
    """What a run, or another command, gives its back ends."""

    root: Path
    state: Path
    run_id: str
    pools: Mapping[str, Pool]
    cancel: threading.Event
    # Tells the user something once: now, and again in the summary.
    note: Callable[[str], None]
    with_retries: Retrying
    # Has the scheduler poll now, rather than at its next tick. For any thread.
    wake: Callable[[], None]
    # The folder of the run's record. Other commands have none.
    record: Path | None = None
    registry: Registry | None = None


@dataclass(frozen=True)
class AllocationRequest:
    name: str
    resources: Resources
    # Requests of one group can start at the same moments, and are refused together.
    group: Hashable
    # How long the job is expected to take, if earlier runs say.
    seconds: float | None = None
    busy_timeout: float | None = None
    in_container: bool = False
    # If false, the run could not start the job now, so it must not be granted.
    ready: bool = True
    # Whether it goes ahead of the run's own worse requests, however long those have waited.
    overtakes: bool = False


class Waiting(Struct, frozen=True):
    """Why a request is not granted yet, for the user."""

    name: str
    reason: str


class Refusal(Struct, frozen=True):
    """A request, and the rest of its group, will never be granted."""

    name: str
    error: MachineError


Answer = Allocation | Waiting | Refusal


@dataclass(frozen=True)
class AttachedDevices:
    """An allocation's devices, ready for a job."""

    devices: tuple[Device, ...]
    # Variables that a cell's `env` may replace.
    env: Mapping[str, str]
    attachment: Attachment
    # Gives their state, for the log of a job that hangs.
    describe: Callable[[], str]


class State(Enum):
    OK = auto()
    WARNING = auto()
    BROKEN = auto()
    # A list of runtimes passes over these two.
    UNAVAILABLE = auto()
    NO_HARDWARE = auto()


@dataclass(frozen=True)
class Diagnostic:
    """One fact about whether a cell could run, for `doctor`."""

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
        """Convert a result of `checks.probe`."""
        area, text, state, fix = result
        return cls(area, text, State[state], fix or None)

    @classmethod
    def from_error(cls, area: str, error: MatrixkitError) -> Diagnostic:
        if isinstance(error, NoHardwareError):
            fix = "use a machine that has it, or rehearse on CPUs with --set accelerator=none"
            return cls(area, error.problem, State.NO_HARDWARE, error.fix or fix)
        state = State.UNAVAILABLE if isinstance(error, UnavailableError) else State.BROKEN
        return cls(area, error.problem, state, error.fix or "correct that, and look again")


class HubCache(Protocol):
    """The Hub cache of a machine whose jobs cannot see this one's."""

    def add(self, model: CachedModel, source: Path, start: StartTask, limit: float | None) -> None:
        """Copy what it lacks of the model from the cache at `source`, within `limit` seconds."""

    def make_view(self, refs: Sequence[Ref]) -> str:
        """Do there what `hub_view.make_view` does."""


class Machine(Protocol):
    """One place with devices: a host, a cluster or a slice.

    Making one costs nothing; it is reached when a worker thread first needs it. The scheduler's
    thread uses `name`, `max_jobs`, `poll` and `release`, so those never block. All else may.
    """

    name: str
    # The names of all jobs that wait, kept current by their queue. `poll` is offered only some.
    queued: Collection[str] = ()
    # None if its jobs see this machine's. It is used once the cell's base is there.
    hub_cache: HubCache | None = None
    # Whether its jobs start from the registry, so that a cell's snapshot must be pushed first.
    pulls_snapshots: bool = False
    # If not, as in a cluster that can grow, `resolve` takes any number of devices to exist.
    knows_its_devices: bool = True

    @property
    def max_jobs(self) -> int:
        """How many cells without devices may run at once, unless `max_parallel` says."""

    def clock(self) -> float:
        """Seconds that count toward time limits. It may stand still, as during an outage."""
        return time.monotonic()

    def resolve(self, settings: Settings, count: DeviceCount | None = None) -> Resources:
        """Say what a cell needs here, or a set-up step of it that names its own `count`.

        It is asked for every cell before any starts. Raises NoHardwareError.
        """

    def facts(self, settings: Settings) -> dict[str, str]:
        """Describe the machine for the record. It is asked once the cell's base is there."""
        return {}

    def poll(self, requests: Sequence[AllocationRequest]) -> list[Answer]:
        """Grant at most one of the requests, which come best first, and explain the others.

        It is called at each tick, and again after each grant. A MachineError refuses them all.
        """

    def release(self, name: str, orphans: Sequence[Orphan] = ()) -> None:
        """Withdraw a request, or free an allocation once the job's `orphans` are gone."""

    def attach(
        self,
        allocation: Allocation,
        settings: Settings,
        time_limit: float | None,
        waiting: Callable[[str], None],
    ) -> AbstractContextManager[AttachedDevices]:
        """Make the allocation ready for jobs. A machine with a queue of its own waits in it here.

        `waiting` tells the user why. A set-up step without devices comes with an allocation that
        `poll` has not seen. Raises StoppedError or MachineError.
        """

    def executor(self, *, containers: bool) -> Executor:
        """Open an executor. Raises UnavailableError if there is none of that kind."""

    def lock(self, name: str, cancel: threading.Event) -> AbstractContextManager[bool]:
        """Be the only one on the machine to work on `name`. Yields False if cancelled first."""

    def is_locked(self, name: str) -> bool: ...

    def pin(self, snapshot_id: str) -> None:
        """Keep every run on the machine from removing the snapshot, while this one lasts."""

    def pinned(self) -> set[str]:
        """List the snapshots that this run or another has pinned."""

    def close(self) -> None:
        """Let go of the machine. Its back end calls this last."""


class Backend(Protocol):
    """One kind of machine. A run makes each back end that it uses once, from a `BackendContext`.

    Making one does no I/O, since `doctor` makes them too.
    """

    # Whether its machines exist only while cells need them, so that none can be asked in advance.
    on_demand: bool = False

    def machine(self, settings: Settings) -> Machine:
        """Get the machine that the settings name: the same each time, unless it was taken away."""

    def expect(self, settings: Settings) -> None:
        """Hear of a cell that the run may start: at once, or when what it needs has passed."""
        return

    def finished(self, settings: Settings) -> None:
        """Hear that one of those cells has its result."""
        return

    def check(self, settings: Settings) -> Iterable[Diagnostic]:
        """Tell `doctor` whether the cell could run, changing nothing. Every cell is asked about."""
        return ()

    def clean(self, project: Project, *, dry_run: bool) -> Iterable[str]:
        """Remove what no executor can, such as forgotten VMs, and name each thing as it goes."""
        return ()

    def close(self) -> None:
        """Let go of all machines. It is called however the run has ended, short of `kill -9`."""


class StaticBackend(Backend):
    """A back end with one lasting machine for each value of its setting."""

    def __init__(self, context: BackendContext) -> None:
        self.context = context
        self._machines: dict[Hashable, Machine] = {}

    @abstractmethod
    def make_machine(self, settings: Settings) -> Machine: ...

    def machine(self, settings: Settings) -> Machine:
        options = settings.backend_options
        if options not in self._machines:
            self._machines[options] = self.make_machine(settings)
        return self._machines[options]

    def close(self) -> None:
        parallel_map(self._machines.values(), lambda machine: machine.close())
