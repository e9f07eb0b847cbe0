"""The host's conventions on Linux and macOS."""

from __future__ import annotations

import sys

assert sys.platform != "win32"

import getpass
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

# In a virtual environment.
SCRIPTS, SITE_PACKAGES = "bin", "lib/python*/site-packages"


def user_environment(home: Path, scratch: Path) -> dict[str, str]:
    user = str(os.getuid())
    with suppress(KeyError, OSError):
        user = getpass.getuser()
    return {"HOME": str(home), "TMPDIR": str(scratch), "USER": user, "LOGNAME": user}


def apart(locks: Sequence[int]) -> dict[str, Any]:
    """Popen's options for a process that Ctrl-C does not reach, and that keeps the locks."""
    return {"start_new_session": True, "pass_fds": locks}


def link_folder(link: Path, folder: Path) -> None:
    link.symlink_to(folder)


def remove_file(path: str | Path) -> None:
    os.unlink(path)
