"""What a run needs of a machine, wherever it is.

The scheduler's thread uses `name`, `cpus`, `leases`, and the `try_hold` and `release` of sites, so
those must never wait for a network. All else is called by workers, and may block.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeVar, runtime_checkable

from matrixkit.agent.granting import Lease, Request
from matrixkit.backends.resources import Allocation, Resources
from matrixkit.executors.protocol import Attachment, Executor
from matrixkit.model.result import Device
from matrixkit.model.settings import DeviceCount, Pool, Settings

T = TypeVar("T")


class Retrying(Protocol):
    def __call__(self, work: Callable[[], T], most: int) -> T:
        """Try again after transient errors, with growing pauses, and tell the user."""


@dataclass(frozen=True)
class BackendContext:
    """What a run, or `clean`, gives its machines."""

    root: Path
    state: Path
    run_id: str
    pools: Mapping[str, Pool]
    cancel: threading.Event
    note: Callable[[str], None]
    with_retries: Retrying
    # Has the scheduler look again now, rather than at its next tick. For any thread.
    wake: Callable[[], None]


class Devices(Protocol):
    """`Hardware` finds them by probing."""

    def resolve(self, settings: Settings, count: DeviceCount | None = None) -> Resources:
        """Asked for every cell before any starts. Raises NoHardwareError."""

    def attachment(self, devices: Sequence[Device]) -> Attachment: ...

    def variables(
        self, held: Allocation, resources: Resources, settings: Settings
    ) -> dict[str, str]: ...

    def facts(self, settings: Settings) -> dict[str, str]:
        """For the record. Asked once the cell's base is there."""

    def strangers(self) -> dict[str, str]:
        """Asked only while a cell waits for devices that have a UUID."""

    def state(self, devices: Sequence[Device]) -> str:
        """For the log of a cell that hangs."""


class Leases(Protocol):
    """As in `agent.ledger.Ledger`, except that an answer may come only at a later `turn`."""

    holders: set[str]
    others: dict[str, str]
    withheld: dict[str, str]
    unswept: set[str]
    # Goes into `Job.locks` of the job that gets the lease.
    alive: int

    @property
    def hindrance(self) -> str | None: ...

    def turn(
        self,
        requests: Sequence[Request],
        *,
        queueing: Collection[str] = (),
        with_port: Collection[str] = (),
        unready: Collection[str] = (),
    ) -> Lease | None:
        """A MachineError ends every job that waits on this machine."""

    def release(self, name: str) -> None: ...

    def withhold(self, name: str, new_name: str) -> None: ...

    def expect_containers(self) -> None: ...

    def swept(self, runs: Collection[str], *, answered: bool = True) -> None: ...

    def use_snapshot(self, snapshot_id: str) -> None: ...

    def publish(self) -> None: ...

    def snapshots_in_use(self) -> set[str]:
        """The one method here that may block."""


class Machine(Protocol):
    """Making one costs nothing. It is reached, or provisioned, when a worker first needs it."""

    name: str

    @property
    def hardware(self) -> Devices: ...

    @property
    def leases(self) -> Leases: ...

    @property
    def cpus(self) -> int:
        """How many cells without devices may run at once, unless `max_parallel` says."""

    def clock(self) -> float:
        """Seconds that count toward time limits. It may stand still, as during an outage."""

    def open_executor(self, *, containers: bool) -> Executor:
        """Raises UnavailableError if there is none of that kind."""

    def has_image(self, image_id: str) -> bool: ...

    def turn(self, name: str, cancel: threading.Event) -> AbstractContextManager[bool]:
        """Be the only one on the machine to work on `name`. Yields False if cancelled first."""

    def is_taken(self, name: str) -> bool:
        """Whether anyone has that turn."""

    def close(self) -> None:
        """Called last, however the run has ended, short of `kill -9`."""


@runtime_checkable
class Queueing(Protocol):
    """A machine that hands out its devices itself, to each attempt and step in its own time."""

    def allocate(
        self,
        name: str,
        resources: Resources,
        settings: Settings,
        seconds: float | None,
        waiting: Callable[[str], None],
    ) -> AbstractContextManager[Allocation]:
        """Wait for them, and tell `waiting` why. Raises StoppedError or MachineError."""
