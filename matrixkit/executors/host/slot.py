"""A slot: the one path at which some snapshots were built, and so the one where they can run.

A virtual environment holds absolute paths, so a snapshot is restored to `live/`, where it was made.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from matrixkit.agent.cleanup import SCRATCH_FILE, remove_quietly, scratch_of
from matrixkit.agent.locks import try_lock
from matrixkit.executors.host import interpreters, trees
from matrixkit.executors.host.snapshot_folder import SnapshotFolder
from matrixkit.executors.host.system import detached
from matrixkit.executors.protocol import FOLDERS, INPUTS_FOLDER, Snapshot
from matrixkit.model.errors import MachineError
from matrixkit.model.text import digest, one_line

HOOKS_FOLDER = "python-hooks"


class HostSlot:
    def __init__(
        self,
        folder: Path,
        make_venv: Callable[[HostSlot], None],
        outdated_before: float,
    ) -> None:
        """Saving a snapshot here retires other slots' copies from before `outdated_before`."""
        self.folder = folder
        self.name = f"{folder.parent.name}/{folder.name}"
        self.live = folder / "live"
        self.lock: int | None = None
        # The setting of the job that is using it.
        self.python: str | None = None
        self._make_venv = make_venv
        self.snapshots = SnapshotFolder(folder / "snapshots", self.name)
        self._draft = folder / "draft"
        self._marker = folder / "restored"
        # Names the snapshot that `live/` equals, while it does.
        self._unused = folder / "unused"
        self._outdated_before = outdated_before
        # What each job starts without.
        self.job_folders = tuple(folder / name for name in (*FOLDERS, INPUTS_FOLDER, HOOKS_FOLDER))
        # Where a job's files may be, until it has been cleaned up after.
        self.leftovers = (self.live, *self.job_folders, self._draft)

    def try_lock(self) -> bool:
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(f"{self.folder}.lock", os.O_RDONLY | os.O_CREAT, 0o644)
        if not try_lock(descriptor):
            os.close(descriptor)
            return False
        self.lock = descriptor
        return True

    def release(self) -> None:
        if self.lock is not None:
            os.close(self.lock)
            self.lock = None

    def begin(self, snapshot: Snapshot) -> None:
        """Have the snapshot in `live/`, for a job to change."""
        if not (self.live.is_dir() and self._holds(snapshot)):
            self.restore(snapshot)
        self.mark_dirty()

    def new_scratch(self) -> Path:
        """Make a temporary folder for a job, where `abandoned` can find it after a kill."""
        for earlier in scratch_of(self.folder):
            remove_quietly(earlier)
        # Outside the slot, whose path is too long for the sockets that multiprocessing puts there.
        scratch = Path(tempfile.mkdtemp(prefix="matrixkit-"))
        (self.folder / SCRATCH_FILE).write_bytes(os.fsencode(scratch))
        return scratch

    def abandoned(self) -> list[Path]:
        """List what a job wrote and nothing cleaned up. In a locked slot, it may be in use."""
        found = {path for path in self.leftovers if os.path.lexists(path)}
        if self._unused.exists():
            found.discard(self.live)
        found.update(set(self.snapshots.incomplete()) - set(self._bases()))
        return [*found, *scratch_of(self.folder)]

    def came_with_base(self, path: Path) -> bool:
        inside = path.relative_to(self.live)
        return any((base / "tree" / inside).exists() for base in self._bases())

    def mark_dirty(self) -> None:
        """Call before `live/` is changed."""
        self._unused.unlink(missing_ok=True)

    def _holds(self, snapshot: Snapshot) -> bool:
        return self._unused.exists() and self._unused.read_text() == snapshot.id

    def restore(self, snapshot: Snapshot) -> None:
        self.mark_dirty()
        if not self._tree(snapshot).is_dir():
            if snapshot.parent is not None:
                raise MachineError("a snapshot was removed during the run", cause="host")
            self._make_base(snapshot)
        clean_at = self._marker.stat().st_mtime_ns if self._marker.exists() else 0
        self._marker.unlink(missing_ok=True)
        trees.mirror(str(self._tree(snapshot)), str(self.live), clean_at)
        self._mark_clean()
        self._unused.write_text(snapshot.id)

    def save(self, key: str, parent: Snapshot, seconds: float) -> Snapshot:
        self._copy_live_to_draft(parent)
        pointer = self.snapshots.pointer(key, parent)
        for other in self.folder.parent.glob(f"*/snapshots/{pointer.name}"):
            with suppress(FileNotFoundError):
                if other.stat().st_mtime < self._outdated_before:
                    other.unlink()
        snapshot = self.snapshots.save(self._draft, key, parent, seconds)
        self._mark_clean()
        return snapshot

    def _tree(self, snapshot: Snapshot) -> Path:
        if snapshot.parent:
            return self.snapshots.path(snapshot.id) / "tree"
        # Another Python, or a moved checkout, needs another virtual environment.
        return self.snapshots.folder / f"base-{digest(snapshot.id)[:12]}" / "tree"

    def _bases(self) -> list[Path]:
        return list(self.snapshots.folder.glob("base-*"))

    def _copy_live_to_draft(self, parent: Snapshot | None) -> None:
        trees.remove(self._draft)
        self._draft.mkdir()
        clean_at = self._marker.stat().st_mtime_ns if parent else 0
        earlier = str(self._tree(parent)) if parent else None
        trees.save(str(self.live), str(self._draft / "tree"), earlier, clean_at)

    def _mark_clean(self) -> None:
        # File times tick coarsely; files written in the marker's own tick would count as changed.
        self._marker.touch()
        first = self._marker.stat().st_mtime_ns
        for _ in range(20):
            time.sleep(0.001)
            self._marker.touch()
            if self._marker.stat().st_mtime_ns > first:
                break

    def _make_base(self, base: Snapshot) -> None:
        for outdated in (self.live, *self._bases()):
            trees.remove(outdated)
        for name in ("workspace", "home"):
            (self.live / name).mkdir(parents=True)
        # Tools such as ruff and ripgrep obey every .gitignore up to the nearest .git. That of
        # .matrixkit would have them pass without looking at a single file.
        (self.folder / ".git").mkdir(exist_ok=True)
        self._make_venv(self)
        self._copy_live_to_draft(None)
        self.snapshots.folder.mkdir(exist_ok=True)
        self._draft.rename(self._tree(base).parent)
        self._mark_clean()


def virtualenv_in(slot: HostSlot) -> None:
    command = [sys.executable, "-m", "virtualenv", "--no-periodic-update", "--quiet"]
    if slot.python:
        python = interpreters.find(slot.python).path
        problem = _make_environment([*command, f"--python={python}"], slot)
        if problem:
            # virtualenv drops old Pythons, whose own venv is only slower.
            problem = _make_environment([python, "-I", "-m", "venv", "--clear"], slot)
    else:
        problem = _make_environment(command, slot)
    if problem:
        raise MachineError(f"cannot create a virtual environment: {problem}", cause="host")


def _make_environment(command: list[str], slot: HostSlot) -> str | None:
    """Returns what went wrong, if anything did."""
    env = {k: v for k, v in os.environ.items() if not k.startswith("VIRTUALENV_")}
    done = subprocess.run(
        [*command, str(slot.live / "venv")],
        # Not in the checkout, whose modules would come before Python's own.
        cwd=slot.live / "home",
        # The user's own defaults could bring in the user's own packages.
        env={**env, "VIRTUALENV_CONFIG_FILE": os.devnull},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        **detached(() if slot.lock is None else (slot.lock,)),
        check=False,
    )
    if not done.returncode:
        return None
    return one_line(os.fsdecode(done.stderr + done.stdout)[-300:]) or f"status {done.returncode}"
