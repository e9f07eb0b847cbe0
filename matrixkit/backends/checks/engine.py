"""Checks of this machine's container engine."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path

from matrixkit.backends.checks import probe
from matrixkit.backends.checks.requirements import needs_nvidia_runtime, required_images
from matrixkit.backends.lock_folder import machine_entries
from matrixkit.backends.protocol import BackendContext, Diagnostic, State
from matrixkit.executors.docker import buildkit, buildx, dockerfile, images
from matrixkit.executors.docker.engine import Engine
from matrixkit.executors.docker.executor import DockerExecutor
from matrixkit.executors.protocol import surplus_snapshots
from matrixkit.model.errors import MachineError
from matrixkit.model.settings import Settings
from matrixkit.model.text import counted

_ANSWER_SECONDS = 30


class EngineCheck:
    def __init__(self, context: BackendContext) -> None:
        self._root = context.root
        self._pools = context.pools
        self._engine: Engine | None = None
        # Each is asked once, however many cells there are.
        self._image = cache(self._check_image)
        self._storage = cache(self._check_storage)

    def check(self, settings: Settings) -> Iterator[Diagnostic]:
        yield self._connection
        engine = self._engine
        if engine is None:
            return
        for reference in required_images(settings, self._root):
            yield self._image(engine, reference)
        if build := settings.image_build:
            text = dockerfile.in_checkout(self._root, build)
            yield _check_builder(engine, text, settings.network)
        if needs_nvidia_runtime(settings, self._pools):
            yield Diagnostic.from_probe(probe.gpu_runtime(engine.info, engine.is_local))
        if engine.is_local:
            paths = [str(self._root / os.path.expanduser(m.source)) for m in settings.mounts]
            yield from map(Diagnostic.from_probe, probe.mounts(paths))
        yield from self._storage(engine)

    def _check_storage(self, engine: Engine) -> list[Diagnostic]:
        found: list[Diagnostic] = []
        store = engine.info.get("DockerRootDir", "")
        if engine.is_local and os.path.isdir(store):
            found += map(Diagnostic.from_probe, probe.disks([Path(store)]))
        found.append(self._check_leftovers(engine))
        return [replace(each, general=True) for each in found]

    def _check_leftovers(self, engine: Engine) -> Diagnostic:
        try:
            left = leftovers(DockerExecutor(self._root, "", engine))
        except MachineError as error:
            return Diagnostic.from_error("leftovers", error)
        if not left:
            return Diagnostic("leftovers", "dead runs left nothing in the engine")
        text = left[0]
        if len(left) > 1:
            text += f", and {counted(len(left) - 1, 'other')}"
        return Diagnostic("leftovers", text, State.WARNING, "run 'matrixkit clean'")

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

    def _check_image(self, engine: Engine, reference: str) -> Diagnostic:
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


def leftovers(executor: DockerExecutor) -> list[str]:
    """Name what `clean` would remove from the engine, whatever the project keeps."""
    left = executor.clean("dead_runs", dry_run=True)
    in_use = [snapshot for entry in machine_entries() for snapshot in entry.using]
    for each in surplus_snapshots(executor.snapshots.abandoned(), 0, in_use):
        left.append(f"snapshot {each.id[7:19]} of a checkout that no longer exists")
    return [*left, *executor.clean("unused", dry_run=True)]


def _check_builder(engine: Engine, text: str, network: str | None) -> Diagnostic:
    """Say what would build this Dockerfile, or why nothing can."""
    try:
        obstacle = buildx.obstacle_for(engine, network)
        if obstacle is None:
            buildkit.check_age(engine, text)
            return Diagnostic("build", "docker buildx builds with the engine's BuildKit")
        dockerfile.check_buildable(text, engine.podman_version, obstacle)
    except MachineError as error:
        return Diagnostic.from_error("build", error)
    return Diagnostic("build", f"the Dockerfile needs no BuildKit, and gets none: {obstacle.why}")
