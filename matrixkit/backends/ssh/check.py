"""Checks of an SSH host. No agent is started there, and no file is written."""

from __future__ import annotations

import json
import os
import subprocess
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, cached_property, partial
from importlib.resources import files
from typing import Any, cast

from matrixkit.agent.locks import DEFAULT_FOLDER
from matrixkit.agent.system import System
from matrixkit.backends.checks.requirements import (
    DeviceCheck,
    models_are_copied,
    needs_nvidia_runtime,
    required_images,
    shell_program,
)
from matrixkit.backends.protocol import BackendContext, Diagnostic, State
from matrixkit.backends.ssh.connection import (
    LOGIN_SECONDS,
    AgentGoneError,
    Connection,
    from_root,
    python_word,
    ssh_command,
)
from matrixkit.backends.ssh.mounts import source_on_host
from matrixkit.model.errors import MachineError
from matrixkit.model.settings import Settings, Ssh
from matrixkit.model.text import one_line

_ANSWER_SECONDS = 90
# Tells the answer from whatever the login shell prints.
_MARK = "matrixkit-answer "


class SshCheck:
    def __init__(self, target: Ssh, context: BackendContext) -> None:
        self._target = from_root(target, context.root)
        self._context = context
        self._system = _RemoteSystem(self._target)
        self._devices = DeviceCheck.probing(context.pools, cast(System, self._system), "it")

    def check(self, settings: Settings) -> Iterator[Diagnostic]:
        host = self._target.host
        yield self._login
        if self._login.state is not State.OK:
            return
        for diagnostic in self._devices.check(settings):
            yield diagnostic.on(host)
        try:
            results = self._probe(settings)
        except MachineError as error:
            yield Diagnostic.from_error("machine", error)
            return
        for result in results:
            yield Diagnostic.from_probe(result).on(host)
        if settings.in_container:
            yield from self._check_mounts(settings)
        if settings.models:
            yield models_are_copied(host)

    @cached_property
    def _login(self) -> Diagnostic:
        """Log in as a run does, to fail as it would, but look for an agent where there is none."""
        try:
            with suppress(AgentGoneError):
                Connection(self._target, os.devnull).establish(LOGIN_SECONDS, threading.Event())
        except MachineError as error:
            return Diagnostic.from_error("machine", error)
        return Diagnostic("machine", f"{self._target.host} lets this user in, and has Python")

    def _probe(self, settings: Settings) -> list[list[str]]:
        probe = self._system.probe
        folders = probe("folders", self._target.dir, DEFAULT_FOLDER, bool(settings.models))
        if not settings.in_container:
            return [*folders, *probe("shell", shell_program(settings))]
        images = required_images(settings, self._context.root)
        engine = probe("engine", images, needs_nvidia_runtime(settings, self._context.pools))
        return [*folders, *engine]

    def _check_mounts(self, settings: Settings) -> Iterator[Diagnostic]:
        host = self._target.host
        try:
            sources = [source_on_host(mount.source, host) for mount in settings.mounts]
            for result in self._system.probe("mounts", sources):
                yield Diagnostic.from_probe(result).on(host)
        except MachineError as error:
            yield Diagnostic.from_error("mount", error)


class _RemoteSystem:
    """Stands for a `System`. Each question takes a login, which is sent the code to run."""

    def __init__(self, target: Ssh) -> None:
        self._target = target
        self._evaluate = cache(self._send)

    def probe(self, function: str, *arguments: object) -> Any:
        """Call a function of `checks.probe` there."""
        return self._evaluate("backends/checks/probe.py", f"{function}(*{arguments!a})")

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self._ask, method)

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
            _, mark, answer = done.stdout.partition(_MARK.encode())
            if mark:
                return json.loads(answer.splitlines()[0])
            why = done.stderr.decode(errors="replace")[-300:]
        except subprocess.TimeoutExpired:
            why = f"nothing came in {_ANSWER_SECONDS} s"
        raise MachineError(
            f"{self._target.host} did not answer a question: {one_line(why)}",
            "check the machine and the network, and look again",
            cause="transport",
        )
