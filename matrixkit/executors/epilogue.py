"""Running a job's epilogue on the host. In a container, the supervisor does it."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

_MOST_SECONDS = 60


def run_epilogue(arguments: Sequence[str], workdir: Path, env: Mapping[str, str]) -> list[str]:
    """The lines that the job's own Python prints when it is given these arguments."""
    python = "Scripts/python.exe" if os.name == "nt" else "bin/python"
    try:
        done = subprocess.run(
            [os.path.join(env["VIRTUAL_ENV"], python), *arguments],
            cwd=workdir,
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_MOST_SECONDS,
            check=False,
        )
    # The job may have removed its Python or its workdir.
    except (OSError, subprocess.TimeoutExpired):
        return []
    return done.stdout.decode(errors="replace").splitlines()
