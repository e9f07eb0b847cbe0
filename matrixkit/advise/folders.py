"""The folders that a run writes to, and the space on their disks."""

from __future__ import annotations

import os
import shlex
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from matrixkit.advise.signs import Sign, State
from matrixkit.agent.locks import lock_folder_path

_GIB = 1 << 30
# An ML image or a model often takes more than the first.
_LITTLE_SPACE, _NO_SPACE = 10 * _GIB, _GIB // 4


def signs(state: Path) -> Iterator[Sign]:
    from huggingface_hub import constants

    hub, locks = Path(constants.HF_HUB_CACHE).absolute(), lock_folder_path().absolute()
    yield _writable("records", state, "let this user write there")
    yield _hub_cache(hub)
    yield _lock_folder(locks)
    yield from disks([state, hub, locks])


def _nearest(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if os.path.lexists(each))


def _writable(area: str, path: Path, fix: str) -> Sign:
    there = _nearest(path)
    if not os.path.isdir(there):
        return Sign(area, f"{there} is not a folder", State.BROKEN, fix)
    if not os.access(there, os.R_OK | os.W_OK | os.X_OK):
        return Sign(area, f"this user cannot write to {there}", State.BROKEN, fix)
    return Sign(area, f"{path} {'is writable' if there == path else 'can be made'}")


def _hub_cache(path: Path) -> Sign:
    area, fix = "Hub cache", "let this user write there, or point HF_HOME at another folder"
    if (sign := _writable(area, path, fix)).state is not State.FINE:
        # Cells that download nothing run all the same.
        return Sign(area, sign.text, State.DOUBTFUL, fix)
    inside = (each for glob in ("*", "*/blobs", ".locks/*") for each in path.glob(glob))
    if closed := [each for each in inside if os.path.isdir(each) and not os.access(each, os.W_OK)]:
        return Sign(
            area,
            f"this user cannot add to {closed[0]}",
            State.DOUBTFUL,
            f'sudo chown -R "$USER" {shlex.quote(str(path))}',
        )
    return sign


def _lock_folder(path: Path) -> Sign:
    area, leases = "leases", path / "leases"
    fix = "let every user write there, or point MATRIXKIT_LOCK_DIR at a folder that they all can"
    if os.path.islink(leases):
        return Sign(area, f"{leases} is a link, which is not followed", State.BROKEN, "remove it")
    sign = _writable(area, leases, fix)
    if sign.state is State.FINE and leases.is_dir():
        mode = stat.S_IMODE(leases.stat().st_mode)
        if mode & 0o1003 != 0o003 and mode & 0o1030 != 0o030:
            text = f"other users cannot share the leases in {leases} (mode {mode:o})"
            return Sign(area, text, State.DOUBTFUL, f"chmod 0777 {shlex.quote(str(leases))}")
    return sign


def disks(paths: Iterable[Path]) -> Iterator[Sign]:
    seen = set()
    for path in paths:
        with suppress(OSError):
            there = _nearest(path)
            if (disk := there.stat().st_dev) not in seen:
                seen.add(disk)
                yield space(str(path), shutil.disk_usage(there).free)


def space(where: str, free: int) -> Sign:
    text = f"{free / _GIB:.1f} GiB free for {where}"
    if free >= _LITTLE_SPACE:
        return Sign("disk", text)
    state = State.BROKEN if free < _NO_SPACE else State.DOUBTFUL
    return Sign("disk", text, state, "free some, as with 'matrixkit clean --all'")
