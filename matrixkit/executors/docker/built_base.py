"""The base image of a cell that has `build`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from matrixkit.executors.docker import build_context, buildkit, buildx, dockerfile, images
from matrixkit.executors.docker.build import BuildRequest, build_without_buildkit
from matrixkit.executors.docker.build_tags import build_tag
from matrixkit.executors.docker.engine import Engine
from matrixkit.executors.protocol import Snapshot, StartTask, Task
from matrixkit.model.settings import Build, Settings
from matrixkit.model.text import plain
from matrixkit.source.frozen import Files


def build_inputs(settings: Settings, source: Files) -> str:
    """Digest what the build reads of the project and the config, alike on every machine.

    It does not cover what a parent's ONBUILD instructions read: see `inputs_are_complete`.
    """
    return build_context.inputs_digest(source, _build_of(settings))


def build_parents(
    settings: Settings, source: Files, platform: Mapping[str, str] | None = None
) -> list[str]:
    """List the images that it is made from. A name that depends on the platform needs that."""
    build = _build_of(settings)
    return dockerfile.needed_bases(dockerfile.read(source, build.dockerfile), build, platform)


def inputs_are_complete(engine: Engine, settings: Settings, source: Files) -> bool:
    """Whether `build_inputs` covers all that it read. Ask after the build."""
    build = _build_of(settings)
    return not buildkit.may_have_triggers(engine, dockerfile.read(source, build.dockerfile), build)


def built_base(
    engine: Engine, root: Path, settings: Settings, source: Files, start: StartTask, *, fresh: bool
) -> Snapshot:
    build = _build_of(settings)
    network = None if settings.network == "none" else settings.network
    tag = build_tag(root, build)
    request = BuildRequest(build, source, tag, network, settings.setup_timeout, fresh)
    for name in dockerfile.undeclared_args(request.text, build):
        engine.note(f"warning: {build.dockerfile} has no ARG {name}, so that arg has no effect")
    with start(_title(build)) as task:
        built = _build(engine, request, task)
    bases = {}
    for name in build_parents(settings, source):
        if pullable := images.as_base(engine, name, name).pullable:
            bases[name.partition("@")[0]] = pullable.partition("@")[2]
    return replace(images.as_base(engine, built, tag), pullable=None, bases=bases)


def _build(engine: Engine, request: BuildRequest, task: Task) -> str:
    obstacle = buildx.obstacle_for(engine, request.network)
    if obstacle is None:
        try:
            return buildkit.build(engine, request, task)
        except buildkit.NotStartedError as error:
            obstacle = error.obstacle
    if not engine.podman_version:
        task.log.note(f"Without BuildKit, as {obstacle.why}.")
    return build_without_buildkit(engine, request, task, obstacle)


def _build_of(settings: Settings) -> Build:
    build = settings.image_build
    assert build
    return build


def _title(build: Build) -> str:
    choices = [f"target {build.target}"] if build.target else []
    choices += [f"{name}={value}" for name, value in build.args.items()]
    title = f"build {build.name} ({', '.join(choices)})" if choices else f"build {build.name}"
    # Not shortened, as half of a secret would not be masked.
    return " ".join(plain(title).split())
