"""Removing an image's files from the workspace, so that none passes for a file of the checkout."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from matrixkit.executors import image_files
from matrixkit.executors.docker import metadata, options, payload
from matrixkit.executors.docker.container import created, lost_container
from matrixkit.executors.docker.engine import Engine
from matrixkit.executors.docker.snapshots import SnapshotImages
from matrixkit.executors.protocol import Job, Sandbox, Snapshot
from matrixkit.model.errors import MachineError
from matrixkit.model.settings import FREE_WORKSPACE
from matrixkit.model.text import digest

_KILLED = 137


@dataclass(frozen=True)
class _Emptied(Sandbox):
    parent: Snapshot
    snapshots: SnapshotImages
    # None if there was nothing to remove.
    container: str | None = None

    def commit(self, key: str, seconds: float) -> Snapshot:
        if self.container is None:
            return self.parent
        return self.snapshots.commit(self.container, key, self.parent, seconds)


@contextmanager
def empty_workspace(
    engine: Engine, job: Job, labels: Mapping[str, str], snapshots: SnapshotImages, marks: Path
) -> Iterator[Sandbox]:
    """Remove the image's files. If it has none, a file in `marks` spares later runs the look."""
    workspace = job.settings.workspace
    mark = marks / digest(job.snapshot.id, workspace)
    if mark.exists():
        yield _Emptied(job.snapshot, snapshots)
        return
    _refuse_volumes(engine.image_config(job.snapshot.id), workspace)
    wanted = {**options.supervised(job.snapshot.id, labels), "network_mode": "none"}
    with created(engine, wanted) as container:
        # As the image's own user, because a snapshot keeps its container's.
        container.start(payload.idle())
        if not container.read():
            container.wait()
        names = _remove_as_root(engine, container.id, job)
        container.stop()
        container.read()
        container.wait()
        if names:
            metadata.add_warning(engine, container.id, image_files.warning(workspace, names))
        else:
            with suppress(OSError):
                marks.mkdir(exist_ok=True)
                mark.touch()
        yield _Emptied(job.snapshot, snapshots, container.id if names else None)


def _remove_as_root(engine: Engine, container: str, job: Job) -> list[str]:
    workspace = job.settings.workspace
    source_names = "/".join(["", *(job.empties or ()), ""])
    command = ["sh", "-c", image_files.LISTING_SCRIPT, "sh", workspace, "remove", source_names]
    with engine.doing("look at the image's files"):
        started = engine.api.exec_create(container, command, stderr=False, user="0")
        names = image_files.names_in(bytes(engine.api.exec_start(started["Id"])))
        was_killed = names is None and engine.api.exec_inspect(started["Id"])["ExitCode"] == _KILLED
    if was_killed:
        raise lost_container("the container that looks at the image's files was killed")
    if names is None:
        raise MachineError(
            f"the image's files in {workspace} cannot be removed to make room for the source",
            "set workspace to a folder that the image does not have",
            cause="image",
        )
    return names


def _refuse_volumes(config: Mapping[str, Any], workspace: str) -> None:
    for volume in map(PurePosixPath, config.get("Volumes") or ()):
        if volume.is_relative_to(workspace) or PurePosixPath(workspace).is_relative_to(volume):
            raise MachineError(
                f"the image declares a VOLUME at {volume}, so no snapshot can keep {workspace}",
                f"set workspace to a folder outside it, such as {FREE_WORKSPACE}",
                cause="image",
            )
