"""Other copies of Nox than the installed one. Each is a folder to put on PYTHONPATH."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import nox

from support import needs, quick

_PYPROJECT = Path(__file__).parents[2] / "pyproject.toml"
OLDEST = re.search(r'"nox>=([\d.]+)"', _PYPROJECT.read_text())[1]


def fetched(requirement, folder):
    """Install one requirement, or a list of them, into the folder."""
    quick.needs_server()
    wanted = [requirement] if isinstance(requirement, str) else requirement
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--target", folder, *wanted]
    done = subprocess.run(install, capture_output=True, text=True)
    if done.returncode:
        needs.lacking(f"{requirement} cannot be fetched: {done.stderr.strip()[-200:]}")
    return folder


def rewritten(pattern, replacement, folder):
    """The installed Nox as its authors might refactor it: it works, with other names inside."""
    source = Path(nox.__file__).parent
    copy = shutil.copytree(source, folder / "nox", ignore=shutil.ignore_patterns("__pycache__"))
    changes = 0
    for path in copy.glob("*.py"):
        text, count = re.subn(pattern, replacement, path.read_text())
        changes += count
        path.unlink()
        path.with_stem(re.sub(pattern, replacement, path.stem)).write_text(text)
    assert changes, f"Nox no longer has {pattern}"
    return folder
