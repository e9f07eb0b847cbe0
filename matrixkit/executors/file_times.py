"""Choosing the times of source files, so that what a cache holds never passes for up to date.

Build tools compare times, but a cache outlives the source that filled it, and a source can be older
than the cache. So each cache has a manifest: the content that each file had when the cache was last
used, and the time that the file was given. A file with other content gets a time after all that the
cache holds. Any other file gets the same time as before, and so is not built again.
"""

from __future__ import annotations

import glob
import itertools
import json
import posixpath
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from matrixkit.model.errors import MachineError
from matrixkit.model.text import one_line, some
from matrixkit.source.frozen import MICROSECONDS, File, Files, times_in_order

# The cause of an error that `Executor.open` raises before anything has run. Its caller waits.
CACHE_BUSY = "cache-busy"
LAST_USER = "last-user"
_STEPS_KEPT = 2000
# File systems stamp files by a clock that lags a little.
_CLOCK_LAG = 0.03
# The tools that own these folders find what they hold by content, or only download into them.
_NAMES_BY_CONTENT = ("pip", "uv", "ccache", ".ccache", "sccache")
_FOLDERS_BY_CONTENT = (
    *("~/.triton/", "~/.cache/huggingface/", "~/.cache/torch/", "~/.nv/", "~/.npm/"),
    *("~/.cargo/registry/", "~/.cargo/git/", "~/go/pkg/mod/"),
)
_COMPILED_SUFFIXES = (".c", ".cc", ".cpp", ".cxx", ".cu", ".pyx", ".f", ".f90", ".s", ".S")
# uv builds a local project again only when one of these has a new ctime.
PROJECT_FILES = ("pyproject.toml", "setup.py", "setup.cfg")
_NAMES_SHOWN = 10


def tracked_caches(caches: Mapping[str, str]) -> list[str]:
    """Name the caches that may hold something built from the source."""
    return [
        name
        for name, path in sorted(caches.items())
        if posixpath.basename(path) not in _NAMES_BY_CONTENT
        and not f"{path}/".startswith(_FOLDERS_BY_CONTENT)
    ]


@dataclass(frozen=True)
class Inputs:
    """What a job may build from."""

    # Digests of the base and the set-up steps, and of the whole source.
    setup: str
    source: str
    files: tuple[File, ...]
    # For each step in the job's snapshot: its `step_name`, and the paths that it was the first to
    # see. None stands for all the rest.
    steps: tuple[tuple[str, tuple[str, ...] | None], ...] = ()
    # Whether the job is a step too, and the same paths for that.
    is_step: bool = False
    given: tuple[str, ...] | None = None
    # The host slot that the job is in, if other slots may keep other sources at their own paths.
    slot: str = ""

    @property
    def identity(self) -> str:
        """Only jobs that agree in this may use a cache at the same time."""
        return f"{self.setup}-{self.source}"

    def seen_by_steps(self) -> set[str]:
        if any(paths is None for _, paths in self.steps):
            return {file.path for file in self.files}
        return {path for _, paths in self.steps for path in paths or ()}


def step_name(key: str, seconds: float) -> str:
    """Name one run of a step. A snapshot's id would, but a cluster's node never learns that."""
    return f"{key} {seconds:.3f}"


def _key_in(name: str) -> str:
    return name.partition(" ")[0]


def instances_to_try(folder: Path, inputs: Inputs) -> Iterator[int]:
    """Number a cache's instances, without end. Those that jobs like this one used last come first.

    Each instance has a numbered folder here, with the `identity` of its last job in a file.
    """
    files = folder.glob(f"[1-9]*/{LAST_USER}")
    last_users = {int(path.parent.name): path.read_text() for path in files}

    def distance(number: int) -> tuple[bool, bool, int]:
        user = last_users.get(number, "")
        return user != inputs.identity, not user.startswith(inputs.setup), number

    known = range(1, max(last_users, default=0) + 1)
    return itertools.chain(sorted(known, key=distance), itertools.count(len(known) + 1))


class StepOutdatedError(MachineError):
    """A cache may not hold what a set-up step built in it, so the step has to run again."""

    def __init__(self, step: str) -> None:
        problem = f"a cache has been used with other sources since the set-up step {step} ran"
        super().__init__(problem, "give the cell a cache of its own", cause="setup-outdated")
        # As `step_name` gives it.
        self.step = step


@dataclass(frozen=True)
class FileTimes:
    """The times to give a job's files, in microseconds."""

    exactly: dict[int, list[str]] = field(default_factory=dict)
    # Set-up has had these. One that is newer is set-up's own work, and keeps its time.
    at_least: dict[int, list[str]] = field(default_factory=dict)
    has_changes: bool = False
    # Patterns, as for `find -path`, of what a build folder may still hold of deleted files.
    leftovers: tuple[str, ...] = ()
    # Until all the times are past. What is built sooner would look older than its source.
    wait_seconds: float = 0.0


@dataclass
class CacheManifest:
    setup: str = ""
    # Counts the times that the source differed from the one before.
    version: int = 0
    # By path: the content, and the version since which it has been that.
    contents: dict[str, str] = field(default_factory=dict)
    since: dict[str, int] = field(default_factory=dict)
    # By path. A file that is not here needs a new time.
    times: dict[str, int] = field(default_factory=dict)
    # The version that each step last ran with: by its key, and by its `step_name`.
    steps: dict[str, int] = field(default_factory=dict)
    slots: list[str] = field(default_factory=list)
    # Files that the source has lost, until a job has cleared away what was built from them.
    removed: list[str] = field(default_factory=list)
    # Tells a cache that was removed and made again from the one that this manifest is about.
    cache_id: str = ""

    @classmethod
    def parse(cls, stored: bytes) -> CacheManifest:
        """Read a manifest. One that is absent or damaged is empty, which only costs a build."""
        with suppress(ValueError, TypeError):
            return cls(**json.loads(stored))
        return cls()

    def to_bytes(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    def add_source(self, inputs: Inputs) -> None:
        """Take in the job's source. Raises StepOutdatedError if the cache lacks a step's work."""
        self._compare(inputs)
        if self.setup != inputs.setup:
            # Headers and tools may differ, and we cannot give those a new time.
            self.setup = inputs.setup
            self.times.clear()
        if inputs.slot and inputs.slot not in self.slots:
            self.slots.append(inputs.slot)
        seen: list[str] | None = []
        for name, paths in inputs.steps:
            seen = None if seen is None or paths is None else [*seen, *paths]
            last_change = self._last_change(seen)
            if self.steps.get(_key_in(name), -1) < last_change and not inputs.is_step:
                raise StepOutdatedError(name)
            if self.steps.get(name, -1) < last_change:
                # What this run of the step generated may be older than what the cache holds.
                self.times.clear()
                self._remember(name)

    def add_step(self, name: str, inputs: Inputs) -> None:
        self._remember(_key_in(name))
        self._remember(name)
        if inputs.given is not None:
            # It may have built from stand-ins for the files that it did not get.
            seen = inputs.seen_by_steps().union(inputs.given)
            self.times = {path: mtime for path, mtime in self.times.items() if path in seen}

    def _remember(self, step: str) -> None:
        self.steps.pop(step, None)
        self.steps = dict([*self.steps.items(), (step, self.version)][-_STEPS_KEPT:])

    def _last_change(self, paths: Sequence[str] | None) -> int:
        if paths is None:
            return self.version
        return max((self.since.get(path, 0) for path in paths), default=0)

    def _compare(self, inputs: Inputs) -> None:
        contents = {file.path: file.digest for file in inputs.files}
        changed = {path for path, now in contents.items() if self.contents.get(path) != now}
        removed = self.contents.keys() - contents.keys()
        if not changed and not removed:
            return
        self.version += 1
        self.removed += sorted(removed)
        self.contents = contents
        self.since = {path: self.since[path] for path in contents.keys() - changed}
        self.since |= dict.fromkeys(changed, self.version)
        # What was linked from `*.c` must be linked again once one of them is gone.
        kinds = set(map(_kind, removed))
        kept = (path for path in contents if path not in changed and _kind(path) not in kinds)
        self.times = {path: self.times[path] for path in kept if path in self.times}
        # Tools look at the time of a link's target. And a cache may name files by their paths in
        # another slot, where they have not changed.
        has_new_link = any(file.link is not None and file.path in changed for file in inputs.files)
        if has_new_link or set(self.slots) - {inputs.slot}:
            self.times.clear()
            self.slots.clear()


def _kind(path: str) -> tuple[str, str]:
    return posixpath.dirname(path), posixpath.splitext(path)[1]


def choose_times(
    manifests: Sequence[CacheManifest], inputs: Inputs, now: float, covered: Iterable[str]
) -> FileTimes:
    """Write the times into the manifests. `now` is by the clock that stamps the caches' files.

    `covered` are the paths in the workspace at which something is mounted.
    """
    for manifest in manifests:
        manifest.add_source(inputs)
    # Some tools, and Python's .pyc files, know only whole seconds.
    second = int(now) + 1
    files = [file for file in inputs.files if file.link is None]
    times, new = {}, []
    for file in files:
        earlier = [manifest.times.get(file.path, 0) for manifest in manifests]
        # A time in the future means that the clock was set back.
        if min(earlier) == 0 or max(earlier) // MICROSECONDS > second:
            new.append(file)
        else:
            times[file.path] = max(earlier)
    times.update(times_in_order(new, second))
    leftovers: set[str] = set()
    for manifest in manifests:
        manifest.times = dict(times)
        leftovers.update(each for path in manifest.removed for each in _built_from(path))
        manifest.removed = []
    seen, mounted = inputs.seen_by_steps(), tuple(f"{path}/" for path in covered)
    exactly: dict[int, list[str]] = defaultdict(list)
    at_least: dict[int, list[str]] = defaultdict(list)
    for path, mtime in times.items():
        if not f"{path}/".startswith(mounted):
            group = at_least if path in seen else exactly
            group[mtime].append(path)
    latest = max(times.values(), default=0) / MICROSECONDS
    return FileTimes(
        exactly=dict(exactly),
        at_least=dict(at_least),
        has_changes=bool(new),
        leftovers=tuple(sorted(leftovers)),
        wait_seconds=max(0.0, latest + _CLOCK_LAG - now),
    )


def _built_from(path: str) -> list[str]:
    """List patterns for a deleted file's products, which make would link or setuptools install."""
    *folders, name = glob.escape(path).split("/")
    stem, suffix = posixpath.splitext(name)
    if suffix == ".py":
        package = [] if folders in ([], ["src"]) else folders[-1:]
        return ["/".join(["*/lib*", *package, name])]
    if suffix in _COMPILED_SUFFIXES:
        return [f"*/{stem}.o", f"*/{name}.o"]
    return []


def has_uv_cache(caches: Mapping[str, str]) -> bool:
    return any(posixpath.basename(path) in ("uv", ".cache") for path in caches.values())


def inside(workspace: str, paths: Iterable[str]) -> list[str]:
    """Keep the paths that lie in the workspace, and make them relative to it."""
    prefix = f"{workspace}/"
    return [path.removeprefix(prefix) for path in paths if path.startswith(prefix)]


@dataclass(frozen=True)
class StepOutput:
    # The first whole second after the step.
    after: int
    paths: list[str]

    @classmethod
    def parse(cls, stored: bytes) -> StepOutput:
        return cls(**json.loads(stored))

    def to_bytes(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    def newer(self, files: Files) -> Files:
        """Make the files newer than what the step built without them, or from stand-ins."""
        return files.not_before(self.after)

    def warning(self, files: Files) -> str | None:
        replaced = sorted({file.path for file in files.files}.intersection(self.paths))
        if not replaced:
            return None
        return (
            f"set-up wrote {some(replaced, _NAMES_SHOWN, one_line)}, but the checkout's copy took "
            "its place; to keep set-up's, add the file to that step's inputs"
        )


def await_next_second(now: float) -> int:
    """Sleep until a file can have the next whole second as its time, and return that second."""
    time.sleep(1.01 - now % 1)
    return int(now) + 1
