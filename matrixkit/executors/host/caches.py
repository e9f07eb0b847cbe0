"""`caches` on the host, where nothing can be mounted."""

from __future__ import annotations

import errno
import os
import secrets
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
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
    last_users_in,
    tracked_caches,
)
from matrixkit.executors.host import trees
from matrixkit.executors.host.system import link_folder
from matrixkit.model.errors import MachineError
from matrixkit.model.text import digest

_MANIFEST, _GATE, _IN_USE = "ledger.json", "gate.lock", "in-use.lock"


def lies_in(path: Path, folder: Path) -> bool:
    """Whether `path` itself does, wherever it may point."""
    return path.parent.resolve().is_relative_to(folder.resolve())


def path_in(live: Path, written: str) -> Path:
    """Where a job finds a cache."""
    # An absolute path replaces what comes before it.
    return live / "home" / written[2:] if written[:2] == "~/" else live / "workspace" / written


def attach(path: Path, folder: Path, live: Path) -> None:
    # Outside `live` is a cache that is used in place, or one inside another.
    if lies_in(path, live):
        path.parent.mkdir(parents=True, exist_ok=True)
        trees.remove(path)
        link_folder(path, folder)
    else:
        path.mkdir(parents=True, exist_ok=True)


class Caches:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def take(
        self, caches: Mapping[str, str], live: Path, cache_lock: CacheLock | None
    ) -> dict[str, Path]:
        """The folder that keeps each cache for a job in `live`."""
        folders = {}
        for name, written in sorted(caches.items()):
            own_lock = cache_lock if name in tracked_caches(caches) else None
            path = path_in(live, written)
            if not os.path.isabs(written) or lies_in(path, live):
                folders[name] = self.instance(name, "files", own_lock)
                continue
            self._use_in_place(name, path)
            if own_lock:
                own_lock.take_in_place(name, path.resolve())
            folders[name] = path
        return folders

    def instance(self, name: str, kind: str, cache_lock: CacheLock | None) -> Path:
        """One of the cache's folders of that kind which the job may use."""
        # Apart from the cache, so that emptying that does not make set-up run again.
        manifests = self._folder / ".times" / name / kind
        number = cache_lock.take_instance(manifests) if cache_lock else 1
        folder = self._folder / name / (kind if number == 1 else f"{kind}-{number}")
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def clear(self, name: str) -> list[str]:
        """Returns the folders that it spares, as they may hold more than a cache."""
        for note in (self._folder / name).glob("made-*"):
            trees.remove(_noted(note))
            remove_manifests(beside(Path(_noted(note))))
        remove_manifests(self._folder / ".times" / name)
        found = [_noted(note) for note in (self._folder / name).glob("found-*")]
        trees.remove(self._folder / name)
        return found

    def _use_in_place(self, name: str, path: Path) -> None:
        path = path.resolve()
        made, found = (self._folder / name / f"{w}-{digest(str(path))}" for w in ("made", "found"))
        made.parent.mkdir(parents=True, exist_ok=True)
        try:
            path.mkdir(parents=True)
            found.unlink(missing_ok=True)
            note = made
        except FileExistsError:
            note = made if made.exists() else found
        except OSError as error:
            raise MachineError(
                f"cannot create the cache {name} at {path}: {error.strerror}",
                "give it a path that starts with ~/, which works on the host and in containers",
                cause="host",
            ) from None
        if not note.exists() or not _noted(note):
            note.write_bytes(os.fsencode(path))


def _noted(note: Path) -> str:
    return os.fsdecode(note.read_bytes())


class CacheLock:
    """Jobs share a cache only if their sources and set-up agree."""

    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs
        # For the job's processes to inherit.
        self.locks: list[int] = []
        # Of the ledgers.
        self._folders: list[Path] = []

    def take_instance(self, folder: Path) -> int:
        """The number of an instance of a cache that no job with other inputs is using."""
        numbers = instances_to_try(last_users_in(folder), self._inputs)
        return next(number for number in numbers if self._try_take(folder / str(number)))

    def take_in_place(self, name: str, cache: Path) -> None:
        """For a folder that the config names, which has just one instance."""
        if not os.access(cache, os.W_OK):
            return
        # Beside it if possible, since scripts take an empty cache for one that they must fill.
        folder = beside(cache)
        if not folder.exists() and (
            (cache / ".matrixkit").exists() or not os.access(cache.parent, os.W_OK)
        ):
            folder = cache / ".matrixkit"
        with suppress(FileExistsError):
            folder.mkdir()
            # Whoever may write the cache may write its ledger.
            folder.chmod(cache.stat().st_mode & 0o2777)
        if not self._try_take(folder):
            problem = f"a cell with another source or set-up is using the cache {name} at {cache}"
            fix = "give it a path that starts with ~/, so that both can run at once"
            raise MachineError(problem, fix, cause=CACHE_BUSY)

    def admit(self, covered: Iterable[str]) -> FileTimes:
        if not self._folders:
            return FileTimes()
        manifests = {folder: _read(folder) for folder in self._folders}
        for manifest in manifests.values():
            manifest.admit(self._inputs)
        now = max(map(_file_system_time, manifests))
        times = choose_times(list(manifests.values()), self._inputs, now, covered)
        for folder, manifest in manifests.items():
            _replace(folder / _MANIFEST, manifest.to_bytes())
        return times

    def add_step(self, name: str) -> None:
        for folder in self._folders:
            manifest = _read(folder)
            manifest.add_step(name, self._inputs)
            _replace(folder / _MANIFEST, manifest.to_bytes())

    def close(self) -> None:
        while self.locks:
            os.close(self.locks.pop())

    def _try_take(self, folder: Path) -> bool:
        folder.mkdir(parents=True, exist_ok=True)
        gate, in_use = _open(folder / _GATE), _open(folder / _IN_USE)
        self.locks.append(in_use)
        try:
            while not try_lock(gate):
                time.sleep(0.01)
            if try_lock(in_use):
                _replace(folder / LAST_USER, self._inputs.identity.encode())
                unlock(in_use)
            elif (folder / LAST_USER).read_text() != self._inputs.identity:
                os.close(self.locks.pop())
                return False
            try_lock(in_use, shared=True)
        except OSError as error:
            # Some clusters' file systems have no locks, and caches worked there without.
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
        finally:
            os.close(gate)
        self._folders.append(folder)
        return True


def beside(cache: Path) -> Path:
    """The usual folder for the ledger of a cache that is used in place."""
    return cache.with_name(f".{cache.name}.matrixkit")


def remove_manifests(folder: Path) -> None:
    """Remove those in and under it, once their caches are emptied. The locks may be in use."""
    for manifest in folder.rglob(_MANIFEST):
        manifest.unlink(missing_ok=True)


def _open(path: Path) -> int:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT)
    with suppress(PermissionError):
        path.chmod(0o666)
    return descriptor


def _file_system_time(folder: Path) -> float:
    """A file server's clock may not be ours."""
    os.utime(folder / _GATE)
    return (folder / _GATE).stat().st_mtime


def _read(folder: Path) -> CacheManifest:
    with suppress(FileNotFoundError):
        return CacheManifest.parse((folder / _MANIFEST).read_bytes())
    return CacheManifest()


def _replace(path: Path, content: bytes) -> None:
    draft = path.with_name(f"draft-{secrets.token_hex(8)}")
    draft.write_bytes(content)
    draft.chmod(0o644)
    draft.replace(path)
