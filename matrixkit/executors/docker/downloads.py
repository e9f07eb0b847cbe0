"""The download cache as volumes of the engine. See `executors.downloads`."""

from __future__ import annotations

from docker.errors import APIError
from docker.types import Mount

from matrixkit.executors.docker.engine import LABEL, Engine
from matrixkit.executors.docker.payload import DOWNLOADS
from matrixkit.executors.docker.snapshots import PROJECT, is_abandoned
from matrixkit.executors.downloads import TITLE
from matrixkit.model.text import digest


class DownloadVolumes:
    """A checkout has its own, so that no other project's cell can change what it installs."""

    def __init__(self, engine: Engine, project: str) -> None:
        self._engine = engine
        self._project = project

    def mount(self, uid: int) -> Mount:
        """Each user has one, since pip and uv write files that only their owner can replace."""
        name = f"matrixkit-downloads-{digest(self._project)[:12]}-{uid}"
        labels = {LABEL: "downloads", PROJECT: self._project}
        # Podman would take no labels from the mount.
        if self._engine.podman_version:
            with self._engine.doing("make a volume"):
                self._engine.api.create_volume(name, labels=labels)
        return Mount(DOWNLOADS, name, labels=labels)

    def remove_own(self, *, dry_run: bool) -> list[str]:
        own = [name for name, project in self._all().items() if project == self._project]
        return [f"{TITLE} in volume {name}" for name in own if dry_run or self._remove(name)]

    def remove_abandoned(self, *, dry_run: bool) -> list[str]:
        abandoned = [name for name, project in self._all().items() if is_abandoned(project)]
        gone = [name for name in abandoned if dry_run or self._remove(name)]
        return [f"volume {name} of a checkout that no longer exists" for name in gone]

    def _all(self) -> dict[str, str]:
        """Return the checkout of each volume, by its name."""
        with self._engine.doing("list volumes"):
            listed = self._engine.api.volumes(filters={"label": f"{LABEL}=downloads"})
        return {each["Name"]: each["Labels"].get(PROJECT, "") for each in listed["Volumes"] or ()}

    def _remove(self, name: str) -> bool:
        """Remove it, unless a container has it."""
        with self._engine.doing("remove a volume"):
            try:
                self._engine.api.remove_volume(name)
            except APIError:
                return False
        return True
