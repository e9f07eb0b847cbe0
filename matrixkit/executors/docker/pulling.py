"""Taking snapshots from the registry. Whatever goes wrong there costs only a local build."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path

from matrixkit.executors.docker import shared_image
from matrixkit.executors.docker.engine import Engine
from matrixkit.executors.docker.shared_image import Image, labels_of, layers_of
from matrixkit.executors.docker.snapshots import (
    PARENT,
    PULLED,
    REPOSITORY,
    SnapshotImages,
    snapshot_on,
)
from matrixkit.executors.docker.transfers import Repository
from matrixkit.executors.protocol import Pulled, Registry, Snapshot, StartTask
from matrixkit.model.errors import MachineError
from matrixkit.model.text import digest


def fresh_tag(name: str, fresh_id: str) -> str:
    """Give the tag that only the runs with this `--fresh-once` look for."""
    return f"{name}-fresh-{digest(fresh_id)[:12]}"


class Puller:
    """One engine's pulls in one run."""

    def __init__(self, engine: Engine, registry: Registry) -> None:
        self._engine = engine
        self._repository = Repository(engine, registry.repository, registry.cancel)
        self._has_failed = False
        self._unusable: set[str] = set()

    def take(
        self,
        name: str,
        keep: Callable[[Image], None],
        start: StartTask,
        limit: float | None,
        *,
        fresh_id: str = "",
        fits: Callable[[Image], bool] = lambda _: True,
    ) -> None:
        """Pull the image of that name. If it is what its tag says, `keep` gives it a local name."""
        tag = fresh_tag(name, fresh_id) if fresh_id else name
        if self._has_failed or tag in self._unusable:
            return
        try:
            if self._repository.pull(tag, start, limit) is None:
                self._unusable.add(tag)
                return
            try:
                # Another process may have kept it already, and removed the tag.
                if image := self._engine.image(self._repository.reference(tag)):
                    if _is_named(image, name, fresh_id) and fits(image):
                        keep(image)
                    else:
                        self._reject(tag)
            finally:
                self._repository.untag(tag)
        except MachineError as error:
            if not self._has_failed:
                self._has_failed = True
                fix = f" ({error.fix})" if error.fix else ""
                self._engine.note(f"warning: {error.problem}{fix}; building here instead")

    def _reject(self, tag: str) -> None:
        self._unusable.add(tag)
        self._engine.note(
            f"warning: {self._repository.reference(tag)} is another image than its tag says, "
            "so it is not used; 'matrixkit prepare --push' replaces it"
        )


def _is_named(image: Image, name: str, fresh_id: str) -> bool:
    description = shared_image.description_of(image)
    if description is None:
        return False
    return description.name == name and fresh_id in ("", description.fresh_id)


class SharedSnapshots(SnapshotImages):
    """A pulled snapshot has all of its steps in one image, so its parent here is the base."""

    def __init__(self, engine: Engine, root: Path, registry: Registry, puller: Puller) -> None:
        super().__init__(engine, root)
        self._registry = registry
        self._puller = puller
        self._locks: dict[str, threading.Lock] = {}

    def pull(
        self, keys: Sequence[str], parent: Snapshot, start: StartTask, limit: float | None
    ) -> Pulled | None:
        if not self._registry.takes or not parent.key:
            return None
        names = []
        step = parent
        for key in keys:
            step = Snapshot("", key=step.child_key(key))
            names.append(step.key)
        deepest_first = list(zip(count(len(names), -1), reversed(names)))
        base = parent.base
        for depth, name in deepest_first:
            if pulled := self._find_pulled(name, depth, base):
                return pulled
        for depth, name in deepest_first:
            with self._locks.setdefault(name, threading.Lock()):
                if self._find_pulled(name, depth, base) is None:
                    self._take(name, base, start, limit)
                if pulled := self._find_pulled(name, depth, base):
                    return pulled
        return None

    def _take(self, name: str, base: Snapshot, start: StartTask, limit: float | None) -> None:
        keep, fits = partial(self._adopt, name, base), partial(self._is_built_on, base)
        self._puller.take(name, keep, start, limit, fresh_id=self._registry.fresh_id, fits=fits)

    def _find_pulled(self, name: str, depth: int, base: Snapshot) -> Pulled | None:
        image = self._engine.image(f"{REPOSITORY}:{name}")
        if image is None:
            return None
        labels, description = labels_of(image), shared_image.inherited_description(image)
        if not (description and labels.get(PULLED) and labels.get(PARENT) == base.id):
            return None
        if self._registry.fresh_id not in ("", description.fresh_id):
            return None
        seconds = description.seconds[-depth:]
        if len(seconds) < depth:
            return None
        return Pulled(snapshot_on(base, image["Id"], name, labels), seconds)

    def _is_built_on(self, base: Snapshot, image: Image) -> bool:
        under = self._engine.image(base.id)
        if under is None or any(image[part] != under[part] for part in ("Os", "Architecture")):
            return False
        lowest = shared_image.original_layers(under)
        return layers_of(image)[: len(lowest)] == lowest

    def _adopt(self, name: str, base: Snapshot, image: Image) -> None:
        """Give it the labels by which this project finds it, and removes it in time."""
        description = shared_image.inherited_description(image)
        assert description
        seconds = sum(description.seconds[-1:])
        as_it_was = replace(base, created=description.created)
        labels = {**self.labels(as_it_was, seconds), PULLED: image["Id"]}
        with shared_image.idle_container(self._engine, image, labels) as container:
            shared_image.commit(self._engine, container, image, f"{REPOSITORY}:{name}", labels)
