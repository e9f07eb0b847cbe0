"""Whether cells could run on the cluster, found without submitting anything."""

from __future__ import annotations

from collections.abc import Iterator

from matrixkit.backends.slurm import client, images
from matrixkit.backends.slurm.gpus import Gpus
from matrixkit.model.errors import MachineError
from matrixkit.model.settings import Settings


def readiness(settings: Settings) -> Iterator[str | MachineError]:
    """Each thing that is in order, up to the first problem."""
    assert settings.slurm
    try:
        gpus = Gpus(settings.slurm, client.nodes)
        yield "Slurm answers for " + ", ".join(sorted({each.partition for each in gpus.nodes}))
        gpus.resolve(settings)
        if settings.image:
            yield f"Apptainer is at {images.apptainer()}"
    except MachineError as error:
        yield error
