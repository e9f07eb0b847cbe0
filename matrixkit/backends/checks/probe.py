"""Looking at a machine's folders and engine, from that machine.

This file's text is also sent to others, so it needs only Python 3.9 and its standard library.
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
from typing import Any
from urllib.parse import quote

# The area, what was seen, the name of a `State`, and the fix.
Seen = tuple[str, str, str, str]
_GIB = 1 << 30
# An ML image or a model often takes more than the first.
_LITTLE_SPACE, _NO_SPACE = 10 * _GIB, _GIB // 4


def folders(state: str, default_locks: str) -> list[Seen]:
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    home = os.environ.get("HF_HOME") or f"{caches}/huggingface"
    hub = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    locks = os.environ.get("MATRIXKIT_LOCK_DIR") or default_locks
    paths = [
        Path(os.path.expanduser(p)).absolute() for p in (state, os.path.expandvars(hub), locks)
    ]
    return [
        _writable("folder", paths[0], "let this user write there"),
        _hub_cache(paths[1]),
        _lock_folder(paths[2] / "leases"),
        *disks(paths),
    ]


def _nearest(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if os.path.lexists(each))


def _writable(area: str, path: Path, fix: str, if_not: str = "BROKEN") -> Seen:
    there = _nearest(path)
    if not os.path.isdir(there):
        return area, f"{there} is not a folder", if_not, fix
    if not os.access(there, os.R_OK | os.W_OK | os.X_OK):
        return area, f"this user cannot write to {there}", if_not, fix
    return area, f"{path} {'is writable' if there == path else 'can be made'}", "OK", ""


def _hub_cache(path: Path) -> Seen:
    area, fix = "Hub cache", "let this user write there, or point HF_HOME at another folder"
    # Cells that download nothing run all the same.
    seen = _writable(area, path, fix, "WARNING")
    inside = (each for glob in ("*", "*/blobs", ".locks/*") for each in path.glob(glob))
    for each in inside if seen[2] == "OK" else ():
        if os.path.isdir(each) and not os.access(each, os.W_OK):
            fix = f'sudo chown -R "$USER" {shlex.quote(str(path))}'
            return area, f"this user cannot add to {each}", "WARNING", fix
    return seen


def _lock_folder(leases: Path) -> Seen:
    fix = "let every user write there, or point MATRIXKIT_LOCK_DIR at a folder that they all can"
    if os.path.islink(leases):
        return "leases", f"{leases} is a link, which is not followed", "BROKEN", "remove it"
    seen = _writable("leases", leases, fix)
    if seen[2] == "OK" and leases.is_dir():
        mode = stat.S_IMODE(leases.stat().st_mode)
        if mode & stat.S_ISVTX or not mode & (stat.S_IWGRP | stat.S_IWOTH):
            text = f"other users cannot share the leases in {leases} (mode {mode:o})"
            return "leases", text, "WARNING", f"chmod a+rwx,-t {shlex.quote(str(leases))}"
    return seen


def disks(paths: Iterable[Path]) -> Iterator[Seen]:
    known = set()
    for path in paths:
        with suppress(OSError):
            there = _nearest(path)
            if there.stat().st_dev not in known:
                known.add(there.stat().st_dev)
                yield space(str(path), shutil.disk_usage(there).free)


def space(where: str, free: int) -> Seen:
    text = f"{free / _GIB:.1f} GiB free for {where}"
    if free >= _LITTLE_SPACE:
        return "disk", text, "OK", ""
    state = "BROKEN" if free < _NO_SPACE else "WARNING"
    return "disk", text, state, "free some, as with 'matrixkit clean --all'"


def gpu_runtime(info: dict[str, Any], is_here: bool) -> Seen:
    area = "GPU runtime"
    if "nvidia.com/gpu" in str(info.get("DiscoveredDevices")):
        return area, "the engine has found the GPUs through CDI", "OK", ""
    if "nvidia" in (info.get("Runtimes") or ()):
        return area, "the engine has the nvidia runtime", "OK", ""
    # The engine needs only one of the toolkit's hooks, which it does not report.
    can_tell = is_here and "Docker Desktop" not in info.get("OperatingSystem", "")
    if can_tell and any(map(shutil.which, ("nvidia-container-runtime-hook", "nvidia-cdi-hook"))):
        return area, "the NVIDIA Container Toolkit is installed", "OK", ""
    text = "there is no sign of the NVIDIA Container Toolkit"
    return area, text, "BROKEN" if can_tell else "WARNING", "install it, and restart the engine"


def mounts(paths: list[str]) -> list[Seen]:
    absent = (path for path in map(os.path.expanduser, paths) if not os.path.exists(path))
    return [
        ("mount", f"{p} does not exist", "BROKEN", "create it, or correct mounts") for p in absent
    ]


def shell(program: str) -> list[Seen]:
    # A cell's Python is that of its own virtual environment.
    if program == "python" or shutil.which(program):
        return []
    return [("shell", f"{program} is not on PATH", "BROKEN", "install it, or set shell")]


def engine(images: list[str], on_gpus: bool) -> list[Seen]:
    """For a machine that has no docker-py."""
    address = os.environ.get("DOCKER_HOST") or "unix:///var/run/docker.sock"
    try:
        info = json.loads(_ask(address, "/info")[1])
        held = {image: _ask(address, f"/images/{quote(image)}/json")[0] == 200 for image in images}
    except (OSError, ValueError, http.client.HTTPException) as error:
        fix = "start Docker there, and let the SSH user use it"
        return [("engine", f"no Docker engine answers at {address}: {error}", "UNAVAILABLE", fix)]
    return [
        ("engine", f"Docker {info.get('ServerVersion')} answers at {address}", "OK", ""),
        *(
            ("image", f"{image} is {'there' if has else 'still to be pulled'}", "OK", "")
            for image, has in held.items()
        ),
        *([gpu_runtime(info, True)] if on_gpus else []),
    ]


def _ask(address: str, path: str) -> tuple[int, bytes]:
    connection = http.client.HTTPConnection("localhost")
    with socket.socket(getattr(socket, "AF_UNIX", -1)) as connection.sock:
        connection.sock.settimeout(20)
        connection.sock.connect(address.removeprefix("unix://"))
        connection.request("GET", path)
        answer = connection.getresponse()
        return answer.status, answer.read()
