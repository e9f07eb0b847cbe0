"""Describes, as an attempt ends, the environments that the Python hooks cannot speak for.

It runs in the cell, as text, on any Python from 3.7. Its arguments are the text of
`matrixkit_environment.py`, the file that lists the Pythons which got `packages`, the name of the
hooks' .pth file, and then the arguments of the job's other epilogue, if it has one.
"""

from __future__ import annotations

import sys

# The working directory's modules must not take the place of the standard library's.
if __name__ == "__main__" and sys.path[:1] == [""]:
    del sys.path[0]

import os
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_SECONDS = 20
_DEEPEST = 4
_CALL = """
import site
sys.path[:] = filter(None, sys.path)
site.main()
os.write(1, os.fsencode("\\n" + describe(sys.argv[1], sys.path)))
"""


def main() -> None:
    source, listing_name, pth_name, *other_epilogue = sys.argv[2:]
    listing = Path.home() / listing_name
    with suppress(OSError):
        installed = os.fsdecode(listing.read_bytes()).splitlines()
        for python in installed:
            describe(source, python, "installed")
        for python in unwatched(pth_name, listing.stat().st_mtime):
            if python not in installed:
                describe(source, python, "unwatched")
        os.write(1, b"\nenvironment end\n")
    if other_epilogue:
        subprocess.run([sys.executable, *other_epilogue], check=False)


def describe(source: str, python: str, role: str) -> None:
    command = [python, "-S", "-B", "-c", source + _CALL, role]
    try:
        lines = subprocess.check_output(command, timeout=_SECONDS).splitlines()
    except (OSError, subprocess.SubprocessError):
        # The cell may have removed it, once it was done with it.
        lines = [b"role unreadable", b"prefix " + os.fsencode(python)]
    sys.stdout.buffer.write(b"".join(b"\nenvironment " + line for line in lines) + b"\n")
    sys.stdout.buffer.flush()


def unwatched(pth_name: str, set_up_at: float) -> Iterator[str]:
    """Find those of tox and Nox, and any that the attempt made. Their Pythons may load no hooks."""
    root = Path(os.environ["MATRIXKIT_WORKSPACE"])
    for parent, folders, files in os.walk(root):
        path = Path(parent)
        parts = path.relative_to(root).parts
        if "pyvenv.cfg" in files or len(parts) == _DEEPEST or path.name == ".git":
            folders.clear()
        if "pyvenv.cfg" not in files or any(path.glob(f"lib/*/site-packages/{pth_name}")):
            continue
        if {".tox", ".nox"} & set(parts):
            # tox builds the project in `.pkg`.
            is_wanted = not path.name.startswith(".")
        else:
            is_wanted = (path / "pyvenv.cfg").stat().st_mtime > set_up_at
        if is_wanted:
            yield str(path / ("Scripts/python.exe" if os.name == "nt" else "bin/python"))


if __name__ == "__main__":
    main()
