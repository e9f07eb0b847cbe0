"""Which of a recipe's layers one machine can build for another."""

from __future__ import annotations

from itertools import takewhile

from matrixkit.executors.file_times import tracked_caches
from matrixkit.model.settings import Settings
from matrixkit.prepare.recipe import Layer, Recipe


def has_image_snapshots(settings: Settings) -> bool:
    return settings.in_container and not settings.slurm


def why_not_shared(layer: Layer, cell: Settings) -> str | None:
    """Say what a step has of its machine that its key, or its snapshot, leaves out."""
    if layer.step is None:
        return None
    if layer.step.devices:
        return "takes devices"
    if layer.step.mounts:
        return "has mounts"
    # On Kubernetes a cache is a plain folder of the snapshot.
    if (caches := tracked_caches(cell.caches)) and not cell.kubernetes:
        return f"may build in the cache {caches[0]}"
    return None


def shareable(recipe: Recipe) -> list[Layer]:
    return list(takewhile(lambda layer: not why_not_shared(layer, recipe.settings), recipe.layers))
