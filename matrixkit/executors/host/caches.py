"""`caches` on the host, where nothing can be mounted."""

from __future__ import annotations

import errno
import os
import secrets
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from matrixkit.agent.locks import try_lock, unlock
from matrixkit.executors.file_times import (
    CACHE_BUSY,
    LAST_USER,
    CacheManifest,
    FileTimes,
    Inputs,
    choose_times,
    instances_to_try,
    step_name,
    tracked_caches,
)
from matrixkit.executors.host import trees, workspace
from matrixkit.executors.host.system import link_folder
from matrixkit.executors.protocol import Job
from matrixkit.model.errors import MachineError
from matrixkit.model.text import digest

_MANIFEST, _GATE, _IN_USE = "ledger.json", "gate.lock", "in-use.lock"


def lies_in(path: Path, folder: Path) -> bool:
    """Whether `path` itself does, wherever it may point."""
    return path.parent.resolve().is_relative_to(folder.resolve())


def path_in(live: Path, written: str) -> Path:
    """Return where a job finds a cache."""
    if written.startswith("~/"):
        return live / "home" / written[2:]
    # An absolute path replaces what comes before it.
    return live / "workspace" / written


def attach(path: Path, folder: Path, live: Path) -> None:
    # Outside `live` is a cache that is used in place, or one inside another.
    if lies_in(path, live):
        path.parent.mkdir(parents=True, exist_ok=True)
        trees.remove(path)
        link_folder(path, folder)
    else:
        path.mkdir(parents=True, exist_ok=True)


def clear_cache(root: Path, name: str) -> list[str]:
    """Empty a cache. Returns the folders that it spares, as they may hold more than a cache."""
    users = _open_users_lock(root, name)
    try:
        with _if_locks_work():
            if not try_lock(users):
                problem = f"the cache {name} is not cleared, as a job uses it"
                raise MachineError(problem, cause=CACHE_BUSY)
        return _empty(root, name)
    finally:
        os.close(users)


def _empty(root: Path, name: str) -> list[str]:
    for record in (root / name).glob("made-*"):
        # A run that was killed may have left it empty.
        if made := _recorded_path(record):
            trees.remove(made)
            _remove_manifests(_beside(Path(made)))
    _remove_manifests(root / ".times" / name)
    found = [_recorded_path(record) for record in (root / name).glob("found-*")]
    trees.remove(root / name)
    return found


class JobCaches:
    """One job's caches. Jobs share a cache only if their sources and set-up agree."""

    def __init__(self, root: Path, job: Job) -> None:
        self._root = root
        self._job = job
        # Both are empty for a job whose caches have no manifests.
        self._inputs = job.inputs or Inputs("", "", ())
        self._tracked = tracked_caches(job.settings.caches) if job.inputs else []
        # For the job's processes to inherit.
        self.locks: list[int] = []
        self._manifest_folders: list[Path] = []

    def take(self, name: str, live: Path) -> Path:
        """Lock a cache for a job in `live`, and return the folder that keeps it."""
        written = self._job.settings.caches[name]
        path = path_in(live, written)
        if not os.path.isabs(written) or lies_in(path, live):
            return self.take_instance(name, "files")
        self._keep_from_clearing(name)
        self._create_in_place(name, path.resolve())
        if name in self._tracked and os.access(path, os.W_OK):
            self._lock_in_place(name, path.resolve())
        return path

    def take_instance(self, name: str, kind: str) -> Path:
        """Lock a folder of the cache that no job with other inputs is using, and return it."""
        self._keep_from_clearing(name)
        number = 1
        if name in self._tracked:
            # Apart from the cache, so that emptying that does not make set-up run again.
            manifests = self._root / ".times" / name / kind
            for number in instances_to_try(manifests, self._inputs):
                if self._try_lock(manifests / str(number)):
                    break
        folder = self._root / name / (kind if number == 1 else f"{kind}-{number}")
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def choose_times(self, covered: Iterable[str]) -> FileTimes:
        """Choose the times of the job's files, and note them in the manifests."""
        if not self._manifest_folders:
            return FileTimes()
        manifests = {folder: _read_manifest(folder) for folder in self._manifest_folders}
        now = max(map(_file_system_time, manifests))
        times = choose_times(list(manifests.values()), self._inputs, now, covered)
        for folder, manifest in manifests.items():
            _replace(folder / _MANIFEST, manifest.to_bytes())
        return times

    def record_step(self, live: Path, key: str, seconds: float) -> None:
        """Note what a set-up step wrote, and that it has filled these caches."""
        if self._job.source_follows:
            workspace.save_step_output(live)
        for folder in self._manifest_folders:
            manifest = _read_manifest(folder)
            manifest.add_step(step_name(key, seconds), self._inputs)
            _replace(folder / _MANIFEST, manifest.to_bytes())

    def close(self) -> None:
        while self.locks:
            os.close(self.locks.pop())

    def _keep_from_clearing(self, name: str) -> None:
        users = _open_users_lock(self._root, name)
        self.locks.append(users)
        with _if_locks_work():
            _wait_for_lock(users, shared=True)

    def _create_in_place(self, name: str, path: Path) -> None:
        """Make the folder that the config names, and record whether it was there before."""
        made = self._root / name / f"made-{digest(str(path))}"
        found = self._root / name / f"found-{digest(str(path))}"
        made.parent.mkdir(parents=True, exist_ok=True)
        try:
            path.mkdir(parents=True)
            found.unlink(missing_ok=True)
            record = made
        except FileExistsError:
            record = made if made.exists() else found
        except OSError as error:
            raise MachineError(
                f"cannot create the cache {name} at {path}: {error.strerror}",
                "give it a path that starts with ~/, which works on the host and in containers",
                cause="host",
            ) from None
        if not record.exists() or not _recorded_path(record):
            record.write_bytes(os.fsencode(path))

    def _lock_in_place(self, name: str, cache: Path) -> None:
        """Lock a folder that the config names, which has just one instance."""
        # Beside it if possible, since scripts take an empty cache for one that they must fill.
        folder = _beside(cache)
        inner = cache / ".matrixkit"
        if not folder.exists() and (inner.exists() or not os.access(cache.parent, os.W_OK)):
            folder = inner
        with suppress(FileExistsError):
            folder.mkdir()
            # Whoever may write the cache may write its manifest.
            folder.chmod(cache.stat().st_mode & 0o2777)
        if not self._try_lock(folder):
            problem = f"a cell with another source or set-up is using the cache {name} at {cache}"
            fix = "give it a path that starts with ~/, so that both can run at once"
            raise MachineError(problem, fix, cause=CACHE_BUSY)

    def _try_lock(self, folder: Path) -> bool:
        folder.mkdir(parents=True, exist_ok=True)
        gate, in_use = _open(folder / _GATE), _open(folder / _IN_USE)
        self.locks.append(in_use)
        try:
            with _if_locks_work():
                _wait_for_lock(gate)
                if try_lock(in_use):
                    _replace(folder / LAST_USER, self._inputs.identity.encode())
                    unlock(in_use)
                elif (folder / LAST_USER).read_text() != self._inputs.identity:
                    os.close(self.locks.pop())
                    return False
                try_lock(in_use, shared=True)
        finally:
            os.close(gate)
        self._manifest_folders.append(folder)
        return True


@contextmanager
def _if_locks_work() -> Iterator[None]:
    """Skip the rest of the block on a cluster's file system that has no locks."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise


def _wait_for_lock(descriptor: int, *, shared: bool = False) -> None:
    while not try_lock(descriptor, shared=shared):
        time.sleep(0.01)


def _open_users_lock(root: Path, name: str) -> int:
    """Open the lock that all jobs with this cache share, and that clearing it takes alone."""
    folder = root / ".times" / name
    folder.mkdir(parents=True, exist_ok=True)
    return _open(folder / "users.lock")


def _recorded_path(record: Path) -> str:
    return os.fsdecode(record.read_bytes())


def _beside(cache: Path) -> Path:
    """Return the usual folder for the manifest of a cache that is used in place."""
    return cache.with_name(f".{cache.name}.matrixkit")


def _remove_manifests(folder: Path) -> None:
    """Remove those in and under it, once their caches are emptied. The locks may be in use."""
    for manifest in folder.rglob(_MANIFEST):
        manifest.unlink(missing_ok=True)


def _open(path: Path) -> int:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT)
    with suppress(PermissionError):
        path.chmod(0o666)
    return descriptor


def _file_system_time(folder: Path) -> float:
    """Read the file system's clock, since a file server's may not be ours."""
    os.utime(folder / _GATE)
    return (folder / _GATE).stat().st_mtime


def _read_manifest(folder: Path) -> CacheManifest:
    with suppress(FileNotFoundError):
        return CacheManifest.parse((folder / _MANIFEST).read_bytes())
    return CacheManifest()


def _replace(path: Path, content: bytes) -> None:
    draft = path.with_name(f"draft-{secrets.token_hex(8)}")
    draft.write_bytes(content)
    draft.chmod(0o644)
    draft.replace(path)
