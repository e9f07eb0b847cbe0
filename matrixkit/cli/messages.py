"""Printing errors and warnings, and naming this program in a command line."""

from __future__ import annotations

import os
import shutil
import sys
from contextlib import suppress

from matrixkit.model.errors import MatrixkitError
from matrixkit.model.text import plain


def print_error(error: MatrixkitError) -> int:
    """Print the error and its fix. Returns its exit status."""
    fix = f"\n  fix: {error.fix}" if error.fix else ""
    with suppress(OSError):
        print(plain(f"matrixkit: error: {error.problem}{fix}"), file=sys.stderr)
    return int(error.exit_code)


def print_warning(text: str) -> None:
    print(plain(f"matrixkit: warning: {text}"), file=sys.stderr)


def program(name: str) -> tuple[str, ...]:
    """Return the words that start this same program from the user's shell."""
    started_as = sys.argv[0]
    on_path = shutil.which(name)
    beside_python = os.path.join(os.path.dirname(sys.executable), name)
    for path in (started_as, beside_python):
        with suppress(OSError):
            if on_path and os.path.samefile(on_path, path):
                return (name,)
    if os.path.basename(started_as) == name and os.path.isabs(started_as):
        return (started_as,)
    return (beside_python,) if os.path.exists(beside_python) else (sys.executable, "-m", name)
