"""The variables that a job gets from any executor."""

from __future__ import annotations

from collections.abc import Mapping

from matrixkit.executors.protocol import Job
from matrixkit.model.shell import Script

# Output arrives as it is printed, and a hung Python can show its stacks.
_PYTHON = {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}


def job_environment(
    job: Job, *, workspace: str, artifacts: str, hub_cache: str | None, caches: Mapping[str, str]
) -> dict[str, str]:
    """The paths are as the job sees them."""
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
    """pip and uv take several files, so any that the job already has still count."""
    return {
        name: f"{env.get(name, '')} {path}".strip() for name in ("PIP_CONSTRAINT", "UV_CONSTRAINT")
    }


def interactive_program(script: Script) -> tuple[str, ...]:
    """A shell that reads no start-up file, so that its variables are the cell's."""
    if script.program[0] == "pwsh":
        return ("pwsh", "-NoLogo", "-NoProfile")
    start = "export PS1='($MATRIXKIT_CELL) ${PWD##*/}$ '; command -v bash >/dev/null || exec sh"
    return ("/bin/sh", "-c", f"{start}; exec bash --norc")
