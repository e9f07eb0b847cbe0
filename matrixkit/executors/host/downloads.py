"""The download cache as a folder of this machine. See `executors.downloads`."""

from __future__ import annotations

import os
import secrets
import subprocess
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from matrixkit.agent.locks import try_lock
from matrixkit.executors import downloads
from matrixkit.executors.environment import sets_pip_cache
from matrixkit.executors.host import trees
from matrixkit.executors.host.system import detached, link_folder
from matrixkit.executors.protocol import Job

# Among the folders of `caches`, whose names cannot start with a dot.
_FOLDER, _LOCK = ".downloads", ".downloads.lock"
# From the home folder, on Linux, macOS and Windows.
_PIP_CACHES = (".cache/pip", "Library/Caches/pip", "AppData/Local/pip")


@contextmanager
def using_downloads(root: Path, job: Job) -> Iterator[Path | None]:
    """Yield the folder, which nobody empties meanwhile. None for a job that has no use for it."""
    if not downloads.tools_of(job):
        yield None
        return
    with _lock_file(root) as lock:
        while not _try_lock(lock, shared=True):
            time.sleep(0.01)
        (root / _FOLDER).mkdir(exist_ok=True)
        yield root / _FOLDER


def remove_downloads(root: Path, *, dry_run: bool) -> list[str]:
    """Empty the cache, unless a job is using it."""
    folder = root / _FOLDER
    if not folder.exists():
        return []
    with _lock_file(root) as lock:
        if not _try_lock(lock, shared=False):
            return []
        if dry_run:
            return [downloads.TITLE]
        # At one stroke, since uv would install what is left of a wheel.
        folder.rename(root / f"{_FOLDER}-removed-{secrets.token_hex(8)}")
    for removed in root.glob(f"{_FOLDER}-removed-*"):
        trees.remove(removed)
    return [downloads.TITLE]


@contextmanager
def _lock_file(root: Path) -> Iterator[int]:
    root.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(root / _LOCK, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _try_lock(descriptor: int, *, shared: bool) -> bool:
    # Some clusters' file systems have no locks.
    with suppress(OSError):
        return try_lock(descriptor, shared=shared)
    return True


class JobDownloads:
    """What one job without a container has of the cache."""

    def __init__(self, shared: Path | None, live: Path, scratch: Path) -> None:
        self._shared = shared
        self._live = live.resolve()
        self._pip_cache = scratch / "pip-cache"
        self._mark = scratch / "wheels-lent"
        # Only while it has the shared wheels.
        self._uv_cache: Path | None = None

    def lend(self, job: Job, env: Mapping[str, str]) -> dict[str, str]:
        """Give the cache to the tools for which the job has no other. Returns their variables."""
        if self._shared is None:
            return {}
        tools = downloads.tools_of(job)
        added: dict[str, str] = {}
        home = Path(env["HOME"])
        caches = Path(env.get("XDG_CACHE_HOME") or home / ".cache")
        pip_caches = (caches / "pip", *(home / path for path in _PIP_CACHES))
        if "pip" in tools and all(map(self._is_private, pip_caches)):
            added |= self._lend_to_pip(self._shared, job, env)
        # Its wheels are moved by a shell script.
        if "uv" in tools and self._is_private(caches / "uv") and os.name != "nt":
            added |= self._lend_to_uv(self._shared, caches / "uv", env)
        return added

    def keep(self) -> None:
        """Share the job's new wheels, and take all shared ones out of its files."""
        uv_cache, self._uv_cache = self._uv_cache, None
        if uv_cache and uv_cache.is_dir() and self._is_private(uv_cache):
            self._call("mk_keep_wheels", uv_cache, self._mark)

    def report(self) -> list[str]:
        if self._shared is None or os.name == "nt":
            return []
        return self._call("mk_report_downloads").splitlines()

    def _is_private(self, path: Path) -> bool:
        """Whether it is among the job's own files, and so is not a cache of the user's."""
        return path.is_absolute() and path.resolve().is_relative_to(self._live)

    def _lend_to_pip(self, shared: Path, job: Job, env: Mapping[str, str]) -> dict[str, str]:
        if env.get("PIP_CACHE_DIR") or sets_pip_cache(job, env):
            return {}
        trees.remove(self._pip_cache)
        self._pip_cache.mkdir()
        for name in downloads.PIP_FOLDERS:
            (shared / "pip" / name).mkdir(parents=True, exist_ok=True)
            link_folder(self._pip_cache / name, shared / "pip" / name)
        return {**downloads.PIP_VARIABLES, "PIP_CACHE_DIR": str(self._pip_cache)}

    def _lend_to_uv(self, shared: Path, uv_cache: Path, env: Mapping[str, str]) -> dict[str, str]:
        if env.get("UV_CACHE_DIR") or env.get("UV_LINK_MODE", "") not in downloads.UV_LINK_MODES:
            return {}
        if self._uv_cache is None:
            self._uv_cache = uv_cache
            self._mark.touch()
            if (shared / "uv").exists():
                self._call("mk_lend_wheels", uv_cache, self._mark)
        return downloads.UV_VARIABLES

    def _call(self, function: str, *paths: Path) -> str:
        script = f'{downloads.shell_functions("wheels.sh")}\n"$0" "$@"'
        done = subprocess.run(
            ["/bin/sh", "-c", script, function, str(self._shared), *paths],
            env={"PATH": os.pathsep.join([*os.get_exec_path(), os.defpath])},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=False,
            **detached(()),
        )
        return os.fsdecode(done.stdout)
