"""Removing what a job wrote, when the process that should have done so was killed."""

from __future__ import annotations

import os
import shutil
import stat
from contextlib import suppress
from pathlib import Path

from matrixkit.agent.identity import is_provably_dead, own_identity

_OWNER_FILE = "owner"
# In a job's folder. It holds the path of the job's temporary folder, which lies elsewhere.
SCRATCH_FILE = "scratch-path"


def remove_quietly(path: str | Path) -> None:
    """Remove a file or a folder, read-only parts included. What cannot be removed stays."""
    with suppress(OSError):
        if not stat.S_ISDIR(os.lstat(path).st_mode):
            os.unlink(path)
            return
        shutil.rmtree(path, ignore_errors=True)
        # These raise if it is gone already.
        os.chmod(path, 0o700)
        for name in os.listdir(path):
            remove_quietly(os.path.join(path, name))
        os.rmdir(path)


def scratch_of(job_folder: Path) -> list[Path]:
    """Find the temporary folder that a job's folder names, if that still exists."""
    with suppress(OSError, ValueError):
        scratch = Path(os.fsdecode((job_folder / SCRATCH_FILE).read_bytes()))
        if scratch.name.startswith("matrixkit-") and scratch.exists():
            return [scratch]
    return []


def claim_folder(folder: Path) -> None:
    """Mark a new `matrixkit-*` folder as ours, and remove those of dead processes beside it."""
    (folder / _OWNER_FILE).write_text(own_identity())
    for owner in folder.parent.glob(f"matrixkit-*/{_OWNER_FILE}"):
        with suppress(OSError, ValueError):
            is_own_user = owner.parent.lstat().st_uid == folder.stat().st_uid
            if is_own_user and is_provably_dead(owner.read_text()):
                for path in (*scratch_of(owner.parent), owner.parent):
                    remove_quietly(path)
