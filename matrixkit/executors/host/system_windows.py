"""The host's conventions on Windows."""

from __future__ import annotations

import sys

assert sys.platform == "win32"

import _winapi
import os
import re
import stat
import subprocess
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from matrixkit.executors.protocol import Shell
from matrixkit.model.errors import UsageError

SCRIPTS, SITE_PACKAGES = "Scripts", "Lib/site-packages"
# Without these, programs cannot load their libraries, open a socket or find a compiler.
_OF_THE_SYSTEM = re.compile(
    r"SYSTEM(ROOT|DRIVE)|WINDIR|COMSPEC|PATHEXT|OS|(COMMON)?PROGRAM(FILES(\(\w+\))?|W6432|DATA)"
    r"|ALLUSERSPROFILE|PROCESSOR_[A-Z0-9]+|NUMBER_OF_PROCESSORS|USER(NAME|DOMAIN)|COMPUTERNAME"
)


def user_environment(home: Path, scratch: Path) -> dict[str, str]:
    data = {"APPDATA": home / "AppData/Roaming", "LOCALAPPDATA": home / "AppData/Local"}
    for folder in data.values():
        folder.mkdir(parents=True, exist_ok=True)
    return {
        **{name: value for name, value in os.environ.items() if _OF_THE_SYSTEM.fullmatch(name)},
        **{name: str(folder) for name, folder in data.items()},
        **dict.fromkeys(("HOME", "USERPROFILE"), str(home)),
        **dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(scratch)),
        # Logs are UTF-8, where Python would write the ANSI code page to a pipe.
        "PYTHONIOENCODING": "utf-8",
    }


def apart(locks: Sequence[int]) -> dict[str, Any]:
    """A lock belongs to one process here, and cannot be handed on."""
    return {"creationflags": subprocess.CREATE_NO_WINDOW}


def link_folder(link: Path, folder: Path) -> None:
    """A junction, as a symbolic link takes a privilege."""
    _winapi.CreateJunction(str(folder), str(link))


def remove_file(path: str | Path) -> None:
    try:
        os.unlink(path)
    except PermissionError:
        # Git's objects, for one, are read-only.
        os.chmod(path, stat.S_IWRITE)
        os.unlink(path)


def open_shell(*_: object) -> AbstractContextManager[Shell]:
    raise UsageError("a shell cannot be opened on Windows")
