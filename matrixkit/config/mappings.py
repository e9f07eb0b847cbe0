"""The settings of which each layer may give a part. They are made whole once all have spoken."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import msgspec
from msgspec.structs import asdict

from matrixkit.config.document import Node
from matrixkit.config.metrics import whole_metrics
from matrixkit.config.quarantine import whole_quarantine
from matrixkit.config.ssh import whole_ssh
from matrixkit.config.tpu_vm import whole_tpu_vm
from matrixkit.model.settings import Settings, Slurm

_WHOLE: dict[str, Callable[[Any, Node], Any]] = {
    "metrics": whole_metrics,
    "quarantine": whole_quarantine,
    "ssh": whole_ssh,
    "tpu_vm": whole_tpu_vm,
    "slurm": lambda parts, _: Slurm(**parts),
}


def made_whole(values: Mapping[str, Any], origin: Callable[[str], Node]) -> dict[str, Any]:
    # Only `slurm: true` means something with no part at all.
    written = [name for name in _WHOLE if values.get(name) or (name == "slurm" and name in values)]
    others = {name: value for name, value in values.items() if name not in _WHOLE}
    return others | {name: _WHOLE[name](values[name], origin(name)) for name in written}


def in_parts(settings: Settings) -> dict[str, Any]:
    """As the layers left them, so that one more can be applied."""
    return {
        name: msgspec.to_builtins(value) if name in _WHOLE else value
        for name, value in asdict(settings).items()
        if value is not None or name not in _WHOLE
    }
