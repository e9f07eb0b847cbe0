"""Who a job is inside its image, and the folders that this user must be able to write."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from matrixkit.executors.docker.payload import ARTIFACTS, SPARE_HOME
from matrixkit.model.errors import MachineError
from matrixkit.model.settings import FREE_WORKSPACE


@dataclass(frozen=True)
class Account:
    uid: int
    gid: int
    home: str
    # The image's variables, and those that we add for a user whom the image does not know.
    image_env: Mapping[str, str]
    added_env: Mapping[str, str]

    def own_folders(self, workspace: str, volumes: Iterable[str]) -> list[str]:
        """List the folders to give to this user. Volumes and their parents start as root's."""
        found = {workspace, ARTIFACTS, *([SPARE_HOME] if self.home == SPARE_HOME else [])}
        for volume in map(PurePosixPath, volumes if self.uid else ()):
            ours = (p for p in volume.parents if {self.home, workspace} & set(map(str, p.parents)))
            found.update(map(str, (volume, *ours)))
        return sorted(found)


def account_in(config: Mapping[str, Any], user: str, ask: Callable[[], bytes]) -> Account:
    """Work out the job's user. Unless that is root, `ask` runs `payload.print_user` as it."""
    env = dict(entry.partition("=")[::2] for entry in config.get("Env") or ())
    if (user or config.get("User")) in (None, "", "0", "root"):
        return Account(0, 0, env.get("HOME", "/root"), env, {})
    answer = ask().decode(errors="replace").split("\n")
    if len(answer) < 4 or not (answer[0].isdigit() and answer[1].isdigit()):
        raise MachineError(
            "the image lacks a basic tool: id", "install coreutils in it", cause="image"
        )
    uid, gid, name, home = answer[:4]
    added = {} if home else {"HOME": SPARE_HOME}
    if not name and "USER" not in env:
        added["USER"] = f"user{uid}"
    return Account(int(uid), int(gid), home or SPARE_HOME, env, added)


def refuse_volumes(config: Mapping[str, Any], workspace: str) -> None:
    for volume in map(PurePosixPath, config.get("Volumes") or ()):
        if volume.is_relative_to(workspace) or PurePosixPath(workspace).is_relative_to(volume):
            raise MachineError(
                f"the image declares a VOLUME at {volume}, so no snapshot can keep {workspace}",
                f"set workspace to a folder outside it, such as {FREE_WORKSPACE}",
                cause="image",
            )
