"""Putting snapshots in the registry, with all that another machine needs to use them.

Each image gets two tags. Its name is where other machines look, and the last push owns that. Its
exact name stands for its layers, so it shows whether this very image is there already.

Other runs on the engine move and remove those same tags. So during a push the image has a third
one, which only this push knows, and which is never pushed.
"""

from __future__ import annotations

import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack

from matrixkit.executors.docker import shared_image
from matrixkit.executors.docker.engine import Engine
from matrixkit.executors.docker.pulling import fresh_tag
from matrixkit.executors.docker.secret_scan import SecretScan
from matrixkit.executors.docker.shared_bases import SharedBases
from matrixkit.executors.docker.shared_image import (
    PRIVATE_TAG_PREFIX,
    Description,
    Image,
    labels_of,
    layers_of,
)
from matrixkit.executors.docker.snapshots import PULLED
from matrixkit.executors.docker.transfers import RegistryError, Repository
from matrixkit.executors.protocol import Registry, Secret, Snapshot, StartTask, Task
from matrixkit.model.errors import MachineError, StoppedError
from matrixkit.model.text import digest, one_line

_PAUSES = (1.0, 3.0)
# For this long after the registry has failed, other pushes fail at once.
_FAILURE_LASTS_SECONDS = 60.0


class Pusher:
    """One engine's pushes in one run. Any thread may use it."""

    def __init__(self, engine: Engine, registry: Registry, bases: SharedBases) -> None:
        self._engine = engine
        self._registry = registry
        self._bases = bases
        self._repository = Repository(engine, registry.repository, registry.cancel)
        self._scan = SecretScan(engine, registry.secrets)
        self._locks: dict[object, threading.Lock] = {}
        # By a snapshot's id.
        self._references: dict[str, str] = {}
        # By its id and the name that it was pushed under.
        self._digests: dict[tuple[str, str], str] = {}
        self._failure: tuple[float, RegistryError] | None = None

    def push(self, snapshot: Snapshot, start: StartTask, limit: float | None) -> str:
        with self._locks.setdefault(snapshot.id, threading.Lock()):
            if snapshot.id not in self._references:
                if self._failure and time.monotonic() < self._failure[0]:
                    raise self._failure[1]
                name = snapshot.key or digest(snapshot.id)
                with start(f"push {self._repository.reference(name)}") as task:
                    # It goes first, so that nothing is pushed if any layer holds a secret.
                    pushed = self._push_once(snapshot, name, task, limit)
                    for other_name, other in self._needed_beside(snapshot):
                        self._push_once(other, other_name, task, limit)
                self._references[snapshot.id] = f"{self._repository.name}@{pushed}"
            return self._references[snapshot.id]

    def _needed_beside(self, snapshot: Snapshot) -> list[tuple[str, Snapshot]]:
        """List its steps, which serve other sources too, and a base that only this engine has."""
        if self._registry.is_trial:
            return []
        steps = [(each.key, each) for each in _lineage(snapshot) if each.seconds]
        return [*steps, *self._bases.to_push(snapshot.base)]

    def _push_once(self, snapshot: Snapshot, name: str, task: Task, limit: float | None) -> str:
        key = (snapshot.id, name)
        pauses = iter(_PAUSES)
        with self._locks.setdefault(key, threading.Lock()):
            while key not in self._digests:
                try:
                    self._digests[key] = self._push(snapshot, name, task, limit)
                except MachineError as error:
                    task.log.note(error.problem)
                    pause = next(pauses, None) if error.transient else None
                    if pause is None:
                        if isinstance(error, RegistryError):
                            self._failure = (time.monotonic() + _FAILURE_LASTS_SECONDS, error)
                        raise
                    if task.cancel.wait(pause):
                        raise StoppedError from None
            return self._digests[key]

    def _push(self, snapshot: Snapshot, name: str, task: Task, limit: float | None) -> str:
        """Push one image, and return its digest."""
        image = self._image(snapshot)
        origin = _origin(image)
        is_pulled = origin is not None and origin.name == name
        description = origin if origin and is_pulled else self._describe(snapshot, image, name)
        exact, repository = description.exact_name, self._repository
        private = f"{PRIVATE_TAG_PREFIX}{secrets.token_hex(8)}"
        with ExitStack() as stack:
            stack.callback(repository.untag, private)
            stack.callback(repository.untag, exact)
            shared, pushed = self._already_there(image, description, limit)
            # Its name may have moved on to a newer build since it was pulled.
            if pushed and is_pulled:
                return pushed
            if shared is None:
                self._refuse_secrets(snapshot, image, task)
                task.progress("labelling the image")
                reference = repository.reference(private)
                shared = shared_image.make_shared(self._engine, image, description, reference)
            else:
                repository.tag(shared, private)
            pushed = pushed or repository.push(shared, exact, task, limit).digest
            if pushed is None:
                raise RegistryError(f"the push to {repository.name} ended early", cause="push")
            for tag in self._tags(description):
                stack.callback(repository.untag, tag)
                repository.push(shared, tag, task, limit)
        return pushed

    def _tags(self, description: Description) -> list[str]:
        if self._registry.is_trial:
            return []
        name, fresh_id = description.name, description.fresh_id
        return [name, fresh_tag(name, fresh_id)] if fresh_id else [name]

    def _already_there(
        self, image: Image, description: Description, limit: float | None
    ) -> tuple[str | None, str | None]:
        """Give the id and the digest of the registry's copy. The engine has its layers already."""
        try:
            pulled = self._repository.pull(description.exact_name, None, limit)
        except RegistryError as error:
            # Some registries say so of a repository that the first push will create.
            if error.is_denied:
                return None, None
            problem = error.problem.replace("cannot pull from", "cannot push to", 1)
            raise RegistryError(problem, cause="push") from None
        reference = self._repository.reference(description.exact_name)
        there = self._engine.image(reference) if pulled else None
        if not (pulled and there):
            return None, None
        found = shared_image.description_of(there)
        has_our_layers = (
            shared_image.original_layers(there) == layers_of(image)[: description.layers]
        )
        if found and found.exact_name == description.exact_name and has_our_layers:
            return there["Id"], pulled.digest
        self._repository.untag(description.exact_name)
        return None, None

    def _describe(self, snapshot: Snapshot, image: Image, name: str) -> Description:
        steps: list[str] = []
        for each in _lineage(snapshot):
            if origin := _origin(self._image(each)):
                steps.insert(0, origin.steps)
                break
            if each.parent:
                steps.insert(0, f"{each.seconds:.3f}")
        layers, fresh_id = layers_of(image), self._registry.fresh_id
        return Description(
            name=name,
            exact_name=f"exact-{digest(name, snapshot.key, layers, fresh_id)}",
            layers=len(layers),
            key=snapshot.key,
            created=snapshot.created,
            steps=",".join(filter(None, steps)),
            fresh_id=fresh_id,
        )

    def _refuse_secrets(self, snapshot: Snapshot, image: Image, task: Task) -> None:
        if not self._registry.secrets:
            return
        for secret, place in self._scan.in_settings(image).items():
            if not secret.only_in_steps:
                raise _leak(secret, f"the image's {place}")
        makers = self._new_layers(snapshot)
        for layer, found in self._scan.in_layers(image, makers, task).items():
            maker = makers[layer]
            for secret, path in found.items():
                if maker.seconds or not secret.only_in_steps:
                    raise _leak(secret, f"the file {one_line(path)}, from {_name_of(maker)}")

    def _new_layers(self, snapshot: Snapshot) -> dict[str, Snapshot]:
        """List the layers that came from no registry, the lowest first, with what made each."""
        makers: dict[str, Snapshot] = {}
        for each in _lineage(snapshot):
            image = self._image(each)
            if _origin(image) or (each.pullable and not self._bases.to_push(each)):
                break
            below = len(layers_of(self._image(each.built_on))) if each.built_on else 0
            makers = dict.fromkeys(layers_of(image)[below:], each) | makers
        return makers

    def _image(self, snapshot: Snapshot) -> Image:
        if (image := self._engine.image(snapshot.id)) is None:
            problem = f"the image {snapshot.id:.19} was removed before it could be pushed"
            raise MachineError(problem, "run it again", cause="daemon")
        return image


def _lineage(snapshot: Snapshot) -> Iterator[Snapshot]:
    """Yield it, and all that it was built on."""
    yield snapshot
    if snapshot.built_on:
        yield from _lineage(snapshot.built_on)


def _origin(image: Image) -> Description | None:
    """Describe a snapshot or a base that came from the registry."""
    if labels_of(image).get(PULLED):
        return shared_image.inherited_description(image)
    return shared_image.description_of(image)


def _name_of(maker: Snapshot) -> str:
    if maker.seconds:
        return f"the set-up step {maker.title!r}"
    return "the source" if maker.parent else "the base image"


def _leak(secret: Secret, place: str) -> MachineError:
    return MachineError(
        f"the snapshot was not pushed: {secret.name} is in {place}",
        "keep it out of the image: have the step that writes the file remove it, or have git "
        "ignore a file of the source. If the value is no secret, name it under pass_env",
        cause="push",
    )
