"""The Job for one attempt: a pod for each worker, which waits to be given its script."""

from __future__ import annotations

import re
import shlex
from functools import cache
from importlib.resources import files
from typing import Any

from matrixkit.agent.identity import own_identity
from matrixkit.executors.docker import payload
from matrixkit.executors.protocol import FOLDERS
from matrixkit.model.settings import Settings

Object = dict[str, Any]
LABEL, SESSION, OWNER = "matrixkit", "matrixkit.session", "matrixkit.owner"
CELL, RELAY = "cell", "relay"
# A pod ends this long after its last heartbeat. With its grace, that is within a minute.
UNATTENDED_SECONDS = 48
_RESOURCES = {"gpu": "nvidia.com/gpu", "tpu": "google.com/tpu"}
_RELAY_FOLDER = "/matrixkit/relay"
_ENVIRONMENT = f"{_RELAY_FOLDER}/environment"
# Process 1 takes one job after another, such as preflight, the script and a shell.
_NEXT_JOB = (
    'start=stop; while [ "$start" = stop ]; do read -r start || exit 0; done; '
    f'exec >"{_RELAY_FOLDER}/output-$start" 2>"{_RELAY_FOLDER}/reports-$start"; '
    f"{payload.BOOTSTRAP[2]}"
)
_FIRST_JOB = (
    f"export -p >{_ENVIRONMENT}; tries=0; until [ -p {_RELAY_FOLDER}/control ]; do "
    'tries=$((tries + 1)); [ "$tries" -lt 600 ] || exit 1; sleep 0.1; done; '
    # Opened for writing too, or this would wait for ever if the relay had ended.
    f"exec 5<>{_RELAY_FOLDER}/control <{_RELAY_FOLDER}/control 5>&-; {_NEXT_JOB}"
)
_AGAIN = shlex.join(["/bin/sh", "-c", f". {_ENVIRONMENT}; {_NEXT_JOB}", "matrixkit"])
# Takes the place of the supervisor's own ending. A pod's status shows a kill for want of memory
# only once its container has ended, so the kernel is asked.
SUPERVISOR_ENDING = f"""mk_finish() {{
    for mk_file in /sys/fs/cgroup/memory.events /sys/fs/cgroup/memory/memory.oom_control; do
        [ ! -r $mk_file ] || cat $mk_file >&4
    done
    rm -rf {payload.RUN_FOLDER}/*
    cd "$mk_first_folder"
    exec env -i {_AGAIN} <&3 >/dev/null 3<&- 4>&-
}}"""


def relay_command(*words: str) -> list[str]:
    return ["sh", "-c", _relay_script(), RELAY, *words]


@cache
def _relay_script() -> str:
    """Without comments and indentation, as it is sent in an address."""
    text = files("matrixkit.backends.kubernetes").joinpath("relay.sh").read_text()
    return re.sub(r"(?m)^\s*(#.*\n)?", "", text)


def resource_of(settings: Settings) -> str | None:
    """Name the extended resource that stands for the cell's devices, if it has any."""
    assert settings.kubernetes
    pool = settings.pool
    return None if pool == "none" else settings.kubernetes.resource or _RESOURCES[pool]


def job(
    name: str, labels: Object, cell_id: str, settings: Settings, image: str, devices: int
) -> Object:
    options = settings.kubernetes
    assert options
    annotations = {"matrixkit.cell": cell_id, OWNER: own_identity()}
    pod = {"metadata": {"annotations": annotations}, "spec": _pod_spec(settings, image, devices)}
    is_whole = options.pod.keys() & {"metadata", "spec"}
    pod = patched(pod, options.pod if is_whole else {"spec": options.pod})
    pod = patched(pod, {"metadata": {"labels": labels}})
    queue = {"kueue.x-k8s.io/queue-name": options.queue} if options.queue else {}
    spec = {
        "completionMode": "Indexed",
        "completions": settings.nodes,
        "parallelism": settings.nodes,
        # Retries are matrixkit's. Under `backoffLimit`, the loss of one pod would delete the others
        # too, and nothing would show which worker was lost.
        "backoffLimitPerIndex": 0,
        "ttlSecondsAfterFinished": 1,
        "suspend": bool(queue),
        "template": pod,
    }
    about = {"name": name, "labels": labels | queue, "annotations": annotations}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": about, "spec": spec}


def _pod_spec(settings: Settings, image: str, devices: int) -> Object:
    options = settings.kubernetes
    assert options
    in_memory = {"emptyDir": {"medium": "Memory"}}
    shared = {name: f"/matrixkit/{name}" for name in (*FOLDERS, "inputs", "hub", RELAY)}
    volumes: dict[str, Object] = {name: {"emptyDir": {}} for name in shared}
    volumes |= {"run": in_memory, "shm": in_memory}
    if settings.shm_size:
        volumes["shm"] = patched(in_memory, {"emptyDir": {"sizeLimit": str(settings.shm_size)}})
    if options.hub_cache:
        volumes["hub"] = {"persistentVolumeClaim": {"claimName": options.hub_cache}}
    read_only = {"inputs", *(["hub"] if settings.offline else [])}
    own = {**shared, "run": payload.RUN_FOLDER, "shm": "/dev/shm"}
    for number, mount in enumerate(settings.mounts):
        volumes[f"mount-{number}"] = {"hostPath": {"path": mount.source, "type": "Directory"}}
        own[f"mount-{number}"] = mount.target
        read_only.update([f"mount-{number}"] if mount.read_only else [])
    cell = _container(CELL, image, ["sh", "-c", _FIRST_JOB, "matrixkit"], own, read_only)
    relay = _container(RELAY, image, relay_command("main", str(UNATTENDED_SECONDS)), shared, set())
    limits = {"memory": str(settings.memory)} if settings.memory else {}
    tolerations = list(options.tolerations)
    if devices and (resource := resource_of(settings)):
        limits[resource] = str(devices)
        tolerations.append({"key": resource, "operator": "Exists", "effect": "NoSchedule"})
    cell["resources"] = {"limits": limits}
    if settings.privileged:
        cell["securityContext"] = {"privileged": True}
    return {
        "containers": [cell, relay],
        "volumes": [{"name": name, **source} for name, source in volumes.items()],
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 2,
        "enableServiceLinks": False,
        "nodeSelector": options.node_selector,
        "tolerations": tolerations,
        "serviceAccountName": options.service_account,
        "automountServiceAccountToken": bool(options.service_account),
    }


def _container(
    name: str, image: str, command: list[str], mounts: dict[str, str], read_only: set[str]
) -> Object:
    return {
        "name": name,
        "image": image,
        # Kubernetes reads `$(NAME)` and `$$` there.
        "command": [word.replace("$", "$$") for word in command],
        "volumeMounts": [
            {"name": volume, "mountPath": path, "readOnly": volume in read_only}
            for volume, path in mounts.items()
        ],
    }


def patched(original: Any, patch: Any, key: str = "") -> Any:
    """Merge mappings by key, and lists of mappings by `name`. Null removes a key."""
    if isinstance(original, dict) and isinstance(patch, dict):
        merged = original | {k: patched(original.get(k), part, k) for k, part in patch.items()}
        return {k: part for k, part in merged.items() if part is not None}
    if not (isinstance(original, list) and isinstance(patch, list)) or key == "command":
        return patch
    items = list(original)
    for item in patch:
        name = (
            item.get("name", CELL if key == "containers" else None)
            if isinstance(item, dict)
            else None
        )
        names = [each.get("name") if isinstance(each, dict) else None for each in items]
        if name and name in names:
            at = names.index(name)
            items[at] = patched(items[at], item)
        else:
            items.append(item)
    return items
