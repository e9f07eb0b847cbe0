"""Removing the images that use of a registry leaves, and that no snapshot needs."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import suppress

from docker.errors import APIError

from matrixkit.executors.docker import shared_image
from matrixkit.executors.docker.engine import LABEL, Engine
from matrixkit.executors.docker.images import last_tagged
from matrixkit.executors.docker.shared_image import SHARED_BUILDS
from matrixkit.executors.docker.snapshots import PARENT, PULLED

_HOUR = 3600
_WEEK = 7 * 24 * _HOUR


def remove_unused_copies(engine: Engine, repository: str | None, *, dry_run: bool) -> list[str]:
    removed = []
    with engine.doing("remove images"):
        snapshots = engine.api.images(all=True, filters={"label": f"{LABEL}=snapshot"})
        needed = {each["Labels"].get(label) for each in snapshots for label in (PARENT, PULLED)}
        for image_id, names in (*_old_builds(engine), *_left_over(engine, repository)):
            if image_id in needed:
                continue
            with suppress(APIError):
                for name in () if dry_run else names:
                    engine.api.remove_image(name, noprune=True)
                removed.append(f"image {image_id[7:19]}, an unused copy for the registry")
    return removed


def _old_builds(engine: Engine) -> Iterator[tuple[str, list[str]]]:
    """List the builds that no run has asked for lately, each with the tags that we gave it."""
    for each in engine.api.images(filters={"reference": SHARED_BUILDS}):
        # Each run tags it again.
        used = last_tagged(engine, each["Id"], each["Created"])
        if time.time() - used > _WEEK:
            yield each["Id"], [tag for tag in each["RepoTags"] if f"{SHARED_BUILDS}:" in tag]


def _left_over(engine: Engine, repository: str | None) -> Iterator[tuple[str, list[str]]]:
    """List pulled bases that newer ones replaced, and what killed pulls and pushes left."""
    for each in engine.api.images(filters={"label": f"{LABEL}={shared_image.SHARED}"}):
        tags = [tag for tag in each["RepoTags"] or () if not tag.startswith("<none>")]
        if not all(tag.rpartition(":")[0] == repository for tag in tags):
            continue
        # Another run may be pushing it, or may have saved it and not tagged it yet.
        if time.time() - last_tagged(engine, each["Id"], each["Created"]) < _HOUR:
            continue
        image = engine.image(each["Id"])
        is_killed_push = any(f":{shared_image.PRIVATE_TAG_PREFIX}" in tag for tag in tags)
        if is_killed_push or (image and shared_image.description_of(image)):
            yield each["Id"], tags or [each["Id"]]
