"""How a run was asked for."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class RunOptions:
    max_parallel: int | None = None
    fail_fast: bool = False
    fresh: bool = False
    require_hardware: bool = False
    clear_caches: tuple[str, ...] = ()
    output: Path | None = None
