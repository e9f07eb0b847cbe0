"""Base images that another machine can get only from the registry of snapshots.

Those are the image of a `build`, and an image that was built or loaded by hand. Two builds of one
Dockerfile differ, so a machine that built its own could use none of the snapshots on the other.
"""

from __future__ import annotations

from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from matrixkit.config.lock import is_fixed
from matrixkit.executors.docker import images, shared_image
from matrixkit.executors.docker.build import platform_arguments
from matrixkit.executors.docker.built_base import (
    build_inputs,
    build_parents,
    built_base,
    inputs_are_complete,
)
from matrixkit.executors.docker.engine import Engine
from matrixkit.executors.docker.pulling import Puller
from matrixkit.executors.docker.shared_image import Image
from matrixkit.executors.protocol import Registry, Snapshot, StartTask
from matrixkit.model.errors import MachineError, UnavailableError
from matrixkit.model.settings import Settings
from matrixkit.model.text import digest
from matrixkit.source.frozen import Files


class SharedBases:
    def __init__(self, engine: Engine, root: Path, registry: Registry, puller: Puller) -> None:
        self._engine = engine
        self._root = root
        self._registry = registry
        self._puller = puller
        # By a base's id: the names that it had here, and those of its builds in the registry.
        self._references: dict[str, set[str]] = defaultdict(set)
        self._builds: dict[str, dict[str, list[Snapshot]]] = defaultdict(dict)

    def base(self, settings: Settings, source: Files, start: StartTask, *, fresh: bool) -> Snapshot:
        if settings.build is None:
            assert settings.image is not None
            return self._image(settings.image, start, settings.setup_timeout, fresh=fresh)
        return self._built(settings, source, start, fresh=fresh)

    def to_push(self, base: Snapshot) -> list[tuple[str, Snapshot]]:
        """List what another machine needs to come by this base, each with its name."""
        found = []
        for name, parents in list(self._builds[base.id].items()):
            found.append((name, base))
            found += [each for parent in parents for each in self._local_only(parent)]
        return [*found, *self._local_only(base)]

    def _local_only(self, base: Snapshot) -> list[tuple[str, Snapshot]]:
        image = self._engine.image(base.id)
        if image is None:
            return []
        platform = (image["Os"], image["Architecture"])
        own = (each for each in list(self._references[base.id]) if self._is_local_only(each, image))
        return [(_name_of_image(reference, platform), base) for reference in sorted(own)]

    def _is_local_only(self, reference: str, image: Image) -> bool:
        if not images.is_pulled_tag(reference, image):
            return True
        if self._engine.has_containerd_store:
            with suppress(MachineError):
                return images.registry_digest(self._engine, reference, may_be_local=True) is None
        return False

    def _image(
        self, reference: str, start: StartTask, limit: float | None, *, fresh: bool
    ) -> Snapshot:
        """Get an image. The registry's copy stands in only for a name that means nothing here."""
        if is_fixed(reference):
            pulled = images.pull(self._engine, reference, start, limit, fresh=fresh)
            return self._as_base(pulled, reference)
        local = self._engine.image(reference)
        if local and shared_image.description_of(local):
            if fresh:
                self._take_image(reference, start, limit)
            pulled = reference
        else:
            try:
                pulled = images.pull(self._engine, reference, start, limit, fresh=fresh)
            except UnavailableError:
                self._take_image(reference, start, limit)
                if self._engine.image(reference) is None:
                    raise
                pulled = reference
        base = self._as_base(pulled, reference)
        self._references[base.id].add(reference)
        return base

    def _take_image(self, reference: str, start: StartTask, limit: float | None) -> None:
        name = images.repository_of(reference)
        tag = reference.removeprefix(name).removeprefix(":") or None

        def keep(image: Image) -> None:
            with self._engine.doing("tag an image"):
                self._engine.api.tag(image["Id"], name, tag)
            repository = self._registry.repository
            self._engine.note(f"{reference} is now the copy that was pushed to {repository}")

        self._puller.take(_name_of_image(reference, self._platform), keep, start, limit)

    def _built(
        self, settings: Settings, source: Files, start: StartTask, *, fresh: bool
    ) -> Snapshot:
        build = partial(built_base, self._engine, self._root, settings, source, start, fresh=fresh)
        if self._registry.is_trial:
            return build()
        limit = settings.setup_timeout
        references = build_parents(settings, source, platform_arguments(self._engine))
        # A digest needs no pull, which matters for a large image that only an early stage uses.
        digests = {name: pin for name, _, pin in (r.partition("@") for r in references) if pin}
        tags = [each for each in references if "@" not in each]
        try:
            parents = [self._image(each, start, limit, fresh=fresh) for each in tags]
        except UnavailableError:
            # The build says what is wrong, unless it can do without that stage.
            return build()
        starts = (sorted(digests.items()), [parent.key for parent in parents])
        name = f"build-{digest(build_inputs(settings, source), starts, self._platform)}"
        base = self._earlier_build(name, start, limit, fresh=fresh)
        if base is None:
            base = build()
            # Nothing says what a parent's ONBUILD instructions read, so the name misses it.
            if not inputs_are_complete(self._engine, settings, source):
                return base
        else:
            for tag, parent in zip(tags, parents, strict=True):
                if parent.pullable:
                    digests[tag] = parent.pullable.partition("@")[2]
            base = replace(base, pullable=None, bases=digests)
        self._tag_build(base.id, name)
        self._builds[base.id][name] = parents
        return base

    def _earlier_build(
        self, name: str, start: StartTask, limit: float | None, *, fresh: bool
    ) -> Snapshot | None:
        """Find an image that was built from the same inputs: here, or else in the registry."""
        local = f"{shared_image.SHARED_BUILDS}:{name}"
        if not fresh and self._engine.image(local):
            return self._as_base(local, local)
        taken: list[str] = []

        def keep(image: Image) -> None:
            self._tag_build(image["Id"], name)
            taken.append(image["Id"])

        if self._registry.takes:
            self._puller.take(name, keep, start, limit, fresh_id=self._registry.fresh_id)
        if taken:
            return self._as_base(taken[0], local)
        # Another run may have pulled it at the same time, and removed the tag of the pull.
        return self._as_base(local, local) if not fresh and self._engine.image(local) else None

    def _tag_build(self, image_id: str, name: str) -> None:
        with self._engine.doing("tag an image"):
            self._engine.api.tag(image_id, shared_image.SHARED_BUILDS, name)

    def _as_base(self, image_id: str, reference: str) -> Snapshot:
        """A copy from the registry has the key and the age of its original."""
        base = images.as_base(self._engine, image_id, reference)
        image = self._engine.image(base.id)
        description = shared_image.description_of(image) if image else None
        if description is None or description.steps:
            return base
        return Snapshot(base.id, created=description.created, key=description.key)

    @property
    def _platform(self) -> tuple[str, str]:
        return self._engine.version["Os"], self._engine.version["Arch"]


def _name_of_image(reference: str, platform: tuple[str, str]) -> str:
    return f"image-{digest(reference, platform)}"
