"""Letting someone into a cell, with a shell."""

from __future__ import annotations

import threading
from typing import Protocol

from matrixkit.agent.masking import Secrets
from matrixkit.executors.protocol import Enterable
from matrixkit.model.result import Outcome
from matrixkit.model.shell import Script


class DebugShell(Protocol):
    def visit(
        self,
        place: Enterable,
        script: Script,
        after: Outcome | None,
        hidden: Secrets,
        cancel: threading.Event,
    ) -> None:
        """Returns when the shell has ended, or soon after `cancel` is set."""
