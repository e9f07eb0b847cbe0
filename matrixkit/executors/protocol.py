"""How a job runs: `Executor`, `Sandbox` and `SnapshotStore`, and the values that they take.

Subclass a protocol to get its defaults. One contract test suite holds all implementations to it.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Protocol

from matrixkit.agent import supervise
from matrixkit.agent.log import Log
from matrixkit.executors.artifacts import ArtifactWriter
from matrixkit.executors.file_times import Inputs
from matrixkit.executors.python_hooks import PythonHooks
from matrixkit.model.errors import MachineError
from matrixkit.model.shell import Script
from matrixkit.model.text import digest
from matrixkit.source.frozen import Files

if TYPE_CHECKING:
    from matrixkit.model.settings import Settings

# Raise it when jobs need something that older snapshots lack, such as one of `FOLDERS`.
_SNAPSHOT_FORMAT = 2


@dataclass(frozen=True)
class Snapshot:
    """A base, or a parent snapshot with files laid on it and a step run in it."""

    id: str
    parent: str | None = None
    # How long its own step took.
    seconds: float = 0.0
    # When its base image was made, as the machine that ran its set-up had that.
    created: float = field(default=0.0, compare=False)
    # Of a base image: the reference by which another machine can pull it, and the digests of the
    # images that its Dockerfile starts from.
    pullable: str | None = field(default=None, compare=False)
    bases: Mapping[str, str] = field(default_factory=dict, compare=False)
    # Names what it was made from, alike on every machine. The id names this one copy. A base that
    # exists on one machine alone has no key.
    key: str = field(default="", compare=False)
    # Of an image: its parent as this run knows it, and what to call its step in a message.
    built_on: Snapshot | None = field(default=None, compare=False, repr=False)
    title: str = field(default="", compare=False)

    @property
    def base(self) -> Snapshot:
        return self.built_on.base if self.built_on else self

    def child_key(self, layer_key: str) -> str:
        """Return the key of the snapshot that the layer makes of this one."""
        return digest("snapshot", _SNAPSHOT_FORMAT, self.key or self.id, layer_key)


@dataclass(frozen=True)
class Pulled:
    """A snapshot from the registry, which stands for one or more layers."""

    snapshot: Snapshot
    # How long each of those layers took, on the machine that built it.
    seconds: Sequence[float]


@dataclass(frozen=True)
class Secret:
    """A value that no pushed image may hold."""

    # What a message calls it.
    name: str
    value: str = field(repr=False)
    # It is short enough to be in other files by chance, so only what steps wrote is searched.
    only_in_steps: bool = False


@dataclass(frozen=True)
class Registry:
    """The repository that holds snapshots, and how one run uses it."""

    repository: str
    cancel: threading.Event
    secrets: Sequence[Secret] = ()
    # Whether the run takes what other machines have built.
    takes: bool = True
    # From `--fresh-once`. With one, the run takes only what was built under the same.
    fresh_id: str = ""
    # What a trial of `blame` pushes is only for its own jobs.
    is_trial: bool = False

    def __str__(self) -> str:
        return self.repository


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


def surplus_snapshots(
    stored: Sequence[Stored], most: int, spare: Iterable[str | None]
) -> list[Stored]:
    """List those beyond the `most` recent. The layers under a kept snapshot do not count."""
    parents = {each.id: each.parent for each in stored}
    kept: set[str] = set()

    def keep(snapshot_id: str | None) -> None:
        while snapshot_id in parents and snapshot_id not in kept:
            kept.add(snapshot_id)
            snapshot_id = parents[snapshot_id]

    for each in sorted(children_first(stored), key=lambda each: each.last_used, reverse=True):
        if most > 0 and each.id not in kept:
            most -= 1
            keep(each.id)
    for snapshot_id in spare:
        keep(snapshot_id)
    return [each for each in stored if each.id not in kept]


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
    # The name of the allocation that it runs in. Empty for a job that only lays files on.
    allocation: str = ""
    # Arguments for the job's Python, run after the script. What it prints joins `Sandbox.report`.
    epilogue: tuple[str, ...] = ()
    # Only for a job whose caches have manifests.
    inputs: Inputs | None = None
    # Whether its files are laid on the snapshot of a set-up step.
    follows_step: bool = False
    # Whether it is a set-up step on which more of the source will be laid.
    source_follows: bool = False
    # For a job that only removes an image's files from the workspace: the source's top folders.
    empties: tuple[str, ...] | None = None
    # What its Pythons load as they start.
    python_hooks: PythonHooks | None = None
    # Whether PYTHONPATH must stay as it is. The hooks then reach only existing environments.
    keeps_python_path: bool = False
    # Globs from the workspace. The files that the job writes there join its results.
    junit: tuple[str, ...] = ()
    # Whether its scripts run `uv run` or `uv sync` in a project. Only the host needs to know.
    uses_uv_project: bool = False
    # Whether it is a set-up step.
    is_step: bool = False
    # A folder with the outputs of the cells that it needs. The job can read it, but not change it.
    needed_outputs: Path | None = None
    # Whether its caches are plain folders, so that its snapshot has what it puts there.
    saves_caches: bool = False
    # Folders that its container makes before the script starts.
    new_folders: tuple[str, ...] = ()

    @property
    def script_text(self) -> str:
        """All of its scripts, to search for signs of what it does."""
        return "\n".join(self.script.all_files.values()) if self.script else ""


@dataclass(frozen=True)
class Exit:
    code: int | None
    out_of_memory: bool = False
    # Why the script could not start, such as a missing shell.
    problem: str | None = None
    # As its supervisor measured them, which goes on while matrixkit is suspended. 0 if unknown.
    seconds: float = 0.0
    longest_silence: float = 0.0


class Process(supervise.Process, Protocol):
    """A job's script at work. Above the back ends, only `run_monitored` and monitors use it."""

    def wait(self) -> Exit:
        """Say how it ended, once `read` has. Raises MachineError if the job was lost.

        A job that `stop` has ended is not lost.
        """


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


@dataclass(frozen=True)
class Slot:
    """A place where jobs run and their snapshots are kept."""

    name: str
    # Whether only one job at a time can run there.
    exclusive: bool = False


@dataclass(frozen=True)
class Task:
    """Work under way that has a log of its own, such as a pull, a push or a build."""

    log: Log
    progress: Callable[[str], None]
    cancel: threading.Event


StartTask = Callable[[str], AbstractContextManager[Task]]


# What `Executor.clean` removes: what killed runs left; what is no use between runs, or has lost
# its project; whatever is left of this process's own jobs; and the download cache, if it is idle.
Garbage = Literal["dead_runs", "unused", "this_run", "downloads"]


# A job's folders, which lie side by side. `artifacts` and `output` are the user's. `results` has
# `pytest-*`, `python-*`, `rank-*`, `service-*.log`, and `junit-*`: a line with a JUnit file's path,
# and then that file.
Folder = Literal["artifacts", "results", "stacks", "output"]
FOLDERS: tuple[Folder, ...] = ("artifacts", "results", "stacks", "output")
# Beside them, a job sees its `needed_outputs`.
INPUTS_FOLDER = "inputs"


class Sandbox(Protocol):
    """One job's files and processes: a container, a pod, or a working copy on a host."""

    @property
    def process(self) -> Process:
        """The job's script, which started when the sandbox was opened."""
        raise AssertionError("this job has no script")

    def collect(self, writer: ArtifactWriter, folder: Folder = "artifacts") -> None:
        """Copy out what the job left in one of its folders."""
        return

    def output(self) -> Iterator[bytes]:
        """Yield a tar stream of the job's `output` folder, or nothing if that is empty."""
        return iter(())

    def report(self) -> list[str]:
        """List the job's Python packages and warnings, as it ended.

        The lines are `package MTIME PATH`, `direct NAME JSON`, `warning TEXT`, and `command TEXT`
        for each line of the file `failed-commands`, which pipes/commands.bash writes. A set-up
        step adds `downloads KIB`, the size of the download cache.
        """
        return []

    def commit(self, key: str, seconds: float) -> Snapshot:
        """Save what the job left, as the snapshot `key` of its parent."""
        raise AssertionError("no set-up job runs here")

    def shell(self, request: ShellRequest) -> AbstractContextManager[Shell]:
        """Open a shell among the job's files, once its script has ended or if it had none."""
        raise MachineError("this back end cannot open a shell", cause="host")

    def shell_notes(self) -> list[str]:
        """Say what someone in that shell would not expect, such as a time limit."""
        return []


class SnapshotStore(Protocol):
    """The snapshots that one executor has. `Sandbox.commit` adds to them."""

    def find(self, slot: Slot, key: str, parent: Snapshot) -> Snapshot | None:
        """Look for the snapshot `key` that was built on this very parent."""

    def pull(
        self, keys: Sequence[str], parent: Snapshot, start: StartTask, limit: float | None
    ) -> Pulled | None:
        """Get the registry's snapshot of as many as it has of the layers `keys` on the parent.

        One that was pulled earlier comes first. A fault of the registry is a warning, and None.
        """
        return None

    def touch(self, snapshot: Snapshot) -> None:
        """Mark it as used now."""

    def entries(self) -> list[Stored]:
        """List this project's snapshots."""

    def abandoned(self) -> list[Stored]:
        """List the snapshots of checkouts on this machine that no longer exist."""
        return []

    def remove(self, snapshot_id: str) -> bool:
        """Remove it unless something needs it. Returns whether it is gone."""


class Executor(Protocol):
    """Runs jobs on one machine, either in containers or without.

    The scheduler's thread calls `reserve` and `release`, so those never block. All else may.
    """

    @property
    def snapshots(self) -> SnapshotStore: ...

    def base(self, settings: Settings, source: Files, start: StartTask, *, fresh: bool) -> Snapshot:
        """Get what set-up starts from. Raises UnavailableError if it cannot be had here."""

    def has_image(self, image_id: str) -> bool:
        """Whether `base` would find this image without a registry."""
        return False

    def slots(self, pool_key: str) -> list[Slot]:
        """List the slots for set-ups that begin alike: those that exist, then a new one."""

    def reserve(self, slot: Slot) -> bool:
        """Take the slot for one job or build, if it is free."""
        return True

    def release(self, slot: Slot) -> None:
        """Give back a slot that `reserve` took."""
        return

    def push(self, snapshot: Snapshot, start: StartTask, limit: float | None) -> str | None:
        """Put the snapshot in the registry, unless it is there. Returns its reference by digest.

        Any thread may call it, and a second call costs nothing. It tries again after a transient
        fault, and then raises MachineError. None if this executor's snapshots are not images.
        """
        return None

    def stage(self, needed_outputs: Path, start: StartTask) -> None:
        """Copy a folder to the machine now, or else `open` does so while it holds devices."""
        return

    def open(self, slot: Slot, job: Job) -> AbstractContextManager[Sandbox]:
        """Start the job in a reserved slot. When the block ends, nothing of it is left."""

    def clear_cache(self, name: str) -> list[str]:
        """Empty a cache. Returns its folders that are not ours to empty.

        Raises MachineError if a job uses it.
        """
        return []

    def clean(self, what: Garbage, *, dry_run: bool = False) -> list[str]:
        """Remove one kind of garbage, and name what went."""
        return []
