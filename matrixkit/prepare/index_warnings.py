"""Telling the user which of this machine's index settings a cell goes without."""

from __future__ import annotations

import os
import re
from contextlib import suppress

from matrixkit.model import indexes
from matrixkit.model.settings import Settings
from matrixkit.model.variables import is_passed
from matrixkit.prepare.index_settings import IndexSettings


def index_warnings(index: IndexSettings, settings: Settings) -> list[str]:
    """None for a cell that shows no sign of installing anything."""
    if not settings.setup and not re.search(r"\b(?:pip3?|uvx?)\b", "\n".join(settings.run)):
        return []
    warnings = [f"{problem}, so cells go without it" for problem in index.problems]
    for name, value in indexes.without_passwords(index.variables).items():
        is_own = name in settings.env or is_passed(name, settings.pass_env)
        if name not in indexes.LOCATION_VARIABLES or name == "PIP_PROXY" or is_own:
            continue
        for location in indexes.split_locations(name, value):
            if fix := _fix_for(location, name, settings):
                who = "other machines" if settings.ssh or settings.tpu_vm else "containers"
                warnings.append(f"{who} cannot reach {location}, so they go without it; {fix}")
    return warnings


def _fix_for(location: str, name: str, settings: Settings) -> str | None:
    """None if the cell reaches the location, or loses nothing by it."""
    folder = indexes.folder_of(location)
    if not (indexes.is_loopback(location) if folder is None else _has_content(folder)):
        return None
    if settings.ssh or settings.tpu_vm:
        return f"set {name} under env"
    if not settings.in_container:
        return None
    if folder is not None:
        return f"add it to mounts, and set {name} under env"
    networks = (settings.network, *map(settings.docker.get, ("network", "network_mode")))
    return None if "host" in networks or settings.slurm else "set network: host"


def _has_content(path: str) -> bool:
    with suppress(OSError), os.scandir(path) as entries:
        return any(entries)
    return os.path.isfile(path)
