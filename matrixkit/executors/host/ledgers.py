"""A job's hold on its caches, and their ledgers, as files. `file_times` says what they are for."""

from __future__ import annotations

import errno
import os
import secrets
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from matrixkit.agent.locks import try_lock, unlock
from matrixkit.executors.file_times import (
    CACHE_BUSY,
    LAST_USER,
    Dating,
    Inputs,
    Ledger,
    choose_times,
    instances_to_try,
    last_users_in,
)
from matrixkit.model.errors import MachineError

_LEDGER, _GATE, _IN_USE = "ledger.json", "gate.lock", "in-use.lock"


class CacheHold:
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

    def admit(self, covered: Iterable[str]) -> Dating:
        if not self._folders:
            return Dating()
        ledgers = {folder: _read(folder) for folder in self._folders}
        for ledger in ledgers.values():
            ledger.admit(self._inputs)
        now = max(map(_file_system_time, ledgers))
        dating = choose_times(list(ledgers.values()), self._inputs, now, covered)
        for folder, ledger in ledgers.items():
            _replace(folder / _LEDGER, ledger.to_bytes())
        return dating

    def add_step(self, name: str) -> None:
        for folder in self._folders:
            ledger = _read(folder)
            ledger.add_step(name, self._inputs)
            _replace(folder / _LEDGER, ledger.to_bytes())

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


def forget_ledgers(folder: Path) -> None:
    """Remove those in and under it, once their caches are emptied. The locks may be in use."""
    for ledger in folder.rglob(_LEDGER):
        ledger.unlink(missing_ok=True)


def _open(path: Path) -> int:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT)
    with suppress(PermissionError):
        path.chmod(0o666)
    return descriptor


def _file_system_time(folder: Path) -> float:
    """A file server's clock may not be ours."""
    os.utime(folder / _GATE)
    return (folder / _GATE).stat().st_mtime


def _read(folder: Path) -> Ledger:
    with suppress(FileNotFoundError):
        return Ledger.parse((folder / _LEDGER).read_bytes())
    return Ledger()


def _replace(path: Path, content: bytes) -> None:
    draft = path.with_name(f"draft-{secrets.token_hex(8)}")
    draft.write_bytes(content)
    draft.chmod(0o644)
    draft.replace(path)
