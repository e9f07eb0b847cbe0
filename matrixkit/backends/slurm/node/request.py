"""What a batch job is asked to run, and what it says of its node."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from matrixkit.agent.rpc import register_dataclass
from matrixkit.executors.protocol import Job


@register_dataclass
@dataclass(frozen=True)
class NodeInfo:
    name: str
    gpus: tuple[str, ...]
    port: int
    # Slurm's name for it need not resolve.
    host_name: str


@register_dataclass
@dataclass(frozen=True)
class Image:
    apptainer: str
    sif: Path
    env: dict[str, str]


@register_dataclass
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
