"""The variables with which uv works in a host slot as it does in the user's own shell."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from matrixkit.executors.host import interpreters
from matrixkit.executors.protocol import Job
from matrixkit.model.package_notes import NO_SYNC, has_package_step


def for_uv(job: Job, env: Mapping[str, str]) -> dict[str, str]:
    """Return the job's variables, changed for uv. Those that the job sets itself stay."""
    changed = dict(env)
    last_folders = interpreters.installed_by_uv()
    if job.settings.python:
        python = interpreters.find(job.settings.python)
        # Given a path, `uv pip` would install there, and not into the environment that is active.
        changed.setdefault("UV_PYTHON", f"{python.implementation}@{python.version}")
        last_folders.insert(0, os.path.dirname(python.path))
    changed["PATH"] = os.pathsep.join([env["PATH"], *last_folders])
    if has_package_step(job.settings) and Path(env["HOME"], NO_SYNC).exists():
        changed["UV_NO_SYNC"] = "1"
    if "VIRTUAL_ENV" not in job.env and _uses_project_environment(job, env):
        # uv would warn of it each time, and `uv pip` would miss the project's environment.
        del changed["VIRTUAL_ENV"]
    return changed


def _uses_project_environment(job: Job, env: Mapping[str, str]) -> bool:
    if "--active" in job.script_text:
        return False
    workspace = Path(env["MATRIXKIT_WORKSPACE"])
    folders = (workspace, workspace / job.workdir)
    return job.uses_uv_project or any(map(_was_synced, folders))


def _was_synced(project: Path) -> bool:
    with suppress(OSError):
        is_from_uv = b"\nuv = " in (project / ".venv/pyvenv.cfg").read_bytes()
        return is_from_uv and (project / "uv.lock").exists()
    return False
