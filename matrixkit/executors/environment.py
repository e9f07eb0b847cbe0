"""The variables that a job gets from any executor, and the BASH_ENV that its shells read."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping
from functools import cache
from importlib.resources import files

from matrixkit.executors.protocol import Job
from matrixkit.model.shell import Script

# Output arrives as it is printed, and a hung Python can show its stacks.
_PYTHON = {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}
# The last one starts the watch.
_PARTS = ("context", "verdict", "background", "traps", "watch")
_READ_FILE = r"""case $_mk_file in
/*) ;;
\~*) eval "_mk_file=${_mk_file%%/*}/"'${_mk_file#*/}' ;;
*) _mk_file=./$_mk_file ;;
esac
if [ -r "$_mk_file" ]; then . "$_mk_file"; fi
"""


def job_environment(
    job: Job, *, workspace: str, artifacts: str, hub_cache: str | None, caches: Mapping[str, str]
) -> dict[str, str]:
    """Return a job's variables. The paths are as the job sees them."""
    env = {**_PYTHON, **job.host_inputs.env}
    if hub_cache:
        env["HF_HUB_CACHE"] = f"{hub_cache}/{job.host_inputs.hub_view}".rstrip("/")
    for name, path in caches.items():
        env["MATRIXKIT_CACHE_" + name.upper().replace("-", "_").replace(".", "_")] = path
    return {
        **env,
        **job.env,
        **job.attachment.env,
        "MATRIXKIT_WORKSPACE": workspace,
        "MATRIXKIT_ARTIFACTS": artifacts,
    }


def constraint_variables(path: str, env: Mapping[str, str]) -> dict[str, str]:
    """Add a constraints file for pip and uv, to any that the job already has."""
    return {
        name: f"{env.get(name, '')} {path}".strip() for name in ("PIP_CONSTRAINT", "UV_CONSTRAINT")
    }


def interactive_program(script: Script) -> tuple[str, ...]:
    """Choose a shell that reads no start-up file, so that its variables are the cell's."""
    if script.program[0] == "pwsh":
        return ("pwsh", "-NoLogo", "-NoProfile")
    start = "export PS1='($MATRIXKIT_CELL) ${PWD##*/}$ '; command -v bash >/dev/null || exec sh"
    return ("/bin/sh", "-c", f"{start}; exec bash --norc")


def pipefail_startup(inherited: str | None) -> str:
    """Read the BASH_ENV that the job would have had, then watch for failures in pipes."""
    return (_reading(inherited) if inherited else "") + _pipe_watch()


def _reading(written: str) -> str:
    """Read the file as bash would: expanded as in double quotes, then `~`, and with no PATH."""
    assignment = '_mk_file="{}"'.format(written.replace('"', '\\"'))
    return f"eval {shlex.quote(assignment)}\n{_READ_FILE}"


@cache
def _pipe_watch() -> str:
    """Join the parts without their comments, as every job is sent a copy for every bash."""
    folder = files("matrixkit.executors") / "pipes"
    parts = [(folder / f"{name}.bash").read_text() for name in _PARTS]
    return re.sub(r"(?m)^ *#.*\n", "", "".join(parts))
