"""`matrixkit lock`: finding what each image tag and model revision stands for now."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING

import yaml

from matrixkit.config.lock import FORMAT, LOCK_FILE, Lock, is_fixed, read_lock
from matrixkit.executors.docker import dockerfile
from matrixkit.executors.running import file_errors
from matrixkit.model.errors import MachineError, UsageError, suggest
from matrixkit.model.settings import Model, Settings
from matrixkit.plan.project import Project
from matrixkit.prepare import hub

if TYPE_CHECKING:
    from matrixkit.executors.docker.engine import Engine

LOCAL = "local only"
_HEADER = "# Written by 'matrixkit lock'. Commit it. To move a pin: matrixkit lock --update NAME\n"


@dataclass(frozen=True)
class Pin:
    name: str
    before: str | None
    after: str | None
    cells: Sequence[str]
    # Why it could not be looked up, in which case it stays as it was.
    error: MachineError | None = None


@dataclass
class Locker:
    project: Project
    tell: Callable[[str], None]
    _images: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    _models: dict[Model, list[str]] = field(default_factory=lambda: defaultdict(list))

    def lock(self, update: Sequence[str] | None) -> list[Pin]:
        """With `update` None, only what has no pin is looked up; with it empty, everything is."""
        old = read_lock(self.project.root)
        known = {**old.images, **dict.fromkeys(old.local_images, LOCAL), **old.models}
        self._collect(known.keys())
        moving = self._named(update)

        def pin(name: str, cells: list[str], look_up: Callable[[], str]) -> Pin:
            before = known.get(name)
            cells = list(dict.fromkeys(cells))
            if before and name not in moving:
                return Pin(name, before, before, cells)
            try:
                return Pin(name, before, look_up(), cells)
            except MachineError as error:
                return Pin(name, before, before, cells, error)

        images = [
            pin(n, cells, partial(self._digest, n, may_be_local=n not in old.images))
            for n, cells in self._images.items()
        ]
        models = [
            pin(m.pin, cells, partial(hub.resolve, m, self.tell))
            for m, cells in self._models.items()
        ]
        self._write(
            Lock(
                images={p.name: p.after for p in images if p.after and p.after != LOCAL},
                local_images=tuple(sorted(p.name for p in images if p.after == LOCAL)),
                models={p.name: p.after for p in models if p.after},
            )
        )
        unused = known.keys() - {each.name for each in (*images, *models)}
        return [*images, *models, *(Pin(name, known[name], None, ()) for name in sorted(unused))]

    def _collect(self, known: Collection[str]) -> None:
        """A skipped cell keeps its pins, but may name what does not exist yet."""
        variants = [(c.id, each) for c in self.project.cells.values() for each in c.variants]
        distinct = {settings.image_source: settings for _, settings in variants}
        images = {key: self._images_of(settings) for key, settings in distinct.items()}
        for cell_id, settings in variants:
            for reference in images[settings.image_source]:
                if not is_fixed(reference) and (reference in known or not settings.skip):
                    self._images[reference].append(cell_id)
            for model in settings.models:
                if not hub.is_commit(model.revision) and (model.pin in known or not settings.skip):
                    whole = Model(repo=model.repo, revision=model.revision, type=model.type)
                    self._models[whole].append(cell_id)

    def _images_of(self, settings: Settings) -> list[str]:
        if build := settings.image_build:
            return dockerfile.bases_to_pin(dockerfile.in_checkout(self.project.root, build), build)
        return [settings.image] if settings.image else []

    def _named(self, update: Sequence[str] | None) -> set[str]:
        """A name may leave out the tag or revision, or be that of a cell."""
        names = {n: {n, re.sub(r":[^:/]*$", "", n), *cells} for n, cells in self._images.items()}
        names |= {m.pin: {m.pin, m.name, m.repo, *cells} for m, cells in self._models.items()}
        if update is None:
            return set()
        for word in update:
            if not any(word in others for others in names.values()):
                fix = suggest(word, names) if names else "the config names no tag or revision"
                raise UsageError(f"--update: there is no pin named {word!r}", fix)
        return {name for name, others in names.items() if not update or others & set(update)}

    @cached_property
    def _engine(self) -> Engine:
        from matrixkit.executors.docker.engine import Engine

        return Engine()

    def _digest(self, reference: str, *, may_be_local: bool) -> str:
        from matrixkit.executors.docker.images import registry_digest

        return registry_digest(self._engine, reference, may_be_local=may_be_local) or LOCAL

    def _write(self, lock: Lock) -> None:
        content = {
            "format": FORMAT,
            "images": dict(sorted(lock.images.items())),
            "local_images": list(lock.local_images),
            "models": dict(sorted(lock.models.items())),
        }
        text = yaml.safe_dump({k: v for k, v in content.items() if v}, sort_keys=False, width=1000)
        path = self.project.root / LOCK_FILE
        draft = path.with_name(f".{LOCK_FILE}.new")
        with file_errors():
            draft.write_text(_HEADER + text, encoding="utf-8")
            os.replace(draft, path)
