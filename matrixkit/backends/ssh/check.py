"""Questions for a machine behind SSH. No agent is started there, and no file is written."""

from __future__ import annotations

import json
import os
import subprocess
import threading
from contextlib import suppress
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from matrixkit.agent.system import System
from matrixkit.backends.ssh.connection import (
    LOGIN_SECONDS,
    AgentGoneError,
    Connection,
    from_root,
    python_word,
    ssh_command,
)
from matrixkit.model.errors import MachineError
from matrixkit.model.settings import Ssh
from matrixkit.model.text import one_line

_ANSWER_SECONDS = 90
# Tells the answer from whatever the login shell prints.
_MARK = "matrixkit-answer "


class Board(System):
    def __init__(self, target: Ssh, root: Path) -> None:
        self._target = from_root(target, root)
        self._evaluate = cache(self._send)

    def log_in(self) -> None:
        """As a run does, to fail as a run would; but it looks for an agent where there is none."""
        with suppress(AgentGoneError):
            Connection(self._target, os.devnull).establish(LOGIN_SECONDS, threading.Event())

    def probe(self, function: str, *arguments: object) -> Any:
        """Call a function of `probe` there."""
        return self._evaluate("backends/checks/probe.py", f"{function}(*{arguments!a})")

    def variable(self, name: str) -> str | None:
        return self._ask("variable", name)  # type: ignore[no-any-return]

    def has_program(self, name: str) -> bool:
        return bool(self._ask("has_program", name))

    def run(self, command: list[str], seconds: float) -> tuple[int, str, str] | None:
        return self._ask("run", command, seconds)  # type: ignore[no-any-return]

    def absent(self, paths: list[str]) -> list[str]:
        return list(self._ask("absent", paths))

    def glob(self, pattern: str) -> list[str]:
        return list(self._ask("glob", pattern))

    def pci_functions(self) -> list[dict[str, str]]:
        return list(self._ask("pci_functions"))

    def _ask(self, method: str, *arguments: object) -> Any:
        return self._evaluate("agent/system.py", f"System().{method}(*{arguments!a})")

    def _send(self, module: str, expression: str) -> Any:
        source = files("matrixkit").joinpath(module).read_text(encoding="utf-8")
        program = f"{source}\nimport json\nprint({_MARK!r} + json.dumps({expression}))\n"
        command = ssh_command(self._target, f"{python_word(self._target)} -ISB -")
        try:
            done = subprocess.run(
                command, input=program.encode(), capture_output=True, timeout=_ANSWER_SECONDS
            )
            if (found := done.stdout.partition(_MARK.encode()))[1]:
                return json.loads(found[2].splitlines()[0])
            why = done.stderr.decode(errors="replace")[-300:]
        except subprocess.TimeoutExpired:
            why = f"nothing came in {_ANSWER_SECONDS} s"
        raise MachineError(
            f"{self._target.host} did not answer a question: {one_line(why)}",
            "check the machine and the network, and look again",
            cause="transport",
        )
