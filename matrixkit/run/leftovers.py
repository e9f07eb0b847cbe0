"""Removing what the host cells of killed runs wrote, whichever cells this run has."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from matrixkit.backends.protocol import Machine


def sweep_host(machine: Machine, state: Path, note: Callable[[str], None]) -> None:
    # A project without host cells does not pay for importing their executor.
    if not (state / "host").is_dir():
        return
    if removed := machine.open_executor(containers=False).sweep():
        note(f"removed what killed runs left: {', '.join(removed)}")
