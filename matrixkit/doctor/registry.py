"""Whether the registry of snapshots answers."""

from __future__ import annotations

import secrets
import threading
from collections.abc import Sequence

from matrixkit.backends.protocol import Diagnostic, State
from matrixkit.model.errors import MachineError
from matrixkit.model.settings import Settings
from matrixkit.prepare.sharing import has_image_snapshots

_AREA = "registry"


def check_registry(repository: str, cells: Sequence[Settings]) -> Diagnostic:
    if not any(map(has_image_snapshots, cells)):
        text = f"{repository} is not used: host and Slurm cells have no image snapshots"
        return Diagnostic(_AREA, text)
    # Imported here, so that a project of host cells does not pay for docker-py.
    from matrixkit.executors.docker.engine import Engine
    from matrixkit.executors.docker.transfers import Repository

    try:
        engine = Engine()
    except MachineError:
        fix = "nothing, if the cells run on other machines; their own engines pull from it"
        text = f"{repository} was not asked, as this machine has no engine"
        return Diagnostic(_AREA, text, State.WARNING, fix)
    try:
        # To say that it has no such tag, a registry must first let us in.
        Repository(engine, repository, threading.Event()).pull(secrets.token_hex(16), None, None)
    except MachineError as error:
        # Other cells can build their own snapshots.
        state = State.BROKEN if any(each.kubernetes for each in cells) else State.WARNING
        return Diagnostic(_AREA, error.problem, state, error.fix)
    return Diagnostic(_AREA, f"{repository} answers")
