"""What every executor offers. One contract test suite holds them all to it."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, runtime_checkable

from matrixkit.agent.log import Log
from matrixkit.agent.supervise import Process
from matrixkit.executors.artifacts import ArtifactWriter
from matrixkit.executors.file_times import Inputs
from matrixkit.model.shell import Script
from matrixkit.source.frozen import Files

if TYPE_CHECKING:
    from matrixkit.model.settings import Settings


@dataclass(frozen=True)
class Snapshot:
    """A base, or a parent snapshot with files laid on it and a step run in it."""

    id: str
    parent: str | None = None
    # How long its own step took.
    seconds: float = 0.0
    # Of a base image: when it was made, the reference by which another machine can pull it, and
    # the digests of the images that its Dockerfile starts from.
    created: float = field(default=0.0, compare=False)
    pullable: str | None = field(default=None, compare=False)
    bases: Mapping[str, str] = field(default_factory=dict, compare=False)


@dataclass(frozen=True)
class Stored:
    """A snapshot as retention sees it."""

    id: str
    parent: str | None
    last_used: float


def children_first(snapshots: Iterable[Stored]) -> list[Stored]:
    """The order in which they can be removed."""
    by_id = {each.id: each for each in snapshots}

    def depth(snapshot: Stored) -> int:
        return 1 + depth(by_id[snapshot.parent]) if snapshot.parent in by_id else 0

    return sorted(by_id.values(), key=depth, reverse=True)


@dataclass(frozen=True)
class Attachment:
    """How a job reaches the devices that it has leased."""

    env: Mapping[str, str] = field(default_factory=dict)
    # NVIDIA GPUs, by UUID.
    gpus: tuple[str, ...] = ()
    files: tuple[str, ...] = ()
    lock_memory: bool = False
    host_network: bool = False
    # For a process on the host alone, which sees every device that its variables do not hide.
    host_env: Mapping[str, str] = field(default_factory=dict)
    # The container runtime without which a container does not get the devices.
    runtime: str | None = None


@dataclass(frozen=True)
class HostInputs:
    """What a job borrows from the host, and what never enters a snapshot or its key."""

    env: Mapping[str, str] = field(default_factory=dict)
    # Variables that name a CA bundle, and its path on the host.
    ca_files: Mapping[str, Path] = field(default_factory=dict)
    hub_cache: Path | None = None
    # Token files that lie inside the Hub cache, from there.
    hub_tokens: tuple[str, ...] = ()
    # The folder in the cache that the job takes for the whole.
    hub_view: str = ""
    hub_read_only: bool = False
    # pip's and uv's index settings, as variables. They yield to the job's own.
    index: Mapping[str, str] = field(default_factory=dict)
    # Whether the job is on another machine than the one that these settings are from.
    is_from_elsewhere: bool = False


@dataclass(frozen=True)
class Job:
    snapshot: Snapshot
    # Gives the container options and caches.
    settings: Settings
    # Without one, the job only lays its files on.
    script: Script | None
    files: Files | None = None
    workdir: str = "."
    env: Mapping[str, str] = field(default_factory=dict)
    attachment: Attachment = Attachment()
    host_inputs: HostInputs = HostInputs()
    # Descriptors of locks that must last as long as any of the job's processes.
    locks: tuple[int, ...] = ()
    # Arguments for the job's Python, run after the script. What it prints joins the site listing.
    epilogue: tuple[str, ...] = ()
    # Only for a job whose caches have ledgers.
    inputs: Inputs | None = None
    # Whether its files are laid on the snapshot of a set-up step.
    follows_step: bool = False
    # Whether it is a set-up step on which more of the source will be laid.
    source_follows: bool = False
    # For a job that only removes an image's files from the workspace: the source's top folders.
    empties: tuple[str, ...] | None = None


@dataclass(frozen=True)
class Exit:
    code: int | None
    out_of_memory: bool = False
    # Why the script could not start, such as a missing shell.
    problem: str | None = None
    # As its supervisor measured them, which goes on while matrixkit is suspended. 0 if unknown.
    seconds: float = 0.0
    longest_silence: float = 0.0


class Running(Process, Protocol):
    def wait(self) -> Exit:
        """Call once `read` has ended. Raises MachineError if the job was lost."""

    def collect(self, artifacts: ArtifactWriter) -> None: ...

    def site_listing(self) -> list[str]:
        """Its Python packages as it ended: `package MTIME PATH`, and `direct NAME JSON` lines.

        A line `warning TEXT` becomes a warning of the attempt.
        """

    def commit(self, key: str, seconds: float) -> Snapshot:
        """Keep what the job left as the snapshot `key` of its parent."""


class Shell(Protocol):
    """A shell that someone types or pipes commands into."""

    # The words that run the job's script there.
    script_command: Sequence[str]

    def read(self) -> bytes:
        """Wait for more output. Empty once the shell has ended."""

    def write(self, data: bytes) -> None: ...

    def end_input(self) -> None: ...

    def resize(self, size: os.terminal_size) -> None: ...

    def status(self) -> int:
        """Call once `read` has ended."""


@dataclass(frozen=True)
class ShellRequest:
    script: Script
    # Without one, its input and output are pipes.
    terminal: os.terminal_size | None
    env: Mapping[str, str]


@runtime_checkable
class Enterable(Protocol):
    """What a `Running` offers too, if it is on this machine."""

    def shell(self, request: ShellRequest) -> AbstractContextManager[Shell]:
        """Open one among the job's files, once the job has ended or if it had no script."""


class Site(Protocol):
    """Where snapshots are kept and jobs are run."""

    name: str
    # Whether any number of jobs can run here at once.
    shared: bool

    def try_hold(self) -> bool: ...

    def release(self) -> None: ...

    def find(self, key: str, parent: Snapshot) -> Snapshot | None: ...

    def touch(self, snapshot: Snapshot) -> None:
        """Mark it as used now."""

    def launch(self, job: Job) -> AbstractContextManager[Running]:
        """Start the job. When the block ends, nothing of it is left."""


class OwnSite(Site):
    """For an executor whose jobs do not get in each other's way, and that so is its one site."""

    shared = True

    def sites(self, family: str) -> Iterator[Site]:
        yield self

    def try_hold(self) -> bool:
        return True

    def release(self) -> None:
        pass


@dataclass(frozen=True)
class Task:
    """A pull or a build under way."""

    log: Log
    progress: Callable[[str], None]
    cancel: threading.Event


StartTask = Callable[[str], AbstractContextManager[Task]]


class Executor(Protocol):
    def base(self, settings: Settings, source: Files, start: StartTask, *, fresh: bool) -> Snapshot:
        """What set-up starts from. Raises UnavailableError if it cannot be had here."""

    def sites(self, family: str) -> Iterator[Site]:
        """The sites for one family of set-ups: those that exist, then a new one if it can be."""

    def stored(self) -> list[Stored]:
        """This project's snapshots."""

    def remove(self, snapshot_id: str) -> bool: ...

    def clear_cache(self, name: str) -> list[str]:
        """Empty it. Returns its folders that are not ours to empty."""

    def sweep(self, *, dry_run: bool = False) -> list[str]:
        """Remove what dead runs left, and name it."""

    def tidy(self, *, dry_run: bool) -> list[str]:
        """Remove what is no use to keep between runs or has lost its project, and name it."""

    def close(self) -> None:
        """Remove whatever is left of this process's own jobs."""
