"""The table of settings: how each is read, and how it combines with earlier layers."""

from __future__ import annotations

import posixpath
from dataclasses import dataclass
from enum import Enum
from typing import Any

from matrixkit.config import docker_arguments, values
from matrixkit.config.document import Items, Node, Scalar, Table, is_blank
from matrixkit.config.metrics import read_metrics
from matrixkit.config.models import read_model
from matrixkit.config.quarantine import read_quarantine
from matrixkit.config.slurm import read_slurm
from matrixkit.config.ssh import read_ssh
from matrixkit.config.templates import refuse_in_script
from matrixkit.config.tpu_vm import read_tpu_vm
from matrixkit.config.values import Reader, list_of
from matrixkit.model.errors import suggest
from matrixkit.model.settings import FREE_WORKSPACE, DeviceCount, LogRule, Mount


class Combine(Enum):
    REPLACE = "replace"
    APPEND = "append"
    MERGE = "merge"


@dataclass(frozen=True)
class Setting:
    read: Reader[Any]
    combine: Combine = Combine.REPLACE
    is_script: bool = False


@dataclass(frozen=True)
class WrittenStep:
    """A set-up step whose data settings may still name matrix axes."""

    run: tuple[str, ...]
    data: dict[str, Node]


IMAGE_REFERENCE = r"\w[\w.:/@+-]*"
# matrixkit's own supervision depends on these docker-py arguments.
OWN_DOCKER_ARGUMENTS = {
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

# A workspace is emptied before the source is copied there.
_SYSTEM_FOLDERS = ("/", "/usr", "/usr/local", "/var", "/tmp", "/home", "/root", "/matrixkit")
_SYSTEM_TREES = (
    *("/bin/", "/sbin/", "/lib/", "/lib64/", "/usr/bin/", "/usr/sbin/", "/usr/lib/"),
    *("/etc/", "/dev/", "/proc/", "/sys/"),
    *(f"/matrixkit/{name}/" for name in ("artifacts", "hub", "home", "run", "notes", "times")),
)


def _commands(node: Node) -> tuple[str, ...]:
    found = []
    for item in values.items(node):
        if not values.text(item).strip():
            raise item.error("a command is empty", "write it, or remove this item")
        assert isinstance(item, Scalar)
        refuse_in_script(item)
        found.append(item.text.rstrip("\n"))
    return tuple(found)


def _device_count(node: Node) -> DeviceCount:
    value = values.text(node).strip()
    if value.lower() == "all":
        return "all"
    if not value.isdigit() or not value.strip("0"):
        raise node.error(
            f"{value!r} is not a number of devices",
            "write a count from 1 up, or all; for no device write accelerator: none",
        )
    return values.integer(1)(node)


def _environment(node: Node) -> dict[str, str | None]:
    """`NAME:` with no value takes the variable away again; `NAME: ""` sets it to nothing."""
    found = values.table(node, "{NAME: value}")
    return {
        values.variable_name(found.keys[name]): None if is_blank(value) else values.text(value)
        for name, value in found.entries.items()
    }


STEP_DATA: dict[str, Reader[Any]] = {
    "inputs": list_of(values.project_path),
    "env": _environment,
    "secrets": list_of(values.variable_name),
    "devices": _device_count,
}


def _step(node: Node) -> WrittenStep:
    if not isinstance(node, Table):
        return WrittenStep(_commands(Items(node.where, (node,)) if is_blank(node) else node), {})
    example = "{run: pip install -r requirements.txt, inputs: requirements.txt}"
    found = values.fields(node, ("run", *STEP_DATA), example)
    run = _commands(values.required(found, "run", node, example))
    if not run:
        raise node.error("this step runs nothing", f"write it like {example}")
    return WrittenStep(run, {name: value for name, value in found.items() if name != "run"})


def _runner(node: Node) -> str:
    return ",".join(list_of(values.label)(node))


def _tag(node: Node) -> str:
    if "," in (tag := values.label(node)):
        raise node.error(f"{tag!r} would be one tag", f"write a list: [{tag}]")
    return tag


def _skip(node: Node) -> str:
    reason = values.text(node).strip()
    if reason.lower() in (*values.FALSE, "0", "null", "none", "~"):
        raise node.error(
            f"skip takes a reason, so 'skip: {reason}' would skip the cell",
            "remove the line, or leave the value empty to undo an earlier skip",
        )
    return reason


def _mount(node: Node) -> Mount:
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


def _caches(node: Node) -> dict[str, str | None]:
    found = values.table(node, "{ccache: ~/.cache/ccache}")
    caches: dict[str, str | None] = {}
    for name, value in found.entries.items():
        written = values.text(value).strip()
        path = posixpath.normpath(written)
        if written and (path in ("/", "~", ".") or ".." in written.split("/") or "$" in path):
            raise value.error(
                f"{written!r} cannot be a cache",
                "name a folder of its own, as /path, ~/path or a path from the project root",
            )
        caches[values.word(found.keys[name])] = path if written else None
    return caches


def _workspace(node: Node) -> str:
    written = values.text(node).strip()
    fix = f"name a folder of its own, such as {FREE_WORKSPACE}"
    is_plain = written.isprintable() and "$" not in written and ".." not in written.split("/")
    if not (written.startswith("/") and is_plain):
        raise node.error(f"{written!r} is not a plain absolute path", fix)
    path = posixpath.normpath("/" + written.lstrip("/"))
    if path in _SYSTEM_FOLDERS or f"{path}/".startswith(_SYSTEM_TREES):
        raise node.error(f"the container needs {path}, so it cannot be the workspace", fix)
    return path


def _docker(node: Node) -> dict[str, Any]:
    found = values.table(node, "{cap_add: [SYS_PTRACE]}")
    for name, key in found.keys.items():
        if name in OWN_DOCKER_ARGUMENTS:
            raise key.error(f"matrixkit sets docker.{name} itself", OWN_DOCKER_ARGUMENTS[name])
        if name not in docker_arguments.NAMES:
            raise key.error(
                f"docker-py has no argument {name!r}", suggest(name, docker_arguments.NAMES)
            )
    arguments: dict[str, Any] = values.raw(found)
    return arguments


def _log_rule(node: Node) -> LogRule:
    example = "{pattern: licence server is down, cause: licence, fault: transient}"
    found = values.fields(node, ("pattern", "cause", "fix", "fault"), example)
    fault: Any = "code"
    if "fault" in found:
        fault = values.one_of("code", "machine", "transient")(found["fault"])
    return LogRule(
        pattern=values.regular_expression(values.required(found, "pattern", node, example)),
        cause=values.word(values.required(found, "cause", node, example)),
        fix=values.text(found["fix"]) if "fix" in found else None,
        fault=fault,
    )


_image = values.matching(
    IMAGE_REFERENCE, "an image reference", "write one such as python:3.12-slim"
)
_accelerator = values.matching(
    r"\w[\w.-]*(?::\s*\S.*)?", "an accelerator", "write gpu, gpu:H100, tpu, none or a pool's name"
)
_ref = values.matching(r"[^\s:-][^\s:]*", "a git revision", "write a commit id, a tag or a branch")
_repo = values.matching(
    r"(?!-|https?://[^/]*@).+",
    "a repository without credentials",
    "write a git URL or a clone's path, and leave the token to git's credential helper",
)
_variable_pattern = values.matching(
    r"[\w*?\[\]!-]+", "a variable's name or a glob", "write one such as WANDB_*; env sets values"
)

SETTINGS: dict[str, Setting] = {
    "runtime": Setting(list_of(values.label)),
    "image": Setting(_image),
    "build": Setting(values.project_path),
    "host": Setting(values.boolean),
    "ssh": Setting(read_ssh, Combine.MERGE),
    "tpu_vm": Setting(read_tpu_vm, Combine.MERGE),
    "slurm": Setting(read_slurm, Combine.MERGE),
    "setup": Setting(list_of(_step), Combine.APPEND, is_script=True),
    "preflight": Setting(_commands, is_script=True),
    "run": Setting(_commands, is_script=True),
    "args": Setting(list_of(values.text), Combine.APPEND),
    "shell": Setting(values.one_of("bash", "sh", "pwsh", "python")),
    "pipefail": Setting(values.boolean),
    "workdir": Setting(values.project_path),
    "workspace": Setting(_workspace),
    "entrypoint": Setting(values.boolean),
    "env": Setting(_environment, Combine.MERGE),
    "pass_env": Setting(list_of(_variable_pattern), Combine.APPEND),
    "secrets": Setting(list_of(values.variable_name), Combine.APPEND),
    "accelerator": Setting(_accelerator),
    "devices": Setting(_device_count),
    "exclusive": Setting(list_of(values.label), Combine.APPEND),
    "timeout": Setting(values.time_limit),
    "setup_timeout": Setting(values.time_limit),
    "silence_timeout": Setting(values.time_limit),
    "busy_timeout": Setting(values.time_limit),
    "retries": Setting(values.integer(0)),
    "infra_retries": Setting(values.integer(0)),
    "log_rules": Setting(list_of(_log_rule), Combine.APPEND),
    "expect": Setting(list_of(values.regular_expression), Combine.APPEND),
    "forbid": Setting(list_of(values.regular_expression), Combine.APPEND),
    "metrics": Setting(read_metrics, Combine.MERGE),
    "skip": Setting(_skip),
    "manual": Setting(values.boolean),
    "quarantine": Setting(read_quarantine, Combine.MERGE),
    "only_if_changed": Setting(values.ignore_patterns),
    "owners": Setting(list_of(values.label)),
    "runner": Setting(_runner),
    "models": Setting(list_of(read_model), Combine.APPEND),
    "offline": Setting(values.boolean),
    "ref": Setting(_ref),
    "repo": Setting(_repo),
    "git": Setting(values.boolean),
    "caches": Setting(_caches, Combine.MERGE),
    "tags": Setting(list_of(_tag), Combine.APPEND),
    "network": Setting(values.label),
    "mounts": Setting(list_of(_mount), Combine.APPEND),
    "shm_size": Setting(values.size),
    "memory": Setting(values.size),
    "privileged": Setting(values.boolean),
    "docker": Setting(_docker, Combine.MERGE),
}
