"""What cells in containers need of this machine's engine. It is only asked questions."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path

from docker.errors import ImageNotFound

from matrixkit.advise import folders
from matrixkit.advise.signs import Sign, State
from matrixkit.config.lock import read_lock
from matrixkit.executors.docker import dockerfile, images
from matrixkit.executors.docker.engine import Engine
from matrixkit.executors.docker.executor import DockerExecutor
from matrixkit.model.errors import MachineError
from matrixkit.model.settings import Settings
from matrixkit.model.text import counted

_ANSWER_SECONDS = 30
_GPU_HOOKS = ("nvidia-container-runtime-hook", "nvidia-cdi-hook")


class Containers:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._lock = read_lock(root)
        self._engine: Engine | None = None
        self._image = cache(self._look_for)

    def signs(self, settings: Settings, *, on_gpus: bool) -> Iterator[Sign]:
        yield self._connection
        if (engine := self._engine) is None:
            return
        yield from (self._image(engine, each) for each in self._references(settings))
        if on_gpus:
            yield _gpu_runtime(engine)
        for mount in settings.mounts if engine.is_local else ():
            path = self._root / os.path.expanduser(mount.source)
            if not os.path.exists(path):
                fix = "create it, or correct mounts"
                yield Sign("mount", f"{path} does not exist", State.BROKEN, fix)

    def upkeep(self) -> Iterator[Sign]:
        """Of the engine, if a cell had need of it."""
        if (engine := self._engine) is None:
            return
        if engine.is_local and os.path.isdir(store := engine.info.get("DockerRootDir", "")):
            yield from folders.disks([Path(store)])
        executor = DockerExecutor(self._root, "", engine)
        try:
            left = [*executor.sweep(dry_run=True), *executor.tidy(dry_run=True)]
        except MachineError as error:
            yield Sign.of_error("leftovers", error)
            return
        if not left:
            yield Sign("leftovers", "dead runs left nothing in the engine")
            return
        more = f", and {counted(len(left) - 1, 'other')}" * (len(left) > 1)
        yield Sign("leftovers", left[0] + more, State.DOUBTFUL, "run 'matrixkit clean'")

    @cached_property
    def _connection(self) -> Sign:
        try:
            engine = Engine()
            engine.api.timeout = _ANSWER_SECONDS
            with engine.doing("describe itself"):
                version = engine.info.get("ServerVersion")
        except MachineError as error:
            return Sign.of_error("engine", error)
        self._engine = engine
        return Sign("engine", f"Docker {version} answers at {engine.address}")

    def _references(self, settings: Settings) -> list[str]:
        named = [settings.image] if settings.image else []
        if settings.build:
            path = self._root / dockerfile.path_in(settings.build)
            with suppress(OSError):
                named = dockerfile.bases(path.read_text(errors="replace"))
        pins = self._lock.images
        return [f"{each}@{pins[each]}" if each in pins else each for each in named]

    def _look_for(self, engine: Engine, reference: str) -> Sign:
        try:
            with engine.doing(f"look for {reference}"), suppress(ImageNotFound):
                engine.api.inspect_image(reference)
                return Sign("image", f"{reference} is here")
        except MachineError as error:
            return Sign.of_error("image", error)
        try:
            images.registry_digest(engine, reference, may_be_local=False)
        except MachineError as error:
            fix = "build or load it; or check the name, the network and 'docker login'"
            return Sign("image", error.problem, State.ABSENT, fix)
        return Sign("image", f"{reference} is in its registry, and will be pulled")


def _gpu_runtime(engine: Engine) -> Sign:
    area, info = "GPU runtime", engine.info
    if "nvidia.com/gpu" in str(info.get("DiscoveredDevices")):
        return Sign(area, "the engine has found the GPUs through CDI")
    if "nvidia" in (info.get("Runtimes") or ()):
        return Sign(area, "the engine has the nvidia runtime")
    shares_files = engine.is_local and "Docker Desktop" not in info.get("OperatingSystem", "")
    if shares_files and any(map(shutil.which, _GPU_HOOKS)):
        return Sign(area, "the NVIDIA Container Toolkit is installed")
    return Sign(
        area,
        "there is no sign of the NVIDIA Container Toolkit",
        # The engine needs only the toolkit's hook, which it does not report.
        State.BROKEN if shares_files else State.DOUBTFUL,
        "install it, and restart the engine",
    )
