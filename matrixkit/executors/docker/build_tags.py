"""The tags of built images, and the images that later builds have replaced."""

from __future__ import annotations

import re
import time
from collections import defaultdict
from pathlib import Path

from matrixkit.executors.docker.engine import LABEL, Engine
from matrixkit.executors.docker.images import last_tagged
from matrixkit.model.settings import Build
from matrixkit.model.text import digest

_REPOSITORY = "matrixkit-build"
_TAG = re.compile(rf"(?:\S*/)?{_REPOSITORY}:(\w+)(?:-\w+)?")
_DAY = 24 * 3600
_VARIANT_DAYS = 7


def build_tag(root: Path, build: Build) -> str:
    """Each variant has its own, or the cells of one matrix would untag each other's images."""
    of_folder = f"{_REPOSITORY}:{digest(str(root), build.dir)}"
    return f"{of_folder}-{digest(*build.variant)}" if build.variant else of_folder


def replaced_builds(engine: Engine) -> list[str]:
    """List the ids of those that lost their tag, or whose args or target have gone out of use."""
    with engine.doing("list images"):
        wanted = {"dangling": True, "label": f"{LABEL}=build"}
        untagged = engine.api.images(filters=wanted)
        labelled = engine.api.images(filters={"label": f"{LABEL}=build"})
    # A build under way has no tag yet either.
    replaced = [each["Id"] for each in untagged if time.time() - each["Created"] > _DAY]
    by_folder: dict[str, dict[str, float]] = defaultdict(dict)
    for image in labelled:
        # The engine removes no image that has two tags.
        if tag := _TAG.fullmatch(" ".join(image.get("RepoTags") or ())):
            # Each build tags the image again, even if all of it was cached.
            by_folder[tag[1]][image["Id"]] = last_tagged(engine, image["Id"], image["Created"])
    for times in by_folder.values():
        outdated = max(times.values()) - _VARIANT_DAYS * _DAY
        replaced += [image_id for image_id, built in times.items() if built < outdated]
    return replaced
