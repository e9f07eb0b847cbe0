"""From a job to its container's user, and to the arguments of docker-py's `containers.create`."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from docker.types import DeviceRequest, LogConfig, Mount, Ulimit
from msgspec import Struct

from matrixkit.agent.identity import owner_mark
from matrixkit.executors.docker.engine import LABEL, Engine, MissingMountError
from matrixkit.executors.docker.payload import (
    BOOTSTRAP,
    HUB_CACHE,
    RUN_FOLDER,
    SPARE_HOME,
    folder_path,
)
from matrixkit.executors.docker.snapshots import OWNER
from matrixkit.executors.protocol import FOLDERS, Job
from matrixkit.model.errors import MachineError
from matrixkit.model.settings import Settings

HUB_VOLUME = "matrixkit-hub"
_LEAST_SHM = 1 << 30
_FIRST_PODMAN_WITH_CDI_REQUESTS = (5, 4)


def cache_volume(name: str) -> str:
    return f"matrixkit-cache-{name}"


def supervised(image: str, labels: Mapping[str, str]) -> dict[str, Any]:
    """Return the options that every container of ours has."""
    return {
        "image": image,
        # The image's own entry point might take the command as arguments for a server.
        "entrypoint": [""],
        "command": [*BOOTSTRAP, owner_mark(labels[OWNER])],
        # Without `detach`, docker-py asks for an input that closes when its client goes.
        "stdin_open": True,
        "labels": dict(labels),
        "environment": {"NVIDIA_VISIBLE_DEVICES": "void"},
        "use_config_proxy": False,
        "healthcheck": {"test": ["NONE"]},
        "log_config": LogConfig(type="none"),
        "tmpfs": {RUN_FOLDER: "mode=1777"},
        "init": False,
    }


def checkout_mounts(settings: Settings, root: Path) -> dict[str, Path]:
    """List the parts of the checkout that a job can write, by where it sees them."""
    paths = {m.target: Path(_host_path(m.source, root)) for m in settings.mounts if not m.read_only}
    return {target: path for target, path in paths.items() if path.is_relative_to(root)}


def for_job(
    job: Job,
    engine: Engine,
    labels: Mapping[str, str],
    *,
    root: Path,
    uid: int,
    caches: Mapping[str, str],
    hub_as_volume: bool,
) -> dict[str, Any]:
    settings, attachment = job.settings, job.attachment
    options = supervised(job.snapshot.id, labels)
    if uid:
        # Once a snapshot has the folder, the tmpfs takes that folder's mode whatever we ask for.
        options["tmpfs"][RUN_FOLDER] += ",U" if engine.podman_version else f",uid={uid}"
    mounts = options["mounts"] = []
    for mount in settings.mounts:
        source = _host_path(mount.source, root)
        # Docker refuses a source that does not exist, but Podman makes an empty folder.
        if engine.podman_version and engine.lacks(source):
            raise MissingMountError(f"bind source path does not exist: {source}", source)
        mounts.append(Mount(mount.target, source, "bind", mount.read_only))
    for name, path in caches.items():
        mounts.append(Mount(path, cache_volume(name), labels={LABEL: "cache"}))
    hub_cache, read_only = job.host_inputs.hub_cache, job.host_inputs.hub_read_only
    if hub_cache and hub_as_volume:
        mounts.append(Mount(HUB_CACHE, HUB_VOLUME, read_only=read_only, labels={LABEL: "hub"}))
    elif hub_cache:
        mounts.append(Mount(HUB_CACHE, str(hub_cache), "bind", read_only))
        for token in job.host_inputs.hub_tokens:
            mounts.append(Mount(f"{HUB_CACHE}/{token}", os.devnull, "bind", True))
    # Like any tmpfs, it takes memory only as it fills.
    ample = max(_LEAST_SHM, engine.info.get("MemTotal", 0) // 2)
    options["shm_size"] = settings.shm_size or ample
    if settings.memory:
        options["mem_limit"] = options["memswap_limit"] = settings.memory
    if settings.network or attachment.host_network:
        options["network_mode"] = settings.network or "host"
    options["privileged"] = settings.privileged
    options["devices"] = [f"{path}:{path}:rwm" for path in attachment.files]
    if attachment.gpus:
        options |= _gpu_options(attachment.gpus, engine)
    if attachment.runtime:
        options["runtime"] = attachment.runtime
    # A rootless engine cannot raise its own limits, and would refuse to start the container.
    if attachment.lock_memory and "name=rootless" not in engine.info.get("SecurityOptions", ()):
        if not engine.refuses_memlock:
            options["ulimits"] = [Ulimit(name="memlock", soft=-1, hard=-1)]
        options["cap_add"] = ["IPC_LOCK", "SYS_NICE"]
    return _with_raw(options, settings.docker)


def _gpu_options(uuids: tuple[str, ...], engine: Engine) -> dict[str, Any]:
    names = [f"nvidia.com/gpu={uuid}" for uuid in uuids]
    discovered = {device.get("ID") for device in engine.info.get("DiscoveredDevices") or ()}
    podman = engine.podman_version
    if podman and podman < _FIRST_PODMAN_WITH_CDI_REQUESTS:
        raise MachineError(
            f"Podman {podman[0]}.{podman[1]} ignores requests for GPUs",
            "use Podman 5.4 or newer, with 'nvidia-ctk cdi generate', or Docker, or host: true",
            cause="device",
        )
    # Podman lists no devices, and silently drops every other kind of request.
    if podman or discovered.issuperset(names):
        return {"device_requests": [DeviceRequest(driver="cdi", device_ids=names)]}
    return {
        "device_requests": [
            DeviceRequest(driver="nvidia", device_ids=list(uuids), capabilities=[["gpu"]])
        ],
        "environment": {"NVIDIA_VISIBLE_DEVICES": ",".join(uuids)},
    }


def _host_path(written: str, root: Path) -> str:
    return os.path.normpath(root / os.path.expanduser(written))


def _with_raw(options: dict[str, Any], raw: Mapping[str, Any]) -> dict[str, Any]:
    """Apply the user's arguments. They add to our lists and mappings, and replace the rest."""
    for name, value in raw.items():
        if name in ("environment", "labels", "tmpfs"):
            value = {**{key: str(text) for key, text in _pairs(value)}, **options[name]}
        elif name == "ulimits":
            theirs = [Ulimit(**limit) for limit in _as_list(value)]
            named = {limit.name for limit in theirs}
            value = [*theirs, *(ours for ours in options.get(name, ()) if ours.name not in named)]
        elif name == "mounts":
            mounts = (each if "Target" in each else Mount(**each) for each in _as_list(value))
            value = [*options[name], *mounts]
        elif name in ("devices", "cap_add", "cap_drop", "security_opt", "dns", "group_add"):
            value = [*options.get(name, ()), *map(str, _as_list(value))]
        elif name == "user":
            value = str(value)
        options[name] = value
    if "network" in raw:
        options.pop("network_mode", None)
    return options


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _pairs(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, dict):
        return list(value.items())
    return [str(item).partition("=")[::2] for item in _as_list(value)]


class Account(Struct, frozen=True):
    uid: int
    gid: int
    home: str
    # The image's variables, and those that we add for a user whom the image does not know.
    image_env: Mapping[str, str]
    added_env: Mapping[str, str]

    def own_folders(self, workspace: str, volumes: Iterable[str]) -> list[str]:
        """List the folders to give to this user. Volumes and their parents start as root's."""
        found = {workspace, *map(folder_path, FOLDERS)}
        if self.home == SPARE_HOME:
            found.add(SPARE_HOME)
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
