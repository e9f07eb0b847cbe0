"""A container's lock on its cache volumes, and their manifests. See `file_times`.

The engine's list of containers stands in for a lock, so it holds for every user of the engine.
"""

from __future__ import annotations

import re
import secrets
from pathlib import Path
from typing import Any

from docker.types import Mount

from matrixkit.executors.docker import metadata
from matrixkit.executors.docker.engine import LABEL, Engine
from matrixkit.executors.docker.options import cache_volume
from matrixkit.executors.docker.snapshots import OWNER
from matrixkit.executors.file_times import (
    CACHE_BUSY,
    LAST_USER,
    CacheManifest,
    FileTimes,
    Inputs,
    choose_times,
    inside,
    instances_to_try,
    tracked_caches,
)
from matrixkit.model.errors import MachineError
from matrixkit.model.settings import Settings

# One volume has all the manifests, so that a cache holds only what cells put there.
MANIFEST_VOLUME, MANIFESTS = "matrixkit-times", "/matrixkit/times"
_INPUTS, _CACHE_ID = f"{LABEL}.inputs", f"{LABEL}.cache-id"


def manifest_path(volume: str) -> str:
    return f"{MANIFESTS}/{volume}.json"


def instance_volume(name: str, number: int) -> str:
    return cache_volume(name) if number == 1 else f"matrixkit-cache{number}-{name}"


def instance_volumes(engine: Engine, name: str) -> list[str]:
    """List the volumes that hold a cache's instances."""
    volumes = engine.api.volumes(filters={"label": f"{LABEL}=cache"})["Volumes"] or ()
    pattern = re.compile(rf"matrixkit-cache\d+-{re.escape(name)}")
    return [cache_volume(name), *filter(pattern.fullmatch, (each["Name"] for each in volumes))]


class VolumeLock:
    """Containers share a cache only if their sources and set-up agree."""

    def __init__(self, engine: Engine, inputs: Inputs, settings: Settings, hints: Path) -> None:
        """`hints` is where this checkout notes which instances its jobs used last."""
        self._engine, self._inputs, self._settings, self._hints = engine, inputs, settings, hints
        self._volumes: list[str] = []

    def choose_volumes(self, options: dict[str, Any]) -> None:
        """Change a container's options to an instance of each cache that it may use."""
        self._volumes.clear()
        for name in tracked_caches(self._settings.caches):
            for number in instances_to_try(self._hints / name, self._inputs):
                if self._is_free(instance_volume(name, number)):
                    break
            mount = next(each for each in options["mounts"] if each["Source"] == cache_volume(name))
            mount["Source"] = instance_volume(name, number)
            # One that exists keeps its labels. Podman would take none from the mount.
            labels = {LABEL: "cache", _CACHE_ID: secrets.token_hex(8)}
            with self._engine.doing("make a cache"):
                self._engine.api.create_volume(mount["Source"], labels=labels)
            self._volumes.append(mount["Source"])
            (self._hints / name / str(number)).mkdir(parents=True, exist_ok=True)
            (self._hints / name / str(number) / LAST_USER).write_text(self._inputs.identity)
        options["mounts"].append(Mount(MANIFESTS, MANIFEST_VOLUME, labels={LABEL: "cache"}))
        options["labels"][_INPUTS] = self._inputs.identity

    def choose_times(self, container: str) -> FileTimes:
        """Choose the times of the job's files. Call once others can see the container."""
        if not all(map(self._is_free, self._volumes)):
            raise MachineError("a cell with another source took a cache first", cause=CACHE_BUSY)
        manifests = {volume: self._read(container, volume) for volume in self._volumes}
        with self._engine.doing("look at a container"):
            mounts = self._engine.api.inspect_container(container)["Mounts"]
        others = (mount for mount in mounts if mount.get("Name") not in self._volumes)
        targets = [mount["Destination"].rstrip("/") for mount in others]
        covered = inside(self._settings.workspace, targets)
        now = metadata.engine_time(self._engine)
        times = choose_times(list(manifests.values()), self._inputs, now, covered)
        for volume, manifest in manifests.items():
            self._write(container, volume, manifest)
        # A mount in the workspace's place holds the user's own files.
        return FileTimes() if self._settings.workspace in targets else times

    def add_step(self, container: str, name: str) -> None:
        for volume in self._volumes:
            manifest = self._read(container, volume)
            manifest.add_step(name, self._inputs)
            self._write(container, volume, manifest)

    def _is_free(self, volume: str) -> bool:
        with self._engine.doing("list the containers that use a cache"):
            users = self._engine.api.containers(all=True, filters={"volume": volume})
        return not any(map(self._conflicts, users))

    def _conflicts(self, container: dict[str, Any]) -> bool:
        labels = container["Labels"] or {}
        if labels.get(_INPUTS) == self._inputs.identity and labels.get(OWNER):
            return False
        if container["State"] in ("running", "paused"):
            return True
        # A live run may be about to start it.
        return bool(labels.get(OWNER)) and not self._engine.is_dead(labels[OWNER])

    def _read(self, container: str, volume: str) -> CacheManifest:
        """Read a volume's manifest, unless that is about an earlier volume of the same name."""
        manifest = CacheManifest.parse(
            metadata.read(self._engine, container, manifest_path(volume))
        )
        with self._engine.doing("look at a cache"):
            labels = self._engine.api.inspect_volume(volume).get("Labels") or {}
        cache_id = labels.get(_CACHE_ID, "")
        return manifest if manifest.cache_id == cache_id else CacheManifest(cache_id=cache_id)

    def _write(self, container: str, volume: str, manifest: CacheManifest) -> None:
        metadata.write(
            self._engine, container, manifest_path(volume), manifest.to_bytes(), MANIFESTS
        )
