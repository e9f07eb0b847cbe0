"""The file that every bash in a job reads first, as its BASH_ENV."""

from __future__ import annotations

import re
import shlex
from functools import cache
from importlib.resources import files

# The last one starts the watch.
_PARTS = ("context", "verdict", "background", "traps", "watch")
_READ_FILE = r"""case $_mk_file in
/*) ;;
\~*) eval "_mk_file=${_mk_file%%/*}/"'${_mk_file#*/}' ;;
*) _mk_file=./$_mk_file ;;
esac
if [ -r "$_mk_file" ]; then . "$_mk_file"; fi
"""


def pipefail_startup(inherited: str | None) -> str:
    """Read the BASH_ENV that the job would have had, then watch for failures in pipes."""
    return (_reading(inherited) if inherited else "") + _pipe_watch()


def _reading(written: str) -> str:
    """Bash expands the value as if in double quotes, then a leading `~`, and searches no PATH."""
    assignment = '_mk_file="{}"'.format(written.replace('"', '\\"'))
    return f"eval {shlex.quote(assignment)}\n{_READ_FILE}"


@cache
def _pipe_watch() -> str:
    """Without its comments, as every job is sent a copy and every bash reads it."""
    folder = files("matrixkit.executors") / "pipes"
    parts = [(folder / f"{name}.bash").read_text() for name in _PARTS]
    return re.sub(r"(?m)^ *#.*\n", "", "".join(parts))
