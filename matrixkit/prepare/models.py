"""Fetching `models` before any lease, and getting them to the machine that runs the cell."""

from __future__ import annotations

import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import IO, Any

import msgspec

from matrixkit.backends.hub_view import make_view
from matrixkit.backends.protocol import Machine
from matrixkit.config.lock import Lock
from matrixkit.executors.host.trees import restoring_ownership
from matrixkit.executors.protocol import HostInputs, Task
from matrixkit.executors.running import file_errors
from matrixkit.model.errors import MachineError, StoppedError, UnavailableError
from matrixkit.model.settings import Model, Settings
from matrixkit.model.text import duration
from matrixkit.prepare import hub
from matrixkit.prepare.bases import Once
from matrixkit.prepare.host_environment import HostEnvironment
from matrixkit.prepare.index_settings import index_warnings
from matrixkit.prepare.tasks import Tasks

# With this process's import path, so that no file of the project is taken for a library.
_DOWNLOAD = """import sys
sys.path[:] = sys.argv[2:]
from matrixkit.prepare.hub import main
main(sys.argv[1])"""


@dataclass(frozen=True)
class Fetched:
    # By the model's name.
    commits: Mapping[str, str]
    host_inputs: HostInputs


@dataclass(frozen=True)
class Models:
    host_environment: HostEnvironment
    lock: Lock
    tasks: Tasks
    _once: Once = field(default_factory=Once)
    _locks: dict[str, threading.Lock] = field(default_factory=dict)
    # By pin, so that a branch which moves mid-run is one commit for all cells.
    _resolved: dict[str, str] = field(default_factory=dict)

    def fetch(self, settings: Settings, machine: Machine) -> Fetched:
        """Fetch the cell's models into this machine's cache, wherever the cell runs."""
        if settings.models and settings.in_container and not machine.hub_cache:
            self._once.get("engine", _require_local_engine)
        cache = self.host_environment.host_inputs.hub_cache
        with restoring_ownership(cache if settings.models else None):
            return self._fetch(settings)

    def deliver(self, settings: Settings, machine: Machine) -> None:
        """Copy the fetched models to a machine that has a cache of its own."""
        source = self.host_environment.host_inputs.hub_cache
        if machine.hub_cache is None:
            return
        for model in settings.models:
            assert source
            describe = partial(hub.in_cache, source, model, self._resolved[model.pin])
            with file_errors():
                cached = self._once.get(("files", model), describe)
            limit = settings.setup_timeout
            copy = partial(machine.hub_cache.add, cached, source, self.tasks.start, limit)
            with_retries = partial(self.tasks.with_retries, copy, settings.infra_retries)
            # Not by its name, which a TPU VM shares with the one that it replaces.
            self._once.get((id(machine), model), with_retries)

    def with_view(self, fetched: Fetched, settings: Settings, machine: Machine) -> Fetched:
        """Give an offline cell a view of its machine's cache, with its commits as `main`."""
        # Nothing makes a folder read-only for a host cell, so it at least gets one of its own.
        if not settings.offline or (settings.in_container and not settings.models):
            return fetched
        refs = []
        for model in settings.models:
            commit = self._resolved[model.pin]
            names = {"main", model.revision} - {commit}
            refs += [(hub.folder_of(model), name, commit) for name in names]
        if machine.hub_cache:
            work = partial(machine.hub_cache.make_view, refs)
        elif cache := fetched.host_inputs.hub_cache:
            work = partial(make_view, cache, refs)
        else:
            return fetched
        view = self.tasks.with_retries(work, settings.infra_retries)
        return replace(fetched, host_inputs=replace(fetched.host_inputs, hub_view=view))

    def _fetch(self, settings: Settings) -> Fetched:
        commits = {model: self._commit(model, settings) for model in settings.models}
        host_inputs = self.host_environment.host_inputs
        if settings.offline:
            host_inputs = replace(
                host_inputs, env={**host_inputs.env, "HF_HUB_OFFLINE": "1"}, hub_read_only=True
            )
        for model in commits:
            if not settings.offline and model.pin in self.lock.models:
                self.tasks.note(
                    f"warning: a cell that loads {model.name} by name gets its pin only with "
                    "offline: true"
                )
            if settings.offline and model.type == "dataset":
                self._check_dataset(model, commits[model], settings)
        for warning in index_warnings(self.host_environment.index, settings):
            self.tasks.note(f"warning: {warning}")
        return Fetched({model.name: commit for model, commit in commits.items()}, host_inputs)

    def _check_dataset(self, model: Model, commit: str, settings: Settings) -> None:
        """Offline, `load_dataset` takes what set-up prepared, of whichever revision that was."""
        steps = "\n".join(line for step in settings.setup for line in step.run)
        is_pinned = model.pin in self.lock.models or model.revision != "main"
        if not steps:
            self.tasks.note(
                f"offline, load_dataset finds {model.repo} only if a set-up step has loaded it"
            )
        elif is_pinned and commit not in steps:
            self.tasks.note(
                f"warning: offline, load_dataset gives the {model.repo} that set-up loaded, "
                f"which need not be its pin; load it there with revision='{commit}'"
            )

    def _commit(self, model: Model, settings: Settings) -> str:
        with self._locks.setdefault(model.pin, threading.Lock()):
            known = self._resolved.get(model.pin) or self.lock.models.get(model.pin, model.revision)
            pinned = msgspec.structs.replace(model, revision=known)
            work = partial(self._download, pinned, settings.setup_timeout)
            with_retries = partial(self.tasks.with_retries, work, settings.infra_retries)
            self._resolved[model.pin] = self._once.get(model, with_retries)
            return self._resolved[model.pin]

    def _download(self, model: Model, limit: float | None) -> str:
        with self.tasks.start(f"fetch {model.pin}") as task:
            reply = _download_in_subprocess(model, task, limit)
            if task.cancel.is_set():
                raise StoppedError
            if "commit" not in reply:
                problem = reply.get("problem", f"the download of {model.repo} ended early")
                task.log.note(problem)
                raise MachineError(
                    problem, reply.get("fix"), cause="hub", transient=reply.get("transient", False)
                )
        return str(reply["commit"])


def _require_local_engine() -> None:
    from matrixkit.executors.docker.engine import Engine

    try:
        is_local = Engine().is_local
    except UnavailableError:
        return  # Whoever needs this machine's engine will say so.
    if not is_local:
        raise MachineError(
            "models are fetched into this machine's Hub cache, which a remote engine cannot see",
            "run matrixkit on the engine's machine, or remove models and offline",
            cause="hub",
        )


def _download_in_subprocess(model: Model, task: Task, limit: float | None) -> dict[str, Any]:
    """Run the download, and return its reply. The library's threads could not be stopped."""
    reply: dict[str, Any] = {}
    with subprocess.Popen(
        [sys.executable, "-c", _DOWNLOAD, msgspec.json.encode(model).decode(), *sys.path],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    ) as process:
        assert process.stdin
        reader = threading.Thread(
            target=_read_messages, args=(process.stdout, task, reply), daemon=True
        )
        reader.start()
        started = time.monotonic()
        while reader.is_alive() and not task.cancel.is_set():
            if limit is not None and time.monotonic() - started > limit:
                reply["problem"] = f"{model.repo} was not fetched within {duration(limit)}"
                reply["fix"] = "raise setup_timeout, or name fewer files"
                break
            reader.join(0.05)
        process.stdin.close()
        reader.join(2)
        process.kill()
        reader.join(1)
    return reply


def _read_messages(stream: IO[bytes], task: Task, reply: dict[str, Any]) -> None:
    for line in stream:
        try:
            message = msgspec.json.decode(line, type=dict[str, Any])
        except msgspec.MsgspecError:
            task.log.write(line if line.strip() else b"")
            continue
        reply |= message
        if "progress" in message:
            task.progress(message["progress"])
