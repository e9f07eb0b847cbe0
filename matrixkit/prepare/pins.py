"""Holding images to the digests in the lock file."""

from __future__ import annotations

from msgspec.structs import replace

from matrixkit.config.lock import Lock, is_fixed
from matrixkit.executors.docker import dockerfile
from matrixkit.executors.protocol import Snapshot
from matrixkit.model.settings import Settings
from matrixkit.source.frozen import Files


def images_of(settings: Settings, source: Files) -> list[str]:
    if build := settings.image_build:
        return dockerfile.bases_to_pin(dockerfile.read(source, build.dockerfile), build)
    return [settings.image] if settings.image else []


def with_pins(settings: Settings, source: Files, lock: Lock) -> tuple[Settings, Files]:
    if settings.image:
        return replace(settings, image=lock.pinned(settings.image)), source
    if build := settings.image_build:
        text = dockerfile.read(source, build.dockerfile)
        if (pinned := dockerfile.pinned(text, lock.images, build.args)) != text:
            content = pinned.encode(errors="surrogateescape")
            return settings, source.with_content(build.dockerfile, content)
    return settings, source


def floating(settings: Settings, source: Files, base: Snapshot, lock: Lock) -> list[str]:
    """List the tags of a registry that could name another image tomorrow."""
    # Apptainer has only registries' images, though it cannot say by which digest to pull them.
    is_pulled = base.pullable or settings.slurm
    found = []
    for reference in images_of(settings, source):
        is_from_registry = reference in base.bases if settings.build else is_pulled
        if is_from_registry and not is_fixed(reference) and not lock.covers(reference):
            found.append(reference)
    return found
