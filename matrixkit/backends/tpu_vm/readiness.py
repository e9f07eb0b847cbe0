"""Whether a TPU VM could be requested from here. It only reads."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from pathlib import Path

from matrixkit.backends.tpu_vm.cleanup import delete_abandoned
from matrixkit.backends.tpu_vm.cloud import Zone
from matrixkit.model.errors import MachineError, UnavailableError
from matrixkit.model.settings import Settings


def readiness(settings: Settings, root: Path) -> Iterator[str | MachineError]:
    """What is in order, and what is not. Capacity cannot be known without asking for it."""
    assert settings.tpu_vm
    for program in ("ssh", "ssh-keygen"):
        if shutil.which(program) is None:
            fix = "install OpenSSH's client"
            yield UnavailableError(f"there is no {program}", fix, cause="transport")
    try:
        zone = Zone(settings.tpu_vm.project, settings.tpu_vm.zone)
    except MachineError as error:
        yield error
        return
    failures: list[MachineError] = []
    for left in delete_abandoned(zone, failures.append, dry_run=True):
        yield MachineError(f"{left} is still there", "run 'matrixkit clean'", cause="cloud")
    yield from failures
    if not failures:
        yield f"the Cloud TPU API answers for {zone.project} in {zone.name}"
