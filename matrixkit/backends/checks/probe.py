"""Checks of a machine's folders and engine, which run on that machine.

This file's text is also sent to SSH hosts, so it needs only Python 3.9's standard library.
"""

from __future__ import annotations

import http.client
import json
import os
import shlex
import shutil
import socket
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

_GIB = 1 << 30
# An ML image or a model often takes more than this.
_LITTLE_SPACE = 10 * _GIB
_NO_SPACE = _GIB // 4


class Result(NamedTuple):
    """A `Diagnostic` that can travel as JSON."""

    area: str
    text: str
    # The name of a `State`.
    state: str = "OK"
    fix: str = ""


def folders(state_folder: str, default_locks: str, has_models: bool = False) -> list[Result]:
    """Check the folders that a run writes to, and their disks."""
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    home = os.environ.get("HF_HOME") or f"{caches}/huggingface"
    cache = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE")
    state = _absolute(state_folder)
    hub = _absolute(os.path.expandvars(cache or f"{home}/hub"))
    locks = _absolute(os.environ.get("MATRIXKIT_LOCK_DIR") or default_locks)
    return [
        _writable("folder", state, "let this user write there"),
        _hub_cache(hub, has_models),
        _lock_folder(locks / "leases"),
        *disks([state, hub, locks]),
    ]


def _absolute(path: str) -> Path:
    return Path(os.path.expanduser(path)).absolute()


def _nearest_existing(path: Path) -> Path:
    while not os.path.lexists(path) and path != path.parent:
        path = path.parent
    return path


def _writable(area: str, path: Path, fix: str, if_not: str = "BROKEN") -> Result:
    existing = _nearest_existing(path)
    if not os.path.isdir(existing):
        return Result(area, f"{existing} is not a folder", if_not, fix)
    if not os.access(existing, os.R_OK | os.W_OK | os.X_OK):
        return Result(area, f"this user cannot write to {existing}", if_not, fix)
    if existing != path:
        return Result(area, f"{path} can be made")
    return Result(area, f"{path} is writable")


def _hub_cache(path: Path, has_models: bool) -> Result:
    fix = "let this user write there, or point HF_HOME at another folder"
    # Cells that download nothing run all the same.
    result = _writable("Hub cache", path, fix, "BROKEN" if has_models else "WARNING")
    if result.state != "OK":
        return result
    for pattern in ("*", "*/blobs", ".locks/*"):
        for folder in path.glob(pattern):
            if os.path.isdir(folder) and not os.access(folder, os.W_OK):
                fix = f'sudo chown -R "$USER" {shlex.quote(str(path))}'
                return Result("Hub cache", f"this user cannot add to {folder}", "WARNING", fix)
    return result


def _lock_folder(leases: Path) -> Result:
    fix = "let every user write there, or point MATRIXKIT_LOCK_DIR at a folder that they all can"
    if os.path.islink(leases):
        return Result("leases", f"{leases} is a link, which is not followed", "BROKEN", "remove it")
    result = _writable("leases", leases, fix)
    if result.state == "OK" and leases.is_dir():
        mode = stat.S_IMODE(leases.stat().st_mode)
        if mode & stat.S_ISVTX or not mode & (stat.S_IWGRP | stat.S_IWOTH):
            text = f"other users cannot share the leases in {leases} (mode {mode:o})"
            return Result("leases", text, "WARNING", f"chmod a+rwx,-t {shlex.quote(str(leases))}")
    return result


def disks(paths: Iterable[Path]) -> Iterator[Result]:
    """Check the free space of each file system that one of the paths is on."""
    checked = set()
    for path in paths:
        with suppress(OSError):
            existing = _nearest_existing(path)
            file_system = existing.stat().st_dev
            if file_system not in checked:
                checked.add(file_system)
                yield space(str(path), shutil.disk_usage(existing).free)


def space(where: str, free: int) -> Result:
    text = f"{free / _GIB:.1f} GiB free for {where}"
    if free >= _LITTLE_SPACE:
        return Result("disk", text)
    state = "BROKEN" if free < _NO_SPACE else "WARNING"
    return Result("disk", text, state, "free some, as with 'matrixkit clean --all'")


def gpu_runtime(info: dict[str, Any], is_here: bool) -> Result:
    """Check that the engine, which has given this `info`, can pass NVIDIA GPUs to containers."""
    area = "GPU runtime"
    if "nvidia.com/gpu" in str(info.get("DiscoveredDevices")):
        return Result(area, "the engine has found the GPUs through CDI")
    if "nvidia" in (info.get("Runtimes") or ()):
        return Result(area, "the engine has the nvidia runtime")
    # The engine needs only one of the toolkit's hooks, which it does not report.
    can_tell = is_here and "Docker Desktop" not in info.get("OperatingSystem", "")
    if can_tell and any(map(shutil.which, ("nvidia-container-runtime-hook", "nvidia-cdi-hook"))):
        return Result(area, "the NVIDIA Container Toolkit is installed")
    text = "there is no sign of the NVIDIA Container Toolkit"
    state = "BROKEN" if can_tell else "WARNING"
    return Result(area, text, state, "install it, and restart the engine")


def mounts(paths: list[str]) -> list[Result]:
    results = []
    for path in map(os.path.expanduser, paths):
        if not os.path.exists(path):
            fix = "create it, or correct mounts"
            results.append(Result("mount", f"{path} does not exist", "BROKEN", fix))
    return results


def shell(program: str) -> list[Result]:
    # A cell's Python is that of its own virtual environment.
    if program == "python" or shutil.which(program):
        return []
    return [Result("shell", f"{program} is not on PATH", "BROKEN", "install it, or set shell")]


def engine(images: list[str], needs_nvidia: bool) -> list[Result]:
    """Check the engine and its images without docker-py, which an SSH host lacks."""
    address = os.environ.get("DOCKER_HOST") or "unix:///var/run/docker.sock"
    try:
        _, body = _get(address, "/info")
        info = json.loads(body)
        results = [Result("engine", f"Docker {info.get('ServerVersion')} answers at {address}")]
        for image in images:
            status, _ = _get(address, f"/images/{quote(image)}/json")
            where = "there" if status == 200 else "still to be pulled"
            results.append(Result("image", f"{image} is {where}"))
    except (OSError, ValueError, http.client.HTTPException) as error:
        text = f"no Docker engine answers at {address}: {error}"
        fix = "start Docker there, and let the SSH user use it"
        return [Result("engine", text, "UNAVAILABLE", fix)]
    if needs_nvidia:
        results.append(gpu_runtime(info, True))
    return results


def _get(address: str, path: str) -> tuple[int, bytes]:
    connection = http.client.HTTPConnection("localhost")
    with socket.socket(getattr(socket, "AF_UNIX", -1)) as connection.sock:
        connection.sock.settimeout(20)
        connection.sock.connect(address.removeprefix("unix://"))
        connection.request("GET", path)
        answer = connection.getresponse()
        return answer.status, answer.read()
