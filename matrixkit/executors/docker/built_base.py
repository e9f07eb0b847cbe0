"""The base image of a cell that has `build`."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from matrixkit.executors.docker import dockerfile, images
from matrixkit.executors.docker.build import build
from matrixkit.executors.docker.engine import Engine
from matrixkit.executors.protocol import Snapshot, StartTask
from matrixkit.model.settings import Settings
from matrixkit.model.text import digest
from matrixkit.source.frozen import Files


def build_inputs(settings: Settings, source: Files) -> str:
    """Digest what the build reads of the project and the config, alike on every machine."""
    assert settings.build
    return digest(settings.image_source, source.under(settings.build).digest)


def build_parents(settings: Settings, source: Files) -> list[str]:
    """List the images that its Dockerfile starts from."""
    assert settings.build
    return list(dockerfile.bases(dockerfile.text_in(source, settings.build)))


def built_base(
    engine: Engine, root: Path, settings: Settings, source: Files, start: StartTask, *, fresh: bool
) -> Snapshot:
    assert settings.build
    limit = settings.setup_timeout
    tag = f"matrixkit-build:{digest(str(root), settings.build)}"
    network = None if settings.network == "none" else settings.network
    with start(f"build {settings.build}") as task:
        context = source.under(settings.build)
        built = build(engine, context, tag, task, limit, nocache=fresh, network_mode=network)
    bases = {}
    for name in build_parents(settings, source):
        if pullable := images.as_base(engine, name, name).pullable:
            bases[name.partition("@")[0]] = pullable.partition("@")[2]
    return replace(images.as_base(engine, built, tag), pullable=None, bases=bases)
