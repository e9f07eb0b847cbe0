"""Readers for the kinds of value that belong to particular settings."""

from __future__ import annotations

import posixpath
import re
from typing import Any

from matrixkit.config import values
from matrixkit.config.document import Node, Scalar, Table, is_blank
from matrixkit.config.templates import refuse_in_script
from matrixkit.model.captures import STEP_GROUP
from matrixkit.model.errors import suggest
from matrixkit.model.settings import FREE_WORKSPACE, DeviceCount, Mount
from matrixkit.model.tolerance import Tolerance
from matrixkit.model.tpu_vm import FAMILIES, shape_of

# The arguments of docker-py's `containers.create`. Planning does not import docker-py.
_DOCKER_PY_TEXT = """
auto_remove blkio_weight blkio_weight_device cap_add cap_drop cgroup_parent cgroupns command
cpu_count cpu_percent cpu_period cpu_quota cpu_rt_period cpu_rt_runtime cpu_shares cpuset_cpus
cpuset_mems detach device_cgroup_rules device_read_bps device_read_iops device_requests
device_write_bps device_write_iops devices dns dns_opt dns_search domainname entrypoint environment
extra_hosts group_add healthcheck hostname image init init_path ipc_mode isolation kernel_memory
labels links log_config lxc_conf mac_address mem_limit mem_reservation mem_swappiness memswap_limit
mounts name nano_cpus network network_disabled network_mode networking_config oom_kill_disable
oom_score_adj pid_mode pids_limit platform ports privileged publish_all_ports read_only
restart_policy runtime security_opt shm_size stdin_open stop_signal storage_opt sysctls tmpfs tty
ulimits use_config_proxy user userns_mode uts_mode version volume_driver volumes volumes_from
working_dir
"""
DOCKER_PY_ARGUMENTS = frozenset(_DOCKER_PY_TEXT.split())
# matrixkit's own supervision depends on these docker-py arguments.
_OWN_DOCKER_ARGUMENTS = {
    "command": "use run",
    "entrypoint": "use run, or entrypoint: true for the image's own",
    "image": "use image",
    "working_dir": "use workdir",
    "privileged": "use privileged, which also leases the devices that it exposes",
    "device_requests": "use accelerator and devices, which lease what they attach",
    **dict.fromkeys(
        ("auto_remove", "remove", "detach", "tty", "stdin_open", "log_config", "restart_policy"),
        "remove it",
    ),
    **dict.fromkeys(("name", "use_config_proxy", "version"), "remove it"),
}
DOCKER_ARGUMENTS = sorted(DOCKER_PY_ARGUMENTS - _OWN_DOCKER_ARGUMENTS.keys())

_SET_BY_MATRIXKIT = "matrixkit needs it as it is; remove it"
# Options of sbatch that would undo a setting, or break the one job that matrixkit watches.
_OWN_SBATCH_OPTIONS = {
    "partition": "use slurm.partition",
    "account": "use slurm.account",
    "time": "use timeout",
    **dict.fromkeys(
        ("gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket", "gres"),
        "use accelerator and devices",
    ),
    **dict.fromkeys(("export", "export-file", "get-user-env"), "use env or pass_env"),
    "array": "use matrix",
    "nodes": "use nodes",
    "container": "use image",
    **dict.fromkeys(
        ("job-name", "output", "error", "input", "chdir", "wrap", "requeue", "wait", "clusters"),
        _SET_BY_MATRIXKIT,
    ),
    **dict.fromkeys(("test-only", "quiet", "help", "usage", "version", "uid"), _SET_BY_MATRIXKIT),
}

# A workspace is emptied before the source is copied there.
_SYSTEM_FOLDERS = ("/", "/usr", "/usr/local", "/var", "/tmp", "/home", "/root", "/matrixkit")
_SYSTEM_TREES = (
    *("/bin/", "/sbin/", "/lib/", "/lib64/", "/usr/bin/", "/usr/sbin/", "/usr/lib/"),
    *("/etc/", "/dev/", "/proc/", "/sys/"),
    *(f"/matrixkit/{name}/" for name in ("artifacts", "hub", "home", "run", "notes", "times")),
    *(f"/matrixkit/{name}/" for name in ("results", "stacks", "output", "inputs")),
)


def script(node: Node) -> tuple[str, ...]:
    found = []
    for item in values.items(node):
        if isinstance(item, Table) and "run" in item.keys:
            raise item.error(
                "expected a command, not a mapping",
                "write the command alone; only steps, services and setup take {run: ...}",
            )
        if not values.text(item).strip():
            raise item.error("a command is empty", "write it, or remove this item")
        assert isinstance(item, Scalar)
        refuse_in_script(item)
        found.append(item.text.rstrip("\n"))
    return tuple(found)


def device_count(node: Node) -> DeviceCount:
    value = values.text(node).strip()
    if value.lower() == "all":
        return "all"
    if not value.isdigit() or not value.strip("0"):
        raise node.error(
            f"{value!r} is not a number of devices",
            "write a count from 1 up, or all; for no device write accelerator: none",
        )
    return values.integer(1)(node)


def environment(node: Node) -> dict[str, str | None]:
    """Read variables. `NAME:` removes an earlier layer's, and `NAME: ""` sets it to nothing."""
    found = values.table(node, "{NAME: value}")
    return {
        values.variable_name(key): None if is_blank(value) else values.text(value)
        for key, value in found.items()
    }


def dockerfile(node: Node) -> str:
    """Read a path that may climb, as it may start from the build's own folder."""
    written = values.label(node).strip()
    if written.startswith("/") or "\\" in written:
        raise node.error(
            f"{written!r} is not a path in the project", "write one such as docker/Dockerfile"
        )
    return posixpath.normpath(written)


def build_arguments(node: Node) -> dict[str, str]:
    arguments = {}
    for key, value in values.table(node, '{CUDA: "12.8"}').items():
        name = values.word(key)
        # Docker would take it from the environment, which no record could bring back.
        if is_blank(value):
            fix = f'write one, "" for an empty one, or ${{{{ env.{name} }}}}'
            raise key.error(f"the arg {name} has no value", fix)
        arguments[name] = values.text(value)
    return arguments


def runner(node: Node) -> str:
    return ",".join(values.list_of(values.label)(node))


def tag(node: Node) -> str:
    name = values.label(node)
    if "," in name:
        raise node.error(f"{name!r} would be one tag", f"write a list: [{name}]")
    return name


def skip_reason(node: Node) -> str | None:
    reason = values.text(node).strip()
    if reason.lower() in (*values.FALSE, "0", *values.NOTHING):
        raise node.error(
            f"skip takes a reason, so 'skip: {reason}' would skip the cell",
            "remove the line, or leave the value empty to undo an earlier skip",
        )
    # An expression may give an empty text.
    return reason or None


def mount(node: Node) -> Mount:
    written = values.text(node).strip()
    paths, _, mode = written.rpartition(":")
    if mode not in ("ro", "rw"):
        paths, mode = written, "rw"
    source, _, target = paths.rpartition(":")
    if not source or not target.startswith("/"):
        raise node.error(
            f"{written!r} is not a mount", "write host:/container, or host:/container:ro"
        )
    return Mount(source=source, target=posixpath.normpath(target), read_only=mode == "ro")


def caches(node: Node) -> dict[str, str | None]:
    found = values.table(node, "{ccache: ~/.cache/ccache}")
    paths: dict[str, str | None] = {}
    for key, value in found.items():
        written = values.text(value).strip()
        path = posixpath.normpath(written)
        if written and (path in ("/", "~", ".") or ".." in written.split("/") or "$" in path):
            raise value.error(
                f"{written!r} cannot be a cache",
                "name a folder of its own, as /path, ~/path or a path from the project root",
            )
        paths[values.word(key)] = path if written else None
    return paths


def workspace(node: Node) -> str:
    written = values.text(node).strip()
    fix = f"name a folder of its own, such as {FREE_WORKSPACE}"
    is_plain = written.isprintable() and "$" not in written and ".." not in written.split("/")
    if not (written.startswith("/") and is_plain):
        raise node.error(f"{written!r} is not a plain absolute path", fix)
    path = posixpath.normpath("/" + written.lstrip("/"))
    if path in _SYSTEM_FOLDERS or f"{path}/".startswith(_SYSTEM_TREES):
        raise node.error(f"the container needs {path}, so it cannot be the workspace", fix)
    return path


def docker(node: Node) -> Any:
    found = values.table(node, "{cap_add: [SYS_PTRACE]}")
    for name, key in found.keys.items():
        if name in _OWN_DOCKER_ARGUMENTS:
            raise key.error(f"matrixkit sets docker.{name} itself", _OWN_DOCKER_ARGUMENTS[name])
        if name not in DOCKER_PY_ARGUMENTS:
            raise key.error(
                f"docker-py has no argument {name!r}", suggest(name, DOCKER_PY_ARGUMENTS)
            )
    volumes = found.entries.get("volumes")
    if isinstance(volumes, Scalar) and not is_blank(volumes):
        raise volumes.error("docker.volumes takes a list", "write [host:/container], or use mounts")
    return values.raw(found)


accelerator = values.matching(
    r"\w[\w.-]*(?::\s*\S.*)?", "an accelerator", "write gpu, gpu:H100, tpu, none or a pool's name"
)
reconnect_timeout = values.required_limit(
    "reconnect_timeout takes a limit from 5s up",
    "write how long work may go on there without matrixkit, such as 5m",
    # A login can take a few seconds, so any less would leave no time to reconnect.
    shortest=5,
)
tpu_wait = values.required_limit(
    "wait needs a limit, or a forgotten request could be granted at any time",
    "write one such as 6h",
)


def capturing_regex(node: Node) -> str:
    pattern = values.regular_expression(node)
    compiled = re.compile(pattern)
    if compiled.groups > (2 if STEP_GROUP in compiled.groupindex else 1):
        raise node.error(
            f"{pattern!r} has more than one group, so it is unclear which is the number",
            "write the other groups as (?:...), or the step's as (?P<step>...)",
        )
    return pattern


def tolerance(node: Node) -> str:
    written = values.text(node).strip()
    try:
        return str(Tolerance.parse(written))
    except ValueError:
        raise node.error(
            f"{written!r} is not a tolerance",
            "write a difference from 0 up, such as 0.01, or a percentage such as 1%",
        ) from None


def golden_file(node: Node) -> str:
    written = values.text(node).strip()
    path = values.project_path(node)
    if re.search(r"\$\{?[A-Za-z_]", written):
        raise node.error(
            f"{written!r} names a variable, but none is expanded here",
            "for an axis, write ${{ matrix.NAME }}",
        )
    is_switch = written.lower() in (*values.TRUE, *values.FALSE, *values.NOTHING)
    is_folder = path == "." or written.endswith("/")
    if is_switch or is_folder or not written.isprintable() or re.match(r"~/|[A-Za-z]:/", path):
        raise node.error(
            f"{written!r} is not a file in the project",
            "write a path from the project root, such as golden/train.json, or leave the value "
            "empty to undo an earlier golden",
        )
    return path


def sbatch_option(node: Node) -> str:
    written = values.label(node).strip()
    found = re.fullmatch(r"--([a-z][a-z-]*)(?:=.*)?", written)
    if not found:
        raise node.error(
            f"{written!r} is not one long option of sbatch",
            "write a list such as [--qos=high, --cpus-per-task=8]",
        )
    for name, fix in _OWN_SBATCH_OPTIONS.items():
        # sbatch takes any start of a name.
        if name.startswith(found[1]):
            raise node.error(f"matrixkit sets --{name} itself", fix)
    return written


def tpu_type(node: Node) -> str:
    name = values.matching(r"[a-z0-9]+-[0-9]{1,5}", "a TPU type", "write one such as v6e-8")(node)
    family, _, size = name.partition("-")
    if family == "v5e":
        raise node.error("Cloud TPU calls v5e v5litepod", f"write v5litepod-{size}")
    if family not in FAMILIES:
        raise node.error(
            f"the Cloud TPU API offers no {family}", f"choose from {', '.join(FAMILIES)}"
        )
    if shape_of(name) is None:
        raise node.error(f"{family} does not come in that size", f"write one such as {family}-8")
    return name
