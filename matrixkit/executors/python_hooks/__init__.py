"""What every Python in a cell reads as it starts, so that nothing has to be installed there.

The files lie in a folder beside the job's `results` and `stacks`. That folder is on PYTHONPATH.
As many scripts replace PYTHONPATH, a .pth file in each of the cell's environments names it too.
pytest's own ways to name a plugin would not do: it fails if it then cannot import the module.
"""

from __future__ import annotations

from functools import cache
from importlib.resources import files
from typing import Literal

# In set-up they only have pip name an outage, and no .pth file is written.
# `environments` is for a cell that collects no tests, but whose versions are checked.
PythonHooks = Literal["cell", "environments", "set-up"]
_LEFT_OUT = {
    "cell": (),
    "environments": ("matrixkit_pytest",),
    "set-up": ("matrixkit_pytest", "matrixkit_only", "matrixkit_environment"),
}
PTH_NAME = "matrixkit-hooks.pth"


@cache
def hook_files(kind: PythonHooks | None) -> dict[str, str]:
    if kind is None:
        return {}
    left_out = ("__", *_LEFT_OUT[kind])
    hooks = [each for each in files(__name__).iterdir() if not each.name.startswith(left_out)]
    return {each.name: each.read_text(encoding="utf-8") for each in hooks}


def python_path(folder: str, own: str | None, separator: str) -> str:
    """Return the job's PYTHONPATH. A final slash tells `sitecustomize` that it had none."""
    return f"{folder}{separator}{own}" if own else f"{folder}/"


def pth_text(folder: str) -> str:
    """Write the one line that loads the hooks, if they are there, and leaves sys.path as it was."""
    startup = f"{folder}/matrixkit_startup.py"
    can_load = f"sys.version_info >= (3, 7) and os.path.exists({startup!a})"
    load = f"sys.path.append({folder!a}), __import__('matrixkit_startup'), sys.path.pop()"
    return f"import os, sys; {can_load} and ({load})\n"
