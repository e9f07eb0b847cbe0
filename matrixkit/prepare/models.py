"""Fetching `models` before any lease, and the view of the cache that an offline cell gets."""

from __future__ import annotations

import os
import secrets
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import IO, Any

import msgspec

from matrixkit.config.lock import Lock
from matrixkit.executors.protocol import Ambient, Task
from matrixkit.executors.running import file_errors
from matrixkit.model.errors import MachineError, StoppedError
from matrixkit.model.settings import Model, Settings
from matrixkit.model.text import digest, duration
from matrixkit.prepare.bases import Once
from matrixkit.prepare.surroundings import Surroundings
from matrixkit.prepare.tasks import Tasks

# Inside the cache, so that relative links work in any mount; and where the Hub's tools do not look.
_VIEWS = ".locks/matrixkit-views"


@dataclass(frozen=True)
class Fetched:
    # By the model's name.
    commits: Mapping[str, str]
    ambient: Ambient


@dataclass(frozen=True)
class Models:
    surroundings: Surroundings
    lock: Lock
    tasks: Tasks
    _once: Once = field(default_factory=Once)

    def fetch(self, settings: Settings) -> Fetched:
        commits = {}
        for model in settings.models:
            held = msgspec.structs.replace(
                model, revision=self.lock.models.get(model.pin, model.revision)
            )
            work = partial(self._download, held, settings.setup_timeout)
            commits[model] = self._once.get(
                held, partial(self.tasks.with_retries, work, settings.infra_retries)
            )
        ambient = self.surroundings.ambient
        if settings.offline:
            with file_errors():
                view = (
                    _make_view(ambient.hub_cache, commits) if ambient.hub_cache and commits else ""
                )
            env = {**ambient.env, "HF_HUB_OFFLINE": "1"}
            ambient = replace(ambient, env=env, hub_view=view, hub_read_only=True)
        return Fetched({model.name: commit for model, commit in commits.items()}, ambient)

    def _download(self, model: Model, limit: float | None) -> str:
        """In a process of its own, as the library's threads cannot be told to stop."""
        command = [
            sys.executable,
            "-m",
            "matrixkit.prepare.hub",
            msgspec.json.encode(model).decode(),
        ]
        said: dict[str, Any] = {}
        with self.tasks.start(f"fetch {model.pin}") as task:
            pipes = {
                "stdin": subprocess.PIPE,
                "stdout": subprocess.PIPE,
                "stderr": subprocess.STDOUT,
            }
            with subprocess.Popen(command, start_new_session=True, **pipes) as process:  # type: ignore[call-overload]
                reader = threading.Thread(
                    target=_listen, args=(process.stdout, task, said), daemon=True
                )
                reader.start()
                started = time.monotonic()
                while reader.is_alive() and not task.cancel.is_set():
                    if limit is not None and time.monotonic() - started > limit:
                        said |= {
                            "problem": f"{model.repo} was not fetched within {duration(limit)}"
                        }
                        said |= {"fix": "raise setup_timeout, or name fewer files"}
                        break
                    reader.join(0.05)
                process.kill()
                reader.join(1)
            if task.cancel.is_set():
                raise StoppedError
            if "commit" not in said:
                problem = said.get("problem", f"the download of {model.repo} ended early")
                task.log.note(problem)
                raise MachineError(
                    problem, said.get("fix"), cause="hub", transient=said.get("transient", False)
                )
        return str(said["commit"])


def _listen(stream: IO[bytes], task: Task, said: dict[str, Any]) -> None:
    for line in stream:
        try:
            message = msgspec.json.decode(line, type=dict[str, Any])
        except msgspec.MsgspecError:
            task.log.write(line if line.strip() else b"")
            continue
        said |= message
        if "progress" in message:
            task.progress(message["progress"])


def _make_view(cache: Path, commits: Mapping[Model, str]) -> str:
    """The cache, but with these commits as their models' `main`. Returns its path in the cache."""
    name = f"{_VIEWS}/{digest(sorted((model.pin, commit) for model, commit in commits.items()))}"
    view = cache / name
    for model, commit in commits.items():
        folder = f"{model.type}s--{model.repo.replace('/', '--')}"
        for ref in {"main", model.revision} - {commit}:
            path = view / folder / "refs" / ref
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                draft = path.with_name(f".{secrets.token_hex(4)}")
                draft.write_text(commit)
                draft.replace(path)
        _link_the_rest(cache / folder, view / folder)
    _link_the_rest(cache, view)
    return name


def _link_the_rest(real: Path, view: Path) -> None:
    for name in {*os.listdir(real)} - {".locks"}:
        with suppress(FileExistsError):
            (view / name).symlink_to(os.path.relpath(real / name, view))
