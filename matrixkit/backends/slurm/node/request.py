"""What a job is asked to run."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from matrixkit.executors.protocol import Job


@dataclass(frozen=True)
class Image:
    apptainer: str
    sif: Path
    env: dict[str, str]


@dataclass(frozen=True)
class LaunchRequest:
    # Without its files, which are in `source`.
    job: Job
    # The folders of its snapshot and of those under it, oldest first.
    snapshots: list[Path]
    source: Path | None
    image: Image | None
    # Where a commit goes.
    draft: Path
    caches: Path
    root: Path
    scratch: str | None
