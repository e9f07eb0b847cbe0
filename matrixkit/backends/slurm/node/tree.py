"""A job's private copy of its snapshot, on the node's own disk.

A virtual environment holds absolute paths. So every copy has a path of the same length, and the old
path is replaced with the new wherever it occurs, as conda does. That is safe in binaries too.
"""

from __future__ import annotations

import json
import mmap
import os
import stat
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from matrixkit.agent.cleanup import claim_folder
from matrixkit.backends.slurm.node.request import LaunchRequest
from matrixkit.backends.slurm.store import SOURCE, TREE, read_source
from matrixkit.executors.host import launch as host
from matrixkit.executors.host import trees
from matrixkit.executors.host.slot import HostSlot, virtualenv_in
from matrixkit.executors.host.workspace import copy_source
from matrixkit.executors.protocol import Sandbox, Snapshot
from matrixkit.model.errors import MachineError
from matrixkit.model.text import one_line

# Leaves a script's first line within the 127 bytes that older kernels read.
_PATH_BYTES = 96
_RANDOM_BYTES = 8
_MENTIONS = "mentions.json"


@contextmanager
def private_folder(scratch: str | None, note: Callable[[str], None]) -> Iterator[Path]:
    written = scratch or os.environ.get("SLURM_TMPDIR") or tempfile.gettempdir()
    parent = os.path.realpath(os.path.expanduser(os.path.expandvars(written)))
    room = _PATH_BYTES - _RANDOM_BYTES - len(os.fsencode(parent)) - 1
    prefix = "matrixkit-".ljust(room, "_")
    fix = "set slurm.scratch to a folder on each node's own disk"
    if len(prefix) > room:
        raise MachineError(f"the path {parent} is too long to work in", fix, cause="slurm")
    try:
        folder = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
    except OSError as error:
        problem = f"the node cannot work in {parent}: {error.strerror}"
        raise MachineError(problem, fix, cause="slurm") from None
    try:
        claim_folder(folder)
        yield folder
    finally:
        try:
            trees.remove(folder)
        except OSError as error:
            note(f"warning: a job's files are left in {folder}: {error.strerror}")


def unpack(request: LaunchRequest, folder: Path) -> None:
    """Unpack the last step's tree, and lay on all the source that came after it."""
    sources: list[Path] = []
    last_step = None
    for snapshot in request.snapshots:
        if (snapshot / TREE).exists():
            last_step = snapshot
            sources = []
        else:
            sources.append(snapshot / SOURCE)
    if last_step:
        run("tar", "-xpf", last_step / TREE, "-C", folder)
        earlier, mentions = json.loads((last_step / _MENTIONS).read_text())
        for name in mentions:
            _relocate(folder / name, os.fsencode(earlier), os.fsencode(folder))
    (folder / "live/workspace").mkdir(parents=True, exist_ok=True)
    if request.source:
        sources.append(request.source)
    for source in sources:
        with read_source(source) as files:
            copy_source(files, folder / "live")


def pack(folder: Path, draft: Path, *parts: str) -> None:
    """Archive parts of the folder, with a list of the files that hold its path."""
    own = os.fsencode(folder)
    mentions = []
    for parent, folders, files in os.walk(folder / "live"):
        for name in (*folders, *files):
            path = os.path.join(parent, name)
            if _mentions(path, own):
                mentions.append(os.path.relpath(path, folder))
    (draft / _MENTIONS).write_text(json.dumps([str(folder), mentions]))
    run("tar", "--format=posix", "-cf", draft / TREE, "-C", folder, *parts)


def run(*command: str | Path) -> bytes:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if done.returncode:
        said = one_line(os.fsdecode(done.stderr)[:300])
        fix = "see that there is room in slurm.dir and slurm.scratch"
        raise MachineError(f"{Path(command[0]).name} failed: {said}", fix, cause="disk")
    return done.stdout


def _mentions(path: str, text: bytes) -> bool:
    status = os.lstat(path)
    if stat.S_ISLNK(status.st_mode):
        return text in os.fsencode(os.readlink(path))
    if not stat.S_ISREG(status.st_mode) or not status.st_size:
        return False
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(text) >= 0


def _relocate(path: Path, old: bytes, new: bytes) -> None:
    status = path.lstat()
    if stat.S_ISLNK(status.st_mode):
        target = os.fsencode(os.readlink(path)).replace(old, new)
        with _writable(path.parent):
            path.unlink()
            os.symlink(target, path)
        return
    with _writable(path), path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as content:
        at = 0
        while (at := content.find(old, at)) >= 0:
            content[at : at + len(old)] = new
            at += len(old)


@contextmanager
def _writable(path: Path) -> Iterator[None]:
    """Allow a change, and then restore the times, or `make` would build again."""
    status = path.stat()
    path.chmod(status.st_mode | stat.S_IWUSR)
    yield
    path.chmod(status.st_mode)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


class _TemporarySlot(HostSlot):
    """A slot of the host executor that lasts for one job."""

    def __init__(self, folder: Path, request: LaunchRequest) -> None:
        super().__init__(folder, virtualenv_in, 0.0)
        self._request = request
        self._seeds = folder / "seeds"

    def begin(self, snapshot: Snapshot) -> None:
        unpack(self._request, self.folder)
        if self._seeds.exists():
            return
        (self.live / "home").mkdir()
        virtualenv_in(self)
        # Only the names matter: they tell what came with the virtual environment.
        self._seeds.mkdir()
        for seed in self.live.glob("venv/lib/python*/site-packages/*.*-info"):
            (self._seeds / seed.relative_to(self.live)).mkdir(parents=True)

    def came_with_base(self, path: Path) -> bool:
        return (self._seeds / path.relative_to(self.live)).exists()

    def restore(self, snapshot: Snapshot) -> None:
        """No other job will use it."""

    def save(self, key: str, parent: Snapshot, seconds: float) -> Snapshot:
        pack(self.folder, self._request.draft, self.live.name, self._seeds.name)
        return parent


@contextmanager
def launch_directly(
    request: LaunchRequest, folder: Path, note: Callable[[str], None]
) -> Iterator[Sandbox]:
    """Start a job without an image in its private folder."""
    slot = _TemporarySlot(folder, request)
    # So that no .gitignore above the folder hides the workspace from tools such as ruff.
    (folder / ".git").mkdir()
    with (folder / "lock").open("w") as lock:
        slot.lock = lock.fileno()
        with host.launch(slot, request.job, request.caches, note=note) as sandbox:
            yield sandbox
