"""`--shell` and `--shell-on-failure`."""

from __future__ import annotations

import os
import shlex
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace

from matrixkit.agent.masking import Masker, Secrets
from matrixkit.cli import keyboard
from matrixkit.executors.protocol import Enterable, ShellRequest
from matrixkit.model import powershell
from matrixkit.model.errors import MatrixkitError, UsageError
from matrixkit.model.result import Outcome
from matrixkit.model.shell import Script
from matrixkit.model.text import counted, one_line
from matrixkit.plan.project import ProjectContext
from matrixkit.plan.selection import Selection
from matrixkit.record.store import RunStore
from matrixkit.run.options import RunOptions, ShellMode

_OTHER_MACHINES = ("ssh", "slurm", "tpu_vm")


class ConsoleShell:
    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self.began = False
        # The shell's, once it has ended by itself.
        self.status: int | None = None

    def arrange(
        self, project: ProjectContext, selection: Selection, options: RunOptions
    ) -> RunOptions:
        check_shell_options(selection, options)
        if options.shell is ShellMode.ON_FAILURE:
            return replace(options, debug_shell=self)
        # Apart from the project's history, and kept only for the logs of a set-up that fails.
        store = RunStore(project.state / "shell")
        for earlier in store.ids():
            if not store.is_live(earlier):
                store.remove(earlier)
        return replace(options, debug_shell=self, store=store)

    def visit(
        self,
        place: Enterable,
        script: Script,
        after: Outcome | None,
        hidden: Secrets,
        cancel: threading.Event,
    ) -> None:
        size = keyboard.terminal_size()
        env = {"TERM": os.environ.get("TERM", "xterm")} if size else {}
        if after:
            self._say(f"{after.status.value} ({after.cause}): {one_line(after.reason or '')}")
        self.began = True
        try:
            with place.shell(ShellRequest(script, size, env)) as shell:
                state = "as the failure left it" if after else "as it is before its script"
                self._say(f"this shell is in the cell, {state}; to leave, type exit")
                command = _typed(shell.script_command)
                self._say(hidden.mask_text(f"run its script with: {command}"))
                self.status = keyboard.stream(shell, Masker(hidden), cancel)
        except (MatrixkitError, OSError) as error:
            # A shell that fails must not change the verdict.
            self._say(hidden.mask_text(f"the shell failed: {error}"))


def _typed(words: Sequence[str]) -> str:
    if words[0] == "pwsh":
        return " ".join([*words[:-1], powershell.literal(words[-1])])
    return shlex.join(words)


def check_shell_options(selection: Selection, options: RunOptions) -> None:
    assert options.shell
    flag = options.shell.value
    if sys.platform == "win32":
        raise UsageError(f"{flag} does not work on Windows", "leave it out")
    if len(cells := selection.cells) != 1:
        raise UsageError(
            f"{flag} needs exactly one cell, but the selection has {counted(len(cells), 'cell')}",
            f"name one by its id, such as {cells[0].id}" if cells else "name one by its id",
        )
    if options.output and options.shell is ShellMode.INSTEAD:
        raise UsageError("--shell leaves no record for --output", "leave one of them out")
    for name in _OTHER_MACHINES:
        if any(getattr(settings, name, None) for settings in cells[0].variants):
            raise UsageError(
                f"{flag} works only on this machine, and {cells[0].id} has {name}",
                f"run matrixkit on that machine, or bring the cell here with --set {name}=",
            )
