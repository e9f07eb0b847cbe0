"""The `tpu_vm` setting."""

from __future__ import annotations

from typing import Any

from matrixkit.config import values
from matrixkit.config.document import Node
from matrixkit.model.settings import TpuVm
from matrixkit.model.tpu_vm import FAMILIES, shape_of

_EXAMPLE = "{type: v6e-8, zone: us-east5-b, version: v2-alpha-tpuv6e, project: my-project}"
_REQUIRED = ("type", "zone", "version", "project")
_type_name = values.matching(r"[a-z0-9]+-[0-9]{1,5}", "a TPU type", "write one such as v6e-8")
_network = values.matching(
    r"[a-z][\w.:/-]*", "a network's name", "write its name, or its path from projects/"
)


def _type(node: Node) -> str:
    name = _type_name(node)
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


def _wait(node: Node) -> float:
    if (seconds := values.time_limit(node)) is None:
        raise node.error(
            "wait needs a limit, or a forgotten request could be granted at any time",
            "write one such as 6h",
        )
    return seconds


_READERS: dict[str, values.Reader[Any]] = {
    "type": _type,
    "zone": values.matching(r"[a-z]+-[a-z0-9]+-[a-z0-9]+", "a zone", "write one like us-east5-b"),
    "version": values.word,
    "project": values.matching(
        r"[a-z0-9][a-z0-9.:-]*", "a project's id", "write its id, not its display name"
    ),
    **dict.fromkeys(("reserved", "spot", "internal_ips"), values.boolean),
    **dict.fromkeys(("network", "subnetwork"), _network),
    "wait": _wait,
}


def read_tpu_vm(node: Node) -> dict[str, Any]:
    return values.parts(node, _READERS, _EXAMPLE)


def whole_tpu_vm(parts: dict[str, Any], origin: Node) -> TpuVm:
    for name in _REQUIRED:
        if name not in parts:
            raise origin.error(f"{name!r} is missing", f"write it like {_EXAMPLE}")
    wanted = TpuVm(**parts)
    if wanted.reserved and wanted.spot:
        raise origin.error("a VM cannot be both reserved and spot", "keep one")
    return wanted
