"""Checking that a cell's workers can be containers of one engine, here or over SSH."""

from __future__ import annotations

from matrixkit.model.errors import SettingError
from matrixkit.model.settings import LOCAL, Settings

_MOST_ON_ONE_ENGINE = 64
# With any of these, the containers could not have a name and an address each.
_CLASHING_DOCKER_ARGUMENTS = (
    *("hostname", "mac_address", "network_disabled", "networking_config", "ports", "uts_mode"),
)


def check_nodes(settings: Settings) -> None:
    """Raise SettingError if they cannot. Its problem follows the cell's id."""
    if settings.nodes == 1 or settings.backend not in (LOCAL, "ssh"):
        return
    has = f"has nodes: {settings.nodes}"
    if not settings.in_container:
        fix = "give it an image, or run it under Slurm or on Kubernetes"
        raise SettingError("nodes", f"{has}, but workers on one machine must be containers", fix)
    if settings.nodes > _MOST_ON_ONE_ENGINE:
        problem = f"{has}, but one engine runs at most {_MOST_ON_ONE_ENGINE} workers"
        raise SettingError("nodes", problem, "run it under Slurm or on Kubernetes")
    for name in _CLASHING_DOCKER_ARGUMENTS:
        if name in settings.docker:
            problem = f"{has}, and its workers cannot share docker.{name}"
            raise SettingError("docker", problem, f"remove {name}")
