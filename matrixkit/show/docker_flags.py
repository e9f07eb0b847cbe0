"""From docker-py's arguments to the options of the `docker` program."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterator, Mapping
from typing import Any

# These keep a container under matrixkit's supervision, which a pasted command does without.
_SUPERVISION = (
    *("image", "entrypoint", "command", "stdin_open", "use_config_proxy", "healthcheck"),
    *("log_config", "init"),
)
_RENAMED = {
    "devices": "device",
    "dns_opt": "dns-option",
    "device_cgroup_rules": "device-cgroup-rule",
    "environment": "env",
    "ipc_mode": "ipc",
    "labels": "label",
    "mem_limit": "memory",
    "mem_reservation": "memory-reservation",
    "memswap_limit": "memory-swap",
    "network_mode": "network",
    "pid_mode": "pid",
    "sysctls": "sysctl",
    "userns_mode": "userns",
    "uts_mode": "uts",
}
_SAME_NAME = (
    *("cap_add", "cap_drop", "cgroup_parent", "cgroupns", "cpu_period", "cpu_quota", "cpu_shares"),
    *("cpuset_cpus", "cpuset_mems", "dns", "dns_search", "domainname", "group_add", "hostname"),
    *("mac_address", "network", "oom_kill_disable", "oom_score_adj", "pids_limit", "platform"),
    *("privileged", "read_only", "runtime", "security_opt", "shm_size", "stop_signal", "user"),
    *("storage_opt", "volumes_from"),
)
Flag = tuple[str, ...]


def flags(options: Mapping[str, Any]) -> tuple[list[Flag], list[str]]:
    """Translate the arguments. Also returns the names of those that have no option."""
    found: list[Flag] = []
    unknown = []
    for name, value in options.items():
        if name in _SUPERVISION or value is None or value is False:
            continue
        if name in _SPECIAL:
            found += _SPECIAL[name](value)
        elif name in _RENAMED or name in _SAME_NAME:
            flag = "--" + _RENAMED.get(name, name.replace("_", "-"))
            if value is True:
                found.append((flag,))
            else:
                found += [(flag, each) for each in _words(value, "=")]
        else:
            unknown.append(name)
    return found, unknown


def _words(value: Any, between: str) -> list[str]:
    if isinstance(value, dict):
        return [f"{key}{between}{each}" for key, each in value.items()]
    return [str(each) for each in (value if isinstance(value, list) else [value])]


def _as_csv(*fields: str) -> str:
    """Join an option's fields as CSV, which is how `docker` reads them."""
    line = io.StringIO()
    csv.writer(line).writerow(fields)
    return line.getvalue().removesuffix("\r\n")


def _mounts(mounts: list[dict[str, Any]]) -> Iterator[Flag]:
    for mount in mounts:
        fields = [f"{k.lower()}={mount[k]}" for k in ("Type", "Source", "Target") if mount.get(k)]
        labels = (mount.get("VolumeOptions") or {}).get("Labels") or {}
        fields += [f"volume-label={each}" for each in _words(labels, "=")]
        if mount.get("ReadOnly"):
            fields.append("readonly")
        yield "--mount", _as_csv(*fields)


def _volumes(volumes: Any) -> Iterator[Flag]:
    if isinstance(volumes, dict):
        volumes = [f"{path}:{v['bind']}:{v.get('mode', 'rw')}" for path, v in volumes.items()]
    return (("--volume", each) for each in _words(volumes, ":"))


def _ports(ports: dict[str, Any]) -> Iterator[Flag]:
    for inside, outside in ports.items():
        for each in outside if isinstance(outside, list) else [outside]:
            yield "--publish", f"{each}:{inside}" if each else inside


def _ulimits(limits: list[dict[str, Any]]) -> Iterator[Flag]:
    for limit in limits:
        yield "--ulimit", f"{limit['Name']}={limit['Soft'] or 0}:{limit['Hard'] or 0}"


_SPECIAL: dict[str, Any] = {
    "mounts": _mounts,
    "volumes": _volumes,
    "ports": _ports,
    "ulimits": _ulimits,
    "tmpfs": lambda paths: [("--tmpfs", each.rstrip(":")) for each in _words(paths, ":")],
    "extra_hosts": lambda hosts: [("--add-host", each) for each in _words(hosts, ":")],
    "nano_cpus": lambda count: [("--cpus", f"{count / 1e9:g}")],
    "device_requests": lambda requests: [
        ("--gpus", _as_csv("device=" + ",".join(each["DeviceIDs"]))) for each in requests
    ],
}
