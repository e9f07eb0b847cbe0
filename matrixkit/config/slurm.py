"""The `slurm` setting. Layers may each give a part of it."""

from __future__ import annotations

import re
from typing import Any

from matrixkit.config import values
from matrixkit.config.document import Node, Scalar
from matrixkit.model.settings import Settings

_EXAMPLE = "{partition: gpu, account: research, options: [--qos=high]}"
_SET_BY_MATRIXKIT = "matrixkit needs it as it is; remove it"
# Options that would undo a setting, or break the one job that matrixkit watches.
_OWN_OPTIONS = {
    "partition": "use slurm.partition",
    "account": "use slurm.account",
    "time": "use timeout",
    **dict.fromkeys(
        ("gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket", "gres"),
        "use accelerator and devices",
    ),
    **dict.fromkeys(("export", "export-file", "get-user-env"), "use env or pass_env"),
    "array": "use matrix",
    "nodes": "one cell runs on one node; remove it",
    "container": "use image",
    **dict.fromkeys(
        ("job-name", "output", "error", "input", "chdir", "wrap", "requeue", "wait", "clusters"),
        _SET_BY_MATRIXKIT,
    ),
    **dict.fromkeys(("test-only", "quiet", "help", "usage", "version", "uid"), _SET_BY_MATRIXKIT),
}
_name = values.matching(r"\w[\w.,+-]*", "a Slurm name", "write it as sinfo shows it")


def _option(node: Node) -> str:
    written = values.label(node).strip()
    if not (found := re.fullmatch(r"--([a-z][a-z-]*)(?:=.*)?", written)):
        raise node.error(
            f"{written!r} is not one long option of sbatch",
            "write a list such as [--qos=high, --cpus-per-task=8]",
        )
    for name, fix in _OWN_OPTIONS.items():
        # sbatch takes any start of a name.
        if name.startswith(found[1]):
            raise node.error(f"matrixkit sets --{name} itself", fix)
    return written


_READERS: dict[str, values.Reader[Any]] = {
    **dict.fromkeys(("partition", "account"), _name),
    "options": values.list_of(_option),
    **dict.fromkeys(("dir", "scratch"), values.label),
    "max_jobs": values.integer(1),
}


def read_slurm(node: Node) -> dict[str, Any]:
    if isinstance(node, Scalar) and node.text.lower() in values.TRUE:
        return {}
    return values.parts(node, _READERS, f"{_EXAMPLE}, or true for the cluster's defaults")


def check_slurm(who: str, settings: Settings, origins: dict[str, Node]) -> None:
    if settings.ssh:
        raise origins["slurm"].error(
            f"{who} has both ssh and slurm", "run matrixkit on the login node, and remove ssh"
        )
    if settings.build:
        raise origins["build"].error(
            f"{who} has build, but Slurm's nodes have no Docker to build with",
            "push the image to a registry, and name it under image",
        )
    if (settings.accelerator or "none").partition(":")[0] not in ("gpu", "none"):
        raise origins["accelerator"].error(
            f"{who} has accelerator: {settings.accelerator}, but Slurm is asked only for GPUs",
            "write gpu, gpu:TYPE or none",
        )
