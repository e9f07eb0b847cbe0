"""What cells in containers need of this machine's engine. It is only asked questions."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path

from matrixkit.backends.checks import probe
from matrixkit.backends.checks.diagnostic import Diagnostic, State
from matrixkit.config.lock import read_lock
from matrixkit.executors.docker import dockerfile, images
from matrixkit.executors.docker.engine import Engine
from matrixkit.executors.docker.executor import DockerExecutor
from matrixkit.model.errors import MachineError
from matrixkit.model.settings import Settings
from matrixkit.model.text import counted

_ANSWER_SECONDS = 30


def images_named(settings: Settings, root: Path) -> list[str]:
    named = [settings.image] if settings.image else []
    if settings.build:
        with suppress(OSError):
            path = root / dockerfile.path_in(settings.build)
            named = dockerfile.bases(path.read_text(errors="replace"))
    return list(map(read_lock(root).pinned, named))


class Containers:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._engine: Engine | None = None
        self._image = cache(self._look_for)

    def signs(self, settings: Settings, *, on_gpus: bool) -> Iterator[Diagnostic]:
        yield self._connection
        if (engine := self._engine) is None:
            return
        yield from (self._image(engine, each) for each in images_named(settings, self._root))
        if on_gpus:
            yield Diagnostic.of(probe.gpu_runtime(engine.info, engine.is_local))
        if engine.is_local:
            paths = [str(self._root / os.path.expanduser(m.source)) for m in settings.mounts]
            yield from map(Diagnostic.of, probe.mounts(paths))

    def upkeep(self) -> Iterator[Diagnostic]:
        """Of the engine, if a cell had need of it."""
        if (engine := self._engine) is None:
            return
        if engine.is_local and os.path.isdir(store := engine.info.get("DockerRootDir", "")):
            yield from map(Diagnostic.of, probe.disks([Path(store)]))
        executor = DockerExecutor(self._root, "", engine)
        try:
            left = [
                *executor.clean("dead_runs", dry_run=True),
                *executor.clean("unused", dry_run=True),
            ]
        except MachineError as error:
            yield Diagnostic.from_error("leftovers", error)
            return
        if not left:
            yield Diagnostic("leftovers", "dead runs left nothing in the engine")
            return
        more = f", and {counted(len(left) - 1, 'other')}" * (len(left) > 1)
        yield Diagnostic("leftovers", left[0] + more, State.WARNING, "run 'matrixkit clean'")

    @cached_property
    def _connection(self) -> Diagnostic:
        try:
            engine = Engine()
            engine.api.timeout = _ANSWER_SECONDS
            with engine.doing("describe itself"):
                version = engine.info.get("ServerVersion")
        except MachineError as error:
            return Diagnostic.from_error("engine", error)
        self._engine = engine
        return Diagnostic("engine", f"Docker {version} answers at {engine.address}")

    def _look_for(self, engine: Engine, reference: str) -> Diagnostic:
        try:
            if engine.image(reference):
                return Diagnostic("image", f"{reference} is here")
        except MachineError as error:
            return Diagnostic.from_error("image", error)
        try:
            images.registry_digest(engine, reference, may_be_local=False)
        except MachineError as error:
            fix = "build or load it; or check the name, the network and 'docker login'"
            return Diagnostic("image", error.problem, State.UNAVAILABLE, fix)
        return Diagnostic("image", f"{reference} is in its registry, and will be pulled")
