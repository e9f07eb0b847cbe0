"""Finding the Python that the setting `python` names, on this machine."""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from matrixkit.model.errors import UnavailableError
from matrixkit.model.python_version import is_version, satisfies

_SECONDS = 60
_QUESTION = """
import json, os, platform, sys, sysconfig
path = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
threads = "t" if sysconfig.get_config_var("Py_GIL_DISABLED") else ""
version = platform.python_version() + threads
print(json.dumps([path, sys.implementation.name, version, sys.base_prefix, sys.version]))
"""


@dataclass(frozen=True)
class Interpreter:
    # Never that of a virtual environment or a shim.
    path: str
    implementation: str
    # As 3.12.1, or 3.13.0t for a free-threaded build.
    version: str
    # These two tell it from every other build.
    prefix: str
    build: str

    @property
    def minor_version(self) -> tuple[int, int]:
        major, minor = self.version.split(".")[:2]
        return int(major), int(minor)


def identity(wanted: str | None) -> tuple[str, str]:
    """Say what a snapshot depends on. With no setting, that is the Python that runs this."""
    if wanted is None:
        return sys.base_prefix, sys.version
    return find(wanted).prefix, find(wanted).build


@cache
def find(wanted: str) -> Interpreter:
    if is_version(wanted):
        return _with_version(wanted)
    program = shutil.which(os.path.expanduser(wanted))
    found = _ask(program, dict(os.environ)) if program else None
    if found is None:
        what = "does not run as Python 3" if program else "is not there"
        fix = "correct python, or give a version such as 3.12"
        raise UnavailableError(f"the Python {wanted} {what}", fix, cause="python")
    return found


def _with_version(wanted: str) -> Interpreter:
    # pyenv's shims are on PATH for all of its versions, but only start the one that is chosen.
    env = {**os.environ, "PYENV_VERSION": wanted}
    for program in _candidates(wanted):
        found = _ask(program, env)
        if found and satisfies(found.version, wanted):
            return found
    places = "on PATH, or known to uv" if shutil.which("uv") else "on PATH"
    raise UnavailableError(
        f"there is no Python {wanted} {places}",
        f"install it, as with 'uv python install {wanted}', or give its path under python",
        cause="python",
    )


def _candidates(wanted: str) -> Iterator[str]:
    minor = re.sub(r"^(\d+\.\d+)\.\d+", r"\1", wanted)
    for name in (f"python{minor}", "python3", "python"):
        for folder in filter(os.path.isabs, os.get_exec_path()):
            if program := shutil.which(name, path=folder):
                yield program
    yield sys.executable
    if uv := shutil.which("uv"):
        command = [uv, "python", "find", "--system", "--no-project", "--no-config", wanted]
        if program := _output(command, dict(os.environ)):
            yield program


def _ask(program: str, env: dict[str, str]) -> Interpreter | None:
    try:
        return Interpreter(*json.loads(_output([program, "-I", "-c", _QUESTION], env)))
    except (ValueError, TypeError):
        return None


def _output(command: list[str], env: dict[str, str]) -> str:
    """Return the last line that it prints, or nothing if it fails."""
    try:
        done = subprocess.run(
            command,
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_SECONDS,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return ""
    return os.fsdecode(done.stdout).strip().rpartition("\n")[2]


def installed_by_uv() -> list[str]:
    """List the folders of the user's own Pythons from uv, which a job's home does not have."""
    data = os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")
    root = Path(os.environ.get("UV_PYTHON_INSTALL_DIR") or f"{data}/uv/python").absolute()
    folders = [folder for folder in root.glob("*-*/bin") if not folder.parent.is_symlink()]

    def version(folder: Path) -> list[int]:
        return [int(number) for number in re.findall(r"\d+", folder.parent.name)[:3]]

    return [str(folder) for folder in sorted(folders, key=version, reverse=True)]
